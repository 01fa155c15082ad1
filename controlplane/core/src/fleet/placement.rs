//! Works out each pair's spare capacity, and chooses pairs for topics.
//!
//! After a failover one cluster carries both sites' load. A pair's capacity is therefore that of its
//! smaller cluster, not the sum of the two.

use std::collections::BTreeMap;
use std::fmt;

use super::Fleet;
use super::weights::split_rate;
use crate::base::{PairName, RouteName, short_list};
use crate::spec::{Capacity, Federation, Mode, Sync};

/// A pair is hot when it uses at least this percentage of its capacity.
const HOT_PERCENT: u64 = 80;
/// Moves are suggested until a hot pair would use less than this percentage of its capacity.
const TARGET_PERCENT: u64 = 70;

/// The most moves that are suggested for one pair.
const MAX_SUGGESTIONS: usize = 10;

/// The measured load of a pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PairLoad {
    /// The messages per second that the pair's brokers count, in both sites together.
    pub rate: u64,
    /// The part of `rate` that edges report for the pair's topics.
    pub topic_rate: u64,
    /// The number of queues.
    pub queues: u64,
}

/// The load of each pair. A pair is left out if any of its clusters could not be read.
pub type PairLoads = BTreeMap<PairName, PairLoad>;

/// A pair's capacity, and how much of it is used or reserved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Headroom {
    /// The messages per second that the pair can carry, if the fleet file states it.
    pub capacity: Option<u64>,
    /// The messages per second that are reserved for the pair's topics.
    pub promised: u64,
    /// The messages per second that the pair carries, plus any that are reserved but unused.
    pub taken: u64,
    queue_capacity: Option<u64>,
    queues: u64,
}

impl Headroom {
    /// Returns the headroom after adding `rate` and `queues`, or the reason why they do not fit.
    pub(crate) fn reserve(self, rate: u64, queues: u64) -> Result<Self, String> {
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

    fn percent_used(&self) -> Option<u64> {
        self.taken.saturating_mul(100).checked_div(self.capacity?)
    }

    /// Whether the pair is near its capacity.
    pub fn is_hot(&self) -> bool {
        self.percent_used() >= Some(HOT_PERCENT)
    }
}

impl fmt::Display for Headroom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.capacity {
            Some(all) => {
                write!(f, "{} of the {all} messages a second that one site can carry", self.taken)
            }
            None => write!(f, "{} messages a second, with no capacity stated", self.taken),
        }
    }
}

/// A move that would reduce the load on a hot pair.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SuggestedMove {
    /// The topic.
    pub route: RouteName,
    /// The pair that is hot.
    pub from: PairName,
    /// A pair that would not be hot after the move.
    pub to: PairName,
    /// The messages per second that would move.
    pub rate: u64,
}

/// Each candidate pair's headroom, or the reason why the pair cannot take topics.
pub(crate) type Headrooms = BTreeMap<PairName, Result<Headroom, String>>;

impl Fleet {
    /// Returns a pair's headroom. Fails if the pair's load is not known.
    pub fn headroom(&self, name: &PairName, loads: &PairLoads) -> Result<Headroom, String> {
        let (pair, load) =
            self.pairs.get(name).zip(loads.get(name)).ok_or("its load cannot be read")?;
        let smallest = |of: fn(&Capacity) -> Option<u64>| {
            let clusters = pair.spec.clusters.iter().filter_map(|name| self.clusters.get(name));
            clusters.filter_map(|cluster| of(&cluster.spec.capacity)).min()
        };
        let (promised, queues) = self.index.promised.get(name).copied().unwrap_or_default();
        let non_topic_rate = load.rate.saturating_sub(load.topic_rate);
        Ok(Headroom {
            capacity: smallest(|capacity| capacity.messages_per_second),
            promised,
            taken: non_topic_rate.saturating_add(promised.max(load.topic_rate)),
            queue_capacity: smallest(|capacity| capacity.queues),
            queues: load.queues.max(queues),
        })
    }

    /// Returns each pair's share of the topics' rates. `actual` has the rates that edges report.
    pub fn topic_rates(&self, actual: &BTreeMap<RouteName, u64>) -> BTreeMap<&PairName, u64> {
        let mut rates: BTreeMap<&PairName, u64> = BTreeMap::new();
        for (route, rate) in
            actual.iter().filter_map(|(name, rate)| Some((self.routes.get(name)?, rate)))
        {
            for (pair, part) in split_rate(*rate, &route.spec.pairs) {
                let sum = rates.entry(pair).or_default();
                *sum = sum.saturating_add(part);
            }
        }
        rates
    }

