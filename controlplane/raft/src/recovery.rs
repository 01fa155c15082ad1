//! Starts a new epoch, either for a restore or to promote the survivors of a lost majority.
//!
//! A node that sees an unexpected higher epoch stops permanently, which is what fences the old majority. So a
//! new epoch takes two steps: it is announced to the nodes that are to continue, and then one of them begins
//! it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use openraft::RaftLogReader;
use openraft::async_runtime::WatchReceiver;
use openraft::storage::{RaftLogStorage, RaftLogStorageExt};
use tonic::Status;

use crate::peer::client::{Peer, TrafficClass};
use crate::storage::{IdentityFile, LogStore};
use crate::types::{Content, Entry, LogId, Membership, ProtoConvert, Vote};
use crate::{Consensus, FatalError, Member, pb};

const CALL_LIMIT: Duration = Duration::from_secs(2);

/// What a forced recovery would do.
#[derive(Clone, Debug)]
pub struct RecoveryPlan {
    /// The members that answer, each with the index of its last entry. The one with the freshest log is
    /// first.
    pub survivors: Vec<(Member, u64)>,
    /// The members that do not answer, and will be fenced.
    pub lost: Vec<Member>,
    /// Whether the lost members were a majority, and so may have acknowledged changes that no survivor has.
    pub may_lose_changes: bool,
    peers: Vec<Peer>,
}

/// Who ordered a forced recovery, and why.
#[derive(Clone, Debug)]
pub struct RecoveryOrder {
    /// The caller's name.
    pub by: String,
    /// The reason that the caller gave, or empty.
    pub reason: String,
}

impl Consensus {
    /// If this node's epoch began with a forced recovery, returns its order and the members that it removed.
    pub fn recovery(&self) -> Option<(RecoveryOrder, Vec<Member>)> {
        let me = self.peers.admission.identity();
        let pb::Recovery { by, reason, lost, .. } =
            me.recovery.filter(|it| it.epoch_id == me.epoch_id)?;
        let lost = lost.into_iter().filter_map(|proto| Member::from_proto(proto).ok());
        Some((RecoveryOrder { by, reason }, lost.collect()))
    }

    /// The sites that have a member.
    pub fn sites(&self) -> BTreeSet<String> {
        self.all_peers().into_iter().map(|peer| peer.member.site).collect()
    }

    /// The number and id of the epoch that this node is in.
    pub fn epoch(&self) -> (u64, String) {
        let me = self.peers.admission.identity();
        (me.epoch, me.epoch_id)
    }

    pub(crate) async fn greeting(&self) -> Result<pb::Greeting, Status> {
        let last = self.log.clone().get_log_state().await?.last_log_id;
        let (incarnation, applied) = (self.peers.admission.incarnation(), self.applied());
        Ok(pb::Greeting {
            incarnation,
            applied,
            last: last.as_ref().map(ProtoConvert::to_proto),
            quorum: self.has_quorum(),
            members: self.members_entry(),
            machine_version: self.machine.version(),
        })
    }

    fn members_entry(&self) -> Option<pb::LogId> {
        self.metrics
            .borrow_watched()
            .membership_config
            .log_id()
            .as_ref()
            .map(ProtoConvert::to_proto)
    }

