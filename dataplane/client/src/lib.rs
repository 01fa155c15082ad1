//! Follows Tandem's directions, which say where to publish and consume for each route. The last directions
//! stay available while the control plane is unreachable.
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

mod cache;
mod client;
mod context;
mod discovery;
mod follower;
mod keys;
mod lease;
mod meter;
mod report;
mod route_store;
mod tasks;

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
    /// The context is invalid, or its file cannot be read.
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

/// Returns the innermost cause of an error. A transport error's own message says only "transport error".
fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source())
        .last()
        .map(ToString::to_string)
        .unwrap_or_default()
}
