//! Takes a route to other pairs under load. A new topic is a move from nowhere.
//!
//! Each phase is an entry in the log, and all that the leader does within one is safe to repeat. So
//! a new leader goes on where the last one stopped.

mod errand;
mod fence;
mod start;

use std::collections::BTreeMap;

pub use errand::{Consumer, Errand, QueueUse, Quiet, Usage};
pub(crate) use fence::Fence;

use crate::apps::Loads;
use crate::command::Refusal;
use crate::event::{EventKind, Journal, Subject};
use crate::names::{PairName, RouteName};
use crate::state::{Order, State};
use crate::time::Revision;
use crate::words::{list, words};

/// Pairs, with their shares of a route.
pub type Weights = BTreeMap<PairName, u32>;

words! {
    /// How far a move has got.
    Phase {
        /// Nothing ties the route to its pair, and its names are free on the new one.
        Checking = "checking",
        /// Its exchanges, queues and bindings are made on the new pair.
        Preparing = "preparing",
        /// Consumers read the new pair too.
        Attaching = "attaching",
        /// Publishers go to the new pair.
        Shifting = "shifting",
        /// The old pair's brokers refuse publishes, for an edge that has not heard.
        Fencing = "fencing",
        /// Consumers empty the old pair.
        Draining = "draining",
    }
}

/// A move under way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Move {
    /// Who started it.
    pub order: Order,
    /// Where the route was.
    pub before: Weights,
    /// Where it is to be.
    pub goal: Weights,
    /// How far it has got.
    pub phase: Phase,
    /// The entry that began that phase.
    pub since: Revision,
    /// Whether it goes on without the clients that would not follow.
    pub forced: bool,
    /// Whether it undoes one that was cancelled.
    pub is_way_back: bool,
}

impl Move {
    pub(crate) fn new(before: Weights, goal: Weights, phase: Phase, journal: &Journal) -> Self {
        let (order, since) = (journal.order.clone(), journal.revision);
        Self { order, before, goal, phase, since, forced: false, is_way_back: false }
    }

    /// The pairs that the route leaves.
    pub fn leaving(&self) -> impl Iterator<Item = &PairName> {
        self.before.keys().filter(|pair| !self.goal.contains_key(*pair))
    }

    pub(crate) fn fences(&self, pair: &PairName) -> bool {
        self.phase >= Phase::Fencing && !self.goal.contains_key(pair)
    }
}

/// Starts, ends or advances moves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MoveOrder {
    /// Moves a route's share on one pair, or all of it, to another.
    Start {
        /// The route.
        route: RouteName,
        /// The pair that it leaves, if not all.
        from: Option<PairName>,
        /// Where it goes.
        to: PairName,
        /// Go on without room, and without the clients that would not follow.
        force: bool,
        /// What `to` carries.
        loads: Loads,
    },
    /// Moves every route off a pair, and closes it.
    Drain {
        /// The pair.
        pair: PairName,
        /// Where they go, if not wherever there is room.
        to: Option<PairName>,
        /// As for one route.
        force: bool,
        /// What the other pairs carry.
        loads: Loads,
    },
    /// Lets topics be placed on a drained pair again.
    Open(PairName),
    /// Takes a route back to where it was.
    Cancel(RouteName),
    /// Ends the phases that began at those revisions. With a cause, the move is given up.
    Advance(Vec<(RouteName, Revision, Option<String>)>),
}

fn record(route: &RouteName, message: String, journal: &mut Journal) {
    let subject = Subject { route: Some(route.clone()), ..Subject::default() };
    journal.record_order(EventKind::Move, subject, message);
}

impl State {
    pub(crate) fn change_moves(
        &mut self,
        order: MoveOrder,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        match order {
            MoveOrder::Start { route, from, to, force, loads } => {
                self.start_move(&route, from.as_ref(), &to, force, &loads, journal)?
            }
            MoveOrder::Drain { pair, to, force, loads } => {
                self.drain_pair(&pair, to.as_ref(), force, &loads, journal)?
            }
            MoveOrder::Open(pair) => {
                self.pairs.get(&pair).ok_or_else(|| Refusal::missing("pair", &pair))?;
                if self.apps.closed.remove(&pair) {
                    let message = format!("opened {pair} for topics");
                    journal.record_order(EventKind::Move, Subject::pair(&pair, None), message);
                }
            }
            MoveOrder::Cancel(route) => self.cancel_move(&route, journal)?,
            MoveOrder::Advance(all) => {
                for (route, since, cause) in all {
                    self.advance(&route, since, cause, journal);
                }
            }
        }
        Ok(())
    }

