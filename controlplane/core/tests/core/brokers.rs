//! Two clusters that are just what their surveys say, and the leader's passes over them.

use std::collections::BTreeMap;
use std::time::Duration;

use fancy_regex::Regex;
use serde_json::{Value, json};
use tandem_core::command::Command;
use tandem_core::fleet::{Federation, FleetSpec, PairSpec, Sync};
use tandem_core::readiness::{Pass, PassPart};
use tandem_core::topology::*;

use crate::world::*;

pub(crate) struct Brokers {
    pub(crate) world: World,
    pub(crate) sides: [Survey; 2],
    /// The cluster whose API fails, if any.
    pub(crate) failing: Option<usize>,
    pub(crate) crossing: Crossing,
    /// Whether a policy starts the links that it asks for.
    pub(crate) starts_links: bool,
    pub(crate) edges: Vec<(String, u32)>,
    pub(crate) demand: Demand,
    pub(crate) links: LinkWatch,
    /// The kind of object that cannot be made, if any.
    pub(crate) refused: Option<Kind>,
}

pub(crate) fn synced(change: impl FnOnce(&mut PairSpec)) -> FleetSpec {
    let mut fleet = fleet();
    (fleet.pairs[0].sync, fleet.pairs[0].federation) = (Sync::Full, Federation::None);
    change(&mut fleet.pairs[0]);
    fleet
}

