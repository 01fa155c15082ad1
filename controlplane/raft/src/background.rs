//! The background tasks that run beside openraft on every node.
//!
//! They track the quorum, check on openraft and on the peers, compact the log, promote learners, and move
//! leadership away from a dead leader or a witness.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::time::Duration;

use openraft::Instant as _;
use openraft::async_runtime::WatchReceiver;
use tokio::net::TcpStream;
use tokio::time::{sleep, sleep_until, timeout};

use crate::peer::join::ask_for_members;
use crate::peer::known_members::MemberSet;
use crate::types::Metrics;
use crate::{Consensus, FatalError, NodeId};

/// How often openraft's core task is checked and the peers are greeted.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The log is compacted at this size in bytes, however few entries it has.
const MAX_LOG_BYTES: u64 = 256 << 20;
/// A snapshot is taken when the log would take this long to replay, so that a restart is quick.
const MAX_REPLAY_TIME: Duration = Duration::from_secs(2);

/// Spawns the tasks. They run until [`Consensus::stop`].
pub(crate) fn start(node: &Consensus) {
    // Admission must know the members before any peer is served.
    record_members(node, &node.metrics.borrow_watched());
    let (node, stopping) = (node.clone(), node.stopping.clone());
    let tasks = async move {
        tokio::join!(
            track_quorum(&node),
            supervise(&node),
            greet_peers(&node),
            decline_leadership(&node),
            replace_dead_leader(&node),
            promote(&node),
            learn_members(&node),
            track_rejoin(&node)
        );
    };
    tokio::spawn(stopping.run_until_cancelled_owned(tasks));
}

/// Follows openraft's metrics, to record membership changes and, on the leader, when a majority last
/// answered. Followers get that time with each append instead.
async fn track_quorum(node: &Consensus) {
    let (mut metrics, mut recorded) = (node.metrics.clone(), None);
    loop {
        {
            let now = metrics.borrow_watched();
            if let Some(age) = quorum_age(&now) {
                node.quorum.record_ack(age);
            }
            let ids =
                [&now.committed_membership_config, &now.membership_config].map(|it| *it.log_id());
            if recorded.replace(ids) != Some(ids) {
                record_members(node, &now);
            }
        }
        if metrics.changed().await.is_err() {
            return;
        }
    }
}

fn record_members(node: &Consensus, metrics: &Metrics) {
    let [committed, latest] = [&metrics.committed_membership_config, &metrics.membership_config]
        .map(|stored| MemberSet {
            index: stored.log_id().map_or(0, |id| id.index),
            all: stored.nodes().map(|(id, member)| (*id, member.clone())).collect(),
        });
    node.peers.admission.set_members(committed, latest);
}

/// Asks the peers who the members are: at start-up, after a call from an unknown node, and for as long as
/// this node's log lags behind their answer.
async fn learn_members(node: &Consensus) {
    let admission = &node.peers.admission;
    loop {
        ask_for_members(node).await;
        sleep(CHECK_INTERVAL / 2).await;
        if !admission.known_members.lock().is_behind() {
            admission.unknown_caller.notified().await;
        }
    }
}

/// Sets `has_rejoined` once this node has caught up with a leader as a voter.
async fn track_rejoin(node: &Consensus) {
    while !(node.catch_up().await && node.is_voter(*node.raft.node_id())) {
        sleep(node.tuning.heartbeat).await;
    }
    node.contact.lock().has_rejoined = true;
}

/// Returns how long ago a majority answered this node, or `None` if it does not lead.
fn quorum_age(metrics: &Metrics) -> Option<Duration> {
    let acked = metrics.last_quorum_acked?;
    // openraft advances that time only when a follower answers, and a lone voter has no followers.
    let alone = metrics.membership_config.voter_ids().eq([metrics.id]);
    Some(if alone { Duration::ZERO } else { acked.into_inner().elapsed() })
}

async fn promote(node: &Consensus) {
    loop {
        node.promote_learners().await;
        sleep(CHECK_INTERVAL / 4).await;
    }
}

/// Compacts the log when needed, and stops the node if openraft's core task has died. The metrics freeze when
/// that task panics, so only a call shows that it is alive.
async fn supervise(node: &Consensus) {
    loop {
        if let Err(error) = compact_if_large(node).await.and(node.raft.is_initialized().await) {
            return node.peers.admission.fail(FatalError::stopped(error));
        }
        sleep(CHECK_INTERVAL).await;
    }
}

async fn compact_if_large(
    node: &Consensus,
) -> Result<(), openraft::errors::Fatal<crate::types::Types>> {
    if *node.replay_time.lock() > MAX_REPLAY_TIME {
        node.raft.trigger().snapshot().await?;
    }
    if node.log_bytes() < MAX_LOG_BYTES {
        return Ok(());
    }
    let snapshot = node.metrics.borrow_watched().snapshot.map_or(0, |id| id.index);
    if snapshot < node.applied() {
        node.raft.trigger().snapshot().await?;
    }
    node.raft.trigger().purge_log(snapshot).await
}

