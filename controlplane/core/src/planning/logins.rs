//! The users and permissions through which brokers enforce the grants themselves.
//!
//! Each secret of a key is a user on every pair that has a topic of the key's application. That
//! user may write to the granted exchanges and read the granted queues, and may declare nothing.

use std::collections::{BTreeMap, BTreeSet};

use base64::Engine;
use serde_json::{Value, json};
use tandem_names::is_own_vhost;

use crate::apps::{Application, Applications, KEY_PREFIX, KeyId};
use crate::base::{ClusterName, PairName};
use crate::fleet::Fleet;
use crate::objects::{Key, Kind, Objects, any_of, names_in};
use crate::state::State;
use crate::topology::Step;

/// The changes that give a cluster the users and permissions that it should have.
#[derive(Default)]
pub struct LoginPlan {
    /// The writes to the cluster. Revocations come first.
    pub steps: Vec<Step>,
    /// The users that have lost the right to publish for now. The write alone does not stop them,
    /// because a busy channel keeps the rights that it has used.
    pub stopped_users: BTreeSet<String>,
}

/// Whether the permission's pattern for `right` matches anything other than `names`.
fn allows_more_than(rights: &Value, right: &str, names: &[&str]) -> bool {
    let allowed = names_in(rights[right].as_str().unwrap_or_default());
    allowed.is_none_or(|allowed| allowed.iter().any(|name| !names.contains(&name.as_str())))
}

/// Plans the users and permissions of applications' keys.
pub struct LoginPlanner<'s> {
    fleet: &'s Fleet,
    apps: &'s Applications,
}

impl<'s> LoginPlanner<'s> {
    /// Creates a planner that reads `state`.
    pub fn new(state: &'s State) -> Self {
        Self { fleet: state.fleet(), apps: state.apps() }
    }

    /// Plans the changes for `cluster` of `pair`. `existing` holds the objects that the cluster has
    /// now.
    pub fn plan(&self, pair: &PairName, cluster: &ClusterName, existing: &Objects) -> LoginPlan {
        let (wanted, mut plan) = (self.wanted_logins(pair), LoginPlan::default());
        // A pass mirrors the permissions in the copy vhosts.
        let managed = || {
            existing
                .iter()
                .filter(|(key, _)| key.name.starts_with(KEY_PREFIX) && !is_own_vhost(&key.vhost))
        };
        let users =
            managed().filter(|(key, _)| key.kind == Kind::User && !wanted.contains_key(key));
        let mut users_to_delete: BTreeSet<&str> = users.map(|(key, _)| key.name.as_str()).collect();
        for (key, rights) in managed().filter(|(key, settings)| {
            key.kind == Kind::Permission && wanted.get(key) != Some(settings)
        }) {
            let grants = || self.application_of(&key.name).into_iter().flat_map(|app| &app.grants);
            let topics = |include_stopped: bool| -> Vec<&str> {
                let writable = grants().filter(|(_, grant)| {
                    grant.produces && (include_stopped || !grant.limit.stopped)
                });
                writable.map(|(topic, _)| topic.as_str()).collect()
            };
            let queues: Vec<&str> =
                grants().flat_map(|(_, grant)| &grant.queues).map(String::as_str).collect();
            // A broker keeps serving a consumer that has lost its right, but it closes every
            // connection of a deleted user. So the user is deleted and created again.
            if allows_more_than(rights, "write", &topics(true))
                || allows_more_than(rights, "read", &queues)
            {
                users_to_delete.insert(&key.name);
            } else if allows_more_than(rights, "write", &topics(false)) {
                plan.stopped_users.insert(key.name.clone());
            }
        }
        let stale = managed().map(|(key, _)| key).filter(|key| match key.kind {
            Kind::User => users_to_delete.contains(key.name.as_str()),
            _ => !users_to_delete.contains(key.name.as_str()) && !wanted.contains_key(key),
        });
        plan.steps.extend(stale.map(|key| Step::new(cluster, key, None, existing)));
        let changed = wanted.into_iter().filter(|(key, settings)| {
            users_to_delete.contains(key.name.as_str()) || existing.get(key) != Some(settings)
        });
        plan.steps.extend(changed.map(|(key, to)| Step::new(cluster, &key, Some(to), existing)));
        plan
    }

