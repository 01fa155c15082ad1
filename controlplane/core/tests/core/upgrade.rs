//! Rolling upgrades, during which the nodes run two different releases.

use serde_json::json;
use tandem_core::base::Epoch;
use tandem_core::objects::{Key, Kind, LINK};
use tandem_core::spec::{ApplyOptions, Federation, FleetSpec};
use tandem_core::state::{Command, Restore};
use tandem_core::topology::ConsumerCounts;

use crate::fake_brokers::*;
use crate::harness::*;

fn at_version_1(fleet: FleetSpec) -> Harness {
    let mut harness = Harness::bootstrapped_at(1);
    harness.admit(Command::Apply(fleet, ApplyOptions::default())).unwrap();
    harness.tick();
    harness
}

fn link_backlog(harness: &Harness) -> Option<u64> {
    harness.state.fleet().pairs()["main"].spec.link_backlog
}

#[test]
fn until_the_version_rises_links_stay_and_nothing_new_is_stored() {
    let mut brokers =
        FakeBrokers::on(at_version_1(synced_fleet(|pair| pair.federation = Federation::Queue)));
    let everything = json!({ "pattern": "^(?!tandem)", "apply-to": "queues", "priority": -1_000_000, "definition": { "federation-upstream": LINK } });
    for side in [0, 1] {
        brokers.add(side, Key::new(Kind::Policy, "/", "tandem.link.default"), everything.clone());
    }
    brokers.declare("q", "classic", json!({}));
    brokers.declare("read", "classic", json!({}));
    brokers.sides[0]
        .consumers
        .insert(queue("read"), ConsumerCounts { direct: 1, ..ConsumerCounts::default() });
    brokers.add(
        0,
        Key::new(Kind::OperatorPolicy, "/", "cap"),
        policy("", 0, json!({ "max-length": 1 })).1,
    );
    brokers.sides[0].static_shovels.insert("fixed".into());
    assert_eq!(
        brokers.converge(),
        [r#"b: create queue "q" in "/""#, r#"b: create queue "read" in "/""#]
    );
    assert!(brokers.obstacles().contains("static shovel"));
    let prune = ApplyOptions { prune: true, overwrite: false };
    for command in [Command::Detach("main".into()), Command::Apply(FleetSpec::default(), prune)] {
        assert_eq!(brokers.harness.admit(command).unwrap_err().to_string(), "too new");
    }

    brokers.harness.run(Command::RaiseVersion(2)).unwrap();
    assert!(brokers.converge().contains(&r#"b: create operator-policy "cap" in "/""#.to_owned()));
    assert_eq!(brokers.links(), ["read", "read"]);
}

#[test]
fn the_first_releases_default_backlog_becomes_none_once() {
    let mut harness = at_version_1(fleet());
    assert_eq!(link_backlog(&harness), Some(100_000));
    assert_eq!(harness.state.fleet().export().pairs[0].link_backlog, None);
    let backup = harness.state.clone();
    harness.run(Command::RaiseVersion(2)).unwrap();
    assert_eq!(link_backlog(&harness), None);

    let mut bounded = fleet();
    bounded.pairs[0].link_backlog = Some(100_000);
    harness.admit(Command::Apply(bounded, ApplyOptions::default())).unwrap();
    harness.run(Command::RaiseVersion(2)).unwrap();
    assert_eq!(link_backlog(&harness), Some(100_000));
    assert!(
        harness.state.check_no_setting_dropped(&fleet(), 1).is_err()
            && harness.state.check_no_setting_dropped(&fleet(), 2).is_ok()
    );

    let restore =
        Restore { epoch: Epoch { number: 2, id: "f".into() }, state: backup, history: vec![] };
    harness.run(Command::Restore(Box::new(restore))).unwrap();
    assert_eq!((harness.state.fleet().machine_version(), link_backlog(&harness)), (2, None));
}

#[test]
fn the_first_releases_exchange_links_keep_running_while_their_policies_are_replaced() {
    let fleet = synced_fleet(|pair| pair.federation = Federation::Exchange);
    let mut brokers = FakeBrokers::on(at_version_1(fleet));
    let linked = json!({ "alternate-exchange": "spare", "federation-upstream": LINK });
    for side in &mut brokers.sides {
        side.objects.extend([
            policy("own", 0, json!({ "alternate-exchange": "spare" })),
            policy("tandem.link.over.own", 1, linked.clone()),
            (exchange("quotes"), json!({ "type": "fanout" })),
            (exchange("questions"), json!({ "type": "fanout", "auto_delete": true })),
        ]);
    }
    brokers.harness.run(Command::RaiseVersion(2)).unwrap();
    brokers.run_pass();
    brokers.run_pass();
    assert_eq!(brokers.links(), ["quotes"; 2]);
    assert_eq!(brokers.effective_policy(0, &exchange("quotes")), linked);
    assert!(!brokers.sides[0].objects.keys().any(|key| key.name.contains(".over.")));
}

#[test]
fn a_restart_of_a_link_cannot_delete_its_backlog() {
    let mut brokers = FakeBrokers::linked(Federation::Exchange);
    let upstream = brokers.sides[1].objects.get_mut(&Key::new(Kind::Upstream, "/", LINK)).unwrap();
    upstream["value"].as_object_mut().unwrap().remove("resource-cleanup-mode");
    let steps = brokers.converge();
    let permission_update = r#"a: update permission "tandem.link.root" in "/""#;
    assert_eq!(
        steps,
        [permission_update, r#"b: update upstream "tandem.link" in "/""#, permission_update]
    );
}

#[test]
fn the_shared_link_user_is_deleted_last_and_cannot_delete_a_backlog_meanwhile() {
    let mut brokers = FakeBrokers::linked(Federation::Exchange);
    let upstream = brokers.sides[1].objects.get_mut(&Key::new(Kind::Upstream, "/", LINK)).unwrap();
    upstream["value"].as_object_mut().unwrap().remove("resource-cleanup-mode");
    brokers.add(0, Key::new(Kind::User, "", LINK), json!({}));
    brokers.add(0, Key::new(Kind::Permission, "/", LINK), json!({ "configure": "^federation:" }));
    let mut steps = brokers.converge();
    steps.retain(|step| step.contains(r#""tandem.link""#));
    let expected = [
        r#"a: update permission "tandem.link" in "/""#,
        r#"b: update upstream "tandem.link" in "/""#,
        r#"a: delete user "tandem.link""#,
    ];
    assert_eq!(steps[..3], expected);
}
