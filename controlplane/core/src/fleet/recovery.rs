//! The operation that puts a dead cluster's messages in the other cluster's queues, and later takes them out of the dead
//! one.

use super::{Doubt, Outage, Pair};
use crate::base::{Attribution, ClusterName, Refusal, Revision};
use crate::health::Health;
use crate::history::{EventKind, Journal};
use crate::objects::Key;

/// The latest recovery of a cluster's protected queues.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recovery {
    /// The revision at which it began.
    pub since: Revision,
    /// Who ordered it.
    pub order: Attribution,
    /// Whether the cluster has come back without its messages.
    pub was_wiped: bool,
    /// How many messages it has recovered. What a node did just before it stopped is not counted.
    pub recovered: u64,
    /// How many of those it has taken out of the cluster since that came back.
    pub removed: u64,
    /// What it last had to wait for, or empty.
    pub detail: String,
    /// Whether it has ended.
    pub is_over: bool,
    /// Whether an operator ended it.
    pub is_cancelled: bool,
}

impl Recovery {
    /// Returns how many of the recovered messages the cluster had delivered itself. It is known once the recovery is done.
    pub fn repeated(&self) -> u64 {
        let is_known = self.is_over && !self.is_cancelled && !self.was_wiped;
        if is_known { self.recovered.saturating_sub(self.removed) } else { 0 }
    }
}

/// How far a recovery has come with one queue.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecoveryStage {
    /// The cluster is down, and the copies are being put in the other cluster's queue.
    Recovering,
    /// That is done, and the cluster is not back yet.
    Recovered,
    /// The cluster is back without the queue's messages, and the rest of the copies are being recovered.
    Lost,
    /// The cluster is back, and the recovered messages are being taken out of its queue.
    Returning,
}

impl RecoveryStage {
    /// Whether copies are still to be recovered.
    pub fn recovers(self) -> bool {
        matches!(self, Self::Recovering | Self::Lost)
    }
}

/// What a node has done for one queue since it last recorded its progress.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecoveryProgress {
    /// The revision at which the recovery began.
    pub since: Revision,
    /// The queue.
    pub queue: Key,
    /// How many more messages it has recovered.
    pub recovered: u64,
    /// How many more of them it has taken out of the cluster that came back.
    pub removed: u64,
    /// What it waits for, or empty.
    pub detail: String,
    /// The stage that it has finished, if any.
    pub finished: Option<RecoveryStage>,
}

impl super::Copies {
    /// Returns the word for how far the latest recovery has come.
    pub fn recovery_state(&self) -> &'static str {
        let has = |wanted: fn(RecoveryStage) -> bool| self.stages.values().copied().any(wanted);
        match &self.recovery {
            Some(Recovery { is_cancelled: true, .. }) => "cancelled",
            _ if has(RecoveryStage::recovers) => "recovering",
            _ if has(|stage| stage == RecoveryStage::Recovered) => "recovered",
            _ if has(|stage| stage == RecoveryStage::Returning) => "returning",
            _ => "done",
        }
    }
}

impl Pair {
    /// Puts `queues` in `stage`. A recovery that has not ended goes on, with its counts.
    fn begin_recovery(
        &mut self,
        cluster: &ClusterName,
        queues: Vec<Key>,
        stage: RecoveryStage,
        why: &str,
        journal: &mut Journal,
    ) {
        let to = self.holder(cluster).map(ToString::to_string).unwrap_or_default();
        let message = format!(
            "the recovery of {} protected queues of {cluster} on {to} begins, {why}",
            queues.len()
        );
        journal.record_with_note(EventKind::Recovery, self.subject(cluster), message);
        journal.redirected.insert(self.spec.name.clone());
        let copies = self.copies.entry(cluster.clone()).or_default();
        copies.stages.extend(queues.into_iter().map(|queue| (queue, stage)));
        if stage == RecoveryStage::Recovering {
            copies.outage = Some(Outage::Answered);
        }
        copies.recovery.take_if(|it| it.is_over);
        let (since, order) = (journal.revision, journal.attribution.clone());
        copies
            .recovery
            .get_or_insert(Recovery { since, order, ..Recovery::default() })
            .was_wiped |= copies.is_wiped;
    }

    fn recover_all(&mut self, cluster: &ClusterName, why: &str, journal: &mut Journal) {
        let queues = self.protection.keys().cloned().collect();
        self.begin_recovery(cluster, queues, RecoveryStage::Recovering, why, journal);
    }

    pub(super) fn recover_wiped(&mut self, cluster: &ClusterName, journal: &mut Journal) {
        self.recover_all(cluster, "since it has come back wiped", journal);
    }

