//! The top of the overview: what is wrong, what Tandem has done about it, and what is left for a person.

use tandem_core::base::{Word, short_list};
use tandem_core::health::Health;
use tandem_core::history::EventKind;
use tandem_core::history::markers::{NOT_MOVED, is_node_actor};
use tandem_core::spec::Mode;
use tandem_core::state::State;
use tandem_proto::v1 as api;
use tandem_wire::Wire;

use super::display::{self, Badge};
use super::operations::work_on_pairs;
use crate::node::Node;
use crate::to_do::{self, Task, config_errors, verdict};

/// The most lines in one answer, and the most events among them.
const LINES: usize = 12;
const EVENTS: usize = 4;
const QUEUES: usize = 3;

pub(super) struct Summary {
    /// Each line with the page that says more.
    pub(super) wrong: Vec<(Badge, &'static str)>,
    pub(super) done: Vec<String>,
    pub(super) left: Vec<Task>,
    /// How many lines of `wrong` and of `left` are not shown.
    pub(super) unshown: (usize, usize),
}

/// Describes what a cluster held when it last answered.
pub(super) fn last_backlog(node: &Node, cluster: &str) -> String {
    let Some(last) = node.trends.lock().get(cluster).and_then(|it| it.0.back().copied()) else {
        return "this node has not read its backlog".to_owned();
    };
    let all = node.store.queue_backlogs.lock();
    let (messages, at) = all
        .get(cluster)
        .and_then(|it| Some((it.messages, it.read_unix_ms?)))
        .unwrap_or((last.backlog, last.at.0));
    let queues = all.get(cluster).into_iter().flat_map(|it| &it.queues).take(QUEUES);
    let queues =
        Vec::from_iter(queues.filter_map(|it| {
            Some(format!("{} in {}", it.messages.filter(|it| *it > 0)?, it.queue))
        }));
    let queues =
        if queues.is_empty() { String::new() } else { format!(" ({})", queues.join(", ")) };
    format!("last known backlog: {messages} messages{queues}, at {}", display::time(&at))
}

fn of_cluster(node: &Node, cluster: &api::ClusterStatus) -> Vec<(Badge, &'static str)> {
    let (name, seen) = (&cluster.name, verdict(cluster.verdict.as_ref()));
    let health = match seen.health {
        Health::Healthy => None,
        Health::Down => Some((
            format!("{name} is {}; {}", seen.summary(), last_backlog(node, name)),
            if cluster.kind() == api::ClusterKind::Rocketmq { "/readiness" } else { "/backlog" },
        )),
        _ => Some((format!("{name} is {}", seen.summary()), "/readiness")),
    };
    let mut lines = Vec::from_iter(
        health.map(|(word, page)| (Badge { word, ..Badge::health(seen.health) }, page)),
    );
    lines.extend(config_errors(cluster).iter().map(|error| {
        (Badge::bad(format!("{name} has a configuration error: {error}")), "/readiness")
    }));
    let out = cluster.maintenance.iter().map(|_| name).chain(cluster.broker_maintenance.keys());
    lines.extend(out.map(|name| (Badge::doubtful(format!("{name} is in maintenance")), "")));
    lines
}

fn of_pair(pair: &api::PairStatus) -> Vec<(Badge, &'static str)> {
    let (name, mut lines) = (&pair.name, Vec::new());
    // A cluster's own trouble has its own line.
    let is_of_cluster = |obstacle: &&String| {
        pair.clusters.iter().any(|it| obstacle.starts_with(&format!("{it} is ")))
    };
    match Vec::from_iter(pair.obstacles.iter().filter(|it| !is_of_cluster(it))).as_slice() {
        [] if pair.ready => {}
        [] => lines.push((Badge::bad(format!("{name} is not ready to fail over")), "/readiness")),
        more => lines.push((
            Badge::bad(format!("{name} is not ready to fail over: {}", short_list(more))),
            "/readiness",
        )),
    }
    for api::SiteTraffic { site, cluster, switched_to, .. } in &pair.traffic {
        lines.extend(
            cluster
                .is_empty()
                .then(|| (Badge::bad(format!("{site} cannot publish to {name}")), "")),
        );
        lines.extend((!switched_to.is_empty()).then(|| {
            (Badge::doubtful(format!("{site} is switched to {switched_to} by hand")), "")
        }));
    }
    lines.extend(pair.closed.then(|| {
        (Badge::doubtful(format!("{name} is closed, and takes no new topics")), "/operations")
    }));
    lines
}

fn of_work(state: &State) -> Vec<(Badge, &'static str)> {
    let fleet = state.fleet();
    let gaps = fleet.pairs().values().flat_map(|pair| &pair.copies).filter_map(|(name, it)| {
        Some((
            Badge::bad(format!("The messages on {name} get no copies: {}", it.gap.as_ref()?)),
            "/backlog",
        ))
    });
    let moves = Vec::from_iter(fleet.moves().keys());
    let moves = (!moves.is_empty()).then(|| format!("Being made or moved: {}", short_list(&moves)));
    let brokers = fleet.clusters().iter().flat_map(|(name, cluster)| {
        let busy = cluster.registry.live().filter(|(_, it)| it.operation.is_some());
        busy.map(move |(broker, it)| format!("Broker {broker} of {name} is {}", it.stage))
    });
    let work = work_on_pairs(state).into_iter().chain(moves).chain(brokers);
    gaps.chain(work.map(|it| (Badge::doubtful(it), "/operations"))).collect()
}

fn of_applications(state: &State) -> Option<(Badge, &'static str)> {
    let all = state.apps().applications().iter();
    let stopped = Vec::from_iter(
        all.filter(|(_, it)| it.grants.values().any(|it| it.limit.stopped)).map(|(name, _)| name),
    );
    (!stopped.is_empty()).then(|| {
        (Badge::doubtful(format!("Publishing is stopped for {}", short_list(&stopped))), "/topics")
    })
}

/// Returns where Tandem keeps publishers away from their own site.
fn failovers(status: &api::StatusResponse) -> Vec<String> {
    let is_away = |it: &&api::SiteTraffic| {
        status.clusters.iter().any(|to| to.name == it.cluster && to.site != it.site)
    };
    let pairs = status
        .pairs
        .iter()
        .filter(|it| it.clusters.len() > 1 && it.mode == Mode::ActiveActive.to_wire());
    let lines = pairs.flat_map(|pair| {
        let away = pair.traffic.iter().filter(is_away).filter(|it| it.switched_to.is_empty());
        away.map(|it| {
            format!("It sends the publishers of {} in {} to {}.", pair.name, it.site, it.cluster)
        })
    });
    lines.take(LINES - EVENTS).collect()
}

impl Summary {
    /// `recent` has the last hour's events about work, oldest first.
    pub(super) fn new(
        node: &Node,
        status: &api::StatusResponse,
        recent: &[api::Event],
        absent_proxies: &[api::Edge],
    ) -> Self {
        let silent =
            Vec::from_iter(status.nodes.iter().filter(|it| !it.reachable).map(|it| &it.name));
        let silent = (!silent.is_empty())
            .then(|| format!("These nodes do not answer: {}", short_list(&silent)));
        let mut wrong = Vec::from_iter(silent.map(|it| (Badge::bad(it), "")));
        wrong.extend(status.clusters.iter().flat_map(|it| of_cluster(node, it)));
        wrong.extend(status.pairs.iter().flat_map(of_pair));
        wrong.extend(of_work(&node.store.state()));
        wrong.extend(of_applications(&node.store.state()));
        let absent = Vec::from_iter(absent_proxies.iter().map(|it| &it.name));
        wrong.extend((!absent.is_empty()).then(|| {
            (Badge::doubtful(format!("These proxies have gone: {}", short_list(&absent))), "")
        }));
        wrong.sort_by_key(|(it, _)| it.class != "bad");

        let kinds = [EventKind::Moved, EventKind::Recovery].map(Word::word);
        let own = recent.iter().rev().filter(|it| {
            (kinds.contains(&it.kind.as_str()) || it.message.contains(NOT_MOVED))
                && is_node_actor(&it.actor)
        });
        let mut done = failovers(status);
        done.extend(
            own.take(EVENTS)
                .map(|it| format!("{}: {}", display::time_of_day(it.unix_ms), it.message)),
        );

        let mut left = to_do::list(status, absent_proxies);
        let unshown = (
            wrong.drain(wrong.len().min(LINES)..).count(),
            left.drain(left.len().min(LINES)..).count(),
        );
        Self { wrong, done, left, unshown }
    }
}
