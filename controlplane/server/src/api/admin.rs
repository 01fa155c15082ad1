//! `tandem.v1.Admin`: status, the fleet, operators' commands, tokens and the nodes. Each method checks the
//! caller and the request, and then commits a command or calls another module.

use tandem_core::base::ClusterName;
use tandem_core::failover::{DrillCommand, DrillStep};
use tandem_core::fleet::{BacklogStep, CopyStep};
use tandem_core::spec::{DrillOptions, RouteSpec, check_route};
use tandem_core::state::Command;
use tandem_core::tokens::Right;
use tandem_proto::v1::{self as api, admin_server};
use tonic::{Request, Response};

use super::auth::authorize;
use super::service::{ApiResult, ApiService, from_wire};
use super::validate::{check_given_names, check_name, invalid, refuse};
use super::{backlog, change, detach, inspect, lifecycle, queries, seal_key, sync, tokens};
use crate::brokers::rabbitmq::call_any_broker;

#[tonic::async_trait]
impl admin_server::Admin for ApiService {
    async fn status(&self, request: Request<api::StatusRequest>) -> ApiResult<api::StatusResponse> {
        let (_permit, _) = self.read(request, Right::Read)?;
        Ok(Response::new(queries::status(&self.node).await))
    }

    async fn explain(
        &self,
        request: Request<api::ExplainRequest>,
    ) -> ApiResult<api::ExplainResponse> {
        let (_permit, request) = self.read(request, Right::Read)?;
        queries::explain_route(&self.node, request).await.map(Response::new)
    }

    async fn list_events(
        &self,
        request: Request<api::ListEventsRequest>,
    ) -> ApiResult<api::ListEventsResponse> {
        let (_permit, request) = self.read(request, Right::Read)?;
        queries::events(&self.node, request).await.map(Response::new)
    }

    async fn export(&self, request: Request<api::ExportRequest>) -> ApiResult<api::ExportResponse> {
        let (_permit, _) = self.read(request, Right::Read)?;
        queries::export(&self.node).await.map(Response::new)
    }

    async fn list_tokens(
        &self,
        request: Request<api::ListTokensRequest>,
    ) -> ApiResult<api::ListTokensResponse> {
        let (_permit, _) = self.read(request, Right::Administer)?;
        Ok(Response::new(tokens::list(&self.node).await))
    }

    async fn get_own_token(
        &self,
        request: Request<api::GetOwnTokenRequest>,
    ) -> ApiResult<api::GetOwnTokenResponse> {
        let (caller, _) = authorize(request, Right::Review)?;
        // Callers ask this to learn that no node would ignore a lifetime.
        if !self.node.store.state().fleet().is_upgraded() {
            return Err(super::change::upgrade_required(&self.node).await);
        }
        let token = self.node.store.state().tokens().get(&caller.hash).map(tandem_wire::token);
        Ok(Response::new(api::GetOwnTokenResponse { token }))
    }

    async fn sign_out(
        &self,
        request: Request<api::SignOutRequest>,
    ) -> ApiResult<api::SignOutResponse> {
        let (caller, _) = authorize(request, Right::Review)?;
        let command = Command::SignOut(caller.hash);
        self.commit(caller, None, command).await.map(|_| Response::new(api::SignOutResponse {}))
    }

    async fn use_seal_key(
        &self,
        request: Request<api::UseSealKeyRequest>,
    ) -> ApiResult<api::UseSealKeyResponse> {
        let (caller, request) = authorize(request, Right::Administer)?;
        let _permit = self.changes.enter()?;
        let outcome = Some(seal_key::use_key(&self.node, &caller, request).await?);
        Ok(Response::new(api::UseSealKeyResponse { outcome }))
    }

    async fn apply(&self, request: Request<api::ApplyRequest>) -> ApiResult<api::ApplyResponse> {
        let (caller, request) = authorize(request, Right::Administer)?;
        let _permit = self.changes.enter()?;
        let _read_permit = request.dry_run.then(|| self.broker_reads.enter()).transpose()?;
        change::apply(&self.node, &caller, request).await.map(Response::new)
    }

    async fn detach(&self, request: Request<api::DetachRequest>) -> ApiResult<api::DetachResponse> {
        let (caller, request) = authorize(request, Right::Administer)?;
        let _permit = self.changes.enter()?;
        let _read_permit = request.dry_run.then(|| self.broker_reads.enter()).transpose()?;
        detach::detach(&self.node, &caller, request).await.map(Response::new)
    }

    async fn sync(&self, request: Request<api::SyncRequest>) -> ApiResult<api::SyncResponse> {
        let (caller, request) = authorize(request, Right::Administer)?;
        let _permits = (self.changes.enter()?, self.broker_reads.enter()?);
        sync::sync(&self.node, &caller, request).await.map(Response::new)
    }

    async fn get_backlog(
        &self,
        request: Request<api::GetBacklogRequest>,
    ) -> ApiResult<api::GetBacklogResponse> {
        let ((_, request), _permit) =
            (authorize(request, Right::Read)?, self.broker_reads.enter()?);
        backlog::backlog(&self.node, request).await.map(Response::new)
    }

