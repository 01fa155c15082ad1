//! On the leader, starts scheduled drills and carries out those in the log.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use tandem_core::command::Command;
use tandem_core::drill::{Conductor, Cue, Drill, DrillOrder, DrillStep, Tally};
use tandem_core::load::shortfalls;
use tandem_core::names::{ClusterName, PairName};
use tandem_core::time::Revision;
use tandem_core::topology::DRILL_QUEUE as QUEUE;
use tandem_proto::v1::ListEdgesRequest;
use tandem_rabbitmq::{BrokerAccess, Mailbox};
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::brokers::ask;
use crate::clock;
use crate::node::Node;

const ROUND: Duration = Duration::from_millis(100);
/// The pause between a confirm and the next message, and so the least gap.
const PACE: Duration = Duration::from_millis(20);
/// How long the last messages get to arrive. It outlasts the notice of a silent broker.
const DRAIN_LIMIT: Duration = Duration::from_secs(10);
/// How long edges get to report. It outlasts a move to another node.
const FOLLOW_LIMIT: Duration = Duration::from_secs(3);

pub(super) async fn run(node: Arc<Node>) {
    let mut running: BTreeMap<Revision, AbortOnDropHandle<()>> = BTreeMap::new();
    loop {
        sleep(ROUND).await;
        if !node.consensus.is_leader() {
            running.clear();
            continue;
        }
        let (drills, due) = {
            let state = node.store.state();
            let drills: Vec<(PairName, Drill)> =
                state.drills().map(|(pair, drill)| (pair.clone(), drill.clone())).collect();
            (drills, state.drill_due(clock::timestamp()).cloned())
        };
        running.retain(|_, task| !task.is_finished());
        for (pair, drill) in drills {
            running.entry(drill.id).or_insert_with(|| {
                AbortOnDropHandle::new(tokio::spawn(Run::new(&node, pair, drill).carry_out()))
            });
        }
        if let Some(pair) = due {
            node.decide(Command::Drill(DrillOrder { pair, step: DrillStep::StartScheduled })).await;
        }
    }
}

/// One attempt at one drill.
struct Run {
    node: Arc<Node>,
    pair: PairName,
    /// As it was when this began.
    drill: Drill,
    /// Tells this run's messages from those that an earlier one left.
    mark: String,
    conductor: Mutex<Conductor>,
    /// The clusters that are being read, or why they are not.
    reading: Mutex<BTreeMap<ClusterName, Result<(), String>>>,
}

impl Run {
    fn new(node: &Arc<Node>, pair: PairName, drill: Drill) -> Self {
        let conductor = Mutex::new(Conductor::new(&drill, clock::tick()));
        let mark = format!("{:016x}", rand::random::<u64>());
        Self { node: Arc::clone(node), pair, drill, mark, conductor, reading: Mutex::default() }
    }

    async fn carry_out(self) {
        let id = self.drill.id;
        // Whoever had the counts is gone, so the drill cannot be resumed.
        let fresh = self.drill.moves == 0 && self.drill.aborted.is_none();
        let ready = if fresh { self.check_room().await } else { Err("its leader was lost".into()) };
        let tallies = match ready {
            Ok(()) => tokio::select! {
                tallies = self.publish_and_count() => tallies,
                _ = join_all(self.clusters().map(|cluster| self.read(cluster))) => return,
            },
            Err(cause) => {
                self.take(DrillStep::GiveUp { id, cause }).await;
                Vec::new()
            }
        };
        self.take(DrillStep::Finish { id, tallies }).await;
    }

    /// Each step is safe to repeat. The task is dropped if this node stops leading.
    async fn take(&self, step: DrillStep) {
        let order = DrillOrder { pair: self.pair.clone(), step };
        while self.node.decide(Command::Drill(order.clone())).await.is_none() {
            sleep(ROUND).await;
        }
    }

    fn clusters(&self) -> impl Iterator<Item = &ClusterName> {
        self.drill.rounds.iter().take(1).flat_map(|round| [&round.from, &round.to])
    }

    async fn check_room(&self) -> Result<(), String> {
        let mut loads = BTreeMap::new();
        for cluster in self.clusters() {
            let load = ask(self.node.accesses_of(cluster), async |api| api.load().await).await;
            loads.insert(
                cluster,
                load.map_err(|why| format!("{cluster}'s load is unknown: {why}"))?,
            );
        }
        let state = self.node.store.state();
        let short = self.drill.rounds.iter().find_map(|round| {
            let to = &state.clusters.get(&round.to)?.spec;
            let short = shortfalls(to, *loads.get(&round.to)?, *loads.get(&round.from)?).pop()?;
            Some(format!("{} has {short}", round.to))
        });
        short.map_or(Ok(()), Err)
    }

