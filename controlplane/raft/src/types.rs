//! openraft's types, and their forms on disk and between peers.

use std::{fmt, io};

use bytes::Bytes;
use openraft::impls::leader_id_adv::LeaderId;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, TransferLeaderRequest, VoteRequest, VoteResponse,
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
pub(crate) type Content = openraft::EntryPayload<Opaque, NodeId, Member>;
pub(crate) type Membership = openraft::Membership<NodeId, Member>;
pub(crate) type StoredMembership = alias::StoredMembershipOf<Types>;
pub(crate) type SnapshotMeta = alias::SnapshotMetaOf<Types>;
pub(crate) type Snapshot = alias::SnapshotOf<Types, Bytes>;

/// A type with a protobuf form.
pub(crate) trait Formed: Sized {
    type Form: prost::Message + Default;

    fn to_form(&self) -> Self::Form;

    fn from_form(form: Self::Form) -> io::Result<Self>;
}

pub(crate) fn invalid(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error)
}

pub(crate) fn required<T: Formed>(form: Option<T::Form>) -> io::Result<T> {
    T::from_form(form.ok_or_else(|| invalid("a required field is missing"))?)
}

fn optional<T: Formed>(form: Option<T::Form>) -> io::Result<Option<T>> {
    form.map(T::from_form).transpose()
}

impl Formed for LogId {
    type Form = pb::LogId;

    fn to_form(&self) -> pb::LogId {
        pb::LogId { term: self.leader_id.term, leader: self.leader_id.node_id, index: self.index }
    }

    fn from_form(form: pb::LogId) -> io::Result<Self> {
        Ok(Self::new(LeaderId { term: form.term, node_id: form.leader }, form.index))
    }
}

impl Formed for Vote {
    type Form = pb::Vote;

    fn to_form(&self) -> pb::Vote {
        pb::Vote {
            term: self.leader_id.term,
            node: self.leader_id.node_id,
            committed: self.committed,
        }
    }

    fn from_form(form: pb::Vote) -> io::Result<Self> {
        Ok(Self {
            leader_id: LeaderId { term: form.term, node_id: form.node },
            committed: form.committed,
        })
    }
}

impl Formed for Member {
    type Form = pb::Member;

    fn to_form(&self) -> pb::Member {
        let Self { name, site, address, witness } = self.clone();
        pb::Member { name, site, address, witness }
    }

    fn from_form(pb::Member { name, site, address, witness }: pb::Member) -> io::Result<Self> {
        Ok(Self { name, site, address, witness })
    }
}

impl Formed for Membership {
    type Form = pb::Membership;

    fn to_form(&self) -> pb::Membership {
        let configs = self
            .get_joint_config()
            .iter()
            .map(|ids| pb::Voters { ids: ids.iter().copied().collect() });
        let members = self.nodes().map(|(id, member)| (*id, member.to_form()));
        pb::Membership { configs: configs.collect(), members: members.collect() }
    }

    fn from_form(form: pb::Membership) -> io::Result<Self> {
        if form.configs.is_empty() {
            return Ok(Self::default());
        }
        let configs = form.configs.into_iter().map(|voters| voters.ids.into_iter().collect());
        let members =
            form.members.into_iter().map(|(id, member)| Ok((id, Member::from_form(member)?)));
        let members: std::collections::BTreeMap<NodeId, Member> =
            members.collect::<io::Result<_>>()?;
        Self::new(configs.collect(), members).map_err(invalid)
    }
}

impl Formed for Content {
    type Form = pb::Content;

    fn to_form(&self) -> pb::Content {
        let kind = match self {
            Self::Blank => None,
            Self::Normal(command) => Some(Kind::Command(command.0.clone())),
            Self::Membership(membership) => Some(Kind::Membership(membership.to_form())),
        };
        pb::Content { kind }
    }

    fn from_form(form: pb::Content) -> io::Result<Self> {
        Ok(match form.kind {
            None => Self::Blank,
            Some(Kind::Command(command)) => Self::Normal(Opaque(command)),
            Some(Kind::Membership(membership)) => Self::Membership(Formed::from_form(membership)?),
        })
    }
}

impl Formed for Entry {
    type Form = pb::Entry;

    fn to_form(&self) -> pb::Entry {
        pb::Entry { id: Some(self.log_id.to_form()), content: Some(self.payload.to_form()) }
    }

    fn from_form(form: pb::Entry) -> io::Result<Self> {
        Ok(Self { log_id: required(form.id)?, payload: required(form.content)? })
    }
}

