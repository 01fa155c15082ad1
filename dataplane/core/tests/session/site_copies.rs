//! Site copies: under exchange federation, the edge publishes to both clusters if an exchange has no link.

use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};
use rand::prelude::*;
use tandem_edge::{Access, Content, Frame, Session, Topic};

use crate::broker::Event;
use crate::methods::method;
use crate::script::message;
use crate::simulation::{CONFIRM_TIMEOUT, World, routes};
use crate::{CheckResult, ensure, for_seeds};

fn confirming(is_leased: bool) -> World {
    let mut world = World::scripted(is_leased, (4, 2), true);
    world.call(method!(Confirm confirm::Select { nowait: true }));
    world
}

fn publish(world: &mut World, exchange: &str, id: u64) {
    let method = method!(Basic basic::Publish { exchange: exchange.into(), routing_key: "q".into(), mandatory: true });
    world.send(Frame { channel: 1, method, content: Some(message(id)) }).unwrap();
}

fn acks(tags: impl IntoIterator<Item = u64>) -> Vec<AMQPClass> {
    tags.into_iter().map(|delivery_tag| method!(Basic basic::Ack { delivery_tag })).collect()
}

/// Returns a world whose upstreams are open, and in which message 1 has been confirmed.
fn warm(is_leased: bool) -> World {
    let mut world = confirming(is_leased);
    publish(&mut world, "inner", 1);
    world.flush().unwrap();
    assert_eq!(world.take_received(), acks([1]));
    world
}

/// Lets a cluster read what it has been sent. Returns the upstream on which it then has a confirm.
fn serve(world: &mut World, at: usize) -> u64 {
    let broker = &mut world.brokers[at];
    let upstream =
        *broker.connections.iter().find(|(_, connection)| !connection.unread.is_empty()).unwrap().0;
    broker.serve(upstream, usize::MAX).unwrap();
    upstream
}

/// Replaces the confirms that a cluster is about to send.
fn answer(world: &mut World, at: usize, methods: Vec<AMQPClass>) {
    let upstream = serve(world, at);
    let events = &mut world.brokers[at].connections.get_mut(&upstream).unwrap().events;
    let Some(Event::Confirm(Frame { channel, .. }, _)) = events.pop_back() else { panic!() };
    for method in methods {
        world
            .with(|session| session.handle_upstream_frame(upstream, Frame::new(channel, method)))
            .unwrap();
        world.flush().unwrap();
    }
}

#[test]
fn a_message_is_left_to_a_link_that_runs_and_kept_off_one_that_is_changing() {
    let mut world = warm(false);
    for broker in &mut world.brokers {
        broker.queues.extend(["linked", "new"].map(|name| (name.into(), [].into())));
    }
    publish(&mut world, "linked", 2);
    let properties = b"\xb0\x00\x01t\0\0\0\x03\x01kV\x02".as_slice().into();
    let method = method!(Basic basic::Publish { exchange: "new".into() });
    let content = Some(Content { properties, ..message(3) });
    world.send(Frame { channel: 1, method, content }).unwrap();
    // The message has the hop header by now, so no link will carry it.
    let mut later = routes(0, false);
    later.exchange_links.values_mut().for_each(|links| links.linked.append(&mut links.changing));
    world.set_routes(later);
    publish(&mut world, "new", 4);
    world.flush().unwrap();
    assert_eq!(world.ready("linked"), [vec![2], vec![]]);
    assert_eq!(world.ready("new"), [vec![3, 4], vec![3]]);
    let marked = b"\xb0\x00\x01t\0\0\0\x1d\x01kV\x0fx-received-fromA\0\0\0\x05F\0\0\0\0\x02";
    assert!(world.brokers.iter().all(|it| it.queues["new"][0].properties == marked.as_slice()));
}

#[test]
fn each_cluster_gets_one_copy_and_only_the_first_is_mandatory() {
    let mut world = warm(false);
    publish(&mut world, "", 2);
    world.brokers[1].is_frozen = true;
    publish(&mut world, "inner", 3);
    world.flush().unwrap();
    assert_eq!(world.take_received(), acks([2]));
    world.brokers[1].is_frozen = false;
    world.flush().unwrap();
    assert_eq!(world.take_received(), acks([3]));
    assert_eq!(
        (world.ready("inner"), world.ready("q")),
        ([vec![1, 3], vec![1, 3]], [vec![2], vec![]])
    );
    assert!(!world.brokers[1].log.iter().any(|frame| {
        matches!(&frame.method, AMQPClass::Basic(basic::AMQPMethod::Publish(it)) if it.mandatory)
    }));
    let counters = world.session.poll_counters();
    assert_eq!((counters.published, counters.uncopied), (3, 0));
}

