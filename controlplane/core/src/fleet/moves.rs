//! Moves a route to other pairs while it carries traffic. Creating a topic is a move that starts from
//! no pair.
//!
//! Each phase begins with a log entry, and everything that the leader does within a phase is safe to
//! repeat. A new leader can therefore continue where the last one stopped.

use super::Fleet;
use super::placement::PairLoads;
use super::weights::Weights;
use crate::base::{Attribution, PairName, Refusal, Revision, RouteName, list};
use crate::history::markers::{MOVE_CANCELLED, NOT_MOVED};
use crate::history::{EventKind, Journal, Subject};

/// The phases of a move, in order.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MovePhase {
    /// The leader checks that nothing ties the route to the old pair, and that its names are free on
    /// the new pair.
    Checking,
    /// The leader creates the route's exchanges, queues and bindings on the new pair.
    Preparing,
    /// Consumers start to read from the new pair as well as the old one.
    Attaching,
    /// Publishers switch to the new pair.
    Shifting,
    /// The old pair's brokers are made to refuse publishes, in case an edge has missed the new
    /// directions.
    Fencing,
    /// Consumers empty the old pair.
    Draining,
}

/// A move in progress.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Move {
    /// Who started the move.
    pub started_by: Attribution,
    /// The route's pairs and weights before the move.
    pub before: Weights,
    /// The route's pairs and weights after the move.
    pub goal: Weights,
    /// The current phase.
    pub phase: MovePhase,
    /// The revision at which the current phase began.
    pub since: Revision,
    /// Whether the move continues even though some clients would not follow it.
    pub forced: bool,
    /// Whether this move undoes a move that was cancelled.
    pub is_rollback: bool,
}

impl Move {
    pub(crate) fn new(before: Weights, goal: Weights, phase: MovePhase, journal: &Journal) -> Self {
        let (started_by, since) = (journal.attribution.clone(), journal.revision);
        Self { started_by, before, goal, phase, since, forced: false, is_rollback: false }
    }

    /// Returns the pairs that the route is leaving.
    pub fn leaving(&self) -> impl Iterator<Item = &PairName> {
        self.before.keys().filter(|pair| !self.goal.contains_key(*pair))
    }

    /// Whether `pair` must refuse the route's publishes at this point in the move.
    pub(crate) fn fences(&self, pair: &PairName) -> bool {
        self.phase >= MovePhase::Fencing && !self.goal.contains_key(pair)
    }
}

/// A command that starts, advances or cancels moves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MoveCommand {
    /// Moves a route's share on one pair, or the whole route, to another pair.
    Start {
        /// The route.
        route: RouteName,
        /// The pair that the route leaves, or `None` for all of its pairs.
        from: Option<PairName>,
        /// The pair that the route moves to.
        to: PairName,
        /// Move even if `to` lacks the capacity, or some clients would not follow.
        force: bool,
        /// The measured load of `to`.
        loads: PairLoads,
    },
    /// Moves every route off a pair, and closes the pair to new topics.
    Drain {
        /// The pair.
        pair: PairName,
        /// The pair that the routes move to, or `None` for any pair that has the capacity.
        to: Option<PairName>,
        /// Move even if the other pairs lack the capacity, or some clients would not follow.
        force: bool,
        /// The measured loads of the other pairs.
        loads: PairLoads,
    },
    /// Lets topics be placed on a drained pair again.
    Open(PairName),
    /// Cancels a move, and takes the route back to where it was.
    Cancel(RouteName),
    /// For each route, ends the phase that began at the given revision. If a cause is given, the move
    /// is abandoned instead.
    Advance(Vec<(RouteName, Revision, Option<String>)>),
}

pub(super) fn record_move(route: &RouteName, message: String, journal: &mut Journal) {
    let subject = Subject { route: Some(route.clone()), ..Subject::default() };
    journal.record_with_note(EventKind::Move, subject, message);
}

impl Fleet {
    pub(crate) fn apply_move_command(
        &mut self,
        command: MoveCommand,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        match command {
            MoveCommand::Start { route, from, to, force, loads } => {
                self.start_move(&route, from.as_ref(), &to, force, &loads, journal)?
            }
            MoveCommand::Drain { pair, to, force, loads } => {
                self.drain_pair(&pair, to.as_ref(), force, &loads, journal)?
            }
            MoveCommand::Open(pair) => {
                self.pairs.get(&pair).ok_or_else(|| Refusal::missing("pair", &pair))?;
                if self.closed_pairs.remove(&pair) {
                    let message = format!("opened {pair} for topics");
                    journal.record_with_note(EventKind::Move, Subject::pair(&pair, None), message);
                }
            }
            MoveCommand::Cancel(route) => self.cancel_move(&route, journal)?,
            MoveCommand::Advance(advances) => {
                for (route, since, cause) in advances {
                    self.advance_move(&route, since, cause, journal);
                }
            }
        }
        Ok(())
    }

