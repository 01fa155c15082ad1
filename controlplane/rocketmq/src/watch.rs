//! Watches one master. It is asked and not written to, so that its log shows when it is idle.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tandem_core::verdict::{BrokerState, Finding, Observation};
use tandem_remoting::{Command, code};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::server::printable;
use crate::{Broker, BrokerAccess, Trouble};

const PING_INTERVAL: Duration = Duration::from_millis(200);
/// Longer than a usual pause for garbage collection.
const PING_LIMIT: Duration = Duration::from_millis(1_500);
const FIGURES_INTERVAL: Duration = Duration::from_secs(3);

struct Seen {
    last: Mutex<Option<(Finding, Instant)>>,
    changed: Arc<Notify>,
    nudge: Notify,
}

impl Seen {
    fn saw(&self, finding: Finding) {
        let mut last = self.last.lock();
        if last.as_ref().is_none_or(|(before, _)| *before != finding) {
            *last = Some((finding, Instant::now()));
            self.changed.notify_one();
        }
    }
}

/// Watches until it is dropped.
pub struct BrokerWatch {
    seen: Arc<Seen>,
    _task: AbortOnDropHandle<()>,
}

impl BrokerWatch {
    /// Starts to watch. `changed` is notified when the observation has changed.
    pub fn start(access: BrokerAccess, changed: Arc<Notify>) -> Self {
        let seen = Arc::new(Seen { last: Mutex::default(), changed, nudge: Notify::new() });
        Self { _task: AbortOnDropHandle::new(tokio::spawn(run(access, Arc::clone(&seen)))), seen }
    }

    /// What is seen now. `None` until there is something to say.
    pub fn observation(&self) -> Option<Observation> {
        let (finding, since) = self.seen.last.lock().clone()?;
        Some(Observation { finding, lasted: since.elapsed(), since_restart: None })
    }

    /// Reads its figures now rather than at the next interval.
    pub fn nudge(&self) {
        self.seen.nudge.notify_one();
    }
}

async fn run(access: BrokerAccess, seen: Arc<Seen>) {
    let (mut is_full, mut has_hung_up) = (false, false);
    loop {
        let Err(trouble) = async {
            let broker = Broker::open(&access).await?;
            has_hung_up = false;
            tokio::select! {
                ended = ping(&broker) => ended,
                ended = weigh(&broker, &seen, &mut is_full) => ended,
            }
        }
        .await;
        let state = match trouble {
            // It closes idle and old connections, so the next one tells.
            Trouble::HungUp if !std::mem::replace(&mut has_hung_up, true) => continue,
            Trouble::Stopped | Trouble::HungUp | Trouble::Stranger(_) => BrokerState::Stopped,
            Trouble::Unreachable | Trouble::Silent => BrokerState::Silent,
            Trouble::Refused(_) => BrokerState::Unknown,
        };
        let detail = trouble.to_string();
        seen.saw(Finding {
            state,
            config_error: (state == BrokerState::Unknown).then(|| detail.clone()),
            detail,
            version: None,
        });
        sleep(if state == BrokerState::Unknown { FIGURES_INTERVAL } else { PING_INTERVAL }).await;
    }
}

async fn ping(broker: &Broker) -> Result<Infallible, Trouble> {
    loop {
        let request =
            Command::request(code::MAX_OFFSET).with("topic", "SELF_TEST_TOPIC").with("queueId", 0);
        timeout(PING_LIMIT, broker.server.call(request, &[]))
            .await
            .map_err(|_| Trouble::Silent)??;
        sleep(PING_INTERVAL).await;
    }
}

async fn weigh(broker: &Broker, seen: &Seen, is_full: &mut bool) -> Result<Infallible, Trouble> {
    loop {
        let figures = broker.figures().await?;
        // The store stops at the first share of its disk, and goes on once it is below the second.
        let (setting, range) = if *is_full {
            ("diskSpaceCleanForciblyRatio", (30.0, 85.0))
        } else {
            ("diskSpaceWarningLevelRatio", (35.0, 90.0))
        };
        let used =
            figures.get::<f64>("commitLogDiskRatio")?.max(figures.get("consumeQueueDiskRatio")?);
        *is_full = used * 100.0 > broker.setting::<f64>(setting)?.clamp(range.0, range.1);
        let is_busy = figures.get::<i64>("pageCacheLockTimeMills")?
            > broker.setting("osPageCacheBusyTimeOutMills")?;
        let alarm = (*is_full).then_some("disk full").or(is_busy.then_some("store busy"));
        let version = printable(&figures.get::<String>("brokerVersionDesc")?);
        seen.saw(Finding {
            state: if alarm.is_some() { BrokerState::Blocked } else { BrokerState::Confirming },
            detail: alarm.unwrap_or_default().to_owned(),
            config_error: None,
            version: Some(version.trim_start_matches('V').replace('_', ".")),
        });
        sleep(PING_INTERVAL * 2).await;
        let _ = timeout(FIGURES_INTERVAL, seen.nudge.notified()).await;
    }
}
