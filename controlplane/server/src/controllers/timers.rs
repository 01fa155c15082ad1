//! On every node, notes when each waiting period began: the stable period before a return, and the pause in a
//! switchover. Followers do so too, so that a change of leader neither restarts a period nor shortens it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::runner::Controller;
use crate::clock;
use crate::node::Node;

const INTERVAL: Duration = Duration::from_millis(50);
const IDLE_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Timers {
    node: Arc<Node>,
    changes: watch::Receiver<()>,
}

impl Timers {
    pub(super) fn new(node: Arc<Node>) -> Self {
        Self { changes: node.store.subscribe(), node }
    }
}

impl Controller for Timers {
    const NAME: &'static str = "timers";

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        let state = self.node.store.state();
        // The clock is read after the state, so that no period starts before the entry that began it.
        let now = clock::tick();
        // The leader's failover and switchover controllers act on what is due.
        self.node.returns.lock().due(&state, now);
        self.node.switchovers.lock().due(&state, now, |_| None);
        Ok(())
    }

    async fn wait(&mut self) {
        sleep(INTERVAL).await;
        // Only a change of the state begins a period.
        let _ = timeout(IDLE_INTERVAL, self.changes.changed()).await;
    }
}
