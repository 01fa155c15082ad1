//! Takes this node's turn at looking after a copy vhost, and runs a keeper for each of its queues meanwhile.
//!
//! Every node does so, with or without a quorum: copies that are not removed would fill the holder.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{anyhow, bail};
use parking_lot::Mutex;
use tandem_core::base::{ClusterName, Revision};
use tandem_core::fleet::{Copies, Pair, RecoveryStage};
use tandem_core::objects::Key;
use tandem_core::planning::is_trusted_to_be_empty;
use tandem_rabbitmq::{ManagementClient, Turn};
use tokio::time::{Instant, sleep};

use super::copy_keeper::QueueKeeper;
use super::runner::{Controller, Workers, run};
use crate::brokers::rabbitmq::call_any_broker;
use crate::clock;
use crate::node::Node;

const SUPERVISOR_INTERVAL: Duration = Duration::from_millis(200);
/// How long a turn lasts. Its deliveries must be given back before a broker's consumer timeout.
const TURN: Duration = Duration::from_secs(600);
/// How long a node keeps its turn without a quorum. Another node may know of a recovery that this one does not.
const TURN_WITHOUT_QUORUM: Duration = Duration::from_secs(30);
/// How long the keepers get to close their connections.
const CLOSING_TIME: Duration = Duration::from_millis(800);
/// How long a node of another site leaves the turn to those in the holder's site.
const REMOTE_PATIENCE: Duration = Duration::from_secs(3);
/// The shortest pause between two counts of the real queues. It is also twenty times as long as a count takes.
const COUNT_PAUSE: Duration = Duration::from_secs(2);

/// The copies of the messages in one vhost of one cluster.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct CopyVhost {
    /// The cluster that has the originals, and the one that has the copies.
    pub(super) cluster: ClusterName,
    pub(super) holder: ClusterName,
    pub(super) vhost: String,
}

/// Keeps a [`TurnTaker`] running for each copy vhost whose holder is not down.
pub(super) struct TurnSupervisor {
    node: Arc<Node>,
    workers: Workers<CopyVhost>,
}

impl TurnSupervisor {
    pub(super) fn new(node: Arc<Node>) -> Self {
        Self { node, workers: Workers::new() }
    }
}

impl Controller for TurnSupervisor {
    const NAME: &'static str = "copy_supervisor";

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        if self.node.consensus.has_quorum() {
            self.node.quorum_gaps.lock().note_quorum(clock::tick());
        }
        let (state, mut wanted) = (self.node.store.state(), BTreeSet::new());
        // Without a quorum the verdict may be old.
        let is_down = |name: &ClusterName| {
            self.node.consensus.has_quorum()
                && state.fleet().cluster(name.as_str()).is_ok_and(|it| it.is_down())
        };
        for pair in state.fleet().pairs().values() {
            let vhosts = BTreeSet::from_iter(pair.protection.keys().map(|it| &it.vhost));
            for (cluster, vhost) in
                pair.copies.keys().flat_map(|it| vhosts.iter().map(move |vhost| (it, *vhost)))
            {
                let holder = pair.holder(cluster).filter(|it| !is_down(it)).cloned();
                wanted.extend(holder.map(|holder| CopyVhost {
                    cluster: cluster.clone(),
                    holder,
                    vhost: vhost.clone(),
                }));
            }
        }
        self.workers.retain(|it| wanted.contains(it));
        for of in wanted {
            self.workers.ensure(of.clone(), || run(TurnTaker { node: Arc::clone(&self.node), of }));
        }
        Ok(())
    }

    async fn wait(&mut self) {
        sleep(SUPERVISOR_INTERVAL).await;
    }
}

/// One count of the real queues, with the state as it was just afterwards.
pub(super) struct QueueCounts {
    pub(super) began: Instant,
    pub(super) as_of: Revision,
    /// The queues that are known to be empty because their messages were consumed, or may have been lost.
    pub(super) empty: BTreeSet<Key>,
    pub(super) copies: Copies,
}

/// What the keepers of one turn share.
#[derive(Default)]
pub(super) struct SharedCounts {
    pub(super) latest: Mutex<Option<Arc<QueueCounts>>>,
    pub(super) is_wanted: AtomicBool,
    pub(super) is_turn_over: AtomicBool,
}

/// Each of its rounds is one turn.
struct TurnTaker {
    node: Arc<Node>,
    of: CopyVhost,
}

