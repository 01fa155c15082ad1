//! Combines the results of the probes and of the management API into one observation of a broker.

use std::sync::Arc;

use parking_lot::Mutex;
use tandem_core::health::{BrokerState, BrokerStatus, Observation};
use tokio::sync::Notify;
use tokio::time::Instant;

/// The latest results from the management API.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ManagementStatus {
    pub(crate) version: Option<String>,
    pub(crate) config_error: Option<String>,
    pub(crate) alarm: Option<String>,
    /// Since when the API has listed an AMQP listener on this broker.
    pub(crate) listening_since: Option<Instant>,
    /// How many brokers share this address, or zero if the address is one broker's own.
    pub(crate) brokers_behind_address: usize,
}

#[derive(Default)]
struct TrackerState {
    /// The publish probe's finding, and when that state began.
    probe_state: Option<(BrokerStatus, Instant)>,
    /// `None` until the management API has been tried.
    management: Option<ManagementStatus>,
    last_restart: Option<Instant>,
    last_confirm: Option<Instant>,
    /// Whether a login has ever worked at this address.
    logged_in: bool,
    /// Whether the last login was to Tandem's own vhost.
    in_own_vhost: bool,
    declarations_hang: bool,
    /// When the last failed attempt to connect began.
    failed_attempt: Option<Instant>,
}

/// The state that one broker's probes and management poll share. They record their results here, and
/// [`Self::observation`] combines them. `changed` is notified whenever the combined finding changes.
pub(crate) struct ObservationTracker {
    inner: Mutex<TrackerState>,
    changed: Arc<Notify>,
}

/// Describes an alarm in one wording, whether the reason is AMQP's "low on memory" or the API's "memory".
pub(crate) fn describe_alarm(reason: &str) -> String {
    match (reason.contains("memory"), reason.contains("disk")) {
        (true, true) => "memory and disk alarms",
        (true, false) => "memory alarm",
        (false, true) => "disk alarm",
        (false, false) => "alarm",
    }
    .to_owned()
}

impl ObservationTracker {
    pub(crate) fn new(changed: Arc<Notify>) -> Self {
        Self { inner: Mutex::default(), changed }
    }

    fn update(&self, change: impl FnOnce(&mut TrackerState)) {
        let mut inner = self.inner.lock();
        let before = inner.finding();
        change(&mut inner);
        if inner.finding() != before {
            self.changed.notify_one();
        }
    }

    /// Records that the probe found `state`. It dates from `since`, unless the broker was already in that
    /// state.
    pub(crate) fn record_state(&self, state: BrokerState, detail: String, since: Instant) {
        self.update(|inner| {
            inner.probe(BrokerStatus { state, detail, ..BrokerStatus::default() }, since)
        });
    }

    /// Records the state shown by a failed attempt to connect, which began at `began`.
    pub(crate) fn record_connect_failure(
        &self,
        state: BrokerState,
        detail: String,
        began: Instant,
    ) {
        self.update(|inner| {
            inner.failed_attempt = Some(began);
            inner.probe(BrokerStatus { state, detail, ..BrokerStatus::default() }, began);
        });
    }

    pub(crate) fn record_config_error(&self, error: String) {
        self.update(|inner| {
            inner.probe(
                BrokerStatus { config_error: Some(error), ..BrokerStatus::default() },
                Instant::now(),
            )
        });
    }

    pub(crate) fn record_login(&self, in_own_vhost: bool) {
        self.update(|inner| (inner.logged_in, inner.in_own_vhost) = (true, in_own_vhost));
    }

    pub(crate) fn confirms_in_own_vhost(&self) -> bool {
        self.probe_state() == BrokerState::Confirming && self.inner.lock().in_own_vhost
    }

    pub(crate) fn set_declarations_hang(&self, hang: bool) {
        self.update(|inner| inner.declarations_hang = hang);
    }

    pub(crate) fn brokers_behind_address(&self) -> usize {
        self.inner
            .lock()
            .management
            .as_ref()
            .map_or(0, |management| management.brokers_behind_address)
    }

    pub(crate) fn has_logged_in(&self) -> bool {
        self.inner.lock().logged_in
    }

    /// Whether the connection made at `began` had a confirm, or the broker is blocked. Losing such a
    /// connection says nothing about the broker yet.
    pub(crate) fn had_working_connection(&self, began: Instant) -> bool {
        let inner = self.inner.lock();
        let blocked = inner
            .probe_state
            .as_ref()
            .is_some_and(|(finding, _)| finding.state == BrokerState::Blocked);
        blocked || inner.last_confirm.is_some_and(|confirm| confirm > began)
    }

    pub(crate) fn record_management(&self, management: ManagementStatus) {
        self.update(|inner| inner.management = Some(management));
    }

    /// Returns the state that the publish probe found, ignoring the management API.
    pub(crate) fn probe_state(&self) -> BrokerState {
        self.inner
            .lock()
            .probe_state
            .as_ref()
            .map_or(BrokerState::Unknown, |(finding, _)| finding.state)
    }

    pub(crate) fn observation(&self) -> Option<Observation> {
        let inner = self.inner.lock();
        let (finding, (_, since)) = (inner.finding()?, inner.probe_state.as_ref()?);
        Some(Observation {
            status: finding,
            lasted: since.elapsed(),
            since_restart: inner.last_restart.map(|at| at.elapsed()),
        })
    }
}

impl TrackerState {
    fn probe(&mut self, finding: BrokerStatus, mut since: Instant) {
        if let Some((before, began)) = &self.probe_state {
            if before.state == finding.state {
                since = *began;
            } else if [before.state, finding.state].contains(&BrokerState::Stopped) {
                self.last_restart = Some(Instant::now());
            }
        }
        if finding.state == BrokerState::Confirming {
            self.last_confirm = Some(Instant::now());
            // A blocked broker cannot confirm, so any alarm that the API reported is over.
            self.management.iter_mut().for_each(|management| management.alarm = None);
        }
        self.probe_state = Some((finding, since));
    }

    fn finding(&self) -> Option<BrokerStatus> {
        let mut finding = self.probe_state.as_ref()?.0.clone();
        if !self.logged_in && matches!(finding.state, BrokerState::Stopped | BrokerState::Silent) {
            // An address that has never worked may be a mistake rather than an outage. The management API can
            // tell which.
            match self.management.as_ref()?.listening_since {
                Some(listening) if self.failed_attempt < Some(listening) => return None,
                Some(_) => {
                    let error = "it is running and listens for AMQP, but not at its amqp URL; check the host, port and scheme";
                    finding = BrokerStatus {
                        config_error: Some(error.into()),
                        ..BrokerStatus::default()
                    };
                }
                None => {}
            }
        }
        if self.declarations_hang && finding.state == BrokerState::Confirming {
            finding.detail = "declaring or deleting a queue hangs".into();
        }
        let Some(management) = self.management.clone() else { return Some(finding) };
        if let Some(alarm) = management
            .alarm
            .filter(|_| matches!(finding.state, BrokerState::Stalled | BrokerState::Unknown))
        {
            (finding.state, finding.detail) = (BrokerState::Blocked, alarm);
        }
        finding.config_error = finding.config_error.or(management.config_error);
        finding.version = management.version;
        Some(finding)
    }
}
