//! The kinds of time that the core is handed.

use std::fmt;
use std::time::{Duration, UNIX_EPOCH};

/// The index of the log entry that last changed something.
pub type Revision = u64;

/// A reading of one node's monotonic clock. It never leaves that node.
pub type Tick = Duration;

/// Wall-clock time in milliseconds since 1970, as the proposing node saw it. It dates events and
/// schedules, and tells a flap from a new fault. Nothing that is unsafe if early is timed with it,
/// since nodes' clocks differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(pub u64);

impl Timestamp {
    pub(crate) fn plus(self, time: Duration) -> Self {
        Self(self.0.saturating_add(time.as_millis() as u64))
    }

    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // RFC 3339 ends with the year 9999.
        let millis = self.0.min(253_402_300_799_999);
        humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(millis)).fmt(f)
    }
}

/// One life of the control plane. A restore or a forced recovery starts the next.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Epoch {
    /// Above every earlier epoch, and at least the Unix time at which it began.
    pub number: u64,
    /// Random, so that two recoveries with one number are never confused.
    pub id: String,
}
