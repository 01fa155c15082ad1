//! openraft's network, on top of [`Peers`].

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{RaftNetworkFactory, RaftNetworkV2};
use prost::Message;
use tonic::Status;

use super::client::{Lane, Peer, Peers};
use crate::quorum::Quorum;
use crate::storage::file;
use crate::types::{Formed, Snapshot, Types, Vote};
use crate::{Member, NodeId, pb};

/// openraft offers one heartbeat interval for any append, which a large entry could never meet.
const APPEND_LIMIT: Duration = Duration::from_secs(2);
/// The slowest link on which an append still gets through.
const APPEND_BYTES_PER_SECOND: usize = 1 << 20;
const SNAPSHOT_CHUNK_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(crate) struct Network {
    pub(crate) peers: Arc<Peers>,
    pub(crate) quorum: Arc<Quorum>,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, id: NodeId, member: &Member) -> Link {
        Link { network: self.clone(), peer: Peer { id, member: member.clone() } }
    }
}

pub(crate) struct Link {
    network: Network,
    peer: Peer,
}

fn answer<T: Formed>(form: Result<T::Form, Status>) -> Result<T, Unreachable<Types>> {
    T::from_form(form.map_err(|status| Unreachable::new(&status))?)
        .map_err(|error| Unreachable::new(&error))
}

impl RaftNetworkV2<Types> for Link {
    type SnapshotData = Bytes;

    async fn append_entries(
        &mut self,
        rpc: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        let quorum_age_ms = self.network.quorum.age().map(|age| age.as_millis() as u64);
        let form = pb::AppendRequest { quorum_age_ms, ..rpc.to_form() };
        let seconds = form.encoded_len() / APPEND_BYTES_PER_SECOND;
        let lane = if form.encoded_len() > 64 << 10 { Lane::Bulk } else { Lane::Control };
        let limit = APPEND_LIMIT + Duration::from_secs(seconds as u64);
        let call =
            self.network.peers.call(&self.peer, lane, limit, form, async |mut peer, request| {
                peer.append(request).await
            });
        Ok(answer(call.await)?)
    }

    async fn vote(
        &mut self,
        rpc: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let (peers, limit) = (&self.network.peers, option.hard_ttl());
        let call = peers.call(
            &self.peer,
            Lane::Control,
            limit,
            rpc.to_form(),
            async |mut peer, request| peer.vote(request).await,
        );
        Ok(answer(call.await)?)
    }

    /// The trait's default grants without asking anyone.
    async fn pre_vote(
        &mut self,
        rpc: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let (peers, limit) = (&self.network.peers, option.hard_ttl());
        let call = peers.call(
            &self.peer,
            Lane::Control,
            limit,
            rpc.to_form(),
            async |mut peer, request| peer.pre_vote(request).await,
        );
        Ok(answer(call.await)?)
    }

    async fn transfer_leader(
        &mut self,
        rpc: TransferLeaderRequest<Types>,
        option: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let (peers, limit) = (&self.network.peers, option.hard_ttl());
        let call = peers.call(
            &self.peer,
            Lane::Control,
            limit,
            rpc.to_form(),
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
        let mut rest = Bytes::from(file::encode(&snapshot.to_form()));
        let chunks = futures::stream::iter(std::iter::from_fn(move || {
            let data = rest.split_to(rest.len().min(SNAPSHOT_CHUNK_BYTES));
            (!data.is_empty()).then(|| pb::SnapshotChunk { vote: Some(vote.to_form()), data })
        }));
        let (peers, limit) = (&self.network.peers, option.hard_ttl());
        let call =
            peers.call(&self.peer, Lane::Bulk, limit, chunks, |mut peer, request| async move {
                peer.install_snapshot(request).await
            });
        tokio::select! {
            closed = cancel => Err(closed.into()),
            vote = call => Ok(SnapshotResponse::new(answer(vote)?)),
        }
    }
}
