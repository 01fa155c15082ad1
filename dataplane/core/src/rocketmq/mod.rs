//! Presents a RocketMQ pair to clients as one cluster, and decides where each of their requests goes.

mod broker_table;
mod request;
mod send;

pub use broker_table::{Broker, BrokerTable, Cluster, TopicRoutes};
pub use request::{
    Dispatch, SendRequest, is_read, reply_for_client, reply_for_unanswered, request_for_client,
};
pub use send::{AttemptOutcome, NextAttempt, SendAttempts, SendStatus};
