//! What newer brokers no longer accept, and objects as they are without it.

use serde_json::Value;

use super::{Key, Kind, Survey};

pub(super) const FEDERATION_KEYS: [&str; 2] = ["federation-upstream", "federation-upstream-set"];

/// What every one of some clusters accepts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dialect {
    /// Mirrored queues, which went with RabbitMQ 4.0.
    pub(super) mirrors: bool,
    /// `queue-master-locator`, which 4.3 denies by default.
    master_locator: bool,
    /// Version 1 of classic queues, which went with 4.3.
    first_queue_version: bool,
}

impl Dialect {
    pub(crate) fn of<'a>(surveys: impl IntoIterator<Item = &'a Survey> + Clone) -> Self {
        let all = |accepts: fn(&Survey) -> bool| surveys.clone().into_iter().all(accepts);
        Self {
            mirrors: all(|survey| survey.version < (4, 0)),
            master_locator: all(|survey| !survey.denied_features.contains("queue_master_locator")),
            first_queue_version: all(|survey| survey.version < (4, 3)),
        }
    }

    /// Whether it accepts that key of a policy, or that argument of a queue.
    fn accepts(self, setting: &str, value: &Value) -> bool {
        match setting {
            "queue-master-locator" | "x-queue-master-locator" => self.master_locator,
            "x-queue-version" => self.first_queue_version || value != 1,
            setting => self.mirrors || !setting.starts_with("ha-"),
        }
    }

    /// The settings of an object that it does not accept.
    pub(super) fn refused<'a>(self, key: &Key, settings: &'a Value) -> Vec<&'a String> {
        let all = table(key.kind).and_then(|table| settings[table].as_object());
        let refused = all.into_iter().flatten().filter(|(name, value)| !self.accepts(name, value));
        refused.map(|(name, _)| name).collect()
    }

    /// An object as any of the clusters can have it. Upstreams' names are each cluster's own, so a
    /// policy loses those too. `None` if nothing is left of it.
    pub(super) fn portable(self, key: &Key, settings: &Value) -> Option<Value> {
        let mut settings = settings.clone();
        let all = table(key.kind).and_then(|table| settings.get_mut(table)?.as_object_mut());
        let Some(all) = all else { return Some(settings) };
        all.retain(|name, value| {
            !FEDERATION_KEYS.contains(&name.as_str()) && self.accepts(name, value)
        });
        (key.kind == Kind::Queue || !all.is_empty()).then_some(settings)
    }
}

/// The field that holds the settings which versions differ on.
fn table(kind: Kind) -> Option<&'static str> {
    match kind {
        Kind::Policy | Kind::OperatorPolicy => Some("definition"),
        Kind::Queue => Some("arguments"),
        _ => None,
    }
}

/// Whether a policy has links of anybody's.
pub(super) fn federates(policy: &Value) -> bool {
    FEDERATION_KEYS.iter().any(|key| !policy["definition"][key].is_null())
}
