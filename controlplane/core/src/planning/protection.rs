//! Decides when a recovery begins, when copies count as failing, and what the counts of a protected queue show.

use std::time::Duration;

use crate::base::{ClusterName, Tick, Timestamp};
use crate::fleet::{Copies, CopyStep, Outage, Pair, ProtectedQueue};
use crate::health::Health;
use crate::objects::Key;
use crate::state::State;

/// How long no edge may fail to make a copy before a gap is over.
const QUIET: Duration = Duration::from_secs(10);

/// A broker cannot restart within this time, and an election is over sooner.
const SHORTEST_QUORUM_GAP: Duration = Duration::from_secs(3);
/// How long after such a gap the leader has to doubt the queues.
const DOUBT_TIME: Duration = Duration::from_secs(10);

/// Notes when a node was without a quorum, or did not run. A cluster may have lost its messages unrecorded meanwhile.
#[derive(Clone, Copy, Debug, Default)]
pub struct QuorumGaps {
    last_quorum: Option<Tick>,
    ended: Tick,
}

impl QuorumGaps {
    /// Notes that the node has a quorum. Call it several times a second while that is so.
    pub fn note_quorum(&mut self, now: Tick) {
        if self.last_quorum.replace(now).is_none_or(|last| now >= last + SHORTEST_QUORUM_GAP) {
            self.ended = now;
        }
    }

    /// Returns the end of a gap that is so recent that the log may not doubt the queues yet, or `now` during one.
    pub fn recent(mut self, now: Tick) -> Option<Tick> {
        self.note_quorum(now);
        (now < self.ended + DOUBT_TIME).then_some(self.ended)
    }
}

/// The last time that an edge could not copy a message of some cluster.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CopyFailure {
    /// When a node heard of it.
    pub at: Timestamp,
    /// Why it could not.
    pub cause: String,
}

/// Returns what the leader is to propose for the copies of the messages on `name`.
pub fn copy_steps_due(
    state: &State,
    name: &ClusterName,
    failure: Option<CopyFailure>,
    now: Timestamp,
) -> Vec<CopyStep> {
    let (fleet, mut steps) = (state.fleet(), Vec::new());
    let parts = fleet.pair_of(name).and_then(|pair| {
        let (cluster, holder) =
            (fleet.clusters().get(name)?, fleet.clusters().get(pair.holder(name)?)?);
        Some((pair, pair.copies.get(name)?, cluster, holder))
    });
    let Some((pair, copies, cluster, holder)) = parts else { return steps };

    // The clocks of two leaders may differ. A recovery that begins early loses nothing.
    let verdicts = cluster.verdicts.values().filter(|it| it.verdict.health == Health::Down);
    let down_for = verdicts.map(|it| now.since(it.since)).min().filter(|_| cluster.is_down());
    let is_due = pair.spec.recover_after.0.zip(down_for).is_some_and(|(after, down)| down >= after);
    if is_due
        && copies.outage == Some(Outage::Open)
        && !state.failover().is_frozen(pair)
        && !holder.is_down()
    {
        steps.push(CopyStep::RecoverAutomatically);
    }

    let of_holder = match holder.overall_verdict().health {
        health @ (Health::Down | Health::Blocked) => {
            Some(format!("{} is {health}", holder.spec.name))
        }
        _ if pair.readiness.unfilled.contains(&holder.spec.name) => {
            Some(format!("{} has been wiped", holder.spec.name))
        }
        _ => None,
    };
    let is_quiet = failure.as_ref().is_none_or(|it| now.since(it.at) >= QUIET);
    let reported = failure.filter(|it| it.at > copies.gap_ended);
    let reported = reported.map(|it| format!("an edge reported at {} that {}", it.at, it.cause));
    match (&copies.gap, of_holder) {
        (None, cause) => steps.extend(cause.or(reported).map(|cause| CopyStep::Gap(Some(cause)))),
        (Some(_), None) if is_quiet => steps.push(CopyStep::Gap(None)),
        (Some(_), _) => {}
    }
    steps
}

/// Whether a queue that is empty on `name` shows that its messages were consumed. It does not while a broker is out, or
/// before a pass has looked at a cluster that was down.
pub fn is_trusted_to_be_empty(state: &State, pair: &Pair, name: &ClusterName) -> bool {
    let health = state.fleet().clusters().get(name).map(|it| it.overall_verdict().health);
    matches!(health, Some(Health::Healthy | Health::Blocked))
        && pair.readiness.allows_return(name)
        && pair.copies.get(name).is_some_and(|it| it.outage.is_none())
}

/// How many of a queue's waiting messages have no copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CopyCounts {
    /// The number, if it is known.
    pub uncopied: Option<u64>,
    /// The number is no lower than this.
    pub at_least: u64,
}

impl CopyCounts {
    /// Compares how many `messages` a queue holds now with how many `copies` it has.
    pub fn new(
        (queue, protected): (&Key, &ProtectedQueue),
        state: &Copies,
        messages: Option<u64>,
        copies: Option<u64>,
    ) -> Self {
        let at_least =
            messages.zip(copies).map_or(0, |(messages, copies)| messages.saturating_sub(copies));
        // A copy whose message has gone would hide a message that has no copy.
        let are_all_live = !protected.drops_messages()
            && state.outage.is_none()
            && !state.doubts.contains_key(queue)
            && !state.stages.contains_key(queue);
        let is_known = match (messages, copies) {
            (Some(0), _) | (Some(_), Some(0)) => true,
            (Some(_), Some(_)) => are_all_live,
            _ => false,
        };
        Self { uncopied: is_known.then_some(at_least), at_least }
    }
}
