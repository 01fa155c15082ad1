//! One pass over a pair: what it starts from, the steps that it plans, and what it finds.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::declared::{exchange, policy};
use super::links::{LINK, no_links};
use super::pattern::escape;
use super::{
    Demand, ExchangeLinks, Key, Kind, LinkLogins, Mark, OWN_VHOST, Objects, Record, Stage, Survey,
    TRIAL_QUEUE_PREFIX,
};
use crate::apps::Topic;
use crate::fleet::{PairSpec, RouteSpec, Sync};
use crate::limits;
use crate::load::shortfalls;
use crate::moves::Fence;
use crate::names::{ClusterName, PairName, RouteName, SiteName};
use crate::readiness::{Finding, FindingKind, Readiness};
use crate::state::{Cluster, State};
use crate::time::{Revision, Tick};
use crate::upgrade::MACHINE_VERSION;
use crate::verdict::Health;
use crate::words::some;

/// An exchange that Tandem leaves in each vhost. Where it is gone, so may anything else be.
pub(super) const MARK: &str = "tandem.synced";
/// The pattern of the rights that Tandem gives its own user. The comment tells them from the user's.
pub(super) const GRANTED: &str = ".*(?#granted by tandem)";

pub(crate) fn granted_rights() -> Value {
    json!({ "configure": GRANTED, "write": GRANTED, "read": GRANTED })
}

/// All that a pass needs of the state.
#[derive(Clone, Debug)]
pub struct Brief {
    /// The revision that it was taken at, before the clusters were surveyed.
    pub as_of: Revision,
    /// The pair.
    pub pair: PairSpec,
    /// Its clusters.
    pub clusters: Vec<Cluster>,
    /// The vhosts of its routes, and of what it declares.
    pub vhosts: BTreeSet<String>,
    /// What is committed about it.
    pub readiness: Readiness,
    /// What edges have been told of its exchanges.
    pub exchange_links: Arc<ExchangeLinks>,
    /// The name and version of each edge that follows its routes. The state does not hold these, so
    /// the caller fills them in where [`Self::needs_edges`].
    pub edges: Vec<(String, u32)>,
    pub(super) machine_version: u32,
    pub(super) record: Arc<Record>,
    pub(super) topics: Vec<(RouteSpec, Arc<Topic>)>,
    /// Those of the routes that are here to stay, which an earlier move may have left standing.
    fences: Vec<Fence>,
    /// The site of the node that does the surveying.
    site: SiteName,
}

impl State {
    /// The vhosts of each pair.
    pub fn vhosts(&self) -> BTreeMap<PairName, BTreeSet<String>> {
        let vhosts = self.pairs.iter().map(|(name, pair)| {
            let placed = self.apps.index.placed.get(name).into_iter().flat_map(BTreeMap::keys);
            (name.clone(), pair.spec.topology.vhosts().chain(placed).cloned().collect())
        });
        vhosts.collect()
    }

    /// The brief for a node in `site`, with that pair's part of [`Self::vhosts`].
    pub fn brief(
        &self,
        pair: &PairName,
        vhosts: BTreeSet<String>,
        site: SiteName,
    ) -> Option<Brief> {
        let record = self.records.get(pair).cloned().unwrap_or_default();
        let placed = self.apps.index.placed.get(pair).into_iter().flat_map(BTreeMap::values);
        let topics = placed.clone().flat_map(|vhost| &vhost.topics);
        let is_still = |name: &&RouteName| !self.moves.contains_key(*name);
        // The routes that are a whole vhost all have the same fence.
        let still = placed
            .filter_map(|vhost| vhost.whole.iter().find(is_still))
            .chain(topics.clone().filter(is_still));
        let fences = still.filter_map(|name| Fence::of(self.routes.get(name)?)).collect();
        let topics = topics.filter_map(|name| {
            let route = self.routes.get(name)?;
            // The weights are of no use here, and a pair may have many topics.
            let (name, vhost) = (route.spec.name.clone(), route.spec.vhost.clone());
            Some((
                RouteSpec { name, vhost, pairs: BTreeMap::new(), only_topic: None, ..route.spec },
                route.topic.clone()?,
            ))
        });
        let pair = self.pairs.get(pair)?;
        Some(Brief {
            as_of: self.revision,
            pair: pair.spec.clone(),
            clusters: pair
                .spec
                .clusters
                .iter()
                .filter_map(|name| self.clusters.get(name))
                .cloned()
                .collect(),
            vhosts,
            readiness: pair.readiness.clone(),
            exchange_links: Arc::clone(&pair.exchange_links),
            edges: Vec::new(),
            machine_version: self.machine_version,
            record,
            topics: topics.collect(),
            fences,
            site,
        })
    }

