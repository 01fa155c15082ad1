//! The facts behind a route's directions, for `tandem explain`.

use std::time::Duration;

use super::return_timers::ReturnTimers;
use crate::base::{SiteName, Tick};
use crate::failover::{Candidate, Directions, PairFailover};
use crate::fleet::Pair;
use crate::health::BrokerState;
use crate::state::State;

/// Returns one sentence for each verdict, operator's command and timer that affects `directions`.
pub fn explain(
    state: &State,
    directions: &Directions<'_>,
    returns: &ReturnTimers,
    now: Tick,
) -> Vec<String> {
    let site = directions.site;
    let mut facts = Vec::new();
    if directions.overlay.is_some() {
        facts.push("this node's own probes have altered these directions; the verdicts below are the last committed".into());
    }
    facts.extend(
        state
            .failover()
            .freeze()
            .map(|attribution| format!("automation was frozen for every pair {attribution}")),
    );
    for pair in
        directions.pairs.iter().filter_map(|weighted| state.fleet().pairs().get(weighted.pair))
    {
        facts.extend(pair_facts(pair, state.failover().for_pair(pair), site));
        for candidate in &state.failover().view(state.fleet(), pair, site).candidates {
            facts.extend(cluster_facts(candidate, site));
        }
        if let Some(remaining) = returns.remaining(state, pair, site, now) {
            let remaining = humantime::format_duration(Duration::from_secs(
                remaining.as_secs_f64().ceil() as u64,
            ));
            facts.push(format!(
                "publishers of {} return in {remaining}, unless the cluster fails again",
                pair.spec.name
            ));
        }
    }
    facts
}

fn pair_facts(pair: &Pair, pair_failover: &PairFailover, site: &SiteName) -> Vec<String> {
    let (name, spec) = (&pair.spec.name, &pair.spec);
    let mut facts = vec![format!(
        "pair {name} is {}, with {} federation and failback_after {}",
        spec.mode, spec.federation, spec.failback
    )];
    facts.extend(
        pair_failover
            .freeze
            .iter()
            .map(|attribution| format!("automation was frozen for {name} {attribution}")),
    );
    facts.extend(
        pair_failover
            .drill
            .iter()
            .map(|drill| format!("a drill was started {}", drill.attribution)),
    );
    let findings =
        pair.readiness.all_findings().into_iter().filter(|finding| finding.kind.blocks_readiness());
    facts.extend(findings.map(|finding| finding.to_string()));
    let switch =
        pair_failover.sites.get(site).and_then(|site_failover| site_failover.switch.as_ref());
    facts.extend(
        switch.map(|switch| format!("{name} was switched to {} {}", switch.to, switch.attribution)),
    );
    facts
}

fn cluster_facts(candidate: &Candidate<'_>, site: &SiteName) -> Vec<String> {
    let (name, cluster) = (candidate.name(), candidate.cluster);
    let since = cluster
        .verdicts
        .get(site)
        .map(|committed| format!(" since {}", committed.since))
        .unwrap_or_default();
    let mut facts = vec![format!(
        "{site} sees {name}, in {}, {}{since}",
        cluster.spec.site,
        candidate.verdict.summary()
    )];
    facts.extend(
        cluster
            .maintenance
            .iter()
            .map(|attribution| format!("{name} was put in maintenance {attribution}")),
    );
    for (broker, attribution) in &cluster.broker_maintenance {
        facts.push(format!("broker {broker} of {name} was put in maintenance {attribution}"));
    }
    for (broker, status) in &candidate.verdict.brokers {
        if !matches!(status.state, BrokerState::Confirming | BrokerState::Unknown) {
            facts.push(format!("broker {broker} of {name} is {}: {}", status.state, status.detail));
        }
    }
    facts.extend(
        candidate
            .verdict
            .config_errors()
            .map(|error| format!("{name} has a configuration error: {error}")),
    );
    facts
}
