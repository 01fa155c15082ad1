//! Passes over a pair that keep its clusters equal.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tandem_core::balance::{Balancer, Leaders, is_even};
use tandem_core::command::Command;
use tandem_core::event::EventKind;
use tandem_core::fleet::{Federation, Sync};
use tandem_core::readiness::{Pass, PassPart};
use tandem_core::topology::*;
use tandem_core::verdict::BrokerState::*;

use crate::brokers::*;
use crate::world::*;

#[test]
fn a_deletion_stays_and_is_not_passed_on_and_bars_a_switch_only_if_it_was_the_copy() {
    for (side, obstacles) in
        [(0, ""), (1, r#"b lacks what was deleted from it alone: queue "q" in "/""#)]
    {
        let mut brokers = Brokers::new();
        brokers.shared_queue();
        brokers.delete_queue(side);
        assert_eq!([brokers.pass(), brokers.pass()].concat(), [""; 0]);
        assert_eq!(brokers.obstacles(), obstacles);
        assert_eq!(brokers.world.run(switch(Some("b"), false)).is_ok(), side == 0);
        assert_eq!(brokers.world.messages(EventKind::Topology).len(), 1);

        brokers.add(side, queue("q"), json!({ "durable": true }));
        assert!(brokers.pass()[0].contains("create binding"));
        assert_eq!(brokers.obstacles(), "");
    }
}

#[test]
fn a_loss_is_no_deletion_after_a_wipe_or_an_outage_or_in_a_list_that_shifted() {
    let mut brokers = Brokers::new();
    brokers.shared_queue();
    brokers.sides[0] = blank();
    assert!(brokers.pass().contains(&r#"a: create queue "q" in "/""#.to_owned()));
    assert_eq!(brokers.pass(), [""; 0]);

    // As from an old copy of its disk, which has the mark.
    brokers.world.see("a", Stopped);
    brokers.delete_queue(0);
    assert_eq!(brokers.pass(), [""; 0]);
    brokers.world.see("a", Confirming);
    assert_eq!([brokers.pass().len(), brokers.pass().len()], [2, 0]);

    brokers.delete_queue(1);
    brokers.sides[1].shifted = true;
    assert_eq!(brokers.pass(), [""; 0]);
    let history = ["a has been wiped, and is to be filled again", "a has been filled again"];
    assert_eq!(brokers.world.messages(EventKind::Topology), history);
}

#[test]
fn what_was_deleted_does_not_return_with_a_wipe() {
    let mut brokers = Brokers::new();
    brokers.shared_queue();
    brokers.delete_queue(0);
    brokers.pass();
    brokers.sides[0] = blank();
    assert!(!brokers.pass().concat().contains("queue"));
}

#[test]
fn traffic_returns_only_after_a_check_that_began_after_the_cluster_came_back() {
    let mut brokers = Brokers::new();
    brokers.world.see("a", Stopped);
    let stale = brokers.brief().as_of;
    brokers.world.see("a", Confirming);
    let part = PassPart::Done {
        complete: true,
        findings: vec![],
        links: vec![],
        changes: BTreeMap::new(),
    };
    brokers.world.run(Command::Pass(Pass { pair: "main".into(), as_of: stale, part })).unwrap();
    brokers.failing = Some(0);
    assert_eq!(brokers.pass(), [""; 0]);
    assert!(brokers.world.run(switch(None, false)).unwrap_err().to_string().contains("not ready"));
    brokers.world.pass(100.0);
    assert_eq!(brokers.world.publishing(), "bb");
    assert!(brokers.world.heading("dc1").reason.ends_with("checked since it came back"));

    brokers.failing = None;
    brokers.pass();
    brokers.world.tick();
    assert_eq!(brokers.world.publishing(), "ab");
}

#[test]
fn a_pair_that_is_reported_on_fails_over_and_says_what_is_missing_even_when_the_other_is_dead() {
    let mut brokers = Brokers::new();
    brokers.world.apply(synced(|pair| pair.sync = Sync::ReportOnly)).unwrap();
    brokers.add(0, queue("q"), json!({}));
    brokers.pass();
    brokers.world.see("a", Stopped);
    brokers.pass();
    assert_eq!(brokers.world.publishing(), "bb");
    assert!(brokers.world.heading("dc1").reason.ends_with(r#"; b lacks queue "q" in "/""#));
}

#[test]
fn only_the_routes_users_and_what_both_versions_know_are_copied() {
    let mut brokers = Brokers::new();
    brokers.sides[1].version = (4, 2);
    for (user, vhost) in [("app", "/"), ("guest", "/"), ("other", "elsewhere")] {
        brokers.add(0, Key::new(Kind::User, "", user), json!({}));
        brokers.add(0, Key::new(Kind::Permission, vhost, user), json!({}));
    }
    let mixed = policy(
        "mixed",
        0,
        json!({ "ha-mode": "all", "expires": 9, "federation-upstream": "theirs" }),
    );
    brokers.sides[0].objects.extend([mixed, policy("ha", 0, json!({ "ha-mode": "all" }))]);
    let expected = [
        r#"b: create user "app""#,
        r#"b: create policy "mixed" in "/""#,
        r#"b: create permission "app" in "/""#,
    ];
    assert_eq!(brokers.pass(), expected);
    let (key, copy) = policy("mixed", 0, json!({ "expires": 9 }));
    assert_eq!((brokers.pass().len(), &brokers.sides[1].objects[&key]), (0, &copy));
    assert_eq!(brokers.obstacles(), "");

    brokers.sides[1].objects.extend([policy("ha", 0, json!({ "expires": 1 }))]);
    assert_eq!(brokers.pass(), [""; 0], "a's policy of that name was replaced");
    assert!(brokers.obstacles().ends_with(r#"in policy "ha" in "/""#));
}

#[test]
fn a_queue_that_went_with_its_broker_or_expired_as_a_copy_is_made_again_with_its_binding() {
    let mut brokers = Brokers::new();
    brokers.shared_queue();
    brokers.sides[0].expiring_queues.insert(queue("q"));
    brokers.delete_queue(1);
    assert_eq!([brokers.pass().len(), brokers.pass().len()], [2, 0]);

    let classic = json!({ "arguments": { "x-queue-type": "classic" } });
    brokers.add(1, queue("q"), classic);
    brokers.world.see("a1", Stopped);
    brokers.delete_queue(0);
    assert_eq!([brokers.pass().len(), brokers.pass().len()], [2, 0]);
}

#[test]
fn a_queue_that_is_deleted_during_an_alarm_stays_deleted() {
    let mut brokers = Brokers::new();
    brokers.declare("q", "classic", json!({}));
    brokers.settle();
    brokers.world.see("a", Blocked);
    brokers.delete_queue(0);
    assert_eq!(brokers.settle(), [""; 0]);
    assert!(brokers.findings().contains(r#"b still has what was deleted from the other cluster"#));
}

#[test]
fn a_pair_that_is_reported_on_returns_to_what_it_left_but_not_to_less() {
    for (wipe, publishing) in [(false, "ab"), (true, "bb")] {
        let mut brokers = Brokers::new();
        brokers.shared_queue();
        brokers.world.apply(synced(|pair| pair.sync = Sync::ReportOnly)).unwrap();
        brokers.add(1, queue("only-on-b"), json!({}));
        brokers.world.see("a", Stopped);
        if wipe {
            brokers.sides[0] = blank();
        }
        brokers.world.see("a", Confirming);
        brokers.pass();
        brokers.pass();
        brokers.world.pass(31.0);
        assert_eq!(brokers.world.publishing(), publishing);
    }
}

#[test]
fn a_policy_with_every_upstream_keeps_tandems_away() {
    let mut brokers = Brokers::new();
    brokers.sides[0].objects.extend([policy(
        "theirs",
        0,
        json!({ "federation-upstream-set": "all" }),
    )]);
    brokers.world.apply(synced(|pair| pair.federation = Federation::Queue)).unwrap();
    assert_eq!(brokers.pass(), [""; 0]);
    assert!(
        brokers.world.messages(EventKind::Readiness).concat().contains("left to your own links")
    );
}

#[test]
fn what_is_declared_comes_back_and_mirroring_needs_rabbitmq_3() {
    let spec = QueueSpec {
        vhost: "/".into(),
        name: "q.1".into(),
        kind: QueueKind::Mirrored,
        arguments: Default::default(),
    };
    let topology = Arc::new(Topology { queues: vec![spec], ..Topology::default() });
    let mut brokers = Brokers::with(synced(|pair| pair.topology = topology));
    let mirror = &brokers.sides[1].objects[&Key::new(Kind::Policy, "/", "mirror.q.1")];
    assert_eq!(mirror["pattern"], r"^q\.1\z");
    assert_eq!(
        brokers.sides[0].objects.remove(&queue("q.1")).unwrap()["arguments"]["x-queue-mode"],
        "lazy"
    );
    assert_eq!(brokers.pass(), [r#"a: create queue "q.1" in "/""#]);

    brokers.sides[1] = Survey { version: (4, 2), ..blank() };
    brokers.pass();
    assert!(brokers.obstacles().starts_with("b has no mirrored queues"), "{}", brokers.obstacles());
}

#[test]
fn a_check_has_advice_on_versions_brokers_queues_and_clients() {
    let mut brokers = Brokers::new();
    brokers.sides[1].version = (4, 2);
    (brokers.sides[0].transient_queues, brokers.sides[0].unreplicated_queues) =
        (vec![queue("t"), queue("amq.gen-1")], vec![queue("u")]);
    brokers.sides[0].load.queues = 5_001;
    let single = json!({ "arguments": { "x-single-active-consumer": true } });
    brokers.sides[0].objects.insert(queue("s"), single);
    let client = |name: &str, user: &str| Client {
        vhost: "/".into(),
        user: user.into(),
        host: "h".into(),
        connection: String::new(),
        channels: 1,
        name: Some(name.into()),
    };
    let inspection = Inspection {
        members: ["r1", "r2", "r3"].map(String::from).into(),
        brokers: [("a1", "r1"), ("a2", "r1"), ("a3", "r3")]
            .map(|(broker, node)| (broker.into(), node.into()))
            .into(),
        clients: vec![client("tandem node dc1-1", "tandem"), client("billing", "app")],
        feature_flags: BTreeMap::new(),
    };
    let advice = brokers.brief().advise(&brokers.sides.clone().map(Ok), &[Some(inspection), None]);
    let advice: Vec<String> = advice
        .iter()
        .map(|finding| format!("{} {}: {:.40}", finding.cluster, finding.kind, finding.detail))
        .collect();
    let expected = [
        "a unknown: room for both sites' messages",
        "b unknown: room for both sites' messages, its membe",
        "b versions: messages of 16 MiB, not 128; frames of 8",
        "a brokers: r1 is listed twice, r2 is not listed",
        r#"a unreplicated: queue "u" in "/""#,
        r#"a transient: queue "t" in "/""#,
        r#"a single-consumer: queue "s" in "/""#,
        "a many-queues: 5001, which is over 5000",
        r#"a direct-clients: user "app" from h"#,
        "a split-brain: pause-minority",
        "b split-brain: pause-minority",
    ];
    assert_eq!(advice, expected);
}

#[test]
fn too_little_room_makes_a_pair_unready() {
    let mut fleet = synced(|_| {});
    fleet.clusters[1].capacity.connections = Some(9);
    let mut brokers = Brokers::with(fleet);
    brokers.sides.iter_mut().for_each(|side| side.load.connections = 5);
    brokers.pass();
    assert_eq!(brokers.obstacles(), "b has too little room for both sites' connections");
}

#[test]
fn leaders_are_rebalanced_unasked_only_in_a_calm_and_never_during_a_fault() {
    let spread = |counts: &[u64]| {
        counts
            .iter()
            .enumerate()
            .map(|(i, n)| (i.to_string(), Leaders { replicated: *n, fixed: 9 }))
            .collect()
    };
    assert_eq!(
        [[1, 0], [2, 0], [100, 90], [100, 89]].map(|counts| is_even(&spread(&counts))),
        [true, false, true, false]
    );
    assert!(is_even(&spread(&[2, 2, 0])) && !is_even(&spread(&[3, 1, 0])));

    let mut fleet = fleet();
    fleet.clusters[0].auto_balance = true;
    let (mut world, mut balancer) = (World::with(fleet), Balancer::default());
    let due = |world: &mut World, balancer: &Balancer, after: u64| {
        world.now += Duration::from_secs(after);
        balancer.candidates(&world.state, world.proposal(freeze(true)).at, world.now).len()
    };
    assert_eq!([due(&mut world, &balancer, 29), due(&mut world, &balancer, 1)], [0, 1]);
    balancer.rebalanced("a".into(), world.now);
    assert_eq!([due(&mut world, &balancer, 599), due(&mut world, &balancer, 1)], [0, 1]);
    world.see("b1", Stopped);
    assert_eq!(due(&mut world, &balancer, 600), 0);
    assert!(
        world
            .run(Command::Rebalance("a".into()))
            .unwrap_err()
            .to_string()
            .contains("b is degraded")
    );
}

#[test]
fn a_plan_is_out_of_date_once_its_pair_its_clusters_or_its_vhost_have_changed() {
    type Change = fn(&mut World);
    let changes: [Change; 5] = [
        |world| _ = world.apply(synced(|pair| pair.sync = Sync::ReportOnly)).unwrap(),
        |world| _ = world.run(Command::Detach("main".into())).unwrap(),
        |world| {
            let mut fleet = synced(|_| {});
            fleet.clusters[0].brokers[0].management = "http://elsewhere".into();
            world.apply(fleet).unwrap();
        },
        |world| {
            let prune = tandem_core::fleet::ApplyOptions { prune: true, overwrite: false };
            let fleet = tandem_core::fleet::FleetSpec { routes: vec![], ..synced(|_| {}) };
            world.apply_with(fleet, prune).unwrap();
        },
        |world| [Stopped, Confirming].into_iter().for_each(|state| world.see("b", state)),
    ];
    for (i, change) in changes.into_iter().enumerate() {
        let mut brokers = Brokers::new();
        let brief = brokers.brief();
        brokers.world.run(freeze(false)).unwrap();
        assert!(brokers.world.state.is_current(&brief, "/"));
        change(&mut brokers.world);
        assert!(!brokers.world.state.is_current(&brief, "/"), "change {i}");
    }
}
