//! The operation that carries a live cluster's backlog over to the other cluster of its pair.

use std::collections::BTreeSet;

use super::Fleet;
use crate::base::{Attribution, ClusterName, Refusal, Revision};
use crate::history::{EventKind, Journal};
use crate::spec::{Federation, Mode, Sync};

/// The latest move of a cluster's backlog.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BacklogMove {
    /// The revision at which it began.
    pub since: Revision,
    /// The cluster that gets the messages.
    pub to: ClusterName,
    /// Who ordered it.
    pub order: Attribution,
    /// How many messages it has moved. What a leader moved just before it stopped is not counted.
    pub moved: u64,
    /// While it runs, what it waits for. Afterwards, what it has left.
    pub detail: String,
    /// Whether it has emptied the cluster.
    pub is_done: bool,
    /// Whether it was ended before that.
    pub is_cancelled: bool,
}

impl BacklogMove {
    /// Whether the leader is to carry it on.
    pub fn is_running(&self) -> bool {
        !self.is_done && !self.is_cancelled
    }
}

/// A change to the move of a cluster's backlog.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BacklogStep {
    /// Starts a move, unless one is running.
    Start,
    /// Ends the running move. What it has moved stays where it is.
    Cancel,
    /// Records the leader's progress.
    Progress(BacklogProgress),
}

/// What the leader has done since it last recorded its progress.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BacklogProgress {
    /// The revision at which the move began.
    pub since: Revision,
    /// How many more messages it has moved.
    pub moved: u64,
    /// The move's new detail.
    pub detail: String,
    /// Whether the cluster is empty.
    pub is_done: bool,
}

impl Fleet {
    /// Returns the cluster that the backlog of `name` would move to, or why it cannot move.
    pub fn backlog_target(&self, name: &ClusterName) -> Result<&ClusterName, Refusal> {
        let refuse =
            |why: &str| Refusal::Unsafe(format!("the backlog of {name} cannot be moved: {why}"));
        if self.cluster(name.as_str())?.is_rocketmq() {
            return Err(refuse(
                "it runs RocketMQ, whose brokers are emptied by `tandem broker drain`",
            ));
        }
        let pair = self.pair_of(name).filter(|pair| pair.detached.is_none());
        let pair = &pair.ok_or_else(|| refuse("it is in no attached pair"))?.spec;
        if pair.federation == Federation::Exchange {
            return Err(refuse(
                "under exchange federation the other cluster has its own copy of each message",
            ));
        } else if pair.mode == Mode::SingleActive {
            return Err(refuse(
                "that would reorder a single-active pair's messages; its consumers read the old cluster first",
            ));
        } else if pair.sync == Sync::Off {
            return Err(refuse(r#"its pair has sync = "off"; set it to "report-only" first"#));
        }
        pair.clusters
            .iter()
            .find(|it| *it != name)
            .ok_or_else(|| refuse("its pair has no other cluster"))
    }

    /// Returns the vhosts that the pair of `cluster` uses, and so those in which its backlog is counted.
    pub fn vhosts_on(&self, cluster: &ClusterName) -> BTreeSet<String> {
        let Some(pair) = self.pair_of(cluster).map(|pair| &pair.spec) else {
            return BTreeSet::new();
        };
        self.routes_on(&pair.name).keys().chain(pair.topology.vhosts()).cloned().collect()
    }

    fn start_backlog_move(
        &self,
        name: &ClusterName,
        journal: &Journal,
    ) -> Result<BacklogMove, Refusal> {
        let to = self.backlog_target(name)?.clone();
        if self.cluster(name.as_str())?.is_down() {
            return Err(Refusal::Unsafe(format!(
                "{name} is down, and its messages wait there until it returns"
            )));
        }
        if self.cluster(to.as_str())?.backlog_move.as_ref().is_some_and(BacklogMove::is_running) {
            return Err(Refusal::Unsafe(format!(
                "the backlog of {to} is being moved to {name}; cancel that first"
            )));
        }
        let (since, order, detail) = (journal.revision, journal.attribution.clone(), String::new());
        Ok(BacklogMove { since, to, order, moved: 0, detail, is_done: false, is_cancelled: false })
    }

    pub(crate) fn apply_backlog_step(
        &mut self,
        name: &ClusterName,
        step: BacklogStep,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let subject = self.cluster_subject(name, None);
        let latest = self.cluster(name.as_str())?.backlog_move.clone();
        let (next, what) = match (step, latest) {
            (BacklogStep::Start, Some(it)) if it.is_running() => return Ok(()),
            (BacklogStep::Start, _) => (self.start_backlog_move(name, journal)?, Some("begins")),
            (BacklogStep::Cancel, Some(it)) if it.is_running() => (
                BacklogMove { is_cancelled: true, detail: String::new(), ..it },
                Some("is cancelled"),
            ),
            (BacklogStep::Cancel, _) => {
                return Err(Refusal::NotFound(format!("the backlog of {name} is not being moved")));
            }
            (BacklogStep::Progress(progress), Some(mut it)) if it.since == progress.since => {
                it.moved = it.moved.saturating_add(progress.moved);
                let ends = it.is_running() && progress.is_done;
                if it.is_running() {
                    (it.detail, it.is_done) = (progress.detail, progress.is_done);
                }
                (it, ends.then_some("is done"))
            }
            (BacklogStep::Progress(_), _) => return Ok(()),
        };
        if let Some(what) = what {
            let count = if next.is_running() {
                String::new()
            } else {
                format!(", after {} messages", next.moved)
            };
            let message = format!("the move of the backlog of {name} to {} {what}{count}", next.to);
            journal.record_with_note(EventKind::Move, subject, message);
        }
        self.clusters.entry(name.clone()).and_modify(|cluster| cluster.backlog_move = Some(next));
        Ok(())
    }
}
