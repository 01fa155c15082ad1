//! A fake pair of RabbitMQ clusters, and the leader's passes over it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fancy_regex::Regex;
use serde_json::{Value, json};
use tandem_core::base::Word;
use tandem_core::fleet::{Pass, PassPart};
use tandem_core::objects::{Key, Kind, LINK};
use tandem_core::spec::{Federation, FleetSpec, PairSpec, Sync};
use tandem_core::state::Command;
use tandem_core::topology::{
    CanaryStatus, ClientConnection, DirectClientHistory, LinkLogin, LinkMonitor, LinkStatus,
    PassInput, QueueCondition, Step, Survey,
};

use crate::harness::*;

/// Clusters "a" and "b" of the pair "main". Each is a [`Survey`] that a test edits, and that the steps
/// of [`Self::run_pass`] are applied to.
pub(crate) struct FakeBrokers {
    pub(crate) harness: Harness,
    pub(crate) sides: [Survey; 2],
    /// The cluster whose API fails, if any.
    pub(crate) failing: Option<usize>,
    /// The status that every canary reports.
    pub(crate) canary_status: CanaryStatus,
    /// Whether a policy starts the links that it asks for.
    pub(crate) starts_links: bool,
    pub(crate) edges: Vec<(String, u32)>,
    pub(crate) direct_clients: DirectClientHistory,
    pub(crate) links: LinkMonitor,
    /// The kind of object that the brokers refuse to write, if any.
    pub(crate) refused: Option<Kind>,
    /// The queues that hold messages, each with its cluster.
    pub(crate) busy: BTreeSet<(usize, Key)>,
    /// Whether the leader stops in the next pass, before it has bound a remade queue or recorded its steps.
    pub(crate) stops_after_steps: bool,
}

/// Returns a fleet whose pair has full sync and no federation, with `change` applied to the pair.
pub(crate) fn synced_fleet(change: impl FnOnce(&mut PairSpec)) -> FleetSpec {
    let mut fleet = fleet();
    (fleet.pairs[0].sync, fleet.pairs[0].federation) = (Sync::Full, Federation::None);
    change(&mut fleet.pairs[0]);
    fleet
}

/// Returns the survey of an empty RabbitMQ 3.10 cluster.
pub(crate) fn empty_survey() -> Survey {
    let exchange_types = ["direct", "fanout", "topic"].map(String::from).into();
    let load = tandem_core::health::Load { messages_per_second: Some(0), ..Default::default() };
    Survey { version: (3, 10), has_statistics: true, exchange_types, load, ..Survey::default() }
}

pub(crate) fn queue(name: &str) -> Key {
    Key::new(Kind::Queue, "/", name)
}

pub(crate) fn exchange(name: &str) -> Key {
    Key::new(Kind::Exchange, "/", name)
}

pub(crate) fn policy(name: &str, priority: i64, definition: Value) -> (Key, Value) {
    let settings = json!({ "pattern": "^q", "apply-to": "all", "priority": priority, "definition": definition });
    (Key::new(Kind::Policy, "/", name), settings)
}

pub(crate) fn client(name: &str) -> ClientConnection {
    ClientConnection {
        vhost: "/".into(),
        user: "app".into(),
        name: Some(name.into()),
        ..ClientConnection::default()
    }
}

/// Applies policies as a broker does: the matching policy with the highest priority wins.
fn apply_policies(survey: &mut Survey, starts_links: bool) {
    let policies: Vec<_> = survey
        .all(Kind::Policy)
        .map(|(key, it)| {
            (key.clone(), it.clone(), Regex::new(it["pattern"].as_str().unwrap()).unwrap())
        })
        .collect();
    survey.policies.clear();
    survey.links.retain(|link| !starts_links || link.error.is_some());
    for object in
        survey.objects.keys().filter(|key| [Kind::Queue, Kind::Exchange].contains(&key.kind))
    {
        let matching = policies.iter().filter(|(key, policy, pattern)| {
            let applies = ["all".to_owned(), format!("{}s", object.kind)]
                .map(Value::from)
                .contains(&policy["apply-to"]);
            key.vhost == object.vhost && applies && pattern.is_match(&object.name).unwrap()
        });
        let Some((key, policy, _)) = matching.max_by_key(|(_, it, _)| it["priority"].as_i64())
        else {
            continue;
        };
        survey.policies.insert(object.clone(), key.name.clone());
        if starts_links && policy["definition"]["federation-upstream"] == LINK {
            survey.links.push(LinkStatus {
                object: object.clone(),
                node: "rabbit@a".into(),
                id: object.name.clone(),
                upstream: LINK.into(),
                is_running: true,
                error: None,
            });
        }
    }
}

impl FakeBrokers {
    pub(crate) fn with(fleet: FleetSpec) -> Self {
        Self::on(Harness::with(fleet))
    }

