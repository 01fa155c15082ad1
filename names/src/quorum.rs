//! How a classic queue's arguments become a quorum queue's. Nodes and edges must agree on this, since either may be the
//! first to declare the queue.
//!
//! An argument that a quorum queue would refuse is kept under another name, so the translation can be undone.

use serde_json::{Map, Value};

/// The argument that gives a queue its type.
pub const TYPE: &str = "x-queue-type";

/// The delivery limit that Tandem gives quorum queues, which is more deliveries than any message has. With no limit at
/// all, a quorum queue would put a requeued message last.
pub const DELIVERY_LIMIT: u64 = 2_000_000_000;

/// The arguments that a translation renames, each with its new name. A translated queue always has the first.
pub const RENAMED: [(&str, &str); 4] = [
    (TYPE, "x-tandem-queue-type"),
    ("x-queue-mode", "x-tandem-queue-mode"),
    ("x-queue-version", "x-tandem-queue-version"),
    ("x-queue-master-locator", "x-tandem-queue-master-locator"),
];

/// Whether a policy's `key` is only for classic queues. A quorum queue ignores the whole of a policy that has one.
pub fn is_classic_only(key: &str) -> bool {
    key.starts_with("ha-")
        || matches!(key, "queue-mode" | "queue-version" | "queue-master-locator" | "max-priority")
}

/// Returns why a classic queue with this argument must stay one, if it must. `text` is the argument's value, if that is
/// a string.
pub fn obstacle(argument: &str, text: Option<&str>) -> Option<&'static str> {
    match (argument, text) {
        ("x-max-priority", _) => Some("it has priorities"),
        ("x-overflow", Some("reject-publish-dlx")) => Some("it overflows by reject-publish-dlx"),
        _ => None,
    }
}

/// Returns the type that a queue with these JSON `arguments` is declared with. It is classic if they name none.
fn type_of(arguments: &Map<String, Value>) -> &str {
    arguments.get(TYPE).and_then(Value::as_str).unwrap_or("classic")
}

/// Turns the JSON `arguments` of a classic queue into those of a quorum queue. Any other queue's stay as they are, and
/// so do those with an [`obstacle`].
pub fn translate(arguments: &mut Map<String, Value>) {
    if type_of(arguments) != "classic" {
        return;
    }
    arguments.insert(TYPE.into(), "classic".into());
    if arguments.iter().all(|(name, value)| obstacle(name, value.as_str()).is_none()) {
        for (own, renamed) in RENAMED {
            if let Some(value) = arguments.remove(own) {
                arguments.insert(renamed.into(), value);
            }
        }
        arguments.insert(TYPE.into(), "quorum".into());
    }
}

/// Undoes [`translate`].
pub fn restore(arguments: &mut Map<String, Value>) {
    for (own, renamed) in RENAMED {
        if let Some(value) = arguments.remove(renamed) {
            arguments.insert(own.into(), value);
        }
    }
}
