//! The fleet: the sites, clusters, pairs and routes, and what the log has committed about each.
//!
//! This is the lowest area of the state. The other areas read it, and it depends on none of them.

mod backlog_move;
mod cluster;
mod copies;
mod detach;
mod edit;
mod finding;
mod invariants;
mod move_start;
mod moves;
mod pair;
mod placement;
mod protection;
mod readiness;
mod recovery;
mod rocketmq_brokers;
mod route;
mod sync_record;
mod topic;
mod upgrade;
mod weights;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::base::{ClusterName, PairName, Refusal, Revision, RouteName, SiteName, list};
use crate::history::Subject;
pub use backlog_move::{BacklogMove, BacklogProgress, BacklogStep};
pub use cluster::{Cluster, MaintenanceCommand, SiteRole};
pub use copies::{Copies, CopyStep, Doubt, Outage, QueueCheck, Resolution};
pub use detach::{Cleanup, ClusterUse};
pub use finding::{Finding, FindingKind};
pub use moves::{Move, MoveCommand, MovePhase};
pub use pair::Pair;
pub use placement::{Headroom, PairLoad, PairLoads, SuggestedMove};
pub use protection::{ProtectedQueue, Protection};
pub use readiness::{Link, LinkState, Pass, PassPart, Readiness};
pub use recovery::{Recovery, RecoveryProgress, RecoveryStage};
pub use route::{Route, RouteIndex};
pub use sync_record::{ExchangeLinks, SyncEntry, SyncRecord, SyncStage, VhostExchangeLinks};
pub use topic::{Binding, Topic};
pub use upgrade::MACHINE_VERSION;
pub(crate) use upgrade::V1_DEFAULT_LINK_BACKLOG;
pub use weights::Weights;
pub(crate) use weights::split_rate;

/// The fields of a [`Fleet`] that a snapshot stores.
#[derive(Debug, Default)]
pub struct StoredFleet {
    /// The state machine version in force. It is zero until the control plane is founded.
    pub machine_version: u32,
    /// The sites.
    pub sites: BTreeMap<SiteName, SiteRole>,
    /// The clusters.
    pub clusters: BTreeMap<ClusterName, Cluster>,
    /// The pairs.
    pub pairs: BTreeMap<PairName, Pair>,
    /// The routes.
    pub routes: BTreeMap<RouteName, Route>,
    /// The moves in progress, by route. Creating a topic counts as a move.
    pub moves: BTreeMap<RouteName, Move>,
    /// The pairs that a drain has closed. No new topic is placed on them.
    pub closed_pairs: BTreeSet<PairName>,
    /// Each pair's sync record. It is in an `Arc` so that a pass does not have to copy it.
    pub sync_records: BTreeMap<PairName, Arc<SyncRecord>>,
    /// The clusters that may still hold Tandem's objects, by the pair that they were in.
    pub cleanups: BTreeMap<PairName, Cleanup>,
}

/// The sites, clusters, pairs and routes. [`StoredFleet`] describes the fields.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fleet {
    machine_version: u32,
    sites: BTreeMap<SiteName, SiteRole>,
    clusters: BTreeMap<ClusterName, Cluster>,
    pairs: BTreeMap<PairName, Pair>,
    routes: BTreeMap<RouteName, Route>,
    moves: BTreeMap<RouteName, Move>,
    closed_pairs: BTreeSet<PairName>,
    sync_records: BTreeMap<PairName, Arc<SyncRecord>>,
    cleanups: BTreeMap<PairName, Cleanup>,
    /// Derived from `routes` and `moves`, and not stored.
    index: RouteIndex,
}

impl From<StoredFleet> for Fleet {
    fn from(stored: StoredFleet) -> Self {
        let StoredFleet {
            machine_version,
            sites,
            clusters,
            pairs,
            routes,
            moves,
            closed_pairs,
            sync_records,
            cleanups,
        } = stored;
        let fleet = Self {
            machine_version,
            sites,
            clusters,
            pairs,
            routes,
            moves,
            closed_pairs,
            sync_records,
            cleanups,
            index: RouteIndex::default(),
        };
        Self { index: fleet.build_index(), ..fleet }
    }
}

impl Fleet {
    /// Returns the state machine version in force. It is zero until the control plane is founded.
    pub fn machine_version(&self) -> u32 {
        self.machine_version
    }

    /// Returns the sites.
    pub fn sites(&self) -> &BTreeMap<SiteName, SiteRole> {
        &self.sites
    }

    /// Returns the clusters.
    pub fn clusters(&self) -> &BTreeMap<ClusterName, Cluster> {
        &self.clusters
    }

    /// Returns the pairs.
    pub fn pairs(&self) -> &BTreeMap<PairName, Pair> {
        &self.pairs
    }

    /// Returns the routes.
    pub fn routes(&self) -> &BTreeMap<RouteName, Route> {
        &self.routes
    }

    /// Returns the moves in progress, by route. Creating a topic counts as a move.
    pub fn moves(&self) -> &BTreeMap<RouteName, Move> {
        &self.moves
    }

    /// Returns the pairs that a drain has closed. No new topic is placed on them.
    pub fn closed_pairs(&self) -> &BTreeSet<PairName> {
        &self.closed_pairs
    }

    /// Returns each pair's sync record.
    pub fn sync_records(&self) -> &BTreeMap<PairName, Arc<SyncRecord>> {
        &self.sync_records
    }

