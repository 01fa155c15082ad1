//! Implements openraft's network traits on top of [`Peers`].

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{RaftNetworkFactory, RaftNetworkV2};
use prost::Message;
use tonic::Status;

use super::client::{Peer, Peers, TrafficClass};
use crate::quorum::QuorumTracker;
use crate::storage::file;
use crate::types::{ProtoConvert, Snapshot, Types, Vote, decode_append_result};
use crate::{Member, NodeId, pb};

/// The time limit of an append. openraft's own is one heartbeat interval, which a large entry could never
/// meet.
const APPEND_LIMIT: Duration = Duration::from_secs(2);
/// A large append gets more time, enough for a link of this speed.
const APPEND_BYTES_PER_SECOND: usize = 1 << 20;
const SNAPSHOT_CHUNK_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(crate) struct Network {
    pub(crate) peers: Arc<Peers>,
    pub(crate) quorum: Arc<QuorumTracker>,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = PeerNetwork;

    async fn new_client(&mut self, id: NodeId, member: &Member) -> PeerNetwork {
        PeerNetwork { network: self.clone(), peer: Peer { id, member: member.clone() } }
    }
}

/// openraft's client for one peer.
pub(crate) struct PeerNetwork {
    network: Network,
    peer: Peer,
}

fn decode_response<T: ProtoConvert>(
    proto: Result<T::Proto, Status>,
) -> Result<T, Unreachable<Types>> {
    T::from_proto(proto.map_err(|status| Unreachable::new(&status))?)
        .map_err(|error| Unreachable::new(&error))
}

impl RaftNetworkV2<Types> for PeerNetwork {
    type SnapshotData = Bytes;

    async fn append_entries(
        &mut self,
        rpc: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        let quorum_age_ms = self.network.quorum.age().map(|age| age.as_millis() as u64);
        let proto = pb::AppendRequest { quorum_age_ms, ..rpc.to_proto() };
        let seconds = proto.encoded_len() / APPEND_BYTES_PER_SECOND;
        let class =
            if proto.encoded_len() > 64 << 10 { TrafficClass::Bulk } else { TrafficClass::Control };
        let limit = APPEND_LIMIT + Duration::from_secs(seconds as u64);
        let call =
            self.network.peers.call(&self.peer, class, limit, proto, async |mut peer, request| {
                peer.append(request).await
            });
        let response = call.await.map_err(|status| Unreachable::new(&status))?;
        Ok(decode_append_result(&rpc, response).map_err(|error| Unreachable::new(&error))?)
    }

    async fn vote(
        &mut self,
        rpc: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let (peers, limit) = (&self.network.peers, option.hard_ttl());
        let call = peers.call(
            &self.peer,
            TrafficClass::Control,
            limit,
            rpc.to_proto(),
            async |mut peer, request| peer.vote(request).await,
        );
        Ok(decode_response(call.await)?)
    }

    /// This must be implemented: the trait's default grants the pre-vote without asking the peer.
    async fn pre_vote(
        &mut self,
        rpc: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let (peers, limit) = (&self.network.peers, option.hard_ttl());
        let call = peers.call(
            &self.peer,
            TrafficClass::Control,
            limit,
            rpc.to_proto(),
            async |mut peer, request| peer.pre_vote(request).await,
        );
        Ok(decode_response(call.await)?)
    }

    async fn transfer_leader(
        &mut self,
        rpc: TransferLeaderRequest<Types>,
        option: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let (peers, limit) = (&self.network.peers, option.hard_ttl());
        let call = peers.call(
            &self.peer,
            TrafficClass::Control,
            limit,
            rpc.to_proto(),
            async |mut peer, request| peer.transfer_leader(request).await,
        );
        call.await.map_err(|status| Unreachable::new(&status))?;
        Ok(Ok(()))
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let mut rest = Bytes::from(file::encode(&snapshot.to_proto()));
        let chunks = futures::stream::iter(std::iter::from_fn(move || {
            let data = rest.split_to(rest.len().min(SNAPSHOT_CHUNK_BYTES));
            (!data.is_empty()).then(|| pb::SnapshotChunk { vote: Some(vote.to_proto()), data })
        }));
        let (peers, limit) = (&self.network.peers, option.hard_ttl());
        let call = peers.call(
            &self.peer,
            TrafficClass::Bulk,
            limit,
            chunks,
            |mut peer, request| async move { peer.install_snapshot(request).await },
        );
        tokio::select! {
            closed = cancel => Err(closed.into()),
            vote = call => Ok(SnapshotResponse::new(decode_response(vote)?)),
        }
    }
}
