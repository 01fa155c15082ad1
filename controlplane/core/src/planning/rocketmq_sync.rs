//! Keeps the topics and groups of a RocketMQ pair equal. The sync only creates them, and never
//! changes or deletes one. `rocketmq_access` does the same for users and ACLs.

use std::collections::{BTreeMap, BTreeSet};

use tandem_names::RETRY_PREFIX;

use super::rocketmq_access::{ACCESS_PREFIX, ClusterAccess};
use crate::base::{BrokerName, ClusterName, short_list};
use crate::fleet::{Cluster, Finding, FindingKind, Fleet, Readiness};
use crate::scaling::{
    AccessControls, BrokerStage, COPYING_PREFIX, Inventories, Inventory, ProvisionStep,
    RunningGroups, ScaleCommand, ScaleStep, is_user_topic, obstacles_to_order,
};
use crate::spec::{ClusterKind, Sync, TlsMode};
use crate::topology::PassInput;

/// What each cluster of the pair holds, in the order of the pair's clusters.
pub type PairInventories = [(Inventories, AccessControls)];

/// The writes for one server.
#[derive(Debug)]
pub struct BrokerWrites {
    /// The server's cluster.
    pub cluster: ClusterName,
    /// The server's broker.
    pub broker: BrokerName,
    /// The server's `host:port`.
    pub address: String,
    /// The writes, in order.
    pub steps: Vec<ProvisionStep>,
}

/// What a pass over a RocketMQ pair must do, and what it has found.
#[derive(Debug, Default)]
pub struct RocketmqSyncPlan {
    /// The commands to commit before the writes. They record which topics and groups each cluster
    /// is known to have.
    pub commands: Vec<ScaleCommand>,
    /// The writes, in order.
    pub writes: Vec<BrokerWrites>,
    /// Whether every cluster could be read.
    pub is_complete: bool,
    findings: Vec<Finding>,
}

/// Returns each topic and group, with the settings that must be the same on both clusters.
fn comparable_objects(inventories: &Inventories) -> BTreeMap<String, String> {
    let topics = inventories
        .values()
        .flat_map(|inventory| &inventory.topics)
        .filter(|(name, topic)| is_user_topic(name) && !topic.is_static);
    let topics = topics.map(|(name, topic)| {
        (format!("topic {name}"), format!("{} {}", topic.order, topic.message_type()))
    });
    let groups = inventories.values().flat_map(|inventory| &inventory.groups);
    let groups = groups.map(|(name, group)| {
        (
            format!("group {name}"),
            format!(
                "{} {} {}",
                group["consumeEnable"], group["consumeMessageOrderly"], group["retryMaxTimes"]
            ),
        )
    });
    topics.chain(groups).collect()
}

impl RocketmqSyncPlan {
    /// Adds the command, if one is needed, that makes `entries` the cluster's known objects of one kind.
    pub(super) fn update_known(
        &mut self,
        cluster: &Cluster,
        is_of_kind: impl Fn(&str) -> bool,
        entries: &BTreeSet<String>,
    ) {
        let known = cluster.registry.known_objects();
        let added: Vec<String> = entries.difference(known).cloned().collect();
        let removed: Vec<String> =
            known.difference(entries).filter(|entry| is_of_kind(entry)).cloned().collect();
        if !added.is_empty() || !removed.is_empty() {
            let (cluster, step) =
                (cluster.spec.name.clone(), ScaleStep::UpdateKnown(added, removed));
            self.commands.push(ScaleCommand { cluster, step });
        }
    }

    pub(super) fn add_finding(
        &mut self,
        kind: FindingKind,
        cluster: &Cluster,
        names: &[impl ToString],
    ) {
        self.findings.extend((!names.is_empty()).then(|| Finding {
            kind,
            cluster: cluster.spec.name.clone(),
            detail: short_list(names),
        }));
    }

