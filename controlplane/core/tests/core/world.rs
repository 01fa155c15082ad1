//! A control plane in memory, with a clock that the test moves. Every entry, and the state
//! after it, also goes through its stored form and back.

use std::collections::BTreeMap;
use std::time::Duration;

use tandem_core::access::{Role, TokenSpec};
use tandem_core::command::*;
use tandem_core::directions::Heading;
use tandem_core::event::{Event, EventKind};
use tandem_core::fleet::*;
use tandem_core::judge::Judge;
use tandem_core::returns::Returns;
use tandem_core::state::{SiteRole, State};
use tandem_core::time::{Epoch, Timestamp};
use tandem_core::verdict::{BrokerState, Finding, Health, Observation, Observations};

pub(crate) const NODES: [(&str, &str); 4] =
    [("dc1-1", "dc1"), ("dc1-2", "dc1"), ("dc2-1", "dc2"), ("dc2-2", "dc2")];

pub(crate) fn cluster(name: &str, site: &str, brokers: usize) -> ClusterSpec {
    let broker = |i| BrokerSpec {
        name: format!("{name}{i}").into(),
        amqp: format!("amqp://{name}{i}"),
        management: format!("http://{name}{i}"),
    };
    ClusterSpec {
        name: name.into(),
        kind: ClusterKind::Rabbitmq,
        site: site.into(),
        split_brain: SplitBrain::PauseMinority,
        username: "tandem".into(),
        probe_vhost: "/".into(),
        ca_pem: String::new(),
        capacity: Capacity::default(),
        auto_balance: false,
        link_options: String::new(),
        name_servers: Vec::new(),
        broker_cluster: String::new(),
        route_refresh: tandem_core::scaling::DEFAULT_ROUTE_REFRESH,
        brokers: (1..=brokers).map(broker).collect(),
    }
}

pub(crate) fn route(name: &str, weight: u32) -> RouteSpec {
    RouteSpec {
        name: name.into(),
        vhost: "/".into(),
        pairs: [("main".into(), weight)].into(),
        spread: Spread::Message,
        only_topic: None,
    }
}

/// Clusters a and b with three brokers each, as the pair main, with the route orders.
pub(crate) fn fleet() -> FleetSpec {
    let pair = PairSpec {
        name: "main".into(),
        clusters: vec!["a".into(), "b".into()],
        mode: Mode::ActiveActive,
        federation: Federation::Queue,
        failback: Failback::default(),
        drill: Default::default(),
        sync: Sync::Off,
        link_backlog: None,
        topology: Default::default(),
    };
    FleetSpec {
        sites: vec![],
        clusters: vec![cluster("a", "dc1", 3), cluster("b", "dc2", 3)],
        pairs: vec![pair],
        routes: vec![route("orders", 100)],
        passwords: ["a", "b"].map(|name| (name.into(), Sealed(vec![1]))).into(),
    }
}

pub(crate) fn switch(to: Option<&str>, force: bool) -> Command {
    Command::Switch(SwitchOrder {
        pair: "main".into(),
        site: None,
        to: to.map(Into::into),
        force,
        old_side_fenced: false,
    })
}

pub(crate) fn maintenance(cluster: &str, broker: Option<&str>, on: bool, force: bool) -> Command {
    Command::Maintenance(MaintenanceOrder {
        cluster: cluster.into(),
        broker: broker.map(Into::into),
        on,
        force,
    })
}

pub(crate) fn freeze(on: bool) -> Command {
    Command::Freeze(FreezeOrder { pair: None, on })
}

struct Sighting {
    state: BrokerState,
    since: Duration,
    restart: Option<Duration>,
}

pub(crate) struct World {
    pub(crate) state: State,
    pub(crate) events: Vec<Event>,
    /// The nodes whose reports reach the leader.
    pub(crate) reporting: Vec<(&'static str, &'static str)>,
    /// False while there is no leader.
    pub(crate) committing: bool,
    /// Whether the brokers' queues are.
    pub(crate) empty: bool,
    switchovers: tandem_core::gate::Switchovers,
    pub(crate) now: Duration,
    index: u64,
    judge: Judge,
    returns: Returns,
    /// By node and broker. Any other broker confirms.
    sightings: BTreeMap<(String, String), Sighting>,
}

