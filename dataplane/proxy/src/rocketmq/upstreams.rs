//! One client's connections to the brokers. They are not shared, because a broker identifies a client by
//! its connection.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tandem_edge::MemoryBudget;
use tandem_edge::rocketmq::Broker;
use tandem_remoting::{Command, RemotingConnection, Tls};
use tokio::sync::{OnceCell, mpsc};
use tokio::time::{Instant, timeout};

use super::memory::ConnectionMemory;
use super::shared::warn_of_tls;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a connection is kept while its first heartbeat is unanswered. After that its broker's host may
/// have restarted, which nothing else would show.
const REGISTER_TIMEOUT: Duration = Duration::from_secs(120);
/// The most requests from brokers that can wait for the client. Further ones are dropped.
const MAX_QUEUED_REQUESTS: usize = 1_024;

/// A broker's request to the client.
pub(super) struct BrokerRequest {
    pub(super) request: Command,
    pub(super) cluster: String,
    pub(super) broker: String,
    pub(super) address: String,
}

/// A connection to a broker, on which the client's heartbeat is the first request.
///
/// The connection is kept however long that heartbeat takes. A broker that reads it only after the
/// connection has closed counts the dead connection as a member of the group for two minutes, and the
/// queues of that member go unread.
#[derive(Clone)]
struct Upstream {
    connection: Arc<RemotingConnection>,
    /// Resolves once the heartbeat has been answered, or the connection has ended.
    registered: Shared<BoxFuture<'static, ()>>,
    opened: Instant,
}

impl Upstream {
    fn is_usable(&self) -> bool {
        !self.connection.is_closed()
            && (self.opened.elapsed() < REGISTER_TIMEOUT
                || self.registered.clone().now_or_never().is_some())
    }
}

/// One attempt to connect. All requests that wait for it share its result.
type Connecting = OnceCell<Result<Upstream, io::ErrorKind>>;

pub(super) struct Upstreams {
    /// The revision of the last reset, and the connections opened since, by address.
    open: Mutex<(u64, BTreeMap<String, Arc<Connecting>>)>,
    /// The client's latest heartbeat, which is sent first on each new connection.
    pub(super) heartbeat: Mutex<Option<Command>>,
    broker_requests: mpsc::Sender<BrokerRequest>,
    /// What the brokers' frames are charged to.
    memory: MemoryBudget,
}

impl Upstreams {
    pub(super) fn new(memory: MemoryBudget) -> (Self, mpsc::Receiver<BrokerRequest>) {
        let (broker_requests, receiver) = mpsc::channel(MAX_QUEUED_REQUESTS);
        (
            Self { open: Mutex::default(), heartbeat: Mutex::default(), broker_requests, memory },
            receiver,
        )
    }

    /// Drops all connections if `revision` is a new reset. Each one closes when its calls have ended.
    pub(super) fn reset(&self, revision: u64) {
        let mut open = self.open.lock();
        if open.0 < revision {
            *open = (revision, BTreeMap::new());
        }
    }

    /// Drops all connections and the heartbeat, so that the brokers forget the client.
    pub(super) fn close(&self) {
        self.open.lock().1.clear();
        *self.heartbeat.lock() = None;
    }

    pub(super) fn existing(&self, address: &str) -> Option<Arc<RemotingConnection>> {
        self.open.lock().1.get(address)?.get()?.clone().ok().map(|it| it.connection)
    }

    /// Returns the connection to the server of `broker` at `address`, and opens it if necessary.
    pub(super) async fn get_or_connect(
        &self,
        broker: &Broker,
        address: &str,
        tls: Option<&Tls>,
    ) -> io::Result<Arc<RemotingConnection>> {
        let attempt = {
            let open = &mut self.open.lock().1;
            let is_over = |attempt: &Arc<Connecting>| {
                attempt.get().is_some_and(|made| !made.as_ref().is_ok_and(Upstream::is_usable))
            };
            if open.get(address).is_none_or(is_over) {
                open.retain(|_, attempt| !is_over(attempt));
            }
            Arc::clone(open.entry(address.to_owned()).or_default())
        };
        let connect =
            async || match timeout(CONNECT_TIMEOUT, self.connect(broker, address, tls)).await {
                Ok(made) => {
                    made.inspect_err(|error| warn_of_tls(address, error)).map_err(|it| it.kind())
                }
                Err(_) => Err(io::ErrorKind::TimedOut),
            };
        let Upstream { connection, registered, .. } = attempt.get_or_init(connect).await.clone()?;
        registered.await;
        Ok(connection)
    }

    async fn connect(
        &self,
        broker: &Broker,
        address: &str,
        tls: Option<&Tls>,
    ) -> io::Result<Upstream> {
        let (broker_requests, cluster, name, own) = (
            self.broker_requests.clone(),
            broker.cluster.clone(),
            broker.name.clone(),
            address.to_owned(),
        );
        let on_request = move |request| {
            _ = broker_requests.try_send(BrokerRequest {
                request,
                cluster: cluster.clone(),
                broker: name.clone(),
                address: own.clone(),
            })
        };
        let memory = ConnectionMemory(self.memory.deliveries.account());
        let limit = |socket| tandem_relay::LimitedSocket::new(socket, &self.memory);
        let connection = Arc::new(
            RemotingConnection::open_within(memory, limit, address, tls, on_request).await?,
        );
        let (heartbeat, own) = (self.heartbeat.lock().clone(), Arc::clone(&connection));
        let registered = async move {
            if let Some(heartbeat) = heartbeat {
                // If the connection has ended, the next request on it reports that.
                let _ = own.call(heartbeat).await;
            }
        };
        Ok(Upstream { connection, registered: registered.boxed().shared(), opened: Instant::now() })
    }
}
