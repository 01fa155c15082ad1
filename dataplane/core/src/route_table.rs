//! A route's directions, as a session follows them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use siphasher::sip::SipHasher13;

use crate::Access;

/// Where to publish, declare and consume.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RouteTable {
    /// One for each pair that is not paused.
    pub publish: Vec<PublishOrder>,
    /// Every cluster, in the order in which consumers prefer them.
    pub clusters: Vec<Cluster>,
    /// How messages are shared among the pairs, unless they go by topic.
    pub split: Split,
    /// For each pair that is under exchange federation.
    pub exchange_links: BTreeMap<String, ExchangeLinks>,
    /// Set if the client has logged in with an application's key.
    pub access: Option<Access>,
    /// Whether a node has altered it on its own evidence, which yields to the session's.
    pub overlay: bool,
    /// Why it is so, for people.
    pub reason: String,
}

/// Which exchanges have links between a pair's clusters. Any other is published to on both.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ExchangeLinks {
    /// Those that links carry.
    pub linked: BTreeSet<String>,
    /// Those whose links are starting or stopping, and so may or may not carry a message.
    pub changing: BTreeSet<String>,
}

/// Where one pair takes publishes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PublishOrder {
    /// The pair.
    pub pair: String,
    /// Whether publishing needs a lease.
    pub leased: bool,
    /// The cluster to use, and then those to fall back on.
    pub clusters: Vec<String>,
    /// When the edge saw the first of those take the other's place.
    pub moved_at: Option<Duration>,
}

/// A cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cluster {
    /// Its name.
    pub name: String,
    /// Its pair.
    pub pair: String,
    /// The brokers to use. There are none if it is known to be down.
    pub endpoints: Vec<String>,
    /// Whether consumers read it.
    pub consume: bool,
    /// Whether they read only what has no copy on the pair's other cluster.
    pub has_copies: bool,
    /// Whether an alarm is known to block it.
    pub blocked: bool,
    /// What the control plane knows of it.
    pub health: Health,
    /// Its brokers that the control plane has found stalled, stopped or silent.
    pub failing: Vec<String>,
    /// Whether it works with a broker out, whose own queues then take nothing.
    pub is_degraded: bool,
    /// Whether an operator has taken it out.
    pub is_in_maintenance: bool,
    /// Whether it has come back, and is not yet known to hold what the pair has.
    pub is_unchecked: bool,
    /// Whether it is known to lack something that the other has.
    pub is_incomplete: bool,
}

/// What the control plane knows of a cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Health {
    /// Nothing that is up to date.
    #[default]
    Unknown,
    /// It answers.
    Up,
    /// It is down or split.
    Failing,
}

impl Cluster {
    /// Its endpoints, in the order in which a session with that seed tries them.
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
pub struct Split {
    /// Each pair's share. One that has none is only read.
    pub weights: BTreeMap<String, u32>,
    /// Whether each routing key stays on one pair.
    pub by_key: bool,
}

impl Split {
    /// The pair for a message with the random number `draw`. Unless it goes by its key, it avoids those that are not open.
    pub(crate) fn pick(
        &self,
        draw: u64,
        key: &str,
        is_open: impl Fn(&str) -> bool,
    ) -> Option<&String> {
        let all = || self.weights.iter().filter(|(_, weight)| **weight > 0);
        if self.by_key {
            // Rendezvous hashing: a new weight moves only the keys that it must. Edges of every
            // release must agree on it.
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

    pub(crate) fn cluster(&self, name: &str) -> Option<&Cluster> {
        self.clusters.iter().find(|cluster| cluster.name == name)
    }

    /// The pair's other cluster.
    pub(crate) fn other(&self, cluster: &Cluster) -> Option<&Cluster> {
        self.clusters.iter().find(|other| other.pair == cluster.pair && other.name != cluster.name)
    }

    /// Whether its word on a login counts. One that was wiped refuses good logins, and takes its default
    /// user's. So only the cluster that is least in doubt is asked, unless both are alike.
    pub fn decides_logins(&self, cluster: &Cluster) -> bool {
        let doubt = |it: &Cluster| {
            let is_down = it.endpoints.iter().all(|endpoint| it.failing.contains(endpoint));
            let is_wiped = it.is_unchecked && it.is_incomplete;
            (is_down, is_wiped, it.is_unchecked, it.is_in_maintenance, it.health != Health::Up)
        };
        self.other(cluster).is_none_or(|other| doubt(cluster) <= doubt(other))
    }

    /// The clusters in an order that is the same in every site.
    pub(crate) fn by_name(&self) -> Vec<&Cluster> {
        let mut all: Vec<&Cluster> = self.clusters.iter().collect();
        all.sort_by_key(|cluster| &cluster.name);
        all
    }

    /// Whether every pair is paused or blocked.
    pub(crate) fn has_nowhere_to_publish(&self) -> bool {
        let mut listed = self.publish.iter().flat_map(|order| &order.clusters);
        listed.all(|name| self.cluster(name).is_none_or(|cluster| cluster.blocked))
    }

    /// The other cluster of a single-active pair, if `cluster` is the open one.
    pub(crate) fn closed_before(&self, cluster: &Cluster) -> Option<&Cluster> {
        self.publish_order(&cluster.pair)
            .filter(|it| it.leased && it.clusters[0] == cluster.name)?;
        self.other(cluster)
    }

    pub(crate) fn split_for(&self, exchange: &str) -> Option<&Split> {
        match &self.access {
            Some(access) => access.topics.get(exchange).map(|topic| &topic.split),
            None => Some(&self.split),
        }
    }

    /// Whether `queue` is on that cluster.
    pub(crate) fn has_queue(&self, cluster: &Cluster, queue: &str) -> bool {
        self.access.as_ref().is_none_or(|access| {
            access
                .topic_of(queue)
                .is_some_and(|(_, topic)| topic.split.weights.contains_key(&cluster.pair))
        })
    }

    /// Whether it is the cluster of its pair that consumers prefer.
    pub(crate) fn is_near(&self, cluster: &str) -> bool {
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
        let split = Split {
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
