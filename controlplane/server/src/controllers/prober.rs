//! On every node but the witness, keeps a probe running for each broker of the fleet, and reports the results
//! to the leader. It also feeds them to the overlay, which steers this site's traffic when there is no quorum.

use std::sync::Arc;
use std::time::Duration;

use tandem_core::base::{BrokerName, ClusterName, Word};
use tandem_core::fleet::Cluster;
use tandem_core::health::Observations;
use tandem_core::planning::{LocalEvidence, REPORT_INTERVAL};
use tandem_core::state::State;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::runner::Controller;
use crate::clock;
use crate::node::Node;
use crate::node::probes::ProbeTarget;

/// How long edges are kept waiting for the first results. A probe takes a little less to find a broker silent.
const FIRST_RESULTS_LIMIT: Duration = Duration::from_millis(2_500);

pub(super) struct Prober {
    node: Arc<Node>,
    changes: watch::Receiver<()>,
    started: Instant,
    /// The clusters whose password this node cannot unseal.
    unprobed: Vec<ClusterName>,
    /// Whether the leader changed during the last report, so that the new one needs a report at once.
    has_new_leader: bool,
    had_quorum: bool,
}

impl Prober {
    pub(super) fn new(node: Arc<Node>) -> Self {
        let mut changes = node.store.subscribe();
        changes.mark_changed();
        Self {
            node,
            changes,
            started: Instant::now(),
            unprobed: Vec::new(),
            has_new_leader: false,
            had_quorum: false,
        }
    }
}

impl Controller for Prober {
    const NAME: &'static str = "prober";

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        let node = &*self.node;
        // A change of the state does not wake this loop, or a flood of changes would cause a flood of reports.
        if self.changes.has_changed().unwrap_or_default() {
            self.changes.mark_unchanged();
            let state = node.store.state();
            self.unprobed =
                node.probes.sync(&state, |cluster| probe_targets(node, &state, cluster));
        }
        let observations = node.probes.observations();
        let report = tandem_wire::encode_observations(&observations);
        update_overlay(node, observations);
        // Edges would otherwise hear of it only with their next heartbeat.
        let has_quorum = node.consensus.has_quorum();
        if std::mem::replace(&mut self.had_quorum, has_quorum) != has_quorum {
            node.store.watches.notify(None);
        }
        if node.overlay.lock().has_probed_all_brokers()
            || self.started.elapsed() >= FIRST_RESULTS_LIMIT
        {
            node.probes.set_first_results_in();
        }
        self.has_new_leader = tokio::select! {
            biased;
            () = node.consensus.leader_changed() => true,
            () = node.consensus.tell_leader(report.into()) => false,
        };
        anyhow::ensure!(
            self.unprobed.is_empty(),
            "cannot probe {}",
            tandem_core::base::short_list(&self.unprobed)
        );
        Ok(())
    }

    async fn wait(&mut self) {
        if !self.has_new_leader {
            tokio::select! {
                _ = timeout(REPORT_INTERVAL, self.node.probes.changed()) => {}
                () = self.node.consensus.leader_changed() => {}
            }
        }
    }
}

/// Returns how to reach each broker, or `None` if this node cannot unseal the cluster's password.
fn probe_targets(
    node: &Node,
    state: &State,
    cluster: &Cluster,
) -> Option<Vec<(BrokerName, ProbeTarget)>> {
    let needs_federation =
        state.fleet().pair_of(&cluster.spec.name).is_some_and(|pair| pair.spec.is_federated());
    let listed = cluster.spec.brokers.iter().map(|broker| {
        let access = tandem_rabbitmq::BrokerAccess {
            needs_federation,
            ..node.rabbitmq_access(cluster, broker)?
        };
        Some((broker.name.clone(), ProbeTarget::Rabbitmq(access)))
    });
    let found = cluster.registry.live().map(|(name, registered)| {
        let access = node.rocketmq_access(cluster, name, &registered.master)?;
        let is_serving = cluster.registry.is_serving(name);
        Some((name.clone(), ProbeTarget::Rocketmq { access, is_serving }))
    });
    listed.chain(found).collect()
}

fn update_overlay(node: &Node, observations: Observations) {
    let evidence = LocalEvidence {
        observations,
        has_quorum: node.consensus.has_quorum(),
        now: clock::tick(),
        at: clock::timestamp(),
    };
    let (state, mut overlay) = (node.store.state(), node.overlay.lock());
    let (generation, known) = (overlay.generation(), overlay.unrecorded_events().len());
    overlay.update(&state, evidence);
    for event in &overlay.unrecorded_events()[known..] {
        tracing::warn!(kind = event.kind.word(), "{}", event.message);
        node.store.alerts.on_event(event, false);
        metrics::counter!("tandem_events_total", "kind" => event.kind.word()).increment(1);
    }
    if overlay.generation() != generation {
        node.store.wake();
    }
}
