//! The pages for applications' access: the requests, the review of one, and who uses each topic.

use askama::Template;
use axum::extract::Query;
use axum::http::Uri;
use serde::Deserialize;
use tandem_core::tokens::Right;
use tandem_proto::v1 as api;
use tandem_proto::v1::access_server::Access;
use tonic::Status;

use super::display;
use super::paging::{ListQuery, Page};
use super::render::{ErrorPage, PageResult};
use super::session::Session;

#[derive(Template)]
#[template(path = "access.html")]
struct Requests {
    q: String,
    page: Page<api::AccessRequest>,
    may_request: bool,
    may_decide: bool,
}

async fn all_requests(session: &Session) -> Result<Vec<api::AccessRequest>, ErrorPage> {
    let answer = session.console.service.list_requests(session.call(Default::default())).await;
    Ok(session.message_of(answer)?.requests)
}

pub(super) async fn requests(
    session: Session,
    uri: Uri,
    Query(query): Query<ListQuery>,
) -> PageResult {
    let (mut requests, search) = (all_requests(&session).await?, query.search());
    requests.retain(|request| {
        let names = request.wish.iter().flat_map(|it| {
            [&it.topic].into_iter().chain(&it.producers).chain(&it.consumers).chain(&it.queues)
        });
        search.finds(names.map(String::as_str))
    });
    // Pending requests come first, oldest first. Decided ones follow, newest first.
    requests.sort_by_key(|it| if it.decision.is_none() { it.id } else { u64::MAX - it.id });
    let (may_request, may_decide) = (session.may(Right::Request), session.may(Right::Operate));
    Ok(session.show(
        "Access",
        &Requests { q: query.q, page: Page::of(requests, &uri), may_request, may_decide },
    ))
}

#[derive(Template)]
#[template(path = "request.html")]
struct Review {
    request: api::AccessRequest,
    plan: api::PlanApprovalResponse,
}

#[derive(Deserialize)]
pub(super) struct RequestQuery {
    id: u64,
}

/// Shows what an approval would do. Only this page has the button for it.
pub(super) async fn review(
    session: Session,
    Query(RequestQuery { id }): Query<RequestQuery>,
) -> PageResult {
    let plan =
        session.console.service.plan_approval(session.call(api::PlanApprovalRequest { id })).await;
    let plan = session.message_of(plan)?;
    let request = all_requests(&session).await?.into_iter().find(|it| it.id == id);
    let request =
        request.ok_or_else(|| session.fail(&Status::not_found("there is no such request")))?;
    Ok(session.show(&format!("Request {id}"), &Review { request, plan }))
}

#[derive(Template)]
#[template(path = "topics.html")]
struct Topics {
    q: String,
    page: Page<api::GrantUsage>,
    is_cut: bool,
    may_limit: bool,
}

pub(super) async fn topics(
    session: Session,
    uri: Uri,
    Query(ListQuery { q }): Query<ListQuery>,
) -> PageResult {
    let request = api::GetUsageRequest { search: q.clone(), ..Default::default() };
    let answer =
        session.message_of(session.console.service.get_usage(session.call(request)).await)?;
    let (page, may_limit) = (Page::of(answer.grants, &uri), session.may(Right::Operate));
    Ok(session.show("Topics", &Topics { q, page, is_cut: answer.truncated, may_limit }))
}
