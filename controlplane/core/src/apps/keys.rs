//! Applications' keys. A topic key identifies a grant, and a secret proves that the caller holds that grant.

use std::fmt;
use std::time::Duration;

use tandem_names::KEY_PREFIX;

use super::Applications;
use super::grants::LAST_USE_PRECISION;
use crate::base::{AppName, Refusal, Revision, RouteName, Timestamp, limits};
use crate::fleet::Fleet;
use crate::history::{EventKind, Journal};
use crate::tokens::fingerprint;

/// Identifies a key. The id is not secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyId(pub [u8; 12]);

/// Formats the id as the topic key that applications log in with.
impl fmt::Display for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{KEY_PREFIX}{}", hex::encode(self.0))
    }
}

impl KeyId {
    /// Parses the hexadecimal digits that follow the prefix of a topic key.
    pub fn from_hex(digits: &str) -> Option<Self> {
        hex::FromHex::from_hex(digits).ok().map(Self)
    }
}

/// Four bytes of salt, followed by the SHA-256 of the salt and the secret. RabbitMQ stores passwords in this form,
/// so brokers can check a secret although no node keeps the secret itself.
pub type SecretHash = [u8; 36];

/// One secret of a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Secret {
    /// The secret's serial number within its key, starting at 1.
    pub number: u32,
    /// The salted hash of the secret.
    pub hash: SecretHash,
    /// When the secret expires. A rotation brings this forward to the end of the overlap.
    pub expires_at: Option<Timestamp>,
}

impl Secret {
    /// Returns the name of the broker user for this secret. Each secret needs its own user, because a user has only
    /// one password.
    pub fn user(&self, id: &KeyId) -> String {
        if self.number == 1 { id.to_string() } else { format!("{id}.{}", self.number) }
    }

    /// Returns the id by which edges track this secret. It is made from the hash, because a serial number can be
    /// used again after a restore.
    pub fn login(&self, id: &KeyId) -> String {
        format!("{id}/{}", hex::encode(&self.hash[..8]))
    }

    /// Whether the secret is still valid at time `at`.
    pub fn is_valid(&self, at: Timestamp) -> bool {
        self.expires_at.is_none_or(|until| at < until)
    }
}

/// An application's key to a topic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AppKey {
    /// The application that holds the key.
    pub application: AppName,
    /// The topic that the key was issued for.
    pub topic: RouteName,
    /// The key's secrets, oldest first. A revoked key has none.
    pub secrets: Vec<Secret>,
    /// The number of secrets that have ever been issued for the key.
    pub issued: u32,
    /// The revision at which the secrets last changed.
    pub changed: Revision,
    /// When an edge last accepted the key, to within a day.
    pub last_used: Option<Timestamp>,
    /// How long each new secret works, if not for ever.
    pub lifetime: Option<Duration>,
    /// When the newest secret expires, or has expired. A revoked key has none.
    pub expires_at: Option<Timestamp>,
}

impl AppKey {
    /// Whether a use at time `at` should be stored: it is the first, or the stored one is at least a day old.
    pub fn should_record_use(&self, at: Timestamp) -> bool {
        self.last_used.is_none_or(|used| at.since(used) >= LAST_USE_PRECISION)
    }
}

/// The command to issue a key, or to rotate its secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IssueKey {
    /// The application that gets the key.
    pub application: AppName,
    /// The topic that the key is for.
    pub topic: RouteName,
    /// The key's id. It is always the same for one application and topic.
    pub id: KeyId,
    /// The new secret's hash.
    pub hash: SecretHash,
    /// For a rotation, how long the current secret stays valid. `None` issues a key that has no secret yet.
    pub overlap: Option<Duration>,
    /// How long the new secret and later ones work. Zero means for ever, and `None` keeps the key's lifetime.
    pub lifetime: Option<Duration>,
}

impl Applications {
    pub(super) fn issue_key(
        &mut self,
        fleet: &Fleet,
        issue: IssueKey,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let IssueKey { application, topic, id, hash, overlap, lifetime } = issue;
        self.grant(application.as_str(), topic.as_str())?;
        let secrets = self.keys.get(&id).map_or(0, |key| key.secrets.len());
        let key_label = format!("of {application} for {topic}");
        let message = match (secrets, overlap) {
            (0, None) => format!("issued the key {key_label}"),
            (0, Some(_)) => return Err(Refusal::NotFound(format!("there is no key {key_label}"))),
            (_, None) => {
                let remedy = "run `tandem key rotate` to give it a new secret";
                return Err(Refusal::Exists(format!("the key {key_label} exists; {remedy}")));
            }
            (limits::SECRETS.., Some(overlap)) if !overlap.is_zero() => {
                let remedy = "wait until an overlap ends, or rotate without an overlap";
                return Err(Refusal::Unsafe(format!(
                    "that key already has {secrets} secrets; {remedy}"
                )));
            }
            (_, Some(overlap)) => {
                let overlap = humantime::format_duration(overlap);
                format!("rotated the key {key_label}, with an overlap of {overlap}")
            }
        };
        self.grant_mut(&application, &topic).into_iter().for_each(|grant| grant.key = Some(id));
        self.mark_logins_stale(fleet, &application, journal);
        journal.record_access(EventKind::Key, Some(&topic), message);
        let new = AppKey {
            application,
            topic,
            secrets: Vec::new(),
            issued: 0,
            changed: 0,
            last_used: None,
            lifetime: None,
            expires_at: None,
        };
        let (key, now) = (self.keys.entry(id).or_insert(new), journal.attribution.at);
        let end = now.plus(overlap.unwrap_or_default());
        key.secrets
            .iter_mut()
            .for_each(|old| old.expires_at = Some(old.expires_at.unwrap_or(end).min(end)));
        let ended = Vec::from_iter(key.secrets.extract_if(.., |old| !old.is_valid(now)));
        (key.issued, key.changed) = (key.issued.saturating_add(1), journal.revision);
        key.secrets.reserve_exact(1);
        key.lifetime = lifetime.or(key.lifetime).filter(|it| !it.is_zero());
        key.expires_at = key.lifetime.map(|it| now.plus(it));
        key.secrets.push(Secret { number: key.issued, hash, expires_at: key.expires_at });
        journal.revoked.extend(ended.into_iter().map(|secret| fingerprint(&secret.hash)));
        Ok(())
    }

