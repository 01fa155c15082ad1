//! The three-way merge, which passes on edits and deletions.

use serde_json::{Value, json};
use tandem_core::health::BrokerState::*;
use tandem_core::history::EventKind;
use tandem_core::objects::{Key, Kind};
use tandem_core::spec::{QueueKind, QueueSpec, Sync, Topology};

use crate::fake_brokers::*;

fn user(name: &str) -> Key {
    Key::new(Kind::User, "", name)
}

fn rights(name: &str) -> Key {
    Key::new(Kind::Permission, "/", name)
}

fn password(hash: &str) -> Value {
    json!({ "password_hash": hash, "tags": "" })
}

fn set_ttl(brokers: &mut FakeBrokers, side: usize, ttl: u64) {
    brokers.sides[side].objects.extend([policy("ttl", 0, json!({ "message-ttl": ttl }))]);
}

/// Returns a pair that shares a user, a policy, and a classic queue with a binding.
fn estate() -> FakeBrokers {
    let mut brokers = FakeBrokers::new();
    brokers.add(0, user("app"), password("s3cret-1"));
    brokers.add(0, rights("app"), json!({ "write": ".*" }));
    set_ttl(&mut brokers, 0, 1);
    brokers.declare("q", "classic", json!({}));
    brokers.bind(("x", "fanout"), &queue("q"), "");
    brokers.converge();
    brokers
}

fn report_only(brokers: &mut FakeBrokers) {
    brokers.harness.apply(synced_fleet(|pair| pair.sync = Sync::ReportOnly)).unwrap();
    brokers.run_pass();
}

fn has_binding(brokers: &FakeBrokers) -> [bool; 2] {
    brokers.sides.each_ref().map(|side| side.all(Kind::Binding).next().is_some())
}