    /// Whether what was planned from `brief` may still be carried out in `vhost`.
    pub fn is_current(&self, brief: &Brief, vhost: &str) -> bool {
        let Some(pair) = self.pairs.get(&brief.pair.name) else { return false };
        let is_placed = || {
            let placed = self.apps.index.placed.get(&pair.spec.name);
            placed.is_some_and(|placed| placed.contains_key(vhost))
                || pair.spec.topology.vhosts().any(|declared| declared == vhost)
        };
        pair.spec == brief.pair
            && !pair.readiness.has_news_since(brief.as_of)
            && self
                .clusters_of([&pair.spec.name])
                .map(|it| &it.spec)
                .eq(brief.clusters.iter().map(|it| &it.spec))
            && (!brief.vhosts.contains(vhost) || is_placed())
    }
}

/// A cluster, with what it holds.
pub(super) struct Side<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) survey: &'a Survey,
}

impl<'a> Side<'a> {
    pub(super) fn name(&self) -> &'a ClusterName {
        &self.cluster.spec.name
    }

    pub(super) fn is_marked(&self, vhost: &str) -> bool {
        self.survey.objects.contains_key(&Key::new(Kind::Exchange, vhost, MARK))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Topology,
    Refill,
    Link,
}

/// One write to a broker. Its settings may hold a secret, so it has no `Debug`.
#[derive(Clone)]
pub struct Step {
    /// Where.
    pub cluster: ClusterName,
    /// The object.
    pub key: Key,
    /// What it is to be, or `None` to delete it.
    pub settings: Option<Value>,
    exists: bool,
    purpose: Purpose,
    /// Whether it lets applications in, and so waits until all that they use is there.
    pub(super) is_last: bool,
}

impl Step {
    /// One outside a pass, on a cluster that holds `held`.
    pub(crate) fn new(
        cluster: &ClusterName,
        key: &Key,
        settings: Option<Value>,
        held: &Objects,
    ) -> Self {
        let (cluster, exists) = (cluster.clone(), held.contains_key(key));
        Self {
            cluster,
            key: key.clone(),
            settings,
            exists,
            purpose: Purpose::Topology,
            is_last: false,
        }
    }

    pub(super) fn put(side: &Side<'_>, key: &Key, settings: Value, purpose: Purpose) -> Self {
        let (cluster, exists) = (side.name().clone(), side.survey.objects.contains_key(key));
        Self {
            cluster,
            key: key.clone(),
            settings: Some(settings),
            exists,
            purpose,
            is_last: false,
        }
    }

    pub(super) fn delete(side: &Side<'_>, key: &Key) -> Self {
        Self { settings: None, ..Self::put(side, key, Value::Null, Purpose::Link) }
    }

