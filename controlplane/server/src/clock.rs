//! Reads the clocks for `tandem_core`, which has none of its own.

use std::sync::LazyLock;
use std::time::{Instant, SystemTime};

use tandem_core::base::{Tick, Timestamp};

/// Returns the monotonic time since this process first asked. Use it for timeouts; it means nothing on
/// another node.
pub(crate) fn tick() -> Tick {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    ORIGIN.elapsed()
}

/// Returns the wall-clock time, for what is stored or shown.
pub(crate) fn timestamp() -> Timestamp {
    Timestamp(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64)
}
