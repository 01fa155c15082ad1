//! The live page of long work: what is under way, what was given up, and what has lately happened.

use askama::Template;
use axum::extract::Query;
use tandem_core::base::Word;
use tandem_core::history::EventKind;
use tandem_core::scaling::BrokerStage;
use tandem_core::state::State;
use tandem_core::tokens::Right;
use tandem_proto::v1 as api;
use tandem_proto::v1::brokers_server::Brokers;
use tandem_proto::v1::placement_server::Placement;

use super::display;
use super::overview::LiveQuery;
use super::paging::PAGE_ROWS;
use super::render::PageResult;
use super::session::Session;

const MOVES_SHOWN: usize = 500;

#[derive(Template)]
#[template(path = "operations.html")]
struct Operations {
    moves: Vec<api::Move>,
    unshown_moves: usize,
    brokers: Vec<api::BrokerStatus>,
    others: Vec<String>,
    given_up: Vec<api::GivenUpMove>,
    /// Each closed pair, with how many routes are still on it.
    closed: Vec<(String, usize)>,
    events: Vec<api::Event>,
    may_operate: bool,
}

/// Describes the drills, switchovers, recoveries and moves of backlogs that are under way.
pub(super) fn work_on_pairs(state: &State) -> Vec<String> {
    let (fleet, failover) = (state.fleet(), state.failover());
    let drills = failover.drills().map(|(pair, it)| {
        format!(
            "Drill {} of {pair} is running: {} of {} moves made",
            it.id,
            it.moves,
            it.rounds.len() * 2
        )
    });
    let pauses = fleet.pairs().iter().filter_map(|(name, pair)| {
        Some(format!(
            "{name} is paused: {}",
            failover.for_pair(pair).active.pause_reason(fleet.is_rocketmq(name))?
        ))
    });
    let recoveries =
        fleet.pairs().values().flat_map(|pair| &pair.copies).filter_map(|(name, copies)| {
            let recovery = copies.recovery.as_ref().filter(|it| !it.is_over)?;
            Some(format!(
                "{name} is {}: {} of its messages are on the other cluster",
                describe_recovery(copies.recovery_state()),
                recovery.recovered
            ))
        });
    let backlogs = fleet.clusters().iter().filter_map(|(name, cluster)| {
        let it: api::BacklogMove = tandem_wire::Wire::to_wire(cluster.backlog_move.as_ref()?);
        (!it.done && !it.cancelled).then(|| {
            format!(
                "The backlog of {name} is being moved to {}: {} messages so far",
                it.to, it.moved
            )
        })
    });
    drills.chain(pauses).chain(recoveries).chain(backlogs).collect()
}

fn describe_recovery(state: &str) -> &'static str {
    match state {
        "recovering" => "being recovered",
        "returning" => "back, and its recovered messages are being taken out",
        _ => "recovered, and not back yet",
    }
}

/// Returns the waivers that a drain needs to end.
fn needed_waivers(progress: &api::BrokerProgress) -> String {
    let needed = progress.remains.iter().filter(|it| it.needs_waiver).map(|it| it.waiver.as_str());
    Vec::from_iter(std::collections::BTreeSet::from_iter(needed)).join(", ")
}

pub(super) async fn page(
    session: Session,
    Query(LiveQuery { seen }): Query<LiveQuery>,
) -> PageResult {
    let service = &session.console.service;
    let (moves, brokers) = tokio::join!(
        service.list_moves(
            session.call(api::ListMovesRequest { given_up: true, ..Default::default() })
        ),
        service.list_brokers(session.call(Default::default()))
    );
    let (api::ListMovesResponse { mut moves, given_up, .. }, mut brokers) =
        (session.message_of(moves)?, session.message_of(brokers)?.brokers);
    let unshown_moves = moves.drain(moves.len().min(MOVES_SHOWN)..).count();
    brokers.retain(|it| {
        !it.operation.is_empty()
            && it.rocketmq.as_ref().is_some_and(|it| it.stage != BrokerStage::Retired.word())
    });
    let work = session.node().recent_work();
    let mut events = Vec::from_iter(
        work.iter().rev().filter(|it| it.kind != EventKind::Moved.word()).take(PAGE_ROWS).cloned(),
    );
    events.reverse();
    let state = session.node().store.state();
    let routes_on = |pair| {
        state.fleet().routes().values().filter(|it| it.spec.pairs.contains_key(pair)).count()
    };
    let closed = state
        .fleet()
        .closed_pairs()
        .iter()
        .map(|pair| (pair.to_string(), routes_on(pair)))
        .collect();
    let (others, may_operate) = (work_on_pairs(&state), session.may(Right::Operate));
    drop(state);
    let page =
        Operations { moves, unshown_moves, brokers, others, given_up, closed, events, may_operate };
    Ok(session.show_live("Operations", &page, "/operations", &seen))
}