impl World {
    pub(crate) fn empty() -> Self {
        Self::founded_at(tandem_core::upgrade::MACHINE_VERSION)
    }

    pub(crate) fn founded_at(machine_version: u32) -> Self {
        let now = Duration::ZERO;
        let (state, events, returns, sightings) = Default::default();
        let mut world = Self {
            state,
            events,
            reporting: NODES.into(),
            committing: true,
            empty: false,
            switchovers: Default::default(),
            now,
            index: 0,
            judge: Judge::new(now),
            returns,
            sightings,
        };
        let sites =
            [("dc1", SiteRole::Nodes), ("dc2", SiteRole::Nodes), ("dc3", SiteRole::Witness)];
        let founding = Founding {
            epoch: Epoch { number: 1, id: "e".into() },
            sites: sites.map(|(name, role)| (name.into(), role)).into(),
            machine_version,
            tokens: vec![TokenSpec {
                name: "admin".into(),
                role: Role::Admin,
                hash: [0; 32],
                applications: vec![],
            }],
        };
        world.run(Command::Found(founding)).unwrap();
        world
    }

    /// With `fleet` applied and found healthy.
    pub(crate) fn with(fleet: FleetSpec) -> Self {
        let mut world = Self::empty();
        world.apply(fleet).unwrap();
        world.tick();
        world
    }

    pub(crate) fn new() -> Self {
        Self::with(fleet())
    }

    pub(crate) fn proposal(&self, command: Command) -> Proposal {
        let at = Timestamp(1_000_000 + self.now.as_millis() as u64);
        Proposal {
            actor: "ann".into(),
            at,
            note: String::new(),
            ticket: None,
            if_revision: None,
            command,
        }
    }

    pub(crate) fn propose(&mut self, proposal: Proposal) -> Result<Outcome, Refusal> {
        self.index += 1;
        assert_eq!(
            tandem_wire::decode_proposal(&tandem_wire::encode_proposal(&proposal)).unwrap(),
            proposal
        );
        let before = self.state.clone();
        let result = self.state.apply(self.index, proposal);
        match &result {
            Ok(outcome) => self.events.extend(outcome.events.clone()),
            Err(refusal) => assert_eq!(self.state, before, "refused, yet changed: {refusal}"),
        }
        let snapshot = tandem_wire::encode_snapshot(&self.state, Vec::new());
        assert_eq!(
            tandem_wire::decode_snapshot(&snapshot).unwrap().0,
            self.state,
            "a snapshot loses something"
        );
        result
    }

    pub(crate) fn run(&mut self, command: Command) -> Result<Outcome, Refusal> {
        self.propose(self.proposal(command))
    }

    /// As a node does with a caller's command.
    pub(crate) fn admit(&mut self, mut command: Command) -> Result<Outcome, Refusal> {
        self.state.admit(&mut command)?;
        match self.state.is_too_new(&command) {
            true => Err(Refusal::Unsafe("too new".into())),
            false => self.run(command),
        }
    }

    pub(crate) fn apply(&mut self, fleet: FleetSpec) -> Result<Outcome, Refusal> {
        self.apply_with(fleet, ApplyOptions::default())
    }

    pub(crate) fn apply_with(
        &mut self,
        fleet: FleetSpec,
        options: ApplyOptions,
    ) -> Result<Outcome, Refusal> {
        check_fleet(&fleet)?;
        self.run(Command::Apply(fleet, options))
    }

