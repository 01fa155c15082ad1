//! Checks and starts moves, and chooses new pairs for the routes of a pair that is drained.

use std::collections::BTreeMap;

use super::Fleet;
use super::moves::{Move, MovePhase, record_move};
use super::placement::PairLoads;
use super::route::Route;
use super::weights::{Weights, split_rate};
use crate::base::{PairName, Refusal, RouteName, limits, list};
use crate::history::{EventKind, Journal, Subject};
use crate::spec::{RouteSpec, Sync};

/// Returns `weights` with the share of `from` given to `to`. If `from` is `None`, `to` gets every
/// pair's share.
fn shift_weights(weights: &Weights, from: Option<&PairName>, to: &PairName) -> Weights {
    let mut goal = weights.clone();
    let removed = goal.extract_if(.., |pair, _| from.is_none_or(|from| from == pair));
    let share: u32 = removed.map(|(_, weight)| weight).sum();
    let weight = goal.entry(to.clone()).or_default();
    *weight = (*weight + share).min(limits::WEIGHT);
    goal
}

/// Returns the messages per second and the number of queues that a move adds to `to`.
fn added_load(route: &Route, from: Option<&PairName>, to: &PairName) -> (u64, u64) {
    let Some(topic) = &route.topic else { return (0, 0) };
    let parts = split_rate(topic.rate, &route.spec.pairs);
    let moved = parts.filter(|(pair, _)| *pair != to && from.is_none_or(|from| from == *pair));
    let queues = if route.spec.pairs.contains_key(to) { 0 } else { topic.queues.len() as u64 };
    (moved.map(|(_, part)| part).sum(), queues)
}

/// The whole-vhost routes that use each vhost of each pair.
type VhostUsers<'a> = BTreeMap<(&'a PairName, &'a str), Vec<&'a RouteName>>;

