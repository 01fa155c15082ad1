//! This node's running probes, one for each broker. `controllers::prober` keeps them in line with the fleet.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tandem_core::base::{BrokerName, ClusterName};
use tandem_core::fleet::Cluster;
use tandem_core::health::{Observation, Observations};
use tandem_core::planning::{may_be_cut_off, probe_interval};
use tandem_core::state::State;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

/// A broker's address and credentials. Its probe is restarted when they change.
#[derive(Clone, PartialEq)]
pub(crate) enum ProbeTarget {
    Rabbitmq(tandem_rabbitmq::BrokerAccess),
    Rocketmq { access: tandem_rocketmq::BrokerAccess, is_serving: bool },
}

enum Probe {
    Rabbitmq(tandem_rabbitmq::BrokerWatch),
    Rocketmq(tandem_rocketmq::BrokerWatch),
}

impl Probe {
    fn start(access: ProbeTarget, changed: Arc<Notify>) -> Self {
        match access {
            ProbeTarget::Rabbitmq(access) => {
                Self::Rabbitmq(tandem_rabbitmq::BrokerWatch::start(access, changed))
            }
            ProbeTarget::Rocketmq { access, is_serving } => {
                Self::Rocketmq(tandem_rocketmq::BrokerWatch::start(access, is_serving, changed))
            }
        }
    }

    fn probe_now(&self) {
        match self {
            Self::Rabbitmq(probe) => probe.probe_now(),
            Self::Rocketmq(probe) => probe.probe_now(),
        }
    }

    fn observation(&self) -> Option<Observation> {
        match self {
            Self::Rabbitmq(probe) => probe.observation(),
            Self::Rocketmq(probe) => probe.observation(),
        }
    }
}

type ClusterProbes = BTreeMap<BrokerName, (ProbeTarget, Probe)>;

#[derive(Default)]
pub(crate) struct Probes {
    probes: Mutex<BTreeMap<ClusterName, ClusterProbes>>,
    changed: Arc<Notify>,
    /// Cancelled once every broker has a first result, or the wait for those has timed out.
    first_results: CancellationToken,
}

impl Probes {
    /// Resolves once the probes have their first results. Before that, a node that has just started could
    /// send edges back to a dead cluster.
    pub(crate) async fn wait_for_first_results(&self) {
        self.first_results.cancelled().await;
    }

    pub(crate) fn set_first_results_in(&self) {
        self.first_results.cancel();
    }

    /// Resolves when the result of any probe has changed.
    pub(crate) async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Probes `cluster` now.
    pub(crate) fn probe_now(&self, cluster: &str) {
        let probes = self.probes.lock();
        probes
            .get(cluster)
            .into_iter()
            .flat_map(ClusterProbes::values)
            .for_each(|(_, probe)| probe.probe_now());
    }

    pub(crate) fn may_be_cut_off(&self, cluster: &str, broker: &BrokerName) -> bool {
        let seen = self.probes.lock().get(cluster).map(observe);
        seen.is_some_and(|seen| may_be_cut_off(&seen, broker))
    }

    pub(crate) fn observations(&self) -> Observations {
        self.probes
            .lock()
            .iter()
            .map(|(cluster, brokers)| (cluster.clone(), observe(brokers)))
            .collect()
    }

    /// Starts and stops probes to match the fleet. A probe whose target is unchanged keeps running. Returns
    /// the clusters that cannot be probed because `targets_of` gave `None`.
    pub(crate) fn sync(
        &self,
        state: &State,
        targets_of: impl Fn(&Cluster) -> Option<Vec<(BrokerName, ProbeTarget)>>,
    ) -> Vec<ClusterName> {
        let mut unprobed = Vec::new();
        let mut probes = self.probes.lock();
        let mut before = std::mem::take(&mut *probes);
        for cluster in state.fleet().monitored_clusters() {
            let name = &cluster.spec.name;
            let (old, new) = (before.remove(name), probes.entry(name.clone()).or_default());
            let (was_watched, mut old) =
                (old.as_ref().is_none_or(|old| !old.is_empty()), old.unwrap_or_default());
            let targets = targets_of(cluster);
            if targets.is_none() && was_watched {
                tracing::error!(cluster = %name, "cannot watch a cluster: this node's seal_key is not the one that sealed its password");
            }
            unprobed.extend(targets.is_none().then(|| name.clone()));
            for (broker, access) in targets.unwrap_or_default() {
                let kept = old.remove(&broker).filter(|(running, _)| *running == access);
                let probe = kept.unwrap_or_else(|| {
                    (access.clone(), Probe::start(access, Arc::clone(&self.changed)))
                });
                new.insert(broker, probe);
            }
        }
        let interval = probe_interval(probes.values().map(ClusterProbes::len).sum());
        for (_, probe) in probes.values().flat_map(ClusterProbes::values) {
            if let Probe::Rabbitmq(probe) = probe {
                probe.set_interval(interval);
            }
        }
        unprobed
    }
}

fn observe(brokers: &ClusterProbes) -> BTreeMap<BrokerName, Observation> {
    let brokers = brokers.iter();
    brokers.filter_map(|(name, (_, probe))| Some((name.clone(), probe.observation()?))).collect()
}
