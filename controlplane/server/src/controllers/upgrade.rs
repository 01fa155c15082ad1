//! Finishes a rolling upgrade: it puts this release's state-machine version in force once every member has it.
//! It then seals the ticket system's URL, a migration that the state machine cannot make without the seal key.

use std::sync::Arc;
use std::time::Duration;

use tandem_core::apps::AppCommand;
use tandem_core::fleet::MACHINE_VERSION;
use tandem_core::state::Command;
use tokio::time::sleep;

use super::runner::Controller;
use crate::node::Node;

const INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct Upgrade {
    node: Arc<Node>,
}

impl Upgrade {
    pub(super) fn new(node: Arc<Node>) -> Self {
        Self { node }
    }
}

impl Controller for Upgrade {
    const NAME: &'static str = "upgrade";
    const START_DELAY: Duration = INTERVAL;

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        let node = &self.node;
        let is_behind = {
            let state = node.store.state();
            state.is_bootstrapped() && state.fleet().machine_version() < MACHINE_VERSION
        };
        if is_behind && node.lagging_members().await.is_empty() {
            node.commit_as_leader(Command::RaiseVersion(MACHINE_VERSION)).await?;
        }
        // This follows at once, since a backup made just after the upgrade would hold the plain URL.
        let webhook = {
            let state = node.store.state();
            node.resealed_webhook(&state).filter(|_| state.fleet().is_upgraded())
        };
        if webhook.is_some() {
            node.commit_as_leader(Command::Apps(AppCommand::SetWebhook(webhook))).await?;
        }
        Ok(())
    }

    async fn wait(&mut self) {
        sleep(INTERVAL).await;
    }
}