    /// Fails with the reason if no route may be placed on the pair.
    pub(crate) fn check_open(&self, name: &PairName) -> Result<(), String> {
        match self.pairs.get(name) {
            None => Err("there is no such pair".into()),
            Some(_) if self.closed_pairs.contains(name) => {
                Err("it is closed because it was drained; run `tandem pair open` to open it again"
                    .into())
            }
            Some(_) if self.is_rocketmq(name) => Err("it is a RocketMQ pair".into()),
            Some(pair) if pair.spec.sync != Sync::Full => Err(r#"it needs sync = "full""#.into()),
            Some(_) => Ok(()),
        }
    }

    pub(crate) fn headrooms(
        &self,
        loads: &PairLoads,
        is_wanted: impl Fn(&PairName) -> bool,
    ) -> Headrooms {
        let headroom =
            |name: &PairName| self.check_open(name).and_then(|()| self.headroom(name, loads));
        self.pairs
            .keys()
            .filter(|name| is_wanted(name))
            .map(|name| (name.clone(), headroom(name)))
            .collect()
    }

    /// Chooses the best of `headrooms` for `rate` and `queues` more. Returns that pair, its headroom
    /// afterwards, and the number of pairs that had enough capacity.
    pub(crate) fn best_pair(
        &self,
        headrooms: &Headrooms,
        rate: u64,
        queues: u64,
    ) -> Result<(PairName, Headroom, usize), String> {
        let (mut fit, mut unfit) = (Vec::new(), Vec::new());
        for (name, headroom) in headrooms {
            match headroom.clone().and_then(|headroom| headroom.reserve(rate, queues)) {
                Ok(headroom) => fit.push((name, headroom)),
                Err(why) => unfit.push(format!("{name} ({why})")),
            }
        }
        // Single-active mode and exchange federation change how a topic behaves, so such pairs rank
        // lower. A user who wants one asks for it.
        let rank = |(name, headroom): &(&PairName, Headroom)| {
            let spec = self.pairs.get(*name).map(|pair| &pair.spec);
            let is_special = |mode: Mode, by: Federation| {
                mode != Mode::ActiveActive || by == Federation::Exchange
            };
            let kind =
                spec.map(|spec| (spec.clusters.len() < 2, is_special(spec.mode, spec.federation)));
            (
                kind,
                headroom.capacity.is_none(),
                headroom.percent_used(),
                headroom.taken,
                headroom.queues,
            )
        };
        let (name, headroom) =
            fit.iter().copied().min_by_key(rank).ok_or_else(|| short_list(&unfit))?;
        Ok((name.clone(), headroom, fit.len()))
    }

    /// Suggests moves that would reduce the load on the hot pairs, busiest topics first. `actual` has
    /// the rates that edges report for topics.
    pub fn suggest_moves(
        &self,
        loads: &PairLoads,
        actual: &BTreeMap<RouteName, u64>,
    ) -> Vec<SuggestedMove> {
        let (mut headrooms, mut suggestions) = (self.headrooms(loads, |_| true), Vec::new());
        for from in self.pairs.keys() {
            let Some(mut hot) = self.headroom(from, loads).ok().filter(Headroom::is_hot) else {
                continue;
            };
            let not_moving = self.routes.iter().filter(|(name, _)| !self.moves.contains_key(*name));
            let topics = not_moving.filter_map(|(name, route)| {
                let topic = route.topic.as_ref()?;
                let rate = topic.rate.max(actual.get(name).copied().unwrap_or_default());
                let (_, part) =
                    split_rate(rate, &route.spec.pairs).find(|(pair, _)| *pair == from)?;
                (part > 0).then_some((std::cmp::Reverse(part), name, topic.queues.len() as u64))
            });
            let (mut topics, before): (Vec<_>, usize) = (topics.collect(), suggestions.len());
            topics.sort();
            for (std::cmp::Reverse(rate), route, queues) in topics {
                if hot.percent_used() < Some(TARGET_PERCENT)
                    || suggestions.len() == before + MAX_SUGGESTIONS
                {
                    break;
                }
                let best = self.best_pair(&headrooms, rate, queues).ok();
                let Some((to, headroom, _)) = best.filter(|(_, headroom, _)| !headroom.is_hot())
                else {
                    continue;
                };
                headrooms.insert(to.clone(), Ok(headroom));
                hot.taken = hot.taken.saturating_sub(rate);
                suggestions.push(SuggestedMove {
                    route: route.clone(),
                    from: from.clone(),
                    to,
                    rate,
                });
            }
        }
        suggestions
    }
}
