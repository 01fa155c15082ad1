//! The facts behind a route's directions, for `tandem explain`.

use std::time::Duration;

use crate::directions::Directions;
use crate::failover::{Outlook, Side};
use crate::names::SiteName;
use crate::returns::Returns;
use crate::state::{Pair, State};
use crate::time::Tick;
use crate::verdict::BrokerState;

/// Every verdict, order and timer that bears on `directions`, one sentence each.
pub fn explain(
    state: &State,
    directions: &Directions<'_>,
    returns: &Returns,
    now: Tick,
) -> Vec<String> {
    let site = directions.site;
    let mut facts = Vec::new();
    if directions.overlay.is_some() {
        facts.push("this node's own probes have altered these directions; the verdicts below are the last committed".into());
    }
    facts.extend(
        state.freeze.iter().map(|order| format!("automation was frozen for every pair {order}")),
    );
    for pair in directions.legs.iter().filter_map(|leg| state.pairs.get(leg.pair)) {
        facts.extend(about_pair(pair, site));
        for side in &Outlook::of(state, pair, site).sides {
            facts.extend(about_cluster(side, site));
        }
        if let Some(left) = returns.remaining(state, pair, site, now) {
            let left =
                humantime::format_duration(Duration::from_secs(left.as_secs_f64().ceil() as u64));
            facts.push(format!(
                "publishers of {} return in {left}, unless the cluster fails again",
                pair.spec.name
            ));
        }
    }
    facts
}

fn about_pair(pair: &Pair, site: &SiteName) -> Vec<String> {
    let (name, spec) = (&pair.spec.name, &pair.spec);
    let mut facts = vec![format!(
        "pair {name} is {}, with {} federation and failback_after {}",
        spec.mode, spec.federation, spec.failback
    )];
    facts.extend(
        pair.freeze.iter().map(|order| format!("automation was frozen for {name} {order}")),
    );
    facts.extend(pair.drill.iter().map(|drill| format!("a drill was started {}", drill.order)));
    let findings = pair.readiness.all().into_iter().filter(|finding| finding.kind.blocks());
    facts.extend(findings.map(|finding| finding.to_string()));
    let switch = pair.steering.get(site).and_then(|steering| steering.switch.as_ref());
    facts.extend(
        switch.map(|switch| format!("{name} was switched to {} {}", switch.to, switch.order)),
    );
    facts
}

fn about_cluster(side: &Side<'_>, site: &SiteName) -> Vec<String> {
    let (name, cluster) = (side.name(), side.cluster);
    let since = cluster
        .verdicts
        .get(site)
        .map(|committed| format!(" since {}", committed.since))
        .unwrap_or_default();
    let mut facts = vec![format!(
        "{site} sees {name}, in {}, {}{since}",
        cluster.spec.site,
        side.verdict.summary()
    )];
    facts.extend(
        cluster.maintenance.iter().map(|order| format!("{name} was put in maintenance {order}")),
    );
    for (broker, order) in &cluster.broker_maintenance {
        facts.push(format!("broker {broker} of {name} was put in maintenance {order}"));
    }
    for (broker, finding) in &side.verdict.brokers {
        if !matches!(finding.state, BrokerState::Confirming | BrokerState::Unknown) {
            facts.push(format!(
                "broker {broker} of {name} is {}: {}",
                finding.state, finding.detail
            ));
        }
    }
    facts.extend(
        side.verdict
            .config_errors()
            .map(|error| format!("{name} has a configuration error: {error}")),
    );
    facts
}
