//! Nothing is lost, repeated or put out of order unless something has failed.

use tandem_edge::{Content, Frame, QueueInfo, Refusal, Session, UpstreamLoss};

use crate::methods::method;
use crate::script::{SECOND, message, world};
use crate::simulation::{CONFIRM_TIMEOUT, TOPICS, World, routes};

#[test]
fn a_refused_publish_does_not_undo_the_acknowledgement_before_it() {
    let mut world = world();
    world.fill(0, (0..2).map(message));
    world.consume(2);
    world.advance(SECOND);
    for (delivery_tag, exchange) in [(1, ""), (2, "missing")] {
        let (exchange, routing_key) = (exchange.into(), "inner".into());
        let method = method!(Basic basic::Publish { exchange, routing_key });
        world.send(Frame { channel: 1, method, content: Some(message(delivery_tag)) }).unwrap();
        world.send(Frame::new(1, method!(Basic basic::Ack { delivery_tag }))).unwrap();
    }
    world.advance(SECOND);
    assert_eq!((world.codes(), world.ready("q")), (vec![404], [vec![1], vec![]]));
}

#[test]
fn a_purge_is_answered_only_when_every_cluster_has_done_it() {
    for is_cut in [false, true] {
        let mut world = world();
        world.call(method!(Queue queue::Declare { queue: "q".into(), passive: true }));
        world.take_received();
        world.fill(1, [message(1)]);
        world.brokers[1].is_frozen = true;
        world.call(method!(Queue queue::Purge { queue: "q".into() }));
        world.advance(SECOND * 6);
        assert_eq!(world.take_received(), []);
        let (_, on_b) = world.upstreams().into_iter().find(|(at, _)| *at == 1).unwrap();
        is_cut.then(|| world.brokers[1].cut(on_b));
        world.brokers[1].is_frozen = false;
        world.flush().unwrap();
        match is_cut {
            true => assert_eq!(world.codes(), [406]),
            false => assert_eq!(
                world.take_received(),
                [method!(Queue queue::PurgeOk { message_count: 1 })]
            ),
        }
    }
}

#[test]
fn nothing_overtakes_a_publish_that_is_refused() {
    let mut world = world();
    world.fill(0, [message(1)]);
    world.consume(1);
    world.take_received();
    let method = method!(Basic basic::Publish { exchange: "missing".into() });
    world.send(Frame { channel: 1, method, content: Some(message(2)) }).unwrap();
    world.send(Frame::new(1, method!(Basic basic::Ack { delivery_tag: 1 }))).unwrap();
    world.call(method!(Basic basic::Qos));
    assert_eq!(
        (world.received.len(), world.codes(), world.ready("q")),
        (1, vec![404], [vec![1], vec![]])
    );
}

#[test]
fn a_transaction_that_is_refused_publishes_nothing() {
    let mut world = world();
    world.call(method!(Tx tx::Select));
    for (id, exchange) in [(1, ""), (2, "missing")] {
        let method =
            method!(Basic basic::Publish { exchange: exchange.into(), routing_key: "q".into() });
        world.send(Frame { channel: 1, method, content: Some(message(id)) }).unwrap();
    }
    world.call(method!(Tx tx::Commit));
    assert_eq!((world.codes(), world.ready("q")), (vec![404], [vec![], vec![]]));
}

#[test]
fn a_tag_that_is_used_again_gets_nothing_of_its_last_queue() {
    let mut world = world();
    world.consume(0);
    world.brokers[1].is_frozen = true;
    world.fill(1, [message(1)]);
    world.call(method!(Basic basic::Cancel { consumer_tag: "t".into() }));
    world.advance(CONFIRM_TIMEOUT * 2);
    world.call(method!(Basic basic::Consume { queue: "inner".into(), consumer_tag: "t".into() }));
    let (_, on_b) = world.upstreams().into_iter().find(|(at, _)| *at == 1).unwrap();
    world.brokers[1].is_frozen = false;
    world.brokers[1].serve(on_b, 0).unwrap();
    world.advance(SECOND);
    assert_eq!((world.delivered(), world.ready("q")), (vec![], [vec![], vec![1]]));
}

