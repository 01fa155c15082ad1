//! RocketMQ's remoting protocol, which the control plane and the proxy both speak.

pub mod code;
mod command;
pub mod json;
#[cfg(feature = "line")]
mod line;
mod route;

pub use command::{Command, FRAME_BYTES};
#[cfg(feature = "line")]
pub use line::{Line, frames};
pub use route::{Queues, READ, WRITE, read_route, write_route};

/// Why bytes are no frame, or no body.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);
