//! `POST /v1/access/callback`: the ticket system decides a request.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use futures::future::join_all;
use serde::Deserialize;
use serde_json::{Value, json};
use tandem_core::apps::{AccessRequest, AppCommand};
use tandem_core::base::limits::NAME_BYTES;
use tandem_core::base::{AppName, check_text};
use tandem_core::state::Command;
use tandem_core::tokens::{Role, TokenSpec};
use tandem_proto::v1 as api;
use tonic::{Code, Status};

use super::change::{commit, prepare};
use super::validate::{invalid, refuse};
use super::{approval, keys};
use crate::clock;
use crate::crypto::signature;
use crate::node::{Node, tickets};

const BODY_BYTES: usize = 16 << 10;
const BODY_LIMIT: Duration = Duration::from_secs(10);
/// How far a callback's timestamp may be from this node's clock, in seconds.
const TOLERANCE: u64 = 300;

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum CallbackDecision {
    Approve,
    Reject,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Callback {
    request: u64,
    decision: CallbackDecision,
    #[serde(default)]
    reason: String,
    #[serde(default)]
    by: String,
    #[serde(default)]
    return_keys: bool,
}

pub(crate) async fn handle(node: Arc<Node>, headers: HeaderMap, body: Body) -> impl IntoResponse {
    let (status, answer) = match decide(&node, &headers, body).await {
        Ok(answer) => (StatusCode::OK, answer),
        Err(refusal) => {
            let status = match refusal.code() {
                Code::Unauthenticated => StatusCode::UNAUTHORIZED,
                Code::InvalidArgument => StatusCode::BAD_REQUEST,
                Code::NotFound => StatusCode::NOT_FOUND,
                Code::AlreadyExists | Code::FailedPrecondition => StatusCode::CONFLICT,
                _ => StatusCode::SERVICE_UNAVAILABLE,
            };
            (status, json!({ "error": refusal.message() }))
        }
    };
    let headers = [(header::CONTENT_TYPE, "application/json"), (header::CACHE_CONTROL, "no-store")];
    (status, headers, answer.to_string())
}

/// Checks a callback's signature and timestamp, and returns its webhook id and its body.
async fn verified(
    node: &Node,
    headers: &HeaderMap,
    body: Body,
) -> Result<(String, Callback), Status> {
    let body = tokio::time::timeout(BODY_LIMIT, to_bytes(body, BODY_BYTES))
        .await
        .ok()
        .and_then(Result::ok);
    let body =
        body.ok_or_else(|| invalid("body", "must be at most 16 KiB, and arrive within 10 s"))?;
    let [id, timestamp, signatures] = signature::HEADERS
        .map(|name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default());
    super::inspect::check_has_key(node)?;
    if !node
        .ticket_system()
        .is_some_and(|(_, signer)| signer.verify(id, timestamp, &body, signatures))
    {
        return Err(Status::unauthenticated("the signature is wrong, or no ticket system is set"));
    }
    let now = clock::timestamp().0 / 1_000;
    if !timestamp.parse().is_ok_and(|sent| now.abs_diff(sent) <= TOLERANCE) {
        return Err(Status::unauthenticated(
            "the timestamp differs from this node's clock by more than five minutes",
        ));
    }
    // The signed text is joined with dots, so with a dot in the id one signature could fit two ids.
    if id.is_empty() || id.len() > NAME_BYTES || id.contains('.') {
        return Err(invalid("webhook-id", "must have from 1 to 255 bytes, and no dot"));
    }
    let callback: Callback =
        serde_json::from_slice(&body).map_err(|error| invalid("body", error.to_string()))?;
    check_text(&callback.by, NAME_BYTES).map_err(|why| invalid("by", why))?;
    Ok((id.to_owned(), callback))
}

async fn decide(node: &Node, headers: &HeaderMap, body: Body) -> Result<Value, Status> {
    let (callback_id, Callback { request: id, decision, reason, by, return_keys }) =
        verified(node, headers, body).await?;
    let name =
        if by.is_empty() { tickets::NAME.into() } else { format!("{} ({by})", tickets::NAME) };
    let caller = TokenSpec::new(name.into(), Role::Operator, [0; 32]);
    prepare(node).await?;
    // The id is recorded first, so that a callback which is refused now cannot be replayed later, when it
    // would succeed.
    commit(node, &caller, None, Command::Apps(AppCommand::RecordCallback(callback_id))).await?;
    let options = Some(api::ChangeOptions { note: reason, ..Default::default() });
    if let CallbackDecision::Reject = decision {
        approval::reject(node, &caller, api::RejectRequest { options, id }).await?;
        return Ok(json!({ "request": id, "approved": false }));
    }
    let api::ApproveResponse { topic, pairs, placement, waiting_for, .. } =
        approval::approve(node, &caller, api::ApproveRequest { options, id }).await?;

    let AccessRequest { spec, asked, .. } =
        node.store.state().apps().request(id).map_err(refuse)?.clone();
    // A key gives access to all its application's topics, so the ticket system gets only the keys that the
    // request's author could issue.
    let authors = Vec::from_iter(
        (node.store.state().tokens().iter())
            .filter(|it| {
                it.spec.name.as_str() == asked.by && !it.has_expired(crate::clock::timestamp())
            })
            .map(|it| it.spec.clone()),
    );
    let is_due = |name: &&AppName| return_keys && authors.iter().any(|it| it.covers(name));
    let keys = spec.applications().into_iter().filter(is_due).map(|application| {
        let request = api::IssueKeyRequest { application: application.to_string(), topic: topic.clone(), ..Default::default() };
        let issued = keys::issue(node, &caller, request);
        async move {
            match issued.await {
                Ok(key) => json!({ "application": application.as_str(), "topic_key": key.topic_key, "secret_key": key.secret_key, "vhost": key.vhost }),
                Err(refusal) => json!({ "application": application.as_str(), "error": refusal.message() }),
            }
        }
    });
    let mut keys = join_all(keys).await;
    if return_keys && authors.is_empty() {
        let error =
            "the token or session of the request's author has ended; run `tandem key issue`";
        let refuse = |name: &AppName| json!({ "application": name.as_str(), "error": error });
        keys.extend(spec.applications().into_iter().map(refuse));
    }
    Ok(json!({
        "request": id, "approved": true, "topic": topic, "pairs": pairs, "placement": placement,
        "waiting_for": waiting_for, "keys": keys,
    }))
}
