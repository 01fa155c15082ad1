//! Leaving a pair's brokers: by order, or because a fleet file no longer pairs them.
//!
//! Either way a [`Cleanup`] is stored, with the clusters' addresses and passwords, until the leader
//! has taken Tandem's objects off them.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::command::Refusal;
use crate::event::{EventKind, Journal, Subject};
use crate::fleet::{ApplyOptions, FleetSpec, Sync};
use crate::names::{ClusterName, PairName};
use crate::readiness::Readiness;
use crate::state::{Cluster, State};
use crate::time::{Revision, Timestamp};
use crate::words::list;

/// How long the leader tries. After that the clusters are taken to be gone for good.
const CLEANUP_LIMIT: Duration = Duration::from_secs(7 * 24 * 3600);

/// Clusters that Tandem has left, and that may still hold objects of its own.
#[derive(Clone, Debug, PartialEq)]
pub struct Cleanup {
    /// The entry that last added to it.
    pub since: Revision,
    /// When that was.
    pub at: Timestamp,
    /// The clusters, as they were then.
    pub clusters: Vec<Cluster>,
}

impl Cleanup {
    /// Whether it is time to give it up.
    pub fn is_overdue(&self, now: Timestamp) -> bool {
        now.since(self.at) > CLEANUP_LIMIT
    }
}

/// What Tandem still uses a cluster for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Use {
    /// Nothing.
    None,
    /// It is in no pair, and is only probed.
    Probed,
    /// It is in a pair.
    Paired,
}

impl State {
    /// Whether `cluster` is in a pair that is detached.
    pub fn is_detached(&self, cluster: &ClusterName) -> bool {
        self.pair_of(cluster).is_some_and(|pair| pair.detached.is_some())
    }

    /// The clusters that nodes probe and read.
    pub fn watched(&self) -> impl Iterator<Item = &Cluster> {
        let detached = self.pairs.values().filter(|pair| pair.detached.is_some());
        let detached: Vec<&ClusterName> = detached.flat_map(|pair| &pair.spec.clusters).collect();
        self.clusters.values().filter(move |cluster| !detached.contains(&&cluster.spec.name))
    }

    /// It goes by the brokers' addresses too, since the fleet may have them under another name now.
    pub fn use_of(&self, old: &Cluster) -> Use {
        let is_same = |cluster: &&Cluster| {
            let mut brokers = cluster.spec.brokers.iter();
            cluster.spec.name == old.spec.name
                || brokers.any(|new| {
                    old.spec
                        .brokers
                        .iter()
                        .any(|it| it.amqp == new.amqp || it.management == new.management)
                })
        };
        let uses = self.watched().filter(is_same).map(|cluster| {
            if self.pair_of(&cluster.spec.name).is_some() { Use::Paired } else { Use::Probed }
        });
        uses.max().unwrap_or(Use::None)
    }

    /// By pair, the RabbitMQ clusters that `file` would take out of it or out of the fleet. One
    /// that is in no pair stands under its own name.
    pub(crate) fn left_clusters(
        &self,
        file: &FleetSpec,
        options: ApplyOptions,
    ) -> BTreeMap<PairName, Vec<Cluster>> {
        let mut left: BTreeMap<PairName, Vec<Cluster>> = BTreeMap::new();
        for cluster in self.watched().filter(|cluster| !cluster.is_rocketmq()) {
            let (name, pair) = (&cluster.spec.name, self.pair_of(&cluster.spec.name));
            let is_left = match pair {
                _ if file.pairs.iter().any(|spec| spec.clusters.contains(name)) => false,
                Some(pair) => {
                    options.prune || file.pairs.iter().any(|spec| spec.name == pair.spec.name)
                }
                None => options.prune && file.clusters.iter().all(|spec| spec.name != *name),
            };
            if is_left {
                let under = pair.map_or_else(|| name.as_str().into(), |it| it.spec.name.clone());
                left.entry(under).or_default().push(cluster.clone());
            }
        }
        left
    }

    pub(crate) fn begin_cleanup(
        &mut self,
        pair: PairName,
        mut clusters: Vec<Cluster>,
        journal: &mut Journal,
    ) {
        let earlier = self.cleanups.remove(&pair).into_iter().flat_map(|it| it.clusters);
        let earlier: Vec<Cluster> = earlier
            .filter(|old| clusters.iter().all(|cluster| cluster.spec.name != old.spec.name))
            .collect();
        clusters.extend(earlier);
        clusters.iter_mut().for_each(|cluster| cluster.verdicts.clear());
        let (since, at) = (journal.revision, journal.order.at);
        self.cleanups.insert(pair, Cleanup { since, at, clusters });
        journal.changed = true;
    }

    /// The pair and its routes stay, so that edges keep their directions.
    pub(crate) fn detach(&mut self, name: &PairName, journal: &mut Journal) -> Result<(), Refusal> {
        if self.is_rocketmq(name) {
            return Err(Refusal::Unsafe(format!(
                "{name} is RocketMQ, on which Tandem has no links, policies or users; prune it instead"
            )));
        }
        let mut moves = self.moves.iter();
        if let Some((route, _)) =
            moves.find(|(_, it)| it.before.contains_key(name) || it.goal.contains_key(name))
        {
            return Err(Refusal::Unsafe(format!(
                "{route} is being made or moved on {name}; see `tandem route moves`"
            )));
        }
        let clusters: Vec<Cluster> = self.clusters_of([name]).cloned().collect();
        let pair = self.pairs.get_mut(name).ok_or_else(|| Refusal::missing("pair", name))?;
        pair.abort_drill("the pair was detached".to_owned(), journal);
        pair.finish_drill(Vec::new(), journal);
        (pair.spec.sync, pair.spec.topology) = (Sync::Off, Default::default());
        (pair.detached, pair.readiness) = (Some(journal.order.clone()), Readiness::default());
        pair.set_exchange_links(BTreeMap::new(), journal);
        self.records.remove(name);
        for cluster in &clusters {
            self.clusters.entry(cluster.spec.name.clone()).and_modify(|it| it.verdicts.clear());
        }
        self.begin_cleanup(name.clone(), clusters, journal);
        journal.record_order(
            EventKind::Fleet,
            Subject::pair(name, None),
            format!("detached {name}"),
        );
        Ok(())
    }

    pub(crate) fn end_cleanup(
        &mut self,
        pair: &PairName,
        since: Revision,
        left: &str,
        journal: &mut Journal,
    ) {
        let Some(cleanup) = self.cleanups.get(pair).filter(|cleanup| cleanup.since == since) else {
            return;
        };
        let names = list(cleanup.clusters.iter().map(|cluster| &cluster.spec.name));
        let message = match left {
            "" => format!("Tandem has taken what it no longer uses off {names}"),
            left => format!("Tandem has given up taking its objects off {names}: {left}"),
        };
        self.cleanups.remove(pair);
        journal.record(EventKind::Topology, Subject::pair(pair, None), message);
    }
}
