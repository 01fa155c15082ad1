//! What an order must know of the brokers. The node that takes it reads them, and the log has the result.

use std::collections::BTreeMap;

use super::inventory::{Gates, Inventories, is_users};
use super::{Goal, Member, Roll, Wish};
use crate::names::BrokerName;
use crate::time::Revision;
use crate::words::some;

/// The other brokers that take a topic's writes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peers {
    /// Those brokers.
    pub brokers: Vec<BrokerName>,
    /// Some of the topics that have just those, for people.
    pub topics: String,
}

/// See the module.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Assessment {
    /// The broker's stage began at this revision when it was read.
    pub since: Revision,
    /// Its gates.
    pub gates: Gates,
    /// Why it must be left alone, if it must.
    pub obstacle: Option<String>,
    /// The ordered topics that it has, or would not get.
    pub ordered: Vec<String>,
    /// For each of its topics. Whether one of them still serves is decided in the log, so that two
    /// drains cannot each count on the other's broker.
    pub peers: Vec<Peers>,
    /// The other open brokers, those with most of its topics first.
    pub successors: Vec<BrokerName>,
}

impl Assessment {
    /// From the inventories of the brokers that answer.
    pub fn new(wish: &Wish, (name, member): (&BrokerName, &Member), all: &Inventories) -> Self {
        let Some(own) = all.get(name) else {
            return Self {
                since: member.since,
                obstacle: Some("it does not answer".into()),
                ..Self::default()
            };
        };
        let open =
            || all.iter().filter(|(other, it)| *other != name && it.settings.gates.is_open());
        let mut writers: BTreeMap<&String, Vec<BrokerName>> =
            own.writable_topics().map(|topic| (topic, Vec::new())).collect();
        let mut shared: Vec<(usize, &BrokerName)> = Vec::new();
        for (other, inventory) in open() {
            let common = inventory
                .writable_topics()
                .filter_map(|topic| writers.get_mut(topic).map(|all| all.push(other.clone())));
            shared.push((usize::MAX - common.count(), other));
        }
        shared.sort();
        let mut peers: BTreeMap<Vec<BrokerName>, Vec<&String>> = BTreeMap::new();
        writers
            .into_iter()
            .for_each(|(topic, brokers)| peers.entry(brokers).or_default().push(topic));

        let mapped: Vec<&String> =
            own.topics.iter().filter(|(_, topic)| topic.is_static).map(|(name, _)| name).collect();
        let unknown: Vec<&String> = wish
            .topics
            .iter()
            .filter(|topic| {
                !is_users(topic) || all.values().all(|one| !one.topics.contains_key(*topic))
            })
            .collect();
        let obstacle = match &own.settings.elected_by {
            Some(setting) => Some(format!(
                "it has {setting}, and a new master would not keep what is set on this one"
            )),
            None if !mapped.is_empty() && wish.goal != Goal::Add => Some(format!(
                "producers of its static topics ignore its permissions: {}",
                some(&mapped)
            )),
            None if !unknown.is_empty() => {
                Some(format!("no broker has the topic {}", some(&unknown)))
            }
            None => None,
        };
        let mut ordered: Vec<String> = match wish.goal {
            Goal::Add if !wish.topics.is_empty() => Vec::new(),
            Goal::Add => open()
                .flat_map(|(_, other)| other.ordered_topics())
                .filter(|topic| !own.topics.contains_key(*topic))
                .cloned()
                .collect(),
            Goal::Drain | Goal::Relocate => own.ordered_topics().cloned().collect(),
        };
        ordered.sort();
        ordered.dedup();
        Self {
            since: member.since,
            gates: own.settings.gates,
            obstacle,
            ordered,
            peers: peers
                .into_iter()
                .map(|(brokers, topics)| Peers { brokers, topics: some(&topics) })
                .collect(),
            successors: shared.into_iter().map(|(_, name)| name.clone()).collect(),
        }
    }

    /// The topics that no other broker of `roll` takes writes for, if there are any.
    pub(super) fn last_writer_of(&self, roll: &Roll) -> Option<String> {
        let alone = self
            .peers
            .iter()
            .filter(|peers| !peers.brokers.iter().any(|peer| roll.is_serving(peer)));
        Some(alone.map(|peers| &peers.topics).collect::<Vec<_>>())
            .filter(|topics| !topics.is_empty())
            .map(|topics| some(&topics))
    }
}
