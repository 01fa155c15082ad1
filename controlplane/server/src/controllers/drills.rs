//! Starts the drills that are scheduled, and keeps a [`DrillRun`] going for each drill in the state.

use std::sync::Arc;
use std::time::Duration;

use tandem_core::base::Revision;
use tandem_core::failover::{DrillCommand, DrillStep};
use tandem_core::state::Command;
use tokio::time::sleep;

use super::drill_run::DrillRun;
use super::runner::{Controller, Workers};
use crate::clock;
use crate::node::Node;

const INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct DrillScheduler {
    node: Arc<Node>,
    /// By the drill's id.
    runs: Workers<Revision>,
}

impl DrillScheduler {
    pub(super) fn new(node: Arc<Node>) -> Self {
        Self { node, runs: Workers::new() }
    }
}

impl Controller for DrillScheduler {
    const NAME: &'static str = "drill_scheduler";
    const START_DELAY: Duration = INTERVAL;

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        // A run ends by itself, after it has committed the drill's result.
        self.runs.retain(|_| true);
        let due = {
            let state = self.node.store.state();
            for (pair, drill) in state.failover().drills() {
                self.runs.ensure(drill.id, || {
                    DrillRun::new(&self.node, pair.clone(), drill.clone()).carry_out()
                });
            }
            state.failover().pair_due_for_drill(state.fleet(), clock::timestamp()).cloned()
        };
        if let Some(pair) = due {
            let command = DrillCommand { pair, step: DrillStep::StartScheduled };
            self.node.commit_as_leader(Command::Drill(command)).await?;
        }
        Ok(())
    }

    async fn wait(&mut self) {
        sleep(INTERVAL).await;
    }
}
