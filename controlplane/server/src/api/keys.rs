//! Issues, revokes and lists keys.

use std::time::{Duration, Instant};

use tandem_core::apps::{AppCommand, IssueKey};
use tandem_core::base::{AppName, Revision, RouteName};
use tandem_core::state::Command;
use tandem_core::tokens::{Role, TokenSpec};
use tandem_proto::v1 as api;
use tonic::Status;

use super::auth::check_covered;
use super::change::commit;
use super::tokens::check_lifetime;
use super::validate::{ROWS, check_name, invalid};
use super::wait::until;
use super::{inspect, usage};
use crate::brokers::rabbitmq::reachable;
use crate::node::Node;
use crate::node::keys::{derive_secret, key_id};

/// How long a change of a key waits for the brokers, and then for the edges' next reports.
const BROKERS_LIMIT: Duration = Duration::from_secs(10);
const EDGES_LIMIT: Duration = Duration::from_millis(1_500);
const EDGES_PAUSE: Duration = Duration::from_millis(100);

async fn await_brokers(node: &Node, application: &AppName, revision: Revision) {
    until(node, BROKERS_LIMIT, |state| {
        let (apps, fleet) = (state.apps(), state.fleet());
        let pending = apps.unsynced_clusters(fleet, apps.pairs_of(fleet, application), revision);
        state.revision() >= revision && reachable(state, pending).is_empty()
    })
    .await;
}

pub(super) async fn issue(
    node: &Node,
    caller: &TokenSpec,
    request: api::IssueKeyRequest,
) -> Result<api::IssueKeyResponse, Status> {
    check_name("topic", &request.topic)?;
    let (application, topic) =
        (check_covered(caller, request.application)?, RouteName::from(request.topic));
    let (id, mut options) = (key_id(&application, &topic), request.options.unwrap_or_default());
    if options.request_id.is_empty() {
        options.request_id = hex::encode(rand::random::<[u8; 16]>());
    }
    // The token is identified by its hash, because its name may later be given to another token.
    let occasion = format!("{} {}", hex::encode(caller.hash), options.request_id);
    let seal = &inspect::seal_key(node)?;
    let secret = derive_secret(seal, &id, &occasion, &rand::random::<[u8; 4]>());
    let (mut secret_key, hash) =
        secret.ok_or_else(|| Status::internal("cannot derive a secret for the key"))?;
    let overlap = request.overlap_ms.map(Duration::from_millis);
    let lifetime = request.lifetime_ms.map(Duration::from_millis);
    lifetime.filter(|it| !it.is_zero()).map(check_lifetime).transpose()?;
    let longest = node.store.state().apps().keys().get(&id).and_then(|key| key.lifetime);
    let is_longer = lifetime.zip(longest).is_some_and(|(new, old)| new.is_zero() || new > old);
    if is_longer && caller.role == Role::Requester {
        return Err(Status::permission_denied("only an operator can give a key a longer lifetime"));
    }
    let command = AppCommand::IssueKey(IssueKey {
        application: application.clone(),
        topic: topic.clone(),
        id,
        hash,
        overlap,
        lifetime,
    });
    let outcome = commit(node, caller, Some(options), Command::Apps(command)).await?;
    await_brokers(node, &application, outcome.revision).await;

    let state = node.store.state();
    if outcome.repeated {
        let mut stored = state.apps().keys().get(&id).into_iter().flat_map(|key| &key.secrets);
        let first = stored.find_map(|known| {
            derive_secret(seal, &id, &occasion, &known.hash).filter(|(_, hash)| *hash == known.hash)
        });
        let ended = || {
            Status::failed_precondition(
                "the secret that this request created has ended and no longer works; rotate the key to get a new one",
            )
        };
        secret_key = first.ok_or_else(ended)?.0;
    }
    let pending =
        state.apps().keys().get(&id).map(|key| state.apps().pending_clusters(state.fleet(), key));
    Ok(api::IssueKeyResponse {
        outcome: Some(outcome),
        topic_key: id.to_string(),
        secret_key,
        vhost: state
            .fleet()
            .routes()
            .get(&topic)
            .map(|route| route.spec.vhost.clone())
            .unwrap_or_default(),
        pending_clusters: pending.iter().flatten().map(ToString::to_string).collect(),
    })
}

pub(super) async fn revoke(
    node: &Node,
    caller: &TokenSpec,
    request: api::RevokeKeyRequest,
) -> Result<api::RevokeKeyResponse, Status> {
    match (request.all, request.topic.is_empty()) {
        (true, true) => {}
        (true, false) => return Err(invalid("topic", "must be empty if all keys are revoked")),
        (false, _) => check_name("topic", &request.topic)?,
    }
    let application = check_covered(caller, request.application)?;
    let command = match request.all {
        true => AppCommand::RevokeKeys(application.clone()),
        false => AppCommand::RevokeKey(application.clone(), request.topic.as_str().into()),
    };
    let outcome = commit(node, caller, request.options, Command::Apps(command)).await?;
    await_brokers(node, &application, outcome.revision).await;
    let (own, began) = (
        api::ListKeysRequest { application: application.to_string(), topic: String::new() },
        Instant::now(),
    );
    let keys = loop {
        let keys = list(node, caller, &own).await.keys;
        if keys.iter().all(|key| key.pending_edges.is_empty()) || began.elapsed() > EDGES_LIMIT {
            break keys;
        }
        tokio::time::sleep(EDGES_PAUSE).await;
    };
    let (state, has_key) = (node.store.state(), keys.iter().any(|key| key.secrets > 0));
    let open = usage::grants(&state, caller, application.as_str(), "")
        .filter(|(.., grant)| has_key && grant.has_rights());
    Ok(api::RevokeKeyResponse {
        outcome: Some(outcome),
        key: keys.iter().find(|key| key.topic == request.topic).cloned(),
        open_topics: open.map(|(_, topic, _)| topic.to_string()).collect(),
        keys,
    })
}

pub(super) async fn list(
    node: &Node,
    caller: &TokenSpec,
    request: &api::ListKeysRequest,
) -> api::ListKeysResponse {
    let quorum = node.consensus.catch_up().await;
    let mut edges = node.key_edges().await;
    let state = node.store.state();
    let grants = usage::grants(&state, caller, &request.application, &request.topic);
    let mut keys = grants.filter_map(|(_, _, grant)| {
        let (id, key) = state.apps().keys().get_key_value(grant.key.as_ref()?)?;
        let edges = edges.remove(&id.to_string()).unwrap_or_default();
        Some(api::Key {
            topic_key: id.to_string(),
            application: key.application.to_string(),
            topic: key.topic.to_string(),
            secrets: key.secrets.len() as u32,
            expires_unix_ms: key.expires_at.map(|it| it.0),
            overlap_ends_unix_ms: key
                .secrets
                .iter()
                .filter(|secret| secret.number != key.issued)
                .filter_map(|secret| Some(secret.expires_at?.0))
                .max(),
            pending_clusters: state
                .apps()
                .pending_clusters(state.fleet(), key)
                .iter()
                .map(ToString::to_string)
                .collect(),
            pending_edges: edges.stale,
            edges: edges.using,
            used_unix_ms: key.last_used.map(|it| it.0),
        })
    });
    api::ListKeysResponse {
        keys: keys.by_ref().take(ROWS).collect(),
        truncated: keys.next().is_some(),
        quorum,
    }
}
