//! A route's directions from the control plane, in the form that a session uses.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use siphasher::sip::SipHasher13;

use crate::{Access, Protection};

/// Tells a session where to publish, declare and consume.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RouteTable {
    /// Where to publish, for each pair that is not paused.
    pub publish: Vec<PublishOrder>,
    /// Every cluster, in the order in which consumers prefer them.
    pub clusters: Vec<RouteCluster>,
    /// How messages are shared among the pairs, unless they go by topic.
    pub split: TrafficSplit,
    /// The links of each pair that uses exchange federation, by pair name.
    pub exchange_links: BTreeMap<String, ExchangeLinks>,
    /// The protected queues of each pair that has any, by pair name.
    pub protection: BTreeMap<String, Protection>,
    /// Set if the client has logged in with an application's key.
    pub access: Option<Access>,
    /// Whether a node without a quorum has changed the directions on its own evidence. What the session
    /// sees for itself then takes precedence.
    pub overlay: bool,
    /// The reason for these directions, for people to read.
    pub reason: String,
}

/// The exchanges that have federation links between a pair's clusters. For any other exchange, the edge
/// publishes each message to both clusters itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ExchangeLinks {
    /// The exchanges whose links are running.
    pub linked: BTreeSet<String>,
    /// The exchanges whose links are starting or stopping, and so may or may not carry a message.
    pub changing: BTreeSet<String>,
}

/// The clusters of one pair that take publishes, in order of preference.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PublishOrder {
    /// The pair.
    pub pair: String,
    /// Whether publishing needs a lease.
    pub leased: bool,
    /// The cluster to use, and then those to fall back on.
    pub clusters: Vec<String>,
    /// When the edge last saw the first choice change from one cluster to the other.
    pub moved_at: Option<Duration>,
}

/// One cluster of a route, as the directions describe it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RouteCluster {
    /// The cluster's name.
    pub name: String,
    /// The name of its pair.
    pub pair: String,
    /// The URLs of the brokers to use. Empty if the cluster is known to be down.
    pub endpoints: Vec<String>,
    /// Whether consumers read this cluster.
    pub consume: bool,
    /// Whether it holds exchange federation's copies of the other cluster's messages. Consumers then read
    /// it only for the messages that have no copy.
    pub has_copies: bool,
    /// Whether a resource alarm is known to block its publishers.
    pub blocked: bool,
    /// Its health, according to the control plane.
    pub health: Health,
    /// The brokers that the control plane has found stalled, stopped or silent.
    pub failing: Vec<String>,
    /// Whether it is running with a broker down. Queues that live only on that broker take no messages.
    pub is_degraded: bool,
    /// Whether an operator has put it in maintenance.
    pub is_in_maintenance: bool,
    /// Whether it has come back from an outage, and its topology has not been checked since.
    pub is_unchecked: bool,
    /// Whether it is known to lack some of the other cluster's topology.
    pub is_incomplete: bool,
    /// Whether a durable classic queue is to be declared there as a quorum queue.
    pub makes_quorum_queues: bool,
}

/// What the control plane knows of a cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Health {
    /// The control plane has no current information.
    #[default]
    Unknown,
    /// The cluster answers.
    Up,
    /// The cluster is down or partitioned.
    Failing,
}

impl RouteCluster {
    /// Returns the endpoints in the order in which a session with this `seed` tries them.
    pub fn endpoints_from(&self, seed: u64) -> impl Iterator<Item = &String> {
        let first = (seed >> 32).checked_rem(self.endpoints.len() as u64).unwrap_or_default();
        let (later, earlier) = self.endpoints.split_at(first as usize);
        earlier.iter().chain(later)
    }

    pub(crate) fn is_failing(&self, endpoint: &String) -> bool {
        self.health == Health::Failing || self.failing.contains(endpoint)
    }
}

/// How a route's messages are shared among its pairs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TrafficSplit {
    /// Each pair's weight. A pair with weight zero is still consumed from, but gets no publishes.
    pub weights: BTreeMap<String, u32>,
    /// Whether each routing key stays on one pair.
    pub by_key: bool,
}

impl TrafficSplit {
    /// Picks the pair for a message: by its routing `key` if `by_key` is set, and otherwise by the random
    /// number `draw`. Only a random pick avoids the pairs that are not open.
    pub(crate) fn pick(
        &self,
        draw: u64,
        key: &str,
        is_open: impl Fn(&str) -> bool,
    ) -> Option<&String> {
        let all = || self.weights.iter().filter(|(_, weight)| **weight > 0);
        if self.by_key {
            // Rendezvous hashing: a change of weights moves as few keys as possible. Edges of every release
            // must compute the same result.
            let score = |pair: &str, weight: u32| {
                let hash =
                    SipHasher13::new().hash(&[pair.as_bytes(), &[0], key.as_bytes()].concat());
                f64::from(weight) / -(((hash >> 12) as f64 + 0.5) / (1_u64 << 52) as f64).ln()
            };
            let scores = all().map(|(pair, weight)| (pair, score(pair, *weight)));
            return scores.max_by(|one, other| one.1.total_cmp(&other.1)).map(|(pair, _)| pair);
        }
        let any_is_open = self.weights.len() > 1 && all().any(|(pair, _)| is_open(pair));
        let open = || all().filter(|(pair, _)| !any_is_open || is_open(pair));
        let total: u128 = open().map(|(_, weight)| u128::from(*weight)).sum();
        let (point, mut sum) = ((u128::from(draw) * total) >> 64, 0);
        let mut ends = open().map(|(pair, weight)| {
            sum += u128::from(*weight);
            (pair, sum)
        });
        ends.find(|(_, end)| point < *end).map(|(pair, _)| pair)
    }
}

