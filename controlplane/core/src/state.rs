//! The replicated state.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use crate::access::{Token, TokenHash};
use crate::apps::{Apps, Topic};
use crate::command::Refusal;
use crate::detach::Cleanup;
use crate::drill::Drill;
use crate::failover::Steering;
use crate::fleet::{ClusterKind, ClusterSpec, PairSpec, RouteSpec, Sealed};
use crate::gate::Gate;
use crate::moves::Move;
use crate::names::{BrokerName, ClusterName, PairName, RouteName, SiteName};
use crate::readiness::Readiness;
use crate::receipts::Receipts;
use crate::reset::ResetScope;
use crate::revoked::Revoked;
use crate::scaling::Roll;
use crate::time::{Epoch, Revision, Timestamp};
use crate::topology::{ExchangeLinks, Record};
use crate::verdict::{BrokerState, Committed, Health, Verdict};
use crate::words::{list, words};

/// All that the control plane stores, but for its history. Only [`State::apply`] changes it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    /// Zero until the control plane is founded.
    pub epoch: Epoch,
    /// The machine version in force. Zero until the control plane is founded.
    pub machine_version: u32,
    /// The last entry that changed anything.
    pub revision: Revision,
    /// The sites.
    pub sites: BTreeMap<SiteName, SiteRole>,
    /// The clusters.
    pub clusters: BTreeMap<ClusterName, Cluster>,
    /// The pairs.
    pub pairs: BTreeMap<PairName, Pair>,
    /// The routes.
    pub routes: BTreeMap<RouteName, Route>,
    /// The routes that are being made or moved.
    pub moves: BTreeMap<RouteName, Move>,
    /// The applications, and their access.
    pub apps: Apps,
    /// What is known of each pair's objects. A pass holds on to it without copying it.
    pub records: BTreeMap<PairName, Arc<Record>>,
    /// By the pair that they were in, the clusters that may still hold Tandem's objects.
    pub cleanups: BTreeMap<PairName, Cleanup>,
    /// The latest resets, by the revision of each.
    pub resets: BTreeMap<Revision, ResetScope>,
    /// The tokens.
    pub tokens: BTreeMap<TokenHash, Token>,
    /// The tokens and secret keys that have ended.
    pub revoked: Revoked,
    /// Set while automation is frozen for every pair.
    pub freeze: Option<Order>,
    /// The nodes that a recovery has removed, and that nobody has replaced.
    pub lost_nodes: Vec<LostNode>,
    /// The latest changes, so that a retry is applied once.
    pub receipts: Receipts,
}

words! {
    /// Why a site exists.
    SiteRole {
        /// It has nodes that probe brokers.
        Nodes = "nodes",
        /// It has a node that only votes, and no brokers or edges.
        Witness = "witness",
        /// A fleet file declared it. It has no nodes, and so shares the other sites' verdicts.
        Declared = "declared",
    }
}

/// A node that a recovery has removed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LostNode {
    /// Its name.
    pub name: String,
    /// Its site.
    pub site: String,
    /// Where its peers reached it.
    pub address: String,
    /// Whether it only voted.
    pub witness: bool,
}

/// Who ordered something, when and why.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Order {
    /// The token's name.
    pub by: String,
    /// When.
    pub at: Timestamp,
    /// The operator's note, or empty.
    pub note: String,
}

impl std::fmt::Display for Order {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "by {} at {}", self.by, self.at)?;
        if self.note.is_empty() { Ok(()) } else { write!(f, ": {}", self.note) }
    }
}

/// A cluster. `apply` writes only its `spec` and `password`.
#[derive(Clone, Debug, PartialEq)]
pub struct Cluster {
    /// What the fleet file says.
    pub spec: ClusterSpec,
    /// The probe's password.
    pub password: Sealed,
    /// Set while the whole cluster is in maintenance.
    pub maintenance: Option<Order>,
    /// The brokers in maintenance.
    pub broker_maintenance: BTreeMap<BrokerName, Order>,
    /// Its brokers, if it is RocketMQ. It is shared, since clusters are copied often.
    pub roll: Arc<Roll>,
    /// What each site has concluded.
    pub verdicts: BTreeMap<SiteName, Committed>,
}

impl Cluster {
    /// The verdict of `site`: unknown until there is one.
    pub fn verdict(&self, site: &SiteName) -> &Verdict {
        static UNKNOWN: LazyLock<Verdict> = LazyLock::new(Verdict::default);
        self.verdicts.get(site).map_or(&UNKNOWN, |committed| &committed.verdict)
    }