    /// Greets every member, and plans a forced recovery. Fails if the group can still recover by itself.
    pub async fn plan_recovery(&self) -> Result<RecoveryPlan, Status> {
        let greet = async |peer: Peer| {
            let greeting = if self.is_me(&peer) {
                self.greeting().await
            } else {
                self.peers.greet(&peer, CALL_LIMIT).await
            };
            (peer, greeting.ok())
        };
        let (mut survivors, mut lost) = (Vec::new(), Vec::new());
        for (peer, greeting) in
            futures::future::join_all(self.all_peers().into_iter().map(greet)).await
        {
            match greeting {
                Some(greeting) if greeting.quorum => {
                    return Err(Status::failed_precondition(format!(
                        "{} has a quorum, so there is nothing to recover",
                        peer.member
                    )));
                }
                Some(greeting) => {
                    survivors.push((peer, greeting.last.unwrap_or_default(), greeting.members))
                }
                None => lost.push(peer),
            }
        }
        survivors.sort_by_key(|(peer, last, _)| {
            std::cmp::Reverse((last.term, last.leader, last.index, !peer.member.witness))
        });
        // The plan needs the latest membership, to tell who is lost and whether they were a majority.
        if let Some((freshest, ..)) =
            survivors.first().filter(|(.., members)| *members != self.members_entry())
        {
            let Member { name, address, .. } = &freshest.member;
            return Err(Status::unavailable(format!(
                "this node has missed a change of members; ask {name}, with --endpoint {address}"
            )));
        }
        let voters: BTreeSet<u64> =
            self.metrics.borrow_watched().membership_config.voter_ids().collect();
        let lost_voters = lost.iter().filter(|peer| voters.contains(&peer.id)).count();
        if lost_voters * 2 < voters.len() {
            return Err(Status::failed_precondition(
                "a majority still answers, and will elect a leader by itself",
            ));
        }
        if survivors.iter().all(|(peer, ..)| peer.member.witness) {
            return Err(Status::failed_precondition(
                "only the witness is left, and it cannot serve; restore a backup instead",
            ));
        }
        Ok(RecoveryPlan {
            survivors: survivors
                .iter()
                .map(|(peer, last, _)| (peer.member.clone(), last.index))
                .collect(),
            lost: lost.into_iter().map(|peer| peer.member).collect(),
            may_lose_changes: lost_voters * 2 > voters.len(),
            peers: survivors.into_iter().map(|(peer, ..)| peer).collect(),
        })
    }

    /// Restarts the freshest survivor as the only voter of a new epoch higher than `above`, and returns that
    /// epoch. The other survivors follow as learners, and get their votes back as they catch up.
    pub async fn recover(
        &self,
        plan: &RecoveryPlan,
        above: u64,
        RecoveryOrder { by, reason }: RecoveryOrder,
    ) -> Result<u64, Status> {
        let lost = plan.lost.iter().map(ProtoConvert::to_proto).collect();
        let recovery = pb::Recovery { epoch_id: String::new(), by, reason, lost };
        let next = self.announce_epoch(&plan.peers, above, Some(recovery)).await?;
        let freshest = &plan.peers[0];
        let members: BTreeMap<_, _> =
            plan.peers.iter().map(|peer| (peer.id, peer.member.clone())).collect();
        let membership = Membership::new(vec![BTreeSet::from([freshest.id])], members)
            .map_err(|error| Status::internal(error.to_string()))?;
        self.send_epoch(
            freshest,
            pb::NextEpoch { begin: true, membership: Some(membership.to_proto()), ..next.clone() },
        )
        .await?;
        Ok(next.epoch)
    }

    /// Moves the members that answer into a new epoch higher than `above`, for a restore. The other members
    /// will be fenced. Returns the epoch's number and id, and the names of those other members.
    pub async fn begin_epoch(&self, above: u64) -> Result<(u64, String, Vec<String>), Status> {
        let before = self.epoch();
        let members = self.members().await;
        // A member that has just moved to another epoch does not answer, and must not be fenced for that.
        if self.epoch() != before {
            return Err(overlap_error());
        }
        let mut answering = self.all_peers();
        answering.retain(|peer| {
            members.iter().any(|status| status.member == peer.member && status.applied.is_some())
        });
        let voting = |answers: bool| {
            members
                .iter()
                .filter(|status| status.voter && status.applied.is_some() == answers)
                .count()
        };
        if voting(true) <= voting(false) {
            return Err(Status::unavailable(crate::WriteError::NoQuorum.to_string()));
        }
        let next = self.announce_epoch(&answering, above, None).await?;
        self.accept_epoch(pb::NextEpoch { begin: true, ..next.clone() })?;
        let silent = members.into_iter().filter(|status| status.applied.is_none());
        Ok((next.epoch, next.epoch_id, silent.map(|status| status.member.name).collect()))
    }

