//! Topology that the fleet file declares. The fleet file has these very fields.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::dialect::federates;
use super::pattern::exactly;
use super::{Key, Kind, Objects};
use crate::fleet::DEFAULT_VHOST;
use crate::words::words;

/// Below any that a person would give, so that a mirroring policy displaces none of theirs.
const MIRRORING_PRIORITY: i64 = -1_000;

/// What must be on both clusters of a pair.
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
    /// Its vhost.
    #[serde(default = "default_vhost")]
    pub vhost: String,
    /// Its name.
    pub name: String,
    /// Such as "topic".
    #[serde(rename = "type", deserialize_with = "crate::words::brokers_word")]
    pub kind: String,
    /// Its arguments.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub arguments: Map<String, Value>,
}

words! {
    /// How a declared queue is replicated.
    #[derive(Default, Deserialize, Serialize)]
    #[serde(rename_all = "lowercase", try_from = "String")]
    QueueKind {
        /// A quorum queue.
        #[default]
        Quorum = "quorum",
        /// A lazy classic queue, mirrored on every broker. Only RabbitMQ 3 has those.
        Mirrored = "mirrored",
    }
}

/// A durable, replicated queue.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct QueueSpec {
    /// Its vhost.
    #[serde(default = "default_vhost")]
    pub vhost: String,
    /// Its name.
    pub name: String,
    /// How it is replicated.
    #[serde(default, rename = "type")]
    pub kind: QueueKind,
    /// Its other arguments.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub arguments: Map<String, Value>,
}

/// A binding of a queue to an exchange.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct BindingSpec {
    /// Its vhost.
    #[serde(default = "default_vhost")]
    pub vhost: String,
    /// The exchange.
    pub exchange: String,
    /// The queue.
    pub queue: String,
    /// The routing key.
    #[serde(default)]
    pub routing_key: String,
    /// Its arguments.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub arguments: Map<String, Value>,
}

/// A policy.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct PolicySpec {
    /// Its vhost.
    #[serde(default = "default_vhost")]
    pub vhost: String,
    /// Its name.
    pub name: String,
    /// The names that it applies to, as a regular expression.
    pub pattern: String,
    /// Such as "queues". Empty means all.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[serde(deserialize_with = "crate::words::brokers_word")]
    pub apply_to: String,
    /// The highest that matches wins.
    #[serde(default)]
    pub priority: i32,
    /// Its settings.
    pub definition: Map<String, Value>,
}

pub(super) fn policy(pattern: &str, apply_to: &str, priority: i64, definition: Value) -> Value {
    json!({ "pattern": pattern, "apply-to": apply_to, "priority": priority, "definition": definition })
}

pub(super) fn exchange(kind: &str, arguments: Map<String, Value>) -> Value {
    json!({ "type": kind, "durable": true, "auto_delete": false, "internal": false, "arguments": arguments })
}

pub(super) fn queue(arguments: Value) -> Value {
    json!({ "durable": true, "arguments": arguments })
}

impl BindingSpec {
    pub(super) fn object(&self) -> (Key, Value) {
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

    fn mirroring(&self) -> Option<(Key, Value)> {
        let key = Key::new(Kind::Policy, &self.vhost, &format!("mirror.{}", self.name));
        let definition = json!({ "ha-mode": "all", "ha-sync-mode": "automatic" });
        let settings = policy(&exactly(&self.name), "queues", MIRRORING_PRIORITY, definition);
        (self.kind == QueueKind::Mirrored).then_some((key, settings))
    }
}

impl Topology {
    /// Each entry as an object, with its table in the file and its place there.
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

    pub(crate) fn objects(&self) -> Objects {
        let entries = self.entries().map(|(_, _, key, settings)| (key, settings));
        self.queues.iter().filter_map(QueueSpec::mirroring).chain(entries).collect()
    }

    /// The vhost of each entry.
    pub(crate) fn vhosts(&self) -> impl Iterator<Item = &String> {
        let exchanges = self.exchanges.iter().map(|spec| &spec.vhost);
        exchanges
            .chain(self.queues.iter().map(|spec| &spec.vhost))
            .chain(self.bindings.iter().map(|spec| &spec.vhost))
            .chain(self.policies.iter().map(|spec| &spec.vhost))
    }

    /// What is wrong, each with its place in the pair's table.
    pub(crate) fn mistakes(&self) -> Vec<(String, String)> {
        use crate::limits::{SETTINGS_BYTES, SHORT_TEXT_BYTES};
        use crate::names::{check_length, check_text};

        let name = |name: &str| {
            check_length(name, SHORT_TEXT_BYTES).and(check_text(name, SHORT_TEXT_BYTES))
        };
        let mut seen = std::collections::BTreeSet::new();
        let mut mistakes = Vec::new();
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
                names.into_iter().find_map(|(field, text)| Some((field, name(text).err()?)));
            let typed =
                key.kind == Kind::Queue && self.queues[i].arguments.contains_key("x-queue-type");
            let (field, message) = match misnamed {
                Some(mistake) => mistake,
                None if key.is_reserved() => {
                    ("name", "must not start with amq., tandem. or federation:".into())
                }
                None if federates(&settings) => {
                    ("definition", "must not federate; use the pair's key federation".into())
                }
                None if typed => {
                    ("arguments", "must not hold x-queue-type; use the key type".into())
                }
                None if settings.to_string().len() > SETTINGS_BYTES => {
                    ("", format!("has over {SETTINGS_BYTES} bytes of settings"))
                }
                None if !seen.insert(key.clone()) => ("", format!("{key} is there twice")),
                None => continue,
            };
            mistakes
                .push((format!("{table}[{i}].{field}").trim_end_matches('.').to_owned(), message));
        }
        mistakes
    }
}
