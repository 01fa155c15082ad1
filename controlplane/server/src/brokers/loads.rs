//! Measures the load on pairs, so that routes can be placed where there is room.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use tandem_core::base::{PairName, RouteName};
use tandem_core::fleet::{Cluster, PairLoad, PairLoads};
use tandem_proto::v1::GetUsageRequest;
use tokio::time::{Instant, timeout_at};

use crate::brokers::rabbitmq::call_any_broker;
use crate::node::Node;
use crate::node::peer_queries::rate;

const READ_LIMIT: Duration = Duration::from_secs(5);
const PAIRS_AT_ONCE: usize = 64;

impl Node {
    /// Returns the load of each `wanted` pair that can be read, and the publish rate that edges report for
    /// each topic.
    pub(crate) async fn loads(
        &self,
        wanted: impl Fn(&PairName) -> bool,
    ) -> (PairLoads, BTreeMap<RouteName, u64>) {
        let pairs: Vec<(PairName, Vec<Cluster>)> = {
            let state = self.store.state();
            let pairs = state.fleet().pairs().keys().filter(|name| wanted(name));
            pairs
                .map(|name| (name.clone(), state.fleet().clusters_of([name]).cloned().collect()))
                .collect()
        };
        let deadline = Instant::now() + READ_LIMIT;
        let readings = futures::stream::iter(pairs).map(|(name, clusters)| async move {
            Some((name, timeout_at(deadline, self.measure(&clusters)).await.ok()??))
        });
        let everything = GetUsageRequest::default();
        let (readings, live): (Vec<_>, _) = tokio::join!(
            readings.buffer_unordered(PAIRS_AT_ONCE).collect(),
            self.instances(&everything)
        );

        let (mut loads, mut actual): (PairLoads, BTreeMap<RouteName, u64>) =
            (readings.into_iter().flatten().collect(), BTreeMap::new());
        for ((_, topic), instances) in live {
            let sum = actual.entry(topic).or_default();
            *sum = sum.saturating_add(rate(&instances, |usage| usage.publish_rate) as u64);
        }
        for (pair, rate) in self.store.state().fleet().topic_rates(&actual) {
            loads.entry(pair.clone()).and_modify(|load| load.topic_rate = rate);
        }
        (loads, actual)
    }

    async fn measure(&self, clusters: &[Cluster]) -> Option<PairLoad> {
        if clusters.iter().any(Cluster::is_down) {
            return None;
        }
        let has_capacity = clusters.iter().any(|it| it.spec.capacity.messages_per_second.is_some());
        let loads = clusters.iter().map(|cluster| {
            call_any_broker(self.rabbitmq_accesses(cluster), async |api| api.load().await)
        });
        join_all(loads).await.into_iter().try_fold(PairLoad::default(), |sum, load| {
            let load = load.ok()?;
            // An unknown rate matters only if there is a capacity to compare it with.
            let rate =
                sum.rate.saturating_add(load.messages_per_second.or((!has_capacity).then_some(0))?);
            Some(PairLoad { rate, queues: sum.queues.max(load.queues), ..sum })
        })
    }
}
