//! What edges are told.

use crate::command::Refusal;
use crate::failover::{Fitness, Outlook, Side};
use crate::fleet::{BrokerSpec, ClusterKind, Federation, Mode, RouteSpec};
use crate::gate::Gate;
use crate::names::{BrokerName, ClusterName, PairName, SiteName};
use crate::scaling::{Member, Stage};
use crate::state::{Pair, State};
use crate::time::Revision;
use crate::topology::Carried;
use crate::verdict::{BrokerState, Health};

/// A cluster, with the brokers to use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// The cluster.
    pub cluster: ClusterName,
    /// The brokers' AMQP URLs, or RocketMQ's name servers.
    pub endpoints: Vec<String>,
    /// The RocketMQ brokers that can be written, or where it is to be consumed, read.
    pub brokers: Vec<BrokerName>,
}

/// A cluster of the pair, usable or not, for an edge that must decide alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterView {
    /// Its name.
    pub name: ClusterName,
    /// Where it is.
    pub site: SiteName,
    /// The asking site's verdict.
    pub health: Health,
    /// Whether an operator took it out.
    pub maintenance: bool,
    /// Whether it has come back, and is not yet known to hold what the pair has.
    pub unchecked: bool,
    /// Whether it is known to lack something that the other has.
    pub incomplete: bool,
    /// All its brokers.
    pub brokers: Vec<BrokerView>,
    /// Its name servers, if it is RocketMQ.
    pub name_servers: Vec<String>,
}

/// A broker, usable or not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BrokerView {
    /// Its name.
    pub name: BrokerName,
    /// Its AMQP URL, or the address of its RocketMQ master.
    pub endpoint: String,
    /// More, if it is RocketMQ.
    pub member: Option<MemberView>,
    /// What the asking site sees.
    pub state: BrokerState,
    /// Whether an operator took it out.
    pub maintenance: bool,
}

/// What an edge must know of a RocketMQ broker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemberView {
    /// What the proxy's clients call it.
    pub alias: String,
    /// Its slaves.
    pub slaves: Vec<String>,
    /// Where it stands.
    pub stage: Stage,
    /// Where plain sends go that name it.
    pub successor: Option<BrokerName>,
    /// The topics whose sends do not.
    pub ordered: Vec<String>,
}

/// One pair's part of the directions for one site. All its routes share it, which is why a
/// failover costs the same for one route as for fifty thousand.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Heading {
    /// Where to publish. `None` means paused.
    pub publish: Option<Target>,
    /// Where to publish if that fails first-hand.
    pub fallback: Vec<Target>,
    /// Where to consume, the site's own cluster first.
    pub consume: Vec<Target>,
    /// Where to consume only what has no copy in those, under exchange federation.
    pub consume_uncopied: Vec<Target>,
    /// Every cluster.
    pub clusters: Vec<ClusterView>,
    /// Why, for people.
    pub reason: String,
    /// Whether publishing needs a lease.
    pub leased: bool,
    /// Its brokers' software.
    pub kind: ClusterKind,
}

