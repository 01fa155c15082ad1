//! How a RocketMQ pair is shown to clients as one cluster, and where each of their requests goes.

mod atlas;
mod request;

pub use atlas::{Atlas, Broker, Cluster, Routes};
pub use request::{Errand, Sending, for_client, is_read, is_refusal, reply_for_client};
