//! Times the pause of a single-active pair between closing one cluster and opening the other.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::base::{PairName, Revision, Tick};
use crate::failover::EndSwitchover;
use crate::state::State;

/// How long a switchover waits for the leases to expire. The margin lets an edge's clock run 10 %
/// slower than a node's.
const LEASE_WAIT: Duration = Duration::from_millis(3_300);

/// A RocketMQ cluster counts as drained only if it is found empty this long after its leases
/// expired, because the last sends take time to show in its counts.
const COUNT_LAG: Duration = Duration::from_millis(5_500);

/// The longest time that publishing to RocketMQ stays paused for the old cluster's consumers.
/// RabbitMQ needs no such pause, because an edge reads each queue on the old cluster first.
const DRAIN_LIMIT: Duration = Duration::from_secs(60);

/// Remembers when this node first saw each switchover, on its own clock. That time is never before
/// the switchover was committed.
#[derive(Debug, Default)]
pub struct SwitchoverTimers {
    first_seen: BTreeMap<PairName, (Revision, Tick)>,
}

impl SwitchoverTimers {
    /// Updates the timers from `state`, and returns the switchovers that may end. `empty_at`
    /// returns when a pair's old cluster was last checked and found empty.
    pub fn due(
        &mut self,
        state: &State,
        now: Tick,
        empty_at: impl Fn(&PairName) -> Option<Tick>,
    ) -> Vec<EndSwitchover> {
        let before = std::mem::take(&mut self.first_seen);
        let mut due = Vec::new();
        for (name, pair) in state.failover().pairs() {
            let Some(switchover) =
                pair.active.switchover.as_ref().filter(|switchover| !switchover.needs_operator)
            else {
                continue;
            };
            let (_, closed_at) = before
                .get(name)
                .copied()
                .filter(|(since, _)| *since == switchover.since)
                .unwrap_or((switchover.since, now));
            self.first_seen.insert(name.clone(), (switchover.since, closed_at));
            let is_drained = switchover.should_drain
                && empty_at(name).is_some_and(|at| at >= closed_at + LEASE_WAIT + COUNT_LAG);
            let must_drain = switchover.should_drain && state.fleet().is_rocketmq(name);
            if now >= closed_at + LEASE_WAIT
                && (is_drained || !must_drain || now >= closed_at + DRAIN_LIMIT)
            {
                due.push(EndSwitchover { pair: name.clone(), since: switchover.since, is_drained });
            }
        }
        due
    }
}