#[test]
fn after_a_switch_a_single_active_pairs_queue_is_read_on_the_old_cluster_first() {
    for (is_temporary, prefetch) in [(false, 1), (false, 0), (true, 2)] {
        let mut world = World::scripted(true, (3, 10), true);
        world.description = Some(QueueInfo { is_temporary, ..QueueInfo::default() });
        world.consume(prefetch);
        world.advance(SECOND);
        world.lease = Some(1);
        world.with(|session| session.handle_routes(routes(1, true))).unwrap();
        world.fill(0, (0..20).map(message));
        world.fill(1, (20..40).map(message));
        let mut order = Vec::new();
        for _ in 0..100 {
            world.advance(SECOND / 2);
            for (delivery_tag, id) in world.delivered() {
                world.call(method!(Basic basic::Ack { delivery_tag }));
                order.push(id);
            }
        }
        assert_eq!(order, Vec::from_iter(0..40), "with a prefetch of {prefetch}");
    }
}

#[test]
fn a_pause_discards_nothing_of_a_client_that_has_gone() {
    let mut world = World::scripted(true, (3, 10), true);
    world.lease = None;
    let method = method!(Basic basic::Publish { routing_key: "q".into() });
    world.send(Frame { channel: 1, method, content: Some(message(1)) }).unwrap();
    world.with(Session::handle_client_gone).unwrap();
    world.advance(SECOND * 300);
    world.lease = Some(0);
    world.advance(SECOND);
    assert_eq!((world.ready("q"), world.session.is_done()), ([vec![1], vec![]], true));
}

#[test]
fn an_exclusive_consumer_that_one_cluster_refuses_takes_nothing_from_the_other() {
    let mut world = world();
    world.fill(0, [message(1)]);
    world.call(method!(Queue queue::Declare { queue: "q".into(), passive: true }));
    world.brokers[1].is_frozen = true;
    world.call(method!(Basic basic::Consume { queue: "q".into(), exclusive: true, no_ack: true }));
    world.call(method!(Channel channel::Close));
    let (_, on_b) = world.upstreams().into_iter().find(|(at, _)| *at == 1).unwrap();
    world.brokers[1].connections.get_mut(&on_b).unwrap().refuses_consumers = true;
    world.brokers[1].is_frozen = false;
    world.advance(SECOND);
    assert_eq!((world.codes(), world.ready("q")), (vec![403], [vec![1], vec![]]));
}

#[test]
fn a_keys_transaction_is_one_though_it_has_two_topics_and_a_rate_limit() {
    let mut world = world();
    world.has_key = true;
    world.follow(routes(0, false)).unwrap();
    world.call(method!(Tx tx::Select));
    for (id, topic) in (0..4).zip(TOPICS.iter().cycle()) {
        world.brokers[0].queues.entry(topic.to_string()).or_default();
        let method = method!(Basic basic::Publish { exchange: (*topic).into() });
        world.send(Frame { channel: 1, method, content: Some(message(id)) }).unwrap();
    }
    world.call(method!(Tx tx::Commit));
    for topic in TOPICS.iter().cycle().take(4) {
        world.with(|session| session.handle_rate_grant(topic, 1)).unwrap();
        world.advance(SECOND / 10);
    }
    let commit = method!(Tx tx::Commit);
    assert_eq!(world.brokers[0].log.iter().filter(|it| it.method == commit).count(), 1);
    assert_eq!(world.take_received().last(), Some(&method!(Tx tx::CommitOk)));
}

#[test]
fn under_a_channels_prefetch_one_queue_does_not_wait_for_anothers_backlog() {
    for at in [0, 1] {
        let mut world = world();
        world.call(method!(Basic basic::Qos { prefetch_count: 2, global: true }));
        // The model serves a channel's consumers in the order of their tags.
        for (queue, tag) in [("q", "z"), ("inner", "a")] {
            world.call(
                method!(Basic basic::Consume { queue: queue.into(), consumer_tag: tag.into() }),
            );
        }
        world.advance(SECOND);
        world.fill(0, (0..100).map(message));
        let (mut jobs, mut done) = (std::collections::VecDeque::new(), Vec::new());
        for round in 0..40 {
            if round % 20 == 5 {
                world.brokers[at].queues.get_mut("inner").unwrap().push_back(message(900 + round));
            }
            world.advance(SECOND / 2);
            jobs.extend(world.delivered());
            let (delivery_tag, id) = jobs.pop_front().unwrap();
            world.call(method!(Basic basic::Ack { delivery_tag }));
            done.push(id);
        }
        assert!(done.contains(&905) && done.contains(&925), "on cluster {at}: {done:?}");
    }
}

