//! A drill moves each site's publishers to the other cluster and back, and counts what that costs.
//!
//! A drill's steps are in the log. A drill does not change where failover wants the publishers: it
//! only diverts the directions while a round is away. To restore the traffic, the state machine
//! just stops diverting it, in the same entry that commits a fault or an operator's command.

use std::time::Duration;

use crate::base::{Attribution, ClusterName, PairName, Revision, SiteName};
use crate::history::{DrillRound, RoundCounts};
use crate::spec::DrillOptions;

/// A drill that is running.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Drill {
    /// The revision of the log entry that started the drill.
    pub id: Revision,
    /// Who started the drill, when and why.
    pub attribution: Attribution,
    /// How the drill is run.
    pub options: DrillOptions,
    /// The drill's rounds, in order.
    pub rounds: Vec<DrillRound>,
    /// The number of moves made so far. Each round has two: away and back.
    pub moves: u32,
    /// Why the drill was aborted, if it was. An aborted drill diverts nothing, and only waits for
    /// its counts.
    pub abort_cause: Option<String>,
}

impl Drill {
    /// Whether the publishers of `round` are on the other cluster now.
    pub(crate) fn is_away(&self, round: usize) -> bool {
        self.abort_cause.is_none() && self.moves as usize == round * 2 + 1
    }

    /// Returns the cluster to which the drill diverts the routes' publishers in `site`, if it does.
    pub(crate) fn diversion(&self, site: &SiteName) -> Option<&ClusterName> {
        let (_, round) = self.rounds.iter().enumerate().find(|(i, _)| self.is_away(*i))?;
        let is_site_moved = round.site.as_ref().is_none_or(|moved| moved == site);
        (is_site_moved && !self.options.own_messages_only).then_some(&round.to)
    }

    /// Whether each move is a switchover, which pauses for the leases and the backlog.
    fn uses_switchovers(&self) -> bool {
        !self.options.own_messages_only && self.rounds.iter().all(|round| round.site.is_none())
    }

    /// Returns the time without a confirm at which the drill fails.
    pub(crate) fn max_gap(&self) -> Duration {
        let default = Duration::from_secs(if self.uses_switchovers() { 20 } else { 2 });
        self.options.max_gap.unwrap_or(default)
    }

    /// Returns how long a move may take to show in the confirms.
    pub(crate) fn move_limit(&self) -> Duration {
        self.max_gap() + Duration::from_secs(15)
    }
}

/// A command that starts, advances or ends a pair's drill.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DrillCommand {
    /// The pair.
    pub pair: PairName,
    /// What to do.
    pub step: DrillStep,
}

/// One step in the life of a drill. A step that names a drill which is over does nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DrillStep {
    /// An operator starts a drill.
    Start {
        /// How the drill is run.
        options: DrillOptions,
        /// Whether to start even in a blackout window, or with a standby that is not ready.
        force: bool,
    },
    /// The pair's schedule starts a drill, if one is still due.
    StartScheduled,
    /// An operator aborts the drill.
    Abort,
    /// The leader makes the next move.
    Move {
        /// The drill's id.
        id: Revision,
        /// The number of moves made, including this one.
        moves: u32,
    },
    /// The leader aborts the drill.
    GiveUp {
        /// The drill's id.
        id: Revision,
        /// Why the leader aborts the drill.
        cause: String,
    },
    /// The leader ends the drill and reports its counts.
    Finish {
        /// The drill's id.
        id: Revision,
        /// What became of the drill's messages, with one item for each round. It is empty if they
        /// were not counted.
        counts: Vec<RoundCounts>,
    },
}
