//! On the leader, ends the switchovers of single-active pairs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tandem_core::command::Command;
use tandem_core::gate::Switchovers;
use tandem_core::names::{ClusterName, PairName};
use tandem_core::state::State;
use tandem_core::time::Tick;

use crate::brokers::ask;
use crate::clock;
use crate::node::Node;

const ROUND: Duration = Duration::from_millis(50);
const COUNT_INTERVAL: Duration = Duration::from_millis(500);

type EmptyAt = Mutex<BTreeMap<PairName, Tick>>;

/// Counting has a loop of its own, so that a management API that hangs delays no opening.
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
        for (pair, cluster, vhosts) in draining {
            let asked = clock::tick();
            let rocketmq =
                node.store.state().clusters.get(&cluster).filter(|it| it.is_rocketmq()).cloned();
            let is_empty = match rocketmq {
                Some(cluster) => node.lag(&cluster).await == Some(0),
                None => {
                    ask(node.accesses_of(&cluster), async |api| api.backlog(&vhosts).await).await
                        == Ok(Some(0))
                }
            };
            empty.extend(is_empty.then_some((pair, asked)));
        }
        *empty_at.lock() = empty;
    }
}

/// Each pair that waits for a cluster to drain, with that cluster and the vhosts of its routes.
fn draining(state: &State) -> Vec<(PairName, ClusterName, BTreeSet<String>)> {
    let pairs = state.pairs.iter().filter_map(|(name, pair)| {
        let closing = pair.gate.closing.as_ref().filter(|closing| closing.drain)?;
        let routes = state.routes.values().filter(|route| route.spec.pairs.contains_key(name));
        Some((
            name.clone(),
            closing.from.clone(),
            routes.map(|route| route.spec.vhost.clone()).collect(),
        ))
    });
    pairs.collect()
}
