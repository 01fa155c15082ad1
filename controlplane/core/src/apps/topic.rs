//! A topic: an exchange and its queues, as a route of their own.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::Map;

use super::{Binding, Grant};
use crate::command::Refusal;
use crate::event::Journal;
use crate::fleet::RouteSpec;
use crate::names::{AppName, PairName, RouteName};
use crate::state::{Route, State};
use crate::topology::{
    BindingSpec, ExchangeSpec, Key, Kind, Objects, QueueKind, QueueSpec, Topology,
};
use crate::words::some;

/// What a route has if it is a topic. The exchange has the route's name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Topic {
    /// The exchange's type.
    pub exchange_type: String,
    /// The queues.
    pub queues: Vec<String>,
    /// Their bindings.
    pub bindings: Vec<Binding>,
    /// Whether they were there before, and so are their owners' to define.
    pub adopted: bool,
    /// The messages a second that have been promised room.
    pub rate: u64,
    /// The pairs on which an exchange and queues of these names are this topic's.
    pub known_on: Vec<PairName>,
}

impl Topic {
    /// What Tandem makes for it, and makes again if it is lost.
    pub(crate) fn declared(&self, route: &RouteSpec) -> Objects {
        if self.adopted {
            return Objects::new();
        }
        let (vhost, name) = (|| route.vhost.clone(), || route.name.to_string());
        let (kind, arguments) = (self.exchange_type.clone(), Map::new);
        let queues = self.queues.iter().cloned().map(|name| QueueSpec {
            vhost: vhost(),
            name,
            kind: QueueKind::Quorum,
            arguments: arguments(),
        });
        let bindings =
            self.bindings.iter().cloned().map(|Binding { queue, routing_key }| BindingSpec {
                vhost: vhost(),
                exchange: name(),
                queue,
                routing_key,
                arguments: arguments(),
            });
        let exchange = ExchangeSpec { vhost: vhost(), name: name(), kind, arguments: arguments() };
        let (queues, bindings) = (queues.collect(), bindings.collect());
        Topology { exchanges: vec![exchange], queues, bindings, policies: Vec::new() }.objects()
    }

    /// Its exchange and its queues.
    pub(crate) fn members<'a>(&'a self, route: &'a RouteSpec) -> impl Iterator<Item = Key> {
        let queues = self.queues.iter().map(|name| Key::new(Kind::Queue, &route.vhost, name));
        std::iter::once(Key::new(Kind::Exchange, &route.vhost, route.name.as_str())).chain(queues)
    }
}

/// What would take a scan of every route to find.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Index {
    /// Each queue's topic. A login sees all its topics side by side, so no two share a name.
    pub(super) queues: BTreeMap<String, RouteName>,
    /// By pair, the messages a second and the queues of the topics that are there or on their way.
    pub(super) promised: BTreeMap<PairName, (u64, u64)>,
    /// The routes, by pair and vhost.
    pub(crate) placed: BTreeMap<PairName, BTreeMap<String, Placed>>,
}

/// The routes in one vhost of one pair.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Placed {
    pub(crate) whole: BTreeSet<RouteName>,
    pub(crate) topics: BTreeSet<RouteName>,
}

impl Index {
    fn place(&mut self, Route { spec, topic, .. }: &Route, is_in: bool) {
        for pair in spec.pairs.keys() {
            let vhosts = self.placed.entry(pair.clone()).or_default();
            let placed = vhosts.entry(spec.vhost.clone()).or_default();
            let names = if topic.is_some() { &mut placed.topics } else { &mut placed.whole };
            match is_in {
                true => names.insert(spec.name.clone()),
                false => names.remove(&spec.name),
            };
            if *placed == Placed::default() {
                vhosts.remove(&spec.vhost);
            }
            if vhosts.is_empty() {
                self.placed.remove(pair);
            }
        }
    }
}

/// Each pair's part of `rate`, rounded up.
pub(crate) fn split(
    rate: u64,
    weights: &BTreeMap<PairName, u32>,
) -> impl Iterator<Item = (&PairName, u64)> {
    let total: u64 = weights.values().map(|weight| u64::from(*weight)).sum();
    let part = move |weight: u32| rate.saturating_mul(weight.into()).div_ceil(total.max(1));
    weights.iter().map(move |(pair, weight)| (pair, part(*weight)))
}

impl State {
    /// The pairs that `route` is on, or is moving to.
    pub(crate) fn destination<'a>(&'a self, route: &'a RouteSpec) -> &'a BTreeMap<PairName, u32> {
        self.moves.get(&route.name).map_or(&route.pairs, |moving| &moving.goal)
    }

    fn count(&self, name: &RouteName, index: &mut Index, is_in: bool) {
        let Some(route) = self.routes.get(name) else { return };
        index.place(route, is_in);
        let Some(topic) = &route.topic else { return };
        for queue in &topic.queues {
            match is_in {
                true => index.queues.insert(queue.clone(), name.clone()),
                false => index.queues.remove(queue),
            };
        }
        let step = if is_in { u64::saturating_add } else { u64::saturating_sub };
        for (pair, part) in split(topic.rate, self.destination(&route.spec)) {
            let (rate, queues) = index.promised.remove(pair).unwrap_or_default();
            let now = (step(rate, part), step(queues, topic.queues.len() as u64));
            index.promised.extend((now != (0, 0)).then(|| (pair.clone(), now)));
        }
    }

    /// Every change to a route, its topic or its move goes through here, so that the index holds.
    pub(crate) fn reindexing<T>(
        &mut self,
        name: &RouteName,
        change: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let mut index = std::mem::take(&mut self.apps.index);
        self.count(name, &mut index, false);
        let result = change(self);
        self.count(name, &mut index, true);
        self.apps.index = index;
        result
    }

    pub(crate) fn rebuild_index(&mut self) {
        let mut index = Index::default();
        self.routes.keys().for_each(|name| self.count(name, &mut index, true));
        self.apps.index = index;
    }

    pub(crate) fn edit_topic(&mut self, name: &RouteName, edit: impl FnOnce(&mut Topic)) {
        self.reindexing(name, |state| {
            if let Some(topic) = state.routes.get_mut(name).and_then(|route| route.topic.as_mut()) {
                edit(Arc::make_mut(topic));
            }
        });
    }

    /// Forgets a topic and its keys. Its exchange and queues stay on the brokers.
    pub(crate) fn remove_topic(
        &mut self,
        name: &RouteName,
        journal: &Journal,
    ) -> Result<(), Refusal> {
        let users = self
            .apps
            .applications
            .iter()
            .filter(|(_, own)| own.grants.get(name).is_some_and(Grant::has_rights));
        let users: Vec<&AppName> = users.map(|(application, _)| application).collect();
        if !users.is_empty() {
            return Err(Refusal::Unsafe(format!(
                "{name} is granted to {}; withdraw that first",
                some(&users)
            )));
        }
        let holders = self.apps.applications.iter_mut();
        let held: Vec<_> = holders
            .filter_map(|(app, own)| Some((app.clone(), own.grants.remove(name)?)))
            .collect();
        for (application, grant) in held {
            grant.key.into_iter().for_each(|id| self.remove_key(&id));
            self.touch_logins_of(&application, journal.revision);
        }
        self.touch_logins_on(name, journal.revision);
        self.reindexing(name, |state| (state.routes.remove(name), state.moves.remove(name)));
        Ok(())
    }
}
