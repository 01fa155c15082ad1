//! How queue leaders are spread over a cluster's brokers, and when they may be moved.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::command::Refusal;
use crate::event::{EventKind, Journal};
use crate::fleet::Failback;
use crate::names::ClusterName;
use crate::state::State;
use crate::time::{Tick, Timestamp};
use crate::verdict::Health;

/// The least time between two automatic rebalancings of a cluster, in case one does not help.
const REST: Duration = Duration::from_secs(600);

/// The queues that one broker leads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Leaders {
    /// Replicated ones, whose leader can move.
    pub replicated: u64,
    /// Those that live on this broker alone.
    pub fixed: u64,
}

/// Whether no broker leads more than a tenth above another, or more than its share rounded up. RabbitMQ's
/// rebalancing stops at that share, so it leaves 2, 2 and 0 as they are.
pub fn is_even(spread: &BTreeMap<String, Leaders>) -> bool {
    let counts = || spread.values().map(|leaders| leaders.replicated);
    let (least, most) = (counts().min().unwrap_or_default(), counts().max().unwrap_or_default());
    let share = counts().sum::<u64>().div_ceil(spread.len().max(1) as u64);
    most - least <= most / 10 || most <= share
}

impl State {
    /// Moving leaders pauses each queue for a moment, so the whole pair must be well.
    fn unfit_to_rebalance(&self, name: &ClusterName) -> Option<String> {
        if self.clusters.get(name).is_some_and(|cluster| cluster.is_rocketmq()) {
            return Some("it is RocketMQ, which has no queue leaders".into());
        }
        let pair = self.pair_of(name);
        let names = pair.map_or(std::slice::from_ref(name), |pair| &pair.spec.clusters);
        for cluster in names.iter().filter_map(|name| self.clusters.get(name)) {
            let name = &cluster.spec.name;
            if cluster.maintenance.is_some() || !cluster.broker_maintenance.is_empty() {
                return Some(format!("{name}, or one of its brokers, is in maintenance"));
            }
            let mut verdicts = self.traffic_sites().map(|(site, _)| cluster.verdict(site));
            if let Some(verdict) = verdicts.find(|verdict| verdict.health != Health::Healthy) {
                return Some(format!("{name} is {}", verdict.summary()));
            }
        }
        let pair = pair?;
        pair.gate.pause(false).or(pair.drill.as_ref().map(|_| "a drill is running".to_owned()))
    }

    /// Records a rebalancing, which whoever proposed it then asks of the brokers.
    pub(crate) fn rebalance(
        &self,
        name: &ClusterName,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        self.cluster(name.as_str())?;
        if let Some(cause) = self.unfit_to_rebalance(name) {
            return Err(Refusal::Unsafe(format!("{name} is not rebalanced while {cause}")));
        }
        let message = format!("asked {name} to spread its queue leaders evenly");
        journal.record_order(EventKind::Balance, self.about(name, None), message);
        Ok(())
    }
}

/// Decides which clusters are rebalanced unasked.
#[derive(Debug, Default)]
pub struct Balancer {
    last: BTreeMap<ClusterName, Tick>,
}

impl Balancer {
    /// The clusters to rebalance if they are uneven. Each has been well for its stable period.
    pub fn candidates(&self, state: &State, at: Timestamp, now: Tick) -> Vec<ClusterName> {
        let clusters = state.clusters.iter().filter(|(name, cluster)| {
            let pair = state.pair_of(name);
            let calm = match pair.map(|pair| pair.spec.failback) {
                Some(Failback::After(period)) => period,
                _ => Duration::from_secs(30),
            };
            cluster.spec.auto_balance
                && state.freeze.is_none()
                && pair.is_none_or(|pair| pair.freeze.is_none())
                && cluster.verdicts.values().all(|verdict| at.since(verdict.since) >= calm)
                && self.last.get(*name).is_none_or(|last| now >= *last + REST)
                && state.unfit_to_rebalance(name).is_none()
        });
        clusters.map(|(name, _)| name.clone()).collect()
    }

    /// `cluster` has been rebalanced.
    pub fn rebalanced(&mut self, cluster: ClusterName, now: Tick) {
        self.last.insert(cluster, now);
    }
}
