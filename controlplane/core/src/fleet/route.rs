//! Routes, and the index that finds them by pair, vhost and queue.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::Fleet;
use super::moves::{Move, MovePhase};
use super::topic::Topic;
use super::weights::{Weights, split_rate};
use crate::base::{Attribution, PairName, Revision, RouteName};
use crate::history::Journal;
use crate::spec::RouteSpec;

/// A stored route.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    /// The route's current spec.
    pub spec: RouteSpec,
    /// The revision at which `spec` last changed.
    pub revision: Revision,
    /// Whether a fleet file created the route. Only such a route can be removed by `--prune`.
    pub from_file: bool,
    /// Who last changed the route without a fleet file. It is cleared once an applied file matches the
    /// route.
    pub live_change: Option<Attribution>,
    /// The route's exchange and queues if it is a topic. `None` if it is a whole vhost.
    pub topic: Option<Arc<Topic>>,
}

/// Lookup tables that avoid a scan of every route.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RouteIndex {
    /// The topic of each queue. Queue names are unique across topics, because one login sees the queues
    /// of all its topics together.
    queues: BTreeMap<String, RouteName>,
    /// The messages per second and the number of queues that are reserved on each pair, for the topics
    /// that are on it or moving to it.
    pub(super) promised: BTreeMap<PairName, (u64, u64)>,
    /// The routes, by pair and vhost.
    pub(super) placed: BTreeMap<PairName, BTreeMap<String, VhostRoutes>>,
}

impl RouteIndex {
    fn update_placed(&mut self, Route { spec, topic, .. }: &Route, should_add: bool) {
        for pair in spec.pairs.keys() {
            let vhosts = self.placed.entry(pair.clone()).or_default();
            let placed = vhosts.entry(spec.vhost.clone()).or_default();
            let names = if topic.is_some() { &mut placed.topics } else { &mut placed.whole_vhost };
            match should_add {
                true => names.insert(spec.name.clone()),
                false => names.remove(&spec.name),
            };
            if *placed == VhostRoutes::default() {
                vhosts.remove(&spec.vhost);
            }
            if vhosts.is_empty() {
                self.placed.remove(pair);
            }
        }
    }
}

/// The routes in one vhost of one pair.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct VhostRoutes {
    pub(crate) whole_vhost: BTreeSet<RouteName>,
    pub(crate) topics: BTreeSet<RouteName>,
}

impl Fleet {
    /// Returns the goal of the route's move, or its current pairs and weights if it is not moving.
    pub(crate) fn target_weights<'a>(
        &'a self,
        route: &'a RouteSpec,
    ) -> &'a BTreeMap<PairName, u32> {
        self.moves.get(&route.name).map_or(&route.pairs, |moving| &moving.goal)
    }

    /// Adds a route to `index`, or removes it if `should_add` is false.
    fn update_index(&self, name: &RouteName, index: &mut RouteIndex, should_add: bool) {
        let Some(route) = self.routes.get(name) else { return };
        index.update_placed(route, should_add);
        let Some(topic) = &route.topic else { return };
        for queue in &topic.queues {
            match should_add {
                true => index.queues.insert(queue.clone(), name.clone()),
                false => index.queues.remove(queue),
            };
        }
        let adjust = if should_add { u64::saturating_add } else { u64::saturating_sub };
        for (pair, part) in split_rate(topic.rate, self.target_weights(&route.spec)) {
            let (rate, queues) = index.promised.remove(pair).unwrap_or_default();
            let now = (adjust(rate, part), adjust(queues, topic.queues.len() as u64));
            index.promised.extend((now != (0, 0)).then(|| (pair.clone(), now)));
        }
    }

    /// Runs `change` and updates the index. Every change to a route, its topic or its move must go
    /// through here.
    pub(super) fn with_reindex<T>(
        &mut self,
        name: &RouteName,
        change: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let mut index = std::mem::take(&mut self.index);
        self.update_index(name, &mut index, false);
        let result = change(self);
        self.update_index(name, &mut index, true);
        self.index = index;
        result
    }

    pub(super) fn build_index(&self) -> RouteIndex {
        let mut index = RouteIndex::default();
        self.routes.keys().for_each(|name| self.update_index(name, &mut index, true));
        index
    }

    /// Returns the topic that a queue belongs to.
    pub(crate) fn topic_of_queue(&self, queue: &str) -> Option<&RouteName> {
        self.index.queues.get(queue)
    }

    /// Returns the routes on a pair, by vhost.
    pub(crate) fn routes_on(&self, pair: &PairName) -> &BTreeMap<String, VhostRoutes> {
        static NONE: BTreeMap<String, VhostRoutes> = BTreeMap::new();
        self.index.placed.get(pair).unwrap_or(&NONE)
    }

    /// Stores a new or changed topic. With a `goal`, it also starts a move that creates the topic's
    /// exchange and queues on those pairs.
    pub(crate) fn put_topic(
        &mut self,
        spec: RouteSpec,
        topic: Topic,
        goal: Option<Weights>,
        journal: &mut Journal,
    ) {
        let name = spec.name.clone();
        self.with_reindex(&name, |fleet| {
            let (before, revision) = (spec.pairs.clone(), journal.revision);
            let new = Route { spec, revision, from_file: false, live_change: None, topic: None };
            fleet.routes.entry(name.clone()).or_insert(new).topic = Some(Arc::new(topic));
            if let Some(goal) = goal {
                fleet
                    .moves
                    .insert(name.clone(), Move::new(before, goal, MovePhase::Preparing, journal));
            }
        });
        self.mark_logins_stale(&name, journal);
    }

    /// Notes that the logins' permissions on a topic's pairs must be updated. It does nothing for a
    /// whole-vhost route.
    pub(crate) fn mark_logins_stale(&self, route: &RouteName, journal: &mut Journal) {
        let route = self.routes.get(route).filter(|route| route.topic.is_some());
        journal
            .stale_logins
            .extend(route.into_iter().flat_map(|route| route.spec.pairs.keys().cloned()));
    }

    pub(crate) fn edit_topic(&mut self, name: &RouteName, edit: impl FnOnce(&mut Topic)) {
        self.with_reindex(name, |fleet| {
            if let Some(topic) = fleet.routes.get_mut(name).and_then(|route| route.topic.as_mut()) {
                edit(Arc::make_mut(topic));
            }
        });
    }
}

impl Fleet {
    /// Returns the vhosts of each pair: those of its routes and of its declared topology.
    pub fn vhosts(&self) -> BTreeMap<PairName, BTreeSet<String>> {
        let vhosts = self.pairs.iter().map(|(name, pair)| {
            let placed = self.routes_on(name).keys();
            (name.clone(), pair.spec.topology.vhosts().chain(placed).cloned().collect())
        });
        vhosts.collect()
    }
}
