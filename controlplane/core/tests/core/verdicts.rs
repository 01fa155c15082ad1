//! How the nodes' observations of brokers become a verdict on a cluster.

use tandem_core::health::BrokerState::*;
use tandem_core::health::Health;
use tandem_core::history::EventKind;

use crate::harness::*;

#[test]
fn each_condition_of_the_brokers_has_its_verdict() {
    let cases = [
        ([Confirming, Confirming, Confirming], Health::Healthy),
        ([Confirming, Blocked, Stalled], Health::Blocked),
        ([Confirming, Confirming, Stopped], Health::Degraded),
        ([Confirming, Confirming, Unknown], Health::Degraded),
        ([Confirming, Confirming, Silent], Health::Partitioned),
        ([Confirming, Confirming, Stalled], Health::Partitioned),
        ([Stalled, Stalled, Silent], Health::Partitioned),
        ([Stalled, Stopped, Stopped], Health::Down),
        ([Silent, Silent, Stopped], Health::Down),
        ([Unknown, Stopped, Stopped], Health::Down),
        ([Unknown, Unknown, Unknown], Health::Unknown),
    ];
    for (brokers, health) in cases {
        let mut harness = Harness::new();
        for (broker, state) in ["a1", "a2", "a3"].into_iter().zip(brokers) {
            harness.observe(broker, state);
        }
        harness.run_for(2.0);
        assert_eq!(harness.health("a", "dc1"), health, "{brokers:?}");
    }
}

#[test]
fn one_nodes_observation_is_enough_for_an_alarm_but_not_for_an_outage() {
    let mut harness = Harness::new();
    harness.observe_from("dc1-1", "a", Silent);
    assert_eq!(harness.health("a", "dc1"), Health::Healthy);

    harness.observe_from("dc1-1", "a", Blocked);
    assert_eq!(harness.health("a", "dc1"), Health::Blocked);
}

#[test]
fn a_dead_nodes_last_observation_expires() {
    let mut harness = Harness::new();
    harness.reporting_nodes.retain(|(node, _)| *node != "dc1-2");
    harness.observe("a", Stopped);
    harness.run_for(1.0);
    assert_eq!(harness.publishing(), "bb");
}

#[test]
fn verdicts_are_per_site() {
    let mut harness = Harness::new();
    harness.observe_from("dc2", "a", Silent);

    assert_eq!(
        (harness.health("a", "dc1"), harness.health("a", "dc2")),
        (Health::Healthy, Health::Down)
    );
    assert_eq!((harness.consuming("dc1").as_str(), harness.consuming("dc2").as_str()), ("ab", "b"));
    assert!(harness.pair_directions("dc2").fallback.is_empty());
}

#[test]
fn a_slow_confirm_is_tolerated_longer_where_it_cannot_be_a_partition() {
    let mut one_broker = fleet();
    one_broker.clusters[0] = cluster("a", "dc1", 1);
    for (fleet, tolerated_seconds) in [(fleet(), 1.4), (one_broker, 4.9)] {
        let mut harness = Harness::with(fleet);
        harness.observe("a1", Stalled);
        harness.run_for(tolerated_seconds);
        assert_eq!(harness.publishing(), "ab");
        harness.run_for(0.2);
        assert_eq!(harness.publishing(), "bb");
    }
}

#[test]
fn a_rolling_restart_with_reboots_and_slow_elections_moves_nothing() {
    let mut harness = Harness::new();
    for (broker, others) in [("a1", "a2 a3"), ("a2", "a1 a3"), ("a3", "a1 a2")] {
        harness.observe(broker, Stopped);
        others.split(' ').for_each(|other| harness.observe(other, Stalled));
        harness.run_for(4.0);
        others.split(' ').for_each(|other| harness.observe(other, Confirming));
        for (state, seconds) in [(Silent, 60.0), (Stopped, 5.0), (Stalled, 4.0)] {
            harness.observe(broker, state);
            harness.run_for(seconds);
            assert_eq!(
                (harness.health("a", "dc1"), harness.endpoints("dc1")),
                (Health::Degraded, others.to_owned())
            );
        }
        harness.observe(broker, Confirming);
    }
    assert_eq!(harness.endpoints("dc1"), "a1 a2 a3");
    assert_eq!(harness.event_messages(EventKind::Moved), [""; 0]);
}

#[test]
fn a_site_whose_nodes_are_gone_fails_over_on_an_alarm_but_not_on_silence() {
    let mut harness = Harness::new();
    harness.reporting_nodes.retain(|(_, site)| *site != "dc1");
    harness.observe("a", Silent);
    harness.run_for(10.0);
    assert_eq!(
        (harness.health("a", "dc1"), harness.publishing().as_str()),
        (Health::Unknown, "ab")
    );

    harness.observe("a", Blocked);
    assert_eq!(harness.publishing(), "bb");
}

#[test]
fn nothing_enters_the_log_while_nothing_changes() {
    let mut harness = Harness::new();
    harness.observe("a", Blocked);
    let revision = harness.state.revision();
    harness.run_for(600.0);
    assert_eq!(harness.state.revision(), revision);
}

#[test]
fn an_alarm_does_not_bring_a_stalled_broker_back() {
    let mut harness = Harness::new();
    harness.observe("a3", Stalled);
    harness.run_for(2.0);
    harness.observe("a1", Blocked);
    assert_eq!(harness.pair_directions("dc1").consume[0].endpoints, ["amqp://a1", "amqp://a2"]);
}

#[test]
fn a_late_probe_suggests_a_partition_before_its_verdict_but_not_during_a_restart() {
    let may_be_cut_off = |harness: &Harness, broker: &str| {
        tandem_core::planning::may_be_cut_off(&harness.observations("dc1-1")["a"], &broker.into())
    };
    let mut harness = Harness::new();
    harness.observe("a1", Stalled);
    harness.run_for(0.5);
    assert!(!may_be_cut_off(&harness, "a1"));
    harness.run_for(0.5);
    assert!(may_be_cut_off(&harness, "a1") && !may_be_cut_off(&harness, "a2"));
    assert_eq!(harness.health("a", "dc1"), Health::Healthy);
    harness.observe("a3", Stopped);
    assert!(!may_be_cut_off(&harness, "a1"));
}
