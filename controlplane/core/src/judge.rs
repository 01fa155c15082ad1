//! Turns the nodes' observations into one verdict per cluster and observing site.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::command::Ruling;
use crate::fleet::Sync;
use crate::names::{BrokerName, NodeName, SiteName};
use crate::state::{Cluster, SiteRole, State};
use crate::time::Tick;
use crate::verdict::{BrokerState, Finding, Health, Observation, Observations, Verdict};
use crate::words::list;

/// How often a node repeats its observations when nothing changes.
pub const REPORT_INTERVAL: Duration = Duration::from_millis(200);
/// The age at which a node's observations no longer count.
const REPORT_LIFETIME: Duration = Duration::from_millis(1_000);
/// How long a site may go without any report before it counts as unobserved.
const UNOBSERVED_AFTER: Duration = Duration::from_millis(1_500);
/// The same for its first report to a new leader, which the nodes must first find.
pub(crate) const FIRST_REPORT_LIMIT: Duration = Duration::from_secs(3);
/// How long a confirm may take where the delay could be a partition.
const STALL_LIMIT: Duration = Duration::from_millis(1_500);
/// The same for a single broker, where the delay can only be load or a stuck disk.
const LONE_STALL_LIMIT: Duration = Duration::from_secs(5);
/// The same while a broker stops or starts, and queues elect new leaders.
const RESTART_STALL_LIMIT: Duration = Duration::from_secs(10);

#[derive(Debug)]
struct Report {
    site: SiteName,
    received: Tick,
    observations: Observations,
}

/// The latest observations of each node. The leader's judge decides.
#[derive(Debug)]
pub struct Judge {
    reports: BTreeMap<NodeName, Report>,
    listening_since: Tick,
    /// The sites whose nodes have all been removed, as by a recovery. They share the others' verdicts.
    pub without_nodes: BTreeSet<SiteName>,
}

impl Judge {
    /// A judge that has heard nothing yet.
    pub fn new(now: Tick) -> Self {
        Self { reports: BTreeMap::new(), listening_since: now, without_nodes: BTreeSet::new() }
    }

    /// Takes all that `node` sees, in place of what it said before.
    pub fn hear(&mut self, node: NodeName, site: SiteName, observations: Observations, now: Tick) {
        self.reports.insert(node, Report { site, received: now, observations });
    }

    /// The verdicts that differ from the committed ones.
    pub fn verdicts(&self, state: &State, now: Tick) -> Vec<Ruling> {
        let mut rulings = Vec::new();
        for cluster in state.watched() {
            let pair = state
                .pair_of(&cluster.spec.name)
                .filter(|pair| pair.spec.sync != Sync::Off && state.is_upgraded());
            let may_be_wiped = pair.is_some_and(|pair| {
                cluster.is_down() || !pair.readiness.admits_return(&cluster.spec.name)
            });
            for (site, role) in state.traffic_sites() {
                let role =
                    if self.without_nodes.contains(site) { SiteRole::Declared } else { role };
                let verdict = self.verdict(cluster, (site, role), may_be_wiped, now);
                if let Some(verdict) = verdict.filter(|new| new != cluster.verdict(site)) {
                    let (cluster, site) = (cluster.spec.name.clone(), site.clone());
                    rulings.push(Ruling { cluster, site, verdict });
                }
            }
        }
        rulings
    }

    /// `None` while there is nothing to go on, so that the committed verdict stands.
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
        let own: Vec<&Report> = fresh().filter(|report| report.site == *site).collect();
        if !own.is_empty() {
            return conclude(cluster, site, &own);
        }
        let heard = self.reports.values().filter(|report| report.site == *site);
        let patience = heard.map(|report| report.received + UNOBSERVED_AFTER).max();
        if role == SiteRole::Nodes
            && now < patience.unwrap_or(self.listening_since + FIRST_REPORT_LIMIT)
        {
            return None;
        }
        // Other sites can vouch for an alarm or a confirm. They cannot tell that a cluster is
        // dead for this site: more likely they are cut off from the site, nodes and all.
        let borrowed = conclude(cluster, site, &fresh().collect::<Vec<_>>())?;
        // The log has not moved that site's publishers, and only the overlay keeps them away.
        let is_too_soon = may_be_wiped && cluster.verdict(site).is_unobserved();
        Some(if role == SiteRole::Nodes && (borrowed.health == Health::Down || is_too_soon) {
            Verdict::unobserved(site)
        } else {
            borrowed
        })
    }
}

fn conclude(cluster: &Cluster, site: &SiteName, reports: &[&Report]) -> Option<Verdict> {
    let mut seen: BTreeMap<&BrokerName, &Observation> = BTreeMap::new();
    for broker in cluster.brokers() {
        let observations = reports
            .iter()
            .filter_map(|report| report.observations.get(&cluster.spec.name)?.get(broker));
        let best = observations.min_by_key(|seen| (seen.finding.state, seen.lasted))?;
        seen.insert(broker, best);
    }
    if seen.is_empty() {
        return Some(Verdict::default());
    }
    let stall_limit = if cluster.is_rocketmq() { LONE_STALL_LIMIT } else { stall_limit(&seen) };
    let before = cluster.verdict(site);
    let brokers = seen.into_iter().map(|(name, observation)| {
        (name.clone(), settle(observation, before.brokers.get(name), stall_limit))
    });
    Some(if cluster.is_rocketmq() {
        judge_apart(brokers.collect())
    } else {
        judge_cluster(cluster, brokers.collect())
    })
}

