//! Tracks whether this node is in touch with a majority.
//!
//! openraft's roles do not show that: a leader that is cut off stays a leader, and its followers stay
//! followers. What counts is how long ago a majority last answered the leader. The leader sends that age to
//! its followers with every heartbeat.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub(crate) struct QuorumTracker {
    lost_after: Duration,
    last_ack: Mutex<Option<Instant>>,
}

impl QuorumTracker {
    pub(crate) fn new(lost_after: Duration) -> Self {
        Self { lost_after, last_ack: Mutex::new(None) }
    }

    /// Records that a majority answered the leader `age` ago.
    pub(crate) fn record_ack(&self, age: Duration) {
        let mut last_ack = self.last_ack.lock();
        *last_ack = (*last_ack).max(Instant::now().checked_sub(age));
    }

    /// Returns how long ago a majority answered, or `None` if this node has not heard of one since it
    /// started.
    pub(crate) fn age(&self) -> Option<Duration> {
        self.last_ack.lock().map(|at| at.elapsed())
    }

    pub(crate) fn holds(&self) -> bool {
        self.age().is_some_and(|age| age < self.lost_after)
    }
}
