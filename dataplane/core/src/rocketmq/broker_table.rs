//! The RocketMQ brokers of one route, and which of them clients may write to and read from.

use std::collections::{BTreeMap, BTreeSet};

use tandem_names::{DEAD_LETTER_PREFIX, REPLY_TOPIC_SUFFIX, RETRY_PREFIX};
use tandem_remoting::{Queues, READ, WRITE};

use super::SendRequest;
use super::peers::alias_of;

/// The cluster that routes name for every broker. RocketMQ's own proxy looks it up as a topic, to find the brokers.
pub const CLUSTER_NAME: &str = "TandemCluster";
/// The topic through which RocketMQ's own proxies share their clients' heartbeats.
pub const HEARTBEAT_TOPIC: &str = "DefaultHeartBeatSyncerTopic";

/// One topic's queues as a client gets them, by the name that the client knows their broker by.
pub type Route = BTreeMap<String, Queues>;

/// One topic's queues as the name servers report them, by cluster and then by broker name.
pub type TopicRoutes = BTreeMap<String, BTreeMap<String, Queues>>;

/// One RocketMQ cluster of the route.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cluster {
    /// The addresses of its name servers.
    pub name_servers: Vec<String>,
    /// False if the cluster is known to be down, in which case its name servers are not asked.
    pub is_up: bool,
}

/// One RocketMQ broker: a master and its slaves.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Broker {
    /// The name of its cluster.
    pub cluster: String,
    /// Its `brokerName`, which a broker in the other cluster may have too.
    pub name: String,
    /// Its master's address.
    pub master: String,
    /// The address to read from: the master's, or a slave's while the master is stopped or silent.
    pub reader: String,
    /// Its preference for sends: 0 where publishers are directed, and higher where they fall back. `None`
    /// if it takes no writes.
    pub rank: Option<usize>,
    /// Whether its cluster is a publish or fallback target. If so, a send that is tied to this broker is
    /// passed to it, even if it has no `rank`.
    pub is_allowed: bool,
    /// Whether consumers are directed to it.
    pub is_readable: bool,
    /// Whether it has been taken out of use for good.
    pub is_retired: bool,
    /// The `brokerName` that takes over its plain sends, or empty.
    pub successor: String,
    /// Whether no send need wait until its queues are read: it has been drained, or it is both out and in
    /// maintenance, by which an operator gives up the order of what it holds.
    pub is_written_off: bool,
    /// For each ordered topic, the number of queues that producers are offered under its name.
    pub ordered_queues: BTreeMap<String, u32>,
}

/// The brokers of both clusters, which the proxy presents to clients as one cluster.
///
/// The proxy builds a new table whenever the directions change. It calls [`Self::dispatch`] for each
/// request, and [`Self::route`] to answer a client's route look-up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BrokerTable {
    /// The only topic that the route serves, or empty if it serves all.
    pub only_topic: String,
    /// The clusters, by name.
    pub clusters: BTreeMap<String, Cluster>,
    /// The brokers, by alias: the name that clients know, which is unique across both clusters.
    pub brokers: BTreeMap<String, Broker>,
    /// The topics that the control plane knows to be ordered.
    pub ordered_topics: BTreeSet<String>,
    /// The cluster that this site's producers use while nothing is wrong.
    pub usual_cluster: String,
    /// Whether the pair is single-active.
    pub is_single_active: bool,
}

impl Broker {
    pub(super) fn queues<'a>(&self, routes: &'a TopicRoutes) -> Option<&'a Queues> {
        routes.get(&self.cluster)?.get(&self.name)
    }

    /// Whether this is the successor of `other`, or its namesake in the other cluster. Choosing such a broker keeps
    /// the load spread as it was.
    pub(super) fn stands_in_for(&self, other: &Self) -> bool {
        self.name == if self.cluster == other.cluster { &*other.successor } else { &*other.name }
    }
}

