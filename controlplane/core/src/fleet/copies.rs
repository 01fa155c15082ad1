//! What the log says about the copies of one cluster's messages, which the pair's other cluster holds.
//!
//! Copies are normally removed when their queue is found empty. After an outage that could mean that the queue was
//! lost, so each queue that may have been is **doubted**: what is left of its copies is then recovered instead.

use std::collections::BTreeMap;

use super::{Fleet, Pair, Recovery, RecoveryStage};
use crate::base::{ClusterName, Refusal, Revision, Timestamp};
use crate::history::markers::NO_COPIES;
use crate::history::{EventKind, Journal, Subject};
use crate::objects::Key;

/// The state of the copies of one cluster's messages.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Copies {
    /// Whether the cluster has been down since a pass last counted its messages.
    pub outage: Option<Outage>,
    /// Whether the cluster has come back wiped, and is not filled again yet.
    pub is_wiped: bool,
    /// The queues that a recovery has work left for. Edges do not read them on this cluster.
    pub stages: BTreeMap<Key, RecoveryStage>,
    /// The queues whose copies may not match their messages, until they are next found empty.
    pub doubts: BTreeMap<Key, Doubt>,
    /// The revision at which a loss was last suspected.
    pub doubted_at: Revision,
    /// Why no copies can be made, while that lasts.
    pub gap: Option<String>,
    /// When that last ended.
    pub gap_ended: Timestamp,
    /// The latest recovery.
    pub recovery: Option<Recovery>,
}

/// What has been done about an outage.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outage {
    /// Nothing yet.
    Open,
    /// A recovery has been ordered.
    Answered,
}

/// How a queue's copies may differ from its messages. The worse is the greater.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doubt {
    /// Some copies may be of messages that were consumed, so their number does not show how many messages have one.
    Count,
    /// Some copies may be of messages that the cluster has lost.
    Loss,
    /// That is likely, because the cluster came back with fewer messages than there were copies.
    Shortfall,
}

/// What a pass has found out about one protected queue on one cluster.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueCheck {
    /// After an outage, it has at least as many messages as copies.
    Whole,
    /// After an outage, it has fewer, or cannot be counted.
    Short,
    /// After an outage, it has none, though there are copies.
    Empty,
    /// A direct client consumes from it, and settles nothing.
    ReadDirectly,
}

/// A change to the state of one cluster's copies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CopyStep {
    /// Starts a recovery by an operator's order.
    Recover,
    /// Starts a recovery, if the cluster is still down and has had none since.
    RecoverAutomatically,
    /// Ends the recovery.
    Cancel,
    /// Records what a node has done for the recovery.
    Progress(super::RecoveryProgress),
    /// Doubts every queue, because there was no quorum to record an outage.
    Doubt,
    /// Ends the doubt about a queue that was found empty.
    Resolve(Resolution),
    /// Records why no copies can be made or, with `None`, that they can again.
    Gap(Option<String>),
}

/// The end of the doubt about one queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resolution {
    /// The queue.
    pub queue: Key,
    /// The revision of the state in which it was found empty.
    pub as_of: Revision,
    /// How many copies were left, and have been recovered.
    pub recovered: u64,
}

impl Copies {
    /// Returns the queues whose copies are probably all that is left of some messages.
    pub fn shortfalls(&self) -> impl Iterator<Item = &Key> {
        self.doubts.iter().filter(|(_, doubt)| **doubt == Doubt::Shortfall).map(|(queue, _)| queue)
    }

    pub(super) fn doubt<'a>(
        &mut self,
        queues: impl IntoIterator<Item = &'a Key>,
        doubt: Doubt,
        journal: &mut Journal,
    ) {
        for queue in queues {
            self.doubts.entry(queue.clone()).and_modify(|it| *it = doubt.max(*it)).or_insert(doubt);
            if doubt >= Doubt::Loss {
                self.doubted_at = journal.revision;
            }
            journal.has_changed = true;
        }
    }
}

impl Pair {
    /// Returns the pair's other cluster, which holds the copies of the messages on `cluster`.
    pub fn holder(&self, cluster: &ClusterName) -> Option<&ClusterName> {
        self.spec.clusters.iter().find(|it| *it != cluster)
    }

    /// Whether the pair has a cluster whose messages may exist only as copies.
    pub(crate) fn awaits_recovery(&self) -> Option<&ClusterName> {
        let mut all = self.copies.iter();
        let found = all.find(|(_, copies)| {
            copies.outage == Some(Outage::Open)
                || copies.stages.values().any(|it| it.recovers())
                || copies.shortfalls().next().is_some()
        });
        found.map(|(name, _)| name)
    }

    pub(super) fn subject(&self, cluster: &ClusterName) -> Subject {
        Subject { cluster: Some(cluster.clone()), ..Subject::pair(&self.spec.name, None) }
    }

