//! An in-memory control plane with a clock that the test advances.
//!
//! Every log entry, and the state after it, is also encoded and decoded to check that nothing is lost.

use std::collections::BTreeMap;
use std::time::Duration;

use tandem_core::base::{Epoch, Refusal, Timestamp};
use tandem_core::failover::{FreezeCommand, PairDirections, SwitchCommand};
use tandem_core::fleet::{MaintenanceCommand, SiteRole};
use tandem_core::health::{BrokerState, BrokerStatus, Health, Observation, Observations};
use tandem_core::history::{Event, EventKind};
use tandem_core::planning::{Judge, ReturnTimers};
use tandem_core::spec::{
    ApplyOptions, BrokerSpec, Capacity, ClusterKind, ClusterSpec, Failback, Federation, FleetSpec,
    Mode, PairSpec, RouteSpec, Sealed, SplitBrain, Spread, Sync, check_fleet,
};
use tandem_core::state::{Bootstrap, Command, Outcome, Proposal, State};
use tandem_core::tokens::{Role, TokenSpec};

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
        route_refresh: tandem_core::spec::DEFAULT_ROUTE_REFRESH,
        tls: Default::default(),
        makes_quorum_queues: false,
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

/// Returns a fleet with the pair "main" and the route "orders". The pair's clusters are "a" in dc1 and
/// "b" in dc2, with three brokers each.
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
        ordered_topics: Vec::new(),
        protect: Vec::new(),
        recover_after: Default::default(),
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
    Command::Switch(SwitchCommand {
        pair: "main".into(),
        site: None,
        to: to.map(Into::into),
        force,
        old_side_fenced: false,
    })
}

pub(crate) fn maintenance(cluster: &str, broker: Option<&str>, on: bool, force: bool) -> Command {
    Command::Maintenance(MaintenanceCommand {
        cluster: cluster.into(),
        broker: broker.map(Into::into),
        on,
        force,
    })
}

pub(crate) fn freeze(on: bool) -> Command {
    Command::Freeze(FreezeCommand { pair: None, frozen: on })
}

/// The state in which one node sees one broker.
struct ObservedState {
    state: BrokerState,
    since: Duration,
    restart: Option<Duration>,
}

/// The state machine and the leader's timers, with observations that the test chooses.
pub(crate) struct Harness {
    pub(crate) state: State,
    pub(crate) events: Vec<Event>,
    /// The nodes whose reports reach the leader.
    pub(crate) reporting_nodes: Vec<(&'static str, &'static str)>,
    /// Without a leader, [`Self::tick`] commits nothing.
    pub(crate) has_leader: bool,
    /// Whether the brokers report that their queues are empty.
    pub(crate) queues_are_empty: bool,
    switchovers: tandem_core::planning::SwitchoverTimers,
    pub(crate) now: Duration,
    index: u64,
    judge: Judge,
    returns: ReturnTimers,
    /// Keyed by node and broker. A broker without an entry is seen as confirming.
    observed: BTreeMap<(String, String), ObservedState>,
}

impl Harness {
    pub(crate) fn without_fleet() -> Self {
        Self::bootstrapped_at(tandem_core::fleet::MACHINE_VERSION)
    }

    pub(crate) fn bootstrapped_at(machine_version: u32) -> Self {
        let now = Duration::ZERO;
        let (state, events, returns, observed) = Default::default();
        let mut harness = Self {
            state,
            events,
            reporting_nodes: NODES.into(),
            has_leader: true,
            queues_are_empty: false,
            switchovers: Default::default(),
            now,
            index: 0,
            judge: Judge::new(now),
            returns,
            observed,
        };
        let sites =
            [("dc1", SiteRole::Nodes), ("dc2", SiteRole::Nodes), ("dc3", SiteRole::Witness)];
        let bootstrap = Bootstrap {
            epoch: Epoch { number: 1, id: "e".into() },
            sites: sites.map(|(name, role)| (name.into(), role)).into(),
            machine_version,
            tokens: vec![TokenSpec {
                lifetime: None,
                is_session: false,
                name: "admin".into(),
                role: Role::Admin,
                hash: [0; 32],
                applications: vec![],
            }],
        };
        harness.run(Command::Bootstrap(bootstrap)).unwrap();
        harness
    }

    /// Returns a control plane that has applied `fleet` and has judged its clusters.
    pub(crate) fn with(fleet: FleetSpec) -> Self {
        let mut harness = Self::without_fleet();
        harness.apply(fleet).unwrap();
        harness.tick();
        harness
    }

    pub(crate) fn new() -> Self {
        Self::with(fleet())
    }

    /// The wall clock, as proposals give it.
    pub(crate) fn timestamp(&self) -> Timestamp {
        self.proposal(Command::RecordEvents(Vec::new())).at
    }

