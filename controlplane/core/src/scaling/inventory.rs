//! A broker's settings, topics, groups and offsets, and the steps that copy them to another broker.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use serde_json::Value;
use tandem_names::{DEAD_LETTER_PREFIX, RETRY_PREFIX};

use super::access::{AccessControl, AccessDefinition};
use super::registry::BrokerRegistry;
use crate::base::BrokerName;

const READ: u32 = 4;
const WRITE: u32 = 2;
/// The end of the year 9999, in Unix milliseconds.
const FAR_FUTURE_MS: u64 = 253_402_300_799_000;
pub(crate) const PARKED_TRANSACTIONS_TOPIC: &str = "TRANS_CHECK_MAX_TIME_TOPIC";
/// The suffix of a group's name in [`Offsets`] if the group consumes by broadcast.
pub(crate) const BROADCAST_SUFFIX: &str = "@broadcast";

/// The two settings that stop writes to a broker. The broker saves both in its own configuration file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WriteSettings {
    /// `brokerPermission`. It changes the routes that producers get, but makes the broker refuse almost nothing.
    pub permission: u32,
    /// `startAcceptSendRequestTimeStamp`. The broker refuses every send before this time, but routes do not change.
    pub accepts_from: u64,
}

impl WriteSettings {
    pub(crate) fn closed(self) -> Self {
        Self { permission: self.permission & !WRITE, ..self }
    }

    pub(crate) fn opened(self) -> Self {
        Self { permission: self.permission | READ | WRITE, accepts_from: 0 }
    }

    /// Returns these settings, changed so that the broker refuses every send.
    #[must_use]
    pub fn fenced(self) -> Self {
        Self { accepts_from: FAR_FUTURE_MS, ..self }
    }

    /// Whether routes offer the broker to producers.
    pub fn is_open(self) -> bool {
        self.permission & WRITE != 0
    }
}

/// The broker's settings that matter for scaling.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BrokerSettings {
    /// The settings that stop writes.
    pub write_settings: WriteSettings,
    /// The name of the setting that lets another of the broker's servers become master, if such a setting is on.
    pub election_setting: Option<String>,
    /// The name of the setting that keeps pop checkpoints where no request can read them, if such a setting is on.
    pub hidden_pop_setting: Option<String>,
    /// The delay of each delay level, starting with the first level.
    pub delays: Vec<Duration>,
    /// The longest delay that a timed message can have.
    pub max_timer_delay: Duration,
}

/// A topic's settings on one broker.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TopicSettings {
    /// The number of queues that consumers read.
    pub read_queues: u32,
    /// The number of queues that producers write to.
    pub write_queues: u32,
    /// The topic's permission bits.
    pub permission: u32,
    /// The topic's `order` flag.
    pub order: bool,
    /// The topic's attributes, such as `message.type`.
    pub attributes: BTreeMap<String, String>,
    /// Whether this is a static topic, whose queues are mapped to brokers by hand.
    pub is_static: bool,
}

impl TopicSettings {
    pub(crate) fn message_type(&self) -> &str {
        self.attributes.get("message.type").map_or("NORMAL", String::as_str)
    }

    pub(crate) fn is_ordered(&self) -> bool {
        self.order || self.message_type() == "FIFO"
    }
}

/// Committed offsets, by topic, group and queue id.
pub type Offsets = BTreeMap<String, BTreeMap<String, BTreeMap<u32, u64>>>;

/// One broker's settings, topics, groups and offsets. RocketMQ's system topics and groups are left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Inventory {
    /// The broker's settings.
    pub settings: BrokerSettings,
    /// The topics, including those for retries, dead letters and parked transactions.
    pub topics: BTreeMap<String, TopicSettings>,
    /// Each group's settings, exactly as the broker returns them.
    pub groups: BTreeMap<String, Value>,
    /// The offsets that the groups have committed.
    pub offsets: Offsets,
}

impl Inventory {
    /// Returns the topics that applications publish to.
    pub fn user_topics(&self) -> impl Iterator<Item = &String> {
        self.topics.keys().filter(|it| is_user_topic(it))
    }
}

/// The users and ACLs of a cluster's servers, by broker and address, or why a server's could not be read.
pub type AccessControls = BTreeMap<(BrokerName, String), Result<AccessControl, String>>;

/// The inventories of those brokers of a cluster that answered.
pub type Inventories = BTreeMap<BrokerName, Inventory>;

/// Whether `topic` is one that producers write to, rather than one for retries, dead letters or parked transactions.
pub(crate) fn is_user_topic(topic: &str) -> bool {
    !topic.starts_with(RETRY_PREFIX) && !is_broker_local_topic(topic)
}

/// Whether each broker creates `topic` for itself.
fn is_broker_local_topic(topic: &str) -> bool {
    topic.starts_with(DEAD_LETTER_PREFIX) || topic == PARKED_TRANSACTIONS_TOPIC
}

