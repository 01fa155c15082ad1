//! Renders applications, their access requests, their keys and their usage.

use serde_json::{Value, json};
use tandem_proto::v1 as api;

use super::fields::{attribution_json, if_set, time, warn_without_quorum};
use crate::output::{Output, table};

fn warn(quorum: bool, truncated: bool) {
    warn_without_quorum(quorum);
    if truncated {
        eprintln!("warning: the list is truncated; narrow it with --app or --topic");
    }
}

pub(crate) fn applications(
    answer: &api::ListApplicationsResponse,
    out: Output,
) -> anyhow::Result<()> {
    warn_without_quorum(answer.quorum);
    let all = answer.applications.iter().map(|one| json!({ "name": one.name, "owner": one.owner, "created": attribution_json(&one.created), "topics": one.topics }));
    let rows = answer.applications.iter().map(|one| {
        [one.name.clone(), one.owner.clone(), tandem_core::base::short_list(&one.topics)]
    });
    out.print(
        json!({ "quorum": answer.quorum, "applications": all.collect::<Vec<_>>() }),
        table(["NAME", "OWNER", "TOPICS"], rows),
    )
}

/// Describes everything that a request asks for. Nothing may be left out, because operators approve from
/// this text.
fn request_text(spec: &api::Wish, total_rate: u64) -> String {
    let bindings = spec.bindings.iter().map(|one| format!("{}={}", one.queue, one.routing_key));
    let parts = [
        ("adopts", if spec.adopt { "what exists".into() } else { String::new() }),
        ("pair", spec.pair().to_owned()),
        ("vhost", spec.vhost().to_owned()),
        ("type", spec.exchange_type().to_owned()),
        ("queues", spec.queues.join(" ")),
        ("bindings", bindings.collect::<Vec<_>>().join(" ")),
        ("producers", spec.producers.join(" ")),
        ("consumers", spec.consumers.join(" ")),
        ("rate", if spec.rate > 0 { spec.rate.to_string() } else { String::new() }),
        (
            "with the topic's other rates",
            if spec.rate > 0 && total_rate > spec.rate {
                total_rate.to_string()
            } else {
                String::new()
            },
        ),
    ];
    let given = parts.iter().filter(|(_, value)| !value.is_empty());
    given.map(|(what, value)| format!("{what} {value}")).collect::<Vec<_>>().join("; ")
}

pub(crate) fn requests(answer: &api::ListRequestsResponse, out: Output) -> anyhow::Result<()> {
    warn_without_quorum(answer.quorum);
    let (mut all, mut rows) = (Vec::new(), Vec::new());
    for request in &answer.requests {
        let (spec, decision) =
            (request.wish.clone().unwrap_or_default(), request.decision.as_ref());
        let state =
            decision.map_or("pending", |it| if it.approved { "approved" } else { "rejected" });
        let decided = decision.and_then(|decision| decision.order.clone());
        let bindings = spec
            .bindings
            .iter()
            .map(|one| json!({ "queue": one.queue, "routing_key": one.routing_key }));
        all.push(json!({
            "id": request.id, "state": state, "topic": spec.topic, "pair": spec.pair, "vhost": spec.vhost,
            "exchange_type": spec.exchange_type, "queues": spec.queues, "bindings": bindings.collect::<Vec<_>>(),
            "producers": spec.producers, "consumers": spec.consumers, "rate": spec.rate, "total_rate": decision.is_none().then_some(request.total_rate), "adopt": spec.adopt,
            "asked": attribution_json(&request.asked), "notified": request.notified, "decided": attribution_json(&decided),
            "placement": decision.and_then(|decision| if_set(&decision.placement)),
        }));
        let last = decided
            .as_ref()
            .or(request.asked.as_ref())
            .map(super::fields::attribution)
            .unwrap_or_default();
        rows.push([
            request.id.to_string(),
            spec.topic.clone(),
            request_text(&spec, request.total_rate),
            format!("{state}, {last}"),
        ]);
    }
    out.print(
        json!({ "quorum": answer.quorum, "requests": all }),
        table(["ID", "TOPIC", "ASKS FOR", "STATE"], rows),
    )
}

