//! Applies an operator's switch or freeze, and checks that maintenance is safe.

use super::Failover;
use super::pair_view::{Candidate, Fitness};
use super::site::ManualSwitch;
use crate::base::{ClusterName, PairName, Refusal, SiteName, list, short_list};
use crate::fleet::{Cluster, Fleet, Pair};
use crate::history::{EventKind, Journal, Subject};
use crate::spec::Mode;

const USE_FORCE: &str = "use --force to do it anyway";

/// Whether an operator's command may move publishers from `from` to `to`.
fn is_usable(to: &Candidate<'_>, from: Option<&Candidate<'_>>) -> bool {
    match to.fitness {
        Fitness::Good | Fitness::Unknown => true,
        Fitness::Partitioned => from.is_none_or(|from| from.fitness <= Fitness::Partitioned),
        Fitness::Bad | Fitness::InMaintenance => false,
    }
}

/// Refuses to move publishers from a healthy cluster to one that is not ready.
fn check_ready(
    pair: &Pair,
    to: &Candidate<'_>,
    from: Option<&Candidate<'_>>,
) -> Result<(), Refusal> {
    let is_planned =
        from.is_some_and(|from| from.fitness == Fitness::Good && from.name() != to.name());
    match pair.readiness.blocking_finding(to.name()).filter(|_| is_planned) {
        Some(finding) => {
            Err(Refusal::Unsafe(format!("{} is not ready: {finding}; {USE_FORCE}", to.name())))
        }
        None => Ok(()),
    }
}

impl Failover {
    pub(crate) fn switch(
        &mut self,
        fleet: &Fleet,
        command: &SwitchCommand,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let pair = fleet.pair(&command.pair)?;
        let sites: Vec<&SiteName> = match &command.site {
            Some(_) if pair.spec.mode == Mode::SingleActive => {
                return Err(Refusal::Unsafe(format!(
                    "{} is single-active, so its sites move together",
                    command.pair
                )));
            }
            Some(site) => vec![fleet.traffic_site(site.as_str())?],
            None => self.for_pair(pair).sites.keys().collect(),
        };
        let mut moves = Vec::new();
        for site in sites {
            moves.push((site.clone(), self.plan_switch(fleet, pair, site, command)?));
        }

        let switchover =
            self.pairs.get_mut(&command.pair).and_then(|pair| pair.active.switchover.as_mut());
        if let Some(switchover) =
            switchover.filter(|switchover| switchover.needs_operator && command.old_side_fenced)
        {
            // A lease may have been granted just before the old side was stopped.
            (switchover.needs_operator, switchover.since) = (false, journal.revision);
            journal.record_with_note(
                EventKind::Switch,
                Subject::pair(&command.pair, None),
                format!("recorded that the old side of {} is fenced", command.pair),
            );
        }
        let mut changed = false;
        for (site, (target, forced)) in moves {
            let Some(site_failover) =
                self.pairs.get_mut(&command.pair).and_then(|pair| pair.sites.get_mut(&site))
            else {
                continue;
            };
            let chosen = site_failover.switch.as_ref().map(|switch| (&switch.to, switch.is_forced));
            if chosen == command.to.as_ref().map(|to| (to, forced))
                && site_failover.target == target
            {
                continue;
            }
            site_failover.switch = command.to.clone().map(|to| ManualSwitch {
                to,
                is_forced: forced,
                attribution: journal.attribution.clone(),
            });
            site_failover.target = target;
            // An operator's decision overrides the count of flaps.
            site_failover.failures = 0;
            changed = true;
        }
        if changed {
            let scope = command.site.as_ref().map(|site| format!(" in {site}")).unwrap_or_default();
            let to = command.to.as_ref().map_or("automatic", ClusterName::as_str);
            let forced = if command.force { ", with force" } else { "" };
            let message = format!("switched {}{scope} to {to}{forced}", command.pair);
            journal.record_with_note(
                EventKind::Switch,
                Subject::pair(&command.pair, command.site.as_ref()),
                message,
            );
        }
        Ok(())
    }

    /// Returns the cluster on which `command` puts one site's publishers, and whether that goes
    /// against the verdict.
    fn plan_switch(
        &self,
        fleet: &Fleet,
        pair: &Pair,
        site: &SiteName,
        command: &SwitchCommand,
    ) -> Result<(Option<ClusterName>, bool), Refusal> {
        let view = self.view(fleet, pair, site);
        let current = self
            .for_pair(pair)
            .sites
            .get(site)
            .and_then(|site_failover| view.target(site_failover));
        let Some(to) = &command.to else {
            // Publishers go to the site's own cluster now if it is healthy, and otherwise return
            // later.
            let home = view.candidates.first().filter(|home| home.fitness == Fitness::Good);
            if let Some(home) = home.filter(|_| !command.force) {
                check_ready(pair, home, current)?;
            }
            return Ok((home.or(current).map(|candidate| candidate.name().clone()), false));
        };
        let candidate = view.candidate(to).ok_or_else(|| {
            let names = list(view.candidates.iter().map(Candidate::name));
            Refusal::NotFound(format!(
                "{} cannot be switched to {to}; it can publish to {names}",
                command.pair
            ))
        })?;
        if candidate.fitness == Fitness::InMaintenance {
            return Err(Refusal::Unsafe(format!(
                "{}; end the maintenance first",
                candidate.describe()
            )));
        }
        if !command.force && !is_usable(candidate, current) {
            return Err(Refusal::Unsafe(format!(
                "as {site} sees it, {}; {USE_FORCE}",
                candidate.describe()
            )));
        }
        if !command.force {
            check_ready(pair, candidate, current)?;
        }
        Ok((Some(to.clone()), command.force && candidate.fitness <= Fitness::Partitioned))
    }

