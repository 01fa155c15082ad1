//! What a node stores: the replicated state and the event history, and what it keeps in memory beside them.

pub(crate) mod alerts;
pub(crate) mod copies;
pub(crate) mod edges;
pub(crate) mod history;
mod long_reads;
mod machine;
pub(crate) mod peer_queries;
pub(crate) mod proxies;
pub(crate) mod watches;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};

use alerts::Alerts;
use edges::Edges;
use history::History;
use long_reads::LongReads;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use tandem_core::base::{BrokerName, ClusterName, RouteName, limits};
use tandem_core::planning::RateShares;
use tandem_core::state::State;
use tandem_credentials::Reloaded;
use tandem_proto::v1::{BrokerProgress, ClusterBacklog};
use tokio::sync::watch;
use watches::WatchRegistry;

use crate::crypto::seal::SealKeys;

/// One node's data. Only Raft changes the state and the history, by applying log entries (see `machine`). The
/// other fields are local to this node, and are lost when it restarts.
pub(crate) struct Store {
    state: RwLock<State>,
    /// A copy of the state's machine version, for calls from peers, which must not wait for the state's lock.
    machine_version: AtomicU32,
    /// A copy of the id of the seal key in use, for code that may hold the state's lock already.
    seal_key_id: AtomicU64,
    /// This node's name and its seal keys, which peers ask about before a rotation.
    node: (String, Option<Reloaded<SealKeys>>),
    changed: watch::Sender<()>,
    history_dir: PathBuf,
    history: Mutex<Option<Arc<History>>>,
    /// False during the replay at start, whose events have been logged and counted before.
    live: AtomicBool,
    pub(crate) watches: WatchRegistry,
    pub(crate) long_reads: LongReads,
    pub(crate) edges: Edges,
    pub(crate) alerts: Alerts,
    /// Each edge's share of each rate limit, while this node leads.
    pub(crate) shares: Mutex<RateShares>,
    /// The RocketMQ proxies, while this node leads.
    pub(crate) proxies: proxies::Proxies,
    /// What each move waits for, while this node leads.
    pub(crate) move_progress: Mutex<BTreeMap<RouteName, String>>,
    /// What this node last read of each RabbitMQ cluster's queues.
    pub(crate) queue_backlogs: Mutex<BTreeMap<ClusterName, ClusterBacklog>>,
    pub(crate) copies: copies::CopyRecords,
    /// What each operation on a RocketMQ broker waits for, while this node leads.
    pub(crate) broker_progress: Mutex<BTreeMap<(ClusterName, BrokerName), BrokerProgress>>,
}

impl Store {
    pub(crate) fn new(
        history_dir: PathBuf,
        name: String,
        seal_keys: Option<Reloaded<SealKeys>>,
    ) -> Self {
        let (state, history, live, edges, shares, move_progress, broker_progress) =
            Default::default();
        Self {
            state,
            machine_version: AtomicU32::default(),
            seal_key_id: AtomicU64::default(),
            node: (name, seal_keys),
            changed: watch::Sender::new(()),
            history_dir,
            history,
            live,
            edges,
            alerts: Alerts::default(),
            watches: WatchRegistry::default(),
            long_reads: LongReads::default(),
            shares,
            proxies: proxies::Proxies::default(),
            queue_backlogs: Mutex::default(),
            copies: copies::CopyRecords::default(),
            move_progress,
            broker_progress,
        }
    }

    /// Marks the end of the replay at start. Later events are logged, counted and alerted on.
    pub(crate) fn go_live(&self) {
        self.live.store(true, Ordering::Relaxed);
    }

    /// Locks the state for reading. Never hold the guard across an `await`.
    pub(crate) fn state(&self) -> RwLockReadGuard<'_, State> {
        self.state.read()
    }

    pub(crate) fn seal_key_id(&self) -> u64 {
        self.seal_key_id.load(Ordering::Relaxed)
    }

    /// Returns a receiver that is notified after each change of the state.
    pub(crate) fn subscribe(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Notifies subscribers and Watch streams of a change that is outside the state.
    pub(crate) fn wake(&self) {
        self.notify(None);
    }

    /// Notifies subscribers and Watch streams. Pass a `route` if its directions are all that has changed for
    /// edges.
    fn notify(&self, route: Option<RouteName>) {
        self.changed.send_replace(());
        self.watches.notify(route);
    }

    /// Returns the history. It is created on first use, which is after Raft has locked the data folder.
    pub(crate) fn history(&self) -> io::Result<Arc<History>> {
        let mut slot = self.history.lock();
        let history = match slot.take() {
            Some(history) => history,
            None => Arc::new(History::create(&self.history_dir, limits::EVENTS)?),
        };
        Ok(Arc::clone(slot.insert(history)))
    }
}
