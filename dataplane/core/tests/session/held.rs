//! A delivery that is held in the edge keeps its timeout, its delivery attempts and its order, for every
//! kind of consumer.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};
use tandem_edge::{QueueInfo, QueueType};

use crate::client::id;
use crate::methods::method;
use crate::script::{SECOND, message, world};
use crate::simulation::{World, routes};

const STEP: Duration = Duration::from_millis(50);
/// How much of a delivery's consumer timeout the edge may use up.
const MAX_HOLD: Duration = Duration::from_millis(1_100);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Plain,
    AutoDelete,
    Exclusive,
    SingleActive,
}

const KINDS: [(Kind, QueueType); 7] = [
    (Kind::Plain, QueueType::Classic),
    (Kind::Plain, QueueType::Quorum),
    (Kind::AutoDelete, QueueType::Classic),
    (Kind::Exclusive, QueueType::Classic),
    (Kind::Exclusive, QueueType::Quorum),
    (Kind::SingleActive, QueueType::Classic),
    (Kind::SingleActive, QueueType::Quorum),
];

/// What was observed while a worker consumed.
#[derive(Debug, Default)]
pub(crate) struct WorkerStats {
    pub(crate) done: Vec<usize>,
    redelivered: Vec<usize>,
    /// The longest that a broker has waited for an acknowledgement.
    longest: Duration,
    /// The most deliveries that have waited in the edge.
    most_held: usize,
}

impl WorkerStats {
    fn is_in_order(&self) -> bool {
        let (a, b): (Vec<usize>, Vec<usize>) = self.done.iter().partition(|id| **id < 100);
        a.is_sorted() && b.is_sorted()
    }
}

impl World {
    /// Creates a pair whose queues are of that kind.
    pub(crate) fn of_kind((kind, queue_type): (Kind, QueueType), is_leased: bool) -> Self {
        let mut this = Self::scripted(is_leased, (3, 10), true);
        this.has_exchange_links = false;
        this.follow(routes(0, is_leased)).unwrap();
        this.brokers.iter_mut().for_each(|it| it.is_quorum = queue_type == QueueType::Quorum);
        let (is_temporary, is_single_active) =
            (kind == Kind::AutoDelete, kind == Kind::SingleActive);
        this.description = Some(QueueInfo { queue_type, is_temporary, is_single_active });
        this
    }

    fn consume_as(&mut self, kind: Kind, prefetch_count: u16) {
        self.call(method!(Basic basic::Qos { prefetch_count }));
        self.call(
            method!(Basic basic::Consume { queue: "q".into(), exclusive: kind == Kind::Exclusive }),
        );
    }

    fn fill_both(&mut self, count: u64) {
        self.fill(0, (0..count).map(message));
        self.fill(1, (100..100 + count).map(message));
    }

    /// Makes both brokers deliver before the session hears from either.
    fn race(&mut self) {
        self.upstreams().into_iter().for_each(|(at, id)| self.brokers[at].serve(id, 0).unwrap());
    }

    /// Acts as a worker that spends `job` on each delivery, until none has come for five seconds.
    pub(crate) fn work(&mut self, job: Duration) -> WorkerStats {
        let (mut work, mut jobs, mut ages) =
            (WorkerStats::default(), VecDeque::new(), BTreeMap::new());
        let mut spent = Duration::ZERO;
        while !jobs.is_empty() || spent < SECOND * 5 {
            self.flush().unwrap();
            for frame in self.received.drain(..) {
                if let AMQPClass::Basic(basic::AMQPMethod::Deliver(it)) = frame.method {
                    let id = id(&frame.content.unwrap());
                    spent = if jobs.is_empty() { Duration::ZERO } else { spent };
                    work.redelivered.extend(it.redelivered.then_some(id));
                    jobs.push_back((it.delivery_tag, id));
                }
            }
            let unacked = self.brokers.iter().flat_map(|broker| broker.unacked());
            ages = unacked.map(|it| (it, ages.get(&it).map_or(STEP, |age| *age + STEP))).collect();
            work.longest = ages.values().copied().fold(work.longest, Duration::max);
            work.most_held = work.most_held.max(ages.len() - jobs.len());
            self.wait(STEP).unwrap();
            spent += STEP;
            if let Some((delivery_tag, id)) = (spent >= job).then(|| jobs.pop_front()).flatten() {
                self.call(method!(Basic basic::Ack { delivery_tag }));
                work.done.push(id);
                spent = Duration::ZERO;
            }
        }
        work
    }

