//! Applications with keys. Each topic of the lab has one queue, TOPIC.q.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context as _, ensure};
use futures::{StreamExt, TryStreamExt};
use lapin::{Channel, Connection};
use serde_json::Value;
use tandem_client::Context;
use tandem_sdk::{Message, Tandem};
use tokio_util::task::AbortOnDropHandle;

use crate::{Plane, eventually};

/// The messages that a flood has in flight.
const WINDOW: usize = 50;

/// An application's key to a topic.
#[derive(Clone, Debug)]
pub struct Key {
    /// The application.
    pub app: String,
    /// The topic.
    pub topic: String,
    /// The topic key.
    pub user: String,
    /// The secret key.
    pub secret: String,
}

impl Plane {
    /// Runs a command whose arguments hold no spaces, with `-o json`.
    pub async fn say(&self, line: &str) -> anyhow::Result<Value> {
        self.json(&line.split(' ').collect::<Vec<_>>()).await
    }

    /// Requests access with those flags, approves it, and gives the approval.
    pub async fn grant(&self, flags: &str) -> anyhow::Result<Value> {
        let id = self.say(&format!("access request {flags}")).await?["id"].clone();
        self.say(&format!("access approve {id}")).await
    }

    /// Runs `tandem key` with `verb` and any flags: issue or rotate.
    pub async fn key(&self, verb: &str, app: &str, topic: &str) -> anyhow::Result<Key> {
        let key = self.say(&format!("key {verb} --app {app} --topic {topic}")).await?;
        let [user, secret] =
            ["topic_key", "secret_key"].map(|field| key[field].as_str().map(str::to_owned));
        let (user, secret) = user.zip(secret).with_context(|| format!("it gave {key}"))?;
        Ok(Key { app: app.to_owned(), topic: topic.to_owned(), user, secret })
    }

    /// Makes a topic on `pair`, and an application of the same name that publishes and consumes it.
    pub async fn topic(&self, name: &str, pair: &str) -> anyhow::Result<Key> {
        self.say(&format!("app create {name}")).await?;
        self.grant(&format!("--topic {name} --queue {name}.q --producer {name} --consumer {name} --rate 100 --pair {pair}")).await?;
        self.key("issue", name, name).await
    }
}

impl Key {
    /// Its topic's queue.
    pub fn queue(&self) -> String {
        format!("{}.q", self.topic)
    }

    /// Logs in at a proxy's or a broker's `HOST:PORT`, and opens a channel with confirms.
    pub async fn connect(&self, address: &str) -> anyhow::Result<(Connection, Channel)> {
        let url = format!("amqp://{}:{}@{address}/%2f", self.user, self.secret);
        let connection = Connection::connect(&url, Default::default()).await?;
        let channel = connection.create_channel().await?;
        channel.confirm_select(Default::default()).await?;
        Ok((connection, channel))
    }

    /// An SDK handle, with a context that has no token.
    pub fn sdk(&self, plane: &Plane, site: &str) -> anyhow::Result<Tandem> {
        let endpoints = plane.nodes.iter().map(crate::Node::address).collect();
        let context =
            Context::new(endpoints, &std::fs::read_to_string(plane.dir.join("ca.pem"))?, "")?;
        Ok(Tandem::builder(context, site, &self.app).key(&self.user, &self.secret).start()?)
    }
}

/// Publishes to a topic as fast as it is let, until it is dropped.
pub struct Flood {
    confirmed: Arc<AtomicU64>,
    _task: AbortOnDropHandle<anyhow::Result<()>>,
}

impl Flood {
    fn start<F: Future<Output = anyhow::Result<()>> + Send>(
        send: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self {
        let confirmed = Arc::new(AtomicU64::new(0));
        let count = Arc::clone(&confirmed);
        let task = tokio::spawn(async move {
            let mut sends = futures::stream::repeat_with(send).buffer_unordered(WINDOW);
            while sends.try_next().await?.is_some() {
                count.fetch_add(1, Ordering::Relaxed);
            }
            Ok(())
        });
        Self { confirmed, _task: AbortOnDropHandle::new(task) }
    }

    /// An ordinary client of a proxy.
    pub async fn through(address: &str, key: &Key) -> anyhow::Result<Self> {
        let shared = Arc::new((key.connect(address).await?, key.topic.clone(), key.queue()));
        Ok(Self::start(move || {
            let shared = Arc::clone(&shared);
            async move {
                let ((_, channel), topic, queue) = &*shared;
                let sent = channel.basic_publish(
                    topic.as_str().into(),
                    queue.as_str().into(),
                    Default::default(),
                    b"",
                    Default::default(),
                );
                ensure!(sent.await?.await?.is_ack(), "a message was not taken");
                Ok(())
            }
        }))
    }

    /// On the SDK.
    pub async fn with_sdk(plane: &Plane, site: &str, key: &Key) -> anyhow::Result<Self> {
        let producer = key.sdk(plane, site)?.producer(&key.topic).await?;
        let message = Message::new(&key.topic, key.queue(), "");
        Ok(Self::start(move || {
            let (producer, message) = (producer.clone(), message.clone());
            async move { Ok(producer.send(message).await?) }
        }))
    }

    /// The messages confirmed so far.
    pub fn confirmed(&self) -> u64 {
        self.confirmed.load(Ordering::Relaxed)
    }

    /// Waits for that many more.
    pub async fn sends(&self, more: u64) -> anyhow::Result<()> {
        let goal = self.confirmed() + more;
        eventually("messages are confirmed", async || {
            (self.confirmed() >= goal).then_some(()).context("too few are")
        })
        .await
    }
}
