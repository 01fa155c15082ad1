//! What the sessions of one proxy, or of one SDK handle, share.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tandem_client::{Client, Lease};
use tandem_edge::RouteTable;
use tokio::time::Instant;

use crate::brokers::Brokers;
use crate::descriptions::Descriptions;

/// With this much unconfirmed in all its sessions, those that have nowhere to publish take no more.
const HELD_BYTES: usize = 64 << 20;
/// The least time between two questions about one broker.
const CHECK_PAUSE: Duration = Duration::from_millis(50);

/// How long a broker may be silent while a publish waits, unless an edge is told otherwise.
pub const DEFAULT_CONFIRM_TIMEOUT: Duration = Duration::from_secs(1);

/// The provider of every TLS connection.
pub fn crypto() -> Arc<CryptoProvider> {
    #[expect(
        deprecated,
        reason = "ring has no post-quantum key exchange, but builds with a C compiler alone"
    )]
    rustls::crypto::ring::default_provider().into()
}

/// One proxy or one SDK handle: its settings, and what its sessions share.
pub struct Edge {
    /// Its link to the control plane.
    pub client: Client,
    pub(crate) confirm_timeout: Duration,
    pub(crate) tls: Arc<ClientConfig>,
    leases: Mutex<BTreeMap<String, Weak<Lease>>>,
    /// By pair: the cluster that takes its messages, and when that took the other's place.
    targets: Mutex<BTreeMap<String, (String, Option<Duration>)>>,
    began: Instant,
    pub(crate) brokers: Brokers,
    pub(crate) descriptions: Descriptions,
    pub(crate) held_bytes: AtomicUsize,
}

impl Edge {
    /// `ca_pem` has the brokers' CAs. Without it, the system's are trusted.
    pub fn new(
        client: Client,
        confirm_timeout: Duration,
        ca_pem: Option<&str>,
    ) -> Result<Arc<Self>, String> {
        let certificates = match ca_pem {
            Some(pem) => {
                CertificateDer::pem_slice_iter(pem.as_bytes()).filter_map(Result::ok).collect()
            }
            None => rustls_native_certs::load_native_certs().certs,
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates);
        if roots.is_empty() && ca_pem.is_some() {
            return Err("the brokers' CA holds no PEM certificate".into());
        }
        let builder =
            ClientConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions();
        let tls = builder
            .map_err(|error| error.to_string())?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Arc::new(Self {
            client,
            confirm_timeout,
            tls: tls.into(),
            leases: Mutex::default(),
            targets: Mutex::default(),
            began: Instant::now(),
            brokers: Brokers::default(),
            descriptions: Descriptions::new(),
            held_bytes: AtomicUsize::new(0),
        }))
    }

    /// The clock of all its sessions.
    pub(crate) fn now(&self) -> Duration {
        self.began.elapsed()
    }

    /// Says in `routes` when each pair's messages moved, which a new session could not know. A move
    /// counts from when a session first sees it.
    pub(crate) fn date_moves(&self, mut routes: RouteTable) -> RouteTable {
        let (mut targets, now) = (self.targets.lock(), self.now());
        for order in &mut routes.publish {
            let usual = routes.clusters.iter().find(|cluster| cluster.pair == order.pair);
            let Some((usual, target)) = usual.zip(order.clusters.first()) else { continue };
            let known = targets.entry(order.pair.clone()).or_insert((usual.name.clone(), None));
            if known.0 != *target {
                *known = (target.clone(), Some(now));
            }
            order.moved_at = known.1;
        }
        routes
    }

    /// Whether its sessions together hold more than they should.
    pub fn is_memory_short(&self) -> bool {
        self.held_bytes.load(Ordering::Relaxed) >= HELD_BYTES
    }

    /// Asks the control plane whether a broker may be cut off. One call serves every session.
    pub(crate) fn check_broker(self: &Arc<Self>, cluster: &str, endpoint: String) {
        let broker = self.brokers.get(&endpoint);
        let Ok(turn) = Arc::clone(&broker.check).try_lock_owned() else { return };
        let (edge, cluster) = (Arc::clone(self), cluster.to_owned());
        tokio::spawn(async move {
            if edge.client.may_be_cut_off(&cluster, &endpoint).await == Ok(true) {
                broker.doubted.set(edge.now());
            }
            tokio::time::sleep(CHECK_PAUSE).await;
            drop(turn);
        });
    }

    /// One lease serves every session on the pair.
    pub(crate) fn lease(&self, pair: &str) -> Arc<Lease> {
        let mut leases = self.leases.lock();
        leases.retain(|_, lease| lease.strong_count() > 0);
        let lease = leases
            .get(pair)
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| Arc::new(self.client.lease(pair)));
        leases.insert(pair.to_owned(), Arc::downgrade(&lease));
        lease
    }
}
