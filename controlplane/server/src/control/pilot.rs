//! On the leader, commits what the core concludes: the founding, verdicts and returns.

use std::sync::Arc;
use std::time::Duration;

use tandem_core::command::Command;
use tandem_core::judge::Judge;
use tandem_core::time::Epoch;
use tandem_raft::Told;
use tokio::sync::mpsc;

use crate::clock;
use crate::node::Node;

/// How often timers are looked at when no report arrives.
const ROUND: Duration = Duration::from_millis(100);

pub(super) async fn run(node: Arc<Node>, mut inbox: mpsc::Receiver<Told>) {
    let (mut judge, mut term) = (Judge::new(clock::tick()), 0);
    let mut reports = Vec::new();
    loop {
        let _ = tokio::time::timeout(ROUND, inbox.recv_many(&mut reports, usize::MAX)).await;
        let now = clock::tick();
        // The silence of the time in which another node led is no evidence.
        if std::mem::replace(&mut term, node.consensus.term()) != term {
            judge = Judge::new(now);
        }
        for Told { node, site, data } in reports.drain(..) {
            match tandem_wire::decode_observations(&data) {
                Ok(observations) => judge.hear(node.into(), site.into(), observations, now),
                Err(error) => tracing::warn!(node, %error, "a node's observations cannot be read"),
            }
        }
        for command in conclude(&node, &judge) {
            // What is not committed is concluded again, by this node or the next leader.
            if node.decide(command).await.is_none() {
                break;
            }
        }
    }
}

fn conclude(node: &Node, judge: &Judge) -> Vec<Command> {
    let (state, now) = (node.store.state(), clock::tick());
    let returns = node.returns.lock().due(&state, now);
    if !node.consensus.is_leader() {
        return Vec::new();
    }
    if !state.is_founded() {
        return vec![Command::Found(node.config.founding.clone())];
    }
    let (number, id) = node.consensus.epoch();
    if number > state.epoch.number {
        return vec![Command::BeginEpoch(Epoch { number, id })];
    }
    // Verdicts go first, so that a return which they overtake comes to nothing.
    let rulings = Some(judge.verdicts(&state, now)).filter(|rulings| !rulings.is_empty());
    rulings
        .map(Command::Judge)
        .into_iter()
        .chain(returns.into_iter().map(Command::Return))
        .collect()
}
