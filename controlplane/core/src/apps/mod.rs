//! Applications: what each may publish and consume, how it asks for that, and its keys.
//!
//! ```text
//! request  ->  approve  ->  a topic is placed, and made by a move  ->  grants  ->  keys
//! ```

mod grants;
mod keys;
mod logins;
mod placement;
mod request;
mod shares;
mod topic;
mod wish;

use std::collections::{BTreeMap, BTreeSet};

pub use grants::{Application, Grant, Limit, LimitChange};
pub use keys::{AppKey, Issue, KEY_PREFIX, KeyId, Secret, SecretHash};
pub use logins::LoginPlan;
pub use placement::{Loads, Measured, Room, Suggestion};
pub use request::{Adoption, Approval, Decision, Request, Webhook};
pub use shares::{Claim, Shares};
pub(crate) use topic::split;
pub use topic::{Index, Topic};
pub use wish::{Binding, Wish};

use crate::command::Refusal;
use crate::event::{EventKind, Journal, Subject};
use crate::fleet::Sync;
use crate::names::{AppName, ClusterName, PairName, RouteName};
use crate::state::State;
use crate::time::{Revision, Timestamp};

/// All that is stored about applications. Their topics are among the routes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Apps {
    /// The applications.
    pub applications: BTreeMap<AppName, Application>,
    /// The requests that wait, and the latest that have been decided.
    pub requests: BTreeMap<u64, Request>,
    /// The id of the last request.
    pub last_request: u64,
    /// The keys, revoked ones too.
    pub keys: BTreeMap<KeyId, AppKey>,
    /// The ticket system, if there is one.
    pub webhook: Option<Webhook>,
    /// The ids of its latest callbacks, so that none is taken twice.
    pub callbacks: BTreeMap<String, Timestamp>,
    /// When the users and permissions that each pair should have last changed.
    pub logins_changed: BTreeMap<PairName, Revision>,
    /// The revision up to which each cluster is known to have them.
    pub logins_settled: BTreeMap<ClusterName, Revision>,
    /// The pairs on which nothing more is placed.
    pub closed: BTreeSet<PairName>,
    /// It follows from the routes, and is not stored.
    pub index: Index,
}

/// A change to [`Apps`].
#[derive(Clone, Debug, PartialEq)]
pub enum AppOrder {
    /// Creates an application with that owner.
    Create(AppName, String),
    /// Removes one that has no access.
    Delete(AppName),
    /// Asks for access.
    Ask(Wish),
    /// Grants a request.
    Approve(Approval),
    /// Refuses the request with that id.
    Reject(u64),
    /// Takes an application's access to a topic away, and revokes its key.
    Withdraw(AppName, RouteName),
    /// Sets or removes the ticket system.
    SetWebhook(Option<Webhook>),
    /// The ticket system has taken the request with that id.
    Notified(u64),
    /// Uses up a callback's id.
    Callback(String),
    /// Issues or rotates a key.
    Issue(Issue),
    /// Revokes a key.
    Revoke(AppName, RouteName),
    /// Drops the secrets whose overlap is over.
    Expire(Vec<KeyId>),
    /// A cluster has the users and permissions of that revision.
    Settled(ClusterName, Revision),
    /// Changes an application's limit on one topic, or on all.
    Limit(AppName, Option<RouteName>, LimitChange),
    /// These grants have been in use.
    Used(Vec<(AppName, RouteName)>),
}

impl Journal {
    fn record_access(&mut self, kind: EventKind, topic: Option<&RouteName>, message: String) {
        self.record_order(kind, Subject { route: topic.cloned(), ..Subject::default() }, message);
    }
}

impl State {
    pub(crate) fn change_apps(
        &mut self,
        order: AppOrder,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        match order {
            AppOrder::Create(name, owner) => self.create_application(name, owner, journal)?,
            AppOrder::Delete(name) => self.delete_application(&name, journal)?,
            AppOrder::Ask(wish) => self.ask(wish, journal)?,
            AppOrder::Approve(approval) => self.approve(approval, journal)?,
            AppOrder::Reject(id) => self.reject(id, journal)?,
            AppOrder::Withdraw(name, topic) => self.withdraw(&name, &topic, journal)?,
            AppOrder::SetWebhook(webhook) => self.set_webhook(webhook, journal),
            AppOrder::Notified(id) => self.notified(id, journal),
            AppOrder::Callback(id) => self.take_callback(id, journal)?,
            AppOrder::Issue(issue) => self.issue_key(issue, journal)?,
            AppOrder::Revoke(name, topic) => self.revoke_key(&name, &topic, journal)?,
            AppOrder::Expire(keys) => keys.iter().for_each(|id| self.expire(id, journal)),
            AppOrder::Settled(cluster, as_of) => self.settle_logins(cluster, as_of, journal),
            AppOrder::Limit(name, topic, change) => {
                self.set_limit(&name, topic.as_ref(), change, journal)?
            }
            AppOrder::Used(grants) => self.note_use(&grants, journal),
        }
        Ok(())
    }

    /// The revisions of a backup are those of another log.
    pub(crate) fn renumber_apps(&mut self, revision: Revision) {
        let apps = &mut self.apps;
        apps.requests.values_mut().for_each(|request| request.revision = 0);
        apps.keys.values_mut().for_each(|key| key.changed = revision);
        // The brokers may have the users of keys that the backup has never heard of.
        let managed = self.pairs.values().filter(|pair| pair.spec.sync == Sync::Full);
        apps.logins_changed.extend(managed.map(|pair| (pair.spec.name.clone(), revision)));
        apps.logins_changed.values_mut().for_each(|changed| *changed = revision);
        apps.logins_settled.clear();
        self.moves.values_mut().for_each(|moving| moving.since = revision);
    }
}
