//! Renders the nodes, clusters and pairs for `tandem status`.

use serde_json::{Map, Value, json};
use tandem_core::base::Timestamp;
use tandem_core::fleet::LinkState;
use tandem_core::health::{BrokerState, Health};
use tandem_core::spec::{ClusterKind, Mode, SplitBrain, Sync};
use tandem_proto::v1::{ClusterStatus, NodeStatus, PairStatus, StatusResponse};
use tandem_server::to_do::{config_errors, verdict};

use super::fields::{attribution, attribution_json, bullets, enum_name, if_set};
use crate::output::table;

fn role(status: &StatusResponse, node: &NodeStatus) -> &'static str {
    match node {
        _ if node.name == status.leader => "leader",
        NodeStatus { voter: false, .. } => "learner",
        NodeStatus { witness: true, .. } => "witness",
        _ => "follower",
    }
}

pub(crate) fn json(status: &StatusResponse) -> Value {
    let nodes = status.nodes.iter().map(|node| {
        json!({
            "name": node.name,
            "site": node.site,
            "address": node.address,
            "role": role(status, node),
            "witness": node.witness,
            "reachable": node.reachable,
            "applied": node.reachable.then_some(node.applied),
            "machine_version": node.reachable.then_some(node.machine_version.max(1)),
        })
    });
    json!({
        "node": status.node,
        "quorum": status.quorum,
        "leader": if_set(&status.leader),
        "epoch": status.epoch,
        "revision": status.revision,
        "machine_version": status.machine_version.max(1),
        "freeze": attribution_json(&status.freeze),
        "route_count": status.route_count,
        "nodes": nodes.collect::<Vec<_>>(),
        "clusters": status.clusters.iter().map(cluster_json).collect::<Vec<_>>(),
        "pairs": status.pairs.iter().map(pair_json).collect::<Vec<_>>(),
    })
}

fn cluster_json(cluster: &ClusterStatus) -> Value {
    let overall = cluster.verdict.clone().unwrap_or_default();
    let brokers = overall.brokers.iter().map(|(broker, finding)| {
        json!({
            "name": broker,
            "state": enum_name::<BrokerState>(finding.state),
            "detail": finding.detail,
            "version": finding.version,
            "maintenance": attribution_json(&cluster.broker_maintenance.get(broker).cloned()),
        })
    });
    let seen = cluster.verdicts.iter().map(|(site, seen)| {
        (site.clone(), json!({ "health": enum_name::<Health>(seen.health), "detail": seen.detail }))
    });
    json!({
        "name": cluster.name,
        "site": cluster.site,
        "kind": enum_name::<ClusterKind>(cluster.kind),
        "health": enum_name::<Health>(overall.health),
        "detail": overall.detail,
        "config_errors": config_errors(cluster),
        "split_brain": enum_name::<SplitBrain>(cluster.split_brain),
        "maintenance": attribution_json(&cluster.maintenance),
        "seen_from": seen.collect::<Map<_, _>>(),
        "brokers": brokers.collect::<Vec<_>>(),
    })
}

fn pair_json(pair: &PairStatus) -> Value {
    let traffic = pair.traffic.iter().map(|site| {
        json!({ "site": site.site, "cluster": if_set(&site.cluster), "reason": site.reason, "switched_to": if_set(&site.switched_to) })
    });
    json!({
        "name": pair.name,
        "ready": pair.ready,
        "obstacles": pair.obstacles,
        "clusters": pair.clusters,
        "mode": enum_name::<Mode>(pair.mode),
        "freeze": attribution_json(&pair.freeze),
        "detached": attribution_json(&pair.detached),
        "closed": pair.closed,
        "sync": enum_name::<Sync>(pair.sync),
        "links": super::check::links_json(&pair.links),
        "drill": Some(pair.drill).filter(|id| *id != 0),
        "next_drill": pair.next_drill_unix_ms.map(|at| Timestamp(at).to_string()),
        "traffic": traffic.collect::<Vec<_>>(),
    })
}

