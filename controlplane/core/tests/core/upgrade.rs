//! A control plane whose nodes are of two releases.

use serde_json::json;
use tandem_core::command::{Command, Restore};
use tandem_core::fleet::{ApplyOptions, Federation, FleetSpec};
use tandem_core::time::Epoch;
use tandem_core::topology::*;

use crate::brokers::*;
use crate::world::*;

fn at_version_1(fleet: FleetSpec) -> World {
    let mut world = World::founded_at(1);
    world.admit(Command::Apply(fleet, ApplyOptions::default())).unwrap();
    world.tick();
    world
}

fn link_backlog(world: &World) -> Option<u64> {
    world.state.pairs["main"].spec.link_backlog
}

#[test]
fn until_the_version_rises_links_stay_and_nothing_new_is_stored() {
    let mut brokers = Brokers::on(at_version_1(synced(|pair| pair.federation = Federation::Queue)));
    let everything = json!({ "pattern": "^(?!tandem)", "apply-to": "queues", "priority": -1_000_000, "definition": { "federation-upstream": LINK } });
    for side in [0, 1] {
        brokers.add(side, Key::new(Kind::Policy, "/", "tandem.link.default"), everything.clone());
    }
    brokers.declare("q", "classic", json!({}));
    brokers.declare("read", "classic", json!({}));
    brokers.sides[0].readers.insert(queue("read"), Readers { direct: 1, ..Readers::default() });
    brokers.add(
        0,
        Key::new(Kind::OperatorPolicy, "/", "cap"),
        policy("", 0, json!({ "max-length": 1 })).1,
    );
    brokers.sides[0].static_shovels.insert("fixed".into());
    assert_eq!(
        brokers.settle(),
        [r#"b: create queue "q" in "/""#, r#"b: create queue "read" in "/""#]
    );
    assert!(brokers.obstacles().contains("static shovel"));
    let prune = ApplyOptions { prune: true, overwrite: false };
    for command in [Command::Detach("main".into()), Command::Apply(FleetSpec::default(), prune)] {
        assert_eq!(brokers.world.admit(command).unwrap_err().to_string(), "too new");
    }

    brokers.world.run(Command::RaiseVersion(2)).unwrap();
    assert!(brokers.settle().contains(&r#"b: create operator-policy "cap" in "/""#.to_owned()));
    assert_eq!(brokers.links(), ["read", "read"]);
}

#[test]
fn the_first_releases_default_backlog_becomes_none_once() {
    let mut world = at_version_1(fleet());
    assert_eq!(link_backlog(&world), Some(100_000));
    assert_eq!(world.state.export().pairs[0].link_backlog, None);
    let backup = world.state.clone();
    world.run(Command::RaiseVersion(2)).unwrap();
    assert_eq!(link_backlog(&world), None);

    let mut bounded = fleet();
    bounded.pairs[0].link_backlog = Some(100_000);
    world.admit(Command::Apply(bounded, ApplyOptions::default())).unwrap();
    world.run(Command::RaiseVersion(2)).unwrap();
    assert_eq!(link_backlog(&world), Some(100_000));
    assert!(
        world.state.check_kept(&fleet(), 1).is_err() && world.state.check_kept(&fleet(), 2).is_ok()
    );

    let restore =
        Restore { epoch: Epoch { number: 2, id: "f".into() }, state: backup, history: vec![] };
    world.run(Command::Restore(Box::new(restore))).unwrap();
    assert_eq!((world.state.machine_version, link_backlog(&world)), (2, None));
}

#[test]
fn the_first_releases_exchange_links_are_named_with_no_gap() {
    let fleet = synced(|pair| pair.federation = Federation::Exchange);
    let mut brokers = Brokers::on(at_version_1(fleet));
    let linked = json!({ "alternate-exchange": "spare", "federation-upstream": LINK });
    for side in &mut brokers.sides {
        side.objects.extend([
            policy("own", 0, json!({ "alternate-exchange": "spare" })),
            policy("tandem.link.over.own", 1, linked.clone()),
            (exchange("quotes"), json!({ "type": "fanout" })),
            (exchange("questions"), json!({ "type": "fanout", "auto_delete": true })),
        ]);
    }
    brokers.world.run(Command::RaiseVersion(2)).unwrap();
    brokers.pass();
    brokers.pass();
    assert_eq!(brokers.links(), ["quotes"; 2]);
    assert_eq!(brokers.effective(0, &exchange("quotes")), linked);
    assert!(!brokers.sides[0].objects.keys().any(|key| key.name.contains(".over.")));
}

#[test]
fn a_restart_of_a_link_cannot_delete_its_backlog() {
    let mut brokers = Brokers::linked(Federation::Exchange);
    let upstream = brokers.sides[1].objects.get_mut(&Key::new(Kind::Upstream, "/", LINK)).unwrap();
    upstream["value"].as_object_mut().unwrap().remove("resource-cleanup-mode");
    let steps = brokers.settle();
    let rights = r#"a: update permission "tandem.link.root" in "/""#;
    assert_eq!(steps, [rights, r#"b: update upstream "tandem.link" in "/""#, rights]);
}

#[test]
fn the_shared_user_of_links_goes_last_and_cannot_delete_a_backlog_meanwhile() {
    let mut brokers = Brokers::linked(Federation::Exchange);
    let upstream = brokers.sides[1].objects.get_mut(&Key::new(Kind::Upstream, "/", LINK)).unwrap();
    upstream["value"].as_object_mut().unwrap().remove("resource-cleanup-mode");
    brokers.add(0, Key::new(Kind::User, "", LINK), json!({}));
    brokers.add(0, Key::new(Kind::Permission, "/", LINK), json!({ "configure": "^federation:" }));
    let mut steps = brokers.settle();
    steps.retain(|step| step.contains(r#""tandem.link""#));
    let expected = [
        r#"a: update permission "tandem.link" in "/""#,
        r#"b: update upstream "tandem.link" in "/""#,
        r#"a: delete user "tandem.link""#,
    ];
    assert_eq!(steps[..3], expected);
}