    pub(super) fn recover_automatically(
        &mut self,
        cluster: &ClusterName,
        health: Health,
        journal: &mut Journal,
    ) {
        let is_open = self.copies.get(cluster).is_some_and(|it| it.outage == Some(Outage::Open));
        if is_open && health == Health::Down {
            let why = format!("since it has been down for {}", self.spec.recover_after);
            self.recover_all(cluster, &why, journal);
        }
    }

    pub(super) fn recover_by_order(
        &mut self,
        cluster: &ClusterName,
        health: Health,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        const WHY: &str = "by an operator's order";
        let copies = self.copies.entry(cluster.clone()).or_default();
        let doubted = copies.doubts.iter().filter(|(_, doubt)| **doubt >= Doubt::Loss);
        let doubted = Vec::from_iter(doubted.map(|(queue, _)| queue.clone()));
        let is_up = matches!(health, Health::Healthy | Health::Degraded | Health::Blocked);
        if !copies.stages.is_empty() && (is_up || copies.outage == Some(Outage::Answered)) {
            return Ok(());
        } else if !is_up {
            self.recover_all(cluster, WHY, journal);
        } else if !doubted.is_empty() {
            self.begin_recovery(cluster, doubted, RecoveryStage::Lost, WHY, journal);
        } else {
            return Err(Refusal::Unsafe(format!(
                "{cluster} is {health}, and has its messages; to empty it, use `tandem backlog move`"
            )));
        }
        Ok(())
    }

    pub(super) fn cancel_recovery(
        &mut self,
        cluster: &ClusterName,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let copies = self.copies.get_mut(cluster).filter(|it| !it.stages.is_empty());
        let copies =
            copies.ok_or_else(|| Refusal::NotFound(format!("{cluster} is not being recovered")))?;
        let stages = std::mem::take(&mut copies.stages);
        copies.doubts.retain(|queue, _| !stages.contains_key(queue));
        copies.doubt(stages.keys(), Doubt::Loss, journal);
        copies.recovery.iter_mut().for_each(|it| (it.is_over, it.is_cancelled) = (true, true));
        journal.redirected.insert(self.spec.name.clone());
        let message = format!(
            "the recovery of {cluster} is cancelled, so it may deliver the recovered messages again"
        );
        journal.record_with_note(EventKind::Recovery, self.subject(cluster), message);
        Ok(())
    }

    pub(super) fn record_progress(
        &mut self,
        cluster: &ClusterName,
        progress: RecoveryProgress,
        journal: &mut Journal,
    ) {
        let RecoveryProgress { since, queue, recovered, removed, detail, finished } = progress;
        let subject = self.subject(cluster);
        let Some(copies) = self.copies.get_mut(cluster) else { return };
        let Some(recovery) = copies.recovery.as_mut().filter(|it| it.since == since) else {
            return;
        };
        recovery.recovered = recovery.recovered.saturating_add(recovered);
        recovery.removed = recovery.removed.saturating_add(removed);
        let about = format!("{queue}: ");
        if !detail.is_empty() || recovery.detail.starts_with(&about) {
            recovery.detail = if detail.is_empty() { detail } else { about + &detail };
        }
        journal.has_changed = true;
        let total = recovery.recovered;
        let Some(stage) = finished.filter(|it| copies.stages.get(&queue) == Some(it)) else {
            return;
        };
        match stage {
            RecoveryStage::Recovering | RecoveryStage::Recovered => {
                _ = copies.stages.insert(queue, RecoveryStage::Recovered)
            }
            RecoveryStage::Lost => _ = copies.stages.insert(queue, RecoveryStage::Returning),
            RecoveryStage::Returning => {
                copies.stages.remove(&queue);
                // A copy that came late may be all that is left of its message.
                copies.doubts.remove(&queue);
                copies.doubt([&queue], Doubt::Loss, journal);
                journal.redirected.insert(self.spec.name.clone());
            }
        }
        if stage.recovers() && !copies.stages.values().any(|it| it.recovers()) {
            journal.record(
                EventKind::Recovery,
                subject,
                format!("{total} messages of {cluster} have been recovered"),
            );
        }
    }

    pub(super) fn end_recovery_if_done(&mut self, cluster: &ClusterName, journal: &mut Journal) {
        let copies = self.copies.get_mut(cluster).filter(|it| it.stages.is_empty());
        let Some(recovery) = copies.and_then(|it| it.recovery.as_mut()).filter(|it| !it.is_over)
        else {
            return;
        };
        (recovery.is_over, recovery.detail) = (true, String::new());
        let Recovery { recovered, removed, .. } = *recovery;
        let mut message = format!(
            "{cluster} is back, and {removed} of the {recovered} recovered messages were taken out of it"
        );
        if let repeated @ 1.. = recovery.repeated() {
            message += &format!(
                "; it no longer had the other {repeated}, which may have been delivered twice"
            );
        }
        journal.record(EventKind::Recovery, self.subject(cluster), message);
    }
}
