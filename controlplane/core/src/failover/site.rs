//! The failover state of one pair for one site.

use std::time::Duration;

use super::pair_directions::PairDirections;
use crate::base::{Attribution, ClusterName, PairName, Revision, SiteName, Timestamp};
use crate::spec::Failback;

/// The stable period doubles with each flap, up to this many times.
const MAX_DOUBLINGS: u32 = 4;
/// A cluster has stopped flapping once it stays healthy for its stable period plus this many times
/// `failback_after`.
const FLAP_RESET_PERIODS: u32 = 10;

/// The failover state of one pair for one site.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SiteFailover {
    /// The cluster that the site's publishers use. `None` pauses them.
    pub target: Option<ClusterName>,
    /// An operator's manual switch, whose cluster is preferred over the site's own.
    pub switch: Option<ManualSwitch>,
    /// The preferred cluster's current stable period. It is `None` while that cluster is not
    /// healthy.
    pub stable: Option<StablePeriod>,
    /// How many times in a row the preferred cluster has failed soon after recovering.
    pub failures: u32,
    /// The revision at which `directions` last changed.
    pub revision: Revision,
    /// What the site's edges are told. It is derived from the rest of the state, so it is not
    /// stored.
    pub directions: PairDirections,
}

/// An operator's choice of cluster for a site's publishers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ManualSwitch {
    /// The chosen cluster.
    pub to: ClusterName,
    /// Whether publishers are held on the cluster despite its verdict. This is cleared when the
    /// cluster is healthy.
    pub is_forced: bool,
    /// Who made the switch, when and why.
    pub attribution: Attribution,
}

/// The start of an unbroken period in which a cluster is healthy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StablePeriod {
    /// The cluster.
    pub cluster: ClusterName,
    /// The revision of the log entry that began the period.
    pub revision: Revision,
    /// When the period began.
    pub at: Timestamp,
}

impl SiteFailover {
    /// Returns how long the preferred cluster must stay healthy before publishers return, or `None`
    /// if they never return automatically.
    pub fn required_stable_period(&self, failback: Failback) -> Option<Duration> {
        match failback {
            Failback::After(period) => {
                Some(period * (1 << self.failures.saturating_sub(1).min(MAX_DOUBLINGS)))
            }
            Failback::Never => None,
        }
    }

    /// Resets the count of failures, unless the cluster failed so soon that it is still flapping.
    pub(super) fn reset_failures_if_stable(&mut self, healthy_for: Duration, failback: Failback) {
        let is_flapping = match (failback, self.required_stable_period(failback)) {
            (Failback::After(base), Some(period)) => {
                healthy_for < period + base * FLAP_RESET_PERIODS
            }
            _ => false,
        };
        if !is_flapping {
            self.failures = 0;
        }
    }
}

/// A command that returns a site's publishers to their preferred cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Return {
    /// The pair.
    pub pair: PairName,
    /// The site.
    pub site: SiteName,
    /// The revision at which the stable period began. The command does nothing if another period
    /// has begun since.
    pub stable_since: Revision,
}
