//! The tokens with which people and edges call the API, and the list of revoked credentials.

mod revoked;
mod token;

use std::collections::{BTreeMap, BTreeSet};

use crate::base::{Refusal, TokenName, limits, short_list};
use crate::history::{EventKind, Journal, Subject};
pub use revoked::Revoked;
pub(crate) use revoked::fingerprint;
pub use token::{Right, Role, Token, TokenHash, TokenSpec};

/// The valid tokens, and the credentials that have been revoked.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tokens {
    by_hash: BTreeMap<TokenHash, Token>,
    revoked: Revoked,
}

impl Tokens {
    /// Builds the tokens from what a snapshot has stored.
    pub fn from_stored(tokens: Vec<Token>, revoked: Revoked) -> Self {
        Self {
            by_hash: tokens.into_iter().map(|token| (token.spec.hash, token)).collect(),
            revoked,
        }
    }

    /// Finds a valid token by the hash of its secret.
    pub fn get(&self, hash: &TokenHash) -> Option<&Token> {
        self.by_hash.get(hash)
    }

    /// Returns the valid tokens.
    pub fn iter(&self) -> impl Iterator<Item = &Token> {
        self.by_hash.values()
    }

    /// Returns the tokens and secret keys that have been revoked.
    pub fn revoked(&self) -> &Revoked {
        &self.revoked
    }

    pub(crate) fn insert(&mut self, spec: TokenSpec, journal: &Journal) {
        self.by_hash
            .insert(spec.hash, Token { spec, created: journal.attribution.clone(), sign_outs: 0 });
    }

    pub(crate) fn create(&mut self, spec: TokenSpec, journal: &mut Journal) -> Result<(), Refusal> {
        if self.by_hash.values().any(|token| token.spec.name == spec.name) {
            return Err(Refusal::Exists(format!("a token named {} already exists", spec.name)));
        }
        if self.by_hash.contains_key(&spec.hash) {
            return Err(Refusal::Exists("another token already has that secret".into()));
        }
        if self.by_hash.len() >= limits::TOKENS {
            return Err(Refusal::invalid(
                "name",
                format!("the limit is {} tokens", limits::TOKENS),
            ));
        }
        let mut message = format!("created token {} with role {}", spec.name, spec.role);
        if !spec.applications.is_empty() {
            message += &format!(", for {}", short_list(&spec.applications));
        }
        journal.record_with_note(EventKind::Token, Subject::default(), message);
        self.insert(spec, journal);
        Ok(())
    }

    pub(crate) fn revoke(
        &mut self,
        name: &TokenName,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let specs = || self.by_hash.values().map(|token| &token.spec);
        let hash = specs()
            .find(|spec| spec.name == *name)
            .ok_or_else(|| Refusal::missing("token", name))?
            .hash;
        if !specs().any(|spec| spec.role == Role::Admin && spec.name != *name) {
            return Err(Refusal::Unsafe(format!(
                "{name} is the last admin token; create another first"
            )));
        }
        self.by_hash.remove(&hash);
        journal.revoked.push(fingerprint(&hash));
        journal.record_with_note(
            EventKind::Token,
            Subject::default(),
            format!("revoked token {name}"),
        );
        Ok(())
    }

    /// Ends all of a token's sessions in the console.
    pub(crate) fn sign_out(&mut self, hash: TokenHash) {
        self.by_hash.entry(hash).and_modify(|token| token.sign_outs += 1);
    }

    pub(crate) fn remember_revoked(&mut self, fingerprints: impl IntoIterator<Item = u64>) {
        fingerprints.into_iter().for_each(|it| self.revoked.push(it));
    }

    pub(crate) fn merge_revoked(&mut self, later: &Revoked) {
        self.revoked.merge(later);
    }

    /// Removes revoked tokens from a backup. A token that `current` also has is kept. Any other is kept
    /// only if `is_kept` returns true for its fingerprint and description.
    pub(crate) fn retain_unrevoked(
        &mut self,
        current: &Self,
        is_kept: &mut impl FnMut(u64, String) -> bool,
    ) {
        self.by_hash.retain(|hash, token| match current.get(hash) {
            Some(now) => {
                token.sign_outs = now.sign_outs;
                true
            }
            None => {
                is_kept(fingerprint(hash), format!("{} token {}", token.spec.role, token.spec.name))
            }
        });
    }

    /// Prepares a backup's tokens to take the place of `current`. The token named `caller` is carried over, so that
    /// whoever restores is not locked out.
    pub(crate) fn rebase(&mut self, current: &Self, caller: &str) {
        for token in current.iter().filter(|token| token.spec.name.as_str() == caller) {
            self.by_hash.retain(|_, old| old.spec.name != token.spec.name);
            self.by_hash.insert(token.spec.hash, token.clone());
        }
        self.revoked.merge(&current.revoked);
    }

    /// Panics if the tokens are in a state that no command should lead to.
    pub(crate) fn check_invariants(&self) {
        let names = BTreeSet::from_iter(self.iter().map(|token| &token.spec.name));
        assert_eq!(names.len(), self.by_hash.len(), "two tokens have the same name");
        assert!(self.by_hash.iter().all(|(hash, token)| *hash == token.spec.hash));
        assert!(self.revoked.0.len() <= limits::REVOKED);
    }
}
