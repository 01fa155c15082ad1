//! Keeps the two clusters of each pair equal and linked, and commits whether the pair is ready to fail over.
//!
//! One round for a pair is called a pass. It surveys both clusters, has the core plan the steps that remove
//! the differences, takes those steps, and commits what it changed and what is still wrong.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures::StreamExt;
use futures::future::try_join_all;
use tandem_core::base::{ClusterName, PairName, Revision};
use tandem_core::fleet::{Pass, PassPart};
use tandem_core::health::Health;
use tandem_core::spec::{PairSpec, Sync};
use tandem_core::state::{Command, State};
use tandem_core::topology::{DirectClientHistory, LinkMonitor, PassInput, Plan, Step, Survey};
use tandem_rabbitmq::{ManagementClient, ManagementError};
use tokio::sync::{Semaphore, watch};
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep, sleep_until};

use super::canary::Canaries;
use super::rocketmq_sync;
use super::runner::{Controller, Workers, fail_if_any, run};
use crate::clock;
use crate::node::Node;

/// How often the supervisor reads the state. This bounds the work that a flood of changes can cause.
const SUPERVISOR_INTERVAL: Duration = Duration::from_millis(100);
/// The time from the start of one pass to the start of the next, if nothing happens.
const INTERVAL: Duration = Duration::from_secs(5);
/// Used instead of [`INTERVAL`] after a pass that changed something, or while a link is not known to work.
const SHORT_INTERVAL: Duration = Duration::from_secs(1);
const PASSES_AT_ONCE: usize = 8;
const STEPS_AT_ONCE: usize = 4;

/// The parts of the state whose change starts a pair's next pass at once.
#[derive(Clone, PartialEq)]
struct PairInputs {
    spec: PairSpec,
    vhosts: BTreeSet<String>,
    healths: Vec<Health>,
    /// The revision at which a cluster last came back, if no pass has checked it since.
    unchecked: Option<Revision>,
    /// If it has protected queues, the revision of its keys' users, whose permissions a pass must mirror.
    logins: Vec<Revision>,
    /// The passwords of Tandem's own users come from this key.
    seal_key_id: u64,
}

fn pair_inputs(state: &State) -> BTreeMap<PairName, PairInputs> {
    let inputs = state.fleet().vhosts().into_iter().filter_map(|(name, vhosts)| {
        let pair = state.fleet().pairs().get(&name).filter(|pair| pair.spec.sync != Sync::Off)?;
        let clusters =
            pair.spec.clusters.iter().filter_map(|name| state.fleet().clusters().get(name));
        let verdicts = clusters.flat_map(|cluster| cluster.verdicts.values());
        let healths = verdicts.map(|committed| committed.verdict.health).collect();
        let unchecked = pair.readiness.unchecked.values().max().copied();
        let protected = pair.spec.clusters.iter().filter(|_| !pair.protection.is_empty());
        let logins = protected.map(|it| state.apps().logins_synced_at(it)).collect();
        let (spec, seal_key_id) = (pair.spec.clone(), state.sealing().key_id);
        Some((name, PairInputs { spec, vhosts, healths, unchecked, logins, seal_key_id }))
    });
    inputs.collect()
}

/// Keeps a [`PairReconciler`] running for each pair whose `sync` is not off, and passes it its inputs.
pub(super) struct TopologySupervisor {
    node: Arc<Node>,
    changes: watch::Receiver<()>,
    workers: Workers<PairName>,
    inputs: BTreeMap<PairName, watch::Sender<PairInputs>>,
    permits: Arc<Semaphore>,
}

impl TopologySupervisor {
    pub(super) fn new(node: Arc<Node>) -> Self {
        let mut changes = node.store.subscribe();
        changes.mark_changed();
        let permits = Arc::new(Semaphore::new(PASSES_AT_ONCE));
        Self { node, changes, workers: Workers::new(), inputs: BTreeMap::new(), permits }
    }
}

