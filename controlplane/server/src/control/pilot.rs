//! On the leader, commits what the core concludes: the founding, verdicts and returns.

use std::sync::Arc;
use std::time::Duration;

use tandem_core::command::{Command, Proposal};
use tandem_core::judge::Judge;
use tandem_core::state::{LostNode, State};
use tandem_core::time::Epoch;
use tandem_raft::{Member, RecoveryOrder, Told};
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
        for proposal in conclude(&node, &mut judge) {
            // What is not committed is concluded again, by this node or the next leader.
            if node.propose_as_leader(&proposal).await.is_none() {
                break;
            }
        }
    }
}

fn conclude(node: &Node, judge: &mut Judge) -> Vec<Proposal> {
    let (state, now) = (node.store.state(), clock::tick());
    let returns = node.returns.lock().due(&state, now);
    if !node.consensus.is_leader() {
        return Vec::new();
    }
    if !state.is_founded() {
        return vec![node.proposal(Command::Found(node.config.founding.clone()))];
    }
    let (number, id) = node.consensus.epoch();
    if number > state.epoch.number {
        return begin_epoch(node, &state, Epoch { number, id });
    }
    let staffed = node.consensus.sites();
    judge.without_nodes =
        state.sites.keys().filter(|site| !staffed.contains(site.as_str())).cloned().collect();
    // Verdicts go first, so that a return which they overtake comes to nothing.
    let rulings = Some(judge.verdicts(&state, now)).filter(|rulings| !rulings.is_empty());
    let commands = rulings.map(Command::Judge).into_iter();
    commands.chain(returns.into_iter().map(Command::Return)).map(|it| node.proposal(it)).collect()
}

/// A recovery goes into the history under the name of whoever ordered it.
fn begin_epoch(node: &Node, state: &State, epoch: Epoch) -> Vec<Proposal> {
    let begin = node.proposal(Command::BeginEpoch(epoch));
    let Some((RecoveryOrder { by, reason }, removed)) = node.consensus.recovery() else {
        return vec![begin];
    };
    let names = Vec::from_iter(removed.iter().map(|member| member.name.as_str())).join(", ");
    let because = if reason.is_empty() { reason } else { format!(": {reason}") };
    let note = format!("recovered by force, and removed {names}{because}");
    let mut lost = state.lost_nodes.clone();
    lost.retain(|old| removed.iter().all(|member| member.name != old.name));
    let removed = removed.into_iter();
    lost.extend(removed.map(|Member { name, site, address, witness }| LostNode {
        name,
        site,
        address,
        witness,
    }));
    let lost = state.is_upgraded().then(|| node.proposal(Command::SetLostNodes(lost)));
    lost.into_iter().chain([Proposal { actor: by, note, ..begin }]).collect()
}