    async fn publish_and_count(&self) -> Vec<Tally> {
        // Readers make the queue.
        while self.reading.lock().len() < self.clusters().count() {
            sleep(PACE).await;
        }
        let unread = self.reading.lock().iter().find_map(|(cluster, reading)| {
            Some(format!("{QUEUE} cannot be read on {cluster}: {}", reading.as_ref().err()?))
        });
        if let Some(cause) = unread {
            self.take(DrillStep::GiveUp { id: self.drill.id, cause }).await;
        }
        tokio::select! {
            () = self.conduct() => {}
            _ = join_all((0..self.drill.rounds.len()).map(|round| self.publish(round))) => {}
        }
        let (end, deadline) = (clock::tick(), Instant::now() + DRAIN_LIMIT);
        loop {
            let tallies = {
                let reading = self.reading.lock();
                let unreadable = reading.iter().filter(|(_, reading)| reading.is_err());
                let unreadable: Vec<&str> = unreadable.map(|(name, _)| name.as_str()).collect();
                self.conductor.lock().tallies(&self.drill.rounds, end, &unreadable)
            };
            if tallies.iter().all(|tally| tally.lost == 0) || Instant::now() >= deadline {
                return tallies;
            }
            sleep(ROUND).await;
        }
    }

    async fn conduct(&self) {
        let id = self.drill.id;
        loop {
            let cue = match self.node.store.state().drills().find(|(_, drill)| drill.id == id) {
                Some((_, drill)) => self.conductor.lock().cue(drill, clock::tick()),
                None => Cue::Stop,
            };
            match cue {
                Cue::Wait => sleep(PACE).await,
                // A move back, so the edges have had the whole hold to follow the move away.
                Cue::Move(moves) if moves % 2 == 0 => match self.laggards().await.as_slice() {
                    [] => self.take(DrillStep::Move { id, moves }).await,
                    edges => {
                        let cause =
                            format!("these edges did not follow: {}", tandem_core::some(edges));
                        self.take(DrillStep::GiveUp { id, cause }).await
                    }
                },
                Cue::Move(moves) => self.take(DrillStep::Move { id, moves }).await,
                Cue::GiveUp(cause) => self.take(DrillStep::GiveUp { id, cause }).await,
                Cue::Stop => return,
            }
        }
    }

    /// The live edges that do not apply the pair's directions, though they are given time to.
    async fn laggards(&self) -> Vec<String> {
        let (request, began) = (
            ListEdgesRequest { pair: self.pair.to_string(), ..Default::default() },
            Instant::now(),
        );
        if self.drill.terms.own_messages_only {
            return Vec::new();
        }
        loop {
            let mut edges = self.node.edges(&request).await;
            edges.retain(|edge| edge.connected && !edge.lagging_routes.is_empty());
            if edges.is_empty() || began.elapsed() >= FOLLOW_LIMIT {
                return edges.into_iter().map(|edge| edge.name).collect();
            }
            sleep(ROUND).await;
        }
    }

    /// Where that round's publisher belongs: any one of the brokers that it is given.
    fn target(&self, round: usize) -> Option<(ClusterName, BrokerAccess)> {
        let target = self.node.store.state().drill_target(&self.pair, round)?;
        let state = self.node.store.state();
        let cluster = state.clusters.get(&target.cluster)?;
        let broker =
            cluster.spec.brokers.iter().find(|broker| target.endpoints.contains(&broker.amqp))?;
        Some((target.cluster, self.node.access(cluster, broker)?))
    }

    /// Does what a plain edge does: it connects where it is sent, and sends until it is confirmed.
    async fn publish(&self, round: usize) {
        let mut number = 0;
        loop {
            let Some(target @ (cluster, access)) = &self.target(round) else {
                sleep(PACE).await;
                continue;
            };
            let sent = async {
                let mut mailbox = Mailbox::sender(access).await?;
                while self.target(round).as_ref() == Some(target) {
                    if !mailbox.send("", QUEUE, &format!("{} {round} {number}", self.mark)).await? {
                        return Err(format!("{QUEUE} is missing"));
                    }
                    self.conductor.lock().confirmed(round, number, cluster, clock::tick());
                    number += 1;
                    sleep(PACE).await;
                }
                Ok(())
            };
            if let Err(trouble) = sent.await {
                self.conductor.lock().troubled(round, trouble);
                sleep(ROUND).await;
            }
        }
    }

    async fn read(&self, cluster: &ClusterName) {
        let note =
            |reading: Result<(), String>| self.reading.lock().insert(cluster.clone(), reading);
        for attempt in 0.. {
            let accesses = self.node.accesses_of(cluster);
            let reading = async {
                let access = accesses.iter().cycle().nth(attempt).ok_or("it is not watched")?;
                let mut mailbox = Mailbox::receiver(access, QUEUE, true).await?;
                note(Ok(()));
                loop {
                    if let Some((round, number)) = self.parse(&mailbox.receive().await?) {
                        self.conductor.lock().delivered(round, number);
                    }
                }
            };
            note(reading.await);
            sleep(ROUND).await;
        }
    }

    fn parse(&self, body: &str) -> Option<(usize, u64)> {
        let (round, number) = body.strip_prefix(&self.mark)?.trim().split_once(' ')?;
        Some((round.parse().ok()?, number.parse().ok()?))
    }
}
