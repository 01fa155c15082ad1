//! What must be known about the brokers before an operation starts.

use std::collections::{BTreeMap, BTreeSet};

use super::inventory::{AccessControls, Inventories, WriteSettings, is_user_topic};
use super::operation_spec::OperationSpec;
use super::ordering::{Producers, broadcast_risk};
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

/// What has been read of a cluster, in order to assess one of its brokers.
#[derive(Clone, Debug, Default)]
pub struct ClusterReading {
    /// The inventories of the brokers that answered.
    pub inventories: Inventories,
    /// The masters' users and ACLs.
    pub access: AccessControls,
    /// The cluster's ordered topics.
    pub ordered: BTreeSet<String>,
    /// The producers of the broker that is assessed.
    pub producers: Producers,
}

impl ClusterReading {
    /// Returns why the clients of the broker `name` could be refused by one of the `others`, if they could.
    fn access_obstacle(&self, name: &BrokerName, others: &[BrokerName]) -> Option<String> {
        let of = |name: &BrokerName| {
            let found = self.access.iter().find(|((broker, _), _)| broker == name);
            let found = found.and_then(|(_, access)| access.as_ref().ok());
            found.ok_or_else(|| format!("the users of {name} cannot be read"))
        };
        let compare = |other: &BrokerName| {
            let (own, theirs) = (of(name)?, of(other)?);
            let unlike = own.objects.iter().filter(|(object, definition)| {
                theirs.lacks(object)
                    || theirs.objects.get(object).is_some_and(|it| it != *definition)
            });
            match unlike.map(|(object, _)| object).collect::<Vec<_>>().as_slice() {
                [] if theirs.checks_users && !own.checks_users
                    || theirs.checks_rules && !own.checks_rules =>
                {
                    Err(format!("{other} would check its clients' keys or ACLs, and it does not"))
                }
                [] => Ok(()),
                unlike => Err(format!(
                    "{other} would refuse its clients, since it lacks or differs in {}",
                    short_list(unlike)
                )),
            }
        };
        others.iter().try_for_each(compare).err()
    }

    /// Returns why the operation could reorder the keys of one of `topics`, unless the operator has accepted that.
    fn order_obstacle<'a>(
        &self,
        spec: &OperationSpec,
        broker: &RegisteredBroker,
        topics: impl Iterator<Item = &'a String>,
    ) -> Option<String> {
        let at_risk: Vec<(&String, String)> = topics
            .filter(|topic| !spec.force && !spec.waivers.contains(&format!("order:{topic}")))
            .filter_map(|topic| {
                let risk = self.producers.risk_to_order(broker, topic);
                Some((topic, risk.or_else(|| broadcast_risk(&self.inventories, topic))?))
            })
            .collect();
        let (first, cause) = at_risk.first()?;
        let option = match spec.kind {
            OperationKind::Drain => format!("--waive order:{first}"),
            _ => "--force".to_owned(),
        };
        let topics = short_list(&at_risk.iter().map(|(topic, _)| topic).collect::<Vec<_>>());
        Some(format!(
            "the order of {topics} cannot be kept: {cause}. Connect its producers through the proxy, or pause those that are not and use {option}"
        ))
    }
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
    /// Assesses a broker for the operation `spec`.
    pub fn new(
        spec: &OperationSpec,
        (name, broker): (&BrokerName, &RegisteredBroker),
        reading: &ClusterReading,
    ) -> Self {
        let all = &reading.inventories;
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
        let successors: Vec<BrokerName> =
            shared.into_iter().map(|(_, name)| name.clone()).collect();
        // The keys of a topic that has no other writer have nowhere else to go.
        let movable = writers
            .iter()
            .filter(|(topic, others)| reading.ordered.contains(**topic) && !others.is_empty());
        let closes = spec.kind != OperationKind::Add && own.settings.write_settings.is_open();
        let harm = reading
            .access_obstacle(name, &successors)
            .or_else(|| reading.order_obstacle(spec, broker, movable.map(|(topic, _)| *topic)))
            .filter(|_| closes);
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
            None => harm,
        };
        let is_concerned = |topic: &&String| match spec.kind {
            OperationKind::Add => {
                spec.topics.is_empty()
                    && !own.topics.contains_key(*topic)
                    && open().any(|(_, other)| other.topics.contains_key(*topic))
            }
            OperationKind::Drain | OperationKind::Relocate => own.topics.contains_key(*topic),
        };
        let ordered = reading.ordered.iter().filter(is_concerned).cloned().collect();
        Self {
            since: broker.since,
            write_settings: own.settings.write_settings,
            obstacle,
            ordered,
            other_writers: peers
                .into_iter()
                .map(|(brokers, topics)| TopicWriters { brokers, topics: short_list(&topics) })
                .collect(),
            successors,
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
