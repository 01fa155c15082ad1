//! What must be known about the brokers before an operation starts.

use std::collections::BTreeMap;

use super::inventory::{Inventories, WriteSettings, is_user_topic};
use super::operation_spec::OperationSpec;
use super::registry::{BrokerRegistry, OperationKind, RegisteredBroker};
use crate::base::{BrokerName, Revision, short_list};

/// A group of topics, and the other brokers that accept writes for them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicWriters {
    /// The other brokers that accept writes for these topics.
    pub brokers: Vec<BrokerName>,
    /// Some of the topics that have exactly these other writers, as text for people.
    pub topics: String,
}

/// What the brokers looked like when an operation was requested. The node that receives the request reads the
/// brokers and puts this in the command, so that every node decides from the same facts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Assessment {
    /// The revision at which the broker's stage began, as of this reading.
    pub since: Revision,
    /// The broker's write settings.
    pub write_settings: WriteSettings,
    /// The reason why the operation must not start, if there is one.
    pub obstacle: Option<String>,
    /// The ordered topics that the broker has or, when it is being added, would not get.
    pub ordered: Vec<String>,
    /// The other writers of each of the broker's topics. Whether any of them still serves is decided when the entry
    /// is applied, so that two drains cannot each rely on the other's broker.
    pub other_writers: Vec<TopicWriters>,
    /// The other open brokers. Those that share the most topics with this broker come first.
    pub successors: Vec<BrokerName>,
}

impl Assessment {
    /// Assesses a broker from the inventories of the brokers that answered.
    pub fn new(
        spec: &OperationSpec,
        (name, broker): (&BrokerName, &RegisteredBroker),
        all: &Inventories,
    ) -> Self {
        let Some(own) = all.get(name) else {
            return Self {
                since: broker.since,
                obstacle: Some("it does not answer".into()),
                ..Self::default()
            };
        };
        let open = || {
            all.iter().filter(|(other, it)| *other != name && it.settings.write_settings.is_open())
        };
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

        let static_topics: Vec<&String> =
            own.topics.iter().filter(|(_, topic)| topic.is_static).map(|(name, _)| name).collect();
        let unknown: Vec<&String> = spec
            .topics
            .iter()
            .filter(|topic| {
                !is_user_topic(topic) || all.values().all(|one| !one.topics.contains_key(*topic))
            })
            .collect();
        let obstacle = match &own.settings.election_setting {
            Some(setting) => Some(format!(
                "it has {setting}, and a new master would not keep the settings that Tandem makes on this one"
            )),
            None if !static_topics.is_empty() && spec.kind != OperationKind::Add => Some(format!(
                "producers of its static topics ignore its permissions: {}",
                short_list(&static_topics)
            )),
            None if !unknown.is_empty() => {
                Some(format!("no broker has the topic {}", short_list(&unknown)))
            }
            None => None,
        };
        let mut ordered: Vec<String> = match spec.kind {
            OperationKind::Add if !spec.topics.is_empty() => Vec::new(),
            OperationKind::Add => open()
                .flat_map(|(_, other)| other.ordered_topics())
                .filter(|topic| !own.topics.contains_key(*topic))
                .cloned()
                .collect(),
            OperationKind::Drain | OperationKind::Relocate => {
                own.ordered_topics().cloned().collect()
            }
        };
        ordered.sort();
        ordered.dedup();
        Self {
            since: broker.since,
            write_settings: own.settings.write_settings,
            obstacle,
            ordered,
            other_writers: peers
                .into_iter()
                .map(|(brokers, topics)| TopicWriters { brokers, topics: short_list(&topics) })
                .collect(),
            successors: shared.into_iter().map(|(_, name)| name.clone()).collect(),
        }
    }

    /// Returns the topics for which no other broker in `registry` accepts writes, as text. Returns `None` if there
    /// are none.
    pub(crate) fn topics_without_other_writer(&self, registry: &BrokerRegistry) -> Option<String> {
        let alone = self
            .other_writers
            .iter()
            .filter(|peers| !peers.brokers.iter().any(|peer| registry.is_serving(peer)));
        Some(alone.map(|peers| &peers.topics).collect::<Vec<_>>())
            .filter(|topics| !topics.is_empty())
            .map(|topics| short_list(&topics))
    }
}