    fn returned(&self) -> Vec<usize> {
        self.brokers.iter().flat_map(|broker| broker.returned.clone()).collect()
    }
}

#[test]
fn a_backlog_on_both_clusters_costs_a_message_nothing_and_each_gets_its_turns() {
    let loads = [(1, SECOND * 6), (1, SECOND / 4), (3, SECOND * 2), (20, SECOND / 4), (20, STEP)];
    for (kind, (prefetch, job)) in KINDS.into_iter().flat_map(|it| loads.map(|load| (it, load))) {
        let (mut world, count) = (World::of_kind(kind, false), if job > SECOND { 12 } else { 60 });
        world.fill_both(count);
        world.consume_as(kind.0, prefetch);
        let work = world.work(job);
        let case = format!("{kind:?}, prefetch {prefetch}, {job:?}: {work:?}");
        assert!(work.done.len() as u64 == count * 2 && work.is_in_order(), "{case}");
        assert!(work.done[..count as usize * 3 / 4].contains(&100), "b has waited: {case}");
        assert!(work.longest <= job * prefetch.into() + MAX_HOLD, "{case}");
        assert!(work.redelivered.is_empty(), "{case}");
        if kind.0 == Kind::Plain || kind.1 == QueueType::Quorum {
            assert_eq!((work.most_held, world.returned()), (0, vec![]), "{case}");
        }
    }
}

#[test]
fn a_channels_prefetch_over_two_queues_costs_a_message_nothing() {
    let mut world = world();
    world.fill(0, (0..10).map(message));
    world.brokers[1].queues.get_mut("inner").unwrap().extend((100..110).map(message));
    world.call(method!(Basic basic::Qos { prefetch_count: 1, global: true }));
    for queue in ["q", "inner"] {
        // Its type is left to the broker.
        world.call(method!(Queue queue::Declare { queue: queue.into(), durable: true }));
        world.call(method!(Basic basic::Consume { queue: queue.into() }));
    }
    let work = world.work(SECOND * 6);
    assert!(work.done.len() == 20 && work.done[..5].contains(&100), "{work:?}");
    assert!(work.is_in_order() && work.redelivered.is_empty(), "{work:?}");
    assert!(work.longest <= SECOND * 6 + MAX_HOLD, "{work:?}");
}

#[test]
fn a_queue_that_is_quorum_by_the_brokers_default_is_not_taken_for_a_classic_one() {
    let mut world = World::of_kind((Kind::Exclusive, QueueType::Quorum), false);
    world.fill_both(5);
    world.call(method!(Queue queue::Declare { queue: "q".into(), durable: true }));
    world.consume_as(Kind::Exclusive, 1);
    let work = world.work(SECOND * 6);
    assert_eq!((work.done.len(), work.most_held, world.returned()), (10, 0, vec![]));
}

#[test]
fn after_a_switch_nothing_times_out_while_the_old_cluster_is_read() {
    for (kind, job) in KINDS.into_iter().flat_map(|it| [(it, SECOND * 6), (it, SECOND / 4)]) {
        let (mut world, count) = (World::of_kind(kind, true), if job > SECOND { 6 } else { 60 });
        world.consume_as(kind.0, 1);
        world.advance(SECOND);
        world.lease = Some(1);
        world.follow(routes(1, true)).unwrap();
        world.fill_both(count);
        world.race();
        let work = world.work(job);
        assert!(work.done.len() as u64 == count * 2 && work.done.is_sorted(), "{kind:?}: {work:?}");
        assert!(work.longest <= SECOND * 6 + MAX_HOLD, "{kind:?}: {work:?}");
    }
}

#[test]
fn a_worker_that_takes_one_job_fetches_nothing_from_the_other_cluster() {
    let kinds = KINDS.into_iter().filter(|it| it.0 == Kind::Plain || it.1 == QueueType::Quorum);
    // A single-active pair's closed cluster is read first.
    for (kind, first) in kinds.flat_map(|kind| [(kind, 0), (kind, 1)]) {
        let mut world = World::of_kind(kind, first == 1);
        world.fill(first, (0..5).map(message));
        world.fill(1 - first, [message(9)]);
        for _ in 0..4 {
            world.consume_as(kind.0, 1);
            world.advance(SECOND * 3);
            let [(delivery_tag, _)] = world.delivered()[..] else { panic!("{kind:?}") };
            world.call(method!(Basic basic::Ack { delivery_tag }));
            world.advance(SECOND / 2);
            world.call(method!(Channel channel::Close));
            world.call(method!(Channel channel::Open));
            world.take_received();
        }
        assert_eq!(world.brokers[1 - first].returned, [0; 0], "{kind:?}");
    }
}