#[test]
fn a_reset_keeps_the_order_of_a_channels_publishes() {
    let mut world = world();
    let publish = |world: &mut World, id| {
        let method = method!(Basic basic::Publish { routing_key: "q".into() });
        world.send(Frame { channel: 1, method, content: Some(message(id)) }).unwrap();
    };
    publish(&mut world, 1);
    world.advance(SECOND);
    let old = *world.brokers[0].connections.iter().find(|(_, it)| !it.is_consuming).unwrap().0;
    world.brokers[0].connections.get_mut(&old).unwrap().is_stalled = true;
    publish(&mut world, 2);
    world.with(Session::handle_reset).unwrap();
    publish(&mut world, 3);
    world.advance(CONFIRM_TIMEOUT / 2);
    world.brokers[0].connections.get_mut(&old).unwrap().is_stalled = false;
    world.flush().unwrap();
    assert_eq!(world.ready("q"), [vec![1, 2, 3], vec![]]);
}

#[test]
fn a_reset_waits_for_a_requests_late_reply_and_for_its_second() {
    for waits in [&[600][..], &[1, 30]] {
        let mut world = world();
        let queue = "amq.rabbitmq.reply-to".into();
        world.call(method!(Basic basic::Consume { queue, no_ack: true, nowait: true }));
        let properties = b"\x02\0\x15amq.rabbitmq.reply-to".to_vec().into();
        let method = method!(Basic basic::Publish { routing_key: "q".into() });
        let content = Some(Content { properties, ..message(1) });
        world.send(Frame { channel: 1, method, content }).and_then(|()| world.flush()).unwrap();
        let (upstream, channel) = world.brokers[0].consumers()[0];
        world.with(Session::handle_reset).unwrap();
        for seconds in waits {
            world.advance(SECOND * *seconds);
            let reply =
                Frame { channel, method: method!(Basic basic::Deliver), content: Some(message(2)) };
            world.with(|session| session.handle_upstream_frame(upstream, reply)).unwrap();
        }
        assert_eq!(world.delivered().len(), waits.len());
    }
}

#[test]
fn a_consumer_that_is_on_no_cluster_is_told_that_its_durable_queue_is_deleted() {
    let mut world = world();
    world.call(method!(Queue queue::Declare { queue: "q".into(), durable: true }));
    world.consume(1);
    world.advance(SECOND);
    world.fill(1, [message(1)]);
    world.advance(SECOND);
    let [(delivery_tag, _)] = world.delivered()[..] else { panic!() };
    for at in [1, 0] {
        world.brokers[at].queues.remove("q");
        world.advance(SECOND / 10);
    }
    world.call(method!(Basic basic::Ack { delivery_tag }));
    world.advance(SECOND * 10);
    assert_eq!(
        world.take_received(),
        [method!(Basic basic::Cancel { consumer_tag: "t".into(), nowait: true })]
    );
}

#[test]
fn a_denied_feature_is_the_clients_error_and_not_a_brokers_fault() {
    let mut world = world();
    let declare = method!(Queue queue::Declare { queue: "transient".into() });
    world.send(Frame::new(1, declare)).unwrap();
    let text = "INTERNAL_ERROR - Feature `transient_nonexcl_queues` is deprecated.";
    let refusal = Refusal { cause: (50, 10), ..Refusal::new(541, text) };
    let (loss, (_, upstream)) =
        (UpstreamLoss { refusal: Some(refusal), ..UpstreamLoss::default() }, world.upstreams()[0]);
    world.with(|session| session.handle_upstream_lost(upstream, &loss)).unwrap();
    world.flush().unwrap();
    assert_eq!(world.codes(), [541]);
}

#[test]
fn acknowledgements_of_nothing_do_not_pile_up() {
    let mut world = world();
    world.call(method!(Tx tx::Select));
    let size = |world: &World| format!("{:?}", world.session).len();
    let before = size(&world);
    (0..100).for_each(|_| world.call(method!(Basic basic::Ack { multiple: true })));
    assert_eq!(size(&world), before);
}
