//! What a broker still holds, and whether a drain has emptied it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::ops::Range;
use std::time::Duration;

use tandem_names::{DEAD_LETTER_PREFIX, RETRY_PREFIX};

use super::inventory::{BROADCAST_SUFFIX, Inventory, PARKED_TRANSACTIONS_TOPIC};
use crate::base::{Tick, short_list};

/// The name of the mark for the end of the commit log. It cannot clash with a topic's name, which has no spaces.
pub(crate) const LOG_END_MARK: &str = "the log";
/// The name of the mark for the time at which the newest message was stored.
pub(crate) const NEWEST_MESSAGE_MARK: &str = "the time";
/// The period over which the rate of consumption is measured.
const RATE_WINDOW: Duration = Duration::from_secs(60);

/// A group whose lag has not fallen for this long is shown as dead. Clients commit their offsets every 5 s.
const STALLED_AFTER: Duration = Duration::from_secs(15);

/// One reading of the messages that a broker holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BrokerContents {
    /// The broker's settings, topics, groups and offsets.
    pub inventory: Inventory,
    /// The byte range of the commit log. It is read before everything else.
    pub log: Range<u64>,
    /// Whether the broker's queues or its timer have not yet caught up with the commit log.
    pub is_behind: bool,
    /// The number of half messages: transactions that are neither committed nor rolled back.
    pub half_messages: u64,
    /// The number of timed messages, including pop checkpoints that are not yet due.
    pub timed: u64,
    /// The number of messages waiting at each delay level, starting with the first level.
    pub delayed: Vec<u64>,
    /// A lower bound on the number of pop checkpoints that are due and have not been processed.
    pub checkpoints: u64,
    /// The range of offsets in each queue, by topic and queue id.
    pub queues: BTreeMap<String, BTreeMap<u32, Range<u64>>>,
    /// The number of messages ever written to the broker's timers, delay levels and half-message queues.
    pub deferred: u64,
    /// When the newest message in any of these queues was stored, by the broker's clock.
    pub newest_stored_at: u64,
}

/// Something that a broker still holds, which keeps it from counting as empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remainder {
    /// A description for people.
    pub description: String,
    /// The number of messages, or zero if it is unknown.
    pub count: u64,
    /// The waiver with which an operator can give these messages up, if there is one.
    pub waiver: Option<String>,
    /// Whether this is a group's lag, which consumers are expected to clear.
    pub is_lag: bool,
    /// Whether this can clear without a waiver.
    pub can_clear: bool,
}

impl fmt::Display for Remainder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.count == 0 {
            f.write_str(&self.description)
        } else {
            write!(f, "{} {}", self.count, self.description)
        }
    }
}

impl Remainder {
    fn transient(count: u64, description: &str) -> Self {
        Self {
            description: description.to_owned(),
            count,
            waiver: None,
            is_lag: false,
            can_clear: true,
        }
    }

    fn needing_waiver(count: u64, description: String, waiver: String) -> Self {
        Self { description, count, waiver: Some(waiver), is_lag: false, can_clear: false }
    }
}

