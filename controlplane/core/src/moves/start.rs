//! Whether a move may begin, and where the routes of a drained pair go.

use std::collections::BTreeMap;

use super::{Move, Phase, Weights, record};
use crate::apps::Loads;
use crate::command::Refusal;
use crate::event::{EventKind, Journal, Subject};
use crate::fleet::{RouteSpec, Sync};
use crate::limits;
use crate::names::{PairName, RouteName};
use crate::state::{Route, State};
use crate::words::list;

/// The weights once the share of `from`, or of every pair, has gone to `to`.
fn shifted(weights: &Weights, from: Option<&PairName>, to: &PairName) -> Weights {
    let mut goal = weights.clone();
    let gone = goal.extract_if(.., |pair, _| from.is_none_or(|from| from == pair));
    let share: u32 = gone.map(|(_, weight)| weight).sum();
    let weight = goal.entry(to.clone()).or_default();
    *weight = (*weight + share).min(limits::WEIGHT);
    goal
}

/// The messages a second and the queues that a move brings to `to`.
fn burden(route: &Route, from: Option<&PairName>, to: &PairName) -> (u64, u64) {
    let Some(topic) = &route.topic else { return (0, 0) };
    let parts = crate::apps::split(topic.rate, &route.spec.pairs);
    let moved = parts.filter(|(pair, _)| *pair != to && from.is_none_or(|from| from == *pair));
    let queues = if route.spec.pairs.contains_key(to) { 0 } else { topic.queues.len() as u64 };
    (moved.map(|(_, part)| part).sum(), queues)
}

/// The whole-vhost routes that use each vhost of each pair.
type Tenants<'a> = BTreeMap<(&'a PairName, &'a str), Vec<&'a RouteName>>;

