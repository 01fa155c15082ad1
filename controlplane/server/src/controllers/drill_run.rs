//! Carries out one drill: it publishes numbered messages while traffic moves away and back, and counts which of
//! them arrive.
//!
//! The counts are only in this node's memory. If leadership changes in mid-drill, the next leader gives the
//! drill up, which also moves the traffic back.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use tandem_core::base::{ClusterName, PairName};
use tandem_core::failover::{Drill, DrillCommand, DrillStep};
use tandem_core::health::shortfalls;
use tandem_core::history::RoundCounts;
use tandem_core::planning::{DrillAction, DrillTracker};
use tandem_core::state::Command;
use tandem_proto::v1::ListEdgesRequest;
use tokio::time::{Instant, sleep};

use super::drill_messages::{self, Destination};
use super::runner::Reporter;
use crate::brokers::rabbitmq::call_any_broker;
use crate::clock;
use crate::node::Node;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The pause between a confirm and the next message. No measured gap can be shorter than this.
const PACE: Duration = Duration::from_millis(20);
/// How long the last messages get to arrive. This is longer than it takes to notice a silent broker.
const DRAIN_LIMIT: Duration = Duration::from_secs(10);
/// How long edges get to report that they have followed. This is longer than an edge takes to change nodes, and
/// than the time over which a large fleet's reports are spread.
const FOLLOW_LIMIT: Duration = Duration::from_secs(5);

/// One attempt at one drill.
pub(super) struct DrillRun {
    node: Arc<Node>,
    pair: PairName,
    /// The drill as it was when this run began.
    drill: Drill,
    /// Tells this run's messages from those that an earlier one left.
    run_id: String,
    conductor: Mutex<DrillTracker>,
    /// For each cluster, whether its queue is being read, or why not.
    reading: Mutex<BTreeMap<ClusterName, Result<(), String>>>,
}

impl DrillRun {
    pub(super) fn new(node: &Arc<Node>, pair: PairName, drill: Drill) -> Self {
        let conductor = Mutex::new(DrillTracker::new(&drill, clock::tick()));
        let run_id = format!("{:016x}", rand::random::<u64>());
        Self { node: Arc::clone(node), pair, drill, run_id, conductor, reading: Mutex::default() }
    }

    pub(super) async fn carry_out(self) {
        let id = self.drill.id;
        // If the drill has already begun, its counts were lost with the leader that ran it, so it cannot be
        // resumed.
        let fresh = self.drill.moves == 0 && self.drill.abort_cause.is_none();
        let ready = if fresh { self.prepare().await } else { Err("its leader was lost".into()) };
        let counts = match ready {
            Ok(()) => tokio::select! {
                counts = self.publish_and_count() => counts,
                _ = join_all(self.clusters().map(|cluster| self.read(cluster))) => return,
            },
            Err(cause) => {
                self.commit(DrillStep::GiveUp { id, cause }).await;
                Vec::new()
            }
        };
        self.commit(DrillStep::Finish { id, counts }).await;
    }

