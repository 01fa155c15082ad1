//! On the leader, takes each move through its phases.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use tandem_core::command::Command;
use tandem_core::moves::{Errand, MoveOrder, Phase, Quiet, Usage};
use tandem_core::names::{ClusterName, RouteName};
use tandem_core::state::Cluster;
use tandem_core::time::{Revision, Tick};
use tandem_core::topology::{Objects, Step, Survey};
use tandem_proto::v1 as api;
use tandem_rabbitmq::{Api, Trouble};
use tokio::time::{Instant, sleep, timeout};

use crate::brokers::{ask, reachable};
use crate::clock;
use crate::node::Node;

const SHORTEST_ROUND: Duration = Duration::from_millis(50);
const LONGEST_ROUND: Duration = Duration::from_secs(1);
const ERRANDS_PER_ROUND: usize = 256;
/// How long a phase waits for an edge that lags. The fence is for those that never catch up.
const EDGES_LIMIT: Duration = Duration::from_secs(10);
/// How long a broker may take to list a connection.
const LISTING_LAG: Duration = Duration::from_secs(6);

/// What is known of one phase of one move.
struct Memory {
    since: Revision,
    began: Tick,
    fenced: Option<Tick>,
    quiet: Quiet,
    unlisted: Option<BTreeSet<String>>,
}

enum Halt {
    Waiting(String),
    GivenUp(String),
}

fn wait_for(what: Option<String>) -> Result<(), Halt> {
    what.map_or(Ok(()), |what| Err(Halt::Waiting(what)))
}

fn await_permissions(clusters: Vec<ClusterName>) -> Result<(), Halt> {
    wait_for(
        (!clusters.is_empty()).then(|| format!("permissions on {}", tandem_core::some(&clusters))),
    )
}

pub(super) async fn run(node: Arc<Node>) {
    let (mut memories, mut last): (BTreeMap<RouteName, Memory>, Option<RouteName>) =
        Default::default();
    let mut changes = node.store.subscribe();
    loop {
        sleep(SHORTEST_ROUND).await;
        let _ = timeout(LONGEST_ROUND, changes.changed()).await;
        let is_due = node.consensus.is_leader() && !node.store.state().moves.is_empty();
        if !is_due || !node.consensus.catch_up().await {
            memories.clear();
            node.store.progress.lock().clear();
            continue;
        }
        let errands: Vec<Errand> = tokio::task::block_in_place(|| {
            let state = node.store.state();
            memories.retain(|name, memory| {
                state.moves.get(name).is_some_and(|it| it.since == memory.since)
            });
            let after = last.take().map_or(Bound::Unbounded, Bound::Excluded);
            let names = state.moves.range((after, Bound::Unbounded)).take(ERRANDS_PER_ROUND);
            names.filter_map(|(name, _)| state.errand(name)).collect()
        });
        last = errands.get(ERRANDS_PER_ROUND - 1).map(|errand| errand.route.name.clone());

        let (began, mut ended) = (Instant::now(), Vec::new());
        let mut round = Round {
            node: &node,
            surveys: BTreeMap::new(),
            usages: BTreeMap::new(),
            logins: BTreeMap::new(),
        };
        for errand in errands {
            let (name, since) = (errand.route.name.clone(), errand.moving.since);
            // It may have been cancelled while the others were seen to.
            if node.store.state().moves.get(&name).is_none_or(|moving| moving.since != since) {
                continue;
            }
            let new = Memory {
                since,
                began: clock::tick(),
                fenced: None,
                quiet: Quiet::default(),
                unlisted: None,
            };
            match round.work(&errand, memories.entry(name.clone()).or_insert(new)).await {
                Ok(()) => ended.push((name, since, None)),
                Err(Halt::GivenUp(cause)) => ended.push((name, since, Some(cause))),
                Err(Halt::Waiting(what)) => _ = node.store.progress.lock().insert(name, what),
            }
        }
        drop(round);
        ended.iter().for_each(|(name, ..)| _ = memories.remove(name));
        node.store.progress.lock().retain(|name, _| memories.contains_key(name));
        if ended.is_empty() {
            // The brokers get a rest.
            sleep(began.elapsed().min(LONGEST_ROUND)).await;
        } else {
            node.decide(Command::Move(MoveOrder::Advance(ended))).await;
        }
    }
}

type Readings<T> = BTreeMap<(ClusterName, String), Result<T, Trouble>>;

/// The moves of one round share what is read from the brokers.
struct Round<'a> {
    node: &'a Node,
    surveys: Readings<(Arc<Survey>, Api)>,
    usages: Readings<Usage>,
    logins: Readings<(Arc<Objects>, Api)>,
}

fn troubled(cluster: &Cluster) -> impl Fn(Trouble) -> Halt {
    |trouble| Halt::Waiting(format!("{}: {trouble}", cluster.spec.name))
}

async fn read<T: Clone, F: Future<Output = Result<T, Trouble>>>(
    node: &Node,
    readings: &mut Readings<T>,
    (cluster, vhost): (&Cluster, &str),
    question: impl Fn(Api) -> F,
) -> Result<T, Halt> {
    wait_for(cluster.is_down().then(|| format!("{}, which is down", cluster.spec.name)))?;
    let key = (cluster.spec.name.clone(), vhost.to_owned());
    let reading = match readings.remove(&key) {
        Some(reading) => reading,
        None => ask(node.accesses(cluster), question).await,
    };
    readings.entry(key).or_insert(reading).clone().map_err(troubled(cluster))
}

