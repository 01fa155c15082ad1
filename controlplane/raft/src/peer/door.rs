//! How a node with a blank data folder finds out who it is.
//!
//! The leader gives out ids, when a node is added or replaced. A blank node asks its peers for its
//! own, and takes it only if none of them has met another data folder under that id.

use std::sync::Arc;
use std::time::Duration;

use tonic::{Request, Response, Status};

use super::client::{Lane, endpoint};
use super::gate::{Gate, check_certificate};
use crate::pb::door_client::DoorClient;
use crate::pb::door_server::{Door, DoorServer};
use crate::{Consensus, Fault, Fence, Settings, pb};

const KNOCK_LIMIT: Duration = Duration::from_secs(2);

/// The gRPC service for nodes that have no identity yet.
pub type DoorService = DoorServer<Porter>;

/// Answers them.
pub struct Porter(pub(crate) Consensus, pub(crate) Arc<Gate>);

#[tonic::async_trait]
impl Door for Porter {
    async fn knock(
        &self,
        request: Request<pb::KnockRequest>,
    ) -> Result<Response<pb::KnockResponse>, Status> {
        check_certificate(&request, &request.get_ref().name)?;
        let pb::KnockRequest { control_plane, name, machine_version } = request.into_inner();
        self.1.check_version(&name, machine_version).inspect_err(|refusal| {
            tracing::warn!(trouble = refusal.message(), "a new node is turned away");
        })?;
        let members = self.0.all_peers();
        if members.is_empty() {
            return Err(Status::unavailable("this node is new too, and knows no members yet"));
        }
        let id = members.into_iter().find(|peer| peer.member.name == name).map(|peer| peer.id);
        let me = self.1.identity();
        if control_plane != me.control_plane {
            return Err(Status::failed_precondition(format!(
                "{} belongs to another control plane",
                me.name
            )));
        }
        let met = id.is_some_and(|id| me.peers.contains_key(&id));
        Ok(Response::new(pb::KnockResponse {
            epoch: me.epoch,
            epoch_id: me.epoch_id,
            roster: self.1.roster_index(),
            id,
            met,
        }))
    }
}

/// The identity for a blank folder.
pub(crate) async fn find_identity(
    settings: &Settings,
    machine_version: u32,
) -> Result<pb::Identity, Fault> {
    let Settings { me, group, .. } = settings;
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
    loop {
        let answers = knock_on_all(settings, machine_version).await;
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

async fn knock_on_all(settings: &Settings, machine_version: u32) -> Vec<pb::KnockResponse> {
    let Settings { me, group, seeds, tls, .. } = settings;
    let others = group.members.values().chain(seeds).filter(|member| member.name != me.name);
    let knocks = others.map(async |member| {
        let request = pb::KnockRequest {
            control_plane: group.id.clone(),
            name: me.name.clone(),
            machine_version,
        };
        let mut door = DoorClient::new(endpoint(member, tls, Lane::Control).ok()?.connect_lazy());
        Some(tokio::time::timeout(KNOCK_LIMIT, door.knock(request)).await.ok()?.ok()?.into_inner())
    });
    futures::future::join_all(knocks).await.into_iter().flatten().collect()
}
