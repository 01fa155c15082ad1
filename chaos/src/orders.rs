//! Numbered messages to a protected queue, with publishers and consumers that can be lost with their site.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context as _, ensure};
use futures::{StreamExt, TryStreamExt};
use lapin::{BasicProperties, Channel, Connection};
use parking_lot::Mutex;
use serde_json::Value;
use tandem_ledger::{Counts, Ledger};
use tokio::runtime::Handle;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::{ControlPlane, eventually};

/// A publisher or a consumer. It ends at its first error, or when it is dropped.
pub type Worker = AbortOnDropHandle<anyhow::Result<()>>;

struct Shared {
    queue: String,
    began: Instant,
    next: AtomicU64,
    ledger: Mutex<Ledger>,
    acks: Mutex<Vec<Instant>>,
}

/// The messages of one queue, and their ledger. They are published to `amq.topic`, with the queue's name as the key.
#[derive(Clone)]
pub struct Orders(Arc<Shared>);

async fn open(url: &str) -> anyhow::Result<(Connection, Channel)> {
    let connection = Connection::connect(url, Default::default()).await?;
    let channel = connection.create_channel().await?;
    channel.confirm_select(Default::default()).await?;
    Ok((connection, channel))
}

impl Orders {
    /// How many messages a publisher has unconfirmed, and a consumer unacknowledged.
    pub const WINDOW: u16 = 50;

    /// Starts a ledger for `queue`, which must exist and be bound.
    pub fn new(queue: &str) -> Self {
        let (next, ledger, acks) = Default::default();
        Self(Arc::new(Shared {
            queue: queue.to_owned(),
            began: Instant::now(),
            next,
            ledger,
            acks,
        }))
    }

    async fn send(&self, channel: &Channel) -> anyhow::Result<()> {
        let Shared { queue, next, ledger, began, .. } = &*self.0;
        let number = next.fetch_add(1, Ordering::Relaxed);
        let (body, persistent) =
            (number.to_string(), BasicProperties::default().with_delivery_mode(2));
        let sent = channel.basic_publish(
            "amq.topic".into(),
            queue.as_str().into(),
            Default::default(),
            body.as_bytes(),
            persistent,
        );
        ensure!(sent.await?.await?.is_ack(), "a message was not taken");
        ledger.lock().confirm(number, "", began.elapsed());
        Ok(())
    }

    /// Starts to publish `count` messages as fast as they are confirmed.
    pub fn publish(&self, runtime: &Handle, url: &str, count: u64) -> Worker {
        let (this, url) = (self.clone(), url.to_owned());
        AbortOnDropHandle::new(runtime.spawn(async move {
            let (_connection, channel) = open(&url).await?;
            let sends = futures::stream::iter(0..count).map(|_| this.send(&channel));
            sends.buffer_unordered(Self::WINDOW.into()).try_collect().await
        }))
    }

    /// Starts a consumer that works on each message for `pause`.
    pub fn consume(&self, runtime: &Handle, url: &str, pause: Duration) -> Worker {
        let (this, url) = (Arc::clone(&self.0), url.to_owned());
        AbortOnDropHandle::new(runtime.spawn(async move {
            let (_connection, channel) = open(&url).await?;
            channel.basic_qos(Self::WINDOW, Default::default()).await?;
            let consume = channel.basic_consume(
                this.queue.as_str().into(),
                "".into(),
                Default::default(),
                Default::default(),
            );
            let mut deliveries = consume.await?;
            while let Some(delivery) = deliveries.try_next().await? {
                if !pause.is_zero() {
                    sleep(pause).await;
                }
                this.ledger.lock().deliver(std::str::from_utf8(&delivery.data)?.parse()?);
                this.acks.lock().push(Instant::now());
                delivery.ack(Default::default()).await?;
            }
            Ok(())
        }))
    }

    /// Returns the counts so far. A message that has not been consumed yet counts as lost.
    pub fn counts(&self) -> Counts {
        self.0.ledger.lock().counts(self.0.began.elapsed(), &[])
    }

    /// Returns how many deliveries there have been.
    pub fn deliveries(&self) -> u64 {
        self.acks_since(self.0.began)
    }

    /// Returns how many deliveries have been acknowledged since `moment`.
    pub fn acks_since(&self, moment: Instant) -> u64 {
        self.0.acks.lock().iter().filter(|at| **at >= moment).count() as u64
    }

    /// Waits until the counts are as wanted.
    pub async fn until(&self, what: &str, wanted: impl Fn(&Counts) -> bool) -> anyhow::Result<()> {
        eventually(what, async || {
            let counts = self.counts();
            wanted(&counts).then_some(()).with_context(|| format!("the ledger shows {counts:?}"))
        })
        .await
    }
}

impl ControlPlane {
    /// Waits until `wanted` accepts what `tandem backlog status` shows for `cluster`, and returns that.
    pub async fn wait_for_backlog(
        &self,
        cluster: &str,
        wanted: impl Fn(&Value) -> bool,
    ) -> anyhow::Result<Value> {
        let status = self
            .until(&["backlog", "status", cluster], |status| wanted(&status["clusters"][0]))
            .await?;
        Ok(status["clusters"][0].clone())
    }

    /// Waits until `queue` is protected on `cluster`, and `wanted` accepts what the status shows about that.
    pub async fn wait_for_protection(
        &self,
        cluster: &str,
        queue: &str,
        wanted: impl Fn(&Value) -> bool,
    ) -> anyhow::Result<()> {
        let is_wanted = |it: &Value| {
            it["queue"] == queue && !it["protection"].is_null() && wanted(&it["protection"])
        };
        self.wait_for_backlog(cluster, |backlog| {
            backlog["queues"].as_array().is_some_and(|all| all.iter().any(is_wanted))
        })
        .await
        .map(drop)
    }

    /// Waits until the messages of `queue` on `cluster` have `count` copies.
    pub async fn wait_for_copies(
        &self,
        cluster: &str,
        queue: &str,
        count: u64,
    ) -> anyhow::Result<()> {
        self.wait_for_protection(cluster, queue, |it| it["copies"] == count).await
    }

    /// Waits until the latest recovery of `cluster` is in `state`, and returns it.
    pub async fn wait_for_recovery(&self, cluster: &str, state: &str) -> anyhow::Result<Value> {
        Ok(self.wait_for_backlog(cluster, |it| it["recovery"]["state"] == state).await?["recovery"]
            .clone())
    }
}

impl crate::Broker {
    /// Declares a durable queue of the vhost `/`, and binds it to `amq.topic` by its name.
    pub async fn declare_bound(&self, queue: &str, kind: &str) -> anyhow::Result<()> {
        let settings =
            serde_json::json!({ "durable": true, "arguments": { "x-queue-type": kind } });
        self.api("PUT", &format!("queues/%2F/{queue}"), settings).await?;
        let binding = serde_json::json!({ "routing_key": queue });
        self.api("POST", &format!("bindings/%2F/e/amq.topic/q/{queue}"), binding).await.map(drop)
    }
}
