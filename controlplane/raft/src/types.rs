//! openraft's types, and their conversions to the protobuf messages used on disk and between peers.

use std::{fmt, io};

use bytes::Bytes;
use openraft::impls::leader_id_adv::LeaderId;
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, TransferLeaderRequest, VoteRequest,
    VoteResponse,
};
use openraft::type_config::alias;

use crate::pb::append_response::Result as Appended;
use crate::pb::content::Kind;
use crate::{Member, NodeId, pb};

/// A command or a reply. It prints as its size, which keeps its content out of openraft's logs.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Opaque(pub(crate) Bytes);

impl fmt::Debug for Opaque {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

impl fmt::Display for Opaque {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

openraft::declare_raft_types!(pub(crate) Types: D = Opaque, R = Opaque, Node = Member);

pub(crate) type Raft = openraft::Raft<Types, crate::storage::StateStore>;
pub(crate) type Metrics = openraft::RaftMetrics<Types>;
pub(crate) type LogId = alias::LogIdOf<Types>;
pub(crate) type Vote = alias::VoteOf<Types>;
pub(crate) type Entry = alias::EntryOf<Types>;
pub(crate) type Content = openraft::EntryPayload<Opaque, Membership>;
pub(crate) type Membership = openraft::Membership<NodeId, Member>;
pub(crate) type StoredMembership = alias::StoredMembershipOf<Types>;
pub(crate) type SnapshotMeta = alias::SnapshotMetaOf<Types>;
pub(crate) type Snapshot = alias::SnapshotOf<Types, Bytes>;

/// A type that converts to and from a protobuf message of `raft.proto`.
pub(crate) trait ProtoConvert: Sized {
    type Proto: prost::Message + Default;

    fn to_proto(&self) -> Self::Proto;

    fn from_proto(proto: Self::Proto) -> io::Result<Self>;
}

pub(crate) fn invalid(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error)
}

pub(crate) fn required<T: ProtoConvert>(proto: Option<T::Proto>) -> io::Result<T> {
    T::from_proto(proto.ok_or_else(|| invalid("a required field is missing"))?)
}

fn optional<T: ProtoConvert>(proto: Option<T::Proto>) -> io::Result<Option<T>> {
    proto.map(T::from_proto).transpose()
}

impl ProtoConvert for LogId {
    type Proto = pb::LogId;

    fn to_proto(&self) -> pb::LogId {
        pb::LogId { term: self.leader_id.term, leader: self.leader_id.node_id, index: self.index }
    }

    fn from_proto(proto: pb::LogId) -> io::Result<Self> {
        Ok(Self::new(LeaderId { term: proto.term, node_id: proto.leader }, proto.index))
    }
}

impl ProtoConvert for Vote {
    type Proto = pb::Vote;

    fn to_proto(&self) -> pb::Vote {
        pb::Vote {
            term: self.leader_id.term,
            node: self.leader_id.node_id,
            committed: self.committed,
        }
    }

    fn from_proto(proto: pb::Vote) -> io::Result<Self> {
        Ok(Self {
            leader_id: LeaderId { term: proto.term, node_id: proto.node },
            committed: proto.committed,
        })
    }
}

impl ProtoConvert for Member {
    type Proto = pb::Member;

    fn to_proto(&self) -> pb::Member {
        let Self { name, site, address, witness } = self.clone();
        pb::Member { name, site, address, witness }
    }

    fn from_proto(pb::Member { name, site, address, witness }: pb::Member) -> io::Result<Self> {
        Ok(Self { name, site, address, witness })
    }
}

impl ProtoConvert for Membership {
    type Proto = pb::Membership;

    fn to_proto(&self) -> pb::Membership {
        let configs = self
            .get_joint_config()
            .iter()
            .map(|ids| pb::Voters { ids: ids.iter().copied().collect() });
        let members = self.nodes().map(|(id, member)| (*id, member.to_proto()));
        pb::Membership { configs: configs.collect(), members: members.collect() }
    }

    fn from_proto(proto: pb::Membership) -> io::Result<Self> {
        if proto.configs.is_empty() {
            return Ok(Self::default());
        }
        let configs = proto.configs.into_iter().map(|voters| voters.ids.into_iter().collect());
        let members =
            proto.members.into_iter().map(|(id, member)| Ok((id, Member::from_proto(member)?)));
        let members: std::collections::BTreeMap<NodeId, Member> =
            members.collect::<io::Result<_>>()?;
        Self::new(configs.collect(), members).map_err(invalid)
    }
}

impl ProtoConvert for Content {
    type Proto = pb::Content;

    fn to_proto(&self) -> pb::Content {
        let kind = match self {
            Self::Blank => None,
            Self::Normal(command) => Some(Kind::Command(command.0.clone())),
            Self::Membership(membership) => Some(Kind::Membership(membership.to_proto())),
        };
        pb::Content { kind }
    }

    fn from_proto(proto: pb::Content) -> io::Result<Self> {
        Ok(match proto.kind {
            None => Self::Blank,
            Some(Kind::Command(command)) => Self::Normal(Opaque(command)),
            Some(Kind::Membership(membership)) => {
                Self::Membership(ProtoConvert::from_proto(membership)?)
            }
        })
    }
}

impl ProtoConvert for Entry {
    type Proto = pb::Entry;

