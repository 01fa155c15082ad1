//! The layer in front of every API call. It authenticates the caller and checks its rights and its quota
//! before it reads the request, so that a caller cannot make a node decode a request that it may not make.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response};
use prost::encoding::{DecodeContext, decode_key, skip_field};
use tandem_core::tokens::Right;
use tokio::sync::OwnedSemaphorePermit;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::Service;

use super::auth::{Caller, authenticate};
use super::connection::{Origin, ResponseFuture};
use super::quota::{ENTRY_BYTES, Quota, Quotas};
use crate::limit::Limit;
use crate::node::Node;

/// The prefix of the path of every call that needs a token or a key.
const API_PATH: &str = "/tandem.v1.";
/// A gRPC message begins with a flag and its length.
const PREFIX_BYTES: usize = 5;
/// The most fields in a request, with each entry of a list counted as one. An empty entry takes two bytes to
/// send, but many times that once it is decoded.
const ENTRIES: usize = 120_000;
const READ_LIMIT: Duration = Duration::from_secs(30);

/// Returns the right that `method` needs. The services check it again, because the console calls them
/// directly.
fn right_for(method: &str) -> Option<Right> {
    Some(match method {
        "Resolve" | "Watch" | "FindRoutes" | "DescribeQueue" => Right::Follow,
        "Report" | "Lease" | "CheckKey" | "Share" | "CheckBroker" => Right::Report,
        "Announce" | "GetQueueProgress" => Right::Proxy,
        "Status" | "Explain" | "ListEvents" | "Export" | "ListMoves" | "ListBrokers" | "Check"
        | "GetBalance" | "GetBacklog" | "ListEdges" | "ListPairs" | "PlanBroker" => Right::Read,
        "ListApplications" | "ListRequests" | "ListKeys" | "GetUsage" | "DescribeAccess"
        | "GetOwnToken" | "SignOut" => Right::Review,
        "CreateApplication" | "RequestAccess" | "IssueKey" | "RevokeKey" => Right::Request,
        "Switch" | "SetMaintenance" | "SetFreeze" | "StartDrill" | "AbortDrill" | "Rebalance"
        | "Reset" | "DeleteApplication" | "Approve" | "PlanApproval" | "Reject" | "Withdraw"
        | "SetLimit" | "StartMove" | "MoveBacklog" | "RecoverBacklog" | "CancelMove"
        | "DrainPair" | "OpenPair" | "AddBroker" | "DrainBroker" | "RetireBroker"
        | "RelocateBroker" | "CancelBroker" => Right::Operate,
        "Apply" | "Detach" | "Sync" | "SetRoute" | "DeleteRoute" | "CreateToken"
        | "RevokeToken" | "ListTokens" | "ChangeNode" | "Backup" | "Restore" | "PlanRestore"
        | "Recover" | "SetWebhook" | "UseSealKey" => Right::Administer,
        _ => return None,
    })
}

/// Returns the size of the largest request that a caller with a quota may send.
fn request_bytes(caller: &Caller, right: Right) -> usize {
    match (caller, right) {
        (Caller::Key(_), _) => 256 << 10,
        (_, Right::Follow | Right::Report | Right::Proxy) => 8 << 20,
        (_, Right::Operate) => 4 << 20,
        _ => 1 << 20,
    }
}

/// A tower service around `S`. It leaves the [`Caller`] in the request, with its [`Quota`] if it has one.
#[derive(Clone)]
pub(super) struct Guard<S> {
    node: Arc<Node>,
    quotas: Arc<Quotas>,
    inner: S,
}

impl<S> Guard<S> {
    pub(super) fn new(node: Arc<Node>, inner: S) -> Self {
        Self { node, quotas: Arc::default(), inner }
    }

