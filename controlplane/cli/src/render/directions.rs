//! Renders a route's directions.

use serde_json::{Value, json};
use tandem_core::health::{BrokerState, Health};
use tandem_core::spec::{ClusterKind, Spread};
use tandem_proto::v1::{ClusterView, Directions, Target};

use super::fields::enum_name;
use crate::output::table;

const NO_QUORUM: &str = " (no quorum: this may be out of date)";

pub(crate) fn json(directions: &Directions) -> Value {
    let targets = |targets: &[Target]| -> Vec<Value> {
        let target = |to: &Target| json!({ "cluster": to.cluster, "pair": to.pair, "weight": to.weight, "endpoints": to.endpoints, "leased": to.leased, "brokers": to.brokers });
        targets.iter().map(target).collect()
    };
    json!({
        "route": directions.route,
        "site": directions.site,
        "vhost": directions.vhost,
        "publish": targets(&directions.publish),
        "fallback": targets(&directions.fallback),
        "consume": targets(&directions.consume),
        "consume_uncopied": targets(&directions.consume_uncopied),
        "clusters": directions.clusters.iter().map(cluster).collect::<Vec<_>>(),
        "epoch": directions.epoch,
        "epoch_id": directions.epoch_id,
        "revision": directions.revision,
        "quorum": directions.quorum,
        "reason": directions.reason,
        "overlay": directions.overlay, "topic": directions.topic,
        "kind": enum_name::<ClusterKind>(directions.kind),
        "rocketmq_topic": super::fields::if_set(&directions.rocketmq_topic), "weights": directions.weights, "spread": enum_name::<Spread>(directions.spread),
    })
}

fn cluster(view: &ClusterView) -> Value {
    let brokers = view.brokers.iter().map(|broker| {
        let rocketmq = broker.rocketmq.as_ref().map(|it| json!({ "alias": it.alias, "slaves": it.slaves, "stage": it.stage, "ordered_topics": it.ordered_topics, "successor": super::fields::if_set(&it.successor) }));
json!({ "name": broker.name, "endpoint": broker.endpoint, "state": enum_name::<BrokerState>(broker.state), "maintenance": broker.maintenance, "rocketmq": rocketmq })
    });
    json!({
        "name": view.name,
        "pair": view.pair,
        "site": view.site,
        "health": enum_name::<Health>(view.health),
        "maintenance": view.maintenance,
        "brokers": brokers.collect::<Vec<_>>(),
    })
}

pub(crate) fn text(directions: &Directions) -> String {
    let uses = [
        ("publish", &directions.publish),
        ("fall back", &directions.fallback),
        ("consume", &directions.consume),
    ];
    let rows = uses.into_iter().flat_map(|(purpose, targets)| {
        targets.iter().map(move |to| {
            [
                purpose.to_owned(),
                to.cluster.clone(),
                to.pair.clone(),
                to.weight.to_string(),
                if to.brokers.is_empty() { &to.endpoints } else { &to.brokers }.join(" "),
            ]
        })
    });
    let Directions { route, site, vhost, epoch, revision, reason, .. } = directions;
    let vhost = match directions.kind() {
        tandem_proto::v1::ClusterKind::Rocketmq => String::new(),
        _ => format!("vhost {vhost}, "),
    };
    let flag = if directions.quorum { "" } else { NO_QUORUM };
    let table = table(["TO", "CLUSTER", "PAIR", "WEIGHT", "ENDPOINTS"], rows);
    format!(
        "Route {route} in {site}: {vhost}epoch {epoch}, revision {revision}{flag}\n{table}\nWhy: {reason}"
    )
}

pub(crate) fn line(directions: &Directions) -> String {
    let names = |targets: &[Target]| match targets {
        [] => "none".to_owned(),
        _ => targets.iter().map(|to| to.cluster.as_str()).collect::<Vec<_>>().join(","),
    };
    let [publish, fallback, consume] =
        [&directions.publish, &directions.fallback, &directions.consume]
            .map(|targets| names(targets));
    let (now, flag) = (
        humantime::format_rfc3339_millis(std::time::SystemTime::now()),
        if directions.quorum { "" } else { NO_QUORUM },
    );
    format!(
        "{now}  revision {}  publish {publish}  fall back {fallback}  consume {consume}  {}{flag}",
        directions.revision, directions.reason
    )
}
