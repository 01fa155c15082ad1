//! The API's answers as text and as JSON. Scripts rely on the JSON: add fields, and never rename one.

pub(crate) mod apps;
pub(crate) mod brokers;
pub(crate) mod check;
pub(crate) mod directions;
pub(crate) mod drills;
pub(crate) mod edges;
pub(crate) mod events;
pub(crate) mod moves;
pub(crate) mod outcome;
pub(crate) mod status;
pub(crate) mod to_do;

use serde_json::{Value, json};
use tandem_core::state::Order;
use tandem_core::time::Timestamp;
use tandem_proto::v1 as api;
use tandem_wire::Wire;

/// The word for an enum's number. A later release may send one that this does not know.
pub(crate) fn word<T: Wire<Form = i32> + ToString>(number: i32) -> String {
    T::from_wire(number).map_or_else(|_| "unknown".to_owned(), |value| value.to_string())
}

pub(crate) fn order(order: &api::Order) -> String {
    Order::from_wire(order.clone()).map(|order| order.to_string()).unwrap_or_default()
}

pub(crate) fn order_json(order: &Option<api::Order>) -> Value {
    json!(order.as_ref().map(|order| json!({ "by": order.by, "time": Timestamp(order.unix_ms).to_string(), "reason": order.note })))
}

fn time(unix_ms: Option<u64>) -> Option<String> {
    unix_ms.map(|at| Timestamp(at).to_string())
}

/// The API's empty name is JSON's null.
fn name(name: &str) -> Option<&str> {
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
