//! Which pair has room. In a failover one cluster carries both sites, so a pair has the capacity
//! of its smaller cluster, and not that of both.

use std::collections::BTreeMap;
use std::fmt;

use super::Wish;
use super::topic::split;
use crate::command::Refusal;
use crate::fleet::{Capacity, Federation, Mode, Sync};
use crate::names::{PairName, RouteName};
use crate::state::State;
use crate::words::some;

/// The percentage of its capacity at which a pair is hot, and the one to which moves should bring it.
const HOT: u64 = 80;
const COOL: u64 = 70;

/// The moves that are suggested for one pair.
const SUGGESTIONS: usize = 10;

/// What a pair carries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Measured {
    /// The messages a second that its brokers count, in both sites together.
    pub rate: u64,
    /// The part of that which edges report for its topics.
    pub topic_rate: u64,
    /// Its queues.
    pub queues: u64,
}

/// The pairs whose every cluster could be read.
pub type Loads = BTreeMap<PairName, Measured>;

/// A pair's capacity, and how much of it is spoken for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    /// The messages a second that it can carry, if the fleet says.
    pub capacity: Option<u64>,
    /// What its topics have been promised.
    pub promised: u64,
    /// What it carries, with any part of that promise which is not in use.
    pub taken: u64,
    queue_capacity: Option<u64>,
    queues: u64,
}

impl Room {
    /// As it would be with that much more.
    pub(crate) fn take(self, rate: u64, queues: u64) -> Result<Self, String> {
        let (taken, all) = (self.taken.saturating_add(rate), self.queues.saturating_add(queues));
        if let Some(capacity) = self.capacity.filter(|capacity| rate > 0 && taken > *capacity) {
            let taken = self.taken;
            return Err(format!(
                "{taken} of its {capacity} messages a second are taken, and this needs {rate}"
            ));
        }
        if let Some(capacity) = self.queue_capacity.filter(|most| queues > 0 && all > *most) {
            return Err(format!(
                "it has {} of its {capacity} queues, and this needs {queues}",
                self.queues
            ));
        }
        Ok(Self { taken, queues: all, ..self })
    }

    fn percent(&self) -> Option<u64> {
        self.taken.saturating_mul(100).checked_div(self.capacity?)
    }

    /// Whether it is near its capacity.
    pub fn is_hot(&self) -> bool {
        self.percent() >= Some(HOT)
    }
}

impl fmt::Display for Room {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.capacity {
            Some(all) => {
                write!(f, "{} of the {all} messages a second that one site can carry", self.taken)
            }
            None => write!(f, "{} messages a second, with no capacity stated", self.taken),
        }
    }
}

/// A move that would cool a pair.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Suggestion {
    /// The topic.
    pub route: RouteName,
    /// The pair that is hot.
    pub from: PairName,
    /// One that would not be.
    pub to: PairName,
    /// The messages a second that would move.
    pub rate: u64,
}

/// The pairs that can take topics, each with its room or with why it has none.
pub(crate) type Rooms = BTreeMap<PairName, Result<Room, String>>;

impl State {
    /// Fails if what the pair carries is not known.
    pub fn room(&self, name: &PairName, loads: &Loads) -> Result<Room, String> {
        let (pair, load) =
            self.pairs.get(name).zip(loads.get(name)).ok_or("its load cannot be read")?;
        let least = |of: fn(&Capacity) -> Option<u64>| {
            let clusters = pair.spec.clusters.iter().filter_map(|name| self.clusters.get(name));
            clusters.filter_map(|cluster| of(&cluster.spec.capacity)).min()
        };
        let (promised, queues) = self.apps.index.promised.get(name).copied().unwrap_or_default();
        let others = load.rate.saturating_sub(load.topic_rate);
        Ok(Room {
            capacity: least(|capacity| capacity.messages_per_second),
            promised,
            taken: others.saturating_add(promised.max(load.topic_rate)),
            queue_capacity: least(|capacity| capacity.queues),
            queues: load.queues.max(queues),
        })
    }

    /// Each pair's part of the rates that edges report for topics.
    pub fn topic_rates(&self, actual: &BTreeMap<RouteName, u64>) -> BTreeMap<&PairName, u64> {
        let mut rates: BTreeMap<&PairName, u64> = BTreeMap::new();
        for (route, rate) in
            actual.iter().filter_map(|(name, rate)| Some((self.routes.get(name)?, rate)))
        {
            for (pair, part) in split(*rate, &route.spec.pairs) {
                let sum = rates.entry(pair).or_default();
                *sum = sum.saturating_add(part);
            }
        }
        rates
    }

