//! Reads how many messages each cluster holds and gets, so that the figures can be shown once the cluster is down.
//! Every node does so, because the leader may be lost together with the cluster.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use tandem_core::base::ClusterName;
use tandem_core::fleet::Cluster;
use tandem_proto::v1::ClusterBacklog;
use tokio::time::{Instant, sleep};

use super::runner::{Controller, fail_if_any};
use crate::brokers::rabbitmq::call_any_broker;
use crate::clock;
use crate::node::Node;
use crate::node::trends::Reading;

/// The pause after a round is twenty times as long as the round took, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const CLUSTERS_AT_ONCE: usize = 8;

pub(super) struct BacklogReader {
    node: Arc<Node>,
    round_began: Instant,
}

impl BacklogReader {
    pub(super) fn new(node: Arc<Node>) -> Self {
        Self { node, round_began: Instant::now() }
    }
}

impl Controller for BacklogReader {
    const NAME: &'static str = "backlog";

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        self.round_began = Instant::now();
        let node = &*self.node;
        let up: Vec<Cluster> = {
            let state = node.store.state();
            let exists = |name: &ClusterName| state.fleet().clusters().contains_key(name);
            node.trends.lock().retain(|name, _| exists(name));
            node.store.queue_backlogs.lock().retain(|name, _| exists(name));
            state
                .fleet()
                .monitored_clusters()
                .filter(|cluster| !cluster.is_down())
                .cloned()
                .collect()
        };
        let reads = futures::stream::iter(up).map(|cluster| read(node, cluster));
        let results: Vec<_> = reads.buffer_unordered(CLUSTERS_AT_ONCE).collect().await;
        let protected = protected_backlogs(node, self.round_began).await;
        *node.protected_backlogs.lock() = protected;
        fail_if_any(&Vec::from_iter(results.into_iter().filter_map(Result::err)))
    }

    async fn wait(&mut self) {
        sleep((self.round_began.elapsed() * 20).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
    }
}

async fn read(node: &Node, cluster: Cluster) -> Result<(), String> {
    let name = &cluster.spec.name;
    let (backlog, rate, stored) = if cluster.is_rocketmq() {
        let lag = node.rocketmq_lag(&cluster).await;
        let (lag, stored) =
            lag.ok_or_else(|| format!("cannot read the backlog of every broker of {name}"))?;
        (lag, None, Some(stored))
    } else {
        let vhosts = node.store.state().fleet().vhosts_on(name);
        let rate = call_any_broker(node.rabbitmq_accesses(&cluster), async |api| {
            api.publish_rate(&vhosts).await
        });
        let (read, rate) = tokio::join!(node.read_backlog(&cluster), rate);
        (
            read.map_err(|error| format!("cannot read the backlog of {name}: {error}"))?.messages,
            rate.ok().flatten(),
            None,
        )
    };
    node.trends.lock().entry(name.clone()).or_default().add(Reading {
        at: clock::timestamp(),
        backlog,
        rate,
        stored,
    });
    Ok(())
}

/// Returns the protected queues of each cluster that has any. A count from before this round is not a current one.
async fn protected_backlogs(node: &Node, round_began: Instant) -> Vec<ClusterBacklog> {
    let began = clock::timestamp().0.saturating_sub(round_began.elapsed().as_millis() as u64 + 1);
    let clusters: Vec<ClusterName> = node
        .store
        .state()
        .fleet()
        .pairs()
        .values()
        .flat_map(|pair| pair.copies.keys().cloned())
        .collect();
    let backlogs = clusters.into_iter().map(|name| async move {
        let read = node.store.queue_backlogs.lock().get(&name).cloned();
        let read = read.filter(|it| it.read_unix_ms >= Some(began)).unwrap_or_default();
        let mut backlog = ClusterBacklog { cluster: name.to_string(), ..read };
        node.add_protection(&mut backlog).await;
        backlog.queues.retain(|it| it.protection.is_some());
        backlog
    });
    futures::future::join_all(backlogs).await
}
