//! Two sites and a witness, an active-active pair (a, b) and a single-active one (c, d).

use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use tandem_core::base::{Epoch, Timestamp, VariantArray};
use tandem_core::failover::{FreezeCommand, LEASE_DURATION, SwitchCommand};
use tandem_core::fleet::SiteRole;
use tandem_core::health::{BrokerState, BrokerStatus, Observation, Observations};
use tandem_core::planning::{Judge, LocalEvidence, Overlay, ReturnTimers, SwitchoverTimers};
use tandem_core::spec::{
    ApplyOptions, BrokerSpec, Capacity, ClusterKind, ClusterSpec, Failback, Federation, FleetSpec,
    Mode, PairSpec, RouteSpec, Sealed, SplitBrain, Sync,
};
use tandem_core::state::{Bootstrap, Command, Proposal, State};
use tandem_edge::{Lease, NodeStanding, Version};

use crate::checks::{self, Checked};

pub(crate) const SITES: [&str; 2] = ["dc1", "dc2"];
/// Even ones are in dc1, and odd ones in dc2.
pub(crate) const CLUSTERS: [&str; 4] = ["a", "b", "c", "d"];
const STEP: Duration = Duration::from_millis(250);
const FAULTY_STEPS: usize = 160;
/// Enough for a stable period with flaps, and two switchovers.
const MOST_CALM_STEPS: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sabotage {
    None,
    LeaseWait,
    VersionCheck,
}

/// A monotonic clock that runs up to 4 % fast or slow.
pub(crate) struct Clock(f64);

impl Clock {
    pub(crate) fn read(&self, now: Duration) -> Duration {
        now.mul_f64(self.0)
    }
}

struct Node {
    site: usize,
    up: bool,
    clock: Clock,
    /// How much of the log it has applied.
    applied: usize,
    returns: ReturnTimers,
    switchovers: SwitchoverTimers,
    overlay: Overlay,
}

pub(crate) struct Edge {
    pub(crate) site: usize,
    pub(crate) clock: Clock,
    pub(crate) lease: Lease,
    pub(crate) version: Version,
    pub(crate) highest_revision: u64,
    pub(crate) publishes_to: Option<String>,
    /// A lease on its way: when it was asked for, and its cluster.
    in_flight: Option<(Duration, String)>,
}

pub(crate) struct Sim {
    random: StdRng,
    sabotage: Sabotage,
    now: Duration,
    /// The state after each entry.
    log: Vec<State>,
    nodes: Vec<Node>,
    edges: Vec<Edge>,
    leader: Option<(usize, Judge)>,
    brokers: [(BrokerState, Duration); 4],
    /// Whether the sites are cut apart, and if so, which one still has the witness.
    cut: Option<usize>,
    loss: f64,
}

fn fleet() -> FleetSpec {
    let cluster = |(i, name): (usize, &str)| ClusterSpec {
        name: name.into(),
        kind: ClusterKind::Rabbitmq,
        site: SITES[i % 2].into(),
        split_brain: SplitBrain::Ignore,
        username: "u".into(),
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
        brokers: vec![BrokerSpec {
            name: "1".into(),
            amqp: format!("amqp://{name}"),
            management: format!("http://{name}"),
        }],
    };
    let pair = |name: &str, clusters: &[&str], mode| PairSpec {
        name: name.into(),
        clusters: clusters.iter().map(|name| (*name).into()).collect(),
        mode,
        federation: Federation::Queue,
        failback: Failback::After(Duration::from_secs(1)),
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
        clusters: CLUSTERS.into_iter().enumerate().map(cluster).collect(),
        pairs: vec![
            pair("both", &CLUSTERS[..2], Mode::ActiveActive),
            pair("one", &CLUSTERS[2..], Mode::SingleActive),
        ],
        routes: vec![RouteSpec {
            only_topic: None,
            name: "orders".into(),
            vhost: "/".into(),
            pairs: [("both".into(), 1)].into(),
            spread: Default::default(),
        }],
        passwords: CLUSTERS.map(|name| (name.into(), Sealed(vec![1]))).into(),
    }
}

fn switch(pair: &str, to: Option<&str>) -> Command {
    Command::Switch(SwitchCommand {
        pair: pair.into(),
        site: None,
        to: to.map(Into::into),
        force: false,
        old_side_fenced: false,
    })
}

impl Node {
    fn start(site: usize, clock: Clock, applied: usize) -> Self {
        Self {
            site,
            up: true,
            clock,
            applied,
            returns: ReturnTimers::default(),
            switchovers: SwitchoverTimers::default(),
            overlay: Overlay::new("n".into()),
        }
    }
}