fn key_json(key: &api::Key) -> Value {
    json!({
        "topic_key": key.topic_key, "application": key.application, "topic": key.topic,
        "revoked": key.secrets == 0, "expires": time(key.expires_unix_ms), "secrets": key.secrets, "overlap_ends": time(key.overlap_ends_unix_ms),
        "pending_clusters": key.pending_clusters, "pending_edges": key.pending_edges,
        "used": time(key.used_unix_ms), "edges": key.edges,
    })
}

fn key_state(key: &api::Key) -> String {
    let state = match (key.secrets, time(key.overlap_ends_unix_ms)) {
        (0, _) if key.expires_unix_ms.is_some() => "expired".to_owned(),
        (0, _) => "revoked".to_owned(),
        (_, Some(end)) => format!("in force, with an old secret until {end}"),
        (_, None) => "in force".to_owned(),
    };
    let pending: Vec<&String> = key.pending_clusters.iter().chain(&key.pending_edges).collect();
    if pending.is_empty() {
        state
    } else {
        format!("{state}, but PENDING on {}", tandem_core::base::short_list(&pending))
    }
}

fn keys_table(keys: &[api::Key]) -> String {
    let rows = keys.iter().map(|key| {
        let used = match time(key.used_unix_ms) {
            _ if !key.edges.is_empty() => {
                format!("within the last minute, on {}", tandem_core::base::short_list(&key.edges))
            }
            Some(at) => format!("within a day after {at}"),
            None => "never seen at a proxy or an SDK".to_owned(),
        };
        let never = if key.secrets == 0 { "" } else { "never" };
        let expires = time(key.expires_unix_ms).unwrap_or_else(|| never.to_owned());
        [
            key.application.clone(),
            key.topic.clone(),
            key.topic_key.clone(),
            key_state(key),
            expires,
            used,
        ]
    });
    table(["APP", "TOPIC", "TOPIC KEY", "STATE", "EXPIRES", "LAST USE"], rows)
}

pub(crate) fn keys(answer: &api::ListKeysResponse, out: Output) -> anyhow::Result<()> {
    warn(answer.quorum, answer.truncated);
    let all: Vec<Value> = answer.keys.iter().map(key_json).collect();
    out.print(
        json!({ "quorum": answer.quorum, "truncated": answer.truncated, "keys": all }),
        keys_table(&answer.keys),
    )
}

/// Prints a revocation with the application's other keys, since each of those opens all its topics.
pub(crate) fn revoked(
    app: &str,
    answer: &api::RevokeKeyResponse,
    out: Output,
) -> anyhow::Result<()> {
    let mut json = answer.key.as_ref().map_or(json!({}), key_json);
    (json["keys"], json["open_topics"]) =
        (answer.keys.iter().map(key_json).collect(), json!(answer.open_topics));
    let this = answer
        .key
        .as_ref()
        .map(|key| format!("The key of {app} for {} is {}.", key.topic, key_state(key)));
    let left = match answer.open_topics.as_slice() {
        [] => format!("{app} has no key in force."),
        open => format!(
            "{app} can still use {} with its other keys. `--all` revokes those too.",
            tandem_core::base::short_list(open)
        ),
    };
    out.print(
        json,
        Vec::from_iter(this.into_iter().chain([keys_table(&answer.keys), left])).join("\n\n"),
    )
}

