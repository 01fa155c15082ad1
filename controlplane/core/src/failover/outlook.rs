//! One pair as one site sees it.

use std::collections::BTreeMap;

use super::Steering;
use crate::fleet::{Mode, PairSpec, SplitBrain};
use crate::names::{BrokerName, ClusterName, SiteName};
use crate::readiness::{FindingKind, Readiness};
use crate::state::{Cluster, Pair, State};
use crate::verdict::{BrokerState, Finding, Health, Verdict};

/// How good a cluster is to publish to, worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fitness {
    /// An operator took it out.
    Closed,
    /// Nothing is confirmed there.
    Bad,
    /// Its majority confirms, but may stall or drop what is meant for the brokers cut off.
    Split,
    /// Nothing is known against it.
    Unknown,
    /// It confirms. Healthy and degraded are alike, so that a rolling restart moves nothing.
    Good,
}

/// One cluster as one site sees it.
#[derive(Clone, Copy)]
pub(crate) struct Side<'a> {
    pub(crate) cluster: &'a Cluster,
    pub(crate) verdict: &'a Verdict,
    pub(crate) fitness: Fitness,
    /// Whether it has come back, and is not yet known to hold what the pair has.
    pub(crate) is_unchecked: bool,
    /// Whether it was found wiped, and does not have all back.
    pub(crate) is_unfilled: bool,
    /// Whether it is known to lack something.
    pub(crate) is_incomplete: bool,
}

impl<'a> Side<'a> {
    /// The sites of a single-active pair must come to one decision, so they go by one verdict.
    pub(crate) fn in_pair(cluster: &'a Cluster, pair: &PairSpec, site: &SiteName) -> Self {
        let verdict = if pair.mode == Mode::SingleActive {
            cluster.headline()
        } else {
            cluster.verdict(site)
        };
        let (is_unchecked, is_unfilled, is_incomplete) = Default::default();
        let fitness = Fitness::Unknown;
        let mut side = Self { cluster, verdict, fitness, is_unchecked, is_unfilled, is_incomplete };
        let confirms = side
            .brokers_in_service()
            .any(|broker| side.verdict.broker(broker) == BrokerState::Confirming);
        side.fitness = match side.verdict.health {
            _ if cluster.in_maintenance() => Fitness::Closed,
            Health::Unknown => Fitness::Unknown,
            Health::Blocked | Health::Down => Fitness::Bad,
            _ if side.brokers_in_service().next().is_none() => Fitness::Bad,
            _ if side
                .brokers_in_service()
                .all(|broker| side.verdict.broker(broker) == BrokerState::Unknown) =>
            {
                Fitness::Unknown
            }
            _ if !confirms => Fitness::Bad,
            Health::Partitioned if cluster.spec.split_brain == SplitBrain::PauseMinority => {
                Fitness::Split
            }
            Health::Healthy | Health::Degraded | Health::Partitioned => Fitness::Good,
        };
        side
    }

    /// A broker confirms what matches no queue, so its health alone does not make a cluster fit.
    fn with(mut self, readiness: &Readiness) -> Self {
        let has = |kind: FindingKind| readiness.has(self.name(), kind);
        let drops = self.cluster.has_broker_out() && has(FindingKind::PartlyRouted);
        let is_unfilled = readiness.unfilled.contains(self.name());
        self.is_incomplete = is_unfilled || has(FindingKind::Lost) || has(FindingKind::Missing);
        (self.is_unchecked, self.is_unfilled) =
            (!readiness.admits_return(self.name()), is_unfilled);
        self.fitness = match self.fitness {
            fitness if is_unfilled => fitness.min(Fitness::Bad),
            fitness if drops => fitness.min(Fitness::Split),
            fitness => fitness,
        };
        self
    }

