//! Applications, with their access requests, grants and keys.
//!
//! An application gets access to a topic in these steps:
//!
//! ```text
//! request  ->  approval  ->  the topic is placed on a pair, and a move creates it  ->  grants  ->  keys
//! ```

mod access_spec;
mod effects;
mod grants;
mod keys;
mod logins;
mod request;

use std::collections::BTreeMap;

use crate::base::{
    AppName, ClusterName, PairName, Refusal, Revision, RouteName, Timestamp, limits,
};
use crate::fleet::Fleet;
use crate::history::{EventKind, Journal, Subject};
use crate::spec::Sync;
pub use access_spec::AccessSpec;
pub use grants::{Application, Grant, LimitChange, RateLimit};
pub use keys::{AppKey, IssueKey, KeyId, Secret, SecretHash};
pub use request::{AccessRequest, Adoption, Approval, Decision, Webhook};
pub use tandem_names::KEY_PREFIX;

/// The fields of [`Applications`], as a snapshot stores them.
#[derive(Debug, Default)]
pub struct StoredApplications {
    /// The applications, by name.
    pub applications: BTreeMap<AppName, Application>,
    /// The pending requests and the most recently decided ones, by id.
    pub requests: BTreeMap<u64, AccessRequest>,
    /// The id of the newest request.
    pub last_request_id: u64,
    /// The keys, including revoked ones.
    pub keys: BTreeMap<KeyId, AppKey>,
    /// The ticket system's webhook, if one is set.
    pub webhook: Option<Webhook>,
    /// The ids of the ticket system's recent callbacks, kept so that none is accepted twice.
    pub callbacks: BTreeMap<String, Timestamp>,
    /// For each pair, the revision at which its required users and permissions last changed.
    pub logins_changed: BTreeMap<PairName, Revision>,
    /// For each cluster, the revision up to which its users and permissions are known to be in place.
    pub logins_synced: BTreeMap<ClusterName, Revision>,
}

/// The applications, with their requests, grants and keys. Their topics are routes of the fleet.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Applications {
    applications: BTreeMap<AppName, Application>,
    requests: BTreeMap<u64, AccessRequest>,
    last_request_id: u64,
    keys: BTreeMap<KeyId, AppKey>,
    webhook: Option<Webhook>,
    callbacks: BTreeMap<String, Timestamp>,
    logins_changed: BTreeMap<PairName, Revision>,
    logins_synced: BTreeMap<ClusterName, Revision>,
}

impl From<StoredApplications> for Applications {
    fn from(stored: StoredApplications) -> Self {
        let StoredApplications {
            applications,
            requests,
            last_request_id,
            keys,
            webhook,
            callbacks,
            logins_changed,
            logins_synced,
        } = stored;
        Self {
            applications,
            requests,
            last_request_id,
            keys,
            webhook,
            callbacks,
            logins_changed,
            logins_synced,
        }
    }
}

/// A change to [`Applications`].
#[derive(Clone, Debug, PartialEq)]
pub enum AppCommand {
    /// Creates an application with the given name and owner.
    Create(AppName, String),
    /// Deletes an application that has no access left.
    Delete(AppName),
    /// Creates an access request.
    RequestAccess(AccessSpec),
    /// Approves a request.
    Approve(Approval),
    /// Rejects the request with this id.
    Reject(u64),
    /// Withdraws an application's access to a topic, and revokes its key.
    Withdraw(AppName, RouteName),
    /// Sets or removes the ticket system's webhook.
    SetWebhook(Option<Webhook>),
    /// Records that the ticket system has received the request with this id.
    MarkNotified(u64),
    /// Records a callback's id, and refuses an id that was already used.
    RecordCallback(String),
    /// Issues or rotates a key.
    IssueKey(IssueKey),
    /// Revokes a key.
    RevokeKey(AppName, RouteName),
    /// Revokes every key of an application.
    RevokeKeys(AppName),
    /// Records that edges have accepted these keys.
    RecordKeyUse(Vec<KeyId>),
    /// Removes the expired secrets of these keys.
    ExpireSecrets(Vec<KeyId>),
    /// Records that a cluster has the users and permissions required at this revision.
    MarkLoginsSynced(ClusterName, Revision),
    /// Changes an application's rate limit on one topic, or on all its topics.
    SetLimit(AppName, Option<RouteName>, LimitChange),
    /// Records that these grants have been used.
    RecordUse(Vec<(AppName, RouteName)>),
}

impl Journal {
    fn record_access(&mut self, kind: EventKind, topic: Option<&RouteName>, message: String) {
        self.record_with_note(
            kind,
            Subject { route: topic.cloned(), ..Subject::default() },
            message,
        );
    }
}

impl Applications {
    /// Returns the applications, by name.
    pub fn applications(&self) -> &BTreeMap<AppName, Application> {
        &self.applications
    }

    /// Returns the pending requests and the most recently decided ones, by id.
    pub fn requests(&self) -> &BTreeMap<u64, AccessRequest> {
        &self.requests
    }