#[test]
fn copies_keep_their_order_when_confirms_do_not() {
    let mut world = warm(false);
    (2..5).for_each(|id| publish(&mut world, "inner", id));
    answer(&mut world, 0, acks([4, 2, 3]));
    assert_eq!(world.ready("inner"), [[1, 2, 3, 4], [1, 2, 3, 4]]);
}

#[test]
fn the_clients_answer_is_the_first_clusters() {
    let (mut world, nack) =
        (warm(false), |delivery_tag| method!(Basic basic::Nack { delivery_tag }));
    publish(&mut world, "inner", 2);
    answer(&mut world, 0, vec![nack(2)]);
    world.advance(CONFIRM_TIMEOUT / 2);
    assert_eq!(world.take_received(), [nack(2)]);

    world.brokers[1].is_frozen = true;
    publish(&mut world, "inner", 3);
    world.flush().unwrap();
    world.brokers[1].is_frozen = false;
    answer(&mut world, 1, vec![nack(3)]);
    assert_eq!((world.take_received(), world.session.poll_counters().uncopied), (acks([3]), 1));
}

#[test]
fn a_fault_on_the_other_cluster_delays_one_confirm_at_most() {
    for fault in ["alarm", "frozen", "down", "blocked", "missing", "maintenance"] {
        let (mut world, mut directions) = (warm(false), routes(0, false));
        match fault {
            "alarm" => world.brokers[1].has_alarm = true,
            "frozen" => world.brokers[1].is_frozen = true,
            "down" => directions.clusters[1].endpoints.clear(),
            "blocked" => directions.clusters[1].blocked = true,
            "missing" => _ = world.brokers[1].queues.remove("inner"),
            _ => (world.brokers[1].is_frozen, _) = (true, directions.publish[0].clusters.pop()),
        }
        world.set_routes(directions);
        for id in 2..12 {
            publish(&mut world, "inner", id);
            world.advance(if fault == "frozen" && id == 2 {
                CONFIRM_TIMEOUT
            } else {
                Duration::ZERO
            });
            assert_eq!(world.take_received(), acks([id]), "{fault}");
            world.advance(Duration::from_secs(3));
        }
        assert_eq!(world.session.poll_counters().uncopied, 10, "{fault}");
        world.brokers[1].queues.insert("inner".into(), [].into());
        world.heal().unwrap();
        world.set_routes(routes(0, false));
        publish(&mut world, "inner", 12);
        world.flush().unwrap();
        assert_eq!(
            (world.take_received(), &world.ready("inner")[1]),
            (acks([12]), &vec![12]),
            "{fault}"
        );
    }
}

#[test]
fn a_refused_copy_costs_no_later_one_for_another_exchange() {
    let mut world = warm(false);
    world.brokers[1].queues.remove("inner");
    (2..6).for_each(|id| publish(&mut world, ["inner", "inner2"][id as usize % 2], id));
    world.flush().unwrap();
    assert_eq!((world.take_received().len(), world.ready("inner2")), (4, [vec![3, 5], vec![3, 5]]));
}

#[test]
fn a_commit_and_a_close_see_the_copies_through() {
    for is_leased in [false, true] {
        let mut world = World::scripted(is_leased, (4, 2), true);
        world.call(method!(Tx tx::Select));
        publish(&mut world, "inner", 1);
        world.call(method!(Tx tx::Rollback));
        (2..4).for_each(|id| publish(&mut world, "inner", id));
        world.call(method!(Tx tx::Commit));
        assert_eq!(world.take_received().pop(), Some(method!(Tx tx::CommitOk)));
        publish(&mut world, "inner", 4);
        world.send(Frame::new(1, method!(Tx tx::Commit))).unwrap();
        world.send(Frame::new(1, method!(Channel channel::Close))).unwrap();
        world.with(Session::handle_client_gone).and_then(|()| world.flush()).unwrap();
        assert!(world.session.is_done());
        assert_eq!(world.ready("inner"), [[2, 3, 4], [2, 3, 4]]);
    }
}

