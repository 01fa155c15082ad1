//! Reads all that a broker holds.

use std::collections::BTreeMap;
use std::ops::Range;
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering};

use futures::{StreamExt, TryStreamExt};
use serde_json::Value;
use tandem_core::scaling::Holdings;
use tandem_remoting::code::{self, reply};
use tandem_remoting::{Command, json};

use crate::broker::numbered;
use crate::server::{lacks, table};
use crate::{Broker, Trouble};

const HALVES: &str = "RMQ_SYS_TRANS_HALF_TOPIC";
const DELAYED: &str = "SCHEDULE_TOPIC_XXXX";
const TOPICS_AT_ONCE: usize = 8;
/// The seconds by which an idle timer trails the clock.
const TIMER_SLACK: i64 = 2;
/// The pulls that look for a checkpoint in one queue. Each passes over hundreds of acks.
const PULLS: usize = 100;

/// A broker's figures. Reading them makes it scan its whole timer wheel.
pub(crate) struct Figures(Value);

impl Figures {
    pub(crate) fn get<T: FromStr>(&self, name: &str) -> Result<T, Trouble> {
        self.0["table"][name].as_str().and_then(|text| text.parse().ok()).ok_or_else(|| lacks(name))
    }
}

type Queues = BTreeMap<u32, Range<u64>>;

struct Times {
    /// What was stored later is left out.
    until: u64,
    newest: AtomicU64,
}

fn unread(queue: &Range<u64>, offset: Option<&u64>) -> u64 {
    queue.end.saturating_sub(queue.start.max(offset.copied().unwrap_or_default()))
}

impl Broker {
    pub(crate) async fn figures(&self) -> Result<Figures, Trouble> {
        self.server.read(Command::request(code::RUNTIME), &[]).await.map(Figures)
    }

    /// The end of its commit log.
    pub async fn log_end(&self) -> Result<u64, Trouble> {
        self.figures().await?.get("commitLogMaxOffset")
    }

