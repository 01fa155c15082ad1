//! Gives every server of a RocketMQ pair the same users and ACLs, since any of them may get a client's traffic.
//!
//! The sync only creates them. It must not bring back what an operator has revoked, so each cluster's registry
//! records which objects all its servers have had, and which servers have had them all. An object that such a server
//! lacks was deleted, and is copied nowhere. That is recorded too, since the server may change its address, and a slave
//! that was away may come back with the object.

use std::collections::{BTreeMap, BTreeSet};

use super::rocketmq_sync::{BrokerWrites, RocketmqSyncPlan};
use crate::base::BrokerName;
use crate::fleet::{Cluster, FindingKind};
use crate::health::BrokerState;
use crate::scaling::{AccessControl, AccessControls, AccessDefinition, AccessObject, BrokerStage};

/// The prefix of this module's entries among a registry's known objects.
pub(super) const ACCESS_PREFIX: &str = "access ";

/// Starts the entry of an object that was deleted from one server, and that another still has.
const DELETED_PREFIX: &str = "access deleted ";
/// Starts the entry of an object that was deleted from every server that was listed.
const GONE_PREFIX: &str = "access gone ";
/// The most entries of that kind in one registry.
const MAX_GONE: usize = 10_000;

fn object_entry(object: &AccessObject) -> String {
    format!("{ACCESS_PREFIX}{object}")
}

fn server_entry(address: &str) -> String {
    format!("{ACCESS_PREFIX}on {address}")
}

/// One cluster, with what was read from its servers.
pub(super) struct ClusterAccess<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) servers: &'a AccessControls,
    /// Whether the cluster has come back without its data, so that what it lacks was not deleted.
    pub(super) is_wiped: bool,
}

impl<'a> ClusterAccess<'a> {
    /// Returns the servers that have answered. A broker that is not in service yet is left to `broker add`.
    fn readable(&self) -> impl Iterator<Item = (&'a BrokerName, &'a String, &'a AccessControl)> {
        self.servers.iter().filter_map(|((broker, address), access)| {
            let stage = self.cluster.registry.brokers().get(broker)?.stage;
            let is_new = matches!(stage, BrokerStage::Closed | BrokerStage::Copying);
            Some((broker, address, access.as_ref().ok().filter(|_| !is_new)?))
        })
    }

    /// Returns the masters' objects. A slave's do not count: it may have been away when one was revoked.
    fn objects(&self) -> impl Iterator<Item = (&'a AccessObject, &'a AccessDefinition)> {
        let brokers = self.cluster.registry.brokers();
        let masters =
            self.readable().filter(|(name, address, _)| brokers[*name].master == **address);
        masters.flat_map(|(.., access)| &access.objects)
    }

    fn knows(&self, entry: &str) -> bool {
        !self.is_wiped && self.cluster.registry.known_objects().contains(entry)
    }

    fn has_deleted(&self, object: &AccessObject) -> bool {
        let mut lacking = self.readable().filter(|(.., access)| access.lacks(object)).peekable();
        if self.knows(&format!("{DELETED_PREFIX}{object}")) {
            return lacking.peek().is_some() || self.servers.values().any(Result::is_err);
        }
        self.knows(&object_entry(object))
            && lacking.any(|(_, address, _)| self.knows(&server_entry(address)))
    }

    /// Whether `object` is on a server that was in step with the others, and so has not merely missed its deletion.
    fn has_created(&self, object: &AccessObject) -> bool {
        self.readable().any(|(_, address, access)| {
            access.objects.contains_key(object) && self.knows(&server_entry(address))
        })
    }

    /// Returns the entries of deleted objects that the registry should have now. `existing` names what any server has.
    fn deletion_entries(
        &self,
        deleted: &[&AccessObject],
        existing: &BTreeSet<String>,
        all_answered: bool,
    ) -> BTreeSet<String> {
        let known = self.cluster.registry.known_objects().iter().filter(|_| !self.is_wiped);
        let mut entries = BTreeSet::new();
        for entry in known.filter(|entry| !entry.starts_with(&server_entry(""))) {
            let prefixes = [DELETED_PREFIX, GONE_PREFIX, ACCESS_PREFIX];
            let Some(object) = prefixes.iter().find_map(|it| entry.strip_prefix(it)) else {
                continue;
            };
            if !existing.contains(object) && entries.len() < MAX_GONE {
                entries.extend(match all_answered {
                    true => Some(format!("{GONE_PREFIX}{object}")),
                    false => Some(entry.clone()),
                });
            }
        }
        entries.extend(deleted.iter().map(|object| {
            let gone = format!("{GONE_PREFIX}{object}");
            if self.knows(&gone) { gone } else { format!("{DELETED_PREFIX}{object}") }
        }));
        entries
    }

