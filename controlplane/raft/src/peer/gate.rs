//! Decides which peers may talk to this node, before openraft sees a word.
//!
//! openraft trusts whoever calls. It would take a peer of another control plane, and one that has
//! lost its disk and with it the votes and entries that it promised to keep. So every data folder
//! has a random incarnation, nodes write down each other's when they first meet, and every call
//! names both ends'.

use prost::Message;
use rustls::pki_types::ServerName;
use rustls::server::ParsedCertificate;
use tokio::sync::watch;
use tonic::metadata::MetadataValue;
use tonic::{Code, Request, Status};

use crate::storage::IdentityFile;
use crate::{Fault, Member, NodeId, pb};

const HEADER: &str = "tandem-peer-bin";
/// The version of the peer protocol.
const FORMAT: u32 = 1;

pub(crate) struct Gate {
    pub(crate) me: Member,
    identity: IdentityFile,
    fault: watch::Sender<Option<Fault>>,
}

impl Gate {
    pub(crate) fn new(me: Member, identity: IdentityFile) -> Self {
        Self { me, identity, fault: watch::Sender::new(None) }
    }

    pub(crate) fn id(&self) -> NodeId {
        self.identity.get().id
    }

    pub(crate) fn incarnation(&self) -> u64 {
        self.identity.get().incarnation
    }

    pub(crate) fn has_met(&self, peer: NodeId) -> bool {
        self.identity.get().peers.contains_key(&peer)
    }

    /// Ends this node's part in the group. The first fault is the one reported.
    pub(crate) fn fail(&self, fault: Fault) {
        self.fault.send_modify(|first| _ = first.get_or_insert(fault));
    }

    pub(crate) async fn failed(&self) -> Fault {
        let mut faults = self.fault.subscribe();
        loop {
            if let Some(fault) = faults.borrow_and_update().clone() {
                return fault;
            }
            // The sender is in `self`, so this cannot fail.
            let _ = faults.changed().await;
        }
    }

    /// A request to `peer`, with this node's header.
    pub(crate) fn request<T>(&self, peer: NodeId, message: T) -> Request<T> {
        let identity = self.identity.get();
        let header = pb::Header {
            format: FORMAT,
            control_plane: identity.control_plane.clone(),
            epoch: identity.epoch,
            epoch_id: identity.epoch_id.clone(),
            from_id: identity.id,
            from_name: self.me.name.clone(),
            from_site: self.me.site.clone(),
            from_incarnation: identity.incarnation,
            to_id: peer,
            to_incarnation: identity.peers.get(&peer).copied().unwrap_or_default(),
        };
        let mut request = Request::new(message);
        request
            .metadata_mut()
            .insert_bin(HEADER, MetadataValue::from_bytes(&header.encode_to_vec()));
        request
    }

    /// Checks a call, and gives its header.
    pub(crate) fn admit(&self, request: &Request<()>) -> Result<pb::Header, Status> {
        let header = authenticate(request)?;
        if self.fault.borrow().is_some() {
            return Err(Status::unavailable("this node is stopping"));
        }
        self.check(&header)?;
        self.meet(header.from_id, header.from_incarnation)?;
        Ok(header)
    }

    fn check(&self, header: &pb::Header) -> Result<(), Status> {
        let me = self.identity.get();
        let refusal = if header.format != FORMAT {
            format!(
                "the caller speaks peer format {}, and {} speaks {FORMAT}",
                header.format, me.name
            )
        } else if header.control_plane != me.control_plane {
            format!("{} belongs to another control plane", me.name)
        } else if (header.epoch, &header.epoch_id) != (me.epoch, &me.epoch_id) {
            format!(
                "the caller is in epoch {}, and {} is in another, {}",
                header.epoch, me.name, me.epoch
            )
        } else if header.to_id != me.id {
            format!("{} is at this address, and does not have the id {}", me.name, header.to_id)
        } else if ![0, me.incarnation].contains(&header.to_incarnation) {
            self.fail(Fault::Wiped);
            format!("{} has lost its data", me.name)
        } else {
            return Ok(());
        };
        Err(Status::failed_precondition(refusal))
    }

    /// Writes down a peer's incarnation, or checks it against the one written down.
    pub(crate) fn meet(&self, peer: NodeId, incarnation: u64) -> Result<(), Status> {
        let known = self.identity.get().peers.get(&peer).copied();
        let known = match known {
            Some(known) => known,
            None => self
                .identity
                .update(|me| *me.peers.entry(peer).or_insert(incarnation))
                .map_err(|error| {
                    self.fail(error.into());
                    Status::unavailable("this node cannot write to its disk")
                })?,
        };
        if known == incarnation {
            return Ok(());
        }
        let rebuff = pb::Rebuff { wiped: true }.encode_to_vec().into();
        Err(Status::with_details(
            Code::FailedPrecondition,
            "that id is known with another data folder",
            rebuff,
        ))
    }

    /// Stops this node if that is what a peer's refusal means.
    pub(crate) fn heed(&self, refusal: &Status) {
        if pb::Rebuff::decode(refusal.details()).is_ok_and(|rebuff| rebuff.wiped) {
            self.fail(Fault::Wiped);
        }
    }
}

/// TLS has checked that the certificate is from the CA. This checks that it is the caller's own.
fn authenticate(request: &Request<()>) -> Result<pb::Header, Status> {
    let certificates = request.peer_certs().unwrap_or_default();
    let certificate = certificates
        .first()
        .ok_or_else(|| Status::unauthenticated("peers need a node's certificate"))?;
    let bytes = request.metadata().get_bin(HEADER).and_then(|value| value.to_bytes().ok());
    let header = bytes.and_then(|bytes| pb::Header::decode(bytes).ok());
    let header = header.ok_or_else(|| Status::invalid_argument("the peer header is missing"))?;
    let named = ParsedCertificate::try_from(certificate)
        .ok()
        .zip(ServerName::try_from(header.from_name.as_str()).ok());
    if named.is_none_or(|(certificate, name)| {
        rustls::client::verify_server_name(&certificate, &name).is_err()
    }) {
        return Err(Status::unauthenticated(format!(
            "the certificate is not that of {:?}",
            header.from_name
        )));
    }
    Ok(header)
}
