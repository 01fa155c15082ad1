//! Watches one master's health. The watch only reads and sends no messages, so that the commit log of an idle
//! broker stays still.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tandem_core::health::{BrokerState, BrokerStatus, Observation};
use tandem_remoting::{Command, code};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::client::printable;
use crate::{Broker, BrokerAccess, RemotingError};

const PING_INTERVAL: Duration = Duration::from_millis(200);
/// How long a ping may take. This is longer than a usual pause for garbage collection.
const PING_LIMIT: Duration = Duration::from_millis(1_500);
const STATS_INTERVAL: Duration = Duration::from_secs(3);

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
    pub fn start(access: BrokerAccess, changed: Arc<Notify>) -> Self {
        let shared =
            Arc::new(WatchState { last: Mutex::default(), changed, probe_now: Notify::new() });
        Self {
            _task: AbortOnDropHandle::new(tokio::spawn(run(access, Arc::clone(&shared)))),
            shared,
        }
    }

    /// Returns the current observation, or `None` if the broker's state is not known yet.
    pub fn observation(&self) -> Option<Observation> {
        let (finding, since) = self.shared.last.lock().clone()?;
        Some(Observation { status: finding, lasted: since.elapsed(), since_restart: None })
    }

    /// Reads the broker's statistics now rather than at the next interval.
    pub fn probe_now(&self) {
        self.shared.probe_now.notify_one();
    }
}

async fn run(access: BrokerAccess, shared: Arc<WatchState>) {
    let (mut is_full, mut has_hung_up) = (false, false);
    loop {
        let Err(error) = async {
            let broker = Broker::open(&access).await?;
            has_hung_up = false;
            tokio::select! {
                ended = ping(&broker) => ended,
                ended = poll_stats(&broker, &shared, &mut is_full) => ended,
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
        sleep(if state == BrokerState::Unknown { STATS_INTERVAL } else { PING_INTERVAL }).await;
    }
}

async fn ping(broker: &Broker) -> Result<Infallible, RemotingError> {
    loop {
        let request =
            Command::request(code::MAX_OFFSET).with("topic", "SELF_TEST_TOPIC").with("queueId", 0);
        timeout(PING_LIMIT, broker.client.call(request, &[]))
            .await
            .map_err(|_| RemotingError::Silent)??;
        sleep(PING_INTERVAL).await;
    }
}

/// Polls the runtime statistics, and reports a full disk or a busy store as an alarm.
async fn poll_stats(
    broker: &Broker,
    shared: &WatchState,
    is_full: &mut bool,
) -> Result<Infallible, RemotingError> {
    loop {
        let stats = broker.runtime_stats().await?;
        // The store stops writes above `diskSpaceWarningLevelRatio`, and resumes them only below
        // `diskSpaceCleanForciblyRatio`.
        let (setting, range) = if *is_full {
            ("diskSpaceCleanForciblyRatio", (30.0, 85.0))
        } else {
            ("diskSpaceWarningLevelRatio", (35.0, 90.0))
        };
        let used = stats.get::<f64>("commitLogDiskRatio")?.max(stats.get("consumeQueueDiskRatio")?);
        *is_full = used * 100.0 > broker.setting::<f64>(setting)?.clamp(range.0, range.1);
        let is_busy = stats.get::<i64>("pageCacheLockTimeMills")?
            > broker.setting("osPageCacheBusyTimeOutMills")?;
        let alarm = (*is_full).then_some("disk full").or(is_busy.then_some("store busy"));
        let version = printable(&stats.get::<String>("brokerVersionDesc")?);
        shared.record(BrokerStatus {
            state: if alarm.is_some() { BrokerState::Blocked } else { BrokerState::Confirming },
            detail: alarm.unwrap_or_default().to_owned(),
            config_error: None,
            version: Some(version.trim_start_matches('V').replace('_', ".")),
        });
        sleep(PING_INTERVAL * 2).await;
        let _ = timeout(STATS_INTERVAL, shared.probe_now.notified()).await;
    }
}
