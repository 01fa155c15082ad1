//! The store as Raft's state machine: it applies log entries, and makes and restores snapshots.

use std::io;
use std::sync::atomic::Ordering;

use tandem_core::base::{RouteName, Word};
use tandem_core::fleet::MACHINE_VERSION;
use tandem_core::history::Event;
use tandem_core::state::{Command, State};
use tandem_raft::StateMachine;

use super::Store;

/// A larger command is applied to a copy of the state, so that readers never wait for it.
const IN_PLACE_BYTES: usize = 64 << 10;

impl Store {
    fn replace(&self, state: State) {
        let old = std::mem::replace(&mut *self.state.write(), state);
        // Freeing a large state takes time, so it is done outside the lock.
        drop(old);
    }

    fn update_copies(&self) {
        let state = self.state();
        self.machine_version.store(state.fleet().machine_version(), Ordering::Relaxed);
        self.seal_key_id.store(state.sealing().key_id, Ordering::Relaxed);
    }

    fn record(&self, event: &Event) -> io::Result<()> {
        if self.live.load(Ordering::Relaxed) {
            tracing::info!(
                revision = event.revision,
                kind = event.kind.word(),
                actor = event.actor,
                "{}",
                event.message
            );
            metrics::counter!("tandem_events_total", "kind" => event.kind.word()).increment(1);
            self.alerts.on_event(event, true);
            if let Some(report) = &event.drill {
                let passed = report.failures.is_empty().to_string();
                metrics::counter!("tandem_drills_total", "passed" => passed).increment(1);
            }
        }
        self.history()?.append(tandem_wire::event(event))
    }
}

impl StateMachine for Store {
    fn apply(&self, index: u64, command: &[u8]) -> io::Result<Vec<u8>> {
        let unreadable =
            |error| io::Error::other(format!("log entry {index} cannot be read: {error}"));
        let proposal = tandem_wire::decode_proposal(command).map_err(unreadable)?;
        let route = match &proposal.command {
            Command::SetRoute { spec, .. } => Some(spec.name.clone()),
            _ => None,
        };
        let result = if command.len() <= IN_PLACE_BYTES {
            self.state.write().apply(index, proposal)
        } else {
            let mut next = self.state().clone();
            next.apply(index, proposal).inspect(|_| self.replace(next))
        };
        self.update_copies();
        if let Some(outcome) = result.as_ref().ok().filter(|outcome| outcome.revision == index) {
            // A change to a topic also changes what its keys may do, so it concerns every stream.
            let is_vhost = |name: &RouteName| {
                self.state().fleet().routes().get(name).is_some_and(|it| it.topic.is_none())
            };
            self.notify(route.filter(is_vhost));
            outcome.events.iter().try_for_each(|event| self.record(event))?;
        }
        Ok(tandem_wire::encode_reply(&result))
    }

    fn version(&self) -> u32 {
        MACHINE_VERSION
    }

    fn version_in_force(&self) -> u32 {
        self.machine_version.load(Ordering::Relaxed)
    }

    fn answer(&self, question: &[u8]) -> Vec<u8> {
        self.answer_query(question)
    }

    fn snapshot(&self) -> io::Result<Vec<u8>> {
        let history = self.history()?.all()?;
        Ok(tandem_wire::encode_snapshot(&self.state(), history))
    }

    fn restore(&self, snapshot: bytes::Bytes) -> io::Result<()> {
        let (state, events) = tandem_wire::decode_snapshot(snapshot).map_err(io::Error::other)?;
        self.replace(state);
        self.update_copies();
        self.wake();
        self.history()?.replace(events)
    }
}