    /// Steps of one stage may be taken together. Links come after what they link and what guards them, and stop before
    /// their objects go. Things are deleted after what needs them.
    pub fn stage(&self) -> (u8, i8) {
        let kind = self.key.kind;
        match (&self.settings, self.purpose) {
            (None, _) if kind == Kind::Policy => (2, 0),
            (None, _) => (3, -(kind as i8)),
            (Some(settings), Purpose::Link)
                if kind == Kind::Upstream
                    || settings["definition"]["federation-upstream"] == LINK =>
            {
                (1, kind as i8)
            }
            _ if self.is_last => (0, i8::MAX),
            _ => (0, kind as i8),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match (&self.settings, self.exists) {
            (None, _) => "delete",
            (_, true) => "update",
            (_, false) => "create",
        };
        write!(f, "{verb} {}", self.key)
    }
}

/// What a pass is to do, and what it has found.
#[derive(Default)]
pub struct Plan {
    /// The writes, in order of their stages.
    pub steps: Vec<Step>,
    /// The changes to the record. They are committed before any step is taken.
    pub marks: Vec<(Key, Option<Mark>)>,
    /// The clusters that have lost a vhost's mark, or never had it.
    pub wiped: Vec<ClusterName>,
    /// Those that have lost the vhost's objects with it.
    pub unfilled: Vec<ClusterName>,
    /// The clusters that are to be given the name that they show, before any step is taken.
    pub names: Vec<(ClusterName, String)>,
    /// Whether every cluster was surveyed.
    pub complete: bool,
    /// Whether they have links of Tandem's making.
    pub linked: bool,
    /// What edges are to be told of the exchanges, if it is known, before any step is taken.
    pub exchange_links: Option<ExchangeLinks>,
    notes: BTreeMap<(FindingKind, ClusterName), Vec<String>>,
}

impl Plan {
    /// The steps' numbers, by stage and then in lists that may be taken side by side. A vhost's
    /// policies share a list, since a broker that applies two at once loses track of their links.
    pub fn stages(&self) -> Vec<Vec<Vec<usize>>> {
        let numbered: Vec<(usize, &Step)> = self.steps.iter().enumerate().collect();
        let stages = numbered.chunk_by(|(_, one), (_, next)| one.stage() == next.stage());
        let lists = stages.map(|stage| {
            let mut lists = BTreeMap::<_, Vec<usize>>::new();
            for &(i, step) in stage {
                let alone = (step.key.kind != Kind::Policy).then_some(i);
                lists.entry((alone, &step.key.vhost, &step.cluster)).or_default().push(i);
            }
            lists.into_values().collect()
        });
        lists.collect()
    }

    pub(super) fn note(&mut self, kind: FindingKind, cluster: &ClusterName, what: impl ToString) {
        self.notes.entry((kind, cluster.clone())).or_default().push(what.to_string());
    }

    /// The findings, once these steps are left: each with its error, if it was tried.
    pub fn findings<'a>(
        &self,
        left: impl IntoIterator<Item = (&'a Step, Option<&'a str>)>,
    ) -> Vec<Finding> {
        let mut notes = self.notes.clone();
        let mut errors = BTreeMap::new();
        for (step, error) in left {
            let (kind, what) = match step.purpose {
                Purpose::Topology => (FindingKind::Missing, step.key.to_string()),
                Purpose::Refill => (FindingKind::Lost, step.key.to_string()),
                Purpose::Link => (FindingKind::LinkDrift, step.to_string()),
            };
            notes.entry((kind, step.cluster.clone())).or_default().push(what);
            if let Some(error) = error {
                errors.entry((kind, step.cluster.clone())).or_insert(error);
            }
        }
        let findings = notes.into_iter().map(|(about, all)| {
            let error = errors.get(&about).map(|error| format!("; {error}")).unwrap_or_default();
            Finding { kind: about.0, cluster: about.1, detail: some(&all) + &error }
        });
        findings.collect()
    }
}

impl Brief {
    /// Why `cluster` is not to be surveyed, if so. A split one might show either side's view.
    pub fn out_of_reach(&self, cluster: &Cluster) -> Option<String> {
        if self.vhosts.len() > limits::VHOSTS {
            return Some(format!("the pair has over {} vhosts", limits::VHOSTS));
        }
        let mut verdicts = [cluster.headline(), cluster.verdict(&self.site)].into_iter();
        let bad = verdicts
            .find(|verdict| matches!(verdict.health, Health::Down | Health::Partitioned))?;
        Some(format!("it is {}", bad.health))
    }

    pub(super) fn sides<'a>(&'a self, surveys: &'a [Result<Survey, String>]) -> Vec<Side<'a>> {
        let all = self.clusters.iter().zip(surveys);
        all.filter_map(|(cluster, survey)| Some(Side { cluster, survey: survey.as_ref().ok()? }))
            .collect()
    }

    /// Whether every node has this release's machine version. Until then links are left as they are.
    pub fn is_upgraded(&self) -> bool {
        self.machine_version >= MACHINE_VERSION
    }

    /// `findings`, as every node can store them.
    pub fn storable(&self, findings: Vec<Finding>) -> Vec<Finding> {
        findings.into_iter().filter_map(|it| it.for_version(self.machine_version)).collect()
    }

