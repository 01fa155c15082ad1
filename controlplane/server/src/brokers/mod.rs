//! Clients for the brokers: methods of `Node` that unseal a cluster's credentials and call the adapter crates.

mod loads;
pub(crate) mod rabbitmq;
pub(crate) mod rocketmq;
