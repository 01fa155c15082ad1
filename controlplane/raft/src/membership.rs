//! Adds, removes and replaces members, and moves leadership, while the group runs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use openraft::ChangeMembers;
use openraft::async_runtime::WatchReceiver;
use tonic::Status;

use crate::pb::member_change::Change;
use crate::peer::client::{Lane, Peer};
use crate::types::Formed;
use crate::{Consensus, Member, NodeId, WriteError, duties, pb};

/// The most members that a group may have.
pub const MEMBERS: usize = 15;
const CHANGE_LIMIT: Duration = Duration::from_secs(20);

/// A change to the group, by members' names.
#[derive(Clone, Debug)]
pub enum MemberChange {
    /// Adds a learner, which gets its vote when it has caught up.
    Add(Member),
    /// Removes a member for good.
    Remove(String),
    /// Gives a member a new id, as a learner, so that it can start with a blank data folder.
    Replace(String),
    /// Makes a member the leader.
    Lead(String),
}

fn unavailable(error: impl ToString) -> Status {
    Status::unavailable(error.to_string())
}

impl Consensus {
    /// Makes the change through whichever node leads. Each is safe to repeat.
    pub async fn change_members(&self, change: MemberChange) -> Result<(), Status> {
        let change = match change {
            MemberChange::Add(member) => Change::Add(member.to_form()),
            MemberChange::Remove(name) => Change::Remove(name),
            // Looked up here, since a leader may be lost between removing it and adding it again.
            MemberChange::Replace(name) => Change::Replace(self.named(&name)?.member.to_form()),
            MemberChange::Lead(name) => Change::Lead(name),
        };
        let form = pb::MemberChange { change: Some(change) };
        if !self.has_quorum() {
            return Err(unavailable(WriteError::NoQuorum));
        }
        let answer = self.ask_leader(CHANGE_LIMIT, async |leader: Peer| {
            let result = if self.is_me(&leader) {
                self.change_members_here(form.clone()).await
            } else {
                let call = async |mut peer: pb::peer_client::PeerClient<_>, request| {
                    peer.change_members(request).await
                };
                self.peers
                    .call(&leader, Lane::Control, CHANGE_LIMIT, form.clone(), call)
                    .await
                    .map(drop)
            };
            match result {
                Err(refusal) if is_refusal(&refusal) => Ok(Err(refusal)),
                result => result.map(Ok),
            }
        });
        answer.await.unwrap_or_else(|| Err(unavailable(WriteError::Unknown)))
    }

    pub(crate) async fn change_members_here(&self, form: pb::MemberChange) -> Result<(), Status> {
        self.read_index_here().await?;
        match form.change.ok_or_else(|| {
            Status::invalid_argument("the change is of a kind that this node does not know")
        })? {
            Change::Add(member) => self.add(Member::from_form(member).map_err(unavailable)?).await,
            Change::Remove(name) => self.remove(&self.named(&name)?).await,
            Change::Replace(member) => {
                if let Ok(old) = self.named(&member.name) {
                    self.remove(&old).await?;
                }
                self.add(Member::from_form(member).map_err(unavailable)?).await
            }
            Change::Lead(name) => self.lead(&self.named(&name)?).await,
        }
    }

    /// Only once its promotion is committed, since an operator may stop another voter on this word.
    pub(crate) fn is_voter(&self, id: NodeId) -> bool {
        let metrics = self.metrics.borrow_watched();
        let both = [&metrics.membership_config, &metrics.committed_membership_config];
        // Halfway through a change, there are two sets of voters, and each needs its majority.
        let mut sets = both.into_iter().flat_map(|stored| stored.membership().get_joint_config());
        sets.all(|voters| voters.contains(&id))
    }

    /// Whether this node has caught up with a leader since it started, and votes.
    pub fn has_rejoined(&self) -> bool {
        self.contact.lock().has_rejoined
    }

    /// The voters that do not answer, if the rest would have no majority without this node.
    pub fn needed_in_place_of(&self) -> Option<Vec<String>> {
        let (mut voters, answering) = (self.all_peers(), self.contact.lock().answering.clone());
        voters.retain(|peer| self.is_voter(peer.id));
        let (total, others) = (voters.len(), voters.iter().filter(|peer| !self.is_me(peer)));
        let (present, missing): (Vec<_>, Vec<_>) =
            others.partition(|it| answering.contains(&it.id));
        let is_needed = self.has_quorum() && present.len() * 2 <= total && !missing.is_empty();
        is_needed.then(|| missing.iter().map(|peer| peer.member.name.clone()).collect())
    }

