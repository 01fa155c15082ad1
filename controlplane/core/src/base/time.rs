//! Revisions, epochs, and the clock readings that the server passes to the core.

use std::fmt;
use std::time::{Duration, UNIX_EPOCH};

/// The index of the log entry that last changed something.
pub type Revision = u64;

/// A reading of one node's monotonic clock. It is never sent to another node.
pub type Tick = Duration;

/// Wall-clock time in milliseconds since 1970, read by the node that proposed the entry. It is used to
/// date events, to run schedules, and to tell a flapping cluster from a new fault. Nodes' clocks
/// differ, so it never times anything that would be unsafe if it happened early.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(pub u64);

impl Timestamp {
    pub(crate) fn plus(self, time: Duration) -> Self {
        Self(self.0.saturating_add(time.as_millis() as u64))
    }

    /// Returns the time since `earlier`, or none if that is later.
    pub fn since(self, earlier: Self) -> Duration {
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

/// A period in which the control plane's log is continuous. A restore or a forced recovery starts a new
/// epoch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Epoch {
    /// A number higher than that of every earlier epoch, and at least the Unix time at which this one
    /// began.
    pub number: u64,
    /// A random ID, so that two recoveries that pick the same number are never confused.
    pub id: String,
}