    /// The nodes whose names start with `nodes` see the brokers whose names start with `brokers`
    /// in `state`, from now on.
    pub(crate) fn see_from(&mut self, nodes: &str, brokers: &str, state: BrokerState) {
        let all = self.state.clusters.values().flat_map(|cluster| cluster.brokers());
        for broker in all.map(ToString::to_string).filter(|name| name.starts_with(brokers)) {
            for (node, _) in NODES.iter().filter(|(node, _)| node.starts_with(nodes)) {
                let key = (node.to_string(), broker.clone());
                let before = self.sightings.get(&key);
                let stopped = state == BrokerState::Stopped
                    || before.is_some_and(|before| before.state == BrokerState::Stopped);
                let restart =
                    if stopped { Some(self.now) } else { before.and_then(|before| before.restart) };
                self.sightings.insert(key, Sighting { state, since: self.now, restart });
            }
        }
        self.tick();
    }

    pub(crate) fn see(&mut self, brokers: &str, state: BrokerState) {
        self.see_from("", brokers, state);
    }

    pub(crate) fn observations(&self, node: &str) -> Observations {
        let observe = |broker: &tandem_core::names::BrokerName| {
            let well =
                Sighting { state: BrokerState::Confirming, since: Duration::ZERO, restart: None };
            let seen = self.sightings.get(&(node.to_owned(), broker.to_string())).unwrap_or(&well);
            let config_error = (seen.state == BrokerState::Unknown)
                .then(|| "ACCESS_REFUSED - wrong password".to_owned());
            let detail = if seen.state == BrokerState::Blocked { "memory alarm" } else { "" };
            let finding =
                Finding { state: seen.state, detail: detail.into(), config_error, version: None };
            (
                broker.clone(),
                Observation {
                    finding,
                    lasted: self.now - seen.since,
                    since_restart: seen.restart.map(|at| self.now - at),
                },
            )
        };
        let clusters = self.state.clusters.iter();
        clusters
            .map(|(name, cluster)| (name.clone(), cluster.brokers().map(observe).collect()))
            .collect()
    }

    /// One round of the leader's loop.
    pub(crate) fn tick(&mut self) {
        if !self.committing {
            return;
        }
        for (node, site) in self.reporting.clone() {
            self.judge.hear(node.into(), site.into(), self.observations(node), self.now);
        }
        let rulings = self.judge.verdicts(&self.state, self.now);
        if !rulings.is_empty() {
            self.run(Command::Judge(rulings)).unwrap();
        }
        for due in self.returns.due(&self.state, self.now) {
            self.run(Command::Return(due)).unwrap();
        }
        let empty_at = self.empty.then_some(self.now);
        for due in self.switchovers.due(&self.state, self.now, |_| empty_at) {
            self.run(Command::Open(due)).unwrap();
        }
    }

    pub(crate) fn pass(&mut self, seconds: f64) {
        let end = self.now + Duration::from_secs_f64(seconds);
        self.tick();
        while self.now < end {
            self.now = end.min(self.now + Duration::from_millis(500));
            self.tick();
        }
    }

    pub(crate) fn heading(&self, site: &str) -> &Heading {
        self.state.directions("orders", site).unwrap().legs[0].heading
    }

    /// Where dc1 and dc2 publish, such as "ab". A dash is a pause.
    pub(crate) fn publishing(&self) -> String {
        ["dc1", "dc2"]
            .map(|site| self.heading(site).publish.as_ref().map_or("-", |to| to.cluster.as_str()))
            .concat()
    }

    pub(crate) fn endpoints(&self, site: &str) -> String {
        self.heading(site).publish.as_ref().unwrap().endpoints.join(" ").replace("amqp://", "")
    }

    pub(crate) fn consuming(&self, site: &str) -> String {
        self.heading(site).consume.iter().map(|from| from.cluster.as_str()).collect()
    }

    pub(crate) fn health(&self, cluster: &str, site: &str) -> Health {
        self.state.clusters[cluster].verdict(&site.into()).health
    }

    pub(crate) fn messages(&self, kind: EventKind) -> Vec<&str> {
        self.events
            .iter()
            .filter(|event| event.kind == kind)
            .map(|event| event.message.as_str())
            .collect()
    }
}