impl TurnTaker {
    fn pair(&self) -> Option<Pair> {
        self.node.store.state().fleet().pair_of(&self.of.cluster).cloned()
    }

    /// Runs the keepers until the turn is over. It is not over in the middle of a recovery, which would repeat a batch.
    async fn keep(&self, counts: &Arc<SharedCounts>) {
        let (mut workers, began, mut had_quorum) = (Workers::new(), Instant::now(), Instant::now());
        while let Some(pair) = self.pair() {
            if self.node.consensus.has_quorum() {
                had_quorum = Instant::now();
            }
            let mut stages =
                pair.copies.get(&self.of.cluster).into_iter().flat_map(|it| it.stages.values());
            let is_busy = stages.any(|it| *it != RecoveryStage::Recovered);
            if began.elapsed() >= TURN && !is_busy || had_quorum.elapsed() >= TURN_WITHOUT_QUORUM {
                counts.is_turn_over.store(true, Ordering::Relaxed);
                return sleep(CLOSING_TIME).await;
            }
            workers.retain(|queue| pair.protection.contains_key(queue));
            for queue in pair.protection.keys().filter(|it| it.vhost == self.of.vhost) {
                let (node, counts) = (&self.node, counts);
                workers.ensure(queue.clone(), || {
                    run(QueueKeeper::new(
                        Arc::clone(node),
                        self.of.clone(),
                        queue.clone(),
                        Arc::clone(counts),
                    ))
                });
            }
            sleep(SUPERVISOR_INTERVAL).await;
        }
    }

    async fn count(&self) -> Option<QueueCounts> {
        let (node, cluster, began) = (&self.node, &self.of.cluster, Instant::now());
        let mut counts = BTreeMap::new();
        if self
            .pair()
            .is_some_and(|pair| is_trusted_to_be_empty(&node.store.state(), &pair, cluster))
        {
            let vhosts = BTreeSet::from([self.of.vhost.clone()]);
            let read = async |api: ManagementClient| api.message_counts(&vhosts).await;
            counts =
                call_any_broker(node.rabbitmq_accesses_of(cluster), read).await.unwrap_or_default();
        }
        // The cluster may have been wiped since this node last heard from the leader.
        node.require_current_state().await.ok()?;
        if node.quorum_gaps.lock().recent(clock::tick()).is_some() {
            return None;
        }
        let state = node.store.state();
        let pair = state.fleet().pair_of(cluster)?;
        counts.retain(|queue, count| *count == Some(0) && pair.protection.contains_key(queue));
        let empty =
            counts.into_keys().filter(|_| is_trusted_to_be_empty(&state, pair, cluster)).collect();
        Some(QueueCounts {
            began,
            as_of: state.revision(),
            empty,
            copies: pair.copies.get(cluster)?.clone(),
        })
    }

    async fn count_while_wanted(&self, shared: &SharedCounts) {
        loop {
            let began = Instant::now();
            if shared.is_wanted.swap(false, Ordering::Relaxed) {
                let counts = self.count().await;
                *shared.latest.lock() = counts.map(Arc::new);
            }
            sleep((began.elapsed() * 20).clamp(COUNT_PAUSE, COUNT_PAUSE * 30)).await;
        }
    }
}

impl Controller for TurnTaker {
    const NAME: &'static str = "copy_turn";

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        let (CopyVhost { holder, vhost, .. }, node) = (&self.of, &self.node);
        let is_local = node.store.state().fleet().cluster(holder.as_str())?.spec.site.as_str()
            == node.me().site;
        let (accesses, patience) =
            (node.copy_accesses(holder), if is_local { Duration::ZERO } else { REMOTE_PATIENCE });
        let turn = Turn::take(&accesses, vhost, patience).await;
        let (mut turn, counts) = (
            turn.map_err(|error| anyhow!("cannot reach the copies on {holder}: {error}"))?,
            Arc::default(),
        );
        tokio::select! {
            error = turn.lost() => bail!("lost the connection to the copies on {holder}: {error}"),
            () = self.keep(&counts) => {}
            () = self.count_while_wanted(&counts) => {}
        }
        turn.end().await.map_err(anyhow::Error::msg)
    }

    /// Long enough for another node of the site to take the turn.
    async fn wait(&mut self) {
        sleep(Duration::from_secs(1)).await;
    }
}
