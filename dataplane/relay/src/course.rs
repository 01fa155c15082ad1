//! Directions, as the course that a session follows.

use std::sync::Arc;

use tandem_edge::{Access, Course, ExchangeLinks, Place, Split, Topic, Way};
use tandem_proto::v1::{ClusterView, Directions, Health, KeyAccess, Spread};

/// The vhost of a key's session, for which names are left as they are.
pub(crate) const KEY_VHOST: &str = "/";

/// Topics may be in several vhosts, and a leg is in one. So a key's session sees a cluster or a pair
/// once for each, as "NAME VHOST". This gives the two parts.
pub(crate) fn parts(name: &str) -> (&str, Option<&str>) {
    name.split_once(' ').map_or((name, None), |(name, vhost)| (name, Some(vhost)))
}

/// The course for a key, with the directions that there are for its topics.
pub(crate) fn key_course(
    key: &KeyAccess,
    mut all: Vec<Arc<Directions>>,
    is_served: impl Fn(&str) -> bool,
) -> Course {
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
    let mut whole = Course { reason: "there are no directions yet".into(), ..Course::default() };
    // Of what several say about one pair, the newest counts.
    all.sort_by_key(|directions| (directions.epoch, directions.revision));
    for directions in all {
        let suffix = if directions.vhost == KEY_VHOST {
            String::new()
        } else {
            format!(" {}", directions.vhost)
        };
        let Course { ways, places, split, exchange_links, overlay, reason, .. } =
            named_course(&directions, &suffix);
        whole.ways.retain(|way| !split.weights.contains_key(&way.pair));
        whole.places.retain(|place| !split.weights.contains_key(&place.pair));
        whole.ways.extend(ways);
        whole.places.extend(places);
        // Each topic's directions tell of its own exchange alone.
        for (pair, ExchangeLinks { linked, changing }) in exchange_links {
            let links = whole.exchange_links.entry(pair).or_default();
            links.linked.extend(linked);
            links.changing.extend(changing);
        }
        (whole.overlay, whole.reason) = (whole.overlay || overlay, reason);
        access.topics.entry(directions.route.clone()).and_modify(|topic| topic.split = split);
    }
    Course { access: Some(access), ..whole }
}

pub(crate) fn course(directions: &Directions) -> Course {
    named_course(directions, "")
}

fn named_course(directions: &Directions, suffix: &str) -> Course {
    let name = |name: &String| format!("{name}{suffix}");
    let Directions { publish, fallback, consume, consume_uncopied, clusters, .. } = directions;
    // With nobody to say that a cluster has recovered, the edge must be able to find that out.
    let is_spare = |view: &&ClusterView| !directions.quorum && !view.maintenance;
    let ways = publish.iter().map(|target| {
        let fallback = fallback.iter().filter(|other| other.pair == target.pair);
        let mut order: Vec<String> =
            std::iter::once(target).chain(fallback).map(|target| target.cluster.clone()).collect();
        for view in clusters
            .iter()
            .filter(is_spare)
            .filter(|view| view.pair == target.pair && !target.leased)
        {
            order.extend((!order.contains(&view.name)).then(|| view.name.clone()));
        }
        Way {
            pair: name(&target.pair),
            leased: target.leased,
            clusters: order.iter().map(name).collect(),
        }
    });
    // A pair that the route is leaving may refuse a declaration, and so is asked last.
    let mut views: Vec<&ClusterView> = clusters.iter().collect();
    views.sort_by_key(|view| directions.weights.get(&view.pair) == Some(&0));
    let places = views.into_iter().map(|view| {
        let named = publish
            .iter()
            .chain(fallback)
            .chain(consume)
            .chain(consume_uncopied)
            .find(|target| target.cluster == view.name);
        let is_in_reach = view.health() != Health::Down || is_spare(&view);
        let brokers = view.brokers.iter().filter(|broker| is_in_reach && !broker.maintenance);
        Place {
            name: name(&view.name),
            pair: name(&view.pair),
            endpoints: named.map_or_else(
                || brokers.map(|broker| broker.endpoint.clone()).collect(),
                |target| target.endpoints.clone(),
            ),
            consume: consume.iter().any(|target| target.cluster == view.name),
            has_copies: consume_uncopied.iter().any(|target| target.cluster == view.name),
            blocked: directions.quorum && view.health() == Health::Blocked,
        }
    });
    let exchange_links = directions.exchange_links.iter().map(|links| {
        let [linked, changing] =
            [&links.linked, &links.changing].map(|all| all.iter().cloned().collect());
        (name(&links.pair), ExchangeLinks { linked, changing })
    });
    Course {
        exchange_links: exchange_links.collect(),
        ways: ways.collect(),
        places: places.collect(),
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
        let whole = key_course(&KeyAccess::default(), all, |_| true);
        assert_eq!(Vec::from_iter(&whole.exchange_links["p shop"].linked), ["one", "three"]);
    }
}
