use tandem_core::event::EventKind;
use tandem_core::verdict::BrokerState::*;
use tandem_core::verdict::Health;

use crate::world::*;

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
        let mut world = World::new();
        for (broker, state) in ["a1", "a2", "a3"].into_iter().zip(brokers) {
            world.see(broker, state);
        }
        world.pass(2.0);
        assert_eq!(world.health("a", "dc1"), health, "{brokers:?}");
    }
}

#[test]
fn one_nodes_trouble_is_not_an_outage_but_its_word_on_an_alarm_is_taken() {
    let mut world = World::new();
    world.see_from("dc1-1", "a", Silent);
    assert_eq!(world.health("a", "dc1"), Health::Healthy);

    world.see_from("dc1-1", "a", Blocked);
    assert_eq!(world.health("a", "dc1"), Health::Blocked);
}

#[test]
fn a_dead_nodes_last_word_expires() {
    let mut world = World::new();
    world.reporting.retain(|(node, _)| *node != "dc1-2");
    world.see("a", Stopped);
    world.pass(1.0);
    assert_eq!(world.publishing(), "bb");
}

#[test]
fn verdicts_are_per_site() {
    let mut world = World::new();
    world.see_from("dc2", "a", Silent);

    assert_eq!(
        (world.health("a", "dc1"), world.health("a", "dc2")),
        (Health::Healthy, Health::Down)
    );
    assert_eq!((world.consuming("dc1").as_str(), world.consuming("dc2").as_str()), ("ab", "b"));
    assert!(world.heading("dc2").fallback.is_empty());
}

#[test]
fn a_slow_confirm_is_forgiven_longer_where_it_cannot_be_a_partition() {
    let mut lone = fleet();
    lone.clusters[0] = cluster("a", "dc1", 1);
    for (fleet, forgiven) in [(fleet(), 1.4), (lone, 4.9)] {
        let mut world = World::with(fleet);
        world.see("a1", Stalled);
        world.pass(forgiven);
        assert_eq!(world.publishing(), "ab");
        world.pass(0.2);
        assert_eq!(world.publishing(), "bb");
    }
}

#[test]
fn a_rolling_restart_with_reboots_and_slow_elections_moves_nothing() {
    let mut world = World::new();
    for (broker, others) in [("a1", "a2 a3"), ("a2", "a1 a3"), ("a3", "a1 a2")] {
        world.see(broker, Stopped);
        others.split(' ').for_each(|other| world.see(other, Stalled));
        world.pass(4.0);
        others.split(' ').for_each(|other| world.see(other, Confirming));
        for (state, seconds) in [(Silent, 60.0), (Stopped, 5.0), (Stalled, 4.0)] {
            world.see(broker, state);
            world.pass(seconds);
            assert_eq!(
                (world.health("a", "dc1"), world.endpoints("dc1")),
                (Health::Degraded, others.to_owned())
            );
        }
        world.see(broker, Confirming);
    }
    assert_eq!(world.endpoints("dc1"), "a1 a2 a3");
    assert_eq!(world.messages(EventKind::Moved), [""; 0]);
}

#[test]
fn a_site_whose_nodes_are_gone_hears_of_an_alarm_but_is_not_moved_for_silence() {
    let mut world = World::new();
    world.reporting.retain(|(_, site)| *site != "dc1");
    world.see("a", Silent);
    world.pass(10.0);
    assert_eq!((world.health("a", "dc1"), world.publishing().as_str()), (Health::Unknown, "ab"));

    world.see("a", Blocked);
    assert_eq!(world.publishing(), "bb");
}

#[test]
fn nothing_enters_the_log_while_nothing_changes() {
    let mut world = World::new();
    world.see("a", Blocked);
    let revision = world.state.revision;
    world.pass(600.0);
    assert_eq!(world.state.revision, revision);
}

#[test]
fn an_alarm_does_not_bring_a_stalled_broker_back() {
    let mut world = World::new();
    world.see("a3", Stalled);
    world.pass(2.0);
    world.see("a1", Blocked);
    assert_eq!(world.heading("dc1").consume[0].endpoints, ["amqp://a1", "amqp://a2"]);
}

#[test]
fn a_late_probe_suggests_a_partition_before_its_verdict_but_not_during_a_restart() {
    let may_be_cut_off = |world: &World, broker: &str| {
        tandem_core::judge::may_be_cut_off(&world.observations("dc1-1")["a"], &broker.into())
    };
    let mut world = World::new();
    world.see("a1", Stalled);
    world.pass(0.5);
    assert!(!may_be_cut_off(&world, "a1"));
    world.pass(0.5);
    assert!(may_be_cut_off(&world, "a1") && !may_be_cut_off(&world, "a2"));
    assert_eq!(world.health("a", "dc1"), Health::Healthy);
    world.see("a3", Stopped);
    assert!(!may_be_cut_off(&world, "a1"));
}
