//! Makes quorum queues of classic ones, on a cluster that has `queue_type = "quorum"` or that type as its default.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use tandem_names::quorum;

use super::advice::Inspection;
use super::compatibility::SupportedSettings;
use super::input::{PassInput, SurveyedCluster};
use super::plan::Plan;
use super::step::{Purpose, Step};
use crate::fleet::FindingKind;
use crate::objects::{Key, Kind, REDELIVERY_POLICY, policy};

/// The first version of an edge that translates declarations.
const TRANSLATING_EDGE_VERSION: u32 = 2;

pub(super) fn is_classic(queue: &Value) -> bool {
    queue["arguments"][quorum::TYPE] == "classic"
}

impl SurveyedCluster<'_> {
    /// Whether a queue that clients declare in `vhost` without a type is a quorum queue here, but not on `other`.
    fn has_other_default(&self, other: &Self, vhost: &str) -> bool {
        self.survey.defaults_to_quorum(vhost) && !other.survey.defaults_to_quorum(vhost)
    }

    fn translates(&self, other: &Self, vhost: &str) -> bool {
        self.cluster.spec.makes_quorum_queues || self.has_other_default(other, vhost)
    }

    /// Returns the portable `settings` of an object of `source` as this cluster should have them.
    pub(super) fn translated(&self, source: &Self, key: &Key, settings: &Value) -> Value {
        let mut settings = settings.clone();
        let is_wanted =
            self.cluster.spec.makes_quorum_queues || !source.survey.classic_by_choice.contains(key);
        if key.kind == Kind::Queue
            && is_wanted
            && self.translates(source, &key.vhost)
            && let Some(arguments) = settings.get_mut("arguments").and_then(Value::as_object_mut)
        {
            quorum::translate(arguments);
        }
        settings
    }
}

