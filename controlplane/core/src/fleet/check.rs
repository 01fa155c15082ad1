//! Finds the mistakes that a fleet has on its own, before it enters the log.

use std::collections::BTreeSet;
use std::fmt;

use url::Url;

use super::{ClusterKind, ClusterSpec, Failback, FleetSpec, PairSpec, RouteSpec, Sync};
use crate::command::Refusal;
use crate::limits;
use crate::names::{check_length, check_name, check_site_name, check_text};

/// A mistake or a warning, with the field that it is in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// A path in the fleet file, such as `cluster[0].brokers[1].amqp`. Empty if it is in none.
    pub field: String,
    /// What is wrong.
    pub message: String,
}

impl Problem {
    /// A problem in `field`.
    pub fn new(field: impl Into<String>, message: impl Into<String>) -> Self {
        Self { field: field.into(), message: message.into() }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.field.is_empty() {
            write!(f, "{}: ", self.field)?;
        }
        f.write_str(&self.message)
    }
}

/// The first [`limits::PROBLEMS`] problems found.
#[derive(Default)]
pub(super) struct Problems(pub(super) Vec<Problem>);

impl Problems {
    pub(super) fn add(&mut self, at: &str, field: &str, message: impl Into<String>) {
        if self.0.len() < limits::PROBLEMS {
            let dot = if at.is_empty() || field.is_empty() { "" } else { "." };
            self.0.push(Problem::new(format!("{at}{dot}{field}"), message));
        }
    }

    pub(super) fn note<T>(
        &mut self,
        at: &str,
        field: &str,
        result: Result<T, String>,
    ) -> Option<T> {
        result.map_err(|message| self.add(at, field, message)).ok()
    }

    pub(super) fn at_most(&mut self, at: &str, field: &str, count: usize, limit: usize) {
        if count > limit {
            self.add(at, field, format!("has {count} entries; the limit is {limit}"));
        }
    }

    pub(super) fn refuse(self, refusal: fn(Vec<Problem>) -> Refusal) -> Result<(), Refusal> {
        if self.0.is_empty() { Ok(()) } else { Err(refusal(self.0)) }
    }

    fn unique<'a>(&mut self, table: &str, names: impl Iterator<Item = &'a str>) {
        let mut seen = BTreeSet::new();
        for (i, name) in names.enumerate() {
            if !seen.insert(name) && check_name(name).is_ok() {
                self.add(&format!("{table}[{i}]"), "name", format!("{name} is there twice"));
            }
        }
    }
}

/// Checks names, URLs and limits. References are checked against the state, when it is applied.
pub fn check_fleet(fleet: &FleetSpec) -> Result<(), Refusal> {
    let mut problems = Problems::default();
    problems.at_most("", "site", fleet.sites.len(), limits::SITES);
    problems.at_most("", "cluster", fleet.clusters.len(), limits::CLUSTERS);
    problems.at_most("", "pair", fleet.pairs.len(), limits::CLUSTERS);
    problems.at_most("", "route", fleet.routes.len(), limits::ROUTES);
    for (i, site) in fleet.sites.iter().enumerate() {
        problems.note(&format!("site[{i}]"), "name", check_site_name(site.as_str()));
    }
    for (i, spec) in fleet.clusters.iter().enumerate() {
        cluster(spec, &format!("cluster[{i}]"), &mut problems);
    }
    for (i, spec) in fleet.pairs.iter().enumerate() {
        pair(spec, &format!("pair[{i}]"), &mut problems);
    }
    for (i, spec) in fleet.routes.iter().enumerate() {
        route(spec, &format!("route[{i}]"), &mut problems);
    }
    problems.unique("site", fleet.sites.iter().map(|site| site.as_str()));
    problems.unique("cluster", fleet.clusters.iter().map(|spec| spec.name.as_str()));
    problems.unique("pair", fleet.pairs.iter().map(|spec| spec.name.as_str()));
    problems.unique("route", fleet.routes.iter().map(|spec| spec.name.as_str()));
    problems.refuse(Refusal::Invalid)
}

/// The same for one route.
pub fn check_route(spec: &RouteSpec) -> Result<(), Refusal> {
    let mut problems = Problems::default();
    route(spec, "", &mut problems);
    problems.refuse(Refusal::Invalid)
}

fn short_text(text: &str) -> Result<(), String> {
    check_length(text, limits::SHORT_TEXT_BYTES)?;
    check_text(text, limits::SHORT_TEXT_BYTES)
}

