//! An edge's decisions: which directions to believe, which node to listen to, when it may publish,
//! and how one client's connection is spread over a route's clusters.
//!
//! There is no I/O, clock or randomness here.

mod access;
mod allowance;
mod course;
mod frame;
mod guesses;
mod lease;
mod nodes;
mod refusal;
pub mod rocketmq;
mod session;
mod version;

pub use access::{Access, Topic};
pub use allowance::Allowance;
pub use course::{Course, ExchangeLinks, Place, Split, Way};
pub use frame::{Content, Decoder, FRAME_BYTES, Frame, MESSAGE_BYTES, put_heartbeat};
pub use guesses::{Guesser, Guesses};
pub use lease::Lease;
pub use nodes::NodeStanding;
pub use refusal::Refusal;
pub use session::{Action, CHANNELS, Figures, LegId, Role, Session, Terms};
pub use version::Version;
