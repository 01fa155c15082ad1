//! An application that knows nothing of failover: it connects once, and any error is final.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context as _, bail, ensure};
use futures::StreamExt;
use lapin::options::{BasicPublishOptions, QueueDeclareOptions};
use lapin::{BasicProperties, Channel, Confirmation, Connection};
use parking_lot::Mutex;
use tandem_client::Context;
use tandem_ledger::{Counts, Ledger};
use tandem_sdk::{Message, Tandem};
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::{ControlPlane, Key, PASSWORD, Queue, USERNAME, connect, eventually};

/// The pause between a confirm and the next message.
const PACE: Duration = Duration::from_millis(10);
const PREFETCH: u16 = 20;

/// When an application first started, and the ledger of its messages since then.
type History = (Instant, Ledger);

fn no_history() -> History {
    (Instant::now(), Ledger::default())
}

struct Shared {
    began: Instant,
    ledger: Mutex<Ledger>,
    error: Mutex<Option<String>>,
    consuming: watch::Sender<bool>,
    finishing: CancellationToken,
    has_finished: AtomicBool,
}

impl Shared {
    async fn publish<F: Future<Output = anyhow::Result<()>>>(
        &self,
        send: impl Fn(String) -> F,
    ) -> anyhow::Result<()> {
        let first = self.ledger.lock().confirms().count() as u64;
        for number in (first..).take_while(|_| !self.finishing.is_cancelled()) {
            send(number.to_string()).await?;
            // An edge does not tell the application which cluster it was.
            self.ledger.lock().confirm(number, "", self.began.elapsed());
            sleep(PACE).await;
        }
        self.has_finished.store(true, Ordering::SeqCst);
        Ok(())
    }

    async fn take(&self, body: &[u8]) -> anyhow::Result<()> {
        self.consuming.subscribe().wait_for(|consuming| *consuming).await?;
        self.ledger.lock().deliver(std::str::from_utf8(body)?.parse()?);
        Ok(())
    }
}

/// An application that publishes numbered messages to one queue, one at a time, and consumes them.
///
/// Start one with a `with_` function, break something, and call [`Self::finish`] to check that it saw no
/// error and lost nothing.
pub struct Application {
    shared: Arc<Shared>,
    _task: AbortOnDropHandle<()>,
}

async fn send(channel: &Channel, exchange: &str, queue: &str, body: String) -> anyhow::Result<()> {
    let options = BasicPublishOptions { mandatory: true, ..Default::default() };
    let persistent = BasicProperties::default().with_delivery_mode(2);
    let sent =
        channel.basic_publish(exchange.into(), queue.into(), options, body.as_bytes(), persistent);
    ensure!(matches!(sent.await?.await?, Confirmation::Ack(None)), "a message was not taken");
    Ok(())
}

impl Application {
    fn start<F>((began, ledger): History, run: impl FnOnce(Arc<Shared>) -> F) -> Self
    where
        F: Future<Output = anyhow::Result<((), ())>> + Send + 'static,
    {
        let (consuming, (error, finishing, has_finished)) =
            (watch::Sender::new(true), Default::default());
        let ledger = Mutex::new(ledger);
        let shared = Arc::new(Shared { began, ledger, error, consuming, finishing, has_finished });
        let (running, noted) = (run(Arc::clone(&shared)), Arc::clone(&shared));
        let task = tokio::spawn(async move {
            let ended = running.await;
            *noted.error.lock() = ended.err().map(|error| format!("{error:#}"));
        });
        Self { shared, _task: AbortOnDropHandle::new(task) }
    }

    /// Starts an ordinary AMQP client, with one connection and one channel for everything.
    pub async fn with_client(endpoint: &str, queue: &Queue) -> anyhow::Result<Self> {
        Self::connect(endpoint, queue, no_history()).await
    }

    /// Connects again after an error, and keeps the ledger so far.
    pub async fn reconnect(self, endpoint: &str, queue: &Queue) -> anyhow::Result<Self> {
        let ledger = std::mem::take(&mut *self.shared.ledger.lock());
        Self::connect(endpoint, queue, (self.shared.began, ledger)).await
    }

    async fn connect(endpoint: &str, queue: &Queue, history: History) -> anyhow::Result<Self> {
        let (connection, channel) = connect(endpoint, &queue.name, queue.kind).await?;
        Self::run_client((connection, channel), String::new(), queue.name.clone(), history).await
    }

    /// Starts an AMQP client on an open channel with confirms, and declares `queue` on it.
    pub async fn with_connection(
        opened: (Connection, Channel),
        queue: &str,
    ) -> anyhow::Result<Self> {
        opened
            .1
            .queue_declare(queue.into(), QueueDeclareOptions::durable(), Default::default())
            .await?;
        Self::run_client(opened, String::new(), queue.to_owned(), no_history()).await
    }

