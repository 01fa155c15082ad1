//! What a node does in the background, beside Raft itself.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::time::Duration;

use openraft::Instant as _;
use openraft::async_runtime::WatchReceiver;
use tokio::net::TcpStream;
use tokio::time::{sleep, sleep_until, timeout};

use crate::peer::door::ask_for_members;
use crate::peer::roster::Members;
use crate::types::Metrics;
use crate::{Consensus, Fault, NodeId};

/// How often the core is checked on and the peers are greeted.
const ROUND: Duration = Duration::from_secs(1);
/// A log of few but large entries is compacted at this size, whatever their count.
const LOG_BYTES: u64 = 256 << 20;
/// And one of slow entries when they would take this long to replay, so that a restart is quick.
const REPLAY: Duration = Duration::from_secs(2);

pub(crate) fn start(node: &Consensus) {
    // Before any peer is served.
    note_members(node, &node.metrics.borrow_watched());
    let (node, stopping) = (node.clone(), node.stopping.clone());
    let duties = async move {
        tokio::join!(
            track_quorum(&node),
            supervise(&node),
            greet_peers(&node),
            decline_leadership(&node),
            replace_dead_leader(&node),
            promote(&node),
            learn_members(&node),
            rejoin(&node)
        );
    };
    tokio::spawn(stopping.run_until_cancelled_owned(duties));
}

/// The leader learns of its quorum here. Followers hear of it with each append.
async fn track_quorum(node: &Consensus) {
    let (mut metrics, mut noted) = (node.metrics.clone(), None);
    loop {
        {
            let now = metrics.borrow_watched();
            if let Some(age) = quorum_age(&now) {
                node.quorum.seen(age);
            }
            let ids =
                [&now.committed_membership_config, &now.membership_config].map(|it| *it.log_id());
            if noted.replace(ids) != Some(ids) {
                note_members(node, &now);
            }
        }
        if metrics.changed().await.is_err() {
            return;
        }
    }
}

fn note_members(node: &Consensus, metrics: &Metrics) {
    let [committed, latest] = [&metrics.committed_membership_config, &metrics.membership_config]
        .map(|stored| Members {
            index: stored.log_id().map_or(0, |id| id.index),
            all: stored.nodes().map(|(id, member)| (*id, member.clone())).collect(),
        });
    node.peers.gate.set_members(committed, latest);
}

/// Asks who the members are at the start and when a stranger has called, and then until this node's log
/// has them.
async fn learn_members(node: &Consensus) {
    let gate = &node.peers.gate;
    loop {
        ask_for_members(node).await;
        sleep(ROUND / 2).await;
        if !gate.roster.lock().is_behind() {
            gate.stranger.notified().await;
        }
    }
}

async fn rejoin(node: &Consensus) {
    while !(node.catch_up().await && node.is_voter(*node.raft.node_id())) {
        sleep(node.tuning.heartbeat).await;
    }
    node.contact.lock().has_rejoined = true;
}

/// How long ago a majority answered this node, if it leads.
fn quorum_age(metrics: &Metrics) -> Option<Duration> {
    let acked = metrics.last_quorum_acked?;
    // openraft moves that time on only when a follower answers, and a lone voter has none.
    let alone = metrics.membership_config.voter_ids().eq([metrics.id]);
    Some(if alone { Duration::ZERO } else { acked.into_inner().elapsed() })
}

async fn promote(node: &Consensus) {
    loop {
        node.promote_learners().await;
        sleep(ROUND / 4).await;
    }
}

/// The metrics of a core that has panicked stay as they were, so only a call shows that it lives.
async fn supervise(node: &Consensus) {
    loop {
        if let Err(error) = compact_if_large(node).await.and(node.raft.is_initialized().await) {
            return node.peers.gate.fail(Fault::stopped(error));
        }
        sleep(ROUND).await;
    }
}

async fn compact_if_large(
    node: &Consensus,
) -> Result<(), openraft::errors::Fatal<crate::types::Types>> {
    if *node.replay.lock() > REPLAY {
        node.raft.trigger().snapshot().await?;
    }
    if node.log_bytes() < LOG_BYTES {
        return Ok(());
    }
    let snapshot = node.metrics.borrow_watched().snapshot.map_or(0, |id| id.index);
    if snapshot < node.applied() {
        node.raft.trigger().snapshot().await?;
    }
    node.raft.trigger().purge_log(snapshot).await
}