    async fn move_backlog(
        &self,
        request: Request<api::MoveBacklogRequest>,
    ) -> ApiResult<api::MoveBacklogResponse> {
        let (caller, api::MoveBacklogRequest { options, cluster, cancel }) =
            authorize(request, Right::Operate)?;
        check_name("cluster", &cluster)?;
        let step = if cancel { BacklogStep::Cancel } else { BacklogStep::Start };
        let outcome = self.commit(caller, options, Command::Backlog(cluster.into(), step)).await?;
        Ok(Response::new(api::MoveBacklogResponse { outcome }))
    }

    async fn recover_backlog(
        &self,
        request: Request<api::RecoverBacklogRequest>,
    ) -> ApiResult<api::RecoverBacklogResponse> {
        let (caller, api::RecoverBacklogRequest { options, cluster, cancel, dry_run }) =
            authorize(request, Right::Operate)?;
        check_name("cluster", &cluster)?;
        let command = Command::Copies(
            cluster.into(),
            if cancel { CopyStep::Cancel } else { CopyStep::Recover },
        );
        let outcome = if dry_run {
            self.node.consensus.catch_up().await;
            self.node
                .store
                .state()
                .dry_run(self.node.proposal(command))
                .map_err(super::validate::refuse)?;
            None
        } else {
            self.commit(caller, options, command).await?
        };
        Ok(Response::new(api::RecoverBacklogResponse { outcome }))
    }

    async fn list_edges(
        &self,
        request: Request<api::ListEdgesRequest>,
    ) -> ApiResult<api::ListEdgesResponse> {
        let (_permit, request) = self.read(request, Right::Read)?;
        let api::ListEdgesRequest { route, pair, application, edge } = &request;
        check_given_names([
            ("route", route),
            ("pair", pair),
            ("application", application),
            ("edge", edge),
        ])?;
        let _place = self.edge_lists.enter()?;
        let (edges, quorum) =
            (self.node.gather_edges(&request).await, self.node.consensus.has_quorum());
        Ok(Response::new(api::ListEdgesResponse { edges, quorum }))
    }

    async fn reset(&self, request: Request<api::ResetRequest>) -> ApiResult<api::ResetResponse> {
        let (caller, mut request) = authorize(request, Right::Operate)?;
        let api::ResetRequest { route, application, edge, .. } = &request;
        check_given_names([("route", route), ("application", application), ("edge", edge)])?;
        let outcome = self
            .commit(caller, request.options.take(), Command::Reset(from_wire(request)?))
            .await?;
        Ok(Response::new(api::ResetResponse { outcome }))
    }

    async fn check(&self, request: Request<api::CheckRequest>) -> ApiResult<api::CheckResponse> {
        let ((_, request), _permit) =
            (authorize(request, Right::Read)?, self.broker_reads.enter()?);
        inspect::check(&self.node, request).await.map(Response::new)
    }

    async fn get_balance(
        &self,
        request: Request<api::GetBalanceRequest>,
    ) -> ApiResult<api::GetBalanceResponse> {
        let ((_, request), _permit) =
            (authorize(request, Right::Read)?, self.broker_reads.enter()?);
        inspect::balance(&self.node, request.cluster).await.map(Response::new)
    }

    async fn rebalance(
        &self,
        request: Request<api::RebalanceRequest>,
    ) -> ApiResult<api::RebalanceResponse> {
        let (caller, request) = authorize(request, Right::Operate)?;
        check_name("cluster", &request.cluster)?;
        inspect::check_has_key(&self.node)?;
        let cluster = ClusterName::from(request.cluster);
        let outcome =
            self.commit(caller, request.options, Command::Rebalance(cluster.clone())).await?;
        let asked = call_any_broker(self.node.rabbitmq_accesses_of(&cluster), async |api| {
            api.rebalance().await
        })
        .await;
        asked.map_err(|error| inspect::broker_error(&cluster, &error))?;
        Ok(Response::new(api::RebalanceResponse { outcome }))
    }

    async fn set_route(
        &self,
        request: Request<api::SetRouteRequest>,
    ) -> ApiResult<api::SetRouteResponse> {
        let (caller, request) = authorize(request, Right::Administer)?;
        let route = request.route.ok_or_else(|| invalid("route", "is missing"))?;
        let keep_vhost = route.vhost.is_empty();
        let keep_spread = route.spread() == api::Spread::Unspecified;
        let spec: RouteSpec = from_wire(route)?;
        check_route(&spec).map_err(refuse)?;
        let outcome = self
            .commit(
                caller,
                request.options,
                Command::SetRoute { spec, keep_vhost, keep_spread, as_move: false },
            )
            .await?;
        Ok(Response::new(api::SetRouteResponse { outcome }))
    }

    async fn delete_route(
        &self,
        request: Request<api::DeleteRouteRequest>,
    ) -> ApiResult<api::DeleteRouteResponse> {
        let (caller, request) = authorize(request, Right::Administer)?;
        check_name("route", &request.route)?;
        let outcome = self
            .commit(caller, request.options, Command::DeleteRoute(request.route.into()))
            .await?;
        Ok(Response::new(api::DeleteRouteResponse { outcome }))
    }

