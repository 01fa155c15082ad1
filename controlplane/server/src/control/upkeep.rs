//! On the leader, keeps each pair equal and linked, and commits whether it is ready.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::StreamExt;
use tandem_core::command::Command;
use tandem_core::fleet::{PairSpec, Sync};
use tandem_core::names::{ClusterName, PairName};
use tandem_core::readiness::{Pass, PassPart};
use tandem_core::state::State;
use tandem_core::time::Revision;
use tandem_core::topology::{Brief, Demand, LinkWatch, Plan};
use tandem_core::verdict::Health;
use tandem_rabbitmq::{Api, Trouble};
use tokio::sync::{Semaphore, watch};
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::canary::Canaries;
use crate::clock;
use crate::node::Node;

/// How often the state is looked at. It bounds the work that a flood of changes causes.
const ROUND: Duration = Duration::from_millis(100);
/// From the start of one pass to the next, if nothing happens.
const INTERVAL: Duration = Duration::from_secs(5);
/// The same after a pass that changed something, or while a link is in doubt.
const SHORT_INTERVAL: Duration = Duration::from_secs(1);
const PASSES_AT_ONCE: usize = 8;
const STEPS_AT_ONCE: usize = 4;

/// What a pair's next pass should not wait for, if it changes.
#[derive(Clone, PartialEq)]
struct Prompt {
    spec: PairSpec,
    vhosts: BTreeSet<String>,
    healths: Vec<Health>,
    /// When a cluster last came back, if that has not been seen to.
    unchecked: Option<Revision>,
}

fn prompts(state: &State) -> BTreeMap<PairName, Prompt> {
    let prompts = state.vhosts().into_iter().filter_map(|(name, vhosts)| {
        let pair = state.pairs.get(&name).filter(|pair| pair.spec.sync != Sync::Off)?;
        let clusters = pair.spec.clusters.iter().filter_map(|name| state.clusters.get(name));
        let verdicts = clusters.flat_map(|cluster| cluster.verdicts.values());
        let healths = verdicts.map(|committed| committed.verdict.health).collect();
        let unchecked = pair.readiness.unchecked.values().max().copied();
        Some((name, Prompt { spec: pair.spec.clone(), vhosts, healths, unchecked }))
    });
    prompts.collect()
}

pub(super) async fn run(node: Arc<Node>) {
    let mut keepers: BTreeMap<PairName, (watch::Sender<Prompt>, AbortOnDropHandle<()>)> =
        BTreeMap::new();
    let (turns, mut changes) = (Arc::new(Semaphore::new(PASSES_AT_ONCE)), node.store.subscribe());
    loop {
        sleep(ROUND).await;
        if !node.consensus.is_leader() {
            keepers.clear();
            changes.mark_changed();
        } else if changes.has_changed().unwrap_or_default() {
            changes.mark_unchanged();
            let prompts = block_in_place(|| prompts(&node.store.state()));
            keepers.retain(|name, (_, task)| prompts.contains_key(name) && !task.is_finished());
            for (name, prompt) in prompts {
                let (sender, _) = keepers.entry(name).or_insert_with(|| {
                    let (sender, prompts) = watch::channel(prompt.clone());
                    let keeper = Keeper {
                        canaries: Canaries::new(&node),
                        node: Arc::clone(&node),
                        links: LinkWatch::default(),
                        demand: Demand::default(),
                    };
                    (
                        sender,
                        AbortOnDropHandle::new(tokio::spawn(
                            keeper.run(prompts, Arc::clone(&turns)),
                        )),
                    )
                });
                sender.send_if_modified(|old| std::mem::replace(old, prompt) != *old);
            }
        }
    }
}

/// Looks after one pair.
struct Keeper {
    node: Arc<Node>,
    canaries: Canaries,
    links: LinkWatch,
    demand: Demand,
}

impl Keeper {
    async fn run(mut self, mut prompts: watch::Receiver<Prompt>, turns: Arc<Semaphore>) {
        loop {
            let turn = turns.acquire().await;
            let began = Instant::now();
            let Prompt { spec, vhosts, .. } = prompts.borrow_and_update().clone();
            let is_settled = self.pass(&spec.name, vhosts).await.unwrap_or_default();
            drop(turn);
            // The brokers get a rest, however long a pass takes.
            let rest = Instant::now() + began.elapsed().min(INTERVAL) / 2;
            let next = began + if is_settled { INTERVAL } else { SHORT_INTERVAL };
            tokio::select! {
                () = sleep_until(next.max(rest)) => {}
                _ = prompts.changed() => {}
                () = self.canaries.changed() => {}
            }
        }
    }

