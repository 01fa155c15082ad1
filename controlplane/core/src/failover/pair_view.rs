//! The clusters of one pair as one site sees them, and how fit each is to publish to.

use super::site::SiteFailover;
use crate::base::{BrokerName, ClusterName, SiteName};
use crate::fleet::{Cluster, FindingKind, Fleet, Pair, Readiness};
use crate::health::{BrokerState, BrokerStatus, Health, Verdict};
use crate::spec::{Mode, PairSpec, SplitBrain};

/// How fit a cluster is to publish to. The variants are ordered from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fitness {
    /// An operator has put the cluster in maintenance.
    InMaintenance,
    /// The cluster confirms nothing, or was wiped and is not refilled yet.
    Bad,
    /// A majority of the brokers confirms, but may stall or drop messages meant for the brokers
    /// that are cut off.
    Partitioned,
    /// Nothing is known to be wrong with the cluster.
    Unknown,
    /// The cluster confirms. Healthy and degraded both count, so that a rolling restart moves
    /// nothing.
    Good,
}

/// One cluster as one site sees it.
#[derive(Clone, Copy)]
pub(crate) struct Candidate<'a> {
    pub(crate) cluster: &'a Cluster,
    pub(crate) verdict: &'a Verdict,
    pub(crate) fitness: Fitness,
    /// Whether the cluster has come back and is not yet known to hold all of the pair's topology.
    pub(crate) is_unchecked: bool,
    /// Whether the cluster was found wiped and does not have all of its topology back yet.
    pub(crate) is_unfilled: bool,
    /// Whether the cluster is known to lack some of the pair's topology.
    pub(crate) is_incomplete: bool,
}

impl<'a> Candidate<'a> {
    /// Rates `cluster` by its verdict for `site`. The sites of a single-active pair must reach the
    /// same decision, so they all use one verdict.
    pub(crate) fn in_pair(cluster: &'a Cluster, pair: &PairSpec, site: &SiteName) -> Self {
        let verdict = if pair.mode == Mode::SingleActive {
            cluster.overall_verdict()
        } else {
            cluster.verdict(site)
        };
        let (is_unchecked, is_unfilled, is_incomplete) = Default::default();
        let fitness = Fitness::Unknown;
        let mut candidate =
            Self { cluster, verdict, fitness, is_unchecked, is_unfilled, is_incomplete };
        let has_confirming_broker = candidate
            .brokers_in_service()
            .any(|broker| candidate.verdict.broker(broker) == BrokerState::Confirming);
        candidate.fitness = match candidate.verdict.health {
            _ if cluster.is_in_maintenance() => Fitness::InMaintenance,
            Health::Unknown => Fitness::Unknown,
            Health::Blocked | Health::Down => Fitness::Bad,
            _ if candidate.brokers_in_service().next().is_none() => Fitness::Bad,
            _ if candidate
                .brokers_in_service()
                .all(|broker| candidate.verdict.broker(broker) == BrokerState::Unknown) =>
            {
                Fitness::Unknown
            }
            _ if !has_confirming_broker => Fitness::Bad,
            Health::Partitioned if cluster.spec.split_brain == SplitBrain::PauseMinority => {
                Fitness::Partitioned
            }
            Health::Healthy | Health::Degraded | Health::Partitioned => Fitness::Good,
        };
        candidate
    }

    /// Lowers the fitness if the cluster lacks topology. A broker confirms a message that matches
    /// no queue, so health alone does not make a cluster fit.
    fn with_readiness(mut self, readiness: &Readiness) -> Self {
        let has = |kind: FindingKind| readiness.has_finding(self.name(), kind);
        let may_drop_messages = self.cluster.has_broker_out() && has(FindingKind::PartlyRouted);
        let is_unfilled = readiness.unfilled.contains(self.name());
        self.is_incomplete = is_unfilled || has(FindingKind::Lost) || has(FindingKind::Missing);
        (self.is_unchecked, self.is_unfilled) =
            (!readiness.allows_return(self.name()), is_unfilled);
        self.fitness = match self.fitness {
            fitness if is_unfilled => fitness.min(Fitness::Bad),
            fitness if may_drop_messages => fitness.min(Fitness::Partitioned),
            fitness => fitness,
        };
        self
    }

