//! Times the stable periods that come before a return.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::command::Return;
use crate::failover::Stable;
use crate::names::{PairName, SiteName};
use crate::state::{Pair, State};
use crate::time::{Revision, Tick};

impl State {
    /// The run of good health that `site` is waiting on, and how long it must last.
    pub(crate) fn awaited_return<'a>(
        &self,
        pair: &'a Pair,
        site: &SiteName,
    ) -> Option<(&'a Stable, Duration)> {
        let steering =
            pair.steering.get(site).filter(|_| self.freeze.is_none() && pair.freeze.is_none())?;
        let stable = steering
            .stable
            .as_ref()
            .filter(|stable| steering.target.as_ref() != Some(&stable.cluster))
            .filter(|stable| pair.readiness.admits_return(&stable.cluster))?;
        Some((stable, steering.stable_period(pair.spec.failback)?))
    }
}

/// When this node first saw each run of good health, on its own clock. Every node keeps one, so
/// a change of leader neither restarts a period nor shortens it.
#[derive(Debug, Default)]
pub struct Returns {
    seen: BTreeMap<(PairName, SiteName), (Revision, Tick)>,
}

impl Returns {
    /// Takes note of the state, and gives the returns whose period is over.
    pub fn due(&mut self, state: &State, now: Tick) -> Vec<Return> {
        let before = std::mem::take(&mut self.seen);
        let mut due = Vec::new();
        for pair in state.pairs.values() {
            for (site, steering) in &pair.steering {
                let Some(stable) = &steering.stable else { continue };
                let key = (pair.spec.name.clone(), site.clone());
                let known = before.get(&key).filter(|(revision, _)| *revision == stable.revision);
                self.seen.insert(key, known.copied().unwrap_or((stable.revision, now)));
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

    pub(crate) fn remaining(
        &self,
        state: &State,
        pair: &Pair,
        site: &SiteName,
        now: Tick,
    ) -> Option<Duration> {
        let (stable, period) = state.awaited_return(pair, site)?;
        let seen = self.seen.get(&(pair.spec.name.clone(), site.clone()));
        let since = seen
            .filter(|(revision, _)| *revision == stable.revision)
            .map_or(now, |(_, since)| *since);
        Some(period.saturating_sub(now.saturating_sub(since)))
    }
}
