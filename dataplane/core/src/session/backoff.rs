//! Exponential backoff: a pause that doubles with each failure in a row, up to 16 times the first.

use std::time::Duration;

/// The first pause before retrying something that a broker has refused.
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Backoff {
    until: Duration,
    failures: u32,
}

impl Backoff {
    /// Records a failure. `first` is the pause after the first one.
    pub(super) fn add(&mut self, now: Duration, first: Duration) {
        self.until = now + first * (1 << self.failures.min(4));
        self.failures = self.failures.saturating_add(1);
    }

    pub(super) fn is_waiting(&self, now: Duration) -> bool {
        now < self.until
    }
}
