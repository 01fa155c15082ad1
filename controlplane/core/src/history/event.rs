//! The history: who or what changed something, when and why.

use super::drill_report::DrillReport;
use crate::base::{ClusterName, PairName, Revision, RouteName, SiteName, Timestamp};

/// The kind of change that an event records.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EventKind {
    /// Something happened to the control plane itself.
    ControlPlane,
    /// A site, cluster, pair or route was added, changed or removed.
    Fleet,
    /// A site's verdict on a cluster changed.
    Verdict,
    /// A site's publishers moved.
    Moved,
    /// A site's publishers could have been expected to move, and did not.
    Held,
    /// An operator switched a pair.
    Switch,
    /// Maintenance started or ended.
    Maintenance,
    /// Automation was frozen or resumed.
    Freeze,
    /// A drill started, made a move or ended.
    Drill,
    /// An object was created on a cluster, or found deleted from one.
    Topology,
    /// A federation link came up or broke.
    Link,
    /// A finding about a pair began or ended.
    Readiness,
    /// Queue leaders were rebalanced.
    Balance,
    /// Edges were ordered to rebuild their connections.
    Reset,
    /// An application was created or deleted, or access was requested, decided or withdrawn.
    Access,
    /// A key was issued, rotated or revoked.
    Key,
    /// A rate limit was changed, or a limit that only warns was exceeded.
    Limit,
    /// A route's move to another pair began, advanced or ended.
    Move,
    /// A RocketMQ broker was discovered, or an operation on it began, advanced or ended.
    Broker,
    /// A token was created or revoked.
    Token,
    /// Queues became protected, or copies could not be made, or could again.
    Protection,
    /// The recovery of a cluster's protected queues began, advanced or ended.
    Recovery,
}

/// The objects that an event concerns. The history can be searched by cluster, pair and route.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Subject {
    /// The site.
    pub site: Option<SiteName>,
    /// The cluster.
    pub cluster: Option<ClusterName>,
    /// The pair.
    pub pair: Option<PairName>,
    /// The route.
    pub route: Option<RouteName>,
}

impl Subject {
    pub(crate) fn pair(pair: &PairName, site: Option<&SiteName>) -> Self {
        Self { pair: Some(pair.clone()), site: site.cloned(), ..Self::default() }
    }
}

/// One line of the history.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// The revision of the log entry that caused the event.
    pub revision: Revision,
    /// When the event happened.
    pub at: Timestamp,
    /// Who caused the event: a token's name, or "node NAME".
    pub actor: String,
    /// The kind of change.
    pub kind: EventKind,
    /// The objects that the event concerns.
    pub subject: Subject,
    /// What happened and why, written for people.
    pub message: String,
    /// The drill's report, if the event ends a drill.
    pub drill: Option<Box<DrillReport>>,
}

crate::base::impl_from_word!(EventKind);
