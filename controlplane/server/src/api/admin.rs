//! `tandem.v1.Admin`: checks each caller and request, and hands it on.

use tandem_core::access::{Right, Role, TokenSpec};
use tandem_core::command::Command;
use tandem_core::drill::{DrillOrder, DrillStep, DrillTerms};
use tandem_core::fleet::{RouteSpec, check_route};
use tandem_core::limits;
use tandem_core::names::ClusterName;
use tandem_proto::v1::{self as api, admin_server};
use tonic::{Request, Response};

use super::auth::authorize;
use super::desk::{Answer, Desk, from_wire};
use super::{
    change, check_count, check_given_names, check_name, detach, inspect, invalid, life_cycle,
    queries, refuse,
};
use crate::brokers::ask;

#[tonic::async_trait]
impl admin_server::Admin for Desk {
    async fn status(&self, request: Request<api::StatusRequest>) -> Answer<api::StatusResponse> {
        let (_permit, _) = self.read(request, Right::Read)?;
        Ok(Response::new(queries::status(&self.node).await))
    }

    async fn explain(&self, request: Request<api::ExplainRequest>) -> Answer<api::ExplainResponse> {
        let (_permit, request) = self.read(request, Right::Read)?;
        queries::explain_route(&self.node, request).await.map(Response::new)
    }

    async fn list_events(
        &self,
        request: Request<api::ListEventsRequest>,
    ) -> Answer<api::ListEventsResponse> {
        let (_permit, request) = self.read(request, Right::Read)?;
        queries::events(&self.node, request).await.map(Response::new)
    }

    async fn export(&self, request: Request<api::ExportRequest>) -> Answer<api::ExportResponse> {
        let (_permit, _) = self.read(request, Right::Read)?;
        queries::export(&self.node).await.map(Response::new)
    }

    async fn list_tokens(
        &self,
        request: Request<api::ListTokensRequest>,
    ) -> Answer<api::ListTokensResponse> {
        let (_permit, _) = self.read(request, Right::Administer)?;
        Ok(Response::new(queries::tokens(&self.node).await))
    }

    async fn apply(&self, request: Request<api::ApplyRequest>) -> Answer<api::ApplyResponse> {
        let (caller, request) = authorize(request, Right::Administer)?;
        let _permit = self.changes.enter()?;
        let _look = request.dry_run.then(|| self.looks.enter()).transpose()?;
        change::apply(&self.node, &caller, request).await.map(Response::new)
    }

    async fn detach(&self, request: Request<api::DetachRequest>) -> Answer<api::DetachResponse> {
        let (caller, request) = authorize(request, Right::Administer)?;
        let _permit = self.changes.enter()?;
        let _look = request.dry_run.then(|| self.looks.enter()).transpose()?;
        detach::detach(&self.node, &caller, request).await.map(Response::new)
    }

    async fn list_edges(
        &self,
        request: Request<api::ListEdgesRequest>,
    ) -> Answer<api::ListEdgesResponse> {
        let (_permit, request) = self.read(request, Right::Read)?;
        let api::ListEdgesRequest { route, pair, application, edge } = &request;
        check_given_names([
            ("route", route),
            ("pair", pair),
            ("application", application),
            ("edge", edge),
        ])?;
        let _place = self.edge_lists.enter()?;
        let (edges, quorum) = (self.node.edges(&request).await, self.node.consensus.has_quorum());
        Ok(Response::new(api::ListEdgesResponse { edges, quorum }))
    }

    async fn reset(&self, request: Request<api::ResetRequest>) -> Answer<api::ResetResponse> {
        let (caller, mut request) = authorize(request, Right::Operate)?;
        let api::ResetRequest { route, application, edge, .. } = &request;
        check_given_names([("route", route), ("application", application), ("edge", edge)])?;
        let outcome = self
            .commit(caller, request.options.take(), Command::Reset(from_wire(request)?))
            .await?;
        Ok(Response::new(api::ResetResponse { outcome }))
    }

    async fn check(&self, request: Request<api::CheckRequest>) -> Answer<api::CheckResponse> {
        let ((_, request), _permit) = (authorize(request, Right::Read)?, self.looks.enter()?);
        inspect::check(&self.node, request).await.map(Response::new)
    }

    async fn get_balance(
        &self,
        request: Request<api::GetBalanceRequest>,
    ) -> Answer<api::GetBalanceResponse> {
        let ((_, request), _permit) = (authorize(request, Right::Read)?, self.looks.enter()?);
        inspect::balance(&self.node, request.cluster).await.map(Response::new)
    }

    async fn rebalance(
        &self,
        request: Request<api::RebalanceRequest>,
    ) -> Answer<api::RebalanceResponse> {
        let (caller, request) = authorize(request, Right::Operate)?;
        check_name("cluster", &request.cluster)?;
        inspect::check_has_key(&self.node)?;
        let cluster = ClusterName::from(request.cluster);
        let outcome =
            self.commit(caller, request.options, Command::Rebalance(cluster.clone())).await?;
        let asked = ask(self.node.accesses_of(&cluster), async |api| api.rebalance().await).await;
        asked.map_err(|trouble| inspect::broker_trouble(&cluster, &trouble))?;
        Ok(Response::new(api::RebalanceResponse { outcome }))
    }

