//! A keeper's decisions about which copies are still needed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use rand::prelude::*;
use tandem_core::copies::{CopyTracker, Original, Room};
use tandem_core::objects::Part;
use tandem_message::{MessageId, Settlement};

const WINDOW: u16 = 4;
const NOW: Duration = Duration::ZERO;

fn id(number: u64) -> MessageId {
    MessageId::new(1, number)
}

/// Returns a tracker that holds the new copies 1 to `count`. Each number is also its tag and its time.
fn holding(count: u64) -> CopyTracker {
    let mut tracker = CopyTracker::new(WINDOW);
    (1..=count).for_each(|it| _ = tracker.add_copy((Part::New, it), id(it), it, NOW).unwrap());
    tracker
}

fn spent(tracker: &mut CopyTracker) -> Vec<u64> {
    tracker
        .take_acks(NOW)
        .into_iter()
        .filter(|(part, _)| *part == Part::New)
        .map(|(_, tag)| tag)
        .collect()
}

/// One queue of the copy vhost, with its consumer.
#[derive(Default)]
struct Queue<T> {
    ready: VecDeque<T>,
    unacked: BTreeMap<u64, T>,
    tag: u64,
}

impl<T: Copy> Queue<T> {
    fn deliver(&mut self, window: usize) -> Option<(u64, T)> {
        let item = if self.unacked.len() < window { self.ready.pop_front() } else { None }?;
        self.tag += 1;
        self.unacked.insert(self.tag, item);
        Some((self.tag, item))
    }

    fn requeue(&mut self) {
        std::mem::take(&mut self.unacked)
            .into_values()
            .rev()
            .for_each(|it| self.ready.push_front(it));
    }

    fn all(&self) -> BTreeSet<T>
    where
        T: Ord,
    {
        self.ready.iter().chain(self.unacked.values()).copied().collect()
    }
}

#[test]
fn in_any_order_and_across_keepers_exactly_the_settled_copies_go() {
    for seed in 0..200 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (mut copies, mut settlements) = (Queue::<u64>::default(), Queue::<u64>::default());
        let (mut tracker, mut waiting, mut unsent) =
            (CopyTracker::new(WINDOW), BTreeSet::new(), VecDeque::new());
        for step in 0..2_000 {
            let (is_busy, now) = (step < 600, Duration::from_millis(step * 20));
            match rng.random_range(0..12) {
                0 | 1 if is_busy => _ = (waiting.insert(step), unsent.push_back(step)),
                // Consumers are out of order, but by less than a window.
                2 if is_busy => {
                    let first = copies.all().into_iter().chain(unsent.clone()).take(WINDOW.into());
                    let taken = first.filter(|it| waiting.contains(it)).choose(rng);
                    settlements.ready.extend(taken.inspect(|it| _ = waiting.remove(it)));
                }
                3 | 4 => copies.ready.extend(unsent.pop_front()),
                5 if step < 1_000 && rng.random_ratio(1, 10) => {
                    copies.requeue();
                    settlements.requeue();
                    tracker = CopyTracker::new(WINDOW);
                }
                6..8 => copies
                    .deliver(WINDOW.into())
                    .into_iter()
                    .for_each(|(tag, it)| _ = tracker.add_copy((Part::New, tag), id(it), 0, now)),
                8..10 => settlements.deliver(usize::MAX).into_iter().for_each(|(tag, it)| {
                    tracker.add_settlement(tag, Settlement::Settled(vec![id(it)]), now)
                }),
                _ => {
                    for (part, tag) in tracker.take_acks(now) {
                        let queue = if part == Part::New { &mut copies } else { &mut settlements };
                        let number = queue.unacked.remove(&tag).unwrap();
                        assert!(
                            !waiting.contains(&number),
                            "seed {seed}: the copy of {number} is needed"
                        );
                    }
                }
            }
        }
        assert_eq!(copies.all(), waiting, "seed {seed}");
        // An earlier keeper has removed the copies of these.
        tracker.handle_all_seen(Duration::from_secs(99));
        assert_eq!(tracker.take_acks(Duration::from_secs(99)).len(), settlements.all().len());
    }
}

