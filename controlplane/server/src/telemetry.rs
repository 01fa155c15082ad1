//! Prometheus metrics. No label is a route or an edge, so their number does not grow with those.

use std::time::Duration;

use metrics::{describe_counter, describe_gauge, describe_histogram, gauge};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tandem_core::event::EventKind;
use tandem_core::overlay::Overlay;
use tandem_core::readiness::LinkState;
use tandem_core::state::State;
use tandem_core::verdict::Health;

use crate::node::Node;

const SECONDS_BUCKETS: &[f64] = &[0.001, 0.005, 0.01, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0];

#[derive(Clone)]
pub(crate) struct Telemetry(PrometheusHandle);

impl Telemetry {
    pub(crate) fn install() -> anyhow::Result<Self> {
        let handle = PrometheusBuilder::new().set_buckets(SECONDS_BUCKETS)?.install_recorder()?;
        describe_counter!("tandem_events_total", "Events added to the history, by kind.");
        describe_counter!("tandem_drills_total", "Drills that have ended, by whether they passed.");
        describe_counter!("tandem_resolves_total", "Resolve calls answered.");
        describe_counter!(
            "tandem_refused_total",
            "Calls and connections refused at a limit, or for their token."
        );
        describe_counter!(
            "tandem_edge_reports_total",
            "Reports from edges, by whether they follow old directions."
        );
        describe_counter!(
            "tandem_edge_messages_total",
            "Messages that edges have reported to this node."
        );
        describe_counter!(
            "tandem_edge_troubles_total",
            "First-hand troubles that edges have reported to this node."
        );
        describe_counter!(
            "tandem_broker_writes_total",
            "Changes that this node has asked of brokers."
        );
        describe_histogram!("tandem_pass_seconds", "How long this node's passes over a pair took.");
        describe_gauge!("tandem_watches", "Open Watch streams.");
        describe_histogram!(
            "tandem_change_seconds",
            "How long changes took that were sent to this node."
        );
        // A rise from nothing is no rise to Prometheus.
        for kind in EventKind::ALL {
            metrics::counter!("tandem_events_total", "kind" => kind.word()).absolute(0);
        }
        for passed in ["true", "false"] {
            metrics::counter!("tandem_drills_total", "passed" => passed).absolute(0);
        }
        // Samples pile up between scrapes, and there may be none.
        let upkept = handle.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_secs(5)).await;
                upkept.run_upkeep();
            }
        });
        Ok(Self(handle))
    }

    /// Gauges of the state are made anew for each scrape, so that a removed cluster's go with it.
    pub(crate) fn render(&self, node: &Node) -> String {
        let recorder = PrometheusBuilder::new().build_recorder();
        metrics::with_local_recorder(&recorder, || {
            node_gauges(node);
            let (state, overlay) = (node.store.state(), node.overlay.lock());
            fleet_gauges(&state);
            cluster_gauges(overlay.seen(&state));
            pair_gauges(&state, &overlay, node.consensus.has_quorum());
        });
        self.0.render() + &recorder.handle().render()
    }
}

fn set(
    name: &'static str,
    help: &'static str,
    labels: &[(&'static str, &str)],
    value: impl Into<u64>,
) {
    let labels: Vec<metrics::Label> =
        labels.iter().map(|(key, value)| metrics::Label::new(*key, (*value).to_owned())).collect();
    describe_gauge!(name, help);
    gauge!(name, labels).set(value.into() as f64);
}

fn node_gauges(node: &Node) {
    let consensus = &node.consensus;
    set(
        "tandem_quorum",
        "Whether this node is in touch with a majority.",
        &[],
        consensus.has_quorum(),
    );
    set("tandem_leader", "Whether this node leads.", &[], consensus.is_leader());
    set(
        "tandem_alerts_waiting",
        "Alerts that this node has yet to see taken.",
        &[],
        node.store.alerts.waiting() as u64,
    );
    for (cluster, (messages, _)) in node.backlogs.lock().iter() {
        set(
            "tandem_cluster_backlog",
            "The messages that the cluster had when it last answered.",
            &[("cluster", cluster.as_str())],
            *messages,
        );
    }
    set("tandem_raft_term", "The Raft term.", &[], consensus.term());
    set("tandem_raft_applied", "The last log entry applied here.", &[], consensus.applied());
    set("tandem_raft_log_bytes", "The size of the log's files.", &[], consensus.log_bytes());
}

fn fleet_gauges(state: &State) {
    set("tandem_epoch", "The epoch.", &[], state.epoch.number);
    set("tandem_revision", "The revision of the whole state.", &[], state.revision);
    set("tandem_routes", "How many routes there are.", &[], state.routes.len() as u64);
}

fn cluster_gauges(state: &State) {
    for (name, cluster) in &state.clusters {
        let name = ("cluster", name.as_str());
        set(
            "tandem_cluster_maintenance",
            "Whether the cluster is in maintenance.",
            &[name],
            cluster.in_maintenance(),
        );
        for (site, _) in state.traffic_sites() {
            let (verdict, site) = (cluster.verdict(site), ("site", site.as_str()));
            let errors = verdict.config_errors().count() as u64;
            set(
                "tandem_cluster_config_errors",
                "Brokers in which the site finds a configuration error.",
                &[name, site],
                errors,
            );
            for health in Health::ALL {
                let labels = [name, site, ("health", health.word())];
                set(
                    "tandem_cluster_health",
                    "1 for the site's verdict on the cluster.",
                    &labels,
                    verdict.health == *health,
                );
            }
        }
    }
}

fn pair_gauges(state: &State, overlay: &Overlay, has_quorum: bool) {
    for (name, pair) in &state.pairs {
        let name = ("pair", name.as_str());
        for link in &pair.readiness.links {
            let labels = [name, ("from", link.from.as_str()), ("to", link.to.as_str())];
            set(
                "tandem_link_up",
                "Whether messages are known to cross the link.",
                &labels,
                link.state == LinkState::Up && has_quorum,
            );
            set(
                "tandem_link_dropped_messages",
                "About how many have overflowed its queues.",
                &labels,
                link.dropped,
            );
            set(
                "tandem_link_dropped_unknown",
                "Whether it has dropped more than that, and the broker cannot say how many.",
                &labels,
                link.dropped_unknown,
            );
        }
        for finding in pair.readiness.all() {
            let labels =
                [name, ("cluster", finding.cluster.as_str()), ("kind", finding.kind.word())];
            set(
                "tandem_pair_finding",
                "1 for each finding of the leader's last pass.",
                &labels,
                true,
            );
        }
        set(
            "tandem_pair_ready",
            "Whether the pair could fail over now.",
            &[name],
            has_quorum && state.obstacles(pair).is_empty(),
        );
        for (site, steering) in &pair.steering {
            for cluster in &pair.spec.clusters {
                let labels = [name, ("site", site.as_str()), ("cluster", cluster.as_str())];
                let heading = overlay.heading(&pair.spec.name, site).unwrap_or(&steering.heading);
                let publishing =
                    heading.publish.as_ref().is_some_and(|target| target.cluster == *cluster);
                set(
                    "tandem_pair_publishing",
                    "1 for the cluster that the site's publishers use.",
                    &labels,
                    publishing,
                );
            }
        }
    }
}