    async fn set_route(
        &self,
        request: Request<api::SetRouteRequest>,
    ) -> Answer<api::SetRouteResponse> {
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
    ) -> Answer<api::DeleteRouteResponse> {
        let (caller, request) = authorize(request, Right::Administer)?;
        check_name("route", &request.route)?;
        let outcome = self
            .commit(caller, request.options, Command::DeleteRoute(request.route.into()))
            .await?;
        Ok(Response::new(api::DeleteRouteResponse { outcome }))
    }

    async fn switch(&self, request: Request<api::SwitchRequest>) -> Answer<api::SwitchResponse> {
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
    ) -> Answer<api::SetMaintenanceResponse> {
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
    ) -> Answer<api::SetFreezeResponse> {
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
    ) -> Answer<api::StartDrillResponse> {
        let (caller, request) = authorize(request, Right::Operate)?;
        check_name("pair", &request.pair)?;
        let terms: DrillTerms = from_wire(request.terms.unwrap_or_default())?;
        terms.check().map_err(refuse)?;
        let step = DrillStep::Start { terms, force: request.force };
        let command = Command::Drill(DrillOrder { pair: request.pair.into(), step });
        let outcome = self.commit(caller, request.options, command).await?;
        Ok(Response::new(api::StartDrillResponse { outcome }))
    }

    async fn abort_drill(
        &self,
        request: Request<api::AbortDrillRequest>,
    ) -> Answer<api::AbortDrillResponse> {
        let (caller, request) = authorize(request, Right::Operate)?;
        check_name("pair", &request.pair)?;
        let order = DrillOrder { pair: request.pair.into(), step: DrillStep::Abort };
        let outcome = self.commit(caller, request.options, Command::Drill(order)).await?;
        Ok(Response::new(api::AbortDrillResponse { outcome }))
    }

    async fn create_token(
        &self,
        request: Request<api::CreateTokenRequest>,
    ) -> Answer<api::CreateTokenResponse> {
        let (caller, request) = authorize(request, Right::Administer)?;
        check_name("name", &request.name)?;
        let hash = request
            .secret_sha256
            .try_into()
            .map_err(|_| invalid("secret_sha256", "must have 32 bytes"))?;
        let (role, applications): (Role, _) = (from_wire(request.role)?, request.applications);
        check_count("applications", applications.len(), limits::TOKEN_APPLICATIONS)?;
        applications.iter().try_for_each(|name| check_name("applications", name))?;
        if applications.is_empty() == (role == Role::Requester) {
            return Err(invalid(
                "applications",
                "a requester's token names some, and no other does",
            ));
        }
        let spec = TokenSpec {
            name: request.name.into(),
            role,
            hash,
            applications: from_wire(applications)?,
        };
        let outcome = self.commit(caller, request.options, Command::CreateToken(spec)).await?;
        Ok(Response::new(api::CreateTokenResponse { outcome }))
    }

    async fn revoke_token(
        &self,
        request: Request<api::RevokeTokenRequest>,
    ) -> Answer<api::RevokeTokenResponse> {
        let (caller, request) = authorize(request, Right::Administer)?;
        check_name("name", &request.name)?;
        let outcome =
            self.commit(caller, request.options, Command::RevokeToken(request.name.into())).await?;
        Ok(Response::new(api::RevokeTokenResponse { outcome }))
    }

    async fn change_node(
        &self,
        request: Request<api::ChangeNodeRequest>,
    ) -> Answer<api::ChangeNodeResponse> {
        let (caller, request) = authorize(request, Right::Administer)?;
        let _permit = self.changes.enter()?;
        Ok(Response::new(api::ChangeNodeResponse {
            outcome: Some(life_cycle::change_node(&self.node, &caller, request).await?),
        }))
    }

    async fn backup(&self, request: Request<api::BackupRequest>) -> Answer<api::BackupResponse> {
        let (_permit, _) = self.read(request, Right::Administer)?;
        life_cycle::backup(&self.node).await.map(Response::new)
    }

    async fn restore(&self, request: Request<api::RestoreRequest>) -> Answer<api::RestoreResponse> {
        let (caller, request) = authorize(request, Right::Administer)?;
        let _permit = self.changes.enter()?;
        life_cycle::restore(&self.node, &caller, request).await.map(Response::new)
    }

    async fn plan_restore(
        &self,
        request: Request<api::PlanRestoreRequest>,
    ) -> Answer<api::PlanRestoreResponse> {
        let (caller, request) = authorize(request, Right::Administer)?;
        let _permit = self.reads.enter()?;
        life_cycle::plan_restore(&self.node, &caller, request).await.map(Response::new)
    }

    async fn recover(&self, request: Request<api::RecoverRequest>) -> Answer<api::RecoverResponse> {
        let (caller, request) = authorize(request, Right::Administer)?;
        let _permit = self.changes.enter()?;
        life_cycle::recover(&self.node, &caller, request).await.map(Response::new)
    }
}
