//! Keeps the topics and groups of a RocketMQ pair equal. It creates, and never changes or deletes.

use std::collections::{BTreeMap, BTreeSet};

use super::inventory::{Inventories, Inventory, Provision, RETRY, is_users};
use super::{ScaleOrder, ScaleStep, Stage};
use crate::fleet::{ClusterKind, Sync};
use crate::names::{BrokerName, ClusterName};
use crate::readiness::{Finding, FindingKind, Readiness};
use crate::state::{Cluster, State};
use crate::topology::Brief;
use crate::words::some;

/// Marks what is known to be on its way to a cluster, until each of its brokers has it.
pub(super) const COPYING: &str = "copying ";

/// What each cluster of the pair holds, in their order.
pub type Sides = [Inventories];

/// What a pass is to do, and what it has found.
#[derive(Debug, Default)]
pub struct TwinPlan {
    /// What is to be committed first.
    pub known: Vec<ScaleOrder>,
    /// The writes, in order, for each broker.
    pub steps: Vec<(ClusterName, BrokerName, Vec<Provision>)>,
    /// Whether every cluster could be read.
    pub complete: bool,
    findings: Vec<Finding>,
}

/// Each topic and group, with those of its settings that must be the same on both sides.
fn objects(inventories: &Inventories) -> BTreeMap<String, String> {
    let topics = inventories
        .values()
        .flat_map(|one| &one.topics)
        .filter(|(name, topic)| is_users(name) && !topic.is_static);
    let topics = topics.map(|(name, topic)| {
        (format!("topic {name}"), format!("{} {}", topic.order, topic.message_type()))
    });
    let groups = inventories.values().flat_map(|one| &one.groups);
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

impl TwinPlan {
    fn find(&mut self, kind: FindingKind, cluster: &Cluster, names: &[impl ToString]) {
        self.findings.extend((!names.is_empty()).then(|| Finding {
            kind,
            cluster: cluster.spec.name.clone(),
            detail: some(names),
        }));
    }

    /// All that is wrong, when the steps of `left` have not been taken. Each has its cause, if one is known.
    pub fn findings<'a>(
        &self,
        left: impl Iterator<Item = (&'a ClusterName, &'a [Provision], Option<String>)>,
    ) -> Vec<Finding> {
        let left: BTreeMap<&ClusterName, _> =
            left.map(|(cluster, steps, cause)| (cluster, (steps, cause))).collect();
        let missing = left.into_iter().map(|(cluster, (steps, cause))| {
            let cause = cause.map(|cause| format!(" ({cause})")).unwrap_or_default();
            Finding {
                kind: FindingKind::Missing,
                cluster: cluster.clone(),
                detail: format!("what these would make: {}{cause}", some(steps)),
            }
        });
        missing.chain(self.findings.clone()).collect()
    }
}

impl Brief {
    /// Whether the pair is of RocketMQ clusters.
    pub fn is_rocketmq(&self) -> bool {
        self.clusters.iter().any(|cluster| cluster.spec.kind == ClusterKind::Rocketmq)
    }

    /// Plans a pass over a RocketMQ pair.
    pub fn plan_twins(&self, sides: &Sides) -> TwinPlan {
        let mut plan =
            TwinPlan { complete: sides.iter().all(|side| !side.is_empty()), ..TwinPlan::default() };
        for (cluster, _) in self.clusters.iter().zip(sides).filter(|(_, side)| side.is_empty()) {
            plan.find(FindingKind::Unreadable, cluster, &["no broker answers"]);
        }
        if let ([a, b], [of_a, of_b], true) = (self.clusters.as_slice(), sides, plan.complete) {
            self.plan_side(&mut plan, (a, of_a), of_b);
            self.plan_side(&mut plan, (b, of_b), of_a);
            let (ours, theirs) = (objects(of_a), objects(of_b));
            let differing = ours
                .iter()
                .filter(|(name, own)| theirs.get(*name).is_some_and(|other| other != *own));
            plan.find(
                FindingKind::Conflict,
                b,
                &differing.map(|(name, _)| name).collect::<Vec<_>>(),
            );
        }
        plan
    }

