//! Takes each move of a route through its phases. The core's planner decides every action; this controller
//! only reads the brokers, writes to them, and commits the phases that have ended.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use tandem_core::base::{ClusterName, Revision, RouteName};
use tandem_core::fleet::{Cluster, MoveCommand};
use tandem_core::moves::{MoveAction, MoveObservations, MoveSnapshot, PhaseTracker};
use tandem_core::state::Command;
use tandem_core::topology::Step;
use tandem_proto::v1::ListEdgesRequest;
use tandem_rabbitmq::{ManagementClient, ManagementError};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::runner::{Controller, fail_if_any};
use crate::brokers::rabbitmq::call_any_broker;
use crate::clock;
use crate::node::Node;

/// The least pause between two rounds.
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
/// How long the controller waits for a change of the state, and the longest rest that the brokers get.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const MOVES_PER_ROUND: usize = 256;

pub(super) struct MoveController {
    node: Arc<Node>,
    changes: watch::Receiver<()>,
    trackers: BTreeMap<RouteName, PhaseTracker>,
    /// The last route of a full round. The next round goes on after it.
    cursor: Option<RouteName>,
    /// The rest that the brokers get after a round in which no phase ended.
    rest: Duration,
}

impl MoveController {
    pub(super) fn new(node: Arc<Node>) -> Self {
        let changes = node.store.subscribe();
        Self { node, changes, trackers: BTreeMap::new(), cursor: None, rest: Duration::ZERO }
    }

    fn forget_all(&mut self) {
        self.trackers.clear();
        self.node.store.move_progress.lock().clear();
    }

    /// Returns the moves for this round, and drops the trackers of phases that are over.
    fn next_batch(&mut self) -> Vec<MoveSnapshot> {
        let state = self.node.store.state();
        self.trackers.retain(|name, tracker| {
            state.fleet().moves().get(name).is_some_and(|it| it.since == tracker.since())
        });
        let after = self.cursor.take().map_or(Bound::Unbounded, Bound::Excluded);
        let names = state.fleet().moves().range((after, Bound::Unbounded)).take(MOVES_PER_ROUND);
        let batch: Vec<_> = names.filter_map(|(name, _)| MoveSnapshot::new(&state, name)).collect();
        self.cursor = batch.get(MOVES_PER_ROUND - 1).map(|last| last.route.name.clone());
        batch
    }
}

impl Controller for MoveController {
    const NAME: &'static str = "moves";

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        self.rest = Duration::ZERO;
        if self.node.store.state().fleet().moves().is_empty() {
            self.forget_all();
            return Ok(());
        }
        self.node.require_current_state().await.inspect_err(|_| self.forget_all())?;
        let snapshots = tokio::task::block_in_place(|| self.next_batch());

        let (began, mut ended, node) = (Instant::now(), Vec::new(), &*self.node);
        let mut executor = MoveExecutor::new(node);
        for snapshot in snapshots {
            let (name, since) = (&snapshot.route.name, snapshot.moving.since);
            // The move may have been cancelled while the earlier ones were worked on.
            if node
                .store
                .state()
                .fleet()
                .moves()
                .get(name)
                .is_none_or(|moving| moving.since != since)
            {
                continue;
            }
            let tracker = self
                .trackers
                .entry(name.clone())
                .or_insert_with(|| PhaseTracker::new(since, clock::tick()));
            match executor.drive(&snapshot, tracker).await {
                Ok(end) => {
                    self.trackers.remove(name);
                    ended.push(end);
                }
                Err(waiting_for) => {
                    _ = node.store.move_progress.lock().insert(name.clone(), waiting_for)
                }
            }
        }
        let failures = executor.into_failures();
        node.store.move_progress.lock().retain(|name, _| self.trackers.contains_key(name));
        if ended.is_empty() {
            self.rest = began.elapsed().min(LONGEST_PAUSE);
        } else {
            node.commit_as_leader(Command::Move(MoveCommand::Advance(ended))).await?;
        }
        fail_if_any(&failures)
    }

    async fn wait(&mut self) {
        sleep(self.rest + SHORTEST_PAUSE).await;
        let _ = timeout(LONGEST_PAUSE, self.changes.changed()).await;
    }
}

impl Drop for MoveController {
    fn drop(&mut self) {
        self.forget_all();
    }
}

