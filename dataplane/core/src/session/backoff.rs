//! Keeps something from being tried for a time that doubles with each failure in a row.

use std::time::Duration;

/// The first pause before what a broker has refused is tried again.
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Backoff {
    until: Duration,
    failures: u32,
}

impl Backoff {
    pub(super) fn add(&mut self, now: Duration, first: Duration) {
        self.until = now + first * (1 << self.failures.min(4));
        self.failures = self.failures.saturating_add(1);
    }

    pub(super) fn holds(&self, now: Duration) -> bool {
        now < self.until
    }
}
