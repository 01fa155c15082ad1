//! Keeps each cluster's users and permissions in line with the applications' keys and grants.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::StreamExt;
use tandem_core::apps::AppCommand;
use tandem_core::base::{ClusterName, Revision};
use tandem_core::planning::{LoginPlan, LoginPlanner};
use tandem_core::spec::Sync;
use tandem_core::state::{Command, State};
use tandem_rabbitmq::ManagementClient;
use tokio::sync::{Semaphore, watch};
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep, timeout};

use super::runner::{Controller, Workers, run};
use crate::brokers::rabbitmq::call_any_broker;
use crate::node::Node;

const SUPERVISOR_INTERVAL: Duration = Duration::from_millis(50);
/// The pause between two checks for drift. It is also at least ten times as long as a check takes.
const INTERVAL: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const CLUSTERS_AT_ONCE: usize = 8;
const STEPS_AT_ONCE: usize = 4;

/// Returns the clusters that are up, and whose pair is fully synchronised and has ever had keys.
fn managed_clusters(state: &State) -> BTreeSet<ClusterName> {
    let pairs = state.apps().logins_changed().keys().filter(|name| {
        state.fleet().pairs().get(*name).is_some_and(|pair| pair.spec.sync == Sync::Full)
    });
    let up = state.fleet().clusters_of(pairs).filter(|cluster| !cluster.is_down());
    up.map(|cluster| cluster.spec.name.clone()).collect()
}

/// Returns the revision that last changed which users the cluster should have.
fn last_change(node: &Node, cluster: &ClusterName) -> Option<Revision> {
    let state = node.store.state();
    state.apps().logins_changed().get(&state.fleet().pair_of(cluster)?.spec.name).copied()
}

/// Keeps a [`UserReconciler`] running for each managed cluster.
pub(super) struct UserSupervisor {
    node: Arc<Node>,
    changes: watch::Receiver<()>,
    workers: Workers<ClusterName>,
    permits: Arc<Semaphore>,
}

impl UserSupervisor {
    pub(super) fn new(node: Arc<Node>) -> Self {
        let mut changes = node.store.subscribe();
        changes.mark_changed();
        Self {
            node,
            changes,
            workers: Workers::new(),
            permits: Arc::new(Semaphore::new(CLUSTERS_AT_ONCE)),
        }
    }
}

impl Controller for UserSupervisor {
    const NAME: &'static str = "user_supervisor";

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        if !self.changes.has_changed().unwrap_or_default() {
            return Ok(());
        }
        self.changes.mark_unchanged();
        let clusters = managed_clusters(&self.node.store.state());
        self.workers.retain(|name| clusters.contains(name));
        for cluster in clusters {
            self.workers.ensure(cluster.clone(), || {
                run(UserReconciler::new(Arc::clone(&self.node), cluster, Arc::clone(&self.permits)))
            });
        }
        Ok(())
    }

    async fn wait(&mut self) {
        sleep(SUPERVISOR_INTERVAL).await;
    }
}

/// Reconciles the users of one cluster.
struct UserReconciler {
    node: Arc<Node>,
    cluster: ClusterName,
    /// Shared by all clusters. A round holds one.
    permits: Arc<Semaphore>,
    /// The users that have been stopped, until their direct connections are closed. It is `None` until the
    /// first plan.
    to_close: Option<BTreeSet<String>>,
    /// The value of [`last_change`] when the last round began.
    reconciled: Option<Revision>,
    pause: Duration,
}

impl UserReconciler {
    fn new(node: Arc<Node>, cluster: ClusterName, permits: Arc<Semaphore>) -> Self {
        Self { node, cluster, permits, to_close: None, reconciled: None, pause: INTERVAL }
    }
}

impl Controller for UserReconciler {
    const NAME: &'static str = "user_reconciler";

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        let _permit = self.permits.acquire().await;
        let began = Instant::now();
        self.reconciled = last_change(&self.node, &self.cluster);
        let result = sync_users(&self.node, &self.cluster, &mut self.to_close).await;
        self.pause = if result.is_ok() { INTERVAL.max(began.elapsed() * 10) } else { RETRY_PAUSE };
        result.with_context(|| format!("the users of keys on {} are not up to date", self.cluster))
    }

    async fn wait(&mut self) {
        let mut changes = self.node.store.subscribe();
        let is_unchanged = || last_change(&self.node, &self.cluster) == self.reconciled;
        let changed = async { while is_unchanged() && changes.changed().await.is_ok() {} };
        let _ = timeout(self.pause, changed).await;
    }
}

async fn sync_users(
    node: &Node,
    cluster: &ClusterName,
    to_close: &mut Option<BTreeSet<String>>,
) -> anyhow::Result<()> {
    let (held, api) =
        call_any_broker(node.rabbitmq_accesses_of(cluster), async |api: ManagementClient| {
            Ok((api.logins().await?, api))
        })
        .await?;
    // With an outdated state, a deposed leader would bring a revoked key back.
    node.require_current_state().await?;
    let planned = block_in_place(|| {
        let state = node.store.state();
        let pair = &state.fleet().pair_of(cluster)?.spec.name;
        let is_unsynced = state
            .apps()
            .unsynced_clusters(state.fleet(), [pair], state.revision())
            .contains(cluster);
        let planner = LoginPlanner::new(&state);
        let mut plan = planner.plan(pair, cluster, &held);
        if is_unsynced && to_close.is_none() {
            plan.stopped_users.extend(planner.all_stopped_users(pair));
        }
        Some((plan, is_unsynced.then_some(state.revision())))
    });
    let Some((LoginPlan { steps, stopped_users: stopped }, as_of)) = planned else { return Ok(()) };
    let to_close = to_close.get_or_insert_default();
    to_close.extend(stopped);
    drop(held);

    let mut result = Ok(());
    for stage in steps.chunk_by(|one, next| one.stage() == next.stage()) {
        let taken = futures::stream::iter(0..stage.len()).map(|i| api.apply_step(&stage[i]));
        let mut taken = taken.buffer_unordered(STEPS_AT_ONCE);
        while let Some(one) = taken.next().await {
            // The other steps go on after a refusal, since one of them may revoke a key.
            match one {
                Err(error) if error.is_silence() => return Err(error.into()),
                one => result = result.and(one),
            }
        }
    }
    if !to_close.is_empty() {
        api.disconnect(|client| to_close.contains(&client.user) && !client.is_edge()).await?;
        to_close.clear();
    }
    result?;
    if let Some(as_of) = as_of {
        node.commit_as_leader(Command::Apps(AppCommand::MarkLoginsSynced(cluster.clone(), as_of)))
            .await?;
    }
    Ok(())
}
