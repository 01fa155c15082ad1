//! What the sessions of one proxy, or of one SDK handle, share.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tandem_client::{Client, Lease};

/// How long a cluster may leave a publish unanswered, unless an edge is told otherwise.
pub const DEFAULT_PATIENCE: Duration = Duration::from_secs(1);

/// The provider of every TLS connection.
pub fn crypto() -> Arc<CryptoProvider> {
    #[expect(
        deprecated,
        reason = "ring has no post-quantum key exchange, but builds with a C compiler alone"
    )]
    rustls::crypto::ring::default_provider().into()
}

/// See the module.
pub struct Edge {
    /// Its link to the control plane.
    pub client: Client,
    pub(crate) patience: Duration,
    pub(crate) tls: Arc<ClientConfig>,
    leases: Mutex<BTreeMap<String, Weak<Lease>>>,
}

impl Edge {
    /// `ca_pem` has the brokers' CAs. Without it, the system's are trusted.
    pub fn new(
        client: Client,
        patience: Duration,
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
        Ok(Arc::new(Self { client, patience, tls: tls.into(), leases: Mutex::default() }))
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
