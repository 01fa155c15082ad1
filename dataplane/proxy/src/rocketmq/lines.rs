//! One client's connections to the brokers. A broker knows a client by its connection.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tandem_edge::rocketmq::Broker;
use tandem_remoting::{Command, Line};
use tokio::sync::{OnceCell, mpsc};
use tokio::time::timeout;

const OPEN_LIMIT: Duration = Duration::from_secs(2);
/// The brokers' requests that wait for the client. Each kind is made again if it is dropped.
const ASKED: usize = 1_024;

/// A broker's request to the client.
pub(super) struct Asked {
    pub(super) request: Command,
    pub(super) cluster: String,
    pub(super) broker: String,
    pub(super) address: String,
}

/// Those who wait for one attempt to connect share its result.
type Attempt = OnceCell<Result<Arc<Line>, io::ErrorKind>>;

pub(super) struct Lines {
    /// By address, with the reset that they were opened after.
    open: Mutex<(u64, BTreeMap<String, Arc<Attempt>>)>,
    /// The client's last, which a new connection begins with.
    pub(super) heartbeat: Mutex<Option<Command>>,
    asked: mpsc::Sender<Asked>,
}

impl Lines {
    pub(super) fn new() -> (Self, mpsc::Receiver<Asked>) {
        let (asked, receiver) = mpsc::channel(ASKED);
        (Self { open: Mutex::default(), heartbeat: Mutex::default(), asked }, receiver)
    }

    /// After a new reset, each connection closes when its calls have ended.
    pub(super) fn reset(&self, order: u64) {
        let mut open = self.open.lock();
        if open.0 < order {
            *open = (order, BTreeMap::new());
        }
    }

    pub(super) fn existing(&self, address: &str) -> Option<Arc<Line>> {
        self.open.lock().1.get(address)?.get()?.clone().ok()
    }

    pub(super) async fn to(&self, broker: &Broker, address: &str) -> io::Result<Arc<Line>> {
        let attempt = {
            let open = &mut self.open.lock().1;
            let is_over = |attempt: &Arc<Attempt>| {
                attempt.get().is_some_and(|made| !made.as_ref().is_ok_and(|line| !line.is_closed()))
            };
            if open.get(address).is_none_or(is_over) {
                open.retain(|_, attempt| !is_over(attempt));
            }
            Arc::clone(open.entry(address.to_owned()).or_default())
        };
        let connect = async || match timeout(OPEN_LIMIT, self.connect(broker, address)).await {
            Ok(made) => made.map(Arc::new).map_err(|error| error.kind()),
            Err(_) => Err(io::ErrorKind::TimedOut),
        };
        Ok(attempt.get_or_init(connect).await.clone()?)
    }

    async fn connect(&self, broker: &Broker, address: &str) -> io::Result<Line> {
        let (asked, cluster, name, own) =
            (self.asked.clone(), broker.cluster.clone(), broker.name.clone(), address.to_owned());
        let on_request = move |request| {
            _ = asked.try_send(Asked {
                request,
                cluster: cluster.clone(),
                broker: name.clone(),
                address: own.clone(),
            })
        };
        let line = Line::open(address, on_request).await?;
        let heartbeat = self.heartbeat.lock().clone();
        if let Some(heartbeat) = heartbeat {
            line.call(heartbeat).await?;
        }
        Ok(line)
    }
}
