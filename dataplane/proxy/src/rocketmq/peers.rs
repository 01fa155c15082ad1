//! Announces this proxy to the control plane, and keeps track of the other proxies of its route and site.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tandem_proto::v1::{AnnounceRequest, PeerProxy};
use tandem_remoting::client_digest;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::TaskTracker;

use super::SharedState;

const ANNOUNCE_INTERVAL: Duration = Duration::from_secs(1);
/// How many answers in a row may leave a peer out. A new leader knows no proxies at first.
const MISSES_ALLOWED: u32 = 2;
/// How long a peer gets to accept a connection, and how long that result is used.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(300);
const CHECK_LIFETIME: Duration = Duration::from_secs(1);
const PEERS_CHECKED: usize = 3;
/// How long a stopping proxy goes on serving. Clients look up their routes every 30 s.
const HAND_OVER_TIME: Duration = Duration::from_secs(35);
/// How long a producer is announced after its last heartbeat. A broker lists it for 120 s.
const PRODUCER_LIFETIME: Duration = Duration::from_secs(150);
const MAX_PRODUCERS: usize = 50_000;

#[derive(Default)]
struct Peer {
    misses: u32,
    /// When this proxy last tried to connect to it, and whether that worked.
    checked: Option<(Instant, bool)>,
}

#[derive(Default)]
pub(super) struct Peers {
    /// The peers by address. They are kept while the control plane is out of reach.
    known: Mutex<BTreeMap<String, Peer>>,
    /// When each producer last sent a heartbeat, by the digest of its id.
    producers: Mutex<BTreeMap<u64, Instant>>,
    is_stopping: AtomicBool,
}

fn is_loopback(address: &str) -> bool {
    address.parse().is_ok_and(|address: SocketAddr| address.ip().is_loopback())
}

impl Peers {
    pub(super) fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::Relaxed)
    }

    pub(super) fn record_producer(&self, client_id: &str) {
        let mut producers = self.producers.lock();
        if producers.len() < MAX_PRODUCERS {
            producers.insert(client_digest(client_id), Instant::now());
        }
    }

    fn update(&self, listed: Vec<PeerProxy>) {
        let mut known = self.known.lock();
        known.values_mut().for_each(|peer| peer.misses += 1);
        for PeerProxy { address, stopping } in listed {
            known.entry(address).or_default().misses =
                if stopping { MISSES_ALLOWED + 1 } else { 0 };
        }
        known.retain(|_, peer| peer.misses <= MISSES_ALLOWED);
    }

    /// Returns a running peer for the clients that reach this proxy at `own`. Each proxy prefers the one whose address
    /// follows its own, which spreads the load.
    pub(super) async fn choose(&self, own: &str) -> Option<String> {
        // A client on this host's loopback may have no way to another host.
        let mut addresses: Vec<String> = self.known.lock().keys().cloned().collect();
        addresses.retain(|address| address != own && is_loopback(address) == is_loopback(own));
        addresses.sort_by_key(|address| address.as_str() < own);
        for address in addresses.into_iter().take(PEERS_CHECKED) {
            if self.is_reachable(&address).await {
                return Some(address);
            }
        }
        None
    }

    async fn is_reachable(&self, address: &str) -> bool {
        let checked = self.known.lock().get(address).and_then(|peer| peer.checked);
        if let Some((_, is_reachable)) = checked.filter(|(at, _)| at.elapsed() < CHECK_LIFETIME) {
            return is_reachable;
        }
        let is_reachable =
            matches!(timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await, Ok(Ok(_)));
        if let Some(peer) = self.known.lock().get_mut(address) {
            peer.checked = Some((Instant::now(), is_reachable));
        }
        is_reachable
    }
}

impl SharedState {
    /// Announces the proxy again and again. `address` is empty if it shares no clients.
    pub(crate) async fn announce(&self, address: &str, tls: bool) -> Infallible {
        loop {
            let producers = {
                let mut producers = self.peers.producers.lock();
                producers.retain(|_, at| at.elapsed() < PRODUCER_LIFETIME);
                producers.keys().copied().collect()
            };
            let announcement = AnnounceRequest {
                route: self.route.clone(),
                address: address.to_owned(),
                tls,
                stopping: self.peers.is_stopping(),
                producers,
                ordered_topics: self.ordered_queues.topics(),
                ..AnnounceRequest::default()
            };
            match self.client.announce(announcement).await {
                Ok(peers) => self.peers.update(peers),
                Err(error) => tracing::debug!(%error, "cannot announce this proxy"),
            }
            sleep(ANNOUNCE_INTERVAL).await;
        }
    }

    /// Starts to give clients routes that lead to a peer. Returns when they have all had one, or if there is no peer.
    pub(crate) async fn hand_over(&self, clients: &TaskTracker) {
        self.peers.is_stopping.store(true, Ordering::Relaxed);
        let is_needed = || !clients.is_empty() && !self.peers.known.lock().is_empty();
        if is_needed() {
            tracing::info!(connections = clients.len(), "handing clients over to another proxy");
        }
        let _ = timeout(HAND_OVER_TIME, async {
            while is_needed() {
                sleep(ANNOUNCE_INTERVAL / 10).await;
            }
        })
        .await;
    }
}
