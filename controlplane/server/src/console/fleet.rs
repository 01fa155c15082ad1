//! The pages for routes, readiness, events and operations.

use std::ops::Bound;

use askama::Template;
use axum::extract::Query;
use serde::Deserialize;
use tandem_core::base::Word;
use tandem_core::fleet::{Finding, FindingKind};
use tandem_core::scaling::BrokerStage;
use tandem_core::tokens::Right;
use tandem_proto::v1 as api;
use tandem_proto::v1::admin_server::Admin;
use tandem_proto::v1::brokers_server::Brokers;
use tandem_proto::v1::placement_server::Placement;

use super::display;
use super::overview::{LiveQuery, backlog};
use super::render::{PAGE_ROWS, PageResult};
use super::session::Session;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct RouteSearch {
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

pub(super) async fn routes(
    session: Session,
    Query(RouteSearch { q, after }): Query<RouteSearch>,
) -> PageResult {
    session.needs(Right::Read)?;
    let (node, wanted) = (session.node(), q.trim().to_lowercase());
    let page = tokio::task::block_in_place(|| {
        let state = node.store.state();
        let later = state
            .fleet()
            .routes()
            .range::<str, _>((Bound::Excluded(after.as_str()), Bound::Unbounded));
        let mut names = later
            .map(|(name, _)| name.as_str())
            .filter(|name| name.to_lowercase().contains(&wanted));
        let row = |name: &str| {
            let mut overlay = node.overlay.lock();
            let sites = state.fleet().traffic_sites().filter_map(|(site, _)| {
                Some(tandem_wire::directions(
                    &overlay.directions(&state, name, site.as_str()).ok()?,
                    state.epoch(),
                    true,
                ))
            });
            (name.to_owned(), sites.collect())
        };
        let rows: Vec<(String, Vec<api::Directions>)> =
            names.by_ref().take(PAGE_ROWS).map(row).collect();
        Routes {
            q,
            total: state.fleet().routes().len(),
            next: names.next().and(rows.last()).map(|(name, _)| name.clone()),
            rows,
        }
    });
    Ok(session.show("Routes", &page))
}

#[derive(Template)]
#[template(path = "route.html")]
struct Route {
    name: String,
    answer: api::ExplainResponse,
}

#[derive(Deserialize)]
pub(super) struct NameQuery {
    #[serde(default)]
    name: String,
}

pub(super) async fn route(
    session: Session,
    Query(NameQuery { name }): Query<NameQuery>,
) -> PageResult {
    let request = api::ExplainRequest { route: name.clone(), site: String::new() };
    let answer =
        session.message_of(session.console.service.explain(session.call(request)).await)?;
    Ok(session.show(&format!("Route {name}"), &Route { name, answer }))
}

#[derive(Template)]
#[template(path = "readiness.html")]
struct Readiness {
    /// Each cluster that is down, with its backlog.
    down: Vec<(String, String)>,
    pairs: Vec<(String, Vec<api::CheckFinding>)>,
    is_checked: bool,
}

/// Shows the findings that the leader has committed or, if a pair is named, checks that pair now.
pub(super) async fn readiness(
    session: Session,
    Query(NameQuery { name }): Query<NameQuery>,
) -> PageResult {
    session.needs(Right::Read)?;
    let checked = match name.as_str() {
        "" => None,
        _ => Some(
            session
                .message_of(
                    session
                        .console
                        .service
                        .check(session.call(api::CheckRequest { pair: name.clone() }))
                        .await,
                )?
                .findings,
        ),
    };
    let (node, is_checked) = (session.node(), checked.is_some());
    let (stored, overlay) = (node.store.state(), node.overlay.lock());
    let state = overlay.effective_state(&stored);
    let committed = state.fleet().pairs().iter().map(|(name, pair)| {
        let obstacles = state.operational_obstacles(pair).into_iter().map(|detail| Finding {
            kind: FindingKind::Health,
            cluster: "".into(),
            detail,
        });
        (
            name.to_string(),
            obstacles
                .chain(pair.readiness.all_findings())
                .map(|finding| tandem_wire::check_finding(&finding))
                .collect(),
        )
    });
    let pairs = checked.map_or_else(|| committed.collect(), |findings| vec![(name, findings)]);
    let down = state.fleet().clusters().iter().filter(|(_, cluster)| cluster.is_down());
    let down = down.map(|(name, _)| (name.to_string(), backlog(node, name.as_str()))).collect();
    drop((overlay, stored));
    Ok(session.show("Readiness", &Readiness { down, pairs, is_checked }))
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct EventFilter {
    pub(super) before: u64,
    cluster: String,
    pair: String,
    route: String,
}

#[derive(Template)]
#[template(path = "events.html")]
struct Events {
    filter: EventFilter,
    events: Vec<api::Event>,
    older: Option<u64>,
}

/// Returns the `before` value for the page of older events, if there may be one.
pub(super) fn older(events: &[api::Event]) -> Option<u64> {
    events
        .iter()
        .map(|event| event.sequence)
        .find(|sequence| *sequence != 0)
        .filter(|_| events.len() == PAGE_ROWS)
}

pub(super) async fn events(session: Session, Query(filter): Query<EventFilter>) -> PageResult {
    let [cluster, pair, route] =
        [&filter.cluster, &filter.pair, &filter.route].map(|name| name.trim().to_owned());
    let request = api::ListEventsRequest {
        limit: PAGE_ROWS as u32,
        before: filter.before,
        cluster,
        pair,
        route,
        ..Default::default()
    };
    let events = session
        .message_of(session.console.service.list_events(session.call(request)).await)?
        .events;
    Ok(session.show("Events", &Events { filter, older: older(&events), events }))
}

#[derive(Template)]
#[template(path = "operations.html")]
struct Operations {
    moves: Vec<api::Move>,
    brokers: Vec<api::BrokerStatus>,
    /// Drills and switchovers: the pair, and how far each has got.
    others: Vec<(String, String)>,
}

pub(super) async fn operations(
    session: Session,
    Query(LiveQuery { seen }): Query<LiveQuery>,
) -> PageResult {
    let service = &session.console.service;
    let (moves, brokers) = tokio::join!(
        service.list_moves(session.call(Default::default())),
        service.list_brokers(session.call(Default::default()))
    );
    let (mut moves, mut brokers) =
        (session.message_of(moves)?.moves, session.message_of(brokers)?.brokers);
    moves.truncate(PAGE_ROWS * 10);
    brokers.retain(|broker| {
        !broker.operation.is_empty()
            && broker.rocketmq.as_ref().is_some_and(|it| it.stage != BrokerStage::Retired.word())
    });
    let state = session.node().store.state();
    let drills = state.failover().drills().map(|(pair, drill)| {
        (
            pair.to_string(),
            format!("drill {}: {} of {} moves made", drill.id, drill.moves, drill.rounds.len() * 2),
        )
    });
    let pauses = state.fleet().pairs().iter().filter_map(|(name, pair)| {
        Some((
            name.to_string(),
            state.failover().for_pair(pair).active.pause_reason(state.fleet().is_rocketmq(name))?,
        ))
    });
    let others = drills.chain(pauses).collect();
    drop(state);
    Ok(session.show_live(
        "Operations",
        &Operations { moves, brokers, others },
        "/operations",
        &seen,
    ))
}