/// Whether two copies of a queue, given by their portable settings, are the same queue. They may differ in type if a
/// client has declared the queue without one.
pub(super) fn are_same_queue(
    sides: [&SurveyedCluster<'_>; 2],
    key: &Key,
    copies: [Option<&Value>; 2],
) -> bool {
    let is_translation = |to: usize| {
        let mut expected = sides[to].translated(sides[1 - to], key, copies[1 - to]?);
        let arguments = expected.get_mut("arguments")?.as_object_mut()?;
        quorum::RENAMED.iter().for_each(|(_, renamed)| _ = arguments.remove(*renamed));
        Some(expected == *copies[to]?)
    };
    copies[0] == copies[1] || (0..2).any(|to| is_translation(to) == Some(true))
}

/// Returns why the classic queue `key` cannot be a quorum queue on `target`, if it cannot.
fn obstacle(target: &SurveyedCluster<'_>, key: &Key, settings: &Value) -> Option<&'static str> {
    let arguments = settings["arguments"].as_object()?;
    let own = arguments.iter().find_map(|(name, value)| quorum::obstacle(name, value.as_str()));
    let needs_edges = quorum::RENAMED[1..].iter().any(|(name, _)| arguments.contains_key(*name));
    if own.is_some() {
        own
    } else if needs_edges && !target.cluster.spec.makes_quorum_queues {
        Some(r#"its arguments are for classic queues; set queue_type = "quorum""#)
    } else {
        let is_there = target.survey.objects.get(key).is_some_and(is_classic);
        is_there.then_some("it is a classic queue there already; delete it through the proxy, and declare it again")
    }
}

impl PassInput {
    /// Returns the settings that all of `sides` accept.
    pub(super) fn supported_settings(&self, sides: &[SurveyedCluster<'_>]) -> SupportedSettings {
        let translates = sides.iter().any(|side| {
            sides.iter().any(|other| self.vhosts.iter().any(|it| side.translates(other, it)))
        });
        SupportedSettings::of(sides.iter().map(|side| side.survey)).translating(translates)
    }

    /// Plans the operator policy that keeps `side`'s quorum queues from dropping a message after 20 deliveries. A lower
    /// limit of the user's wins over it. Also reports the edges that would not translate their clients' declarations.
    pub(super) fn plan_quorum_queues(
        &self,
        side: &SurveyedCluster<'_>,
        sides: &[SurveyedCluster<'_>],
        plan: &mut Plan,
    ) {
        let is_set = side.cluster.spec.makes_quorum_queues;
        let old = self.edges.iter().filter(|(_, it)| is_set && *it < TRANSLATING_EDGE_VERSION);
        old.for_each(|(edge, _)| plan.note(FindingKind::OldEdges, side.name(), edge));
        for vhost in self.vhosts.iter().filter(|_| side.survey.version >= (4, 0)) {
            let key = Key::new(Kind::OperatorPolicy, vhost, REDELIVERY_POLICY);
            let translates = sides.iter().any(|other| side.translates(other, vhost));
            if translates && self.is_upgraded() && !side.survey.objects.contains_key(&key) {
                let definition = json!({ "delivery-limit": quorum::DELIVERY_LIMIT });
                let settings = policy(".*", "quorum_queues", -1_000, definition);
                plan.steps.push(Step::put(side, &key, settings, Purpose::Topology));
            }
        }
    }

    /// Reports the queues, policies and clients that would not work in the same way with a cluster's quorum queues.
    pub(super) fn advise_on_translation(
        &self,
        sides: &[SurveyedCluster<'_>],
        inspections: &[Option<Inspection>],
        plan: &mut Plan,
    ) {
        let ([one, other], supported) = (sides, self.supported_settings(sides)) else { return };
        let inspections = || inspections.iter().flatten();
        for (target, source) in [(one, other), (other, one)] {
            let mut note = |what: String| plan.note(FindingKind::Untranslated, target.name(), what);
            let is_translated =
                |vhost: &String| self.vhosts.contains(vhost) && target.translates(source, vhost);
            let queues = source.survey.all(Kind::Queue).filter(|(key, settings)| {
                is_translated(&key.vhost) && !key.is_reserved() && is_classic(settings)
            });
            for (key, settings) in queues {
                let rules = |side: &SurveyedCluster<'_>| {
                    let (name, policy) = side.survey.policy_of(key)?;
                    Some(supported.portable(name, policy)?["definition"].take())
                };
                if let Some(why) = obstacle(target, key, settings) {
                    note(format!("{key} ({why})"));
                } else if inspections().any(|it| it.exclusively_read.contains(key)) {
                    note(format!("the exclusive consumer of {key} (use a single active consumer)"));
                } else if rules(source).is_some_and(|it| it["overflow"] == "reject-publish-dlx") {
                    note(format!("the policy of {key} (it overflows by reject-publish-dlx)"));
                } else if target.survey.objects.contains_key(key) && rules(source) != rules(target)
                {
                    note(format!("the policy of {key} (another one applies to its copy)"));
                }
            }
            let policies = target.survey.all(Kind::OperatorPolicy).filter(|(key, policy)| {
                is_translated(&key.vhost)
                    && target.survey.version >= (4, 0)
                    && policy["definition"]["delivery-limit"].is_null()
            });
            policies.for_each(|(key, _)| {
                note(format!("{key} (without a delivery-limit, it brings back the default of 20)"))
            });
            let mut clients = BTreeSet::new();
            for (inspection, client) in
                inspections().flat_map(|it| it.clients.iter().map(move |client| (it, client)))
            {
                let is_direct = client.is_direct() && is_translated(&client.vhost);
                let habit = match inspection.with_shared_prefetch.contains(&client.connection) {
                    true if is_direct => "its prefetch is global",
                    false if is_direct && !target.survey.defaults_to_quorum(&client.vhost) => {
                        "it is direct, so its declarations stay classic"
                    }
                    _ => continue,
                };
                clients
                    .insert(format!("the client {:?} from {} ({habit})", client.user, client.host));
            }
            clients.into_iter().for_each(note);
        }
    }
}
