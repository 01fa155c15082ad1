//! Times the stable periods that come before a return.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::base::{PairName, Revision, SiteName, Tick};
use crate::failover::Return;
use crate::fleet::Pair;
use crate::state::State;

/// Remembers when this node first saw each stable period, on its own clock. Every node keeps these
/// timers, so a change of leader neither restarts a period nor shortens it.
#[derive(Debug, Default)]
pub struct ReturnTimers {
    first_seen: BTreeMap<(PairName, SiteName), (Revision, Tick)>,
}

impl ReturnTimers {
    /// Updates the timers from `state`, and returns the `Return` commands whose stable period is
    /// over.
    pub fn due(&mut self, state: &State, now: Tick) -> Vec<Return> {
        let before = std::mem::take(&mut self.first_seen);
        let mut due = Vec::new();
        for pair in state.fleet().pairs().values() {
            for (site, site_failover) in &state.failover().for_pair(pair).sites {
                let Some(stable) = &site_failover.stable else { continue };
                let key = (pair.spec.name.clone(), site.clone());
                let known = before.get(&key).filter(|(revision, _)| *revision == stable.revision);
                self.first_seen.insert(key, known.copied().unwrap_or((stable.revision, now)));
                if self.remaining(state, pair, site, now) == Some(Duration::ZERO) {
                    due.push(Return {
                        pair: pair.spec.name.clone(),
                        site: site.clone(),
                        stable_since: stable.revision,
                    });
                }
            }
        }
        due
    }

    /// Returns how long the publishers of `site` must still wait, if they are waiting to return.
    pub(crate) fn remaining(
        &self,
        state: &State,
        pair: &Pair,
        site: &SiteName,
        now: Tick,
    ) -> Option<Duration> {
        let (stable, period) = state.failover().awaited_return(pair, site)?;
        let seen = self.first_seen.get(&(pair.spec.name.clone(), site.clone()));
        let since = seen
            .filter(|(revision, _)| *revision == stable.revision)
            .map_or(now, |(_, since)| *since);
        Some(period.saturating_sub(now.saturating_sub(since)))
    }
}
