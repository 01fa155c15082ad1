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

use crate::{Broker, PASSWORD, PATIENCE, USERNAME, eventually};

/// The pause between an answer and the next message.
const PACE: Duration = Duration::from_millis(20);
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);

/// What became of a publisher's messages.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Those that were confirmed.
    pub confirmed: usize,
    /// Those of them that are in no queue.
    pub lost: usize,
    /// Those that were nacked.
    pub nacked: usize,
    /// What has ended its connections.
    pub errors: BTreeSet<String>,
}

#[derive(Default)]
struct Record {
    sent: u64,
    confirmed: BTreeSet<u64>,
    tally: Tally,
}

/// It publishes numbered messages, one at a time.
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
            false => record.lock().tally.nacked += 1,
        }
        sleep(PACE).await;
    }
    Ok(())
}

/// Takes what the queue holds.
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
    while let Some(delivery) = timeout(PATIENCE, deliveries.next()).await?.transpose()? {
        numbers.push(std::str::from_utf8(&delivery.data)?.parse()?);
        delivery.ack(Default::default()).await?;
    }
    connection.close(200, "".into()).await?;
    Ok(numbers)
}

impl Publisher {
    /// The routing key is the queue's name. If it `declares`, it declares that durable queue on each connection.
    pub fn start(url: &str, exchange: &str, queue: &str, declares: bool) -> Self {
        let (record, finishing) = (Arc::<Mutex<Record>>::default(), CancellationToken::new());
        let (own, stop, names) =
            (Arc::clone(&record), finishing.clone(), [url, exchange, queue].map(String::from));
        let task = tokio::spawn(async move {
            while let Err(error) =
                publish((&names[0], &names[1], &names[2]), declares, &own, &stop).await
            {
                own.lock().tally.errors.insert(error.to_string());
                if stop.run_until_cancelled(sleep(RECONNECT_PAUSE)).await.is_none() {
                    return;
                }
            }
        });
        Self { record, queue: queue.to_owned(), finishing, task: AbortOnDropHandle::new(task) }
    }

    /// Waits until `count` more messages have been confirmed.
    pub async fn flows(&self, count: usize) -> anyhow::Result<()> {
        let before = self.record.lock().confirmed.len();
        let has_more = async || {
            let record = self.record.lock();
            ensure!(record.confirmed.len() >= before + count, "it has seen {:?}", record.tally);
            Ok(())
        };
        eventually(&format!("messages for {} are confirmed", self.queue), has_more).await
    }

    /// Writes off what has been confirmed so far, as when a cluster is lost with its disks.
    pub fn write_off(&self) {
        self.record.lock().confirmed.clear();
    }

    /// Stops, and looks for its confirmed messages in the queue on those brokers.
    pub async fn finish(self, brokers: [&Broker; 2]) -> anyhow::Result<Tally> {
        self.finishing.cancel();
        timeout(PATIENCE, self.task).await.context("a message is never answered")??;
        let Record { mut confirmed, tally, .. } = std::mem::take(&mut *self.record.lock());
        let count = confirmed.len();
        // A link may move some while they are read.
        for broker in brokers.repeat(2) {
            let found = eventually("the queue is read", || drain(broker, &self.queue)).await?;
            found.iter().for_each(|number| _ = confirmed.remove(number));
        }
        Ok(Tally { confirmed: count, lost: confirmed.len(), ..tally })
    }
}
