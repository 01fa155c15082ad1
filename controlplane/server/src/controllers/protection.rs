//! Starts the recovery of a cluster that has been down for long enough, and records when no copies can be made.

use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use tandem_core::base::{ClusterName, Tick, Timestamp};
use tandem_core::fleet::CopyStep;
use tandem_core::planning::{CopyFailure, copy_steps_due};
use tandem_core::state::Command;
use tokio::time::{Instant, sleep};

use super::runner::Controller;
use crate::clock;
use crate::node::Node;

const INTERVAL: Duration = Duration::from_millis(500);
/// A new leader's verdicts may be old until every site has had time to report.
const REVIEW_DELAY: Duration = Duration::from_millis(3_500);

pub(super) struct ProtectionMonitor {
    node: Arc<Node>,
    started: Instant,
    /// The end of the last time without a quorum for which the queues have been doubted.
    doubted_for: Option<Tick>,
}

impl ProtectionMonitor {
    pub(super) fn new(node: Arc<Node>) -> Self {
        Self { node, started: Instant::now(), doubted_for: None }
    }

    /// Returns the clusters that have protected queues.
    fn clusters(&self) -> Vec<ClusterName> {
        let state = self.node.store.state();
        state.fleet().pairs().values().flat_map(|pair| pair.copies.keys().cloned()).collect()
    }

    async fn review(&self, cluster: ClusterName) -> anyhow::Result<()> {
        let figures = self.node.copy_figures(&cluster).await;
        let failure = figures
            .failed_unix_ms
            .map(|at| CopyFailure { at: Timestamp(at), cause: figures.cause });
        let steps = copy_steps_due(&self.node.store.state(), &cluster, failure, clock::timestamp());
        for step in steps {
            self.node.commit_as_leader(Command::Copies(cluster.clone(), step)).await?;
        }
        Ok(())
    }
}

impl Controller for ProtectionMonitor {
    const NAME: &'static str = "protection";

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        let gap = self.node.quorum_gaps.lock().recent(clock::tick());
        // This does not wait for the verdicts, or it would also doubt queues that were protected after the gap.
        if gap > self.doubted_for {
            self.node.require_current_state().await?;
            let doubt = |it: &ClusterName| {
                self.node.commit_as_leader(Command::Copies(it.clone(), CopyStep::Doubt))
            };
            try_join_all(self.clusters().iter().map(doubt)).await?;
            self.doubted_for = gap;
        }
        let due = self.clusters().into_iter().filter(|_| self.started.elapsed() >= REVIEW_DELAY);
        try_join_all(due.map(|it| self.review(it))).await.map(drop)
    }

    async fn wait(&mut self) {
        sleep(INTERVAL).await;
    }
}