    /// Returns everything that is wrong with the pair. `pending` lists the steps that have not been
    /// carried out, each with the cause if it is known.
    pub fn findings<'a>(
        &self,
        pending: impl Iterator<Item = (&'a ClusterName, &'a [ProvisionStep], Option<String>)>,
    ) -> Vec<Finding> {
        let pending: BTreeMap<&ClusterName, _> =
            pending.map(|(cluster, steps, cause)| (cluster, (steps, cause))).collect();
        let missing = pending.into_iter().map(|(cluster, (steps, cause))| {
            let cause = cause.map(|cause| format!(" ({cause})")).unwrap_or_default();
            Finding {
                kind: FindingKind::Missing,
                cluster: cluster.clone(),
                detail: format!("what these would make: {}{cause}", short_list(steps)),
            }
        });
        missing.chain(self.findings.clone()).collect()
    }
}

impl PassInput {
    /// Whether the pair consists of RocketMQ clusters.
    pub fn is_rocketmq(&self) -> bool {
        self.clusters.iter().any(|cluster| cluster.spec.kind == ClusterKind::Rocketmq)
    }

    /// Plans a pass over a RocketMQ pair.
    pub fn plan_rocketmq_sync(&self, inventories: &PairInventories) -> RocketmqSyncPlan {
        let mut plan = RocketmqSyncPlan {
            is_complete: inventories.iter().all(|(brokers, _)| !brokers.is_empty()),
            ..RocketmqSyncPlan::default()
        };
        for (cluster, _) in
            self.clusters.iter().zip(inventories).filter(|(_, (brokers, _))| brokers.is_empty())
        {
            plan.add_finding(FindingKind::Unreadable, cluster, &["no broker answers"]);
        }
        // Users come first, so that no broker offers a topic to clients that it would refuse.
        let access = self.clusters.iter().zip(inventories).map(|(cluster, (brokers, servers))| {
            ClusterAccess { cluster, servers, is_wiped: self.has_lost_everything(cluster, brokers) }
        });
        // An older leader would drop the record of what was deleted.
        if self.is_upgraded() {
            plan.plan_access(&Vec::from_iter(access));
        }
        if let ([a, b], [(of_a, _), (of_b, _)], true) =
            (self.clusters.as_slice(), inventories, plan.is_complete)
        {
            self.plan_rocketmq_cluster(&mut plan, (a, of_a), of_b);
            self.plan_rocketmq_cluster(&mut plan, (b, of_b), of_a);
            let (ours, theirs) = (comparable_objects(of_a), comparable_objects(of_b));
            let differing = ours
                .iter()
                .filter(|(name, own)| theirs.get(*name).is_some_and(|other| other != *own));
            plan.add_finding(
                FindingKind::Conflict,
                b,
                &differing.map(|(name, _)| name).collect::<Vec<_>>(),
            );
        }
        plan
    }

    /// Whether the cluster has come back with none of the topics and groups that it had.
    fn has_lost_everything(&self, cluster: &Cluster, inventories: &Inventories) -> bool {
        let known = cluster.registry.known_objects();
        self.readiness.unchecked.contains_key(&cluster.spec.name)
            && !inventories.is_empty()
            && !comparable_objects(inventories).keys().any(|object| known.contains(object))
    }

