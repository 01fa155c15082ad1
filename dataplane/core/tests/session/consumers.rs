//! What a consumer sees of queue links and timeouts, and what brokers see of its refusals.

use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};
use tandem_edge::{Content, Frame, Refusal, Session};

use crate::broker::{Event, STOPPED};
use crate::methods::method;
use crate::script::message;
use crate::simulation::{CONFIRM_TIMEOUT, World, routes};

const MINUTE: Duration = Duration::from_secs(60);

fn long(kind: u8, bytes: &[u8]) -> Vec<u8> {
    [&[kind], &(bytes.len() as u32).to_be_bytes()[..], bytes].concat()
}

fn field(name: &str, value: &[u8]) -> Vec<u8> {
    [&[name.len() as u8], name.as_bytes(), value].concat()
}

/// Builds a message with those headers, a content type before them, and a delivery mode after them.
fn with_headers(fields: &[&[u8]]) -> Content {
    let properties = [b"\xb0\x00\x01t", &long(0, &fields.concat())[1..], &[2]].concat();
    Content { properties: properties.into(), ..message(0) }
}

/// Builds the headers of a message that links have carried into those queues, the newest hop first.
fn link_headers(queues: &[&str], key: &[u8]) -> Vec<u8> {
    let hop = |queue: &&str| {
        let (uri, queue) = (long(b'S', b"amqp://b"), long(b'S', queue.as_bytes()));
        long(
            b'F',
            &[field("uri", &uri), field("queue", &queue), field("redelivered", b"t\0")].concat(),
        )
    };
    let hops: Vec<u8> = queues.iter().flat_map(hop).collect();
    [
        field("x-original-exchange", &long(b'S', b"orders")),
        field("x-original-routing-key", &long(b'S', key)),
        field("x-received-from", &long(b'A', &hops)),
    ]
    .concat()
}

fn consume(world: &mut World, prefetch_count: u16) {
    world.call(method!(Basic basic::Qos { prefetch_count }));
    world.call(method!(Basic basic::Consume { queue: "q".into(), consumer_tag: "c".into() }));
}

/// Returns the last message that the client was given, as "EXCHANGE/KEY" and its content.
fn last_given(world: &mut World) -> (String, Content) {
    use basic::AMQPMethod::{Deliver, GetOk};

    let frame = world.received.pop().unwrap();
    let AMQPClass::Basic(
        Deliver(basic::Deliver { exchange, routing_key, .. })
        | GetOk(basic::GetOk { exchange, routing_key, .. }),
    ) = frame.method
    else {
        panic!("{frame:?}")
    };
    (format!("{exchange}/{routing_key}"), frame.content.unwrap())
}

fn given(content: &Content) -> (String, Content) {
    let mut world = World::scripted(false, (4, 2), true);
    world.fill(0, [content.clone(), content.clone()]);
    world.call(method!(Basic basic::Get { queue: "q".into() }));
    let got = last_given(&mut world);
    consume(&mut world, 1);
    assert_eq!(last_given(&mut world), got);
    got
}

#[test]
fn a_message_that_crossed_a_link_has_its_first_address_and_its_own_bytes() {
    let kinds: [&[u8]; 8] = [
        b"V",
        b"b\xff",
        b"u\0\x01",
        b"f\x7f\xc0\0\x01",
        b"D\x02\0\0\0\x09",
        b"T12345678",
        b"x\0\0\0\x01\xff",
        b"S\0\0\0\x01\xfe",
    ];
    // Out of order, and with a name twice, which a parsed table would not keep.
    let own: Vec<u8> = kinds
        .iter()
        .zip("zyxwvuzs".split("").skip(1))
        .flat_map(|(value, name)| field(name, value))
        .collect();
    let (link, cc) = (link_headers(&["q", "q"], b"order.new"), long(b'A', &long(b'S', b"audit")));
    let crossed = with_headers(&[&own, &field("x-original-cc", &cc), &link, &own]);
    let first = with_headers(&[&own, &field("CC", &cc), &own]);
    assert_eq!(given(&crossed), ("orders/order.new".into(), first));
    assert_eq!(given(&with_headers(&[&link])).1.properties, b"\x90\x00\x01t\x02"[..]);
}

