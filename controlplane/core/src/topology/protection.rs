//! Finds a pair's protected queues, and plans the copy vhosts that hold their copies.
//!
//! Edges are told of a queue or an exchange only once both clusters can take its copies. The copies of a queue are
//! deleted only once edges have been told to stop, and never while a cluster may have lost messages.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use tandem_names::{COPY_VHOST_PREFIX, copy_vhost};

use super::copy_objects::{Paths, SINK_EXCHANGE, belongs_to_drill, queue_objects, shared_objects};
use super::copy_rights::{changed_rights, copy_rights};
use super::input::{PassInput, SurveyedCluster};
use super::links::LinkLogins;
use super::plan::Plan;
use super::step::{Guard, Step};
use super::survey::Survey;
use crate::base::limits;
use crate::fleet::{Copies, Finding, FindingKind, ProtectedQueue, Protection, QueueCheck};
use crate::objects::{COPY_USER, CopyNames, Key, Kind, Objects, Part, granted_rights, text};
use crate::spec::{CopyMode, ProtectRule, ProtectRules, Sync};

impl Survey {
    /// Returns the lowest `limit` that an argument or any policy gives `queue`.
    fn lowest_limit(&self, queue: &Key, limit: &str) -> Option<u64> {
        let by_operator = self.all_in(Kind::OperatorPolicy, &queue.vhost).filter_map(|(_, it)| {
            let value = it["definition"][limit].as_u64()?;
            let pattern = fancy_regex::Regex::new(text(it, "pattern")).ok()?;
            pattern.is_match(&queue.name).ok()?.then_some(value)
        });
        by_operator.chain(self.limit_of(queue, limit)).min()
    }
}

