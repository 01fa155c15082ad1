//! Signs a person in through the identity provider. Each sign-in creates a token that expires, so that nothing later
//! depends on the provider.

use std::sync::Arc;
use std::time::Duration;

use askama::Template;
use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum_extra::extract::cookie::{Cookie, CookieJar, SameSite};
use openidconnect::RedirectUrl;
use serde::{Deserialize, Serialize};
use tandem_core::base::limits;
use tandem_core::spec::Sealed;
use tandem_core::state::Command;
use tandem_core::tokens::{SESSION_PREFIX, TokenSpec, role_for};
use tonic::{Code, Status};

use super::context::Console;
use super::render::rendered;
use super::session::{self, Login};
use crate::api::change;
use crate::clock;
use crate::node::Node;
use crate::sso::{self, Attempt, Provider};

const COOKIE: &str = "__Host-tandem-sso";
/// The name that the cookie is sealed under. No cluster can have this name.
const PURPOSE: &str = "single sign-on 1";
/// How long a person may take at the provider.
const ATTEMPT_LIMIT: Duration = Duration::from_secs(600);
pub(super) const CALLBACK: &str = "/sso/callback";

/// What the browser keeps, sealed, while it is at the provider.
#[derive(Deserialize, Serialize)]
struct Pending {
    attempt: Attempt,
    next: String,
    until_unix_ms: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Answer {
    code: String,
    state: String,
    error: Option<String>,
}

#[derive(Template)]
#[template(source = r#"<p>You are signed in. <a href="{{ to }}">Go on</a></p>"#, ext = "html")]
struct SignedIn<'a> {
    to: &'a str,
}

/// It is `Lax`, because the browser comes back from another site.
fn cookie(value: String, lifetime: Duration) -> Cookie<'static> {
    let cookie = Cookie::build((COOKIE, value)).max_age(lifetime.try_into().unwrap_or_default());
    cookie.path("/").secure(true).http_only(true).same_site(SameSite::Lax).build()
}

fn provider(node: &Node) -> Result<&Provider, Status> {
    node.config.sso.as_ref().ok_or_else(|| Status::not_found("this node has no single sign-on"))
}

fn refuse(node: &Node, refusal: &Status, next: &str) -> Response {
    tracing::info!(cause = refusal.message(), "refused a single sign-on");
    let code = match refusal.code() {
        Code::Unavailable | Code::ResourceExhausted => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::FORBIDDEN,
    };
    (code, session::page(node, Some(refusal.message().to_owned()), next)).into_response()
}

pub(super) async fn start(
    State(console): State<Arc<Console>>,
    headers: HeaderMap,
    Query(login): Query<Login>,
) -> Response {
    let node = &console.service.node;
    let redirect = async {
        let _turn = console.sign_ons.enter()?;
        // The provider accepts only the addresses that are registered with it.
        let host = headers.get(header::HOST).and_then(|it| it.to_str().ok()).unwrap_or_default();
        let back = RedirectUrl::new(format!("https://{host}{CALLBACK}"));
        let back = back.map_err(|_| Status::invalid_argument("the request names no valid host"))?;
        let (url, attempt) = provider(node)?.begin(back).await?;
        let until_unix_ms = clock::timestamp().0 + ATTEMPT_LIMIT.as_millis() as u64;
        // A browser drops a cookie of over 4 KiB.
        let next = Some(login.next.clone())
            .filter(|it| it.len() <= limits::TEXT_BYTES)
            .unwrap_or_default();
        let text = serde_json::to_string(&Pending { attempt, next, until_unix_ms }).ok();
        let sealed = text.and_then(|text| node.seal_key()?.seal(&PURPOSE.into(), &text).ok());
        let sealed = sealed.ok_or_else(|| Status::unavailable("this node lacks the seal key"))?;
        let cookies = CookieJar::new().add(cookie(hex::encode(sealed.0), ATTEMPT_LIMIT));
        Ok((cookies, Redirect::to(&url)).into_response())
    };
    redirect.await.unwrap_or_else(|refusal| refuse(node, &refusal, &login.next))
}

/// Returns the sign-in that this browser has begun, if `state` is its own.
fn pending(node: &Node, cookies: &CookieJar, state: &str) -> Option<Pending> {
    let sealed = Sealed(hex::decode(cookies.get(COOKIE)?.value()).ok()?);
    let pending: Pending = serde_json::from_str(&node.unseal(&PURPOSE.into(), &sealed)?).ok()?;
    (pending.attempt.state == state && clock::timestamp().0 < pending.until_unix_ms)
        .then_some(pending)
}

async fn create_session(
    console: &Console,
    attempt: Attempt,
    answer: Answer,
) -> Result<TokenSpec, Status> {
    let (node, _turn) = (&console.service.node, console.sign_ons.enter()?);
    if let Some(code) = answer.error {
        return Err(sso::refused(&code));
    }
    let provider = provider(node)?;
    let person = provider.finish(attempt, answer.code).await?;
    let (role, applications) = role_for(&provider.rules, &person.groups).ok_or_else(|| {
        Status::permission_denied(format!(
            "{} is in no group that has a role in Tandem",
            person.name
        ))
    })?;
    // The token has no secret. Only the cookie leads to it.
    let token = TokenSpec {
        applications,
        lifetime: Some(provider.session),
        is_session: true,
        ..TokenSpec::new(format!("{SESSION_PREFIX}{}", person.name).into(), role, rand::random())
    };
    change::commit(node, &token, None, Command::CreateToken(token.clone())).await.map(|_| token)
}

pub(super) async fn finish(
    State(console): State<Arc<Console>>,
    cookies: CookieJar,
    Query(answer): Query<Answer>,
) -> Response {
    let node = &console.service.node;
    let Some(Pending { attempt, next, .. }) = pending(node, &cookies, &answer.state) else {
        let why = "this browser has not begun that sign-in in the last 10 minutes; try again";
        return refuse(node, &Status::unauthenticated(why), "");
    };
    let begun = create_session(&console, attempt, answer).await.and_then(|token| {
        session::begin(node, &token, &next)
            .ok_or_else(|| Status::unavailable("this node lacks the seal key"))
    });
    match begun {
        // A redirect would count as coming from the provider's site, and so go without the session's cookie.
        Ok((cookies, to)) => {
            let page = rendered(&session::layout(node, "Signed in", rendered(&SignedIn { to })));
            let cookies = cookies.add(cookie(String::new(), Duration::ZERO));
            (cookies, [(header::REFRESH, format!("0; url={to}"))], Html(page)).into_response()
        }
        Err(refusal) => refuse(node, &refusal, &next),
    }
}
