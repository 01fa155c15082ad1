//! Stops managing a pair's clusters, because an operator detaches the pair or because a fleet file no
//! longer pairs them.
//!
//! In both cases a [`Cleanup`] keeps the clusters' addresses and passwords until the leader has removed
//! Tandem's objects from them.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Fleet;
use super::cluster::Cluster;
use super::readiness::Readiness;
use crate::base::{ClusterName, PairName, Refusal, Revision, Timestamp, list};
use crate::history::{EventKind, Journal, Subject};
use crate::spec::{ApplyOptions, FleetSpec, PairSpec, Sync};

/// How long the leader keeps trying a cleanup. After that, it assumes that the clusters are gone for
/// good.
const CLEANUP_LIMIT: Duration = Duration::from_secs(7 * 24 * 3600);

/// Clusters that Tandem no longer manages, and that may still hold its objects.
#[derive(Clone, Debug, PartialEq)]
pub struct Cleanup {
    /// The revision at which clusters were last added to this cleanup.
    pub since: Revision,
    /// The time at which clusters were last added to this cleanup.
    pub at: Timestamp,
    /// The clusters, as they were stored when Tandem stopped managing them.
    pub clusters: Vec<Cluster>,
}

impl Cleanup {
    /// Whether the leader has tried for long enough, and should give up this cleanup.
    pub fn is_overdue(&self, now: Timestamp) -> bool {
        now.since(self.at) > CLEANUP_LIMIT
    }
}

/// What Tandem still uses a cluster for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ClusterUse {
    /// Tandem does not use the cluster.
    None,
    /// The cluster is in no pair, and is only probed.
    Probed,
    /// The cluster is in a pair.
    Paired,
}

impl Fleet {
    /// Whether `cluster` is in a pair that is detached.
    pub fn is_detached(&self, cluster: &ClusterName) -> bool {
        self.pair_of(cluster).is_some_and(|pair| pair.detached.is_some())
    }

    /// Returns the clusters that nodes probe and read, which is all except those of detached pairs.
    pub fn monitored_clusters(&self) -> impl Iterator<Item = &Cluster> {
        let detached = self.pairs.values().filter(|pair| pair.detached.is_some());
        let detached: Vec<&ClusterName> = detached.flat_map(|pair| &pair.spec.clusters).collect();
        self.clusters.values().filter(move |cluster| !detached.contains(&&cluster.spec.name))
    }

    /// Returns what Tandem still uses the cluster `old` for. Clusters are matched by their brokers'
    /// addresses as well as by name, because the same brokers may now be in the fleet under another
    /// name.
    pub fn use_of(&self, old: &Cluster) -> ClusterUse {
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
        let uses = self.monitored_clusters().filter(is_same).map(|cluster| {
            if self.pair_of(&cluster.spec.name).is_some() {
                ClusterUse::Paired
            } else {
                ClusterUse::Probed
            }
        });
        uses.max().unwrap_or(ClusterUse::None)
    }

    /// Returns the RabbitMQ clusters that applying `file` would remove from their pair or from the
    /// fleet, grouped by pair. A cluster that is in no pair is listed under its own name.
    pub(crate) fn clusters_released_by(
        &self,
        file: &FleetSpec,
        options: ApplyOptions,
    ) -> BTreeMap<PairName, Vec<Cluster>> {
        let mut released: BTreeMap<PairName, Vec<Cluster>> = BTreeMap::new();
        for cluster in self.monitored_clusters().filter(|cluster| !cluster.is_rocketmq()) {
            let (name, pair) = (&cluster.spec.name, self.pair_of(&cluster.spec.name));
            let is_released = match pair {
                _ if file.pairs.iter().any(|spec| spec.clusters.contains(name)) => false,
                Some(pair) => {
                    options.prune || file.pairs.iter().any(|spec| spec.name == pair.spec.name)
                }
                None => options.prune && file.clusters.iter().all(|spec| spec.name != *name),
            };
            if is_released {
                let key = pair.map_or_else(|| name.as_str().into(), |it| it.spec.name.clone());
                released.entry(key).or_default().push(cluster.clone());
            }
        }
        released
    }

    /// Stores a cleanup for `clusters`, merged with any unfinished cleanup of the same pair.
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
        let (since, at) = (journal.revision, journal.attribution.at);
        self.cleanups.insert(pair, Cleanup { since, at, clusters });
        journal.has_changed = true;
    }

    /// Returns the pair's spec, or refuses if the pair cannot be detached now.
    pub(crate) fn check_detach(&self, name: &PairName) -> Result<&PairSpec, Refusal> {
        if self.is_rocketmq(name) {
            return Err(Refusal::Unsafe(format!(
                "{name} is a RocketMQ pair, so Tandem has no links, policies or users to remove from it; leave it out of the fleet file and apply that with --prune instead"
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
        if let Some(cluster) = self.pair(name)?.awaits_recovery() {
            return Err(Refusal::Unsafe(format!(
                "the copies of the messages on {cluster} would be deleted; run `tandem backlog recover {cluster}` first"
            )));
        }
        Ok(&self.pair(name)?.spec)
    }

    /// Detaches a pair that has passed [`Self::check_detach`]. The pair and its routes stay, so that edges keep
    /// their directions.
    pub(crate) fn detach(&mut self, name: &PairName, journal: &mut Journal) -> Result<(), Refusal> {
        let clusters: Vec<Cluster> = self.clusters_of([name]).cloned().collect();
        let pair = self.pairs.get_mut(name).ok_or_else(|| Refusal::missing("pair", name))?;

        (pair.spec.sync, pair.spec.topology) = (Sync::Off, Default::default());
        (pair.detached, pair.readiness) = (Some(journal.attribution.clone()), Readiness::default());
        pair.set_exchange_links(BTreeMap::new(), journal);
        pair.spec.protect.clear();
        pair.set_protection(BTreeMap::new(), journal);
        self.sync_records.remove(name);
        for cluster in &clusters {
            self.clusters.entry(cluster.spec.name.clone()).and_modify(|it| it.verdicts.clear());
        }
        self.begin_cleanup(name.clone(), clusters, journal);
        journal.record_with_note(
            EventKind::Fleet,
            Subject::pair(name, None),
            format!("detached {name}"),
        );
        Ok(())
    }

    /// Ends the cleanup of `pair`, unless it has changed after revision `since`. `leftovers` is empty
    /// if the cleanup succeeded, and otherwise goes into the event that says it was given up.
    pub(crate) fn end_cleanup(
        &mut self,
        pair: &PairName,
        since: Revision,
        leftovers: &str,
        journal: &mut Journal,
    ) {
        let Some(cleanup) = self.cleanups.get(pair).filter(|cleanup| cleanup.since == since) else {
            return;
        };
        let names = list(cleanup.clusters.iter().map(|cluster| &cluster.spec.name));
        let message = match leftovers {
            "" => format!("Tandem has taken what it no longer uses off {names}"),
            leftovers => format!("Tandem has given up taking its objects off {names}: {leftovers}"),
        };
        self.cleanups.remove(pair);
        journal.record(EventKind::Topology, Subject::pair(pair, None), message);
    }
}
