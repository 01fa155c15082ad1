//! Plans what the leader does on the brokers in each phase of a move.

mod planner;
mod snapshot;
mod topology;
mod usage;

pub use planner::{MoveAction, MoveObservations, PhaseTracker};
pub use snapshot::MoveSnapshot;
pub use usage::{Consumer, QueueUse, QuietPeriod, Usage};
