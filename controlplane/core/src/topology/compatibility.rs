//! Settings that newer RabbitMQ versions no longer accept, and how to copy an object without them.

use serde_json::{Map, Value};
use tandem_names::quorum;

use super::survey::Survey;
use crate::objects::{FEDERATION_KEYS, Key, Kind, Objects};

/// Which of the obsolete settings a group of clusters all accept.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SupportedSettings {
    /// Mirrored queues, which RabbitMQ 4.0 removed.
    pub(super) mirrors: bool,
    /// `queue-master-locator`, which 4.3 denies by default.
    master_locator: bool,
    /// Version 1 of classic queues, which 4.3 removed.
    first_queue_version: bool,
    /// The policy keys that are only for classic queues. A quorum queue ignores the whole of a policy that has one.
    classic_policies: bool,
}

impl SupportedSettings {
    pub(crate) fn of<'a>(surveys: impl IntoIterator<Item = &'a Survey> + Clone) -> Self {
        let all = |accepts: fn(&Survey) -> bool| surveys.clone().into_iter().all(accepts);
        Self {
            mirrors: all(|survey| survey.version < (4, 0)),
            master_locator: all(|survey| !survey.denied_features.contains("queue_master_locator")),
            first_queue_version: all(|survey| survey.version < (4, 3)),
            classic_policies: true,
        }
    }

    /// Returns these settings for clusters of which one makes quorum queues of classic ones, if `translates` is set.
    pub(super) fn translating(self, translates: bool) -> Self {
        Self { classic_policies: !translates, mirrors: self.mirrors && !translates, ..self }
    }

    /// Whether the clusters accept this key of a policy, or this argument of a queue.
    fn accepts(self, setting: &str, value: &Value) -> bool {
        match setting {
            _ if !self.classic_policies && quorum::is_classic_only(setting) => false,
            "queue-master-locator" | "x-queue-master-locator" => self.master_locator,
            "x-queue-version" => self.first_queue_version || value != 1,
            setting => self.mirrors || !setting.starts_with("ha-"),
        }
    }

    /// Returns the names of the object's settings that the clusters do not accept.
    pub(super) fn refused<'a>(self, key: &Key, settings: &'a Value) -> Vec<&'a String> {
        let all = table(key.kind).and_then(|table| settings[table].as_object());
        let refused = all.into_iter().flatten().filter(|(name, value)| !self.accepts(name, value));
        refused.map(|(name, _)| name).collect()
    }

    /// Returns the object's settings without those that the clusters do not accept. A policy also loses
    /// its federation keys, because each cluster has its own upstream names. Returns `None` for a
    /// policy that has no keys left. A queue that was translated gets its first arguments back.
    pub(super) fn portable(self, key: &Key, settings: &Value) -> Option<Value> {
        let mut settings = settings.clone();
        let all = table(key.kind).and_then(|table| settings.get_mut(table)?.as_object_mut());
        let Some(all) = all else { return Some(settings) };
        if key.kind == Kind::Queue {
            quorum::restore(all);
        }
        all.retain(|name, value| self.is_portable(name, value));
        (key.kind == Kind::Queue || !all.is_empty()).then_some(settings)
    }

    fn is_portable(self, setting: &str, value: &Value) -> bool {
        !FEDERATION_KEYS.contains(&setting) && self.accepts(setting, value)
    }

    /// Returns the keys of a `policy` that [`Self::portable`] leaves out. They are its cluster's own.
    pub(super) fn own_keys(self, policy: &Value) -> Map<String, Value> {
        let mut all = policy["definition"].as_object().cloned().unwrap_or_default();
        all.retain(|name, value| !self.is_portable(name, value));
        all
    }
}

/// Returns the field that holds the version-dependent settings of this kind of object.
fn table(kind: Kind) -> Option<&'static str> {
    match kind {
        Kind::Policy | Kind::OperatorPolicy => Some("definition"),
        Kind::Queue => Some("arguments"),
        _ => None,
    }
}

impl Survey {
    /// Returns the `wanted` objects in a form that another cluster accepts. Leaves out upstreams,
    /// reserved objects, and any object that depends on one which is left out.
    pub(super) fn portable_part(
        &self,
        supported: SupportedSettings,
        wanted: impl Fn(&Key) -> bool,
    ) -> Objects {
        let mut part = Objects::new();
        for (key, settings) in &self.objects {
            // A wiped broker comes back with guest, an administrator with a well-known password.
            let is_guest = key.kind == Kind::User && key.name == "guest";
            let is_barred = is_guest || key.kind == Kind::Upstream || key.is_reserved();
            if !is_barred
                && wanted(key)
                && key.needs(settings).iter().all(|key| part.contains_key(key))
            {
                part.extend(
                    supported.portable(key, settings).map(|settings| (key.clone(), settings)),
                );
            }
        }
        part
    }
}