impl RouteTable {
    pub(crate) fn publish_order(&self, pair: &str) -> Option<&PublishOrder> {
        self.publish.iter().find(|order| order.pair == pair && !order.clusters.is_empty())
    }

    pub(crate) fn cluster(&self, name: &str) -> Option<&RouteCluster> {
        self.clusters.iter().find(|cluster| cluster.name == name)
    }

    /// Returns the other cluster of the same pair.
    pub(crate) fn other(&self, cluster: &RouteCluster) -> Option<&RouteCluster> {
        self.clusters.iter().find(|other| other.pair == cluster.pair && other.name != cluster.name)
    }

    /// Returns the protected queues of the pair that `cluster` is in.
    pub(crate) fn protection_on(&self, cluster: &str) -> Option<&Protection> {
        let routes = Some(self).filter(|it| !it.protection.is_empty())?;
        routes.protection.get(&routes.cluster(cluster)?.pair)
    }

    /// Whether this cluster's answer to a login can be trusted.
    ///
    /// A wiped cluster refuses valid logins and accepts its default user. So only the more trustworthy
    /// cluster of a pair decides, or either one if they rank the same.
    pub fn decides_logins(&self, cluster: &RouteCluster) -> bool {
        let distrust = |it: &RouteCluster| {
            let is_down = it.endpoints.iter().all(|endpoint| it.failing.contains(endpoint));
            let is_wiped = it.is_unchecked && it.is_incomplete;
            (is_down, is_wiped, it.is_unchecked, it.is_in_maintenance, it.health != Health::Up)
        };
        self.other(cluster).is_none_or(|other| distrust(cluster) <= distrust(other))
    }

    /// Returns the clusters sorted by name, an order that is the same in every site.
    pub(crate) fn sorted_by_name(&self) -> Vec<&RouteCluster> {
        let mut all: Vec<&RouteCluster> = self.clusters.iter().collect();
        all.sort_by_key(|cluster| &cluster.name);
        all
    }

    /// Whether every pair is paused or blocked.
    pub(crate) fn has_nowhere_to_publish(&self) -> bool {
        let mut listed = self.publish.iter().flat_map(|order| &order.clusters);
        listed.all(|name| self.cluster(name).is_none_or(|cluster| cluster.blocked))
    }

    /// Returns the closed cluster of a single-active pair, if `cluster` is the open one.
    pub(crate) fn closed_peer(&self, cluster: &RouteCluster) -> Option<&RouteCluster> {
        self.publish_order(&cluster.pair)
            .filter(|it| it.leased && it.clusters[0] == cluster.name)?;
        self.other(cluster)
    }

    pub(crate) fn split_for(&self, exchange: &str) -> Option<&TrafficSplit> {
        match &self.access {
            Some(access) => access.topics.get(exchange).map(|topic| &topic.split),
            None => Some(&self.split),
        }
    }

    /// Whether `queue` belongs on `cluster`. A topic's queues are only on the topic's pairs.
    pub(crate) fn has_queue(&self, cluster: &RouteCluster, queue: &str) -> bool {
        self.access.as_ref().is_none_or(|access| {
            access
                .topic_of(queue)
                .is_some_and(|(_, topic)| topic.split.weights.contains_key(&cluster.pair))
        })
    }

    /// Whether consumers prefer this cluster to the other one of its pair.
    pub(crate) fn is_preferred(&self, cluster: &str) -> bool {
        let first = self
            .cluster(cluster)
            .and_then(|own| self.clusters.iter().find(|cluster| cluster.pair == own.pair));
        first.is_some_and(|first| first.name == cluster)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs_of_keys(weights: [u32; 3]) -> Vec<String> {
        let split = TrafficSplit {
            weights: ["p", "q", "r"].map(String::from).into_iter().zip(weights).collect(),
            by_key: true,
        };
        (0..10_000)
            .map(|key| split.pick(key, &key.to_string(), |_| false).unwrap().clone())
            .collect()
    }

    #[test]
    fn keys_follow_the_weights_and_move_only_to_the_pair_that_gains() {
        let (before, after) = (pairs_of_keys([70, 30, 0]), pairs_of_keys([70, 30, 25]));
        let count = |all: &[String], pair: &str| all.iter().filter(|own| *own == pair).count();
        assert!(count(&before, "p").abs_diff(7_000) < 150 && count(&before, "r") == 0);
        assert!(count(&after, "r").abs_diff(2_000) < 150);
        assert!(before.iter().zip(&after).all(|(before, after)| before == after || after == "r"));
    }
}
