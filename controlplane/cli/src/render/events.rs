//! Renders the events of the history.

use serde_json::{Value, json};
use tandem_core::base::Timestamp;
use tandem_proto::v1::Event;

use super::fields::if_set;

pub(crate) fn json(events: &[Event]) -> Vec<Value> {
    let events = events.iter().map(|event| {
        json!({
            "sequence": event.sequence,
            "revision": event.revision,
            "time": Timestamp(event.unix_ms).to_string(),
            "actor": event.actor,
            "kind": event.kind,
            "message": event.message,
            "site": if_set(&event.site),
            "cluster": if_set(&event.cluster),
            "pair": if_set(&event.pair),
            "route": if_set(&event.route),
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
