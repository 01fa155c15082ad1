//! Keeps a watch on every broker of the fleet, and tells the leader what it sees.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tandem_core::judge::{REPORT_INTERVAL, may_be_cut_off};
use tandem_core::names::{BrokerName, ClusterName};
use tandem_core::overlay::Evidence;
use tandem_core::state::{Cluster, State};
use tandem_core::verdict::{Observation, Observations};
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::clock;
use crate::node::Node;

/// A little more than a probe takes to find a broker silent.
const FIRST_LOOK_LIMIT: Duration = Duration::from_millis(2_500);

#[derive(Clone, PartialEq)]
enum Access {
    Rabbitmq(tandem_rabbitmq::BrokerAccess),
    Rocketmq(tandem_rocketmq::BrokerAccess),
}

enum Watch {
    Rabbitmq(tandem_rabbitmq::BrokerWatch),
    Rocketmq(tandem_rocketmq::BrokerWatch),
}

impl Watch {
    fn start(access: Access, changed: Arc<Notify>) -> Self {
        match access {
            Access::Rabbitmq(access) => {
                Self::Rabbitmq(tandem_rabbitmq::BrokerWatch::start(access, changed))
            }
            Access::Rocketmq(access) => {
                Self::Rocketmq(tandem_rocketmq::BrokerWatch::start(access, changed))
            }
        }
    }

    fn nudge(&self) {
        match self {
            Self::Rabbitmq(watch) => watch.nudge(),
            Self::Rocketmq(watch) => watch.nudge(),
        }
    }

    fn observation(&self) -> Option<Observation> {
        match self {
            Self::Rabbitmq(watch) => watch.observation(),
            Self::Rocketmq(watch) => watch.observation(),
        }
    }
}

/// `None` if this node cannot open the cluster's password.
fn accesses(node: &Node, state: &State, cluster: &Cluster) -> Option<Vec<(BrokerName, Access)>> {
    let needs_federation =
        state.pair_of(&cluster.spec.name).is_some_and(|pair| pair.spec.is_federated());
    let listed = cluster.spec.brokers.iter().map(|broker| {
        let access =
            tandem_rabbitmq::BrokerAccess { needs_federation, ..node.access(cluster, broker)? };
        Some((broker.name.clone(), Access::Rabbitmq(access)))
    });
    let found = cluster.roll.live().map(|(name, member)| {
        Some((name.clone(), Access::Rocketmq(node.master(cluster, name, &member.master)?)))
    });
    listed.chain(found).collect()
}

type Watches = BTreeMap<BrokerName, (Access, Watch)>;

#[derive(Default)]
pub(crate) struct Lookout {
    watches: Mutex<BTreeMap<ClusterName, Watches>>,
    changed: Arc<Notify>,
    /// Cancelled once every broker has been seen, or has been waited for long enough.
    first_look: CancellationToken,
}

impl Lookout {
    /// Until then a node that has just started could send edges back to a dead cluster.
    pub(crate) async fn has_looked(&self) {
        self.first_look.cancelled().await;
    }

    /// Probes `cluster` now.
    pub(crate) fn nudge(&self, cluster: &str) {
        let watches = self.watches.lock();
        watches
            .get(cluster)
            .into_iter()
            .flat_map(Watches::values)
            .for_each(|(_, watch)| watch.nudge());
    }

    pub(crate) fn may_be_cut_off(&self, cluster: &str, broker: &BrokerName) -> bool {
        let seen = self.watches.lock().get(cluster).map(observe);
        seen.is_some_and(|seen| may_be_cut_off(&seen, broker))
    }

    pub(crate) fn observations(&self) -> Observations {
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
        for cluster in state.watched() {
            let name = &cluster.spec.name;
            let (old, new) = (before.remove(name), watches.entry(name.clone()).or_default());
            let (was_watched, mut old) =
                (old.as_ref().is_none_or(|old| !old.is_empty()), old.unwrap_or_default());
            let accesses = accesses(node, state, cluster);
            if accesses.is_none() && was_watched {
                tracing::error!(cluster = %name, "cannot watch a cluster: this node's seal_key is not the one that sealed its password");
            }
            for (broker, access) in accesses.unwrap_or_default() {
                let kept = old.remove(&broker).filter(|(running, _)| *running == access);
                let watch = kept.unwrap_or_else(|| {
                    (access.clone(), Watch::start(access, Arc::clone(&self.changed)))
                });
                new.insert(broker, watch);
            }
        }
    }
}

pub(super) async fn run(node: Arc<Node>) {
    let (mut fleet, began) = (node.store.subscribe(), Instant::now());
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
        if node.overlay.lock().has_looked() || began.elapsed() >= FIRST_LOOK_LIMIT {
            node.lookout.first_look.cancel();
        }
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

fn observe(brokers: &Watches) -> BTreeMap<BrokerName, Observation> {
    let brokers = brokers.iter();
    brokers.filter_map(|(name, (_, watch))| Some((name.clone(), watch.observation()?))).collect()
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
        node.store.alerts.hear(event, false);
        metrics::counter!("tandem_events_total", "kind" => event.kind.word()).increment(1);
    }
    if overlay.generation() != generation {
        node.store.wake();
    }
}