impl Fleet {
    fn vhost_users(&self) -> VhostUsers<'_> {
        let mut vhost_users = VhostUsers::new();
        for Route { spec, .. } in self.routes.values().filter(|route| route.topic.is_none()) {
            for pair in spec.pairs.keys().chain(self.target_weights(spec).keys()) {
                vhost_users.entry((pair, &spec.vhost)).or_default().push(&spec.name);
            }
        }
        vhost_users
    }

    /// Fails if a whole-vhost route shares its vhost on `pair` with another such route. Fencing the
    /// vhost would block the other route too, and moving into it would merge the two routes' queues.
    fn check_vhost_not_shared(
        route: &Route,
        pair: &PairName,
        vhost_users: &VhostUsers<'_>,
    ) -> Result<(), String> {
        let RouteSpec { name, vhost, .. } = &route.spec;
        let mut all = vhost_users.get(&(pair, vhost.as_str())).into_iter().flatten();
        match all.find(|other| **other != name).filter(|_| route.topic.is_none()) {
            Some(other) => Err(format!("the route {other} uses the same vhost on {pair}")),
            None => Ok(()),
        }
    }

    fn check_move(
        &self,
        route: &Route,
        goal: &Weights,
        vhost_users: &VhostUsers<'_>,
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
            Self::check_vhost_not_shared(route, pair, vhost_users).map_err(refuse)?;
        }
        for pair in pairs.keys().filter(|pair| !goal.contains_key(*pair)) {
            if self.pairs.get(pair).is_some_and(|pair| pair.spec.sync != Sync::Full) {
                return Err(refuse(format!(
                    r#"{pair} needs sync = "full", so that Tandem can block publishes to it"#
                )));
            }
            Self::check_vhost_not_shared(route, pair, vhost_users).map_err(refuse)?;
        }
        Ok(())
    }

    fn begin_move(&mut self, name: &RouteName, goal: Weights, forced: bool, journal: &mut Journal) {
        let Some(before) = self.routes.get(name).map(|route| route.spec.pairs.clone()) else {
            return;
        };
        let moving =
            Move { forced, ..Move::new(before.clone(), goal, MovePhase::Checking, journal) };
        self.set_placement(name, before, Some(moving), journal);
    }

    /// Starts a move of the route to the pairs in `goal`, without checking their capacity.
    pub(crate) fn move_route(
        &mut self,
        name: &RouteName,
        goal: Weights,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        self.check_move(self.route(name.as_str())?, &goal, &self.vhost_users())?;
        record_move(name, format!("began to move {name} to {}", list(goal.keys())), journal);
        self.begin_move(name, goal, false, journal);
        Ok(())
    }

    /// Applies [`super::MoveCommand::Start`].
    pub(super) fn start_move(
        &mut self,
        name: &RouteName,
        from: Option<&PairName>,
        to: &PairName,
        force: bool,
        loads: &PairLoads,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let route = self.route(name.as_str())?;
        self.pairs.get(to).ok_or_else(|| Refusal::missing("pair", to))?;
        let before = self.moves.get(name).map_or(&route.spec.pairs, |moving| &moving.before);
        if let Some(from) = from.filter(|from| !before.contains_key(*from)) {
            return Err(Refusal::NotFound(format!("{name} is not on {from}")));
        }
        let goal = shift_weights(before, from, to);
        if *self.target_weights(&route.spec) == goal {
            // The route is already there or on its way. Repeating the command lets the operator follow
            // the move, or force it.
            if let Some(moving) = self.moves.get_mut(name).filter(|moving| force && !moving.forced)
            {
                moving.forced = true;
                record_move(name, format!("forced the move of {name}"), journal);
            }
            return Ok(());
        }
        self.check_move(route, &goal, &self.vhost_users())?;
        let (rate, queues) = added_load(route, from, to);
        if let Err(why) =
            self.headroom(to, loads).and_then(|headroom| headroom.reserve(rate, queues))
            && !force
        {
            return Err(Refusal::Unsafe(format!(
                "there is no room on {to}: {why}; use --force to move the route anyway"
            )));
        }
        let forced = if force { ", with force" } else { "" };
        record_move(name, format!("began to move {name} to {to}{forced}"), journal);
        self.begin_move(name, goal, force, journal);
        Ok(())
    }

    /// Applies [`super::MoveCommand::Drain`]. If any route cannot be moved, nothing changes.
    pub(super) fn drain_pair(
        &mut self,
        pair: &PairName,
        to: Option<&PairName>,
        force: bool,
        loads: &PairLoads,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        for name in std::iter::once(pair).chain(to) {
            self.pairs.get(name).ok_or_else(|| Refusal::missing("pair", name))?;
        }
        let mut headrooms =
            self.headrooms(loads, |name| name != pair && to.is_none_or(|to| to == name));
        let (vhost_users, mut plan) = (self.vhost_users(), Vec::new());
        let (routes, mut targets) =
            (self.routes.values(), BTreeMap::<PairName, Vec<RouteName>>::new());
        for route in routes.filter(|route| self.target_weights(&route.spec).contains_key(pair)) {
            let mut candidates = headrooms.clone();
            for (name, headroom) in &mut candidates {
                *headroom =
                    Self::check_vhost_not_shared(route, name, &vhost_users).and(headroom.clone());
            }
            let (name, (rate, queues)) =
                (&route.spec.name, added_load(route, Some(pair), &"".into()));
            let best = self.best_pair(&candidates, rate, queues);
            let best = best
                .or_else(|why| if force { self.best_pair(&candidates, 0, 0) } else { Err(why) });
            let (target, headroom, _) = best.map_err(|why| {
                Refusal::Unsafe(format!(
                    "no other pair can take {name}, so nothing has changed: {why}"
                ))
            })?;
            let goal = shift_weights(&route.spec.pairs, Some(pair), &target);
            self.check_move(route, &goal, &vhost_users)?;
            targets.entry(target.clone()).or_default().push(name.clone());
            headrooms.insert(target, Ok(headroom));
            plan.push((name.clone(), goal));
        }
        let mut changed = self.closed_pairs.insert(pair.clone()) || !plan.is_empty();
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
            journal.record_with_note(EventKind::Move, Subject::pair(pair, None), message);
        }
        // Every node must number its events alike, and the first release records none of these.
        for (target, names) in targets.into_iter().filter(|_| self.is_upgraded()) {
            let more = names.len().saturating_sub(limits::EVENTS_PER_APPLY);
            let more = if more > 0 { format!(" and {more} more") } else { String::new() };
            let message = format!(
                "from {pair} to {target}: {}{more}",
                list(names.iter().take(limits::EVENTS_PER_APPLY))
            );
            journal.record(EventKind::Move, Subject::pair(pair, None), message);
        }
        plan.into_iter().for_each(|(name, goal)| self.begin_move(&name, goal, force, journal));
        Ok(())
    }
}
