//! When publishers leave a cluster, where they go, and when they return.

use tandem_core::failover::Return;
use tandem_core::health::BrokerState::*;
use tandem_core::history::EventKind;
use tandem_core::spec::{Failback, Federation, SplitBrain};
use tandem_core::state::Command;

use crate::harness::*;

#[test]
fn each_site_uses_its_own_cluster_and_falls_back_to_the_other() {
    let harness = Harness::new();
    assert_eq!(harness.publishing(), "ab");
    assert_eq!(harness.pair_directions("dc1").fallback[0].cluster.as_str(), "b");
    assert_eq!(
        (harness.consuming("dc1").as_str(), harness.consuming("dc2").as_str()),
        ("ab", "ba")
    );
    assert!(harness.state.obstacles(&harness.state.fleet().pairs()["main"]).is_empty());
}

#[test]
fn publishers_leave_a_blocked_cluster_in_the_verdicts_own_entry_and_consumers_stay() {
    let mut harness = Harness::new();
    harness.observe("a", Blocked);

    assert_eq!((harness.publishing().as_str(), harness.consuming("dc1").as_str()), ("bb", "ab"));
    assert_eq!(
        harness.event_messages(EventKind::Moved),
        ["publishers of main in dc1 moved from a to b: a is blocked (memory alarm)"]
    );
    let revision = |kind| harness.events.iter().rfind(|event| event.kind == kind).unwrap().revision;
    assert_eq!(revision(EventKind::Moved), revision(EventKind::Verdict));
}

#[test]
fn a_cluster_that_recovers_fails_and_recovers_gets_its_publishers_back_once() {
    let mut harness = Harness::new();
    harness.observe("a", Stopped);
    harness.observe("a", Confirming);
    harness.run_for(29.0);
    harness.observe("a", Blocked);
    harness.observe("a", Confirming);
    harness.run_for(59.0);
    assert_eq!(harness.publishing(), "bb");
    assert!(
        harness.pair_directions("dc1").reason.contains("stable for 1m, having failed 2 times"),
        "{}",
        harness.pair_directions("dc1").reason
    );

    harness.run_for(1.0);
    assert_eq!(harness.publishing(), "ab");
    assert_eq!(harness.event_messages(EventKind::Moved).len(), 2);
}

#[test]
fn the_stable_period_doubles_up_to_a_limit_and_resets_after_a_quiet_time() {
    let mut harness = Harness::new();
    let mut period = |quiet: f64| {
        harness.run_for(quiet);
        harness.observe("a", Blocked);
        harness.observe("a", Confirming);
        let recovered = harness.now;
        while harness.publishing() != "ab" {
            harness.run_for(1.0);
        }
        (harness.now - recovered).as_secs()
    };
    assert_eq!([0.0; 6].map(&mut period), [30, 60, 120, 240, 480, 480]);
    assert_eq!(period(301.0), 30);
}

#[test]
fn a_return_that_a_new_fault_has_overtaken_does_nothing() {
    let mut harness = Harness::new();
    harness.observe("a", Blocked);
    harness.observe("a", Confirming);
    let late =
        Return { pair: "main".into(), site: "dc1".into(), stable_since: harness.state.revision() };
    harness.observe("a", Blocked);
    harness.observe("a", Confirming);

    assert!(harness.run(Command::Return(late)).unwrap().events.is_empty());
    assert_eq!(harness.publishing(), "bb");
}

#[test]
fn with_both_clusters_bad_publishers_stay_and_the_reason_is_recorded() {
    let mut harness = Harness::new();
    harness.observe("b", Stopped);
    harness.observe("a", Blocked);
    assert_eq!(harness.publishing(), "aa");
    let held = harness.event_messages(EventKind::Held);
    assert!(
        held[0].contains(
            "stay on a: a is blocked (memory alarm), but there is no better cluster: b is down"
        ),
        "{held:?}"
    );

    // With nowhere else to go, a cluster is used as soon as it is back.
    harness.observe("b", Confirming);
    assert_eq!(harness.publishing(), "bb");
}

#[test]
fn a_configuration_error_moves_nothing() {
    let mut harness = Harness::new();
    harness.observe("a", Unknown);
    harness.run_for(60.0);
    assert_eq!(
        (harness.publishing().as_str(), harness.endpoints("dc1").as_str()),
        ("ab", "a1 a2 a3")
    );
}

#[test]
fn publishers_leave_a_partitioned_cluster_and_use_its_majority_only_as_a_last_resort() {
    let mut harness = Harness::new();
    harness.observe("a3", Silent);
    assert_eq!(harness.publishing(), "bb");

    harness.observe("b", Blocked);
    assert_eq!((harness.publishing().as_str(), harness.endpoints("dc1").as_str()), ("aa", "a1 a2"));
}

#[test]
fn under_autoheal_and_ignore_the_brokers_that_confirm_stay_in_use() {
    for policy in [SplitBrain::Autoheal, SplitBrain::Ignore] {
        let mut fleet = fleet();
        fleet.clusters[0].split_brain = policy;
        let mut harness = Harness::with(fleet);
        harness.observe("a3", Silent);

        assert_eq!(
            (harness.publishing().as_str(), harness.endpoints("dc1").as_str()),
            ("ab", "a1 a2")
        );
        assert!(harness.pair_directions("dc1").reason.contains("partitioned"));
    }
}

#[test]
fn with_failback_never_only_an_operator_brings_publishers_back() {
    let mut fleet = fleet();
    fleet.pairs[0].failback = Failback::Never;
    let mut harness = Harness::with(fleet);
    harness.observe("a", Blocked);
    harness.observe("a", Confirming);
    harness.run_for(3600.0);
    assert_eq!(harness.publishing(), "bb");

    harness.run(switch(None, false)).unwrap();
    assert_eq!(harness.publishing(), "ab");
}

#[test]
fn under_exchange_federation_consumers_read_one_copy() {
    let mut fleet = fleet();
    fleet.pairs[0].federation = Federation::Exchange;
    let mut harness = Harness::with(fleet);
    harness.observe("a", Blocked);
    assert_eq!((harness.publishing().as_str(), harness.consuming("dc1").as_str()), ("bb", "a"));

    harness.observe("a", Stopped);
    assert_eq!(harness.consuming("dc1"), "b");
}

#[test]
fn old_flaps_do_not_delay_a_return_from_maintenance() {
    let mut harness = Harness::new();
    [Blocked, Confirming, Blocked, Confirming]
        .into_iter()
        .for_each(|state| harness.observe("a", state));
    harness.run_for(400.0);
    [true, false]
        .into_iter()
        .for_each(|on| _ = harness.run(maintenance("a", None, on, false)).unwrap());
    harness.run_for(30.0);
    assert_eq!(harness.publishing(), "ab");
}
