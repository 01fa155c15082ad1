//! On the leader, takes Tandem's objects off the clusters that it has left.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tandem_core::command::Command;
use tandem_core::detach::{Cleanup, Use};
use tandem_core::names::PairName;
use tandem_core::time::Revision;
use tandem_core::topology::Kind;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::clock;
use crate::node::Node;

const ROUND: Duration = Duration::from_millis(200);
/// Between looks. A node stops its probes well within this, and so two clean looks show that none
/// has made its vhost again.
const INTERVAL: Duration = Duration::from_secs(1);
/// The same while something holds up the rest.
const HELD_INTERVAL: Duration = Duration::from_secs(5);
/// How often all is deleted, before that is given up as a fight with whoever makes it again.
const ROUNDS: u32 = 3;

pub(super) async fn run(node: Arc<Node>) {
    let mut running: BTreeMap<(PairName, Revision), AbortOnDropHandle<()>> = BTreeMap::new();
    loop {
        sleep(ROUND).await;
        let (state, mut before) = (node.store.state(), std::mem::take(&mut running));
        for (pair, cleanup) in state.cleanups.iter().filter(|_| node.consensus.is_leader()) {
            let key = (pair.clone(), cleanup.since);
            let task = before.remove(&key).unwrap_or_else(|| {
                AbortOnDropHandle::new(tokio::spawn(clean(
                    Arc::clone(&node),
                    pair.clone(),
                    cleanup.clone(),
                )))
            });
            running.insert(key, task);
        }
    }
}

/// It is dropped when the cleanup has ended or changed, or this node stops leading.
async fn clean(node: Arc<Node>, pair: PairName, cleanup: Cleanup) {
    let (mut was_clean, mut rounds) = (false, 0);
    loop {
        sleep(INTERVAL).await;
        let (surveys, apis) = node.survey_whole(&cleanup).await;
        // From an old state, a deposed leader would strip a pair that is in use again.
        if !node.consensus.catch_up().await {
            continue;
        }
        let removal = node.store.state().removal(&cleanup, &surveys);
        let mut obstacles = removal.obstacles;
        for step in &removal.steps {
            // The rights are needed for what is left.
            if step.key.kind == Kind::Permission && step.settings.is_none() && !obstacles.is_empty()
            {
                continue;
            }
            let mut clusters = cleanup.clusters.iter().zip(&apis);
            let Some((cluster, Some(api))) = clusters.find(|(it, _)| it.spec.name == step.cluster)
            else {
                continue;
            };
            if node.store.state().use_of(cluster) != Use::Paired
                && let Err(trouble) = api.take(step).await
            {
                obstacles.push(format!("cannot {step} on {}: {trouble}", step.cluster));
            }
        }
        let is_clean = removal.steps.is_empty() && obstacles.is_empty();
        rounds = if obstacles.is_empty() && !is_clean { rounds + 1 } else { 0 };
        if rounds > ROUNDS {
            obstacles
                .push("they come back, so the brokers must be in use under other addresses".into());
        }
        if is_clean && was_clean
            || rounds > ROUNDS
            || !obstacles.is_empty() && cleanup.is_overdue(clock::timestamp())
        {
            let left = if is_clean { String::new() } else { tandem_core::some(&obstacles) };
            node.decide(Command::EndCleanup { pair: pair.clone(), since: cleanup.since, left })
                .await;
        } else if !obstacles.is_empty() {
            tracing::debug!(%pair, ?obstacles, "a cleanup is held up");
            sleep(HELD_INTERVAL - INTERVAL).await;
        }
        was_clean = is_clean;
    }
}
