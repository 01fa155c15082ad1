//! What a broker still holds, and whether that is nothing.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::ops::Range;
use std::time::Duration;

use super::inventory::{BROADCAST, DEAD_LETTERS, Inventory, PARKED, RETRY};
use crate::time::Tick;
use crate::words::some;

/// The mark of the commit log's end. No topic's name has a space.
pub(super) const LOG_END: &str = "the log";
/// The mark of the time at which the newest message was stored.
pub(super) const NEWEST: &str = "the time";
/// How far back the rate of consumption is taken.
const WINDOW: Duration = Duration::from_secs(60);

/// A group that has taken none of something for this long is shown as dead. Clients commit every 5 s.
const STALLED_AFTER: Duration = Duration::from_secs(15);

/// One reading of a broker.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Holdings {
    /// What it is set up with.
    pub inventory: Inventory,
    /// The bytes of its commit log, read before all else.
    pub log: Range<u64>,
    /// Whether its queues, or its timer, have yet to catch up with that.
    pub is_behind: bool,
    /// Transactions that it has not seen end.
    pub halves: u64,
    /// Timed messages, and pop's checkpoints that are not due.
    pub timed: u64,
    /// The messages that wait at each delay level, from the first.
    pub delayed: Vec<u64>,
    /// At least so many of pop's checkpoints are due, and have not been seen to.
    pub checkpoints: u64,
    /// The offsets in each queue of each topic.
    pub queues: BTreeMap<String, BTreeMap<u32, Range<u64>>>,
    /// The messages that have ever gone to its timers, its delay levels and its half transactions.
    pub deferred: u64,
    /// When the newest of all those was stored, by its own clock.
    pub newest: u64,
}

/// Something that keeps a broker from being called empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remain {
    /// What it is.
    pub what: String,
    /// How many messages, or zero if that cannot be told.
    pub count: u64,
    /// The word with which an operator can give it up, if they can.
    pub waiver: Option<String>,
    /// Whether it is for consumers to take.
    pub is_lag: bool,
    /// Whether it can end without a waiver.
    pub ends: bool,
}

impl fmt::Display for Remain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.count == 0 {
            f.write_str(&self.what)
        } else {
            write!(f, "{} {}", self.count, self.what)
        }
    }
}

impl Remain {
    fn passing(count: u64, what: &str) -> Self {
        Self { what: what.to_owned(), count, waiver: None, is_lag: false, ends: true }
    }

    fn lasting(count: u64, what: String, waiver: String) -> Self {
        Self { what, count, waiver: Some(waiver), is_lag: false, ends: false }
    }
}

impl Holdings {
    /// All that is left. A group that has never committed here has no row, so the rows of the
    /// `others` say who else is to read a topic.
    pub fn remains(&self, others: &[&Inventory]) -> Vec<Remain> {
        let counted = [
            (self.halves, "half transactions"),
            (self.timed, "timed messages and pops in flight"),
            (self.delayed.iter().sum(), "delayed messages and retries"),
            (self.checkpoints, "pops to be revived"),
        ];
        let mut remains: Vec<Remain> = counted
            .into_iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| Remain::passing(count, what))
            .collect();
        remains.extend(
            self.is_behind.then(|| Remain::passing(0, "messages that are not in their queues yet")),
        );
        remains.extend(self.inventory.settings.hides_pops.iter().map(|setting| {
            Remain::lasting(0, format!("any pops in flight, which {setting} hides"), "pop".into())
        }));
        for topic in self.queues.keys() {
            remains.extend(self.remains_of(topic, others));
        }
        remains
    }

    fn remains_of(&self, topic: &String, others: &[&Inventory]) -> Vec<Remain> {
        let queues =
            || self.queues.get(topic).into_iter().flatten().filter(|(_, queue)| queue.end > 0);
        let held: u64 = queues().map(|(_, queue)| queue.end.saturating_sub(queue.start)).sum();
        let all = others.iter().copied().chain([&self.inventory]);
        let groups: BTreeSet<&String> =
            all.filter_map(|one| one.offsets.get(topic)).flat_map(BTreeMap::keys).collect();
        if groups.is_empty() && held > 0 {
            return vec![match topic.strip_prefix(DEAD_LETTERS) {
                Some(group) => Remain::lasting(
                    held,
                    format!("dead letters of {group}"),
                    format!("dead-letters:{group}"),
                ),
                None if topic == PARKED => Remain::lasting(
                    held,
                    "transactions that were never settled".into(),
                    "parked-transactions".into(),
                ),
                None => Remain::lasting(
                    held,
                    format!("messages of {topic}, which no group reads"),
                    format!("topic:{topic}"),
                ),
            }];
        }
        let remain = |group: &String| {
            if let Some(group) = group.strip_suffix(BROADCAST) {
                // The broker forgets a client two minutes after it has gone.
                return (held > 0).then(|| {
                    Remain::lasting(
                        0,
                        format!(
                            "what a client of {group} may not have had of {topic} by broadcast"
                        ),
                        format!("broadcast:{group}"),
                    )
                });
            }
            let committed = self.inventory.offsets.get(topic).and_then(|groups| groups.get(group));
            // What has expired unread still counts: that is loss, and no progress.
            let lag = queues().map(|(id, queue)| {
                queue
                    .end
                    .saturating_sub(*committed.and_then(|it| it.get(id)).unwrap_or(&queue.start))
            });
            let what = if topic.starts_with(RETRY) {
                format!("retries for {group}")
            } else {
                format!("messages of {topic} for {group}")
            };
            Some(Remain {
                what,
                count: lag.sum(),
                waiver: Some(format!("group:{group}")),
                is_lag: true,
                ends: true,
            })
            .filter(|remain| remain.count > 0)
        };
        groups.into_iter().filter_map(remain).collect()
    }

    /// What a copy of this broker must have at least: the ends of its log and of each topic, and
    /// each group's row. A row's offsets are saved late, and a lower one only repeats messages.
    pub fn marks(&self) -> BTreeMap<String, u64> {
        let topics = self.queues.iter().map(|(name, queues)| {
            (format!("topic {name}"), queues.values().map(|queue| queue.end).sum())
        });
        let rows = self.inventory.offsets.iter().flat_map(|(topic, groups)| {
            groups.keys().map(move |group| (format!("the offsets of {group} on {topic}"), 0))
        });
        let rest =
            [("what is deferred".to_owned(), self.deferred), (NEWEST.to_owned(), self.newest)];
        topics.chain(rows).chain(rest).chain(self.log_mark()).collect()
    }

    /// The one mark that shows any write.
    pub fn log_mark(&self) -> BTreeMap<String, u64> {
        [(LOG_END.to_owned(), self.log.end)].into()
    }

    /// What it lacks of the `marks` of its former self.
    pub fn shortfall(&self, marks: &BTreeMap<String, u64>) -> Option<String> {
        let now = self.marks();
        let short = marks.iter().filter(|(name, _)| *name != NEWEST).filter_map(|(name, was)| {
            match now.get(name) {
                None => Some(format!("{name} is missing")),
                Some(is) => (is < was).then(|| format!("{name} ends at {is}, and did at {was}")),
            }
        });
        Some(short.collect::<Vec<_>>()).filter(|short| !short.is_empty()).map(|short| some(&short))
    }

    /// The longest that a delay level may still hold a message.
    pub(super) fn longest_delay(&self) -> Duration {
        let levels = self.inventory.settings.delays.iter().zip(&self.delayed);
        levels.filter(|(_, count)| **count > 0).map(|(delay, _)| *delay).max().unwrap_or_default()
    }
}