    /// Whether a plan from those surveys depends on [`Self::edges`].
    pub fn needs_edges(&self, surveys: &[Result<Survey, String>]) -> bool {
        let is_blind = surveys.iter().flatten().any(|survey| !survey.has_rates());
        self.pair.is_linked() && (is_blind || !self.exchange_links.is_empty())
    }

    /// Plans a pass from one survey for each cluster. Unless all succeeded, it takes no step.
    pub fn plan(
        &self,
        surveys: &[Result<Survey, String>],
        logins: LinkLogins<'_>,
        demand: &mut Demand,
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
        if !plan.complete {
            return plan;
        }
        self.equalise(&sides, &mut plan);
        if self.is_upgraded() {
            self.link(&sides, logins, (demand, now), &mut plan);
        }
        for side in &sides {
            if self.pair.sync == Sync::Full {
                self.take_charge(side, &mut plan);
                let lifted = Fence::lift(&self.fences, &side.survey.objects).into_iter();
                plan.steps.extend(
                    lifted.map(|(key, rights)| Step::put(side, &key, rights, Purpose::Topology)),
                );
            }
            for other in sides.iter().filter(|other| other.name() != side.name()) {
                self.check_parity(side, other, &mut plan);
                self.check_partial_routing(side, &mut plan);
                for shortfall in shortfalls(&side.cluster.spec, side.survey.load, other.survey.load)
                {
                    // Without the figures, which would change the finding with every pass.
                    plan.note(FindingKind::Room, side.name(), shortfall.what);
                }
            }
        }
        plan.steps.sort_by_key(Step::stage);
        plan
    }

    /// Whether it has lost a vhost's mark, and something that it had there. It takes no look at the
    /// other cluster, which may have died.
    fn is_wiped(&self, side: &Side<'_>) -> bool {
        let unmarked = BTreeSet::from_iter(self.vhosts.iter().filter(|it| !side.is_marked(it)));
        let is_lost = |(key, mark): (&Key, &Mark)| {
            (unmarked.contains(&key.vhost) || key.vhost.is_empty())
                && (mark.stage == Stage::Shared || mark.stage == Stage::Lost(side.name().clone()))
                && !side.survey.objects.contains_key(key)
        };
        self.is_upgraded()
            && self.pair.sync == Sync::Full
            && !unmarked.is_empty()
            && self.record.iter().any(is_lost)
    }

    /// The findings as things stand, before any of the plan's steps is taken.
    pub fn findings_now(&self, plan: &Plan) -> Vec<Finding> {
        if self.pair.sync == Sync::Off {
            return Vec::new();
        }
        let mut findings = plan.findings(plan.steps.iter().map(|step| (step, None)));
        // The leader has tried those steps, and knows what the broker said.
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
        let now = self.readiness.after(plan.complete, findings, self.readiness.links.clone());
        Readiness { unchecked: self.readiness.unchecked.clone(), ..now }.all()
    }

    /// Gives Tandem's own user rights in each vhost where it has none, and leaves the mark.
    fn take_charge(&self, side: &Side<'_>, plan: &mut Plan) {
        let mut provide = |key: Key, settings: Value| {
            if !side.survey.objects.contains_key(&key) {
                plan.steps.push(Step::put(side, &key, settings, Purpose::Topology));
            }
        };
        let own = self.is_upgraded().then_some(OWN_VHOST);
        for vhost in self.vhosts.iter().map(String::as_str).chain(own) {
            provide(
                Key::new(Kind::Permission, vhost, &side.cluster.spec.username),
                granted_rights(),
            );
        }
        if let Some(own) = own {
            provide(Key::new(Kind::Vhost, own, ""), json!({}));
            // The probe's trial queues then pass through the federation plugin, which is what hangs.
            if side.survey.exchange_types.contains("x-federation-upstream") {
                let pattern = format!("^{}", escape(TRIAL_QUEUE_PREFIX));
                provide(
                    Key::new(Kind::Policy, own, "tandem.trial"),
                    policy(&pattern, "queues", 0, no_links()),
                );
            }
        }
        for vhost in &self.vhosts {
            if !side.is_marked(vhost) {
                let (key, settings) =
                    (Key::new(Kind::Exchange, vhost, MARK), exchange("fanout", Map::new()));
                plan.steps.push(Step::put(side, &key, settings, Purpose::Topology));
                // If the last pass failed to make something there, a missing mark is no news.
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