    /// Chooses the next epoch, and tells each of `peers` to expect it.
    async fn announce_epoch(
        &self,
        peers: &[Peer],
        above: u64,
        recovery: Option<pb::Recovery>,
    ) -> Result<pb::NextEpoch, Status> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let me = self.peers.admission.identity();
        let highest = me.expected_restores.into_keys().fold(above.max(me.epoch), u64::max);
        let epoch = now.max(highest.saturating_add(1));
        let epoch_id = format!("{:032x}", rand::random::<u128>());
        let recovery = recovery.map(|it| pb::Recovery { epoch_id: epoch_id.clone(), ..it });
        let (begin, membership, restore) = (false, None, recovery.is_none());
        let next = pb::NextEpoch { epoch, epoch_id, begin, membership, restore, recovery };
        futures::future::try_join_all(peers.iter().map(|peer| self.send_epoch(peer, next.clone())))
            .await?;
        Ok(next)
    }

    async fn send_epoch(&self, peer: &Peer, next: pb::NextEpoch) -> Result<(), Status> {
        if self.is_me(peer) {
            return self.accept_epoch(next);
        }
        self.peers
            .call(peer, TrafficClass::Control, CALL_LIMIT, next, async |mut peer, request| {
                peer.next_epoch(request).await
            })
            .await
            .map(drop)
    }

    pub(crate) fn accept_epoch(&self, next: pb::NextEpoch) -> Result<(), Status> {
        let restart = next.membership.is_some();
        if !self.peers.admission.update(|me| record_epoch(me, next))? {
            return Err(overlap_error());
        }
        if restart {
            self.peers.admission.fail(FatalError::Restart);
        }
        Ok(())
    }
}

fn overlap_error() -> Status {
    Status::aborted("another restore or recovery is under way; try again")
}

/// Records an announced epoch in the identity, or begins it. Returns false if this node has already reached
/// that number, or expects another epoch with it.
///
/// When restores overlap, every node therefore ends in the highest of their epochs. A recovery is followed
/// only if it was the last to be announced.
fn record_epoch(me: &mut pb::Identity, next: pb::NextEpoch) -> bool {
    let pb::NextEpoch { epoch, epoch_id, begin, membership, restore, recovery } = next;
    if epoch <= me.epoch || me.expected_restores.get(&epoch).is_some_and(|id| *id != epoch_id) {
        return false;
    }
    me.recovery = recovery.or(me.recovery.take());
    match (begin, restore) {
        (true, _) => (me.epoch, me.epoch_id, me.forced) = (epoch, epoch_id, membership),
        (false, true) => _ = me.expected_restores.insert(epoch, epoch_id),
        (false, false) => {
            (me.expected_epoch_id, me.expected_restores) = (epoch_id, Default::default())
        }
    }
    let own = me.epoch;
    me.expected_restores.retain(|number, _| *number > own);
    true
}

/// Appends the membership of a pending forced recovery to the log. It runs before openraft starts, since
/// openraft has no call that forces a membership.
pub(crate) async fn force_membership(
    identity: &IdentityFile,
    log: &mut LogStore,
) -> std::io::Result<()> {
    let (id, forced) = {
        let me = identity.get();
        (me.id, me.forced.clone())
    };
    let Some(membership) = forced else { return Ok(()) };
    let last = log.get_log_state().await?.last_log_id;
    let term = log
        .read_vote()
        .await?
        .map_or(0, |vote| vote.leader_id.term)
        .max(last.map_or(0, |last| last.leader_id.term))
        + 1;
    log.save_vote(&Vote::new(term, id)).await?;
    let log_id = LogId::from_proto(pb::LogId {
        term,
        leader: id,
        index: last.map_or(0, |last| last.index + 1),
    })?;
    log.blocking_append([Entry {
        log_id,
        payload: Content::Membership(Membership::from_proto(membership)?),
    }])
    .await
    .map_err(std::io::Error::other)?;
    identity.update(|me| me.forced = None).map_err(std::io::Error::other)
}
