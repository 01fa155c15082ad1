//! How queue leaders are spread over a cluster's brokers, and when they may be moved.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::base::{ClusterName, Tick, Timestamp};
use crate::spec::Failback;
use crate::state::State;

/// The minimum time between two automatic rebalancings of a cluster, in case one does not help.
const COOL_DOWN: Duration = Duration::from_secs(600);

/// The number of queues that one broker leads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LeaderCounts {
    /// Replicated queues, whose leader can move.
    pub replicated: u64,
    /// Queues that exist only on this broker.
    pub unreplicated: u64,
}

/// Whether the queue leaders are spread evenly enough over the brokers.
///
/// They are if the highest and lowest counts differ by at most a tenth of the highest, or if no
/// broker leads more than an equal share, rounded up. RabbitMQ's rebalancing stops at that share,
/// so it leaves counts of 2, 2 and 0 as they are.
pub fn is_balanced(by_broker: &BTreeMap<String, LeaderCounts>) -> bool {
    let counts = || by_broker.values().map(|leaders| leaders.replicated);
    let (least, most) = (counts().min().unwrap_or_default(), counts().max().unwrap_or_default());
    let share = counts().sum::<u64>().div_ceil(by_broker.len().max(1) as u64);
    most - least <= most / 10 || most <= share
}

/// Decides which clusters are rebalanced automatically.
#[derive(Debug, Default)]
pub struct Balancer {
    last_rebalance: BTreeMap<ClusterName, Tick>,
}

impl Balancer {
    /// Returns the clusters to rebalance if their leaders are uneven. Each has been healthy for its
    /// stable period.
    pub fn candidates(&self, state: &State, at: Timestamp, now: Tick) -> Vec<ClusterName> {
        let clusters = state.fleet().clusters().iter().filter(|(name, cluster)| {
            let pair = state.fleet().pair_of(name);
            let stable_period = match pair.map(|pair| pair.spec.failback) {
                Some(Failback::After(period)) => period,
                _ => Duration::from_secs(30),
            };
            cluster.spec.auto_balance
                && state.failover().freeze().is_none()
                && pair.is_none_or(|pair| !state.failover().is_frozen(pair))
                && cluster.verdicts.values().all(|verdict| at.since(verdict.since) >= stable_period)
                && self
                    .last_rebalance
                    .get(*name)
                    .is_none_or(|last_rebalance| now >= *last_rebalance + COOL_DOWN)
                && state.rebalance_obstacle(name).is_none()
        });
        clusters.map(|(name, _)| name.clone()).collect()
    }

    /// Records that `cluster` has been rebalanced.
    pub fn record_rebalance(&mut self, cluster: ClusterName, now: Tick) {
        self.last_rebalance.insert(cluster, now);
    }
}