impl Controller for TopologySupervisor {
    const NAME: &'static str = "topology_supervisor";

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        if !self.changes.has_changed().unwrap_or_default() {
            return Ok(());
        }
        self.changes.mark_unchanged();
        let pairs = block_in_place(|| pair_inputs(&self.node.store.state()));
        self.workers.retain(|name| pairs.contains_key(name));
        self.inputs.retain(|name, _| pairs.contains_key(name));
        for (name, inputs) in pairs {
            let sender = self
                .inputs
                .entry(name.clone())
                .or_insert_with(|| watch::Sender::new(inputs.clone()));
            sender.send_if_modified(|old| std::mem::replace(old, inputs) != *old);
            self.workers.ensure(name, || {
                run(PairReconciler::new(
                    Arc::clone(&self.node),
                    sender.subscribe(),
                    Arc::clone(&self.permits),
                ))
            });
        }
        Ok(())
    }

    async fn wait(&mut self) {
        sleep(SUPERVISOR_INTERVAL).await;
    }
}

/// Runs the passes for one pair.
struct PairReconciler {
    node: Arc<Node>,
    inputs: watch::Receiver<PairInputs>,
    /// Shared by all pairs. A pass holds one.
    permits: Arc<Semaphore>,
    canaries: Canaries,
    links: LinkMonitor,
    demand: DirectClientHistory,
    next_pass: Instant,
}

impl PairReconciler {
    fn new(node: Arc<Node>, inputs: watch::Receiver<PairInputs>, permits: Arc<Semaphore>) -> Self {
        let (canaries, links, demand) =
            (Canaries::new(&node), LinkMonitor::default(), DirectClientHistory::default());
        Self { node, inputs, permits, canaries, links, demand, next_pass: Instant::now() }
    }

    /// Runs one pass, and returns whether the pair is settled: the pass changed nothing, and no link is in
    /// doubt. A failed survey or step does not end the pass: it becomes a finding, and is added to `failures`.
    async fn pass(
        &mut self,
        pair: &PairName,
        vhosts: BTreeSet<String>,
        failures: &mut Vec<String>,
    ) -> anyhow::Result<bool> {
        let (node, began) = (&self.node, Instant::now());
        // An earlier leader's marks may not have been applied here yet.
        node.require_current_state().await?;
        let input =
            PassInput::new(&node.store.state(), pair, vhosts, node.me().site.as_str().into());
        let Some(mut input) = input else { return Ok(false) };
        if input.is_rocketmq() {
            return rocketmq_sync::sync_pair(node, &input, failures).await;
        }
        let logins = node.link_logins(pair).context("cannot derive the passwords of its links")?;
        let (surveys, apis) = node.survey(&mut input).await;
        failures.extend(failed_surveys(&input, &surveys));
        let mut plan =
            block_in_place(|| input.plan(&surveys, &logins, &mut self.demand, clock::tick()));
        let commit = async |part: PassPart| {
            node.commit_as_leader(Command::Pass(Pass {
                pair: pair.clone(),
                as_of: input.as_of,
                part,
            }))
            .await
        };
        for part in plan.take_first_parts(&input) {
            commit(part).await?;
        }

        let results = carry_out(node, &input, &plan, &apis).await?;
        let Applied { mut done, left } = Applied::new(&input, &plan, &results);
        failures.extend(plan.steps.iter().zip(&results).filter_map(
            |(step, result)| match result {
                None | Some(Ok(()) | Err(ManagementError::Withheld(_))) => None,
                Some(Err(error)) => Some(format!("cannot {step} on {}: {error}", step.cluster)),
            },
        ));
        if plan.protection != *input.protection {
            commit(PassPart::Protection(plan.protection.clone())).await?;
        }
        let is_stamped = write_stamps(node, &input, &plan, &apis, failures).await?;
        let steps = plan.steps.iter().zip(results.iter().map(|it| *it == Some(Ok(()))));
        let marks =
            plan.record_changes_after(steps.chain(plan.stamps.iter().map(|it| (it, is_stamped))));
        if !marks.is_empty() {
            commit(PassPart::recording(marks)).await?;
        }
        for (i, link) in self.links.links_to_restart(&input, &surveys, clock::tick()) {
            let (cluster, Some(api)) = (&input.clusters[i].spec.name, &apis[i]) else { continue };
            let restart = format!("restart the link of {}", link.object);
            match api.restart_link(link).await {
                Ok(()) => done.entry(cluster.clone()).or_default().push(restart),
                Err(error) => failures.push(format!("cannot {restart} on {cluster}: {error}")),
            }
        }
        let changes: BTreeMap<ClusterName, String> = done
            .into_iter()
            .map(|(cluster, steps)| (cluster, tandem_core::base::short_list(&steps)))
            .collect();
        metrics::counter!("tandem_broker_writes_total")
            .increment(results.iter().flatten().count() as u64);

        self.canaries.sync(if plan.linked { input.canaries() } else { Vec::new() });
        let links = self.links.judge(&input, &surveys, &self.canaries.crossings(), clock::tick());
        let findings = input
            .storable(plan.findings(left.iter().map(|(step, error)| (*step, error.as_deref()))));
        let (complete, is_settled) = (plan.complete, changes.is_empty());
        let after = input.readiness.after_pass(complete, findings.clone(), links.clone());
        if !is_settled
            || !plan.wiped.is_empty()
            || !plan.unfilled.is_empty()
            || after != input.readiness
        {
            commit(PassPart::Done { complete, findings, links, changes }).await?;
        }
        metrics::histogram!("tandem_pass_seconds").record(began.elapsed());
        Ok(is_settled && !self.links.is_in_doubt(clock::tick()))
    }
}

