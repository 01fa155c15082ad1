//! The control plane's model and every decision that it takes.
//!
//! There is no I/O, clock or randomness here. Data runs one way:
//!
//! ```text
//! observe          judge              commit            direct
//! Observation  ->  Judge::verdicts -> State::apply  ->  State::directions
//!                  Returns::due
//! ```
//!
//! [`State::apply`] is the replicated state machine. It also moves traffic, so a verdict or an
//! order and the failover that it causes are one log entry.

pub mod access;
mod admission;
pub mod apps;
pub mod balance;
pub mod command;
pub mod detach;
pub mod directions;
pub mod drill;
mod epoch;
pub mod event;
pub mod explain;
pub mod failover;
pub mod fleet;
pub mod gate;
pub mod judge;
pub mod limits;
pub mod load;
mod machine;
pub mod moves;
pub mod names;
mod orders;
pub mod overlay;
pub mod readiness;
pub mod receipts;
pub mod reset;
pub mod returns;
pub mod revoked;
pub mod scaling;
pub mod state;
pub mod time;
pub mod topology;
pub mod upgrade;
pub mod verdict;
mod words;

pub use words::some;