/// Returns where to connect to, what to publish to and what to read.
pub(crate) fn guide(it: &api::DescribeAccessResponse) -> (Value, String) {
    let proxies = Vec::from_iter(it.proxies.iter().map(|it| format!("{} in {}", it.url, it.site)));
    let mut lines = vec![(
        "Proxies",
        if proxies.is_empty() { "none is running".to_owned() } else { proxies.join(", ") },
    )];
    if it.produces {
        lines.push(("Exchange", format!("{} ({})", it.exchange, it.exchange_type)));
        lines.extend(
            it.bindings
                .iter()
                .map(|it| ("Routing key", format!("{:?} reaches {}", it.routing_key, it.queue))),
        );
    }
    lines.extend(it.consumes.iter().map(|queue| ("Queue", queue.clone())));
    let json = json!({
        "topic_key": it.topic_key, "vhost": it.vhost, "exchange": it.exchange, "exchange_type": it.exchange_type,
        "routing_key": it.routing_key, "produces": it.produces, "consumes": it.consumes,
        "bindings": it.bindings.iter().map(|it| json!({ "queue": it.queue, "routing_key": it.routing_key })).collect::<Value>(),
        "proxies": it.proxies.iter().map(|it| json!({ "site": it.site, "url": it.url })).collect::<Value>(),
        "snippets": it.snippets.iter().map(|it| json!({ "kind": it.kind, "file": it.file, "text": it.text })).collect::<Value>(),
    });
    let lines =
        lines.into_iter().map(|(label, value)| format!("{:<23} {value}", format!("{label}:")));
    (json, Vec::from_iter(lines).join("\n"))
}

fn grant_json(grant: &api::GrantUsage) -> Value {
    let instances = grant.instances.iter().map(|one| {
        let usage = one.usage.clone().unwrap_or_default();
        json!({
            "edge": one.edge, "site": one.site, "connections": usage.connections,
            "publish_rate": usage.publish_rate, "consume_rate": usage.consume_rate,
        })
    });
    let limit = grant.limit.unwrap_or_default();
    json!({
        "topic": grant.topic, "application": grant.application, "owner": grant.owner,
        "produces": grant.produces, "consumes": grant.consumes, "promised_rate": grant.promised_rate,
        "publish_rate": grant.publish_rate, "consume_rate": grant.consume_rate,
        "limit": { "rate": limit.rate, "warn_only": limit.warn_only, "stopped": limit.stopped },
        "used": time(grant.used_unix_ms), "unused": grant.unused, "unroutable": grant.unroutable, "instances": instances.collect::<Vec<_>>(),
    })
}

pub(crate) fn usage(answer: &api::GetUsageResponse, out: Output) -> anyhow::Result<()> {
    warn(answer.quorum, answer.truncated);
    let rows = answer.grants.iter().map(|grant| {
        let publishes = grant
            .produces
            .then(|| format!("{:.0}/s of {} promised", grant.publish_rate, grant.promised_rate));
        let consumes = (!grant.consumes.is_empty()).then(|| {
            format!(
                "{:.0}/s from {}",
                grant.consume_rate,
                tandem_core::base::short_list(&grant.consumes)
            )
        });
        let limit = match grant.limit.unwrap_or_default() {
            api::RateLimit { stopped: true, .. } => "STOPPED".to_owned(),
            api::RateLimit { rate: Some(rate), warn_only, .. } => {
                format!("{rate}/s{}", if warn_only { ", warns only" } else { "" })
            }
            _ => String::new(),
        };
        let edges: Vec<&String> = grant.instances.iter().map(|one| &one.edge).collect();
        let runs = match (grant.unused, time(grant.used_unix_ms)) {
            (true, Some(used)) => format!("UNUSED since {used}"),
            (true, None) => "NEVER USED".to_owned(),
            (false, _) => tandem_core::base::short_list(&edges),
        };
        [
            grant.topic.clone(),
            grant.application.clone(),
            grant.owner.clone(),
            publishes.unwrap_or_default(),
            consumes.unwrap_or_default(),
            grant.unroutable.to_string(),
            limit,
            runs,
        ]
    });
    let all: Vec<Value> = answer.grants.iter().map(grant_json).collect();
    out.print(
        json!({ "quorum": answer.quorum, "truncated": answer.truncated, "grants": all }),
        table(
            ["TOPIC", "APP", "OWNER", "PUBLISHES", "CONSUMES", "UNROUTABLE", "LIMIT", "RUNS ON"],
            rows,
        ),
    )
}
