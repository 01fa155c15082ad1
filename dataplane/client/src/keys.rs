//! The applications' keys that an edge has verified. It keeps a hash of each secret, never the secret.

use std::collections::BTreeMap;
use std::sync::Arc;

use tandem_edge::Version;
use tandem_proto::v1::KeyAccess;
use tokio::sync::watch;

/// What one stream can follow. Past it, one that is not in use is forgotten.
const LOGINS: usize = 10_000;

pub(crate) type Fingerprint = Vec<u8>;

/// Keys are looked up by it, so the time that a look-up takes says nothing about any secret.
pub(crate) fn fingerprint(topic_key: &str, secret: &str) -> Fingerprint {
    ring::digest::digest(&ring::digest::SHA256, format!("{topic_key}\0{secret}").as_bytes())
        .as_ref()
        .to_vec()
}

fn version(access: &KeyAccess) -> Version {
    Version { epoch: access.epoch, epoch_id: access.epoch_id.clone(), revision: access.revision }
}

/// What one secret may do, as that changes.
#[derive(Clone, Debug)]
pub struct KeyWatch(watch::Receiver<Arc<KeyAccess>>);

impl KeyWatch {
    /// The latest access. It may come from the cache file.
    pub fn current(&self) -> Arc<KeyAccess> {
        Arc::clone(&self.0.borrow())
    }

    /// Waits for the next change.
    pub async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

/// One that is revoked stays, so that a node which lags cannot bring it back.
#[derive(Debug, Default)]
pub(crate) struct Keyring {
    logins: BTreeMap<Fingerprint, String>,
    accesses: BTreeMap<String, watch::Sender<Arc<KeyAccess>>>,
}

impl Keyring {
    /// `None` unless it is known to work.
    pub(crate) fn find(&self, fingerprint: &Fingerprint) -> Option<KeyWatch> {
        let watch = KeyWatch(self.accesses.get(self.logins.get(fingerprint)?)?.subscribe());
        (!watch.current().revoked).then_some(watch)
    }

    /// False if there is no room.
    pub(crate) fn add(&mut self, fingerprint: Fingerprint, access: KeyAccess) -> bool {
        if self.accesses.len() >= LOGINS && !self.accesses.contains_key(&access.login) {
            let idle = self.accesses.iter().filter(|(_, access)| access.receiver_count() == 0);
            let spare = idle.max_by_key(|(_, access)| access.borrow().revoked);
            let Some(spare) = spare.map(|(login, _)| login.clone()) else { return false };
            self.accesses.remove(&spare);
            self.logins.retain(|_, login| *login != spare);
        }
        self.logins.insert(fingerprint, access.login.clone());
        self.accesses.entry(access.login.clone()).or_default();
        self.take(access);
        true
    }

    /// Takes it unless what is held is newer. Gives whether it did.
    pub(crate) fn take(&mut self, offered: KeyAccess) -> bool {
        let held = self.accesses.get(&offered.login);
        let held = held.filter(|held| version(&held.borrow()).admits(&version(&offered)));
        held.map(|held| held.send_replace(Arc::new(offered))).is_some()
    }

    /// The nodes refuse the edge's own key. Gives whether that is news.
    pub(crate) fn revoke_all(&mut self) -> bool {
        let live = self.live();
        for access in &live {
            self.take(KeyAccess { revoked: true, topics: Vec::new(), ..KeyAccess::clone(access) });
        }
        !live.is_empty()
    }

    pub(crate) fn live(&self) -> Vec<Arc<KeyAccess>> {
        let all = self.accesses.values().map(|access| Arc::clone(&access.borrow()));
        all.filter(|access| !access.revoked).collect()
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = (Fingerprint, KeyAccess)> {
        self.logins.iter().filter_map(|(fingerprint, login)| {
            Some((fingerprint.clone(), KeyAccess::clone(&self.accesses.get(login)?.borrow())))
        })
    }
}

#[test]
fn a_node_that_lags_can_neither_revoke_a_key_nor_bring_one_back() {
    let access = |revision, revoked| KeyAccess {
        login: "k/1".into(),
        epoch: 1,
        revision,
        revoked,
        ..Default::default()
    };
    let (mut keys, right) = (Keyring::default(), fingerprint("k", "right"));
    keys.add(right.clone(), access(5, false));
    keys.take(access(4, true));
    assert!(keys.find(&right).is_some() && keys.find(&fingerprint("k", "wrong")).is_none());
    keys.take(access(6, true));
    keys.add(right.clone(), access(5, false));
    assert!(keys.find(&right).is_none());
}