#[test]
fn a_purge_takes_no_copy_that_is_later_by_its_time_or_by_its_place() {
    let mut tracker = holding(3);
    tracker.add_settlement(1, Settlement::Purged(3), NOW);
    assert!(spent(&mut tracker).is_empty() && tracker.needs_mark());
    tracker.mark(tracker.last_arrival().unwrap(), 0, NOW);
    assert_eq!(spent(&mut tracker), [1, 2]);
    // This one comes from an edge whose clock is behind.
    assert!(tracker.add_copy((Part::New, 4), id(4), 0, NOW).is_some());
}

#[test]
fn clearing_takes_the_copies_that_were_there_at_the_mark_even_beyond_the_window() {
    let mut tracker = holding(4);
    let mark = tracker.mark(tracker.last_arrival().unwrap(), 1, NOW);
    tracker.clear(mark);
    assert_eq!(spent(&mut tracker), [1, 2, 3, 4]);
    assert_eq!(
        [5, 6].map(|it| tracker.add_copy((Part::New, it), id(it), it, NOW).is_some()),
        [false, true]
    );
}

#[test]
fn a_sweep_is_due_for_a_copy_that_is_overtaken_or_that_hides_settled_ones() {
    let (mut tracker, later) = (holding(1), Duration::from_secs(31));
    assert!(tracker.sweep_due(false, later).is_none());
    for number in 2..10 {
        tracker.add_settlement(number, Settlement::Settled(vec![id(number)]), NOW);
        assert!(tracker.add_copy((Part::New, number), id(number), 0, NOW).is_none());
    }
    assert!(tracker.sweep_due(false, NOW).is_none() && tracker.sweep_due(false, later).is_some());

    let mut tracker = holding(4);
    tracker.add_settlement(1, Settlement::Settled(vec![id(9)]), NOW);
    assert!(tracker.sweep_due(false, later).is_none() && tracker.sweep_due(true, later).is_some());
}

#[test]
fn a_return_keeps_only_what_was_neither_recovered_nor_settled() {
    let mut tracker = CopyTracker::new(WINDOW);
    tracker.add_settlement(1, Settlement::Recovered(vec![id(1), id(2)]), NOW);
    tracker.add_settlement(2, Settlement::SettledAfterRecovery(vec![id(2).next()]), NOW);
    tracker.add_settlement(3, Settlement::Settled(vec![id(3)]), NOW);
    let later = Duration::from_secs(60);
    tracker.handle_all_seen(later);
    assert_eq!(tracker.take_acks(later), []);
    let expected =
        [Original::MakeCopy, Original::DropRecovered, Original::DropSettled, Original::Keep];
    assert_eq!([1, 2, 3, 4].map(|it| tracker.original(id(it))), expected);
    tracker.forget_recovery();
    assert_eq!(tracker.take_acks(later).len(), 3);
}

#[test]
fn a_return_drops_what_was_acknowledged_just_before_the_crash() {
    let mut tracker = holding(1);
    tracker.add_settlement(1, Settlement::Settled(vec![id(1)]), NOW);
    assert_eq!(tracker.take_acks(Duration::from_secs(5)), [(Part::New, 1)]);
    tracker.set_outage(true);
    assert_eq!(tracker.take_acks(Duration::from_secs(60)), []);
    assert_eq!(tracker.original(id(1)), Original::DropSettled);
}

#[test]
fn a_recovery_stays_within_a_queues_limits() {
    let mut room = Room::default();
    room.note_ready(1);
    assert_eq!([(); 2].map(|()| room.take((Some(2), None), 1)), [true, false]);
    assert!(!room.take((None, Some(100)), 1), "the size of the first message is unknown");
    room.note_ready(0);
    assert_eq!([60, 40, 1].map(|bytes| room.take((None, Some(100)), bytes)), [true, true, false]);
}

#[test]
fn junk_among_the_copies_does_not_make_a_clearing_reach_further() {
    let mut tracker = holding(0);
    let mark = tracker.mark(tracker.last_arrival().unwrap(), 2, NOW);
    tracker.clear(mark);
    (1..=2).for_each(|tag| tracker.discard((Part::New, tag)));
    assert!(tracker.add_copy((Part::New, 3), id(3), 3, NOW).is_some());
}
