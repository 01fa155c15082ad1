//! Who is calling, and whether they may.

use std::sync::Arc;

use tandem_core::access::{Right, TokenHash, TokenSpec};
use tonic::service::Interceptor;
use tonic::{Request, Status};

use crate::node::Node;

pub(crate) fn sha256(bytes: &[u8]) -> [u8; 32] {
    let mut hash = [0; 32];
    hash.copy_from_slice(ring::digest::digest(&ring::digest::SHA256, bytes).as_ref());
    hash
}

/// What is stored of a token's secret. Tokens are looked up by it, so the time that a look-up
/// takes says nothing about any secret.
pub fn token_hash(secret: &str) -> TokenHash {
    sha256(secret.as_bytes())
}

/// Finds the caller's token, before the request's body is read.
#[derive(Clone)]
pub(super) struct Authenticator(pub(super) Arc<Node>);

impl Interceptor for Authenticator {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let header = request.metadata().get("authorization").and_then(|value| value.to_str().ok());
        let bearer = header
            .and_then(|header| header.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let (_, secret) = bearer.ok_or_else(|| {
            Status::unauthenticated("send the metadata `authorization: Bearer TOKEN`")
        })?;
        let hash = token_hash(secret.trim());
        let state = self.0.store.state();
        let token = match state.is_founded() {
            true => state.tokens.get(&hash).map(|token| &token.spec),
            // So that `status` can say why the group has not formed.
            false => self.0.config.founding.tokens.iter().find(|token| token.hash == hash),
        };
        request.extensions_mut().insert(token.cloned().ok_or_else(unknown_token)?);
        Ok(request)
    }
}

pub(super) fn unknown_token() -> Status {
    metrics::counter!("tandem_refused_total", "limit" => "token").increment(1);
    Status::unauthenticated("the token is not known, or has been revoked")
}

/// Gives the caller and the message, if the caller has `right`.
pub(super) fn authorize<T>(
    mut request: Request<T>,
    right: Right,
) -> Result<(TokenSpec, T), Status> {
    let caller: TokenSpec = request.extensions_mut().remove().ok_or_else(unknown_token)?;
    if !caller.role.has(right) {
        return Err(Status::permission_denied(format!(
            "token {} has the role {}, which may not do this",
            caller.name, caller.role
        )));
    }
    Ok((caller, request.into_inner()))
}
