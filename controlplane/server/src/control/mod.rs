//! The control loops. Every node but the witness observes; the leader judges and commits.

mod drill;
mod lookout;
mod pilot;
mod recorder;
mod switchover;

use std::sync::Arc;

pub(crate) use lookout::Lookout;
use tandem_raft::Told;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::node::Node;

pub(crate) fn start(node: &Arc<Node>, told: mpsc::Receiver<Told>, loops: &mut JoinSet<()>) {
    loops.spawn(pilot::run(Arc::clone(node), told));
    loops.spawn(switchover::run(Arc::clone(node)));
    loops.spawn(drill::run(Arc::clone(node)));
    if let Some(key) = node.config.seal_key.clone() {
        loops.spawn(lookout::run(Arc::clone(node), key));
        loops.spawn(recorder::run(Arc::clone(node)));
    }
}
