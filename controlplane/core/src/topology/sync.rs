//! Keeps the objects of a pair's clusters equal, and in line with the fleet file. It turns what `merge` decides for each
//! object into steps, findings and entries of the sync record.

use std::collections::BTreeMap;

use serde_json::Value;

use super::comparison::{Comparison, Copies};
use super::compatibility::SupportedSettings;
use super::input::{PassInput, SurveyedCluster};
use super::merge::Decision;
use super::plan::Plan;
use super::stamp::stamp_key;
use super::step::{Purpose, QueueCondition, Step};
use super::translation::is_classic;
use crate::fleet::{Finding, FindingKind, SyncEntry, SyncStage};
use crate::objects::{Key, Kind, Objects};
use crate::spec::{QueueKind, Sync};

/// More deletions than this in one pass wait for an operator. What goes with a deleted object is not counted.
const MANY_DELETIONS: usize = 20;
/// So do this many, if they are most of the pair's queues, exchanges, users and policies.
const MANY_OF_FEW_DELETIONS: usize = 8;

impl PassInput {
    /// Whether edits and deletions are passed on.
    pub(super) fn merges(&self) -> bool {
        self.pair.sync == Sync::Full && self.is_upgraded()
    }

    /// Plans the steps that make the clusters equal to each other and to the fleet file, and the
    /// changes to the sync record.
    pub(super) fn plan_sync(&self, sides: &[SurveyedCluster<'_>], plan: &mut Plan) {
        let supported = self.supported_settings(sides);
        let declared = self.declared(sides, supported, plan);
        let Ok(both) = sides.try_into() else {
            for side in sides {
                let held = self.objects_to_sync(side.survey, &[side.survey], supported);
                declared
                    .iter()
                    .for_each(|(key, it)| plan_declared(side, key, it, held.get(key), plan));
            }
            return;
        };
        let comparison = Comparison::new(self, both);
        let mut keys = comparison.keys();
        keys.extend(declared.keys().chain(self.record.keys()));
        keys.remove(&stamp_key());
        let (decided, deletions, replacements) = Default::default();
        let mut planner =
            SyncPlanner { comparison: &comparison, plan, decided, deletions, replacements };
        keys.into_iter()
            .for_each(|key| planner.plan_object(comparison.copies(key), declared.get(key)));
        planner.plan_deletions();
        self.plan_stamps(both.each_ref(), planner.plan);
    }

    /// Returns the objects that Tandem itself requires: the pair's vhosts, its topics, and as much of
    /// the fleet file's topology as the brokers accept.
    pub(super) fn declared(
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
}

/// A deletion by the user, which may be passed on.
struct Deletion<'a> {
    copies: Copies<'a>,
    /// The cluster that the object was deleted from.
    from: usize,
    /// Whether it went with another deleted object, as a permission goes with its user.
    is_dependent: bool,
}

struct SyncPlanner<'a> {
    comparison: &'a Comparison<'a>,
    plan: &'a mut Plan,
    /// The objects so far on which the clusters do not agree. Those that depend on one come later, and look it up here.
    decided: BTreeMap<&'a Key, (Decision, Copies<'a>)>,
    deletions: Vec<Deletion<'a>>,
    /// The queues and exchanges that are to be replaced, each with the index of its step and of its cluster.
    replacements: BTreeMap<Key, (usize, usize)>,
}

impl<'a> SyncPlanner<'a> {
    fn record(&mut self, copies: &Copies<'_>, entry: Option<(SyncStage, [u64; 2])>) {
        let entry = entry.map(|(stage, digests)| self.entry(copies, stage, digests));
        if entry.as_ref() != copies.before {
            self.plan.record_changes.push((copies.key.clone(), entry));
        }
    }

    fn entry(&self, copies: &Copies<'_>, stage: SyncStage, digests: [u64; 2]) -> SyncEntry {
        let origin = match (copies.before, copies.found) {
            (Some(before), _) => before.origin.clone(),
            (None, [Some(_), Some(_)]) => None,
            (None, [_, second]) => {
                Some(self.comparison.sides[usize::from(second.is_some())].name().clone())
            }
        };
        SyncEntry { origin, stage, digests }
    }

