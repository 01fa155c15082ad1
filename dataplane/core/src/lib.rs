//! An edge's decisions: which directions to believe, which node to listen to, and when it may publish.
//!
//! There is no I/O, clock or randomness here.

mod lease;
mod nodes;
mod version;

pub use lease::Lease;
pub use nodes::NodeStanding;
pub use version::Version;
