//! The list of open connections that `/connections` serves, and the metrics that are counted from it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use amq_protocol::protocol::connection::StartOk;
use amq_protocol::types::AMQPValue;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tandem_edge::{Counters, Role};
use tandem_relay::Relay;

/// What a connection uses: a route, or the topics of an application's key.
pub(crate) enum Subject {
    Route(String),
    Application(String),
}

/// What `/connections` shows about one connection.
#[derive(Default)]
struct ConnectionInfo {
    name: String,
    route: Option<String>,
    application: Option<String>,
    is_open: bool,
    publishes_to: Vec<String>,
    connected_to: Vec<String>,
    unconfirmed: usize,
    total: Counters,
}

#[derive(Default)]
pub(crate) struct ConnectionRegistry(Arc<Mutex<BTreeMap<SocketAddr, Arc<Mutex<ConnectionInfo>>>>>);

/// One connection's entry in the registry. Dropping it removes the entry.
pub(crate) struct Registration {
    pub(crate) peer: SocketAddr,
    /// Whether a broker has accepted the client's login.
    pub(crate) is_open: bool,
    info: Arc<Mutex<ConnectionInfo>>,
    registry: ConnectionRegistry,
}

/// Returns the `connection_name` that the client gave.
fn name_of(login: &StartOk) -> String {
    let name =
        login.client_properties.inner().get("connection_name").and_then(AMQPValue::as_long_string);
    name.map(|name| name.to_string().chars().take(200).collect()).unwrap_or_default()
}

/// Returns the name under which brokers list the client's connections.
pub(crate) fn label(peer: SocketAddr, login: &StartOk) -> String {
    format!("proxy for {peer} {}", name_of(login)).trim_end().to_owned()
}

impl ConnectionRegistry {
    pub(crate) fn register(
        &self,
        peer: SocketAddr,
        login: &StartOk,
        subject: Subject,
    ) -> Registration {
        self.register_named(peer, name_of(login), subject)
    }

    pub(crate) fn register_named(
        &self,
        peer: SocketAddr,
        name: String,
        subject: Subject,
    ) -> Registration {
        let (route, application) = match subject {
            Subject::Route(name) => (Some(name), None),
            Subject::Application(name) => (None, Some(name)),
        };
        let info = Arc::new(Mutex::new(ConnectionInfo {
            name,
            route,
            application,
            ..ConnectionInfo::default()
        }));
        self.0.lock().insert(peer, Arc::clone(&info));
        metrics::gauge!("tandem_proxy_connections").increment(1);
        Registration { peer, is_open: false, info, registry: Self(Arc::clone(&self.0)) }
    }

    pub(crate) fn json(&self) -> Value {
        let all = self.0.lock().clone();
        let entries = all.iter().map(|(peer, info)| {
            let info = info.lock();
            json!({
                "peer": peer.to_string(),
                "name": info.name,
                "route": info.route,
                "application": info.application, "open": info.is_open,
                "publishes_to": info.publishes_to,
                "connected_to": info.connected_to,
                "unconfirmed": info.unconfirmed,
                "published": info.total.published,
                "resent": info.total.resent,
                "consumed": info.total.consumed,
            })
        });
        json!({ "connections": entries.collect::<Vec<_>>() })
    }
}

impl Registration {
    /// Counts a RocketMQ send that `cluster` confirmed after `resent` failed attempts elsewhere.
    pub(crate) fn confirmed(&self, cluster: &str, resent: u64) {
        let mut info = self.info.lock();
        (info.is_open, info.publishes_to) = (true, vec![cluster.to_owned()]);
        (info.total.published, info.total.resent) =
            (info.total.published + 1, info.total.resent + resent);
        for (what, count) in [("published", 1), ("resent", resent)] {
            metrics::counter!("tandem_proxy_messages_total", "what" => what).increment(count);
        }
    }

    /// Copies an AMQP session's state into the entry, and adds its new counts to the metrics.
    pub(crate) fn update(&mut self, relay: &Relay) {
        let (mut info, session, now) = (self.info.lock(), relay.session(), relay.total);
        let before = std::mem::replace(&mut info.total, now);
        let counts = [
            ("published", now.published - before.published),
            ("resent", now.resent - before.resent),
            ("consumed", now.consumed - before.consumed),
            ("uncopied", now.uncopied - before.uncopied),
        ];
        for (what, count) in counts.into_iter().filter(|(_, count)| *count > 0) {
            metrics::counter!("tandem_proxy_messages_total", "what" => what).increment(count);
        }
        (info.is_open, info.unconfirmed) = (self.is_open, session.unconfirmed());
        info.publishes_to = session.publishes_to().map(str::to_owned).collect();
        info.connected_to = session.clusters(Role::Consuming).map(str::to_owned).collect();
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.registry.0.lock().remove(&self.peer);
        metrics::gauge!("tandem_proxy_connections").decrement(1);
    }
}
