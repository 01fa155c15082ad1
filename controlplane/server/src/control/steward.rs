//! On the leader, keeps each cluster's users and permissions as the keys and grants say.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use tandem_core::apps::{AppOrder, LoginPlan};
use tandem_core::command::Command;
use tandem_core::fleet::Sync;
use tandem_core::names::{ClusterName, PairName};
use tandem_core::state::State;
use tandem_core::time::Revision;
use tandem_rabbitmq::{Api, Trouble};
use tokio::sync::Semaphore;
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::brokers::ask;
use crate::node::Node;

const ROUND: Duration = Duration::from_millis(50);
/// Between looks for drift, and at least ten times as long as a look takes.
const INTERVAL: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const CLUSTERS_AT_ONCE: usize = 8;
const STEPS_AT_ONCE: usize = 4;

/// The clusters that have, or have had, keys and are up. Each with its pair, and its last change.
fn charges(state: &State) -> BTreeMap<ClusterName, (PairName, Revision)> {
    let changed = state.apps.logins_changed.iter();
    let managed = changed.filter(|(name, _)| {
        state.pairs.get(*name).is_some_and(|pair| pair.spec.sync == Sync::Full)
    });
    let clusters = managed.flat_map(|(pair, at)| {
        let up = state.clusters_of([pair]).filter(|cluster| !cluster.is_down());
        up.map(|cluster| (cluster.spec.name.clone(), (pair.clone(), *at)))
    });
    clusters.collect()
}

pub(super) async fn run(node: Arc<Node>) {
    let mut stewards: BTreeMap<ClusterName, AbortOnDropHandle<()>> = BTreeMap::new();
    let (turns, mut changes) = (Arc::new(Semaphore::new(CLUSTERS_AT_ONCE)), node.store.subscribe());
    loop {
        sleep(ROUND).await;
        if !node.consensus.is_leader() {
            stewards.clear();
            changes.mark_changed();
        } else if changes.has_changed().unwrap_or_default() {
            changes.mark_unchanged();
            let charges = charges(&node.store.state());
            stewards.retain(|name, task| charges.contains_key(name) && !task.is_finished());
            for cluster in charges.into_keys() {
                stewards.entry(cluster.clone()).or_insert_with(|| {
                    AbortOnDropHandle::new(tokio::spawn(keep(
                        Arc::clone(&node),
                        cluster,
                        Arc::clone(&turns),
                    )))
                });
            }
        }
    }
}

async fn keep(node: Arc<Node>, cluster: ClusterName, turns: Arc<Semaphore>) {
    let last_change = || {
        let state = node.store.state();
        state.apps.logins_changed.get(&state.pair_of(&cluster)?.spec.name).copied()
    };
    // The users that have been stopped, until their direct connections are closed.
    let (mut to_close, mut changes) = (BTreeSet::new(), node.store.subscribe());
    loop {
        let turn = turns.acquire().await;
        let (began, seen) = (Instant::now(), last_change());
        let pause = match pass(&node, &cluster, &mut to_close).await {
            Ok(()) => INTERVAL.max(began.elapsed() * 10),
            Err(error) => {
                tracing::warn!(%cluster, %error, "the users of keys are not up to date");
                RETRY_PAUSE
            }
        };
        drop(turn);
        let changed = async { while last_change() == seen && changes.changed().await.is_ok() {} };
        let _ = tokio::time::timeout(pause, changed).await;
    }
}

async fn pass(
    node: &Node,
    cluster: &ClusterName,
    to_close: &mut BTreeSet<String>,
) -> Result<(), Trouble> {
    let (held, api) =
        ask(node.accesses_of(cluster), async |api: Api| Ok((api.logins().await?, api))).await?;
    // From an old state, a deposed leader would bring a revoked key back.
    if !node.consensus.catch_up().await {
        return Ok(());
    }
    let planned = block_in_place(|| {
        let state = node.store.state();
        let pair = &state.pair_of(cluster)?.spec.name;
        let is_news = state.unsettled([pair], state.revision).contains(cluster);
        Some((state.login_plan(pair, cluster, &held), is_news.then_some(state.revision)))
    });
    let Some((LoginPlan { steps, stopped }, as_of)) = planned else { return Ok(()) };
    to_close.extend(stopped);
    drop(held);

    let mut result = Ok(());
    for stage in steps.chunk_by(|one, next| one.stage() == next.stage()) {
        let taken = futures::stream::iter(0..stage.len()).map(|i| api.take(&stage[i]));
        let mut taken = taken.buffer_unordered(STEPS_AT_ONCE);
        while let Some(one) = taken.next().await {
            // One refusal must not keep a revocation from being made.
            match one {
                Err(trouble) if trouble.is_silence() => return Err(trouble),
                one => result = result.and(one),
            }
        }
    }
    if !to_close.is_empty() {
        api.disconnect(|client| to_close.contains(&client.user) && !client.is_edge()).await?;
        to_close.clear();
    }
    result?;
    if let Some(as_of) = as_of {
        node.decide(Command::Apps(AppOrder::Settled(cluster.clone(), as_of))).await;
    }
    Ok(())
}