impl Heading {
    pub(crate) fn new(
        outlook: &Outlook<'_>,
        publish: Option<&Side<'_>>,
        gate: &Gate,
        reason: String,
    ) -> Self {
        let leased = outlook.spec.mode == Mode::SingleActive;
        let publish = publish.filter(|side| !leased || gate.open.as_ref() == Some(side.name()));
        let fallback = publish
            .and_then(|side| outlook.other(side).filter(|it| !it.is_unchecked || side.is_unchecked))
            .filter(|side| !leased && side.fitness > Fitness::Bad);
        // Consumers stay on a blocked cluster, since only they can clear its alarm, and on one in
        // maintenance, so that it drains.
        let mut consume: Vec<&Side<'_>> =
            outlook.sides.iter().filter(|side| side.verdict.health != Health::Down).collect();
        let mut uncopied = Vec::new();
        if outlook.spec.federation == Federation::Exchange {
            // Each cluster has a copy of each message, so reading both would deliver it twice.
            let reading = consume
                .iter()
                .find(|it| it.fitness != Fitness::Closed && !it.is_unfilled)
                .or(consume.first());
            let reading = reading.map(|side| side.name());
            (consume, uncopied) =
                consume.into_iter().partition(|side| Some(side.name()) == reading);
        }
        if let Some(closing) = gate.closing.as_ref().filter(|closing| closing.drain) {
            (consume, uncopied) =
                (outlook.candidate(&closing.from).into_iter().collect(), Vec::new());
        }
        if consume.is_empty() {
            consume.extend(publish);
        }
        let kind = outlook.sides.first().map(|side| side.cluster.spec.kind).unwrap_or_default();
        Self {
            publish: publish.map(target),
            fallback: fallback.into_iter().map(target).collect(),
            consume: consume.into_iter().map(source).collect(),
            consume_uncopied: uncopied.into_iter().map(target).collect(),
            clusters: outlook.sides.iter().map(view).collect(),
            reason: gate
                .pause(kind == ClusterKind::Rocketmq)
                .map(|pause| format!("{pause}; {reason}"))
                .unwrap_or(reason),
            leased,
            kind,
        }
    }
}

/// The best brokers that the cluster has. An edge is never left without an address to try.
pub(crate) fn target(side: &Side<'_>) -> Target {
    if side.cluster.is_rocketmq() {
        let is_well = |broker: &&BrokerName| {
            matches!(side.verdict.broker(broker), BrokerState::Confirming | BrokerState::Unknown)
        };
        let brokers = side.brokers_in_service().filter(is_well).cloned().collect();
        return Target {
            cluster: side.name().clone(),
            endpoints: side.cluster.spec.name_servers.clone(),
            brokers,
        };
    }
    let all = side.cluster.spec.brokers.iter();
    let in_service: Vec<&BrokerSpec> =
        all.filter(|broker| !side.cluster.broker_maintenance.contains_key(&broker.name)).collect();
    let brokers =
        if in_service.is_empty() { side.cluster.spec.brokers.iter().collect() } else { in_service };
    let rank = |broker: &BrokerSpec| match side.verdict.broker(&broker.name) {
        BrokerState::Confirming | BrokerState::Blocked => 0,
        BrokerState::Unknown => 1,
        BrokerState::Stalled => 2,
        BrokerState::Stopped | BrokerState::Silent => 3,
    };
    let best = brokers.iter().map(|broker| rank(broker)).min();
    let usable = brokers.into_iter().filter(|broker| Some(rank(broker)) == best);
    Target {
        cluster: side.name().clone(),
        endpoints: usable.map(|broker| broker.amqp.clone()).collect(),
        brokers: Vec::new(),
    }
}

/// The same to consume from. A slave can be read while its master is away.
fn source(side: &Side<'_>) -> Target {
    let readable = side.cluster.roll.live().filter(|(name, member)| {
        !member.slaves.is_empty()
            || !matches!(side.verdict.broker(name), BrokerState::Stopped | BrokerState::Silent)
    });
    Target { brokers: readable.map(|(name, _)| name.clone()).collect(), ..target(side) }
}

/// What an edge is told of `member`.
pub fn member_view(name: &BrokerName, member: &Member) -> MemberView {
    MemberView {
        alias: member.alias.clone().unwrap_or_else(|| name.to_string()),
        slaves: member.slaves.clone(),
        stage: member.stage,
        successor: member.task.as_ref().and_then(|task| task.successor.clone()),
        ordered: member.ordered.clone(),
    }
}

