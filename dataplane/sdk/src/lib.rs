//! Producers and consumers that are opened by a route's name, and ride through its failovers.
//!
//! They connect straight to the brokers, and make the same decisions as `tandem proxy`.
//!
//! ```no_run
#![doc = include_str!("../examples/orders.rs")]
//! ```

mod consumer;
mod message;
mod producer;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, channel, connection};
pub use consumer::{Consumer, Delivery};
pub use message::Message;
pub use producer::Producer;
use tandem_client::Client;
pub use tandem_client::Context;
use tandem_edge::{Frame, Refusal};
use tandem_relay::{DEFAULT_CONFIRM_TIMEOUT, Edge, Peer, Relay, RouteSubscription, log_in_as};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// How long a route's first directions are waited for.
const DIRECTIONS_LIMIT: Duration = Duration::from_secs(10);
/// The one channel of each producer and consumer.
const CHANNEL: u16 = 1;

/// Why something was not done.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The control plane has not said where the route is, or the settings cannot be used.
    #[error(transparent)]
    Directions(#[from] tandem_client::Error),
    /// A broker, or the SDK in its place, has refused it. Other messages that were unconfirmed
    /// then get the same error, and may or may not have been taken.
    #[error("{code} {text}")]
    Refused {
        /// The AMQP reply code.
        code: u16,
        /// The reason.
        text: String,
    },
    /// No queue is bound for the message.
    #[error("no queue is bound for the message")]
    Unroutable,
    /// A queue would not take the message, as when it is full.
    #[error("a queue would not take the message")]
    Rejected,
    /// The queue has been deleted.
    #[error("the queue has been deleted")]
    QueueDeleted,
    /// A name or a property is over AMQP's limit of 255 bytes, or the message over 128 MiB.
    #[error("a name or a property is over 255 bytes, or the message is too large")]
    TooLarge,
    /// It has been shut down.
    #[error("it has been shut down")]
    Closed,
}

impl From<Refusal> for Error {
    fn from(Refusal { code, text, .. }: Refusal) -> Self {
        Self::Refused { code, text }
    }
}

/// Sets up a [`Tandem`]. It holds a password, and so has no `Debug`.
#[must_use]
pub struct Builder {
    context: Context,
    site: String,
    application: String,
    login: (String, String),
    is_key: bool,
    cache_file: Option<PathBuf>,
    broker_ca: Option<String>,
    confirm_timeout: Duration,
}

impl Builder {
    /// The application's user and password on the brokers.
    pub fn login(mut self, username: &str, password: &str) -> Self {
        (self.login, self.is_key) = ((username.to_owned(), password.to_owned()), false);
        self
    }

    /// One of the application's keys, in place of a login and of the context's token. It reaches every
    /// topic that the application is granted.
    pub fn key(self, topic_key: &str, secret_key: &str) -> Self {
        Self { is_key: true, ..self.login(topic_key, secret_key) }
    }

    /// Keeps the last directions in this file, so that a restart needs no control plane.
    pub fn cache_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.cache_file = Some(path.into());
        self
    }

    /// The CAs of the brokers' certificates, as PEM. By default, the system's.
    pub fn broker_ca(mut self, pem: impl Into<String>) -> Self {
        self.broker_ca = Some(pem.into());
        self
    }

    /// How long a broker may be silent before its unconfirmed messages go to the other: from 100 ms to
    /// a minute, and by default a second.
    pub fn confirm_timeout(mut self, timeout: Duration) -> Self {
        self.confirm_timeout = timeout.clamp(Duration::from_millis(100), Duration::from_secs(60));
        self
    }

    /// Starts to follow the control plane, on the current Tokio runtime. It waits for no node.
    pub fn start(self) -> Result<Tandem, Error> {
        let name = format!("{}-{:08x}", self.application, rand::random::<u32>());
        let ((user, password), application) = (&self.login, self.application);
        let context =
            if self.is_key { self.context.with_key(user, password)? } else { self.context };
        let client = Client::builder(context, self.site).report_as(&name).application(&application);
        let client =
            self.cache_file.into_iter().fold(client, tandem_client::Builder::cache_file).start()?;
        let edge = Edge::new(client, self.confirm_timeout, self.broker_ca.as_deref())
            .map_err(tandem_client::Error::Context)?;
        Ok(Tandem {
            edge,
            name,
            application,
            login: self.login,
            is_key: self.is_key,
            stopping: CancellationToken::new(),
            tasks: TaskTracker::new(),
        })
    }
}

