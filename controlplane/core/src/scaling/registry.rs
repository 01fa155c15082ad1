//! The brokers of one RocketMQ cluster, each with its stage and its current operation.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::contents::{LOG_END_MARK, NEWEST_MESSAGE_MARK, Remainder};
use super::inventory::WriteSettings;
use crate::base::{Attribution, BrokerName, ClusterName, Revision, Timestamp};

/// The stage of a broker's life cycle.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BrokerStage {
    /// The broker accepts no writes, because it is new or was closed by hand.
    Closed,
    /// Topics, groups and offsets are being copied to the broker, and consumers get time to find it.
    Copying,
    /// The broker's permissions are being set.
    Opening,
    /// The broker accepts writes.
    Serving,
    /// Routes no longer offer the broker to producers, and producers get time to notice.
    Closing,
    /// The broker refuses every send while consumers empty it.
    Draining,
    /// The broker holds nothing except what was given up.
    Drained,
    /// The broker is out of use for good. Only its name is kept.
    Retired,
    /// The broker refuses every send while its operator moves it to another host.
    Moving,
}

/// The kinds of operation that an operator can start on a broker.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OperationKind {
    /// Puts the broker into service.
    Add,
    /// Empties the broker.
    Drain,
    /// Moves the broker to another host, with its disk.
    Relocate,
}

/// One RocketMQ `brokerName`, with its master and slaves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RegisteredBroker {
    /// The master's last known address, as `host:port`.
    pub master: String,
    /// The slaves' last known addresses.
    pub slaves: Vec<String>,
    /// The name by which the proxy's clients know the broker, once its cluster is in a pair. Clients commit offsets
    /// under this name, so it is never given to another broker.
    pub alias: Option<String>,
    /// The broker's ordered topics.
    pub ordered: Vec<String>,
    /// For each ordered topic, the number of queues that the proxy offers to producers under this broker's name. An
    /// operation leaves it as it was, even once the broker is retired, because a shorter list would move most keys.
    pub ordered_queues: BTreeMap<String, u32>,
    /// The broker's current stage.
    pub stage: BrokerStage,
    /// The revision at which the current stage began.
    pub since: Revision,
    /// The operation under way or, for a drained or retired broker, its drain.
    pub operation: Option<Operation>,
}

/// An operation on a broker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operation {
    /// The kind of operation.
    pub kind: OperationKind,
    /// Who started the operation, and when.
    pub attribution: Attribution,
    /// The broker's write settings before the operation.
    pub original_settings: WriteSettings,
    /// The master's address before the operation.
    pub old_address: String,
    /// The broker that gets the plain sends which still name this one.
    pub successor: Option<BrokerName>,
    /// The topics that an added broker gets. An empty list means all unordered topics.
    pub topics: Vec<String>,

    /// The waivers for what a drain need not wait for.
    pub waivers: BTreeSet<String>,
    /// When a drain gives up whatever is left.
    pub discard_at: Option<Timestamp>,
    /// The broker's marks when it was drained, or before it moved. See
    /// [`BrokerContents::marks`](super::BrokerContents::marks).
    pub marks: BTreeMap<String, u64>,
    /// Descriptions of what the broker still held when it was declared drained.
    pub given_up: Vec<String>,
    /// Whether the operation was cancelled. A cancelled relocation may end at the old address.
    pub cancelled: bool,
}

impl Operation {
    /// Whether the operator has waived `remainder`.
    pub fn waives(&self, remainder: &Remainder) -> bool {
        remainder.waiver.as_ref().is_some_and(|waiver| self.waivers.contains(waiver))
    }

    /// Returns when the newest message was stored, according to the marks.
    ///
    /// A relocated copy is read as of this time. Otherwise an outdated copy could reach the marks by firing its
    /// timers again, and still lack messages.
    pub fn newest_message_time(&self) -> u64 {
        self.marks.get(NEWEST_MESSAGE_MARK).copied().unwrap_or(u64::MAX)
    }

    /// Whether a drained broker has been written to since its drain, given the current end of its commit log.
    pub fn is_outdated(&self, log_end: u64) -> bool {
        self.marks.get(LOG_END_MARK) != Some(&log_end)
    }
}