impl Controller for PairReconciler {
    const NAME: &'static str = "topology_reconciler";

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        let _permit = Arc::clone(&self.permits).acquire_owned().await;
        let (began, mut failures) = (Instant::now(), Vec::new());
        let PairInputs { spec, vhosts, .. } = self.inputs.borrow_and_update().clone();
        let is_settled = self.pass(&spec.name, vhosts, &mut failures).await;
        // The brokers get a rest, however long a pass takes.
        let rest = Instant::now() + began.elapsed().min(INTERVAL) / 2;
        let interval = if matches!(is_settled, Ok(true)) { INTERVAL } else { SHORT_INTERVAL };
        self.next_pass = rest.max(began + interval);
        is_settled
            .and_then(|_| fail_if_any(&failures))
            .with_context(|| format!("pair {}", spec.name))
    }

    async fn wait(&mut self) {
        tokio::select! {
            () = sleep_until(self.next_pass) => {}
            Ok(()) = self.inputs.changed() => {}
            () = self.canaries.changed() => {}
        }
    }
}

/// Writes the plan's stamps, and returns whether all were written. A failure is added to `failures`.
async fn write_stamps(
    node: &Node,
    input: &PassInput,
    plan: &Plan,
    apis: &[Option<ManagementClient>],
    failures: &mut Vec<String>,
) -> anyhow::Result<bool> {
    // If the plan's own changes to the record were dropped, a new stamp would hide what they were about.
    ensure!(
        plan.stamps.is_empty() || input.is_current(&node.store.state(), ""),
        "the plan went out of date during the pass"
    );
    let stamps = plan.stamps.iter().zip(apis.iter().flatten());
    let stamped = try_join_all(stamps.map(|(step, api)| api.apply_step(step))).await;
    failures.extend(stamped.as_ref().err().map(|error| format!("cannot write the stamp: {error}")));
    Ok(stamped.is_ok())
}

/// Describes the surveys that were tried and failed. A cluster that is known to be down is not surveyed.
fn failed_surveys(input: &PassInput, surveys: &[Result<Survey, String>]) -> Vec<String> {
    let tried =
        input.clusters.iter().zip(surveys).filter(|(it, _)| input.reason_to_skip(it).is_none());
    let failed = tried.filter_map(|(cluster, survey)| {
        Some(format!("cannot survey {}: {}", cluster.spec.name, survey.as_ref().err()?))
    });
    failed.collect()
}

/// The result of a step, or `None` if it was not tried.
type StepResult = Option<Result<(), ManagementError>>;

/// What became of the steps of a plan.
struct Applied<'a> {
    /// What was changed on each cluster.
    done: BTreeMap<ClusterName, Vec<String>>,
    /// The steps that remain, each with its error if it was tried.
    left: Vec<(&'a Step, Option<String>)>,
}

impl<'a> Applied<'a> {
    fn new(input: &PassInput, plan: &'a Plan, results: &[StepResult]) -> Self {
        let (mut left, mut done) = (Vec::new(), BTreeMap::<ClusterName, Vec<String>>::new());
        for (step, result) in plan.steps.iter().zip(results) {
            match result {
                Some(Ok(())) => {
                    done.entry(step.cluster.clone()).or_default().push(step.to_string())
                }
                Some(Err(error)) => left.push((step, Some(error.to_string()))),
                None => left.push((step, None)),
            }
        }
        for (cluster, name) in plan.cluster_names.iter().filter(|_| input.pair.sync == Sync::Full) {
            done.entry(cluster.clone())
                .or_default()
                .push(format!("set the cluster's name to {name:?}"));
        }
        Self { done, left }
    }
}

