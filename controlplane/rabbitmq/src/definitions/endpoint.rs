//! A broker's AMQP address.

use std::fmt;

use url::Url;

/// An AMQP URL without a user or a vhost, and so safe to show.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    /// The host name or IP address, in lower case.
    pub host: String,
    pub(super) listener: Listener,
}

/// An AMQP port, and whether it uses TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Listener {
    pub(super) tls: bool,
    pub(super) port: u16,
}

impl Listener {
    pub(super) fn usual(tls: bool) -> Self {
        Self { tls, port: if tls { 5_671 } else { 5_672 } }
    }

    pub(super) fn on(self, host: &str) -> Endpoint {
        Endpoint { host: host.to_lowercase(), listener: self }
    }
}

impl Endpoint {
    /// Parses `HOST` or `HOST:PORT`, optionally after `amqp://` or `amqps://`.
    pub fn parse(text: &str) -> Option<Self> {
        Self::parse_among(text, &[])
    }

    /// Like [`Self::parse`], but takes a missing scheme or port from the first of `known` that fits.
    pub(super) fn parse_among(text: &str, known: &[Listener]) -> Option<Self> {
        let has_scheme = text.contains("://");
        let uri = if has_scheme { text.to_owned() } else { format!("amqp://{text}") };
        let Self { host, listener } = Self::of_uri(&uri).filter(|_| !text.contains('@'))?;
        let has_port = Url::parse(&uri).ok()?.port().is_some();
        let mut all = known.iter().copied().chain([false, true].map(Listener::usual));
        let fitting = all.find(|other| {
            (!has_scheme || other.tls == listener.tls) && (!has_port || other.port == listener.port)
        });
        Some(fitting.unwrap_or(listener).on(&host))
    }

    pub(super) fn of_uri(uri: &str) -> Option<Self> {
        let url = Url::parse(uri).ok().filter(|url| matches!(url.scheme(), "amqp" | "amqps"))?;
        // If a password has an unescaped `/`, `?` or `#`, part of it would be mistaken for the host.
        if url[url::Position::BeforePath..].contains('@') {
            return None;
        }
        let usual = Listener::usual(url.scheme() == "amqps");
        let listener = Listener { port: url.port().unwrap_or(usual.port), ..usual };
        Some(listener.on(url.host_str().filter(|host| !host.is_empty())?))
    }

    /// Whether both would be the same broker if they were on one host. Ports 5671 and 5672 count as one
    /// broker.
    pub fn shares_port(&self, other: &Self) -> bool {
        let is_usual = |it: &Self| it.listener == Listener::usual(it.listener.tls);
        self.listener.port == other.listener.port || is_usual(self) && is_usual(other)
    }

    /// Whether both are certainly the same broker.
    pub fn is(&self, other: &Self) -> bool {
        self.host == other.host && self.shares_port(other)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Listener { tls, port } = self.listener;
        write!(f, "{}://{}:{port}", if tls { "amqps" } else { "amqp" }, self.host)
    }
}