    fn to_proto(&self) -> pb::Entry {
        pb::Entry { id: Some(self.log_id.to_proto()), content: Some(self.payload.to_proto()) }
    }

    fn from_proto(proto: pb::Entry) -> io::Result<Self> {
        Ok(Self { log_id: required(proto.id)?, payload: required(proto.content)? })
    }
}

impl ProtoConvert for Snapshot {
    type Proto = pb::Snapshot;

    fn to_proto(&self) -> pb::Snapshot {
        pb::Snapshot {
            last: self.meta.last_log_id.as_ref().map(ProtoConvert::to_proto),
            membership_id: self.meta.last_membership.log_id().as_ref().map(ProtoConvert::to_proto),
            membership: Some(self.meta.last_membership.membership().to_proto()),
            state: self.snapshot.clone(),
        }
    }

    fn from_proto(proto: pb::Snapshot) -> io::Result<Self> {
        let last_membership =
            StoredMembership::new(optional(proto.membership_id)?, required(proto.membership)?);
        Ok(Self {
            meta: SnapshotMeta { last_log_id: optional(proto.last)?, last_membership },
            snapshot: proto.state,
        })
    }
}

impl ProtoConvert for AppendEntriesRequest<Types> {
    type Proto = pb::AppendRequest;

    fn to_proto(&self) -> pb::AppendRequest {
        pb::AppendRequest {
            vote: Some(self.vote.to_proto()),
            previous: self.prev_log_id.as_ref().map(ProtoConvert::to_proto),
            entries: self.entries.iter().map(ProtoConvert::to_proto).collect(),
            committed: self.leader_commit.as_ref().map(ProtoConvert::to_proto),
            quorum_age_ms: None,
        }
    }

    fn from_proto(proto: pb::AppendRequest) -> io::Result<Self> {
        Ok(Self {
            vote: required(proto.vote)?,
            prev_log_id: optional(proto.previous)?,
            entries: proto
                .entries
                .into_iter()
                .map(ProtoConvert::from_proto)
                .collect::<io::Result<_>>()?,
            leader_commit: optional(proto.committed)?,
        })
    }
}

/// Encodes a follower's answer to an append. A follower that accepts an append accepts all of its entries.
pub(crate) fn encode_append_result(result: &AppendResult<Types>) -> pb::AppendResponse {
    let result = match result {
        Ok(_) => Appended::Success(pb::Empty {}),
        Err(AppendError::Conflict { .. }) => Appended::Conflict(pb::Empty {}),
        Err(AppendError::HigherVote(vote)) => Appended::HigherVote(vote.to_proto()),
    };
    pb::AppendResponse { result: Some(result) }
}

/// Decodes a follower's answer to `request`. The answer does not repeat the log ids that the request holds.
pub(crate) fn decode_append_result(
    request: &AppendEntriesRequest<Types>,
    response: pb::AppendResponse,
) -> io::Result<AppendResult<Types>> {
    let previous = request.prev_log_id;
    Ok(match response.result.ok_or_else(|| invalid("an append's result is missing"))? {
        Appended::Success(_) => Ok(request.entries.last().map(|entry| entry.log_id).or(previous)),
        Appended::Partial(partial) => Ok(optional(partial.matched)?),
        Appended::Conflict(_) => {
            let log_id = previous.ok_or_else(|| invalid("a conflict needs a previous entry"))?;
            Err(AppendError::Conflict { log_id, hint: None })
        }
        Appended::HigherVote(vote) => Err(AppendError::HigherVote(Vote::from_proto(vote)?)),
    })
}

impl ProtoConvert for VoteRequest<Types> {
    type Proto = pb::VoteRequest;

    fn to_proto(&self) -> pb::VoteRequest {
        let last = self.last_log_id.as_ref().map(ProtoConvert::to_proto);
        pb::VoteRequest {
            vote: Some(self.vote.to_proto()),
            last,
            transfer: self.leadership_transfer_from.is_some(),
        }
    }

    fn from_proto(proto: pb::VoteRequest) -> io::Result<Self> {
        Ok(Self {
            vote: required(proto.vote)?,
            last_log_id: optional(proto.last)?,
            // The message does not name the leader. The handler of `Vote` fills it in.
            leadership_transfer_from: None,
        })
    }
}

impl ProtoConvert for VoteResponse<Types> {
    type Proto = pb::VoteResponse;

    fn to_proto(&self) -> pb::VoteResponse {
        let last = self.last_log_id.as_ref().map(ProtoConvert::to_proto);
        pb::VoteResponse { vote: Some(self.vote.to_proto()), last, granted: self.vote_granted }
    }

    fn from_proto(proto: pb::VoteResponse) -> io::Result<Self> {
        Ok(Self {
            vote: required(proto.vote)?,
            last_log_id: optional(proto.last)?,
            vote_granted: proto.granted,
        })
    }
}

impl ProtoConvert for TransferLeaderRequest<Types> {
    type Proto = pb::TransferRequest;

    fn to_proto(&self) -> pb::TransferRequest {
        let last = self.last_log_id().map(ProtoConvert::to_proto);
        pb::TransferRequest {
            from: Some(self.from_leader().to_proto()),
            to: *self.to_node_id(),
            last,
        }
    }

    fn from_proto(proto: pb::TransferRequest) -> io::Result<Self> {
        Ok(Self::new(required(proto.from)?, proto.to, optional(proto.last)?))
    }
}
