//! Presents the management APIs of a pair's clusters as one: decides where each request goes, and merges the answers.

mod list;
mod merge;
mod request;

pub use list::{ListQuery, PagingError, Parameters};
pub use merge::Merger;
pub use request::{Handling, Resource, for_quorum_cluster, handling, vhost_in};
