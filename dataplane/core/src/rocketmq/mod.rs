//! Presents a RocketMQ pair to clients as one cluster, and decides where each of their requests goes.

mod broker_table;
mod pop;
mod request;
mod send;
mod transactions;

pub use broker_table::{Broker, BrokerTable, Cluster, TopicRoutes};
pub use pop::{request_for_broker, restore_alias};
pub use request::{
    Dispatch, SendRequest, is_read, reply_for_client, reply_for_unanswered, request_for_client,
};
pub use send::{AttemptOutcome, NextAttempt, SendAttempts, SendStatus};
pub use transactions::HalfMessages;