    /// The one verdict to show for the cluster: its own site's, or another's if that has none.
    pub fn headline(&self) -> &Verdict {
        let own = self.verdict(&self.spec.site);
        let others = self.verdicts.values().map(|committed| &committed.verdict);
        let mut all = std::iter::once(own).chain(others);
        all.find(|verdict| verdict.health != Health::Unknown).unwrap_or(own)
    }

    /// Whether that verdict is that no broker works.
    pub fn is_down(&self) -> bool {
        self.headline().health == Health::Down
    }

    /// Whether that verdict has a broker that is stopped or silent.
    pub(crate) fn has_broker_out(&self) -> bool {
        let mut states = self.headline().brokers.values().map(|finding| finding.state);
        states.any(|state| matches!(state, BrokerState::Stopped | BrokerState::Silent))
    }

    /// Whether the cluster, or every one of its brokers, is in maintenance.
    pub fn in_maintenance(&self) -> bool {
        let is_out = |broker: &BrokerName| self.broker_maintenance.contains_key(broker);
        self.maintenance.is_some() || self.brokers().any(is_out) && self.brokers().all(is_out)
    }

    /// Its brokers: those of the fleet file, or those that have been found and not retired.
    pub fn brokers(&self) -> impl Iterator<Item = &BrokerName> {
        self.spec
            .brokers
            .iter()
            .map(|broker| &broker.name)
            .chain(self.roll.live().map(|(name, _)| name))
    }

    /// Whether it is RocketMQ.
    pub fn is_rocketmq(&self) -> bool {
        self.spec.kind == ClusterKind::Rocketmq
    }
}

/// A pair. `apply` writes only its `spec`.
#[derive(Clone, Debug, PartialEq)]
pub struct Pair {
    /// What the fleet file says.
    pub spec: PairSpec,
    /// Set while automation is frozen for this pair.
    pub freeze: Option<Order>,
    /// Where each site's publishers go.
    pub steering: BTreeMap<SiteName, Steering>,
    /// Which cluster is open, if the pair is single-active.
    pub gate: Gate,
    /// Whether its clusters are equal and linked.
    pub readiness: Readiness,
    /// Which of its exchanges have links, under exchange federation.
    pub exchange_links: Arc<ExchangeLinks>,
    /// Set from its detachment until a fleet file that names it is applied.
    pub detached: Option<Order>,
    /// The drill under way.
    pub drill: Option<Drill>,
    /// When the next scheduled drill is due.
    pub next_drill: Option<Timestamp>,
    /// Each alias that a RocketMQ broker has ever had in it, with the cluster of that broker.
    pub aliases: BTreeMap<String, ClusterName>,
}

/// A route.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    /// What it is now.
    pub spec: RouteSpec,
    /// When that last changed.
    pub revision: Revision,
    /// Whether a file made it, so that `--prune` may remove it.
    pub from_file: bool,
    /// The last live change, until a file agrees with it.
    pub live_change: Option<Order>,
    /// Set if it is one exchange and its queues, and not a whole vhost.
    pub topic: Option<Arc<Topic>>,
}

impl State {
    /// Whether the first entry has been applied.
    pub fn is_founded(&self) -> bool {
        self.epoch.number != 0
    }

    /// The sites that may have brokers and edges: all but the witness.
    pub fn traffic_sites(&self) -> impl Iterator<Item = (&SiteName, SiteRole)> {
        let sites = self.sites.iter().map(|(name, role)| (name, *role));
        sites.filter(|(_, role)| *role != SiteRole::Witness)
    }

    /// Finds a site that may have edges.
    pub fn traffic_site(&self, name: &str) -> Result<&SiteName, Refusal> {
        let names = || self.traffic_sites().map(|(site, _)| site);
        names().find(|site| site.as_str() == name).ok_or_else(|| {
            Refusal::NotFound(format!(
                "no site with traffic is named {name:?}; those are {}",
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

    /// The clusters of `pairs`.
    pub fn clusters_of<'a>(
        &'a self,
        pairs: impl IntoIterator<Item = &'a PairName>,
    ) -> impl Iterator<Item = &'a Cluster> {
        let pairs = pairs.into_iter().filter_map(|pair| self.pairs.get(pair));
        pairs.flat_map(|pair| &pair.spec.clusters).filter_map(|name| self.clusters.get(name))
    }

    /// Whether the clusters of that pair are RocketMQ.
    pub fn is_rocketmq(&self, pair: &PairName) -> bool {
        self.clusters_of([pair]).any(Cluster::is_rocketmq)
    }

    /// The pair that `cluster` is in.
    pub fn pair_of(&self, cluster: &ClusterName) -> Option<&Pair> {
        self.pairs.values().find(|pair| pair.spec.clusters.contains(cluster))
    }
}
