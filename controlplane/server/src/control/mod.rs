//! The control loops. Every node but the witness observes; the leader judges and commits.

mod backlog;
mod balance;
mod canary;
mod cleanup;
mod clerk;
mod courier;
mod drill;
mod lookout;
mod mover;
mod pilot;
mod probe_repair;
mod recorder;
mod scaler;
mod stages;
mod steward;
mod switchover;
mod twins;
mod upgrade;
mod upkeep;

use std::sync::Arc;

pub(crate) use lookout::Lookout;
use tandem_raft::Told;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::node::Node;

pub(crate) fn start(node: &Arc<Node>, told: mpsc::Receiver<Told>, loops: &mut JoinSet<()>) {
    loops.spawn(pilot::run(Arc::clone(node), told));
    loops.spawn(switchover::run(Arc::clone(node)));
    loops.spawn(upgrade::run(Arc::clone(node)));
    // The witness has no passwords, and hands leadership on if it gets it.
    if node.config.seal_key.is_some() {
        loops.spawn(backlog::run(Arc::clone(node)));
        loops.spawn(balance::run(Arc::clone(node)));
        loops.spawn(cleanup::run(Arc::clone(node)));
        loops.spawn(probe_repair::run(Arc::clone(node)));
        loops.spawn(drill::run(Arc::clone(node)));
        loops.spawn(clerk::run(Arc::clone(node)));
        loops.spawn(courier::run(Arc::clone(node)));
        loops.spawn(mover::run(Arc::clone(node)));
        loops.spawn(scaler::run(Arc::clone(node)));
        loops.spawn(steward::run(Arc::clone(node)));
        loops.spawn(upkeep::run(Arc::clone(node)));
        loops.spawn(lookout::run(Arc::clone(node)));
        loops.spawn(recorder::run(Arc::clone(node)));
    }
}
