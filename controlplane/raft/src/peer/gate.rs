//! Decides which peers may talk to this node, before openraft sees a word.
//!
//! openraft trusts whoever calls. It would take a peer of another control plane or of an old
//! epoch, and one that has lost its disk and with it the votes and entries that it promised to
//! keep. So every data folder has a random incarnation, nodes write down each other's when they
//! first meet, and every call names both ends'.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use prost::Message;
use rustls::pki_types::ServerName;
use rustls::server::ParsedCertificate;
use tokio::sync::watch;
use tonic::metadata::MetadataValue;
use tonic::{Code, Request, Status};

use crate::storage::IdentityFile;
use crate::{Fault, Fence, Machine, Member, NodeId, pb};

const HEADER: &str = "tandem-peer-bin";
/// The version of the peer protocol.
const FORMAT: u32 = 1;

/// The last committed membership that this node knows.
#[derive(Default)]
struct Roster {
    index: u64,
    ids: BTreeSet<NodeId>,
}

pub(crate) struct Gate {
    pub(crate) me: Member,
    identity: IdentityFile,
    machine: Arc<dyn Machine>,
    roster: Mutex<Roster>,
    fault: watch::Sender<Option<Fault>>,
}

impl Gate {
    pub(crate) fn new(me: Member, identity: IdentityFile, machine: Arc<dyn Machine>) -> Self {
        Self { me, identity, machine, roster: Mutex::default(), fault: watch::Sender::new(None) }
    }

    pub(crate) fn identity(&self) -> pb::Identity {
        self.identity.get().clone()
    }

    pub(crate) fn incarnation(&self) -> u64 {
        self.identity.get().incarnation
    }

    pub(crate) fn has_met(&self, peer: NodeId) -> bool {
        self.identity.get().peers.contains_key(&peer)
    }

    pub(crate) fn roster_index(&self) -> u64 {
        self.roster.lock().index
    }

    /// Takes the committed membership. A node that was in the last one and is not in this stops.
    pub(crate) fn set_roster(&self, index: u64, ids: BTreeSet<NodeId>) {
        let me = self.identity.get().id;
        let is_member = ids.contains(&me);
        if std::mem::replace(&mut *self.roster.lock(), Roster { index, ids }).ids.contains(&me)
            && !is_member
        {
            self.fence(Fence::NoMember);
        }
    }

    /// Changes the identity on disk. A node that cannot do that stops.
    pub(crate) fn update<T>(
        &self,
        change: impl FnOnce(&mut pb::Identity) -> T,
    ) -> Result<T, Status> {
        self.identity.update(change).map_err(|error| {
            self.fail(error.into());
            Status::unavailable("this node cannot write to its disk")
        })
    }

    /// Ends this node's part in the group. The first fault is the one reported.
    pub(crate) fn fail(&self, fault: Fault) {
        self.fault.send_modify(|first| _ = first.get_or_insert(fault));
    }

