//! Turns the nodes' observations into one verdict per cluster and observing site.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::base::{BrokerName, NodeName, SiteName, Tick, list};
use crate::fleet::{Cluster, SiteRole};
use crate::health::{
    BrokerState, BrokerStatus, Health, Observation, Observations, Verdict, VerdictChange,
};
use crate::spec::Sync;
use crate::state::State;

/// How often a node repeats its observations when nothing changes.
pub const REPORT_INTERVAL: Duration = Duration::from_millis(200);

/// Returns the pause between two probes of a RabbitMQ broker, in a fleet of that many `brokers`. Up to 200
/// brokers, a node sends at most 400 probes a second.
pub fn probe_interval(brokers: usize) -> Duration {
    Duration::from_millis((5 * brokers as u64 / 2).clamp(100, 500))
}

/// The age at which a node's observations no longer count.
const REPORT_LIFETIME: Duration = Duration::from_millis(1_000);
/// How long a site may go without any report before it counts as unobserved.
const UNOBSERVED_AFTER: Duration = Duration::from_millis(1_500);
/// How long a new leader waits for a site's first report. The nodes must find the leader first.
pub(crate) const FIRST_REPORT_LIMIT: Duration = Duration::from_secs(3);
/// How long a confirm may take when the delay could mean a partition.
const STALL_LIMIT: Duration = Duration::from_millis(1_500);
/// How long a confirm may take on a single broker, where a delay can only mean load or a stuck
/// disk.
const SINGLE_BROKER_STALL_LIMIT: Duration = Duration::from_secs(5);
/// How long a confirm may take while a broker stops or starts, and queues elect new leaders.
const RESTART_STALL_LIMIT: Duration = Duration::from_secs(10);

#[derive(Debug)]
struct NodeReport {
    site: SiteName,
    received: Tick,
    observations: Observations,
}

/// Keeps each node's latest observations and derives verdicts from them. Only the verdicts of the
/// leader's judge are committed.
#[derive(Debug)]
pub struct Judge {
    reports: BTreeMap<NodeName, NodeReport>,
    listening_since: Tick,
    /// The sites whose nodes have all been removed, for example by a recovery. They share the other
    /// sites' verdicts.
    pub sites_without_nodes: BTreeSet<SiteName>,
}

impl Judge {
    /// Creates a judge that has no reports yet.
    pub fn new(now: Tick) -> Self {
        Self {
            reports: BTreeMap::new(),
            listening_since: now,
            sites_without_nodes: BTreeSet::new(),
        }
    }

    /// Stores the observations of `node`, replacing its previous report.
    pub fn record_report(
        &mut self,
        node: NodeName,
        site: SiteName,
        observations: Observations,
        now: Tick,
    ) {
        self.reports.insert(node, NodeReport { site, received: now, observations });
    }

    /// Returns the verdicts that differ from the committed ones.
    pub fn verdicts(&self, state: &State, now: Tick) -> Vec<VerdictChange> {
        let mut changes = Vec::new();
        for cluster in state.fleet().monitored_clusters() {
            let pair = state
                .fleet()
                .pair_of(&cluster.spec.name)
                .filter(|pair| pair.spec.sync != Sync::Off && state.fleet().is_upgraded());
            let may_be_wiped = pair.is_some_and(|pair| {
                cluster.is_down() || !pair.readiness.allows_return(&cluster.spec.name)
            });
            for (site, role) in state.fleet().traffic_sites() {
                let role =
                    if self.sites_without_nodes.contains(site) { SiteRole::Declared } else { role };
                let verdict = self.verdict(cluster, (site, role), may_be_wiped, now);
                if let Some(verdict) = verdict.filter(|new| new != cluster.verdict(site)) {
                    let (cluster, site) = (cluster.spec.name.clone(), site.clone());
                    changes.push(VerdictChange { cluster, site, verdict });
                }
            }
        }
        changes
    }