    pub(crate) fn name(&self) -> &'a ClusterName {
        &self.cluster.spec.name
    }

    /// Returns the brokers that are meant to take writes.
    pub(crate) fn brokers_in_service(&self) -> impl Iterator<Item = &'a BrokerName> + use<'a> {
        let cluster = self.cluster;
        cluster.brokers().filter(|broker| {
            !cluster.broker_maintenance.contains_key(*broker)
                && (!cluster.is_rocketmq() || cluster.registry.is_serving(broker))
        })
    }

    /// Whether a broker in service confirms, but fails at something else.
    pub(crate) fn is_impaired(&self) -> bool {
        let mut statuses = self.brokers_in_service().filter_map(|it| self.verdict.brokers.get(it));
        statuses.any(BrokerStatus::is_impaired)
    }

    /// Whether publishers should leave this cluster for `other`. Unknown health is no reason to
    /// leave. They leave a working majority only for a cluster that is known to be healthy.
    pub(crate) fn should_leave_for(&self, other: &Self) -> bool {
        match self.fitness {
            Fitness::Good | Fitness::Unknown => false,
            Fitness::Partitioned => other.fitness == Fitness::Good,
            // A cluster that has not been probed yet may be just as bad, so wait for its verdict.
            Fitness::Bad => other.fitness > Fitness::Bad && !other.verdict.brokers.is_empty(),
            Fitness::InMaintenance => other.fitness > Fitness::InMaintenance,
        }
    }

    /// Returns the cluster's condition as a clause, such as "a is blocked (memory alarm)".
    pub(crate) fn describe(&self) -> String {
        match self.fitness {
            Fitness::InMaintenance => format!("{} is in maintenance", self.name()),
            _ if self.is_unfilled && self.verdict.health != Health::Down => {
                format!("{} has come back, and is not filled and checked yet", self.name())
            }
            _ => format!("{} is {}", self.name(), self.verdict.summary()),
        }
    }
}

/// A pair's clusters, in the order in which one site prefers them.
pub(crate) struct PairView<'a> {
    pub(crate) spec: &'a PairSpec,
    pub(crate) site: &'a SiteName,
    pub(crate) is_frozen: bool,
    /// Every cluster of the pair, with the preferred one first.
    pub(crate) candidates: Vec<Candidate<'a>>,
}

impl<'a> PairView<'a> {
    pub(super) fn new(
        fleet: &'a Fleet,
        pair: &'a Pair,
        site: &'a SiteName,
        is_frozen: bool,
    ) -> Self {
        let spec = &pair.spec;
        let clusters = spec.clusters.iter().filter_map(|name| fleet.clusters().get(name));
        let mut candidates: Vec<Candidate<'a>> =
            clusters.map(|cluster| Candidate::in_pair(cluster, spec, site)).collect();
        // Nodes of the first release ignore readiness, and all nodes must decide alike.
        if fleet.is_upgraded() {
            candidates
                .iter_mut()
                .for_each(|candidate| *candidate = candidate.with_readiness(&pair.readiness));
        }
        if spec.mode == Mode::ActiveActive {
            candidates.sort_by_key(|candidate| candidate.cluster.spec.site != *site);
        }
        Self { spec, site, is_frozen, candidates }
    }

    pub(crate) fn candidate(&self, name: &ClusterName) -> Option<&Candidate<'a>> {
        self.candidates.iter().find(|candidate| candidate.name() == name)
    }

    /// Returns the cluster that the site's publishers use when both clusters are healthy.
    pub(crate) fn preferred(&self, site_failover: &SiteFailover) -> Option<&Candidate<'a>> {
        let switched = site_failover.switch.as_ref().and_then(|switch| self.candidate(&switch.to));
        switched.or_else(|| self.candidates.first())
    }

    /// Returns the cluster that failover has chosen for the site's publishers.
    pub(crate) fn target(&self, site_failover: &SiteFailover) -> Option<&Candidate<'a>> {
        self.candidate(site_failover.target.as_ref()?)
    }

    /// Returns the pair's other cluster, if it has two.
    pub(crate) fn other(&self, candidate: &Candidate<'_>) -> Option<&Candidate<'a>> {
        self.candidates.iter().find(|other| other.name() != candidate.name())
    }
}
