//! Applications, their requests, their keys and their usage.

use serde_json::{Value, json};
use tandem_proto::v1 as api;

use super::{name, order_json, time, warn_without_quorum};
use crate::output::{Output, table};

fn warn(quorum: bool, truncated: bool) {
    warn_without_quorum(quorum);
    if truncated {
        eprintln!("warning: more match than are shown; narrow it with --app or --topic");
    }
}

pub(crate) fn applications(
    answer: &api::ListApplicationsResponse,
    out: Output,
) -> anyhow::Result<()> {
    warn_without_quorum(answer.quorum);
    let all = answer.applications.iter().map(|one| json!({ "name": one.name, "owner": one.owner, "created": order_json(&one.created), "topics": one.topics }));
    let rows = answer
        .applications
        .iter()
        .map(|one| [one.name.clone(), one.owner.clone(), tandem_core::some(&one.topics)]);
    out.print(
        json!({ "quorum": answer.quorum, "applications": all.collect::<Vec<_>>() }),
        table(["NAME", "OWNER", "TOPICS"], rows),
    )
}

/// All that an approval would grant, since it is approved from this.
fn wish_text(wish: &api::Wish) -> String {
    let bindings = wish.bindings.iter().map(|one| format!("{}={}", one.queue, one.routing_key));
    let parts = [
        ("adopts", if wish.adopt { "what exists".into() } else { String::new() }),
        ("pair", wish.pair().to_owned()),
        ("vhost", wish.vhost().to_owned()),
        ("type", wish.exchange_type().to_owned()),
        ("queues", wish.queues.join(" ")),
        ("bindings", bindings.collect::<Vec<_>>().join(" ")),
        ("producers", wish.producers.join(" ")),
        ("consumers", wish.consumers.join(" ")),
        ("rate", if wish.rate > 0 { wish.rate.to_string() } else { String::new() }),
    ];
    let given = parts.iter().filter(|(_, value)| !value.is_empty());
    given.map(|(what, value)| format!("{what} {value}")).collect::<Vec<_>>().join("; ")
}

pub(crate) fn requests(answer: &api::ListRequestsResponse, out: Output) -> anyhow::Result<()> {
    warn_without_quorum(answer.quorum);
    let (mut all, mut rows) = (Vec::new(), Vec::new());
    for request in &answer.requests {
        let (wish, decision) =
            (request.wish.clone().unwrap_or_default(), request.decision.as_ref());
        let state =
            decision.map_or("pending", |it| if it.approved { "approved" } else { "rejected" });
        let decided = decision.and_then(|decision| decision.order.clone());
        let bindings = wish
            .bindings
            .iter()
            .map(|one| json!({ "queue": one.queue, "routing_key": one.routing_key }));
        all.push(json!({
            "id": request.id, "state": state, "topic": wish.topic, "pair": wish.pair, "vhost": wish.vhost,
            "exchange_type": wish.exchange_type, "queues": wish.queues, "bindings": bindings.collect::<Vec<_>>(),
            "producers": wish.producers, "consumers": wish.consumers, "rate": wish.rate, "adopt": wish.adopt,
            "asked": order_json(&request.asked), "notified": request.notified, "decided": order_json(&decided),
            "placement": decision.and_then(|decision| name(&decision.placement)),
        }));
        let last =
            decided.as_ref().or(request.asked.as_ref()).map(super::order).unwrap_or_default();
        rows.push([
            request.id.to_string(),
            wish.topic.clone(),
            wish_text(&wish),
            format!("{state}, {last}"),
        ]);
    }
    out.print(
        json!({ "quorum": answer.quorum, "requests": all }),
        table(["ID", "TOPIC", "ASKS FOR", "STATE"], rows),
    )
}

pub(crate) fn key_json(key: &api::Key) -> Value {
    json!({
        "topic_key": key.topic_key, "application": key.application, "topic": key.topic,
        "revoked": key.secrets == 0, "secrets": key.secrets, "overlap_ends": time(key.overlap_ends_unix_ms),
        "pending_clusters": key.pending_clusters, "pending_edges": key.pending_edges,
    })
}

pub(crate) fn key_state(key: &api::Key) -> String {
    let state = match (key.secrets, time(key.overlap_ends_unix_ms)) {
        (0, _) => "revoked".to_owned(),
        (_, Some(end)) => format!("in force, with an old secret until {end}"),
        (_, None) => "in force".to_owned(),
    };
    let pending: Vec<&String> = key.pending_clusters.iter().chain(&key.pending_edges).collect();
    if pending.is_empty() {
        state
    } else {
        format!("{state}, but PENDING on {}", tandem_core::some(&pending))
    }
}

pub(crate) fn keys(answer: &api::ListKeysResponse, out: Output) -> anyhow::Result<()> {
    warn(answer.quorum, answer.truncated);
    let all: Vec<Value> = answer.keys.iter().map(key_json).collect();
    let rows = answer.keys.iter().map(|key| {
        [key.application.clone(), key.topic.clone(), key.topic_key.clone(), key_state(key)]
    });
    out.print(
        json!({ "quorum": answer.quorum, "truncated": answer.truncated, "keys": all }),
        table(["APP", "TOPIC", "TOPIC KEY", "STATE"], rows),
    )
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
        "used": time(grant.used_unix_ms), "unused": grant.unused, "instances": instances.collect::<Vec<_>>(),
    })
}

pub(crate) fn usage(answer: &api::GetUsageResponse, out: Output) -> anyhow::Result<()> {
    warn(answer.quorum, answer.truncated);
    let rows = answer.grants.iter().map(|grant| {
        let publishes = grant
            .produces
            .then(|| format!("{:.0}/s of {} promised", grant.publish_rate, grant.promised_rate));
        let consumes = (!grant.consumes.is_empty()).then(|| {
            format!("{:.0}/s from {}", grant.consume_rate, tandem_core::some(&grant.consumes))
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
            (false, _) => tandem_core::some(&edges),
        };
        [
            grant.topic.clone(),
            grant.application.clone(),
            grant.owner.clone(),
            publishes.unwrap_or_default(),
            consumes.unwrap_or_default(),
            limit,
            runs,
        ]
    });
    let all: Vec<Value> = answer.grants.iter().map(grant_json).collect();
    out.print(
        json!({ "quorum": answer.quorum, "truncated": answer.truncated, "grants": all }),
        table(["TOPIC", "APP", "OWNER", "PUBLISHES", "CONSUMES", "LIMIT", "RUNS ON"], rows),
    )
}
