//! Authentication and authorization: who is calling, and whether they may make the call.

use std::net::IpAddr;

use hyper::HeaderMap;
use tandem_core::base::{AppName, Timestamp};
use tandem_core::state::State;
use tandem_core::tokens::{Right, Token, TokenHash, TokenSpec};
use tonic::{Request, Status};

use super::validate::check_name;
use crate::clock;
use crate::crypto::hash::token_hash;
use crate::node::Node;
use crate::node::keys::{KeyHolder, SECRET_PREFIX};

/// An authenticated caller.
#[derive(Clone)]
pub(super) enum Caller {
    Token(TokenSpec),
    /// An application, which may act as an edge for its own topics.
    Key(KeyHolder),
}

impl Caller {
    pub(super) fn check(&self, right: Right) -> Result<(), Status> {
        match self {
            Self::Token(token) if token.role.has(right) => Ok(()),
            Self::Key(_) if matches!(right, Right::Follow | Right::Report) => Ok(()),
            _ => Err(self.refusal()),
        }
    }

    fn refusal(&self) -> Status {
        Status::permission_denied(match self {
            Self::Token(token) => {
                format!("token {} has the role {}, which may not do this", token.name, token.role)
            }
            Self::Key(key) => {
                format!(
                    "the key of application {} may only follow its topics; this call needs a token",
                    key.application
                )
            }
        })
    }

    pub(super) fn application(&self) -> Option<&AppName> {
        match self {
            Self::Token(_) => None,
            Self::Key(holder) => Some(&holder.application),
        }
    }

    /// Whether the caller may follow `route`. A token may follow any, and a key only its application's
    /// topics.
    pub(super) fn reaches(&self, state: &State, route: &str) -> bool {
        self.application().is_none_or(|own| state.apps().grant(own.as_str(), route).is_ok())
    }

    pub(super) fn check_route(&self, state: &State, route: &str) -> Result<(), Status> {
        match self.application().filter(|_| !self.reaches(state, route)) {
            Some(own) => Err(Status::permission_denied(format!(
                "application {own} has no access to {route}"
            ))),
            None => Ok(()),
        }
    }

    pub(super) fn check_application(&self, name: &str) -> Result<(), Status> {
        check_name("application", name)?;
        match self.application().filter(|own| own.as_str() != name) {
            Some(own) => Err(Status::permission_denied(format!(
                "this key is of application {own}, and not of {name}"
            ))),
            None => Ok(()),
        }
    }
}

/// Builds a request from within this node, made as the holder of `token`.
pub(crate) fn call_as<T>(token: &TokenSpec, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.extensions_mut().insert(Caller::Token(token.clone()));
    request
}

/// Finds the caller's token or key, before the request's body is read.
pub(super) async fn authenticate(
    node: &Node,
    source: IpAddr,
    headers: &HeaderMap,
) -> Result<Caller, Status> {
    let header = headers.get("authorization").and_then(|value| value.to_str().ok());
    let bearer = header
        .and_then(|header| header.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let (_, secret) = bearer.ok_or_else(|| {
        Status::unauthenticated("send the metadata `authorization: Bearer TOKEN`")
    })?;
    let secret = secret.trim();
    let (topic_key, key) =
        secret.split_once(':').map_or((None, secret), |(name, key)| (Some(name), key));
    match key.starts_with(SECRET_PREFIX) {
        true => node.authenticate_key(source, topic_key, key).await.map(Caller::Key),
        false => node.authenticate_token(&token_hash(secret)).await.map(Caller::Token),
    }
}

impl Node {
    /// Returns the token with that hash. It catches up before it refuses, because the token may have been
    /// created a moment ago.
    pub(crate) async fn authenticate_token(&self, hash: &TokenHash) -> Result<TokenSpec, Status> {
        if let Some(token) = self.find_token(hash)? {
            return Ok(token);
        }
        let is_up_to_date = self.catch_up_shared().await;
        self.find_token(hash)?.ok_or_else(|| refuse_token(is_up_to_date))
    }

    /// Looks a token up, and notes its use. Fails if it has expired.
    fn find_token(&self, hash: &TokenHash) -> Result<Option<TokenSpec>, Status> {
        let (state, now) = (self.store.state(), clock::timestamp());
        // Before the first entry, the tokens in `node.toml` count, so that `status` can say why the nodes
        // have not formed a group.
        if !state.is_bootstrapped() {
            return Ok(self
                .config
                .founding
                .tokens
                .iter()
                .find(|token| token.hash == *hash)
                .cloned());
        }
        let Some(token) = state.tokens().get(hash) else { return Ok(None) };
        check_expiry(token, now)?;
        if token.should_record_use(now) {
            self.used_tokens.lock().insert(*hash);
        }
        Ok(Some(token.spec.clone()))
    }
}

pub(super) fn check_expiry(token: &Token, now: Timestamp) -> Result<(), Status> {
    let Some(end) = token.expires_at().filter(|_| token.has_expired(now)) else { return Ok(()) };
    metrics::counter!("tandem_refused_total", "limit" => "token").increment(1);
    Err(Status::unauthenticated(match token.spec.is_session {
        true => format!("the session has expired at {end}; sign in again"),
        false => format!("token {} has expired at {end}", token.spec.name),
    }))
}

pub(crate) fn unknown_token() -> Status {
    refuse_token(true)
}

/// A node that may be out of date answers `UNAVAILABLE`, so that the caller tries another node.
fn refuse_token(is_up_to_date: bool) -> Status {
    metrics::counter!("tandem_refused_total", "limit" => "token").increment(1);
    match is_up_to_date {
        true => Status::unauthenticated("the token is not known, or has been revoked"),
        false => Status::unavailable("this node has no quorum, and does not know that token"),
    }
}

/// Returns the caller and the message, if the caller's key or token has `right`.
pub(super) fn authorize_edge<T>(
    mut request: Request<T>,
    right: Right,
) -> Result<(Caller, T), Status> {
    let caller: Caller = request.extensions_mut().remove().ok_or_else(unknown_token)?;
    caller.check(right).map(|()| (caller, request.into_inner()))
}

/// Like [`authorize_edge`], for the calls that need a token.
pub(super) fn authorize<T>(request: Request<T>, right: Right) -> Result<(TokenSpec, T), Status> {
    match authorize_edge(request, right)? {
        (Caller::Token(token), message) => Ok((token, message)),
        (key, _) => Err(key.refusal()),
    }
}

/// Checks an application's name, and that the caller's token covers that application.
pub(super) fn check_covered(caller: &TokenSpec, application: String) -> Result<AppName, Status> {
    check_name("application", &application)?;
    let application = AppName::from(application);
    match caller.covers(&application) {
        true => Ok(application),
        false => Err(Status::permission_denied(format!(
            "token {} does not cover application {application}",
            caller.name
        ))),
    }
}
