//! Converts the control plane's directions into the [`RouteTable`] that a session follows.

use std::collections::BTreeMap;
use std::sync::Arc;

use tandem_edge::{
    Access, CopyMode, ExchangeLinks, Protection, PublishOrder, RouteCluster, RouteTable, Topic,
    TrafficSplit,
};
use tandem_proto::v1::{self, BrokerState, ClusterView, Directions, Health, KeyAccess, Spread};

/// The default vhost of a key's session. Cluster and pair names get no suffix for it.
pub(crate) const KEY_VHOST: &str = "/";

/// Splits "NAME VHOST" into its parts.
///
/// A key's topics may be in several vhosts, but an upstream can open only one. So a key's session sees each
/// cluster and pair once for each vhost, under such a name.
pub(crate) fn split_vhost(name: &str) -> (&str, Option<&str>) {
    name.split_once(' ').map_or((name, None), |(name, vhost)| (name, Some(vhost)))
}

/// Merges the directions of a key's topics into one route table.
pub(crate) fn key_route_table(
    key: &KeyAccess,
    mut all: Vec<Arc<Directions>>,
    is_served: impl Fn(&str) -> bool,
) -> RouteTable {
    let topics = key.topics.iter().filter(|one| is_served(&one.topic)).cloned().map(|one| {
        let topic = Topic {
            split: TrafficSplit::default(),
            exchange_type: one.exchange_type,
            queues: one.queues,
            bindings: one.bindings.into_iter().map(|it| (it.queue, it.routing_key)).collect(),
            produces: one.produces,
            consumes: one.consumes,
            is_stopped: one.limit.is_some_and(|limit| limit.stopped),
        };
        (one.topic, topic)
    });
    let mut access = Access { application: key.application.clone(), topics: topics.collect() };
    let mut merged =
        RouteTable { reason: "there are no directions yet".into(), ..RouteTable::default() };
    // Where several topics describe the same pair, the newest directions win.
    all.sort_by_key(|directions| (directions.epoch, directions.revision));
    for directions in all {
        let suffix = if directions.vhost == KEY_VHOST {
            String::new()
        } else {
            format!(" {}", directions.vhost)
        };
        let RouteTable {
            publish,
            clusters,
            split,
            exchange_links,
            protection,
            overlay,
            reason,
            ..
        } = named_route_table(&directions, &suffix);
        merged.publish.retain(|order| !split.weights.contains_key(&order.pair));
        merged.clusters.retain(|cluster| !split.weights.contains_key(&cluster.pair));
        merged.publish.extend(publish);
        merged.clusters.extend(clusters);
        // Each topic's directions cover only its own exchange, so the links are added together.
        for (pair, ExchangeLinks { linked, changing }) in exchange_links {
            let links = merged.exchange_links.entry(pair).or_default();
            links.linked.extend(linked);
            links.changing.extend(changing);
        }
        for (pair, Protection { queues, exchanges, held }) in protection {
            let all = merged.protection.entry(pair).or_default();
            all.queues.extend(queues);
            all.exchanges.extend(exchanges);
            held.into_iter()
                .for_each(|(on, queues)| all.held.entry(on).or_default().extend(queues));
        }
        (merged.overlay, merged.reason) = (merged.overlay || overlay, reason);
        access.topics.entry(directions.route.clone()).and_modify(|topic| topic.split = split);
    }
    RouteTable { access: Some(access), ..merged }
}

pub(crate) fn route_table(directions: &Directions) -> RouteTable {
    named_route_table(directions, "")
}

/// Returns whether a cluster may be tried although the directions leave it out. Without a quorum nobody
/// will announce that it has recovered, so the edge must be able to find out for itself.
fn is_last_resort(directions: &Directions, view: &ClusterView) -> bool {
    !directions.quorum && !view.maintenance
}

fn publish_orders(directions: &Directions, name: impl Fn(&String) -> String) -> Vec<PublishOrder> {
    let Directions { publish, fallback, clusters, .. } = directions;
    let orders = publish.iter().map(|target| {
        let fallback = fallback.iter().filter(|other| other.pair == target.pair);
        let mut order: Vec<String> =
            std::iter::once(target).chain(fallback).map(|target| target.cluster.clone()).collect();
        for view in clusters
            .iter()
            .filter(|view| is_last_resort(directions, view))
            .filter(|view| view.pair == target.pair && !target.leased)
        {
            order.extend((!order.contains(&view.name)).then(|| view.name.clone()));
        }
        PublishOrder {
            pair: name(&target.pair),
            leased: target.leased,
            clusters: order.iter().map(&name).collect(),
            moved_at: None,
        }
    });
    orders.collect()
}

