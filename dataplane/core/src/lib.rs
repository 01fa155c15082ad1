//! The decisions of an edge, which is a proxy or an SDK: which directions to accept, which control-plane
//! node to listen to, when publishing is allowed, and how one client connection is spread over a route's
//! clusters.
//!
//! Start with [`Session`], the state machine that makes several RabbitMQ clusters look like one broker. The
//! crate has no I/O, clock or randomness: the caller passes in the time and a seed, so a test can replay
//! any run.

mod access;
mod frame;
mod lease;
mod login_throttle;
pub mod management;
mod memory;
mod nodes;
mod protection;
mod refusal;
pub mod rocketmq;
mod route_table;
mod session;
mod token_bucket;
mod version;

pub use access::{Access, Topic};
pub use frame::{Content, Decoder, Encoder, FRAME_BYTES, Frame, MESSAGE_BYTES};
pub use lease::Lease;
pub use login_throttle::{LoginSource, LoginThrottle};
pub use memory::{Account, Charge, MemoryBudget, MemoryPool, Shortage};
pub use nodes::{NodeBackoff, NodeStanding};
pub use protection::{CopyMode, Protection};
pub use refusal::Refusal;
pub use route_table::{
    ExchangeLinks, Health, PublishOrder, RouteCluster, RouteTable, TrafficSplit,
};
pub use session::{
    Action, Activity, BrokerInfo, CHANNELS, CopyReport, Counters, KnownDeclarations, QueueInfo,
    QueueType, Role, Session, SessionConfig, UpstreamId, UpstreamLoss,
};
pub use token_bucket::TokenBucket;
pub use version::Version;