    /// Returns the verdict of `site` on `cluster`. Returns `None` while there is too little
    /// evidence, so that the committed verdict stands.
    fn verdict(
        &self,
        cluster: &Cluster,
        (site, role): (&SiteName, SiteRole),
        may_be_wiped: bool,
        now: Tick,
    ) -> Option<Verdict> {
        let fresh = || {
            let reports = self.reports.values();
            reports.filter(move |report| now.saturating_sub(report.received) < REPORT_LIFETIME)
        };
        let own: Vec<&NodeReport> = fresh().filter(|report| report.site == *site).collect();
        if !own.is_empty() {
            return verdict_from_reports(cluster, site, &own);
        }
        let site_reports = self.reports.values().filter(|report| report.site == *site);
        let deadline = site_reports.map(|report| report.received + UNOBSERVED_AFTER).max();
        if role == SiteRole::Nodes
            && now < deadline.unwrap_or(self.listening_since + FIRST_REPORT_LIMIT)
        {
            return None;
        }
        // Other sites' reports are good evidence of an alarm or a confirm. They do not show that
        // the cluster is down for this site: more likely, those sites are cut off from this whole
        // site, including its nodes.
        let from_other_sites = verdict_from_reports(cluster, site, &fresh().collect::<Vec<_>>())?;
        // The log has not moved this site's publishers. Only the overlay keeps them away from a
        // cluster that may have been wiped.
        let is_too_soon = may_be_wiped && cluster.verdict(site).is_unobserved();
        Some(
            if role == SiteRole::Nodes && (from_other_sites.health == Health::Down || is_too_soon) {
                Verdict::unobserved(site)
            } else {
                from_other_sites
            },
        )
    }
}

fn verdict_from_reports(
    cluster: &Cluster,
    site: &SiteName,
    reports: &[&NodeReport],
) -> Option<Verdict> {
    let mut seen: BTreeMap<&BrokerName, &Observation> = BTreeMap::new();
    for broker in cluster.brokers() {
        let observations = reports
            .iter()
            .filter_map(|report| report.observations.get(&cluster.spec.name)?.get(broker));
        let best = observations.min_by_key(|seen| (seen.status.state, seen.lasted))?;
        seen.insert(broker, best);
    }
    if seen.is_empty() {
        return Some(Verdict::default());
    }
    let stall_limit =
        if cluster.is_rocketmq() { SINGLE_BROKER_STALL_LIMIT } else { stall_limit(&seen) };
    let before = cluster.verdict(site);
    let brokers = seen.into_iter().map(|(name, observation)| {
        (name.clone(), next_status(observation, before.brokers.get(name), stall_limit))
    });
    Some(if cluster.is_rocketmq() {
        rocketmq_verdict(brokers.collect())
    } else {
        rabbitmq_verdict(cluster, brokers.collect())
    })
}

/// Returns the verdict on a RocketMQ cluster. Its brokers share nothing, so a failure affects only
/// one broker and there are no partitions.
fn rocketmq_verdict(brokers: BTreeMap<BrokerName, BrokerStatus>) -> Verdict {
    let count =
        |state: BrokerState| brokers.values().filter(|status| status.state == state).count();
    let health = match count(BrokerState::Confirming) {
        all if all == brokers.len() => Health::Healthy,
        1.. => Health::Degraded,
        _ if count(BrokerState::Blocked) > 0 => Health::Blocked,
        _ if count(BrokerState::Unknown) > 0 => Health::Unknown,
        _ => Health::Down,
    };
    let problems = brokers.iter().filter(|(_, status)| status.state != BrokerState::Confirming);
    let problems = problems.map(|(name, status)| match status.state {
        BrokerState::Blocked => format!("broker {name}: {}", status.detail),
        state => format!("broker {name} {state}"),
    });
    Verdict {
        health,
        detail: if health == Health::Healthy { String::new() } else { list(problems) },
        brokers,
    }
}

