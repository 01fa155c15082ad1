//! The core's state and the history, as the machine that Raft feeds.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use tandem_core::apps::Shares;
use tandem_core::command::Command;
use tandem_core::event::Event;
use tandem_core::limits;
use tandem_core::names::{BrokerName, ClusterName, RouteName};
use tandem_core::state::State;
use tandem_core::upgrade::MACHINE_VERSION;
use tandem_proto::v1::BrokerProgress;
use tandem_raft::Machine;
use tokio::sync::watch;

use crate::alerts::Alerts;
use crate::audience::Audience;
use crate::edges::Edges;
use crate::history::History;
use crate::long_reads::LongReads;

/// A larger command is applied to a copy of the state, so that readers never wait for it.
const IN_PLACE_BYTES: usize = 64 << 10;

pub(crate) struct Store {
    state: RwLock<State>,
    /// The state's, for peers' calls, which must not wait for its lock.
    machine_version: AtomicU32,
    changed: watch::Sender<()>,
    history_dir: PathBuf,
    history: Mutex<Option<Arc<History>>>,
    /// False during the replay at start, whose events have been logged and counted before.
    live: AtomicBool,
    pub(crate) audience: Audience,
    pub(crate) long_reads: LongReads,
    pub(crate) edges: Edges,
    pub(crate) alerts: Alerts,
    pub(crate) shares: Mutex<Shares>,
    /// What each move waits for, while this node leads.
    pub(crate) progress: Mutex<BTreeMap<RouteName, String>>,
    /// The same for the operations on brokers.
    pub(crate) broker_progress: Mutex<BTreeMap<(ClusterName, BrokerName), BrokerProgress>>,
}

impl Store {
    pub(crate) fn new(history_dir: PathBuf) -> Self {
        let (state, history, live, edges, shares, progress, broker_progress) = Default::default();
        Self {
            state,
            machine_version: AtomicU32::default(),
            changed: watch::Sender::new(()),
            history_dir,
            history,
            live,
            edges,
            alerts: Alerts::default(),
            audience: Audience::default(),
            long_reads: LongReads::default(),
            shares,
            progress,
            broker_progress,
        }
    }

    pub(crate) fn go_live(&self) {
        self.live.store(true, Ordering::Relaxed);
    }

    /// Never hold it across an `await`.
    pub(crate) fn state(&self) -> RwLockReadGuard<'_, State> {
        self.state.read()
    }

    /// Wakes after each change of the state.
    pub(crate) fn subscribe(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Wakes the subscribers for a change that is outside the state.
    pub(crate) fn wake(&self) {
        self.tell(None);
    }

    /// With a `route`, nothing else that an edge is told has changed.
    fn tell(&self, route: Option<RouteName>) {
        self.changed.send_replace(());
        self.audience.tell(route);
    }

    /// Created on first use, which is after the data folder has been locked.
    pub(crate) fn history(&self) -> io::Result<Arc<History>> {
        let mut slot = self.history.lock();
        let history = match slot.take() {
            Some(history) => history,
            None => Arc::new(History::create(&self.history_dir, limits::EVENTS)?),
        };
        Ok(Arc::clone(slot.insert(history)))
    }

    fn replace(&self, state: State) {
        let old = std::mem::replace(&mut *self.state.write(), state);
        // Freed outside the lock.
        drop(old);
    }

    fn note_version(&self) {
        self.machine_version.store(self.state().machine_version, Ordering::Relaxed);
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
            self.alerts.hear(event, true);
            if let Some(report) = &event.drill {
                let passed = report.failures.is_empty().to_string();
                metrics::counter!("tandem_drills_total", "passed" => passed).increment(1);
            }
        }
        self.history()?.append(tandem_wire::event(event))
    }
}

impl Machine for Store {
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
        self.note_version();
        if let Some(outcome) = result.as_ref().ok().filter(|outcome| outcome.revision == index) {
            // A topic is also part of what its keys may do.
            let is_vhost = |name: &RouteName| {
                self.state().routes.get(name).is_some_and(|it| it.topic.is_none())
            };
            self.tell(route.filter(is_vhost));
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
        self.answer_question(question)
    }

    fn snapshot(&self) -> io::Result<Vec<u8>> {
        let history = self.history()?.all()?;
        Ok(tandem_wire::encode_snapshot(&self.state(), history))
    }

    fn restore(&self, snapshot: &[u8]) -> io::Result<()> {
        let (state, events) = tandem_wire::decode_snapshot(snapshot).map_err(io::Error::other)?;
        self.replace(state);
        self.note_version();
        self.wake();
        self.history()?.replace(events)
    }
}