    /// Commits `step`, and retries until that succeeds or this node stops leading. A repeat is harmless.
    async fn commit(&self, step: DrillStep) {
        let (command, mut reporter) =
            (DrillCommand { pair: self.pair.clone(), step }, Reporter::new("drill"));
        loop {
            let result =
                self.node.commit_as_leader(Command::Drill(command.clone())).await.map(drop);
            reporter.record(&result);
            if result.is_ok() {
                return;
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    fn clusters(&self) -> impl Iterator<Item = &ClusterName> {
        self.drill.rounds.iter().take(1).flat_map(|round| [&round.from, &round.to])
    }

    async fn prepare(&self) -> Result<(), String> {
        self.check_room().await?;
        super::drill_recovery::prove_recovery(&self.node, &self.pair).await?;
        *self.conductor.lock() = DrillTracker::new(&self.drill, clock::tick());
        Ok(())
    }

    /// Checks that each cluster has room for the load that the drill will move to it. Tandem does not measure a
    /// RocketMQ cluster's load.
    async fn check_room(&self) -> Result<(), String> {
        if self.node.store.state().fleet().is_rocketmq(&self.pair) {
            return Ok(());
        }
        let mut loads = BTreeMap::new();
        for cluster in self.clusters() {
            let load = call_any_broker(self.node.rabbitmq_accesses_of(cluster), async |api| {
                api.load().await
            })
            .await;
            loads.insert(
                cluster,
                load.map_err(|why| format!("{cluster}'s load is unknown: {why}"))?,
            );
        }
        let state = self.node.store.state();
        let short = self.drill.rounds.iter().find_map(|round| {
            let to = &state.fleet().clusters().get(&round.to)?.spec;
            let short = shortfalls(to, *loads.get(&round.to)?, *loads.get(&round.from)?).pop()?;
            Some(format!("{} has {short}", round.to))
        });
        short.map_or(Ok(()), Err)
    }

    async fn publish_and_count(&self) -> Vec<RoundCounts> {
        // The readers declare the queue, so publishing waits for them.
        while self.reading.lock().len() < self.clusters().count() {
            sleep(PACE).await;
        }
        let unread = self.reading.lock().iter().find_map(|(cluster, reading)| {
            Some(format!(
                "the drill's queue cannot be read on {cluster}: {}",
                reading.as_ref().err()?
            ))
        });
        if let Some(cause) = unread {
            self.commit(DrillStep::GiveUp { id: self.drill.id, cause }).await;
        }
        tokio::select! {
            () = self.conduct() => {}
            _ = join_all((0..self.drill.rounds.len()).map(|round| self.publish(round))) => {}
        }
        let (end, deadline) = (clock::tick(), Instant::now() + DRAIN_LIMIT);
        loop {
            let counts = {
                let reading = self.reading.lock();
                let unreadable = reading.iter().filter(|(_, reading)| reading.is_err());
                let unreadable: Vec<&str> = unreadable.map(|(name, _)| name.as_str()).collect();
                self.conductor.lock().round_counts(&self.drill.rounds, end, &unreadable)
            };
            if counts.iter().all(|round| round.lost == 0) || Instant::now() >= deadline {
                return counts;
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn conduct(&self) {
        let id = self.drill.id;
        loop {
            let action =
                match self.node.store.state().failover().drills().find(|(_, drill)| drill.id == id)
                {
                    Some((_, drill)) => self.conductor.lock().next_action(drill, clock::tick()),
                    None => DrillAction::Stop,
                };
            match action {
                DrillAction::Wait => sleep(PACE).await,
                // This is a move back, so the edges have had the whole hold time to follow the move away.
                DrillAction::Move(moves) if moves % 2 == 0 => {
                    match self.lagging_edges().await.as_slice() {
                        [] => self.commit(DrillStep::Move { id, moves }).await,
                        edges => {
                            let cause = format!(
                                "these edges did not follow: {}",
                                tandem_core::base::short_list(edges)
                            );
                            self.commit(DrillStep::GiveUp { id, cause }).await
                        }
                    }
                }
                DrillAction::Move(moves) => self.commit(DrillStep::Move { id, moves }).await,
                DrillAction::GiveUp(cause) => self.commit(DrillStep::GiveUp { id, cause }).await,
                DrillAction::Stop => return,
            }
        }
    }

    /// Returns the connected edges that still do not follow the pair's directions after [`FOLLOW_LIMIT`].
    async fn lagging_edges(&self) -> Vec<String> {
        let (request, began) = (
            ListEdgesRequest { pair: self.pair.to_string(), ..Default::default() },
            Instant::now(),
        );
        if self.drill.options.own_messages_only {
            return Vec::new();
        }
        loop {
            let mut edges = self.node.gather_edges(&request).await;
            edges.retain(|edge| edge.connected && !edge.lagging_routes.is_empty());
            if edges.is_empty() || began.elapsed() >= FOLLOW_LIMIT {
                return edges.into_iter().map(|edge| edge.name).collect();
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Returns where the round's publisher is directed to.
    fn target(&self, round: usize) -> Option<Destination> {
        let state = self.node.store.state();
        let target = state.failover().drill_target(state.fleet(), &self.pair, round)?;
        Destination::of(&self.node, state.fleet().clusters().get(&target.cluster)?, &target)
    }

    /// Publishes as a simple edge would: it connects where it is directed, and resends each message until it
    /// is confirmed.
    async fn publish(&self, round: usize) {
        let mut number = 0;
        loop {
            let Some(target) = &self.target(round) else {
                sleep(PACE).await;
                continue;
            };
            let sent = async {
                let mut sender = target.connect().await?;
                while self.target(round).as_ref() == Some(target) {
                    sender.send(&format!("{} {round} {number}", self.run_id)).await?;
                    self.conductor.lock().record_confirm(
                        round,
                        number,
                        &target.cluster,
                        clock::tick(),
                    );
                    number += 1;
                    sleep(PACE).await;
                }
                Ok(())
            };
            if let Err(error) = sent.await {
                self.conductor.lock().record_send_error(round, error);
                sleep(POLL_INTERVAL).await;
            }
        }
    }

    async fn read(&self, cluster: &ClusterName) {
        let on_state = |reading| _ = self.reading.lock().insert(cluster.clone(), reading);
        let on_message = |body: &str| {
            if let Some((round, number)) = self.parse(body) {
                self.conductor.lock().record_delivery(round, number);
            }
        };
        drill_messages::read(&self.node, cluster, on_state, on_message).await
    }

    fn parse(&self, body: &str) -> Option<(usize, u64)> {
        let (round, number) = body.strip_prefix(&self.run_id)?.trim().split_once(' ')?;
        Some((round.parse().ok()?, number.parse().ok()?))
    }
}
