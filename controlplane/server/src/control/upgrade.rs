//! On the leader, puts this release's machine version in force once every member has it. It then makes the
//! one migration that needs the seal key, which the state machine does not have.

use std::sync::Arc;
use std::time::Duration;

use tandem_core::apps::AppOrder;
use tandem_core::command::Command;
use tandem_core::upgrade::MACHINE_VERSION;

use crate::node::Node;

const ROUND: Duration = Duration::from_millis(500);

pub(super) async fn run(node: Arc<Node>) {
    loop {
        tokio::time::sleep(ROUND).await;
        let (is_behind, webhook) = {
            let state = node.store.state();
            let webhook = node.resealed_webhook(&state).filter(|_| state.is_upgraded());
            (state.is_founded() && !state.is_upgraded(), webhook)
        };
        if webhook.is_some() && node.consensus.is_leader() {
            node.decide(Command::Apps(AppOrder::SetWebhook(webhook))).await;
        }
        if is_behind && node.consensus.is_leader() && node.lagging_members().await.is_empty() {
            node.decide(Command::RaiseVersion(MACHINE_VERSION)).await;
        }
    }
}
