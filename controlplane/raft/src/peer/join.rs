//! The join service, which tells a new node its id, and a lagging node who the members are.
//!
//! The leader assigns an id when a node is added or replaced. A node with a blank data folder asks its peers
//! for its id, and takes it only if no peer has seen another data folder under that id.
//!
//! On the wire, the service is `Door` and its one method is `Knock`.

use std::sync::Arc;
use std::time::Duration;

use tonic::transport::ClientTlsConfig;
use tonic::{Request, Response, Status};

use super::admission::{Admission, check_certificate};
use super::client::{TrafficClass, endpoint};
use super::known_members::MemberSet;
use crate::pb::door_client::DoorClient;
use crate::pb::door_server::{self, DoorServer};
use crate::types::ProtoConvert;
use crate::{Consensus, FatalError, FenceReason, Member, Settings, pb};

const JOIN_CALL_LIMIT: Duration = Duration::from_secs(2);
/// The largest request. It is small because anyone can send one, and it is read before the certificate is
/// checked.
pub(crate) const JOIN_REQUEST_BYTES: usize = 1 << 10;

/// The gRPC service for nodes that have no identity yet.
pub type JoinService = DoorServer<JoinHandler>;

/// Answers the calls to [`JoinService`].
pub struct JoinHandler(pub(crate) Arc<Admission>);

#[tonic::async_trait]
impl door_server::Door for JoinHandler {
    async fn knock(
        &self,
        request: Request<pb::KnockRequest>,
    ) -> Result<Response<pb::KnockResponse>, Status> {
        check_certificate(&request, &request.get_ref().name)?;
        let pb::KnockRequest { control_plane, name, machine_version } = request.into_inner();
        self.0.check_version(&name, machine_version).inspect_err(|refusal| {
            tracing::warn!(
                error = refusal.message(),
                "refused a joining node whose release is too old"
            );
        })?;
        let (latest, committed_index) = {
            let known_members = self.0.known_members.lock();
            (known_members.latest.clone(), known_members.committed.index)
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
            roster: committed_index,
            id,
            met,
            members: members.map(|(id, member)| (*id, member.to_proto())).collect(),
            members_index: latest.index,
        }))
    }
}

/// Asks the peers for this node's id and epoch, and returns the identity for its blank data folder. A node
/// that is not a founder waits until a member answers.
pub(crate) async fn find_identity(
    settings: &Settings,
    machine_version: u32,
) -> Result<pb::Identity, FatalError> {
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
        let answers = query_members(contacts.iter(), &tls.get(), &request).await;
        match (answers.iter().max_by_key(|answer| (answer.epoch, answer.roster)), founder) {
            (Some(pb::KnockResponse { id: Some(id), epoch, epoch_id, .. }), _) => {
                if answers.iter().any(|answer| answer.id == Some(*id) && answer.met) {
                    return Err(FatalError::fenced(FenceReason::Wiped, &me.name));
                }
                return Ok(fresh(*id, *epoch, epoch_id));
            }
            (Some(_), _) => return Err(FatalError::fenced(FenceReason::NoMember, &me.name)),
            // No peer answers, but some founder has to start first. If this node was in fact wiped, its peers
            // will fence it later.
            (None, Some(id)) => return Ok(fresh(id, group.epoch, &group.epoch_id)),
            (None, None) => tracing::warn!(
                "cannot join yet: waiting for a member of the control plane to answer"
            ),
        }
        tokio::time::sleep(JOIN_CALL_LIMIT / 2).await;
    }
}

/// Asks the known members for the current membership, and records the newest answer.
pub(crate) async fn ask_for_members(node: &Consensus) {
    let admission = &node.peers.admission;
    let sources = admission.known_members.lock().sources();
    let pb::Identity { control_plane, name, .. } = admission.identity();
    let request = pb::KnockRequest { control_plane, name, machine_version: node.machine.version() };
    let mut answers = query_members(sources.values(), &node.peers.tls.get(), &request).await;
    answers.retain(|answer| answer.id.is_some());
    let peers_omit_members = !answers.is_empty() && answers.iter().all(|it| it.members.is_empty());
    let latest = answers.into_iter().max_by_key(|it| (it.epoch, it.members_index));
    let pb::KnockResponse { members, members_index: index, .. } = latest.unwrap_or_default();
    let all =
        members.into_iter().filter_map(|(id, proto)| Some((id, Member::from_proto(proto).ok()?)));
    let mut known_members = admission.known_members.lock();
    (known_members.reported, known_members.peers_omit_members) =
        (MemberSet { index, all: all.collect() }, peers_omit_members);
}

/// Sends `request` to each of `members` but the caller itself, and returns the answers that come in time.
async fn query_members(
    members: impl Iterator<Item = &Member>,
    tls: &ClientTlsConfig,
    request: &pb::KnockRequest,
) -> Vec<pb::KnockResponse> {
    let others: Vec<&Member> = members.filter(|member| member.name != request.name).collect();
    let calls = others.into_iter().map(async |member| {
        let request = request.clone();
        let mut client =
            DoorClient::new(endpoint(member, tls, TrafficClass::Control).ok()?.connect_lazy());
        Some(
            tokio::time::timeout(JOIN_CALL_LIMIT, client.knock(request))
                .await
                .ok()?
                .ok()?
                .into_inner(),
        )
    });
    futures::future::join_all(calls).await.into_iter().flatten().collect()
}
