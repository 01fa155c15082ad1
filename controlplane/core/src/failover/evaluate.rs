//! Moves publishers after the state has changed.

use super::Failover;
use super::pair_directions::PairDirections;
use super::pair_view::{Candidate, Fitness, PairView};
use super::reason::Reason;
use super::single_active::ActiveCluster;
use super::site::{SiteFailover, StablePeriod};
use crate::base::{ClusterName, SiteName};
use crate::fleet::{Fleet, Readiness};
use crate::history::{EventKind, Journal, Subject};
use crate::spec::Mode;

impl Failover {
    /// Decides again where each site's publishers go, from the verdicts and the operators'
    /// commands. It runs at the end of each log entry that may move traffic.
    pub(crate) fn evaluate(&mut self, fleet: &Fleet, journal: &mut Journal) {
        let sites: Vec<&SiteName> = fleet.traffic_sites().map(|(site, _)| site).collect();
        for (pair, pair_failover, is_frozen) in self.pairs_mut(fleet) {
            let is_single_active = pair.spec.mode == Mode::SingleActive;
            // In a single-active pair, a new site starts on the same cluster as the other sites.
            let initial =
                pair_failover.sites.values().next().filter(|_| is_single_active).map(|other| {
                    SiteFailover {
                        revision: 0,
                        directions: PairDirections::default(),
                        ..other.clone()
                    }
                });
            for &site in &sites {
                let view = PairView::new(fleet, pair, site, is_frozen);
                let site_failover = pair_failover
                    .sites
                    .entry(site.clone())
                    .or_insert_with(|| initial.clone().unwrap_or_default());
                site_failover.track_health(&view, journal);
                site_failover.target = site_failover.choose_target(&view);
            }
        }
        self.abort_unsafe_drills(fleet, journal);
        for (pair, pair_failover, is_frozen) in self.pairs_mut(fleet) {
            for (site, site_failover) in &mut pair_failover.sites {
                let view = PairView::new(fleet, pair, site, is_frozen);
                let diversion =
                    pair_failover.drill.as_ref().and_then(|drill| drill.diversion(site));
                if pair.spec.mode == Mode::SingleActive && Some(&site) == sites.first() {
                    let wanted = diversion.or(site_failover.target.as_ref());
                    pair_failover.active.move_towards(wanted, fleet.clusters(), journal.revision);
                }
                let (directions, is_hold) = site_failover.compute_directions(
                    &view,
                    &pair_failover.active,
                    &pair.readiness,
                    diversion,
                );
                site_failover.update_directions(&view, directions, is_hold, journal);
            }
        }
    }

    /// Recomputes each site's directions, which a snapshot does not store.
    pub(crate) fn rebuild_directions(&mut self, fleet: &Fleet) {
        for (pair, pair_failover, is_frozen) in self.pairs_mut(fleet) {
            for (site, site_failover) in &mut pair_failover.sites {
                let view = PairView::new(fleet, pair, site, is_frozen);
                let diversion =
                    pair_failover.drill.as_ref().and_then(|drill| drill.diversion(site));
                (site_failover.directions, _) = site_failover.compute_directions(
                    &view,
                    &pair_failover.active,
                    &pair.readiness,
                    diversion,
                );
            }
        }
    }
}

impl SiteFailover {
    /// Starts or ends the preferred cluster's stable period, and counts how often the cluster
    /// flaps.
    fn track_health(&mut self, view: &PairView<'_>, journal: &Journal) {
        self.switch.take_if(|switch| view.candidate(&switch.to).is_none());
        let Some(preferred) = view.preferred(self) else { return };
        if self.stable.take_if(|stable| stable.cluster != *preferred.name()).is_some() {
            self.failures = 0;
        }
        if preferred.fitness == Fitness::Good {
            let (revision, at) = (journal.revision, journal.attribution.at);
            self.stable.get_or_insert_with(|| StablePeriod {
                cluster: preferred.name().clone(),
                revision,
                at,
            });
            if let Some(switch) = &mut self.switch {
                switch.is_forced = false;
            }
        } else if let Some(stable) = self.stable.take() {
            self.reset_failures_if_stable(
                journal.attribution.at.since(stable.at),
                view.spec.failback,
            );
            if matches!(preferred.fitness, Fitness::Bad | Fitness::Partitioned)
                && !preferred.is_unfilled
            {
                self.failures = self.failures.saturating_add(1);
            }
        }
    }

