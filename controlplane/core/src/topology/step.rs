//! One write to a broker, and the order in which writes are carried out.

use std::fmt;

use serde_json::Value;

use super::input::SurveyedCluster;
use crate::base::ClusterName;
use crate::fleet::{Finding, SyncEntry};
use crate::objects::{Key, Kind, LINK, Objects};

/// Why a step is needed. This decides which finding it causes until it is carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// To copy or create an object.
    Topology,
    /// To restore an object that the cluster lost.
    Refill,
    /// To create, correct or remove an object of the links.
    Link,
}

/// What must still hold when a step changes or deletes an object of the user's. The survey may be out of date, or may
/// have been incomplete.
#[derive(Clone, Default)]
pub struct Guard {
    /// The settings that the object must still have on the step's cluster.
    pub expected: Value,
    /// The cluster that must still lack the object, if its deletion there is being passed on.
    pub absent_from: Option<ClusterName>,
    /// When a queue may be deleted.
    pub queue: QueueCondition,
    /// The bindings to make again, if a queue or an exchange must be deleted to get its new settings.
    pub bindings: Vec<(Key, Value)>,
}

/// When a queue may be deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum QueueCondition {
    /// If the broker itself finds it empty and unused.
    #[default]
    Unused,
    /// If it holds no messages.
    Empty,
    /// Whatever it holds.
    Any,
}

/// One write to a broker. Its settings may hold a secret, so it has no `Debug`.
#[derive(Clone)]
pub struct Step {
    /// The cluster to write to.
    pub cluster: ClusterName,
    /// The object.
    pub key: Key,
    /// The object's new settings, or `None` to delete it.
    pub settings: Option<Value>,
    /// Set if the step changes or deletes an object of the user's.
    pub guard: Option<Box<Guard>>,
    /// Whether an operator has ordered the step, so that it is taken on a report-only pair too.
    pub is_ordered: bool,
    /// The changes to the sync record once the step is done.
    pub(super) entries_after: Vec<(Key, Option<SyncEntry>)>,
    /// The finding to report while the step is not done, if that does not follow from its purpose.
    pub(super) finding: Option<Finding>,
    /// Whether the object exists already, which makes the step an update.
    pub(super) exists: bool,
    pub(super) purpose: Purpose,
    /// Whether the step lets applications in, and so must wait until the objects that they use exist.
    pub(super) is_last: bool,
}

impl Step {
    /// Returns a step that is not part of a pass. `held` is what the cluster holds now.
    pub(crate) fn new(
        cluster: &ClusterName,
        key: &Key,
        settings: Option<Value>,
        held: &Objects,
    ) -> Self {
        let (cluster, exists) = (cluster.clone(), held.contains_key(key));
        Self {
            cluster,
            key: key.clone(),
            settings,
            exists,
            guard: None,
            is_ordered: false,
            entries_after: Vec::new(),
            finding: None,
            purpose: Purpose::Topology,
            is_last: false,
        }
    }

    pub(super) fn put(
        side: &SurveyedCluster<'_>,
        key: &Key,
        settings: Value,
        purpose: Purpose,
    ) -> Self {
        Self { purpose, ..Self::new(side.name(), key, Some(settings), &side.survey.objects) }
    }

    pub(super) fn delete(side: &SurveyedCluster<'_>, key: &Key) -> Self {
        Self { settings: None, ..Self::put(side, key, Value::Null, Purpose::Link) }
    }

    /// Whether the object must be deleted first, since its settings cannot be changed.
    pub fn remakes(&self) -> bool {
        self.guard.is_some()
            && self.settings.is_some()
            && matches!(self.key.kind, Kind::Exchange | Kind::Queue)
    }

    /// Whether the step deletes a queue, and so must not be taken unless that has just been found empty.
    pub fn needs_empty_queue(&self) -> bool {
        self.key.kind == Kind::Queue
            && self.guard.as_ref().is_some_and(|it| it.queue != QueueCondition::Any)
    }

    /// Returns the step's place in the order of work. Steps of the same stage may run together.
    ///
    /// 1. Objects are created in the order of their kinds, and applications' permissions last.
    /// 2. Links are started, after the objects that they link and the policies that guard them.
    /// 3. Policies are deleted, which stops links before their objects go.
    /// 4. Other objects are deleted, each before those that it depends on.
    pub fn stage(&self) -> (u8, i8) {
        let kind = self.key.kind;
        match (&self.settings, self.purpose) {
            (None, _) if kind == Kind::Policy => (2, 0),
            (None, _) => (3, -(kind as i8)),
            (Some(settings), Purpose::Link)
                if kind == Kind::Upstream
                    || settings["definition"]["federation-upstream"] == LINK =>
            {
                (1, kind as i8)
            }
            _ if self.is_last => (0, i8::MAX),
            _ => (0, kind as i8),
        }
    }

    /// Returns what the step does to its object, for people to read.
    pub fn verb(&self) -> &'static str {
        match (&self.settings, self.exists) {
            (None, _) => "delete",
            (_, true) if self.remakes() => "replace",
            (_, true) => "update",
            (_, false) => "create",
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.verb(), self.key)
    }
}