fn stall_limit(seen: &BTreeMap<&BrokerName, &Observation>) -> Duration {
    let stopped = seen.values().filter(|seen| seen.status.state == BrokerState::Stopped).count();
    let is_restarting =
        seen.values().any(|seen| seen.since_restart.is_some_and(|ago| ago < RESTART_STALL_LIMIT));
    if seen.len() == 1 {
        SINGLE_BROKER_STALL_LIMIT
    } else if is_restarting && stopped * 2 < seen.len() {
        RESTART_STALL_LIMIT
    } else {
        STALL_LIMIT
    }
}

/// Whether `broker` has been stalled for half of the time after which it counts as cut off. `seen`
/// holds one node's observations of the cluster's brokers.
pub fn may_be_cut_off(seen: &BTreeMap<BrokerName, Observation>, broker: &BrokerName) -> bool {
    let limit = stall_limit(&seen.iter().collect());
    let own = seen.get(broker).filter(|own| own.status.state == BrokerState::Stalled);
    limit == STALL_LIMIT && own.is_some_and(|own| own.lasted >= limit / 2)
}

/// Returns a broker's new status, from an observation and its previous status.
fn next_status(
    seen: &Observation,
    before: Option<&BrokerStatus>,
    stall_limit: Duration,
) -> BrokerStatus {
    let before = before.cloned().unwrap_or_default();
    let mut status = seen.status.clone();
    let is_unchanged = match status.state {
        // A confirm that is slow but within the limit changes nothing.
        BrokerState::Stalled => seen.lasted < stall_limit,
        // If a broker stopped cleanly and its host then reboots, that is not a partition.
        BrokerState::Silent => before.state == BrokerState::Stopped,
        _ => false,
    };
    if is_unchanged {
        (status.state, status.detail) = (before.state, before.detail);
    }
    status.version = status.version.or(before.version);
    status
}

/// Returns the verdict on a RabbitMQ cluster.
fn rabbitmq_verdict(cluster: &Cluster, mut brokers: BTreeMap<BrokerName, BrokerStatus>) -> Verdict {
    use BrokerState::{Blocked, Confirming, Silent, Stalled, Stopped, Unknown};

    if let Some(alarm) = brokers.values().find(|status| status.state == Blocked) {
        // An alarm blocks every broker. Marking them all now saves a log entry for each broker.
        let detail = alarm.detail.clone();
        for status in brokers.values_mut().filter(|status| status.state == Confirming) {
            (status.state, status.detail) = (Blocked, detail.clone());
        }
        return Verdict { health: Health::Blocked, detail, brokers };
    }
    let count =
        |state: BrokerState| brokers.values().filter(|status| status.state == state).count();
    // Maintenance is how an operator says that a silent broker is known to be gone.
    let is_split = brokers.iter().any(|(name, status)| {
        matches!(status.state, Stalled | Silent) && !cluster.broker_maintenance.contains_key(name)
    });
    let total = brokers.len();
    let health = match count(Confirming) {
        confirming if confirming == total && !brokers.values().any(BrokerStatus::is_impaired) => {
            Health::Healthy
        }
        0 if count(Unknown) * 2 > total => Health::Unknown,
        0 if total > 1 && count(Stalled) > 0 && count(Stopped) * 2 < total => Health::Partitioned,
        0 => Health::Down,
        _ if is_split => Health::Partitioned,
        _ => Health::Degraded,
    };
    let problems = brokers.iter().filter_map(|(name, status)| match status.state {
        Confirming => status.is_impaired().then(|| format!("broker {name}: {}", status.detail)),
        state => Some(format!("broker {name} {state}")),
    });
    let detail = match health {
        Health::Healthy => String::new(),
        Health::Unknown if brokers.values().any(|status| status.config_error.is_some()) => {
            "configuration error".to_owned()
        }
        Health::Unknown => String::new(),
        _ => list(problems),
    };
    Verdict { health, detail, brokers }
}
