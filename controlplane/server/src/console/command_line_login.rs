//! The page that `tandem login` sends a person to. The command has made a secret, and its link holds the hash. Here the
//! person gives that secret the role and the remaining time of their own session.

use askama::Template;
use axum::Form;
use axum::extract::Query;
use serde::Deserialize;
use tandem_core::state::Command;
use tandem_core::tokens::{TokenHash, TokenSpec};
use tandem_proto::v1::ChangeOptions;
use tonic::{Code, Status};

use super::render::{ErrorPage, PageResult, ResultPage};
use super::session::Session;
use crate::api::change;
use crate::clock;
use crate::crypto::hash::sha256;
use crate::node::Node;

const TITLE: &str = "Sign a command line in";

#[derive(Deserialize, Template)]
#[template(path = "login.html")]
pub(super) struct LoginRequest {
    request: String,
    #[serde(default)]
    code: String,
}

/// Returns the code that `tandem login` shows and the person types. Without it, one click on a stranger's link would
/// sign that stranger in.
pub fn login_code(hash: &TokenHash) -> String {
    let digits = hex::encode_upper(&sha256(hash)[..4]);
    format!("{}-{}", &digits[..4], &digits[4..])
}

fn check(session: &Session, request: &LoginRequest) -> Result<TokenHash, ErrorPage> {
    if !session.token.is_session {
        let why = "this browser has signed in with a token; sign out, and use single sign-on";
        return Err(session.fail(&Status::permission_denied(why)));
    }
    let is_cut =
        |_| session.fail(&Status::invalid_argument("the link is not whole; copy all of it"));
    hex::FromHex::from_hex(&request.request).map_err(is_cut)
}

pub(super) async fn form(session: Session, Query(request): Query<LoginRequest>) -> PageResult {
    check(&session, &request).map(|_| session.show(TITLE, &request))
}

/// Fails if anything changes meanwhile, since that could be the revocation of `parent`.
async fn create(node: &Node, parent: &TokenSpec, hash: TokenHash) -> Result<(), Status> {
    let (end, if_revision) = {
        let state = node.store.state();
        (state.tokens().get(&parent.hash).and_then(|it| it.expires_at()), Some(state.revision()))
    };
    let end = end.ok_or_else(|| Status::permission_denied("the session has ended"))?;
    let lifetime = Some(end.since(clock::timestamp()));
    let command = Command::CreateToken(TokenSpec { hash, lifetime, ..parent.clone() });
    let options = ChangeOptions { if_revision, ..Default::default() };
    change::commit(node, parent, Some(options), command).await.map(drop)
}

pub(super) async fn confirm(session: Session, Form(request): Form<LoginRequest>) -> PageResult {
    let (node, hash) = (session.node(), check(&session, &request)?);
    let digits = |code: &str| code.replace(['-', ' '], "").to_uppercase();
    if digits(&request.code) != digits(&login_code(&hash)) {
        let why = "that is not the code of this link's `tandem login`";
        return Err(session.fail(&Status::invalid_argument(why)));
    }
    let mut outcome = create(node, &session.token, hash).await;
    if outcome.as_ref().is_err_and(|it| it.code() == Code::Aborted) {
        outcome = create(node, &session.token, hash).await;
    }
    outcome.map_err(|it| session.fail(&it))?;
    let lines = vec!["The command line is signed in. You can close this page.".to_owned()];
    Ok(session.show(TITLE, &ResultPage { lines, ..ResultPage::default() }))
}
