//! Keeps a watch on every broker of the fleet, and tells the leader what it sees.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tandem_core::fleet::Federation;
use tandem_core::judge::REPORT_INTERVAL;
use tandem_core::names::{BrokerName, ClusterName};
use tandem_core::overlay::Evidence;
use tandem_core::state::State;
use tandem_core::verdict::Observations;
use tandem_rabbitmq::{Api, BrokerAccess, BrokerWatch, Trouble};
use tokio::sync::Notify;

use crate::node::Node;
use crate::{SealKey, clock};

const ANSWER_LIMIT: Duration = Duration::from_secs(5);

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

    /// How to reach each broker of `cluster`.
    pub(crate) fn accesses(&self, cluster: &ClusterName) -> Vec<BrokerAccess> {
        self.watches
            .lock()
            .get(cluster)
            .into_iter()
            .flat_map(Watches::values)
            .map(|(access, _)| access.clone())
            .collect()
    }

    /// Asks the management API of each broker of `cluster` in turn, until one answers.
    pub(crate) async fn ask<T, F: Future<Output = Result<T, Trouble>>>(
        &self,
        cluster: &ClusterName,
        question: impl Fn(Api) -> F,
    ) -> Result<T, Trouble> {
        let mut trouble = Trouble::Closed("this node does not watch it".into());
        for access in self.accesses(cluster) {
            match question(Api::new(&access, ANSWER_LIMIT).await?).await {
                Err(next @ (Trouble::Closed(_) | Trouble::Failing(_))) => trouble = next,
                answer => return answer,
            }
        }
        Err(trouble)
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
    fn follow(&self, state: &State, key: &SealKey, node: &str) {
        let mut watches = self.watches.lock();
        let mut before = std::mem::take(&mut *watches);
        for (name, cluster) in &state.clusters {
            let (old, new) = (before.remove(name), watches.entry(name.clone()).or_default());
            let Some(password) = key.open(name, &cluster.password) else {
                if old.is_none_or(|old| !old.is_empty()) {
                    tracing::error!(cluster = %name, "cannot watch a cluster: this node's seal_key is not the one that sealed its password");
                }
                continue;
            };
            let mut old = old.unwrap_or_default();
            let pair = state.pair_of(name).map(|pair| &pair.spec);
            for broker in &cluster.spec.brokers {
                let access = BrokerAccess {
                    node: node.to_owned(),
                    amqp: broker.amqp.clone(),
                    management: broker.management.clone(),
                    username: cluster.spec.username.clone(),
                    password: password.clone(),
                    vhost: cluster.spec.probe_vhost.clone(),
                    ca_pem: cluster.spec.ca_pem.clone(),
                    cluster_size: cluster.spec.brokers.len(),
                    needs_federation: pair.is_some_and(|pair| {
                        pair.clusters.len() > 1 && pair.federation != Federation::None
                    }),
                };
                let kept = old.remove(&broker.name).filter(|(running, _)| *running == access);
                let watch = kept.unwrap_or_else(|| {
                    (access.clone(), BrokerWatch::start(access, Arc::clone(&self.changed)))
                });
                new.insert(broker.name.clone(), watch);
            }
        }
    }
}

pub(super) async fn run(node: Arc<Node>, key: SealKey) {
    let mut fleet = node.store.subscribe();
    fleet.mark_changed();
    loop {
        // Looked at once a round, and not waited on: a flood of changes must not become one of reports.
        if fleet.has_changed().unwrap_or_default() {
            fleet.mark_unchanged();
            node.lookout.follow(&node.store.state(), &key, &node.me().name);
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
