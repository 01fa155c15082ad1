//! The exchanges, queues, bindings and policies that the fleet file declares for a pair. The fields of
//! these types are the keys of the fleet file.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::base::{check_length, check_text, limits};
use crate::objects::{Key, Kind, Objects, exactly, exchange, federates, policy, queue};

/// The vhost of a route or probe that names none.
pub const DEFAULT_VHOST: &str = "/";

/// Lower than any priority that a person would choose, so that a mirroring policy never displaces one
/// of the user's.
const MIRRORING_PRIORITY: i64 = -1_000;

/// The objects that the fleet file requires on both clusters of a pair.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Topology {
    /// Exchanges.
    pub exchanges: Vec<ExchangeSpec>,
    /// Queues.
    pub queues: Vec<QueueSpec>,
    /// Bindings.
    pub bindings: Vec<BindingSpec>,
    /// Policies.
    pub policies: Vec<PolicySpec>,
}

fn default_vhost() -> String {
    DEFAULT_VHOST.to_owned()
}

/// A durable exchange.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ExchangeSpec {
    /// The exchange's vhost.
    #[serde(default = "default_vhost")]
    pub vhost: String,
    /// The exchange's name.
    pub name: String,
    /// The exchange type, such as "topic".
    #[serde(rename = "type", deserialize_with = "crate::base::deserialize_rabbitmq_word")]
    pub kind: String,
    /// The exchange's arguments.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub arguments: Map<String, Value>,
}

/// How a declared queue is replicated.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Default, Deserialize, Serialize)]
#[serde(rename_all = "lowercase", try_from = "String")]
pub enum QueueKind {
    /// A quorum queue.
    #[default]
    Quorum,
    /// A lazy classic queue, mirrored on every broker. Only RabbitMQ 3 has those.
    Mirrored,
}

/// A durable, replicated queue.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct QueueSpec {
    /// The queue's vhost.
    #[serde(default = "default_vhost")]
    pub vhost: String,
    /// The queue's name.
    pub name: String,
    /// How the queue is replicated.
    #[serde(default, rename = "type")]
    pub kind: QueueKind,
    /// The queue's arguments, except `x-queue-type`.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub arguments: Map<String, Value>,
}

/// A binding of a queue to an exchange.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct BindingSpec {
    /// The vhost of the exchange and the queue.
    #[serde(default = "default_vhost")]
    pub vhost: String,
    /// The exchange.
    pub exchange: String,
    /// The queue.
    pub queue: String,
    /// The routing key.
    #[serde(default)]
    pub routing_key: String,
    /// The binding's arguments.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub arguments: Map<String, Value>,
}

/// A policy.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct PolicySpec {
    /// The policy's vhost.
    #[serde(default = "default_vhost")]
    pub vhost: String,
    /// The policy's name.
    pub name: String,
    /// A regular expression for the names that the policy applies to.
    pub pattern: String,
    /// The kind of object that the policy applies to, such as "queues". Empty means all.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[serde(deserialize_with = "crate::base::deserialize_rabbitmq_word")]
    pub apply_to: String,
    /// Of the policies that match an object, the one with the highest priority applies.
    #[serde(default)]
    pub priority: i32,
    /// The settings that the policy applies.
    pub definition: Map<String, Value>,
}

impl BindingSpec {
    pub(crate) fn object(&self) -> (Key, Value) {
        let settings = json!({
            "source": self.exchange,
            "destination": self.queue,
            "destination_type": "queue",
            "routing_key": self.routing_key,
            "arguments": self.arguments,
        });
        (Key::of_binding(&self.vhost, &settings), settings)
    }
}

impl QueueSpec {
    fn object(&self) -> (Key, Value) {
        let mut arguments = Value::from(self.arguments.clone());
        arguments["x-queue-type"] = "quorum".into();
        if self.kind == QueueKind::Mirrored {
            (arguments["x-queue-type"], arguments["x-queue-mode"]) =
                ("classic".into(), "lazy".into());
        }
        (Key::new(Kind::Queue, &self.vhost, &self.name), queue(arguments))
    }

    /// Returns the policy that mirrors this queue, if it is of the mirrored kind.
    fn mirroring_policy(&self) -> Option<(Key, Value)> {
        let key = Key::new(Kind::Policy, &self.vhost, &format!("mirror.{}", self.name));
        let definition = json!({ "ha-mode": "all", "ha-sync-mode": "automatic" });
        let settings = policy(&exactly(&self.name), "queues", MIRRORING_PRIORITY, definition);
        (self.kind == QueueKind::Mirrored).then_some((key, settings))
    }
}

