//! Lets a call wait for the replicated state to reach some condition.

use std::time::Duration;

use tandem_core::state::State;

use crate::node::Node;

/// Resolves when this node has applied the first entry.
pub(super) async fn founded(node: &Node) {
    let mut changes = node.store.subscribe();
    while !node.store.state().is_bootstrapped() && changes.changed().await.is_ok() {}
}

/// Waits until `holds` is true of the state, but no longer than `limit`.
pub(super) async fn until(node: &Node, limit: Duration, holds: impl Fn(&State) -> bool) {
    let mut changes = node.store.subscribe();
    let waiting = async { while !holds(&node.store.state()) && changes.changed().await.is_ok() {} };
    let _ = tokio::time::timeout(limit, waiting).await;
}
