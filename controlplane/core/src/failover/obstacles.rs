//! What keeps a pair from failing over: each cause once, with what to do about it.

use super::Failover;
use super::pair_view::{Candidate, Fitness};
use crate::fleet::{Finding, FindingKind, Fleet, Pair};
use crate::health::Health;

/// The obstacle of a pair that has only one cluster.
pub const NO_STANDBY: &str = "no standby";

/// A finding, with what an operator should do about it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Diagnosis {
    /// What is wrong.
    pub finding: Finding,
    /// What to do.
    pub remedy: &'static str,
}

impl Health {
    /// Returns what an operator should do about a cluster of this health.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::Down => "start its brokers, with their data or empty",
            Self::Blocked => {
                "let consumers empty its queues, or give its brokers more memory or disk"
            }
            Self::Partitioned => {
                "restore the network between its brokers, or restart the one that does not answer"
            }
            Self::Healthy | Self::Degraded => "start or restart the brokers that are out",
            Self::Unknown => {
                "start a node in each site, and mend any configuration error of the cluster"
            }
        }
    }
}

fn of_health(cluster: &str, detail: String, remedy: &'static str) -> Diagnosis {
    Diagnosis {
        finding: Finding { kind: FindingKind::Health, cluster: cluster.into(), detail },
        remedy,
    }
}

fn of_cluster(candidate: &Candidate<'_>) -> Diagnosis {
    let remedy = match (candidate.fitness, candidate.verdict.health) {
        (Fitness::InMaintenance, Health::Down) => {
            "start its brokers and end the maintenance when you are done"
        }
        (Fitness::InMaintenance, _) => "end the maintenance when you are done",
        (_, Health::Down) => Health::Down.remedy(),
        _ if candidate.is_unfilled => {
            "give it Tandem's user and the plugins, and wait until Tandem has filled it"
        }
        (Fitness::Bad, Health::Healthy) => "end the maintenance of one of its brokers",
        (_, health) => health.remedy(),
    };
    of_health(candidate.name().as_str(), candidate.describe(), remedy)
}

/// Whether `finding` only says again that the cluster of `candidate` is out.
fn follows_from(finding: &Finding, candidate: &Candidate<'_>) -> bool {
    let health = candidate.verdict.health;
    let is_out = matches!(health, Health::Down | Health::Partitioned);
    match finding.kind {
        FindingKind::Link => is_out || health == Health::Blocked,
        FindingKind::Unreadable | FindingKind::Unchecked | FindingKind::Unknown => {
            is_out && finding.cluster == *candidate.name()
        }
        _ => false,
    }
}

impl Failover {
    /// Returns everything that would keep `pair` from failing over now. The pair is ready if the list is empty.
    pub(crate) fn obstacles(&self, fleet: &Fleet, pair: &Pair) -> Vec<String> {
        let all = self
            .diagnose(fleet, pair, pair.readiness.all_findings())
            .into_iter()
            .map(|it| it.finding);
        all.filter(|it| it.kind.blocks_readiness()).map(|it| it.to_string()).collect()
    }

    /// Returns the obstacles that are known without reading the pair's topology, and then those `findings` that do not
    /// follow from them.
    pub(crate) fn diagnose(
        &self,
        fleet: &Fleet,
        pair: &Pair,
        findings: Vec<Finding>,
    ) -> Vec<Diagnosis> {
        let (mut all, mut unfit) = (Vec::new(), Vec::new());
        if let Some(attribution) = &pair.detached {
            all.push(of_health(
                "",
                format!("it was detached {attribution}"),
                "apply a fleet file that names the pair",
            ));
        }
        for site in self.for_pair(pair).sites.keys().filter(|_| pair.detached.is_none()) {
            let view = self.view(fleet, pair, site);
            all.extend((view.candidates.len() < 2).then(|| {
                of_health("", NO_STANDBY.into(), "add a cluster of the other site to the pair")
            }));
            all.extend(view.is_frozen.then(|| {
                of_health("", "automation is frozen".into(), "end the freeze when you are done")
            }));
            // Whether a drill may start depends on this. A node of an older release ignores impaired brokers, and all
            // nodes must decide alike.
            unfit.extend(view.candidates.into_iter().filter(|it| {
                it.fitness != Fitness::Good || fleet.is_upgraded() && it.is_impaired()
            }));
        }
        unfit.sort_by_key(|it| (it.cluster.spec.name.clone(), it.fitness));
        unfit.dedup_by(|one, other| one.name() == other.name());
        all.extend(unfit.iter().map(of_cluster));
        for (name, _) in
            pair.copies.iter().filter(|(_, it)| !it.stages.is_empty() && pair.detached.is_none())
        {
            let remedy = "bring the cluster back, and wait until Tandem has taken the recovered messages out of it";
            all.push(of_health(
                name.as_str(),
                format!("the recovery of {name} has not ended"),
                remedy,
            ));
        }
        all.sort();
        all.dedup();
        let causes = findings
            .into_iter()
            .filter(|it| !unfit.iter().any(|candidate| follows_from(it, candidate)));
        all.extend(causes.map(|finding| Diagnosis { remedy: finding.kind.remedy(), finding }));
        all
    }
}
