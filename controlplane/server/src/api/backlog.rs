//! Shows how many messages wait on each cluster.

use std::time::Duration;

use futures::StreamExt;
use tandem_core::fleet::Cluster;
use tandem_proto::v1 as api;
use tandem_wire::Wire;
use tokio::time::{Instant, timeout_at};
use tonic::Status;

use super::inspect::check_has_key;
use super::validate::{check_given_names, invalid, refuse};
use crate::brokers::rabbitmq::shorten;
use crate::clock;
use crate::node::Node;

/// How long the brokers get to answer, before the last known figures are given.
const READ_LIMIT: Duration = Duration::from_secs(10);
const CLUSTERS_AT_ONCE: usize = 8;
/// The most queues in one response.
const QUEUES_SHOWN: usize = 20_000;

async fn cluster_backlog(node: &Node, cluster: Cluster, deadline: Instant) -> api::ClusterBacklog {
    let read = match cluster.is_down() {
        true => Err("it is down".to_owned()),
        false => match timeout_at(deadline, node.read_backlog(&cluster)).await {
            Ok(read) => read.map_err(|error| error.to_string()),
            Err(_) => Err("its management API did not answer in time".to_owned()),
        },
    };
    let backlog = match read {
        Ok(backlog) => backlog,
        Err(error) => api::ClusterBacklog { error, ..node.last_backlog(&cluster.spec.name).await },
    };
    let mut backlog = api::ClusterBacklog {
        cluster: cluster.spec.name.to_string(),
        age_ms: backlog.read_unix_ms.map_or(0, |at| clock::timestamp().0.saturating_sub(at)),
        r#move: cluster.backlog_move.to_wire(),
        ..backlog
    };
    node.add_protection(&mut backlog).await;
    backlog
}

pub(super) async fn backlog(
    node: &Node,
    api::GetBacklogRequest { cluster: name }: api::GetBacklogRequest,
) -> Result<api::GetBacklogResponse, Status> {
    check_given_names([("cluster", &name)])?;
    check_has_key(node)?;
    node.consensus.catch_up().await;
    let clusters: Vec<Cluster> = {
        let state = node.store.state();
        let fleet = state.fleet();
        if !name.is_empty() && fleet.cluster(&name).map_err(refuse)?.is_rocketmq() {
            return Err(invalid("cluster", "runs RocketMQ; see `tandem broker plan`"));
        }
        let is_wanted = |it: &&Cluster| match name.as_str() {
            "" => !it.is_rocketmq() && fleet.pair_of(&it.spec.name).is_some(),
            name => it.spec.name.as_str() == name,
        };
        fleet.clusters().values().filter(is_wanted).cloned().collect()
    };
    let (deadline, share) = (Instant::now() + READ_LIMIT, QUEUES_SHOWN / clusters.len().max(1));
    let reads = futures::stream::iter(clusters).map(|it| cluster_backlog(node, it, deadline));
    let mut clusters: Vec<api::ClusterBacklog> = reads.buffered(CLUSTERS_AT_ONCE).collect().await;
    clusters.iter_mut().for_each(|backlog| shorten(backlog, share));
    Ok(api::GetBacklogResponse { clusters })
}
