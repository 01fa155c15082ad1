//! `tandem.v1.Access`: checks each caller and request, and hands it on.

use std::time::Duration;

use tandem_core::access::Right;
use tandem_core::apps::{AppOrder, Wish};
use tandem_core::command::Command;
use tandem_core::limits;
use tandem_core::names::check_text;
use tandem_proto::v1::{self as api, access_server};
use tandem_wire::Wire;
use tonic::{Request, Response, Status};

use super::auth::{authorize, covered};
use super::desk::{Answer, Desk, from_wire};
use super::{approval, check_given_names, check_name, inspect, invalid, keys, refuse, usage};
use crate::tickets;

#[tonic::async_trait]
impl access_server::Access for Desk {
    async fn create_application(
        &self,
        request: Request<api::CreateApplicationRequest>,
    ) -> Answer<api::CreateApplicationResponse> {
        let (caller, request) = authorize(request, Right::Request)?;
        let name = covered(&caller, request.name)?;
        check_text(&request.owner, limits::NAME_BYTES).map_err(|why| invalid("owner", why))?;
        let owner = if request.owner.is_empty() { caller.name.to_string() } else { request.owner };
        let outcome = self
            .commit(caller, request.options, Command::Apps(AppOrder::Create(name, owner)))
            .await?;
        Ok(Response::new(api::CreateApplicationResponse { outcome }))
    }

    async fn delete_application(
        &self,
        request: Request<api::DeleteApplicationRequest>,
    ) -> Answer<api::DeleteApplicationResponse> {
        let (caller, request) = authorize(request, Right::Operate)?;
        let order = AppOrder::Delete(covered(&caller, request.name)?);
        let outcome = self.commit(caller, request.options, Command::Apps(order)).await?;
        Ok(Response::new(api::DeleteApplicationResponse { outcome }))
    }

    async fn list_applications(
        &self,
        request: Request<api::ListApplicationsRequest>,
    ) -> Answer<api::ListApplicationsResponse> {
        let ((caller, _), _permit) = (authorize(request, Right::Review)?, self.reads.enter()?);
        let quorum = self.node.consensus.catch_up().await;
        let state = self.node.store.state();
        let seen = state.apps.applications.iter().filter(|(name, _)| caller.covers(name));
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
    ) -> Answer<api::RequestAccessResponse> {
        let (caller, request) = authorize(request, Right::Request)?;
        let wish: Wish = from_wire(request.wish.ok_or_else(|| invalid("wish", "is missing"))?)?;
        wish.check().map_err(refuse)?;
        if !wish.applications().into_iter().any(|name| caller.covers(name)) {
            let message = format!("token {} covers none of those applications", caller.name);
            return Err(Status::permission_denied(message));
        }
        let outcome =
            self.commit(caller, request.options, Command::Apps(AppOrder::Ask(wish))).await?;
        let revision = outcome.as_ref().map(|outcome| outcome.revision);
        let state = self.node.store.state();
        let found = state.apps.requests.iter().rfind(|(_, made)| Some(made.revision) == revision);
        let (id, _) = found.ok_or_else(|| {
            Status::unavailable("the request was made, but this node has not seen it yet")
        })?;
        Ok(Response::new(api::RequestAccessResponse { outcome, id: *id }))
    }

    async fn list_requests(
        &self,
        request: Request<api::ListRequestsRequest>,
    ) -> Answer<api::ListRequestsResponse> {
        let ((caller, asked), _permit) = (authorize(request, Right::Review)?, self.reads.enter()?);
        let quorum = self.node.consensus.catch_up().await;
        let state = self.node.store.state();
        let seen = state.apps.requests.iter().filter(|(_, request)| {
            (!asked.pending || request.decision.is_none())
                && request.wish.applications().into_iter().any(|name| caller.covers(name))
        });
        let requests = seen.map(|(id, request)| api::AccessRequest {
            id: *id,
            wish: Some(request.wish.to_wire()),
            asked: Some(request.asked.to_wire()),
            notified: request.notified,
            decision: request.decision.to_wire(),
        });
        Ok(Response::new(api::ListRequestsResponse { requests: requests.collect(), quorum }))
    }