fn cluster(spec: &ClusterSpec, at: &str, problems: &mut Problems) {
    problems.note(at, "name", check_name(spec.name.as_str()));
    problems.note(at, "site", check_site_name(spec.site.as_str()));
    super::rocketmq::check_cluster(spec, at, problems);
    if spec.kind == ClusterKind::Rocketmq {
        return;
    }
    problems.note(at, "username", short_text(&spec.username));
    problems.note(at, "probe_vhost", short_text(&spec.probe_vhost));
    let is_query = |c: char| c.is_ascii_alphanumeric() || "-._~/=&%:".contains(c);
    if spec.link_options.len() > limits::TEXT_BYTES || !spec.link_options.chars().all(is_query) {
        problems.add(
            at,
            "link_options",
            "must be a URI's query, such as cacertfile=/etc/ca.pem&verify=verify_peer",
        );
    } else if spec.link_options.contains("password") {
        problems.add(at, "link_options", "must not hold a password, since it is stored and shown");
    }
    if !spec.ca_pem.is_empty() {
        problems.note(at, "ca_pem", check_length(&spec.ca_pem, limits::CA_BYTES));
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
    problems.at_most(at, "brokers", spec.brokers.len(), limits::BROKERS);
    let (mut addresses, mut names) = (BTreeSet::new(), BTreeSet::new());
    for (i, broker) in spec.brokers.iter().enumerate() {
        let at = format!("{at}.brokers[{i}]");
        problems.note(&at, "management", parse_url(&broker.management, ["http", "https"]));
        // The name comes from the address by default, so one mistake would be told twice.
        let Some(address) = problems.note(&at, "amqp", endpoint_address(&broker.amqp)) else {
            continue;
        };
        if !addresses.insert(address.clone()) {
            problems.add(&at, "amqp", format!("{address} is there twice"));
        } else if problems.note(&at, "name", check_name(broker.name.as_str())).is_some()
            && !names.insert(&broker.name)
        {
            problems.add(&at, "name", format!("{} is there twice", broker.name));
        }
    }
}

/// The `host:port` of an AMQP endpoint.
pub fn endpoint_address(endpoint: &str) -> Result<String, String> {
    let url = parse_url(endpoint, ["amqp", "amqps"])?;
    if !matches!(url.path(), "" | "/") {
        return Err("must not name a vhost: that belongs in the route, or in probe_vhost".into());
    }
    let port = url.port().unwrap_or(if url.scheme() == "amqps" { 5671 } else { 5672 });
    Ok(format!("{}:{port}", url.host_str().unwrap_or_default()))
}

/// No message repeats the URL, which may hold a password.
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

fn pair(spec: &PairSpec, at: &str, problems: &mut Problems) {
    problems.note(at, "name", check_name(spec.name.as_str()));
    match spec.clusters.as_slice() {
        [first, second] if first == second => {
            problems.add(at, "clusters", "names one cluster twice")
        }
        [_] | [_, _] => {}
        _ => problems.add(at, "clusters", "must list one or two clusters"),
    }
    for (i, name) in spec.clusters.iter().enumerate() {
        problems.note(at, &format!("clusters[{i}]"), check_name(name.as_str()));
    }
    let (min, max) = (limits::FAILBACK_MIN, limits::FAILBACK_MAX);
    if matches!(spec.failback, Failback::After(period) if !(min..=max).contains(&period)) {
        let (min, max) = (Failback::After(min), Failback::After(max));
        problems.add(at, "failback_after", format!(r#"must be from {min} to {max}, or "never""#));
    }
    let (min, max) = (limits::DRILL_EVERY_MIN, limits::DRILL_EVERY_MAX);
    if spec.drill.every.is_some_and(|every| !(min..=max).contains(&every)) {
        problems.add(at, "drill.every", "must be from a second to a year");
    }
    if spec.link_backlog.is_some_and(|most| !(1..=limits::LINK_BACKLOG).contains(&most)) {
        problems.add(at, "link_backlog", format!("must be from 1 to {}", limits::LINK_BACKLOG));
    }
    let declared = spec.topology.vhosts().count();
    problems.at_most(at, "queue", declared, limits::DECLARED);
    if declared > 0 && spec.sync == Sync::Off {
        problems.add(at, "sync", "must not be off for a pair that declares topology");
    }
    for (field, message) in spec.topology.mistakes() {
        problems.add(at, &field, message);
    }
    problems.at_most(at, "drill.blackout", spec.drill.blackout.len(), limits::BLACKOUTS);
    for window in &spec.drill.blackout {
        problems.note(at, "drill.blackout", short_text(&window.to_string()));
    }
    if let Some((field, message)) = spec.drill.terms.mistake() {
        problems.add(at, &format!("drill.{field}"), message);
    }
}

fn route(spec: &RouteSpec, at: &str, problems: &mut Problems) {
    problems.note(at, "name", check_name(spec.name.as_str()));
    problems.note(at, "vhost", short_text(&spec.vhost));
    problems.note(
        at,
        "topic",
        spec.only_topic.as_deref().map_or(Ok(()), super::rocketmq::check_topic),
    );
    problems.at_most(at, "pairs", spec.pairs.len(), limits::PAIRS_PER_ROUTE);
    if spec.pairs.values().all(|weight| *weight == 0) {
        problems.add(at, "pairs", "must give at least one pair a weight above zero");
    }
    for (name, weight) in &spec.pairs {
        problems.note(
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
