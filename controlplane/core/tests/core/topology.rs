//! The passes that keep the two clusters of a pair equal.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tandem_core::fleet::{Pass, PassPart};
use tandem_core::health::BrokerState::*;
use tandem_core::history::EventKind;
use tandem_core::objects::{Key, Kind};
use tandem_core::planning::{Balancer, LeaderCounts, is_balanced};
use tandem_core::spec::{Federation, QueueKind, QueueSpec, Sync, Topology};
use tandem_core::state::Command;
use tandem_core::topology::{ClientConnection, Inspection, LinkLogin, Survey};

use crate::fake_brokers::*;
use crate::harness::*;

#[test]
fn a_deletion_that_waits_is_not_undone_and_blocks_a_switch_only_if_the_copy_was_deleted() {
    for (side, obstacles) in
        [(0, ""), (1, r#"b lacks what was deleted from it alone: queue "q" in "/""#)]
    {
        let mut brokers = FakeBrokers::new();
        brokers.create_shared_queue();
        brokers.delete_queue(side);
        assert_eq!([brokers.run_pass(), brokers.run_pass()].concat(), [""; 0]);
        assert_eq!(brokers.obstacles(), obstacles);
        assert_eq!(brokers.harness.run(switch(Some("b"), false)).is_ok(), side == 0);
        assert_eq!(brokers.harness.event_messages(EventKind::Topology).len(), 1);

        brokers.add(side, queue("q"), json!({ "durable": true }));
        assert!(brokers.run_pass()[0].contains("create binding"));
        assert_eq!(brokers.obstacles(), "");
    }
}

#[test]
fn a_missing_object_is_not_a_deletion_after_a_wipe_or_an_outage_or_in_an_incomplete_survey() {
    let mut brokers = FakeBrokers::new();
    brokers.create_shared_queue();
    brokers.sides[0] = empty_survey();
    assert!(brokers.run_pass().contains(&r#"a: create queue "q" in "/""#.to_owned()));
    assert_eq!(brokers.run_pass(), [""; 0]);

    // The cluster comes back from an old copy of its disk, which still has the marker exchange.
    brokers.harness.observe("a", Stopped);
    brokers.delete_queue(0);
    assert_eq!(brokers.run_pass(), [""; 0]);
    brokers.harness.observe("a", Confirming);
    assert_eq!([brokers.run_pass().len(), brokers.run_pass().len()], [2, 0]);

    brokers.delete_queue(1);
    brokers.sides[1].may_be_incomplete = true;
    assert_eq!(brokers.run_pass(), [""; 0]);
    let history = ["a has been wiped, and is to be filled again", "a has been filled again"];
    assert_eq!(brokers.harness.event_messages(EventKind::Topology), history);
}

#[test]
fn what_was_deleted_does_not_return_with_a_wipe() {
    let mut brokers = FakeBrokers::new();
    brokers.create_shared_queue();
    brokers.delete_queue(0);
    brokers.run_pass();
    brokers.sides[0] = empty_survey();
    assert!(!brokers.run_pass().concat().contains("queue"));
}

#[test]
fn traffic_returns_only_after_a_check_that_began_after_the_cluster_came_back() {
    let mut brokers = FakeBrokers::new();
    brokers.harness.observe("a", Stopped);
    let stale = brokers.pass_input().as_of;
    brokers.harness.observe("a", Confirming);
    let part = PassPart::Done {
        complete: true,
        findings: vec![],
        links: vec![],
        changes: BTreeMap::new(),
    };
    brokers.harness.run(Command::Pass(Pass { pair: "main".into(), as_of: stale, part })).unwrap();
    brokers.failing = Some(0);
    assert_eq!(brokers.run_pass(), [""; 0]);
    assert!(
        brokers.harness.run(switch(None, false)).unwrap_err().to_string().contains("not ready")
    );
    brokers.harness.run_for(100.0);
    assert_eq!(brokers.harness.publishing(), "bb");
    assert!(brokers.harness.pair_directions("dc1").reason.ends_with("checked since it came back"));

    brokers.failing = None;
    brokers.run_pass();
    brokers.harness.tick();
    assert_eq!(brokers.harness.publishing(), "ab");
}

#[test]
fn a_report_only_pair_fails_over_and_names_what_the_standby_lacks_while_the_other_is_down() {
    let mut brokers = FakeBrokers::new();
    brokers.harness.apply(synced_fleet(|pair| pair.sync = Sync::ReportOnly)).unwrap();
    brokers.add(0, queue("q"), json!({}));
    brokers.run_pass();
    brokers.harness.observe("a", Stopped);
    brokers.run_pass();
    assert_eq!(brokers.harness.publishing(), "bb");
    assert!(
        brokers.harness.pair_directions("dc1").reason.ends_with(r#"; b lacks queue "q" in "/""#)
    );
}

#[test]
fn only_the_routes_users_and_the_settings_that_both_versions_support_are_copied() {
    let mut brokers = FakeBrokers::new();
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
    assert_eq!(brokers.run_pass(), expected);
    let (key, copy) = policy("mixed", 0, json!({ "expires": 9 }));
    assert_eq!((brokers.run_pass().len(), &brokers.sides[1].objects[&key]), (0, &copy));
    assert_eq!(brokers.obstacles(), "");

    brokers.sides[1].objects.extend([policy("ha", 0, json!({ "expires": 1 }))]);
    assert_eq!(brokers.run_pass(), [""; 0], "a's policy of that name was replaced");
    assert!(brokers.obstacles().ends_with(r#"in policy "ha" in "/""#));
}

#[test]
fn a_queue_lost_with_its_broker_or_expired_as_a_copy_is_recreated_with_its_binding() {
    let mut brokers = FakeBrokers::new();
    brokers.create_shared_queue();
    brokers.sides[0].expiring_queues.insert(queue("q"));
    brokers.delete_queue(1);
    assert_eq!([brokers.run_pass().len(), brokers.run_pass().len()], [2, 0]);

    let classic = json!({ "arguments": { "x-queue-type": "classic" } });
    brokers.add(1, queue("q"), classic);
    brokers.harness.observe("a1", Stopped);
    brokers.delete_queue(0);
    assert_eq!([brokers.run_pass().len(), brokers.run_pass().len()], [2, 0]);
}

#[test]
fn a_queue_that_is_deleted_during_an_alarm_stays_deleted() {
    let mut brokers = FakeBrokers::new();
    brokers.declare("q", "classic", json!({}));
    brokers.converge();
    brokers.harness.observe("a", Blocked);
    brokers.delete_queue(0);
    assert_eq!(brokers.converge(), [r#"b: delete queue "q" in "/""#]);
}

#[test]
fn a_report_only_pair_returns_to_a_cluster_unless_it_lost_objects() {
    for (wipe, publishing) in [(false, "ab"), (true, "bb")] {
        let mut brokers = FakeBrokers::new();
        brokers.create_shared_queue();
        brokers.harness.apply(synced_fleet(|pair| pair.sync = Sync::ReportOnly)).unwrap();
        brokers.add(1, queue("only-on-b"), json!({}));
        brokers.harness.observe("a", Stopped);
        if wipe {
            brokers.sides[0] = empty_survey();
        }
        brokers.harness.observe("a", Confirming);
        brokers.run_pass();
        brokers.run_pass();
        brokers.harness.run_for(31.0);
        assert_eq!(brokers.harness.publishing(), publishing);
    }
}

#[test]
fn tandem_adds_no_links_if_a_policy_uses_every_upstream() {
    let mut brokers = FakeBrokers::new();
    brokers.sides[0].objects.extend([policy(
        "theirs",
        0,
        json!({ "federation-upstream-set": "all" }),
    )]);
    brokers.harness.apply(synced_fleet(|pair| pair.federation = Federation::Queue)).unwrap();
    assert_eq!(brokers.run_pass(), [""; 0]);
    assert!(
        brokers
            .harness
            .event_messages(EventKind::Readiness)
            .concat()
            .contains("left to your own links")
    );
}

#[test]
fn declared_queues_are_recreated_and_mirroring_needs_rabbitmq_3() {
    let spec = QueueSpec {
        vhost: "/".into(),
        name: "q.1".into(),
        kind: QueueKind::Mirrored,
        arguments: Default::default(),
    };
    let topology = Arc::new(Topology { queues: vec![spec], ..Topology::default() });
    let mut brokers = FakeBrokers::with(synced_fleet(|pair| pair.topology = topology));
    let mirror = &brokers.sides[1].objects[&Key::new(Kind::Policy, "/", "mirror.q.1")];
    assert_eq!(mirror["pattern"], r"^q\.1\z");
    assert_eq!(
        brokers.sides[0].objects.remove(&queue("q.1")).unwrap()["arguments"]["x-queue-mode"],
        "lazy"
    );
    assert_eq!(brokers.run_pass(), [r#"a: create queue "q.1" in "/""#]);

    brokers.sides[1] = Survey { version: (4, 2), ..empty_survey() };
    brokers.run_pass();
    assert!(brokers.obstacles().starts_with("b has no mirrored queues"), "{}", brokers.obstacles());
}

#[test]
fn a_check_has_advice_on_versions_brokers_queues_and_clients() {
    let mut brokers = FakeBrokers::new();
    brokers.sides[1].version = (4, 2);
    (brokers.sides[0].transient_queues, brokers.sides[0].unreplicated_queues) =
        (vec![queue("t"), queue("amq.gen-1")], vec![queue("u")]);
    brokers.sides[0].load.queues = 5_001;
    let single = json!({ "arguments": { "x-single-active-consumer": true } });
    brokers.sides[0].objects.insert(queue("s"), single);
    let client = |name: &str, user: &str| ClientConnection {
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
        ..Inspection::default()
    };
    let advice =
        brokers.pass_input().advise(&brokers.sides.clone().map(Ok), &[Some(inspection), None]);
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
    let mut fleet = synced_fleet(|_| {});
    fleet.clusters[1].capacity.connections = Some(9);
    let mut brokers = FakeBrokers::with(fleet);
    brokers.sides.iter_mut().for_each(|side| side.load.connections = 5);
    brokers.run_pass();
    assert_eq!(brokers.obstacles(), "b has too little room for both sites' connections");
}

#[test]
fn leaders_are_rebalanced_automatically_only_after_a_stable_period_and_never_during_a_fault() {
    let spread = |counts: &[u64]| {
        counts
            .iter()
            .enumerate()
            .map(|(i, n)| (i.to_string(), LeaderCounts { replicated: *n, unreplicated: 9 }))
            .collect()
    };
    assert_eq!(
        [[1, 0], [2, 0], [100, 90], [100, 89]].map(|counts| is_balanced(&spread(&counts))),
        [true, false, true, false]
    );
    assert!(is_balanced(&spread(&[2, 2, 0])) && !is_balanced(&spread(&[3, 1, 0])));

    let mut fleet = fleet();
    fleet.clusters[0].auto_balance = true;
    let (mut harness, mut balancer) = (Harness::with(fleet), Balancer::default());
    let due = |harness: &mut Harness, balancer: &Balancer, after: u64| {
        harness.now += Duration::from_secs(after);
        balancer.candidates(&harness.state, harness.proposal(freeze(true)).at, harness.now).len()
    };
    assert_eq!([due(&mut harness, &balancer, 29), due(&mut harness, &balancer, 1)], [0, 1]);
    balancer.record_rebalance("a".into(), harness.now);
    assert_eq!([due(&mut harness, &balancer, 599), due(&mut harness, &balancer, 1)], [0, 1]);
    harness.observe("b1", Stopped);
    assert_eq!(due(&mut harness, &balancer, 600), 0);
    assert!(
        harness
            .run(Command::Rebalance("a".into()))
            .unwrap_err()
            .to_string()
            .contains("b is degraded")
    );
}

#[test]
fn a_plan_is_out_of_date_once_its_pair_its_clusters_or_its_vhost_have_changed() {
    type Change = fn(&mut Harness);
    let changes: [Change; 5] = [
        |harness| _ = harness.apply(synced_fleet(|pair| pair.sync = Sync::ReportOnly)).unwrap(),
        |harness| _ = harness.run(Command::Detach("main".into())).unwrap(),
        |harness| {
            let mut fleet = synced_fleet(|_| {});
            fleet.clusters[0].brokers[0].management = "http://elsewhere".into();
            harness.apply(fleet).unwrap();
        },
        |harness| {
            let prune = tandem_core::spec::ApplyOptions { prune: true, overwrite: false };
            let fleet = tandem_core::spec::FleetSpec { routes: vec![], ..synced_fleet(|_| {}) };
            harness.apply_with(fleet, prune).unwrap();
        },
        |harness| [Stopped, Confirming].into_iter().for_each(|state| harness.observe("b", state)),
    ];
    for (i, change) in changes.into_iter().enumerate() {
        let mut brokers = FakeBrokers::new();
        let input = brokers.pass_input();
        brokers.harness.run(freeze(false)).unwrap();
        assert!(input.is_current(&brokers.harness.state, "/"));
        change(&mut brokers.harness);
        assert!(!input.is_current(&brokers.harness.state, "/"), "change {i}");
    }
}

#[test]
fn an_auto_delete_exchange_is_copied_only_once_two_passes_have_seen_it() {
    for (auto_delete, steps) in [(false, [1, 0]), (true, [0, 1])] {
        let mut brokers = FakeBrokers::new();
        brokers.converge();
        brokers.add(0, exchange("x"), json!({ "type": "fanout", "auto_delete": auto_delete }));
        assert_eq!([brokers.run_pass().len(), brokers.run_pass().len()], steps);
        assert!(brokers.sides[1].objects.contains_key(&exchange("x")));
    }
}

#[test]
fn a_vhosts_policies_and_limits_are_written_in_turn_and_its_queues_side_by_side() {
    let mut brokers = FakeBrokers::new();
    brokers.converge();
    for name in ["one", "two"] {
        brokers.sides[0].objects.extend([policy(name, 0, json!({ "message-ttl": 1 }))]);
        brokers.add(0, queue(name), json!({ "durable": true }));
    }
    for limit in ["max-connections", "max-queues"] {
        let key = Key::new(Kind::VhostLimit, "/", limit);
        brokers.add(0, key, json!({ "limit": limit, "value": 500 }));
    }
    let (input, surveys) = (brokers.pass_input(), brokers.sides.clone().map(Ok));
    let logins =
        |_: &str| LinkLogin { user: "u".into(), password: "pw".into(), hash: "hash".into() };
    let plan = input.plan(&surveys, &logins, &mut brokers.direct_clients, brokers.harness.now);
    let lists = plan.stages().concat();
    let mut lists = Vec::from_iter(lists.iter().map(|it| (plan.steps[it[0]].key.kind, it.len())));
    lists.sort_by_key(|(kind, length)| (*length, *kind == Kind::VhostLimit));
    assert_eq!(
        lists,
        [(Kind::Queue, 1), (Kind::Queue, 1), (Kind::Policy, 2), (Kind::VhostLimit, 2)]
    );
}
