//! The names that one part of Tandem gives or reads, mostly on a broker, and another part must recognise.
//!
//! Nodes and edges of different releases run side by side, and brokers keep these names, so none may change.

pub mod quorum;

/// The prefix of the objects that Tandem creates on a broker for its own use.
pub const OWN_PREFIX: &str = "tandem.";
/// The prefix of the exchanges and queues that the federation plugin creates for its own use.
pub const PLUGIN_PREFIX: &str = "federation:";
/// Tandem's own vhost, which no policy, limit or tracing of the user's reaches.
pub const OWN_VHOST: &str = "tandem.probe";

/// The prefix of the vhosts that hold the copies of protected queues. The name of the queues' own vhost follows it.
pub const COPY_VHOST_PREFIX: &str = "tandem.copies.";
/// The topic exchange in a copy vhost that takes settlements. The routing key is the queue's name.
pub const SETTLE_EXCHANGE: &str = "tandem.settle";

/// Returns the vhost in which a cluster holds the copies of the other cluster's messages in `vhost`.
pub fn copy_vhost(vhost: &str) -> String {
    format!("{COPY_VHOST_PREFIX}{vhost}")
}

/// Whether Tandem made `vhost` for its own use.
pub fn is_own_vhost(vhost: &str) -> bool {
    vhost == OWN_VHOST || vhost.starts_with(COPY_VHOST_PREFIX)
}

/// The prefix of the exchanges through which a backlog is moved or recovered. A number, a dot and the name of the exchange that the
/// messages were first published to follow it.
pub const MOVE_PREFIX: &str = "tandem.move.";

/// Returns the exchange that a message was first published to, if it has been moved through `exchange`.
pub fn exchange_before_move(exchange: &str) -> Option<&str> {
    Some(exchange.strip_prefix(MOVE_PREFIX)?.split_once('.')?.1)
}

/// The prefix of an application's topic key, and of the broker's user for that key.
pub const KEY_PREFIX: &str = "tandem.key.";

/// The prefix of the queues that an edge names for its clients, as a broker does with `amq.gen-`.
pub const GENERATED_QUEUE_PREFIX: &str = "tandem.gen-";

/// The prefix of the topic in which RocketMQ keeps a consumer group's messages for another try.
pub const RETRY_PREFIX: &str = "%RETRY%";

/// The prefix of the topic in which RocketMQ keeps the messages that a consumer group has failed too often.
pub const DEAD_LETTER_PREFIX: &str = "%DLQ%";

/// What follows a RocketMQ cluster's name in the name of its topic for replies to request messages.
pub const REPLY_TOPIC_SUFFIX: &str = "_REPLY_TOPIC";

/// The stage of a RocketMQ broker that is out of use for good, as directions spell it.
pub const RETIRED_STAGE: &str = "retired";

/// The stage of a RocketMQ broker that holds nothing more for consumers, as directions spell it.
pub const DRAINED_STAGE: &str = "drained";

const CONNECTION_PREFIX: &str = "tandem ";
const NODE_PREFIX: &str = "tandem node ";
const PUBLISHING_SUFFIX: &str = ", publishing";
const CONSUMING_SUFFIX: &str = ", consuming";

/// What a connection to a broker is for, as its `connection_name` says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectionKind {
    /// A node's connection, for a probe or a test message.
    Node,
    /// An edge's connection that publishes.
    Publishing,
    /// An edge's connection that declares and consumes, and never publishes.
    Consuming,
    /// The connection of an application that follows Tandem's directions by itself.
    Follower,
}

impl ConnectionKind {
    /// The name for a connection of this kind. `owner` says which node, edge or application opens it.
    pub fn name(self, owner: &str) -> String {
        match self {
            Self::Node => format!("{NODE_PREFIX}{owner}"),
            Self::Publishing => format!("{CONNECTION_PREFIX}{owner}{PUBLISHING_SUFFIX}"),
            Self::Consuming => format!("{CONNECTION_PREFIX}{owner}{CONSUMING_SUFFIX}"),
            Self::Follower => format!("{CONNECTION_PREFIX}{owner}"),
        }
    }

    /// The kind of the connection that has this name, or `None` if the name is not one of Tandem's.
    pub fn of(name: &str) -> Option<Self> {
        name.starts_with(CONNECTION_PREFIX).then(|| match name {
            _ if name.ends_with(PUBLISHING_SUFFIX) => Self::Publishing,
            _ if name.ends_with(CONSUMING_SUFFIX) => Self::Consuming,
            _ if name.starts_with(NODE_PREFIX) => Self::Node,
            _ => Self::Follower,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::ConnectionKind::{self, Consuming, Follower, Node, Publishing};

    #[test]
    fn connections_keep_their_released_names() {
        for (kind, owner, name) in [
            (Node, "dc1-1", "tandem node dc1-1"),
            (Publishing, "proxy p1", "tandem proxy p1, publishing"),
            (Consuming, "proxy p1", "tandem proxy p1, consuming"),
            (Follower, "billing", "tandem billing"),
        ] {
            assert_eq!((kind.name(owner).as_str(), ConnectionKind::of(name)), (name, Some(kind)));
        }
        assert_eq!(ConnectionKind::of("billing, publishing"), None);
    }
}
