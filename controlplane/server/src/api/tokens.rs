//! Creates, revokes and lists tokens.

use std::time::Duration;

use tandem_core::base::{check_text, limits};
use tandem_core::state::Command;
use tandem_core::tokens::{Role, SESSION_PREFIX, TokenSpec};
use tandem_proto::v1 as api;
use tonic::Status;

use super::service::from_wire;
use super::validate::{check_count, check_name, invalid};
use crate::clock;
use crate::node::Node;

/// Checks the lifetime of a token or a key.
pub(super) fn check_lifetime(lifetime: Duration) -> Result<Duration, Status> {
    match (limits::LIFETIME_MIN..=limits::LIFETIME_MAX).contains(&lifetime) {
        true => Ok(lifetime),
        false => Err(invalid("lifetime", "must be from 1 second to 10 years")),
    }
}

pub(super) fn create(request: api::CreateTokenRequest) -> Result<Command, Status> {
    check_name("name", &request.name)?;
    if request.name.starts_with(SESSION_PREFIX) {
        return Err(invalid(
            "name",
            format!("{SESSION_PREFIX} begins the names of people who sign in"),
        ));
    }
    let hash = request.secret_sha256.try_into();
    let hash = hash.map_err(|_| invalid("secret_sha256", "must have 32 bytes"))?;
    let (role, applications): (Role, _) = (from_wire(request.role)?, request.applications);
    check_count("applications", applications.len(), limits::TOKEN_APPLICATIONS)?;
    applications.iter().try_for_each(|name| check_name("applications", name))?;
    if applications.is_empty() == (role == Role::Requester) {
        return Err(invalid(
            "applications",
            "a requester's token must name at least one application, and a token of any other role must name none",
        ));
    }
    Ok(Command::CreateToken(TokenSpec {
        applications: from_wire(applications)?,
        lifetime: request.lifetime_ms.map(Duration::from_millis).map(check_lifetime).transpose()?,
        ..TokenSpec::new(request.name.into(), role, hash)
    }))
}

pub(super) fn revoke(name: String) -> Result<Command, Status> {
    // A person's name may hold any character.
    match name.starts_with(SESSION_PREFIX) {
        true => check_text(&name, limits::NAME_BYTES).map_err(|why| invalid("name", why))?,
        false => check_name("name", &name)?,
    }
    Ok(Command::RevokeToken(name.into()))
}

pub(super) async fn list(node: &Node) -> api::ListTokensResponse {
    node.consensus.catch_up().await;
    let (state, now) = (node.store.state(), clock::timestamp());
    let listed = state.tokens().iter().filter(|it| !it.spec.is_session || !it.has_expired(now));
    let mut tokens = Vec::from_iter(listed.map(tandem_wire::token));
    tokens.sort_by_cached_key(|it| (it.name.clone(), it.expires_unix_ms));
    api::ListTokensResponse { tokens }
}