/// One write to a broker. A step only adds something, and never changes what exists.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProvisionStep {
    /// Creates a group.
    CreateGroup(String, Value),
    /// Creates a topic.
    CreateTopic(String, TopicSettings),
    /// Creates a user.
    CreateUser(String, AccessDefinition),
    /// Adds rules to a subject's ACL.
    AddRules(String, AccessDefinition),
    /// Sets a group's offset to the beginning of a queue. Without an offset, the group might skip to the end.
    InitOffset {
        /// The topic.
        topic: String,
        /// The group.
        group: String,
        /// The queue's id.
        queue: u32,
    },
}

impl fmt::Display for ProvisionStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CreateGroup(name, _) => write!(f, "create group {name}"),
            Self::CreateTopic(name, _) => write!(f, "create topic {name}"),
            Self::CreateUser(name, _) => write!(f, "create user {name}"),
            Self::AddRules(subject, _) => write!(f, "add to the ACL of {subject}"),
            Self::InitOffset { topic, group, queue } => {
                write!(f, "start {group} on {topic}/{queue}")
            }
        }
    }
}

impl Inventory {
    /// Returns the topics that producers can write to on this broker.
    pub fn writable_topics(&self) -> impl Iterator<Item = &String> {
        let writable = self.topics.iter().filter(|(name, topic)| {
            is_user_topic(name) && topic.permission & WRITE != 0 && topic.write_queues > 0
        });
        writable.map(|(name, _)| name)
    }

    pub(crate) fn ordered_topics(&self) -> impl Iterator<Item = &String> {
        self.topics
            .iter()
            .filter(|(name, topic)| is_user_topic(name) && topic.is_ordered())
            .map(|(name, _)| name)
    }

    /// Returns the steps that give this broker the wanted groups, topics and offsets that the `others` have and it
    /// lacks.
    pub(crate) fn steps_to_copy(
        &self,
        others: &[&Self],
        wants_group: impl Fn(&str) -> bool,
        wants_topic: impl Fn(&str, &TopicSettings) -> bool,
    ) -> Vec<ProvisionStep> {
        let groups: BTreeMap<&String, &Value> = others
            .iter()
            .flat_map(|other| &other.groups)
            .filter(|(name, _)| wants_group(name))
            .collect();
        let topics = others.iter().flat_map(|other| &other.topics);
        let topics: BTreeMap<&String, &TopicSettings> = topics
            .filter(|(name, topic)| {
                !is_broker_local_topic(name) && !topic.is_static && wants_topic(name, topic)
            })
            .collect();
        let new_groups = groups.iter().filter(|(name, _)| !self.groups.contains_key(**name));
        let mut steps: Vec<ProvisionStep> = new_groups
            .map(|(name, group)| ProvisionStep::CreateGroup((*name).clone(), (*group).clone()))
            .collect();
        for (name, topic) in topics {
            let own = self.topics.get(name);
            steps.extend(
                own.is_none().then(|| ProvisionStep::CreateTopic(name.clone(), topic.clone())),
            );
            let readers: BTreeMap<_, _> =
                others.iter().filter_map(|other| other.offsets.get(name)).flatten().collect();
            for group in readers
                .into_keys()
                .filter(|group| groups.contains_key(group) || self.groups.contains_key(*group))
            {
                let committed = self.offsets.get(name).and_then(|groups| groups.get(group));
                let queues = (0..own.unwrap_or(topic).read_queues)
                    .filter(|queue| committed.is_none_or(|it| !it.contains_key(queue)));
                steps.extend(queues.map(|queue| ProvisionStep::InitOffset {
                    topic: name.clone(),
                    group: group.clone(),
                    queue,
                }));
            }
        }
        steps
    }

    /// Returns the steps that a new broker needs before it is opened. It gets an ordered topic only if that topic is
    /// in `named`, because more queues would send the topic's keys to different queues.
    pub fn steps_to_join(
        &self,
        others: &[&Self],
        named: &[String],
        registry: &BrokerRegistry,
    ) -> Vec<ProvisionStep> {
        let ordered: BTreeSet<&str> =
            registry.live().flat_map(|(_, it)| &it.ordered).map(String::as_str).collect();
        self.steps_to_copy(
            others,
            |_| true,
            |name, topic| match named {
                _ if !is_user_topic(name) || self.topics.contains_key(name) => true,
                [] => !topic.is_ordered() && !ordered.contains(name),
                named => named.iter().any(|one| one == name),
            },
        )
    }

    /// Returns the steps that this broker needs to be the successor of `leaving`. A closed broker refuses messages
    /// that are sent back, so consumers send their retries to the group's retry topic on another broker.
    pub fn steps_to_take_over(&self, leaving: &Self) -> Vec<ProvisionStep> {
        self.steps_to_copy(&[leaving], |_| true, |name, _| name.starts_with(RETRY_PREFIX))
    }
}
