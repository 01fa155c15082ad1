//! Ends a key's secret when its lifetime is over, or its overlap with a newer one.

use std::sync::Arc;
use std::time::Duration;

use tandem_core::apps::AppCommand;
use tandem_core::state::Command;
use tokio::time::sleep;

use super::runner::Controller;
use crate::clock;
use crate::node::Node;

const INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct SecretExpiry {
    node: Arc<Node>,
}

impl SecretExpiry {
    pub(super) fn new(node: Arc<Node>) -> Self {
        Self { node }
    }
}

impl Controller for SecretExpiry {
    const NAME: &'static str = "secret_expiry";

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        let overdue = self.node.store.state().apps().keys_with_expired_secrets(clock::timestamp());
        if !overdue.is_empty() {
            self.node.commit_as_leader(Command::Apps(AppCommand::ExpireSecrets(overdue))).await?;
        }
        Ok(())
    }

    async fn wait(&mut self) {
        sleep(INTERVAL).await;
    }
}
