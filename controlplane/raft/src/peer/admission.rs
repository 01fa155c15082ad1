//! Decides which peers may talk to this node, before openraft sees their calls.
//!
//! openraft trusts any caller. It would accept a node that is not a member, a node of another control plane
//! or of an old epoch, and a node that has lost its disk, and with it the votes and entries that it promised
//! to keep. To catch the last case, every data folder has a random number, its incarnation. Nodes record each
//! other's incarnation at first contact, and every call names those of both ends.

use std::sync::Arc;

use parking_lot::Mutex;
use prost::Message;
use rustls::pki_types::ServerName;
use rustls::server::ParsedCertificate;
use tokio::sync::{Notify, watch};
use tonic::metadata::MetadataValue;
use tonic::{Code, Request, Status};

use super::known_members::{KnownMembers, MemberSet};
use crate::storage::IdentityFile;
use crate::{FatalError, FenceReason, Member, NodeId, StateMachine, pb};

const HEADER: &str = "tandem-peer-bin";
/// The version of the peer protocol.
const FORMAT: u32 = 1;

/// This node's identity, and the checks of its peers against it.
///
/// [`Self::request`] puts a header on each outgoing call, and [`Self::admit`] checks the header of each
/// incoming one. [`Self::handle_refusal`] acts on a peer's refusal. Either direction can show that this node
/// must stop, which [`Self::failed`] reports.
pub(crate) struct Admission {
    pub(crate) me: Member,
    identity: IdentityFile,
    machine: Arc<dyn StateMachine>,
    pub(crate) known_members: Mutex<KnownMembers>,
    /// Notified when a caller is not among the known members.
    pub(crate) unknown_caller: Notify,
    fatal: watch::Sender<Option<FatalError>>,
}

impl Admission {
    pub(crate) fn new(
        me: Member,
        identity: IdentityFile,
        machine: Arc<dyn StateMachine>,
        seeds: Vec<Member>,
    ) -> Self {
        let known_members =
            Mutex::new(KnownMembers { me: identity.get().id, seeds, ..KnownMembers::default() });
        Self {
            me,
            identity,
            machine,
            known_members,
            unknown_caller: Notify::new(),
            fatal: watch::Sender::new(None),
        }
    }

    pub(crate) fn identity(&self) -> pb::Identity {
        self.identity.get().clone()
    }

    pub(crate) fn incarnation(&self) -> u64 {
        self.identity.get().incarnation
    }

    pub(crate) fn knows_incarnation(&self, peer: NodeId) -> bool {
        self.identity.get().peers.contains_key(&peer)
    }

    /// Records the members in this node's log. Fences this node if a committed change has removed it.
    pub(crate) fn set_members(&self, committed: MemberSet, latest: MemberSet) {
        let is_removed = {
            let mut known_members = self.known_members.lock();
            let me = known_members.me;
            let is_removed =
                known_members.committed.all.contains_key(&me) && !committed.all.contains_key(&me);
            (known_members.committed, known_members.latest) = (committed, latest);
            is_removed
        };
        if is_removed {
            self.fence(FenceReason::NoMember);
        }
    }

    /// Changes the identity on disk. Stops the node if the write fails.
    pub(crate) fn update<T>(
        &self,
        change: impl FnOnce(&mut pb::Identity) -> T,
    ) -> Result<T, Status> {
        self.identity.update(change).map_err(|error| {
            self.fail(error.into());
            Status::unavailable("this node cannot write to its disk")
        })
    }

    /// Stops this node's part in the group. Only the first error is reported.
    pub(crate) fn fail(&self, error: FatalError) {
        self.fatal.send_modify(|first| _ = first.get_or_insert(error));
    }

    /// Stops this node, and marks its data folder so that every later start fails too.
    fn fence(&self, why: FenceReason) {
        self.fail(FatalError::fenced(why, &self.me.name));
        let _ = self.update(|me| me.fenced = why.into());
    }

    pub(crate) async fn failed(&self) -> FatalError {
        let mut errors = self.fatal.subscribe();
        loop {
            if let Some(error) = errors.borrow_and_update().clone() {
                return error;
            }
            // The sender is in `self`, so this cannot fail.
            let _ = errors.changed().await;
        }
    }

