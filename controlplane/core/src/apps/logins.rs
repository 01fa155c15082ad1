//! The users and permissions through which brokers enforce the grants themselves.
//!
//! Each secret is a user on every pair that has a topic of its application. It may write those
//! exchanges and read those queues, and may declare nothing.

use std::collections::{BTreeMap, BTreeSet};

use base64::Engine;
use serde_json::{Value, json};

use super::{AppKey, Application, KEY_PREFIX};
use crate::event::Journal;
use crate::names::{AppName, ClusterName, PairName, RouteName};
use crate::state::State;
use crate::time::Revision;
use crate::topology::{Key, Kind, Objects, Step, any_of};

/// What makes `cluster`, which holds `held`, have the `wanted` users and permissions and no other
/// of Tandem's keys. Revocations come first.
pub fn login_steps(cluster: &ClusterName, wanted: &Objects, held: &Objects) -> Vec<Step> {
    let is_stale = |key: &&Key| {
        // A user's permissions go with it.
        let goes_with_user =
            key.kind != Kind::User && !wanted.contains_key(&Key::new(Kind::User, "", &key.name));
        key.name.starts_with(KEY_PREFIX) && !wanted.contains_key(key) && !goes_with_user
    };
    let stale = held.keys().filter(is_stale).map(|key| Step::new(cluster, key, None, held));
    let changed = wanted.iter().filter(|(key, settings)| held.get(key) != Some(settings));
    let changed = changed.map(|(key, to)| Step::new(cluster, key, Some(to.clone()), held));
    stale.chain(changed).collect()
}

/// Whether `step` takes a right away from a user who stays. A broker goes on serving that user's
/// consumers, and its channels keep the rights that they have used.
pub fn narrowed(step: &Step, held: &Objects) -> bool {
    let Some(before) = held.get(&step.key).filter(|_| step.key.kind == Kind::Permission) else {
        return false;
    };
    let names = |rights: Option<&Value>, right: &str| -> BTreeSet<String> {
        let pattern = rights.and_then(|rights| rights[right].as_str()).unwrap_or_default();
        pattern.split('|').filter(|name| !["", "^$"].contains(name)).map(str::to_owned).collect()
    };
    ["write", "read"]
        .iter()
        .any(|right| !names(Some(before), right).is_subset(&names(step.settings.as_ref(), right)))
}

impl State {
    /// The users and permissions that the clusters of `pair` should have.
    pub fn logins(&self, pair: &PairName) -> Objects {
        let mut wanted = Objects::new();
        for application in self.apps.applications.values() {
            let rights = self.rights(application, pair);
            let ids = application.grants.values().filter_map(|grant| grant.key);
            for id in ids.filter(|_| !rights.is_empty()) {
                for secret in self.apps.keys.get(&id).into_iter().flat_map(|key| &key.secrets) {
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

    /// By vhost, the exchanges that it may write on `pair`, and the queues that it may read.
    fn rights<'a>(
        &'a self,
        application: &'a Application,
        pair: &PairName,
    ) -> BTreeMap<&'a str, (Vec<&'a str>, Vec<&'a str>)> {
        let mut rights: BTreeMap<&str, (Vec<&str>, Vec<&str>)> = BTreeMap::new();
        for (topic, grant) in application.grants.iter().filter(|(_, grant)| grant.has_rights()) {
            let route = self.routes.get(topic).filter(|route| route.spec.pairs.contains_key(pair));
            let Some(route) = route else { continue };
            let is_fenced = self.moves.get(topic).is_some_and(|moving| moving.fences(pair));
            let (write, read) = rights.entry(&route.spec.vhost).or_default();
            write.extend((grant.produces && !is_fenced).then_some(topic.as_str()));
            read.extend(grant.queues.iter().map(String::as_str));
        }
        rights
    }

    /// The pairs that have a topic of that application.
    pub fn pairs_of(&self, application: &AppName) -> BTreeSet<&PairName> {
        let grants = self.apps.applications.get(application).into_iter().flat_map(|a| &a.grants);
        let routes = grants.filter_map(|(topic, _)| self.routes.get(topic));
        routes.flat_map(|route| route.spec.pairs.keys()).collect()
    }

    pub(super) fn touch_logins_of(&mut self, application: &AppName, revision: Revision) {
        let pairs: Vec<PairName> = self.pairs_of(application).into_iter().cloned().collect();
        self.apps.logins_changed.extend(pairs.into_iter().map(|pair| (pair, revision)));
    }

    /// Who may do what with `route` is about to change, or has.
    pub(crate) fn touch_logins_on(&mut self, route: &RouteName, revision: Revision) {
        let route = self.routes.get(route).filter(|route| route.topic.is_some());
        let pairs = route.into_iter().flat_map(|route| route.spec.pairs.keys());
        self.apps.logins_changed.extend(pairs.map(|pair| (pair.clone(), revision)));
    }

    /// The clusters of `pairs` that may lack a change of users or permissions up to `revision`.
    pub fn unsettled<'a>(
        &self,
        pairs: impl IntoIterator<Item = &'a PairName>,
        revision: Revision,
    ) -> Vec<ClusterName> {
        let mut unsettled = Vec::new();
        for pair in pairs.into_iter().filter_map(|pair| self.pairs.get(pair)) {
            let changed = self.apps.logins_changed.get(&pair.spec.name).copied();
            let needed = changed.unwrap_or_default().min(revision);
            let settled =
                |name: &ClusterName| self.apps.logins_settled.get(name).map_or(0, |at| *at);
            unsettled
                .extend(pair.spec.clusters.iter().filter(|name| settled(name) < needed).cloned());
        }
        unsettled
    }

    /// The clusters on which the last change to `key` may not be in force yet.
    pub fn pending_on(&self, key: &AppKey) -> Vec<ClusterName> {
        self.unsettled(self.pairs_of(&key.application), key.changed)
    }

    pub(super) fn settle_logins(
        &mut self,
        cluster: ClusterName,
        as_of: Revision,
        journal: &mut Journal,
    ) {
        if self.clusters.contains_key(&cluster) {
            let settled = self.apps.logins_settled.entry(cluster).or_default();
            (*settled, journal.changed) = (as_of.max(*settled), as_of > *settled);
        }
    }
}
