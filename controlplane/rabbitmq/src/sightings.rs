//! Puts together what the probe and the management API have shown of one broker.

use std::sync::Arc;

use parking_lot::Mutex;
use tandem_core::verdict::{BrokerState, Finding, Observation};
use tokio::sync::Notify;
use tokio::time::Instant;

/// What the management API has shown.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Managed {
    pub(crate) version: Option<String>,
    pub(crate) config_error: Option<String>,
    pub(crate) alarm: Option<String>,
    /// Since when it has listed an AMQP listener.
    pub(crate) listening_since: Option<Instant>,
    /// How many brokers share this address, or zero if it is one's own.
    pub(crate) brokers_behind_address: usize,
}

#[derive(Default)]
struct Seen {
    /// The probe's finding, and when that state began.
    probed: Option<(Finding, Instant)>,
    /// `None` until the API has been tried.
    managed: Option<Managed>,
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

pub(crate) struct Sightings {
    seen: Mutex<Seen>,
    changed: Arc<Notify>,
}

/// One wording for the probe's "low on memory" and the API's "memory".
pub(crate) fn alarm(reason: &str) -> String {
    match (reason.contains("memory"), reason.contains("disk")) {
        (true, true) => "memory and disk alarms",
        (true, false) => "memory alarm",
        (false, true) => "disk alarm",
        (false, false) => "alarm",
    }
    .to_owned()
}

impl Sightings {
    pub(crate) fn new(changed: Arc<Notify>) -> Self {
        Self { seen: Mutex::default(), changed }
    }

    fn update(&self, change: impl FnOnce(&mut Seen)) {
        let mut seen = self.seen.lock();
        let before = seen.finding();
        change(&mut seen);
        if seen.finding() != before {
            self.changed.notify_one();
        }
    }

    /// The probe found `state`, which began at `since` unless it already held.
    pub(crate) fn saw(&self, state: BrokerState, detail: String, since: Instant) {
        self.update(|seen| seen.probe(Finding { state, detail, ..Finding::default() }, since));
    }

    /// The same, from an attempt to connect that began at `began`.
    pub(crate) fn no_connection(&self, state: BrokerState, detail: String, began: Instant) {
        self.update(|seen| {
            seen.failed_attempt = Some(began);
            seen.probe(Finding { state, detail, ..Finding::default() }, began);
        });
    }

    pub(crate) fn misconfigured(&self, error: String) {
        self.update(|seen| {
            seen.probe(Finding { config_error: Some(error), ..Finding::default() }, Instant::now())
        });
    }

    pub(crate) fn logged_in(&self, in_own_vhost: bool) {
        self.update(|seen| (seen.logged_in, seen.in_own_vhost) = (true, in_own_vhost));
    }

    pub(crate) fn confirms_in_own_vhost(&self) -> bool {
        self.probed() == BrokerState::Confirming && self.seen.lock().in_own_vhost
    }

    pub(crate) fn declarations_hang(&self, hang: bool) {
        self.update(|seen| seen.declarations_hang = hang);
    }

    pub(crate) fn brokers_behind_address(&self) -> usize {
        self.seen.lock().managed.as_ref().map_or(0, |managed| managed.brokers_behind_address)
    }

    pub(crate) fn has_logged_in(&self) -> bool {
        self.seen.lock().logged_in
    }

    /// Whether the connection made at `began` had worked, so that losing it says nothing yet.
    pub(crate) fn lost_connection(&self, began: Instant) -> bool {
        let seen = self.seen.lock();
        let blocked =
            seen.probed.as_ref().is_some_and(|(finding, _)| finding.state == BrokerState::Blocked);
        blocked || seen.last_confirm.is_some_and(|confirm| confirm > began)
    }

    pub(crate) fn managed(&self, managed: Managed) {
        self.update(|seen| seen.managed = Some(managed));
    }

    /// The probe's own view, which the management API's does not alter.
    pub(crate) fn probed(&self) -> BrokerState {
        self.seen.lock().probed.as_ref().map_or(BrokerState::Unknown, |(finding, _)| finding.state)
    }

    pub(crate) fn observation(&self) -> Option<Observation> {
        let seen = self.seen.lock();
        let (finding, (_, since)) = (seen.finding()?, seen.probed.as_ref()?);
        Some(Observation {
            finding,
            lasted: since.elapsed(),
            since_restart: seen.last_restart.map(|at| at.elapsed()),
        })
    }
}

impl Seen {
    fn probe(&mut self, finding: Finding, mut since: Instant) {
        if let Some((before, began)) = &self.probed {
            if before.state == finding.state {
                since = *began;
            } else if [before.state, finding.state].contains(&BrokerState::Stopped) {
                self.last_restart = Some(Instant::now());
            }
        }
        if finding.state == BrokerState::Confirming {
            self.last_confirm = Some(Instant::now());
            // A blocked broker cannot confirm, so this is newer than what the API said.
            self.managed.iter_mut().for_each(|managed| managed.alarm = None);
        }
        self.probed = Some((finding, since));
    }

    fn finding(&self) -> Option<Finding> {
        let mut finding = self.probed.as_ref()?.0.clone();
        if !self.logged_in && matches!(finding.state, BrokerState::Stopped | BrokerState::Silent) {
            // An address that has never worked may be a mistake, not an outage. The API can tell.
            match self.managed.as_ref()?.listening_since {
                Some(listening) if self.failed_attempt < Some(listening) => return None,
                Some(_) => {
                    let error = "it is running and listens for AMQP, but not at its amqp URL; check the host, port and scheme";
                    finding = Finding { config_error: Some(error.into()), ..Finding::default() };
                }
                None => {}
            }
        }
        if self.declarations_hang && finding.state == BrokerState::Confirming {
            finding.detail = "declaring or deleting a queue hangs".into();
        }
        let Some(managed) = self.managed.clone() else { return Some(finding) };
        if let Some(alarm) = managed
            .alarm
            .filter(|_| matches!(finding.state, BrokerState::Stalled | BrokerState::Unknown))
        {
            (finding.state, finding.detail) = (BrokerState::Blocked, alarm);
        }
        finding.config_error = finding.config_error.or(managed.config_error);
        finding.version = managed.version;
        Some(finding)
    }
}