    /// Sets the route's pairs, and stores `next` as its move. `None` ends the move.
    pub(super) fn set_placement(
        &mut self,
        name: &RouteName,
        pairs: Weights,
        next: Option<Move>,
        journal: &mut Journal,
    ) {
        self.mark_logins_stale(name, journal);
        self.with_reindex(name, |fleet| {
            match next {
                Some(next) => {
                    fleet.moves.insert(name.clone(), Move { since: journal.revision, ..next })
                }
                None => fleet.moves.remove(name),
            };
            if let Some(route) =
                fleet.routes.get_mut(name).filter(|route| route.spec.pairs != pairs)
            {
                (route.spec.pairs, route.revision) = (pairs, journal.revision);
            }
        });
        self.mark_logins_stale(name, journal);
        journal.has_changed = true;
    }

    fn advance_move(
        &mut self,
        name: &RouteName,
        since: Revision,
        cause: Option<String>,
        journal: &mut Journal,
    ) {
        let moving = self.moves.get(name).filter(|moving| moving.since == since).cloned();
        let Some((moving, route)) = moving.zip(self.routes.get_mut(name)) else { return };
        let (mut pairs, goal) = (route.spec.pairs.clone(), &moving.goal);
        if let Some(cause) = cause {
            // Only a move to one pair can be ordered again from the event alone.
            let pair = goal.keys().next().filter(|_| goal.len() == 1).cloned();
            let subject = Subject { route: Some(name.clone()), pair, ..Subject::default() };
            journal.record(EventKind::Move, subject, format!("{name}{NOT_MOVED}{cause}"));
            return self.set_placement(name, pairs, None, journal);
        }
        let phase = match moving.phase {
            MovePhase::Checking => Some(MovePhase::Preparing),
            MovePhase::Preparing => {
                // Note a live change, so that applying an older fleet file does not undo the move.
                route.live_change = route.topic.is_none().then(|| moving.started_by.clone());
                let is_new = pairs.is_empty();
                for (pair, weight) in goal {
                    pairs.entry(pair.clone()).or_insert(if is_new { *weight } else { 0 });
                }
                Some(MovePhase::Attaching)
            }
            MovePhase::Attaching if pairs != *goal => {
                pairs
                    .iter_mut()
                    .for_each(|(pair, weight)| *weight = goal.get(pair).map_or(0, |to| *to));
                Some(MovePhase::Shifting)
            }
            MovePhase::Shifting if pairs != *goal => Some(MovePhase::Fencing),
            MovePhase::Fencing => Some(MovePhase::Draining),
            MovePhase::Attaching | MovePhase::Shifting | MovePhase::Draining => {
                pairs = goal.clone();
                None
            }
        };
        if moving.phase == MovePhase::Checking {
            self.edit_topic(name, |topic| {
                topic.known_on.retain(|pair| !goal.contains_key(pair));
                topic.known_on.extend(goal.keys().cloned());
            });
        }
        match phase {
            None => record_move(name, format!("{name} is on {}", list(goal.keys())), journal),
            Some(MovePhase::Shifting) => record_move(
                name,
                format!("the publishers of {name} go to {}", list(goal.keys())),
                journal,
            ),
            Some(MovePhase::Draining) => record_move(
                name,
                format!("{name} is fenced on {}", list(moving.leaving())),
                journal,
            ),
            Some(_) => {}
        }
        self.set_placement(
            name,
            pairs,
            phase.map(|phase| Move { phase, ..moving.clone() }),
            journal,
        );
    }

    fn cancel_move(&mut self, name: &RouteName, journal: &mut Journal) -> Result<(), Refusal> {
        let pairs = self.route(name.as_str())?.spec.pairs.clone();
        let moving = self.moves.get(name).filter(|moving| moving.before != moving.goal).cloned();
        let moving = moving.ok_or_else(|| Refusal::NotFound(format!("{name} is not moving")))?;
        if moving.before.is_empty() || moving.is_rollback {
            let what = if moving.is_rollback { "on its way back" } else { "being made" };
            return Err(Refusal::Unsafe(format!("{name} is {what}")));
        }
        record_move(name, format!("{MOVE_CANCELLED} of {name}"), journal);
        // Until publishers have switched to the new pair, it holds no messages that must be drained.
        if moving.phase < MovePhase::Shifting {
            self.set_placement(name, moving.before, None, journal);
        } else {
            let rollback = Move::new(moving.goal, moving.before, MovePhase::Preparing, journal);
            let rollback = Move { forced: moving.forced, is_rollback: true, ..rollback };
            self.set_placement(name, pairs, Some(rollback), journal);
        }
        Ok(())
    }
}
