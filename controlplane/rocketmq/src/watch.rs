//! Watches one master's health, with a frequent read that shows whether it answers, and a less frequent write that
//! shows whether it stores.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tandem_core::health::{BrokerState, BrokerStatus, Observation};
use tandem_remoting::Command;
use tandem_remoting::code::{self, reply};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::client::printable;
use crate::messages::{PROBE_QUEUE, TEST_TOPIC, send_request};
use crate::{Broker, BrokerAccess, RemotingError};

const PING_INTERVAL: Duration = Duration::from_millis(500);
/// How long a ping may take. This is longer than a usual pause for garbage collection.
const PING_LIMIT: Duration = Duration::from_millis(1_500);
const WRITE_INTERVAL: Duration = Duration::from_secs(3);
/// The shortest pause between two writes, or two attempts to connect.
const RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// How many writes in a row a broker must refuse. One that is merely loaded refuses a few now and then.
const REFUSALS: u32 = 3;

/// The state that the watch's task shares with its handle.
struct WatchState {
    last: Mutex<Option<(BrokerStatus, Instant)>>,
    changed: Arc<Notify>,
    probe_now: Notify,
}

impl WatchState {
    fn record(&self, finding: BrokerStatus) {
        let mut last = self.last.lock();
        if last.as_ref().is_none_or(|(before, _)| *before != finding) {
            *last = Some((finding, Instant::now()));
            self.changed.notify_one();
        }
    }
}

/// Watches one master's health in a background task, until it is dropped.
pub struct BrokerWatch {
    shared: Arc<WatchState>,
    _task: AbortOnDropHandle<()>,
}

impl BrokerWatch {
    /// Starts watching. `changed` is notified whenever the observation changes.
    ///
    /// Only a broker that `is_serving` is written to. One that is being drained refuses writes, and counts as empty
    /// only while its commit log stays still.
    pub fn start(access: BrokerAccess, is_serving: bool, changed: Arc<Notify>) -> Self {
        let shared =
            Arc::new(WatchState { last: Mutex::default(), changed, probe_now: Notify::new() });
        Self {
            _task: AbortOnDropHandle::new(tokio::spawn(run(
                access,
                is_serving,
                Arc::clone(&shared),
            ))),
            shared,
        }
    }

    /// Returns the current observation, or `None` if the broker's state is not known yet.
    pub fn observation(&self) -> Option<Observation> {
        let (finding, since) = self.shared.last.lock().clone()?;
        Some(Observation { status: finding, lasted: since.elapsed(), since_restart: None })
    }

    /// Writes to the broker now rather than at the next interval.
    pub fn probe_now(&self) {
        self.shared.probe_now.notify_one();
    }
}

async fn run(access: BrokerAccess, is_serving: bool, shared: Arc<WatchState>) {
    let mut has_hung_up = false;
    loop {
        let Err(error) = async {
            let broker = Broker::open(&access).await?;
            has_hung_up = false;
            tokio::select! {
                ended = ping(&broker) => ended,
                ended = write(&broker, is_serving, &shared) => ended,
            }
        }
        .await;
        let state = match error {
            // A broker closes idle and old connections, so only a second hang-up in a row counts.
            RemotingError::HungUp if !std::mem::replace(&mut has_hung_up, true) => continue,
            RemotingError::Stopped | RemotingError::HungUp | RemotingError::WrongBroker(_) => {
                BrokerState::Stopped
            }
            RemotingError::Unreachable | RemotingError::Silent => BrokerState::Silent,
            RemotingError::Refused(_) => BrokerState::Unknown,
        };
        let detail = error.to_string();
        shared.record(BrokerStatus {
            state,
            config_error: (state == BrokerState::Unknown).then(|| detail.clone()),
            detail,
            version: None,
        });
        sleep(if state == BrokerState::Unknown { WRITE_INTERVAL } else { RETRY_INTERVAL }).await;
    }
}

async fn ping(broker: &Broker) -> Result<Infallible, RemotingError> {
    loop {
        let request = Command::request(code::MAX_OFFSET)
            .with("topic", TEST_TOPIC)
            .with("queueId", PROBE_QUEUE);
        timeout(PING_LIMIT, broker.client.call(request, &[]))
            .await
            .map_err(|_| RemotingError::Silent)??;
        sleep(PING_INTERVAL).await;
    }
}

/// Sends the probe's message. Returns why the broker did not store it, or `None` if it did.
async fn refusal(broker: &Broker) -> Result<Option<&'static str>, RemotingError> {
    let refusals = [reply::UNAVAILABLE, reply::BUSY, reply::ERROR];
    let expected = [reply::PARTLY_STORED, refusals].concat();
    Ok(match broker.client.call(send_request(PROBE_QUEUE, "probe"), &expected).await {
        Ok(answer) => match answer.code {
            // The remark gives the disk's figures, or else says that the server has become a slave.
            reply::UNAVAILABLE if answer.remark.is_some_and(|it| it.contains("disk")) => {
                Some("disk full, or no longer the master")
            }
            reply::BUSY => Some("store busy"),
            code => refusals.contains(&code).then_some("sends refused"),
        },
        // The broker still answers the ping, or that would have ended this watch.
        Err(RemotingError::Silent) => Some("store busy"),
        Err(error) => return Err(error),
    })
}

/// Records whether the broker stores messages, again and again.
async fn write(
    broker: &Broker,
    is_serving: bool,
    shared: &WatchState,
) -> Result<Infallible, RemotingError> {
    let version = printable(&broker.runtime_stats().await?.get::<String>("brokerVersionDesc")?);
    let (version, mut refusals) = (version.trim_start_matches('V').replace('_', "."), 0);
    loop {
        let cause = if is_serving { refusal(broker).await? } else { None };
        refusals = if cause.is_some() { REFUSALS.min(refusals + 1) } else { 0 };
        let is_certain = refusals == 0 || refusals == REFUSALS;
        if is_certain {
            shared.record(BrokerStatus {
                state: if cause.is_some() { BrokerState::Blocked } else { BrokerState::Confirming },
                detail: cause.unwrap_or_default().to_owned(),
                config_error: None,
                version: Some(version.clone()),
            });
        }
        sleep(RETRY_INTERVAL).await;
        if is_certain {
            let _ = timeout(WRITE_INTERVAL, shared.probe_now.notified()).await;
        }
    }
}
