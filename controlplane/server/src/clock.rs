//! The clocks that the core is handed.

use std::sync::LazyLock;
use std::time::{Instant, SystemTime};

use tandem_core::time::{Tick, Timestamp};

pub(crate) fn tick() -> Tick {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    ORIGIN.elapsed()
}

pub(crate) fn timestamp() -> Timestamp {
    Timestamp(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64)
}
