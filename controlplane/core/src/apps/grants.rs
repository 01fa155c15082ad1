//! Applications, their grants and their rate limits.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use super::Applications;
use super::keys::KeyId;
use crate::base::{AppName, Attribution, Refusal, RouteName, Timestamp, limits, short_list};
use crate::fleet::Fleet;
use crate::history::{EventKind, Journal};

/// The precision with which a grant's last use is stored. A finer one would fill the log with the edges' reports.
pub(super) const LAST_USE_PRECISION: Duration = Duration::from_secs(24 * 3600);

/// A program that publishes or consumes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Application {
    /// The team or person to ask about it.
    pub owner: String,
    /// Who created the application, and when.
    pub created: Attribution,
    /// The application's grants, by topic. A withdrawn grant stays here, with no rights.
    pub grants: BTreeMap<RouteName, Grant>,
}

/// One application's access to one topic.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    /// Whether the application may publish to the topic's exchange.
    pub produces: bool,
    /// The queues that the application may consume from.
    pub queues: Vec<String>,
    /// The number of messages a second that the application said it would publish.
    pub declared_rate: u64,
    /// The limit on the application's publishes to the topic.
    pub limit: RateLimit,
    /// The grant's key, once one has been issued.
    pub key: Option<KeyId>,
    /// When the access was first granted.
    pub granted_at: Timestamp,
    /// When the grant was last used, to within a day.
    pub last_used: Option<Timestamp>,
}

impl Grant {
    /// Whether the grant allows publishing or consuming. A withdrawn grant allows neither.
    pub fn has_rights(&self) -> bool {
        self.produces || !self.queues.is_empty()
    }

    /// Whether the grant has been unused for at least `time`. One that was never used counts from when it was
    /// granted.
    pub fn is_unused(&self, time: Duration, at: Timestamp) -> bool {
        // A use within a day of the stored one is not recorded.
        let last =
            self.last_used.map_or(self.granted_at, |used| used.plus(LAST_USE_PRECISION.min(time)));
        at.since(last) >= time
    }

    /// Whether a use at time `at` should be stored: it is the first, or the stored one is at least a day old.
    pub fn should_record_use(&self, at: Timestamp) -> bool {
        self.last_used.is_none_or(|used| at.since(used) >= LAST_USE_PRECISION)
    }
}

/// The limit on an application's publishes to one topic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RateLimit {
    /// The most messages a second, counted over all the application's edges.
    pub rate: Option<u64>,
    /// Whether publishes over the rate are only reported, and not slowed down.
    pub warn_only: bool,
    /// Whether the emergency stop is on, which lets no publish through.
    pub stopped: bool,
}

/// A change to a [`RateLimit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LimitChange {
    /// Sets or removes the rate.
    Rate {
        /// The most messages a second. `None` removes the limit.
        rate: Option<u64>,
        /// Whether publishes over the rate are only reported.
        warn_only: bool,
    },
    /// Turns the emergency stop on or off. The rate does not change.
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

impl Applications {
    /// Returns the application with that name.
    pub fn application(&self, name: &str) -> Result<&Application, Refusal> {
        self.applications.get(name).ok_or_else(|| Refusal::missing("application", name))
    }

    /// Returns the application's grant for `topic`. A withdrawn grant counts as not found.
    pub fn grant(&self, name: &str, topic: &str) -> Result<&Grant, Refusal> {
        let grant = self.application(name)?.grants.get(topic).filter(|grant| grant.has_rights());
        grant.ok_or_else(|| {
            Refusal::NotFound(format!(
                "application {name} has no access to topic {topic}; see `tandem access request`"
            ))
        })
    }

    pub(super) fn grant_mut(&mut self, name: &AppName, topic: &RouteName) -> Option<&mut Grant> {
        self.applications.get_mut(name)?.grants.get_mut(topic)
    }