    /// Returns the clusters that may still hold Tandem's objects, by the pair that they were in.
    pub fn cleanups(&self) -> &BTreeMap<PairName, Cleanup> {
        &self.cleanups
    }

    /// Returns every cluster whose password is stored, with those that are only left to clean up.
    pub fn stored_clusters(&self) -> impl Iterator<Item = &Cluster> {
        self.clusters.values().chain(self.cleanups.values().flat_map(|it| &it.clusters))
    }

    pub(crate) fn passwords_mut(&mut self) -> impl Iterator<Item = &mut crate::spec::Sealed> {
        let left = self.cleanups.values_mut().flat_map(|it| &mut it.clusters);
        self.clusters.values_mut().chain(left).map(|cluster| &mut cluster.password)
    }

    /// Returns the sites that may have brokers and edges, which is every site except a witness.
    pub fn traffic_sites(&self) -> impl Iterator<Item = (&SiteName, SiteRole)> {
        let sites = self.sites.iter().map(|(name, role)| (name, *role));
        sites.filter(|(_, role)| *role != SiteRole::Witness)
    }

    /// Finds a site that may have brokers and edges.
    pub fn traffic_site(&self, name: &str) -> Result<&SiteName, Refusal> {
        let names = || self.traffic_sites().map(|(site, _)| site);
        names().find(|site| site.as_str() == name).ok_or_else(|| {
            Refusal::NotFound(format!(
                "no site with traffic is named {name:?}; the sites with traffic are {}",
                list(names())
            ))
        })
    }

    /// Finds a cluster.
    pub fn cluster(&self, name: &str) -> Result<&Cluster, Refusal> {
        self.clusters.get(name).ok_or_else(|| Refusal::missing("cluster", name))
    }

    /// Finds a route.
    pub fn route(&self, name: &str) -> Result<&Route, Refusal> {
        self.routes.get(name).ok_or_else(|| Refusal::missing("route", name))
    }

    /// Returns the clusters of `pairs`.
    pub fn clusters_of<'a>(
        &'a self,
        pairs: impl IntoIterator<Item = &'a PairName>,
    ) -> impl Iterator<Item = &'a Cluster> {
        let pairs = pairs.into_iter().filter_map(|pair| self.pairs.get(pair));
        pairs.flat_map(|pair| &pair.spec.clusters).filter_map(|name| self.clusters.get(name))
    }

    /// Whether the clusters of `pair` run RocketMQ.
    pub fn is_rocketmq(&self, pair: &PairName) -> bool {
        self.clusters_of([pair]).any(Cluster::is_rocketmq)
    }

    /// Returns the pair that `cluster` is in.
    pub fn pair_of(&self, cluster: &ClusterName) -> Option<&Pair> {
        self.pairs.values().find(|pair| pair.spec.clusters.contains(cluster))
    }

    /// Finds a pair.
    pub fn pair(&self, name: &PairName) -> Result<&Pair, Refusal> {
        self.pairs.get(name).ok_or_else(|| Refusal::missing("pair", name))
    }

    /// Returns the subject for an event about `cluster`. It names the pair too, so that the event
    /// appears in the pair's history.
    pub(crate) fn cluster_subject(
        &self,
        cluster: &ClusterName,
        site: Option<&SiteName>,
    ) -> Subject {
        let pair = self.pair_of(cluster).map(|pair| pair.spec.name.clone());
        Subject { site: site.cloned(), cluster: Some(cluster.clone()), pair, route: None }
    }

    /// Returns a copy with only the sites, clusters and pairs. Its cost does not depend on the number
    /// of routes.
    pub(crate) fn without_routes(&self) -> Self {
        Self {
            machine_version: self.machine_version,
            sites: self.sites.clone(),
            clusters: self.clusters.clone(),
            pairs: self.pairs.clone(),
            ..Self::default()
        }
    }

    /// Prepares a backup's fleet to take the place of `current`, in the entry at `revision`.
    pub(crate) fn rebase(&mut self, current: &Self, revision: Revision) {
        // A restore does not change the nodes, so keep the sites that have nodes now.
        let with_nodes = current.sites.iter().filter(|(_, role)| **role != SiteRole::Declared);
        self.sites.extend(with_nodes.map(|(site, role)| (site.clone(), *role)));
        for pair in self.pairs.values_mut() {
            pair.readiness = Readiness::all_unchecked(&pair.spec, revision);
            // A cluster may have lost messages since the backup.
            for copies in pair.copies.values_mut() {
                copies.doubts =
                    pair.protection.keys().map(|it| (it.clone(), Doubt::Loss)).collect();
                copies.doubted_at = revision;
            }
        }
        self.migrate(current.machine_version);
        // The backup's revisions belong to another log, so they mean nothing in this one.
        self.cleanups.values_mut().for_each(|cleanup| cleanup.since = revision);
        self.moves.values_mut().for_each(|moving| moving.since = revision);
        self.routes.values_mut().for_each(|route| route.revision = revision);
    }

    /// Sets the first sites and machine version, when the control plane is founded.
    pub(crate) fn bootstrap(&mut self, sites: BTreeMap<SiteName, SiteRole>, machine_version: u32) {
        (self.sites, self.machine_version) = (sites, machine_version);
    }
}
