//! Signing in. The cookie is a token's hash, its count of sign-outs and an expiry, sealed: no node stores
//! it, any can open it, and it is of no use to the API.

use std::sync::Arc;

use askama::Template;
use axum::Form;
use axum::extract::{FromRequestParts, State};
use axum::http::request::Parts;
use axum::http::{HeaderName, StatusCode, header};
use axum::response::{Html, IntoResponse, Redirect, Response};
use serde::Deserialize;
use tandem_core::access::{Right, TokenHash, TokenSpec};
use tandem_core::command::Command;
use tandem_core::fleet::Sealed;
use tonic::{Code, Status};

use super::{Console, Failure, Frame, rendered};
use crate::api::auth::{call_as, token_hash};
use crate::api::change;
use crate::clock;
use crate::node::Node;

const COOKIE: &str = "__Host-tandem";
/// What it is sealed for. No cluster has the name.
const PURPOSE: &str = "console session 2";
const LIFETIME_SECONDS: u64 = 12 * 3600;
const LINKS: [(&str, &str, Right); 9] = [
    ("/", "Overview", Right::Read),
    ("/routes", "Routes", Right::Read),
    ("/readiness", "Readiness", Right::Read),
    ("/events", "Events", Right::Read),
    ("/operations", "Operations", Right::Read),
    ("/drills", "Drills", Right::Read),
    ("/orders", "Orders", Right::Operate),
    ("/access", "Access", Right::Review),
    ("/topics", "Topics", Right::Review),
];

/// A request by somebody who has signed in.
pub(super) struct Visit {
    pub(super) console: Arc<Console>,
    pub(super) token: TokenSpec,
}

fn frame<'a>(node: &'a Node, title: &'a str, body: String) -> Frame<'a> {
    Frame {
        title,
        user: None,
        links: Vec::new(),
        node: &node.me().name,
        quorum: node.consensus.has_quorum(),
        body,
        refresh: None,
    }
}

impl Visit {
    pub(super) fn node(&self) -> &Arc<Node> {
        &self.console.desk.node
    }

    pub(super) fn call<T>(&self, message: T) -> tonic::Request<T> {
        call_as(&self.token, message)
    }

    pub(super) fn may(&self, right: Right) -> bool {
        self.token.role.has(right)
    }

    /// For a page that reads the state itself.
    pub(super) fn needs(&self, right: Right) -> Result<(), Failure> {
        let refusal =
            || Status::permission_denied(format!("the role {} may not see this", self.token.role));
        self.may(right).then_some(()).ok_or_else(|| self.fail(&refusal()))
    }

    pub(super) fn frame<'a>(&'a self, title: &'a str, body: String) -> Frame<'a> {
        let links = LINKS
            .into_iter()
            .filter(|(.., right)| self.may(*right))
            .map(|(path, name, _)| (path, name));
        Frame {
            user: Some((self.token.name.as_str(), self.token.role.word())),
            links: links.collect(),
            ..frame(self.node(), title, body)
        }
    }
}

fn sign_outs(node: &Node, hash: &TokenHash) -> u64 {
    node.store.state().tokens.get(hash).map_or(0, |token| token.sign_outs)
}

/// The cookie's token, unless the cookie is forged, has expired or has been signed out.
async fn open(node: &Node, cookie: &str) -> Option<TokenSpec> {
    let text =
        node.config.seal_key.as_ref()?.open(&PURPOSE.into(), &Sealed(hex::decode(cookie).ok()?))?;
    let [hash, count, until] = Vec::from_iter(text.split(' ')).try_into().ok()?;
    let token = node.token(&hex::FromHex::from_hex(hash).ok()?).await.ok()?;
    let is_live = clock::timestamp().0 < until.parse().ok()?
        && sign_outs(node, &token.hash) <= count.parse().ok()?;
    is_live.then_some(token)
}

impl FromRequestParts<Arc<Console>> for Visit {
    type Rejection = Response;

    async fn from_request_parts(
        parts: &mut Parts,
        console: &Arc<Console>,
    ) -> Result<Self, Response> {
        let cookies =
            parts.headers.get_all(header::COOKIE).iter().filter_map(|line| line.to_str().ok());
        let mut values = cookies
            .flat_map(|line| line.split("; "))
            .filter_map(|one| one.strip_prefix(COOKIE)?.strip_prefix('='));
        let node = &console.desk.node;
        let token = match values.next() {
            Some(cookie) => open(node, cookie).await,
            None => None,
        };
        match token {
            Some(token) => Ok(Self { console: Arc::clone(console), token }),
            None if parts.headers.contains_key("hx-request") => {
                Err((StatusCode::UNAUTHORIZED, [("hx-redirect", "/sign-in")]).into_response())
            }
            None => Err(Redirect::to("/sign-in").into_response()),
        }
    }
}

#[derive(Template)]
#[template(path = "sign_in.html")]
struct SignIn {
    error: Option<String>,
}

fn page(node: &Node, error: Option<String>) -> Html<String> {
    Html(rendered(&frame(node, "Sign in", rendered(&SignIn { error }))))
}

fn set_cookie(value: &str, seconds: u64) -> [(HeaderName, String); 1] {
    let cookie =
        format!("{COOKIE}={value}; Max-Age={seconds}; Path=/; Secure; HttpOnly; SameSite=Strict");
    [(header::SET_COOKIE, cookie)]
}

fn with_cookie(value: &str, seconds: u64, to: &str) -> Response {
    (set_cookie(value, seconds), Redirect::to(to)).into_response()
}

pub(super) async fn form(State(console): State<Arc<Console>>) -> Html<String> {
    page(&console.desk.node, None)
}

#[derive(Deserialize)]
pub(super) struct Login {
    token: String,
}

pub(super) async fn sign_in(
    State(console): State<Arc<Console>>,
    Form(login): Form<Login>,
) -> Response {
    let (node, hash) = (&console.desk.node, token_hash(login.token.trim()));
    let refuse =
        |code: StatusCode, why: &str| (code, page(node, Some(why.to_owned()))).into_response();
    let token = match node.token(&hash).await {
        Ok(token) => token,
        Err(unsure) if unsure.code() == Code::Unavailable => {
            return refuse(StatusCode::SERVICE_UNAVAILABLE, unsure.message());
        }
        Err(unknown) => return refuse(StatusCode::FORBIDDEN, unknown.message()),
    };
    let first = LINKS.into_iter().find(|(.., right)| token.role.has(*right));
    // It may have signed out on another node a moment ago.
    node.catch_up_shared().await;
    let until = clock::timestamp().0 + LIFETIME_SECONDS * 1_000;
    let text = format!("{} {} {until}", hex::encode(hash), sign_outs(node, &hash));
    let sealed =
        node.config.seal_key.as_ref().and_then(|key| key.seal(&PURPOSE.into(), &text).ok());
    match first.zip(sealed) {
        Some(((path, ..), sealed)) => with_cookie(&hex::encode(sealed.0), LIFETIME_SECONDS, path),
        None => refuse(StatusCode::FORBIDDEN, "an edge's token cannot use the console"),
    }
}

pub(super) async fn sign_out(visit: Visit) -> Response {
    let (node, command) = (visit.node(), Command::SignOut(visit.token.hash));
    let Err(refusal) = change::commit(node, &visit.token, None, command).await else {
        return with_cookie("", 0, "/sign-in");
    };
    let why = format!(
        "this browser is signed out, but a copy of its cookie would work until it expires: {}",
        refusal.message()
    );
    (StatusCode::SERVICE_UNAVAILABLE, set_cookie("", 0), page(node, Some(why))).into_response()
}
