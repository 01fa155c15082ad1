//! Keeps each cluster's last known backlog. Every node does, since the leader may go with the cluster.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use tandem_core::state::Cluster;
use tandem_rabbitmq::Api;
use tokio::time::{Instant, sleep};

use crate::brokers::ask;
use crate::clock;
use crate::node::Node;

/// Between readings, and at least twenty times as long as they take, up to the second.
const INTERVALS: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(60)];
const AT_ONCE: usize = 8;

pub(super) async fn run(node: Arc<Node>) {
    loop {
        let began = Instant::now();
        let up: Vec<Cluster> = {
            let state = node.store.state();
            node.backlogs.lock().retain(|name, _| state.clusters.contains_key(name));
            state.watched().filter(|cluster| !cluster.is_down()).cloned().collect()
        };
        futures::stream::iter(up)
            .for_each_concurrent(AT_ONCE, |cluster| read(&node, cluster))
            .await;
        sleep((began.elapsed() * 20).clamp(INTERVALS[0], INTERVALS[1])).await;
    }
}

async fn read(node: &Node, cluster: Cluster) {
    let messages = match cluster.is_rocketmq() {
        true => node.lag(&cluster).await,
        false => {
            ask(node.accesses(&cluster), async |api: Api| api.messages().await).await.ok().flatten()
        }
    };
    node.backlogs
        .lock()
        .extend(messages.map(|messages| (cluster.spec.name, (messages, clock::timestamp()))));
}
