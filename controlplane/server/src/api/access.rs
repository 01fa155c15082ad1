//! `tandem.v1.Access`: applications, their requests for topics, their keys and their limits.

use std::time::Duration;

use tandem_core::apps::{AccessSpec, AppCommand};
use tandem_core::base::{check_text, limits};
use tandem_core::state::Command;
use tandem_core::tokens::Right;
use tandem_proto::v1::{self as api, access_server};
use tandem_wire::Wire;
use tonic::{Request, Response, Status};

use super::auth::{authorize, check_covered};
use super::service::{ApiResult, ApiService, from_wire};
use super::validate::{check_given_names, check_name, invalid, refuse};
use super::{approval, guide, inspect, keys, usage};
use crate::node::tickets;

#[tonic::async_trait]
impl access_server::Access for ApiService {
    async fn create_application(
        &self,
        request: Request<api::CreateApplicationRequest>,
    ) -> ApiResult<api::CreateApplicationResponse> {
        let (caller, request) = authorize(request, Right::Request)?;
        let name = check_covered(&caller, request.name)?;
        check_text(&request.owner, limits::NAME_BYTES).map_err(|why| invalid("owner", why))?;
        let owner = if request.owner.is_empty() { caller.name.to_string() } else { request.owner };
        let outcome = self
            .commit(caller, request.options, Command::Apps(AppCommand::Create(name, owner)))
            .await?;
        Ok(Response::new(api::CreateApplicationResponse { outcome }))
    }

    async fn delete_application(
        &self,
        request: Request<api::DeleteApplicationRequest>,
    ) -> ApiResult<api::DeleteApplicationResponse> {
        let (caller, request) = authorize(request, Right::Operate)?;
        let command = AppCommand::Delete(check_covered(&caller, request.name)?);
        let outcome = self.commit(caller, request.options, Command::Apps(command)).await?;
        Ok(Response::new(api::DeleteApplicationResponse { outcome }))
    }

    async fn list_applications(
        &self,
        request: Request<api::ListApplicationsRequest>,
    ) -> ApiResult<api::ListApplicationsResponse> {
        let ((caller, _), _permit) = (authorize(request, Right::Review)?, self.reads.enter()?);
        let quorum = self.node.consensus.catch_up().await;
        let state = self.node.store.state();
        let seen = state.apps().applications().iter().filter(|(name, _)| caller.covers(name));
        let applications = seen.map(|(name, application)| {
            let granted = application.grants.iter().filter(|(_, grant)| grant.has_rights());
            api::Application {
                name: name.to_string(),
                owner: application.owner.clone(),
                created: Some(application.created.to_wire()),
                topics: granted.map(|(topic, _)| topic.to_string()).collect(),
            }
        });
        Ok(Response::new(api::ListApplicationsResponse {
            applications: applications.collect(),
            quorum,
        }))
    }

    async fn request_access(
        &self,
        request: Request<api::RequestAccessRequest>,
    ) -> ApiResult<api::RequestAccessResponse> {
        let (caller, request) = authorize(request, Right::Request)?;
        let spec: AccessSpec =
            from_wire(request.wish.ok_or_else(|| invalid("wish", "is missing"))?)?;
        spec.check().map_err(refuse)?;
        if !spec.applications().into_iter().any(|name| caller.covers(name)) {
            let message = format!("token {} covers none of those applications", caller.name);
            return Err(Status::permission_denied(message));
        }
        let outcome = self
            .commit(caller, request.options, Command::Apps(AppCommand::RequestAccess(spec)))
            .await?;
        let revision = outcome.as_ref().map(|outcome| outcome.revision);
        let state = self.node.store.state();
        let found =
            state.apps().requests().iter().rfind(|(_, made)| Some(made.revision) == revision);
        let (id, _) = found.ok_or_else(|| {
            Status::unavailable("the request was made, but this node has not seen it yet")
        })?;
        Ok(Response::new(api::RequestAccessResponse { outcome, id: *id }))
    }

    async fn list_requests(
        &self,
        request: Request<api::ListRequestsRequest>,
    ) -> ApiResult<api::ListRequestsResponse> {
        let ((caller, asked), _permit) = (authorize(request, Right::Review)?, self.reads.enter()?);
        let quorum = self.node.consensus.catch_up().await;
        let state = self.node.store.state();
        let seen = state.apps().requests().iter().filter(|(_, request)| {
            (!asked.pending || request.decision.is_none())
                && request.spec.applications().into_iter().any(|name| caller.covers(name))
        });
        let requests = seen.map(|(id, request)| api::AccessRequest {
            id: *id,
            wish: Some(request.spec.to_wire()),
            asked: Some(request.asked.to_wire()),
            notified: request.notified,
            decision: request.decision.to_wire(),
            total_rate: match request.decision {
                None if caller.role.has(Right::Read) => {
                    approval::promised_rate(&state, &request.spec.topic)
                        + if request.spec.producers.is_empty() { 0 } else { request.spec.rate }
                }
                _ => 0,
            },
        });
        Ok(Response::new(api::ListRequestsResponse { requests: requests.collect(), quorum }))
    }