fn describe(
    sides: &[SurveyedCluster<'_>],
    paths: &[Paths<'_>],
    queue: &Key,
    rule: &ProtectRule,
) -> ProtectedQueue {
    let limit =
        |name: &str| sides.iter().filter_map(|it| it.survey.lowest_limit(queue, name)).min();
    let mut settings = sides.iter().filter_map(|it| it.survey.objects.get(queue));
    let exchanges = BTreeSet::from_iter(paths.iter().flat_map(|it| it.upstream_of(queue).mirrored));
    ProtectedQueue {
        copy: rule.copy,
        max_bytes: rule.max_bytes,
        exchanges,
        max_length: limit("max-length"),
        max_length_bytes: limit("max-length-bytes"),
        has_ttl: limit("message-ttl").is_some(),
        is_quorum: settings.any(|it| it["arguments"]["x-queue-type"] == "quorum"),
        is_unreplicated: sides
            .iter()
            .any(|it| it.survey.brokers > 1 && it.survey.unreplicated_queues.contains(queue)),
    }
}

/// Whether `held` must be replaced to become `wanted`. A queue's settings cannot be changed, and it may hold copies.
fn differs(key: &Key, held: &Value, wanted: &Value) -> bool {
    match key.kind {
        Kind::Vhost | Kind::Queue | Kind::Binding => false,
        Kind::Exchange => ["type", "internal"].iter().any(|field| held[field] != wanted[field]),
        _ => held != wanted,
    }
}

impl PassInput {
    /// Returns the vhosts whose queues the survey must count, to find out what a cluster has lost in an outage.
    pub fn vhosts_to_count(&self) -> BTreeSet<String> {
        let had_outage = self.copies.values().any(|it| it.outage.is_some());
        let vhosts = self.protection.keys().filter(|_| had_outage).map(|queue| &queue.vhost);
        vhosts.flat_map(|vhost| [vhost.clone(), copy_vhost(vhost)]).collect()
    }

    pub(super) fn plan_protection(
        &self,
        sides: &[SurveyedCluster<'_>],
        logins: LinkLogins<'_>,
        plan: &mut Plan,
    ) {
        if self.pair.sync != Sync::Full || !self.is_upgraded() {
            return;
        }
        // A change of mode applies even while a cluster is down, since it is how an operator releases publishers.
        let rules = ProtectRules::of(&self.pair);
        let mut kept = Protection::clone(&self.protection);
        for (queue, protected) in &mut kept {
            protected.copy =
                rules.find(&queue.vhost, &queue.name).map_or(CopyMode::Async, |rule| rule.copy);
        }
        if !plan.complete {
            // Rights that are withdrawn during an outage must not live on in a copy vhost.
            let vhosts = BTreeSet::from_iter(kept.keys().map(|it| it.vhost.as_str()));
            for side in sides.iter().filter(|it| !it.survey.may_be_incomplete) {
                let changes = vhosts.iter().flat_map(|vhost| changed_rights(side, vhost));
                plan.steps.extend(changes.map(|(key, settings)| copy_step(side, &key, settings)));
            }
            // Nor may a new seal key shut a recovery out.
            let (key, user) = copy_user(logins);
            let is_old = |held: &Value| held["password_hash"] != user["password_hash"];
            let stale = sides.iter().filter(|it| it.survey.objects.get(&key).is_some_and(is_old));
            plan.steps.extend(stale.map(|side| copy_step(side, &key, Some(user.clone()))));
            plan.protection = kept;
            return;
        }
        if let [one, other] = sides {
            self.check_queues(one, other, plan);
            self.check_queues(other, one, plan);
        }
        let is_unsettled = !self.readiness.unfilled.is_empty()
            || !plan.unfilled.is_empty()
            || self.copies.values().any(|it| it.outage.is_some() || !it.stages.is_empty())
            || sides.iter().any(|it| it.survey.may_be_incomplete || it.cluster.has_broker_out());
        let found = self.find_protected(sides, &rules, plan);
        let mut all = kept.clone();
        all.extend(found.clone());
        let objects = self.copy_objects(sides, &all);
        let mut is_built = true;
        for side in sides {
            is_built &= self.plan_copy_vhosts(side, (&objects, !is_unsettled), logins, plan);
        }
        let short = BTreeSet::from_iter(self.copies.values().flat_map(Copies::shortfalls));
        kept.retain(|queue, _| is_unsettled || found.contains_key(queue) || short.contains(queue));
        for (queue, mut protected) in found {
            let before = self.protection.get(&queue).map(|it| &it.exchanges);
            if !is_built && before != Some(&protected.exchanges) {
                sides.iter().for_each(|it| plan.note(FindingKind::NoCopies, it.name(), &queue));
                let Some(before) = before else { continue };
                protected.exchanges.retain(|it| before.contains(it));
            }
            kept.insert(queue, protected);
        }
        plan.protection = kept;
    }

    /// Returns the queues that the rules name, and that can be protected.
    fn find_protected(
        &self,
        sides: &[SurveyedCluster<'_>],
        rules: &ProtectRules<'_>,
        plan: &mut Plan,
    ) -> Protection {
        let mut found = Protection::new();
        let vhosts = BTreeSet::from_iter(
            self.pair.protect.iter().filter_map(|it| self.vhosts.get(&it.vhost)),
        );
        for vhost in vhosts {
            let paths = Vec::from_iter(sides.iter().map(|it| Paths::of(it.survey, vhost)));
            let queues = sides.iter().flat_map(|it| it.survey.all_in(Kind::Queue, vhost));
            let queues = queues.filter(|(key, it)| {
                !key.is_reserved() && it["arguments"]["x-queue-type"] != "stream"
            });
            for queue in BTreeSet::from_iter(queues.map(|(key, _)| key)) {
                let rule = rules.find(vhost, &queue.name);
                found
                    .extend(rule.map(|rule| (queue.clone(), describe(sides, &paths, queue, rule))));
            }
        }
        let mut refuse = |what: String| {
            sides.iter().for_each(|it| plan.note(FindingKind::NoCopies, it.name(), &what))
        };
        for (queue, protected) in &mut found {
            if protected.exchanges.len() > limits::PROTECTED_EXCHANGES {
                refuse(format!("over {} exchanges lead to {queue}", limits::PROTECTED_EXCHANGES));
                protected.exchanges =
                    self.protection.get(queue).map(|it| it.exchanges.clone()).unwrap_or_default();
            }
        }
        if found.len() > limits::PROTECTED_QUEUES {
            refuse(format!("the rules match over {} queues", limits::PROTECTED_QUEUES));
            found.retain(|queue, _| self.protection.contains_key(queue));
        }
        found
    }

    /// Returns what the copy vhosts of both clusters should have, apart from permissions.
    fn copy_objects(&self, sides: &[SurveyedCluster<'_>], protection: &Protection) -> Objects {
        let mut objects = Objects::new();
        for vhost in BTreeSet::from_iter(protection.keys().map(|it| &it.vhost)) {
            let (own, copies) =
                (|| protection.iter().filter(|(it, _)| it.vhost == *vhost), copy_vhost(vhost));
            objects.extend(shared_objects(&copies));
            objects.extend(
                own().flat_map(|(queue, it)| queue_objects(&copies, &queue.name, it.max_bytes)),
            );
            let exchanges = own().flat_map(|(_, it)| &it.exchanges).map(String::as_str).collect();
            let queues = own().map(|(queue, _)| queue.name.as_str()).collect();
            sides.iter().for_each(|it| {
                Paths::of(it.survey, vhost).mirror(&exchanges, &queues, &mut objects)
            });
        }
        objects
    }

    /// Plans the steps that give `side` these `objects` and their permissions. Returns whether it could take every
    /// copy once the steps for permissions are taken.
    fn plan_copy_vhosts(
        &self,
        side: &SurveyedCluster<'_>,
        (objects, may_delete): (&Objects, bool),
        logins: LinkLogins<'_>,
        plan: &mut Plan,
    ) -> bool {
        let (mut wanted, held) = (objects.clone(), &side.survey.objects);
        let vhosts = objects.keys().filter(|key| key.kind == Kind::Vhost);
        for (copies, vhost) in
            vhosts.filter_map(|key| Some((&key.vhost, key.vhost.strip_prefix(COPY_VHOST_PREFIX)?)))
        {
            wanted.extend([copy_user(logins)]);
            let own = Some((&**copies, &*side.cluster.spec.username));
            let own = own.filter(|(_, user)| side.survey.keeps_user(user));
            for key in [(&**copies, COPY_USER), (vhost, COPY_USER)].into_iter().chain(own) {
                let key = Key::new(Kind::Permission, key.0, key.1);
                wanted.insert(key.clone(), held.get(&key).cloned().unwrap_or_else(granted_rights));
            }
            let (rights, waits) = copy_rights(side, vhost);
            wanted.extend(rights);
            if waits {
                plan.note(
                    FindingKind::NoCopies,
                    side.name(),
                    format!("the applications' permissions in {copies:?}"),
                );
            }
        }
        let (mut steps, mut is_built) = (Vec::new(), true);
        // The built-in exchanges come with their vhost.
        for (key, settings) in wanted
            .iter()
            .filter(|(key, _)| key.kind != Kind::Exchange || !key.name.starts_with("amq."))
        {
            let before = held.get(key);
            if before.is_none_or(|before| differs(key, before, settings)) {
                let is_remade = before.is_some() && key.kind == Kind::Exchange;
                steps.push((key, (!is_remade).then(|| settings.clone())));
                is_built &= !matches!(key.kind, Kind::Exchange | Kind::Queue | Kind::Binding)
                    || settings["destination"] == SINK_EXCHANGE;
            }
        }
        let is_unwanted = |key: &&Key| match key.kind {
            _ if wanted.contains_key(key) || belongs_to_drill(key) => false,
            Kind::User => key.name == COPY_USER && may_delete,
            _ if !key.vhost.starts_with(COPY_VHOST_PREFIX) => false,
            Kind::Vhost => may_delete,
            // Whatever is in an unwanted vhost goes with it.
            _ if !wanted.contains_key(&Key::new(Kind::Vhost, &key.vhost, "")) => false,
            Kind::Permission | Kind::TopicPermission => true,
            Kind::Exchange => may_delete && !key.name.is_empty() && !key.name.starts_with("amq."),
            Kind::Queue | Kind::Binding | Kind::Policy => may_delete,
            _ => false,
        };
        steps.extend(held.keys().filter(is_unwanted).map(|key| (key, None)));
        plan.steps.extend(steps.into_iter().map(|(key, settings)| copy_step(side, key, settings)));
        is_built
    }

    /// Compares the protected queues of `side` with their copies on `holder`.
    fn check_queues(
        &self,
        side: &SurveyedCluster<'_>,
        holder: &SurveyedCluster<'_>,
        plan: &mut Plan,
    ) {
        let Some(copies) = self.copies.get(side.name()) else { return };
        let checks = self.protection.keys().filter_map(|queue| {
            let is_read_directly = side.survey.consumers.get(queue).is_some_and(|it| it.direct > 0);
            let check = match copies.outage {
                Some(_) => after_outage(queue, side.survey, holder.survey),
                None if is_read_directly && !copies.doubts.contains_key(queue) => {
                    QueueCheck::ReadDirectly
                }
                None => return None,
            };
            Some((queue.clone(), check))
        });
        let checks = BTreeMap::from_iter(checks);
        plan.queue_checks.extend((!checks.is_empty()).then(|| (side.name().clone(), checks)));
    }
}

fn after_outage(queue: &Key, own: &Survey, holder: &Survey) -> QueueCheck {
    let (names, vhost) = (CopyNames::of(&queue.name), copy_vhost(&queue.vhost));
    let parts = Part::COPIES
        .map(|part| holder.counts.get(&Key::new(Kind::Queue, &vhost, &names.queue(part))));
    let copies: Option<u64> = parts.into_iter().map(|count| count.copied().flatten()).sum();
    match (own.counts.get(queue).copied().unwrap_or(Some(0)), copies) {
        (Some(messages), Some(copies)) if messages >= copies => QueueCheck::Whole,
        (Some(0), _) => QueueCheck::Empty,
        _ => QueueCheck::Short,
    }
}

fn copy_user(logins: LinkLogins<'_>) -> (Key, Value) {
    let (hash, algorithm) = (logins(COPY_USER).hash, "rabbit_password_hashing_sha256");
    let user =
        json!({ "password_hash": hash, "hashing_algorithm": algorithm, "tags": "impersonator" });
    (Key::new(Kind::User, "", COPY_USER), user)
}

fn copy_step(side: &SurveyedCluster<'_>, key: &Key, settings: Option<Value>) -> Step {
    let mut step = Step::new(side.name(), key, settings, &side.survey.objects);
    // A copy vhost that lacked a binding would confirm copies and drop them.
    step.is_last = key.kind == Kind::Permission && key.name != side.cluster.spec.username;
    if step.settings.is_none() && matches!(key.kind, Kind::Binding | Kind::TopicPermission) {
        // These have no name to delete them by.
        step.guard = Some(Box::new(Guard {
            expected: side.survey.objects[key].clone(),
            ..Guard::default()
        }));
    }
    let (cluster, detail) = (side.name().clone(), step.to_string());
    Step { finding: Some(Finding { kind: FindingKind::NoCopies, cluster, detail }), ..step }
}
