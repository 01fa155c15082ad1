//! A queue with a single active consumer has one across both clusters.

use amq_protocol::protocol::{AMQPClass, basic, queue};
use tandem_edge::{QueueInfo, QueueType, Session};

use crate::held::Kind;
use crate::methods::method;
use crate::script::{SECOND, message};
use crate::simulation::{World, routes};

fn consumers(world: &World) -> [usize; 2] {
    world.brokers.each_ref().map(|broker| broker.consumers().len())
}

fn locks(world: &World) -> [bool; 2] {
    let is_lock = |name: &String| name.starts_with("tandem.gen-lock-");
    world.brokers.each_ref().map(|broker| broker.queues.keys().any(is_lock))
}

fn active(queue_type: QueueType, prefetch: u16) -> World {
    let mut world = World::of_kind((Kind::SingleActive, queue_type), false);
    world.consume(prefetch);
    world.advance(SECOND * 2);
    world
}

/// Adds a second consumer to an active one. It may learn its queue's kind late.
fn with_a_standby(queue_type: QueueType, is_told_late: bool) -> World {
    let mut world = active(queue_type, 1);
    let info: Option<QueueInfo> = world.description;
    world.description = info.filter(|_| !is_told_late);
    world.call(method!(Basic basic::Consume { queue: "q".into(), consumer_tag: "standby".into() }));
    world.advance(SECOND);
    world.with(|session| session.handle_description("q", info)).unwrap();
    world.advance(SECOND * 3);
    world.take_received();
    world
}

#[test]
fn a_consumer_stands_by_however_late_it_learns_that_it_must() {
    for queue_type in [QueueType::Classic, QueueType::Quorum] {
        assert_eq!(consumers(&with_a_standby(queue_type, true)), [1, 1]);
    }
}

#[test]
fn a_standby_is_told_that_its_queue_is_deleted() {
    let mut world = with_a_standby(QueueType::Classic, false);
    world.brokers.iter_mut().for_each(|broker| _ = broker.queues.remove("q"));
    world.advance(SECOND * 5);
    let cancel = method!(Basic basic::Cancel { consumer_tag: "standby".into(), nowait: true });
    assert!(world.take_received().contains(&cancel));
}

#[test]
fn one_that_takes_turns_keeps_its_lock_and_one_subscription_on_a_cluster() {
    let mut world = with_a_standby(QueueType::Quorum, false);
    world.fill(0, (0..20).map(message));
    world.fill(1, (100..120).map(message));
    let mut done = 0;
    for _ in 0..100 {
        for frame in std::mem::take(&mut world.received) {
            let AMQPClass::Basic(basic::AMQPMethod::Deliver(it)) = frame.method else { panic!() };
            assert_eq!(it.consumer_tag.as_str(), "t");
            world.advance(SECOND / 2);
            world.call(method!(Basic basic::Ack { delivery_tag: it.delivery_tag }));
            done += 1;
            assert!(consumers(&world).iter().all(|count| *count <= 1));
        }
        world.advance(SECOND / 2);
        assert_eq!(locks(&world), [true, false]);
    }
    assert_eq!(done, 40);
}

#[test]
fn one_that_takes_turns_gets_its_whole_prefetch_through_one_subscription() {
    let mut world = active(QueueType::Quorum, 10);
    world.fill(0, (0..10).map(message));
    world.advance(SECOND);
    world.fill(1, (100..200).map(message));
    for delivery_tag in 1..30 {
        world.call(method!(Basic basic::Ack { delivery_tag }));
        world.advance(SECOND);
        assert!(consumers(&world).iter().all(|count| *count <= 1));
        assert_eq!(world.brokers.iter().flat_map(|it| it.unacked()).count(), 10);
    }
}

#[test]
fn its_lock_follows_the_first_cluster_and_outlasts_a_reset() {
    let (mut world, mut without_a) = (active(QueueType::Quorum, 1), routes(1, false));
    let declarations = |world: &World| {
        let log = world.brokers[0].log.iter();
        log.filter(|it| matches!(&it.method, AMQPClass::Queue(queue::AMQPMethod::Declare(it)) if it.exclusive)).count()
    };
    world.with(Session::handle_reset).unwrap();
    world.advance(SECOND * 3);
    assert_eq!((declarations(&world), consumers(&world)), (2, [1, 1]));
    without_a.clusters[0].consume = false;
    world.follow(without_a).unwrap();
    world.advance(SECOND * 3);
    assert_eq!((locks(&world), consumers(&world)), ([false, true], [0, 1]));
}

#[test]
fn it_leaves_no_cluster_where_a_direct_client_waits() {
    let mut world = active(QueueType::Quorum, 1);
    world.brokers[1].others = 1;
    world.fill(0, (0..5).map(message));
    assert_eq!(world.work(SECOND * 2).done.len(), 5);
    let mut log = world.brokers[1].log.iter();
    assert!(!log.any(|it| matches!(it.method, AMQPClass::Basic(basic::AMQPMethod::Cancel(_)))));
}

#[test]
fn it_stands_by_while_a_direct_client_is_active() {
    // On a cluster that it has left; and on RabbitMQ 4, where the higher priority is active.
    for is_busy in [true, false] {
        let mut world = World::of_kind((Kind::SingleActive, QueueType::Quorum), false);
        world.version = if is_busy { (3, 10) } else { (4, 2) };
        world.consume(1);
        world.fill(0, is_busy.then(|| message(1)));
        world.advance(SECOND * 2);
        assert_eq!(consumers(&world), [1, usize::from(!is_busy)]);
        world.brokers[1].others = 1;
        world.advance(SECOND * 2);
        assert_eq!((consumers(&world), locks(&world)), ([0, 0], [false, false]));
        world.brokers[1].others = 0;
        world.advance(SECOND * 2);
        assert_eq!(
            locks(&world),
            [true, false],
            "its own unsettled delivery is not another consumer"
        );
    }
}

#[test]
fn a_standby_that_takes_over_a_backlog_takes_no_more_than_its_prefetch() {
    let mut world = World::of_kind((Kind::SingleActive, QueueType::Quorum), false);
    world.brokers[0].others = 1;
    world.fill(0, (0..5).map(message));
    world.fill(1, (100..105).map(message));
    world.consume(1);
    world.advance(SECOND * 5);
    world.brokers[0].others = 0;
    world.advance(SECOND * 2);
    assert_eq!(world.brokers.iter().flat_map(|it| it.unacked()).count(), 1);
}

#[test]
fn one_that_stands_by_hands_over_nothing_more() {
    let mut world = World::of_kind((Kind::SingleActive, QueueType::Quorum), false);
    world.version = (4, 2);
    world.consume(1);
    world.advance(SECOND * 2);
    world.brokers[1].others = 1;
    [0, 1].into_iter().for_each(|at| world.fill(at, [message(at as u64)]));
    world.upstreams().into_iter().for_each(|(at, id)| world.brokers[at].serve(id, 0).unwrap());
    world.advance(SECOND * 3);
    world.call(method!(Basic basic::Ack { delivery_tag: 1 }));
    assert_eq!((world.delivered(), world.ready("q")), (vec![(1, 0)], [vec![], vec![1]]));
}
