//! RocketMQ's remoting protocol, which the control plane and the proxy both speak.

pub mod code;
mod command;
#[cfg(feature = "connection")]
mod connection;
pub mod json;
mod messages;
mod route;

pub use command::{Command, FRAME_BYTES};
#[cfg(feature = "connection")]
pub use connection::{RemotingConnection, frames};
pub use messages::edit_properties;
pub use route::{Queues, READ, WRITE, read_route, write_route};

/// Why a frame or a body cannot be parsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);
