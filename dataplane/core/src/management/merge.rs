//! Merges what several clusters say of the same objects, and leaves out Tandem's own.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use serde_json::{Map, Value};
use tandem_names::{ConnectionKind, KEY_PREFIX, PLUGIN_PREFIX, is_own_vhost, quorum};

use super::request::{Resource, is_own};

/// Merges the answers to one request. They are given in the order of preference, and the first one's settings are shown.
#[derive(Clone, Copy, Debug)]
pub struct Merger {
    /// What was read.
    pub resource: Resource,
    /// Whether Tandem links exchanges. The federation plugin's queues and exchanges are then taken for its links'.
    pub links_exchanges: bool,
}

fn text<'a>(item: &'a Value, field: &str) -> &'a str {
    item[field].as_str().unwrap_or_default()
}

/// Whether a field holds counts or rates, which are added up.
fn is_figure(field: &str) -> bool {
    field.starts_with("message")
        || field.ends_with("_oct")
        || field.ends_with("_oct_details")
        || matches!(
            field,
            "consumers"
                | "consumer_details"
                | "memory"
                | "queue_totals"
                | "churn_rates"
                | "deliveries"
                | "incoming"
                | "outgoing"
        )
}

/// Adds the figures of `more` to `total`. One that a cluster does not have counts as nothing.
fn add(total: &mut Value, more: Value) {
    match (total, more) {
        (Value::Object(total), Value::Object(more)) => {
            for (field, value) in more.into_iter().filter(|(field, _)| field != "timestamp") {
                add(total.entry(field).or_insert(Value::Null), value);
            }
        }
        (Value::Array(total), Value::Array(more)) => {
            for item in more {
                // The samples of a chart are added up by their time.
                let at = item["timestamp"].as_u64();
                match total.iter_mut().find(|own| at.is_some() && own["timestamp"].as_u64() == at) {
                    Some(own) => add(own, item),
                    None => total.push(item),
                }
            }
        }
        (total @ Value::Number(_), Value::Number(more)) => {
            *total = match total.as_u64().zip(more.as_u64()) {
                Some((one, other)) => one.saturating_add(other).into(),
                None => {
                    (total.as_f64().unwrap_or_default() + more.as_f64().unwrap_or_default()).into()
                }
            }
        }
        (total @ Value::Null, more) => *total = more,
        _ => {}
    }
}

fn add_figures(total: &mut Value, more: Value) {
    let (Some(total), Value::Object(more)) = (total.as_object_mut(), more) else { return };
    for (field, value) in more {
        match (field.as_str(), total.get_mut(&field), value) {
            // Both clusters have the same queues and exchanges.
            ("object_totals", Some(total), Value::Object(mut more)) => {
                more.retain(|field, _| field != "queues" && field != "exchanges");
                add(total, more.into());
            }
            (name, _, value) if is_figure(name) => {
                add(total.entry(field).or_insert(Value::Null), value)
            }
            _ => {}
        }
    }
}

/// Shows a queue or an exchange as its user made it.
fn show_as_declared(item: &mut Map<String, Value>) {
    if let Some(Value::Object(arguments)) = item.get_mut("arguments") {
        let is_translated = arguments.contains_key(quorum::RENAMED[0].1);
        quorum::restore(arguments);
        // Such a queue was most likely declared without a type.
        arguments.retain(|name, _| !is_translated || name != quorum::TYPE);
    }
    for field in ["policy", "operator_policy"] {
        if item.get(field).and_then(Value::as_str).is_some_and(is_own) {
            item.shift_remove(field);
        }
    }
    if let Some(Value::Object(definition)) = item.get_mut("effective_policy_definition") {
        definition.retain(|key, value| {
            let is_lifted_limit = key == "delivery-limit" && *value == quorum::DELIVERY_LIMIT;
            !is_lifted_limit && !value.as_str().is_some_and(is_own)
        });
    }
}