impl BrokerTable {
    /// Returns whether clients may use `topic`. Retry, dead-letter, trace and reply topics are always
    /// allowed, and so are those that RocketMQ's own proxy needs.
    pub fn serves(&self, topic: &str) -> bool {
        self.only_topic.is_empty()
            || self.only_topic == topic
            || [CLUSTER_NAME, HEARTBEAT_TOPIC].contains(&topic)
            || self.named(topic).is_some()
            || topic.ends_with(REPLY_TOPIC_SUFFIX)
            || [RETRY_PREFIX, DEAD_LETTER_PREFIX, "RMQ_SYS_TRACE"]
                .iter()
                .any(|own| topic.starts_with(own))
    }

    /// Returns the broker that clients know by `name`.
    pub fn named(&self, name: &str) -> Option<&Broker> {
        self.brokers.get(alias_of(name))
    }

    /// Returns the route of a `topic` that is named after a broker, or after [`CLUSTER_NAME`]. RocketMQ's own proxy
    /// looks these up to learn the brokers' addresses.
    pub fn route_to_brokers(&self, topic: &str) -> Option<Route> {
        let mut queues = Queues::write_only(1);
        (queues.read_queue_nums, queues.perm) = (1, READ | WRITE);
        if topic == CLUSTER_NAME {
            let readable = self.brokers.iter().filter(|(_, broker)| broker.is_readable);
            return Some(readable.map(|(alias, _)| (alias.clone(), queues)).collect());
        }
        self.named(topic).map(|_| Route::from([(topic.to_owned(), queues)]))
    }

    /// Returns the broker `name` of `cluster`, and its alias.
    pub fn find(&self, cluster: &str, name: &str) -> Option<(&String, &Broker)> {
        self.brokers.iter().find(|(_, broker)| broker.cluster == cluster && broker.name == name)
    }

    /// Merges both clusters' queues into the route that clients get, keyed by alias. Only the best-ranked
    /// brokers are marked writable, so producers use one cluster while consumers read both.
    pub fn route(&self, routes: &TopicRoutes) -> Route {
        let known = || {
            self.brokers
                .iter()
                .filter_map(|(alias, broker)| Some((alias, broker, *broker.queues(routes)?)))
        };
        let best = known()
            .filter(|(.., queues)| queues.perm & WRITE != 0)
            .filter_map(|(_, broker, _)| broker.rank)
            .min();
        let listed = known().filter(|(_, broker, _)| broker.is_readable).map(
            |(alias, broker, mut queues)| {
                queues.perm &=
                    if best.is_some() && broker.rank == best { READ | WRITE } else { READ };
                (alias.clone(), queues)
            },
        );
        listed.collect()
    }

    /// Returns the brokers that can take a plain send addressed to `named`, best first, each with the queue id to
    /// use there.
    pub fn destinations<'a>(
        &'a self,
        named: &'a Broker,
        send: &SendRequest,
        routes: &TopicRoutes,
    ) -> Vec<(&'a Broker, u32)> {
        if !send.is_movable {
            return if named.is_allowed && !named.is_retired {
                vec![(named, send.queue)]
            } else {
                Vec::new()
            };
        }
        // No cluster has the topic yet, so whichever broker gets the send may create it.
        let is_new = routes.values().all(BTreeMap::is_empty);
        let candidates =
            self.brokers.values().filter(|broker| broker.rank.is_some()).filter_map(|broker| {
                let queues = broker.queues(routes).filter(|queues| queues.is_writable());
                match queues.map(|queues| send.queue % queues.write_queue_nums) {
                    _ if broker == named || is_new => Some((broker, send.queue)),
                    queue => queue
                        .filter(|queue| !send.is_signed || *queue == send.queue)
                        .map(|queue| (broker, queue)),
                }
            });
        let mut candidates: Vec<(&Broker, u32)> = candidates.collect();
        candidates.sort_by_key(|(broker, _)| {
            (broker.rank, *broker != named, !broker.stands_in_for(named))
        });
        candidates
    }

    /// Returns the brokers that consumers read from. Each of them must get every client's heartbeat.
    pub fn readable_brokers(&self) -> impl Iterator<Item = &Broker> {
        self.brokers.values().filter(|broker| broker.is_readable)
    }
}