/// RocketMQ's brokers share nothing, so one's trouble is its own, and there is no partition.
fn judge_apart(brokers: BTreeMap<BrokerName, Finding>) -> Verdict {
    let count =
        |state: BrokerState| brokers.values().filter(|finding| finding.state == state).count();
    let health = match count(BrokerState::Confirming) {
        all if all == brokers.len() => Health::Healthy,
        1.. => Health::Degraded,
        _ if count(BrokerState::Blocked) > 0 => Health::Blocked,
        _ if count(BrokerState::Unknown) > 0 => Health::Unknown,
        _ => Health::Down,
    };
    let out = brokers.iter().filter(|(_, finding)| finding.state != BrokerState::Confirming);
    let out = out.map(|(name, finding)| match finding.state {
        BrokerState::Blocked => format!("broker {name}: {}", finding.detail),
        state => format!("broker {name} {state}"),
    });
    Verdict {
        health,
        detail: if health == Health::Healthy { String::new() } else { list(out) },
        brokers,
    }
}

fn stall_limit(seen: &BTreeMap<&BrokerName, &Observation>) -> Duration {
    let stopped = seen.values().filter(|seen| seen.finding.state == BrokerState::Stopped).count();
    let restarting =
        seen.values().any(|seen| seen.since_restart.is_some_and(|ago| ago < RESTART_STALL_LIMIT));
    if seen.len() == 1 {
        LONE_STALL_LIMIT
    } else if restarting && stopped * 2 < seen.len() {
        RESTART_STALL_LIMIT
    } else {
        STALL_LIMIT
    }
}

/// Whether what one node sees of a cluster's brokers is halfway to a verdict that `broker` is cut off.
pub fn may_be_cut_off(seen: &BTreeMap<BrokerName, Observation>, broker: &BrokerName) -> bool {
    let limit = stall_limit(&seen.iter().collect());
    let own = seen.get(broker).filter(|own| own.finding.state == BrokerState::Stalled);
    limit == STALL_LIMIT && own.is_some_and(|own| own.lasted >= limit / 2)
}

/// Weighs an observation against what the broker was before.
fn settle(seen: &Observation, before: Option<&Finding>, stall_limit: Duration) -> Finding {
    let before = before.cloned().unwrap_or_default();
    let mut finding = seen.finding.clone();
    let unchanged = match finding.state {
        // A slow confirm is not news yet, good or bad.
        BrokerState::Stalled => seen.lasted < stall_limit,
        // A broker that stopped cleanly and whose host then reboots has not become a partition.
        BrokerState::Silent => before.state == BrokerState::Stopped,
        _ => false,
    };
    if unchanged {
        (finding.state, finding.detail) = (before.state, before.detail);
    }
    finding.version = finding.version.or(before.version);
    finding
}

fn judge_cluster(cluster: &Cluster, mut brokers: BTreeMap<BrokerName, Finding>) -> Verdict {
    use BrokerState::{Blocked, Confirming, Silent, Stalled, Stopped, Unknown};

    if let Some(alarm) = brokers.values().find(|finding| finding.state == Blocked) {
        // An alarm blocks every broker. Saying so at once saves an entry per broker.
        let detail = alarm.detail.clone();
        for finding in brokers.values_mut().filter(|finding| finding.state == Confirming) {
            (finding.state, finding.detail) = (Blocked, detail.clone());
        }
        return Verdict { health: Health::Blocked, detail, brokers };
    }
    let count =
        |state: BrokerState| brokers.values().filter(|finding| finding.state == state).count();
    // Maintenance is how an operator says that a silent broker is known to be gone.
    let split = brokers.iter().any(|(name, finding)| {
        matches!(finding.state, Stalled | Silent) && !cluster.broker_maintenance.contains_key(name)
    });
    let total = brokers.len();
    let health = match count(Confirming) {
        confirming if confirming == total && !brokers.values().any(Finding::is_impaired) => {
            Health::Healthy
        }
        0 if count(Unknown) * 2 > total => Health::Unknown,
        0 if total > 1 && count(Stalled) > 0 && count(Stopped) * 2 < total => Health::Partitioned,
        0 => Health::Down,
        _ if split => Health::Partitioned,
        _ => Health::Degraded,
    };
    let out = brokers.iter().filter_map(|(name, finding)| match finding.state {
        Confirming => finding.is_impaired().then(|| format!("broker {name}: {}", finding.detail)),
        state => Some(format!("broker {name} {state}")),
    });
    let detail = match health {
        Health::Healthy => String::new(),
        Health::Unknown if brokers.values().any(|finding| finding.config_error.is_some()) => {
            "configuration error".to_owned()
        }
        Health::Unknown => String::new(),
        _ => list(out),
    };
    Verdict { health, detail, brokers }
}
