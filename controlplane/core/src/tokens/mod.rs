//! The tokens with which people and edges call the API, and the list of revoked credentials.

mod groups;
mod revoked;
mod token;

use std::collections::{BTreeMap, BTreeSet};

use crate::base::{Refusal, TokenName, limits, short_list};
use crate::history::{EventKind, Journal, Subject};
pub use groups::{GroupRule, role_for};
pub use revoked::Revoked;
pub(crate) use revoked::fingerprint;
pub use token::{Right, Role, SESSION_PREFIX, Token, TokenHash, TokenSpec};

/// The tokens, and the credentials that have been revoked.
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

    /// Finds a token by the hash of its secret. It may have expired.
    pub fn get(&self, hash: &TokenHash) -> Option<&Token> {
        self.by_hash.get(hash)
    }

    /// Returns the tokens, with those that have expired.
    pub fn iter(&self) -> impl Iterator<Item = &Token> {
        self.by_hash.values()
    }

    /// Returns the tokens and secret keys that have been revoked.
    pub fn revoked(&self) -> &Revoked {
        &self.revoked
    }

    pub(crate) fn insert(&mut self, spec: TokenSpec, journal: &Journal) {
        self.by_hash.insert(
            spec.hash,
            Token { spec, created: journal.attribution.clone(), sign_outs: 0, last_used: None },
        );
    }

    /// Returns the tokens that `new` takes the place of: an expired one of its name, expired sessions, and its person's
    /// oldest sessions beyond the limit.
    fn displaced_by(&self, new: &TokenSpec, journal: &Journal) -> BTreeSet<TokenHash> {
        let (expired, live): (Vec<&Token>, Vec<&Token>) =
            self.iter().partition(|token| token.has_expired(journal.attribution.at));
        let expired =
            expired.into_iter().filter(|it| it.spec.is_session || it.spec.name == new.name);
        let mut own = live;
        own.retain(|it| new.is_session && it.spec.is_session && it.spec.name == new.name);
        own.sort_by_key(|token| std::cmp::Reverse(token.created.at));
        expired.chain(own.into_iter().skip(limits::SESSIONS - 1)).map(|it| it.spec.hash).collect()
    }

    pub(crate) fn create(&mut self, spec: TokenSpec, journal: &mut Journal) -> Result<(), Refusal> {
        let displaced = self.displaced_by(&spec, journal);
        let is_taken = self
            .iter()
            .map(|it| &it.spec)
            .filter(|it| !displaced.contains(&it.hash))
            .any(|it| it.name == spec.name && !(it.is_session && spec.is_session));
        if is_taken {
            return Err(Refusal::Exists(format!("a token named {} already exists", spec.name)));
        }
        if self.by_hash.contains_key(&spec.hash) {
            return Err(Refusal::Exists("another token already has that secret".into()));
        }
        if self.by_hash.len() - displaced.len() >= limits::TOKENS {
            return Err(Refusal::invalid(
                "name",
                format!("the limit is {} tokens", limits::TOKENS),
            ));
        }
        let mut message = match spec.is_session {
            true => format!("signed in with role {}", spec.role),
            false => format!("created token {} with role {}", spec.name, spec.role),
        };
        if !spec.applications.is_empty() {
            message += &format!(", for {}", short_list(&spec.applications));
        }
        if let Some(lifetime) = spec.lifetime {
            message += &format!(", until {}", journal.attribution.at.plus(lifetime));
        }
        journal.record_with_note(EventKind::Token, Subject::default(), message);
        displaced.iter().for_each(|hash| self.remove(hash, journal));
        self.insert(spec, journal);
        Ok(())
    }

    fn remove(&mut self, hash: &TokenHash, journal: &mut Journal) {
        let token = self.by_hash.remove(hash);
        // A backup cannot bring back one that has expired, so sessions do not push others off the list.
        let was_live = token.is_some_and(|it| !it.has_expired(journal.attribution.at));
        journal.revoked.extend(was_live.then(|| fingerprint(hash)));
    }

    /// Revokes the token of that name, or all the sessions of a person.
    pub(crate) fn revoke(
        &mut self,
        name: &TokenName,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let (named, others): (Vec<&TokenSpec>, Vec<&TokenSpec>) =
            self.iter().map(|token| &token.spec).partition(|spec| spec.name == *name);
        if named.is_empty() {
            return Err(Refusal::missing("token", name));
        }
        let has_one = |specs: &[&TokenSpec]| specs.iter().any(|it| it.is_lasting_admin());
        if has_one(&named) && !has_one(&others) {
            return Err(Refusal::Unsafe(format!(
                "{name} is the last admin token that never expires; create another first"
            )));
        }
        Vec::from_iter(named.iter().map(|it| it.hash))
            .iter()
            .for_each(|it| self.remove(it, journal));
        journal.record_with_note(
            EventKind::Token,
            Subject::default(),
            format!("revoked token {name}"),
        );
        Ok(())
    }

    /// Ends all of a token's sessions in the console. The token of a single sign-on ends too.
    pub(crate) fn sign_out(&mut self, hash: TokenHash, journal: &mut Journal) {
        match self.by_hash.get_mut(&hash) {
            Some(token) if token.spec.is_session => {
                self.remove(&hash, journal);
                journal.record(EventKind::Token, Subject::default(), "signed out".to_owned());
            }
            Some(token) => token.sign_outs += 1,
            None => {}
        }
    }

    /// Notes a use of each token. The revision stays, or a caller's own use would defeat its `if_revision`.
    pub(crate) fn record_use(&mut self, hashes: &[TokenHash], journal: &Journal) {
        for hash in hashes {
            self.by_hash.entry(*hash).and_modify(|it| it.last_used = Some(journal.attribution.at));
        }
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
    /// whoever restores is not locked out. So are the admin tokens that never expire, if none would be left.
    pub(crate) fn rebase(&mut self, current: &Self, caller: &str) {
        let mut own = Vec::from_iter(current.iter().filter(|it| it.spec.name.as_str() == caller));
        let others = self.iter().filter(|it| it.spec.name.as_str() != caller);
        if !others.chain(own.iter().copied()).any(|it| it.spec.is_lasting_admin()) {
            own.extend(current.iter().filter(|it| it.spec.is_lasting_admin()));
        }
        self.by_hash.retain(|_, old| own.iter().all(|it| it.spec.name != old.spec.name));
        self.by_hash.extend(own.into_iter().map(|token| (token.spec.hash, token.clone())));
        self.revoked.merge(&current.revoked);
    }

    /// Panics if the tokens are in a state that no command should lead to.
    pub(crate) fn check_invariants(&self) {
        let named = || self.iter().map(|token| &token.spec).filter(|spec| !spec.is_session);
        let names = BTreeSet::from_iter(named().map(|spec| &spec.name));
        assert_eq!(names.len(), named().count(), "two tokens have the same name");
        assert!(self.by_hash.iter().all(|(hash, token)| *hash == token.spec.hash));
        assert!(self.revoked.0.len() <= limits::REVOKED);
    }
}
