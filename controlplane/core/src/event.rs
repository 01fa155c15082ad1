//! The history: who or what changed something, when and why.

use crate::drill::DrillReport;
use crate::names::{ClusterName, PairName, RouteName, SiteName};
use crate::state::Order;
use crate::time::{Revision, Timestamp};
use crate::words::words;

words! {
    /// What an event is about.
    EventKind {
        /// The control plane itself.
        ControlPlane = "control-plane",
        /// A site, cluster, pair or route was added, changed or removed.
        Fleet = "fleet",
        /// A site's verdict on a cluster changed.
        Verdict = "verdict",
        /// A site's publishers moved.
        Moved = "moved",
        /// A site's publishers could have been expected to move, and did not.
        Held = "held",
        /// An operator switched a pair.
        Switch = "switch",
        /// Maintenance started or ended.
        Maintenance = "maintenance",
        /// Automation was frozen or resumed.
        Freeze = "freeze",
        /// A drill started, made a move or ended.
        Drill = "drill",
        /// Something was made on a cluster, or found deleted from one.
        Topology = "topology",
        /// A federation link came up or broke.
        Link = "link",
        /// A finding about a pair began or ended.
        Readiness = "readiness",
        /// Queue leaders were rebalanced.
        Balance = "balance",
        /// Edges were ordered to rebuild their connections.
        Reset = "reset",
        /// An application was created or deleted, or access was requested, decided or withdrawn.
        Access = "access",
        /// A key was issued, rotated or revoked.
        Key = "key",
        /// A rate limit was changed, or one that only warns was passed.
        Limit = "limit",
        /// A route's move to another pair began, got further or ended.
        Move = "move",
        /// A RocketMQ broker was found, or an operation on it began, got further or ended.
        Broker = "broker",
        /// A token was created or revoked.
        Token = "token",
    }
}

/// What an event concerns. The history can be searched by cluster, pair and route.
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
    /// The entry that caused it.
    pub revision: Revision,
    /// When.
    pub at: Timestamp,
    /// A token's name, or "node NAME".
    pub actor: String,
    /// What it is about.
    pub kind: EventKind,
    /// What it concerns.
    pub subject: Subject,
    /// What happened and why, for people.
    pub message: String,
    /// The result, if it ends a drill.
    pub drill: Option<Box<DrillReport>>,
}

/// Collects the events of the entry being applied.
pub(crate) struct Journal {
    pub(crate) revision: Revision,
    pub(crate) order: Order,
    pub(crate) events: Vec<Event>,
    /// Whether anything changed that readers can see, with an event or without.
    pub(crate) changed: bool,
}

impl Journal {
    pub(crate) fn record(&mut self, kind: EventKind, subject: Subject, message: String) {
        let (revision, at, actor) = (self.revision, self.order.at, self.order.by.clone());
        self.push(Event { revision, at, actor, kind, subject, message, drill: None });
    }

    pub(crate) fn push(&mut self, event: Event) {
        self.events.push(event);
        self.changed = true;
    }

    /// Records what an operator did, with their note.
    pub(crate) fn record_order(&mut self, kind: EventKind, subject: Subject, mut message: String) {
        if !self.order.note.is_empty() {
            message = format!("{message}: {}", self.order.note);
        }
        self.record(kind, subject, message);
    }
}
