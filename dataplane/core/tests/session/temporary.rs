//! Exclusive and auto-delete queues, which are deleted with their connection.

use amq_protocol::protocol::{AMQPClass, basic};
use amq_protocol::types::{AMQPValue, FieldTable};
use tandem_edge::{Health, QueueInfo, Session};

use crate::methods::method;
use crate::script::{SECOND, message, world};
use crate::simulation::{World, routes};

/// The client has an exclusive queue, with a message on a.
fn with_an_exclusive_queue() -> (World, u64) {
    let mut world = world();
    world.call(method!(Queue queue::Declare { queue: "q".into(), exclusive: true }));
    world.fill(0, [message(1)]);
    world.advance(SECOND);
    world.take_received();
    let (_, owner) = world.upstreams()[0];
    (world, owner)
}

#[test]
fn an_exclusive_queue_outlasts_a_stall_and_a_reset_and_moves_only_when_it_is_empty() {
    let (mut world, owner) = with_an_exclusive_queue();
    let (mut down, mut in_maintenance) = (routes(1, false), routes(0, false));
    (down.clusters[0].endpoints, down.clusters[0].health) = (Vec::new(), Health::Failing);
    in_maintenance.clusters[0].endpoints = vec!["a3".into()];
    world.with(Session::handle_reset).unwrap();
    for routes in [down, in_maintenance] {
        world.set_routes(routes);
        world.advance(SECOND * 100);
        assert!(world.upstreams().contains(&(0, owner)));
    }
    world.call(method!(Basic basic::Get { queue: "q".into(), no_ack: true }));
    world.advance(SECOND);
    assert!(!world.upstreams().contains(&(0, owner)) && world.brokers[0].queues.contains_key("q"));
    assert!(matches!(world.take_received()[..], [AMQPClass::Basic(basic::AMQPMethod::GetOk(_))]));
}

#[test]
fn a_client_is_told_if_its_exclusive_queue_goes_with_messages() {
    for has_messages in [true, false] {
        let (mut world, owner) = with_an_exclusive_queue();
        world.brokers[0].queues.get_mut("q").unwrap().retain(|_| has_messages);
        world.advance(SECOND);
        world.brokers[0].cut(owner);
        world.advance(SECOND);
        assert_eq!(world.codes(), Vec::from_iter(has_messages.then_some(320)));
    }
}

#[test]
fn an_auto_delete_queue_of_another_connection_is_left_by_no_planned_act() {
    let mut world = world();
    world.description = Some(QueueInfo { is_temporary: true, ..QueueInfo::default() });
    world.consume(1);
    let (consumers, mut in_maintenance) = (world.brokers[0].consumers(), routes(0, false));
    in_maintenance.clusters[0].endpoints = vec!["a3".into()];
    world.with(Session::handle_reset).unwrap();
    world.advance(SECOND * 100);
    world.set_routes(in_maintenance);
    world.advance(SECOND * 100);
    assert_eq!(world.brokers[0].consumers(), consumers);

    world.fill(0, (0..3).map(message));
    world.advance(SECOND);
    world.brokers[0].cut(consumers[0].0);
    world.advance(SECOND);
    assert_eq!(world.codes(), [320]);
}

#[test]
fn maintenance_waits_for_an_exclusive_queue_that_would_expire() {
    let (mut world, mut arguments) = (world(), FieldTable::default());
    arguments.insert("x-expires".into(), AMQPValue::LongLongInt(600_000));
    world.call(method!(Queue queue::Declare { queue: "q".into(), exclusive: true, arguments }));
    world.fill(0, [message(1)]);
    world.advance(SECOND);
    let mut in_maintenance = routes(0, false);
    in_maintenance.clusters[0].endpoints = vec!["a3".into()];
    world.set_routes(in_maintenance);
    world.advance(SECOND * 10);
    assert_eq!(world.ready("q"), [vec![1], vec![]]);
}

#[test]
fn under_exchange_federation_the_far_clusters_exclusive_queue_is_kept_too() {
    for is_bound in [false, true] {
        let (mut world, mut routes) = (world(), routes(0, false));
        (routes.clusters[1].consume, routes.clusters[1].has_copies) = (false, true);
        world.set_routes(routes);
        world.call(method!(Queue queue::Declare { queue: "q".into(), exclusive: true }));
        is_bound.then(|| {
            world.call(method!(Queue queue::Bind { queue: "q".into(), exchange: "x".into() }))
        });
        world.consume(1);
        world.fill(1, (0..5).map(message));
        world.advance(SECOND);
        world.with(Session::handle_reset).unwrap();
        world.advance(SECOND * 5);
        assert_eq!(world.ready("q")[1], [1, 2, 3, 4]);
        // What a bound queue has there may be copies, whose loss is no reason to close the client.
        world.brokers[1].cut(world.brokers[1].consumers()[0].0);
        world.advance(SECOND);
        assert_eq!(world.codes(), Vec::from_iter((!is_bound).then_some(320)));
    }
}

#[test]
fn a_slow_reader_with_no_prefetch_is_told_if_its_exclusive_queue_goes_before_it_has_read_it() {
    for has_read_all in [false, true] {
        let mut world = world();
        world.call(method!(Queue queue::Declare { queue: "q".into(), exclusive: true }));
        world.call(method!(Basic basic::Consume { queue: "q".into(), no_ack: true }));
        let (owner, _) = world.brokers[0].consumers()[0];
        world.fill(0, (0..100).map(message));
        for _ in 0..if has_read_all { 150 } else { 20 } {
            world.brokers[0].serve(owner, usize::MAX).unwrap();
            world.forward_event(0, owner).and_then(|_| world.wait(SECOND / 10)).unwrap();
        }
        // A reset discards what the socket holds.
        world.brokers[0].connections.get_mut(&owner).unwrap().events.clear();
        world.brokers[0].cut(owner);
        world.advance(SECOND);
        assert_eq!(world.codes(), Vec::from_iter((!has_read_all).then_some(320)));
    }
}
