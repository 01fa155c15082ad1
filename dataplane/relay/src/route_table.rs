//! Directions, as the route table that a session follows.

use std::sync::Arc;

use tandem_edge::{Access, Cluster, ExchangeLinks, PublishOrder, RouteTable, Split, Topic};
use tandem_proto::v1::{BrokerState, ClusterView, Directions, Health, KeyAccess, Spread};

/// The vhost of a key's session, for which names are left as they are.
pub(crate) const KEY_VHOST: &str = "/";

/// Topics may be in several vhosts, and an upstream is in one. So a key's session sees a cluster or a pair
/// once for each, as "NAME VHOST". This gives the two parts.
pub(crate) fn parts(name: &str) -> (&str, Option<&str>) {
    name.split_once(' ').map_or((name, None), |(name, vhost)| (name, Some(vhost)))
}

/// The route table for a key, with the directions that there are for its topics.
pub(crate) fn key_route_table(
    key: &KeyAccess,
    mut all: Vec<Arc<Directions>>,
    is_served: impl Fn(&str) -> bool,
) -> RouteTable {
    let topics = key.topics.iter().filter(|one| is_served(&one.topic)).cloned().map(|one| {
        let topic = Topic {
            split: Split::default(),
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
    let mut whole =
        RouteTable { reason: "there are no directions yet".into(), ..RouteTable::default() };
    // Of what several say about one pair, the newest counts.
    all.sort_by_key(|directions| (directions.epoch, directions.revision));
    for directions in all {
        let suffix = if directions.vhost == KEY_VHOST {
            String::new()
        } else {
            format!(" {}", directions.vhost)
        };
        let RouteTable { publish, clusters, split, exchange_links, overlay, reason, .. } =
            named_route_table(&directions, &suffix);
        whole.publish.retain(|order| !split.weights.contains_key(&order.pair));
        whole.clusters.retain(|cluster| !split.weights.contains_key(&cluster.pair));
        whole.publish.extend(publish);
        whole.clusters.extend(clusters);
        // Each topic's directions tell of its own exchange alone.
        for (pair, ExchangeLinks { linked, changing }) in exchange_links {
            let links = whole.exchange_links.entry(pair).or_default();
            links.linked.extend(linked);
            links.changing.extend(changing);
        }
        (whole.overlay, whole.reason) = (whole.overlay || overlay, reason);
        access.topics.entry(directions.route.clone()).and_modify(|topic| topic.split = split);
    }
    RouteTable { access: Some(access), ..whole }
}

pub(crate) fn route_table(directions: &Directions) -> RouteTable {
    named_route_table(directions, "")
}

/// With nobody to say that a cluster has recovered, the edge must be able to find that out.
fn is_spare(directions: &Directions, view: &ClusterView) -> bool {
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
            .filter(|view| is_spare(directions, view))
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

fn named_route_table(directions: &Directions, suffix: &str) -> RouteTable {
    let name = |name: &String| format!("{name}{suffix}");
    let Directions { publish, fallback, consume, consume_uncopied, clusters, .. } = directions;
    // A pair that the route is leaving may refuse a declaration, and so is asked last.
    let mut views: Vec<&ClusterView> = clusters.iter().collect();
    views.sort_by_key(|view| directions.weights.get(&view.pair) == Some(&0));
    let clusters = views.into_iter().map(|view| {
        let named = publish
            .iter()
            .chain(fallback)
            .chain(consume)
            .chain(consume_uncopied)
            .find(|target| target.cluster == view.name);
        let is_in_reach = view.health() != Health::Down || is_spare(directions, view);
        let brokers = view.brokers.iter().filter(|broker| is_in_reach && !broker.maintenance);
        let is_current = directions.quorum || directions.overlay;
        let failing = view.brokers.iter().filter(|broker| {
            is_current
                && matches!(
                    broker.state(),
                    BrokerState::Stalled | BrokerState::Stopped | BrokerState::Silent
                )
        });
        Cluster {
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
        publish: publish_orders(directions, name),
        clusters: clusters.collect(),
        split: Split {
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
    use tandem_proto::v1;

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
        let whole = key_route_table(&KeyAccess::default(), all, |_| true);
        assert_eq!(Vec::from_iter(&whole.exchange_links["p shop"].linked), ["one", "three"]);
    }
}