fn protection(
    directions: &Directions,
    name: impl Fn(&String) -> String,
) -> BTreeMap<String, Protection> {
    let modes = |all: &BTreeMap<String, i32>| {
        let modes = all.iter().map(|(name, mode)| match v1::CopyMode::try_from(*mode) {
            Ok(v1::CopyMode::Async) => (name.clone(), CopyMode::Async),
            Ok(v1::CopyMode::Strict) => (name.clone(), CopyMode::Strict),
            _ => (name.clone(), CopyMode::Sync),
        });
        modes.collect()
    };
    let pairs = directions.protection.iter().map(|it| {
        let (queues, exchanges) = (modes(&it.queues), modes(&it.exchanges));
        let mut own = Protection { queues, exchanges, held: BTreeMap::new() };
        // Without a quorum, nothing would end the hold.
        for held in it.held.iter().filter(|_| directions.quorum) {
            own.held.entry(name(&held.cluster)).or_default().insert(held.queue.clone());
        }
        (name(&it.pair), own)
    });
    pairs.collect()
}

fn named_route_table(directions: &Directions, suffix: &str) -> RouteTable {
    let name = |name: &String| format!("{name}{suffix}");
    let Directions { publish, fallback, consume, consume_uncopied, clusters, .. } = directions;
    // A pair that the route is leaving may refuse a declaration, so it is asked last.
    let mut views: Vec<&ClusterView> = clusters.iter().collect();
    views.sort_by_key(|view| directions.weights.get(&view.pair) == Some(&0));
    let clusters = views.into_iter().map(|view| {
        let named = publish
            .iter()
            .chain(fallback)
            .chain(consume)
            .chain(consume_uncopied)
            .find(|target| target.cluster == view.name);
        let is_in_reach = view.health() != Health::Down || is_last_resort(directions, view);
        let brokers = view.brokers.iter().filter(|broker| is_in_reach && !broker.maintenance);
        let is_current = directions.quorum || directions.overlay;
        let failing = view.brokers.iter().filter(|broker| {
            is_current
                && matches!(
                    broker.state(),
                    BrokerState::Stalled | BrokerState::Stopped | BrokerState::Silent
                )
        });
        RouteCluster {
            name: name(&view.name),
            pair: name(&view.pair),
            endpoints: named.map_or_else(
                || brokers.map(|broker| broker.endpoint.clone()).collect(),
                |target| target.endpoints.clone(),
            ),
            consume: consume.iter().any(|target| target.cluster == view.name),
            has_copies: consume_uncopied.iter().any(|target| target.cluster == view.name),
            blocked: directions.quorum && view.health() == Health::Blocked,
            health: match view.health() {
                Health::Down | Health::Partitioned if is_current => tandem_edge::Health::Failing,
                Health::Healthy | Health::Degraded | Health::Blocked if directions.quorum => {
                    tandem_edge::Health::Up
                }
                _ => tandem_edge::Health::Unknown,
            },
            is_degraded: is_current && view.health() == Health::Degraded,
            is_in_maintenance: view.maintenance,
            is_unchecked: view.unchecked,
            is_incomplete: view.incomplete,
            makes_quorum_queues: view.quorum_queues,
            failing: failing.map(|broker| broker.endpoint.clone()).collect(),
        }
    });
    let exchange_links = directions.exchange_links.iter().map(|links| {
        let [linked, changing] =
            [&links.linked, &links.changing].map(|all| all.iter().cloned().collect());
        (name(&links.pair), ExchangeLinks { linked, changing })
    });
    RouteTable {
        exchange_links: exchange_links.collect(),
        protection: protection(directions, name),
        publish: publish_orders(directions, name),
        clusters: clusters.collect(),
        split: TrafficSplit {
            weights: directions
                .weights
                .iter()
                .map(|(pair, weight)| (name(pair), *weight))
                .collect(),
            by_key: directions.spread() == Spread::RoutingKey,
        },
        access: None,
        overlay: directions.overlay,
        reason: directions.reason.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_knows_the_links_of_each_of_its_topics() {
        let directions = |route: &str, is_linked: bool| {
            let linked = Vec::from_iter(is_linked.then(|| route.to_owned()));
            let links = v1::ExchangeLinks { pair: "p".into(), linked, changing: Vec::new() };
            let (route, vhost) = (route.into(), "shop".into());
            Directions { route, vhost, exchange_links: vec![links], ..Directions::default() }.into()
        };
        let all =
            vec![directions("one", true), directions("two", false), directions("three", true)];
        let merged = key_route_table(&KeyAccess::default(), all, |_| true);
        assert_eq!(Vec::from_iter(&merged.exchange_links["p shop"].linked), ["one", "three"]);
    }
}
