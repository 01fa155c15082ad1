//! An edge's decisions: which directions to believe, which node to listen to, when it may publish,
//! and how one client's connection is spread over a route's clusters.
//!
//! There is no I/O, clock or randomness here.

mod access;
mod allowance;
mod frame;
mod guesses;
mod lease;
mod nodes;
mod properties;
mod refusal;
pub mod rocketmq;
mod route_table;
mod session;
mod version;

pub use access::{Access, Topic};
pub use allowance::Allowance;
pub use frame::{Content, Decoder, FRAME_BYTES, Frame, MESSAGE_BYTES, put_heartbeat};
pub use guesses::{Guesser, Guesses};
pub use lease::Lease;
pub use nodes::NodeStanding;
pub use refusal::Refusal;
pub use route_table::{Cluster, ExchangeLinks, Health, PublishOrder, RouteTable, Split};
pub use session::{
    Action, Activity, BrokerInfo, CHANNELS, Counters, Loss, QueueInfo, QueueType, Role, Session,
    SessionConfig, UpstreamId,
};
pub use version::Version;