    /// Returns the id of the newest request.
    pub fn last_request_id(&self) -> u64 {
        self.last_request_id
    }

    /// Returns the keys, including revoked ones.
    pub fn keys(&self) -> &BTreeMap<KeyId, AppKey> {
        &self.keys
    }

    /// Returns the ticket system's webhook, if one is set.
    pub fn webhook(&self) -> Option<&Webhook> {
        self.webhook.as_ref()
    }

    pub(crate) fn sealed_mut(&mut self) -> impl Iterator<Item = &mut crate::spec::Sealed> {
        self.webhook.iter_mut().flat_map(|it| [&mut it.sealed_url, &mut it.secret])
    }

    /// Returns the ids of the ticket system's recent callbacks, kept so that none is accepted twice.
    pub fn callbacks(&self) -> &BTreeMap<String, Timestamp> {
        &self.callbacks
    }

    /// Returns, for each pair, the revision at which its required users and permissions last changed.
    pub fn logins_changed(&self) -> &BTreeMap<PairName, Revision> {
        &self.logins_changed
    }

    /// Returns, for each cluster, the revision up to which its users and permissions are known to be in place.
    pub fn logins_synced(&self) -> &BTreeMap<ClusterName, Revision> {
        &self.logins_synced
    }

    /// Prepares a backup's applications to be restored with `fleet`. The backup's revisions belong to another log,
    /// so they are replaced.
    pub(crate) fn rebase(&mut self, fleet: &Fleet, revision: Revision) {
        self.requests.values_mut().for_each(|request| request.revision = 0);
        self.keys.values_mut().for_each(|key| key.changed = revision);
        // The brokers may have users for keys that were issued after the backup.
        let managed = fleet.pairs().values().filter(|pair| pair.spec.sync == Sync::Full);
        self.logins_changed.extend(managed.map(|pair| (pair.spec.name.clone(), revision)));
        self.logins_changed.values_mut().for_each(|changed| *changed = revision);
        self.logins_synced.clear();
    }

    /// Panics if the applications are in a state that no command should lead to.
    pub(crate) fn check_invariants(&self, fleet: &Fleet) {
        for (name, application) in &self.applications {
            for (topic, grant) in &application.grants {
                let route = fleet.routes().get(topic).and_then(|route| route.topic.as_ref());
                let queues =
                    &route.unwrap_or_else(|| panic!("{name} has a grant for no topic")).queues;
                assert!(
                    grant.queues.iter().all(|it| queues.contains(it)),
                    "{name} reads outside {topic}"
                );
                assert!(
                    grant.key.is_none_or(|id| self.keys.contains_key(&id)),
                    "{name} has lost a key"
                );
            }
        }
        for (id, key) in &self.keys {
            let grant =
                self.applications.get(&key.application).and_then(|it| it.grants.get(&key.topic));
            assert!(grant.is_some_and(|grant| grant.key == Some(*id)), "{id} belongs to no grant");
            assert!(
                key.secrets.is_empty() || grant.is_some_and(Grant::has_rights),
                "{id} outlives its grant"
            );
            assert!(key.secrets.len() <= limits::SECRETS);
        }
        assert!(self.requests.keys().all(|id| *id <= self.last_request_id));
    }

    pub(crate) fn apply(
        &mut self,
        fleet: &mut Fleet,
        command: AppCommand,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        match command {
            AppCommand::Create(name, owner) => self.create_application(name, owner, journal)?,
            AppCommand::Delete(name) => self.delete_application(&name, journal)?,
            AppCommand::RequestAccess(access) => self.create_request(fleet, access, journal)?,
            AppCommand::Approve(approval) => self.approve(fleet, approval, journal)?,
            AppCommand::Reject(id) => self.reject(id, journal)?,
            AppCommand::Withdraw(name, topic) => self.withdraw(fleet, &name, &topic, journal)?,
            AppCommand::SetWebhook(webhook) => self.set_webhook(webhook, journal),
            AppCommand::MarkNotified(id) => self.mark_notified(id, journal),
            AppCommand::RecordCallback(id) => self.record_callback(id, journal)?,
            AppCommand::IssueKey(issue) => self.issue_key(fleet, issue, journal)?,
            AppCommand::RevokeKey(name, topic) => self.revoke_key(fleet, &name, &topic, journal)?,
            AppCommand::RevokeKeys(name) => self.revoke_keys(fleet, &name, journal)?,
            AppCommand::RecordKeyUse(keys) => self.record_key_use(&keys, journal),
            AppCommand::ExpireSecrets(keys) => {
                keys.iter().for_each(|id| self.expire_secrets(fleet, id, journal))
            }
            AppCommand::MarkLoginsSynced(cluster, as_of) => {
                self.mark_logins_synced(fleet, cluster, as_of, journal)
            }
            AppCommand::SetLimit(name, topic, change) => {
                self.set_limit(fleet, &name, topic.as_ref(), change, journal)?
            }
            AppCommand::RecordUse(grants) => self.record_use(&grants, journal),
        }
        Ok(())
    }
}