    async fn approve(&self, request: Request<api::ApproveRequest>) -> Answer<api::ApproveResponse> {
        let ((caller, request), _permit) =
            (authorize(request, Right::Operate)?, self.errands.enter()?);
        approval::approve(&self.node, &caller, request).await.map(Response::new)
    }

    async fn reject(&self, request: Request<api::RejectRequest>) -> Answer<api::RejectResponse> {
        let ((caller, request), _permit) =
            (authorize(request, Right::Operate)?, self.changes.enter()?);
        let outcome = Some(approval::reject(&self.node, &caller, request).await?);
        Ok(Response::new(api::RejectResponse { outcome }))
    }

    async fn withdraw(
        &self,
        request: Request<api::WithdrawRequest>,
    ) -> Answer<api::WithdrawResponse> {
        let (caller, request) = authorize(request, Right::Operate)?;
        check_name("topic", &request.topic)?;
        let order =
            AppOrder::Withdraw(covered(&caller, request.application)?, request.topic.into());
        let outcome = self.commit(caller, request.options, Command::Apps(order)).await?;
        Ok(Response::new(api::WithdrawResponse { outcome }))
    }

    async fn set_webhook(
        &self,
        request: Request<api::SetWebhookRequest>,
    ) -> Answer<api::SetWebhookResponse> {
        let (caller, request) = authorize(request, Right::Administer)?;
        let seal = inspect::seal_key(&self.node)?;
        let webhook = (!request.url.is_empty())
            .then(|| tickets::webhook(seal, &request.url, &request.secret));
        let order = AppOrder::SetWebhook(webhook.transpose().map_err(refuse)?);
        let outcome = self.commit(caller, request.options, Command::Apps(order)).await?;
        Ok(Response::new(api::SetWebhookResponse { outcome }))
    }

    async fn issue_key(
        &self,
        request: Request<api::IssueKeyRequest>,
    ) -> Answer<api::IssueKeyResponse> {
        let ((caller, request), _permit) =
            (authorize(request, Right::Request)?, self.errands.enter()?);
        if request.overlap_ms.map(Duration::from_millis) > Some(limits::OVERLAP) {
            return Err(invalid("overlap", "the limit is 90 days"));
        }
        keys::issue(&self.node, &caller, request).await.map(Response::new)
    }

    async fn revoke_key(
        &self,
        request: Request<api::RevokeKeyRequest>,
    ) -> Answer<api::RevokeKeyResponse> {
        let ((caller, request), _permit) =
            (authorize(request, Right::Request)?, self.changes.enter()?);
        keys::revoke(&self.node, &caller, request).await.map(Response::new)
    }

    async fn list_keys(
        &self,
        request: Request<api::ListKeysRequest>,
    ) -> Answer<api::ListKeysResponse> {
        let ((caller, request), _permit) =
            (authorize(request, Right::Review)?, self.reads.enter()?);
        check_given_names([("application", &request.application), ("topic", &request.topic)])?;
        Ok(Response::new(keys::list(&self.node, &caller, &request).await))
    }

    async fn set_limit(
        &self,
        request: Request<api::SetLimitRequest>,
    ) -> Answer<api::SetLimitResponse> {
        let (caller, mut request) = authorize(request, Right::Operate)?;
        check_name("application", &request.application)?;
        check_given_names([("topic", &request.topic)])?;
        if request.rate.is_some_and(|rate| !(1..=limits::RATE).contains(&rate)) {
            let message =
                format!("must be from 1 to {}; `tandem limit stop` stops all", limits::RATE);
            return Err(invalid("rate", message));
        }
        let outcome = self
            .commit(
                caller,
                request.options.take(),
                Command::Apps(tandem_wire::limit_order(request)),
            )
            .await?;
        Ok(Response::new(api::SetLimitResponse { outcome }))
    }

    async fn get_usage(
        &self,
        request: Request<api::GetUsageRequest>,
    ) -> Answer<api::GetUsageResponse> {
        let ((caller, request), _permit) =
            (authorize(request, Right::Review)?, self.reads.enter()?);
        check_given_names([("application", &request.application), ("topic", &request.topic)])?;
        Ok(Response::new(usage::usage(&self.node, &caller, &request).await))
    }
}
