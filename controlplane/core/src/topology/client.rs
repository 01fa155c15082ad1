//! A connection to a broker, and how to tell whose it is: an edge's, a node's, a link's or a direct client's.

use tandem_names::ConnectionKind;

use crate::objects::is_link_name;

/// One connection to a broker, as the management API lists it.
#[derive(Clone, Debug, Default)]
pub struct ClientConnection {
    /// The vhost that it opened.
    pub vhost: String,
    /// The user that it logged in as.
    pub user: String,
    /// The client's host.
    pub host: String,
    /// The name that the client gave the connection, or empty if it gave none. `None` if the broker
    /// does not report it, because the broker keeps no statistics or has not added this connection to
    /// them yet.
    pub name: Option<String>,
    /// The number of open channels, or zero if the broker does not report it.
    pub channels: u64,
    /// The broker's own name for the connection.
    pub connection: String,
}

impl ClientConnection {
    fn own_name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }

    fn kind(&self) -> Option<ConnectionKind> {
        ConnectionKind::of(self.own_name())
    }

    /// Whether the connection's name says that it belongs to an edge or to a Tandem node.
    pub fn is_edge(&self) -> bool {
        self.kind().is_some()
    }

    /// Whether the connection's name says that it belongs to a Tandem node.
    pub fn is_node(&self) -> bool {
        self.kind() == Some(ConnectionKind::Node)
    }

    /// Whether this is an edge's consuming connection, which never publishes.
    pub(crate) fn only_consumes(&self) -> bool {
        self.kind() == Some(ConnectionKind::Consuming)
    }

    /// Whether this is an edge's publishing connection.
    pub(crate) fn only_publishes(&self) -> bool {
        self.kind() == Some(ConnectionKind::Publishing)
    }

    /// Whether the connection belongs to a federation link.
    pub fn is_link(&self) -> bool {
        is_link_name(&self.user) || self.own_name().starts_with("Federation link")
    }

    /// Whether the connection is known to be a direct client's: an application that uses no edge.
    pub fn is_direct(&self) -> bool {
        self.name.is_some() && !self.is_edge() && !self.is_link()
    }
}

impl std::fmt::Display for ClientConnection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "user {:?} from {}", self.user, self.host)?;
        let name: String = self.own_name().chars().take(100).collect();
        if name.is_empty() { Ok(()) } else { write!(f, " as {name:?}") }
    }
}