fn view(side: &Side<'_>) -> ClusterView {
    let listed = side.cluster.spec.brokers.iter().map(|broker| (&broker.name, &broker.amqp, None));
    let found = side
        .cluster
        .roll
        .members
        .iter()
        .map(|(name, member)| (name, &member.master, Some(member_view(name, member))));
    let brokers = listed.chain(found).map(|(name, endpoint, member)| BrokerView {
        name: name.clone(),
        endpoint: endpoint.clone(),
        member,
        state: side.verdict.broker(name),
        maintenance: side.cluster.broker_maintenance.contains_key(name),
    });
    ClusterView {
        name: side.name().clone(),
        site: side.cluster.spec.site.clone(),
        health: side.verdict.health,
        maintenance: side.fitness == Fitness::Closed,
        unchecked: side.is_unchecked,
        incomplete: side.is_incomplete,
        brokers: brokers.collect(),
        name_servers: side.cluster.spec.name_servers.clone(),
    }
}

/// One pair of a route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Leg<'a> {
    /// The pair.
    pub pair: &'a PairName,
    /// Its share of the publishes.
    pub weight: u32,
    /// What to do there.
    pub heading: &'a Heading,
    /// Which exchanges of the route's vhost have links there, under exchange federation.
    pub exchange_links: Option<&'a Carried>,
}

/// The answer for a route and a site.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Directions<'a> {
    /// The route.
    pub route: &'a RouteSpec,
    /// Whether it is one topic.
    pub is_topic: bool,
    /// The asking site.
    pub site: &'a SiteName,
    /// One for each of the route's pairs.
    pub legs: Vec<Leg<'a>>,
    /// When any of this last changed. It is the same on every node, so equal revisions mean
    /// equal directions.
    pub revision: Revision,
    /// Set if the node's own findings have altered them. It changes when those do.
    pub overlay: Option<u64>,
}

impl Directions<'_> {
    /// Why, for people.
    pub fn reason(&self) -> String {
        match self.legs.as_slice() {
            [only] => only.heading.reason.clone(),
            legs => {
                let reasons: Vec<String> = legs
                    .iter()
                    .map(|leg| format!("{}: {}", leg.pair, leg.heading.reason))
                    .collect();
                reasons.join("; ")
            }
        }
    }
}

impl State {
    /// The directions for `route`, for edges in `site`.
    pub fn directions(&self, route: &str, site: &str) -> Result<Directions<'_>, Refusal> {
        let (route, site) = (self.route(route)?, self.traffic_site(site)?);
        let mut directions = Directions {
            route: &route.spec,
            is_topic: route.topic.is_some(),
            site,
            legs: Vec::new(),
            revision: route.revision,
            overlay: None,
        };
        for (pair, weight) in &route.spec.pairs {
            if let Some(found) = self.pairs.get(pair)
                && let Some(steering) = found.steering.get(site)
            {
                let (heading, exchange_links) =
                    (&steering.heading, found.exchange_links.get(&route.spec.vhost));
                directions.legs.push(Leg { pair, weight: *weight, heading, exchange_links });
                directions.revision = directions.revision.max(steering.revision);
            }
        }
        Ok(directions)
    }

    /// What would keep `pair` from failing over now. It is ready if there is nothing.
    pub fn obstacles(&self, pair: &Pair) -> Vec<String> {
        let findings = pair.readiness.all().into_iter().filter(|finding| finding.kind.blocks());
        self.ailments(pair).into_iter().chain(findings.map(|finding| finding.to_string())).collect()
    }

    /// Those that show without a look at its topology.
    pub fn ailments(&self, pair: &Pair) -> Vec<String> {
        if let Some(order) = &pair.detached {
            return vec![format!("it was detached {order}")];
        }
        // A drill's start depends on this, and an older node would accept it.
        let is_impaired = |side: &Side<'_>| self.is_upgraded() && side.is_impaired();
        let mut obstacles = Vec::new();
        for site in pair.steering.keys() {
            let outlook = Outlook::of(self, pair, site);
            obstacles.extend((outlook.sides.len() < 2).then(|| "no standby".to_owned()));
            obstacles.extend(outlook.frozen.then(|| "automation is frozen".to_owned()));
            obstacles.extend(
                outlook
                    .sides
                    .iter()
                    .filter(|side| side.fitness != Fitness::Good || is_impaired(side))
                    .map(Side::condition),
            );
        }
        obstacles.sort();
        obstacles.dedup();
        obstacles
    }
}
