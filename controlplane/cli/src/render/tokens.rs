//! Renders tokens, and the sessions of people who have signed in.

use std::time::SystemTime;

use serde_json::{Value, json};
use tandem_core::tokens::Role;
use tandem_proto::v1 as api;

use super::fields::{attribution, attribution_json, enum_name, time};
use crate::output::table;

fn has_expired(token: &api::Token) -> bool {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
    token.expires_unix_ms.is_some_and(|end| u128::from(end) <= now)
}

pub(crate) fn json(token: &api::Token) -> Value {
    json!({
        "name": token.name, "role": enum_name::<Role>(token.role), "applications": token.applications,
        "created": attribution_json(&token.created), "session": token.session,
        "expires": time(token.expires_unix_ms), "expired": has_expired(token), "used": time(token.used_unix_ms),
    })
}

pub(crate) fn list(tokens: &[api::Token]) -> String {
    let rows = tokens.iter().map(|token| {
        let expires = match time(token.expires_unix_ms) {
            Some(end) if has_expired(token) => format!("EXPIRED at {end}"),
            end => end.unwrap_or_else(|| "never".to_owned()),
        };
        let used = time(token.used_unix_ms).map(|at| format!("within an hour after {at}"));
        [
            token.name.clone(),
            enum_name::<Role>(token.role),
            token.applications.join(" "),
            token.created.iter().map(attribution).collect(),
            expires,
            used.unwrap_or_else(|| "none recorded".to_owned()),
        ]
    });
    table(["NAME", "ROLE", "FOR", "CREATED", "EXPIRES", "LAST USE"], rows)
}

pub(crate) fn signed_in(token: &api::Token) -> String {
    let (role, end) =
        (enum_name::<Role>(token.role), time(token.expires_unix_ms).unwrap_or_default());
    format!("Signed in as {}, with the role {role}, until {end}.", token.name)
}
