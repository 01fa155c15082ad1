//! Applications, what they have been granted, and their rate limits.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use super::KeyId;
use crate::command::Refusal;
use crate::event::{EventKind, Journal};
use crate::limits;
use crate::names::{AppName, RouteName};
use crate::state::{Order, State};
use crate::time::Timestamp;
use crate::words::some;

/// How exactly a grant's last use is stored. Anything finer would put edges' reports in the log.
const USE_GRAIN: Duration = Duration::from_secs(24 * 3600);

/// A program that publishes or consumes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Application {
    /// The team or person to ask about it.
    pub owner: String,
    /// Who created it.
    pub created: Order,
    /// Its access, by topic. What has been withdrawn stays, with no rights.
    pub grants: BTreeMap<RouteName, Grant>,
}

/// One application's access to one topic.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    /// Whether it may publish to the exchange.
    pub produces: bool,
    /// The queues that it may consume.
    pub queues: Vec<String>,
    /// The messages a second that it said it would publish.
    pub promised: u64,
    /// What holds it back.
    pub limit: Limit,
    /// Its key, once one has been issued.
    pub key: Option<KeyId>,
    /// When it was first granted.
    pub granted: Timestamp,
    /// When it was last used, to within a day.
    pub used: Option<Timestamp>,
}

impl Grant {
    /// Whether it has not been withdrawn.
    pub fn has_rights(&self) -> bool {
        self.produces || !self.queues.is_empty()
    }

    /// Whether it has gone unused for `time`, since it was granted.
    pub fn is_unused(&self, time: Duration, at: Timestamp) -> bool {
        // It may have been used for a day after the use that is stored.
        let last = self.used.map_or(self.granted, |used| used.plus(USE_GRAIN.min(time)));
        at.since(last) >= time
    }

    /// Whether a use `at` that time is worth storing.
    pub fn is_news(&self, at: Timestamp) -> bool {
        self.used.is_none_or(|used| at.since(used) >= USE_GRAIN)
    }
}

/// What holds an application's publishes to a topic back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limit {
    /// Messages a second, for all its edges together.
    pub rate: Option<u64>,
    /// Whether what is over that is only reported.
    pub warn_only: bool,
    /// Whether nothing at all is let through.
    pub stopped: bool,
}

/// See [`super::AppOrder::Limit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LimitChange {
    /// Sets the rate, or with none removes it.
    Rate {
        /// See [`Limit::rate`].
        rate: Option<u64>,
        /// See [`Limit::warn_only`].
        warn_only: bool,
    },
    /// Starts or ends the emergency stop. The rate stays.
    Stop(bool),
}

impl fmt::Display for LimitChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rate { rate: None, .. } => f.write_str("removed the limit of"),
            Self::Rate { rate: Some(rate), warn_only } => {
                let kind = if *warn_only { "warning" } else { "limit" };
                write!(f, "set a {kind} of {rate} messages a second for")
            }
            Self::Stop(true) => f.write_str("stopped"),
            Self::Stop(false) => f.write_str("resumed"),
        }
    }
}

impl State {
    /// Finds an application.
    pub fn application(&self, name: &str) -> Result<&Application, Refusal> {
        self.apps.applications.get(name).ok_or_else(|| Refusal::missing("application", name))
    }

    /// Finds a grant that has not been withdrawn.
    pub fn grant(&self, name: &str, topic: &str) -> Result<&Grant, Refusal> {
        let grant = self.application(name)?.grants.get(topic).filter(|grant| grant.has_rights());
        grant.ok_or_else(|| {
            Refusal::NotFound(format!(
                "application {name} has no access to topic {topic}; see `tandem access request`"
            ))
        })
    }

    pub(super) fn grant_mut(&mut self, name: &AppName, topic: &RouteName) -> Option<&mut Grant> {
        self.apps.applications.get_mut(name)?.grants.get_mut(topic)
    }

    pub(super) fn create_application(
        &mut self,
        name: AppName,
        owner: String,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        if self.apps.applications.contains_key(&name) {
            return Err(Refusal::Exists(format!("an application named {name} exists")));
        }
        if self.apps.applications.len() >= limits::APPLICATIONS {
            let message = format!("the limit is {} applications", limits::APPLICATIONS);
            return Err(Refusal::invalid("name", message));
        }
        let message = format!("created application {name}, owned by {owner}");
        journal.record_access(EventKind::Access, None, message);
        let application =
            Application { owner, created: journal.order.clone(), grants: BTreeMap::new() };
        self.apps.applications.insert(name, application);
        Ok(())
    }

    pub(super) fn delete_application(
        &mut self,
        name: &AppName,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let grants = self.application(name.as_str())?.grants.iter();
        let held: Vec<&RouteName> =
            grants.filter(|(_, grant)| grant.has_rights()).map(|(topic, _)| topic).collect();
        if !held.is_empty() {
            let message = format!("{name} has access to {}; withdraw that first", some(&held));
            return Err(Refusal::Unsafe(message));
        }
        let grants = self.apps.applications.remove(name).into_iter().flat_map(|gone| gone.grants);
        grants.filter_map(|(_, grant)| grant.key).for_each(|id| self.remove_key(&id));
        journal.record_access(EventKind::Access, None, format!("deleted application {name}"));
        Ok(())
    }

    pub(super) fn withdraw(
        &mut self,
        name: &AppName,
        topic: &RouteName,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let Grant { promised, key, granted, .. } = *self.grant(name.as_str(), topic.as_str())?;
        key.into_iter().for_each(|id| _ = self.drop_secrets(&id, |_| true, journal));
        self.touch_logins_of(name, journal.revision);
        self.edit_topic(topic, |topic| topic.rate = topic.rate.saturating_sub(promised));
        if let Some(grant) = self.grant_mut(name, topic) {
            *grant = Grant { key, granted, ..Grant::default() };
        }
        let message = format!("withdrew the access of {name} to {topic}");
        journal.record_access(EventKind::Access, Some(topic), message);
        Ok(())
    }

    pub(super) fn set_limit(
        &mut self,
        name: &AppName,
        topic: Option<&RouteName>,
        change: LimitChange,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let grants = self.application(name.as_str())?.grants.iter();
        let topics: Vec<RouteName> = grants
            .filter(|(own, grant)| grant.produces && topic.is_none_or(|topic| topic == *own))
            .map(|(own, _)| own.clone())
            .collect();
        if topics.is_empty() {
            let to = topic.map_or("any topic", RouteName::as_str);
            return Err(Refusal::NotFound(format!("application {name} does not publish to {to}")));
        }
        for topic in &topics {
            let Some(Grant { limit, .. }) = self.grant_mut(name, topic) else { continue };
            let after = match change {
                LimitChange::Rate { rate, warn_only } => Limit { rate, warn_only, ..*limit },
                LimitChange::Stop(stopped) => Limit { stopped, ..*limit },
            };
            if std::mem::replace(limit, after) != after {
                if matches!(change, LimitChange::Stop(_)) {
                    self.touch_logins_on(topic, journal.revision);
                }
                let message = format!("{change} {name} on {topic}");
                journal.record_access(EventKind::Limit, Some(topic), message);
            }
        }
        Ok(())
    }

    pub(super) fn note_use(&mut self, grants: &[(AppName, RouteName)], journal: &mut Journal) {
        for (name, topic) in grants {
            if let Some(grant) = self.grant_mut(name, topic) {
                (grant.used, journal.changed) = (Some(journal.order.at), true);
            }
        }
    }
}
