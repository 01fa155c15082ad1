//! Moves publishers after the state has changed.

use super::reason::Reason;
use super::{Fitness, Outlook, Side, Stable, Steering};
use crate::command::Return;
use crate::directions::Heading;
use crate::event::{EventKind, Journal, Subject};
use crate::fleet::Mode;
use crate::gate::Gate;
use crate::names::{ClusterName, SiteName};
use crate::readiness::Readiness;
use crate::state::State;

impl State {
    /// Brings every pair's steering in line with the verdicts and orders.
    pub(crate) fn steer(&mut self, journal: &mut Journal) {
        let is_upgraded = self.is_upgraded();
        let sites: Vec<SiteName> = self.traffic_sites().map(|(site, _)| site.clone()).collect();
        for pair in self.pairs.values_mut() {
            let frozen = self.freeze.is_some() || pair.freeze.is_some();
            let single = pair.spec.mode == Mode::SingleActive;
            // A new site joins a single-active pair where the others are.
            let start = pair.steering.values().next().filter(|_| single).map(|other| Steering {
                revision: 0,
                heading: Heading::default(),
                ..other.clone()
            });
            for site in &sites {
                let readiness = is_upgraded.then_some(&pair.readiness);
                let outlook = Outlook::new(&pair.spec, readiness, site, frozen, &self.clusters);
                let steering = pair
                    .steering
                    .entry(site.clone())
                    .or_insert_with(|| start.clone().unwrap_or_default());
                steering.track_health(&outlook, journal);
                steering.target = steering.choose(&outlook);
            }
        }
        self.abort_unsafe_drills(journal);
        for pair in self.pairs.values_mut() {
            let frozen = self.freeze.is_some() || pair.freeze.is_some();
            for (site, steering) in &mut pair.steering {
                let readiness = is_upgraded.then_some(&pair.readiness);
                let outlook = Outlook::new(&pair.spec, readiness, site, frozen, &self.clusters);
                let diversion = pair.drill.as_ref().and_then(|drill| drill.diversion(site));
                if pair.spec.mode == Mode::SingleActive && Some(site) == sites.first() {
                    let wanted = diversion.or(steering.target.as_ref());
                    pair.gate.follow(wanted, &self.clusters, journal.revision);
                }
                let (heading, is_hold) =
                    steering.head(&outlook, &pair.gate, &pair.readiness, diversion);
                steering.announce(&outlook, heading, is_hold, journal);
            }
        }
    }

    /// Works out what is derived and not stored, after the rest has been loaded from a snapshot.
    pub fn rebuild(&mut self) {
        self.rebuild_index();
        let is_upgraded = self.is_upgraded();
        for pair in self.pairs.values_mut() {
            let frozen = self.freeze.is_some() || pair.freeze.is_some();
            for (site, steering) in &mut pair.steering {
                let readiness = is_upgraded.then_some(&pair.readiness);
                let outlook = Outlook::new(&pair.spec, readiness, site, frozen, &self.clusters);
                let diversion = pair.drill.as_ref().and_then(|drill| drill.diversion(site));
                (steering.heading, _) =
                    steering.head(&outlook, &pair.gate, &pair.readiness, diversion);
            }
        }
    }

    pub(crate) fn come_back(&mut self, due: &Return, journal: &mut Journal) {
        let Some(pair) = self.pairs.get(&due.pair) else { return };
        let waiting = self.awaited_return(pair, &due.site);
        let Some((stable, period)) =
            waiting.filter(|(stable, _)| stable.revision == due.stable_since)
        else {
            return;
        };
        let (cluster, period) = (stable.cluster.clone(), humantime::format_duration(period));
        let message = format!("{cluster} has been stable for {period}, as {} sees it", due.site);
        let subject =
            Subject { cluster: Some(cluster.clone()), ..Subject::pair(&due.pair, Some(&due.site)) };
        journal.record(EventKind::Verdict, subject, message);
        if let Some(pair) = self.pairs.get_mut(&due.pair) {
            let together = pair.spec.mode == Mode::SingleActive;
            for (_, steering) in
                pair.steering.iter_mut().filter(|(site, _)| together || **site == due.site)
            {
                steering.target = Some(cluster.clone());
            }
        }
    }
}