    pub(crate) fn on(harness: Harness) -> Self {
        let sides = ["a", "b"].map(|name| Survey { cluster_name: name.into(), ..empty_survey() });
        let (edges, direct_clients, links) = Default::default();
        let (canary_status, starts_links) = (CanaryStatus::Arriving, true);
        let mut this = Self {
            harness,
            sides,
            failing: None,
            canary_status,
            starts_links,
            edges,
            direct_clients,
            links,
            refused: None,
            busy: BTreeSet::new(),
            stops_after_steps: false,
        };
        this.run_pass();
        this
    }

    pub(crate) fn new() -> Self {
        Self::with(synced_fleet(|_| {}))
    }

    pub(crate) fn linked(federation: Federation) -> Self {
        Self::with(synced_fleet(|pair| pair.federation = federation))
    }

    pub(crate) fn pass_input(&self) -> PassInput {
        let (state, name) = (&self.harness.state, "main".into());
        let mut input = tandem_core::topology::PassInput::new(
            state,
            &name,
            state.fleet().vhosts()[&name].clone(),
            "dc1".into(),
        )
        .unwrap();
        input.edges.clone_from(&self.edges);
        input
    }

    /// Runs one pass as the leader does, and returns the steps that it planned.
    pub(crate) fn run_pass(&mut self) -> Vec<String> {
        let input = self.pass_input();
        self.sides.iter_mut().for_each(|side| apply_policies(side, self.starts_links));
        let surveys = [0, 1].map(|i| match input.reason_to_skip(&input.clusters[i]) {
            None if self.failing != Some(i) => Ok(self.sides[i].clone()),
            cause => Err(cause.unwrap_or("it fails".into())),
        });
        let logins = |vhost: &str| LinkLogin {
            user: format!("{LINK}.{}", vhost.replace('/', "root")),
            password: "pw".into(),
            hash: "hash".into(),
        };
        let mut plan = input.plan(&surveys, &logins, &mut self.direct_clients, self.harness.now);
        let commit = |harness: &mut Harness, part| {
            let pass = Command::Pass(Pass { pair: "main".into(), as_of: input.as_of, part });
            assert!(!harness.state.is_too_new(&pass), "{pass:?}");
            harness.run(pass).unwrap();
        };
        plan.take_first_parts(&input).into_iter().for_each(|part| commit(&mut self.harness, part));
        let (applied, skipped): (Vec<&Step>, Vec<&Step>) =
            plan.steps.iter().chain(&plan.stamps).partition(|it| {
                let is_taken = (input.pair.sync == Sync::Full || it.is_ordered) && self.accepts(it);
                is_taken.then(|| self.apply_step(it)).is_some()
            });
        if !std::mem::take(&mut self.stops_after_steps) {
            if plan.protection != *input.protection {
                commit(&mut self.harness, PassPart::Protection(plan.protection.clone()));
            }
            let all =
                applied.iter().map(|it| (*it, true)).chain(skipped.iter().map(|it| (*it, false)));
            commit(&mut self.harness, PassPart::recording(plan.record_changes_after(all)));
        }
        let canaries = input.canaries().into_iter().filter(|_| plan.linked);
        let statuses = canaries.map(|canary| (canary, self.canary_status)).collect();
        let links = self.links.judge(&input, &surveys, &statuses, self.harness.now);
        let findings = input.storable(plan.findings(skipped.into_iter().map(|step| (step, None))));
        let (complete, changes) = (plan.complete, BTreeMap::new());
        commit(&mut self.harness, PassPart::Done { complete, findings, links, changes });
        plan.steps.iter().map(|step| format!("{}: {step}", step.cluster)).collect()
    }

    fn accepts(&self, step: &Step) -> bool {
        let is_busy =
            self.busy.contains(&(usize::from(step.cluster.as_str() == "b"), step.key.clone()));
        Some(step.key.kind) != self.refused
            && step.guard.as_ref().is_none_or(|it| !is_busy || it.queue == QueueCondition::Any)
    }

    /// Deletes an object as a broker does, with all that depends on it.
    pub(crate) fn delete(&mut self, side: usize, key: &Key) {
        self.busy.remove(&(side, key.clone()));
        self.sides[side].objects.retain(|other, it| match key.kind {
            Kind::Vhost => other.vhost != key.vhost,
            Kind::User => other.name != key.name || other.kind > Kind::Permission,
            Kind::Queue if other.kind == Kind::Binding => it["destination"] != key.name.as_str(),
            Kind::Exchange if other.kind == Kind::Binding => it["source"] != key.name.as_str(),
            _ => other != key,
        });
    }