/// One application's link to the control plane. Clones share it.
#[derive(Clone)]
pub struct Tandem {
    edge: Arc<Edge>,
    name: String,
    application: String,
    login: (String, String),
    is_key: bool,
    stopping: CancellationToken,
    tasks: TaskTracker,
}

impl Tandem {
    /// For the `application` of that name, running in `site`.
    pub fn builder(
        context: Context,
        site: impl Into<String>,
        application: impl Into<String>,
    ) -> Builder {
        let (site, application, confirm_timeout) =
            (site.into(), application.into(), DEFAULT_CONFIRM_TIMEOUT);
        Builder {
            context,
            site,
            application,
            login: Default::default(),
            is_key: false,
            cache_file: None,
            broker_ca: None,
            confirm_timeout,
        }
    }

    /// The name under which `tandem status` shows this instance.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Opens a producer on `route`. With a key that is a topic, and so the exchange of its messages.
    pub async fn producer(&self, route: &str) -> Result<Producer, Error> {
        let relay = self.open(route).await?;
        relay.session().check_publish(route)?;
        Ok(Producer::start(self, relay))
    }

    /// Consumes `queue` on `route`, with at most `prefetch` messages unacknowledged.
    pub async fn consumer(
        &self,
        route: &str,
        queue: &str,
        prefetch: u16,
    ) -> Result<Consumer, Error> {
        Consumer::start(self, self.open(route).await?, queue, prefetch).await
    }

    /// Refuses new sends and deliveries, and waits for those in flight: up to 5 s for the
    /// acknowledgements, and 30 s for the confirms.
    pub async fn shutdown(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// What a session on `route` follows, and its user on the brokers.
    async fn subscription(&self, route: &str) -> Result<(RouteSubscription, String), Error> {
        let (client, (user, secret)) = (self.edge.client.clone(), &self.login);
        if self.is_key {
            let key = client.check_key(user, secret).await?;
            let (access, own) = (key.current(), &self.application);
            if access.application != *own {
                let text = format!(
                    "ACCESS_REFUSED - this key is of application '{}', and not of '{own}'",
                    access.application
                );
                return Err(Refusal::new(403, text).into());
            }
            return Ok((RouteSubscription::key(client, key, None), access.broker_user.clone()));
        }
        let mut route = client.watch(route);
        let silence = |_| tandem_client::Error::Unreachable("none has answered in time".into());
        let directions = match route.current() {
            Some(directions) => directions,
            None => {
                tokio::time::timeout(DIRECTIONS_LIMIT, route.next()).await.map_err(silence)??
            }
        };
        Ok((RouteSubscription::route(client, route, &directions)?, user.clone()))
    }

    async fn open(&self, route: &str) -> Result<Relay, Error> {
        if self.stopping.is_cancelled() {
            return Err(Error::Closed);
        }
        let (subscription, user) = self.subscription(route).await?;
        let mut login = connection::StartOk { locale: "en_US".into(), ..Default::default() };
        login.client_properties.insert("capabilities".into(), tandem_relay::capabilities());
        let (login, name) =
            (log_in_as(login, &user, &self.login.1), format!("sdk of {}", self.name));
        let mut relay = Relay::start(
            Arc::clone(&self.edge),
            subscription,
            Peer { login, name, channel_max: CHANNEL, early: None },
        )?;
        answer(&mut relay).await?;
        open_channel(&mut relay);
        answer(&mut relay).await?;
        Ok(relay)
    }
}

fn send(relay: &mut Relay, method: AMQPClass) {
    relay.with(|session| session.handle_client_frame(Frame::new(CHANNEL, method)));
}

fn open_channel(relay: &mut Relay) {
    send(relay, AMQPClass::Channel(channel::AMQPMethod::Open(channel::Open {})));
}

/// Waits for the session's next word, which must not be a close.
async fn answer(relay: &mut Relay) -> Result<(), Error> {
    loop {
        match relay.outgoing.pop_front() {
            Some(frame) => {
                return Refusal::in_close(&frame.method)
                    .map_or(Ok(()), |refusal| Err(refusal.into()));
            }
            None => relay.turn(true).await,
        }
    }
}