    /// Returns the users of every application that is stopped on a topic of `pair`, whatever the brokers
    /// hold. A leader may have written their permissions, and been deposed before it closed their
    /// connections. [`Self::plan`] then finds nothing left to do.
    pub fn all_stopped_users(&self, pair: &PairName) -> BTreeSet<String> {
        let is_on_pair = |topic| {
            self.fleet.routes().get(topic).is_some_and(|route| route.spec.pairs.contains_key(pair))
        };
        let stopped = self.apps.applications().values().filter(|application| {
            let mut grants = application.grants.iter();
            grants.any(|(topic, grant)| grant.produces && grant.limit.stopped && is_on_pair(topic))
        });
        let ids = stopped.flat_map(|it| it.grants.values()).filter_map(|grant| grant.key);
        let keys = ids.filter_map(|id| Some((id, self.apps.keys().get(&id)?)));
        keys.flat_map(|(id, key)| key.secrets.iter().map(move |secret| secret.user(&id))).collect()
    }

    /// Returns the application that a broker's user belongs to.
    fn application_of(&self, user: &str) -> Option<&Application> {
        let id = KeyId::from_hex(user.strip_prefix(KEY_PREFIX)?.split('.').next()?)?;
        self.apps.applications().get(&self.apps.keys().get(&id)?.application)
    }

    /// Returns the users and permissions that the clusters of `pair` should have.
    fn wanted_logins(&self, pair: &PairName) -> Objects {
        let mut wanted = Objects::new();
        for application in self.apps.applications().values() {
            let rights = self.rights(application, pair);
            let ids = application.grants.values().filter_map(|grant| grant.key);
            for id in ids.filter(|_| !rights.is_empty()) {
                for secret in self.apps.keys().get(&id).into_iter().flat_map(|key| &key.secrets) {
                    let (user, hash) =
                        (secret.user(&id), base64::prelude::BASE64_STANDARD.encode(secret.hash));
                    let algorithm = "rabbit_password_hashing_sha256";
                    let settings = json!({ "password_hash": hash, "hashing_algorithm": algorithm, "tags": "" });
                    wanted.insert(Key::new(Kind::User, "", &user), settings);
                    for (vhost, (write, read)) in &rights {
                        let settings = json!({ "configure": "^$", "write": any_of(write), "read": any_of(read) });
                        wanted.insert(Key::new(Kind::Permission, vhost, &user), settings);
                    }
                }
            }
        }
        wanted
    }

    /// Returns, for each vhost, the exchanges that `application` may write to on `pair` and the
    /// queues that it may read.
    fn rights<'a>(
        &'a self,
        application: &'a Application,
        pair: &PairName,
    ) -> BTreeMap<&'a str, (Vec<&'a str>, Vec<&'a str>)> {
        let mut rights: BTreeMap<&str, (Vec<&str>, Vec<&str>)> = BTreeMap::new();
        for (topic, grant) in application.grants.iter().filter(|(_, grant)| grant.has_rights()) {
            let route =
                self.fleet.routes().get(topic).filter(|route| route.spec.pairs.contains_key(pair));
            let Some(route) = route else { continue };
            let is_fenced = self.fleet.moves().get(topic).is_some_and(|moving| moving.fences(pair));
            let (write, read) = rights.entry(&route.spec.vhost).or_default();
            write.extend(
                (grant.produces && !grant.limit.stopped && !is_fenced).then_some(topic.as_str()),
            );
            read.extend(grant.queues.iter().map(String::as_str));
        }
        rights
    }
}
