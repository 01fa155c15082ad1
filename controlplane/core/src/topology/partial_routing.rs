//! Finds the exchanges whose messages could reach only some of their queues.
//!
//! While a broker is out, RabbitMQ 3 routes as if that broker's unreplicated queues did not exist. A
//! message that still reaches another queue is confirmed and not returned, so no edge can notice the
//! loss.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::input::{PassInput, SurveyedCluster};
use super::plan::Plan;
use super::routing::binding_ends;
use crate::fleet::FindingKind;
use crate::objects::{Key, Kind, text};

/// Whether one message may match both bindings.
fn overlap(exchange_type: &str, one: &Value, other: &Value) -> bool {
    let [one, other] = [one, other].map(|binding| text(binding, "routing_key"));
    let words = || one.split('.').zip(other.split('.'));
    match exchange_type {
        "topic" if one.contains('#') || other.contains('#') => {
            let mut before = words().take_while(|(one, other)| *one != "#" && *other != "#");
            before.all(|(one, other)| one == other || one == "*" || other == "*")
        }
        "topic" => {
            one.split('.').count() == other.split('.').count()
                && words().all(|(one, other)| one == other || one == "*" || other == "*")
        }
        _ => true,
    }
}

impl PassInput {
    /// Reports the queues that are down, and the exchanges that can route one message to both an
    /// unreplicated queue and somewhere else.
    pub(super) fn check_partial_routing(&self, side: &SurveyedCluster<'_>, plan: &mut Plan) {
        let survey = side.survey;
        for queue in survey.down_queues.iter().filter(|key| !key.is_reserved()) {
            plan.note(
                FindingKind::Missing,
                side.name(),
                format!("{queue}, which is down with its broker"),
            );
        }
        // The bindings of that broker's queues are not listed while it is out, so keep the earlier
        // findings.
        if side.cluster.has_broker_out() {
            let known = self.readiness.findings.iter().filter(|it| it.cluster == *side.name());
            for finding in known.filter(|it| it.kind == FindingKind::PartlyRouted) {
                plan.note(finding.kind, side.name(), &finding.detail);
            }
            return;
        }
        if survey.version >= (4, 0) || side.cluster.spec.brokers.len() < 2 {
            return;
        }
        let mut bindings = BTreeMap::<Key, Vec<(Key, &Value)>>::new();
        let mut sources = BTreeMap::<Key, Vec<Key>>::new();
        for (key, settings) in survey.all(Kind::Binding) {
            let [from, to] = binding_ends(key, settings);
            if self.vhosts.contains(&key.vhost) && !to.is_reserved() {
                sources.entry(to.clone()).or_default().push(from.clone());
                bindings.entry(from).or_default().push((to, settings));
            }
        }
        // The unreplicated queues, and the exchanges that lead to one.
        let mut exposed = BTreeSet::from_iter(&survey.unreplicated_queues);
        let mut open = Vec::from_iter(exposed.iter().copied());
        while let Some(key) = open.pop() {
            open.extend(sources.get(key).into_iter().flatten().filter(|from| exposed.insert(from)));
        }
        for (exchange, own) in bindings.iter().filter(|(exchange, _)| exposed.contains(exchange)) {
            let kind = survey.objects.get(exchange).map_or("", |it| text(it, "type"));
            let is_shared = |(to, one): &(Key, &Value)| {
                exposed.contains(to) && own.iter().any(|it| it.0 != *to && overlap(kind, one, it.1))
            };
            // Comparing every two of so many bindings would take too long, and some are likely to
            // overlap.
            let is_crowded = kind != "direct" && own.len() > 1_000;
            let shares = || match kind {
                "direct" => shares_a_key(own, &exposed),
                _ => own.iter().any(is_shared),
            };
            if is_crowded || survey.fallback_target(exchange).is_some() || shares() {
                plan.note(FindingKind::PartlyRouted, side.name(), exchange);
            }
        }
    }
}

/// Whether one routing key of a direct exchange leads to several destinations, one of them in
/// `exposed`.
fn shares_a_key(bindings: &[(Key, &Value)], exposed: &BTreeSet<&Key>) -> bool {
    let mut by_key = BTreeMap::<&str, BTreeSet<&Key>>::new();
    for (to, settings) in bindings {
        by_key.entry(text(settings, "routing_key")).or_default().insert(to);
    }
    by_key.values().any(|all| all.len() > 1 && !all.is_disjoint(exposed))
}
