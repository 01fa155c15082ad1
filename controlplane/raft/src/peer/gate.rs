//! Decides which peers may talk to this node, before openraft sees a word.
//!
//! openraft trusts whoever calls. It would take a node that is no member, one of another control plane or
//! of an old epoch, and one that has lost its disk and with it the votes and entries that it promised to
//! keep. So every data folder has a random incarnation, nodes write down each other's when they
//! first meet, and every call names both ends'.

use std::sync::Arc;

use parking_lot::Mutex;
use prost::Message;
use rustls::pki_types::ServerName;
use rustls::server::ParsedCertificate;
use tokio::sync::{Notify, watch};
use tonic::metadata::MetadataValue;
use tonic::{Code, Request, Status};

use super::roster::{Members, Roster};
use crate::storage::IdentityFile;
use crate::{Fault, Fence, Machine, Member, NodeId, pb};

const HEADER: &str = "tandem-peer-bin";
/// The version of the peer protocol.
const FORMAT: u32 = 1;

pub(crate) struct Gate {
    pub(crate) me: Member,
    identity: IdentityFile,
    machine: Arc<dyn Machine>,
    pub(crate) roster: Mutex<Roster>,
    /// Notified when a caller is not in the roster.
    pub(crate) stranger: Notify,
    fault: watch::Sender<Option<Fault>>,
}

impl Gate {
    pub(crate) fn new(
        me: Member,
        identity: IdentityFile,
        machine: Arc<dyn Machine>,
        seeds: Vec<Member>,
    ) -> Self {
        let roster = Mutex::new(Roster { me: identity.get().id, seeds, ..Roster::default() });
        Self {
            me,
            identity,
            machine,
            roster,
            stranger: Notify::new(),
            fault: watch::Sender::new(None),
        }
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

    /// Takes the members of this node's log. One that was committed as a member, and no longer is, stops.
    pub(crate) fn set_members(&self, committed: Members, latest: Members) {
        let is_removed = {
            let mut roster = self.roster.lock();
            let me = roster.me;
            let is_removed =
                roster.committed.all.contains_key(&me) && !committed.all.contains_key(&me);
            (roster.committed, roster.latest) = (committed, latest);
            is_removed
        };
        if is_removed {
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
        let committed = &roster.committed;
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

    /// Checks a call, and gives its header.
    pub(crate) fn admit(&self, request: &Request<()>) -> Result<pb::Header, Status> {
        let bytes = request.metadata().get_bin(HEADER).and_then(|value| value.to_bytes().ok());
        let mut header = bytes.and_then(|bytes| pb::Header::decode(bytes).ok()).unwrap_or_default();
        check_certificate(request, &header.from_name)?;
        if self.fault.borrow().is_some() {
            return Err(Status::unavailable("this node is stopping"));
        }
        self.check_group(&header)?;
        // Nothing that the caller says may change this node before that.
        let site = self.check_member(&header)?;
        self.learn_epoch(header.epoch, &header.epoch_id);
        self.check_epoch(&header)?;
        self.check_version(&header.from_name, header.machine_version)?;
        self.check_recipient(&header)?;
        header.from_site = site;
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
        Ok(())
    }

    /// Gives the caller's site. One that is turned away is told why, so that it can fence itself.
    fn check_member(&self, header: &pb::Header) -> Result<String, Status> {
        let known = self.identity.get().peers.get(&header.from_id).copied();
        let (site, is_removed) = {
            let roster = self.roster.lock();
            let (member, now) = (roster.find(header.from_id, &header.from_name), &roster.committed);
            let is_left_out =
                |since: u64| now.index > since && !now.all.contains_key(&header.from_id);
            (member.map(|it| it.site.clone()), header.member_at.is_some_and(is_left_out))
        };
        let refusal = match site {
            _ if is_removed => fence_with(Fence::NoMember, "the caller has been removed"),
            Some(site) if known.is_none_or(|known| known == header.from_incarnation) => {
                return Ok(site);
            }
            Some(_) => wiped(),
            None => {
                self.stranger.notify_one();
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
        let rebuff = pb::Rebuff { epoch: me.epoch, epoch_id: me.epoch_id.clone(), fence: 0 };
        Err(rebuff_with(
            rebuff,
            format!(
                "the caller is in epoch {}, and {name} is in another, {}",
                header.epoch, me.epoch
            ),
        ))
    }

    fn check_recipient(&self, header: &pb::Header) -> Result<(), Status> {
        let (id, name) = (self.identity.get().id, &self.me.name);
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
            let is_restore = me.expected_restores.get(&epoch).is_some_and(|id| id == epoch_id);
            (epoch > me.epoch, is_restore || epoch_id == me.expected_epoch_id)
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
        if known == incarnation { Ok(()) } else { Err(wiped()) }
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

fn wiped() -> Status {
    fence_with(Fence::Wiped, "that id is known with another data folder")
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
