//! The users and permissions through which brokers enforce the grants themselves.
//!
//! Each secret is a user on every pair that has a topic of its application. It may write those
//! exchanges and read those queues, and may declare nothing.

use std::collections::{BTreeMap, BTreeSet};

use base64::Engine;
use serde_json::{Value, json};

use super::{AppKey, Application, KEY_PREFIX, KeyId, Wish};
use crate::command::Refusal;
use crate::event::Journal;
use crate::names::{AppName, ClusterName, PairName, RouteName};
use crate::state::State;
use crate::time::Revision;
use crate::topology::{Key, Kind, Objects, PATTERN_BYTES, Step, any_of, names_in};

/// What makes a cluster have the users and permissions that it should.
#[derive(Default)]
pub struct LoginPlan {
    /// The writes. Revocations come first.
    pub steps: Vec<Step>,
    /// The users that may no longer publish, for now. A busy channel keeps the rights that it has used.
    pub stopped: BTreeSet<String>,
}

/// Whether the pattern for `right` reaches more than `names`.
fn exceeds(rights: &Value, right: &str, names: &[&str]) -> bool {
    let held = names_in(rights[right].as_str().unwrap_or_default());
    held.is_none_or(|held| held.iter().any(|name| !names.contains(&name.as_str())))
}

impl State {
    /// For `cluster` of `pair`, which holds `held`.
    pub fn login_plan(&self, pair: &PairName, cluster: &ClusterName, held: &Objects) -> LoginPlan {
        let (wanted, mut plan) = (self.logins(pair), LoginPlan::default());
        let own = || held.iter().filter(|(key, _)| key.name.starts_with(KEY_PREFIX));
        let users = own().filter(|(key, _)| key.kind == Kind::User && !wanted.contains_key(key));
        let mut gone: BTreeSet<&str> = users.map(|(key, _)| key.name.as_str()).collect();
        for (key, rights) in
            own().filter(|(key, it)| key.kind == Kind::Permission && wanted.get(key) != Some(it))
        {
            let grants = || self.holder(&key.name).into_iter().flat_map(|it| &it.grants);
            let topics = |stopped_too: bool| -> Vec<&str> {
                let open =
                    grants().filter(|(_, it)| it.produces && (stopped_too || !it.limit.stopped));
                open.map(|(topic, _)| topic.as_str()).collect()
            };
            let queues: Vec<&str> =
                grants().flat_map(|(_, it)| &it.queues).map(String::as_str).collect();
            // A broker goes on serving a consumer that has lost its right, but closes every
            // connection of a user that is deleted. So that one is deleted, and made again.
            if exceeds(rights, "write", &topics(true)) || exceeds(rights, "read", &queues) {
                gone.insert(&key.name);
            } else if exceeds(rights, "write", &topics(false)) {
                plan.stopped.insert(key.name.clone());
            }
        }
        let stale = own().map(|(key, _)| key).filter(|key| match key.kind {
            Kind::User => gone.contains(key.name.as_str()),
            _ => !gone.contains(key.name.as_str()) && !wanted.contains_key(key),
        });
        plan.steps.extend(stale.map(|key| Step::new(cluster, key, None, held)));
        let changed = wanted
            .into_iter()
            .filter(|(key, it)| gone.contains(key.name.as_str()) || held.get(key) != Some(it));
        plan.steps.extend(changed.map(|(key, to)| Step::new(cluster, &key, Some(to), held)));
        plan
    }

    /// The application that a broker's user is of.
    fn holder(&self, user: &str) -> Option<&Application> {
        let id = KeyId::from_hex(user.strip_prefix(KEY_PREFIX)?.split('.').next()?)?;
        self.apps.applications.get(&self.apps.keys.get(&id)?.application)
    }

    /// The users and permissions that the clusters of `pair` should have.
    fn logins(&self, pair: &PairName) -> Objects {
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
            write.extend(
                (grant.produces && !grant.limit.stopped && !is_fenced).then_some(topic.as_str()),
            );
            read.extend(grant.queues.iter().map(String::as_str));
        }
        rights
    }

    /// Refuses `wish` if a permission that it adds to would be too long for a broker. A user has one
    /// for each vhost, which cannot be split.
    pub(crate) fn check_patterns(&self, wish: &Wish) -> Result<(), Refusal> {
        let (spec, topic) = self.draft(wish)?;
        let is_in_vhost =
            |name: &RouteName| self.routes.get(name).is_some_and(|it| it.spec.vhost == spec.vhost);
        for name in wish.applications() {
            let grants = self.application(name.as_str())?.grants.iter();
            let grants = grants.filter(|(topic, _)| is_in_vhost(topic));
            let written =
                grants.clone().filter(|(_, grant)| grant.produces).map(|(topic, _)| topic);
            let read = grants.flat_map(|(_, grant)| &grant.queues);
            let queues = if wish.queues.is_empty() { &topic.queues } else { &wish.queues };
            let patterns: [(bool, &str, Vec<&str>); 2] = [
                (
                    wish.producers.contains(name),
                    "topics",
                    written.chain([&wish.topic]).map(RouteName::as_str).collect(),
                ),
                (
                    wish.consumers.contains(name),
                    "queues",
                    read.chain(queues).map(String::as_str).collect(),
                ),
            ];
            for (_, what, names) in patterns.iter().filter(|(grows, ..)| *grows) {
                let bytes = any_of(names).len();
                if bytes > PATTERN_BYTES {
                    return Err(Refusal::Unsafe(format!(
                        "the names of {name}'s {what} in the vhost {:?} would need a permission of {bytes} bytes, and RabbitMQ accepts {PATTERN_BYTES}; use another application or vhost",
                        spec.vhost
                    )));
                }
            }
        }
        Ok(())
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