pub(crate) fn text(status: &StatusResponse) -> String {
    let StatusResponse { node, leader, epoch, revision, route_count, .. } = status;
    let quorum = match status.quorum {
        true => format!("Quorum, led by {leader}."),
        false => format!(
            "NO QUORUM: {node} cannot reach a majority. Nothing can be changed, and this may be out of date."
        ),
    };
    let mut parts = vec![format!(
        "{quorum}\nEpoch {epoch}, revision {revision}, routes: {route_count}. Answered by {node}."
    )];

    let nodes = status.nodes.iter().map(|node| {
        let applied =
            if node.reachable { node.applied.to_string() } else { "unreachable".to_owned() };
        [
            node.name.clone(),
            node.site.clone(),
            node.address.clone(),
            role(status, node).to_owned(),
            applied,
        ]
    });
    parts.push(table(["NODE", "SITE", "ADDRESS", "ROLE", "APPLIED"], nodes));
    if status.clusters.is_empty() {
        parts.push("There are no clusters yet. Add them with `tandem apply -f FILE`.".to_owned());
    } else {
        parts.push(table(
            ["CLUSTER", "SITE", "BROKERS", "HEALTH"],
            status.clusters.iter().map(cluster_row),
        ));
        parts.push(table(
            ["PAIR", "READY", "SITE", "PUBLISHES TO", "WHY"],
            status.pairs.iter().flat_map(pair_rows),
        ));
    }
    let links = status.pairs.iter().flat_map(|pair| {
        pair.links.iter().map(move |link| {
            let dropped = match link.dropped_unknown {
                true => format!("unknown, at least {}", link.dropped),
                false => link.dropped.to_string(),
            };
            [
                pair.name.clone(),
                format!("{} to {}", link.from, link.to),
                enum_name::<LinkState>(link.state),
                dropped,
            ]
        })
    });
    if status.pairs.iter().any(|pair| !pair.links.is_empty()) {
        parts.push(table(["PAIR", "LINK", "STATE", "DROPPED"], links));
    }
    let notes = notes(status);
    if !notes.is_empty() {
        parts.push(format!("Notes:\n{}", bullets(&notes)));
    }
    parts.join("\n\n")
}

fn cluster_row(cluster: &ClusterStatus) -> [String; 4] {
    let overall = verdict(cluster.verdict.as_ref());
    let up = overall
        .brokers
        .values()
        .filter(|finding| matches!(finding.state, BrokerState::Confirming | BrokerState::Blocked));
    let other_verdicts = cluster
        .verdicts
        .iter()
        .map(|(site, form)| (site, verdict(Some(form))))
        .filter(|(_, seen)| seen.health != overall.health);
    let other_verdicts: String =
        other_verdicts.map(|(site, seen)| format!("; from {site}: {}", seen.summary())).collect();
    let brokers = match overall.health {
        Health::Unknown => "unknown".to_owned(),
        _ => format!("{} of {} up", up.count(), overall.brokers.len()),
    };
    let maintenance = if cluster.maintenance.is_some() { ", in maintenance" } else { "" };
    [
        cluster.name.clone(),
        cluster.site.clone(),
        brokers,
        overall.summary() + maintenance + &other_verdicts,
    ]
}

fn pair_rows(pair: &PairStatus) -> impl Iterator<Item = [String; 5]> {
    pair.traffic.iter().map(|site| {
        let (ready, cluster) =
            (if pair.ready { "yes" } else { "no" }, if_set(&site.cluster).unwrap_or("(paused)"));
        [
            pair.name.clone(),
            ready.to_owned(),
            site.site.clone(),
            cluster.to_owned(),
            site.reason.clone(),
        ]
    })
}

fn notes(status: &StatusResponse) -> Vec<String> {
    let mut notes: Vec<String> = status
        .freeze
        .iter()
        .map(|freeze| format!("automation was frozen for every pair {}", attribution(freeze)))
        .collect();
    let newest = status.nodes.iter().map(|node| node.machine_version).max().unwrap_or_default();
    if newest > status.machine_version.max(1) {
        let lagging = status.nodes.iter().filter(|node| node.machine_version < newest);
        let lagging: Vec<&String> = lagging.map(|node| &node.name).collect();
        notes.push(format!(
            "an upgrade is under way, and waits for {}",
            tandem_core::base::short_list(&lagging)
        ));
    }
    for cluster in &status.clusters {
        let name = &cluster.name;
        notes.extend(
            config_errors(cluster)
                .iter()
                .map(|error| format!("{name} has a configuration error: {error}")),
        );
        notes.extend(
            cluster
                .maintenance
                .iter()
                .map(|since| format!("{name} was put in maintenance {}", attribution(since))),
        );
        let brokers = cluster.broker_maintenance.iter();
        notes.extend(brokers.map(|(broker, since)| {
            format!("broker {broker} of {name} was put in maintenance {}", attribution(since))
        }));
    }
    for pair in &status.pairs {
        notes.extend(pair.freeze.iter().map(|freeze| {
            format!("automation was frozen for {} {}", pair.name, attribution(freeze))
        }));
        notes.extend(
            (pair.drill != 0).then(|| format!("drill {} of {} is running", pair.drill, pair.name)),
        );
        notes.extend(
            pair.closed.then(|| format!("{} is closed, and takes no new topics", pair.name)),
        );
        notes.extend((!pair.ready).then(|| {
            format!("{} is not ready to fail over: {}", pair.name, pair.obstacles.join("; "))
        }));
    }
    notes
}
