//! A route's brokers, as its directions have them.

use std::collections::BTreeMap;

use tandem_remoting::{Queues, READ, WRITE};

use super::Sending;

/// One topic's queues, by cluster and then by broker.
pub type Routes = BTreeMap<String, BTreeMap<String, Queues>>;

/// A cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cluster {
    /// Its name servers.
    pub name_servers: Vec<String>,
    /// Whether it is worth waiting for.
    pub is_up: bool,
}

/// A broker.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Broker {
    /// Its cluster.
    pub cluster: String,
    /// Its brokerName.
    pub name: String,
    /// Its master's address.
    pub master: String,
    /// Where it is read: at its master, or at a slave while that is away.
    pub reader: String,
    /// Set if it takes writes: 0 where publishers belong, and more where they fall back.
    pub rank: Option<usize>,
    /// Whether a send that cannot go elsewhere may still go here.
    pub is_allowed: bool,
    /// Whether it can be read.
    pub is_readable: bool,
    /// Whether it has gone for good.
    pub is_retired: bool,
    /// The brokerName that gets its plain sends, or empty.
    pub successor: String,
    /// The topics whose sends stay.
    pub ordered: Vec<String>,
}

/// See the module.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Atlas {
    /// The route's one topic, or empty.
    pub only_topic: String,
    /// The clusters.
    pub clusters: BTreeMap<String, Cluster>,
    /// The brokers, by the names that clients know.
    pub brokers: BTreeMap<String, Broker>,
}

impl Broker {
    fn queues<'a>(&self, routes: &'a Routes) -> Option<&'a Queues> {
        routes.get(&self.cluster)?.get(&self.name)
    }
}

impl Atlas {
    /// Whether clients may use that topic. Its groups' own topics go with it.
    pub fn serves(&self, topic: &str) -> bool {
        self.only_topic.is_empty()
            || self.only_topic == topic
            || ["%RETRY%", "%DLQ%", "RMQ_SYS_TRACE"].iter().any(|own| topic.starts_with(own))
    }

    /// The one route that clients get. Producers take the queues that are marked writable, which
    /// are those of one cluster, and consumers those that are marked readable, which are of both.
    pub fn route(&self, routes: &Routes) -> BTreeMap<String, Queues> {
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

    /// The brokers to try for a send that names `named`, best first, each with the queue to give.
    pub fn destinations<'a>(
        &'a self,
        named: &'a Broker,
        send: &Sending,
        routes: &Routes,
    ) -> Vec<(&'a Broker, u32)> {
        if !send.is_plain || named.ordered.contains(&send.topic) {
            return if named.is_allowed && !named.is_retired {
                vec![(named, send.queue)]
            } else {
                Vec::new()
            };
        }
        // Then the broker that gets it may create it.
        let is_new = routes.values().all(BTreeMap::is_empty);
        let fit =
            self.brokers.values().filter(|broker| broker.rank.is_some()).filter_map(|broker| {
                let queues = broker
                    .queues(routes)
                    .filter(|queues| queues.perm & WRITE != 0 && queues.write_queue_nums > 0);
                match queues.map(|queues| send.queue % queues.write_queue_nums) {
                    _ if broker == named || is_new => Some((broker, send.queue)),
                    queue => queue
                        .filter(|queue| !send.is_signed || *queue == send.queue)
                        .map(|queue| (broker, queue)),
                }
            });
        let mut fit: Vec<(&Broker, u32)> = fit.collect();
        // Its namesake in the other cluster keeps the load spread as it was.
        let is_heir = |broker: &Broker| {
            broker.name
                == if broker.cluster == named.cluster { &*named.successor } else { &*named.name }
        };
        fit.sort_by_key(|(broker, _)| (broker.rank, *broker != named, !is_heir(broker)));
        fit
    }

    /// The servers that must know of every client.
    pub fn audience(&self) -> impl Iterator<Item = &Broker> {
        self.brokers.values().filter(|broker| broker.is_readable)
    }
}
