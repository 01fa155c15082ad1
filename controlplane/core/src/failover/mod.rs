//! Decides where each site's publishers go, for each pair.
//!
//! Leaving is quick: it happens in the entry that commits the verdict or order. Returning is
//! careful: it takes a later entry, which [`crate::returns`] proposes after a stable period.

mod outlook;
mod reason;
mod steer;

use std::time::Duration;

pub(crate) use outlook::{Fitness, Outlook, Side};

use crate::directions::Heading;
use crate::fleet::Failback;
use crate::names::ClusterName;
use crate::state::Order;
use crate::time::{Revision, Timestamp};

/// The stable period doubles with each flap, up to this many times.
const MOST_DOUBLINGS: u32 = 4;
/// A cluster that stays well for this many `failback_after` beyond its stable period has
/// stopped flapping.
const FORGIVEN_AFTER_PERIODS: u32 = 10;

/// The failover state of one pair for one site.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Steering {
    /// Where publishers go. `None` pauses them.
    pub target: Option<ClusterName>,
    /// An operator's choice, which takes the place of the site's own cluster.
    pub switch: Option<Switch>,
    /// Set while the preferred cluster is well.
    pub stable: Option<Stable>,
    /// How often in a row the preferred cluster has failed soon after recovering.
    pub failures: u32,
    /// When `heading` last changed.
    pub revision: Revision,
    /// What edges are told. It is derived, and so not stored: see [`crate::state::State::rebuild`].
    pub heading: Heading,
}

/// A switch by hand.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Switch {
    /// The chosen cluster.
    pub to: ClusterName,
    /// Set while publishers are held on it against its verdict. It clears when the cluster is well.
    pub forced: bool,
    /// Who chose it.
    pub order: Order,
}

/// The start of a run of good health.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stable {
    /// The cluster.
    pub cluster: ClusterName,
    /// The entry that began it.
    pub revision: Revision,
    /// When.
    pub at: Timestamp,
}

impl Steering {
    /// How long the preferred cluster must stay well before publishers return, if they ever do.
    pub fn stable_period(&self, failback: Failback) -> Option<Duration> {
        match failback {
            Failback::After(period) => {
                Some(period * (1 << self.failures.saturating_sub(1).min(MOST_DOUBLINGS)))
            }
            Failback::Never => None,
        }
    }

    fn forgive(&mut self, well_for: Duration, failback: Failback) {
        let flapping = match (failback, self.stable_period(failback)) {
            (Failback::After(base), Some(period)) => {
                well_for < period + base * FORGIVEN_AFTER_PERIODS
            }
            _ => false,
        };
        if !flapping {
            self.failures = 0;
        }
    }
}
