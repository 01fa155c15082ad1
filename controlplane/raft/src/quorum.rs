//! Whether this node is in touch with a majority.
//!
//! openraft's roles cannot tell: a leader that is cut off stays leader, and so do its followers
//! stay followers. What counts is when a majority last answered the leader. The leader passes the
//! age of that on with every heartbeat.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub(crate) struct Quorum {
    lost_after: Duration,
    last_seen: Mutex<Option<Instant>>,
}

impl Quorum {
    pub(crate) fn new(lost_after: Duration) -> Self {
        Self { lost_after, last_seen: Mutex::new(None) }
    }

    /// Takes word that a majority answered the leader `age` ago.
    pub(crate) fn seen(&self, age: Duration) {
        let mut last_seen = self.last_seen.lock();
        *last_seen = (*last_seen).max(Instant::now().checked_sub(age));
    }

    /// `None` if there has been no such word since this node started.
    pub(crate) fn age(&self) -> Option<Duration> {
        self.last_seen.lock().map(|seen| seen.elapsed())
    }

    pub(crate) fn holds(&self) -> bool {
        self.age().is_some_and(|age| age < self.lost_after)
    }
}