impl Sim {
    pub(crate) fn new(seed: u64, sabotage: Sabotage) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let mut clock = || Clock(random.random_range(0.96..1.04));
        let nodes = (0..4).map(|i| Node::start(i % 2, clock(), 2)).collect();
        let edge = |i: usize| {
            let (lease, version, publishes_to) =
                (Lease::default(), Version::default(), Some(CLUSTERS[i % 2].to_owned()));
            Edge {
                site: i % 2,
                clock: clock(),
                lease,
                version,
                highest_revision: 0,
                publishes_to,
                in_flight: None,
            }
        };
        let (edges, now) = ((0..4).map(edge).collect(), Duration::ZERO);
        let brokers = [(BrokerState::Confirming, now); 4];
        let mut sim = Self {
            random,
            sabotage,
            now,
            log: vec![State::default()],
            nodes,
            edges,
            leader: None,
            brokers,
            cut: None,
            loss: 0.0,
        };
        let sites = SITES.map(|site| (site.into(), SiteRole::Nodes)).into();
        sim.commit(Command::Bootstrap(Bootstrap {
            epoch: Epoch { number: 1, id: "e".into() },
            sites,
            machine_version: tandem_core::fleet::MACHINE_VERSION,
            tokens: vec![],
        }))
        .unwrap();
        sim.commit(Command::Apply(fleet(), ApplyOptions::default())).unwrap();
        sim
    }

    /// Gives the last state, or the first promise that was broken.
    pub(crate) fn run(mut self) -> Result<State, String> {
        self.loss = self.random.random_range(0.0..0.4);
        for _ in 0..FAULTY_STEPS {
            if self.random.random_bool(0.12) {
                self.disturb()?;
            }
            self.step()?;
        }
        (self.cut, self.loss, self.brokers) = (None, 0.0, [(BrokerState::Confirming, self.now); 4]);
        self.nodes.iter_mut().for_each(|node| node.up = true);
        let thaw = Command::Freeze(FreezeCommand { pair: None, frozen: false });
        [thaw, switch("both", None), switch("one", None)]
            .into_iter()
            .try_for_each(|command| self.commit(command))?;
        // It must stay converged, not merely pass through.
        let mut calm = 0;
        for _ in 0..MOST_CALM_STEPS {
            self.step()?;
            calm = if checks::converged(&self.edges, self.now).is_ok() { calm + 1 } else { 0 };
            if calm == 20 {
                break;
            }
        }
        checks::converged(&self.edges, self.now).map(|()| self.log.pop().unwrap())
    }

    fn disturb(&mut self) -> Checked {
        let pick = self.random.random_range(0..4);
        match self.random.random_range(0..7) {
            0 | 1 => {
                self.brokers[pick] =
                    (*BrokerState::VARIANTS.choose(&mut self.random).unwrap(), self.now)
            }
            2 => self.brokers[pick] = (BrokerState::Confirming, self.now),
            3 => self.cut = self.cut.xor(Some(pick % 2)),
            // A crash loses all that is not in the log.
            4 => {
                self.nodes[pick] = Node {
                    up: !self.nodes[pick].up,
                    ..Node::start(
                        pick % 2,
                        Clock(self.nodes[pick].clock.0),
                        self.nodes[pick].applied,
                    )
                }
            }
            5 if self.leader.is_some() => {
                return self.commit(switch(["both", "one"][pick / 2], Some(CLUSTERS[pick])));
            }
            6 if self.leader.is_some() => {
                return self
                    .commit(Command::Freeze(FreezeCommand { pair: None, frozen: pick == 0 }));
            }
            _ => {}
        }
        Ok(())
    }

    fn commit(&mut self, command: Command) -> Checked {
        let before = self.log.last().unwrap();
        let (mut after, at) = (before.clone(), Timestamp(self.now.as_millis() as u64 + 1));
        let proposal = Proposal {
            actor: "sim".into(),
            at,
            note: String::new(),
            request_id: None,
            if_revision: None,
            command,
        };
        if let Ok(outcome) = after.apply(self.log.len() as u64, proposal) {
            after.check_invariants();
            checks::entry(before, &after, &outcome)?;
            self.log.push(after);
        }
        Ok(())
    }

    fn reaches(&self, site: usize, other: usize) -> bool {
        site == other || self.cut.is_none()
    }

    fn has_majority(&self, i: usize) -> bool {
        let site = self.nodes[i].site;
        let peers =
            self.nodes.iter().filter(|node| node.up && self.reaches(site, node.site)).count();
        self.nodes[i].up
            && peers + usize::from(self.cut.is_none_or(|with_witness| with_witness == site)) >= 3
    }

    fn observations(&self, site: usize) -> Observations {
        let clusters =
            CLUSTERS.iter().zip(self.brokers).enumerate().map(|(i, (name, (state, since)))| {
                let finding = BrokerStatus {
                    state: if self.reaches(site, i % 2) { state } else { BrokerState::Silent },
                    ..BrokerStatus::default()
                };
                (
                    (*name).into(),
                    [(
                        "1".into(),
                        Observation {
                            status: finding,
                            lasted: self.now - since,
                            since_restart: None,
                        },
                    )]
                    .into(),
                )
            });
        clusters.collect()
    }

    fn step(&mut self) -> Checked {
        self.now += STEP;
        if self.leader.as_ref().is_none_or(|(leader, _)| !self.has_majority(*leader)) {
            let able: Vec<usize> = (0..4).filter(|i| self.has_majority(*i)).collect();
            let elected =
                able.choose(&mut self.random).copied().filter(|_| self.random.random_bool(0.3));
            self.leader = elected.map(|i| (i, Judge::new(self.nodes[i].clock.read(self.now))));
        }
        for i in (0..4).filter(|i| self.nodes[*i].up).collect::<Vec<_>>() {
            self.step_node(i)?;
        }
        (0..4).for_each(|i| self.step_edge(i));
        checks::edges(&self.edges, self.now)
    }

    fn step_node(&mut self, i: usize) -> Checked {
        let (quorum, observations) = (self.has_majority(i), self.observations(self.nodes[i].site));
        let leads = self.leader.as_ref().is_some_and(|(leader, _)| *leader == i);
        if let Some((leader, judge)) = self
            .leader
            .as_mut()
            .filter(|_| quorum && (leads || !self.random.random_bool(self.loss)))
        {
            judge.record_report(
                i.to_string().into(),
                SITES[self.nodes[i].site].into(),
                observations.clone(),
                self.nodes[*leader].clock.read(self.now),
            );
            self.nodes[i].applied = self.log.len() - 1;
        }
        let node = &mut self.nodes[i];
        let (state, now) = (&self.log[node.applied], node.clock.read(self.now));
        node.overlay.update(
            state,
            LocalEvidence {
                observations,
                has_quorum: quorum,
                now,
                at: Timestamp(self.now.as_millis() as u64),
            },
        );
        let returns = node.returns.due(state, now);
        let hurried = if self.sabotage == Sabotage::LeaseWait { now * 3 } else { now };
        // The old cluster is always empty, and long has been, so that only the leases are waited for.
        let openings = node.switchovers.due(state, hurried, |_| Some(Duration::MAX));
        let Some((_, judge)) = self.leader.as_ref().filter(|_| leads) else { return Ok(()) };
        let rulings = Some(judge.verdicts(state, now))
            .filter(|rulings| !rulings.is_empty())
            .map(Command::RecordVerdicts);
        let mut commands = rulings
            .into_iter()
            .chain(returns.into_iter().map(Command::Return))
            .chain(openings.into_iter().map(Command::EndSwitchover));
        commands.try_for_each(|command| self.commit(command))
    }

    fn step_edge(&mut self, i: usize) {
        let site = self.edges[i].site;
        let heard: Vec<usize> = (0..4)
            .filter(|n| self.nodes[*n].up && self.reaches(site, self.nodes[*n].site))
            .collect();
        let heard: Vec<usize> =
            heard.into_iter().filter(|_| !self.random.random_bool(self.loss)).collect();
        let standing = |n: &usize| NodeStanding {
            epoch: 1,
            quorum: self.has_majority(*n),
            own_site: self.nodes[*n].site == site,
        };
        let best = heard.into_iter().max_by_key(standing);
        let grants = self.leader.is_some() && best.is_some_and(|n| self.has_majority(n));
        let edge = &mut self.edges[i];
        if let Some((asked, cluster)) =
            edge.in_flight.take_if(|_| !self.random.random_bool(self.loss))
        {
            edge.lease.renew(asked, cluster, LEASE_DURATION);
        }
        if grants && edge.in_flight.is_none() {
            let open = self
                .log
                .last()
                .unwrap()
                .failover()
                .leasable_cluster("one")
                .map(ToString::to_string);
            edge.in_flight = Some((edge.clock.read(self.now), open.unwrap_or_default()));
        }
        let Some(node) = best.map(|n| &mut self.nodes[n]) else { return };
        let directions =
            node.overlay.directions(&self.log[node.applied], "orders", SITES[site]).unwrap();
        let offered = Version { epoch: 1, epoch_id: "e".into(), revision: directions.revision };
        if edge.version.admits(&offered) || self.sabotage == Sabotage::VersionCheck {
            edge.highest_revision = edge.highest_revision.max(offered.revision);
            edge.version = offered;
            edge.publishes_to = directions.pairs[0]
                .directions
                .publish
                .as_ref()
                .map(|target| target.cluster.to_string());
        }
    }
}