async fn take(api: &Api, cluster: &Cluster, steps: Vec<Step>) -> Result<(), Halt> {
    for step in steps {
        let refused =
            |trouble| Halt::Waiting(format!("{} to {step}: {trouble}", cluster.spec.name));
        api.take(&step).await.map_err(refused)?;
    }
    Ok(())
}

impl Round<'_> {
    async fn survey(
        &mut self,
        errand: &Errand,
        cluster: &Cluster,
    ) -> Result<(Arc<Survey>, Api), Halt> {
        let vhosts = BTreeSet::from([errand.route.vhost.clone()]);
        let question = async |api: Api| Ok((Arc::new(api.survey(&vhosts).await?), api));
        let (survey, api) =
            read(self.node, &mut self.surveys, (cluster, &errand.route.vhost), question).await?;
        wait_for(
            survey.shifted.then(|| format!("{} to list its queues whole", cluster.spec.name)),
        )?;
        Ok((survey, api))
    }

    async fn usages(
        &mut self,
        errand: &Errand,
        wanted: fn(&Cluster) -> bool,
    ) -> Result<Vec<Usage>, Halt> {
        let (vhost, mut usages) = (errand.route.vhost.as_str(), Vec::new());
        for cluster in errand.old.iter().filter(|cluster| wanted(cluster)) {
            usages.push(
                read(self.node, &mut self.usages, (cluster, vhost), async |api: Api| {
                    api.usage(vhost).await
                })
                .await?,
            );
        }
        Ok(usages)
    }

    async fn work(&mut self, errand: &Errand, memory: &mut Memory) -> Result<(), Halt> {
        match errand.moving.phase {
            Phase::Checking | Phase::Preparing => self.prepare(errand).await,
            Phase::Attaching => {
                await_permissions(reachable(&self.node.store.state(), errand.unsettled.clone()))?;
                self.await_edges(errand, memory).await
            }
            Phase::Shifting => {
                self.await_edges(errand, memory).await?;
                let old = self.usages(errand, |old| !old.is_down()).await?;
                wait_for(errand.unlisted(&old, &mut memory.unlisted))?;
                wait_for(errand.stragglers(&old))?;
                wait_for(errand.old_producers(&old, &mut memory.quiet, clock::tick()))
            }
            Phase::Fencing => self.fence(errand, memory).await,
            Phase::Draining => {
                // A user may have been added since.
                self.raise_fence(errand).await?;
                let old = self.usages(errand, |_| true).await?;
                wait_for(errand.stragglers(&old))?;
                wait_for(errand.backlog(&old, &mut memory.quiet, clock::tick()))
            }
        }
    }

    /// A cluster that is down gets it all from the other of its pair when it returns.
    async fn prepare(&mut self, errand: &Errand) -> Result<(), Halt> {
        let source = match &errand.source {
            Some(cluster) => Some(self.survey(errand, cluster).await?.0),
            None => None,
        };
        let has_stand_in = |cluster: &Cluster| {
            let state = self.node.store.state();
            let pair = state.pair_of(&cluster.spec.name).map(|pair| &pair.spec.name);
            state.clusters_of(pair).any(|other| !other.is_down())
        };
        let targets: Vec<&Cluster> =
            errand.targets.iter().filter(|it| !it.is_down() || !has_stand_in(it)).collect();
        for target in targets {
            let (held, api) = self.survey(errand, target).await?;
            match errand.moving.phase {
                Phase::Checking => {
                    errand.check(source.as_deref(), target, &held).map_err(Halt::GivenUp)?
                }
                _ => {
                    wait_for(
                        errand
                            .lack(source.as_deref(), &held)
                            .map(|lack| format!("what is lost: {lack}")),
                    )?;
                    take(&api, target, errand.prepare(source.as_deref(), target, &held)).await?
                }
            }
        }
        Ok(())
    }

    async fn await_edges(&self, errand: &Errand, memory: &Memory) -> Result<(), Halt> {
        if errand.moving.before.is_empty() || clock::tick() > memory.began + EDGES_LIMIT {
            return Ok(());
        }
        let request =
            api::ListEdgesRequest { route: errand.route.name.to_string(), ..Default::default() };
        let edges = self.node.edges(&request).await.into_iter();
        let lagging: Vec<String> = edges
            .filter(|edge| edge.connected && !edge.lagging_routes.is_empty())
            .map(|edge| edge.name)
            .collect();
        wait_for(
            (!lagging.is_empty())
                .then(|| format!("edges to follow: {}", tandem_core::some(&lagging))),
        )
    }

    async fn raise_fence(&mut self, errand: &Errand) -> Result<(), Halt> {
        for cluster in errand.old.iter().filter(|_| errand.has_fence()) {
            let question = async |api: Api| Ok((Arc::new(api.logins().await?), api));
            let (held, api) = read(self.node, &mut self.logins, (cluster, ""), question).await?;
            let steps = errand.fence(cluster, &held);
            if !steps.is_empty() {
                // The next route's fence must be put round this one's.
                self.logins.remove(&(cluster.spec.name.clone(), String::new()));
                take(&api, cluster, steps).await?;
            }
        }
        Ok(())
    }

    async fn fence(&mut self, errand: &Errand, memory: &mut Memory) -> Result<(), Halt> {
        self.raise_fence(errand).await?;
        await_permissions(errand.unsettled.clone())?;
        let is_early = clock::tick() < *memory.fenced.get_or_insert(clock::tick()) + LISTING_LAG;
        wait_for(
            is_early.then(|| "the brokers to list the connections from before the fence".into()),
        )?;
        for cluster in &errand.old {
            let close = async |api: Api| api.disconnect(|client| errand.must_close(client)).await;
            ask(self.node.accesses(cluster), close).await.map_err(troubled(cluster))?;
        }
        Ok(())
    }
}