impl BrokerContents {
    /// Returns everything that the broker still holds. A group that has never committed an offset on this broker is
    /// unknown to it, so the offsets on the `others` show which further groups should read each topic.
    pub fn remainders(&self, others: &[&Inventory]) -> Vec<Remainder> {
        let counted = [
            (self.half_messages, "half transactions"),
            (self.timed, "timed messages and pops in flight"),
            (self.delayed.iter().sum(), "delayed messages and retries"),
            (self.checkpoints, "pops to be revived"),
        ];
        let mut remainders: Vec<Remainder> = counted
            .into_iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, description)| Remainder::transient(count, description))
            .collect();
        remainders.extend(
            self.is_behind
                .then(|| Remainder::transient(0, "messages that are not in their queues yet")),
        );
        remainders.extend(self.inventory.settings.hidden_pop_setting.iter().map(|setting| {
            Remainder::needing_waiver(
                0,
                format!("any pops in flight, which {setting} hides"),
                "pop".into(),
            )
        }));
        for topic in self.queues.keys() {
            remainders.extend(self.topic_remainders(topic, others));
        }
        remainders
    }

    fn topic_remainders(&self, topic: &String, others: &[&Inventory]) -> Vec<Remainder> {
        let queues =
            || self.queues.get(topic).into_iter().flatten().filter(|(_, queue)| queue.end > 0);
        let held: u64 = queues().map(|(_, queue)| queue.end.saturating_sub(queue.start)).sum();
        let all = others.iter().copied().chain([&self.inventory]);
        let groups: BTreeSet<&String> =
            all.filter_map(|one| one.offsets.get(topic)).flat_map(BTreeMap::keys).collect();
        if groups.is_empty() && held > 0 {
            return vec![match topic.strip_prefix(DEAD_LETTER_PREFIX) {
                Some(group) => Remainder::needing_waiver(
                    held,
                    format!("dead letters of {group}"),
                    format!("dead-letters:{group}"),
                ),
                None if topic == PARKED_TRANSACTIONS_TOPIC => Remainder::needing_waiver(
                    held,
                    "transactions that were never settled".into(),
                    "parked-transactions".into(),
                ),
                None => Remainder::needing_waiver(
                    held,
                    format!("messages of {topic}, which no group reads"),
                    format!("topic:{topic}"),
                ),
            }];
        }
        let remainder = |group: &String| {
            if let Some(group) = group.strip_suffix(BROADCAST_SUFFIX) {
                // The broker forgets a broadcast client two minutes after it has gone, so its lag cannot be known.
                return (held > 0).then(|| {
                    Remainder::needing_waiver(
                        0,
                        format!(
                            "what a client of {group} may not have had of {topic} by broadcast"
                        ),
                        format!("broadcast:{group}"),
                    )
                });
            }
            let committed = self.inventory.offsets.get(topic).and_then(|groups| groups.get(group));
            // Messages that expired unread still count as lag, because they are lost rather than consumed.
            let lag = queues().map(|(id, queue)| {
                queue
                    .end
                    .saturating_sub(*committed.and_then(|it| it.get(id)).unwrap_or(&queue.start))
            });
            let description = if topic.starts_with(RETRY_PREFIX) {
                format!("retries for {group}")
            } else {
                format!("messages of {topic} for {group}")
            };
            Some(Remainder {
                description,
                count: lag.sum(),
                waiver: Some(format!("group:{group}")),
                is_lag: true,
                can_clear: true,
            })
            .filter(|remainder| remainder.count > 0)
        };
        groups.into_iter().filter_map(remainder).collect()
    }

    /// Returns the broker's marks: named values that a complete copy of the broker must reach.
    ///
    /// They include the end of the commit log, the end of each topic, and an entry for each group that has offsets
    /// on a topic. A group's mark is zero, because the broker saves offsets late and a lower offset only repeats
    /// messages.
    pub fn marks(&self) -> BTreeMap<String, u64> {
        let topics = self.queues.iter().map(|(name, queues)| {
            (format!("topic {name}"), queues.values().map(|queue| queue.end).sum())
        });
        let rows = self.inventory.offsets.iter().flat_map(|(topic, groups)| {
            groups.keys().map(move |group| (format!("the offsets of {group} on {topic}"), 0))
        });
        let rest = [
            ("what is deferred".to_owned(), self.deferred),
            (NEWEST_MESSAGE_MARK.to_owned(), self.newest_stored_at),
        ];
        topics.chain(rows).chain(rest).chain(self.log_mark()).collect()
    }

    /// Returns only the mark for the end of the commit log, which every write changes.
    pub fn log_mark(&self) -> BTreeMap<String, u64> {
        [(LOG_END_MARK.to_owned(), self.log.end)].into()
    }

    /// Describes where the broker falls short of the `marks` recorded earlier. Returns `None` if it reaches them
    /// all.
    pub fn shortfall(&self, marks: &BTreeMap<String, u64>) -> Option<String> {
        let now = self.marks();
        let short = marks.iter().filter(|(name, _)| *name != NEWEST_MESSAGE_MARK).filter_map(
            |(name, was)| match now.get(name) {
                None => Some(format!("{name} is missing")),
                Some(is) => (is < was)
                    .then(|| format!("{name} ends at {is}, but ended at {was} before the move")),
            },
        );
        Some(short.collect::<Vec<_>>())
            .filter(|short| !short.is_empty())
            .map(|short| short_list(&short))
    }

    /// Returns the longest delay among the delay levels that still hold a message.
    pub(crate) fn longest_delay(&self) -> Duration {
        let levels = self.inventory.settings.delays.iter().zip(&self.delayed);
        levels.filter(|(_, count)| **count > 0).map(|(delay, _)| *delay).max().unwrap_or_default()
    }
}

