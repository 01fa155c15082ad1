//! How a node with a blank data folder finds out who it is, and one that lags who the members are.
//!
//! The leader gives out ids, when a node is added or replaced. A blank node asks its peers for its
//! own, and takes it only if none of them has met another data folder under that id.

use std::sync::Arc;
use std::time::Duration;

use tonic::transport::ClientTlsConfig;
use tonic::{Request, Response, Status};

use super::client::{Lane, endpoint};
use super::gate::{Gate, check_certificate};
use super::roster::Members;
use crate::pb::door_client::DoorClient;
use crate::pb::door_server::{Door, DoorServer};
use crate::types::Formed;
use crate::{Consensus, Fault, Fence, Member, Settings, pb};

const KNOCK_LIMIT: Duration = Duration::from_secs(2);
/// Anyone can send a knock, and it is read before its certificate is checked.
pub(crate) const KNOCK_BYTES: usize = 1 << 10;

/// The gRPC service for nodes that have no identity yet.
pub type DoorService = DoorServer<Porter>;

/// Answers them.
pub struct Porter(pub(crate) Arc<Gate>);

#[tonic::async_trait]
impl Door for Porter {
    async fn knock(
        &self,
        request: Request<pb::KnockRequest>,
    ) -> Result<Response<pb::KnockResponse>, Status> {
        check_certificate(&request, &request.get_ref().name)?;
        let pb::KnockRequest { control_plane, name, machine_version } = request.into_inner();
        self.0.check_version(&name, machine_version).inspect_err(|refusal| {
            tracing::warn!(trouble = refusal.message(), "a new node is turned away");
        })?;
        let (latest, roster) = {
            let roster = self.0.roster.lock();
            (roster.latest.clone(), roster.committed.index)
        };
        if latest.all.is_empty() {
            return Err(Status::unavailable("this node is new too, and knows no members yet"));
        }
        let id = latest.all.iter().find(|(_, member)| member.name == name).map(|(id, _)| *id);
        let me = self.0.identity();
        if control_plane != me.control_plane {
            return Err(Status::failed_precondition(format!(
                "{} belongs to another control plane",
                me.name
            )));
        }
        let met = id.is_some_and(|id| me.peers.contains_key(&id));
        let members = latest.all.iter().filter(|_| id.is_some());
        Ok(Response::new(pb::KnockResponse {
            epoch: me.epoch,
            epoch_id: me.epoch_id,
            roster,
            id,
            met,
            members: members.map(|(id, member)| (*id, member.to_form())).collect(),
            members_index: latest.index,
        }))
    }
}

/// The identity for a blank folder.
pub(crate) async fn find_identity(
    settings: &Settings,
    machine_version: u32,
) -> Result<pb::Identity, Fault> {
    let Settings { me, group, tls, .. } = settings;
    let founder =
        group.members.iter().find(|(_, member)| member.name == me.name).map(|(id, _)| *id);
    let fresh = |id: u64, epoch: u64, epoch_id: &str| pb::Identity {
        control_plane: group.id.clone(),
        epoch,
        epoch_id: epoch_id.to_owned(),
        id,
        name: me.name.clone(),
        incarnation: rand::random_range(1..=u64::MAX),
        ..pb::Identity::default()
    };
    let request = pb::KnockRequest {
        control_plane: group.id.clone(),
        name: me.name.clone(),
        machine_version,
    };
    let contacts = settings.first_contacts();
    loop {
        let answers = knock(contacts.iter(), tls, &request).await;
        match (answers.iter().max_by_key(|answer| (answer.epoch, answer.roster)), founder) {
            (Some(pb::KnockResponse { id: Some(id), epoch, epoch_id, .. }), _) => {
                if answers.iter().any(|answer| answer.id == Some(*id) && answer.met) {
                    return Err(Fault::fenced(Fence::Wiped, &me.name));
                }
                return Ok(fresh(*id, *epoch, epoch_id));
            }
            (Some(_), _) => return Err(Fault::fenced(Fence::NoMember, &me.name)),
            // Somebody has to be first. If this node is in fact wiped, its peers will say so later.
            (None, Some(id)) => return Ok(fresh(id, group.epoch, &group.epoch_id)),
            (None, None) => tracing::warn!("waiting for a member to answer"),
        }
        tokio::time::sleep(KNOCK_LIMIT / 2).await;
    }
}

/// Asks those that this node knows who the members are, and takes the latest.
pub(crate) async fn ask_for_members(node: &Consensus) {
    let gate = &node.peers.gate;
    let sources = gate.roster.lock().sources();
    let pb::Identity { control_plane, name, .. } = gate.identity();
    let request = pb::KnockRequest { control_plane, name, machine_version: node.machine.version() };
    let mut answers = knock(sources.values(), &node.peers.tls, &request).await;
    answers.retain(|answer| answer.id.is_some());
    let is_untold = !answers.is_empty() && answers.iter().all(|it| it.members.is_empty());
    let latest = answers.into_iter().max_by_key(|it| (it.epoch, it.members_index));
    let pb::KnockResponse { members, members_index: index, .. } = latest.unwrap_or_default();
    let all =
        members.into_iter().filter_map(|(id, form)| Some((id, Member::from_form(form).ok()?)));
    let mut roster = gate.roster.lock();
    (roster.told, roster.is_untold) = (Members { index, all: all.collect() }, is_untold);
}

async fn knock(
    members: impl Iterator<Item = &Member>,
    tls: &ClientTlsConfig,
    request: &pb::KnockRequest,
) -> Vec<pb::KnockResponse> {
    let others: Vec<&Member> = members.filter(|member| member.name != request.name).collect();
    let knocks = others.into_iter().map(async |member| {
        let request = request.clone();
        let mut door = DoorClient::new(endpoint(member, tls, Lane::Control).ok()?.connect_lazy());
        Some(tokio::time::timeout(KNOCK_LIMIT, door.knock(request)).await.ok()?.ok()?.into_inner())
    });
    futures::future::join_all(knocks).await.into_iter().flatten().collect()
}
