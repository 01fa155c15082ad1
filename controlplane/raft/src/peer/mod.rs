//! The transport between nodes: gRPC over mutual TLS.

pub(crate) mod client;
pub(crate) mod door;
pub(crate) mod gate;
pub(crate) mod network;
pub(crate) mod roster;
pub(crate) mod server;

/// The largest message between peers. An entry is at most a backup of 100 MiB.
const MESSAGE_BYTES: usize = 128 << 20;