/// Tracks the progress of one drain. Call [`Self::observe`] with each reading, then ask for the rate or the
/// estimate.
#[derive(Debug, Default)]
pub struct DrainRate {
    /// The time of each recent reading, with the sum of all committed offsets.
    samples: VecDeque<(Tick, u64)>,
    /// The end of the commit log at the last reading, if that reading showed nothing to wait for.
    clean_at: Option<u64>,
    /// For each lag, its last count and the time since which it has not fallen.
    lags: BTreeMap<String, (u64, Tick)>,
}

impl DrainRate {
    /// Forgets that the last reading was clean. A reading from before the broker was fenced does not show that it is
    /// empty.
    pub fn forget_clean_reading(&mut self) {
        self.clean_at = None;
    }

    /// Records a reading, and marks the lags in `awaited` that have stalled.
    ///
    /// Returns whether the broker is empty, which takes two clean readings in a row with the same end of the log.
    /// One reading can miss a message that is moving from a timer to a queue, but that move makes the log grow.
    pub fn observe(
        &mut self,
        contents: &BrokerContents,
        awaited: &mut [Remainder],
        now: Tick,
    ) -> bool {
        let lags = std::mem::take(&mut self.lags);
        for remainder in awaited.iter_mut().filter(|remainder| remainder.is_lag) {
            let since = lags
                .get(&remainder.description)
                .filter(|(count, _)| *count <= remainder.count)
                .map_or(now, |(_, since)| *since);
            remainder.can_clear = now < since + STALLED_AFTER;
            self.lags.insert(remainder.description.clone(), (remainder.count, since));
        }
        let rows = contents.inventory.offsets.values().flat_map(BTreeMap::values);
        self.samples.push_back((
            now,
            rows.flat_map(BTreeMap::values).fold(0, |sum, offset| offset.saturating_add(sum)),
        ));
        self.samples.retain(|(at, _)| now.saturating_sub(*at) <= RATE_WINDOW);
        let before =
            std::mem::replace(&mut self.clean_at, awaited.is_empty().then_some(contents.log.end));
        before.is_some() && before == self.clean_at
    }

    /// Returns the number of messages a second that consumers have recently consumed.
    pub fn rate(&self) -> f64 {
        match self.samples.front().zip(self.samples.back()) {
            Some((first, last)) if last.0 > first.0 => {
                last.1.saturating_sub(first.1) as f64 / (last.0 - first.0).as_secs_f64()
            }
            _ => 0.0,
        }
    }

    /// Estimates how long `awaited` will take to clear. Returns `None` if some of it is not clearing. Timed messages
    /// are left out, because the broker does not show when they are due.
    pub fn estimate(&self, contents: &BrokerContents, awaited: &[Remainder]) -> Option<Duration> {
        let lag: u64 = awaited
            .iter()
            .filter(|remainder| remainder.is_lag)
            .map(|remainder| remainder.count)
            .sum();
        let reading = if lag == 0 {
            Duration::ZERO
        } else {
            Duration::try_from_secs_f64((lag as f64 / self.rate()).ceil()).ok()?
        };
        awaited
            .iter()
            .all(|remainder| remainder.can_clear)
            .then(|| reading.max(contents.longest_delay()))
    }
}

/// Returns the offset up to which every group has read the queue `id`, whose messages span `queue`, and the group that
/// has read least. `readers` has the offsets that groups have committed on the queue's topic and broker.
///
/// A queue that no group reads counts as unread, since a group may yet begin. Broadcast groups are left out, because
/// their offsets are with the clients. So is whatever the `waivers` of a drain give up.
pub fn read_offset<'a>(
    readers: &'a BTreeMap<String, BTreeMap<u32, u64>>,
    (topic, id, queue): (&str, u32, &Range<u64>),
    waivers: &BTreeSet<String>,
) -> (u64, Option<&'a String>) {
    let awaited = readers.iter().filter(|(group, _)| {
        !group.ends_with(BROADCAST_SUFFIX) && !waivers.contains(&format!("group:{group}"))
    });
    let read = |offsets: &BTreeMap<u32, u64>| queue.start.max(*offsets.get(&id).unwrap_or(&0));
    match awaited.map(|(group, offsets)| (read(offsets), Some(group))).min() {
        Some(slowest) => slowest,
        None if readers.is_empty() && !waivers.contains(&format!("topic:{topic}")) => {
            (queue.start, None)
        }
        None => (queue.end, None),
    }
}