    fn conflict(&self, copies: &Copies<'_>) -> Finding {
        let (cluster, detail) =
            (self.comparison.sides[0].name().clone(), self.comparison.describe(copies));
        Finding { kind: FindingKind::Conflict, cluster, detail }
    }

    fn report(&mut self, Finding { kind, cluster, detail }: Finding) {
        self.plan.note(kind, &cluster, detail);
    }

    fn plan_object(&mut self, copies: Copies<'a>, declared: Option<&Value>) {
        let (Copies { key, found, before, .. }, sides) = (copies, self.comparison.sides);
        let settings = found.into_iter().flatten().next();
        let hidden = (0..2).find(|i| self.comparison.is_hidden(&copies, *i));
        // A policy that has lost its last portable key is as good as deleted. Anything else must not be overwritten.
        let is_emptied = key.kind != Kind::Shovel && before.is_some_and(|it| it.digests != [0; 2]);
        if let Some(i) = hidden.filter(|_| declared.is_some() || settings.is_some() && !is_emptied)
        {
            self.plan.note(FindingKind::Conflict, sides[i].name(), key);
            return self.record(&copies, None);
        }
        if let Some(wanted) = declared.filter(|_| key.kind != Kind::Vhost || settings.is_none()) {
            (0..2).for_each(|i| plan_declared(sides[i], key, wanted, found[i], self.plan));
            let lacking = found.iter().position(Option::is_none);
            self.decided.extend(lacking.map(|i| (key, (Decision::Restore(i), copies))));
            return self.record(&copies, None);
        }
        let Some(settings) = settings else {
            if !sides.iter().any(|side| side.survey.may_be_incomplete) {
                self.record(&copies, None);
            }
            return;
        };
        let needs = key.needs(settings);
        let needs: Vec<_> =
            needs.iter().filter_map(|need| self.decided.get(need)).copied().collect();
        let is_going = |(decision, need): &(Decision, Copies<'_>)| match *decision {
            Decision::DeletedFrom(_) => true,
            Decision::Obey(to) => need.found[1 - to].is_none(),
            _ => false,
        };
        let (is_dependent, lacks_need) =
            (needs.iter().any(is_going), needs.iter().any(|(_, need)| need.found.contains(&None)));
        let decision = self.comparison.decide(&copies, lacks_need && !is_dependent);
        let is_blocked = needs.iter().any(|(decision, need)| {
            matches!(decision, Decision::Conflict | Decision::Dispute | Decision::Wait)
                && need.found.contains(&None)
        });
        let need_is_in_conflict = needs.iter().any(|(decision, need)| {
            matches!(*decision, Decision::DeletedFrom(from) if !self.comparison.is_unchanged(need, 1 - from))
        });
        let goes_alone = key.kind != Kind::Binding && !need_is_in_conflict;
        match decision {
            Decision::DeletedFrom(from) if goes_alone || !is_dependent => {
                self.deletions.push(Deletion { copies, from, is_dependent })
            }
            Decision::Obey(to) => self.obey(&copies, to),
            // It shares the fate of what it depends on. It is forgotten, so that it is copied again if that returns.
            _ if is_dependent => self.record(&copies, None),
            Decision::Copy(_) | Decision::Restore(_) if is_blocked => {}
            Decision::Agree => self.agree(&copies, &needs),
            Decision::Copy(to) => {
                self.copy(&copies, to, SyncStage::Copying(sides[to].name().clone()))
            }
            Decision::Restore(to) => {
                self.copy(&copies, to, SyncStage::Lost(sides[to].name().clone()))
            }
            Decision::Conflict => self.keep_conflict(&copies),
            Decision::Dispute => {
                self.report(self.conflict(&copies));
                self.record(&copies, Some((SyncStage::Disputed, copies.digests)));
            }
            Decision::Wait | Decision::DeletedFrom(_) => {}
        }
        if decision != Decision::Agree {
            self.decided.insert(key, (decision, copies));
        }
    }

