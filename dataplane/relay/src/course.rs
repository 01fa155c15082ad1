//! Directions, as the course that a session follows.

use tandem_edge::{Course, Place, Way};
use tandem_proto::v1::{ClusterView, Directions, Health};

pub(crate) fn course(directions: &Directions) -> Course {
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
            pair: target.pair.clone(),
            weight: target.weight,
            leased: target.leased,
            clusters: order,
        }
    });
    let places = clusters.iter().map(|view| {
        let named = publish
            .iter()
            .chain(fallback)
            .chain(consume)
            .chain(consume_uncopied)
            .find(|target| target.cluster == view.name);
        let is_in_reach = view.health() != Health::Down || is_spare(&view);
        let brokers = view.brokers.iter().filter(|broker| is_in_reach && !broker.maintenance);
        Place {
            name: view.name.clone(),
            endpoints: named.map_or_else(
                || brokers.map(|broker| broker.endpoint.clone()).collect(),
                |target| target.endpoints.clone(),
            ),
            consume: consume.iter().any(|target| target.cluster == view.name),
            has_copies: consume_uncopied.iter().any(|target| target.cluster == view.name),
            blocked: directions.quorum && view.health() == Health::Blocked,
        }
    });
    Course {
        ways: ways.collect(),
        places: places.collect(),
        overlay: directions.overlay,
        reason: directions.reason.clone(),
    }
}
