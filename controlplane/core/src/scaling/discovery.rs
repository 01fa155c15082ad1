//! Updates the registry from the brokers that a cluster's name servers list.

use std::collections::{BTreeMap, BTreeSet};

use super::inventory::Inventories;
use super::registry::{BrokerRegistry, BrokerStage, COPYING_PREFIX, RegisteredBroker};
use crate::base::{BrokerName, check_name, limits, short_list};

/// A broker, as a name server lists it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DiscoveredBroker {
    /// The master's address, if the master is up.
    pub master: Option<String>,
    /// The slaves' addresses.
    pub slaves: Vec<String>,
    /// Whether the broker accepts writes. It is `None` if the broker has not been read.
    pub is_open: Option<bool>,
    /// The broker's ordered topics, if it has been read.
    pub ordered: Vec<String>,
    /// The number of writable queues of each of those topics that has any.
    pub ordered_queues: BTreeMap<String, u32>,
}

/// The combined answer of a cluster's name servers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Discovery {
    /// The listed brokers, by name.
    pub brokers: BTreeMap<BrokerName, DiscoveredBroker>,
    /// A description of anything that went wrong.
    pub problem: Option<String>,
}

impl Discovery {
    /// Merges the name servers' lists. The lists can differ, because name servers do not talk to each other and one
    /// that has just started knows fewer brokers.
    pub fn new(
        lists: &[Result<BTreeMap<BrokerName, DiscoveredBroker>, String>],
        registry: &BrokerRegistry,
    ) -> Self {
        let mut problems: Vec<String> =
            lists.iter().filter_map(|list| list.clone().err()).collect();
        let mut found: BTreeMap<BrokerName, DiscoveredBroker> = BTreeMap::new();
        for (name, one) in lists.iter().flatten().flatten() {
            let retired =
                registry.brokers.get(name).filter(|broker| broker.stage == BrokerStage::Retired);
            if check_name(name.as_str()).is_err() {
                problems.push("a broker is left out, since its name is not valid".into());
            } else if retired
                .is_some_and(|old| one.master.as_ref().is_some_and(|new| *new != old.master))
            {
                problems
                    .push(format!("a broker is left out, since it has the retired name {name}"));
            } else if found.get(name).is_none_or(|first| first.master.is_none()) {
                found.insert(name.clone(), one.clone());
            }
        }
        let mut free_slots = limits::ROCKETMQ_BROKERS.saturating_sub(registry.brokers.len());
        found.retain(|name, _| {
            registry.brokers.contains_key(name)
                || free_slots.checked_sub(1).map(|left| free_slots = left).is_some()
        });
        problems.extend(
            (free_slots == 0)
                .then(|| format!("it is at the limit of {} brokers", limits::ROCKETMQ_BROKERS)),
        );
        problems.extend(
            (problems.is_empty() && found.is_empty() && registry.brokers.is_empty())
                .then(|| "its name servers list no broker".to_owned()),
        );
        problems.sort();
        problems.dedup();
        Self { brokers: found, problem: (!problems.is_empty()).then(|| short_list(&problems)) }
    }

    /// Fills in whether each broker accepts writes.
    ///
    /// A broker with no topics counts as new, and so as closed, if other brokers have some. The exception is a
    /// serving broker while topics are being copied to the cluster, since it may only be waiting for them. `before`
    /// and `after` are the registry from before and after the inventories were read.
    pub fn add_inventories(
        &mut self,
        inventories: &Inventories,
        [before, after]: [&BrokerRegistry; 2],
    ) {
        let is_copying = before.known_objects != after.known_objects
            || after.known_objects.iter().any(|it| it.starts_with(COPYING_PREFIX));
        let is_in_use = inventories.values().any(|one| one.writable_topics().next().is_some());
        for (name, found) in &mut self.brokers {
            found.is_open = inventories.get(name).map(|one| {
                one.settings.write_settings.is_open()
                    && (!is_in_use
                        || one.writable_topics().next().is_some()
                        || is_copying && before.is_serving(name))
            });
        }
    }

    /// Fills in which of the `ordered` topics each broker has. Their queues are left out unless every node
    /// `is_upgraded`, because an older one would not store them.
    pub fn add_ordered_topics(
        &mut self,
        inventories: &Inventories,
        ordered: &BTreeSet<String>,
        is_upgraded: bool,
    ) {
        for (name, found) in &mut self.brokers {
            let Some(inventory) = inventories.get(name) else { continue };
            let own = inventory.topics.keys().filter(|topic| ordered.contains(*topic));
            let writable =
                inventory.writable_topics().filter(|topic| is_upgraded && ordered.contains(*topic));
            found.ordered = own.cloned().collect();
            found.ordered_queues = writable
                .map(|topic| (topic.clone(), inventory.topics[topic].write_queues))
                .collect();
        }
    }
}

impl BrokerRegistry {
    /// Returns the registry as it is after `discovery` is applied at `revision`. A broker that is no longer listed
    /// stays in the registry, because it may still hold messages.
    #[must_use]
    pub fn with_discovery(&self, discovery: &Discovery, revision: u64) -> Self {
        let mut brokers = self.brokers.clone();
        for (name, found) in &discovery.brokers {
            let DiscoveredBroker { master, slaves, is_open, ordered, ordered_queues } = found;
            let Some(master) = master else { continue };
            let stage = is_open
                .map(|is_open| if is_open { BrokerStage::Serving } else { BrokerStage::Closed });
            let broker = brokers.entry(name.clone()).or_insert_with(|| RegisteredBroker {
                master: master.clone(),
                slaves: Vec::new(),
                alias: None,
                ordered: Vec::new(),
                ordered_queues: BTreeMap::new(),
                stage: stage.unwrap_or(BrokerStage::Serving),
                since: revision,
                operation: None,
            });
            (broker.master, broker.slaves) = (master.clone(), slaves.clone());
            if is_open.is_some() {
                broker.ordered.clone_from(ordered);
            }
            if let Some(is_open) = is_open.filter(|_| broker.operation.is_none()) {
                broker.ordered_queues =
                    if is_open { ordered_queues.clone() } else { BTreeMap::new() };
            }
            if let Some(stage) =
                stage.filter(|stage| broker.operation.is_none() && *stage != broker.stage)
            {
                (broker.stage, broker.since) = (stage, revision);
            }
        }
        Self {
            brokers,
            problem: discovery.problem.clone(),
            known_objects: self.known_objects.clone(),
        }
    }
}