/// Follows the readings of one drain.
#[derive(Debug, Default)]
pub struct Pace {
    /// When, and the sum of all that was committed.
    samples: VecDeque<(Tick, u64)>,
    /// The log's end at the last reading, if that showed nothing to wait for.
    clean_at: Option<u64>,
    /// Each lag's last count, and since when it has not fallen.
    lags: BTreeMap<String, (u64, Tick)>,
}

impl Pace {
    /// No reading from before a fence counts as clean.
    pub fn begin_anew(&mut self) {
        self.clean_at = None;
    }

    /// Takes a reading, and marks the lags among what is `awaited` that do not fall. Gives whether the
    /// broker is empty: a message that moves from a timer to a queue can miss one reading, but not
    /// without growing the log.
    pub fn read(&mut self, holdings: &Holdings, awaited: &mut [Remain], now: Tick) -> bool {
        let lags = std::mem::take(&mut self.lags);
        for remain in awaited.iter_mut().filter(|remain| remain.is_lag) {
            let since = lags
                .get(&remain.what)
                .filter(|(count, _)| *count <= remain.count)
                .map_or(now, |(_, since)| *since);
            remain.ends = now < since + STALLED_AFTER;
            self.lags.insert(remain.what.clone(), (remain.count, since));
        }
        let rows = holdings.inventory.offsets.values().flat_map(BTreeMap::values);
        self.samples.push_back((
            now,
            rows.flat_map(BTreeMap::values).fold(0, |sum, offset| offset.saturating_add(sum)),
        ));
        self.samples.retain(|(at, _)| now.saturating_sub(*at) <= WINDOW);
        let before =
            std::mem::replace(&mut self.clean_at, awaited.is_empty().then_some(holdings.log.end));
        before.is_some() && before == self.clean_at
    }

    /// The messages that consumers have lately taken in a second.
    pub fn rate(&self) -> f64 {
        match self.samples.front().zip(self.samples.back()) {
            Some((first, last)) if last.0 > first.0 => {
                last.1.saturating_sub(first.1) as f64 / (last.0 - first.0).as_secs_f64()
            }
            _ => 0.0,
        }
    }

    /// How long what is `awaited` will take, if it is on its way. Timers do not show when they are
    /// due, and are left out.
    pub fn estimate(&self, holdings: &Holdings, awaited: &[Remain]) -> Option<Duration> {
        let lag: u64 =
            awaited.iter().filter(|remain| remain.is_lag).map(|remain| remain.count).sum();
        let reading = if lag == 0 {
            Duration::ZERO
        } else {
            Duration::try_from_secs_f64((lag as f64 / self.rate()).ceil()).ok()?
        };
        awaited.iter().all(|remain| remain.ends).then(|| reading.max(holdings.longest_delay()))
    }
}
