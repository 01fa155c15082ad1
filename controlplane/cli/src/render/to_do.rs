//! The "To do" list of `tandem status`: the steps that take an operator from a lost site back to a ready
//! pair.

use serde_json::{Value, json};
use shlex::try_quote;
use tandem_core::health::{ACCESS_REFUSED, Health};
use tandem_proto::v1::{ClusterKind, ClusterStatus, Edge, NewNode, PairStatus, StatusResponse};
use tandem_rabbitmq::PLUGINS;

use super::status::{config_errors, verdict};

pub(crate) struct Task {
    what: String,
    /// The command to run. Empty if Tandem does the step by itself, or cannot know the command.
    command: String,
}

fn task(what: String, command: impl Into<String>) -> Task {
    Task { what, command: command.into() }
}

/// Quotes `text` for a shell.
fn quoted(text: &str) -> String {
    try_quote(text).unwrap_or_default().into_owned()
}

fn for_nodes(status: &StatusResponse, tasks: &mut Vec<Task>) {
    let silent = Vec::from_iter(status.nodes.iter().filter(|node| !node.reachable));
    for node in &silent {
        let (name, file) = (&node.name, quoted(&format!("{}/node.toml", node.name)));
        let what = match node.voter {
            true => format!(
                "start node {name}; if its data is gone, first run `tandem node replace {name}`"
            ),
            false => format!("start node {name} on its host, with an empty data folder"),
        };
        tasks.push(task(what, format!("tandem serve --config {file}")));
    }
    if !status.quorum && !silent.is_empty() {
        let what = "or, if those nodes are permanently down, continue without them".to_owned();
        tasks.push(task(what, "tandem recover --yes --reason TEXT"));
    }
    for NewNode { name, site, address, witness } in &status.lost_nodes {
        let what = format!(
            "add node {name} again, or remove it for good with `tandem node remove {name}`"
        );
        let [name, site, address] = [name, site, address].map(|it| quoted(it));
        let witness = if *witness { " --witness" } else { "" };
        let add =
            format!("tandem node add {name} --site {site} --address {address}{witness} --dir DIR");
        tasks.push(task(what, add));
    }
}

fn for_cluster(cluster: &ClusterStatus, pair: Option<&PairStatus>, tasks: &mut Vec<Task>) {
    let (name, errors) = (&cluster.name, config_errors(cluster).join("\n"));
    let is_rabbitmq = cluster.kind() != ClusterKind::Rocketmq;
    let before = tasks.len();
    if verdict(cluster.verdict.as_ref()).health == Health::Down {
        tasks.push(task(format!("start the brokers of {name}, with their data or empty"), ""));
    }
    if is_rabbitmq && PLUGINS.iter().any(|plugin| errors.contains(plugin)) {
        let plugins = PLUGINS.join(" ");
        let what = format!("enable the plugins on each broker of {name}");
        tasks.push(task(what, format!("rabbitmq-plugins enable {plugins}")));
    }
    if is_rabbitmq && errors.contains(&format!("{ACCESS_REFUSED} - Login")) {
        let what =
            format!("create Tandem's user on {name}, with the password from your fleet file");
        let user = quoted(&cluster.username);
        let add = format!(
            "rabbitmqctl add_user {user} && rabbitmqctl set_user_tags {user} administrator"
        );
        tasks.push(task(what, add));
    }
    if pair.is_some_and(|pair| pair.unfilled.contains(name)) {
        tasks.push(task(
            format!("wait while Tandem copies the topology to {name}, or check what is blocking the copy"),
            "tandem check",
        ));
    }
    if cluster.maintenance.is_some() && tasks.len() == before {
        let end = format!("tandem maintenance end {}", quoted(name));
        tasks.push(task(format!("end the maintenance of {name} when you are done"), end));
    }
}

fn for_edges(status: &StatusResponse, edges: &[Edge], tasks: &mut Vec<Task>) {
    let absent = Vec::from_iter(edges.iter().filter(|it| !it.connected).map(|it| &it.name));
    if !absent.is_empty() {
        let names = tandem_core::base::short_list(&absent);
        let what = format!(
            "restart {names} with a context file that lists the nodes above, unless you stopped it on purpose"
        );
        tasks.push(task(what, "systemctl restart tandem-proxy"));
    }
    let is_rebuilt = |site: &&String| {
        status.lost_nodes.iter().any(|node| node.site == **site)
            || status.nodes.iter().any(|node| node.site == **site && !node.voter)
    };
    let sites = status.clusters.iter().map(|cluster| &cluster.site).filter(is_rebuilt);
    for site in std::collections::BTreeSet::from_iter(sites) {
        if !edges.is_empty() && edges.iter().all(|edge| edge.site != *site) {
            let start = format!("tandem proxy --site {} --listen HOST:PORT", quoted(site));
            tasks.push(task(format!("start the proxies of {site}"), start));
        }
    }
}

pub(crate) fn list(status: &StatusResponse, edges: &[Edge]) -> Vec<Task> {
    let mut tasks = Vec::new();
    for_nodes(status, &mut tasks);
    for cluster in &status.clusters {
        let pair = status.pairs.iter().find(|pair| pair.clusters.contains(&cluster.name));
        if pair.is_none_or(|pair| pair.detached.is_none()) {
            for_cluster(cluster, pair, &mut tasks);
        }
    }
    for PairStatus { name, .. } in status.pairs.iter().filter(|pair| pair.awaits_fencing) {
        let what = format!(
            "make sure that no old node or edge can publish to {name}, then choose the cluster for its publishers"
        );
        tasks.push(task(
            what,
            format!("tandem switch {} --to CLUSTER --old-side-fenced", quoted(name)),
        ));
    }
    for_edges(status, edges, &mut tasks);
    tasks
}

pub(crate) fn json(tasks: &[Task]) -> Value {
    tasks
        .iter()
        .map(|it| json!({ "what": it.what, "command": super::fields::if_set(&it.command) }))
        .collect()
}

pub(crate) fn text(tasks: &[Task]) -> String {
    let lines = tasks.iter().map(|Task { what, command }| match command.as_str() {
        "" => format!("\n  - {what}"),
        _ => format!("\n  - {what}:\n      {command}"),
    });
    if tasks.is_empty() {
        String::new()
    } else {
        format!("\n\nTo do:{}", lines.collect::<String>())
    }
}
