//! Applications' access: requests, decisions, keys, limits, and who talks to whom.

use askama::Template;
use axum::Form;
use axum::extract::Query;
use serde::Deserialize;
use tandem_core::access::Right;
use tandem_proto::v1 as api;
use tandem_proto::v1::access_server::Access;
use tonic::Status;

use super::session::Visit;
use super::{Failure, PAGE, Page, Told, words};

/// How long an old secret works beside its successor.
const OVERLAP_MS: u64 = 3_600_000;

#[derive(Template)]
#[template(path = "access.html")]
struct Requests {
    requests: Vec<api::AccessRequest>,
    next: Option<usize>,
    may_request: bool,
    may_decide: bool,
}

pub(super) async fn requests(visit: Visit, Query(Search { page, .. }): Query<Search>) -> Page {
    let mut requests = visit
        .take(visit.console.desk.list_requests(visit.call(Default::default())).await)?
        .requests;
    // Those that have waited longest, and then those decided last.
    requests.sort_by_key(|request| {
        if request.decision.is_none() { request.id } else { u64::MAX - request.id }
    });
    let mut rest = requests.into_iter().skip(page.saturating_mul(PAGE));
    let (requests, next) = (rest.by_ref().take(PAGE).collect(), rest.next().map(|_| page + 1));
    Ok(visit.show(
        "Access",
        &Requests {
            requests,
            next,
            may_request: visit.may(Right::Request),
            may_decide: visit.may(Right::Operate),
        },
    ))
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Search {
    topic: String,
    application: String,
    page: usize,
}

#[derive(Template)]
#[template(path = "topics.html")]
struct Topics {
    search: Search,
    grants: Vec<api::GrantUsage>,
    has_more: bool,
    is_cut: bool,
    may_issue: bool,
    may_limit: bool,
}

pub(super) async fn topics(visit: Visit, Query(search): Query<Search>) -> Page {
    let [topic, application] =
        [&search.topic, &search.application].map(|name| name.trim().to_owned());
    let answer = visit.take(
        visit
            .console
            .desk
            .get_usage(visit.call(api::GetUsageRequest {
                topic,
                application,
                ..Default::default()
            }))
            .await,
    )?;
    let mut rest = answer.grants.into_iter().skip(search.page.saturating_mul(PAGE));
    let grants = rest.by_ref().take(PAGE).collect();
    let page = Topics {
        search,
        grants,
        has_more: rest.next().is_some(),
        is_cut: answer.truncated,
        may_issue: visit.may(Right::Request),
        may_limit: visit.may(Right::Operate),
    };
    Ok(visit.show("Topics", &page))
}

/// The fields of every form.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Act {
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

impl Act {
    fn rate(&self, visit: &Visit) -> Result<Option<u64>, Failure> {
        let rate =
            Some(self.rate.trim()).filter(|rate| !rate.is_empty()).map(str::parse).transpose();
        rate.map_err(|_| visit.fail(&Status::invalid_argument("rate: must be a whole number")))
    }

    fn wish(&self, rate: u64) -> api::Wish {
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

impl Told {
    fn pending(&mut self, places: &[String]) {
        self.lines.extend(places.iter().map(|place| format!("It is pending on {place}.")));
    }

    fn issued(&mut self, key: api::IssueKeyResponse) -> Option<api::Outcome> {
        self.pending(&key.pending_clusters);
        // A browser sends the form again when its page is reloaded, whoever sits at it by then.
        if key.outcome.as_ref().is_some_and(|outcome| outcome.repeated) {
            self.lines
                .push("A secret is shown only once. If it was not kept, rotate the key.".into());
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

pub(super) async fn act(visit: Visit, Form(act): Form<Act>) -> Page {
    let (desk, rate, mut told) = (&visit.console.desk, act.rate(&visit)?, Told::default());
    let wish = Some(act.wish(rate.unwrap_or_default()));
    let Act { verb, id, application, topic, warn_only, .. } = act;
    let options = Some(api::ChangeOptions {
        request_id: act.request_id,
        if_revision: None,
        note: act.reason,
    });
    macro_rules! call {
        ($method:ident, $request:expr) => {
            visit.take(desk.$method(visit.call($request)).await)?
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
            "request" => call!(request_access, api::RequestAccessRequest { options, wish }).outcome,
            "reject" => call!(reject, api::RejectRequest { options, id }).outcome,
            "approve" => {
                let answer = call!(approve, api::ApproveRequest { options, id });
                told.lines.extend((!answer.waiting_for.is_empty()).then(|| {
                    format!("It cannot be used yet: it waits for {}.", answer.waiting_for)
                }));
                answer.outcome
            }
            "issue" | "rotate" => {
                let overlap_ms = (verb == "rotate").then_some(OVERLAP_MS);
                let request = api::IssueKeyRequest { options, application, topic, overlap_ms };
                told.issued(call!(issue_key, request))
            }
            "revoke" => {
                let request = api::RevokeKeyRequest { options, application, topic };
                told.revoked(call!(revoke_key, request))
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
            _ => return Err(visit.fail(&Status::invalid_argument("there is no such action"))),
        };
    told.lines.splice(..0, words::outcome(outcome));
    Ok(visit.show("Done", &told))
}
