//! What a broker is set up with, and what one lacks of others'.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde_json::Value;

use crate::names::BrokerName;

const READ: u32 = 4;
const WRITE: u32 = 2;
/// The year 9999.
const FAR_AHEAD: u64 = 253_402_300_799_000;
pub(super) const RETRY: &str = "%RETRY%";
pub(super) const DEAD_LETTERS: &str = "%DLQ%";
pub(super) const PARKED: &str = "TRANS_CHECK_MAX_TIME_TOPIC";
/// Ends the name of a group in [`Offsets`] if it reads by broadcast.
pub(super) const BROADCAST: &str = "@broadcast";

/// The two settings that stop a broker's writes. It saves both in its own file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gates {
    /// `brokerPermission`, which changes routes, and refuses next to nothing.
    pub permission: u32,
    /// `startAcceptSendRequestTimeStamp`, which refuses every send, and changes no route.
    pub accepts_from: u64,
}

impl Gates {
    pub(super) fn closed(self) -> Self {
        Self { permission: self.permission & !WRITE, ..self }
    }

    pub(super) fn opened(self) -> Self {
        Self { permission: self.permission | READ | WRITE, accepts_from: 0 }
    }

    /// The same, but refusing every send.
    #[must_use]
    pub fn fenced(self) -> Self {
        Self { accepts_from: FAR_AHEAD, ..self }
    }

    /// Whether routes offer the broker to producers.
    pub fn is_open(self) -> bool {
        self.permission & WRITE != 0
    }
}

/// What matters here of a broker's settings.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// Its gates.
    pub gates: Gates,
    /// The setting by which another of its servers can become the master, if one is on.
    pub elected_by: Option<String>,
    /// The setting that keeps pop's checkpoints where no call shows them, if one is on.
    pub hides_pops: Option<String>,
    /// The delay of each level, from the first.
    pub delays: Vec<Duration>,
    /// The furthest that a message can be timed.
    pub longest_timer: Duration,
}

/// A topic on one broker.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TopicSettings {
    /// The queues that consumers read.
    pub read_queues: u32,
    /// Those that producers write.
    pub write_queues: u32,
    /// Its own permissions.
    pub permission: u32,
    /// Its `order` flag.
    pub order: bool,
    /// Such as `message.type`.
    pub attributes: BTreeMap<String, String>,
    /// Whether its queues are mapped to brokers by hand.
    pub is_static: bool,
}

impl TopicSettings {
    pub(super) fn message_type(&self) -> &str {
        self.attributes.get("message.type").map_or("NORMAL", String::as_str)
    }

    pub(super) fn is_ordered(&self) -> bool {
        self.order || self.message_type() == "FIFO"
    }
}

/// By topic, group and queue.
pub type Offsets = BTreeMap<String, BTreeMap<String, BTreeMap<u32, u64>>>;

/// What one broker is set up with, without RocketMQ's own topics and groups.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Inventory {
    /// Its settings.
    pub settings: Settings,
    /// Its topics, with those for retries, dead letters and parked transactions.
    pub topics: BTreeMap<String, TopicSettings>,
    /// Its groups' settings, as it gives them.
    pub groups: BTreeMap<String, Value>,
    /// What they have committed.
    pub offsets: Offsets,
}

/// Those of a cluster's brokers that answer.
pub type Inventories = BTreeMap<BrokerName, Inventory>;

/// Whether producers write to that topic.
pub(super) fn is_users(topic: &str) -> bool {
    !topic.starts_with(RETRY) && !is_local(topic)
}

/// Whether each broker makes that topic for itself.
fn is_local(topic: &str) -> bool {
    topic.starts_with(DEAD_LETTERS) || topic == PARKED
}

/// One write to a broker. None changes what is there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Provision {
    /// Creates a group.
    Group(String, Value),
    /// Creates a topic.
    Topic(String, TopicSettings),
    /// Has a group start at the beginning of a topic's queue, where it might skip to the end.
    Start {
        /// The topic.
        topic: String,
        /// The group.
        group: String,
        /// The queue.
        queue: u32,
    },
}

impl fmt::Display for Provision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Group(name, _) => write!(f, "create group {name}"),
            Self::Topic(name, _) => write!(f, "create topic {name}"),
            Self::Start { topic, group, queue } => write!(f, "start {group} on {topic}/{queue}"),
        }
    }
}

impl Inventory {
    /// The topics that producers can write here.
    pub fn writable_topics(&self) -> impl Iterator<Item = &String> {
        let writable = self.topics.iter().filter(|(name, topic)| {
            is_users(name) && topic.permission & WRITE != 0 && topic.write_queues > 0
        });
        writable.map(|(name, _)| name)
    }

    pub(super) fn ordered_topics(&self) -> impl Iterator<Item = &String> {
        self.topics
            .iter()
            .filter(|(name, topic)| is_users(name) && topic.is_ordered())
            .map(|(name, _)| name)
    }

    /// What it lacks of the `others`' groups and topics, as far as those are wanted.
    pub(super) fn lacks(
        &self,
        others: &[&Self],
        wants_group: impl Fn(&str) -> bool,
        wants_topic: impl Fn(&str, &TopicSettings) -> bool,
    ) -> Vec<Provision> {
        let groups: BTreeMap<&String, &Value> = others
            .iter()
            .flat_map(|other| &other.groups)
            .filter(|(name, _)| wants_group(name))
            .collect();
        let topics = others.iter().flat_map(|other| &other.topics);
        let topics: BTreeMap<&String, &TopicSettings> = topics
            .filter(|(name, topic)| !is_local(name) && !topic.is_static && wants_topic(name, topic))
            .collect();
        let new_groups = groups.iter().filter(|(name, _)| !self.groups.contains_key(**name));
        let mut steps: Vec<Provision> = new_groups
            .map(|(name, group)| Provision::Group((*name).clone(), (*group).clone()))
            .collect();
        for (name, topic) in topics {
            let own = self.topics.get(name);
            steps.extend(own.is_none().then(|| Provision::Topic(name.clone(), topic.clone())));
            let readers: BTreeMap<_, _> =
                others.iter().filter_map(|other| other.offsets.get(name)).flatten().collect();
            for group in readers
                .into_keys()
                .filter(|group| groups.contains_key(group) || self.groups.contains_key(*group))
            {
                let committed = self.offsets.get(name).and_then(|groups| groups.get(group));
                let queues = (0..own.unwrap_or(topic).read_queues)
                    .filter(|queue| committed.is_none_or(|it| !it.contains_key(queue)));
                steps.extend(queues.map(|queue| Provision::Start {
                    topic: name.clone(),
                    group: group.clone(),
                    queue,
                }));
            }
        }
        steps
    }

    /// What a new broker needs before it is opened. A further queue would move the keys of an
    /// ordered topic, so it gets one of those only if that is among the `named`.
    pub fn needs_to_join(&self, others: &[&Self], named: &[String]) -> Vec<Provision> {
        self.lacks(
            others,
            |_| true,
            |name, topic| match named {
                _ if !is_users(name) || self.topics.contains_key(name) => true,
                [] => !topic.is_ordered(),
                named => named.iter().any(|one| one == name),
            },
        )
    }

    /// What a successor needs. A closed broker takes no message back, so consumers send their
    /// retries to the group's topic on another.
    pub fn needs_to_succeed(&self, leaving: &Self) -> Vec<Provision> {
        self.lacks(&[leaving], |_| true, |name, _| name.starts_with(RETRY))
    }
}
