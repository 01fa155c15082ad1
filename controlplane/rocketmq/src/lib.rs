//! Observes RocketMQ brokers, and carries out plans on them. It makes no choices.

mod broker;
mod holdings;
mod name_server;
mod server;
mod watch;

pub use broker::{Broker, BrokerAccess};
pub use name_server::{list_brokers, offers_writes};
pub use server::Trouble;
pub use watch::BrokerWatch;
