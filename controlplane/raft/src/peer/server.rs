//! Serves the calls of other nodes.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use openraft::async_runtime::WatchReceiver;
use openraft::raft::{AppendError, VoteRequest};
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::{Request, Response, Status, Streaming};

use super::MESSAGE_BYTES;
use super::admission::Admission;
use crate::pb::peer_server::{Peer, PeerServer};
use crate::storage::file;
use crate::types::{ProtoConvert, Snapshot, Types, encode_append_result, required};
use crate::{Consensus, LeaderMessage, pb};

/// The largest snapshot that a node accepts.
const SNAPSHOT_BYTES: usize = 1 << 30;

/// The gRPC service for peers. Serve it over TLS that asks for client certificates.
pub type PeerService = InterceptedService<PeerServer<PeerHandler>, AdmissionInterceptor>;

pub(crate) fn service(consensus: Consensus, admission: Arc<Admission>) -> PeerService {
    InterceptedService::new(
        PeerServer::new(PeerHandler(consensus)).max_decoding_message_size(MESSAGE_BYTES),
        AdmissionInterceptor(admission),
    )
}

/// Checks each call before its body is read.
#[derive(Clone)]
pub struct AdmissionInterceptor(Arc<Admission>);

impl Interceptor for AdmissionInterceptor {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let header = self.0.admit(&request)?;
        request.extensions_mut().insert(header);
        Ok(request)
    }
}

/// Passes admitted calls on to openraft and [`Consensus`].
pub struct PeerHandler(Consensus);

fn read<T: ProtoConvert>(request: Request<T::Proto>) -> Result<T, Status> {
    T::from_proto(request.into_inner()).map_err(malformed)
}

fn malformed(error: impl ToString) -> Status {
    Status::invalid_argument(error.to_string())
}

fn stopped(error: impl ToString) -> Status {
    Status::unavailable(error.to_string())
}

#[tonic::async_trait]
impl Peer for PeerHandler {
    async fn greet(&self, _: Request<pb::Empty>) -> Result<Response<pb::Greeting>, Status> {
        self.0.greeting().await.map(Response::new)
    }

    async fn change_members(
        &self,
        request: Request<pb::MemberChange>,
    ) -> Result<Response<pb::Empty>, Status> {
        self.0.change_members_here(request.into_inner()).await.map(|()| Response::new(pb::Empty {}))
    }

    async fn next_epoch(
        &self,
        request: Request<pb::NextEpoch>,
    ) -> Result<Response<pb::Empty>, Status> {
        self.0.accept_epoch(request.into_inner()).map(|()| Response::new(pb::Empty {}))
    }

    async fn append(
        &self,
        request: Request<pb::AppendRequest>,
    ) -> Result<Response<pb::AppendResponse>, Status> {
        let quorum_age = request.get_ref().quorum_age_ms.map(Duration::from_millis);
        let received = std::time::Instant::now();
        let response = self.0.raft.append_entries(read(request)?).await.map_err(stopped)?;
        *self.0.last_append.lock() = tokio::time::Instant::now();
        if let Some(age) =
            quorum_age.filter(|_| !matches!(response, Err(AppendError::HigherVote(_))))
        {
            self.0.quorum.record_ack(age + received.elapsed());
        }
        Ok(Response::new(encode_append_result(&response)))
    }

    async fn vote(
        &self,
        request: Request<pb::VoteRequest>,
    ) -> Result<Response<pb::VoteResponse>, Status> {
        let is_transfer = request.get_ref().transfer;
        let mut request: VoteRequest<Types> = read(request)?;
        // A transfer overrides the leader's lease. openraft wants to know which leader ordered it, and the
        // peer protocol says only that one did, so take it to be the leader that this node follows. That is
        // safe because Tandem serves no reads from the lease.
        request.leadership_transfer_from =
            is_transfer.then(|| self.0.metrics.borrow_watched().vote);
        Ok(Response::new(self.0.raft.vote(request).await.map_err(stopped)?.to_proto()))
    }

    async fn pre_vote(
        &self,
        request: Request<pb::VoteRequest>,
    ) -> Result<Response<pb::VoteResponse>, Status> {
        Ok(Response::new(self.0.raft.pre_vote(read(request)?).await.map_err(stopped)?.to_proto()))
    }

    async fn transfer_leader(
        &self,
        request: Request<pb::TransferRequest>,
    ) -> Result<Response<pb::Empty>, Status> {
        let answer = self.0.raft.handle_transfer_leader(read(request)?).await.map_err(stopped)?;
        answer.map_err(|refusal| Status::aborted(refusal.to_string()))?;
        Ok(Response::new(pb::Empty {}))
    }

    async fn install_snapshot(
        &self,
        request: Request<Streaming<pb::SnapshotChunk>>,
    ) -> Result<Response<pb::Vote>, Status> {
        let (mut chunks, mut bytes, mut vote) = (request.into_inner(), BytesMut::new(), None);
        while let Some(chunk) = chunks.message().await? {
            if bytes.len() + chunk.data.len() > SNAPSHOT_BYTES {
                return Err(Status::resource_exhausted(format!(
                    "a snapshot may have {SNAPSHOT_BYTES} bytes"
                )));
            }
            bytes.extend_from_slice(&chunk.data);
            vote = chunk.vote;
        }
        let proto =
            file::decode(Path::new("the snapshot sent"), bytes.freeze()).map_err(malformed)?;
        let (vote, snapshot) =
            (required(vote).map_err(malformed)?, Snapshot::from_proto(proto).map_err(malformed)?);
        let response = self.0.raft.install_full_snapshot(vote, snapshot).await.map_err(stopped)?;
        Ok(Response::new(response.vote.to_proto()))
    }

    async fn propose(
        &self,
        request: Request<pb::Payload>,
    ) -> Result<Response<pb::Applied>, Status> {
        self.0.propose_here(request.into_inner().data).await.map(Response::new)
    }

    async fn read_index(&self, _: Request<pb::Empty>) -> Result<Response<pb::Applied>, Status> {
        self.0.read_index_here().await.map(Response::new)
    }

    async fn ask(&self, request: Request<pb::Payload>) -> Result<Response<pb::Payload>, Status> {
        let data = self.0.answer(request.into_inner().data).await.unwrap_or_default();
        Ok(Response::new(pb::Payload { data }))
    }

    async fn tell(&self, mut request: Request<pb::Payload>) -> Result<Response<pb::Empty>, Status> {
        let header: pb::Header = request.extensions_mut().remove().unwrap_or_default();
        self.0.deliver(LeaderMessage {
            node: header.from_name,
            site: header.from_site,
            data: request.into_inner().data,
        });
        Ok(Response::new(pb::Empty {}))
    }
}
