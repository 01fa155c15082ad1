//! Deletes Tandem's own queues when their settings no longer fit the cluster, such as after it has grown or
//! shrunk. The probes and the topology reconciler then declare them again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use tandem_core::base::ClusterName;
use tandem_core::fleet::Cluster;
use tandem_core::health::Health;
use tandem_rabbitmq::{ManagementClient, ManagementError};
use tokio::time::{Instant, sleep};

use super::runner::{Controller, fail_if_any};
use crate::brokers::rabbitmq::call_any_broker;
use crate::node::Node;

const INTERVAL: Duration = Duration::from_millis(250);
/// How often a cluster's running brokers are counted.
const COUNT_INTERVAL: Duration = Duration::from_secs(5);
/// How often its queues are checked while that count stays the same. A check makes it list every queue.
const CHECK_INTERVAL: Duration = Duration::from_secs(60);
const CLUSTERS_AT_ONCE: usize = 8;

/// The last time that a cluster's brokers were counted.
#[derive(Clone, Copy)]
struct LastCount {
    at: Instant,
    /// How many brokers the fleet listed.
    listed: usize,
    /// When Tandem's queues were last found correct, and how many brokers the cluster had then.
    verified: Option<(Instant, usize)>,
}

pub(super) struct ProbeRepair {
    node: Arc<Node>,
    counts: BTreeMap<ClusterName, LastCount>,
}

impl ProbeRepair {
    pub(super) fn new(node: Arc<Node>) -> Self {
        Self { node, counts: BTreeMap::new() }
    }

    fn due_clusters(&self) -> Vec<Cluster> {
        let state = self.node.store.state();
        // A node of an older release would declare its own kind of queue again.
        if !state.fleet().is_upgraded() || state.failover().drills().count() > 0 {
            return Vec::new();
        }
        let due = state.fleet().monitored_clusters().filter(|cluster| {
            let is_due = self.counts.get(&cluster.spec.name).is_none_or(|last| {
                last.at.elapsed() >= COUNT_INTERVAL || last.listed != cluster.spec.brokers.len()
            });
            is_due && cluster.overall_verdict().health == Health::Healthy && !cluster.is_rocketmq()
        });
        due.cloned().collect()
    }

    async fn check(&self, cluster: Cluster) -> (ClusterName, LastCount, Option<ManagementError>) {
        let last = self.counts.get(&cluster.spec.name).and_then(|last| last.verified);
        let accesses = self.node.rabbitmq_accesses(&cluster);
        let (verified, error) =
            match call_any_broker(accesses, |api| repair(api, &cluster, last)).await {
                Ok(verified) => (verified, None),
                Err(error) => (last, Some(error)),
            };
        let count = LastCount { at: Instant::now(), listed: cluster.spec.brokers.len(), verified };
        (cluster.spec.name, count, error)
    }
}

impl Controller for ProbeRepair {
    const NAME: &'static str = "probe_repair";
    const START_DELAY: Duration = INTERVAL;

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        self.counts.retain(|_, count| count.at.elapsed() < CHECK_INTERVAL);
        let checks = futures::stream::iter(self.due_clusters()).map(|cluster| self.check(cluster));
        let checked: Vec<_> = checks.buffer_unordered(CLUSTERS_AT_ONCE).collect().await;
        let mut failures = Vec::new();
        for (name, count, error) in checked {
            failures.extend(
                error.map(|error| format!("cannot check Tandem's queues on {name}: {error}")),
            );
            self.counts.insert(name, count);
        }
        fail_if_any(&failures)
    }

    async fn wait(&mut self) {
        sleep(INTERVAL).await;
    }
}

/// Deletes the outdated queues if a check is due, and returns the new value of [`LastCount::verified`].
async fn repair(
    api: ManagementClient,
    cluster: &Cluster,
    last: Option<(Instant, usize)>,
) -> Result<Option<(Instant, usize)>, ManagementError> {
    let running = api.running().await?;
    let is_known =
        last.is_some_and(|(at, had)| had == running.len() && at.elapsed() < CHECK_INTERVAL);
    // An operator who takes brokers out has made its queues smaller on purpose.
    let is_shrinking = cluster.spec.brokers.len() < running.len()
        && last.is_some_and(|(_, had)| running.len() <= had);
    // A queue that is declared while a broker is stopped would have no replica on that broker.
    if is_known || is_shrinking || running.contains(&false) {
        return Ok(last);
    }
    let steps = cluster.spec.repair_queues(&api.own_queues().await?, running.len());
    for step in &steps {
        api.apply_step(step).await?;
        tracing::info!(cluster = %cluster.spec.name, %step, "removed an outdated queue of Tandem's");
    }
    Ok(Some((Instant::now(), running.len())))
}
