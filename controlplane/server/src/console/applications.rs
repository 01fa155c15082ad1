//! The list of applications, the page of one with its keys, and how it connects to a topic.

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
#[template(path = "applications.html")]
struct Applications {
    q: String,
    page: Page<api::Application>,
    may_request: bool,
}

async fn all(session: &Session) -> Result<Vec<api::Application>, ErrorPage> {
    let answer = session.console.service.list_applications(session.call(Default::default())).await;
    Ok(session.message_of(answer)?.applications)
}

pub(super) async fn list(session: Session, uri: Uri, Query(query): Query<ListQuery>) -> PageResult {
    let (mut applications, search) = (all(&session).await?, query.search());
    applications.retain(|it| {
        search.finds([&it.name, &it.owner].into_iter().chain(&it.topics).map(String::as_str))
    });
    let (page, may_request) = (Page::of(applications, &uri), session.may(Right::Request));
    Ok(session.show("Applications", &Applications { q: query.q, page, may_request }))
}

#[derive(Deserialize)]
pub(super) struct GrantQuery {
    name: String,
    #[serde(default)]
    topic: String,
}

#[derive(Template)]
#[template(path = "application.html")]
struct Application {
    it: api::Application,
    page: Page<(api::GrantUsage, Option<api::Key>)>,
    /// How many of its topics it publishes to, and on how many of those it is stopped.
    producing: usize,
    stopped: usize,
    keys_in_force: usize,
    may_issue: bool,
    may_operate: bool,
}

pub(super) async fn one(
    session: Session,
    uri: Uri,
    Query(GrantQuery { name, .. }): Query<GrantQuery>,
) -> PageResult {
    let it = all(&session).await?.into_iter().find(|it| it.name == name);
    let it = it.ok_or_else(|| session.fail(&Status::not_found("there is no such application")))?;
    let service = &session.console.service;
    let (usage, keys) = tokio::join!(
        service.get_usage(
            session.call(api::GetUsageRequest { application: name.clone(), ..Default::default() })
        ),
        service.list_keys(
            session.call(api::ListKeysRequest { application: name.clone(), ..Default::default() })
        )
    );
    let (grants, keys) = (session.message_of(usage)?.grants, session.message_of(keys)?.keys);
    let page = Application {
        it,
        producing: grants.iter().filter(|it| it.produces).count(),
        stopped: grants.iter().filter(|it| it.limit.is_some_and(|it| it.stopped)).count(),
        keys_in_force: keys.iter().filter(|it| it.secrets > 0).count(),
        page: Page::of(grants, &uri).map(|grant| {
            let key = keys.iter().find(|it| it.topic == grant.topic).cloned();
            (grant, key)
        }),
        may_issue: session.may(Right::Request),
        may_operate: session.may(Right::Operate),
    };
    Ok(session.show(&format!("Application {name}"), &page))
}

#[derive(Template)]
#[template(path = "connect.html")]
struct Connect {
    application: String,
    guide: api::DescribeAccessResponse,
}

pub(super) async fn connect(
    session: Session,
    Query(GrantQuery { name, topic }): Query<GrantQuery>,
) -> PageResult {
    let title = format!("Connecting {name} to {topic}");
    let request = api::DescribeAccessRequest { application: name.clone(), topic };
    let guide =
        session.message_of(session.console.service.describe_access(session.call(request)).await)?;
    Ok(session.show(&title, &Connect { application: name, guide }))
}