    /// Gives whether all is as it stays. `None` if something could not be committed.
    async fn pass(&mut self, pair: &PairName, vhosts: BTreeSet<String>) -> Option<bool> {
        let (node, began) = (&self.node, Instant::now());
        // An earlier leader's marks may not have been applied here yet.
        node.consensus.catch_up().await.then_some(())?;
        let mut brief = node.store.state().brief(pair, vhosts, node.me().site.as_str().into())?;
        if brief.is_rocketmq() {
            return super::twins::pass(node, &brief).await;
        }
        let logins = node.link_logins(pair)?;
        let (surveys, apis) = node.survey(&mut brief).await;
        let mut plan =
            block_in_place(|| brief.plan(&surveys, &logins, &mut self.demand, clock::tick()));
        let commit = async |part: PassPart| {
            node.decide(Command::Pass(Pass { pair: pair.clone(), as_of: brief.as_of, part })).await
        };
        let (marks, wiped) = (std::mem::take(&mut plan.marks), plan.wiped.clone());
        let unfilled = plan.unfilled.clone();
        if !marks.is_empty() || !wiped.is_empty() || !unfilled.is_empty() {
            commit(PassPart::Planned { marks, wiped, unfilled }).await?;
        }
        if let Some(links) = plan.exchange_links.take().filter(|it| *it != *brief.exchange_links) {
            commit(PassPart::ExchangeLinks(links)).await?;
        }

        let results = carry_out(node, &brief, &plan, &apis).await?;
        let errors: Vec<Option<String>> = (results.iter())
            .map(|result| Some(result.as_ref()?.as_ref().err()?.to_string()))
            .collect();
        let (mut left, mut done) = (Vec::new(), BTreeMap::<ClusterName, Vec<String>>::new());
        for ((step, result), error) in plan.steps.iter().zip(&results).zip(&errors) {
            match result {
                Some(Ok(())) => {
                    done.entry(step.cluster.clone()).or_default().push(step.to_string())
                }
                _ => left.push((step, error.as_deref())),
            }
        }
        for (cluster, name) in plan.names.iter().filter(|_| brief.pair.sync == Sync::Full) {
            done.entry(cluster.clone())
                .or_default()
                .push(format!("set the cluster's name to {name:?}"));
        }
        for (i, link) in self.links.stuck(&brief, &surveys, clock::tick()) {
            let (cluster, Some(api)) = (&brief.clusters[i].spec.name, &apis[i]) else { continue };
            match api.restart_link(link).await {
                Ok(()) => done
                    .entry(cluster.clone())
                    .or_default()
                    .push(format!("restart the link of {}", link.object)),
                Err(error) => tracing::warn!(%cluster, %error, "a stuck link cannot be restarted"),
            }
        }
        let changes: BTreeMap<ClusterName, String> =
            done.into_iter().map(|(cluster, steps)| (cluster, tandem_core::some(&steps))).collect();
        metrics::counter!("tandem_broker_writes_total")
            .increment(results.iter().flatten().count() as u64);

        self.canaries.keep(if plan.linked { brief.canaries() } else { Vec::new() });
        let links = self.links.judge(&brief, &surveys, &self.canaries.crossings(), clock::tick());
        let (complete, findings, is_settled) =
            (plan.complete, brief.storable(plan.findings(left)), changes.is_empty());
        let after = brief.readiness.after(complete, findings.clone(), links.clone());
        if !is_settled
            || !plan.wiped.is_empty()
            || !plan.unfilled.is_empty()
            || after != brief.readiness
        {
            commit(PassPart::Done { complete, findings, links, changes }).await?;
        }
        metrics::histogram!("tandem_pass_seconds").record(began.elapsed());
        Some(is_settled && !self.links.is_in_doubt(clock::tick()))
    }
}

/// The result of each step, or `None` where it was not tried. It starts none once the plan is out of
/// date, but waits for those under way: a broker that is hung up on stores a policy and starts no link.
async fn carry_out(
    node: &Node,
    brief: &Brief,
    plan: &Plan,
    apis: &[Option<Api>],
) -> Option<Vec<Option<Result<(), Trouble>>>> {
    let mut results = vec![None; plan.steps.len()];
    // The surveys took time, in which another node may have come to lead.
    (plan.steps.is_empty() || node.consensus.catch_up().await).then_some(())?;
    let api = |name: &ClusterName| {
        let mut all = brief.clusters.iter().zip(apis);
        all.find(|(cluster, _)| cluster.spec.name == *name)?.1.as_ref()
    };
    let (is_stale, is_hopeless) = (AtomicBool::new(false), AtomicBool::new(false));
    let take_in_turn = async |steps: Vec<usize>| {
        let mut taken = Vec::new();
        for i in steps {
            let step = &plan.steps[i];
            let api = api(&step.cluster)
                .filter(|_| node.store.state().is_current(brief, &step.key.vhost));
            is_stale.fetch_or(api.is_none(), Relaxed);
            let Some(api) = api.filter(|_| !is_stale.load(Relaxed) && !is_hopeless.load(Relaxed))
            else {
                break;
            };
            let result = api.take(step).await;
            // Every other step would wait out its limit too.
            is_hopeless.fetch_or(result.as_ref().is_err_and(Trouble::is_silence), Relaxed);
            taken.push((i, result));
        }
        taken
    };
    for (name, shown) in plan.names.iter().filter(|_| brief.pair.sync == Sync::Full) {
        // Links that began without it would each take their own broker's name.
        api(name)?
            .name_cluster(shown)
            .await
            .inspect_err(|error| {
                tracing::warn!(cluster = %name, %error, "the cluster's name cannot be set");
            })
            .ok()?;
    }
    let stages = if brief.pair.sync == Sync::Full { plan.stages() } else { Vec::new() };
    for stage in stages {
        let taken = futures::stream::iter(stage).map(take_in_turn).buffer_unordered(STEPS_AT_ONCE);
        for (i, result) in taken.concat().await {
            results[i] = Some(result);
        }
    }
    (!is_stale.into_inner()).then_some(results)
}
