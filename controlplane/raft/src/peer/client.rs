//! Calls to other nodes.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tandem_credentials::Reloaded;
use tokio::runtime::Handle;
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};
use tonic::{Request, Response, Status};

use super::MESSAGE_BYTES;
use super::admission::Admission;
use crate::pb::peer_client::PeerClient;
use crate::{Member, NodeId, pb};

const CONNECT_LIMIT: Duration = Duration::from_secs(2);
/// A connection is dropped after this much silence, so that TCP's back-off does not outlast a network cut.
const SILENCE_LIMIT: Duration = Duration::from_secs(2);

/// Which of two connections to a peer a call uses, so that a heartbeat never waits behind a snapshot.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum TrafficClass {
    /// Heartbeats, votes and other small calls.
    Control,
    /// Snapshots, large appends, forwarded commands and questions.
    Bulk,
}

/// A node to call.
#[derive(Clone, Debug)]
pub(crate) struct Peer {
    pub(crate) id: NodeId,
    pub(crate) member: Member,
}

/// A connection, and the certificates that it reconnects with.
type PeerChannel = (Channel, Arc<ClientTlsConfig>);

/// The pool of connections to other nodes.
pub(crate) struct Peers {
    pub(crate) admission: Arc<Admission>,
    pub(crate) tls: Reloaded<ClientTlsConfig>,
    channels: Mutex<HashMap<(String, String, TrafficClass), PeerChannel>>,
    /// The runtime that drives the connections, whichever runtime makes the first call.
    runtime: Handle,
}

impl Peers {
    pub(crate) fn new(admission: Arc<Admission>, tls: Reloaded<ClientTlsConfig>) -> Self {
        Self { admission, tls, channels: Mutex::default(), runtime: Handle::current() }
    }

    /// Returns the peer's greeting, after checking its machine version and recording its incarnation.
    pub(crate) async fn greet(&self, peer: &Peer, limit: Duration) -> Result<pb::Greeting, Status> {
        let call = async |mut client: PeerClient<Channel>, request| client.greet(request).await;
        let greeting = self.send(peer, TrafficClass::Control, limit, pb::Empty {}, call).await?;
        self.admission.check_version(&peer.member.name, greeting.machine_version)?;
        self.admission.record_incarnation(peer.id, greeting.incarnation)?;
        Ok(greeting)
    }

    /// Makes one call, within `limit`. A peer whose incarnation is not yet recorded is greeted first.
    pub(crate) async fn call<T, R, F: Future<Output = Result<Response<R>, Status>>>(
        &self,
        peer: &Peer,
        class: TrafficClass,
        limit: Duration,
        message: T,
        call: impl FnOnce(PeerClient<Channel>, Request<T>) -> F,
    ) -> Result<R, Status> {
        if !self.admission.knows_incarnation(peer.id) {
            self.greet(peer, limit).await?;
        }
        self.send(peer, class, limit, message, call).await
    }

    async fn send<T, R, F: Future<Output = Result<Response<R>, Status>>>(
        &self,
        peer: &Peer,
        class: TrafficClass,
        limit: Duration,
        message: T,
        call: impl FnOnce(PeerClient<Channel>, Request<T>) -> F,
    ) -> Result<R, Status> {
        let client = PeerClient::new(self.channel(&peer.member, class)?)
            .max_decoding_message_size(MESSAGE_BYTES);
        let answer =
            tokio::time::timeout(limit, call(client, self.admission.request(peer.id, message)))
                .await;
        let answer = answer
            .map_err(|_| Status::deadline_exceeded(format!("{} did not answer", peer.member)))?;
        answer
            .map(Response::into_inner)
            .inspect_err(|refusal| self.admission.handle_refusal(refusal))
    }

    fn channel(&self, member: &Member, class: TrafficClass) -> Result<Channel, Status> {
        let key = (member.name.clone(), member.address.clone(), class);
        let (mut channels, tls) = (self.channels.lock(), self.tls.get());
        if let Some((channel, _)) = channels.get(&key).filter(|(_, own)| Arc::ptr_eq(own, &tls)) {
            return Ok(channel.clone());
        }
        let _entered = self.runtime.enter();
        let channel = endpoint(member, &tls, class)?.connect_lazy();
        channels.insert(key, (channel.clone(), tls));
        Ok(channel)
    }
}

pub(crate) fn endpoint(
    member: &Member,
    tls: &ClientTlsConfig,
    class: TrafficClass,
) -> Result<Endpoint, Status> {
    let endpoint = Endpoint::from_shared(format!("https://{}", member.address))
        .and_then(|endpoint| {
            endpoint.tls_config(tls.clone().domain_name(&member.name).timeout(CONNECT_LIMIT))
        })
        .map_err(|error| {
            Status::invalid_argument(format!("cannot call {member} at {}: {error}", member.address))
        })?;
    // A keep-alive ping can wait behind a large message for as long as that message takes to send.
    let timeout_factor = if class == TrafficClass::Bulk { 5 } else { 1 };
    Ok(endpoint
        .connect_timeout(CONNECT_LIMIT)
        .http2_keep_alive_interval(SILENCE_LIMIT / 2)
        .keep_alive_timeout(SILENCE_LIMIT * timeout_factor)
        .keep_alive_while_idle(true))
}
