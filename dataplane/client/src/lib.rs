//! Follows Tandem's directions, and keeps them when the control plane is away.
//!
//! ```no_run
//! # async fn run() -> Result<(), tandem_client::Error> {
//! use tandem_client::{Client, Context};
//!
//! let context = Context::load("proxy.toml")?;
//! let client = Client::builder(context, "dc1").cache_file("directions.cache").start()?;
//! let mut orders = client.watch("orders");
//! loop {
//!     let directions = orders.next().await?;
//!     println!("publish to {:?}: {}", directions.publish, directions.reason);
//! }
//! # }
//! ```

mod board;
mod cache;
mod client;
mod context;
mod follow;
mod follower;
mod keys;
mod lease;
mod meter;
mod report;
mod scout;

pub use client::{Builder, Client, RouteWatch};
pub use context::{Connection, Context, Credentials};
pub use follower::Follower;
pub use keys::KeyWatch;
pub use lease::Lease;
pub use meter::Meter;
pub use tandem_proto::v1::{Directions, KeyAccess, RateLimit, Target};

/// Why there are no directions.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The context cannot be used.
    #[error("{0}")]
    Context(String),
    /// No node answers. The client keeps trying.
    #[error("no node answers: {0}")]
    Unreachable(String),
    /// The nodes refuse the token, the key or the site. The client keeps trying.
    #[error("{0}")]
    Refused(String),
    /// There is no such route. The client keeps watching for it.
    #[error("no route is named {0:?}")]
    UnknownRoute(String),
    /// The [`Client`] has been dropped.
    #[error("the client has been dropped")]
    Closed,
}

/// The innermost cause of an error, since a transport error says only that it is one.
fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source())
        .last()
        .map(ToString::to_string)
        .unwrap_or_default()
}
