//! What has been revoked stays so, also when a backup from before that is restored.

use std::collections::{BTreeSet, VecDeque};

use crate::access::TokenHash;
use crate::apps::SecretHash;
use crate::limits;
use crate::state::State;

/// The last [`limits::REVOKED`] tokens and secret keys that have ended, oldest first. Each is known by the
/// end of its hash.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Revoked(pub VecDeque<u64>);

fn fingerprint<const N: usize>(hash: &[u8; N]) -> u64 {
    u64::from_be_bytes(std::array::from_fn(|i| hash[N - 8 + i]))
}

impl Revoked {
    fn push(&mut self, fingerprint: u64) {
        self.0.push_back(fingerprint);
        if self.0.len() > limits::REVOKED {
            self.0.pop_front();
        }
    }

    /// Whether it remembers that token.
    pub fn has(&self, token: &TokenHash) -> bool {
        self.0.contains(&fingerprint(token))
    }

    /// Adds what `later` has beside these.
    pub(crate) fn merge(&mut self, later: &Self) {
        let own: BTreeSet<u64> = self.0.iter().copied().collect();
        later.0.iter().filter(|it| !own.contains(it)).for_each(|it| self.push(*it));
    }
}

/// What a restore does to tokens and keys that are not in force now, each by its name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Credentials {
    /// They work again, since nothing shows that they were revoked.
    pub brought_back: Vec<String>,
    /// They are in the backup, and stay revoked.
    pub still_revoked: Vec<String>,
}

impl State {
    /// An older node would not remember them, and every node must have the same state.
    pub(crate) fn note_revoked<const N: usize>(
        &mut self,
        hashes: impl IntoIterator<Item = [u8; N]>,
    ) {
        if self.is_upgraded() {
            hashes.into_iter().for_each(|hash| self.revoked.push(fingerprint(&hash)));
        }
    }

    /// Takes out of `backup` the tokens and secret keys that have ended since it was taken.
    pub fn keep_revoked(&self, backup: &mut Self) -> Credentials {
        let revoked: BTreeSet<u64> = self.revoked.0.iter().copied().collect();
        // The epoch alone is not enough: wiped nodes start with it again, but their first tokens are newer.
        let is_same_log = self.epoch == backup.epoch
            && backup.tokens.iter().any(|(hash, old)| {
                self.tokens.get(hash).is_some_and(|now| now.created == old.created)
            });
        // Then this state has had all that the backup has, so what it lacks has ended.
        let is_later = is_same_log && self.revision >= backup.revision;
        let (mut credentials, mut ended) = (Credentials::default(), Revoked::default());
        let mut is_kept = |fingerprint: u64, name: String| {
            let has_ended = is_later || revoked.contains(&fingerprint);
            match has_ended {
                true => credentials.still_revoked.push(name),
                false => credentials.brought_back.push(name),
            }
            ended.0.extend(has_ended.then_some(fingerprint));
            !has_ended
        };
        backup.tokens.retain(|hash: &TokenHash, token| match self.tokens.get(hash) {
            Some(now) => {
                token.sign_outs = now.sign_outs;
                true
            }
            None => {
                is_kept(fingerprint(hash), format!("{} token {}", token.spec.role, token.spec.name))
            }
        });
        for (id, key) in &mut backup.apps.keys {
            let now = self.apps.keys.get(id).map_or(&[][..], |now| &now.secrets);
            let find = |hash: &SecretHash| now.iter().find(|secret| secret.hash == *hash);
            key.secrets.retain_mut(|secret| match find(&secret.hash) {
                Some(now) => {
                    secret.until = now.until.or(secret.until);
                    true
                }
                None => is_kept(
                    fingerprint(&secret.hash),
                    format!(
                        "key of {} for {}, secret {}",
                        key.application, key.topic, secret.number
                    ),
                ),
            });
        }
        if self.is_upgraded() {
            backup.migrate(self.machine_version);
            backup.revoked.merge(&ended);
        }
        credentials
    }
}
