//! Tracks which clusters have the users and permissions that the grants require.

use std::collections::BTreeSet;

use super::Applications;
use super::access_spec::AccessSpec;
use super::keys::AppKey;
use crate::base::{AppName, ClusterName, PairName, Refusal, Revision, RouteName};
use crate::fleet::Fleet;
use crate::history::Journal;
use crate::objects::{PATTERN_BYTES, any_of};
use crate::spec::ObjectKind;

impl Applications {
    /// Refuses `access` if it would make a permission pattern too long for RabbitMQ. A user has one permission for
    /// each vhost, so a long pattern cannot be split.
    pub(crate) fn check_permission_lengths(
        &self,
        fleet: &Fleet,
        access: &AccessSpec,
    ) -> Result<(), Refusal> {
        let (spec, topic) = self.draft(fleet, access)?;
        let is_in_vhost = |name: &RouteName| {
            fleet.routes().get(name).is_some_and(|it| it.spec.vhost == spec.vhost)
        };
        for name in access.applications() {
            let grants = self.application(name.as_str())?.grants.iter();
            let grants = grants.filter(|(topic, _)| is_in_vhost(topic));
            let written =
                grants.clone().filter(|(_, grant)| grant.produces).map(|(topic, _)| topic);
            let read = grants.flat_map(|(_, grant)| &grant.queues);
            let queues = if access.queues.is_empty() { &topic.queues } else { &access.queues };
            let patterns: [(bool, &str, Vec<&str>); 2] = [
                (
                    access.producers.contains(name),
                    "topics",
                    written.chain([&access.topic]).map(RouteName::as_str).collect(),
                ),
                (
                    access.consumers.contains(name),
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

    /// Returns the pairs that carry any of the application's topics.
    pub fn pairs_of<'a>(&self, fleet: &'a Fleet, application: &AppName) -> BTreeSet<&'a PairName> {
        let grants = self.applications.get(application).into_iter().flat_map(|a| &a.grants);
        let routes = grants.filter_map(|(topic, _)| fleet.routes().get(topic));
        routes.flat_map(|route| route.spec.pairs.keys()).collect()
    }

    /// Returns the clusters of `pairs` that may still lack a change to users or permissions made at or before
    /// `revision`.
    pub fn unsynced_clusters<'a>(
        &self,
        fleet: &Fleet,
        pairs: impl IntoIterator<Item = &'a PairName>,
        revision: Revision,
    ) -> Vec<ClusterName> {
        let mut unsynced = Vec::new();
        for pair in pairs.into_iter().filter_map(|pair| fleet.pairs().get(pair)) {
            let changed = self.logins_changed.get(&pair.spec.name).copied();
            let needed = changed.unwrap_or_default().min(revision);
            let synced = |name: &ClusterName| self.logins_synced_at(name);
            unsynced
                .extend(pair.spec.clusters.iter().filter(|name| synced(name) < needed).cloned());
        }
        unsynced
    }

    /// Returns the revision whose users and permissions `cluster` is known to have.
    pub fn logins_synced_at(&self, cluster: &ClusterName) -> Revision {
        self.logins_synced.get(cluster).copied().unwrap_or_default()
    }

    /// Returns the clusters on which the last change to `key` may not have taken effect yet.
    pub fn pending_clusters(&self, fleet: &Fleet, key: &AppKey) -> Vec<ClusterName> {
        self.unsynced_clusters(fleet, self.pairs_of(fleet, &key.application), key.changed)
    }

    pub(super) fn mark_logins_synced(
        &mut self,
        fleet: &Fleet,
        cluster: ClusterName,
        as_of: Revision,
        journal: &mut Journal,
    ) {
        if fleet.clusters().contains_key(&cluster) {
            let synced = self.logins_synced.entry(cluster).or_default();
            (*synced, journal.has_changed) = (as_of.max(*synced), as_of > *synced);
        }
    }
}

impl Applications {
    /// Notes that the users of an application's keys must change, on each pair that has one of its topics.
    pub(super) fn mark_logins_stale(
        &self,
        fleet: &Fleet,
        application: &AppName,
        journal: &mut Journal,
    ) {
        journal.stale_logins.extend(self.pairs_of(fleet, application).into_iter().cloned());
    }

    /// Records that the users or permissions required on `pairs` changed at `revision`.
    pub(crate) fn mark_logins_changed(&mut self, pairs: BTreeSet<PairName>, revision: Revision) {
        self.logins_changed.extend(pairs.into_iter().map(|pair| (pair, revision)));
    }

    /// Forgets a pair or a cluster that has been removed from the fleet.
    pub(crate) fn remove(&mut self, kind: ObjectKind, name: &str) {
        match kind {
            ObjectKind::Pair => _ = self.logins_changed.remove(name),
            ObjectKind::Cluster => _ = self.logins_synced.remove(name),
            ObjectKind::Route | ObjectKind::Site => {}
        }
    }
}