#[test]
fn a_delivery_that_loses_a_race_keeps_its_place_and_its_timeout_and_loses_one_attempt_at_most() {
    for kind in KINDS {
        let mut world = World::of_kind(kind, false);
        world.consume_as(kind.0, 1);
        world.advance(SECOND * 2);
        world.fill_both(3);
        world.race();
        let work = world.work(SECOND * 6);
        assert!(work.done.len() == 6 && work.is_in_order(), "{kind:?}: {work:?}");
        assert!(work.longest <= SECOND * 6 + MAX_HOLD, "{kind:?}: {work:?}");
        assert!(kind.1 == QueueType::Classic || world.returned() == [100], "{kind:?}");
    }
}

#[test]
fn those_that_lose_a_race_go_back_together_and_keep_their_order() {
    for version in [(3, 10), (4, 2)] {
        let mut world = World::of_kind((Kind::Plain, QueueType::Quorum), false);
        world.version = version;
        world.consume_as(Kind::Plain, 2);
        world.advance(SECOND * 2);
        world.fill_both(1);
        world.fill(0, [message(1)]);
        world.race();
        world.fill(1, [message(101)]);
        world.upstreams().into_iter().for_each(|(at, id)| world.brokers[at].serve(id, 0).unwrap());
        world.fill(1, [message(102)]);
        world.advance(SECOND * 2);
        assert_eq!(world.ready("q")[1], [100, 101, 102], "{version:?}");
    }
}

/// The client has two messages from a, and two from b have waited in the edge.
fn with_two_held(kind: Kind) -> World {
    let mut world = World::of_kind((kind, QueueType::Classic), false);
    world.fill_both(4);
    world.consume_as(kind, 2);
    world.advance(SECOND * 3);
    assert_eq!(world.delivered(), [(1, 0), (2, 1)]);
    world
}

#[test]
fn an_auto_delete_queue_is_never_left() {
    let mut world = with_two_held(Kind::AutoDelete);
    assert_eq!(world.work(SECOND * 2).done, [0; 0]);
    let cancels = world.brokers.iter().flat_map(|broker| &broker.log);
    assert!(
        !cancels
            .into_iter()
            .any(|it| matches!(it.method, AMQPClass::Basic(basic::AMQPMethod::Cancel(_))))
    );
}

#[test]
fn a_renewal_that_does_not_come_back_holds_up_nothing_and_is_not_overtaken() {
    let mut world = with_two_held(Kind::Exclusive);
    let (on_b, _) = world.brokers[1].consumers()[0];
    world
        .send(tandem_edge::Frame::new(
            1,
            method!(Basic basic::Ack { delivery_tag: 2, multiple: true }),
        ))
        .unwrap();
    // Its time to live has run out.
    world.brokers[1].expired.push(100);
    world.brokers[1].serve(on_b, usize::MAX).unwrap();
    let work = world.work(SECOND / 2);
    assert!(work.done.len() == 5 && work.is_in_order(), "{work:?}");
}

#[test]
fn a_cluster_that_fails_during_a_renewal_costs_no_message() {
    for kind in [Kind::Exclusive, Kind::AutoDelete] {
        let mut world = with_two_held(kind);
        let (on_b, _) = world.brokers[1].consumers()[0];
        world.brokers[1].queues.get_mut("q").unwrap().clear();
        world.advance(SECOND);
        world.brokers[1].is_frozen = true;
        world.call(method!(Basic basic::Ack { delivery_tag: 2, multiple: true }));
        world.advance(SECOND * 3);
        let is_lasting = kind == Kind::Exclusive;
        assert_eq!(world.received.is_empty(), !is_lasting, "a's messages go on");
        world.brokers[1].cut(on_b);
        world.brokers[1].queues.get_mut("q").unwrap().retain(|_| is_lasting);
        world.brokers[1].is_frozen = false;
        world.flush().unwrap();
        let mut done = Vec::new();
        for _ in 0..10 {
            for (delivery_tag, id) in world.delivered() {
                world.call(method!(Basic basic::Ack { delivery_tag }));
                done.push(id);
            }
            world.advance(SECOND);
        }
        done.sort_unstable();
        assert_eq!(done, [2, 3, 100, 101], "{kind:?}");
    }
}