    /// The same, and for every later start too.
    fn fence(&self, why: Fence) {
        self.fail(Fault::fenced(why, &self.me.name));
        let _ = self.update(|me| me.fenced = why.into());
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
        let (identity, roster) = (self.identity.get(), self.roster.lock());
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
            member_at: roster.ids.contains(&identity.id).then_some(roster.index),
            machine_version: self.machine.version(),
        };
        let mut request = Request::new(message);
        request
            .metadata_mut()
            .insert_bin(HEADER, MetadataValue::from_bytes(&header.encode_to_vec()));
        request
    }

    /// Checks a call, and gives its header.
    pub(crate) fn admit(&self, request: &Request<()>) -> Result<pb::Header, Status> {
        let bytes = request.metadata().get_bin(HEADER).and_then(|value| value.to_bytes().ok());
        let header = bytes.and_then(|bytes| pb::Header::decode(bytes).ok()).unwrap_or_default();
        check_certificate(request, &header.from_name)?;
        if self.fault.borrow().is_some() {
            return Err(Status::unavailable("this node is stopping"));
        }
        self.check_group(&header)?;
        self.check_version(&header.from_name, header.machine_version)?;
        self.check_ends(&header)?;
        self.meet(header.from_id, header.from_incarnation)?;
        Ok(header)
    }

    /// A node that cannot apply the log must not count towards a majority.
    pub(crate) fn check_version(&self, name: &str, told: u32) -> Result<(), Status> {
        let (has, needed) = (told.max(1), self.machine.version_in_force());
        if has < needed {
            return Err(Status::failed_precondition(format!(
                "{name} has machine version {has}, and the control plane is at {needed}: upgrade it"
            )));
        }
        Ok(())
    }

    pub(crate) fn check_group(&self, header: &pb::Header) -> Result<(), Status> {
        let name = &self.me.name;
        if header.format != FORMAT {
            return Err(Status::failed_precondition(format!(
                "the caller speaks peer format {}, and {name} speaks {FORMAT}: upgrade the older one",
                header.format
            )));
        }
        if header.control_plane != self.identity.get().control_plane {
            return Err(Status::failed_precondition(format!(
                "{name} belongs to another control plane"
            )));
        }
        self.learn_epoch(header.epoch, &header.epoch_id);
        let me = self.identity.get();
        if (header.epoch, &header.epoch_id) == (me.epoch, &me.epoch_id) {
            return Ok(());
        }
        let rebuff = pb::Rebuff { epoch: me.epoch, epoch_id: me.epoch_id.clone(), fence: 0 };
        Err(rebuff_with(
            rebuff,
            format!(
                "the caller is in epoch {}, and {name} is in another, {}",
                header.epoch, me.epoch
            ),
        ))
    }

    fn check_ends(&self, header: &pb::Header) -> Result<(), Status> {
        let (id, name) = (self.identity.get().id, &self.me.name);
        let left_out = |since: u64| {
            let roster = self.roster.lock();
            roster.index > since && !roster.ids.contains(&header.from_id)
        };
        if header.member_at.is_some_and(left_out) {
            return Err(fence_with(Fence::NoMember, "the caller has been removed"));
        }
        if header.to_id != id {
            return Err(Status::failed_precondition(format!(
                "{name} is at this address, and does not have the id {}",
                header.to_id
            )));
        }
        if ![0, self.incarnation()].contains(&header.to_incarnation) {
            self.fence(Fence::Wiped);
            return Err(Status::failed_precondition(format!("{name} has lost its data")));
        }
        Ok(())
    }

    /// A higher epoch is followed if this node was told to expect it, and is its end if not.
    fn learn_epoch(&self, epoch: u64, epoch_id: &str) {
        let (is_higher, is_expected) = {
            let me = self.identity.get();
            (epoch > me.epoch, epoch_id == me.expected_epoch_id)
        };
        if is_higher && is_expected {
            let _ = self.update(|me| (me.epoch, me.epoch_id) = (epoch, epoch_id.to_owned()));
        } else if is_higher {
            self.fence(Fence::Superseded);
        }
    }

    /// Writes down a peer's incarnation, or checks it against the one written down.
    pub(crate) fn meet(&self, peer: NodeId, incarnation: u64) -> Result<(), Status> {
        let known = self.identity.get().peers.get(&peer).copied();
        let known = known
            .map_or_else(|| self.update(|me| *me.peers.entry(peer).or_insert(incarnation)), Ok)?;
        if known == incarnation {
            Ok(())
        } else {
            Err(fence_with(Fence::Wiped, "that id is known with another data folder"))
        }
    }

    /// Acts on what a peer's refusal says of this node.
    pub(crate) fn heed(&self, refusal: &Status) {
        let rebuff = pb::Rebuff::decode(refusal.details()).unwrap_or_default();
        self.learn_epoch(rebuff.epoch, &rebuff.epoch_id);
        if let Ok(why) = Fence::try_from(rebuff.fence) {
            self.fence(why);
        }
    }
}

fn rebuff_with(rebuff: pb::Rebuff, message: String) -> Status {
    Status::with_details(Code::FailedPrecondition, message, rebuff.encode_to_vec().into())
}

fn fence_with(why: Fence, message: &str) -> Status {
    rebuff_with(pb::Rebuff { fence: why.into(), ..pb::Rebuff::default() }, message.to_owned())
}

/// TLS has checked that the certificate is from the CA. This checks that it is the caller's own.
pub(crate) fn check_certificate<T>(request: &Request<T>, name: &str) -> Result<(), Status> {
    let certificates = request.peer_certs().unwrap_or_default();
    let certificate = certificates
        .first()
        .ok_or_else(|| Status::unauthenticated("peers need a node's certificate"))?;
    let named = ParsedCertificate::try_from(certificate).ok().zip(ServerName::try_from(name).ok());
    if named.is_none_or(|(certificate, name)| {
        rustls::client::verify_server_name(&certificate, &name).is_err()
    }) {
        return Err(Status::unauthenticated(format!("the certificate is not that of {name:?}")));
    }
    Ok(())
}
