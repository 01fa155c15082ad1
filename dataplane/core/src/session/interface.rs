//! What passes between a session and its driver.

use std::time::Duration;

use amq_protocol::protocol::queue;
use amq_protocol::types::AMQPValue;

use crate::{Frame, Refusal};

/// The channels that a client may open, unless its brokers allow fewer. It is RabbitMQ's default.
pub const CHANNELS: u16 = 2_047;

/// Names an upstream. One is never used again.
pub type UpstreamId = u64;

/// What an upstream is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It declares, gets and consumes.
    Consuming,
    /// It publishes.
    Publishing,
}

/// What the driver is to do.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Send this to the client.
    Client(Frame),
    /// Connect and log in. Frames for the upstream may follow at once, and wait for that.
    Connect {
        /// The new upstream.
        upstream: UpstreamId,
        /// The cluster.
        cluster: String,
        /// The broker's URL.
        endpoint: String,
        /// What it is for.
        role: Role,
    },
    /// Send this to a broker. After a close of the connection, wait for the answer and hang up.
    Upstream(UpstreamId, Frame),
    /// Reset an upstream's socket. An ordinary close would let a blocked broker read what is in it later.
    Reset(UpstreamId),
    /// Tell the control plane that a cluster has failed this edge.
    ReportFailure {
        /// The cluster.
        cluster: String,
        /// What happened.
        detail: String,
    },
    /// Ask the control plane whether a broker may be cut off, for [`Activity::doubted`]. It is repeated
    /// while a confirm is late.
    CheckBroker {
        /// The cluster.
        cluster: String,
        /// The broker's URL.
        endpoint: String,
    },
    /// Find out what kind of queue that is. AMQP tells it only to whoever declares it.
    Describe {
        /// Its name.
        queue: String,
    },
}

/// What a session is started with.
#[derive(Clone, Copy, Debug)]
pub struct SessionConfig {
    /// How long a broker may be silent while a publish or a declaration waits, if there is another.
    pub confirm_timeout: Duration,
    /// Whether the client wants to be told that it is blocked.
    pub notify_blocked: bool,
    /// Whether it wants to be told that a consumer has been cancelled.
    pub notify_cancel: bool,
    /// The highest channel that it may open.
    pub channel_max: u16,
    /// A random number, which names its queues and spreads it over brokers.
    pub seed: u64,
    /// The Unix time at which the session's clock reads zero.
    pub started_at: Duration,
}

/// What a broker tells when it lets an upstream in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BrokerInfo {
    /// Its major and minor version.
    pub version: (u32, u32),
    /// The highest channel that it allows.
    pub channel_max: u16,
}

/// What the driver knows of an upstream's broker, and the session does not: when each last happened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Activity {
    /// It sent anything to any of the edge's sessions.
    pub heard: Duration,
    /// It confirmed a message of any of them.
    pub confirmed: Duration,
    /// It took bytes from this upstream's socket, which had been full.
    pub written: Duration,
    /// The control plane said that it may be cut off from its cluster.
    pub doubted: Duration,
}

/// How an upstream ended, or failed to begin.
#[derive(Clone, Debug, Default)]
pub struct Loss {
    /// The cause, for people.
    pub detail: String,
    /// The broker's reason, if it gave one.
    pub refusal: Option<Refusal>,
    /// Whether it was given up because nothing came by it.
    pub was_silent: bool,
}

/// A queue's `x-queue-type`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum QueueType {
    /// It has no delivery limit, and a message that is given back keeps its place.
    #[default]
    Classic,
    /// It counts a message's deliveries.
    Quorum,
    /// It keeps what it has delivered.
    Stream,
    /// A plugin's, or whatever the broker's default is.
    Unknown,
}

impl QueueType {
    /// The type that a broker knows by that name.
    pub fn named(name: &[u8]) -> Self {
        match name {
            b"classic" => Self::Classic,
            b"quorum" => Self::Quorum,
            b"stream" => Self::Stream,
            _ => Self::Unknown,
        }
    }
}

/// What kind of queue a consumer reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueInfo {
    /// Its type.
    pub queue_type: QueueType,
    /// Whether it is exclusive or auto-delete.
    pub is_temporary: bool,
    /// Whether only one of its consumers is active at a time.
    pub is_single_active: bool,
}

impl QueueInfo {
    pub(super) fn of(declare: &queue::Declare) -> Self {
        let argument = |name: &str| declare.arguments.inner().get(name);
        let is_temporary = declare.exclusive || declare.auto_delete;
        Self {
            queue_type: match argument("x-queue-type").and_then(AMQPValue::as_long_string) {
                Some(name) => QueueType::named(name.as_bytes()),
                None if is_temporary || !declare.durable => QueueType::Classic,
                None => QueueType::Unknown,
            },
            is_temporary,
            is_single_active: argument("x-single-active-consumer")
                == Some(&AMQPValue::Boolean(true)),
        }
    }
}

/// What a session has done since it was last asked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Messages that a broker confirmed.
    pub published: u64,
    /// Messages that were sent again.
    pub resent: u64,
    /// Messages handed to the client.
    pub consumed: u64,
    /// Messages for an exchange without a link, whose copy the other cluster did not confirm.
    pub uncopied: u64,
}