    /// Gives the route those pairs, and that move or none.
    fn step(
        &mut self,
        name: &RouteName,
        pairs: Weights,
        next: Option<Move>,
        journal: &mut Journal,
    ) {
        self.touch_logins_on(name, journal.revision);
        self.reindexing(name, |state| {
            match next {
                Some(next) => {
                    state.moves.insert(name.clone(), Move { since: journal.revision, ..next })
                }
                None => state.moves.remove(name),
            };
            if let Some(route) =
                state.routes.get_mut(name).filter(|route| route.spec.pairs != pairs)
            {
                (route.spec.pairs, route.revision) = (pairs, journal.revision);
            }
        });
        self.touch_logins_on(name, journal.revision);
        journal.changed = true;
    }

    fn advance(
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
            record(name, format!("{name} is not moved: {cause}"), journal);
            return self.step(name, pairs, None, journal);
        }
        let phase = match moving.phase {
            Phase::Checking => Some(Phase::Preparing),
            Phase::Preparing => {
                // So that a fleet file from before does not take it back.
                route.live_change = route.topic.is_none().then(|| moving.order.clone());
                let is_new = pairs.is_empty();
                for (pair, weight) in goal {
                    pairs.entry(pair.clone()).or_insert(if is_new { *weight } else { 0 });
                }
                Some(Phase::Attaching)
            }
            Phase::Attaching if pairs != *goal => {
                pairs
                    .iter_mut()
                    .for_each(|(pair, weight)| *weight = goal.get(pair).map_or(0, |to| *to));
                Some(Phase::Shifting)
            }
            Phase::Shifting if pairs != *goal => Some(Phase::Fencing),
            Phase::Fencing => Some(Phase::Draining),
            Phase::Attaching | Phase::Shifting | Phase::Draining => {
                pairs = goal.clone();
                None
            }
        };
        if moving.phase == Phase::Checking {
            self.edit_topic(name, |topic| {
                topic.known_on.retain(|pair| !goal.contains_key(pair));
                topic.known_on.extend(goal.keys().cloned());
            });
        }
        match phase {
            None => record(name, format!("{name} is on {}", list(goal.keys())), journal),
            Some(Phase::Shifting) => record(
                name,
                format!("the publishers of {name} go to {}", list(goal.keys())),
                journal,
            ),
            Some(Phase::Draining) => {
                record(name, format!("{name} is fenced on {}", list(moving.leaving())), journal)
            }
            Some(_) => {}
        }
        self.step(name, pairs, phase.map(|phase| Move { phase, ..moving.clone() }), journal);
    }

    fn cancel_move(&mut self, name: &RouteName, journal: &mut Journal) -> Result<(), Refusal> {
        let pairs = self.route(name.as_str())?.spec.pairs.clone();
        let moving = self.moves.get(name).filter(|moving| moving.before != moving.goal).cloned();
        let moving = moving.ok_or_else(|| Refusal::NotFound(format!("{name} is not moving")))?;
        if moving.before.is_empty() || moving.is_way_back {
            let what = if moving.is_way_back { "on its way back" } else { "being made" };
            return Err(Refusal::Unsafe(format!("{name} is {what}")));
        }
        record(name, format!("cancelled the move of {name}"), journal);
        // Until publishers have gone to the new pair, it holds nothing that must be drained.
        if moving.phase < Phase::Shifting {
            self.step(name, moving.before, None, journal);
        } else {
            let back = Move::new(moving.goal, moving.before, Phase::Preparing, journal);
            let back = Move { forced: moving.forced, is_way_back: true, ..back };
            self.step(name, pairs, Some(back), journal);
        }
        Ok(())
    }
}
