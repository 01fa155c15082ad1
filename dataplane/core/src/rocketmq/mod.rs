//! Presents a RocketMQ pair to clients as one cluster, and decides where each of their requests goes.

mod broker_table;
mod membership;
mod order;
mod peers;
mod pop;
mod ports;
mod request;
mod send;
mod transactions;

pub use broker_table::{
    Broker, BrokerTable, CLUSTER_NAME, Cluster, HEARTBEAT_TOPIC, Route, TopicRoutes,
};
pub use membership::{HeartbeatAction, Membership};
pub use order::{OrderStep, OrderedQueue, OrderedTopics, QueueAddress};
pub use peers::{is_peer_name, share_with_peer};
pub use pop::{has_assignments, request_for_broker, restore_alias};
pub use ports::BrokerPorts;
pub use request::{
    Dispatch, SendRequest, is_read, reply_for_client, reply_for_unanswered, request_for_client,
};
pub use send::{AttemptOutcome, NextAttempt, SendAttempts, SendStatus};
pub use transactions::HalfMessages;
