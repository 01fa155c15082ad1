//! Directions: what edges are told about where to publish and where to consume.

use std::collections::BTreeMap;

use super::Failover;
use super::pair_directions::{
    BrokerView, ClusterTarget, ClusterView, PairDirections, RegisteredBrokerView,
};
use super::pair_view::{Candidate, Fitness, PairView};
use super::single_active::ActiveCluster;
use crate::base::{BrokerName, ClusterName, PairName, Refusal, Revision, SiteName};
use crate::fleet::{Copies, Fleet, Protection, VhostExchangeLinks};
use crate::health::{BrokerState, Health};
use crate::scaling::RegisteredBroker;
use crate::spec::{BrokerSpec, ClusterKind, Federation, Mode, RouteSpec};

impl PairDirections {
    pub(crate) fn new(
        view: &PairView<'_>,
        publish: Option<&Candidate<'_>>,
        active: &ActiveCluster,
        reason: String,
    ) -> Self {
        let needs_lease = view.spec.mode == Mode::SingleActive;
        let publish = publish
            .filter(|candidate| !needs_lease || active.open.as_ref() == Some(candidate.name()));
        let fallback = publish
            .and_then(|candidate| {
                view.other(candidate).filter(|other| !other.is_unchecked || candidate.is_unchecked)
            })
            .filter(|candidate| !needs_lease && candidate.fitness > Fitness::Bad);
        // Consumers stay on a blocked cluster, because only they can clear its alarm. They also
        // stay on a cluster in maintenance, so that it drains.
        let mut consume: Vec<&Candidate<'_>> = view
            .candidates
            .iter()
            .filter(|candidate| candidate.verdict.health != Health::Down)
            .collect();
        let mut uncopied = Vec::new();
        if view.spec.federation == Federation::Exchange {
            // Each cluster has a copy of each message, so reading both would deliver it twice.
            let read_from = consume
                .iter()
                .find(|it| it.fitness != Fitness::InMaintenance && !it.is_unfilled)
                .or(consume.first());
            let read_from = read_from.map(|candidate| candidate.name());
            (consume, uncopied) =
                consume.into_iter().partition(|candidate| Some(candidate.name()) == read_from);
        }
        if let Some(switchover) =
            active.switchover.as_ref().filter(|switchover| switchover.should_drain)
        {
            (consume, uncopied) =
                (view.candidate(&switchover.from).into_iter().collect(), Vec::new());
        }
        if consume.is_empty() {
            consume.extend(publish);
        }
        let kind = view
            .candidates
            .first()
            .map(|candidate| candidate.cluster.spec.kind)
            .unwrap_or_default();
        Self {
            publish: publish.map(best_target),
            fallback: fallback.into_iter().map(best_target).collect(),
            consume: consume.into_iter().map(consume_target).collect(),
            consume_uncopied: uncopied.into_iter().map(best_target).collect(),
            clusters: view.candidates.iter().map(cluster_view).collect(),
            reason: active
                .pause_reason(kind == ClusterKind::Rocketmq)
                .map(|pause| format!("{pause}; {reason}"))
                .unwrap_or(reason),
            needs_lease,
            kind,
        }
    }
}

/// Returns the cluster with its healthiest brokers. The result always has an address for the edge
/// to try.
pub(super) fn best_target(candidate: &Candidate<'_>) -> ClusterTarget {
    if candidate.cluster.is_rocketmq() {
        let is_writable = |broker: &&BrokerName| {
            matches!(
                candidate.verdict.broker(broker),
                BrokerState::Confirming | BrokerState::Unknown
            )
        };
        let brokers = candidate.brokers_in_service().filter(is_writable).cloned().collect();
        return ClusterTarget {
            cluster: candidate.name().clone(),
            endpoints: candidate.cluster.spec.name_servers.clone(),
            brokers,
        };
    }
    let all = candidate.cluster.spec.brokers.iter();
    let in_service: Vec<&BrokerSpec> = all
        .filter(|broker| !candidate.cluster.broker_maintenance.contains_key(&broker.name))
        .collect();
    let brokers = if in_service.is_empty() {
        candidate.cluster.spec.brokers.iter().collect()
    } else {
        in_service
    };
    let rank = |broker: &BrokerSpec| match candidate.verdict.broker(&broker.name) {
        BrokerState::Confirming | BrokerState::Blocked => 0,
        BrokerState::Unknown => 1,
        BrokerState::Stalled => 2,
        BrokerState::Stopped | BrokerState::Silent => 3,
    };
    let best = brokers.iter().map(|broker| rank(broker)).min();
    let usable = brokers.into_iter().filter(|broker| Some(rank(broker)) == best);
    ClusterTarget {
        cluster: candidate.name().clone(),
        endpoints: usable.map(|broker| broker.amqp.clone()).collect(),
        brokers: Vec::new(),
    }
}

/// Returns the cluster with the brokers to consume from. A RocketMQ slave can be read while its
/// master is down.
fn consume_target(candidate: &Candidate<'_>) -> ClusterTarget {
    let readable = candidate.cluster.registry.live().filter(|(name, broker)| {
        !broker.slaves.is_empty()
            || !matches!(candidate.verdict.broker(name), BrokerState::Stopped | BrokerState::Silent)
    });
    ClusterTarget {
        brokers: readable.map(|(name, _)| name.clone()).collect(),
        ..best_target(candidate)
    }
}

