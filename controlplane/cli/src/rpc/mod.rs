//! Calls to the control plane.

mod queries;
mod remote;

pub(crate) use queries::{check_knows_expiry, list_brokers, list_edges, list_events};
pub(crate) use remote::{CallError, Node, Remote, load_context};