/// Followers do not otherwise talk to each other, and a wiped node is caught only by one that has
/// met it. This also keeps the connections open that an election will need.
async fn greet_peers(node: &Consensus) {
    let mut troubles: BTreeMap<NodeId, String> = BTreeMap::new();
    loop {
        let peers: Vec<_> = node.all_peers().into_iter().filter(|peer| !node.is_me(peer)).collect();
        let greetings =
            futures::future::join_all(peers.iter().map(|peer| node.peers.greet(peer, ROUND * 2)))
                .await;
        let answering = peers.iter().zip(&greetings).filter(|(_, greeting)| greeting.is_ok());
        node.contact.lock().answering = answering.map(|(peer, _)| peer.id).collect();
        for (peer, greeting) in peers.iter().zip(greetings) {
            let trouble = greeting.err().map(|status| describe(&status));
            match (trouble, troubles.remove(&peer.id)) {
                (Some(trouble), before) => {
                    if before.as_ref() != Some(&trouble) {
                        tracing::warn!(peer = %peer.member, address = peer.member.address, trouble, "a peer is out of reach");
                    }
                    troubles.insert(peer.id, trouble);
                }
                (None, Some(_)) => tracing::info!(peer = %peer.member, "a peer is in reach"),
                (None, None) => {}
            }
        }
        let strangers =
            peers.is_empty() || peers.iter().any(|peer| !node.peers.gate.has_met(peer.id));
        sleep(if strangers { ROUND / 5 } else { ROUND }).await;
    }
}

/// The innermost cause, since a transport error says only that it is one.
fn describe(status: &tonic::Status) -> String {
    let causes = std::iter::successors(std::error::Error::source(status), |cause| cause.source());
    causes.last().map_or_else(|| status.message().to_owned(), ToString::to_string)
}

/// Silence may be a pause, and gets the whole election timeout. A closed port is proof of death, so the
/// election is held as soon as the voters' leases allow. They stand in turn, so as not to split the vote.
async fn replace_dead_leader(node: &Consensus) {
    let heartbeat = node.tuning.heartbeat;

    loop {
        sleep(heartbeat).await;
        let heard = *node.last_append.lock();
        let is_late = heard.elapsed() > heartbeat * 2;
        let Some(leader) = node.leader_peer().filter(|leader| is_late && !node.is_me(leader))
        else {
            continue;
        };
        let connect = timeout(heartbeat, TcpStream::connect(&leader.member.address)).await;
        if !matches!(connect, Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused) {
            continue;
        }

        let mut line = node.all_peers();
        line.retain(|peer| peer.id != leader.id && node.raft.voter_ids().any(|id| id == peer.id));
        line.sort_by_key(|peer| peer.member.witness);
        let Some(turn) = line.iter().position(|peer| node.is_me(peer)) else { continue };
        // The others may have heard from it a little later.
        let lease_end = heard + node.tuning.leader_lease() + heartbeat / 4;
        sleep_until(lease_end + heartbeat * turn as u32).await;
        if node.leader_peer().is_some_and(|now| now.id == leader.id) {
            // With a pre-vote, which fails harmlessly if the others still have a leader.
            let _ = node.raft.trigger().elect(true).await;
            sleep(node.tuning.leader_lease()).await;
        }
    }
}

/// A witness must be able to win: it may be the only survivor with the last entry. Having won, and
/// passed that entry on, it steps aside.
async fn decline_leadership(node: &Consensus) {
    if !node.peers.gate.me.witness {
        return;
    }
    loop {
        if node.is_leader() {
            hand_over(node, None).await;
        }
        sleep(node.tuning.heartbeat / 2).await;
    }
}

/// Passes leadership to `chosen`, or else to the best follower. False if none took it.
pub(crate) async fn hand_over(node: &Consensus, chosen: Option<NodeId>) -> bool {
    let lately = node.tuning.heartbeat * 3;
    // Under a stream of changes, the follower that is wanted may be an entry behind at any one moment.
    let ready = node.raft.wait(Some(lately * 2));
    let ready =
        ready.metrics(|metrics| successor(metrics, lately, chosen).is_some(), "successor").await;
    let Some(successor) = ready.ok().and_then(|metrics| successor(&metrics, lately, chosen)) else {
        return false;
    };
    if node.raft.trigger().transfer_leader(successor).await.is_err() {
        return false;
    }
    let me = *node.raft.node_id();
    let wait = node.raft.wait(Some(node.tuning.quorum_lost_after()));
    let taken = wait
        .metrics(|metrics| metrics.current_leader.is_some_and(|leader| leader != me), "hand over")
        .await
        .is_ok();
    tracing::info!(taken, "handed leadership on");
    taken
}

/// The voter that answers and has the longest log, which must hold all that is committed.
fn successor(metrics: &Metrics, lately: Duration, chosen: Option<NodeId>) -> Option<NodeId> {
    let (heartbeats, progress) = (metrics.heartbeat.as_ref()?, metrics.replication.as_ref()?);
    let members = &metrics.membership_config;
    let answers = |id: &NodeId| {
        heartbeats.get(id).copied().flatten().is_some_and(|at| at.into_inner().elapsed() < lately)
    };
    let matched = |id: &NodeId| progress.get(id).copied().flatten();
    members
        .voter_ids()
        .filter(|id| {
            *id != metrics.id && members.get_node(id).is_some_and(|member| !member.witness)
        })
        .filter(|id| answers(id) && matched(id) >= metrics.local_committed)
        .filter(|id| chosen.is_none_or(|chosen| chosen == *id))
        .max_by_key(matched)
}