    async fn switch(&self, request: Request<api::SwitchRequest>) -> ApiResult<api::SwitchResponse> {
        let (caller, mut request) = authorize(request, Right::Operate)?;
        check_name("pair", &request.pair)?;
        check_given_names([("to", &request.to), ("site", &request.site)])?;
        let outcome = self
            .commit(caller, request.options.take(), Command::Switch(from_wire(request)?))
            .await?;
        Ok(Response::new(api::SwitchResponse { outcome }))
    }

    async fn set_maintenance(
        &self,
        request: Request<api::SetMaintenanceRequest>,
    ) -> ApiResult<api::SetMaintenanceResponse> {
        let (caller, mut request) = authorize(request, Right::Operate)?;
        check_name("cluster", &request.cluster)?;
        check_given_names([("broker", &request.broker)])?;
        let outcome = self
            .commit(caller, request.options.take(), Command::Maintenance(from_wire(request)?))
            .await?;
        Ok(Response::new(api::SetMaintenanceResponse { outcome }))
    }

    async fn set_freeze(
        &self,
        request: Request<api::SetFreezeRequest>,
    ) -> ApiResult<api::SetFreezeResponse> {
        let (caller, mut request) = authorize(request, Right::Operate)?;
        check_given_names([("pair", &request.pair)])?;
        let outcome = self
            .commit(caller, request.options.take(), Command::Freeze(from_wire(request)?))
            .await?;
        Ok(Response::new(api::SetFreezeResponse { outcome }))
    }

    async fn start_drill(
        &self,
        request: Request<api::StartDrillRequest>,
    ) -> ApiResult<api::StartDrillResponse> {
        let (caller, request) = authorize(request, Right::Operate)?;
        check_name("pair", &request.pair)?;
        let options: DrillOptions = from_wire(request.terms.unwrap_or_default())?;
        options.check().map_err(refuse)?;
        let step = DrillStep::Start { options, force: request.force };
        let command = Command::Drill(DrillCommand { pair: request.pair.into(), step });
        let outcome = self.commit(caller, request.options, command).await?;
        Ok(Response::new(api::StartDrillResponse { outcome }))
    }

    async fn abort_drill(
        &self,
        request: Request<api::AbortDrillRequest>,
    ) -> ApiResult<api::AbortDrillResponse> {
        let (caller, request) = authorize(request, Right::Operate)?;
        check_name("pair", &request.pair)?;
        let command = DrillCommand { pair: request.pair.into(), step: DrillStep::Abort };
        let outcome = self.commit(caller, request.options, Command::Drill(command)).await?;
        Ok(Response::new(api::AbortDrillResponse { outcome }))
    }

    async fn create_token(
        &self,
        request: Request<api::CreateTokenRequest>,
    ) -> ApiResult<api::CreateTokenResponse> {
        let (caller, mut request) = authorize(request, Right::Administer)?;
        let outcome = self.commit(caller, request.options.take(), tokens::create(request)?).await?;
        Ok(Response::new(api::CreateTokenResponse { outcome }))
    }

    async fn revoke_token(
        &self,
        request: Request<api::RevokeTokenRequest>,
    ) -> ApiResult<api::RevokeTokenResponse> {
        let (caller, request) = authorize(request, Right::Administer)?;
        let outcome = self.commit(caller, request.options, tokens::revoke(request.name)?).await?;
        Ok(Response::new(api::RevokeTokenResponse { outcome }))
    }

    async fn change_node(
        &self,
        request: Request<api::ChangeNodeRequest>,
    ) -> ApiResult<api::ChangeNodeResponse> {
        let (caller, request) = authorize(request, Right::Administer)?;
        let _permit = self.changes.enter()?;
        Ok(Response::new(api::ChangeNodeResponse {
            outcome: Some(lifecycle::change_node(&self.node, &caller, request).await?),
        }))
    }

    async fn backup(&self, request: Request<api::BackupRequest>) -> ApiResult<api::BackupResponse> {
        let (_permit, _) = self.read(request, Right::Administer)?;
        lifecycle::backup(&self.node).await.map(Response::new)
    }

    async fn restore(
        &self,
        request: Request<api::RestoreRequest>,
    ) -> ApiResult<api::RestoreResponse> {
        let (caller, request) = authorize(request, Right::Administer)?;
        let _permit = self.changes.enter()?;
        lifecycle::restore(&self.node, &caller, request).await.map(Response::new)
    }

    async fn plan_restore(
        &self,
        request: Request<api::PlanRestoreRequest>,
    ) -> ApiResult<api::PlanRestoreResponse> {
        let (caller, request) = authorize(request, Right::Administer)?;
        let _permit = self.reads.enter()?;
        lifecycle::plan_restore(&self.node, &caller, request).await.map(Response::new)
    }

    async fn recover(
        &self,
        request: Request<api::RecoverRequest>,
    ) -> ApiResult<api::RecoverResponse> {
        let (caller, request) = authorize(request, Right::Administer)?;
        let _permit = self.changes.enter()?;
        lifecycle::recover(&self.node, &caller, request).await.map(Response::new)
    }
}
