//! Reads everything that a broker still holds: queued, delayed and timed messages, open transactions and pop
//! checkpoints.

use std::collections::BTreeMap;
use std::ops::Range;
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use serde_json::Value;
use tandem_core::scaling::{BrokerContents, Inventory};
use tandem_remoting::code::{self, reply};
use tandem_remoting::{Command, json};

use crate::broker::{is_own_group, numbered};
use crate::client::{missing_field, table};
use crate::messages::{NOTHING_PULLED, next_offset, pull_request};
use crate::{Broker, RemotingError};

const HALF_TOPIC: &str = "RMQ_SYS_TRANS_HALF_TOPIC";
const DELAY_TOPIC: &str = "SCHEDULE_TOPIC_XXXX";
const TOPICS_AT_ONCE: usize = 8;
/// How many seconds an idle broker's timer may lag behind the clock.
const TIMER_SLACK: i64 = 2;
/// The most pulls spent looking for a pop checkpoint in one queue. Each pull skips hundreds of acks.
const MAX_PULLS: usize = 100;

/// A broker's runtime statistics. Reading them makes the broker scan its whole timer wheel.
pub(crate) struct RuntimeStats(Value);

impl RuntimeStats {
    pub(crate) fn get<T: FromStr>(&self, name: &str) -> Result<T, RemotingError> {
        self.0["table"][name]
            .as_str()
            .and_then(|text| text.parse().ok())
            .ok_or_else(|| missing_field(name))
    }
}

type Queues = BTreeMap<u32, Range<u64>>;

struct TimeBounds {
    /// Messages stored after this time, in milliseconds since 1970, are left out.
    until: u64,
    /// The latest store time in the queues read so far.
    newest: AtomicU64,
}

impl TimeBounds {
    fn until(until: u64) -> Self {
        Self { until, newest: AtomicU64::new(0) }
    }
}

fn unread(queue: &Range<u64>, offset: Option<&u64>) -> u64 {
    queue.end.saturating_sub(queue.start.max(offset.copied().unwrap_or_default()))
}

impl Broker {
    pub(crate) async fn runtime_stats(&self) -> Result<RuntimeStats, RemotingError> {
        self.client.read(Command::request(code::RUNTIME), &[]).await.map(RuntimeStats)
    }

    /// Returns the offset at which the broker's commit log ends.
    pub async fn log_end(&self) -> Result<u64, RemotingError> {
        self.runtime_stats().await?.get("commitLogMaxOffset")
    }

    async fn queues(&self, topic: &str, times: &TimeBounds) -> Result<Queues, RemotingError> {
        let request = Command::request(code::TOPIC_OFFSETS).with("topic", topic);
        let (body, mut queues) =
            (self.client.read(request, &[reply::NO_TOPIC]).await?, Queues::new());
        if body.is_null() {
            return Ok(queues);
        }
        for (queue, offsets) in table(&body, "offsetTable")? {
            let number = |name: &str| offsets[name].as_u64().ok_or_else(|| missing_field(name));
            let id = json::read(queue.as_bytes())
                .ok()
                .and_then(|queue| u32::try_from(queue["queueId"].as_u64()?).ok());
            let (id, mut end, stored) = (
                id.ok_or_else(|| missing_field("queueId"))?,
                number("maxOffset")?,
                number("lastUpdateTimestamp").unwrap_or_default(),
            );
            if stored > times.until {
                end = self
                    .offset(
                        Command::request(code::SEARCH_OFFSET).with("timestamp", times.until + 1),
                        topic,
                        id,
                    )
                    .await?;
            }
            times.newest.fetch_max(stored, Ordering::Relaxed);
            queues.insert(id, number("minOffset")?..end);
        }
        Ok(queues)
    }

    /// Returns the offsets of each delay level's queue. The broker lists 18 queues however many levels it
    /// has, so any further levels are read one by one.
    async fn delay_levels(&self, times: &TimeBounds) -> Result<Queues, RemotingError> {
        let (mut levels, count) = (
            self.queues(DELAY_TOPIC, times).await?,
            self.setting::<String>("messageDelayLevel")?.split_whitespace().count(),
        );
        for id in levels.len() as u32..count as u32 {
            levels.insert(
                id,
                self.offset(Command::request(code::MIN_OFFSET), DELAY_TOPIC, id).await?
                    ..self.offset(Command::request(code::MAX_OFFSET), DELAY_TOPIC, id).await?,
            );
        }
        Ok(levels)
    }

    pub(crate) async fn offset(
        &self,
        request: Command,
        topic: &str,
        queue: u32,
    ) -> Result<u64, RemotingError> {
        let answer =
            self.client.call(request.with("topic", topic).with("queueId", queue), &[]).await?;
        answer
            .field("offset")
            .and_then(|offset| offset.parse().ok())
            .ok_or_else(|| missing_field("offset"))
    }

