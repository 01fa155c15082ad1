//! What an edge remembers of the logins whose clients are short-lived.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use amq_protocol::protocol::connection::StartOk;
use parking_lot::Mutex;
use tandem_edge::KnownDeclarations;
use tokio::time::Instant;

/// How long declarations are known. After that, one client takes them to every cluster again.
const MAX_AGE: Duration = Duration::from_secs(300);
/// How many combinations of a login and its routes are remembered.
const MAX_ENTRIES: usize = 256;

/// The routes that a session follows, and the versions of their directions, as hashes.
#[derive(Clone, Copy)]
pub(crate) struct Basis {
    pub(crate) routes: u64,
    pub(crate) versions: u64,
    /// Without a quorum, a cluster can restart with no change of the directions.
    pub(crate) has_quorum: bool,
}

struct Entry {
    versions: u64,
    since: Instant,
    known: Arc<KnownDeclarations>,
}

impl Entry {
    fn is_fresh(&self) -> bool {
        self.since.elapsed() < MAX_AGE
    }
}

#[derive(Default)]
pub(crate) struct ShortLivedLogins {
    /// By the hashes of the login and of its routes.
    entries: Mutex<BTreeMap<(u64, u64), Entry>>,
    pub(crate) hasher: RandomState,
}

impl ShortLivedLogins {
    /// Several applications may share a user, so the client's library is part of the login.
    fn hash(&self, login: &StartOk) -> u64 {
        let product = login.client_properties.inner().get("product");
        let product = product.and_then(|it| Some(it.as_long_string()?.as_bytes()));
        self.hasher.hash_one((login.response.as_bytes(), product))
    }

    /// Whether a recent client with this login was short-lived, on any route.
    pub(crate) fn contains(&self, login: &StartOk) -> bool {
        let login = self.hash(login);
        self.entries.lock().range((login, 0)..=(login, u64::MAX)).any(|(_, it)| it.is_fresh())
    }

    /// Returns what is known for the login. Any change of the directions outdates it, since a cluster may have
    /// restarted.
    pub(crate) fn get(&self, login: &StartOk, basis: Basis) -> Option<Arc<KnownDeclarations>> {
        if !basis.has_quorum {
            self.forget(basis);
        }
        let entries = self.entries.lock();
        let entry = entries.get(&(self.hash(login), basis.routes))?;
        (entry.is_fresh() && entry.versions == basis.versions).then(|| Arc::clone(&entry.known))
    }

    pub(crate) fn remember(&self, login: &StartOk, basis: Basis, learned: KnownDeclarations) {
        let (mut entries, key) = (self.entries.lock(), (self.hash(login), basis.routes));
        entries.retain(|own, it| it.is_fresh() && (*own != key || it.versions == basis.versions));
        if basis.has_quorum && (entries.len() < MAX_ENTRIES || entries.contains_key(&key)) {
            let (versions, since, known) = (basis.versions, Instant::now(), Arc::default());
            let entry = entries.entry(key).or_insert(Entry { versions, since, known });
            Arc::make_mut(&mut entry.known).extend(learned);
        }
    }

    pub(crate) fn forget(&self, basis: Basis) {
        self.entries.lock().retain(|(_, routes), _| *routes != basis.routes);
    }
}
