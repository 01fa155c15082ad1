//! Finds the mistakes in a fleet file that can be seen without the state, before the file enters the
//! log.

use std::collections::BTreeSet;

use url::Url;

use super::problems::Problems;
use super::types::{ClusterKind, ClusterSpec, Failback, FleetSpec, PairSpec, RouteSpec, Sync};
use crate::base::{Refusal, check_length, check_name, check_site_name, check_text, limits};

/// Checks the names, URLs and limits in a fleet file. References between objects are checked later,
/// against the state, when the file is applied.
pub fn check_fleet(fleet: &FleetSpec) -> Result<(), Refusal> {
    let mut problems = Problems::default();
    problems.check_count("", "site", fleet.sites.len(), limits::SITES);
    problems.check_count("", "cluster", fleet.clusters.len(), limits::CLUSTERS);
    problems.check_count("", "pair", fleet.pairs.len(), limits::CLUSTERS);
    problems.check_count("", "route", fleet.routes.len(), limits::ROUTES);
    for (i, site) in fleet.sites.iter().enumerate() {
        problems.add_if_err(&format!("site[{i}]"), "name", check_site_name(site.as_str()));
    }
    for (i, spec) in fleet.clusters.iter().enumerate() {
        check_cluster_spec(spec, &format!("cluster[{i}]"), &mut problems);
    }
    for (i, spec) in fleet.pairs.iter().enumerate() {
        check_pair_spec(spec, &format!("pair[{i}]"), &mut problems);
    }
    for (i, spec) in fleet.routes.iter().enumerate() {
        check_route_spec(spec, &format!("route[{i}]"), &mut problems);
    }
    problems.check_unique("site", fleet.sites.iter().map(|site| site.as_str()));
    problems.check_unique("cluster", fleet.clusters.iter().map(|spec| spec.name.as_str()));
    problems.check_unique("pair", fleet.pairs.iter().map(|spec| spec.name.as_str()));
    problems.check_unique("route", fleet.routes.iter().map(|spec| spec.name.as_str()));
    problems.into_result(Refusal::Invalid)
}

/// Checks the names and limits of one route, as [`check_fleet`] does.
pub fn check_route(spec: &RouteSpec) -> Result<(), Refusal> {
    let mut problems = Problems::default();
    check_route_spec(spec, "", &mut problems);
    problems.into_result(Refusal::Invalid)
}

fn check_short_text(text: &str) -> Result<(), String> {
    check_length(text, limits::SHORT_TEXT_BYTES)?;
    check_text(text, limits::SHORT_TEXT_BYTES)
}

fn check_cluster_spec(spec: &ClusterSpec, at: &str, problems: &mut Problems) {
    problems.add_if_err(at, "name", check_name(spec.name.as_str()));
    problems.add_if_err(at, "site", check_site_name(spec.site.as_str()));
    super::rocketmq::check_cluster(spec, at, problems);
    if spec.kind == ClusterKind::Rocketmq {
        return;
    }
    problems.add_if_err(at, "username", check_short_text(&spec.username));
    problems.add_if_err(at, "probe_vhost", check_short_text(&spec.probe_vhost));
    let is_query = |c: char| c.is_ascii_alphanumeric() || "-._~/=&%:".contains(c);
    if spec.link_options.len() > limits::TEXT_BYTES || !spec.link_options.chars().all(is_query) {
        problems.add(
            at,
            "link_options",
            "must be a URI query string, such as cacertfile=/etc/ca.pem&verify=verify_peer",
        );
    } else if spec.link_options.contains("password") {
        problems.add(at, "link_options", "must not hold a password, since it is stored and shown");
    }
    if !spec.ca_pem.is_empty() {
        problems.add_if_err(at, "ca_pem", check_length(&spec.ca_pem, limits::CA_BYTES));
    }
    let capacity = [
        ("capacity.messages_per_second", spec.capacity.messages_per_second),
        ("capacity.queues", spec.capacity.queues),
        ("capacity.connections", spec.capacity.connections),
    ];
    for (field, _) in capacity.into_iter().filter(|(_, value)| *value == Some(0)) {
        problems.add(at, field, "must be above zero; leave it out if it is not known");
    }
    if spec.brokers.is_empty() {
        problems.add(at, "brokers", "must list at least one broker");
    }
    problems.check_count(at, "brokers", spec.brokers.len(), limits::BROKERS);
    let (mut addresses, mut names) = (BTreeSet::new(), BTreeSet::new());
    for (i, broker) in spec.brokers.iter().enumerate() {
        let at = format!("{at}.brokers[{i}]");
        problems.add_if_err(&at, "management", parse_url(&broker.management, ["http", "https"]));
        // The default name comes from the address. Checking it too would report one mistake twice.
        let Some(address) = problems.add_if_err(&at, "amqp", endpoint_address(&broker.amqp)) else {
            continue;
        };
        if !addresses.insert(address.clone()) {
            problems.add(&at, "amqp", format!("{address} is listed twice"));
        } else if problems.add_if_err(&at, "name", check_name(broker.name.as_str())).is_some()
            && !names.insert(&broker.name)
        {
            problems.add(&at, "name", format!("{} is listed twice", broker.name));
        }
    }
}

