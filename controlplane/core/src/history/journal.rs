//! What one log entry has done, collected while it is applied.

use std::collections::BTreeSet;

use super::event::{Event, EventKind, Subject};
use crate::base::{Attribution, PairName, Revision};

/// Collects the events of the entry being applied.
///
/// Each area of the state changes only itself. It notes in the journal what another area must then
/// do.
#[derive(Default)]
pub(crate) struct Journal {
    pub(crate) revision: Revision,
    /// Who proposed the entry, when and why.
    pub(crate) attribution: Attribution,
    pub(crate) events: Vec<Event>,
    /// Whether anything that readers can see has changed, with or without an event.
    pub(crate) has_changed: bool,
    /// The pairs whose brokers need different users or permissions for applications' keys.
    pub(crate) stale_logins: BTreeSet<PairName>,
    /// The pairs whose exchange links or protected queues have changed. Both are part of every site's directions.
    pub(crate) redirected: BTreeSet<PairName>,
    /// The fingerprints of the tokens and secret keys that have ended.
    pub(crate) revoked: Vec<u64>,
}

impl Journal {
    pub(crate) fn record(&mut self, kind: EventKind, subject: Subject, message: String) {
        let (revision, at, actor) =
            (self.revision, self.attribution.at, self.attribution.by.clone());
        self.push(Event { revision, at, actor, kind, subject, message, drill: None });
    }

    pub(crate) fn push(&mut self, event: Event) {
        self.events.push(event);
        self.has_changed = true;
    }

    /// Records what an operator did, and appends the operator's note to the message.
    pub(crate) fn record_with_note(
        &mut self,
        kind: EventKind,
        subject: Subject,
        mut message: String,
    ) {
        if !self.attribution.note.is_empty() {
            message = format!("{message}: {}", self.attribution.note);
        }
        self.record(kind, subject, message);
    }
}