    async fn queues(&self, topic: &str, times: &Times) -> Result<Queues, Trouble> {
        let request = Command::request(code::TOPIC_OFFSETS).with("topic", topic);
        let (body, mut queues) =
            (self.server.read(request, &[reply::NO_TOPIC]).await?, Queues::new());
        if body.is_null() {
            return Ok(queues);
        }
        for (queue, offsets) in table(&body, "offsetTable")? {
            let number = |name: &str| offsets[name].as_u64().ok_or_else(|| lacks(name));
            let id = json::read(queue.as_bytes())
                .ok()
                .and_then(|queue| u32::try_from(queue["queueId"].as_u64()?).ok());
            let (id, mut end, stored) = (
                id.ok_or_else(|| lacks("queueId"))?,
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

    /// The topic is listed with 18 queues, however many levels there are.
    async fn delay_levels(&self, times: &Times) -> Result<Queues, Trouble> {
        let (mut levels, count) = (
            self.queues(DELAYED, times).await?,
            self.setting::<String>("messageDelayLevel")?.split_whitespace().count(),
        );
        for id in levels.len() as u32..count as u32 {
            levels.insert(
                id,
                self.offset(Command::request(code::MIN_OFFSET), DELAYED, id).await?
                    ..self.offset(Command::request(code::MAX_OFFSET), DELAYED, id).await?,
            );
        }
        Ok(levels)
    }

    async fn offset(&self, request: Command, topic: &str, queue: u32) -> Result<u64, Trouble> {
        let answer =
            self.server.call(request.with("topic", topic).with("queueId", queue), &[]).await?;
        answer.field("offset").and_then(|offset| offset.parse().ok()).ok_or_else(|| lacks("offset"))
    }

    /// Whether a checkpoint of pop lies in that part of a queue. Acks follow the last one for ever.
    async fn has_checkpoint(
        &self,
        topic: &str,
        queue: u32,
        mut part: Range<u64>,
    ) -> Result<bool, Trouble> {
        const WITH_SUBSCRIPTION: u32 = 4;
        for _ in 0..PULLS {
            if part.is_empty() {
                return Ok(false);
            }
            let fields = [
                ("consumerGroup", "TOOLS_CONSUMER"),
                ("topic", topic),
                ("subscription", "ck"),
                ("expressionType", "TAG"),
                ("maxMsgNums", "1"),
                ("commitOffset", "0"),
                ("suspendTimeoutMillis", "0"),
                ("subVersion", "0"),
            ];
            let request =
                fields.iter().fold(Command::request(code::PULL), |request, (name, value)| {
                    request.with(name, value)
                });
            let request = request
                .with("queueId", queue)
                .with("queueOffset", part.start)
                .with("sysFlag", WITH_SUBSCRIPTION);
            let answer = self
                .server
                .call(request, &[reply::NO_MESSAGE, reply::NO_MATCH, reply::OFFSET_MOVED])
                .await?;
            if answer.code == reply::OK {
                break;
            }
            part.start = answer
                .field("nextBeginOffset")
                .and_then(|next| next.parse().ok())
                .ok_or_else(|| lacks("nextBeginOffset"))?;
        }
        Ok(true)
    }

    /// One reading.
    pub async fn holdings(&self) -> Result<Holdings, Trouble> {
        self.holdings_at(u64::MAX).await
    }

    /// The same, with each queue ending where it did at that time.
    pub async fn holdings_at(&self, until: u64) -> Result<Holdings, Trouble> {
        let times = &Times { until, newest: AtomicU64::new(0) };
        let (figures, offsets) = (self.figures().await?, self.offsets().await?);
        let committed =
            |topic: &str, group: &str, id: u32| offsets.get(topic)?.get(group)?.get(&id);
        let (half_queues, timers) =
            (self.queues(HALVES, times).await?, self.queues("rmq_sys_wheel_timer", times).await?);
        let halves = half_queues
            .iter()
            .map(|(id, queue)| unread(queue, committed(HALVES, "CID_RMQ_SYS_TRANS", *id)))
            .sum();

        let delivered = numbered(
            &self.server.read(Command::request(code::DELAY_OFFSETS), &[]).await?["offsetTable"],
        );
        let levels = self.delay_levels(times).await?;
        let delayed = levels
            .iter()
            .map(|(id, queue)| unread(queue, delivered.get(&id.saturating_add(1))))
            .collect();

        let (revivals, mut checkpoints) =
            (format!("rmq_sys_REVIVE_LOG_{}", self.setting::<String>("brokerClusterName")?), 0);
        for (id, queue) in self.queues(&revivals, times).await? {
            // This group commits the last checkpoint that it has seen to, and not the next.
            let next = committed(&revivals, "CID_RMQ_SYS_REVIVE_GROUP", id)
                .map_or(0, |last| last.saturating_add(1));
            checkpoints += u64::from(
                self.has_checkpoint(&revivals, id, next.max(queue.start)..queue.end).await?,
            );
        }

        let inventory = self.inventory().await?;
        let topics: Vec<String> = inventory.topics.keys().cloned().collect();
        let queues = futures::stream::iter(topics).map(|topic| async move {
            self.queues(&topic, times).await.map(|queues| (topic, queues))
        });
        let [undispatched, untimed, timer_lag, timed] =
            ["dispatchBehindBytes", "timerOffsetBehind", "timerReadBehind", "timerCongestNum"]
                .map(|name| figures.get::<i64>(name));
        Ok(Holdings {
            inventory,
            log: figures.get::<i64>("commitLogMinOffset")?.try_into().unwrap_or_default()
                ..figures.get("commitLogMaxOffset")?,
            is_behind: undispatched? > 0 || timer_lag? > TIMER_SLACK,
            halves,
            timed: timed?.max(0).saturating_add(untimed?.max(0)).unsigned_abs(),
            delayed,
            checkpoints,
            queues: queues.buffer_unordered(TOPICS_AT_ONCE).try_collect().await?,
            deferred: [half_queues, timers, levels]
                .iter()
                .flat_map(Queues::values)
                .map(|queue| queue.end)
                .sum(),
            newest: times.newest.load(Ordering::Relaxed),
        })
    }
}
