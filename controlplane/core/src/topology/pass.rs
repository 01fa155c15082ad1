//! Plans one pass over a pair, by running each planner and check in turn. Start reading here.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::direct_clients::DirectClientHistory;
use super::fence::Fence;
use super::input::{PassInput, SurveyedCluster};
use super::links::LinkLogins;
use super::plan::Plan;
use super::step::{Purpose, Step};
use super::survey::Survey;
use crate::base::Tick;
use crate::fleet::{Finding, FindingKind, Readiness, SyncEntry, SyncStage};
use crate::health::shortfalls;
use crate::objects::{
    Key, Kind, MARKER_EXCHANGE, OWN_VHOST, TRIAL_QUEUE_PREFIX, escape, exchange, granted_rights,
    no_links, policy,
};
use crate::spec::Sync;

impl PassInput {
    /// Converts `findings` to kinds that every node can store.
    pub fn storable(&self, findings: Vec<Finding>) -> Vec<Finding> {
        findings.into_iter().filter_map(|it| it.for_version(self.machine_version)).collect()
    }

    /// Plans a pass from one survey for each cluster. If any survey failed, the plan has no steps.
    pub fn plan(
        &self,
        surveys: &[Result<Survey, String>],
        logins: LinkLogins<'_>,
        direct_clients: &mut DirectClientHistory,
        now: Tick,
    ) -> Plan {
        let sides = self.sides(surveys);
        let mut plan = Plan { complete: sides.len() == self.clusters.len(), ..Plan::default() };
        for (cluster, survey) in self.clusters.iter().zip(surveys) {
            if let Err(cause) = survey {
                plan.note(FindingKind::Unreadable, &cluster.spec.name, cause);
            }
        }
        sides.iter().for_each(|side| self.check_backlog(side, &mut plan));
        let unfilled = sides.iter().filter(|side| self.is_wiped(side));
        plan.unfilled.extend(unfilled.map(|side| side.name().clone()));
        plan.unfilled.retain(|name| !self.readiness.unfilled.contains(name));
        self.plan_protection(&sides, logins, &mut plan);
        if !plan.complete {
            return plan;
        }
        self.plan_sync(&sides, &mut plan);
        if self.is_upgraded() {
            self.plan_links(&sides, logins, (direct_clients, now), &mut plan);
        }
        for side in &sides {
            if self.pair.sync == Sync::Full {
                self.plan_own_objects(side, &mut plan);
                self.plan_quorum_queues(side, &sides, &mut plan);
                let mut lifted = Fence::lift(&self.fences, &side.survey.objects);
                // An edit of the same permission goes first, or lifting the fence would undo it.
                for step in plan.steps.iter().filter(|step| step.cluster == *side.name()) {
                    lifted.remove(&step.key);
                }
                plan.steps.extend(
                    lifted
                        .into_iter()
                        .map(|(key, rights)| Step::put(side, &key, rights, Purpose::Topology)),
                );
            }
            for other in sides.iter().filter(|other| other.name() != side.name()) {
                self.check_standby(side, other, &mut plan);
                self.check_partial_routing(side, &mut plan);
                for shortfall in shortfalls(&side.cluster.spec, side.survey.load, other.survey.load)
                {
                    // Leave out the numbers, which would change the finding with every pass.
                    plan.note(FindingKind::Room, side.name(), shortfall.resource);
                }
            }
        }
        plan.steps.sort_by_key(Step::stage);
        plan
    }

    /// Whether the cluster has lost a vhost's marker exchange, and an object that it had there. This
    /// does not look at the other cluster, which may be dead.
    fn is_wiped(&self, side: &SurveyedCluster<'_>) -> bool {
        let unmarked = BTreeSet::from_iter(self.vhosts.iter().filter(|it| !side.has_marker(it)));
        let is_lost = |(key, entry): (&Key, &SyncEntry)| {
            (unmarked.contains(&key.vhost) || key.vhost.is_empty())
                && (entry.stage == SyncStage::Shared
                    || entry.stage == SyncStage::Lost(side.name().clone()))
                && !side.survey.objects.contains_key(key)
                && key.kind != Kind::Parameter
        };
        self.is_upgraded()
            && self.pair.sync == Sync::Full
            && !unmarked.is_empty()
            && self.record.iter().any(is_lost)
    }

    /// Returns the findings as they are now, before any of the plan's steps is taken.
    pub fn findings_now(&self, plan: &Plan) -> Vec<Finding> {
        if self.pair.sync == Sync::Off {
            return Vec::new();
        }
        let mut findings = plan.findings(plan.steps.iter().map(|step| (step, None)));
        // If the leader has tried the same steps, use its finding, which includes the broker's error.
        for finding in &mut findings {
            let mut tried = self
                .readiness
                .findings
                .iter()
                .filter(|tried| tried.kind == finding.kind && tried.cluster == finding.cluster);
            if let Some(tried) = tried.find(|tried| tried.detail.starts_with(&finding.detail)) {
                finding.detail.clone_from(&tried.detail);
            }
        }
        let now = self.readiness.after_pass(plan.complete, findings, self.readiness.links.clone());
        Readiness { unchecked: self.readiness.unchecked.clone(), ..now }.all_findings()
    }

    /// Plans what Tandem itself needs on a cluster: permissions in each vhost where it has none, its
    /// own vhost, and the marker exchanges.
    fn plan_own_objects(&self, side: &SurveyedCluster<'_>, plan: &mut Plan) {
        let mut provide = |key: Key, settings: Value| {
            if !side.survey.objects.contains_key(&key) {
                plan.steps.push(Step::put(side, &key, settings, Purpose::Topology));
            }
        };
        let own = self.is_upgraded().then_some(OWN_VHOST);
        let user = &side.cluster.spec.username;
        if side.survey.keeps_user(user) {
            for vhost in self.vhosts.iter().map(String::as_str).chain(own) {
                provide(Key::new(Kind::Permission, vhost, user), granted_rights());
            }
        }
        if let Some(own) = own {
            provide(Key::new(Kind::Vhost, own, ""), json!({}));
            // This policy sends the probe's trial queues through the federation plugin, which is the
            // part that can hang.
            if side.survey.exchange_types.contains("x-federation-upstream") {
                let pattern = format!("^{}", escape(TRIAL_QUEUE_PREFIX));
                provide(
                    Key::new(Kind::Policy, own, "tandem.trial"),
                    policy(&pattern, "queues", 0, no_links()),
                );
            }
        }
        for vhost in &self.vhosts {
            if !side.has_marker(vhost) {
                let (key, settings) = (
                    Key::new(Kind::Exchange, vhost, MARKER_EXCHANGE),
                    exchange("fanout", Map::new()),
                );
                plan.steps.push(Step::put(side, &key, settings, Purpose::Topology));
                // If the last pass failed to create something there, a missing marker does not show a
                // new wipe.
                let mut findings = self.readiness.findings.iter();
                let is_known = findings.any(|finding| {
                    finding.kind == FindingKind::Missing && finding.cluster == *side.name()
                });
                if !is_known && !plan.wiped.contains(side.name()) {
                    plan.wiped.push(side.name().clone());
                }
            }
        }
    }
}