    /// Why nothing may be put on the pair, if so.
    pub(crate) fn check_open(&self, name: &PairName) -> Result<(), String> {
        match self.pairs.get(name) {
            None => Err("there is no such pair".into()),
            Some(_) if self.apps.closed.contains(name) => {
                Err("it is closed since a drain; see `tandem pair open`".into())
            }
            Some(_) if self.is_rocketmq(name) => Err("it is RocketMQ".into()),
            Some(pair) if pair.spec.sync != Sync::Full => Err(r#"it needs sync = "full""#.into()),
            Some(_) => Ok(()),
        }
    }

    pub(crate) fn rooms(&self, loads: &Loads, is_wanted: impl Fn(&PairName) -> bool) -> Rooms {
        let room = |name: &PairName| self.check_open(name).and_then(|()| self.room(name, loads));
        self.pairs
            .keys()
            .filter(|name| is_wanted(name))
            .map(|name| (name.clone(), room(name)))
            .collect()
    }

    /// The best of `rooms` for that much more, as it would then be, and how many had room.
    pub(crate) fn best(
        &self,
        rooms: &Rooms,
        rate: u64,
        queues: u64,
    ) -> Result<(PairName, Room, usize), String> {
        let (mut fit, mut unfit) = (Vec::new(), Vec::new());
        for (name, room) in rooms {
            match room.clone().and_then(|room| room.take(rate, queues)) {
                Ok(room) => fit.push((name, room)),
                Err(why) => unfit.push(format!("{name} ({why})")),
            }
        }
        // Single-active pairs and exchange federation change how a topic behaves, so are asked for.
        let rank = |(name, room): &(&PairName, Room)| {
            let spec = self.pairs.get(*name).map(|pair| &pair.spec);
            let is_special = |mode: Mode, by: Federation| {
                mode != Mode::ActiveActive || by == Federation::Exchange
            };
            let kind =
                spec.map(|spec| (spec.clusters.len() < 2, is_special(spec.mode, spec.federation)));
            (kind, room.capacity.is_none(), room.percent(), room.taken, room.queues)
        };
        let (name, room) = fit.iter().copied().min_by_key(rank).ok_or_else(|| some(&unfit))?;
        Ok((name.clone(), room, fit.len()))
    }

    /// The pair for a new topic, and why.
    pub fn place(&self, wish: &Wish, loads: &Loads) -> Result<(PairName, String), Refusal> {
        if wish.adopt {
            let only = self.pairs.keys().next().filter(|_| self.pairs.len() == 1);
            let pair = wish.pair.as_ref().or(only);
            let pair =
                pair.ok_or_else(|| Refusal::invalid("pair", "say which has the exchange"))?;
            return match self.pairs.get(pair).map(|pair| pair.spec.sync) {
                Some(Sync::Full) => Ok((pair.clone(), format!("adopted on {pair}"))),
                _ => Err(Refusal::Unsafe(format!(r#"{pair} needs sync = "full""#))),
            };
        }
        let rooms = self.rooms(loads, |name| wish.pair.as_ref().is_none_or(|pair| pair == name));
        let rate = if wish.producers.is_empty() { 0 } else { wish.rate };
        let (pair, room, choices) =
            self.best(&rooms, rate, wish.queues.len() as u64).map_err(|why| {
                Refusal::Unsafe(format!("no pair has room, so nothing has changed: {why}"))
            })?;
        let why = match (&wish.pair, choices) {
            (Some(_), _) => "as requested".to_owned(),
            (None, 1) => "the only pair with room".to_owned(),
            (None, _) => format!("the best of {choices} pairs with room"),
        };
        Ok((pair.clone(), format!("placed on {pair}, {why}; it then has {room}")))
    }

    /// Moves that would cool the hot pairs, the busiest topics first. `actual` has topics' rates.
    pub fn suggest(&self, loads: &Loads, actual: &BTreeMap<RouteName, u64>) -> Vec<Suggestion> {
        let (mut rooms, mut suggestions) = (self.rooms(loads, |_| true), Vec::new());
        for from in self.pairs.keys() {
            let Some(mut hot) = self.room(from, loads).ok().filter(Room::is_hot) else { continue };
            let still = self.routes.iter().filter(|(name, _)| !self.moves.contains_key(*name));
            let topics = still.filter_map(|(name, route)| {
                let topic = route.topic.as_ref()?;
                let rate = topic.rate.max(actual.get(name).copied().unwrap_or_default());
                let (_, part) = split(rate, &route.spec.pairs).find(|(pair, _)| *pair == from)?;
                (part > 0).then_some((std::cmp::Reverse(part), name, topic.queues.len() as u64))
            });
            let (mut topics, before): (Vec<_>, usize) = (topics.collect(), suggestions.len());
            topics.sort();
            for (std::cmp::Reverse(rate), route, queues) in topics {
                if hot.percent() < Some(COOL) || suggestions.len() == before + SUGGESTIONS {
                    break;
                }
                let best = self.best(&rooms, rate, queues).ok();
                let Some((to, room, _)) = best.filter(|(_, room, _)| !room.is_hot()) else {
                    continue;
                };
                rooms.insert(to.clone(), Ok(room));
                hot.taken = hot.taken.saturating_sub(rate);
                suggestions.push(Suggestion { route: route.clone(), from: from.clone(), to, rate });
            }
        }
        suggestions
    }
}
