//! What operators can order: a switch, maintenance, a freeze.

use crate::command::{FreezeOrder, MaintenanceOrder, Refusal, SwitchOrder};
use crate::event::{EventKind, Journal, Subject};
use crate::failover::{Fitness, Outlook, Side, Switch};
use crate::fleet::Mode;
use crate::names::{ClusterName, SiteName};
use crate::state::{Cluster, Pair, State};
use crate::words::list;

const USE_FORCE: &str = "use --force to do it anyway";

/// Whether an order may put publishers on `to`, when they are on `from`.
fn is_usable(to: &Side<'_>, from: Option<&Side<'_>>) -> bool {
    match to.fitness {
        Fitness::Good | Fitness::Unknown => true,
        Fitness::Split => from.is_none_or(|from| from.fitness <= Fitness::Split),
        Fitness::Bad | Fitness::Closed => false,
    }
}

/// Publishers leave a cluster that is well only for one that is ready.
fn check_ready(pair: &Pair, to: &Side<'_>, from: Option<&Side<'_>>) -> Result<(), Refusal> {
    let planned =
        from.is_some_and(|from| from.fitness == Fitness::Good && from.name() != to.name());
    match pair.readiness.against(to.name()).filter(|_| planned) {
        Some(finding) => {
            Err(Refusal::Unsafe(format!("{} is not ready: {finding}; {USE_FORCE}", to.name())))
        }
        None => Ok(()),
    }
}

impl State {
    pub(crate) fn switch(
        &mut self,
        order: &SwitchOrder,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let pair =
            self.pairs.get(&order.pair).ok_or_else(|| Refusal::missing("pair", &order.pair))?;
        let sites: Vec<&SiteName> = match &order.site {
            Some(_) if pair.spec.mode == Mode::SingleActive => {
                return Err(Refusal::Unsafe(format!(
                    "{} is single-active, so its sites move together",
                    order.pair
                )));
            }
            Some(site) => vec![self.traffic_site(site.as_str())?],
            None => pair.steering.keys().collect(),
        };
        let mut moves = Vec::new();
        for site in sites {
            moves.push((site.clone(), self.plan_switch(pair, site, order)?));
        }

        let closing = self.pairs.get_mut(&order.pair).and_then(|pair| pair.gate.closing.as_mut());
        if let Some(closing) =
            closing.filter(|closing| closing.needs_operator && order.old_side_fenced)
        {
            // A lease may have been granted just before the old side was stopped.
            (closing.needs_operator, closing.since) = (false, journal.revision);
            journal.record_order(
                EventKind::Switch,
                Subject::pair(&order.pair, None),
                format!("recorded that the old side of {} is fenced", order.pair),
            );
        }
        let mut changed = false;
        for (site, (target, forced)) in moves {
            let Some(steering) =
                self.pairs.get_mut(&order.pair).and_then(|pair| pair.steering.get_mut(&site))
            else {
                continue;
            };
            let chosen = steering.switch.as_ref().map(|switch| (&switch.to, switch.forced));
            if chosen == order.to.as_ref().map(|to| (to, forced)) && steering.target == target {
                continue;
            }
            steering.switch =
                order.to.clone().map(|to| Switch { to, forced, order: journal.order.clone() });
            steering.target = target;
            // An operator's word outweighs the count of flaps.
            steering.failures = 0;
            changed = true;
        }
        if changed {
            let scope = order.site.as_ref().map(|site| format!(" in {site}")).unwrap_or_default();
            let to = order.to.as_ref().map_or("each site's own cluster", ClusterName::as_str);
            let forced = if order.force { ", with force" } else { "" };
            let message = format!("switched {}{scope} to {to}{forced}", order.pair);
            journal.record_order(
                EventKind::Switch,
                Subject::pair(&order.pair, order.site.as_ref()),
                message,
            );
        }
        Ok(())
    }

