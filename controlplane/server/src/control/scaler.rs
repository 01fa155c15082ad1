//! On the leader, finds each RocketMQ cluster's brokers, and sees to the operations on them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tandem_core::command::Command;
use tandem_core::names::{BrokerName, ClusterName};
use tandem_core::scaling::{Census, Found, Inventories, ScaleOrder, ScaleStep, Stage};
use tandem_core::state::Cluster;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::stages::{Errand, Memory};
use crate::node::Node;

const ROUND: Duration = Duration::from_millis(100);
/// Between looks at a cluster, and at least twice as long as a look takes.
const INTERVAL: Duration = Duration::from_secs(3);
/// The same while an operation is under way.
const SHORT_INTERVAL: Duration = Duration::from_secs(1);

/// What each name server lists.
pub(super) type Lists = [Result<BTreeMap<BrokerName, Found>, String>];

pub(super) async fn run(node: Arc<Node>) {
    let mut keepers: BTreeMap<ClusterName, AbortOnDropHandle<()>> = BTreeMap::new();
    loop {
        sleep(ROUND).await;
        let (state, leads) = (node.store.state(), node.consensus.is_leader());
        let is_due = |name: &ClusterName| {
            leads && state.clusters.get(name).is_some_and(Cluster::is_rocketmq)
        };
        keepers.retain(|name, task| is_due(name) && !task.is_finished());
        node.store.broker_progress.lock().retain(|(name, _), _| is_due(name));
        for name in state.clusters.keys().filter(|name| is_due(name)) {
            keepers.entry(name.clone()).or_insert_with(|| {
                AbortOnDropHandle::new(tokio::spawn(keep(Arc::clone(&node), name.clone())))
            });
        }
    }
}

/// One task does all of a cluster's work, so that a late write cannot undo a later one.
async fn keep(node: Arc<Node>, name: ClusterName) {
    let stored = || node.store.state().clusters.get(&name).cloned();
    let (mut memories, mut changes) = (BTreeMap::new(), node.store.subscribe());
    loop {
        let began = Instant::now();
        let Some(before) = stored() else { return };
        let (lists, inventories) = take_census(&node, &before).await;
        // From an old state, a deposed leader would close a broker that has been opened again.
        let is_current = before.roll.members.values().any(|member| member.task.is_some())
            && node.consensus.catch_up().await;
        let Some(cluster) = stored() else { return };
        if is_current {
            work(&node, &cluster, (&lists, &inventories), &mut memories).await;
        }
        let is_busy = cluster.roll.live().any(|(_, member)| member.task.is_some());
        let pause = if is_busy { SHORT_INTERVAL } else { INTERVAL }.max(began.elapsed());
        let is_same =
            || stored().is_some_and(|now| (&now.roll, &now.spec) == (&before.roll, &before.spec));
        let _ =
            timeout(pause, async { while is_same() && changes.changed().await.is_ok() {} }).await;
    }
}

async fn take_census(node: &Node, cluster: &Cluster) -> (Box<Lists>, Inventories) {
    let lists = cluster.spec.name_servers.iter().map(|address| async move {
        let list = tandem_rocketmq::list_brokers(address, &cluster.spec.broker_cluster).await;
        list.map_err(|trouble| format!("name server {address}: {trouble}"))
    });
    let lists = join_all(lists).await;
    let mut census = Census::new(&lists, &cluster.roll);
    let masters = cluster
        .roll
        .after(&census, 0)
        .live()
        .map(|(name, member)| (name.clone(), member.master.clone()))
        .collect();
    let inventories = node.inventories_at(cluster, masters).await;
    let roll = node.store.state().clusters.get(&cluster.spec.name).map(|it| Arc::clone(&it.roll));
    census.weigh(&inventories, [&cluster.roll, roll.as_ref().unwrap_or(&cluster.roll)]);
    if cluster.roll.after(&census, 0) != *cluster.roll {
        let order =
            ScaleOrder { cluster: cluster.spec.name.clone(), step: ScaleStep::Census(census) };
        node.decide(Command::Scale(Box::new(order))).await;
    }
    (lists.into(), inventories)
}

async fn work(
    node: &Node,
    cluster: &Cluster,
    (lists, inventories): (&Lists, &Inventories),
    memories: &mut BTreeMap<BrokerName, Memory>,
) {
    for (name, member) in &cluster.roll.members {
        let key = (cluster.spec.name.clone(), name.clone());
        let is_listed = lists.iter().flatten().any(|list| {
            list.get(name).is_some_and(|found| found.master.as_ref() == Some(&member.master))
        });
        let task = member.task.as_ref().filter(|_| member.stage != Stage::Retired || is_listed);
        let Some(task) = task else {
            memories.remove(name);
            node.store.broker_progress.lock().remove(&key);
            continue;
        };
        // It may have been cancelled while the others were seen to.
        if node
            .store
            .state()
            .member(key.0.as_str(), name.as_str())
            .is_ok_and(|(_, now)| now.since != member.since)
        {
            continue;
        }
        let memory = memories.entry(name.clone()).or_default();
        let (step, progress) =
            Errand { node, cluster, name, member, task, lists, inventories }.work(memory).await;
        node.store.broker_progress.lock().insert(key, progress);
        if let Some(step) = step {
            node.decide(Command::Scale(Box::new(ScaleOrder {
                cluster: cluster.spec.name.clone(),
                step,
            })))
            .await;
        }
    }
}