impl State {
    fn tenants(&self) -> Tenants<'_> {
        let mut tenants = Tenants::new();
        for Route { spec, .. } in self.routes.values().filter(|route| route.topic.is_none()) {
            for pair in spec.pairs.keys().chain(self.destination(spec).keys()) {
                tenants.entry((pair, &spec.vhost)).or_default().push(&spec.name);
            }
        }
        tenants
    }

    /// A vhost cannot be fenced under another route, and two that merged would share their queues.
    fn check_alone(route: &Route, pair: &PairName, tenants: &Tenants<'_>) -> Result<(), String> {
        let RouteSpec { name, vhost, .. } = &route.spec;
        let mut all = tenants.get(&(pair, vhost.as_str())).into_iter().flatten();
        match all.find(|other| **other != name).filter(|_| route.topic.is_none()) {
            Some(other) => Err(format!("the route {other} has its vhost on {pair} too")),
            None => Ok(()),
        }
    }

    fn check_move(
        &self,
        route: &Route,
        goal: &Weights,
        tenants: &Tenants<'_>,
    ) -> Result<(), Refusal> {
        let RouteSpec { name, pairs, .. } = &route.spec;
        let refuse = |why: String| Refusal::Unsafe(format!("{name} cannot be moved: {why}"));
        if pairs.keys().any(|pair| self.is_rocketmq(pair)) {
            return Err(refuse("it is on RocketMQ; see `tandem broker`".into()));
        }
        if let Some(moving) = self.moves.get(name) {
            return Err(refuse(format!(
                "it is {}, on its way to {}",
                moving.phase,
                list(moving.goal.keys())
            )));
        }
        for pair in goal.keys().filter(|pair| !pairs.contains_key(*pair)) {
            self.check_open(pair).map_err(|why| refuse(format!("{pair}: {why}")))?;
            Self::check_alone(route, pair, tenants).map_err(refuse)?;
        }
        for pair in pairs.keys().filter(|pair| !goal.contains_key(*pair)) {
            if self.pairs.get(pair).is_some_and(|pair| pair.spec.sync != Sync::Full) {
                return Err(refuse(format!(r#"to be fenced, {pair} needs sync = "full""#)));
            }
            Self::check_alone(route, pair, tenants).map_err(refuse)?;
        }
        Ok(())
    }

    fn begin_move(&mut self, name: &RouteName, goal: Weights, forced: bool, journal: &mut Journal) {
        let Some(before) = self.routes.get(name).map(|route| route.spec.pairs.clone()) else {
            return;
        };
        let moving = Move { forced, ..Move::new(before.clone(), goal, Phase::Checking, journal) };
        self.step(name, before, Some(moving), journal);
    }

    /// Gives a route other pairs than it has.
    pub(crate) fn move_route(
        &mut self,
        name: &RouteName,
        goal: Weights,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        self.check_move(self.route(name.as_str())?, &goal, &self.tenants())?;
        record(name, format!("began to move {name} to {}", list(goal.keys())), journal);
        self.begin_move(name, goal, false, journal);
        Ok(())
    }

    pub(super) fn start_move(
        &mut self,
        name: &RouteName,
        from: Option<&PairName>,
        to: &PairName,
        force: bool,
        loads: &Loads,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let route = self.route(name.as_str())?;
        self.pairs.get(to).ok_or_else(|| Refusal::missing("pair", to))?;
        let before = self.moves.get(name).map_or(&route.spec.pairs, |moving| &moving.before);
        if let Some(from) = from.filter(|from| !before.contains_key(*from)) {
            return Err(Refusal::NotFound(format!("{name} is not on {from}")));
        }
        let goal = shifted(before, from, to);
        if *self.destination(&route.spec) == goal {
            // To order it again is to follow it, or to force it.
            if let Some(moving) = self.moves.get_mut(name).filter(|moving| force && !moving.forced)
            {
                moving.forced = true;
                record(name, format!("forced the move of {name}"), journal);
            }
            return Ok(());
        }
        self.check_move(route, &goal, &self.tenants())?;
        let (rate, queues) = burden(route, from, to);
        if let Err(why) = self.room(to, loads).and_then(|room| room.take(rate, queues))
            && !force
        {
            return Err(Refusal::Unsafe(format!("there is no room on {to}: {why}; see --force")));
        }
        let forced = if force { ", with force" } else { "" };
        record(name, format!("began to move {name} to {to}{forced}"), journal);
        self.begin_move(name, goal, force, journal);
        Ok(())
    }

    pub(super) fn drain_pair(
        &mut self,
        pair: &PairName,
        to: Option<&PairName>,
        force: bool,
        loads: &Loads,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        for name in std::iter::once(pair).chain(to) {
            self.pairs.get(name).ok_or_else(|| Refusal::missing("pair", name))?;
        }
        let mut rooms = self.rooms(loads, |name| name != pair && to.is_none_or(|to| to == name));
        let (tenants, mut plan) = (self.tenants(), Vec::new());
        let routes = self.routes.values();
        for route in routes.filter(|route| self.destination(&route.spec).contains_key(pair)) {
            let mut open = rooms.clone();
            for (name, room) in &mut open {
                *room = Self::check_alone(route, name, &tenants).and(room.clone());
            }
            let (name, (rate, queues)) = (&route.spec.name, burden(route, Some(pair), &"".into()));
            let best = self.best(&open, rate, queues);
            let best = best.or_else(|why| if force { self.best(&open, 0, 0) } else { Err(why) });
            let (target, room, _) = best.map_err(|why| {
                Refusal::Unsafe(format!(
                    "no other pair can take {name}, so nothing has changed: {why}"
                ))
            })?;
            let goal = shifted(&route.spec.pairs, Some(pair), &target);
            self.check_move(route, &goal, &tenants)?;
            rooms.insert(target, Ok(room));
            plan.push((name.clone(), goal));
        }
        let mut changed = self.apps.closed.insert(pair.clone()) || !plan.is_empty();
        for moving in self
            .moves
            .values_mut()
            .filter(|moving| force && moving.leaving().any(|old| old == pair))
        {
            changed |= !std::mem::replace(&mut moving.forced, true);
        }
        if changed {
            let forced = if force { ", with force" } else { "" };
            let message =
                format!("closed {pair}, and began to move {} routes off it{forced}", plan.len());
            journal.record_order(EventKind::Move, Subject::pair(pair, None), message);
        }
        plan.into_iter().for_each(|(name, goal)| self.begin_move(&name, goal, force, journal));
        Ok(())
    }
}