#[test]
fn any_other_message_is_left_alone() {
    let whole = with_headers(&[&link_headers(&["q"], b"k")]);
    let cut = (0..whole.properties.len() - 1)
        .map(|end| Content { properties: whole.properties.slice(..end), ..message(0) });
    let others = [
        with_headers(&[&link_headers(&["work", "q"], b"k")]),
        with_headers(&[&link_headers(&["q", "work"], b"k")]),
        with_headers(&[&link_headers(&[], b"k")]),
        with_headers(&[&link_headers(&["q"], b"\xff")]),
        with_headers(&[&link_headers(&["q"], &[b'k'; 256])]),
        with_headers(&[&link_headers(&["q"], b"k"), &field("odd", b"?")]),
    ];
    for content in others.into_iter().chain(cut) {
        assert_eq!(given(&content), ("/q".into(), content));
    }
}

/// Returns the nacks and rejects that a cluster has read, each with its `requeue` flag.
fn refusals(world: &World, at: usize) -> Vec<(&'static str, bool)> {
    let refusals = world.brokers[at].log.iter().filter_map(|frame| match &frame.method {
        AMQPClass::Basic(basic::AMQPMethod::Nack(nack)) => Some(("nack", nack.requeue)),
        AMQPClass::Basic(basic::AMQPMethod::Reject(reject)) => Some(("reject", reject.requeue)),
        _ => None,
    });
    refusals.collect()
}

#[test]
fn on_the_far_cluster_a_crossed_message_is_delivered_and_a_copy_is_nacked() {
    let (mut world, mut routes) = (World::scripted(false, (4, 3), true), routes(0, false));
    (routes.clusters[1].consume, routes.clusters[1].has_copies) = (false, true);
    world.set_routes(routes);
    let crossed = with_headers(&[&link_headers(&["q"], b"k")]);
    world.fill(1, [crossed.clone()]);
    consume(&mut world, 5);
    world.advance(CONFIRM_TIMEOUT);
    assert_eq!(last_given(&mut world).0, "orders/k");

    // It has the same headers, but came through an exchange.
    world.fill(1, [crossed]);
    let (upstream, _) = world.brokers[1].consumers()[0];
    world.brokers[1].serve(upstream, 0).unwrap();
    let event = world.brokers[1].connections.get_mut(&upstream).unwrap().events.back_mut();
    let Some(Event::Frame(Frame {
        method: AMQPClass::Basic(basic::AMQPMethod::Deliver(deliver)),
        ..
    })) = event
    else {
        panic!()
    };
    deliver.exchange = "fanned".into();
    world.take_received();
    world.flush().unwrap();
    assert_eq!((world.take_received(), refusals(&world, 1)), (vec![], vec![("nack", true)]));
}

#[test]
fn a_broker_gets_the_clients_own_kind_of_refusal() {
    for (method, expected) in [
        (method!(Basic basic::Nack { delivery_tag: 1, requeue: true }), ("nack", true)),
        (method!(Basic basic::Nack { multiple: true }), ("nack", false)),
        (method!(Basic basic::Reject { delivery_tag: 1, requeue: true }), ("reject", true)),
        (method!(Basic basic::Reject { delivery_tag: 1 }), ("reject", false)),
        (method!(Basic basic::Recover { requeue: true }), ("nack", true)),
    ] {
        let mut world = World::scripted(false, (4, 3), true);
        world.fill(0, [message(1)]);
        consume(&mut world, 1);
        world.call(method);
        assert_eq!(refusals(&world, 0), [expected]);
    }
}

/// The client has a message from a, and one from b is held in the edge. The queue's kind is unknown, so the
/// consumer stays subscribed to both.
fn busy(version: (u32, u32), notify_cancel: bool) -> World {
    let mut world = World::scripted(false, version, notify_cancel);
    world.description = None;
    consume(&mut world, 1);
    world.advance(CONFIRM_TIMEOUT);
    world.fill(0, [message(1)]);
    world.fill(1, [message(2)]);
    world.upstreams().into_iter().for_each(|(at, id)| world.brokers[at].serve(id, 0).unwrap());
    world.flush().unwrap();
    world.take_received();
    world
}

