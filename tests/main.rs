//! End-to-end tests of the built binary. Those under `brokers` need RabbitMQ and those under
//! `rocketmq` need RocketMQ. They fail without it.
#![allow(clippy::unwrap_used)]

mod alerts;
mod api;
mod bad_input;
mod brokers;
mod client;
mod deploy;
mod fleet;
mod import;
mod life_cycle;
mod nodes;
mod quotas;
mod rocketmq;
mod support;
mod tokens;
mod upgrade;
mod wire;
