//! Keeps the objects of a pair's clusters equal, and in line with the fleet file.
//!
//! An object that only one cluster has was either added there or removed from the other. The
//! [`SyncRecord`] tells which. A removal counts as the user's deletion only if the cluster has been up
//! all along and still has its marker exchange. Otherwise the object was lost, and is restored. A
//! deletion is reported, and never repeated on the other cluster.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::compatibility::SupportedSettings;
use super::headroom::room_under;
use super::input::{PassInput, SurveyedCluster};
use super::plan::Plan;
use super::routing::binding_ends;
use super::step::{Purpose, Step};
use super::survey::Survey;
use crate::fleet::{FindingKind, SyncEntry, SyncStage};
use crate::health::BrokerState;
use crate::objects::{Key, Kind, Objects};
use crate::spec::{BrokerSpec, QueueKind, Sync};

/// Whether two copies of an object count as equal. Users always do, because salted password hashes
/// cannot be compared. So do limits, which may be sized for each cluster, and vhosts.
fn are_alike(key: &Key, one: &Value, other: &Value) -> bool {
    matches!(key.kind, Kind::Vhost | Kind::User | Kind::VhostLimit | Kind::UserLimit)
        || one == other
}

impl PassInput {
    /// Returns the objects of `own` that belong on both clusters.
    fn objects_to_sync(
        &self,
        own: &Survey,
        all: &[&Survey],
        supported: SupportedSettings,
    ) -> Objects {
        let is_login =
            |name: &str| self.clusters.iter().any(|cluster| cluster.spec.username == name);
        // A limit that is too low would shut out clients of the cluster that it is copied to.
        let is_safe = |key: &Key| match all {
            [one, other] => {
                all.iter().all(|survey| survey.objects.contains_key(key))
                    || room_under([one, other], key, &own.objects[key]) > Some(0)
            }
            _ => true,
        };
        own.portable_part(supported, |key| match key.kind {
            kind if kind.machine_version() > self.machine_version => false,
            Kind::User => !is_login(&key.name) && self.has_rights(&key.name, all),
            Kind::UserLimit => is_safe(key),
            Kind::Shovel => self.copies_shovel(key, &own.objects[key]),
            Kind::VhostLimit => self.vhosts.contains(&key.vhost) && is_safe(key),
            _ => self.vhosts.contains(&key.vhost),
        })
    }

