//! Observes RocketMQ brokers, and carries out the core's plans on them. This crate makes no decisions.
//!
//! [`BrokerWatch`] tracks one master's health. [`Broker`] reads and changes its settings, topics, groups and
//! users, reads what it still holds, and carries a drill's messages. [`GroupSurvey`] finds the orderly consumers.
//! [`list_brokers`] and [`offers_writes`] query a name server.

mod access;
mod broker;
mod client;
mod clients;
mod contents;
mod messages;
mod name_server;
mod watch;

pub use broker::{Broker, BrokerAccess};
pub use client::{RemotingError, Transport};
pub use clients::GroupSurvey;
pub use messages::DrillReader;
pub use name_server::{list_brokers, offers_writes};
pub use tandem_remoting::client_digest;
pub use watch::BrokerWatch;
