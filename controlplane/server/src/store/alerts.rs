//! The queue of alerts that wait to be posted to the webhook. `controllers::alerts` sends them.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use tandem_core::base::Timestamp;
use tandem_core::history::markers::NO_COPIES;
use tandem_core::history::{Event, EventKind, Subject};
use tokio::time::Instant;

use crate::clock;
use crate::crypto::hash::sha256;

/// How many waiting alerts are kept, and how many ids of sent ones. Past that, the oldest is dropped.
const CAPACITY: usize = 1_000;
/// An older event raises no alert. A node that catches up after an absence applies many old events.
const MAX_EVENT_AGE: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub(crate) struct Alert {
    pub(crate) id: String,
    pub(crate) kind: &'static str,
    pub(crate) at: Timestamp,
    pub(crate) subject: Subject,
    pub(crate) text: String,
    /// When the alert was queued, if other nodes have it too. `None` if only this node can send it.
    pub(crate) shared: Option<Instant>,
}

#[derive(Default)]
pub(crate) struct Alerts {
    waiting: Mutex<VecDeque<Alert>>,
    sent: Mutex<VecDeque<String>>,
}

fn push<T>(queue: &Mutex<VecDeque<T>>, item: T) {
    let mut queue = queue.lock();
    if queue.len() == CAPACITY {
        queue.pop_front();
    }
    queue.push_back(item);
}

impl Alerts {
    /// Queues an alert if `event` calls for one. If the event is not `committed`, only this node knows of it.
    pub(crate) fn on_event(&self, event: &Event, committed: bool) {
        let kind = match (event.kind, &event.drill) {
            (EventKind::Moved, _) => "traffic.moved",
            (EventKind::Protection, _) if event.message.starts_with(NO_COPIES) => {
                "queues.unprotected"
            }
            (EventKind::Recovery, _) => "backlog.recovery",
            (_, Some(report)) if !report.failures.is_empty() => "drill.failed",
            _ => return,
        };
        if Duration::from_millis(clock::timestamp().0.saturating_sub(event.at.0)) < MAX_EVENT_AGE {
            self.queue(kind, event.at, event.subject.clone(), event.message.clone(), committed);
        }
    }

    pub(crate) fn queue(
        &self,
        kind: &'static str,
        at: Timestamp,
        subject: Subject,
        text: String,
        is_shared: bool,
    ) {
        // The id depends only on time and text, so a move made outside the log keeps it when it is recorded.
        let id =
            format!("alert_{}", hex::encode(&sha256(format!("{} {text}", at.0).as_bytes())[..16]));
        push(
            &self.waiting,
            Alert { id, kind, at, subject, text, shared: is_shared.then(Instant::now) },
        );
    }

    /// Returns the oldest waiting alert for which `is_due` holds.
    pub(crate) fn first_due(&self, is_due: impl Fn(&Alert) -> bool) -> Option<Alert> {
        self.waiting.lock().iter().find(|alert| is_due(alert)).cloned()
    }

    pub(crate) fn mark_sent(&self, id: String) {
        self.waiting.lock().retain(|waiting| waiting.id != id);
        push(&self.sent, id);
    }

    pub(crate) fn discard_waiting(&self) {
        self.waiting.lock().clear();
    }

    pub(crate) fn has_sent(&self, id: &String) -> bool {
        self.sent.lock().contains(id)
    }

    pub(crate) fn waiting(&self) -> usize {
        self.waiting.lock().len()
    }
}

#[test]
fn a_drill_is_an_alert_only_if_it_has_failed() {
    let (alerts, subject, message) = (Alerts::default(), Subject::default(), String::new());
    for (failures, waiting) in [(vec![], 0), (vec!["messages were lost".to_owned()], 1)] {
        let (attribution, max_gap, rounds) = Default::default();
        let report = tandem_core::history::DrillReport {
            id: 1,
            attribution,
            own_messages_only: false,
            max_gap,
            rounds,
            failures,
        };
        let event = Event {
            revision: 1,
            at: clock::timestamp(),
            actor: String::new(),
            kind: EventKind::Drill,
            subject: subject.clone(),
            message: message.clone(),
            drill: Some(Box::new(report)),
        };
        alerts.on_event(&event, true);
        assert_eq!(alerts.waiting(), waiting);
    }
}
