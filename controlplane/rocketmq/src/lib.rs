//! Observes RocketMQ brokers, and carries out the core's plans on them. This crate makes no decisions.
//!
//! [`BrokerWatch`] tracks one master's health. [`Broker`] reads and changes its settings, topics and groups,
//! and reads what it still holds. [`list_brokers`] and [`offers_writes`] query a name server.

mod broker;
mod client;
mod contents;
mod name_server;
mod watch;

pub use broker::{Broker, BrokerAccess};
pub use client::RemotingError;
pub use name_server::{list_brokers, offers_writes};
pub use watch::BrokerWatch;