    /// Checks the call, and returns the permits from the caller's quota that it holds until it is answered.
    async fn admit(
        &mut self,
        request: &mut Request<Body>,
    ) -> Result<Vec<OwnedSemaphorePermit>, Status> {
        let origin: Origin = request.extensions().get().copied().unwrap_or_default();
        let caller = authenticate(&self.node, origin.ip, request.headers()).await?;
        let method = request.uri().path().rsplit('/').next().unwrap_or_default();
        let right =
            right_for(method).ok_or_else(|| Status::unimplemented("there is no such call"))?;
        caller.check(right)?;
        let mut held = Vec::new();
        if let Some(quota) = self.quotas.of(&caller) {
            let is_edges = matches!(right, Right::Follow | Right::Report | Right::Proxy);
            held.push(if is_edges { &quota.edge_calls } else { &quota.other_calls }.enter()?);
            held.extend(quota.limit_of(method).map(Limit::enter).transpose()?);
            let reading =
                read(request.body_mut(), request_bytes(&caller, right), &quota, &mut held);
            let late = |_| Status::deadline_exceeded("the request took too long to send");
            let message = tokio::time::timeout(READ_LIMIT, reading).await.map_err(late)??;
            *request.body_mut() = Body::new(Full::new(message));
            request.extensions_mut().insert(quota);
        }
        request.extensions_mut().insert(caller);
        Ok(held)
    }
}

/// Ties the permits to the response's body, so that a response which the caller does not read still counts
/// against its quota.
fn keep_with(body: Body, held: Vec<OwnedSemaphorePermit>) -> Body {
    Body::new(body.map_frame(move |frame| {
        let _ = &held;
        frame
    }))
}

/// Reads the one message of a request, with its prefix.
async fn read(
    body: &mut Body,
    most: usize,
    quota: &Quota,
    held: &mut Vec<OwnedSemaphorePermit>,
) -> Result<Bytes, Status> {
    let mut bytes = BytesMut::new();
    fill(body, &mut bytes, PREFIX_BYTES).await?;
    let length = (&bytes[1..]).get_u32() as usize;
    if length > most {
        return Err(Status::out_of_range(format!(
            "this request may have {most} bytes, and has {length}"
        )));
    }
    quota.check_rate()?;
    held.push(quota.request_bytes.enter_many(length)?);
    quota.spend(length);
    bytes.reserve(length);
    fill(body, &mut bytes, PREFIX_BYTES + length).await?;
    bytes.truncate(PREFIX_BYTES + length);
    let entries = count_entries(&bytes[PREFIX_BYTES..]);
    quota.spend(entries * ENTRY_BYTES);
    if entries > ENTRIES {
        return Err(Status::out_of_range(format!("a request may have {ENTRIES} entries")));
    }
    held.push(quota.request_bytes.enter_many(entries * ENTRY_BYTES)?);
    Ok(bytes.freeze())
}

async fn fill(body: &mut Body, bytes: &mut BytesMut, length: usize) -> Result<(), Status> {
    while bytes.len() < length {
        let frame = body
            .frame()
            .await
            .ok_or_else(|| Status::internal("the request ended before its message was complete"))?;
        bytes.extend_from_slice(&frame?.into_data().unwrap_or_default());
    }
    Ok(())
}

/// Counts the fields of a message. It stops past the limit, or at malformed data, which the decoder then
/// reports.
fn count_entries(mut message: &[u8]) -> usize {
    let entries = std::iter::from_fn(|| {
        let (tag, kind) = decode_key(&mut message).ok()?;
        skip_field(kind, tag, &mut message, DecodeContext::default()).ok()
    });
    entries.take(ENTRIES + 1).count()
}

impl<S> Service<Request<Body>> for Guard<S>
where
    S: Service<
            Request<Body>,
            Response = Response<Body>,
            Error = Infallible,
            Future = ResponseFuture,
        >,
    S: Clone + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = ResponseFuture;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<Body>) -> ResponseFuture {
        if !request.uri().path().starts_with(API_PATH) {
            return self.inner.call(request);
        }
        let mut this = self.clone();
        Box::pin(async move {
            match this.admit(&mut request).await {
                // A watch has a quota of its own for as long as it lasts.
                Ok(held) if held.is_empty() || request.uri().path().ends_with("/Watch") => {
                    this.inner.call(request).await
                }
                Ok(held) => Ok(this.inner.call(request).await?.map(|body| keep_with(body, held))),
                Err(refusal) => Ok(refusal.into_http()),
            }
        })
    }
}