    fn plan_rocketmq_cluster(
        &self,
        plan: &mut RocketmqSyncPlan,
        (cluster, own): (&Cluster, &Inventories),
        other: &Inventories,
    ) {
        let (name, known) = (&cluster.spec.name, cluster.registry.known_objects());
        let (ours, theirs) = (comparable_objects(own), comparable_objects(other));
        // A topic or group that seems to be missing may be on a broker that does not answer.
        let all_brokers_answered =
            cluster.registry.live().all(|(broker, _)| own.contains_key(broker));
        let is_wiped = self.has_lost_everything(cluster, own);
        let (deleted, new): (Vec<&String>, Vec<&String>) = theirs
            .keys()
            .filter(|object| !ours.contains_key(*object))
            .partition(|object| known.contains(*object) && !is_wiped);
        plan.add_finding(
            FindingKind::Deleted,
            cluster,
            if all_brokers_answered { &deleted } else { &[] },
        );

        let copying = known.iter().filter_map(|object| object.strip_prefix(COPYING_PREFIX));
        let new: BTreeSet<&str> = new.into_iter().map(String::as_str).chain(copying).collect();
        let (sources, is_new): (Vec<&Inventory>, _) =
            (other.values().collect(), |kind: &str, name: &str| {
                new.contains(&*format!("{kind} {name}"))
            });
        let mut is_done = all_brokers_answered;
        // A new cluster's brokers have no topics, and so all count as serving.
        for (broker, inventory) in
            own.iter().filter(|(broker, _)| cluster.registry.is_serving(broker))
        {
            let steps = inventory.steps_to_copy(
                &sources,
                |group| is_new("group", group),
                |topic, _| {
                    is_new("topic", topic)
                        || topic
                            .strip_prefix(RETRY_PREFIX)
                            .is_some_and(|group| is_new("group", group))
                },
            );
            is_done &= steps.is_empty();
            plan.writes.extend((!steps.is_empty()).then(|| BrokerWrites {
                cluster: name.clone(),
                broker: broker.clone(),
                address: cluster.registry.brokers()[broker].master.clone(),
                steps,
            }));
        }

        let is_copying = !is_done && self.pair.sync == Sync::Full;
        let kept = known.iter().filter(|object| {
            !object.starts_with(COPYING_PREFIX)
                && !is_wiped
                && (!all_brokers_answered || theirs.contains_key(*object))
        });
        let marks =
            new.iter().filter(|_| is_copying).map(|object| format!("{COPYING_PREFIX}{object}"));
        let now_known: BTreeSet<String> = ours.keys().chain(kept).cloned().chain(marks).collect();
        plan.update_known(cluster, |entry| !entry.starts_with(ACCESS_PREFIX), &now_known);
    }

    /// Returns the findings of `tandem check` about a RocketMQ pair's topics, groups and users.
    pub fn rocketmq_findings(&self, inventories: &PairInventories) -> Vec<Finding> {
        if self.pair.sync == Sync::Off {
            return Vec::new();
        }
        let plan = self.plan_rocketmq_sync(inventories);
        let pending =
            plan.writes.iter().map(|writes| (&writes.cluster, writes.steps.as_slice(), None));
        let readiness =
            self.readiness.after_pass(plan.is_complete, plan.findings(pending), Vec::new());
        Readiness { unchecked: self.readiness.unchecked.clone(), ..readiness }.all_findings()
    }
}

/// Returns the advice of `tandem check` about a RocketMQ cluster's brokers.
pub fn advise_on_brokers(fleet: &Fleet, cluster: &Cluster) -> Vec<Finding> {
    let (mut plan, live) = (RocketmqSyncPlan::default(), || cluster.registry.live());
    plan.add_finding(FindingKind::NameServers, cluster, cluster.registry.problem().as_slice());
    plan.add_finding(FindingKind::Crowded, cluster, &fleet.crowded_hosts(&cluster.spec.name));
    let closed = live().filter(|(_, broker)| broker.stage != BrokerStage::Serving);
    plan.add_finding(
        FindingKind::Closed,
        cluster,
        &closed.map(|(name, broker)| format!("{name} ({})", broker.stage)).collect::<Vec<_>>(),
    );
    plan.add_finding(
        FindingKind::NoSlave,
        cluster,
        &live()
            .filter(|(_, broker)| broker.slaves.is_empty())
            .map(|(name, _)| name)
            .collect::<Vec<_>>(),
    );
    plan.findings
}

/// Returns the findings of `tandem check` about a RocketMQ cluster's consumers, and about the `edges` that serve it,
/// each with its version.
pub fn advise_on_clients(
    cluster: &Cluster,
    inventories: &Inventories,
    (ordered, running): (&BTreeSet<String>, &RunningGroups),
    edges: &[(String, u32)],
) -> Vec<Finding> {
    let mut plan = RocketmqSyncPlan::default();
    let needs_new_edges = cluster.spec.tls != TlsMode::Off || !ordered.is_empty();
    let old = edges.iter().filter(|(_, version)| needs_new_edges && *version < 2);
    plan.add_finding(FindingKind::OldEdges, cluster, &Vec::from_iter(old.map(|(name, _)| name)));
    plan.add_finding(
        FindingKind::Order,
        cluster,
        &obstacles_to_order(inventories, ordered, running),
    );
    plan.findings
}
