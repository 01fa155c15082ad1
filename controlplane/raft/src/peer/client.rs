//! Calls to other nodes.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};
use tonic::{Request, Response, Status};

use super::MESSAGE_BYTES;
use super::gate::Gate;
use crate::pb::peer_client::PeerClient;
use crate::{Member, NodeId, pb};

const CONNECT_LIMIT: Duration = Duration::from_secs(2);
/// A silent connection is dropped after this, so that TCP's back-off does not outlast a cut.
const SILENCE_LIMIT: Duration = Duration::from_secs(2);

/// Each peer gets a connection per lane, so that a heartbeat never waits behind a snapshot.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Lane {
    Control,
    Bulk,
}

/// A node to call.
#[derive(Clone, Debug)]
pub(crate) struct Peer {
    pub(crate) id: NodeId,
    pub(crate) member: Member,
}

pub(crate) struct Peers {
    pub(crate) gate: Arc<Gate>,
    pub(crate) tls: ClientTlsConfig,
    channels: Mutex<HashMap<(String, String, Lane), Channel>>,
    /// Connections run here, whichever runtime is the first to need one.
    runtime: Handle,
}

impl Peers {
    pub(crate) fn new(gate: Arc<Gate>, tls: ClientTlsConfig) -> Self {
        Self { gate, tls, channels: Mutex::default(), runtime: Handle::current() }
    }

    /// Meets `peer`, and gives what it says of itself.
    pub(crate) async fn greet(&self, peer: &Peer, limit: Duration) -> Result<pb::Greeting, Status> {
        let call = async |mut client: PeerClient<Channel>, request| client.greet(request).await;
        let greeting = self.send(peer, Lane::Control, limit, pb::Empty {}, call).await?;
        self.gate.check_version(&peer.member.name, greeting.machine_version)?;
        self.gate.meet(peer.id, greeting.incarnation)?;
        Ok(greeting)
    }

    /// Makes one call, within `limit`. Nothing but a greeting goes to a peer not yet met.
    pub(crate) async fn call<T, R, F: Future<Output = Result<Response<R>, Status>>>(
        &self,
        peer: &Peer,
        lane: Lane,
        limit: Duration,
        message: T,
        call: impl FnOnce(PeerClient<Channel>, Request<T>) -> F,
    ) -> Result<R, Status> {
        if !self.gate.has_met(peer.id) {
            self.greet(peer, limit).await?;
        }
        self.send(peer, lane, limit, message, call).await
    }

    async fn send<T, R, F: Future<Output = Result<Response<R>, Status>>>(
        &self,
        peer: &Peer,
        lane: Lane,
        limit: Duration,
        message: T,
        call: impl FnOnce(PeerClient<Channel>, Request<T>) -> F,
    ) -> Result<R, Status> {
        let client = PeerClient::new(self.channel(&peer.member, lane)?)
            .max_decoding_message_size(MESSAGE_BYTES);
        let answer =
            tokio::time::timeout(limit, call(client, self.gate.request(peer.id, message))).await;
        let answer = answer
            .map_err(|_| Status::deadline_exceeded(format!("{} did not answer", peer.member)))?;
        answer.map(Response::into_inner).inspect_err(|refusal| self.gate.heed(refusal))
    }

    fn channel(&self, member: &Member, lane: Lane) -> Result<Channel, Status> {
        let key = (member.name.clone(), member.address.clone(), lane);
        let mut channels = self.channels.lock();
        if let Some(channel) = channels.get(&key) {
            return Ok(channel.clone());
        }
        let _entered = self.runtime.enter();
        let channel = endpoint(member, &self.tls, lane)?.connect_lazy();
        channels.insert(key, channel.clone());
        Ok(channel)
    }
}

pub(crate) fn endpoint(
    member: &Member,
    tls: &ClientTlsConfig,
    lane: Lane,
) -> Result<Endpoint, Status> {
    let endpoint = Endpoint::from_shared(format!("https://{}", member.address))
        .and_then(|endpoint| {
            endpoint.tls_config(tls.clone().domain_name(&member.name).timeout(CONNECT_LIMIT))
        })
        .map_err(|error| {
            Status::invalid_argument(format!("cannot call {member} at {}: {error}", member.address))
        })?;
    // A ping can sit behind a large message for as long as that takes to send.
    let patience = if lane == Lane::Bulk { 5 } else { 1 };
    Ok(endpoint
        .connect_timeout(CONNECT_LIMIT)
        .http2_keep_alive_interval(SILENCE_LIMIT / 2)
        .keep_alive_timeout(SILENCE_LIMIT * patience)
        .keep_alive_while_idle(true))
}
