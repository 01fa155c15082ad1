//! On the leader, deletes the probe's queues that are not as they should be. The probes make them anew.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use tandem_core::names::ClusterName;
use tandem_core::state::Cluster;
use tandem_core::verdict::Health;
use tandem_rabbitmq::{Api, Trouble};
use tokio::time::{Instant, sleep};

use crate::brokers::ask;
use crate::node::Node;

const ROUND: Duration = Duration::from_secs(1);
/// Between looks at one cluster. A look makes it list all its queues.
const INTERVAL: Duration = Duration::from_secs(60);
const AT_ONCE: usize = 8;

pub(super) async fn run(node: Arc<Node>) {
    let mut looked: BTreeMap<ClusterName, Instant> = BTreeMap::new();
    loop {
        sleep(ROUND).await;
        looked.retain(|_, at| at.elapsed() < INTERVAL);
        let due: Vec<Cluster> = {
            let state = node.store.state();
            // An older node would declare its own kind of queue again.
            let may_repair =
                node.consensus.is_leader() && state.is_upgraded() && state.drills().count() == 0;
            let due = state.watched().filter(|cluster| {
                let is_well = cluster.headline().health == Health::Healthy;
                may_repair
                    && is_well
                    && !cluster.is_rocketmq()
                    && !looked.contains_key(&cluster.spec.name)
            });
            due.cloned().collect()
        };
        looked.extend(due.iter().map(|cluster| (cluster.spec.name.clone(), Instant::now())));
        let repairs = futures::stream::iter(&due).for_each_concurrent(AT_ONCE, async |cluster| {
            if let Err(error) = ask(node.accesses(cluster), |api| repair(api, cluster)).await {
                tracing::debug!(cluster = %cluster.spec.name, %error, "the probe's queue is not checked");
            }
        });
        repairs.await;
    }
}

async fn repair(api: Api, cluster: &Cluster) -> Result<(), Trouble> {
    let running = api.running().await?;
    // A queue that is made now could not take in a broker that is out.
    if running.contains(&false) {
        return Ok(());
    }
    for step in cluster.spec.repair_probe(&api.probe_queues().await?, running.len()) {
        api.take(&step).await?;
        tracing::info!(cluster = %cluster.spec.name, %step, "removed an outdated queue of the probe's");
    }
    Ok(())
}