impl Resource {
    /// Returns the fields that tell one object from another.
    pub(super) fn identity(self) -> &'static [&'static str] {
        match self {
            Self::Queues | Self::Exchanges => &["vhost", "name"],
            Self::Vhosts | Self::Users => &["name"],
            Self::Bindings => {
                &["vhost", "source", "destination", "destination_type", "routing_key", "arguments"]
            }
            Self::Settings => &["vhost", "name", "user", "component", "exchange"],
            Self::Running => &[
                "vhost",
                "name",
                "user",
                "upstream",
                "queue",
                "channel_details",
                "client_properties",
            ],
            Self::Overview | Self::Definitions => &[],
        }
    }
}

impl Merger {
    /// Returns what tells `item` from the other items of its list.
    pub(super) fn identity(self, item: &Value) -> Vec<String> {
        let parts = self.resource.identity().iter().map(|field| match &item[field] {
            Value::String(text) => text.clone(),
            // RabbitMQ 3 writes an empty table as a list.
            Value::Object(table) if !table.is_empty() => {
                let mut table = item[field].clone();
                table.sort_all_objects();
                table.to_string()
            }
            _ => String::new(),
        });
        parts.collect()
    }

    fn is_hidden(self, item: &Value) -> bool {
        let is_own =
            |name: &str| is_own(name) || self.links_exchanges && name.starts_with(PLUGIN_PREFIX);
        if self.resource != Resource::Running {
            return ["vhost", "name", "user", "source", "destination"]
                .iter()
                .any(|it| is_own(text(item, it)));
        }
        let users = [text(item, "user"), text(&item["channel_details"], "user")];
        let client = text(&item["client_properties"], "connection_name");
        [text(item, "vhost"), text(&item["queue"], "vhost")].into_iter().any(is_own_vhost)
            || users.iter().any(|user| is_own(user) && !user.starts_with(KEY_PREFIX))
            || is_own(text(item, "upstream"))
            || ConnectionKind::of(client) == Some(ConnectionKind::Node)
    }

    /// Merges the clusters' lists, and keeps the first one's order.
    pub fn merge_lists(self, lists: Vec<Vec<Value>>) -> Vec<Value> {
        let (mut merged, mut places) = (Vec::<Value>::new(), BTreeMap::new());
        for mut item in lists.into_iter().flatten().filter(|item| !self.is_hidden(item)) {
            item.as_object_mut().map(show_as_declared);
            if self.resource == Resource::Running {
                merged.push(item);
                continue;
            }
            match places.entry(self.identity(&item)) {
                Entry::Occupied(place) => add_figures(&mut merged[*place.get()], item),
                Entry::Vacant(place) => {
                    place.insert(merged.len());
                    merged.push(item);
                }
            }
        }
        merged
    }

    /// Merges the clusters' answers about one object.
    pub fn merge_objects(self, mut answers: Vec<Value>) -> Value {
        if self.resource == Resource::Definitions {
            return self.merge_definitions(answers);
        }
        answers.truncate(if self.resource == Resource::Running { 1 } else { usize::MAX });
        let mut answers = answers.into_iter();
        let mut merged = answers.next().unwrap_or_default();
        answers.for_each(|more| add_figures(&mut merged, more));
        merged.as_object_mut().map(show_as_declared);
        merged
    }

    fn merge_definitions(self, mut answers: Vec<Value>) -> Value {
        let sections = answers.first().and_then(Value::as_object).into_iter().flatten();
        let sections: Vec<String> =
            sections.filter(|(_, it)| it.is_array()).map(|(name, _)| name.clone()).collect();
        for section in sections {
            let resource =
                if section == "bindings" { Resource::Bindings } else { Resource::Settings };
            let lists = answers
                .iter_mut()
                .filter_map(|it| Some(std::mem::take(it.get_mut(&section)?.as_array_mut()?)));
            answers[0][&section] = Self { resource, ..self }.merge_lists(lists.collect()).into();
        }
        answers.into_iter().next().unwrap_or_default()
    }

    /// Takes the messages of Tandem's own vhost, given by the API's answer about it, out of a cluster's `overview`.
    pub fn leave_out_own_messages(overview: &mut Value, own_vhost: &Value) {
        let totals = overview.get_mut("queue_totals").and_then(Value::as_object_mut);
        for (field, total) in totals.into_iter().flatten() {
            if let Some((all, own)) = total.as_u64().zip(own_vhost[field].as_u64()) {
                *total = all.saturating_sub(own).into();
            }
        }
    }
}
