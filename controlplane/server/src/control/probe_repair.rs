//! On the leader, deletes Tandem's own queues that are not as they should be, as after a cluster has
//! grown or shrunk. The probes and the passes make them anew.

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

const ROUND: Duration = Duration::from_millis(250);
/// Between counts of one cluster's brokers.
const COUNT_INTERVAL: Duration = Duration::from_secs(5);
/// Between looks at its queues, while that count stays. A look makes it list them all.
const LOOK_INTERVAL: Duration = Duration::from_secs(60);
const AT_ONCE: usize = 8;

#[derive(Clone, Copy)]
struct Visit {
    at: Instant,
    /// The brokers that the fleet listed.
    listed: usize,
    /// When all its queues were last as they should be, and how many brokers it had.
    sound: Option<(Instant, usize)>,
}

pub(super) async fn run(node: Arc<Node>) {
    let mut visits: BTreeMap<ClusterName, Visit> = BTreeMap::new();
    loop {
        sleep(ROUND).await;
        visits.retain(|_, visit| visit.at.elapsed() < LOOK_INTERVAL);
        let due: Vec<Cluster> = {
            let state = node.store.state();
            // An older node would declare its own kind of queue again.
            let may_repair =
                node.consensus.is_leader() && state.is_upgraded() && state.drills().count() == 0;
            let due = state.watched().filter(|cluster| {
                let is_due = visits.get(&cluster.spec.name).is_none_or(|last| {
                    last.at.elapsed() >= COUNT_INTERVAL || last.listed != cluster.spec.brokers.len()
                });
                let is_well = cluster.headline().health == Health::Healthy;
                may_repair && is_due && is_well && !cluster.is_rocketmq()
            });
            due.cloned().collect()
        };
        let visit = async |cluster: Cluster| {
            let last = visits.get(&cluster.spec.name).and_then(|last| last.sound);
            let sound = ask(node.accesses(&cluster), |api| repair(api, &cluster, last)).await;
            let sound = sound.inspect_err(|error| {
                tracing::debug!(cluster = %cluster.spec.name, %error, "Tandem's queues are not checked");
            });
            let (at, listed) = (Instant::now(), cluster.spec.brokers.len());
            (cluster.spec.name, Visit { at, listed, sound: sound.unwrap_or(last) })
        };
        let made: Vec<_> =
            futures::stream::iter(due).map(visit).buffer_unordered(AT_ONCE).collect().await;
        visits.extend(made);
    }
}

/// Gives [`Visit::sound`].
async fn repair(
    api: Api,
    cluster: &Cluster,
    last: Option<(Instant, usize)>,
) -> Result<Option<(Instant, usize)>, Trouble> {
    let running = api.running().await?;
    let is_known =
        last.is_some_and(|(at, had)| had == running.len() && at.elapsed() < LOOK_INTERVAL);
    // An operator who takes brokers out has made its queues smaller on purpose.
    let is_shrinking = cluster.spec.brokers.len() < running.len()
        && last.is_some_and(|(_, had)| running.len() <= had);
    // A queue that is made now could not take in a broker that is out.
    if is_known || is_shrinking || running.contains(&false) {
        return Ok(last);
    }
    let steps = cluster.spec.repair_queues(&api.own_queues().await?, running.len());
    for step in &steps {
        api.take(step).await?;
        tracing::info!(cluster = %cluster.spec.name, %step, "removed an outdated queue of Tandem's");
    }
    Ok(Some((Instant::now(), running.len())))
}