    /// Applies what a pass has found out about the protected queues of `cluster`.
    pub(super) fn apply_checks(
        &mut self,
        cluster: &ClusterName,
        checks: BTreeMap<Key, QueueCheck>,
        journal: &mut Journal,
    ) {
        let Some(copies) = self.copies.get_mut(cluster) else { return };
        let was_wiped = copies.recovery.as_ref().is_some_and(|it| it.was_wiped);
        for (queue, check) in checks.iter().filter(|(it, _)| self.protection.contains_key(it)) {
            if *check == QueueCheck::ReadDirectly {
                copies.doubt([queue], Doubt::Count, journal);
                continue;
            }
            (copies.outage, journal.has_changed) = (None, true);
            if let Some(stage) = copies.stages.get_mut(queue) {
                let is_lost = stage.recovers() && (was_wiped || *check == QueueCheck::Empty);
                *stage = if is_lost { RecoveryStage::Lost } else { RecoveryStage::Returning };
            }
            // Enough messages need not be the same messages: the cluster may have been restored from an old disk.
            let doubt = if *check == QueueCheck::Whole { Doubt::Loss } else { Doubt::Shortfall };
            copies.doubt([queue], doubt, journal);
        }
    }

    fn set_gap(&mut self, cluster: &ClusterName, gap: Option<String>, journal: &mut Journal) {
        let (subject, copies) =
            (self.subject(cluster), self.copies.entry(cluster.clone()).or_default());
        let message = match (&copies.gap, &gap) {
            (None, Some(cause)) => format!(
                "{NO_COPIES} of the messages on {cluster}: {cause}; publishers of strict queues are blocked, and the others go on unprotected"
            ),
            (Some(_), None) => format!(
                "copies of the messages on {cluster} are made again; `tandem backlog status {cluster}` shows how many have none"
            ),
            _ => return,
        };
        // Settlements may have been lost as well as copies.
        copies.doubt(self.protection.keys(), Doubt::Count, journal);
        (copies.gap, copies.gap_ended) = (gap, journal.attribution.at);
        journal.record(EventKind::Protection, subject, message);
    }

    fn resolve(&mut self, cluster: &ClusterName, resolution: Resolution, journal: &mut Journal) {
        let Resolution { queue, as_of, recovered } = resolution;
        if recovered > 0 {
            let message = format!(
                "{queue} is empty on {cluster} after an outage, so its {recovered} unsettled messages were recovered from their copies"
            );
            journal.record(EventKind::Recovery, self.subject(cluster), message);
        }
        if let Some(copies) = self.copies.get_mut(cluster).filter(|it| it.doubted_at <= as_of) {
            journal.has_changed |= copies.doubts.remove(&queue).is_some();
        }
    }
}

impl Fleet {
    /// Notes the outages of the clusters that have protected queues. It runs after each entry that may change a verdict.
    pub(crate) fn review_copies(&mut self, journal: &mut Journal) {
        for pair in self.pairs.values_mut().filter(|it| !it.protection.is_empty()) {
            for cluster in
                Vec::from_iter(pair.spec.clusters.iter().filter_map(|it| self.clusters.get(it)))
            {
                let name = &cluster.spec.name;
                let copies = pair.copies.entry(name.clone()).or_default();
                if cluster.is_down() {
                    copies.outage.get_or_insert(Outage::Open);
                } else if cluster.has_broker_out() {
                    let unreplicated = pair.protection.iter().filter(|(_, it)| it.is_unreplicated);
                    copies.doubt(unreplicated.map(|(queue, _)| queue), Doubt::Loss, journal);
                }
                let is_wiped = pair.readiness.unfilled.contains(name);
                if !std::mem::replace(&mut copies.is_wiped, is_wiped) && is_wiped {
                    pair.recover_wiped(name, journal);
                }
                pair.end_recovery_if_done(name, journal);
            }
        }
    }

    pub(crate) fn apply_copy_step(
        &mut self,
        name: &ClusterName,
        step: CopyStep,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let health = self.cluster(name.as_str())?.overall_verdict().health;
        let pair = self.pairs.values_mut().find(|it| it.spec.clusters.contains(name));
        let pair = pair.filter(|it| !it.protection.is_empty()).ok_or_else(|| {
            Refusal::NotFound(format!(
                "{name} has no protected queues, so there are no copies of its messages"
            ))
        })?;
        match step {
            CopyStep::Recover => pair.recover_by_order(name, health, journal)?,
            CopyStep::RecoverAutomatically => pair.recover_automatically(name, health, journal),
            CopyStep::Cancel => pair.cancel_recovery(name, journal)?,
            CopyStep::Progress(progress) => pair.record_progress(name, progress, journal),
            CopyStep::Doubt => pair.copies.entry(name.clone()).or_default().doubt(
                pair.protection.keys(),
                Doubt::Loss,
                journal,
            ),
            CopyStep::Resolve(resolution) => pair.resolve(name, resolution, journal),
            CopyStep::Gap(gap) => pair.set_gap(name, gap, journal),
        }
        Ok(())
    }
}
