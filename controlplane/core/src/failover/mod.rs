//! Decides where each site's publishers go, for each pair.
//!
//! Publishers leave a bad cluster at once, in the log entry that commits the verdict or the
//! operator's command. They return only in a later entry, which the leader proposes after the
//! cluster has been healthy for a stable period.

mod directions;
mod drill;
mod drill_steps;
mod evaluate;
mod invariants;
mod obstacles;
mod operator;
mod pair_directions;
mod pair_view;
mod reason;
mod returns;
mod single_active;
mod site;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use pair_view::PairView;

use crate::base::{Attribution, PairName, Revision, SiteName, Timestamp};
use crate::fleet::{Fleet, Pair};
use crate::history::Journal;
use crate::spec::{Mode, ObjectKind, PairSpec};
pub use directions::{Directions, WeightedDirections, registered_broker_view};
pub use drill::{Drill, DrillCommand, DrillStep};
pub use obstacles::{Diagnosis, NO_STANDBY};
pub use operator::{FreezeCommand, SwitchCommand};
pub use pair_directions::{
    BrokerView, ClusterTarget, ClusterView, PairDirections, RegisteredBrokerView,
};
pub(crate) use pair_view::{Candidate, Fitness};
pub use single_active::{ActiveCluster, EndSwitchover, LEASE_DURATION, Switchover};
pub use site::{ManualSwitch, Return, SiteFailover, StablePeriod};

/// The failover state of one pair.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PairFailover {
    /// Who froze automation for this pair, while it is frozen.
    pub freeze: Option<Attribution>,
    /// Where each site's publishers go.
    pub sites: BTreeMap<SiteName, SiteFailover>,
    /// Which cluster is open, if the pair is single-active.
    pub active: ActiveCluster,
    /// The drill that is running, if any.
    pub drill: Option<Drill>,
    /// When the next scheduled drill is due.
    pub next_drill: Option<Timestamp>,
}

/// The failover area of the state: where each site's publishers go, and the switches, freezes and
/// drills that affect that.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Failover {
    freeze: Option<Attribution>,
    pairs: BTreeMap<PairName, PairFailover>,
}

impl Failover {
    /// Builds the area from what a snapshot has stored.
    pub fn from_stored(
        fleet: &Fleet,
        freeze: Option<Attribution>,
        pairs: BTreeMap<PairName, PairFailover>,
    ) -> Self {
        let mut failover = Self { freeze, pairs };
        failover.rebuild_directions(fleet);
        failover
    }

    /// Returns who froze automation for every pair, while that freeze lasts.
    pub fn freeze(&self) -> Option<&Attribution> {
        self.freeze.as_ref()
    }

    /// Returns the failover state of each pair of the fleet.
    pub fn pairs(&self) -> &BTreeMap<PairName, PairFailover> {
        &self.pairs
    }

    /// Returns the failover state of `pair`. The state is empty if the pair has been removed since
    /// the caller copied it.
    pub fn for_pair(&self, pair: &Pair) -> &PairFailover {
        static EMPTY: LazyLock<PairFailover> = LazyLock::new(PairFailover::default);
        self.pairs.get(&pair.spec.name).unwrap_or(&EMPTY)
    }

    /// Whether automation is frozen for `pair`, alone or with every pair.
    pub fn is_frozen(&self, pair: &Pair) -> bool {
        self.freeze.is_some() || self.for_pair(pair).freeze.is_some()
    }

