//! Remembers revoked credentials, so that restoring an older backup does not make them valid again.

use std::collections::{BTreeSet, VecDeque};

use super::token::TokenHash;
use crate::base::limits;

/// The fingerprints of the last [`limits::REVOKED`] revoked tokens and secret keys, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Revoked(pub VecDeque<u64>);

/// Returns the fingerprint of a token or secret key, which is the last 8 bytes of its hash.
pub(crate) fn fingerprint<const N: usize>(hash: &[u8; N]) -> u64 {
    u64::from_be_bytes(std::array::from_fn(|i| hash[N - 8 + i]))
}

impl Revoked {
    pub(super) fn push(&mut self, fingerprint: u64) {
        self.0.push_back(fingerprint);
        if self.0.len() > limits::REVOKED {
            self.0.pop_front();
        }
    }

    /// Whether `token` is remembered as revoked.
    pub fn contains(&self, token: &TokenHash) -> bool {
        self.0.contains(&fingerprint(token))
    }

    /// Adds the fingerprints in `later` that are not in this list yet.
    pub(crate) fn merge(&mut self, later: &Self) {
        let own: BTreeSet<u64> = self.0.iter().copied().collect();
        later.0.iter().filter(|it| !own.contains(it)).for_each(|it| self.push(*it));
    }
}