impl Topology {
    /// Returns each entry as its table's name in the fleet file, its index in that table, its key and
    /// its settings.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (&'static str, usize, Key, Value)> {
        let exchanges = self.exchanges.iter().map(|spec| {
            let key = Key::new(Kind::Exchange, &spec.vhost, &spec.name);
            (key, exchange(&spec.kind, spec.arguments.clone()))
        });
        let policies = self.policies.iter().map(|spec| {
            let apply_to = if spec.apply_to.is_empty() { "all" } else { &spec.apply_to };
            let definition = spec.definition.clone().into();
            let settings = policy(&spec.pattern, apply_to, spec.priority.into(), definition);
            (Key::new(Kind::Policy, &spec.vhost, &spec.name), settings)
        });
        let tables: [(&str, Vec<(Key, Value)>); 4] = [
            ("exchange", exchanges.collect()),
            ("queue", self.queues.iter().map(QueueSpec::object).collect()),
            ("binding", self.bindings.iter().map(BindingSpec::object).collect()),
            ("policy", policies.collect()),
        ];
        tables.into_iter().flat_map(|(table, objects)| {
            objects
                .into_iter()
                .enumerate()
                .map(move |(i, (key, settings))| (table, i, key, settings))
        })
    }

    /// Returns the declared objects, with a mirroring policy for each mirrored queue.
    pub(crate) fn objects(&self) -> Objects {
        let entries = self.entries().map(|(_, _, key, settings)| (key, settings));
        self.queues.iter().filter_map(QueueSpec::mirroring_policy).chain(entries).collect()
    }

    /// Returns the vhost of each entry, so a vhost may appear more than once.
    pub(crate) fn vhosts(&self) -> impl Iterator<Item = &String> {
        let exchanges = self.exchanges.iter().map(|spec| &spec.vhost);
        exchanges
            .chain(self.queues.iter().map(|spec| &spec.vhost))
            .chain(self.bindings.iter().map(|spec| &spec.vhost))
            .chain(self.policies.iter().map(|spec| &spec.vhost))
    }

    /// Returns each problem as its path within the pair's table, such as `queue[0].name`, and a
    /// message.
    pub(crate) fn problems(&self) -> Vec<(String, String)> {
        let check_name = |name: &str| {
            check_length(name, limits::SHORT_TEXT_BYTES)
                .and(check_text(name, limits::SHORT_TEXT_BYTES))
        };
        let mut seen = std::collections::BTreeSet::new();
        let mut problems = Vec::new();
        for (table, i, key, settings) in self.entries() {
            let names = match key.kind {
                Kind::Binding => {
                    vec![("exchange", &settings["source"]), ("queue", &settings["destination"])]
                }
                Kind::Exchange => vec![("type", &settings["type"])],
                _ => Vec::new(),
            };
            let mut names: Vec<(&str, &str)> = names
                .into_iter()
                .map(|(field, name)| (field, name.as_str().unwrap_or_default()))
                .collect();
            names.push(("vhost", &key.vhost));
            names.extend((key.kind != Kind::Binding).then_some(("name", key.name.as_str())));
            let misnamed =
                names.into_iter().find_map(|(field, text)| Some((field, check_name(text).err()?)));
            let sets_queue_type =
                key.kind == Kind::Queue && self.queues[i].arguments.contains_key("x-queue-type");
            let (field, message) = match misnamed {
                Some(problem) => problem,
                None if key.is_reserved() => {
                    ("name", "must not start with amq., tandem. or federation:".into())
                }
                None if federates(&settings) => (
                    "definition",
                    "must not set up federation; use the pair's `federation` key instead".into(),
                ),
                None if sets_queue_type => (
                    "arguments",
                    "must not hold x-queue-type; use the queue's `type` key instead".into(),
                ),
                None if settings.to_string().len() > limits::SETTINGS_BYTES => {
                    ("", format!("has over {} bytes of settings", limits::SETTINGS_BYTES))
                }
                None if !seen.insert(key.clone()) => ("", format!("{key} is declared twice")),
                None => continue,
            };
            problems
                .push((format!("{table}[{i}].{field}").trim_end_matches('.').to_owned(), message));
        }
        problems
    }
}

impl TryFrom<String> for QueueKind {
    type Error = String;

    fn try_from(word: String) -> Result<Self, String> {
        crate::base::parse_word(&word)
    }
}