    /// Returns the clusters of `pair` as `site` sees them.
    pub(crate) fn view<'a>(
        &self,
        fleet: &'a Fleet,
        pair: &'a Pair,
        site: &'a SiteName,
    ) -> PairView<'a> {
        PairView::new(fleet, pair, site, self.is_frozen(pair))
    }

    fn pair_mut(&mut self, name: &PairName) -> &mut PairFailover {
        self.pairs.entry(name.clone()).or_default()
    }

    /// Returns each pair, with its failover state and whether automation is frozen for it.
    fn pairs_mut<'a>(
        &mut self,
        fleet: &'a Fleet,
    ) -> impl Iterator<Item = (&'a Pair, &mut PairFailover, bool)> {
        let all_frozen = self.freeze.is_some();
        self.pairs.iter_mut().filter_map(move |(name, pair_failover)| {
            let is_frozen = all_frozen || pair_failover.freeze.is_some();
            Some((fleet.pairs().get(name)?, pair_failover, is_frozen))
        })
    }

    /// Updates the failover state for a pair that a fleet file adds or changes. `fleet` does not
    /// contain the change yet.
    pub(crate) fn put_pair(&mut self, fleet: &Fleet, spec: &PairSpec, journal: &Journal) {
        // A cluster that has verdicts may have been in use under another pair name or mode.
        let mut clusters = spec.clusters.iter().filter_map(|name| fleet.clusters().get(name));
        let may_be_in_use = clusters.any(|cluster| !cluster.verdicts.is_empty());
        let (old_spec, pair_failover) =
            (fleet.pairs().get(&spec.name).map(|pair| &pair.spec), self.pair_mut(&spec.name));
        if old_spec.is_none_or(|old_spec| old_spec.drill.every != spec.drill.every) {
            pair_failover.next_drill = spec.drill.first_after(journal.attribution.at);
        }
        if old_spec.is_none_or(|old_spec| old_spec.mode != spec.mode) {
            pair_failover.active = match spec.mode {
                Mode::SingleActive if may_be_in_use => {
                    ActiveCluster::closed(spec, journal.revision, false)
                }
                _ => ActiveCluster::default(),
            };
            // The sites may be on different clusters now, but from here on they must move together.
            for site_failover in
                pair_failover.sites.values_mut().filter(|_| spec.mode == Mode::SingleActive)
            {
                (
                    site_failover.target,
                    site_failover.switch,
                    site_failover.stable,
                    site_failover.failures,
                ) = (None, None, None, 0);
            }
        }
    }

    /// Forgets a pair or a site that is about to be removed from `fleet`.
    pub(crate) fn remove(
        &mut self,
        fleet: &Fleet,
        kind: ObjectKind,
        name: &str,
        journal: &mut Journal,
    ) {
        match (kind, fleet.pairs().get(name)) {
            (ObjectKind::Pair, Some(pair)) => {
                self.end_drill(&pair.spec, "the pair was removed", journal);
                self.pairs.remove(name);
            }
            (ObjectKind::Site, _) => {
                self.pairs.values_mut().for_each(|pair| _ = pair.sites.remove(name))
            }
            _ => {}
        }
    }

    /// Raises the revision of a pair's directions for every site, so that edges are sent them again.
    pub(crate) fn touch_directions(&mut self, pair: &PairName, revision: Revision) {
        self.pair_mut(pair)
            .sites
            .values_mut()
            .for_each(|site_failover| site_failover.revision = revision);
    }

    /// Aborts every drill, and pauses every single-active pair until an operator has fenced the old side.
    pub(crate) fn begin_epoch(&mut self, fleet: &Fleet, journal: &mut Journal) {
        for (pair, pair_failover, _) in self.pairs_mut(fleet) {
            pair_failover.abort_drill(&pair.spec, "a new epoch has begun".to_owned(), journal);
        }
        self.pause_single_active_pairs(fleet, journal.revision);
    }

    /// Prepares a backup's failover state to be restored with `fleet`.
    pub(crate) fn prepare_restore(&mut self, fleet: &Fleet, journal: &Journal) {
        for (pair, pair_failover, _) in self.pairs_mut(fleet) {
            (pair_failover.drill, pair_failover.next_drill) =
                (None, pair.spec.drill.first_after(journal.attribution.at));
            pair_failover
                .sites
                .values_mut()
                .for_each(|site_failover| site_failover.revision = journal.revision);
        }
    }
}
