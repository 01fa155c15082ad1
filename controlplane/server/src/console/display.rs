//! Formats the API's values for the templates.

use std::time::Duration;

use tandem_core::base::Timestamp;
use tandem_core::health::{BrokerState, Health};
use tandem_proto::v1 as api;

/// A status indicator. Its sign and its word carry the whole meaning, so that nothing depends on its colour.
#[derive(Clone)]
pub(super) struct Badge {
    pub(super) class: &'static str,
    pub(super) sign: &'static str,
    pub(super) word: String,
}

impl Badge {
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

/// Formats a time in UTC, to the second.
pub(super) fn time(unix_ms: &u64) -> String {
    format!("{} UTC", Timestamp(*unix_ms).to_string()[..19].replace('T', " "))
}

pub(super) fn time_of_day(unix_ms: u64) -> String {
    format!("{} UTC", &Timestamp(unix_ms).to_string()[11..19])
}

pub(super) fn span(millis: &u64) -> String {
    humantime::format_duration(Duration::from_secs(millis.div_ceil(1_000))).to_string()
}

pub(super) fn attribution(attribution: &Option<api::Order>) -> String {
    attribution.as_ref().map_or_else(String::new, |attribution| {
        let note = if attribution.note.is_empty() {
            String::new()
        } else {
            format!(": {}", attribution.note)
        };
        format!("{}, {}{note}", attribution.by, time(&attribution.unix_ms))
    })
}

pub(super) fn clusters(targets: &[api::Target]) -> String {
    let names: Vec<&str> = targets.iter().map(|target| target.cluster.as_str()).collect();
    if names.is_empty() { "nowhere".to_owned() } else { names.join(", ") }
}

/// Returns `text` with a capital first letter.
pub(super) fn sentence(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}

/// Splits a field with names between commas.
pub(super) fn names(text: &str) -> Vec<String> {
    text.split(',').map(str::trim).filter(|it| !it.is_empty()).map(str::to_owned).collect()
}

/// Rewords a refusal that names a flag or a command for what the console has a control for.
pub(super) fn for_browser(refusal: &str) -> String {
    [
        ("--force", "Force"),
        ("use --discard", "use Force"),
        ("--waive ", "the waiver "),
        ("--adopt", "Adopt"),
        ("run `tandem key rotate`", "rotate it"),
        ("see `tandem access request`", "request it under Access"),
        ("see `tandem route moves`", "see Operations"),
        ("run `tandem pair open`", "go to Orders"),
        ("`tandem route move`", "an order"),
        ("use `tandem limit stop`", "use the button for that"),
        ("use `tandem backlog move`", "move its backlog"),
    ]
    .into_iter()
    .fold(refusal.to_owned(), |text, (flag, control)| text.replace(flag, control))
}

pub(super) fn is_in_force(key: &Option<api::Key>) -> bool {
    key.as_ref().is_some_and(|it| it.secrets > 0)
}

pub(super) fn snippet_title(kind: &str) -> &'static str {
    match kind {
        "spring" => "Spring Boot",
        "python" => "Python, with pika",
        "sdk" => "Rust, with the SDK",
        _ => "What the SDK reads",
    }
}

/// Returns the lines that say what a change did, or would do.
pub(super) fn outcome(outcome: Option<api::Outcome>) -> Vec<String> {
    let api::Outcome { events, warnings, repeated, .. } = outcome.unwrap_or_default();
    let warnings = warnings.into_iter().map(|warning| format!("Warning: {}", warning.message));
    let lines: Vec<String> =
        events.into_iter().map(|event| event.message).chain(warnings).collect();
    match (lines.is_empty(), repeated) {
        (true, true) => {
            vec!["This request was already carried out, so it was not repeated.".to_owned()]
        }
        (true, false) => {
            vec!["Nothing changes: the requested state is already in effect.".to_owned()]
        }
        _ => lines,
    }
}

/// Returns a new request id for a form, so that submitting the form twice makes the change only once.
pub(super) fn request_id() -> String {
    hex::encode(rand::random::<[u8; 16]>())
}
