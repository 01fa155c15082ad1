//! What is left for an operator to do, as `tandem status` and the console list it.

use shlex::try_quote;
use tandem_core::base::Timestamp;
use tandem_core::health::{ACCESS_REFUSED, Health, Verdict};
use tandem_proto::v1::{ClusterKind, ClusterStatus, Edge, NewNode, PairStatus, StatusResponse};
use tandem_rabbitmq::PLUGINS;

use tandem_wire::Wire;

/// One step.
pub struct Task {
    /// What to do.
    pub what: String,
    /// The command to run. Empty if Tandem does the step by itself, or cannot know the command.
    pub command: String,
}

fn task(what: String, command: impl Into<String>) -> Task {
    Task { what, command: command.into() }
}

/// Reads a verdict. One that is missing is unknown.
pub fn verdict(form: Option<&tandem_proto::v1::Verdict>) -> Verdict {
    form.and_then(|form| Verdict::from_wire(form.clone()).ok()).unwrap_or_default()
}

/// Returns the configuration errors that any site has found on the cluster.
pub fn config_errors(cluster: &ClusterStatus) -> Vec<String> {
    let all = cluster
        .verdicts
        .values()
        .flat_map(|form| Vec::from_iter(verdict(Some(form)).config_errors()));
    let all = all.chain(Some(cluster.census_trouble.clone()).filter(|it| !it.is_empty()));
    std::collections::BTreeSet::from_iter(all).into_iter().collect()
}

/// Quotes `text` for a shell.
pub(crate) fn quoted(text: &str) -> String {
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
    match verdict(cluster.verdict.as_ref()).health {
        Health::Down => {
            tasks.push(task(format!("start the brokers of {name}, with their data or empty"), ""))
        }
        Health::Healthy | Health::Unknown => {}
        health => tasks.push(task(format!("on {name}, {}", health.remedy()), "")),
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
    if !errors.is_empty() && tasks.len() == before {
        tasks.push(task(format!("mend the configuration error of {name}"), ""));
    }
    for broker in cluster.broker_maintenance.keys() {
        let end = format!("tandem maintenance end {} --broker {}", quoted(name), quoted(broker));
        tasks.push(task(format!("end the maintenance of broker {broker} when you are done"), end));
    }
    if cluster.maintenance.is_some() && tasks.len() == before {
        let end = format!("tandem maintenance end {}", quoted(name));
        tasks.push(task(format!("end the maintenance of {name} when you are done"), end));
    }
}

fn for_pair(status: &StatusResponse, pair: &PairStatus, tasks: &mut Vec<Task>) {
    let (name, argument) = (&pair.name, quoted(&pair.name));
    if pair.awaits_fencing {
        let what = format!(
            "make sure that no old node or edge can publish to {name}, then choose the cluster for its publishers"
        );
        tasks.push(task(what, format!("tandem switch {argument} --to CLUSTER --old-side-fenced")));
    }
    if pair.freeze.is_some() {
        tasks.push(task(
            format!("end the freeze of {name}, which cannot fail over until then"),
            format!("tandem unfreeze {argument}"),
        ));
    }
    if pair.traffic.iter().any(|it| !it.switched_to.is_empty()) {
        tasks.push(task(
            format!("end the switch of {name} when you are done"),
            format!("tandem switch {argument} --auto"),
        ));
    }
    let mut own = status.clusters.iter().filter(|it| pair.clusters.contains(&it.name));
    let is_well = own.all(|it| {
        verdict(it.verdict.as_ref()).health == Health::Healthy && it.maintenance.is_none()
    });
    let is_frozen = status.freeze.is_some() || pair.freeze.is_some();
    if !pair.ready
        && is_well
        && !is_frozen
        && status.quorum
        && pair.clusters.len() > 1
        && pair.unfilled.is_empty()
    {
        tasks.push(task(
            format!("if {name} stays not ready, see what to mend"),
            format!("tandem check {argument}"),
        ));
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

/// Returns the steps, the most urgent first.
pub fn list(status: &StatusResponse, edges: &[Edge]) -> Vec<Task> {
    let mut tasks = Vec::new();
    for_nodes(status, &mut tasks);
    for cluster in &status.clusters {
        let pair = status.pairs.iter().find(|pair| pair.clusters.contains(&cluster.name));
        if pair.is_none_or(|pair| pair.detached.is_none()) {
            for_cluster(cluster, pair, &mut tasks);
        }
    }
    tasks.extend(status.freeze.is_some().then(|| {
        task("end the freeze, since no pair can fail over until then".into(), "tandem unfreeze")
    }));
    status
        .pairs
        .iter()
        .filter(|it| it.detached.is_none())
        .for_each(|pair| for_pair(status, pair, &mut tasks));
    for_edges(status, edges, &mut tasks);
    tasks.extend(status.expiring.iter().map(|it| {
        task(format!("replace {}, which ends at {}", it.what, Timestamp(it.unix_ms)), &it.command)
    }));
    tasks
}
