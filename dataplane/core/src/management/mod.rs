//! Presents the management APIs of a pair's clusters as one: decides where each request goes, and merges the answers.

mod bodies;
mod list;
mod merge;
mod request;

pub use bodies::{for_quorum_cluster, for_second_cluster};
pub use list::{ListQuery, PagingError, Parameters};
pub use merge::Merger;
pub use request::{Handling, Resource, handling, is_repeated, vhost_in};
