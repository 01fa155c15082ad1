//! On the leader, puts this release's machine version in force once every member has it.

use std::sync::Arc;
use std::time::Duration;

use tandem_core::command::Command;
use tandem_core::upgrade::MACHINE_VERSION;

use crate::node::Node;

const ROUND: Duration = Duration::from_millis(500);

pub(super) async fn run(node: Arc<Node>) {
    loop {
        tokio::time::sleep(ROUND).await;
        let is_behind = {
            let state = node.store.state();
            state.is_founded() && !state.is_upgraded()
        };
        if is_behind && node.consensus.is_leader() && node.lagging_members().await.is_empty() {
            node.decide(Command::RaiseVersion(MACHINE_VERSION)).await;
        }
    }
}
