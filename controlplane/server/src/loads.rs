//! Measures what pairs carry, for placement.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use tandem_core::apps::{Loads, Measured};
use tandem_core::names::{PairName, RouteName};
use tandem_core::state::Cluster;
use tandem_proto::v1::GetUsageRequest;
use tokio::time::{Instant, timeout_at};

use crate::brokers::ask;
use crate::node::Node;
use crate::questions::rate;

const READ_LIMIT: Duration = Duration::from_secs(5);
const PAIRS_AT_ONCE: usize = 64;

impl Node {
    /// The load of each `wanted` pair that can be read, and the rate that edges report for each topic.
    pub(crate) async fn loads(
        &self,
        wanted: impl Fn(&PairName) -> bool,
    ) -> (Loads, BTreeMap<RouteName, u64>) {
        let pairs: Vec<(PairName, Vec<Cluster>)> = {
            let state = self.store.state();
            let pairs = state.pairs.keys().filter(|name| wanted(name));
            pairs.map(|name| (name.clone(), state.clusters_of([name]).cloned().collect())).collect()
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

        let (mut loads, mut actual): (Loads, BTreeMap<RouteName, u64>) =
            (readings.into_iter().flatten().collect(), BTreeMap::new());
        for ((_, topic), instances) in live {
            let sum = actual.entry(topic).or_default();
            *sum = sum.saturating_add(rate(&instances, |usage| usage.publish_rate) as u64);
        }
        for (pair, rate) in self.store.state().topic_rates(&actual) {
            loads.entry(pair.clone()).and_modify(|load| load.topic_rate = rate);
        }
        (loads, actual)
    }

    async fn measure(&self, clusters: &[Cluster]) -> Option<Measured> {
        if clusters.iter().any(Cluster::is_down) {
            return None;
        }
        let has_capacity = clusters.iter().any(|it| it.spec.capacity.messages_per_second.is_some());
        let loads = clusters
            .iter()
            .map(|cluster| ask(self.accesses(cluster), async |api| api.load().await));
        join_all(loads).await.into_iter().try_fold(Measured::default(), |sum, load| {
            let load = load.ok()?;
            // An unknown rate matters only where there is a capacity to hold it against.
            let rate =
                sum.rate.saturating_add(load.messages_per_second.or((!has_capacity).then_some(0))?);
            Some(Measured { rate, queues: sum.queues.max(load.queues), ..sum })
        })
    }
}
