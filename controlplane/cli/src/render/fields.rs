//! Renders the kinds of field that many answers have.

use serde_json::{Value, json};
use tandem_core::base::{Attribution, Timestamp};
use tandem_proto::v1 as api;
use tandem_wire::Wire;

/// Returns the name of an enum's value, or "unknown" for one that a later release has added.
pub(crate) fn enum_name<T: Wire<Form = i32> + ToString>(number: i32) -> String {
    T::from_wire(number).map_or_else(|_| "unknown".to_owned(), |value| value.to_string())
}

pub(crate) fn attribution(attribution: &api::Order) -> String {
    Attribution::from_wire(attribution.clone())
        .map(|attribution| attribution.to_string())
        .unwrap_or_default()
}

pub(crate) fn attribution_json(attribution: &Option<api::Order>) -> Value {
    json!(attribution.as_ref().map(|attribution| json!({ "by": attribution.by, "time": Timestamp(attribution.unix_ms).to_string(), "reason": attribution.note })))
}

pub(super) fn time(unix_ms: Option<u64>) -> Option<String> {
    unix_ms.map(|at| Timestamp(at).to_string())
}

/// Maps the API's empty string to `None`, which is null in JSON.
pub(super) fn if_set(name: &str) -> Option<&str> {
    Some(name).filter(|name| !name.is_empty())
}

pub(crate) fn bullets(lines: &[String]) -> String {
    lines.iter().map(|line| format!("  - {line}")).collect::<Vec<_>>().join("\n")
}

pub(crate) fn warn_without_quorum(quorum: bool) {
    if !quorum {
        eprintln!("warning: the node has no quorum, so this may be out of date");
    }
}
