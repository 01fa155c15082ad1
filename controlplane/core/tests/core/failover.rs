use tandem_core::command::{Command, Return};
use tandem_core::event::EventKind;
use tandem_core::fleet::{Failback, Federation, SplitBrain};
use tandem_core::verdict::BrokerState::*;

use crate::world::*;

#[test]
fn each_site_uses_its_own_cluster_and_falls_back_to_the_other() {
    let world = World::new();
    assert_eq!(world.publishing(), "ab");
    assert_eq!(world.heading("dc1").fallback[0].cluster.as_str(), "b");
    assert_eq!((world.consuming("dc1").as_str(), world.consuming("dc2").as_str()), ("ab", "ba"));
    assert!(world.state.obstacles(&world.state.pairs["main"]).is_empty());
}

#[test]
fn publishers_leave_a_blocked_cluster_in_the_verdicts_own_entry_and_consumers_stay() {
    let mut world = World::new();
    world.see("a", Blocked);

    assert_eq!((world.publishing().as_str(), world.consuming("dc1").as_str()), ("bb", "ab"));
    assert_eq!(
        world.messages(EventKind::Moved),
        ["publishers of main in dc1 moved from a to b: a is blocked (memory alarm)"]
    );
    let revision = |kind| world.events.iter().rfind(|event| event.kind == kind).unwrap().revision;
    assert_eq!(revision(EventKind::Moved), revision(EventKind::Verdict));
}

#[test]
fn a_cluster_that_recovers_fails_and_recovers_gets_its_publishers_back_once() {
    let mut world = World::new();
    world.see("a", Stopped);
    world.see("a", Confirming);
    world.pass(29.0);
    world.see("a", Blocked);
    world.see("a", Confirming);
    world.pass(59.0);
    assert_eq!(world.publishing(), "bb");
    assert!(
        world.heading("dc1").reason.contains("stable for 1m, having failed 2 times"),
        "{}",
        world.heading("dc1").reason
    );

    world.pass(1.0);
    assert_eq!(world.publishing(), "ab");
    assert_eq!(world.messages(EventKind::Moved).len(), 2);
}

#[test]
fn the_stable_period_doubles_up_to_a_limit_and_is_forgiven() {
    let mut world = World::new();
    let mut period = |quiet: f64| {
        world.pass(quiet);
        world.see("a", Blocked);
        world.see("a", Confirming);
        let recovered = world.now;
        while world.publishing() != "ab" {
            world.pass(1.0);
        }
        (world.now - recovered).as_secs()
    };
    assert_eq!([0.0; 6].map(&mut period), [30, 60, 120, 240, 480, 480]);
    assert_eq!(period(301.0), 30);
}

#[test]
fn a_return_that_a_new_fault_has_overtaken_does_nothing() {
    let mut world = World::new();
    world.see("a", Blocked);
    world.see("a", Confirming);
    let late =
        Return { pair: "main".into(), site: "dc1".into(), stable_since: world.state.revision };
    world.see("a", Blocked);
    world.see("a", Confirming);

    assert!(world.run(Command::Return(late)).unwrap().events.is_empty());
    assert_eq!(world.publishing(), "bb");
}

#[test]
fn with_both_clusters_bad_publishers_stay_and_the_reason_is_recorded() {
    let mut world = World::new();
    world.see("b", Stopped);
    world.see("a", Blocked);
    assert_eq!(world.publishing(), "aa");
    let held = world.messages(EventKind::Held);
    assert!(
        held[0].contains(
            "stay on a: a is blocked (memory alarm), but there is no better cluster: b is down"
        ),
        "{held:?}"
    );

    // With nowhere else to go, a cluster is used as soon as it is back.
    world.see("b", Confirming);
    assert_eq!(world.publishing(), "bb");
}

#[test]
fn a_configuration_error_moves_nothing() {
    let mut world = World::new();
    world.see("a", Unknown);
    world.pass(60.0);
    assert_eq!((world.publishing().as_str(), world.endpoints("dc1").as_str()), ("ab", "a1 a2 a3"));
}

#[test]
fn a_partitioned_cluster_is_left_whole_and_its_majority_used_only_otherwise() {
    let mut world = World::new();
    world.see("a3", Silent);
    assert_eq!(world.publishing(), "bb");

    world.see("b", Blocked);
    assert_eq!((world.publishing().as_str(), world.endpoints("dc1").as_str()), ("aa", "a1 a2"));
}

#[test]
fn under_autoheal_and_ignore_the_brokers_that_confirm_stay_in_use() {
    for policy in [SplitBrain::Autoheal, SplitBrain::Ignore] {
        let mut fleet = fleet();
        fleet.clusters[0].split_brain = policy;
        let mut world = World::with(fleet);
        world.see("a3", Silent);

        assert_eq!((world.publishing().as_str(), world.endpoints("dc1").as_str()), ("ab", "a1 a2"));
        assert!(world.heading("dc1").reason.contains("partitioned"));
    }
}

#[test]
fn with_failback_never_only_an_operator_brings_publishers_back() {
    let mut fleet = fleet();
    fleet.pairs[0].failback = Failback::Never;
    let mut world = World::with(fleet);
    world.see("a", Blocked);
    world.see("a", Confirming);
    world.pass(3600.0);
    assert_eq!(world.publishing(), "bb");

    world.run(switch(None, false)).unwrap();
    assert_eq!(world.publishing(), "ab");
}

#[test]
fn under_exchange_federation_consumers_read_one_copy() {
    let mut fleet = fleet();
    fleet.pairs[0].federation = Federation::Exchange;
    let mut world = World::with(fleet);
    world.see("a", Blocked);
    assert_eq!((world.publishing().as_str(), world.consuming("dc1").as_str()), ("bb", "a"));

    world.see("a", Stopped);
    assert_eq!(world.consuming("dc1"), "b");
}

#[test]
fn flaps_that_were_forgiven_do_not_delay_a_return_from_maintenance() {
    let mut world = World::new();
    [Blocked, Confirming, Blocked, Confirming].into_iter().for_each(|state| world.see("a", state));
    world.pass(400.0);
    [true, false]
        .into_iter()
        .for_each(|on| _ = world.run(maintenance("a", None, on, false)).unwrap());
    world.pass(30.0);
    assert_eq!(world.publishing(), "ab");
}
