//! The list of drills, and the report of one drill.

use askama::Template;
use axum::extract::Query;
use axum::http::Uri;
use serde::Deserialize;
use tandem_core::base::Word;
use tandem_core::history::EventKind;
use tandem_proto::v1 as api;
use tandem_proto::v1::admin_server::Admin;
use tonic::Status;

use super::display;
use super::history::{EventFilter, History};
use super::render::PageResult;
use super::session::Session;

/// The size of a chart.
const WIDTH: f64 = 900.0;
const HEIGHT: f64 = 120.0;

#[derive(Template)]
#[template(path = "drills.html")]
struct Drills {
    history: History,
}

pub(super) async fn list(
    session: Session,
    uri: Uri,
    Query(EventFilter { before, .. }): Query<EventFilter>,
) -> PageResult {
    let request = api::ListEventsRequest { before, drill_results: true, ..Default::default() };
    Ok(session.show("Drills", &Drills { history: History::read(&session, &uri, request).await? }))
}

/// The chart of confirms over time for one round of a drill.
struct RoundChart {
    round: api::DrillRound,
    counts: api::DrillTally,
    /// The SVG points of the two lines: confirms by the usual cluster, and by the other.
    home: String,
    away: String,
    /// The ends of the axes: confirms a second at the top, and seconds at the right.
    top: u64,
    seconds: String,
    /// The moves and verdicts to mark, each with its x coordinate.
    faults: Vec<(u64, String)>,
}

fn chart(round: &api::DrillRound, verdicts: &[(u64, &str)]) -> RoundChart {
    let counts = round.tally.clone().unwrap_or_default();
    let api::DrillPlot { step_ms, home, away, moves_ms } = counts.plot.clone().unwrap_or_default();
    let (steps, most) = (
        home.len().max(1) as f64,
        home.iter().chain(&away).copied().max().unwrap_or_default().max(1),
    );
    let line = |counts: &[u32]| {
        let points = counts.iter().enumerate().map(|(i, count)| {
            let [left, right] = [i, i + 1].map(|i| i as f64 * WIDTH / steps);
            format!(
                "{left:.1},{y:.1} {right:.1},{y:.1} ",
                y = HEIGHT - f64::from(*count) * HEIGHT / f64::from(most)
            )
        });
        points.collect()
    };
    let length = steps * step_ms.max(1) as f64;
    let moves = moves_ms
        .iter()
        .copied()
        .zip([format!("{} is taken away", round.from), format!("{} is given back", round.from)]);
    let faults = moves.chain(verdicts.iter().map(|(at, text)| (*at, (*text).to_owned())));
    let faults = faults.map(|(at, text)| {
        (
            ((at as f64 / length).min(1.0) * WIDTH) as u64,
            format!("{:.1} s: {text}", at as f64 / 1e3),
        )
    });
    RoundChart {
        round: round.clone(),
        counts,
        home: line(&home),
        away: line(&away),
        top: u64::from(most) * 1_000 / step_ms.max(1),
        seconds: format!("{:.1}", length / 1e3),
        faults: faults.collect(),
    }
}

#[derive(Template)]
#[template(path = "drill.html")]
struct Drill<'a> {
    report: &'a api::DrillReport,
    charts: Vec<RoundChart>,
}

#[derive(Deserialize)]
pub(super) struct DrillQuery {
    pair: String,
    /// The sequence number of the event that ended the drill.
    event: u64,
}

pub(super) async fn one(
    session: Session,
    Query(DrillQuery { pair, event }): Query<DrillQuery>,
) -> PageResult {
    let request = api::ListEventsRequest {
        limit: 200,
        before: event.saturating_add(1),
        pair: pair.clone(),
        ..Default::default()
    };
    let events = session
        .message_of(session.console.service.list_events(session.call(request)).await)?
        .events;
    let report =
        events.last().filter(|last| last.sequence == event).and_then(|last| last.drill.as_ref());
    let report =
        report.ok_or_else(|| session.fail(&Status::not_found("the history has no such drill")))?;
    let began = report.order.as_ref().map_or(0, |attribution| attribution.unix_ms);
    let verdicts = events.iter().filter(|one| one.kind == EventKind::Verdict.word());
    let verdicts: Vec<(u64, &str)> = verdicts
        .filter_map(|one| Some((one.unix_ms.checked_sub(began)?, one.message.as_str())))
        .collect();
    let charts = report.rounds.iter().map(|round| chart(round, &verdicts)).collect();
    Ok(session.show(&format!("Drill {} of {pair}", report.id), &Drill { report, charts }))
}
