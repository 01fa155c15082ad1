//! An edge's decisions: which directions to believe, and which node to listen to.
//!
//! There is no I/O, clock or randomness here.

mod nodes;
mod version;

pub use nodes::NodeStanding;
pub use version::Version;