/// Checks an AMQP URL, and returns its `host:port`.
pub fn endpoint_address(endpoint: &str) -> Result<String, String> {
    let url = parse_url(endpoint, ["amqp", "amqps"])?;
    if !matches!(url.path(), "" | "/") {
        return Err("must not name a vhost: that belongs in the route, or in probe_vhost".into());
    }
    let port = url.port().unwrap_or(if url.scheme() == "amqps" { 5671 } else { 5672 });
    Ok(format!("{}:{port}", url.host_str().unwrap_or_default()))
}

/// Parses a URL that has one of the two schemes. No error repeats the URL, because it may hold a
/// password.
fn parse_url(text: &str, [plain, tls]: [&str; 2]) -> Result<Url, String> {
    check_text(text, limits::TEXT_BYTES)?;
    let form = format!("must be a URL such as {plain}://HOST:PORT or {tls}://HOST:PORT");
    if text.contains(char::is_whitespace) {
        return Err(format!("{form}, without spaces"));
    }
    if text.contains('@') {
        return Err("must not hold a user or password: use username and password_env".into());
    }
    let url = Url::parse(text).map_err(|error| format!("{form} ({error})"))?;
    let has_extras = url.query().is_some() || url.fragment().is_some();
    if ![plain, tls].contains(&url.scheme())
        || !url.has_host()
        || url.port() == Some(0)
        || has_extras
    {
        return Err(form);
    }
    Ok(url)
}

fn check_pair_spec(spec: &PairSpec, at: &str, problems: &mut Problems) {
    problems.add_if_err(at, "name", check_name(spec.name.as_str()));
    match spec.clusters.as_slice() {
        [first, second] if first == second => {
            problems.add(at, "clusters", "lists the same cluster twice")
        }
        [_] | [_, _] => {}
        _ => problems.add(at, "clusters", "must list one or two clusters"),
    }
    for (i, name) in spec.clusters.iter().enumerate() {
        problems.add_if_err(at, &format!("clusters[{i}]"), check_name(name.as_str()));
    }
    let (min, max) = (limits::FAILBACK_MIN, limits::FAILBACK_MAX);
    if matches!(spec.failback, Failback::After(period) if !(min..=max).contains(&period)) {
        let (min, max) = (Failback::After(min), Failback::After(max));
        problems.add(at, "failback_after", format!(r#"must be from {min} to {max}, or "never""#));
    }
    let (min, max) = (limits::DRILL_EVERY_MIN, limits::DRILL_EVERY_MAX);
    if spec.drill.every.is_some_and(|every| !(min..=max).contains(&every)) {
        problems.add(at, "drill.every", "must be from one second to one year");
    }
    if spec.link_backlog.is_some_and(|most| !(1..=limits::LINK_BACKLOG).contains(&most)) {
        problems.add(at, "link_backlog", format!("must be from 1 to {}", limits::LINK_BACKLOG));
    }
    super::rocketmq::check_ordered_topics(spec, at, problems);
    super::protect::check_protection(spec, at, problems);
    let declared = spec.topology.vhosts().count();
    problems.check_count(at, "queue", declared, limits::DECLARED);
    if declared > 0 && spec.sync == Sync::Off {
        problems.add(at, "sync", "must not be off for a pair that declares topology");
    }
    for (field, message) in spec.topology.problems() {
        problems.add(at, &field, message);
    }
    problems.check_count(at, "drill.blackout", spec.drill.blackout.len(), limits::BLACKOUTS);
    for window in &spec.drill.blackout {
        problems.add_if_err(at, "drill.blackout", check_short_text(&window.to_string()));
    }
    if let Some((field, message)) = spec.drill.options.first_problem() {
        problems.add(at, &format!("drill.{field}"), message);
    }
}

fn check_route_spec(spec: &RouteSpec, at: &str, problems: &mut Problems) {
    problems.add_if_err(at, "name", check_name(spec.name.as_str()));
    problems.add_if_err(at, "vhost", check_short_text(&spec.vhost));
    problems.add_if_err(
        at,
        "topic",
        spec.only_topic.as_deref().map_or(Ok(()), super::rocketmq::check_topic),
    );
    problems.check_count(at, "pairs", spec.pairs.len(), limits::PAIRS_PER_ROUTE);
    if spec.pairs.values().all(|weight| *weight == 0) {
        problems.add(at, "pairs", "must give at least one pair a weight above zero");
    }
    for (name, weight) in &spec.pairs {
        problems.add_if_err(
            at,
            "pairs",
            check_name(name.as_str()).map_err(|why| format!("a pair's name {why}")),
        );
        if *weight > limits::WEIGHT {
            problems.add(
                at,
                "pairs",
                format!("has a weight of {weight}; the limit is {}", limits::WEIGHT),
            );
        }
    }
}
