//! Builds and reads the settings of objects, which are JSON in the form of RabbitMQ's management API.

use serde_json::{Map, Value, json};

use super::names::GRANTED_PATTERN;

/// The keys of a policy's definition that turn on federation.
pub(crate) const FEDERATION_KEYS: [&str; 2] = ["federation-upstream", "federation-upstream-set"];

/// Returns a string field of `settings`, or "" if there is none.
pub(crate) fn text<'a>(settings: &'a Value, field: &str) -> &'a str {
    settings[field].as_str().unwrap_or_default()
}

/// Returns the settings of a policy.
pub(crate) fn policy(pattern: &str, apply_to: &str, priority: i64, definition: Value) -> Value {
    json!({ "pattern": pattern, "apply-to": apply_to, "priority": priority, "definition": definition })
}

/// Returns the settings of a durable exchange.
pub(crate) fn exchange(kind: &str, arguments: Map<String, Value>) -> Value {
    json!({ "type": kind, "durable": true, "auto_delete": false, "internal": false, "arguments": arguments })
}

/// Returns the settings of a durable queue.
pub(crate) fn queue(arguments: Value) -> Value {
    json!({ "durable": true, "arguments": arguments })
}

/// Returns the settings of the permissions that Tandem grants its own user.
pub(crate) fn granted_rights() -> Value {
    json!({ "configure": GRANTED_PATTERN, "write": GRANTED_PATTERN, "read": GRANTED_PATTERN })
}

/// Returns a policy definition that has no effect. A policy must have at least one key, so this names a
/// set of upstreams that does not exist.
pub(crate) fn no_links() -> Value {
    json!({ "federation-upstream-set": "tandem.none" })
}

/// Whether a policy turns on federation, with Tandem's upstream or any other.
pub(crate) fn federates(policy: &Value) -> bool {
    FEDERATION_KEYS.iter().any(|key| !policy["definition"][key].is_null())
}