    /// Plans the steps that make the clusters equal to each other and to the fleet file, and the
    /// changes to the sync record.
    pub(super) fn plan_sync(&self, sides: &[SurveyedCluster<'_>], plan: &mut Plan) {
        let surveys: Vec<&Survey> = sides.iter().map(|side| side.survey).collect();
        let supported = SupportedSettings::of(surveys.iter().copied());
        let held: Vec<Objects> =
            surveys.iter().map(|own| self.objects_to_sync(own, &surveys, supported)).collect();
        let declared = self.declared(sides, supported, plan);
        let keys = held.iter().chain([&declared]).flat_map(Objects::keys).chain(self.record.keys());
        // The stage of each object that one cluster lacks. Objects that depend on it come later, and
        // look it up here.
        let mut missing_stages: BTreeMap<&Key, SyncStage> = BTreeMap::new();
        for key in keys.collect::<BTreeSet<_>>() {
            let found: Vec<Option<&Value>> = held.iter().map(|objects| objects.get(key)).collect();
            let before = self.record.get(key);
            // A policy with no portable keys is not in `held`, but it exists and must not be
            // overwritten. The same goes for a shovel that leads to another broker.
            let hidden = sides.iter().zip(&found).find(|(side, found)| {
                matches!(key.kind, Kind::Policy | Kind::OperatorPolicy | Kind::Shovel)
                    && found.is_none()
                    && side.survey.objects.contains_key(key)
            });
            let entry = match (hidden, declared.get(key), found.as_slice()) {
                (Some((side, _)), wanted, found)
                    if wanted.is_some() || found.iter().any(Option::is_some) =>
                {
                    plan.note(FindingKind::Conflict, side.name(), key);
                    None
                }
                (_, Some(settings), _)
                    if key.kind != Kind::Vhost || found.iter().all(Option::is_none) =>
                {
                    (sides.iter().zip(found))
                        .for_each(|(side, found)| plan_declared(side, key, settings, found, plan));
                    None
                }
                (.., [Some(one), Some(other)]) => {
                    if !are_alike(key, one, other) {
                        plan.note(FindingKind::Conflict, sides[0].name(), key);
                    }
                    Some(SyncEntry {
                        origin: before.and_then(|entry| entry.origin.clone()),
                        stage: SyncStage::Shared,
                    })
                }
                (.., [Some(settings), None] | [None, Some(settings)]) => {
                    let lacking = usize::from(found[0].is_some());
                    let (present_on, missing_on) = (&sides[1 - lacking], &sides[lacking]);
                    let needs: Vec<&SyncStage> = key
                        .needs(settings)
                        .iter()
                        .filter_map(|need| missing_stages.get(need))
                        .collect();
                    // A binding or permission that went with a deleted queue or user is left out of the
                    // record, so that it is copied again if the queue or user returns.
                    let needs_deleted_object =
                        needs.iter().any(|stage| matches!(stage, SyncStage::Deleted(_)));
                    let missing = MissingObject {
                        key,
                        settings,
                        present_on,
                        missing_on,
                        dependency_missing: !needs.is_empty(),
                    };
                    (!needs_deleted_object).then(|| self.plan_missing(&missing, plan))
                }
                _ => before
                    .filter(|_| sides.iter().any(|side| side.survey.may_be_incomplete))
                    .cloned(),
            };
            missing_stages.extend(
                entry
                    .iter()
                    .filter(|entry| entry.stage != SyncStage::Shared)
                    .map(|entry| (key, entry.stage.clone())),
            );
            if entry.as_ref() != before {
                plan.record_changes.push((key.clone(), entry));
            }
        }
    }

    /// Returns the objects that Tandem itself requires: the pair's vhosts, its topics, and as much of
    /// the fleet file's topology as the brokers accept.
    fn declared(
        &self,
        sides: &[SurveyedCluster<'_>],
        supported: SupportedSettings,
        plan: &mut Plan,
    ) -> Objects {
        let mut declared = self.pair.topology.objects();
        declared
            .extend(self.topics.iter().flat_map(|(route, topic)| topic.declared_objects(route)));
        let mirrored =
            self.pair.topology.queues.iter().filter(|spec| spec.kind == QueueKind::Mirrored);
        for spec in mirrored.filter(|_| !supported.mirrors) {
            let key = Key::new(Kind::Queue, &spec.vhost, &spec.name);
            declared
                .retain(|other, settings| *other != key && !other.needs(settings).contains(&key));
            let newer = sides.iter().filter(|side| side.survey.version >= (4, 0));
            newer.for_each(|side| plan.note(FindingKind::Unsupported, side.name(), &key));
        }
        let vhosts = self
            .vhosts
            .iter()
            .map(|vhost| (Key::new(Kind::Vhost, vhost, ""), serde_json::json!({})));
        let usable = |(key, settings): (Key, Value)| {
            supported.portable(&key, &settings).map(|settings| (key, settings))
        };
        declared.into_iter().filter_map(usable).chain(vhosts).collect()
    }

    /// Decides whether an object that one cluster lacks is new, lost or deleted. Plans its copy or
    /// reports it, and returns its entry for the sync record.
    fn plan_missing(&self, missing: &MissingObject<'_>, plan: &mut Plan) -> SyncEntry {
        let MissingObject { key, settings, present_on, missing_on, .. } = *missing;
        let (from, to) = (present_on.name(), missing_on.name());
        let before = self.record.get(key);
        let origin = before.map_or(Some(from.clone()), |entry| entry.origin.clone());
        let is_copy = origin.as_ref() == Some(from);
        let expires =
            settings["auto_delete"] == true || present_on.survey.expiring_queues.contains(key);
        // An idle copy expires by itself, which is not a deletion by the user.
        let is_deletion = !(expires && is_copy) && self.can_be_deletion(missing);
        let stage = match before.map(|entry| &entry.stage) {
            Some(
                stage @ (SyncStage::Copying(on) | SyncStage::Lost(on) | SyncStage::Deleted(on)),
            ) if on == to => stage.clone(),
            None | Some(SyncStage::Deleted(_)) => SyncStage::Copying(to.clone()),
            Some(stage)
                if missing_on.survey.may_be_incomplete && is_deletion || missing.is_hidden() =>
            {
                return SyncEntry { origin, stage: stage.clone() };
            }
            Some(_) if is_deletion => SyncStage::Deleted(to.clone()),
            Some(_) => SyncStage::Lost(to.clone()),
        };
        match stage {
            // Wait a pass: the auto-delete exchange may be about to go, and a copy that is never bound
            // would stay for good.
            SyncStage::Copying(_) if before.is_none() && missing.involves_auto_delete() => {}
            // A leftover copy does no harm. But an original whose copy was deleted may still be in use.
            SyncStage::Deleted(_) if expires || origin.as_ref() == Some(to) => {
                plan.note(FindingKind::Leftover, from, key)
            }
            SyncStage::Deleted(_) => plan.note(FindingKind::Deleted, to, key),
            _ if key.kind == Kind::Exchange && !missing_on.survey.has_type_of(settings) => {
                let kind = &settings["type"];
                plan.note(FindingKind::Plugin, to, format!("the type {kind} of {key}"))
            }
            _ => {
                let is_lost = matches!(stage, SyncStage::Lost(_));
                let purpose = if is_lost { Purpose::Refill } else { Purpose::Topology };
                let mut step = Step::put(missing_on, key, settings.clone(), purpose);
                step.is_last =
                    key.kind == Kind::Permission && key.name != missing_on.cluster.spec.username;
                plan.steps.push(step);
            }
        }
        SyncEntry { origin, stage }
    }

    /// Whether only a deletion by the user can explain that the object is missing.
    fn can_be_deletion(
        &self,
        &MissingObject { key, settings, missing_on, dependency_missing, .. }: &MissingObject<'_>,
    ) -> bool {
        let mut vhosts =
            self.vhosts.iter().filter(|vhost| key.vhost.is_empty() || **vhost == key.vhost);
        // A classic queue can vanish with the broker that it lives on.
        let verdict = missing_on.cluster.overall_verdict();
        let is_up = |broker: &BrokerSpec| {
            matches!(verdict.broker(&broker.name), BrokerState::Confirming | BrokerState::Blocked)
        };
        let lost_broker = settings["arguments"]["x-queue-type"] == "classic"
            && !missing_on.cluster.spec.brokers.iter().all(is_up);
        key.kind != Kind::Vhost
            && !dependency_missing
            && !lost_broker
            && !self.readiness.unchecked.contains_key(missing_on.name())
            && (self.pair.sync != Sync::Full || vhosts.all(|vhost| missing_on.has_marker(vhost)))
    }
}

/// An object that one cluster has and the other lacks.
struct MissingObject<'a> {
    key: &'a Key,
    settings: &'a Value,
    present_on: &'a SurveyedCluster<'a>,
    missing_on: &'a SurveyedCluster<'a>,
    /// Whether an object that this one depends on is missing too.
    dependency_missing: bool,
}

impl MissingObject<'_> {
    /// Whether this is a binding that RabbitMQ 3 leaves out of its list while the queue's broker is
    /// out.
    fn is_hidden(&self) -> bool {
        let Survey { down_queues, unreplicated_queues, .. } = self.missing_on.survey;
        let queues = if self.missing_on.cluster.has_broker_out() {
            unreplicated_queues
        } else {
            down_queues
        };
        self.key.kind == Kind::Binding && queues.contains(&binding_ends(self.key, self.settings)[1])
    }

    /// Whether this is an auto-delete exchange, or depends on one.
    fn involves_auto_delete(&self) -> bool {
        let needs = self.key.needs(self.settings);
        let mut all = needs.iter().chain([self.key]).filter(|key| key.kind == Kind::Exchange);
        all.any(|key| {
            self.present_on.survey.objects.get(key).is_some_and(|it| it["auto_delete"] == true)
        })
    }
}

/// Plans a declared object on one cluster. If it exists with other settings, a policy is updated, and
/// any other kind is reported as a conflict.
fn plan_declared(
    side: &SurveyedCluster<'_>,
    key: &Key,
    settings: &Value,
    found: Option<&Value>,
    plan: &mut Plan,
) {
    match found {
        Some(found) if are_alike(key, found, settings) => {}
        Some(_) if key.kind != Kind::Policy => plan.note(FindingKind::Conflict, side.name(), key),
        _ => plan.steps.push(Step::put(side, key, settings.clone(), Purpose::Topology)),
    }
}
