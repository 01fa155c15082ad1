//! Ends the switchovers of single-active pairs: it opens the new cluster to publishers once the leases on the
//! old one have run out and, where the switchover asks for it, the old one has drained.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tandem_core::base::{PairName, Tick};
use tandem_core::fleet::Cluster;
use tandem_core::state::{Command, State};
use tokio::time::sleep;

use super::runner::{Controller, fail_if_any};
use crate::clock;
use crate::node::Node;

const INTERVAL: Duration = Duration::from_millis(50);
const COUNT_INTERVAL: Duration = Duration::from_millis(500);

/// For each pair whose old cluster was empty at the last count, when that count began.
pub(super) type EmptyAt = Mutex<BTreeMap<PairName, Tick>>;

/// Commits each opening when it is due.
pub(super) struct Switchover {
    node: Arc<Node>,
    empty_at: Arc<EmptyAt>,
}

impl Switchover {
    pub(super) fn new(node: Arc<Node>, empty_at: Arc<EmptyAt>) -> Self {
        Self { node, empty_at }
    }
}

impl Controller for Switchover {
    const NAME: &'static str = "switchover";

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        let due = {
            // The clock is read after the state, so that no wait starts before the entry that began it.
            let state = self.node.store.state();
            let empty_at = |pair: &PairName| self.empty_at.lock().get(pair).copied();
            self.node.switchovers.lock().due(&state, clock::tick(), empty_at)
        };
        for opening in due {
            // If it is not committed, it is due again in the next round.
            self.node.commit_as_leader(Command::EndSwitchover(opening)).await?;
        }
        Ok(())
    }

    async fn wait(&mut self) {
        sleep(INTERVAL).await;
    }
}

/// Counts the messages on the clusters that are draining. It is a controller of its own, so that a broker
/// that hangs delays no opening.
pub(super) struct DrainCounter {
    node: Arc<Node>,
    empty_at: Arc<EmptyAt>,
}

impl DrainCounter {
    pub(super) fn new(node: Arc<Node>, empty_at: Arc<EmptyAt>) -> Self {
        Self { node, empty_at }
    }
}

impl Controller for DrainCounter {
    const NAME: &'static str = "switchover_drain";

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        let draining = draining(&self.node.store.state());
        let (mut empty, mut failures) = (BTreeMap::new(), Vec::new());
        for (pair, cluster) in draining {
            let asked = clock::tick();
            match self.node.rocketmq_lag(&cluster).await {
                Some((lag, _)) => empty.extend((lag == 0).then_some((pair, asked))),
                None => {
                    failures.push(format!("cannot count the messages on {}", cluster.spec.name))
                }
            }
        }
        *self.empty_at.lock() = empty;
        fail_if_any(&failures)
    }

    async fn wait(&mut self) {
        sleep(COUNT_INTERVAL).await;
    }
}

impl Drop for DrainCounter {
    fn drop(&mut self) {
        self.empty_at.lock().clear();
    }
}

/// Returns each RocketMQ pair that waits for a cluster to drain, with that cluster.
fn draining(state: &State) -> Vec<(PairName, Cluster)> {
    let pairs = state.fleet().pairs().iter().filter_map(|(name, pair)| {
        let closing = state
            .failover()
            .for_pair(pair)
            .active
            .switchover
            .as_ref()
            .filter(|it| it.should_drain)?;
        let cluster =
            state.fleet().clusters().get(&closing.from).filter(|cluster| cluster.is_rocketmq())?;
        Some((name.clone(), cluster.clone()))
    });
    pairs.collect()
}