pub(crate) fn blank() -> Survey {
    let exchange_types = ["direct", "fanout", "topic"].map(String::from).into();
    let load = tandem_core::load::Load { messages_per_second: Some(0), ..Default::default() };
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

pub(crate) fn client(name: &str) -> Client {
    Client { vhost: "/".into(), user: "app".into(), name: Some(name.into()), ..Client::default() }
}

/// As a broker does it: the highest that matches wins.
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

impl Brokers {
    pub(crate) fn with(fleet: FleetSpec) -> Self {
        Self::on(World::with(fleet))
    }

    pub(crate) fn on(world: World) -> Self {
        let sides = ["a", "b"].map(|name| Survey { cluster_name: name.into(), ..blank() });
        let (edges, demand, links) = Default::default();
        let (crossing, starts_links) = (Crossing::Seen, true);
        let mut this = Self {
            world,
            sides,
            failing: None,
            crossing,
            starts_links,
            edges,
            demand,
            links,
            refused: None,
        };
        this.pass();
        this
    }

    pub(crate) fn new() -> Self {
        Self::with(synced(|_| {}))
    }

    pub(crate) fn linked(federation: Federation) -> Self {
        Self::with(synced(|pair| pair.federation = federation))
    }

    pub(crate) fn brief(&self) -> Brief {
        let (state, name) = (&self.world.state, "main".into());
        let mut brief = state.brief(&name, state.vhosts()[&name].clone(), "dc1".into()).unwrap();
        brief.edges.clone_from(&self.edges);
        brief
    }

    /// As the leader makes it. Gives the steps that were planned.
    pub(crate) fn pass(&mut self) -> Vec<String> {
        let brief = self.brief();
        self.sides.iter_mut().for_each(|side| apply_policies(side, self.starts_links));
        let surveys = [0, 1].map(|i| match brief.out_of_reach(&brief.clusters[i]) {
            None if self.failing != Some(i) => Ok(self.sides[i].clone()),
            cause => Err(cause.unwrap_or("it fails".into())),
        });
        let logins = |vhost: &str| LinkLogin {
            user: format!("{LINK}.{}", vhost.replace('/', "root")),
            password: "pw".into(),
            hash: "hash".into(),
        };
        let plan = brief.plan(&surveys, &logins, &mut self.demand, self.world.now);
        let commit = |world: &mut World, part| {
            let pass = Command::Pass(Pass { pair: "main".into(), as_of: brief.as_of, part });
            assert!(!world.state.is_too_new(&pass), "{pass:?}");
            world.run(pass).unwrap();
        };
        commit(
            &mut self.world,
            PassPart::Planned {
                marks: plan.marks.clone(),
                wiped: plan.wiped.clone(),
                unfilled: plan.unfilled.clone(),
            },
        );
        plan.exchange_links
            .iter()
            .for_each(|inner| commit(&mut self.world, PassPart::ExchangeLinks(inner.clone())));
        let (taken, left): (Vec<&Step>, Vec<&Step>) = plan
            .steps
            .iter()
            .partition(|it| brief.pair.sync == Sync::Full && Some(it.key.kind) != self.refused);
        taken.into_iter().for_each(|step| self.take(step));
        let canaries = brief.canaries().into_iter().filter(|_| plan.linked);
        let crossings = canaries.map(|canary| (canary, self.crossing)).collect();
        let links = self.links.judge(&brief, &surveys, &crossings, self.world.now);
        let findings = brief.storable(plan.findings(left.into_iter().map(|step| (step, None))));
        let (complete, changes) = (plan.complete, BTreeMap::new());
        commit(&mut self.world, PassPart::Done { complete, findings, links, changes });
        plan.steps.iter().map(|step| format!("{}: {step}", step.cluster)).collect()
    }

    pub(crate) fn take(&mut self, step: &Step) {
        let (side, key) = (&mut self.sides[usize::from(step.cluster.as_str() == "b")], &step.key);
        match step.settings.clone() {
            Some(settings) => {
                assert!(settings["pattern"].as_str().is_none_or(|pattern| pattern.len() <= 1_024));
                side.objects.insert(key.clone(), settings);
            }
            None => {
                side.link_exchanges.remove(key);
                side.link_queues.remove(key);
                side.objects.retain(|other, _| match key.kind {
                    Kind::Vhost => other.vhost != key.vhost,
                    Kind::User => other.name != key.name || other.kind > Kind::Permission,
                    _ => other != key,
                });
            }
        }
    }

    /// Makes passes until one has nothing to do, and gives all their steps.
    pub(crate) fn settle(&mut self) -> Vec<String> {
        let passes: Vec<_> =
            (0..6).map(|_| self.pass()).take_while(|steps| !steps.is_empty()).collect();
        assert!(passes.len() < 6, "it does not settle: {passes:#?}");
        passes.concat()
    }

    pub(crate) fn settle_after(&mut self, seconds: u64) -> Vec<String> {
        self.world.now += Duration::from_secs(seconds);
        self.settle()
    }

    pub(crate) fn add(&mut self, side: usize, key: Key, settings: Value) {
        self.sides[side].objects.insert(key, settings);
    }

    /// Makes a queue of that type on a, with more `arguments`.
    pub(crate) fn declare(&mut self, name: &str, kind: &str, mut arguments: Value) {
        arguments["x-queue-type"] = kind.into();
        self.add(0, queue(name), json!({ "durable": true, "arguments": arguments }));
    }

    /// Binds a queue or an exchange to an exchange of that type, which it makes, on a.
    pub(crate) fn bind(&mut self, (source, kind): (&str, &str), to: &Key, key: &str) {
        let binding = json!({ "source": source, "destination": to.name, "destination_type": to.kind.word(), "routing_key": key });
        self.add(0, exchange(source), json!({ "type": kind }));
        self.add(0, Key::of_binding("/", &binding), binding);
    }

    /// A queue and its binding, made on a and seen on both.
    pub(crate) fn shared_queue(&mut self) {
        let binding =
            json!({ "source": "amq.topic", "destination": "q", "destination_type": "queue" });
        self.add(0, queue("q"), json!({ "durable": true }));
        self.add(0, Key::of_binding("/", &binding), binding);
        assert_eq!(self.pass().len(), 2);
        assert_eq!(self.pass(), [""; 0]);
    }

    pub(crate) fn delete_queue(&mut self, side: usize) {
        self.sides[side].objects.retain(|key, _| *key != queue("q") && key.kind != Kind::Binding);
    }

    /// The settings that a policy gives `key`.
    pub(crate) fn effective(&self, side: usize, key: &Key) -> Value {
        let survey = &self.sides[side];
        let policy = survey
            .policies
            .get(key)
            .map(|name| &survey.objects[&Key::new(Kind::Policy, "/", name)]);
        policy.map(|policy| policy["definition"].clone()).unwrap_or_default()
    }

    /// The names of the user's queues and exchanges that have a link, on each cluster.
    pub(crate) fn links(&self) -> [String; 2] {
        self.sides.each_ref().map(|side| {
            let links = side.links.iter().filter(|link| link.object.vhost == "/");
            links.map(|link| link.object.name.as_str()).collect::<Vec<_>>().join(" ")
        })
    }

    pub(crate) fn obstacles(&self) -> String {
        self.world.state.obstacles(&self.world.state.pairs["main"]).join("; ")
    }

    /// Every finding of the last pass, advice too.
    pub(crate) fn findings(&self) -> String {
        let all = self.world.state.pairs["main"].readiness.all();
        all.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ")
    }
}
