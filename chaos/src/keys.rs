//! Topics, keys, and a load that publishes with a key. Each topic of the lab has one queue, `TOPIC.q`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context as _, ensure};
use futures::{StreamExt, TryStreamExt};
use lapin::{Channel, Connection};
use serde_json::Value;
use tandem_client::Context;
use tandem_sdk::{Message, Tandem};
use tokio_util::task::AbortOnDropHandle;

use crate::{ControlPlane, eventually};

/// How many unconfirmed messages a [`Flood`] keeps in flight.
const WINDOW: usize = 50;

/// An application's key to a topic.
#[derive(Clone, Debug)]
pub struct Key {
    /// The application.
    pub app: String,
    /// The topic.
    pub topic: String,
    /// The topic key, which is the user name of a login.
    pub user: String,
    /// The secret key, which is the password.
    pub secret: String,
}

impl ControlPlane {
    /// Like [`Self::json`], for a command line whose arguments are separated by spaces.
    pub async fn json_line(&self, line: &str) -> anyhow::Result<Value> {
        self.json(&line.split(' ').collect::<Vec<_>>()).await
    }

    /// Requests access with those flags, approves it, and returns the approval.
    pub async fn grant(&self, flags: &str) -> anyhow::Result<Value> {
        let id = self.json_line(&format!("access request {flags}")).await?["id"].clone();
        self.json_line(&format!("access approve {id}")).await
    }

    /// Runs `tandem key` with `verb` and any flags: issue or rotate.
    pub async fn key(&self, verb: &str, app: &str, topic: &str) -> anyhow::Result<Key> {
        let key = self.json_line(&format!("key {verb} --app {app} --topic {topic}")).await?;
        let [user, secret] =
            ["topic_key", "secret_key"].map(|field| key[field].as_str().map(str::to_owned));
        let (user, secret) = user.zip(secret).with_context(|| format!("it gave {key}"))?;
        Ok(Key { app: app.to_owned(), topic: topic.to_owned(), user, secret })
    }

    /// Makes a topic on `pair`, and an application of the same name that publishes and consumes it.
    pub async fn create_topic(&self, name: &str, pair: &str) -> anyhow::Result<Key> {
        self.json_line(&format!("app create {name}")).await?;
        self.grant(&format!("--topic {name} --queue {name}.q --producer {name} --consumer {name} --rate 100 --pair {pair}")).await?;
        self.key("issue", name, name).await
    }
}

impl Key {
    /// Returns the name of the topic's queue.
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

    /// Starts the SDK with this key. Its context has no token.
    pub fn sdk(&self, plane: &ControlPlane, site: &str) -> anyhow::Result<Tandem> {
        let endpoints = plane.nodes.iter().map(crate::Node::address).collect();
        let context =
            Context::new(endpoints, &std::fs::read_to_string(plane.dir.join("ca.pem"))?, "")?;
        Ok(Tandem::builder(context, site, &self.app).key(&self.user, &self.secret).start()?)
    }
}

/// A load that publishes to a topic as fast as it is allowed to, until it is dropped.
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

    /// Starts a flood from an ordinary AMQP client of the proxy at `address`.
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

    /// Starts a flood on the SDK.
    pub async fn with_sdk(plane: &ControlPlane, site: &str, key: &Key) -> anyhow::Result<Self> {
        let producer = key.sdk(plane, site)?.producer(&key.topic).await?;
        let message = Message::new(&key.topic, key.queue(), "");
        Ok(Self::start(move || {
            let (producer, message) = (producer.clone(), message.clone());
            async move { Ok(producer.send(message).await?) }
        }))
    }

    /// Returns how many messages have been confirmed so far.
    pub fn confirmed(&self) -> u64 {
        self.confirmed.load(Ordering::Relaxed)
    }

    /// Waits until `more` further messages have been confirmed.
    pub async fn wait_for_confirms(&self, more: u64) -> anyhow::Result<()> {
        let goal = self.confirmed() + more;
        eventually("messages are confirmed", async || {
            (self.confirmed() >= goal).then_some(()).context("too few are")
        })
        .await
    }
}
