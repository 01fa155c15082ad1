//! On the leader, ends the switchovers of single-active pairs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tandem_core::command::Command;
use tandem_core::gate::Switchovers;
use tandem_core::names::PairName;
use tandem_core::state::{Cluster, State};
use tandem_core::time::Tick;

use crate::clock;
use crate::node::Node;

const ROUND: Duration = Duration::from_millis(50);
const COUNT_INTERVAL: Duration = Duration::from_millis(500);

type EmptyAt = Mutex<BTreeMap<PairName, Tick>>;

/// Counting has a loop of its own, so that a broker that hangs delays no opening.
pub(super) async fn run(node: Arc<Node>) {
    let empty_at = EmptyAt::default();
    tokio::join!(open(&node, &empty_at), count(&node, &empty_at));
}

async fn open(node: &Node, empty_at: &EmptyAt) {
    let mut switchovers = Switchovers::default();
    loop {
        tokio::time::sleep(ROUND).await;
        let due = {
            // The clock is read after the state, so that no wait starts before its closing.
            let state = node.store.state();
            switchovers.due(&state, clock::tick(), |pair| empty_at.lock().get(pair).copied())
        };
        for opening in due.into_iter().filter(|_| node.consensus.is_leader()) {
            // If it is not committed, it is due again in the next round.
            node.decide(Command::Open(opening)).await;
        }
    }
}

async fn count(node: &Node, empty_at: &EmptyAt) {
    loop {
        tokio::time::sleep(COUNT_INTERVAL).await;
        let draining =
            if node.consensus.is_leader() { draining(&node.store.state()) } else { Vec::new() };
        let mut empty = BTreeMap::new();
        for (pair, cluster) in draining {
            let asked = clock::tick();
            empty.extend((node.lag(&cluster).await == Some(0)).then_some((pair, asked)));
        }
        *empty_at.lock() = empty;
    }
}

/// Each RocketMQ pair that waits for a cluster to drain, with that cluster.
fn draining(state: &State) -> Vec<(PairName, Cluster)> {
    let pairs = state.pairs.iter().filter_map(|(name, pair)| {
        let closing = pair.gate.closing.as_ref().filter(|closing| closing.drain)?;
        let cluster = state.clusters.get(&closing.from).filter(|cluster| cluster.is_rocketmq())?;
        Some((name.clone(), cluster.clone()))
    });
    pairs.collect()
}
