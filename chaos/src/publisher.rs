//! A publisher that does not set `mandatory`, and so believes every confirm. It connects again after an error.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures::StreamExt;
use lapin::options::QueueDeclareOptions;
use lapin::{BasicProperties, Connection};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::{Broker, PASSWORD, USERNAME, WAIT_LIMIT, eventually};

/// The pause between an answer and the next message.
const PACE: Duration = Duration::from_millis(20);
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);

/// What became of a publisher's messages.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PublishCounts {
    /// How many were confirmed.
    pub confirmed: usize,
    /// How many were confirmed, and yet are in no queue.
    pub lost: usize,
    /// How many were nacked.
    pub nacked: usize,
    /// The errors that ended the publisher's connections.
    pub errors: BTreeSet<String>,
}

#[derive(Default)]
struct Record {
    sent: u64,
    confirmed: BTreeSet<u64>,
    counts: PublishCounts,
}

/// Publishes numbered messages, one at a time, and consumes none. [`Self::finish`] then looks for them in the
/// queue.
pub struct Publisher {
    record: Arc<Mutex<Record>>,
    queue: String,
    finishing: CancellationToken,
    task: AbortOnDropHandle<()>,
}

async fn publish(
    (url, exchange, queue): (&str, &str, &str),
    declares: bool,
    record: &Mutex<Record>,
    finishing: &CancellationToken,
) -> anyhow::Result<()> {
    let connection = Connection::connect(url, Default::default()).await?;
    let channel = connection.create_channel().await?;
    channel.confirm_select(Default::default()).await?;
    if declares {
        channel
            .queue_declare(queue.into(), QueueDeclareOptions::durable(), Default::default())
            .await?;
    }
    while !finishing.is_cancelled() {
        let number = {
            let mut record = record.lock();
            record.sent += 1;
            record.sent
        };
        let (body, persistent) =
            (number.to_string(), BasicProperties::default().with_delivery_mode(2));
        let sent = channel.basic_publish(
            exchange.into(),
            queue.into(),
            Default::default(),
            body.as_bytes(),
            persistent,
        );
        match sent.await?.await?.is_ack() {
            true => _ = record.lock().confirmed.insert(number),
            false => record.lock().counts.nacked += 1,
        }
        sleep(PACE).await;
    }
    Ok(())
}

/// Consumes all that the queue holds, and returns the messages' numbers.
async fn drain(broker: &Broker, queue: &str) -> anyhow::Result<Vec<u64>> {
    let url = format!("amqp://{USERNAME}:{PASSWORD}@{}/%2f", broker.name());
    let connection = Connection::connect(&url, Default::default()).await?;
    let channel = connection.create_channel().await?;
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    let count =
        channel.queue_declare(queue.into(), passive, Default::default()).await?.message_count();
    let deliveries = channel
        .basic_consume(queue.into(), "".into(), Default::default(), Default::default())
        .await?;
    let (mut deliveries, mut numbers) = (deliveries.take(count as usize), Vec::new());
    while let Some(delivery) = timeout(WAIT_LIMIT, deliveries.next()).await?.transpose()? {
        numbers.push(std::str::from_utf8(&delivery.data)?.parse()?);
        delivery.ack(Default::default()).await?;
    }
    connection.close(200, "".into()).await?;
    Ok(numbers)
}

impl Publisher {
    /// Starts publishing to `exchange`, with the queue's name as the routing key. If `declares` is set, each
    /// new connection declares that durable queue.
    pub fn start(url: &str, exchange: &str, queue: &str, declares: bool) -> Self {
        let (record, finishing) = (Arc::<Mutex<Record>>::default(), CancellationToken::new());
        let (own, stop, names) =
            (Arc::clone(&record), finishing.clone(), [url, exchange, queue].map(String::from));
        let task = tokio::spawn(async move {
            while let Err(error) =
                publish((&names[0], &names[1], &names[2]), declares, &own, &stop).await
            {
                own.lock().counts.errors.insert(error.to_string());
                if stop.run_until_cancelled(sleep(RECONNECT_PAUSE)).await.is_none() {
                    return;
                }
            }
        });
        Self { record, queue: queue.to_owned(), finishing, task: AbortOnDropHandle::new(task) }
    }

    /// Waits until `count` more messages have been confirmed.
    pub async fn wait_for_confirms(&self, count: usize) -> anyhow::Result<()> {
        let before = self.record.lock().confirmed.len();
        let has_more = async || {
            let record = self.record.lock();
            ensure!(record.confirmed.len() >= before + count, "it has seen {:?}", record.counts);
            Ok(())
        };
        eventually(&format!("messages for {} are confirmed", self.queue), has_more).await
    }

    /// Stops expecting the messages confirmed so far. Use it when a cluster is lost with its disks.
    pub fn forget_confirmed(&self) {
        self.record.lock().confirmed.clear();
    }

    /// Stops publishing, empties the queue on both brokers, and counts the confirmed messages that were not
    /// there.
    pub async fn finish(self, brokers: [&Broker; 2]) -> anyhow::Result<PublishCounts> {
        self.finishing.cancel();
        timeout(WAIT_LIMIT, self.task).await.context("a message is never answered")??;
        let Record { mut confirmed, counts, .. } = std::mem::take(&mut *self.record.lock());
        let count = confirmed.len();
        // A link may move messages while they are read, so each broker is read twice.
        for broker in brokers.repeat(2) {
            let found = eventually("the queue is read", || drain(broker, &self.queue)).await?;
            found.iter().for_each(|number| _ = confirmed.remove(number));
        }
        Ok(PublishCounts { confirmed: count, lost: confirmed.len(), ..counts })
    }
}
