//! The list of connections, and the figures that they add up to.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use amq_protocol::protocol::connection::StartOk;
use amq_protocol::types::AMQPValue;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tandem_edge::{Counters, Role};
use tandem_relay::Relay;

/// What a connection is for.
pub(crate) enum Subject {
    Route(String),
    Application(String),
}

#[derive(Default)]
struct Line {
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
pub(crate) struct Roster(Arc<Mutex<BTreeMap<SocketAddr, Arc<Mutex<Line>>>>>);

/// One connection's line, which goes when this does.
pub(crate) struct Entry {
    pub(crate) peer: SocketAddr,
    /// Whether a broker has let the client in.
    pub(crate) is_open: bool,
    line: Arc<Mutex<Line>>,
    roster: Roster,
}

/// What the client calls its connection.
fn name_of(login: &StartOk) -> String {
    let name =
        login.client_properties.inner().get("connection_name").and_then(AMQPValue::as_long_string);
    name.map(|name| name.to_string().chars().take(200).collect()).unwrap_or_default()
}

/// What the brokers show of the client.
pub(crate) fn label(peer: SocketAddr, login: &StartOk) -> String {
    format!("proxy for {peer} {}", name_of(login)).trim_end().to_owned()
}

impl Roster {
    pub(crate) fn enter(&self, peer: SocketAddr, login: &StartOk, subject: Subject) -> Entry {
        self.enter_as(peer, name_of(login), subject)
    }

    pub(crate) fn enter_as(&self, peer: SocketAddr, name: String, subject: Subject) -> Entry {
        let (route, application) = match subject {
            Subject::Route(name) => (Some(name), None),
            Subject::Application(name) => (None, Some(name)),
        };
        let line = Arc::new(Mutex::new(Line { name, route, application, ..Line::default() }));
        self.0.lock().insert(peer, Arc::clone(&line));
        metrics::gauge!("tandem_proxy_connections").increment(1);
        Entry { peer, is_open: false, line, roster: Self(Arc::clone(&self.0)) }
    }

    pub(crate) fn json(&self) -> Value {
        let all = self.0.lock().clone();
        let lines = all.iter().map(|(peer, line)| {
            let line = line.lock();
            json!({
                "peer": peer.to_string(),
                "name": line.name,
                "route": line.route,
                "application": line.application, "open": line.is_open,
                "publishes_to": line.publishes_to,
                "connected_to": line.connected_to,
                "unconfirmed": line.unconfirmed,
                "published": line.total.published,
                "resent": line.total.resent,
                "consumed": line.total.consumed,
            })
        });
        json!({ "connections": lines.collect::<Vec<_>>() })
    }
}

impl Entry {
    /// `cluster` has confirmed a RocketMQ client's send, after that many tries elsewhere.
    pub(crate) fn confirmed(&self, cluster: &str, resent: u64) {
        let mut line = self.line.lock();
        (line.is_open, line.publishes_to) = (true, vec![cluster.to_owned()]);
        (line.total.published, line.total.resent) =
            (line.total.published + 1, line.total.resent + resent);
        for (what, count) in [("published", 1), ("resent", resent)] {
            metrics::counter!("tandem_proxy_messages_total", "what" => what).increment(count);
        }
    }

    pub(crate) fn update(&mut self, relay: &Relay) {
        let (mut line, session, now) = (self.line.lock(), relay.session(), relay.total);
        let before = std::mem::replace(&mut line.total, now);
        let counts = [
            ("published", now.published - before.published),
            ("resent", now.resent - before.resent),
            ("consumed", now.consumed - before.consumed),
            ("uncopied", now.uncopied - before.uncopied),
        ];
        for (what, count) in counts.into_iter().filter(|(_, count)| *count > 0) {
            metrics::counter!("tandem_proxy_messages_total", "what" => what).increment(count);
        }
        (line.is_open, line.unconfirmed) = (self.is_open, session.unconfirmed());
        line.publishes_to = session.publishes_to().map(str::to_owned).collect();
        line.connected_to = session.clusters(Role::Consuming).map(str::to_owned).collect();
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.roster.0.lock().remove(&self.peer);
        metrics::gauge!("tandem_proxy_connections").decrement(1);
    }
}
