//! The history.

use serde_json::{Value, json};
use tandem_core::time::Timestamp;
use tandem_proto::v1::Event;

use super::name;

pub(crate) fn json(events: &[Event]) -> Vec<Value> {
    let events = events.iter().map(|event| {
        json!({
            "sequence": event.sequence,
            "revision": event.revision,
            "time": Timestamp(event.unix_ms).to_string(),
            "actor": event.actor,
            "kind": event.kind,
            "message": event.message,
            "site": name(&event.site),
            "cluster": name(&event.cluster),
            "pair": name(&event.pair),
            "route": name(&event.route),
        })
    });
    events.collect()
}

pub(crate) fn table(events: &[Event]) -> String {
    let rows = events.iter().map(|event| {
        [
            event.sequence.to_string(),
            Timestamp(event.unix_ms).to_string(),
            event.actor.clone(),
            event.kind.clone(),
            event.message.clone(),
        ]
    });
    crate::output::table(["#", "TIME", "WHO", "KIND", "WHAT"], rows)
}