    /// Returns the entries that the registry should have now. `wanted` is what every server should have, and `revoked`
    /// what none should.
    fn entries(
        &self,
        wanted: &BTreeMap<&AccessObject, &AccessDefinition>,
        revoked: &BTreeSet<&AccessObject>,
    ) -> BTreeSet<String> {
        let own: BTreeSet<&AccessObject> = self.objects().map(|(object, _)| object).collect();
        let everywhere =
            own.into_iter().filter(|object| self.readable().all(|(.., it)| !it.lacks(object)));
        let mut entries: BTreeSet<String> = everywhere.map(object_entry).collect();
        let has_news = entries.iter().any(|entry| !self.knows(entry));
        let existing = wanted.keys().chain(revoked).map(|object| object_entry(object));
        entries.extend(existing.filter(|entry| self.knows(entry)));
        let mut filled = Vec::new();
        for ((_, address), access) in self.servers {
            let entry = server_entry(address);
            let is_filled = match access {
                Ok(access) if !access.checks_users => false,
                Ok(access) => {
                    let is_due = |object: &&&AccessObject| entries.contains(&object_entry(object));
                    self.knows(&entry)
                        || wanted.keys().filter(is_due).all(|it| !access.lacks(it))
                            && !revoked.iter().any(|it| access.objects.contains_key(it))
                }
                // What the others got while this server was away must still be copied to it.
                Err(_) => self.knows(&entry) && !has_news,
            };
            filled.extend(is_filled.then_some(entry));
        }
        entries.extend(filled);
        entries
    }
}

impl RocketmqSyncPlan {
    /// Adds the writes, findings and commands for the users and ACLs of `clusters`.
    pub(super) fn plan_access(&mut self, clusters: &[ClusterAccess<'_>]) {
        let (mut wanted, mut differing) = (BTreeMap::new(), BTreeSet::new());
        for (object, definition) in clusters.iter().flat_map(ClusterAccess::objects) {
            wanted.entry(object).or_insert(definition);
        }
        for (.., access) in clusters.iter().flat_map(ClusterAccess::readable) {
            let is_unlike = |(object, own): &(&AccessObject, &AccessDefinition)| {
                wanted.get(object).is_some_and(|other| other != own)
            };
            differing.extend(access.objects.iter().filter(is_unlike).map(|(object, _)| object));
        }
        let servers = clusters.iter().flat_map(ClusterAccess::readable);
        let existing: BTreeSet<&AccessObject> =
            servers.flat_map(|(.., access)| access.objects.keys()).collect();
        let is_deleted = |side: &ClusterAccess<'_>, object: &AccessObject| {
            side.has_deleted(object)
                || side.knows(&format!("{GONE_PREFIX}{object}"))
                    && !clusters.iter().any(|side| side.has_created(object))
        };
        let deleted: Vec<Vec<&AccessObject>> = clusters
            .iter()
            .map(|side| existing.iter().copied().filter(|it| is_deleted(side, it)).collect())
            .collect();
        let revoked: BTreeSet<&AccessObject> = deleted.iter().flatten().copied().collect();
        wanted.retain(|object, _| !revoked.contains(object));
        let existing: BTreeSet<String> = existing.iter().map(ToString::to_string).collect();

        let all_answered =
            clusters.iter().flat_map(|side| side.servers.values()).all(Result::is_ok);
        for (side, deleted) in clusters.iter().zip(&deleted) {
            self.add_finding(FindingKind::Deleted, side.cluster, deleted);
            for (broker, address, access) in side.readable() {
                // With two definitions, either could be the one that was revoked.
                let agreed = wanted.iter().filter(|(object, _)| !differing.contains(*object));
                let steps = access.steps_to_copy(agreed.map(|(object, it)| (*object, *it)));
                self.writes.extend((!steps.is_empty()).then(|| BrokerWrites {
                    cluster: side.cluster.spec.name.clone(),
                    broker: broker.clone(),
                    address: address.clone(),
                    steps,
                }));
            }
            let mut entries = side.entries(&wanted, &revoked);
            entries.extend(side.deletion_entries(deleted, &existing, all_answered));
            self.update_known(side.cluster, |entry| entry.starts_with(ACCESS_PREFIX), &entries);
            self.report_unseen(side);
        }

        let settings: BTreeSet<(bool, bool)> = clusters
            .iter()
            .flat_map(ClusterAccess::readable)
            .map(|(.., access)| (access.checks_users, access.checks_rules))
            .collect();
        let mut conflicts: Vec<String> = differing.iter().map(ToString::to_string).collect();
        conflicts.extend(
            (settings.len() > 1)
                .then(|| "authenticationEnabled or authorizationEnabled".to_owned()),
        );
        if let Some(last) = clusters.last() {
            self.add_finding(FindingKind::Conflict, last.cluster, &conflicts);
        }
    }

    /// Reports the servers whose users Tandem cannot see, although they may get traffic.
    fn report_unseen(&mut self, side: &ClusterAccess<'_>) {
        let verdict = side.cluster.overall_verdict();
        let unreadable = side.servers.iter().filter_map(|((broker, address), access)| {
            let is_master = side.cluster.registry.brokers().get(broker)?.master == *address;
            let takes_writes = is_master && verdict.broker(broker) == BrokerState::Confirming;
            let error = access.as_ref().err().filter(|_| takes_writes)?;
            Some(format!("the users of {broker}: {error}"))
        });
        self.add_finding(FindingKind::Unreadable, side.cluster, &Vec::from_iter(unreadable));
        if side.readable().any(|(.., access)| access.has_account_file) {
            self.add_finding(FindingKind::Unreadable, side.cluster, &[ACCOUNT_FILE]);
        }
    }
}

const ACCOUNT_FILE: &str =
    "its accounts are in plain_acl.yml (aclEnable); move them with migrateAuthFromV1Enabled";