#[test]
fn a_keys_message_is_copied_once_its_rate_allows() {
    let (mut world, mut directions) = (confirming(false), routes(0, false));
    let topic = Topic { split: directions.split.clone(), produces: true, ..Topic::default() };
    directions.access =
        Some(Access { topics: [("inner".into(), topic)].into(), ..Access::default() });
    world.set_routes(directions);
    (1..3).for_each(|id| publish(&mut world, "inner", id));
    world
        .with(|session| session.handle_rate_grant("inner", 1))
        .and_then(|()| world.flush())
        .unwrap();
    assert_eq!((world.take_received(), world.ready("inner")), (acks([1]), [vec![1], vec![1]]));
    assert_eq!(world.session.poll_usage()["inner"].published, 1);
}

#[test]
fn the_copy_of_a_direct_request_can_be_answered() {
    let mut world = confirming(false);
    world.call(method!(Basic basic::Consume { queue: "amq.rabbitmq.reply-to".into(), no_ack: true, nowait: true }));
    publish(&mut world, "inner", 1);
    world.flush().unwrap();
    let ((upstream, channel), method) =
        (world.brokers[1].consumers()[0], method!(Basic basic::Deliver));
    let reply = Frame { channel, method, content: Some(message(2)) };
    world.with(|session| session.handle_upstream_frame(upstream, reply)).unwrap();
    assert_eq!(world.received.pop().unwrap().content, Some(message(2)));
}

#[test]
fn a_single_active_pair_confirms_only_from_the_leased_cluster() {
    let mut world = warm(true);
    publish(&mut world, "inner", 2);
    world.lease = None;
    world.advance(CONFIRM_TIMEOUT);
    assert_eq!((world.take_received(), world.ready("inner")), (vec![], [vec![1, 2], vec![1]]));
    world.lease = Some(1);
    world.set_routes(routes(1, true));
    world.advance(Duration::ZERO);
    assert_eq!(
        (world.take_received(), world.ready("inner")),
        (acks([2]), [vec![1, 2], vec![1, 2]])
    );
}

/// Publishes while `disturb` acts. Returns the messages that each cluster then has, sorted.
fn traffic(
    mut rng: StdRng,
    disturb: impl Fn(&mut World, bool) -> CheckResult,
) -> Result<[Vec<usize>; 2], String> {
    let is_leased = rng.random();
    let mut world = confirming(is_leased);
    world.rng = rng;
    for id in 1..=60 {
        publish(&mut world, "inner", id);
        (0..3).try_for_each(|_| world.step())?;
        if world.rng.random_ratio(1, 5) {
            disturb(&mut world, is_leased)?;
        }
    }
    world.heal()?;
    world.advance(Duration::from_secs(60));
    let received = world.take_received();
    ensure(acks(1..=60).iter().all(|ack| received.contains(ack)), || {
        format!("the client received {received:?}")
    })?;
    world.with(Session::handle_client_gone).and_then(|()| world.flush())?;
    ensure(world.session.is_done(), || "a copy was never given up".into())?;
    let mut ready = world.ready("inner");
    ready.iter_mut().for_each(|ids| ids.sort_unstable());
    let lacking = (1..=60).filter(|id| ready.iter().any(|ids| !ids.contains(id))).count();
    ensure(lacking as u64 <= world.session.poll_counters().uncopied, || {
        "a missing copy was not counted".into()
    })?;
    Ok(ready)
}

#[test]
fn switches_and_resets_leave_each_cluster_exactly_one_copy() {
    for_seeds(40, |rng| {
        let ready = traffic(rng, |world, is_leased| {
            if world.rng.random_ratio(1, 4) {
                return world.with(Session::handle_reset);
            }
            let first = world.rng.random_range(0..2);
            world.lease = Some(first);
            world.with(|session| session.handle_routes(routes(first, is_leased)))?;
            // A lease does not come back while what was sent under it is still in flight.
            if is_leased {
                world.advance(Duration::ZERO);
            }
            Ok(())
        })?;
        ensure(ready.iter().all(|ids| ids.iter().copied().eq(1..=60)), || format!("{ready:?}"))
    });
}

#[test]
fn under_faults_all_is_confirmed_and_each_missed_copy_is_counted() {
    for_seeds(40, |rng| {
        let ready = traffic(rng, |world, _| {
            world.fault()?;
            // A queue that refuses a message is no fault that an edge could hide.
            world.brokers.iter_mut().for_each(|broker| broker.is_full = false);
            world.wait(CONFIRM_TIMEOUT / 2)
        })?;
        ensure((1..=60).all(|id| ready.iter().any(|ids| ids.contains(&id))), || {
            format!("{ready:?}")
        })
    });
}
