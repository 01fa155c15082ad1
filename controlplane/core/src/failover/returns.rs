//! Returns publishers to their preferred cluster, once it has been stable for long enough.

use std::time::Duration;

use super::Failover;
use super::site::{Return, StablePeriod};
use crate::base::SiteName;
use crate::fleet::{Fleet, Pair};
use crate::history::{EventKind, Journal, Subject};
use crate::spec::Mode;

impl Failover {
    /// If the publishers of `site` are waiting to return, returns their preferred cluster's stable
    /// period and how long that period must last. There is no return while automation is frozen, or
    /// before the cluster's topology is checked and its recovery has ended.
    pub(crate) fn awaited_return(
        &self,
        pair: &Pair,
        site: &SiteName,
    ) -> Option<(&StablePeriod, Duration)> {
        let site_failover =
            self.for_pair(pair).sites.get(site).filter(|_| !self.is_frozen(pair))?;
        let stable = site_failover
            .stable
            .as_ref()
            .filter(|stable| site_failover.target.as_ref() != Some(&stable.cluster))
            .filter(|stable| pair.readiness.allows_return(&stable.cluster))
            .filter(|stable| {
                pair.copies.get(&stable.cluster).is_none_or(|it| it.stages.is_empty())
            })?;
        Some((stable, site_failover.required_stable_period(pair.spec.failback)?))
    }

    /// Applies a return that the leader found due, unless the cluster has failed again since.
    pub(crate) fn apply_return(&mut self, fleet: &Fleet, due: &Return, journal: &mut Journal) {
        let Some(pair) = fleet.pairs().get(&due.pair) else { return };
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
        let sites_move_together = pair.spec.mode == Mode::SingleActive;
        let sites = self.pair_mut(&due.pair).sites.iter_mut();
        for (_, site_failover) in
            sites.filter(|(site, _)| sites_move_together || **site == due.site)
        {
            site_failover.target = Some(cluster.clone());
        }
    }
}