/// Returns the index of each of `steps` whose queue is not known to be empty, with the error for it. A broker's own
/// check leaves out the unacknowledged messages, and a quorum queue has none.
async fn unless_empty(
    api: &ManagementClient,
    steps: &[(usize, &Step)],
) -> Vec<(usize, ManagementError)> {
    let queues = steps.iter().map(|(_, step)| &step.key).collect();
    let counts = api.recent_counts(&queues, steps.iter().any(|(_, step)| step.is_ordered)).await;
    let errors = steps.iter().filter_map(|(i, step)| match &counts {
        Ok(counts) if counts.get(&step.key) == Some(&Some(0)) => None,
        Ok(_) => Some((*i, ManagementError::Withheld("the queue is not empty".into()))),
        Err(error) => Some((*i, error.clone())),
    });
    errors.collect()
}

/// Takes the plan's steps, and returns one result for each. Once the plan is out of date it starts no more
/// steps, but it waits for those under way: if a call is cut off, the broker stores a policy without starting
/// its link.
async fn carry_out(
    node: &Node,
    input: &PassInput,
    plan: &Plan,
    apis: &[Option<ManagementClient>],
) -> anyhow::Result<Vec<StepResult>> {
    let mut results = vec![None; plan.steps.len()];
    // The surveys took time, in which another node may have come to lead.
    if !plan.steps.is_empty() || !plan.stamps.is_empty() {
        node.require_current_state().await?;
    }
    let api = |name: &ClusterName| {
        let mut all = input.clusters.iter().zip(apis);
        all.find(|(cluster, _)| cluster.spec.name == *name)?.1.as_ref()
    };
    let (is_stale, is_silent) = (AtomicBool::new(false), AtomicBool::new(false));
    let is_allowed = |step: &Step| input.pair.sync == Sync::Full || step.is_ordered;
    let take_in_turn = async |steps: Vec<usize>| {
        let mut taken = Vec::new();
        for i in steps.into_iter().filter(|i| is_allowed(&plan.steps[*i])) {
            let step = &plan.steps[i];
            let guard = step.guard.as_ref();
            let absence = guard.and_then(|it| Some((api(it.absent_from.as_ref()?)?, &it.expected)));
            let api = api(&step.cluster)
                .filter(|_| input.is_current(&node.store.state(), &step.key.vhost));
            is_stale.fetch_or(api.is_none(), Relaxed);
            let Some(api) = api.filter(|_| !is_stale.load(Relaxed) && !is_silent.load(Relaxed))
            else {
                break;
            };
            let result = async {
                if let Some((other, settings)) = absence {
                    other.confirm_absence(&step.key, settings).await?;
                }
                api.apply_step(step).await
            };
            let result = result.await;
            // If the broker is silent, every other step would only time out too.
            is_silent.fetch_or(result.as_ref().is_err_and(ManagementError::is_silence), Relaxed);
            taken.push((i, result));
        }
        taken
    };
    for (name, shown) in plan.cluster_names.iter().filter(|_| input.pair.sync == Sync::Full) {
        // Links that start before the cluster has a name would each use their own broker's name.
        let context = || format!("cannot set the cluster name of {name}");
        api(name).with_context(context)?.name_cluster(shown).await.with_context(context)?;
    }
    for mut stage in plan.stages() {
        for (name, api) in input.pair.clusters.iter().filter_map(|name| Some((name, api(name)?))) {
            let own = stage.iter().flatten().map(|i| (*i, &plan.steps[*i]));
            let own: Vec<_> = own
                .filter(|(_, it)| it.cluster == *name && it.needs_empty_queue() && is_allowed(it))
                .collect();
            for (i, error) in unless_empty(api, &own).await {
                results[i] = Some(Err(error));
            }
        }
        stage.iter_mut().for_each(|list| list.retain(|i| results[*i].is_none()));
        let taken = futures::stream::iter(stage).map(take_in_turn).buffer_unordered(STEPS_AT_ONCE);
        for (i, result) in taken.concat().await {
            results[i] = Some(result);
        }
    }
    ensure!(!is_stale.into_inner(), "the plan went out of date during the pass");
    Ok(results)
}
