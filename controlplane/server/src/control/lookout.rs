//! Keeps a watch on every broker of the fleet, and tells the leader what it sees.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tandem_core::fleet::Federation;
use tandem_core::judge::REPORT_INTERVAL;
use tandem_core::names::{BrokerName, ClusterName};
use tandem_core::overlay::Evidence;
use tandem_core::state::State;
use tandem_core::verdict::Observations;
use tandem_rabbitmq::{BrokerAccess, BrokerWatch};
use tokio::sync::Notify;

use crate::clock;
use crate::node::Node;

type Watches = BTreeMap<BrokerName, (BrokerAccess, BrokerWatch)>;

#[derive(Default)]
pub(crate) struct Lookout {
    watches: Mutex<BTreeMap<ClusterName, Watches>>,
    changed: Arc<Notify>,
}

impl Lookout {
    /// Probes `cluster` now.
    pub(crate) fn nudge(&self, cluster: &str) {
        let watches = self.watches.lock();
        watches
            .get(cluster)
            .into_iter()
            .flat_map(Watches::values)
            .for_each(|(_, watch)| watch.nudge());
    }

    pub(crate) fn observations(&self) -> Observations {
        let observe = |brokers: &Watches| {
            let brokers = brokers.iter();
            brokers
                .filter_map(|(name, (_, watch))| Some((name.clone(), watch.observation()?)))
                .collect()
        };
        self.watches
            .lock()
            .iter()
            .map(|(cluster, brokers)| (cluster.clone(), observe(brokers)))
            .collect()
    }

    /// Starts and stops watches to match the fleet. One whose settings are unchanged goes on.
    fn follow(&self, state: &State, node: &Node) {
        let mut watches = self.watches.lock();
        let mut before = std::mem::take(&mut *watches);
        for (name, cluster) in &state.clusters {
            let (old, new) = (before.remove(name), watches.entry(name.clone()).or_default());
            let (was_watched, mut old) =
                (old.as_ref().is_none_or(|old| !old.is_empty()), old.unwrap_or_default());
            let needs_federation = state.pair_of(name).is_some_and(|pair| {
                pair.spec.clusters.len() > 1 && pair.spec.federation != Federation::None
            });
            for broker in &cluster.spec.brokers {
                let Some(access) = node.access(cluster, broker) else {
                    if was_watched {
                        tracing::error!(cluster = %name, "cannot watch a cluster: this node's seal_key is not the one that sealed its password");
                    }
                    break;
                };
                let access = BrokerAccess { needs_federation, ..access };
                let kept = old.remove(&broker.name).filter(|(running, _)| *running == access);
                let watch = kept.unwrap_or_else(|| {
                    (access.clone(), BrokerWatch::start(access, Arc::clone(&self.changed)))
                });
                new.insert(broker.name.clone(), watch);
            }
        }
    }
}

pub(super) async fn run(node: Arc<Node>) {
    let mut fleet = node.store.subscribe();
    fleet.mark_changed();
    loop {
        // Looked at once a round, and not waited on: a flood of changes must not become one of reports.
        if fleet.has_changed().unwrap_or_default() {
            fleet.mark_unchanged();
            node.lookout.follow(&node.store.state(), &node);
        }
        let observations = node.lookout.observations();
        let encoded = tandem_wire::encode_observations(&observations);
        update_overlay(&node, observations);
        let report = async {
            node.consensus.tell_leader(encoded.into()).await;
            let _ = tokio::time::timeout(REPORT_INTERVAL, node.lookout.changed.notified()).await;
        };
        tokio::select! {
            () = report => {}
            () = node.consensus.leader_changed() => {}
        }
    }
}

fn update_overlay(node: &Node, observations: Observations) {
    let evidence = Evidence {
        observations,
        quorum: node.consensus.has_quorum(),
        now: clock::tick(),
        at: clock::timestamp(),
    };
    let (state, mut overlay) = (node.store.state(), node.overlay.lock());
    let (generation, known) = (overlay.generation(), overlay.unrecorded().len());
    overlay.update(&state, evidence);
    for event in &overlay.unrecorded()[known..] {
        tracing::warn!(kind = event.kind.word(), "{}", event.message);
    }
    if overlay.generation() != generation {
        node.store.wake();
    }
}
