//! Decides whether a cluster's queue leaders may be rebalanced now.

use super::State;
use crate::base::{ClusterName, Refusal};
use crate::health::Health;
use crate::history::{EventKind, Journal};

impl State {
    /// Returns the reason why the cluster may not be rebalanced now, if there is one. Moving a leader pauses its
    /// queue for a moment, so the whole pair must be healthy.
    pub(crate) fn rebalance_obstacle(&self, name: &ClusterName) -> Option<String> {
        if self.fleet.clusters().get(name).is_some_and(|cluster| cluster.is_rocketmq()) {
            return Some("it is RocketMQ, which has no queue leaders".into());
        }
        let pair = self.fleet.pair_of(name);
        let names = pair.map_or(std::slice::from_ref(name), |pair| &pair.spec.clusters);
        for cluster in names.iter().filter_map(|name| self.fleet.clusters().get(name)) {
            let name = &cluster.spec.name;
            if cluster.maintenance.is_some() || !cluster.broker_maintenance.is_empty() {
                return Some(format!("{name}, or one of its brokers, is in maintenance"));
            }
            let mut verdicts = self.fleet.traffic_sites().map(|(site, _)| cluster.verdict(site));
            if let Some(verdict) = verdicts.find(|verdict| verdict.health != Health::Healthy) {
                return Some(format!("{name} is {}", verdict.summary()));
            }
        }
        let pair = self.failover.for_pair(pair?);
        pair.active
            .pause_reason(false)
            .or(pair.drill.as_ref().map(|_| "a drill is running".to_owned()))
    }

    /// Records a rebalance in the history. The node that proposed it then asks the brokers to carry it out.
    pub(crate) fn rebalance(
        &self,
        name: &ClusterName,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        self.fleet.cluster(name.as_str())?;
        if let Some(cause) = self.rebalance_obstacle(name) {
            return Err(Refusal::Unsafe(format!("{name} is not rebalanced while {cause}")));
        }
        let message = format!("asked {name} to spread its queue leaders evenly");
        journal.record_with_note(
            EventKind::Balance,
            self.fleet.cluster_subject(name, None),
            message,
        );
        Ok(())
    }
}
