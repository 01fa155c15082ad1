//! Prometheus metrics. No label names a route or an edge, so the number of series does not grow with those. Of the
//! queues, only protected ones are named.

use std::time::Duration;

use metrics::{describe_counter, describe_gauge, describe_histogram, gauge};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use strum::VariantArray;
use tandem_core::base::Word;
use tandem_core::fleet::LinkState;
use tandem_core::health::Health;
use tandem_core::history::EventKind;
use tandem_core::planning::Overlay;
use tandem_core::state::State;
use tandem_proto::v1::ClusterBacklog;

use crate::node::Node;

const SECONDS_BUCKETS: &[f64] = &[0.001, 0.005, 0.01, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0];

#[derive(Clone)]
pub(crate) struct Telemetry(PrometheusHandle);

impl Telemetry {
    pub(crate) fn install() -> anyhow::Result<Self> {
        let handle = PrometheusBuilder::new().set_buckets(SECONDS_BUCKETS)?.install_recorder()?;
        describe_counter!("tandem_events_total", "Events added to the history, by kind.");
        describe_counter!(
            "tandem_drills_total",
            "Finished drills, labelled by whether they passed."
        );
        describe_counter!(
            "tandem_uncopied_messages_total",
            "Messages for protected queues that were left without a copy, as edges reported to this node."
        );
        describe_counter!(
            "tandem_recovered_messages_total",
            "Messages that this node has recovered from their copies."
        );
        describe_counter!(
            "tandem_unroutable_messages_total",
            "Messages of applications with keys that reached no queue, as edges reported to this node."
        );
        describe_counter!("tandem_resolves_total", "Resolve calls answered.");
        describe_counter!(
            "tandem_refused_total",
            "Calls and connections refused because a limit was reached, or because the token or key was wrong."
        );
        describe_counter!(
            "tandem_edge_reports_total",
            "Reports received from edges (proxies and SDK instances), labelled by whether the edge still follows outdated directions."
        );
        describe_counter!(
            "tandem_edge_messages_total",
            "Messages published and consumed, as reported to this node by edges (proxies and SDK instances)."
        );
        describe_counter!(
            "tandem_edge_troubles_total",
            "Cluster failures that edges (proxies and SDK instances) saw themselves and reported to this node."
        );
        describe_counter!(
            "tandem_broker_writes_total",
            "Configuration changes that this node has sent to brokers."
        );
        describe_histogram!(
            "tandem_pass_seconds",
            "Time that this node took for one pass of comparing and syncing a pair's clusters, in seconds."
        );
        describe_gauge!("tandem_watches", "Open Watch streams.");
        describe_histogram!(
            "tandem_change_seconds",
            "Time that this node took to commit or refuse a change requested through its API, in seconds."
        );
        describe_gauge!(
            "tandem_controller_last_success_timestamp_seconds",
            "Unix time of the controller's last successful round on this node, or 0 if there has been none."
        );
        describe_gauge!(
            "tandem_controller_last_error_timestamp_seconds",
            "Unix time of the controller's last failed round on this node, or 0 if there has been none."
        );
        describe_counter!(
            "tandem_controller_errors_total",
            "Rounds of the controller that have failed on this node."
        );
        // Prometheus sees no increase in a counter's first sample, so these start at zero.
        for kind in EventKind::VARIANTS {
            metrics::counter!("tandem_events_total", "kind" => kind.word()).absolute(0);
        }
        for passed in ["true", "false"] {
            metrics::counter!("tandem_drills_total", "passed" => passed).absolute(0);
        }
        // Histogram samples pile up until a scrape, and there may never be one.
        let histograms = handle.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_secs(5)).await;
                histograms.run_upkeep();
            }
        });
        Ok(Self(handle))
    }

    /// Returns the text for `/metrics`. The gauges of the state are built anew for each scrape, so that those
    /// of a removed cluster disappear with it.
    pub(crate) fn render(&self, node: &Node) -> String {
        let recorder = PrometheusBuilder::new().build_recorder();
        metrics::with_local_recorder(&recorder, || {
            node_gauges(node);
            node.protected_backlogs.lock().iter().for_each(protection_gauges);
            let (state, overlay) = (node.store.state(), node.overlay.lock());
            fleet_gauges(&state);
            cluster_gauges(overlay.effective_state(&state));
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
        "1 if this node can reach a majority of the control plane's nodes, otherwise 0.",
        &[],
        consensus.has_quorum(),
    );
    set("tandem_leader", "1 if this node is the leader, otherwise 0.", &[], consensus.is_leader());
    set(
        "tandem_alerts_waiting",
        "Alerts that the webhook has not accepted yet, as far as this node knows.",
        &[],
        node.store.alerts.waiting() as u64,
    );
    for (cluster, last) in
        node.trends.lock().iter().filter_map(|(name, it)| Some((name, it.0.back()?)))
    {
        set(
            "tandem_cluster_backlog",
            "Number of messages that the cluster held when it last answered.",
            &[("cluster", cluster.as_str())],
            last.backlog,
        );
    }
    for kind in ["token", "key", "certificate"] {
        set(
            "tandem_credentials_expiring",
            "How many tokens, keys or certificates of this node end soon. `tandem status` names them.",
            &[("kind", kind)],
            node.expiring.lock().iter().filter(|it| it.kind == kind).count() as u64,
        );
    }
    set("tandem_raft_term", "The Raft term.", &[], consensus.term());
    set(
        "tandem_raft_applied",
        "Index of the last Raft log entry that this node has applied.",
        &[],
        consensus.applied(),
    );
    set(
        "tandem_raft_log_bytes",
        "Size of this node's Raft log files, in bytes.",
        &[],
        consensus.log_bytes(),
    );
}

fn protection_gauges(backlog: &ClusterBacklog) {
    let cluster = ("cluster", backlog.cluster.as_str());
    set(
        "tandem_copies_failing",
        "1 while no copies can be made of the cluster's messages, otherwise 0.",
        &[cluster],
        !backlog.no_copies.is_empty(),
    );
    let is_recovering = backlog
        .recovery
        .as_ref()
        .is_some_and(|it| ["recovering", "returning"].contains(&it.state.as_str()));
    set(
        "tandem_recovery_running",
        "1 while the cluster's messages are being recovered or taken back out of it, otherwise 0.",
        &[cluster],
        is_recovering,
    );
    if let Some(lag_ms) = backlog.copy_lag_ms {
        describe_gauge!(
            "tandem_copy_lag_seconds",
            "The longest that a message on the cluster has lately waited for its copy."
        );
        gauge!("tandem_copy_lag_seconds", "cluster" => backlog.cluster.clone())
            .set(lag_ms as f64 / 1e3);
    }
    for (queue, protection) in
        backlog.queues.iter().filter_map(|it| Some((it, it.protection.as_ref()?)))
    {
        let labels = [cluster, ("vhost", &queue.vhost), ("queue", &queue.queue)];
        for (name, help, value) in [
            (
                "tandem_protected_messages",
                "Messages that wait in the protected queue. Absent if unknown.",
                queue.messages,
            ),
            (
                "tandem_protected_copies",
                "Copies of them on the other cluster. Absent if unknown.",
                protection.copies,
            ),
            (
                "tandem_protected_uncopied",
                "Waiting messages that are known to have no copy.",
                Some(protection.uncopied_at_least),
            ),
            (
                "tandem_protected_uncopied_unknown",
                "1 if more messages may lack a copy than tandem_protected_uncopied shows, otherwise 0.",
                Some(protection.uncopied.is_none().into()),
            ),
        ] {
            value.into_iter().for_each(|value| set(name, help, &labels, value));
        }
    }
}

fn fleet_gauges(state: &State) {
    set(
        "tandem_epoch",
        "Epoch of the stored state. A restore or a forced recovery starts a new epoch.",
        &[],
        state.epoch().number,
    );
    set("tandem_revision", "Revision of the stored state on this node.", &[], state.revision());
    set(
        "tandem_routes",
        "Number of routes in the fleet.",
        &[],
        state.fleet().routes().len() as u64,
    );
}

fn cluster_gauges(state: &State) {
    for (name, cluster) in state.fleet().clusters() {
        let name = ("cluster", name.as_str());
        set(
            "tandem_cluster_maintenance",
            "1 if the cluster is in maintenance, otherwise 0.",
            &[name],
            cluster.is_in_maintenance(),
        );
        for (site, _) in state.fleet().traffic_sites() {
            let (verdict, site) = (cluster.verdict(site), ("site", site.as_str()));
            let errors = verdict.config_errors().count() as u64;
            set(
                "tandem_cluster_config_errors",
                "Number of the cluster's brokers that have a configuration error, as seen from the site.",
                &[name, site],
                errors,
            );
            for health in Health::VARIANTS {
                let labels = [name, site, ("health", health.word())];
                set(
                    "tandem_cluster_health",
                    "1 if the cluster has this health as seen from the site, otherwise 0.",
                    &labels,
                    verdict.health == *health,
                );
            }
        }
    }
}

fn pair_gauges(state: &State, overlay: &Overlay, has_quorum: bool) {
    for (name, pair) in state.fleet().pairs() {
        let name = ("pair", name.as_str());
        for link in &pair.readiness.links {
            let labels = [name, ("from", link.from.as_str()), ("to", link.to.as_str())];
            set(
                "tandem_link_up",
                "1 if messages are known to cross the federation link in this direction, otherwise 0.",
                &labels,
                link.state == LinkState::Up && has_quorum,
            );
            set(
                "tandem_link_dropped_messages",
                "Approximate number of messages that the federation link's queues dropped because they were full.",
                &labels,
                link.dropped,
            );
            set(
                "tandem_link_dropped_unknown",
                "1 if the link has dropped more messages than tandem_link_dropped_messages shows and the broker cannot say how many, otherwise 0.",
                &labels,
                link.dropped_unknown,
            );
        }
        for finding in pair.readiness.all_findings() {
            let labels =
                [name, ("cluster", finding.cluster.as_str()), ("kind", finding.kind.word())];
            set(
                "tandem_pair_finding",
                "1 for each kind of problem that the leader found when it last checked the pair. `tandem check` shows the details.",
                &labels,
                true,
            );
        }
        set(
            "tandem_pair_ready",
            "1 if the pair is ready to fail over now, otherwise 0.",
            &[name],
            has_quorum && state.obstacles(pair).is_empty(),
        );
        for (site, site_state) in &state.failover().for_pair(pair).sites {
            for cluster in &pair.spec.clusters {
                let labels = [name, ("site", site.as_str()), ("cluster", cluster.as_str())];
                let directions = overlay
                    .pair_directions(&pair.spec.name, site)
                    .unwrap_or(&site_state.directions);
                let publishing =
                    directions.publish.as_ref().is_some_and(|target| target.cluster == *cluster);
                set(
                    "tandem_pair_publishing",
                    "1 if the site's publishers are directed to this cluster, otherwise 0.",
                    &labels,
                    publishing,
                );
            }
        }
    }
}
