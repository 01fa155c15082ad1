//! Checks the parts of a fleet file that concern RocketMQ.

use url::Url;

use super::declared::DEFAULT_VHOST;
use super::problems::Problems;
use super::types::{
    ClusterKind, ClusterSpec, DEFAULT_ROUTE_REFRESH, Federation, PairSpec, RouteSpec, SplitBrain,
    TlsMode,
};
use crate::base::{PairName, check_text, limits};

/// Reports the settings that belong to the other kind of cluster, and checks those of a RocketMQ
/// cluster.
pub(crate) fn check_cluster(spec: &ClusterSpec, at: &str, problems: &mut Problems) {
    let (is_rocketmq, kind) = (spec.kind == ClusterKind::Rocketmq, spec.kind);
    let rabbitmq_fields = [
        ("brokers", !spec.brokers.is_empty()),
        ("split_brain", spec.split_brain != SplitBrain::default()),
        ("probe_vhost", spec.probe_vhost != DEFAULT_VHOST),
        ("auto_balance", spec.auto_balance),
        ("queue_type", spec.makes_quorum_queues),
        ("link_options", !spec.link_options.is_empty()),
    ];
    let rocketmq_fields = [
        ("name_servers", !spec.name_servers.is_empty()),
        ("broker_cluster", !spec.broker_cluster.is_empty()),
        ("route_refresh", spec.route_refresh != DEFAULT_ROUTE_REFRESH),
        ("tls", spec.tls != TlsMode::Off),
    ];
    let unsupported = if is_rocketmq { &rabbitmq_fields[..] } else { &rocketmq_fields[..] };
    for (field, _) in unsupported.iter().filter(|(_, is_set)| *is_set) {
        problems.add(at, field, format!("cannot be set on a cluster with kind = \"{kind}\""));
    }
    if !is_rocketmq {
        return;
    }
    if spec.name_servers.is_empty() {
        problems.add(at, "name_servers", "must list at least one name server");
    }
    problems.check_count(at, "name_servers", spec.name_servers.len(), limits::NAME_SERVERS);
    for (i, address) in spec.name_servers.iter().enumerate() {
        let url = Url::parse(&format!("tcp://{address}"))
            .ok()
            .filter(|_| address.len() <= limits::TEXT_BYTES);
        let host_port = url.and_then(|url| {
            Some(format!("{}:{}", url.host_str()?, url.port().filter(|port| *port != 0)?))
        });
        if host_port.as_ref() != Some(address) {
            problems.add(
                at,
                &format!("name_servers[{i}]"),
                "must be one HOST:PORT, such as 10.0.1.5:9876",
            );
        }
    }
    for (field, text) in [("username", &spec.username), ("broker_cluster", &spec.broker_cluster)] {
        problems.add_if_err(at, field, check_text(text, limits::SHORT_TEXT_BYTES));
    }
    if !spec.ca_pem.is_empty() && !matches!(spec.tls, TlsMode::VerifyFull | TlsMode::VerifyCa) {
        problems.add(at, "ca_pem", r#"is used only with tls = "verify-full" or "verify-ca""#);
    }
    if spec.ca_pem.is_empty() && spec.tls == TlsMode::VerifyCa {
        problems.add(at, "tls", r#"is "verify-ca", which needs the servers' CA as ca_file"#);
    }
    if spec.route_refresh > limits::ROUTE_REFRESH_MAX {
        problems.add(at, "route_refresh", "must be at most an hour");
    }
}

/// Checks a topic's name by the rules of RocketMQ's `TopicValidator`.
pub(crate) fn check_topic(topic: &str) -> Result<(), String> {
    let is_valid = (1..=127).contains(&topic.len())
        && topic.chars().all(|c| c.is_ascii_alphanumeric() || "%|_-".contains(c));
    is_valid
        .then_some(())
        .ok_or_else(|| "must be up to 127 ASCII letters, digits and % | _ -".to_owned())
}

/// Checks the names of a pair's ordered topics.
pub(crate) fn check_ordered_topics(spec: &PairSpec, at: &str, problems: &mut Problems) {
    problems.check_count(at, "ordered_topics", spec.ordered_topics.len(), limits::ORDERED_TOPICS);
    for (i, topic) in spec.ordered_topics.iter().enumerate() {
        problems.add_if_err(at, &format!("ordered_topics[{i}]"), check_topic(topic));
    }
}

/// Returns the field and the message if `spec` has a setting that a pair of its kind must not have.
/// Nodes that are not `upgraded` cannot drill a RocketMQ pair.
pub(crate) fn pair_problem(
    spec: &PairSpec,
    is_rocketmq: bool,
    is_upgraded: bool,
) -> Option<(&'static str, &'static str)> {
    if !is_rocketmq {
        return (!spec.ordered_topics.is_empty())
            .then_some(("ordered_topics", "applies only to a RocketMQ pair"));
    }
    let settings = [
        ("federation", spec.federation != Federation::None),
        ("drill", spec.drill.every.is_some() && !is_upgraded),
        ("protect", !spec.protect.is_empty()),
        ("queue", spec.topology.vhosts().next().is_some()),
    ];
    let field = settings.into_iter().find(|(_, is_set)| *is_set)?.0;
    Some((field, "does not apply to a RocketMQ pair"))
}

/// Returns the field and the message if a route breaks one of the rules for RocketMQ. `old` is the
/// stored route of the same name.
pub(crate) fn rocketmq_route_problem(
    spec: &RouteSpec,
    old: Option<&RouteSpec>,
    is_rocketmq: impl Fn(&PairName) -> bool,
) -> Option<(&'static str, &'static str)> {
    let was_rocketmq = old.is_some_and(|old| old.pairs.keys().any(&is_rocketmq));
    match spec.pairs.keys().any(&is_rocketmq) {
        // Consumers know brokers by name, and another pair's brokers may have the same names.
        _ if was_rocketmq && old.is_some_and(|old| !old.pairs.keys().eq(spec.pairs.keys())) => {
            Some(("pairs", "a RocketMQ route cannot change its pair; make a new route"))
        }
        true if spec.pairs.len() > 1 => {
            Some(("pairs", "a RocketMQ route must be on exactly one pair"))
        }
        true if spec.vhost != DEFAULT_VHOST => Some(("vhost", "RocketMQ has no vhosts")),
        false if spec.only_topic.is_some() => {
            Some(("topic", "can only be set for a route on a RocketMQ pair"))
        }
        _ => None,
    }
}