#[test]
fn an_edit_or_a_deletion_on_either_cluster_reaches_the_other() {
    for (side, other) in [(0, "b"), (1, "a")] {
        let brokers = &mut estate();
        brokers.add(side, user("app"), password("s3cret-2"));
        set_ttl(brokers, side, 2);
        let updates = [r#"update user "app""#, r#"update policy "ttl" in "/""#];
        assert_eq!(brokers.run_pass(), updates.map(|it| format!("{other}: {it}")));
        // No pass has seen the clusters agree since.
        set_ttl(brokers, 1 - side, 1);
        assert_eq!(brokers.converge().len(), 1);
        assert_eq!(brokers.effective_policy(side, &queue("q"))["message-ttl"], 1);

        [user("app"), queue("q"), exchange("x")].iter().for_each(|key| brokers.delete(side, key));
        brokers.converge();
        assert!(brokers.sides[0].objects == brokers.sides[1].objects);
        assert!(!brokers.sides[side].objects.contains_key(&queue("q")));
        assert_eq!(brokers.findings(), "");
    }
}

#[test]
fn what_is_changed_on_both_is_a_conflict_that_shows_both_values_and_no_secret() {
    let brokers = &mut estate();
    for side in 0..2 {
        set_ttl(brokers, side, 5 + side as u64);
        brokers.add(side, user("app"), password(&format!("s3cret-new-{side}")));
    }
    assert_eq!(brokers.converge(), [""; 0]);
    let both = r#"user "app" (a: password #1; b: password #2), policy "ttl" in "/" (a: definition = {"message-ttl":5}; b: definition = {"message-ttl":6})"#;
    assert!(brokers.obstacles().ends_with(both), "{}", brokers.obstacles());

    assert_eq!(brokers.order_sync("b", &["policy:ttl"], false).len(), 1);
    assert_eq!(brokers.converge(), [r#"a: update policy "ttl" in "/""#]);
    assert!(brokers.obstacles().ends_with("password #2)"));
}

#[test]
fn a_deletion_that_meets_an_edit_is_a_conflict() {
    let brokers = &mut estate();
    brokers.delete(0, &user("app"));
    brokers.add(1, user("app"), password("s3cret-2"));
    assert_eq!([brokers.run_pass(), brokers.run_pass()].concat(), [""; 0]);
    assert!(brokers.obstacles().ends_with(r#"user "app" (a: absent; b: present)"#));
    brokers.order_sync("b", &["app"], false);
    assert_eq!((brokers.converge().len(), brokers.findings()), (2, String::new()));
}

#[test]
fn a_queue_is_replaced_unasked_only_if_its_broker_can_check_that_it_is_empty() {
    for (kind, is_busy) in [("classic", false), ("classic", true), ("quorum", false)] {
        let brokers = &mut FakeBrokers::new();
        brokers.declare("q", kind, json!({}));
        brokers.bind(("x", "fanout"), &queue("q"), "");
        brokers.converge();
        brokers.busy.extend(is_busy.then(|| (1, queue("q"))));
        brokers.declare("q", kind, json!({ "x-max-length": 9 }));
        (0..3).for_each(|_| _ = brokers.run_pass());
        let waits = is_busy || kind == "quorum";
        assert_eq!(brokers.obstacles().contains("x-max-length"), waits, "{kind}");
        assert_eq!(brokers.order_sync("a", &[], true).len(), usize::from(waits));
        brokers.converge();
        assert_eq!(brokers.sides[1].objects[&queue("q")]["arguments"]["x-max-length"], 9);
        assert_eq!((has_binding(brokers), brokers.findings()), ([true; 2], String::new()));
    }
}

#[test]
fn a_leader_that_stops_while_it_replaces_a_queue_loses_no_binding() {
    let brokers = &mut estate();
    brokers.declare("q", "classic", json!({ "x-max-length": 9 }));
    brokers.stops_after_steps = true;
    brokers.run_pass();
    assert_eq!(has_binding(brokers), [true, false]);
    brokers.converge();
    assert_eq!(has_binding(brokers), [true; 2]);
}

#[test]
fn a_binding_that_is_deleted_just_after_its_queue_was_replaced_stays_deleted() {
    let brokers = &mut estate();
    brokers.declare("q", "classic", json!({ "x-max-length": 9 }));
    brokers.run_pass();
    brokers.sides[1].objects.retain(|key, _| key.kind != Kind::Binding);
    brokers.converge();
    assert_eq!(has_binding(brokers), [false; 2]);
}

#[test]
fn many_deletions_at_once_wait_for_an_operator() {
    let brokers = &mut estate();
    let names = Vec::from_iter((0..21).map(|i| format!("q{i}")));
    names.iter().for_each(|name| brokers.declare(name, "classic", json!({})));
    brokers.converge();
    names.iter().for_each(|name| brokers.delete(0, &queue(name)));
    assert_eq!([brokers.run_pass(), brokers.run_pass()].concat(), [""; 0]);
    assert!(brokers.obstacles().starts_with("a has had many objects deleted at once"));
    brokers.order_sync("a", &["q0"], false);
    assert_eq!(brokers.converge(), [r#"b: delete queue "q0" in "/""#]);
    brokers.order_sync("b", &[], false);
    assert_eq!((brokers.converge().len(), brokers.findings()), (20, String::new()));
}

#[test]
fn a_cluster_from_an_old_backup_gets_what_it_missed_and_spreads_nothing() {
    let brokers = &mut estate();
    brokers.add(0, user("gone"), password("s3cret"));
    brokers.add(0, rights("gone"), json!({}));
    brokers.converge();
    let backup = brokers.sides[0].clone();
    brokers.add(0, user("app"), password("s3cret-2"));
    brokers.add(0, user("new"), password("s3cret"));
    brokers.add(0, rights("new"), json!({}));
    brokers.delete(0, &user("gone"));
    brokers.converge();

    brokers.harness.observe("a", Stopped);
    brokers.sides[0] = backup;
    brokers.harness.observe("a", Confirming);
    let steps = [
        r#"a: update user "app""#,
        r#"a: create user "new""#,
        r#"a: create permission "new" in "/""#,
    ];
    assert_eq!(brokers.converge(), steps);
    assert!(brokers.obstacles().contains(r#"user "gone" (a: present; b: absent)"#));
}

#[test]
fn old_definitions_on_a_running_cluster_are_a_conflict() {
    let brokers = &mut estate();
    let export = brokers.sides[0].objects.clone();
    set_ttl(brokers, 0, 2);
    brokers.converge();
    brokers.sides[0].objects.extend(export);
    assert_eq!([brokers.run_pass(), brokers.run_pass()].concat(), [""; 0]);
    assert!(brokers.obstacles().contains(r#"policy "ttl""#));
}

#[test]
fn what_is_changed_during_an_outage_arrives_before_traffic_returns() {
    let brokers = &mut estate();
    brokers.harness.observe("b", Stopped);
    brokers.add(0, user("app"), password("s3cret-2"));
    brokers.delete(0, &policy("ttl", 0, json!({})).0);
    [Stopped, Confirming].into_iter().for_each(|state| brokers.harness.observe("a1", state));
    brokers.run_pass();
    brokers.harness.observe("b", Confirming);
    brokers.refused = Some(Kind::User);
    assert_eq!(brokers.run_pass(), [r#"b: update user "app""#, r#"b: delete policy "ttl" in "/""#]);
    brokers.harness.run_for(100.0);
    assert_eq!(brokers.harness.publishing(), "aa");
    brokers.refused = None;
    brokers.converge();
    brokers.harness.run_for(1.0);
    assert_eq!(brokers.harness.publishing(), "ab");
}

#[test]
fn a_report_only_pair_is_unready_while_a_password_has_changed_on_one_side_alone() {
    let brokers = &mut estate();
    report_only(brokers);
    brokers.add(0, user("app"), password("s3cret-2"));
    assert_eq!(brokers.run_pass(), [""; 0]);
    assert!(brokers.obstacles().contains(r#"user "app""#));
    brokers.add(1, user("app"), password("s3cret-2-salted-otherwise"));
    brokers.run_pass();
    assert_eq!(brokers.obstacles(), "");

    brokers.add(1, user("app"), password("s3cret-3"));
    brokers.order_sync("b", &["app"], false);
    assert_eq!(brokers.converge(), [r#"a: update user "app""#]);
    assert!(brokers.harness.event_messages(EventKind::Topology).concat().contains("ordered"));
}

#[test]
fn what_was_deleted_without_a_merge_is_a_conflict_under_one() {
    let brokers = &mut estate();
    report_only(brokers);
    brokers.delete(0, &queue("q"));
    brokers.run_pass();
    brokers.harness.apply(synced_fleet(|_| {})).unwrap();
    assert_eq!(brokers.converge(), [""; 0]);
    assert!(brokers.obstacles().ends_with(r#"queue "q" in "/" (a: absent; b: present)"#));
}

#[test]
fn a_user_that_another_vhost_needs_loses_only_its_rights() {
    let brokers = &mut estate();
    brokers.add(1, Key::new(Kind::Permission, "elsewhere", "app"), json!({}));
    brokers.delete(0, &user("app"));
    assert_eq!(brokers.converge(), [r#"b: delete permission "app" in "/""#]);
    assert!(brokers.obstacles().ends_with(r#"deleted from it alone: user "app""#));
}

#[test]
fn an_edit_keeps_the_other_clusters_own_keys_and_fences() {
    let brokers = &mut estate();
    brokers.sides[1].version = (4, 2);
    brokers.sides[0].objects.extend([policy(
        "ttl",
        0,
        json!({ "message-ttl": 1, "ha-mode": "all" }),
    )]);
    let fenced =
        |write: &str| json!({ "write": format!("(?#fenced by tandem)^(?!x).*?(?:{write})") });
    brokers.add(0, rights("app"), fenced(".*"));
    assert_eq!(brokers.converge(), [""; 0]);
    set_ttl(brokers, 1, 2);
    brokers.add(1, rights("app"), json!({ "write": "^q" }));
    brokers.converge();
    assert_eq!(
        brokers.effective_policy(0, &queue("q")),
        json!({ "message-ttl": 2, "ha-mode": "all" })
    );
    assert_eq!(brokers.sides[0].objects[&rights("app")], fenced("^q"));
    brokers.delete(1, &policy("ttl", 0, json!({})).0);
    brokers.converge();
    assert_eq!(
        (brokers.effective_policy(0, &queue("q")), brokers.findings()),
        (json!({ "ha-mode": "all" }), String::new())
    );
}

#[test]
fn a_declared_queue_that_is_made_again_gets_its_bindings_back() {
    let declared = QueueSpec {
        vhost: "/".into(),
        name: "q".into(),
        kind: QueueKind::Quorum,
        arguments: Default::default(),
    };
    let topology = Topology { queues: vec![declared], ..Topology::default() };
    let brokers = &mut FakeBrokers::with(synced_fleet(|pair| pair.topology = topology.into()));
    brokers.bind(("x", "fanout"), &queue("q"), "");
    brokers.converge();
    brokers.delete(1, &queue("q"));
    brokers.converge();
    assert_eq!(has_binding(brokers), [true; 2]);
}

#[test]
fn a_password_from_a_file_that_a_broker_loads_as_it_starts_is_not_passed_on() {
    let brokers = &mut estate();
    [Stopped, Confirming].into_iter().for_each(|state| brokers.harness.observe("b1", state));
    brokers.add(1, user("app"), password("s3cret-0"));
    assert_eq!([brokers.run_pass(), brokers.run_pass()].concat(), [""; 0]);
    assert!(brokers.obstacles().contains(r#"user "app""#));

    brokers.sides[1] = empty_survey();
    assert!(brokers.converge().contains(&r#"b: create user "app""#.to_owned()));
}

#[test]
fn a_backup_from_before_an_order_does_not_undo_it() {
    let brokers = &mut estate();
    (0..2).for_each(|side| set_ttl(brokers, side, 5 + side as u64));
    brokers.converge();
    let backup = brokers.sides[1].clone();
    brokers.order_sync("a", &[], false);
    brokers.converge();
    brokers.harness.observe("b", Stopped);
    brokers.sides[1] = backup;
    brokers.harness.observe("b", Confirming);
    assert_eq!(brokers.converge(), [r#"b: update policy "ttl" in "/""#]);
}

#[test]
fn a_cluster_gets_what_was_created_during_its_outage_before_traffic_returns() {
    let brokers = &mut estate();
    brokers.harness.observe("b", Stopped);
    brokers.declare("new", "classic", json!({}));
    brokers.harness.observe("b", Confirming);
    brokers.refused = Some(Kind::Queue);
    (0..2).for_each(|_| _ = brokers.run_pass());
    brokers.harness.run_for(100.0);
    assert_eq!(brokers.harness.publishing(), "aa");
}

#[test]
fn logins_that_a_broker_loads_before_it_listens_are_not_passed_on() {
    let brokers = &mut estate();
    brokers.harness.observe("b1", Stopped);
    brokers.add(1, user("app"), password("s3cret-0"));
    brokers.add(1, user("revoked"), password("s3cret"));
    brokers.add(1, rights("revoked"), json!({}));
    assert_eq!(brokers.run_pass(), [""; 0]);
    brokers.harness.observe("b1", Confirming);
    assert_eq!(brokers.converge(), [""; 0]);
    let obstacles = brokers.obstacles();
    assert!([r#"user "app""#, r#"user "revoked""#].iter().all(|it| obstacles.contains(it)));
}

#[test]
fn a_classic_queue_that_goes_with_its_broker_is_restored_on_any_release() {
    for version in [(3, 10), (4, 2)] {
        let brokers = &mut estate();
        brokers.sides[1].version = version;
        let mirrored = json!({ "message-ttl": 1, "ha-mode": "all" });
        brokers.sides[0].objects.extend([policy("ttl", 0, mirrored)]);
        if version < (4, 0) {
            // The other cluster has mirrors, and this one has none.
            brokers.sides[0].policies.insert(queue("q"), "ttl".into());
        } else {
            brokers.converge();
        }
        brokers.harness.observe("b1", Stopped);
        brokers.delete(1, &queue("q"));
        brokers.converge();
        assert_eq!(has_binding(brokers), [true; 2], "{version:?}");
    }
}

#[test]
fn a_returning_cluster_gets_new_bindings_though_the_other_is_from_a_backup() {
    let brokers = &mut estate();
    let backup = brokers.sides[0].clone();
    set_ttl(brokers, 0, 2);
    brokers.converge();
    brokers.harness.observe("b", Stopped);
    brokers.sides[0] = backup;
    brokers.bind(("x", "fanout"), &queue("q"), "new");
    brokers.harness.observe("b", Confirming);
    brokers.converge();
    assert_eq!(brokers.sides[1].all(Kind::Binding).count(), 2);
}
