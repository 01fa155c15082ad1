//! How the templates show the API's values.

use std::time::Duration;

use tandem_core::time::Timestamp;
use tandem_core::verdict::{BrokerState, Health};
use tandem_proto::v1 as api;
use tandem_wire::Wire;

/// A condition. Its sign and its word say all that its colour does.
#[derive(Clone)]
pub(super) struct Mark {
    pub(super) class: &'static str,
    pub(super) sign: &'static str,
    pub(super) word: String,
}

impl Mark {
    pub(super) fn good(word: impl ToString) -> Self {
        Self { class: "good", sign: "✓", word: word.to_string() }
    }

    pub(super) fn doubtful(word: impl ToString) -> Self {
        Self { class: "doubtful", sign: "!", word: word.to_string() }
    }

    pub(super) fn bad(word: impl ToString) -> Self {
        Self { class: "bad", sign: "✕", word: word.to_string() }
    }

    pub(super) fn health(health: Health) -> Self {
        match health {
            Health::Healthy => Self::good(health),
            Health::Degraded | Health::Unknown => Self::doubtful(health),
            Health::Blocked | Health::Partitioned | Health::Down => Self::bad(health),
        }
    }

    pub(super) fn broker(state: BrokerState) -> Self {
        match state {
            BrokerState::Confirming => Self::good(state),
            BrokerState::Unknown => Self::doubtful(state),
            _ => Self::bad(state),
        }
    }
}

/// In UTC, to the second.
pub(super) fn time(unix_ms: &u64) -> String {
    format!("{} UTC", Timestamp(*unix_ms).to_string()[..19].replace('T', " "))
}

pub(super) fn span(millis: &u64) -> String {
    humantime::format_duration(Duration::from_secs(millis.div_ceil(1_000))).to_string()
}

pub(super) fn order(order: &Option<api::Order>) -> String {
    order.as_ref().map_or_else(String::new, |order| {
        let note = if order.note.is_empty() { String::new() } else { format!(": {}", order.note) };
        format!("{}, {}{note}", order.by, time(&order.unix_ms))
    })
}

pub(super) fn clusters(targets: &[api::Target]) -> String {
    let names: Vec<&str> = targets.iter().map(|target| target.cluster.as_str()).collect();
    if names.is_empty() { "nowhere".to_owned() } else { names.join(", ") }
}

pub(super) fn verdict(form: &Option<api::Verdict>) -> tandem_core::verdict::Verdict {
    Wire::from_wire(form.clone().unwrap_or_default()).unwrap_or_default()
}

/// What a change did, or would do.
pub(super) fn outcome(outcome: Option<api::Outcome>) -> Vec<String> {
    let api::Outcome { events, warnings, repeated, .. } = outcome.unwrap_or_default();
    let warnings = warnings.into_iter().map(|warning| format!("Warning: {}", warning.message));
    let lines: Vec<String> =
        events.into_iter().map(|event| event.message).chain(warnings).collect();
    match (lines.is_empty(), repeated) {
        (true, true) => vec!["This had been done already.".to_owned()],
        (true, false) => vec!["Nothing changes: it is so already.".to_owned()],
        _ => lines,
    }
}

/// For a form, so that sending it twice changes things once.
pub(super) fn request_id() -> String {
    hex::encode(rand::random::<[u8; 16]>())
}
