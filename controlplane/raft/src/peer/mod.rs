//! The transport between nodes: gRPC over mutual TLS.

pub(crate) mod admission;
pub(crate) mod client;
pub(crate) mod join;
pub(crate) mod known_members;
pub(crate) mod network;
pub(crate) mod server;

/// The largest message between peers. The largest log entry is a restored backup of 100 MiB.
const MESSAGE_BYTES: usize = 128 << 20;
