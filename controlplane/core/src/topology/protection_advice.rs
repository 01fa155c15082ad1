//! Names what defeats the protection of a queue.

use std::collections::BTreeSet;

use tandem_names::COPY_VHOST_PREFIX;

use super::advice::Inspection;
use super::copy_objects::Paths;
use super::input::{PassInput, SurveyedCluster};
use super::plan::Plan;
use super::routing::shovel_end;
use super::survey::Survey;
use crate::fleet::{FindingKind, ProtectedQueue};
use crate::objects::{Key, Kind, federates};
use crate::spec::ProtectRules;

/// The first edge version that makes copies.
const PROTECTING_EDGE_VERSION: u32 = 2;

/// Returns how the broker itself puts messages in `queue`, or takes them out. No edge sees those.
fn unseen_flows(survey: &Survey, queue: &Key, protected: &ProtectedQueue) -> Vec<String> {
    let leads_to_it = |to: &Key| {
        to == queue || to.kind == Kind::Exchange && protected.exchanges.contains(&to.name)
    };
    let dead_lettering = survey.every_queue(&queue.vhost).filter(|from| {
        let to = survey.fallback_target(from).map(|(_, to)| to);
        !from.is_reserved() && to.as_ref().is_some_and(leads_to_it)
    });
    let mut flows = Vec::from_iter(
        dead_lettering
            .map(|it| format!("dead letters of {:?} reach {queue} without a copy", it.name)),
    );
    for (key, settings) in survey.all_in(Kind::Shovel, &queue.vhost) {
        let [from, to] = ["src", "dest"].map(|end| shovel_end(&queue.vhost, settings, end));
        if from.as_ref() == Some(queue) || to.as_ref().is_some_and(leads_to_it) {
            flows.push(format!(
                "the shovel {:?} uses {queue}, and makes and removes no copies",
                key.name
            ));
        }
    }
    let exchanges =
        protected.exchanges.iter().map(|name| Key::new(Kind::Exchange, &queue.vhost, name));
    for key in exchanges.chain([queue.clone()]) {
        if survey.policy_of(&key).is_some_and(|(_, it)| federates(it)) {
            flows.push(format!(
                "the link of {key} brings messages to {:?} without a copy",
                queue.name
            ));
        }
    }
    flows
}

impl PassInput {
    pub(super) fn advise_on_protection(
        &self,
        sides: &[SurveyedCluster<'_>],
        inspections: &[Option<Inspection>],
        plan: &mut Plan,
    ) {
        let vhosts = BTreeSet::from_iter(self.protection.keys().map(|it| it.vhost.as_str()));
        for (cluster, inspection) in self.clusters.iter().zip(inspections) {
            let clients = inspection.iter().flat_map(|it| &it.clients);
            let direct = clients.filter(|it| vhosts.contains(it.vhost.as_str()) && it.is_direct());
            let direct = direct
                .map(|it| format!("{it} connects directly, so what it publishes gets no copy"));
            let old = self
                .edges
                .iter()
                .filter(|(_, version)| !vhosts.is_empty() && *version < PROTECTING_EDGE_VERSION);
            let old = old.map(|(name, _)| format!("the edge {name} is too old to make copies"));
            let copies = self.copies.get(&cluster.spec.name);
            let short = copies
                .into_iter()
                .flat_map(|it| it.shortfalls().filter(|queue| !it.stages.contains_key(queue)));
            let short = short.map(|queue| format!("{queue} may have lost messages, which are recovered when it is next empty, or by `tandem backlog recover`"));
            let gap = copies.and_then(|it| it.gap.as_ref());
            let gap = gap.map(|cause| format!("no copies can be made now: {cause}"));
            for what in gap.into_iter().chain(short).chain(BTreeSet::from_iter(direct.chain(old))) {
                plan.note(FindingKind::Unprotected, &cluster.spec.name, what);
            }
        }
        for side in sides {
            let of_queues = vhosts.iter().flat_map(|vhost| self.gaps_of_queues(side.survey, vhost));
            for what in of_queues.chain(self.gaps_of_rules(side.survey)) {
                plan.note(FindingKind::Unprotected, side.name(), what);
            }
        }
    }

    fn gaps_of_queues(&self, survey: &Survey, vhost: &str) -> Vec<String> {
        let (paths, mut gaps) = (Paths::of(survey, vhost), Vec::new());
        for (queue, protected) in self.protection.iter().filter(|(it, _)| it.vhost == vhost) {
            if survey.consumers.get(queue).is_some_and(|it| it.direct > 0) {
                gaps.push(format!(
                    "{queue} has a direct consumer, so a recovery would repeat what that has read"
                ));
            }
            gaps.extend(paths.upstream_of(queue).others.into_iter().map(|(name, kind)| {
                format!(
                    "messages reach {queue} without a copy through the {kind} exchange {name:?}"
                )
            }));
            gaps.extend(unseen_flows(survey, queue, protected));
            if protected.drops_messages() {
                gaps.push(format!("{queue} has a TTL or a length limit, so a recovery may bring back what it has dropped"));
            }
        }
        gaps
    }

    fn gaps_of_rules(&self, survey: &Survey) -> Vec<String> {
        let rules = ProtectRules::of(&self.pair);
        let streams =
            survey.all(Kind::Queue).filter(|(_, it)| it["arguments"]["x-queue-type"] == "stream");
        let unfit = streams.map(|(key, _)| key).chain(&survey.transient_queues);
        let unfit =
            unfit.filter(|it| !it.is_reserved() && rules.find(&it.vhost, &it.name).is_some());
        let unfit =
            unfit.map(|it| format!("{it} is a stream or is not durable, and cannot be protected"));
        let used =
            Vec::from_iter(self.protection.keys().filter_map(|it| rules.find(&it.vhost, &it.name)));
        let unused = self.pair.protect.iter().filter(|rule| !used.contains(rule)).map(|rule| {
            let why = if self.vhosts.contains(&rule.vhost) {
                ""
            } else {
                ", since no route of the pair has that vhost"
            };
            format!("the rule {:?} protects no queue in {:?}{why}", rule.queues, rule.vhost)
        });
        let overriding = survey
            .all(Kind::OperatorPolicy)
            .filter(|(key, _)| key.vhost.starts_with(COPY_VHOST_PREFIX));
        unfit
            .chain(unused)
            .chain(overriding.map(|(key, _)| format!("{key} may drop copies")))
            .collect()
    }
}