    /// Runs `tandem sync --from`, and returns the differences.
    pub(crate) fn order_sync(&mut self, from: &str, names: &[&str], discards: bool) -> Vec<String> {
        let (input, names) =
            (self.pass_input(), Vec::from_iter(names.iter().map(|it| it.to_string())));
        let order = input.sync_order(&self.sides.clone().map(Ok), &from.into(), &names).unwrap();
        let pass = input.order(order.differences.iter().map(|it| (it, discards)));
        self.harness.run(Command::Pass(pass)).unwrap();
        order
            .differences
            .iter()
            .map(|it| format!("{} {}", it.step.verb(), it.description))
            .collect()
    }

    /// Carries out a step on its cluster.
    pub(crate) fn apply_step(&mut self, step: &Step) {
        let (i, key) = (usize::from(step.cluster.as_str() == "b"), &step.key);
        if step.remakes() || step.settings.is_none() {
            self.delete(i, key);
            self.sides[i].link_exchanges.remove(key);
            self.sides[i].link_queues.remove(key);
        }
        if let Some(mut settings) = step.settings.clone() {
            // A survey gives every queue its type.
            if key.kind == Kind::Queue
                && let Some(Value::Object(arguments)) = settings.get_mut("arguments")
            {
                arguments.entry("x-queue-type").or_insert("classic".into());
            }
            assert!(settings["pattern"].as_str().is_none_or(|pattern| pattern.len() <= 1_024));
            self.add(i, key.clone(), settings);
        }
        let bindings = step.guard.iter().flat_map(|guard| guard.bindings.clone());
        self.sides[i].objects.extend(bindings.filter(|_| !self.stops_after_steps));
    }

    /// Runs passes until one has nothing to do, and returns all their steps.
    pub(crate) fn converge(&mut self) -> Vec<String> {
        let passes: Vec<_> =
            (0..6).map(|_| self.run_pass()).take_while(|steps| !steps.is_empty()).collect();
        assert!(passes.len() < 6, "the passes do not converge: {passes:#?}");
        passes.concat()
    }

    pub(crate) fn converge_after(&mut self, seconds: u64) -> Vec<String> {
        self.harness.now += Duration::from_secs(seconds);
        self.converge()
    }

    pub(crate) fn add(&mut self, side: usize, key: Key, settings: Value) {
        self.sides[side].objects.insert(key, settings);
    }

    /// Creates a queue of type `kind` on cluster a, with further `arguments`.
    pub(crate) fn declare(&mut self, name: &str, kind: &str, mut arguments: Value) {
        arguments["x-queue-type"] = kind.into();
        self.add(0, queue(name), json!({ "durable": true, "arguments": arguments }));
    }

    /// Creates the exchange `source` of type `kind` on cluster a, and binds the queue or exchange `to`
    /// to it.
    pub(crate) fn bind(&mut self, (source, kind): (&str, &str), to: &Key, key: &str) {
        let binding = json!({ "source": source, "destination": to.name, "destination_type": to.kind.word(), "routing_key": key });
        self.add(0, exchange(source), json!({ "type": kind }));
        self.add(0, Key::of_binding("/", &binding), binding);
    }

    /// Creates the queue "q" and a binding on cluster a, and runs passes until both clusters have them.
    pub(crate) fn create_shared_queue(&mut self) {
        let binding =
            json!({ "source": "amq.topic", "destination": "q", "destination_type": "queue" });
        self.add(0, queue("q"), json!({ "durable": true }));
        self.add(0, Key::of_binding("/", &binding), binding);
        assert_eq!(self.run_pass().len(), 2);
        assert_eq!(self.run_pass(), [""; 0]);
    }

    pub(crate) fn delete_queue(&mut self, side: usize) {
        self.sides[side].objects.retain(|key, _| *key != queue("q") && key.kind != Kind::Binding);
    }

    /// Returns the definition of the policy that applies to `key`.
    pub(crate) fn effective_policy(&self, side: usize, key: &Key) -> Value {
        let survey = &self.sides[side];
        let policy = survey
            .policies
            .get(key)
            .map(|name| &survey.objects[&Key::new(Kind::Policy, "/", name)]);
        policy.map(|policy| policy["definition"].clone()).unwrap_or_default()
    }

    /// Returns the names of the user's queues and exchanges that have a link, on each cluster.
    pub(crate) fn links(&self) -> [String; 2] {
        self.sides.each_ref().map(|side| {
            let links = side.links.iter().filter(|link| link.object.vhost == "/");
            links.map(|link| link.object.name.as_str()).collect::<Vec<_>>().join(" ")
        })
    }

    /// Returns the reasons why the pair is not ready.
    pub(crate) fn obstacles(&self) -> String {
        self.harness.state.obstacles(&self.harness.state.fleet().pairs()["main"]).join("; ")
    }

    /// Returns every finding of the last pass, including advice.
    pub(crate) fn findings(&self) -> String {
        let all = self.harness.state.fleet().pairs()["main"].readiness.all_findings();
        all.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ")
    }
}