    /// Returns the cluster that the site's publishers should use now, or `None` to pause them.
    fn choose_target(&self, view: &PairView<'_>) -> Option<ClusterName> {
        let (current, is_held) = match view.target(self) {
            Some(target) => {
                let is_forced = self
                    .switch
                    .as_ref()
                    .is_some_and(|switch| switch.is_forced && switch.to == *target.name());
                // An operator asked for the maintenance, so it overrides a freeze or a forced
                // switch.
                (target, (view.is_frozen || is_forced) && target.fitness != Fitness::InMaintenance)
            }
            None => (view.preferred(self)?, false),
        };
        let better =
            view.other(current).filter(|other| !is_held && current.should_leave_for(other));
        let chosen = better.unwrap_or(current);
        (chosen.fitness != Fitness::InMaintenance).then(|| chosen.name().clone())
    }

    /// Returns the site's directions, and whether they are a decision not to move.
    fn compute_directions(
        &self,
        view: &PairView<'_>,
        active: &ActiveCluster,
        readiness: &Readiness,
        diversion: Option<&ClusterName>,
    ) -> (PairDirections, bool) {
        let (publish, reason) = match diversion.and_then(|cluster| view.candidate(cluster)) {
            Some(candidate) => (Some(candidate), Reason::Drilled(*candidate)),
            None => (view.target(self), Reason::of(view, self)),
        };
        // A failover goes ahead even if the new cluster lacks topology, but a return waits. In both
        // cases the reason says what is lacking.
        let home = view.candidates.first().map(Candidate::name);
        let away = publish.map(Candidate::name).filter(|cluster| Some(*cluster) != home);
        let warnings = reason
            .awaited_cluster()
            .into_iter()
            .chain(away)
            .filter_map(|cluster| readiness.message_loss_risk(cluster));
        let text = warnings.fold(reason.to_string(), |text, warning| format!("{text}; {warning}"));
        (PairDirections::new(view, publish, active, text), reason.is_hold())
    }

    /// Stores the new directions, and records a move, or a decision not to move, in the history.
    fn update_directions(
        &mut self,
        view: &PairView<'_>,
        directions: PairDirections,
        is_hold: bool,
        journal: &mut Journal,
    ) {
        if directions == self.directions {
            return;
        }
        let before = std::mem::replace(&mut self.directions, directions);
        let is_new = std::mem::replace(&mut self.revision, journal.revision) == 0;
        journal.has_changed = true;

        let (site, pair) = (view.site, &view.spec.name);
        let from = before.publish.map(|target| target.cluster);
        let (to, reason) = (
            self.directions.publish.as_ref().map(|target| target.cluster.clone()),
            &self.directions.reason,
        );
        let (kind, change) = match (&from, &to) {
            _ if is_new => return,
            (Some(from), Some(to)) if from != to => {
                (EventKind::Moved, format!("moved from {from} to {to}"))
            }
            (Some(from), None) => (EventKind::Moved, format!("left {from} and are paused")),
            (None, Some(to)) => (EventKind::Moved, format!("resumed on {to}")),
            (_, Some(on)) if is_hold && before.reason != *reason => {
                (EventKind::Held, format!("stay on {on}"))
            }
            _ => return,
        };
        let subject = Subject { cluster: to.or(from), ..Subject::pair(pair, Some(site)) };
        journal.record(kind, subject, format!("publishers of {pair} in {site} {change}: {reason}"));
    }
}
