//! Removes Tandem's own objects from the clusters of a pair that has been detached or pruned.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tandem_core::base::{PairName, Revision};
use tandem_core::fleet::{Cleanup, ClusterUse};
use tandem_core::objects::Kind;
use tandem_core::state::Command;
use tandem_core::topology::{Removal, Step};
use tandem_rabbitmq::ManagementClient;
use tokio::time::sleep;

use super::runner::{Controller, Workers, fail_if_any, run};
use crate::clock;
use crate::node::Node;

const SUPERVISOR_INTERVAL: Duration = Duration::from_millis(200);
/// The pause before each survey. A node stops its probes well within this time, so two clean surveys in a
/// row show that no probe has created its vhost again.
const INTERVAL: Duration = Duration::from_secs(1);
/// The pause while an obstacle holds the cleanup up.
const BLOCKED_INTERVAL: Duration = Duration::from_secs(5);
/// How many rounds in a row may delete everything. After that, somebody else must be creating the objects
/// again, and the cleanup is given up.
const MAX_DELETIONS: u32 = 3;

/// Keeps a [`PairCleanup`] running for each cleanup in the state.
pub(super) struct CleanupSupervisor {
    node: Arc<Node>,
    /// By pair, and the revision that began its cleanup.
    workers: Workers<(PairName, Revision)>,
}

impl CleanupSupervisor {
    pub(super) fn new(node: Arc<Node>) -> Self {
        Self { node, workers: Workers::new() }
    }
}

impl Controller for CleanupSupervisor {
    const NAME: &'static str = "cleanup_supervisor";

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        let state = self.node.store.state();
        self.workers.retain(|(pair, since)| {
            state.fleet().cleanups().get(pair).is_some_and(|it| it.since == *since)
        });
        for (pair, cleanup) in state.fleet().cleanups() {
            self.workers.ensure((pair.clone(), cleanup.since), || {
                run(PairCleanup::new(Arc::clone(&self.node), pair.clone(), cleanup.clone()))
            });
        }
        Ok(())
    }

    async fn wait(&mut self) {
        sleep(SUPERVISOR_INTERVAL).await;
    }
}

/// Carries out one cleanup. Its supervisor drops it when the cleanup has ended or been replaced.
struct PairCleanup {
    node: Arc<Node>,
    pair: PairName,
    cleanup: Cleanup,
    /// Whether the last survey found nothing to remove.
    was_clean: bool,
    /// How many rounds in a row have deleted everything that they found.
    deletions: u32,
    is_blocked: bool,
}

impl PairCleanup {
    fn new(node: Arc<Node>, pair: PairName, cleanup: Cleanup) -> Self {
        Self { node, pair, cleanup, was_clean: false, deletions: 0, is_blocked: false }
    }

    /// Takes `steps`, and adds each failure to `obstacles`. `apis` has one entry for each cluster of the cleanup.
    async fn remove(
        &self,
        steps: &[Step],
        apis: &[Option<ManagementClient>],
        obstacles: &mut Vec<String>,
    ) {
        for step in steps {
            // Tandem needs its permissions to remove whatever is left.
            if step.key.kind == Kind::Permission && step.settings.is_none() && !obstacles.is_empty()
            {
                continue;
            }
            let mut clusters = self.cleanup.clusters.iter().zip(apis);
            let Some((cluster, Some(api))) = clusters.find(|(it, _)| it.spec.name == step.cluster)
            else {
                continue;
            };
            if self.node.store.state().fleet().use_of(cluster) != ClusterUse::Paired
                && let Err(error) = api.apply_step(step).await
            {
                obstacles.push(format!("cannot {step} on {}: {error}", step.cluster));
            }
        }
    }
}

impl Controller for PairCleanup {
    const NAME: &'static str = "cleanup";
    const START_DELAY: Duration = INTERVAL;

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        self.is_blocked = false;
        let (surveys, apis) = self.node.survey_all_vhosts(&self.cleanup).await;
        // With an outdated state, a deposed leader would strip a pair that is in use again.
        self.node.require_current_state().await?;
        let removal = Removal::new(&self.node.store.state(), &self.cleanup, &surveys);
        let mut obstacles = removal.obstacles;
        self.remove(&removal.steps, &apis, &mut obstacles).await;

        let is_clean = removal.steps.is_empty() && obstacles.is_empty();
        self.deletions = if obstacles.is_empty() && !is_clean { self.deletions + 1 } else { 0 };
        let keeps_returning = self.deletions > MAX_DELETIONS;
        if keeps_returning {
            obstacles
                .push("Tandem's objects come back after deletion, so these brokers must be in use under other addresses".into());
        }
        let was_clean = std::mem::replace(&mut self.was_clean, is_clean);
        let is_overdue = !obstacles.is_empty() && self.cleanup.is_overdue(clock::timestamp());
        if is_clean && was_clean || keeps_returning || is_overdue {
            let left =
                if is_clean { String::new() } else { tandem_core::base::short_list(&obstacles) };
            let (pair, since) = (self.pair.clone(), self.cleanup.since);
            self.node
                .commit_as_leader(Command::EndCleanup { pair, since, abandon_reason: left })
                .await?;
        } else {
            self.is_blocked = !obstacles.is_empty();
        }
        fail_if_any(&obstacles).with_context(|| format!("cannot clean up {}", self.pair))
    }

    async fn wait(&mut self) {
        sleep(if self.is_blocked { BLOCKED_INTERVAL } else { INTERVAL }).await;
    }
}