    pub(crate) fn proposal(&self, command: Command) -> Proposal {
        let at = Timestamp(1_000_000 + self.now.as_millis() as u64);
        Proposal {
            actor: "ann".into(),
            at,
            note: String::new(),
            request_id: None,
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
        self.state.check_invariants();
        match &result {
            Ok(outcome) => self.events.extend(outcome.events.clone()),
            Err(refusal) => assert_eq!(self.state, before, "refused, yet changed: {refusal}"),
        }
        let snapshot = tandem_wire::encode_snapshot(&self.state, Vec::new());
        assert_eq!(
            tandem_wire::decode_snapshot(snapshot.into()).unwrap().0,
            self.state,
            "a snapshot loses something"
        );
        result
    }

    pub(crate) fn run(&mut self, command: Command) -> Result<Outcome, Refusal> {
        self.propose(self.proposal(command))
    }

    /// Runs the admission checks and then the command, as a node does for an API call.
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

    /// From now on, some nodes observe some brokers in `state`. Both `nodes` and `brokers` are prefixes
    /// of names.
    pub(crate) fn observe_from(&mut self, nodes: &str, brokers: &str, state: BrokerState) {
        let all = self.state.fleet().clusters().values().flat_map(|cluster| cluster.brokers());
        for broker in all.map(ToString::to_string).filter(|name| name.starts_with(brokers)) {
            for (node, _) in NODES.iter().filter(|(node, _)| node.starts_with(nodes)) {
                let key = (node.to_string(), broker.clone());
                let before = self.observed.get(&key);
                let is_restarting = state == BrokerState::Stopped
                    || before.is_some_and(|before| before.state == BrokerState::Stopped);
                let restart = if is_restarting {
                    Some(self.now)
                } else {
                    before.and_then(|before| before.restart)
                };
                self.observed.insert(key, ObservedState { state, since: self.now, restart });
            }
        }
        self.tick();
    }

    /// From now on, every node observes the brokers whose names start with `brokers` in `state`.
    pub(crate) fn observe(&mut self, brokers: &str, state: BrokerState) {
        self.observe_from("", brokers, state);
    }

    pub(crate) fn observations(&self, node: &str) -> Observations {
        let observation_of = |broker: &tandem_core::base::BrokerName| {
            let healthy = ObservedState {
                state: BrokerState::Confirming,
                since: Duration::ZERO,
                restart: None,
            };
            let seen =
                self.observed.get(&(node.to_owned(), broker.to_string())).unwrap_or(&healthy);
            let config_error = (seen.state == BrokerState::Unknown)
                .then(|| "ACCESS_REFUSED - wrong password".to_owned());
            let detail = if seen.state == BrokerState::Blocked { "memory alarm" } else { "" };
            let finding = BrokerStatus {
                state: seen.state,
                detail: detail.into(),
                config_error,
                version: None,
            };
            (
                broker.clone(),
                Observation {
                    status: finding,
                    lasted: self.now - seen.since,
                    since_restart: seen.restart.map(|at| self.now - at),
                },
            )
        };
        let clusters = self.state.fleet().clusters().iter();
        clusters
            .map(|(name, cluster)| (name.clone(), cluster.brokers().map(observation_of).collect()))
            .collect()
    }

    /// Runs one round of the leader's failover loop.
    pub(crate) fn tick(&mut self) {
        if !self.has_leader {
            return;
        }
        for (node, site) in self.reporting_nodes.clone() {
            self.judge.record_report(node.into(), site.into(), self.observations(node), self.now);
        }
        let verdicts = self.judge.verdicts(&self.state, self.now);
        if !verdicts.is_empty() {
            self.run(Command::RecordVerdicts(verdicts)).unwrap();
        }
        for due in self.returns.due(&self.state, self.now) {
            self.run(Command::Return(due)).unwrap();
        }
        let empty_at = self.queues_are_empty.then_some(self.now);
        for due in self.switchovers.due(&self.state, self.now, |_| empty_at) {
            self.run(Command::EndSwitchover(due)).unwrap();
        }
    }

    /// Advances the clock by `seconds`, with a tick every half second.
    pub(crate) fn run_for(&mut self, seconds: f64) {
        let end = self.now + Duration::from_secs_f64(seconds);
        self.tick();
        while self.now < end {
            self.now = end.min(self.now + Duration::from_millis(500));
            self.tick();
        }
    }

    /// Returns the directions of the route "orders" for `site`, on the route's first pair.
    pub(crate) fn pair_directions(&self, site: &str) -> &PairDirections {
        self.state.directions("orders", site).unwrap().pairs[0].directions
    }

    /// Returns the clusters that dc1 and dc2 publish to, such as "ab". A dash means that a site is paused.
    pub(crate) fn publishing(&self) -> String {
        ["dc1", "dc2"]
            .map(|site| {
                self.pair_directions(site).publish.as_ref().map_or("-", |to| to.cluster.as_str())
            })
            .concat()
    }

    /// Returns the brokers that `site` publishes to, such as "a1 a2".
    pub(crate) fn endpoints(&self, site: &str) -> String {
        self.pair_directions(site)
            .publish
            .as_ref()
            .unwrap()
            .endpoints
            .join(" ")
            .replace("amqp://", "")
    }

    /// Returns the clusters that `site` consumes from, in order, such as "ab".
    pub(crate) fn consuming(&self, site: &str) -> String {
        self.pair_directions(site).consume.iter().map(|from| from.cluster.as_str()).collect()
    }

    pub(crate) fn health(&self, cluster: &str, site: &str) -> Health {
        self.state.fleet().clusters()[cluster].verdict(&site.into()).health
    }

    pub(crate) fn event_messages(&self, kind: EventKind) -> Vec<&str> {
        self.events
            .iter()
            .filter(|event| event.kind == kind)
            .map(|event| event.message.as_str())
            .collect()
    }
}
