//! Drills: move each site's publishers away and back, and count what that costs.
//!
//! A drill's steps are in the log, and it leaves the pair's failover state alone: it only diverts
//! the directions while a step says so. To restore the traffic is therefore just to stop diverting
//! it, which the state machine does in the very entry that commits a fault or an order.

mod conduct;
mod run;
mod schedule;

use std::time::Duration;

pub use conduct::{Conductor, Cue};
pub use schedule::{Blackout, DrillSchedule};

use crate::command::Refusal;
use crate::limits;
use crate::names::{ClusterName, PairName, SiteName};
use crate::state::Order;
use crate::time::Revision;

/// How a drill is run and judged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DrillTerms {
    /// Move only the drill's own messages, and leave the routes where they are.
    pub own_messages_only: bool,
    /// The longest time without a confirm that passes, if not the default.
    pub max_gap: Option<Duration>,
    /// How long each site stays on the other cluster, if not the default.
    pub hold: Option<Duration>,
}

impl DrillTerms {
    fn hold(&self) -> Duration {
        self.hold.unwrap_or(Duration::from_secs(3))
    }

    /// The field that is out of bounds, and why.
    pub(crate) fn mistake(&self) -> Option<(&'static str, String)> {
        let fields = [("max_gap", self.max_gap), ("hold", self.hold)];
        let (field, _) = fields.into_iter().find(|(_, time)| *time > Some(limits::DRILL_TIME))?;
        Some((field, format!("must be at most {}", humantime::format_duration(limits::DRILL_TIME))))
    }

    /// Refuses terms that are out of bounds.
    pub fn check(&self) -> Result<(), Refusal> {
        self.mistake().map_or(Ok(()), |(field, message)| Err(Refusal::invalid(field, message)))
    }
}

/// One move away, and the move back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Round {
    /// Whose publishers move. `None` is all of them, as a single-active pair's do.
    pub site: Option<SiteName>,
    /// Where they are.
    pub from: ClusterName,
    /// Where they go.
    pub to: ClusterName,
}

/// A drill under way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Drill {
    /// The entry that started it.
    pub id: Revision,
    /// Who ordered it.
    pub order: Order,
    /// How it is run.
    pub terms: DrillTerms,
    /// Its rounds, in order.
    pub rounds: Vec<Round>,
    /// The moves made so far: two for each round.
    pub moves: u32,
    /// Why it was cut short. It diverts nothing from then on, and only awaits its counts.
    pub aborted: Option<String>,
}

impl Drill {
    /// Whether the publishers of that round are away now.
    fn is_away(&self, round: usize) -> bool {
        self.aborted.is_none() && self.moves as usize == round * 2 + 1
    }

    /// Where it sends the routes' publishers of `site`, if anywhere.
    pub(crate) fn diversion(&self, site: &SiteName) -> Option<&ClusterName> {
        let (_, round) = self.rounds.iter().enumerate().find(|(i, _)| self.is_away(*i))?;
        let concerned = round.site.as_ref().is_none_or(|moved| moved == site);
        (concerned && !self.terms.own_messages_only).then_some(&round.to)
    }

    /// Whether each move is a switchover, which pauses for the leases and the backlog.
    fn switches_over(&self) -> bool {
        !self.terms.own_messages_only && self.rounds.iter().all(|round| round.site.is_none())
    }

    fn max_gap(&self) -> Duration {
        let default = Duration::from_secs(if self.switches_over() { 20 } else { 2 });
        self.terms.max_gap.unwrap_or(default)
    }

    /// How long a move may take to show.
    fn move_limit(&self) -> Duration {
        self.max_gap() + Duration::from_secs(15)
    }
}

/// What is done to a pair's drill.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DrillOrder {
    /// The pair.
    pub pair: PairName,
    /// What to do.
    pub step: DrillStep,
}

/// See [`DrillOrder`]. A step that names a drill which is over does nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DrillStep {
    /// An operator starts one.
    Start {
        /// How it is run.
        terms: DrillTerms,
        /// Go ahead in a blackout window, or with a standby that is not ready.
        force: bool,
    },
    /// Its schedule starts one, if one is still due.
    StartScheduled,
    /// An operator cuts it short.
    Abort,
    /// The leader makes the next move.
    Move {
        /// The drill.
        id: Revision,
        /// The moves made with this one.
        moves: u32,
    },
    /// The leader gives it up.
    GiveUp {
        /// The drill.
        id: Revision,
        /// Why.
        cause: String,
    },
    /// The leader ends it.
    Finish {
        /// The drill.
        id: Revision,
        /// What became of its messages: one for each round, or none if they were not counted.
        tallies: Vec<Tally>,
    },
}

/// What became of the messages that one round's publisher sent.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Confirmed by either cluster.
    pub confirmed: u64,
    /// Confirmed by the other cluster.
    pub confirmed_away: u64,
    /// Confirmed, and not delivered by a cluster that could be read.
    pub lost: u64,
    /// Deliveries beyond the first of each message.
    pub duplicated: u64,
    /// Confirmed, and left on a cluster that could not be read.
    pub stranded: u64,
    /// The longest time without a confirm.
    pub longest_gap: Duration,
    /// For one round, its confirms over time.
    pub plot: Option<Plot>,
}

/// One publisher's confirms, from the start of a drill.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plot {
    /// The time that each count covers.
    pub step_ms: u64,
    /// The confirms by the cluster that it started on.
    pub home: Vec<u32>,
    /// Those by the other cluster.
    pub away: Vec<u32>,
    /// When it was told to leave, and when to return.
    pub moves_ms: Vec<u64>,
}

/// How a drill ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DrillReport {
    /// The entry that started it.
    pub id: Revision,
    /// Who ordered it.
    pub order: Order,
    /// Whether the routes stayed where they were.
    pub own_messages_only: bool,
    /// The longest gap that would have passed.
    pub max_gap: Duration,
    /// Each round, with its counts.
    pub rounds: Vec<(Round, Tally)>,
    /// Why it failed. It passed if there is nothing.
    pub failures: Vec<String>,
}

impl DrillReport {
    /// The counts of all rounds.
    pub fn total(&self) -> Tally {
        self.rounds.iter().fold(Tally::default(), |total, (_, tally)| Tally {
            confirmed: total.confirmed + tally.confirmed,
            confirmed_away: total.confirmed_away + tally.confirmed_away,
            lost: total.lost + tally.lost,
            duplicated: total.duplicated + tally.duplicated,
            stranded: total.stranded + tally.stranded,
            longest_gap: total.longest_gap.max(tally.longest_gap),
            plot: None,
        })
    }
}