/// Carries out the planner's actions for one round. The moves of the round share what it has read.
struct MoveExecutor<'a> {
    node: &'a Node,
    observed: MoveObservations,
    /// For each cluster, the broker that answered last. Writes go to that one.
    apis: BTreeMap<ClusterName, ManagementClient>,
    failures: Vec<String>,
}

impl<'a> MoveExecutor<'a> {
    fn new(node: &'a Node) -> Self {
        let (observed, apis, failures) = Default::default();
        Self { node, observed, apis, failures }
    }

    fn into_failures(self) -> Vec<String> {
        self.failures
    }

    /// Takes one move as far as it can go in this round. Returns the end of its phase, to be committed, or
    /// else what it is waiting for.
    async fn drive(
        &mut self,
        snapshot: &MoveSnapshot,
        tracker: &mut PhaseTracker,
    ) -> Result<(RouteName, Revision, Option<String>), String> {
        let (route, vhost) = (&snapshot.route.name, &snapshot.route.vhost);
        let key = |cluster: &Cluster| (cluster.spec.name.clone(), vhost.clone());
        tracker.start_round();
        loop {
            match snapshot.next_action(&self.observed, tracker, clock::tick()) {
                MoveAction::ReadTopology(cluster) => {
                    let vhosts = BTreeSet::from([vhost.clone()]);
                    let survey =
                        async |api: ManagementClient| Ok((api.survey(&vhosts).await?, api));
                    let survey = self.call(cluster, survey).await;
                    self.observed.surveys.insert(key(cluster), survey);
                }
                MoveAction::ReadUsage(cluster) => {
                    let usage = async |api: ManagementClient| Ok((api.usage(vhost).await?, api));
                    let usage = self.call(cluster, usage).await;
                    self.observed.usages.insert(key(cluster), usage);
                }
                MoveAction::ReadPermissions(cluster) => {
                    let held = async |api: ManagementClient| Ok((api.logins().await?, api));
                    let held = self.call(cluster, held).await;
                    self.observed.permissions.insert(cluster.spec.name.clone(), held);
                }
                MoveAction::ListLaggingEdges => {
                    let request =
                        ListEdgesRequest { route: route.to_string(), ..Default::default() };
                    let mut edges = self.node.gather_edges(&request).await;
                    edges.retain(|edge| edge.connected && !edge.lagging_routes.is_empty());
                    let names = edges.into_iter().map(|edge| edge.name).collect();
                    self.observed.lagging_edges.insert(route.clone(), names);
                }
                MoveAction::Prepare(cluster, steps) => self.write(cluster, steps).await?,
                MoveAction::Fence(cluster, steps) => {
                    self.observed.permissions.remove(&cluster.spec.name);
                    self.write(cluster, steps).await?;
                }
                MoveAction::Disconnect(cluster) => {
                    let close = async |api: ManagementClient| {
                        Ok((api.disconnect(|client| snapshot.must_close(client)).await?, api))
                    };
                    let closed = self.call(cluster, close).await;
                    closed.map_err(|error| format!("{}: {error}", cluster.spec.name))?;
                }
                MoveAction::Wait(what) => return Err(what),
                MoveAction::EndPhase(end) => return Ok(end),
            }
        }
    }

    /// Makes `call` on the first broker of `cluster` that answers.
    async fn call<T, F: Future<Output = Result<(T, ManagementClient), ManagementError>>>(
        &mut self,
        cluster: &Cluster,
        call: impl Fn(ManagementClient) -> F,
    ) -> Result<T, String> {
        let name = &cluster.spec.name;
        match call_any_broker(self.node.rabbitmq_accesses(cluster), call).await {
            Ok((answer, api)) => {
                self.apis.insert(name.clone(), api);
                Ok(answer)
            }
            Err(error) => {
                self.failures.push(format!("{name}: {error}"));
                Err(error.to_string())
            }
        }
    }

    /// Takes `steps` in order, and stops at the first that fails.
    async fn write(&mut self, cluster: &Cluster, steps: Vec<Step>) -> Result<(), String> {
        let name = &cluster.spec.name;
        // The planner makes steps only from a reading, so a broker of the cluster has answered.
        let api = self.apis.get(name).ok_or_else(|| format!("{name} to answer"))?;
        for step in steps {
            if let Err(error) = api.apply_step(&step).await {
                self.failures.push(format!("cannot {step} on {name}: {error}"));
                return Err(format!("{name} to {step}: {error}"));
            }
        }
        Ok(())
    }
}
