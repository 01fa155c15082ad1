//! Calls to the control plane.

mod queries;
mod remote;

pub(crate) use queries::{list_brokers, list_edges, list_events};
pub(crate) use remote::{CallError, Node, Remote};