impl Formed for Snapshot {
    type Form = pb::Snapshot;

    fn to_form(&self) -> pb::Snapshot {
        pb::Snapshot {
            last: self.meta.last_log_id.as_ref().map(Formed::to_form),
            membership_id: self.meta.last_membership.log_id().as_ref().map(Formed::to_form),
            membership: Some(self.meta.last_membership.membership().to_form()),
            state: self.snapshot.clone(),
        }
    }

    fn from_form(form: pb::Snapshot) -> io::Result<Self> {
        let last_membership =
            StoredMembership::new(optional(form.membership_id)?, required(form.membership)?);
        Ok(Self {
            meta: SnapshotMeta { last_log_id: optional(form.last)?, last_membership },
            snapshot: form.state,
        })
    }
}

impl Formed for AppendEntriesRequest<Types> {
    type Form = pb::AppendRequest;

    fn to_form(&self) -> pb::AppendRequest {
        pb::AppendRequest {
            vote: Some(self.vote.to_form()),
            previous: self.prev_log_id.as_ref().map(Formed::to_form),
            entries: self.entries.iter().map(Formed::to_form).collect(),
            committed: self.leader_commit.as_ref().map(Formed::to_form),
            quorum_age_ms: None,
        }
    }

    fn from_form(form: pb::AppendRequest) -> io::Result<Self> {
        Ok(Self {
            vote: required(form.vote)?,
            prev_log_id: optional(form.previous)?,
            entries: form.entries.into_iter().map(Formed::from_form).collect::<io::Result<_>>()?,
            leader_commit: optional(form.committed)?,
        })
    }
}

impl Formed for AppendEntriesResponse<Types> {
    type Form = pb::AppendResponse;

    fn to_form(&self) -> pb::AppendResponse {
        let result = match self {
            Self::Success => Appended::Success(pb::Empty {}),
            Self::PartialSuccess(matched) => {
                Appended::Partial(pb::Partial { matched: matched.as_ref().map(Formed::to_form) })
            }
            Self::Conflict => Appended::Conflict(pb::Empty {}),
            Self::HigherVote(vote) => Appended::HigherVote(vote.to_form()),
        };
        pb::AppendResponse { result: Some(result) }
    }

    fn from_form(form: pb::AppendResponse) -> io::Result<Self> {
        Ok(match form.result.ok_or_else(|| invalid("an append's result is missing"))? {
            Appended::Success(_) => Self::Success,
            Appended::Partial(partial) => Self::PartialSuccess(optional(partial.matched)?),
            Appended::Conflict(_) => Self::Conflict,
            Appended::HigherVote(vote) => Self::HigherVote(Formed::from_form(vote)?),
        })
    }
}

impl Formed for VoteRequest<Types> {
    type Form = pb::VoteRequest;

    fn to_form(&self) -> pb::VoteRequest {
        let last = self.last_log_id.as_ref().map(Formed::to_form);
        pb::VoteRequest {
            vote: Some(self.vote.to_form()),
            last,
            transfer: self.leadership_transfer,
        }
    }

    fn from_form(form: pb::VoteRequest) -> io::Result<Self> {
        Ok(Self {
            vote: required(form.vote)?,
            last_log_id: optional(form.last)?,
            leadership_transfer: form.transfer,
        })
    }
}

impl Formed for VoteResponse<Types> {
    type Form = pb::VoteResponse;

    fn to_form(&self) -> pb::VoteResponse {
        let last = self.last_log_id.as_ref().map(Formed::to_form);
        pb::VoteResponse { vote: Some(self.vote.to_form()), last, granted: self.vote_granted }
    }

    fn from_form(form: pb::VoteResponse) -> io::Result<Self> {
        Ok(Self {
            vote: required(form.vote)?,
            last_log_id: optional(form.last)?,
            vote_granted: form.granted,
        })
    }
}

impl Formed for TransferLeaderRequest<Types> {
    type Form = pb::TransferRequest;

    fn to_form(&self) -> pb::TransferRequest {
        let last = self.last_log_id().map(Formed::to_form);
        pb::TransferRequest {
            from: Some(self.from_leader().to_form()),
            to: *self.to_node_id(),
            last,
        }
    }

    fn from_form(form: pb::TransferRequest) -> io::Result<Self> {
        Ok(Self::new(required(form.from)?, form.to, optional(form.last)?))
    }
}
