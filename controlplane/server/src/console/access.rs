//! The pages for applications' access: requests, decisions, keys, limits, and who uses each topic.

use askama::Template;
use axum::Form;
use axum::extract::Query;
use serde::Deserialize;
use tandem_core::tokens::Right;
use tandem_proto::v1 as api;
use tandem_proto::v1::access_server::Access;
use tonic::Status;

use super::display;
use super::render::{ErrorPage, PAGE_ROWS, PageResult, ResultPage};
use super::session::Session;

/// How long the old secret of a rotated key keeps working.
const OVERLAP_MS: u64 = 3_600_000;

#[derive(Template)]
#[template(path = "access.html")]
struct Requests {
    requests: Vec<api::AccessRequest>,
    next: Option<usize>,
    may_request: bool,
    may_decide: bool,
}

pub(super) async fn requests(
    session: Session,
    Query(TopicSearch { page, .. }): Query<TopicSearch>,
) -> PageResult {
    let mut requests = session
        .message_of(session.console.service.list_requests(session.call(Default::default())).await)?
        .requests;
    // Pending requests come first, oldest first. Decided ones follow, newest first.
    requests.sort_by_key(|request| {
        if request.decision.is_none() { request.id } else { u64::MAX - request.id }
    });
    let mut rest = requests.into_iter().skip(page.saturating_mul(PAGE_ROWS));
    let (requests, next) = (rest.by_ref().take(PAGE_ROWS).collect(), rest.next().map(|_| page + 1));
    Ok(session.show(
        "Access",
        &Requests {
            requests,
            next,
            may_request: session.may(Right::Request),
            may_decide: session.may(Right::Operate),
        },
    ))
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct TopicSearch {
    topic: String,
    application: String,
    page: usize,
}

#[derive(Template)]
#[template(path = "topics.html")]
struct Topics {
    search: TopicSearch,
    grants: Vec<api::GrantUsage>,
    has_more: bool,
    is_cut: bool,
    may_issue: bool,
    may_limit: bool,
}

pub(super) async fn topics(session: Session, Query(search): Query<TopicSearch>) -> PageResult {
    let [topic, application] =
        [&search.topic, &search.application].map(|name| name.trim().to_owned());
    let answer = session.message_of(
        session
            .console
            .service
            .get_usage(session.call(api::GetUsageRequest {
                topic,
                application,
                ..Default::default()
            }))
            .await,
    )?;
    let mut rest = answer.grants.into_iter().skip(search.page.saturating_mul(PAGE_ROWS));
    let grants = rest.by_ref().take(PAGE_ROWS).collect();
    let page = Topics {
        search,
        grants,
        has_more: rest.next().is_some(),
        is_cut: answer.truncated,
        may_issue: session.may(Right::Request),
        may_limit: session.may(Right::Operate),
    };
    Ok(session.show("Topics", &page))
}

/// The fields of all the forms on these pages. `verb` says which form was sent.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct AccessForm {
    verb: String,
    id: u64,
    application: String,
    topic: String,
    queues: String,
    producers: String,
    consumers: String,
    pair: String,
    rate: String,
    warn_only: bool,
    reason: String,
    request_id: String,
}

impl AccessForm {
    fn rate(&self, session: &Session) -> Result<Option<u64>, ErrorPage> {
        let rate =
            Some(self.rate.trim()).filter(|rate| !rate.is_empty()).map(str::parse).transpose();
        rate.map_err(|_| session.fail(&Status::invalid_argument("rate: must be a whole number")))
    }

    fn spec(&self, rate: u64) -> api::Wish {
        let list = |text: &str| {
            text.split(',')
                .map(str::trim)
                .filter(|one| !one.is_empty())
                .map(str::to_owned)
                .collect()
        };
        let pair = tandem_wire::optional_name(self.pair.trim().to_owned());
        api::Wish {
            topic: self.topic.trim().to_owned(),
            pair,
            queues: list(&self.queues),
            producers: list(&self.producers),
            consumers: list(&self.consumers),
            rate,
            ..Default::default()
        }
    }
}

impl ResultPage {
    fn pending(&mut self, places: &[String]) {
        self.lines.extend(places.iter().map(|place| format!("It is pending on {place}.")));
    }

    fn issued(&mut self, key: api::IssueKeyResponse) -> Option<api::Outcome> {
        self.pending(&key.pending_clusters);
        // A browser sends the form again when the page is reloaded, and somebody else may be using it by
        // then.
        if key.outcome.as_ref().is_some_and(|outcome| outcome.repeated) {
            self.lines
                .push("A secret is shown only once. If you did not save it, rotate the key to get a new one.".into());
            return key.outcome;
        }
        self.secrets = vec![
            ("Topic key, the user name", key.topic_key),
            ("Secret key, the password", key.secret_key),
            ("Vhost", key.vhost),
        ];
        key.outcome
    }

    fn revoked(&mut self, answer: api::RevokeKeyResponse) -> Option<api::Outcome> {
        let key = answer.key.unwrap_or_default();
        self.pending(&[key.pending_clusters, key.pending_edges].concat());
        answer.outcome
    }
}

pub(super) async fn submit(session: Session, Form(form): Form<AccessForm>) -> PageResult {
    let (service, rate, mut result) =
        (&session.console.service, form.rate(&session)?, ResultPage::default());
    let spec = Some(form.spec(rate.unwrap_or_default()));
    let AccessForm { verb, id, application, topic, warn_only, .. } = form;
    let options = Some(api::ChangeOptions {
        request_id: form.request_id,
        if_revision: None,
        note: form.reason,
    });
    macro_rules! call {
        ($method:ident, $request:expr) => {
            session.message_of(service.$method(session.call($request)).await)?
        };
    }
    let outcome =
        match verb.as_str() {
            "create" => {
                call!(
                    create_application,
                    api::CreateApplicationRequest {
                        options,
                        name: application.trim().to_owned(),
                        owner: String::new()
                    }
                )
                .outcome
            }
            "request" => {
                call!(request_access, api::RequestAccessRequest { options, wish: spec }).outcome
            }
            "reject" => call!(reject, api::RejectRequest { options, id }).outcome,
            "approve" => {
                let answer = call!(approve, api::ApproveRequest { options, id });
                result.lines.extend((!answer.waiting_for.is_empty()).then(|| {
                    format!("It cannot be used yet: it waits for {}.", answer.waiting_for)
                }));
                answer.outcome
            }
            "issue" | "rotate" => {
                let overlap_ms = (verb == "rotate").then_some(OVERLAP_MS);
                let request = api::IssueKeyRequest { options, application, topic, overlap_ms };
                result.issued(call!(issue_key, request))
            }
            "revoke" => {
                let request = api::RevokeKeyRequest { options, application, topic };
                result.revoked(call!(revoke_key, request))
            }
            "limit" | "stop" | "start" => {
                let stop = (verb != "limit").then_some(verb == "stop");
                call!(
                    set_limit,
                    api::SetLimitRequest {
                        options,
                        application,
                        topic,
                        rate: rate.filter(|_| stop.is_none()),
                        warn_only: warn_only && stop.is_none(),
                        stop
                    }
                )
                .outcome
            }
            _ => return Err(session.fail(&Status::invalid_argument("there is no such action"))),
        };
    result.lines.splice(..0, display::outcome(outcome));
    Ok(session.show("Done", &result))
}