    fn plan_side(
        &self,
        plan: &mut TwinPlan,
        (cluster, own): (&Cluster, &Inventories),
        other: &Inventories,
    ) {
        let (name, known) = (&cluster.spec.name, &cluster.roll.known);
        let (ours, theirs) = (objects(own), objects(other));
        // A broker that does not answer may be the one that has it.
        let is_whole = cluster.roll.live().all(|(broker, _)| own.contains_key(broker));
        let is_wiped = self.readiness.unchecked.contains_key(name)
            && !known.iter().any(|one| ours.contains_key(one));
        let (had, new): (Vec<&String>, Vec<&String>) = theirs
            .keys()
            .filter(|one| !ours.contains_key(*one))
            .partition(|one| known.contains(*one) && !is_wiped);
        plan.find(FindingKind::Deleted, cluster, if is_whole { &had } else { &[] });

        let copying = known.iter().filter_map(|one| one.strip_prefix(COPYING));
        let new: BTreeSet<&str> = new.into_iter().map(String::as_str).chain(copying).collect();
        let (sources, is_new): (Vec<&Inventory>, _) =
            (other.values().collect(), |kind: &str, name: &str| {
                new.contains(&*format!("{kind} {name}"))
            });
        let mut is_done = is_whole;
        // A new cluster's brokers have no topics, and so all count as serving.
        for (broker, inventory) in own.iter().filter(|(broker, _)| cluster.roll.is_serving(broker))
        {
            let steps = inventory.lacks(
                &sources,
                |group| is_new("group", group),
                |topic, _| {
                    is_new("topic", topic)
                        || topic.strip_prefix(RETRY).is_some_and(|group| is_new("group", group))
                },
            );
            is_done &= steps.is_empty();
            plan.steps.extend((!steps.is_empty()).then(|| (name.clone(), broker.clone(), steps)));
        }

        let is_copying = !is_done && self.pair.sync == Sync::Full;
        let kept = known.iter().filter(|one| {
            !one.starts_with(COPYING) && !is_wiped && (!is_whole || theirs.contains_key(*one))
        });
        let marks = new.iter().filter(|_| is_copying).map(|one| format!("{COPYING}{one}"));
        let now: BTreeSet<String> = ours.keys().chain(kept).cloned().chain(marks).collect();
        if now != *known {
            let step = ScaleStep::Known(
                now.difference(known).cloned().collect(),
                known.difference(&now).cloned().collect(),
            );
            plan.known.push(ScaleOrder { cluster: name.clone(), step });
        }
    }

    /// What `tandem check` says of a RocketMQ pair's topics and groups.
    pub fn twin_findings(&self, sides: &Sides) -> Vec<Finding> {
        if self.pair.sync == Sync::Off {
            return Vec::new();
        }
        let plan = self.plan_twins(sides);
        let left = plan.steps.iter().map(|(cluster, _, steps)| (cluster, steps.as_slice(), None));
        let now = self.readiness.after(plan.complete, plan.findings(left), Vec::new());
        Readiness { unchecked: self.readiness.unchecked.clone(), ..now }.all()
    }
}

impl State {
    /// What it says of a RocketMQ cluster's brokers.
    pub fn advise_on_brokers(&self, cluster: &Cluster) -> Vec<Finding> {
        let (mut plan, live) = (TwinPlan::default(), || cluster.roll.live());
        plan.find(FindingKind::NameServers, cluster, cluster.roll.trouble.as_slice());
        plan.find(FindingKind::Crowded, cluster, &self.crowded_hosts(&cluster.spec.name));
        let closed = live().filter(|(_, member)| member.stage != Stage::Serving);
        plan.find(
            FindingKind::Closed,
            cluster,
            &closed.map(|(name, member)| format!("{name} ({})", member.stage)).collect::<Vec<_>>(),
        );
        plan.find(
            FindingKind::NoSlave,
            cluster,
            &live()
                .filter(|(_, member)| member.slaves.is_empty())
                .map(|(name, _)| name)
                .collect::<Vec<_>>(),
        );
        plan.findings
    }
}