    fn named(&self, name: &str) -> Result<Peer, Status> {
        let peer = self.all_peers().into_iter().find(|peer| peer.member.name == name);
        peer.ok_or_else(|| Status::not_found(format!("no node is named {name:?}")))
    }

    async fn add(&self, member: Member) -> Result<(), Status> {
        let members = self.all_peers();
        match members
            .iter()
            .find(|peer| peer.member.name == member.name || peer.member.address == member.address)
        {
            Some(peer) if peer.member == member => return Ok(()),
            Some(peer) => {
                return Err(Status::already_exists(format!(
                    "{} is a member, at {}",
                    peer.member, peer.member.address
                )));
            }
            None if members.len() >= MEMBERS => {
                return Err(Status::invalid_argument(format!("the limit is {MEMBERS} nodes")));
            }
            None => {}
        }
        // Random, and far above the founders', so that no id is ever used twice.
        let id: NodeId = rand::random_range(1 << 32..u64::MAX);
        self.raft
            .change_membership(ChangeMembers::AddNodes(BTreeMap::from([(id, member)])), true)
            .await
            .map(drop)
            .map_err(unavailable)
    }

    async fn remove(&self, peer: &Peer) -> Result<(), Status> {
        let ids = BTreeSet::from([peer.id]);
        if !self.raft.voter_ids().any(|id| id == peer.id) {
            return self
                .raft
                .change_membership(ChangeMembers::RemoveNodes(ids), false)
                .await
                .map(drop)
                .map_err(unavailable);
        }
        let mut rest = self.members().await;
        rest.retain(|status| status.voter && status.member != peer.member);
        let answering: Vec<_> = rest.iter().filter(|status| status.applied.is_some()).collect();
        if answering.len() * 2 <= rest.len() || answering.iter().all(|status| status.member.witness)
        {
            let (answering, rest) = (answering.len(), rest.len());
            return Err(Status::out_of_range(format!(
                "without {}, {answering} of {rest} voters would answer, which cannot lead a majority",
                peer.member
            )));
        }
        if self.is_me(peer) {
            duties::hand_over(self, None).await;
            return Err(unavailable("the next leader will remove this node"));
        }
        self.raft
            .change_membership(ChangeMembers::RemoveVoters(ids), false)
            .await
            .map(drop)
            .map_err(unavailable)
    }

    async fn lead(&self, peer: &Peer) -> Result<(), Status> {
        if self.is_me(peer) || duties::hand_over(self, Some(peer.id)).await {
            return Ok(());
        }
        Err(Status::out_of_range(format!(
            "{} cannot lead: it must be a voter that answers and is up to date, and not the witness",
            peer.member
        )))
    }

    /// On the leader: gives its vote to a learner that has all that is committed.
    pub(crate) async fn promote_learners(&self) {
        let ready: Option<NodeId> = {
            let metrics = self.metrics.borrow_watched();
            let caught_up = |id: &NodeId| {
                metrics
                    .replication
                    .as_ref()
                    .and_then(|all| all.get(id))
                    .is_some_and(|matched| *matched >= metrics.local_committed)
            };
            let members = metrics.membership_config.membership();
            // A joint change that an earlier leader left half done is finished the same way.
            let unfinished =
                members.get_joint_config().get(1).and_then(|voters| voters.first().copied());
            unfinished.or_else(|| members.learner_ids().find(caught_up))
        };
        if let Some(id) = ready.filter(|_| self.is_leader()) {
            let result = self
                .raft
                .change_membership(ChangeMembers::AddVoterIds(BTreeSet::from([id])), false)
                .await;
            tracing::info!(id, promoted = result.is_ok(), "a learner has caught up");
        }
    }
}

/// The leader's own word, as against a failure to reach it. The gate uses FAILED_PRECONDITION.
fn is_refusal(status: &Status) -> bool {
    use tonic::Code::{AlreadyExists, InvalidArgument, NotFound, OutOfRange};
    matches!(status.code(), AlreadyExists | InvalidArgument | NotFound | OutOfRange)
}