    /// Where the order puts one site's publishers, and whether that is against the verdict.
    fn plan_switch(
        &self,
        pair: &Pair,
        site: &SiteName,
        order: &SwitchOrder,
    ) -> Result<(Option<ClusterName>, bool), Refusal> {
        let outlook = Outlook::of(self, pair, site);
        let current = pair.steering.get(site).and_then(|steering| outlook.target(steering));
        let Some(to) = &order.to else {
            // Publishers go home now if they can, or else later.
            let home = outlook.sides.first().filter(|home| home.fitness == Fitness::Good);
            if let Some(home) = home.filter(|_| !order.force) {
                check_ready(pair, home, current)?;
            }
            return Ok((home.or(current).map(|side| side.name().clone()), false));
        };
        let side = outlook.candidate(to).ok_or_else(|| {
            let names = list(outlook.sides.iter().map(Side::name));
            Refusal::NotFound(format!(
                "{} cannot be switched to {to}; it can publish to {names}",
                order.pair
            ))
        })?;
        if side.fitness == Fitness::Closed {
            return Err(Refusal::Unsafe(format!("{}; end that first", side.condition())));
        }
        if !order.force && !is_usable(side, current) {
            return Err(Refusal::Unsafe(format!(
                "as {site} sees it, {}; {USE_FORCE}",
                side.condition()
            )));
        }
        if !order.force {
            check_ready(pair, side, current)?;
        }
        Ok((Some(to.clone()), order.force && side.fitness <= Fitness::Split))
    }

    pub(crate) fn set_maintenance(
        &mut self,
        order: &MaintenanceOrder,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let before = self.cluster(order.cluster.as_str())?;
        let mut after = before.clone();
        let (what, was_on) = match &order.broker {
            None => {
                after.maintenance = order.on.then(|| journal.order.clone());
                (format!("cluster {}", order.cluster), before.maintenance.is_some())
            }
            Some(broker) => {
                let names = || before.brokers();
                if !names().any(|name| name == broker) {
                    let message = format!(
                        "{} has no broker {:?}; it has {}",
                        order.cluster,
                        broker.as_str(),
                        list(names())
                    );
                    return Err(Refusal::NotFound(message));
                }
                let old = after.broker_maintenance.remove(broker);
                after
                    .broker_maintenance
                    .extend(order.on.then(|| (broker.clone(), journal.order.clone())));
                (format!("broker {broker} of {}", order.cluster), old.is_some())
            }
        };
        if was_on == order.on {
            return Ok(());
        }
        if order.on && !order.force {
            self.check_leaves_a_cluster(&after)?;
        }
        self.clusters.insert(order.cluster.clone(), after);
        let verb = if order.on { "started" } else { "ended" };
        let forced = if order.on && order.force { ", with force" } else { "" };
        let message = format!("{verb} maintenance of {what}{forced}");
        journal.record_order(EventKind::Maintenance, self.about(&order.cluster, None), message);
        Ok(())
    }

    fn check_leaves_a_cluster(&self, after: &Cluster) -> Result<(), Refusal> {
        let Some(pair) = self.pair_of(&after.spec.name) else { return Ok(()) };
        for (site, steering) in &pair.steering {
            let outlook = Outlook::of(self, pair, site);
            let changed = Side::in_pair(after, &pair.spec, site);
            let sides: Vec<&Side<'_>> = outlook
                .sides
                .iter()
                .map(|side| if side.name() == changed.name() { &changed } else { side })
                .collect();
            if !sides.iter().any(|side| is_usable(side, outlook.target(steering))) {
                let (name, conditions) =
                    (&pair.spec.name, list(sides.iter().map(|side| side.condition())));
                let message = format!(
                    "that would leave {name} with no usable cluster for {site} ({conditions}); {USE_FORCE}"
                );
                return Err(Refusal::Unsafe(message));
            }
            let left = outlook
                .target(steering)
                .filter(|from| from.name() == changed.name() && changed.fitness < Fitness::Unknown);
            if let Some(to) = left.and_then(|from| outlook.other(from)) {
                check_ready(pair, to, left)?;
            }
        }
        Ok(())
    }

    pub(crate) fn set_freeze(
        &mut self,
        order: &FreezeOrder,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let (freeze, subject, scope) = match &order.pair {
            None => (&mut self.freeze, Subject::default(), "every pair"),
            Some(name) => {
                let pair =
                    self.pairs.get_mut(name).ok_or_else(|| Refusal::missing("pair", name))?;
                if !order.on && pair.freeze.is_none() && self.freeze.is_some() {
                    return Err(Refusal::Unsafe(
                        "every pair is frozen at once; unfreeze without naming a pair".into(),
                    ));
                }
                (&mut pair.freeze, Subject::pair(name, None), name.as_str())
            }
        };
        if freeze.is_some() != order.on {
            *freeze = order.on.then(|| journal.order.clone());
            let verb = if order.on { "froze" } else { "resumed" };
            journal.record_order(
                EventKind::Freeze,
                subject,
                format!("{verb} automation for {scope}"),
            );
        }
        Ok(())
    }
}
