//! On every node, commits which tokens it has accepted. Each is recorded about once an hour.

use std::sync::Arc;
use std::time::Duration;

use tandem_core::state::Command;
use tokio::time::sleep;

use super::runner::Controller;
use crate::node::Node;

const INTERVAL: Duration = Duration::from_secs(3);
/// Keeps an entry small enough to be applied without a copy of the state.
const USES_PER_ENTRY: usize = 1_000;

pub(super) struct TokenUsage {
    node: Arc<Node>,
}

impl TokenUsage {
    pub(super) fn new(node: Arc<Node>) -> Self {
        Self { node }
    }
}

impl Controller for TokenUsage {
    const NAME: &'static str = "token_usage";

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        let node = &self.node;
        let used = Vec::from_iter(node.used_tokens.lock().iter().copied().take(USES_PER_ENTRY));
        if used.is_empty()
            || !node.consensus.has_quorum()
            || !node.store.state().fleet().is_upgraded()
        {
            return Ok(());
        }
        let proposal = node.proposal(Command::RecordTokenUse(used.clone()));
        node.consensus.write(tandem_wire::encode_proposal(&proposal).into()).await?;
        used.iter().for_each(|hash| _ = node.used_tokens.lock().remove(hash));
        Ok(())
    }

    async fn wait(&mut self) {
        sleep(INTERVAL).await;
    }
}