    async fn approve(
        &self,
        request: Request<api::ApproveRequest>,
    ) -> ApiResult<api::ApproveResponse> {
        let ((caller, request), _permit) =
            (authorize(request, Right::Operate)?, self.slow_changes.enter()?);
        approval::approve(&self.node, &caller, request).await.map(Response::new)
    }

    async fn plan_approval(
        &self,
        request: Request<api::PlanApprovalRequest>,
    ) -> ApiResult<api::PlanApprovalResponse> {
        let ((_, request), _permit) =
            (authorize(request, Right::Operate)?, self.broker_reads.enter()?);
        approval::plan(&self.node, request.id).await.map(Response::new)
    }

    async fn reject(&self, request: Request<api::RejectRequest>) -> ApiResult<api::RejectResponse> {
        let ((caller, request), _permit) =
            (authorize(request, Right::Operate)?, self.changes.enter()?);
        let outcome = Some(approval::reject(&self.node, &caller, request).await?);
        Ok(Response::new(api::RejectResponse { outcome }))
    }

    async fn withdraw(
        &self,
        request: Request<api::WithdrawRequest>,
    ) -> ApiResult<api::WithdrawResponse> {
        let (caller, request) = authorize(request, Right::Operate)?;
        check_name("topic", &request.topic)?;
        let command = AppCommand::Withdraw(
            check_covered(&caller, request.application)?,
            request.topic.into(),
        );
        let outcome = self.commit(caller, request.options, Command::Apps(command)).await?;
        Ok(Response::new(api::WithdrawResponse { outcome }))
    }

    async fn set_webhook(
        &self,
        request: Request<api::SetWebhookRequest>,
    ) -> ApiResult<api::SetWebhookResponse> {
        let (caller, request) = authorize(request, Right::Administer)?;
        let seal = inspect::seal_key(&self.node)?;
        let webhook = (!request.url.is_empty())
            .then(|| tickets::webhook(&seal, &request.url, &request.secret));
        let command = AppCommand::SetWebhook(webhook.transpose().map_err(refuse)?);
        let outcome = self.commit(caller, request.options, Command::Apps(command)).await?;
        Ok(Response::new(api::SetWebhookResponse { outcome }))
    }

    async fn issue_key(
        &self,
        request: Request<api::IssueKeyRequest>,
    ) -> ApiResult<api::IssueKeyResponse> {
        let ((caller, request), _permit) =
            (authorize(request, Right::Request)?, self.slow_changes.enter()?);
        if request.overlap_ms.map(Duration::from_millis) > Some(limits::OVERLAP) {
            return Err(invalid("overlap", "the limit is 90 days"));
        }
        keys::issue(&self.node, &caller, request).await.map(Response::new)
    }

    async fn revoke_key(
        &self,
        request: Request<api::RevokeKeyRequest>,
    ) -> ApiResult<api::RevokeKeyResponse> {
        let ((caller, request), _permit) =
            (authorize(request, Right::Request)?, self.changes.enter()?);
        keys::revoke(&self.node, &caller, request).await.map(Response::new)
    }

    async fn list_keys(
        &self,
        request: Request<api::ListKeysRequest>,
    ) -> ApiResult<api::ListKeysResponse> {
        let ((caller, request), _permit) =
            (authorize(request, Right::Review)?, self.reads.enter()?);
        check_given_names([("application", &request.application), ("topic", &request.topic)])?;
        Ok(Response::new(keys::list(&self.node, &caller, &request).await))
    }

    async fn describe_access(
        &self,
        request: Request<api::DescribeAccessRequest>,
    ) -> ApiResult<api::DescribeAccessResponse> {
        let ((caller, request), _permit) =
            (authorize(request, Right::Review)?, self.edge_lists.enter()?);
        guide::describe(&self.node, &caller, request).await.map(Response::new)
    }

    async fn set_limit(
        &self,
        request: Request<api::SetLimitRequest>,
    ) -> ApiResult<api::SetLimitResponse> {
        let (caller, mut request) = authorize(request, Right::Operate)?;
        check_name("application", &request.application)?;
        check_given_names([("topic", &request.topic)])?;
        if request.rate.is_some_and(|rate| !(1..=limits::RATE).contains(&rate)) {
            let message = format!(
                "must be from 1 to {}; to stop all publishing, use `tandem limit stop`",
                limits::RATE
            );
            return Err(invalid("rate", message));
        }
        let outcome = self
            .commit(
                caller,
                request.options.take(),
                Command::Apps(tandem_wire::limit_command(request)),
            )
            .await?;
        Ok(Response::new(api::SetLimitResponse { outcome }))
    }

    async fn get_usage(
        &self,
        request: Request<api::GetUsageRequest>,
    ) -> ApiResult<api::GetUsageResponse> {
        let ((caller, request), _permit) =
            (authorize(request, Right::Review)?, self.reads.enter()?);
        check_given_names([("application", &request.application), ("topic", &request.topic)])?;
        check_text(&request.search, limits::TEXT_BYTES).map_err(|why| invalid("search", why))?;
        Ok(Response::new(usage::usage(&self.node, &caller, &request).await))
    }
}
