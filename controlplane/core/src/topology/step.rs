//! One write to a broker, and the order in which writes are carried out.

use std::fmt;

use serde_json::Value;

use super::input::SurveyedCluster;
use crate::base::ClusterName;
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

/// One write to a broker. Its settings may hold a secret, so it has no `Debug`.
#[derive(Clone)]
pub struct Step {
    /// The cluster to write to.
    pub cluster: ClusterName,
    /// The object.
    pub key: Key,
    /// The object's new settings, or `None` to delete it.
    pub settings: Option<Value>,
    /// Whether the object exists already, which makes the step an update.
    exists: bool,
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
        let (cluster, exists) = (side.name().clone(), side.survey.objects.contains_key(key));
        Self {
            cluster,
            key: key.clone(),
            settings: Some(settings),
            exists,
            purpose,
            is_last: false,
        }
    }

    pub(super) fn delete(side: &SurveyedCluster<'_>, key: &Key) -> Self {
        Self { settings: None, ..Self::put(side, key, Value::Null, Purpose::Link) }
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
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match (&self.settings, self.exists) {
            (None, _) => "delete",
            (_, true) => "update",
            (_, false) => "create",
        };
        write!(f, "{verb} {}", self.key)
    }
}
