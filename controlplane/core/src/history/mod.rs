//! The history of events, and the journal that collects them while an entry is applied.

mod drill_report;
mod event;
mod journal;
pub mod markers;

pub use drill_report::{ConfirmTimeline, DrillReport, DrillRound, RoundCounts};
pub use event::{Event, EventKind, Subject};
pub(crate) use journal::Journal;
