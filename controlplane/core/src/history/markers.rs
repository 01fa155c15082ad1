//! The parts of an event's text that one program writes and another looks for.
//!
//! Stored events keep their text, so none of these may change.

use std::fmt::Display;

/// The start of the message that records a restore.
pub const RESTORED: &str = "restored the backup";

/// The start of the message that records a cancelled move.
pub const MOVE_CANCELLED: &str = "cancelled the move";

/// What stands between the route and the cause, in the message that records an abandoned move.
pub const NOT_MOVED: &str = " is not moved: ";

/// The start of the message that records that a cluster's messages get no copies.
pub const NO_COPIES: &str = "no copies can be made";

const NODE_ACTOR: &str = "node ";

/// The actor of what a node does by itself, with no command from an operator.
pub fn node_actor(node: impl Display) -> String {
    format!("{NODE_ACTOR}{node}")
}

/// Whether `actor` is a node. A token's name has no spaces, so it is never taken for one.
pub fn is_node_actor(actor: &str) -> bool {
    actor.starts_with(NODE_ACTOR)
}
