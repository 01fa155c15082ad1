//! The RocketMQ proxies that have lately announced themselves to this node, while it leads. None of this enters
//! the log.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prost::Message;
use tandem_proto::v1 as api;

/// How long an announcement counts: the time of three.
const LIFETIME: Duration = Duration::from_secs(3);
const PROXIES: usize = 10_000;
const PEERS: usize = 100;

/// A proxy's announcement, as the node that received it passes it to the leader.
#[derive(Message)]
pub(crate) struct Announcement {
    #[prost(message, required, tag = 1)]
    proxy: api::AnnounceRequest,
    /// The IP address that it came from.
    #[prost(string, tag = 2)]
    source: String,
}

impl Announcement {
    pub(crate) fn new(mut proxy: api::AnnounceRequest, source: IpAddr) -> Self {
        let source = source.to_canonical();
        if let Some(address) =
            proxy.address.parse().ok().filter(|it: &SocketAddr| it.ip().is_unspecified())
        {
            proxy.address = SocketAddr::new(source, address.port()).to_string();
        }
        Self { proxy, source: source.to_string() }
    }

    /// Whether this proxy's clients could use `other` as they use this one.
    fn has_peer(&self, other: &Self) -> bool {
        let (own, theirs) = (&self.proxy, &other.proxy);
        let is_local = theirs.address.parse().is_ok_and(|it: SocketAddr| it.ip().is_loopback());
        (&own.site, own.tls) == (&theirs.site, theirs.tls)
            && !own.address.is_empty()
            && !theirs.address.is_empty()
            && own.address != theirs.address
            && (!is_local || self.source == other.source)
    }
}

/// What some proxies serve.
#[derive(Message)]
pub(crate) struct ProxiedClients {
    /// The digests of their producers' client ids.
    #[prost(fixed64, repeated, tag = 1)]
    pub(crate) producers: Vec<u64>,
    #[prost(string, repeated, tag = 2)]
    pub(crate) ordered_topics: Vec<String>,
}

/// The announcements by route and proxy, each with its time.
#[derive(Default)]
pub(crate) struct Proxies(Mutex<BTreeMap<(String, String), (Instant, Announcement)>>);

impl Proxies {
    /// Stores an announcement, and returns the proxy's peers.
    pub(crate) fn announce(&self, new: Announcement) -> api::AnnounceResponse {
        let mut all = self.0.lock();
        all.retain(|_, (at, _)| at.elapsed() < LIFETIME);
        let key = (new.proxy.route.clone(), new.proxy.edge.clone());
        let of_route =
            all.range((key.0.clone(), String::new())..).take_while(|(it, _)| it.0 == key.0);
        let peers = of_route.filter(|(it, (_, other))| **it != key && new.has_peer(other));
        let peers = peers.take(PEERS).map(|(_, (_, other))| api::PeerProxy {
            address: other.proxy.address.clone(),
            stopping: other.proxy.stopping,
        });
        let peers = peers.collect();
        if all.len() < PROXIES || all.contains_key(&key) {
            all.insert(key, (Instant::now(), new));
        }
        api::AnnounceResponse { peers }
    }

    /// Returns what the proxies serve whose route is wanted.
    pub(crate) fn clients(&self, is_wanted: impl Fn(&str) -> bool) -> ProxiedClients {
        let mut clients = ProxiedClients::default();
        for (at, Announcement { proxy, .. }) in self.0.lock().values() {
            if at.elapsed() < LIFETIME && is_wanted(&proxy.route) {
                clients.producers.extend(&proxy.producers);
                clients.ordered_topics.extend(proxy.ordered_topics.iter().cloned());
            }
        }
        clients
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peers_are_the_proxies_that_the_same_clients_could_use() {
        let proxies = Proxies::default();
        let announce = |edge: &str, line: &str| {
            let [route, site, address, source] = *Vec::from_iter(line.split(' ')) else { panic!() };
            let [edge, route, site, address] = [edge, route, site, address].map(str::to_owned);
            let proxy = api::AnnounceRequest { edge, route, site, address, ..Default::default() };
            let peers = proxies.announce(Announcement::new(proxy, source.parse().unwrap())).peers;
            Vec::from_iter(peers.into_iter().map(|peer| peer.address))
        };
        announce("any-address", "r dc1 0.0.0.0:9876 10.0.0.2");
        announce("other-route", "s dc1 10.0.0.3:9876 10.0.0.3");
        announce("other-site", "r dc2 10.0.0.4:9876 10.0.0.4");
        announce("other-hosts-loopback", "r dc1 127.0.0.1:9877 10.0.0.5");
        announce("same-balancer", "r dc1 mq:9876 10.0.0.6");
        assert_eq!(announce("standalone", "r dc1  10.0.0.7"), [""; 0]);
        assert_eq!(announce("new", "r dc1 mq:9876 10.0.0.1"), ["10.0.0.2:9876"]);
    }
}