    fn agree(&mut self, copies: &Copies<'_>, needs: &[(Decision, Copies<'_>)]) {
        let (mut stage, mut digests) = (SyncStage::Shared, copies.digests);
        // If the leader stops between replacing a queue and binding it, the user has not deleted the binding.
        for (step, to) in needs.iter().filter_map(|(_, need)| self.replacements.get(need.key)) {
            let shared = self.entry(copies, SyncStage::Shared, copies.digests);
            self.plan.steps[*step].entries_after.push((copies.key.clone(), Some(shared)));
            (stage, digests[*to]) =
                (SyncStage::Copying(self.comparison.sides[*to].name().clone()), 0);
        }
        self.record(copies, Some((stage, digests)));
    }

    /// Reports a conflict, and keeps the digests from when the clusters last agreed.
    fn keep_conflict(&mut self, copies: &Copies<'_>) {
        self.report(self.conflict(copies));
        let entry = match copies.before.map(|it| (&it.stage, it.digests)) {
            Some((SyncStage::Copying(_) | SyncStage::Lost(_), _))
                if self.comparison.input.is_upgraded() =>
            {
                return;
            }
            before => (SyncStage::Shared, before.unzip().1.unwrap_or_default()),
        };
        self.record(copies, Some(entry));
    }

    /// Adds `step`, after which the cluster `to` has what the other has.
    fn push(&mut self, copies: &Copies<'_>, to: usize, step: Step) {
        let digests = [copies.digests[1 - to]; 2];
        let after = copies.found[1 - to].map(|_| self.entry(copies, SyncStage::Shared, digests));
        let entry = self.comparison.input.is_upgraded().then(|| (copies.key.clone(), after));
        if step.remakes() {
            self.replacements.insert(copies.key.clone(), (self.plan.steps.len(), to));
        }
        self.plan.steps.push(Step { entries_after: Vec::from_iter(entry), ..step });
    }

    /// Whether the object is a queue that its broker cannot be asked to delete only if it is empty and unused.
    fn needs_order(&self, key: &Key, on: usize) -> bool {
        let held = self.comparison.sides[on].survey.objects.get(key);
        key.kind == Kind::Queue && held.is_some_and(|queue| !is_classic(queue))
    }

    fn copy(&mut self, copies: &Copies<'_>, to: usize, stage: SyncStage) {
        let (key, sides) = (copies.key, self.comparison.sides);
        let (mut step, is_lost) =
            (self.comparison.step(copies, to), matches!(stage, SyncStage::Lost(_)));
        step.purpose = if is_lost { Purpose::Refill } else { Purpose::Topology };
        // A queue may wait for good, and must not keep traffic from returning.
        if step.guard.is_some() && (!is_lost || key.kind == Kind::Queue) {
            step.finding = Some(self.conflict(copies));
        }
        let settings = copies.found[1 - to].unwrap_or(&Value::Null);
        let mut involved = key.needs(settings).into_iter().chain([key.clone()]);
        let is_auto_delete = involved.any(|key| {
            key.kind == Kind::Exchange
                && sides[1 - to]
                    .survey
                    .objects
                    .get(&key)
                    .is_some_and(|it| it["auto_delete"] == true)
        });
        if self.needs_order(key, to) {
            self.report(self.conflict(copies));
        } else if key.kind == Kind::Exchange && !sides[to].survey.has_type_of(settings) {
            let what = format!("the type {} of {key}", settings["type"]);
            self.plan.note(FindingKind::Plugin, sides[to].name(), what);
        } else if copies.before.is_some() || !is_auto_delete {
            // A new auto-delete exchange waits a pass. It may be about to go, and a copy that is never bound would stay.
            self.push(copies, to, step);
        }
        self.record(copies, Some((stage, copies.digests)));
    }

    fn obey(&mut self, copies: &Copies<'_>, to: usize) {
        let mut step = self.comparison.step(copies, to);
        let stage = copies.before.map(|entry| &entry.stage);
        let discards = matches!(stage, Some(SyncStage::Ordered { discards: true, .. }));
        if let Some(guard) = &mut step.guard {
            guard.queue = if discards { QueueCondition::Any } else { QueueCondition::Empty };
            step.finding = Some(self.conflict(copies));
        }
        self.push(copies, to, Step { is_ordered: true, ..step });
    }

    /// Whether the deletions from the cluster `from` wait for an operator, since they may be a mistake.
    fn are_held(&self, from: usize) -> bool {
        let own = self.deletions.iter().filter(|it| it.from == from && !it.is_dependent);
        let stages: Vec<_> = own
            .filter(|it| !self.comparison.expires(&it.copies, from))
            .filter_map(|it| Some(&it.copies.before?.stage))
            .collect();
        let new = stages.iter().filter(|it| !matches!(it, SyncStage::Deleted(_))).count();
        let is_counted = |key: &&Key| {
            matches!(key.kind, Kind::User | Kind::Policy | Kind::Exchange | Kind::Queue)
        };
        stages.iter().any(|it| matches!(it, SyncStage::Held(_)))
            || new > MANY_DELETIONS
            || new >= MANY_OF_FEW_DELETIONS
                && new * 2 > self.comparison.input.record.keys().filter(is_counted).count()
    }

    /// Whether the user `key` has permissions on the cluster `on` in a vhost that is not the pair's.
    fn is_used_elsewhere(&self, key: &Key, on: usize) -> bool {
        let mut permissions = self.comparison.sides[on].survey.all(Kind::Permission);
        key.kind == Kind::User
            && permissions.any(|(it, _)| {
                it.name == key.name && !self.comparison.input.vhosts.contains(&it.vhost)
            })
    }

    fn plan_deletions(&mut self) {
        let (comparison, merges) = (self.comparison, self.comparison.input.merges());
        let held = [0, 1].map(|from| merges && self.are_held(from));
        for Deletion { copies, from, .. } in std::mem::take(&mut self.deletions) {
            let (key, to) = (copies.key, 1 - from);
            let [lacking, holder] = [from, to].map(|i| comparison.sides[i].name().clone());
            let Some(before) = copies.before else { continue };
            // Without a digest, the deletion is never passed on: it was not seen under a merge, or met an edit.
            let mut digests = if merges { before.digests } else { [0; 2] };
            digests[to] =
                if merges && comparison.is_unchanged(&copies, to) { copies.digests[to] } else { 0 };
            // A copy that is left over does no harm. But an original whose copy was deleted may still be in use.
            let expires = comparison.expires(&copies, from);
            let is_routing = matches!(key.kind, Kind::Exchange | Kind::Queue | Kind::Binding);
            let (kind, cluster) = match is_routing && before.origin.as_ref() == Some(&lacking) {
                true => (FindingKind::Leftover, holder),
                false => (FindingKind::Deleted, lacking.clone()),
            };
            let finding = Finding { kind, cluster, detail: key.to_string() };
            let mut stage = SyncStage::Deleted(lacking.clone());
            if expires || !merges {
                self.report(finding);
            } else if digests[to] == 0 {
                self.report(self.conflict(&copies));
            } else if held[from] && before.stage != stage {
                self.plan.note(FindingKind::Held, &lacking, key);
                stage = SyncStage::Held(lacking);
            } else if self.needs_order(key, to) || self.is_used_elsewhere(key, to) {
                self.report(finding);
            } else {
                let step = Step { finding: Some(finding), ..comparison.step(&copies, to) };
                self.push(&copies, to, step);
            }
            self.record(&copies, Some((stage, digests)));
        }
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
        Some(found) if key.kind == Kind::Vhost || found == settings => {}
        Some(_) if key.kind != Kind::Policy => plan.note(FindingKind::Conflict, side.name(), key),
        _ => plan.steps.push(Step::put(side, key, settings.clone(), Purpose::Topology)),
    }
}