impl Steering {
    /// Follows the preferred cluster's runs of good health, and counts its flaps.
    fn track_health(&mut self, outlook: &Outlook<'_>, journal: &Journal) {
        self.switch.take_if(|switch| outlook.candidate(&switch.to).is_none());
        let Some(preferred) = outlook.preferred(self) else { return };
        if self.stable.take_if(|stable| stable.cluster != *preferred.name()).is_some() {
            self.failures = 0;
        }
        if preferred.fitness == Fitness::Good {
            let (revision, at) = (journal.revision, journal.order.at);
            self.stable.get_or_insert_with(|| Stable {
                cluster: preferred.name().clone(),
                revision,
                at,
            });
            if let Some(switch) = &mut self.switch {
                switch.forced = false;
            }
        } else if let Some(stable) = self.stable.take() {
            self.forgive(journal.order.at.since(stable.at), outlook.spec.failback);
            if matches!(preferred.fitness, Fitness::Bad | Fitness::Split) && !preferred.is_unfilled
            {
                self.failures = self.failures.saturating_add(1);
            }
        }
    }

    fn choose(&self, outlook: &Outlook<'_>) -> Option<ClusterName> {
        let (current, held) = match outlook.target(self) {
            Some(target) => {
                let forced = self
                    .switch
                    .as_ref()
                    .is_some_and(|switch| switch.forced && switch.to == *target.name());
                // Maintenance is an operator's order, so it moves even what is frozen or forced.
                (target, (outlook.frozen || forced) && target.fitness != Fitness::Closed)
            }
            None => (outlook.preferred(self)?, false),
        };
        let better =
            outlook.other(current).filter(|other| !held && current.should_leave_for(other));
        let chosen = better.unwrap_or(current);
        (chosen.fitness != Fitness::Closed).then(|| chosen.name().clone())
    }

    /// What edges are told, and whether that is a decision not to move.
    fn head(
        &self,
        outlook: &Outlook<'_>,
        gate: &Gate,
        readiness: &Readiness,
        diversion: Option<&ClusterName>,
    ) -> (Heading, bool) {
        let (publish, reason) = match diversion.and_then(|cluster| outlook.candidate(cluster)) {
            Some(side) => (Some(side), Reason::Drilled(*side)),
            None => (outlook.target(self), Reason::of(outlook, self)),
        };
        // A failover goes ahead whatever its cluster lacks, and a return does not. Both say so.
        let home = outlook.sides.first().map(Side::name);
        let away = publish.map(Side::name).filter(|cluster| Some(*cluster) != home);
        let doubts =
            reason.awaited().into_iter().chain(away).filter_map(|cluster| readiness.doubt(cluster));
        let text = doubts.fold(reason.to_string(), |text, doubt| format!("{text}; {doubt}"));
        (Heading::new(outlook, publish, gate, text), reason.is_hold())
    }

    /// Updates what edges are told, and records a move or a decision not to move.
    fn announce(
        &mut self,
        outlook: &Outlook<'_>,
        heading: Heading,
        is_hold: bool,
        journal: &mut Journal,
    ) {
        if heading == self.heading {
            return;
        }
        let before = std::mem::replace(&mut self.heading, heading);
        let is_new = std::mem::replace(&mut self.revision, journal.revision) == 0;
        journal.changed = true;

        let (site, pair) = (outlook.site, &outlook.spec.name);
        let from = before.publish.map(|target| target.cluster);
        let (to, reason) = (
            self.heading.publish.as_ref().map(|target| target.cluster.clone()),
            &self.heading.reason,
        );
        let (kind, what) = match (&from, &to) {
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
        journal.record(kind, subject, format!("publishers of {pair} in {site} {what}: {reason}"));
    }
}