/// Returns what an edge is told about a RocketMQ broker.
pub fn registered_broker_view(
    name: &BrokerName,
    broker: &RegisteredBroker,
) -> RegisteredBrokerView {
    RegisteredBrokerView {
        alias: broker.alias.clone().unwrap_or_else(|| name.to_string()),
        slaves: broker.slaves.clone(),
        stage: broker.stage,
        successor: broker.operation.as_ref().and_then(|task| task.successor.clone()),
        ordered: broker.ordered.clone(),
        ordered_queues: broker.ordered_queues.clone(),
    }
}

fn cluster_view(candidate: &Candidate<'_>) -> ClusterView {
    let listed = candidate
        .cluster
        .spec
        .brokers
        .iter()
        .map(|broker| (&broker.name, &broker.amqp, &*broker.management, None));
    let discovered = candidate.cluster.registry.brokers().iter().map(|(name, broker)| {
        (name, &broker.master, "", Some(registered_broker_view(name, broker)))
    });
    let brokers =
        listed.chain(discovered).map(|(name, endpoint, management, registered)| BrokerView {
            name: name.clone(),
            endpoint: endpoint.clone(),
            management: management.to_owned(),
            registered,
            state: candidate.verdict.broker(name),
            in_maintenance: candidate.cluster.broker_maintenance.contains_key(name),
        });
    ClusterView {
        name: candidate.name().clone(),
        site: candidate.cluster.spec.site.clone(),
        health: candidate.verdict.health,
        in_maintenance: candidate.fitness == Fitness::InMaintenance,
        is_unchecked: candidate.is_unchecked,
        is_incomplete: candidate.is_incomplete,
        brokers: brokers.collect(),
        name_servers: candidate.cluster.spec.name_servers.clone(),
        tls: candidate.cluster.spec.tls,
        makes_quorum_queues: candidate.cluster.spec.makes_quorum_queues,
    }
}

/// The directions for one of a route's pairs, with that pair's weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WeightedDirections<'a> {
    /// The pair's name.
    pub pair: &'a PairName,
    /// The pair's share of the route's publishes.
    pub weight: u32,
    /// Where to publish and consume on this pair.
    pub directions: &'a PairDirections,
    /// Under exchange federation, which exchanges of the route's vhost have links on this pair.
    pub exchange_links: Option<&'a VhostExchangeLinks>,
    /// The pair's protected queues, in all its vhosts.
    pub protection: &'a Protection,
    /// The state of the copies of each cluster's messages.
    pub copies: &'a BTreeMap<ClusterName, Copies>,
}

/// Where the edges of one site publish and consume for one route.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Directions<'a> {
    /// The route.
    pub route: &'a RouteSpec,
    /// Whether the route is one topic rather than a whole vhost.
    pub is_topic: bool,
    /// The asking site.
    pub site: &'a SiteName,
    /// The directions for each of the route's pairs.
    pub pairs: Vec<WeightedDirections<'a>>,
    /// The revision at which these directions last changed. It is the same on every node, so equal
    /// revisions mean equal directions.
    pub revision: Revision,
    /// The overlay's generation, if the node has altered these directions from its own probes. It
    /// changes whenever the alterations do.
    pub overlay: Option<u64>,
}

impl Directions<'_> {
    /// Returns the reason for these directions, written for people.
    pub fn reason(&self) -> String {
        match self.pairs.as_slice() {
            [only] => only.directions.reason.clone(),
            pairs => {
                let reasons: Vec<String> = pairs
                    .iter()
                    .map(|weighted| format!("{}: {}", weighted.pair, weighted.directions.reason))
                    .collect();
                reasons.join("; ")
            }
        }
    }
}

impl Failover {
    /// Returns the directions for `route`, for edges in `site`.
    pub(crate) fn directions<'a>(
        &'a self,
        fleet: &'a Fleet,
        route: &str,
        site: &str,
    ) -> Result<Directions<'a>, Refusal> {
        let (route, site) = (fleet.route(route)?, fleet.traffic_site(site)?);
        let mut directions = Directions {
            route: &route.spec,
            is_topic: route.topic.is_some(),
            site,
            pairs: Vec::new(),
            revision: route.revision,
            overlay: None,
        };
        for (pair, weight) in &route.spec.pairs {
            if let Some(pair_state) = fleet.pairs().get(pair)
                && let Some(site_failover) = self.for_pair(pair_state).sites.get(site)
            {
                let (pair_directions, exchange_links) =
                    (&site_failover.directions, pair_state.exchange_links.get(&route.spec.vhost));
                directions.pairs.push(WeightedDirections {
                    pair,
                    weight: *weight,
                    directions: pair_directions,
                    exchange_links,
                    protection: &pair_state.protection,
                    copies: &pair_state.copies,
                });
                directions.revision = directions.revision.max(site_failover.revision);
            }
        }
        Ok(directions)
    }
}