#[test]
fn what_the_edge_gives_back_is_nacked() {
    let mut world = busy((4, 3), true);
    world.call(method!(Basic basic::Cancel { consumer_tag: "c".into() }));
    assert_eq!(refusals(&world, 1), [("nack", true)]);

    world.fill(0, [message(3)]);
    world.brokers[0].is_frozen = true;
    world.call(method!(Basic basic::Get { queue: "q".into() }));
    world.advance(CONFIRM_TIMEOUT * 2);
    world.brokers[0].is_frozen = false;
    world.flush().unwrap();
    assert_eq!(refusals(&world, 0), [("nack", true)]);
}

fn consumers(world: &World) -> [usize; 2] {
    [0, 1].map(|at| world.brokers[at].consumers().len())
}

#[test]
fn a_timeout_ends_the_consumer_on_both_clusters() {
    for version in [(4, 3), (4, 10), (5, 0)] {
        let mut world = busy(version, true);
        world.advance(Duration::from_secs(1));
        world.brokers[0].cancel_consumers(true);
        world.brokers[0].cancel_consumers(true);
        world.advance(MINUTE);
        let cancel = method!(Basic basic::Cancel { consumer_tag: "c".into(), nowait: true });
        assert_eq!(world.take_received(), [cancel]);
        world.call(method!(Basic basic::Ack { delivery_tag: 1 }));
        assert_eq!((world.take_received(), consumers(&world)), (vec![], [0, 0]));
        assert_eq!(world.ready("q"), [[1], [2]]);
        consume(&mut world, 1);
        assert_eq!(world.take_received().len(), 3, "its tag is free, and it gets a message");
        assert_eq!(consumers(&world), [1, 0], "a busy consumer reads one cluster");
    }
}

#[test]
fn a_timeout_closes_the_channel_of_a_client_that_takes_no_cancel() {
    for is_sdk in [false, true] {
        let mut world = busy((4, 3), is_sdk);
        if is_sdk {
            world.with(Session::close_on_timeout).unwrap();
        }
        world.advance(MINUTE);
        world.brokers[0].cancel_consumers(true);
        world.flush().unwrap();
        let codes: Vec<_> = world
            .take_received()
            .iter()
            .map(|it| Refusal::in_close(it).map(|it| it.code))
            .collect();
        assert_eq!((codes, consumers(&world)), (vec![Some(406)], [0, 0]));
    }
}

#[test]
fn other_cancels_are_hidden() {
    // An older broker; a delivery that is new; and one that timed out in the edge.
    for (version, time, at) in
        [((4, 2), MINUTE, 0), ((4, 3), Duration::ZERO, 0), ((4, 3), MINUTE, 1)]
    {
        let mut world = busy(version, true);
        world.advance(time);
        world.brokers[at].cancel_consumers(at == 1);
        world.advance(MINUTE);
        assert_eq!(
            (world.take_received(), consumers(&world)),
            (vec![], [1, 1]),
            "{version:?} {time:?}"
        );
    }
}

#[test]
fn a_queue_whose_broker_stops_is_no_timeout() {
    for is_answer_late in [false, true] {
        let mut world = busy((4, 3), true);
        world.advance(MINUTE);
        world.brokers[0].cancel_consumers(false);
        world.brokers[0].queues = [(STOPPED.into(), [].into())].into();
        world.brokers[0].is_frozen = is_answer_late;
        world.advance(Duration::from_secs(5));
        world.brokers[0].queues = [("q".into(), [].into())].into();
        world.brokers[0].is_frozen = false;
        world.call(method!(Basic basic::Nack { delivery_tag: 1 }));
        world.call(method!(Basic basic::Ack { delivery_tag: 2 }));
        assert_eq!(last_given(&mut world).1, message(2));
        world.advance(MINUTE);
        assert_eq!((world.take_received(), consumers(&world)), (vec![], [1, 1]));
    }
}

#[test]
fn a_deleted_queue_is_no_timeout() {
    let mut world = busy((4, 3), true);
    world.with(Session::close_on_timeout).unwrap();
    world.advance(MINUTE);
    world.brokers[0].queues.remove("q");
    world.flush().unwrap();
    assert_eq!(
        world.take_received(),
        [method!(Basic basic::Cancel { consumer_tag: "c".into(), nowait: true })]
    );
}
