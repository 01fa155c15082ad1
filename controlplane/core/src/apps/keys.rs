//! Keys. A topic key names an application's grant, and a secret proves that the caller holds it.

use std::fmt;
use std::time::Duration;

use crate::command::Refusal;
use crate::event::{EventKind, Journal};
use crate::limits;
use crate::names::{AppName, RouteName};
use crate::state::State;
use crate::time::{Revision, Timestamp};

/// How a topic key begins, and so the name of each user that Tandem makes for one.
pub const KEY_PREFIX: &str = "tandem.key.";

/// Names a key. It is no secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyId(pub [u8; 12]);

/// As the topic key.
impl fmt::Display for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{KEY_PREFIX}{}", hex::encode(self.0))
    }
}

impl KeyId {
    /// From its hexadecimal digits.
    pub fn from_hex(digits: &str) -> Option<Self> {
        hex::FromHex::from_hex(digits).ok().map(Self)
    }
}

/// Four bytes of salt, and the SHA-256 of those and the secret. It is what RabbitMQ stores of a
/// password, so brokers can check a secret that no node keeps.
pub type SecretHash = [u8; 36];

/// One secret of a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Secret {
    /// Which of the key's secrets it is, from 1.
    pub number: u32,
    /// What it is recognised by.
    pub hash: SecretHash,
    /// When its overlap with the next ends.
    pub until: Option<Timestamp>,
}

impl Secret {
    /// Its user on the brokers, which allow a user one password.
    pub fn user(&self, id: &KeyId) -> String {
        if self.number == 1 { id.to_string() } else { format!("{id}.{}", self.number) }
    }

    /// What edges follow it by. Unlike its number, that is not used again after a restore.
    pub fn login(&self, id: &KeyId) -> String {
        format!("{id}/{}", hex::encode(&self.hash[..8]))
    }

    /// Whether it works `at` that time.
    pub fn is_valid(&self, at: Timestamp) -> bool {
        self.until.is_none_or(|until| at < until)
    }
}

/// An application's key to a topic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AppKey {
    /// Whose it is.
    pub application: AppName,
    /// What it was issued for.
    pub topic: RouteName,
    /// Oldest first. There are none if it has been revoked.
    pub secrets: Vec<Secret>,
    /// How many it has ever had.
    pub issued: u32,
    /// When those last changed.
    pub changed: Revision,
}

/// See [`super::AppOrder::Issue`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Issue {
    /// Whose key.
    pub application: AppName,
    /// For which topic.
    pub topic: RouteName,
    /// It is the same for each issue of that application and topic.
    pub id: KeyId,
    /// The new secret's hash.
    pub hash: SecretHash,
    /// Set for a rotation: how long the secret in use goes on working.
    pub overlap: Option<Duration>,
}

impl State {
    pub(super) fn issue_key(&mut self, issue: Issue, journal: &mut Journal) -> Result<(), Refusal> {
        let Issue { application, topic, id, hash, overlap } = issue;
        self.grant(application.as_str(), topic.as_str())?;
        let secrets = self.apps.keys.get(&id).map_or(0, |key| key.secrets.len());
        let whose = format!("of {application} for {topic}");
        let message = match (secrets, overlap) {
            (0, None) => format!("issued the key {whose}"),
            (0, Some(_)) => return Err(Refusal::NotFound(format!("there is no key {whose}"))),
            (_, None) => {
                let remedy = "`tandem key rotate` gives it a new secret";
                return Err(Refusal::Exists(format!("the key {whose} exists; {remedy}")));
            }
            (limits::SECRETS.., Some(overlap)) if !overlap.is_zero() => {
                let remedy = "wait until an overlap ends, or rotate with none";
                return Err(Refusal::Unsafe(format!("that key has {secrets} secrets; {remedy}")));
            }
            (_, Some(overlap)) => {
                let overlap = humantime::format_duration(overlap);
                format!("rotated the key {whose}, with an overlap of {overlap}")
            }
        };
        self.grant_mut(&application, &topic).into_iter().for_each(|grant| grant.key = Some(id));
        self.touch_logins_of(&application, journal.revision);
        journal.record_access(EventKind::Key, Some(&topic), message);
        let new = AppKey { application, topic, secrets: Vec::new(), issued: 0, changed: 0 };
        let (key, now) = (self.apps.keys.entry(id).or_insert(new), journal.order.at);
        let end = now.plus(overlap.unwrap_or_default());
        key.secrets.iter_mut().for_each(|old| old.until = Some(old.until.unwrap_or(end).min(end)));
        let ended = Vec::from_iter(key.secrets.extract_if(.., |old| !old.is_valid(now)));
        (key.issued, key.changed) = (key.issued.saturating_add(1), journal.revision);
        key.secrets.reserve_exact(1);
        key.secrets.push(Secret { number: key.issued, hash, until: None });
        self.note_revoked(ended.into_iter().map(|secret| secret.hash));
        Ok(())
    }

    /// Gives the key's application and topic, if it lost any.
    pub(super) fn drop_secrets(
        &mut self,
        id: &KeyId,
        goes: impl Fn(&Secret) -> bool,
        journal: &Journal,
    ) -> Option<(AppName, RouteName)> {
        let key = self.apps.keys.get_mut(id).filter(|key| key.secrets.iter().any(&goes))?;
        let ended = Vec::from_iter(key.secrets.extract_if(.., |secret| goes(secret)));
        key.changed = journal.revision;
        let (application, topic) = (key.application.clone(), key.topic.clone());
        self.note_revoked(ended.into_iter().map(|secret| secret.hash));
        self.touch_logins_of(&application, journal.revision);
        Some((application, topic))
    }

    pub(super) fn remove_key(&mut self, id: &KeyId) {
        let secrets = self.apps.keys.remove(id).into_iter().flat_map(|key| key.secrets);
        self.note_revoked(secrets.map(|secret| secret.hash));
    }

    pub(super) fn revoke_key(
        &mut self,
        name: &AppName,
        topic: &RouteName,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let id = self.application(name.as_str())?.grants.get(topic).and_then(|grant| grant.key);
        let id = id.ok_or_else(|| Refusal::NotFound(format!("{name} has no key for {topic}")))?;
        if self.drop_secrets(&id, |_| true, journal).is_some() {
            let message = format!("revoked the key of {name} for {topic}");
            journal.record_access(EventKind::Key, Some(topic), message);
        }
        Ok(())
    }

    /// The key and the secret that have that [`Secret::login`], unless it has ended.
    pub fn login(&self, login: &str) -> Option<(KeyId, &AppKey, &Secret)> {
        let id = KeyId::from_hex(login.strip_prefix(KEY_PREFIX)?.split_once('/')?.0)?;
        let key = self.apps.keys.get(&id)?;
        Some((id, key, key.secrets.iter().find(|secret| secret.login(&id) == login)?))
    }

    /// The keys that have a secret whose overlap is over `at` that time.
    pub fn overdue_keys(&self, at: Timestamp) -> Vec<KeyId> {
        let keys = self.apps.keys.iter();
        let overdue = keys.filter(|(_, key)| key.secrets.iter().any(|one| !one.is_valid(at)));
        overdue.map(|(id, _)| *id).take(limits::EVENTS_PER_APPLY).collect()
    }

    pub(super) fn expire(&mut self, id: &KeyId, journal: &mut Journal) {
        let at = journal.order.at;
        if let Some((name, topic)) = self.drop_secrets(id, |one| !one.is_valid(at), journal) {
            let message = format!("an old secret of {name} for {topic} has run out");
            journal.record_access(EventKind::Key, Some(&topic), message);
        }
    }
}