    pub(crate) fn name(&self) -> &'a ClusterName {
        &self.cluster.spec.name
    }

    /// Those that are meant to take writes.
    pub(crate) fn brokers_in_service(&self) -> impl Iterator<Item = &'a BrokerName> + use<'a> {
        let cluster = self.cluster;
        cluster.brokers().filter(|broker| {
            !cluster.broker_maintenance.contains_key(*broker)
                && (!cluster.is_rocketmq() || cluster.roll.is_serving(broker))
        })
    }

    /// Whether a broker in service confirms, but fails at something else.
    pub(crate) fn is_impaired(&self) -> bool {
        let mut findings = self.brokers_in_service().filter_map(|it| self.verdict.brokers.get(it));
        findings.any(Finding::is_impaired)
    }

    /// Whether publishers here should leave for `other`. Unknown is no reason to leave, and a
    /// working majority is given up only for a cluster known to be well.
    pub(crate) fn should_leave_for(&self, other: &Self) -> bool {
        match self.fitness {
            Fitness::Good | Fitness::Unknown => false,
            Fitness::Split => other.fitness == Fitness::Good,
            // One that nobody has looked at yet may be just as bad, and the next verdict will tell.
            Fitness::Bad => other.fitness > Fitness::Bad && !other.verdict.brokers.is_empty(),
            Fitness::Closed => other.fitness > Fitness::Closed,
        }
    }

    /// Such as "a is blocked (memory alarm)".
    pub(crate) fn condition(&self) -> String {
        match self.fitness {
            Fitness::Closed => format!("{} is in maintenance", self.name()),
            _ if self.is_unfilled && self.verdict.health != Health::Down => {
                format!("{} has come back, and is not filled and checked yet", self.name())
            }
            _ => format!("{} is {}", self.name(), self.verdict.summary()),
        }
    }
}

/// A pair's clusters, in the order in which one site prefers them.
pub(crate) struct Outlook<'a> {
    pub(crate) spec: &'a PairSpec,
    pub(crate) site: &'a SiteName,
    pub(crate) frozen: bool,
    /// Every cluster, the preferred one first.
    pub(crate) sides: Vec<Side<'a>>,
}

impl<'a> Outlook<'a> {
    /// `readiness` is `None` while there are nodes that would not heed it.
    pub(crate) fn new(
        spec: &'a PairSpec,
        readiness: Option<&Readiness>,
        site: &'a SiteName,
        frozen: bool,
        clusters: &'a BTreeMap<ClusterName, Cluster>,
    ) -> Self {
        let clusters = spec.clusters.iter().filter_map(|name| clusters.get(name));
        let mut sides: Vec<Side<'a>> =
            clusters.map(|cluster| Side::in_pair(cluster, spec, site)).collect();
        if let Some(readiness) = readiness {
            sides.iter_mut().for_each(|side| *side = side.with(readiness));
        }
        if spec.mode == Mode::ActiveActive {
            sides.sort_by_key(|side| side.cluster.spec.site != *site);
        }
        Self { spec, site, frozen, sides }
    }

    pub(crate) fn of(state: &'a State, pair: &'a Pair, site: &'a SiteName) -> Self {
        Self::new(
            &pair.spec,
            state.is_upgraded().then_some(&pair.readiness),
            site,
            state.freeze.is_some() || pair.freeze.is_some(),
            &state.clusters,
        )
    }

    pub(crate) fn candidate(&self, name: &ClusterName) -> Option<&Side<'a>> {
        self.sides.iter().find(|side| side.name() == name)
    }

    /// Where publishers belong when all is well.
    pub(crate) fn preferred(&self, steering: &Steering) -> Option<&Side<'a>> {
        let switched = steering.switch.as_ref().and_then(|switch| self.candidate(&switch.to));
        switched.or_else(|| self.sides.first())
    }

    pub(crate) fn target(&self, steering: &Steering) -> Option<&Side<'a>> {
        self.candidate(steering.target.as_ref()?)
    }

    pub(crate) fn other(&self, side: &Side<'_>) -> Option<&Side<'a>> {
        self.sides.iter().find(|other| other.name() != side.name())
    }
}
