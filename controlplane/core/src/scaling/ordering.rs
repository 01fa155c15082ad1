//! Finds a cluster's ordered topics, and those whose order an operation on a broker would break.

use std::collections::{BTreeMap, BTreeSet};

use super::inventory::{BROADCAST_SUFFIX, Inventories, Inventory, is_user_topic};
use super::registry::{BrokerRegistry, RegisteredBroker};
use crate::base::short_list;

/// What a running consumer says about its group.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RunningGroup {
    /// The topics that the group subscribes to.
    pub topics: BTreeSet<String>,
    /// Whether its listener is orderly.
    pub is_orderly: bool,
}

/// The groups that have answered, by name.
pub type RunningGroups = BTreeMap<String, RunningGroup>;

/// Returns the ordered topics of a cluster.
///
/// A topic is ordered if the fleet file has `declared` it so, if a broker's settings say so, or if an orderly
/// consumer reads it. It then stays ordered until every group that reads it is known not to be orderly, since
/// producers go on while a consumer restarts.
pub fn ordered_topics(
    registry: &BrokerRegistry,
    inventories: &Inventories,
    groups: &RunningGroups,
    declared: &[String],
) -> BTreeSet<String> {
    let mut ordered: BTreeSet<&String> = declared.iter().collect();
    ordered.extend(inventories.values().flat_map(Inventory::ordered_topics));
    ordered.extend(groups.values().filter(|it| it.is_orderly).flat_map(|it| &it.topics));
    let before: BTreeSet<&String> = registry.live().flat_map(|(_, it)| &it.ordered).collect();
    for inventory in inventories.values() {
        for (topic, readers) in &inventory.offsets {
            let may_be_orderly = |group: &String| match inventory.groups.get(group) {
                Some(settings) if settings["consumeMessageOrderly"] == true => true,
                _ => before.contains(topic) && !groups.contains_key(group),
            };
            ordered.extend(readers.keys().any(may_be_orderly).then_some(topic));
        }
    }
    ordered.into_iter().filter(|topic| is_user_topic(topic)).cloned().collect()
}

fn readers<'a>(inventories: &'a Inventories, topic: &str) -> BTreeSet<&'a String> {
    inventories.values().filter_map(|it| it.offsets.get(topic)).flat_map(BTreeMap::keys).collect()
}

/// Returns why a broadcast group could see the keys of `topic` reordered, if one reads it.
pub(super) fn broadcast_risk(inventories: &Inventories, topic: &str) -> Option<String> {
    let mut groups = readers(inventories, topic).into_iter();
    let group = groups.find_map(|group| group.strip_suffix(BROADCAST_SUFFIX))?;
    Some(format!("the broadcast group {group} reads it, and its progress cannot be seen"))
}

/// Describes the groups that would hold up the sends of an `ordered` topic after a switch, or see them reordered.
pub fn obstacles_to_order(
    inventories: &Inventories,
    ordered: &BTreeSet<String>,
    running: &RunningGroups,
) -> Vec<String> {
    let all = ordered.iter().flat_map(|topic| {
        let readers = readers(inventories, topic);
        let unread = readers.is_empty().then(|| format!("{topic} (no group reads it)"));
        let groups = readers.into_iter().filter_map(move |group| {
            match group.strip_suffix(BROADCAST_SUFFIX) {
                Some(group) => Some(format!("{topic} ({group} is a broadcast group)")),
                None if running.contains_key(group) => None,
                None => Some(format!("{topic} ({group} has no consumer)")),
            }
        });
        groups.chain(unread)
    });
    all.collect()
}

/// What is known of the producers that write to one broker.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Producers {
    /// The ordered topics to which Tandem's proxies have passed sends.
    pub proxied_topics: BTreeSet<String>,
    /// The client ids of the broker's producers that no proxy serves. A broker does not show what they send to.
    pub direct: Vec<String>,
}

impl Producers {
    /// Returns why the keys of `topic` could be reordered if `broker` were closed, or `None` if they could not.
    ///
    /// Only Tandem's proxy keeps the order. Any other producer spreads its keys anew over the queues that are left.
    pub(super) fn risk_to_order(&self, broker: &RegisteredBroker, topic: &str) -> Option<String> {
        if !self.direct.is_empty() {
            Some(format!(
                "these producers do not use Tandem's proxy, and may send to it: {}",
                short_list(&self.direct)
            ))
        } else if !self.proxied_topics.contains(topic) || !broker.ordered_queues.contains_key(topic)
        {
            Some("no proxy of Tandem's has been seen to send to it as an ordered topic".into())
        } else {
            None
        }
    }
}
