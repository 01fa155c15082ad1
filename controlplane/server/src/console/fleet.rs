//! Routes, readiness, events and operations.

use std::ops::Bound;

use askama::Template;
use axum::extract::Query;
use serde::Deserialize;
use tandem_core::access::Right;
use tandem_core::readiness::{Finding, FindingKind};
use tandem_proto::v1 as api;
use tandem_proto::v1::admin_server::Admin;
use tandem_proto::v1::brokers_server::Brokers;
use tandem_proto::v1::placement_server::Placement;

use super::overview::{Seen, backlog};
use super::session::Visit;
use super::{PAGE, Page, words};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Search {
    pub(super) q: String,
    /// The last name of the page before.
    after: String,
}

#[derive(Template)]
#[template(path = "routes.html")]
struct Routes {
    q: String,
    total: usize,
    /// Each route's directions, for each site.
    rows: Vec<(String, Vec<api::Directions>)>,
    next: Option<String>,
}

pub(super) async fn routes(visit: Visit, Query(Search { q, after }): Query<Search>) -> Page {
    visit.needs(Right::Read)?;
    let (node, wanted) = (visit.node(), q.trim().to_lowercase());
    let page = tokio::task::block_in_place(|| {
        let state = node.store.state();
        let later =
            state.routes.range::<str, _>((Bound::Excluded(after.as_str()), Bound::Unbounded));
        let mut names = later
            .map(|(name, _)| name.as_str())
            .filter(|name| name.to_lowercase().contains(&wanted));
        let row = |name: &str| {
            let mut overlay = node.overlay.lock();
            let sites = state.traffic_sites().filter_map(|(site, _)| {
                Some(tandem_wire::directions(
                    &overlay.directions(&state, name, site.as_str()).ok()?,
                    &state.epoch,
                    true,
                ))
            });
            (name.to_owned(), sites.collect())
        };
        let rows: Vec<(String, Vec<api::Directions>)> =
            names.by_ref().take(PAGE).map(row).collect();
        Routes {
            q,
            total: state.routes.len(),
            next: names.next().and(rows.last()).map(|(name, _)| name.clone()),
            rows,
        }
    });
    Ok(visit.show("Routes", &page))
}

#[derive(Template)]
#[template(path = "route.html")]
struct Route {
    name: String,
    answer: api::ExplainResponse,
}

#[derive(Deserialize)]
pub(super) struct Named {
    #[serde(default)]
    name: String,
}

pub(super) async fn route(visit: Visit, Query(Named { name }): Query<Named>) -> Page {
    let request = api::ExplainRequest { route: name.clone(), site: String::new() };
    let answer = visit.take(visit.console.desk.explain(visit.call(request)).await)?;
    Ok(visit.show(&format!("Route {name}"), &Route { name, answer }))
}

#[derive(Template)]
#[template(path = "readiness.html")]
struct Readiness {
    /// Each cluster that is down, with its backlog.
    down: Vec<(String, String)>,
    pairs: Vec<(String, Vec<api::CheckFinding>)>,
    is_checked: bool,
}

/// What the leader's passes have found, or for one pair, what a check finds now.
pub(super) async fn readiness(visit: Visit, Query(Named { name }): Query<Named>) -> Page {
    visit.needs(Right::Read)?;
    let checked = match name.as_str() {
        "" => None,
        _ => Some(
            visit
                .take(
                    visit
                        .console
                        .desk
                        .check(visit.call(api::CheckRequest { pair: name.clone() }))
                        .await,
                )?
                .findings,
        ),
    };
    let (node, is_checked) = (visit.node(), checked.is_some());
    let (stored, overlay) = (node.store.state(), node.overlay.lock());
    let state = overlay.seen(&stored);
    let committed = state.pairs.iter().map(|(name, pair)| {
        let ailments = state.ailments(pair).into_iter().map(|detail| Finding {
            kind: FindingKind::Health,
            cluster: "".into(),
            detail,
        });
        (
            name.to_string(),
            ailments
                .chain(pair.readiness.all())
                .map(|finding| tandem_wire::check_finding(&finding))
                .collect(),
        )
    });
    let pairs = checked.map_or_else(|| committed.collect(), |findings| vec![(name, findings)]);
    let down = state.clusters.iter().filter(|(_, cluster)| cluster.is_down());
    let down = down.map(|(name, _)| (name.to_string(), backlog(node, name.as_str()))).collect();
    drop((overlay, stored));
    Ok(visit.show("Readiness", &Readiness { down, pairs, is_checked }))
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Filter {
    pub(super) before: u64,
    cluster: String,
    pair: String,
    route: String,
}

#[derive(Template)]
#[template(path = "events.html")]
struct Events {
    filter: Filter,
    events: Vec<api::Event>,
    older: Option<u64>,
}

/// Where the page after one of `events` begins, if there may be one.
pub(super) fn older(events: &[api::Event]) -> Option<u64> {
    events
        .iter()
        .map(|event| event.sequence)
        .find(|sequence| *sequence != 0)
        .filter(|_| events.len() == PAGE)
}

pub(super) async fn events(visit: Visit, Query(filter): Query<Filter>) -> Page {
    let [cluster, pair, route] =
        [&filter.cluster, &filter.pair, &filter.route].map(|name| name.trim().to_owned());
    let request = api::ListEventsRequest {
        limit: PAGE as u32,
        before: filter.before,
        cluster,
        pair,
        route,
        ..Default::default()
    };
    let events = visit.take(visit.console.desk.list_events(visit.call(request)).await)?.events;
    Ok(visit.show("Events", &Events { filter, older: older(&events), events }))
}

#[derive(Template)]
#[template(path = "operations.html")]
struct Operations {
    moves: Vec<api::Move>,
    brokers: Vec<api::BrokerStatus>,
    /// Drills and switchovers: the pair, and how far each has got.
    others: Vec<(String, String)>,
}

pub(super) async fn operations(visit: Visit, Query(Seen { seen }): Query<Seen>) -> Page {
    let desk = &visit.console.desk;
    let (moves, brokers) = tokio::join!(
        desk.list_moves(visit.call(Default::default())),
        desk.list_brokers(visit.call(Default::default()))
    );
    let (mut moves, mut brokers) = (visit.take(moves)?.moves, visit.take(brokers)?.brokers);
    moves.truncate(PAGE * 10);
    brokers.retain(|broker| {
        !broker.operation.is_empty()
            && broker.rocketmq.as_ref().is_some_and(|it| it.stage != "retired")
    });
    let state = visit.node().store.state();
    let drills = state.drills().map(|(pair, drill)| {
        (
            pair.to_string(),
            format!("drill {}: {} of {} moves made", drill.id, drill.moves, drill.rounds.len() * 2),
        )
    });
    let pauses = state.pairs.iter().filter_map(|(name, pair)| {
        Some((name.to_string(), pair.gate.pause(state.is_rocketmq(name))?))
    });
    let others = drills.chain(pauses).collect();
    drop(state);
    Ok(visit.show_live("Operations", &Operations { moves, brokers, others }, "/operations", &seen))
}
