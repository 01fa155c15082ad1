//! A RocketMQ cluster's brokers: finding them, and adding, draining, retiring and relocating one.
//!
//! ```text
//! add       closed  -> copying -> opening  -> serving
//! drain     serving -> closing -> draining -> drained -> retired
//! relocate  serving -> closing -> moving   -> opening -> serving
//! ```
//!
//! Each stage is an entry in the log, and all that the leader does within one is safe to repeat. So
//! a new leader goes on where the last one stopped.

mod assess;
mod census;
mod holdings;
mod inventory;
mod orders;
mod plan;
mod twins;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub use assess::{Assessment, Peers};
pub use census::{Census, Found};
pub use holdings::{Holdings, Pace, Remain};
pub use inventory::{Gates, Inventories, Inventory, Offsets, Provision, Settings, TopicSettings};
pub use orders::{ScaleOrder, ScaleStep, Wish};
pub use plan::{Comparison, Way};
pub use twins::{Sides, TwinPlan};

use crate::names::BrokerName;
use crate::state::Order;
use crate::time::{Revision, Timestamp};
use crate::words::words;

/// Longer than a remoting client behind RocketMQ's own proxy takes to learn a route.
pub const DEFAULT_ROUTE_REFRESH: Duration = Duration::from_secs(80);

words! {
    /// Where a broker stands.
    Stage {
        /// It takes no writes: it is new, or was closed by hand.
        Closed = "closed",
        /// It gets the topics, groups and offsets, and consumers get time to find it.
        Copying = "copying",
        /// It gets its permissions.
        Opening = "opening",
        /// It takes writes.
        Serving = "serving",
        /// Routes no longer offer it to producers, and those get time to learn that.
        Closing = "closing",
        /// It refuses every send, and consumers empty it.
        Draining = "draining",
        /// It holds nothing, but what was given up.
        Drained = "drained",
        /// It is out of use for good. Only its name is kept.
        Retired = "retired",
        /// It refuses every send, and its operator takes it to another host.
        Moving = "moving",
    }
}

words! {
    /// What an operator has ordered for a broker.
    Goal {
        /// To put it into service.
        Add = "add",
        /// To empty it.
        Drain = "drain",
        /// To move it with its disk.
        Relocate = "relocate",
    }
}

/// What is known of a RocketMQ cluster beyond its fleet file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Roll {
    /// Every broker that its name servers have listed.
    pub members: BTreeMap<BrokerName, Member>,
    /// What was wrong at the last census.
    pub trouble: Option<String>,
    /// The topics and groups that it has had, so that a deletion is told from a lack.
    pub known: BTreeSet<String>,
}

/// A brokerName, with its master and slaves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    /// Where its master last was, as `host:port`.
    pub master: String,
    /// The same for its slaves.
    pub slaves: Vec<String>,
    /// What the proxy's clients call it, once it is in a pair. They commit offsets under that name,
    /// so it never passes to another broker.
    pub alias: Option<String>,
    /// Its ordered topics, whose sends are never passed on.
    pub ordered: Vec<String>,
    /// Where it stands.
    pub stage: Stage,
    /// The entry that began that stage.
    pub since: Revision,
    /// The operation under way, or the drain that ended it.
    pub task: Option<Task>,
}

/// An operation on a broker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Task {
    /// What it is for.
    pub goal: Goal,
    /// Who started it.
    pub order: Order,
    /// What the broker's settings were before.
    pub former: Gates,
    /// Where it was before.
    pub old_address: String,
    /// The broker that gets the plain sends which still name this one.
    pub successor: Option<BrokerName>,
    /// The topics that an added broker gets, if not all that are unordered.
    pub topics: Vec<String>,

    /// What a drain need not wait for.
    pub waivers: BTreeSet<String>,
    /// When a drain gives up whatever is left.
    pub discard_at: Option<Timestamp>,
    /// Its offsets when it was drained or before it moved. See [`Holdings::marks`].
    pub marks: BTreeMap<String, u64>,
    /// What it still held when it was called drained.
    pub given_up: Vec<String>,
    /// Whether a relocation may end at the old address.
    pub cancelled: bool,
}

impl Task {
    /// Whether the operator has given that up.
    pub fn waives(&self, remain: &Remain) -> bool {
        remain.waiver.as_ref().is_some_and(|waiver| self.waivers.contains(waiver))
    }

    /// A copy is read as it was at this time. An old one that runs its timers again can catch up
    /// with the offsets, and still lack messages.
    pub fn marked_at(&self) -> u64 {
        self.marks.get(holdings::NEWEST).copied().unwrap_or(u64::MAX)
    }

    /// Whether a drained broker whose log ends there has been written to since.
    pub fn is_outdated(&self, log_end: u64) -> bool {
        self.marks.get(holdings::LOG_END) != Some(&log_end)
    }
}

impl Member {
    /// The settings that it must have in this stage, if Tandem has a say.
    pub fn gates(&self) -> Option<Gates> {
        let Task { goal, former, .. } = self.task.as_ref()?;
        Some(match self.stage {
            Stage::Closed | Stage::Serving => return None,
            Stage::Copying | Stage::Closing => former.closed(),
            Stage::Opening if *goal == Goal::Add => former.opened(),
            Stage::Opening => *former,
            Stage::Draining | Stage::Drained | Stage::Moving => former.closed().fenced(),
            Stage::Retired => Gates { permission: 0, ..former.fenced() },
        })
    }
}

impl Roll {
    /// The brokers that have not been retired.
    pub fn live(&self) -> impl Iterator<Item = (&BrokerName, &Member)> {
        self.members.iter().filter(|(_, member)| member.stage != Stage::Retired)
    }

    /// Whether that broker takes writes.
    pub fn is_serving(&self, broker: &BrokerName) -> bool {
        self.members.get(broker).is_some_and(|member| member.stage == Stage::Serving)
    }
}

/// The host of a `host:port`.
pub fn host(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |(host, _)| host)
}