    /// Refuses maintenance that would leave a site with no usable cluster, or with one that is not
    /// ready. `after` is the cluster as the maintenance would leave it.
    pub(crate) fn check_usable_cluster_remains(
        &self,
        fleet: &Fleet,
        after: &Cluster,
    ) -> Result<(), Refusal> {
        let Some(pair) = fleet.pair_of(&after.spec.name) else { return Ok(()) };
        for (site, site_failover) in &self.for_pair(pair).sites {
            let view = self.view(fleet, pair, site);
            let changed = Candidate::in_pair(after, &pair.spec, site);
            let candidates: Vec<&Candidate<'_>> = view
                .candidates
                .iter()
                .map(
                    |candidate| {
                        if candidate.name() == changed.name() { &changed } else { candidate }
                    },
                )
                .collect();
            if !candidates.iter().any(|candidate| is_usable(candidate, view.target(site_failover)))
            {
                let (name, conditions) = (
                    &pair.spec.name,
                    list(candidates.iter().map(|candidate| candidate.describe())),
                );
                let message = format!(
                    "that would leave {name} with no usable cluster for {site} ({conditions}); {USE_FORCE}"
                );
                return Err(Refusal::Unsafe(message));
            }
            let vacated = view
                .target(site_failover)
                .filter(|from| from.name() == changed.name() && changed.fitness < Fitness::Unknown);
            if let Some(to) = vacated.and_then(|from| view.other(from)) {
                check_ready(pair, to, vacated)?;
            }
        }
        Ok(())
    }

    /// Returns the pairs that have a freeze of their own.
    pub(crate) fn frozen_pairs(&self) -> Vec<&PairName> {
        self.pairs.iter().filter(|(_, it)| it.freeze.is_some()).map(|(name, _)| name).collect()
    }

    pub(crate) fn set_freeze(
        &mut self,
        fleet: &Fleet,
        command: &FreezeCommand,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        // The first release left each pair's own freeze in place.
        if command.pair.is_none() && !command.frozen && fleet.is_upgraded() {
            for (name, _) in
                self.pairs.iter_mut().filter_map(|(name, it)| Some((name, it.freeze.take()?)))
            {
                journal.record_with_note(
                    EventKind::Freeze,
                    Subject::pair(name, None),
                    format!("resumed automation for {name}"),
                );
            }
        }
        let still = match &command.pair {
            _ if command.frozen => String::new(),
            Some(_) if self.freeze.is_some() => {
                ", but it stays frozen until you resume every pair".to_owned()
            }
            None if !self.frozen_pairs().is_empty() => {
                format!(" but {}", short_list(&self.frozen_pairs()))
            }
            _ => String::new(),
        };
        let (freeze, subject, scope) = match &command.pair {
            None => (&mut self.freeze, Subject::default(), "every pair"),
            Some(name) => {
                let pair =
                    self.pairs.get_mut(name).ok_or_else(|| Refusal::missing("pair", name))?;
                if !command.frozen && pair.freeze.is_none() && self.freeze.is_some() {
                    return Err(Refusal::Unsafe(
                        "automation was frozen for all pairs together; resume it for every pair"
                            .into(),
                    ));
                }
                (&mut pair.freeze, Subject::pair(name, None), name.as_str())
            }
        };
        if freeze.is_some() != command.frozen {
            *freeze = command.frozen.then(|| journal.attribution.clone());
            let verb = if command.frozen { "froze" } else { "resumed" };
            journal.record_with_note(
                EventKind::Freeze,
                subject,
                format!("{verb} automation for {scope}{still}"),
            );
        }
        Ok(())
    }
}

/// A command that switches a pair's publishers by hand.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SwitchCommand {
    /// The pair.
    pub pair: PairName,
    /// The site whose publishers move, or `None` for every site.
    pub site: Option<SiteName>,
    /// The cluster to switch to, or `None` for each site's own cluster.
    pub to: Option<ClusterName>,
    /// Whether to switch even if that cluster is known to be worse, or is not ready.
    pub force: bool,
    /// Whether the operator confirms that nothing from an earlier epoch can still publish.
    pub old_side_fenced: bool,
}

/// A command that stops or resumes automatic moves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FreezeCommand {
    /// The pair, or `None` for every pair.
    pub pair: Option<PairName>,
    /// `true` freezes automation, and `false` resumes it.
    pub frozen: bool,
}