    /// Starts an AMQP client that logs in with `key`, and uses the queue of the key's topic.
    pub async fn with_key(address: &str, key: &Key) -> anyhow::Result<Self> {
        Self::run_client(key.connect(address).await?, key.topic.clone(), key.queue(), no_history())
            .await
    }

    async fn run_client(
        (connection, channel): (Connection, Channel),
        exchange: String,
        queue: String,
        history: History,
    ) -> anyhow::Result<Self> {
        channel.basic_qos(PREFETCH, Default::default()).await?;
        let mut deliveries = channel
            .basic_consume(queue.as_str().into(), "".into(), Default::default(), Default::default())
            .await?;
        Ok(Self::start(history, async move |shared| {
            let _connection = connection;
            let consume = async {
                while let Some(delivery) = deliveries.next().await.transpose()? {
                    shared.take(&delivery.data).await?;
                    delivery.ack(Default::default()).await?;
                }
                bail!("the consumer was cancelled")
            };
            tokio::try_join!(
                shared.publish(|body| send(&channel, &exchange, &queue, body)),
                consume
            )
        }))
    }

    /// Starts an application named `lab` on the SDK. The queue must exist.
    pub async fn with_sdk(context: Context, site: &str, queue: &Queue) -> anyhow::Result<Self> {
        let tandem = Tandem::builder(context, site, "lab").login(USERNAME, PASSWORD).start()?;
        Self::run_sdk(&tandem, "orders", String::new(), queue.name.clone()).await
    }

    /// Starts an application on the SDK that logs in with `key`, and uses the queue of the key's topic.
    pub async fn with_sdk_key(plane: &ControlPlane, site: &str, key: &Key) -> anyhow::Result<Self> {
        Self::run_sdk(&key.sdk(plane, site)?, &key.topic, key.topic.clone(), key.queue()).await
    }

    async fn run_sdk(
        tandem: &Tandem,
        route: &str,
        exchange: String,
        queue: String,
    ) -> anyhow::Result<Self> {
        let producer = tandem.producer(route).await?;
        let mut consumer = tandem.consumer(route, &queue, PREFETCH).await?;
        Ok(Self::start(no_history(), async move |shared| {
            let consume = async {
                while let Some(delivery) = consumer.next().await? {
                    shared.take(&delivery.message.body).await?;
                    delivery.ack();
                }
                bail!("the consumer has ended")
            };
            let send = |body: String| {
                let sent = producer.send(Message::new(&exchange, &queue, body));
                async { Ok(sent.await?) }
            };
            tokio::try_join!(shared.publish(send), consume)
        }))
    }

    /// Pauses or resumes the consumer.
    pub fn set_consuming(&self, consuming: bool) {
        self.shared.consuming.send_replace(consuming);
    }

    /// Returns the counts so far. A message that has not been consumed yet counts as lost.
    pub fn counts(&self) -> Counts {
        self.shared.ledger.lock().counts(self.shared.began.elapsed(), &[])
    }

    /// Returns the error that stopped the application, if there was one.
    pub fn error(&self) -> Option<String> {
        self.shared.error.lock().clone()
    }

    /// Waits until the counts are as wanted. Fails at once if the application does.
    pub async fn until(&self, what: &str, wanted: impl Fn(&Counts) -> bool) -> anyhow::Result<()> {
        let check = async || {
            let counts = self.counts();
            (self.error().is_some() || wanted(&counts))
                .then_some(())
                .with_context(|| format!("the ledger shows {counts:?}"))
        };
        eventually(what, check).await?;
        self.error().map_or(Ok(()), |error| bail!("the application saw an error: {error}"))
    }

    /// Waits until 20 more messages have been confirmed.
    pub async fn wait_for_confirms(&self) -> anyhow::Result<()> {
        let before = self.counts().confirmed;
        self.until("messages are confirmed", |counts| counts.confirmed >= before + 20).await
    }

    /// Stops publishing, waits for the consumer, and returns the counts. Fails if the application saw an
    /// error, or if a confirmed message is lost.
    pub async fn finish(self) -> anyhow::Result<Counts> {
        self.shared.finishing.cancel();
        let end = self.shared.began.elapsed();
        self.set_consuming(true);
        self.until("the last message is confirmed", |_| {
            self.shared.has_finished.load(Ordering::SeqCst)
        })
        .await?;
        self.until("all is consumed", |counts| counts.lost == 0).await?;
        Ok(self.shared.ledger.lock().counts(end, &[]))
    }
}
