//! What a fleet file may say of RocketMQ.

use url::Url;

use super::check::Problems;
use super::{
    ClusterKind, ClusterSpec, DEFAULT_VHOST, Federation, FleetSpec, PairSpec, RouteSpec, SplitBrain,
};
use crate::limits;
use crate::names::{PairName, check_text};
use crate::scaling::DEFAULT_ROUTE_REFRESH;
use crate::state::State;

/// The settings that are of the other kind of cluster, and RocketMQ's own.
pub(super) fn check_cluster(spec: &ClusterSpec, at: &str, problems: &mut Problems) {
    let (is_rocketmq, kind) = (spec.kind == ClusterKind::Rocketmq, spec.kind);
    let of_rabbitmq = [
        ("brokers", !spec.brokers.is_empty()),
        ("split_brain", spec.split_brain != SplitBrain::default()),
        ("probe_vhost", spec.probe_vhost != DEFAULT_VHOST),
        ("ca_pem", !spec.ca_pem.is_empty()),
        ("auto_balance", spec.auto_balance),
        ("link_options", !spec.link_options.is_empty()),
    ];
    let of_rocketmq = [
        ("name_servers", !spec.name_servers.is_empty()),
        ("broker_cluster", !spec.broker_cluster.is_empty()),
        ("route_refresh", spec.route_refresh != DEFAULT_ROUTE_REFRESH),
    ];
    let foreign = if is_rocketmq { &of_rabbitmq[..] } else { &of_rocketmq[..] };
    for (field, _) in foreign.iter().filter(|(_, is_set)| *is_set) {
        problems.add(at, field, format!("is not for a cluster of kind = \"{kind}\""));
    }
    if !is_rocketmq {
        return;
    }
    if spec.name_servers.is_empty() {
        problems.add(at, "name_servers", "must list at least one name server");
    }
    problems.at_most(at, "name_servers", spec.name_servers.len(), limits::NAME_SERVERS);
    for (i, address) in spec.name_servers.iter().enumerate() {
        let url = Url::parse(&format!("tcp://{address}"))
            .ok()
            .filter(|_| address.len() <= limits::TEXT_BYTES);
        let plain = url.and_then(|url| {
            Some(format!("{}:{}", url.host_str()?, url.port().filter(|port| *port != 0)?))
        });
        if plain.as_ref() != Some(address) {
            problems.add(
                at,
                &format!("name_servers[{i}]"),
                "must be one HOST:PORT, such as 10.0.1.5:9876",
            );
        }
    }
    for (field, text) in [("username", &spec.username), ("broker_cluster", &spec.broker_cluster)] {
        problems.note(at, field, check_text(text, limits::SHORT_TEXT_BYTES));
    }
    if spec.route_refresh > limits::ROUTE_REFRESH_MAX {
        problems.add(at, "route_refresh", "must be at most an hour");
    }
}

/// As RocketMQ's `TopicValidator` has it.
pub(super) fn check_topic(topic: &str) -> Result<(), String> {
    let is_valid = (1..=127).contains(&topic.len())
        && topic.chars().all(|c| c.is_ascii_alphanumeric() || "%|_-".contains(c));
    is_valid
        .then_some(())
        .ok_or_else(|| "must be up to 127 ASCII letters, digits and % | _ -".to_owned())
}

/// A field that a pair of RocketMQ clusters cannot have, if it has one.
pub(super) fn foreign_setting(spec: &PairSpec) -> Option<&'static str> {
    let settings = [
        ("federation", spec.federation != Federation::None),
        ("drill", spec.drill.every.is_some()),
        ("queue", spec.topology.vhosts().next().is_some()),
    ];
    settings.into_iter().find(|(_, is_set)| *is_set).map(|(field, _)| field)
}

pub(super) fn route_mistake(
    spec: &RouteSpec,
    old: Option<&RouteSpec>,
    is_rocketmq: impl Fn(&PairName) -> bool,
) -> Option<(&'static str, &'static str)> {
    let was_rocketmq = old.is_some_and(|old| old.pairs.keys().any(&is_rocketmq));
    match spec.pairs.keys().any(&is_rocketmq) {
        // Its consumers know brokers by name, and those of another pair may have the same.
        _ if was_rocketmq && old.is_some_and(|old| !old.pairs.keys().eq(spec.pairs.keys())) => {
            Some(("pairs", "a RocketMQ route cannot change its pair; make a new route"))
        }
        true if spec.pairs.len() > 1 => Some(("pairs", "a RocketMQ route is on one pair")),
        true if spec.vhost != DEFAULT_VHOST => Some(("vhost", "RocketMQ has no vhosts")),
        false if spec.only_topic.is_some() => Some(("topic", "is for a route on a RocketMQ pair")),
        _ => None,
    }
}

impl State {
    /// RocketMQ has no federation, so for its pairs the default stands for none.
    pub(super) fn unlink_rocketmq(&self, file: &mut FleetSpec) {
        for pair in file.pairs.iter_mut().filter(|pair| pair.federation == Federation::default()) {
            let stored = self.clusters.values().map(|cluster| &cluster.spec);
            let first = file
                .clusters
                .iter()
                .chain(stored)
                .find(|cluster| pair.clusters.contains(&cluster.name));
            if first.is_some_and(|cluster| cluster.kind == ClusterKind::Rocketmq) {
                pair.federation = Federation::None;
            }
        }
    }
}