impl RegisteredBroker {
    /// Returns the write settings that the broker must have in its current stage, or `None` if Tandem leaves them
    /// alone.
    pub fn desired_write_settings(&self) -> Option<WriteSettings> {
        let Operation { kind, original_settings, .. } = self.operation.as_ref()?;
        Some(match self.stage {
            BrokerStage::Closed | BrokerStage::Serving => return None,
            BrokerStage::Copying | BrokerStage::Closing => original_settings.closed(),
            BrokerStage::Opening if *kind == OperationKind::Add => original_settings.opened(),
            BrokerStage::Opening => *original_settings,
            BrokerStage::Draining | BrokerStage::Drained | BrokerStage::Moving => {
                original_settings.closed().fenced()
            }
            BrokerStage::Retired => WriteSettings { permission: 0, ..original_settings.fenced() },
        })
    }
}

/// Returns the host part of a `host:port` address.
pub fn host(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |(host, _)| host)
}

/// What Tandem knows about a RocketMQ cluster beyond what the fleet file says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BrokerRegistry {
    /// Every broker that the name servers have listed.
    pub(super) brokers: BTreeMap<BrokerName, RegisteredBroker>,
    /// What was wrong when the name servers were last asked.
    pub(super) problem: Option<String>,
    /// The topics and groups that the cluster has had. They distinguish one that was deleted from one that was never
    /// copied.
    pub(super) known_objects: BTreeSet<String>,
}

impl BrokerRegistry {
    /// Builds the registry from what a snapshot has stored.
    pub fn from_stored(
        brokers: BTreeMap<BrokerName, RegisteredBroker>,
        problem: Option<String>,
        known_objects: BTreeSet<String>,
    ) -> Self {
        Self { brokers, problem, known_objects }
    }

    /// Returns every broker that the name servers have listed, including retired ones.
    pub fn brokers(&self) -> &BTreeMap<BrokerName, RegisteredBroker> {
        &self.brokers
    }

    /// Returns what was wrong when the name servers were last asked.
    pub fn problem(&self) -> Option<&String> {
        self.problem.as_ref()
    }

    /// Returns the topics and groups that the cluster has had.
    pub fn known_objects(&self) -> &BTreeSet<String> {
        &self.known_objects
    }

    /// Adds names to [`Self::known_objects`], and removes others.
    pub(crate) fn update_known_objects(&mut self, added: Vec<String>, removed: &[String]) {
        removed.iter().for_each(|name| _ = self.known_objects.remove(name));
        self.known_objects.extend(added);
    }

    /// Gives each broker an alias that no other cluster of the pair has used. The alias is the broker's own name if
    /// that is free. `aliases` maps every alias that the pair has ever used to the cluster that used it.
    pub(crate) fn assign_aliases(
        self: &mut Arc<Self>,
        cluster: &ClusterName,
        aliases: &mut BTreeMap<String, ClusterName>,
    ) {
        let has_alias = |registered: &RegisteredBroker| {
            registered.alias.as_ref().is_some_and(|alias| aliases.get(alias) == Some(cluster))
        };
        if self.brokers.values().all(has_alias) {
            return;
        }
        for (broker, registered) in &mut Arc::make_mut(self).brokers {
            let mut alias = broker.to_string();
            while aliases.entry(alias.clone()).or_insert_with(|| cluster.clone()) != cluster {
                alias = format!("{alias}@{cluster}");
            }
            registered.alias = Some(alias);
        }
    }

    /// Returns the brokers that have not been retired.
    pub fn live(&self) -> impl Iterator<Item = (&BrokerName, &RegisteredBroker)> {
        self.brokers.iter().filter(|(_, registered)| registered.stage != BrokerStage::Retired)
    }

    /// Whether `broker` is in the serving stage.
    pub fn is_serving(&self, broker: &BrokerName) -> bool {
        self.brokers.get(broker).is_some_and(|registered| registered.stage == BrokerStage::Serving)
    }
}

/// The prefix of an entry in [`BrokerRegistry::known_objects`] that is still being copied to the cluster. The entry
/// stays until every broker has the topic or group.
pub(crate) const COPYING_PREFIX: &str = "copying ";

#[cfg(test)]
mod tests {
    use super::BrokerStage;
    use crate::base::Word;

    #[test]
    fn edges_know_the_words_for_a_drained_and_a_retired_broker() {
        assert_eq!(BrokerStage::Drained.word(), tandem_names::DRAINED_STAGE);
        assert_eq!(BrokerStage::Retired.word(), tandem_names::RETIRED_STAGE);
    }
}