    /// Returns a request to `peer` that carries this node's header.
    pub(crate) fn request<T>(&self, peer: NodeId, message: T) -> Request<T> {
        let (identity, known_members) = (self.identity.get(), self.known_members.lock());
        let committed = &known_members.committed;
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
            member_at: committed.all.contains_key(&identity.id).then_some(committed.index),
            machine_version: self.machine.version(),
        };
        let mut request = Request::new(message);
        request
            .metadata_mut()
            .insert_bin(HEADER, MetadataValue::from_bytes(&header.encode_to_vec()));
        request
    }

    /// Checks an incoming call, and returns its header.
    pub(crate) fn admit(&self, request: &Request<()>) -> Result<pb::Header, Status> {
        let bytes = request.metadata().get_bin(HEADER).and_then(|value| value.to_bytes().ok());
        let mut header = bytes.and_then(|bytes| pb::Header::decode(bytes).ok()).unwrap_or_default();
        check_certificate(request, &header.from_name)?;
        if self.fatal.borrow().is_some() {
            return Err(Status::unavailable("this node is stopping"));
        }
        self.check_group(&header)?;
        // Check membership first: nothing that a non-member says may change this node.
        let site = self.check_member(&header)?;
        self.learn_epoch(header.epoch, &header.epoch_id);
        self.check_epoch(&header)?;
        self.check_version(&header.from_name, header.machine_version)?;
        self.check_recipient(&header)?;
        header.from_site = site;
        self.record_incarnation(header.from_id, header.from_incarnation)?;
        Ok(header)
    }

    /// Refuses a peer below the machine version in force. It could not apply the log, so it must not count
    /// towards a majority.
    pub(crate) fn check_version(&self, name: &str, version: u32) -> Result<(), Status> {
        let (has, needed) = (version.max(1), self.machine.version_in_force());
        if has < needed {
            return Err(Status::failed_precondition(format!(
                "{name} has machine version {has}, and the control plane is at {needed}: upgrade it"
            )));
        }
        Ok(())
    }

    /// Refuses a caller with another version of the peer protocol, or from another control plane.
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
        Ok(())
    }

    /// Checks that the caller is a member, and returns its site. A caller that was removed or wiped is told
    /// so, so that it can fence itself.
    fn check_member(&self, header: &pb::Header) -> Result<String, Status> {
        let known = self.identity.get().peers.get(&header.from_id).copied();
        let (site, is_removed) = {
            let known_members = self.known_members.lock();
            let (member, now) =
                (known_members.find(header.from_id, &header.from_name), &known_members.committed);
            let is_left_out =
                |since: u64| now.index > since && !now.all.contains_key(&header.from_id);
            (member.map(|it| it.site.clone()), header.member_at.is_some_and(is_left_out))
        };
        let refusal = match site {
            _ if is_removed => fence_with(
                FenceReason::NoMember,
                "the caller has been removed from the control plane",
            ),
            Some(site) if known.is_none_or(|known| known == header.from_incarnation) => {
                return Ok(site);
            }
            Some(_) => wiped(),
            None => {
                self.unknown_caller.notify_one();
                Status::unavailable(format!(
                    "{} does not know the caller as a member",
                    self.me.name
                ))
            }
        };
        self.check_epoch(header).and(Err(refusal))
    }

    fn check_epoch(&self, header: &pb::Header) -> Result<(), Status> {
        let (me, name) = (self.identity.get(), &self.me.name);
        if (header.epoch, &header.epoch_id) == (me.epoch, &me.epoch_id) {
            return Ok(());
        }
        let details = pb::Rebuff { epoch: me.epoch, epoch_id: me.epoch_id.clone(), fence: 0 };
        Err(refusal_with(
            details,
            format!(
                "the caller is in epoch {}, but {name} is in a different epoch, numbered {}",
                header.epoch, me.epoch
            ),
        ))
    }

    /// Checks that the call is meant for this node. Fences this node if the caller knows it by another
    /// incarnation.
    fn check_recipient(&self, header: &pb::Header) -> Result<(), Status> {
        let (id, name) = (self.identity.get().id, &self.me.name);
        if header.to_id != id {
            return Err(Status::failed_precondition(format!(
                "the call is for node id {}, but the node at this address is {name}, which has another id",
                header.to_id
            )));
        }
        if ![0, self.incarnation()].contains(&header.to_incarnation) {
            self.fence(FenceReason::Wiped);
            return Err(Status::failed_precondition(format!("{name} has lost its data")));
        }
        Ok(())
    }

    /// Acts on a peer's epoch. This node follows a higher epoch that was announced to it, and is fenced by
    /// any other higher epoch.
    fn learn_epoch(&self, epoch: u64, epoch_id: &str) {
        let (is_higher, is_expected) = {
            let me = self.identity.get();
            let is_restore = me.expected_restores.get(&epoch).is_some_and(|id| id == epoch_id);
            (epoch > me.epoch, is_restore || epoch_id == me.expected_epoch_id)
        };
        if is_higher && is_expected {
            let _ = self.update(|me| (me.epoch, me.epoch_id) = (epoch, epoch_id.to_owned()));
        } else if is_higher {
            self.fence(FenceReason::Superseded);
        }
    }

    /// Records a peer's incarnation at first contact. Afterwards, fails if the incarnation has changed.
    pub(crate) fn record_incarnation(&self, peer: NodeId, incarnation: u64) -> Result<(), Status> {
        let known = self.identity.get().peers.get(&peer).copied();
        let known = known
            .map_or_else(|| self.update(|me| *me.peers.entry(peer).or_insert(incarnation)), Ok)?;
        if known == incarnation { Ok(()) } else { Err(wiped()) }
    }

    /// Acts on the details of a peer's refusal, which may move this node to a new epoch or fence it.
    pub(crate) fn handle_refusal(&self, refusal: &Status) {
        let details = pb::Rebuff::decode(refusal.details()).unwrap_or_default();
        self.learn_epoch(details.epoch, &details.epoch_id);
        if let Ok(why) = FenceReason::try_from(details.fence) {
            self.fence(why);
        }
    }
}

fn refusal_with(details: pb::Rebuff, message: String) -> Status {
    Status::with_details(Code::FailedPrecondition, message, details.encode_to_vec().into())
}

fn fence_with(why: FenceReason, message: &str) -> Status {
    refusal_with(pb::Rebuff { fence: why.into(), ..pb::Rebuff::default() }, message.to_owned())
}

fn wiped() -> Status {
    fence_with(
        FenceReason::Wiped,
        "this node id was first seen with another data folder, so its data has been lost",
    )
}

/// Checks that the caller's certificate is for `name`. TLS has already checked that the CA issued it.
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