/// Greets every peer in a loop. Followers do not otherwise talk to each other, and only a node that has
/// recorded a peer's incarnation can notice that the peer was wiped. The greetings also keep open the
/// connections that an election will need.
async fn greet_peers(node: &Consensus) {
    let mut errors: BTreeMap<NodeId, String> = BTreeMap::new();
    loop {
        let peers: Vec<_> = node.all_peers().into_iter().filter(|peer| !node.is_me(peer)).collect();
        let greetings = futures::future::join_all(
            peers.iter().map(|peer| node.peers.greet(peer, CHECK_INTERVAL * 2)),
        )
        .await;
        let answering = peers.iter().zip(&greetings).filter(|(_, greeting)| greeting.is_ok());
        node.contact.lock().answering = answering.map(|(peer, _)| peer.id).collect();
        for (peer, greeting) in peers.iter().zip(greetings) {
            let error = greeting.err().map(|status| root_cause(&status));
            match (error, errors.remove(&peer.id)) {
                (Some(error), before) => {
                    if before.as_ref() != Some(&error) {
                        tracing::warn!(peer = %peer.member, address = peer.member.address, error, "cannot reach a peer");
                    }
                    errors.insert(peer.id, error);
                }
                (None, Some(_)) => tracing::info!(peer = %peer.member, "a peer is reachable again"),
                (None, None) => {}
            }
        }
        let has_new_peers = peers.is_empty()
            || peers.iter().any(|peer| !node.peers.admission.knows_incarnation(peer.id));
        sleep(if has_new_peers { CHECK_INTERVAL / 5 } else { CHECK_INTERVAL }).await;
    }
}

/// Returns the innermost cause of a failed call, since tonic's own message says only "transport error".
fn root_cause(status: &tonic::Status) -> String {
    let causes = std::iter::successors(std::error::Error::source(status), |cause| cause.source());
    causes.last().map_or_else(|| status.message().to_owned(), ToString::to_string)
}

/// Starts an election early when the leader's process is dead.
///
/// A silent leader may only be paused, so it gets the whole election timeout. A refused connection proves
/// that it is dead, so the election starts as soon as the voters' leases allow. Voters stand one after
/// another, so as not to split the vote.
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

        let mut candidates = node.all_peers();
        candidates
            .retain(|peer| peer.id != leader.id && node.raft.voter_ids().any(|id| id == peer.id));
        candidates.sort_by_key(|peer| peer.member.witness);
        let Some(turn) = candidates.iter().position(|peer| node.is_me(peer)) else { continue };
        // The other voters may have heard from the leader a little later than this one.
        let lease_end = heard + node.tuning.leader_lease() + heartbeat / 4;
        sleep_until(lease_end + heartbeat * turn as u32).await;
        if node.leader_peer().is_some_and(|now| now.id == leader.id) {
            // This starts with a pre-vote, which fails harmlessly if the others still have a leader.
            let _ = node.raft.trigger().elect(true).await;
            sleep(node.tuning.leader_lease()).await;
        }
    }
}

/// On a witness, transfers leadership away whenever the witness has it.
///
/// A witness must be able to win an election, since it may be the only survivor with the last entry. It steps
/// down once another voter has that entry.
async fn decline_leadership(node: &Consensus) {
    if !node.peers.admission.me.witness {
        return;
    }
    loop {
        if node.is_leader() {
            transfer_leadership(node, None).await;
        }
        sleep(node.tuning.heartbeat / 2).await;
    }
}

/// Transfers leadership to `chosen`, or to the best follower if none is chosen. Returns false if no other
/// node took over.
pub(crate) async fn transfer_leadership(node: &Consensus, chosen: Option<NodeId>) -> bool {
    let max_silence = node.tuning.heartbeat * 3;
    // Wait a little: under a stream of writes, the follower may be one entry behind at any given moment.
    let ready = node.raft.wait(Some(max_silence * 2));
    let ready = ready
        .metrics(|metrics| successor(metrics, max_silence, chosen).is_some(), "successor")
        .await;
    let Some(successor) = ready.ok().and_then(|metrics| successor(&metrics, max_silence, chosen))
    else {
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

/// Returns the voter with the longest log among those that answer, have every committed entry and are not a
/// witness. If `chosen` is given, only that voter is considered.
fn successor(metrics: &Metrics, max_silence: Duration, chosen: Option<NodeId>) -> Option<NodeId> {
    let (heartbeats, progress) = (metrics.heartbeat.as_ref()?, metrics.replication.as_ref()?);
    let members = &metrics.membership_config;
    let answers = |id: &NodeId| {
        heartbeats
            .get(id)
            .copied()
            .flatten()
            .is_some_and(|at| at.into_inner().elapsed() < max_silence)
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