    /// Whether `part` of a queue holds a pop checkpoint. The queue's length cannot show that, since acks that
    /// follow the last checkpoint stay unread forever. Also returns true if the search gives up.
    async fn has_checkpoint(
        &self,
        topic: &str,
        queue: u32,
        mut part: Range<u64>,
    ) -> Result<bool, RemotingError> {
        for _ in 0..MAX_PULLS {
            if part.is_empty() {
                return Ok(false);
            }
            let request = pull_request((topic, queue, part.start), "ck", 1, Duration::ZERO);
            let answer = self.client.call(request, &NOTHING_PULLED).await?;
            if answer.code == reply::OK {
                break;
            }
            part.start = next_offset(&answer)?;
        }
        Ok(true)
    }

    async fn all_queues(
        &self,
        inventory: &Inventory,
        times: &TimeBounds,
    ) -> Result<BTreeMap<String, Queues>, RemotingError> {
        let topics: Vec<String> = inventory.topics.keys().cloned().collect();
        let queues = futures::stream::iter(topics).map(|topic| async move {
            self.queues(&topic, times).await.map(|queues| (topic, queues))
        });
        queues.buffer_unordered(TOPICS_AT_ONCE).try_collect().await
    }

    /// Returns how many messages wait for consumers, and how many applications have ever sent. Unlike [`Self::contents`], it
    /// does not read the statistics.
    pub async fn lag(&self) -> Result<(u64, u64), RemotingError> {
        let inventory = self.inventory().await?;
        let queues = self.all_queues(&inventory, &TimeBounds::until(u64::MAX)).await?;
        let ranges =
            inventory.user_topics().filter_map(|it| queues.get(it)).flat_map(Queues::values);
        let stored = ranges.map(|it| it.end).fold(0, u64::saturating_add);
        let remainders = BrokerContents { inventory, queues, ..Default::default() }.remainders(&[]);
        Ok((
            remainders.iter().filter(|it| it.is_lag).map(|remainder| remainder.count).sum(),
            stored,
        ))
    }

    /// Returns the range of offsets in each queue of `topic`, and the offsets that each group has committed on it.
    pub async fn topic_progress(
        &self,
        topic: &str,
    ) -> Result<(Queues, BTreeMap<String, BTreeMap<u32, u64>>), RemotingError> {
        let queues = self.queues(topic, &TimeBounds::until(u64::MAX)).await?;
        let mut readers = self.offsets().await?.remove(topic).unwrap_or_default();
        readers.retain(|group, _| !is_own_group(group));
        Ok((queues, readers))
    }

    /// Reads what the broker holds now.
    pub async fn contents(&self) -> Result<BrokerContents, RemotingError> {
        self.contents_at(u64::MAX).await
    }

    /// Like [`Self::contents`], but each queue ends where it did at `until`, in milliseconds since 1970.
    pub async fn contents_at(&self, until: u64) -> Result<BrokerContents, RemotingError> {
        let times = &TimeBounds::until(until);
        let (stats, offsets) = (self.runtime_stats().await?, self.offsets().await?);
        let committed =
            |topic: &str, group: &str, id: u32| offsets.get(topic)?.get(group)?.get(&id);
        let (half_queues, timers) = (
            self.queues(HALF_TOPIC, times).await?,
            self.queues("rmq_sys_wheel_timer", times).await?,
        );
        let halves = half_queues
            .iter()
            .map(|(id, queue)| unread(queue, committed(HALF_TOPIC, "CID_RMQ_SYS_TRANS", *id)))
            .sum();

        let delivered = numbered(
            &self.client.read(Command::request(code::DELAY_OFFSETS), &[]).await?["offsetTable"],
        );
        let levels = self.delay_levels(times).await?;
        let delayed = levels
            .iter()
            .map(|(id, queue)| unread(queue, delivered.get(&id.saturating_add(1))))
            .collect();

        let (revivals, mut checkpoints) =
            (format!("rmq_sys_REVIVE_LOG_{}", self.setting::<String>("brokerClusterName")?), 0);
        for (id, queue) in self.queues(&revivals, times).await? {
            // Unlike other groups, this one commits the offset of the last checkpoint handled, not of the
            // next.
            let next = committed(&revivals, "CID_RMQ_SYS_REVIVE_GROUP", id)
                .map_or(0, |last| last.saturating_add(1));
            checkpoints += u64::from(
                self.has_checkpoint(&revivals, id, next.max(queue.start)..queue.end).await?,
            );
        }

        let inventory = self.inventory().await?;
        let queues = self.all_queues(&inventory, times).await?;
        let [undispatched, untimed, timer_lag, timed] =
            ["dispatchBehindBytes", "timerOffsetBehind", "timerReadBehind", "timerCongestNum"]
                .map(|name| stats.get::<i64>(name));
        Ok(BrokerContents {
            inventory,
            log: stats.get::<i64>("commitLogMinOffset")?.try_into().unwrap_or_default()
                ..stats.get("commitLogMaxOffset")?,
            is_behind: undispatched? > 0 || timer_lag? > TIMER_SLACK,
            half_messages: halves,
            timed: timed?.max(0).saturating_add(untimed?.max(0)).unsigned_abs(),
            delayed,
            checkpoints,
            queues,
            deferred: [half_queues, timers, levels]
                .iter()
                .flat_map(Queues::values)
                .map(|queue| queue.end)
                .sum(),
            newest_stored_at: times.newest.load(Ordering::Relaxed),
        })
    }
}