    /// Revokes the key's secrets that match `should_drop`. Returns the key's application and topic if any secret
    /// matched.
    pub(super) fn drop_secrets(
        &mut self,
        fleet: &Fleet,
        id: &KeyId,
        should_drop: impl Fn(&Secret) -> bool,
        journal: &mut Journal,
    ) -> Option<(AppName, RouteName)> {
        let key = self.keys.get_mut(id).filter(|key| key.secrets.iter().any(&should_drop))?;
        let ended = Vec::from_iter(key.secrets.extract_if(.., |secret| should_drop(secret)));
        key.changed = journal.revision;
        key.expires_at.take_if(|end| key.secrets.is_empty() && journal.attribution.at < *end);
        let (application, topic) = (key.application.clone(), key.topic.clone());
        journal.revoked.extend(ended.into_iter().map(|secret| fingerprint(&secret.hash)));
        self.mark_logins_stale(fleet, &application, journal);
        Some((application, topic))
    }

    pub(super) fn remove_key(&mut self, id: &KeyId, journal: &mut Journal) {
        let secrets = self.keys.remove(id).into_iter().flat_map(|key| key.secrets);
        journal.revoked.extend(secrets.map(|secret| fingerprint(&secret.hash)));
    }

    pub(super) fn revoke_key(
        &mut self,
        fleet: &Fleet,
        name: &AppName,
        topic: &RouteName,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let id = self.application(name.as_str())?.grants.get(topic).and_then(|grant| grant.key);
        let id = id.ok_or_else(|| Refusal::NotFound(format!("{name} has no key for {topic}")))?;
        if self.drop_secrets(fleet, &id, |_| true, journal).is_some() {
            let message = format!("revoked the key of {name} for {topic}");
            journal.record_access(EventKind::Key, Some(topic), message);
        }
        Ok(())
    }

    pub(super) fn revoke_keys(
        &mut self,
        fleet: &Fleet,
        name: &AppName,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let grants = self.application(name.as_str())?.grants.iter();
        let topics = Vec::from_iter(
            grants.filter(|(_, it)| it.key.is_some()).map(|(topic, _)| topic.clone()),
        );
        topics.iter().try_for_each(|topic| self.revoke_key(fleet, name, topic, journal))
    }

    pub(super) fn record_key_use(&mut self, ids: &[KeyId], journal: &mut Journal) {
        for id in ids {
            if let Some(key) = self.keys.get_mut(id) {
                (key.last_used, journal.has_changed) = (Some(journal.attribution.at), true);
            }
        }
    }

    /// Finds the key and the secret for a [`Secret::login`]. Returns `None` once the secret has been removed.
    pub fn find_login(&self, login: &str) -> Option<(KeyId, &AppKey, &Secret)> {
        let id = KeyId::from_hex(login.strip_prefix(KEY_PREFIX)?.split_once('/')?.0)?;
        let key = self.keys.get(&id)?;
        Some((id, key, key.secrets.iter().find(|secret| secret.login(&id) == login)?))
    }

    /// Returns the keys that have a secret which has expired by time `at`, up to the limit for one entry.
    pub fn keys_with_expired_secrets(&self, at: Timestamp) -> Vec<KeyId> {
        let keys = self.keys.iter();
        let overdue = keys.filter(|(_, key)| key.secrets.iter().any(|one| !one.is_valid(at)));
        overdue.map(|(id, _)| *id).take(limits::EVENTS_PER_APPLY).collect()
    }

    pub(super) fn expire_secrets(&mut self, fleet: &Fleet, id: &KeyId, journal: &mut Journal) {
        let at = journal.attribution.at;
        if let Some((name, topic)) = self.drop_secrets(fleet, id, |one| !one.is_valid(at), journal)
        {
            let message = match self.keys[id].secrets.is_empty() {
                true => format!("the key of {name} for {topic} has expired"),
                false => format!("an old secret of {name} for {topic} has run out"),
            };
            journal.record_access(EventKind::Key, Some(&topic), message);
        }
    }
}

impl Applications {
    /// Removes revoked secrets from a backup. For each secret that `current` does not have, `is_kept` gets its
    /// fingerprint and a description, and decides whether it stays.
    pub(crate) fn retain_unrevoked(
        &mut self,
        current: &Self,
        is_kept: &mut impl FnMut(u64, String) -> bool,
    ) {
        for (id, key) in &mut self.keys {
            let now = current.keys.get(id).map_or(&[][..], |now| &now.secrets);
            let find = |hash: &SecretHash| now.iter().find(|secret| secret.hash == *hash);
            key.secrets.retain_mut(|secret| match find(&secret.hash) {
                Some(now) => {
                    secret.expires_at = now.expires_at.or(secret.expires_at);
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
    }
}
