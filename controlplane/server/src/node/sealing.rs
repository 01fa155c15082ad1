//! Chooses among this node's seal keys, and plans the change from one to another.

use std::sync::Arc;

use tandem_core::base::ClusterName;
use tandem_core::spec::Sealed;
use tandem_core::state::{Reseal, Resealed, Sealing, State};

use super::{Node, tickets};
use crate::crypto::seal::{SealKey, SealKeys};

/// The name that the key of the sync record's digests is sealed under. No cluster can have it.
const DIGEST_KEY_NAME: &str = "digest key";

/// Returns each sealed secret of `state`, with the name that it is sealed under.
fn sealed_secrets(state: &State) -> impl Iterator<Item = (ClusterName, &Sealed)> {
    let passwords = state.fleet().stored_clusters().map(|it| (it.spec.name.clone(), &it.password));
    let webhook = state.apps().webhook().into_iter().flat_map(tickets::sealed_parts);
    passwords.chain(webhook).filter(|(_, sealed)| !sealed.0.is_empty())
}

/// Returns the key of the sync record's digests. Until the first rotation it is derived from the seal key.
pub(crate) fn digest_key(keys: &SealKeys, state: &State) -> Option<Vec<u8>> {
    let Sealing { key_id, digest_key } = state.sealing();
    if *key_id != 0 {
        return hex::decode(keys.open(&DIGEST_KEY_NAME.into(), digest_key)?).ok();
    }
    // The key of an old backup need not be the first in the file.
    let has_sealed =
        |key: &&SealKey| sealed_secrets(state).any(|(name, it)| key.open(&name, it).is_some());
    keys.all().iter().find(has_sealed).or(keys.all().first())?.derive("digests of the sync record")
}

/// Plans to put all the secrets of `state` under `new`. Fails with the name of one that none of `keys` opens.
pub(crate) fn plan_reseal(
    keys: &SealKeys,
    state: &State,
    new: &SealKey,
) -> Result<Reseal, ClusterName> {
    let mut secrets = Vec::new();
    for (name, old) in sealed_secrets(state) {
        let new = keys.open(&name, old).and_then(|it| new.seal(&name, &it).ok()).ok_or(name)?;
        secrets.extend((new != *old).then(|| Resealed { old: old.clone(), new }));
    }
    let name = ClusterName::from(DIGEST_KEY_NAME);
    let digest_key = digest_key(keys, state).and_then(|it| new.seal(&name, &hex::encode(it)).ok());
    Ok(Reseal {
        sealing: Sealing { key_id: new.id(), digest_key: digest_key.ok_or(name)? },
        secrets,
    })
}

impl Node {
    /// Returns all the keys in this node's file. The witness has none.
    pub(crate) fn seal_keys(&self) -> Option<Arc<SealKeys>> {
        self.config.seal_keys.as_ref().map(|keys| keys.get())
    }

    /// Returns the key that seals and derives new secrets, if this node holds it.
    pub(crate) fn seal_key(&self) -> Option<SealKey> {
        self.seal_keys()?.find(self.store.seal_key_id()).cloned()
    }

    /// Decrypts a secret with any of this node's keys.
    pub(crate) fn unseal(&self, name: &ClusterName, sealed: &Sealed) -> Option<String> {
        self.seal_keys()?.open(name, sealed)
    }
}