    pub(super) fn create_application(
        &mut self,
        name: AppName,
        owner: String,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        if self.applications.contains_key(&name) {
            return Err(Refusal::Exists(format!("an application named {name} exists")));
        }
        if self.applications.len() >= limits::APPLICATIONS {
            let message = format!("the limit is {} applications", limits::APPLICATIONS);
            return Err(Refusal::invalid("name", message));
        }
        let message = format!("created application {name}, owned by {owner}");
        journal.record_access(EventKind::Access, None, message);
        let application =
            Application { owner, created: journal.attribution.clone(), grants: BTreeMap::new() };
        self.applications.insert(name, application);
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
            let message =
                format!("{name} has access to {}; withdraw that access first", short_list(&held));
            return Err(Refusal::Unsafe(message));
        }
        let grants = self.applications.remove(name).into_iter().flat_map(|gone| gone.grants);
        grants.filter_map(|(_, grant)| grant.key).for_each(|id| self.remove_key(&id, journal));
        journal.record_access(EventKind::Access, None, format!("deleted application {name}"));
        Ok(())
    }

    pub(super) fn withdraw(
        &mut self,
        fleet: &mut Fleet,
        name: &AppName,
        topic: &RouteName,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let Grant { declared_rate: promised, key, granted_at: granted, .. } =
            *self.grant(name.as_str(), topic.as_str())?;
        key.into_iter().for_each(|id| _ = self.drop_secrets(fleet, &id, |_| true, journal));
        self.mark_logins_stale(fleet, name, journal);
        fleet.edit_topic(topic, |topic| topic.rate = topic.rate.saturating_sub(promised));
        if let Some(grant) = self.grant_mut(name, topic) {
            *grant = Grant { key, granted_at: granted, ..Grant::default() };
        }
        let message = format!("withdrew the access of {name} to {topic}");
        journal.record_access(EventKind::Access, Some(topic), message);
        Ok(())
    }

    pub(super) fn set_limit(
        &mut self,
        fleet: &Fleet,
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
                LimitChange::Rate { rate, warn_only } => RateLimit { rate, warn_only, ..*limit },
                LimitChange::Stop(stopped) => RateLimit { stopped, ..*limit },
            };
            if std::mem::replace(limit, after) != after {
                if matches!(change, LimitChange::Stop(_)) {
                    fleet.mark_logins_stale(topic, journal);
                }
                let message = format!("{change} {name} on {topic}");
                journal.record_access(EventKind::Limit, Some(topic), message);
            }
        }
        Ok(())
    }

    pub(super) fn record_use(&mut self, grants: &[(AppName, RouteName)], journal: &mut Journal) {
        for (name, topic) in grants {
            if let Some(grant) = self.grant_mut(name, topic) {
                (grant.last_used, journal.has_changed) = (Some(journal.attribution.at), true);
            }
        }
    }
}

impl Applications {
    /// Removes the withdrawn grants and the keys of a topic that is being deleted. Refuses if any application still
    /// has access to the topic.
    pub(crate) fn remove_topic(
        &mut self,
        fleet: &Fleet,
        name: &RouteName,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let users = self
            .applications
            .iter()
            .filter(|(_, own)| own.grants.get(name).is_some_and(Grant::has_rights));
        let users: Vec<&AppName> = users.map(|(application, _)| application).collect();
        if !users.is_empty() {
            return Err(Refusal::Unsafe(format!(
                "{name} is granted to {}; withdraw that access first",
                short_list(&users)
            )));
        }
        let holders = self.applications.iter_mut();
        let held: Vec<_> = holders
            .filter_map(|(app, own)| Some((app.clone(), own.grants.remove(name)?)))
            .collect();
        for (application, grant) in held {
            grant.key.into_iter().for_each(|id| self.remove_key(&id, journal));
            self.mark_logins_stale(fleet, &application, journal);
        }
        fleet.mark_logins_stale(name, journal);

        Ok(())
    }
}
