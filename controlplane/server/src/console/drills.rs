//! Drills' reports.

use askama::Template;
use axum::extract::Query;
use serde::Deserialize;
use tandem_core::event::EventKind;
use tandem_proto::v1 as api;
use tandem_proto::v1::admin_server::Admin;
use tonic::Status;

use super::fleet::{Filter, older};
use super::session::Visit;
use super::{Failure, PAGE, Page, words};

/// The area of a plot.
const WIDTH: f64 = 900.0;
const HEIGHT: f64 = 120.0;

#[derive(Template)]
#[template(path = "drills.html")]
struct Drills {
    events: Vec<api::Event>,
    older: Option<u64>,
}

async fn events(
    visit: &Visit,
    request: api::ListEventsRequest,
) -> Result<Vec<api::Event>, Failure> {
    Ok(visit.take(visit.console.desk.list_events(visit.call(request)).await)?.events)
}

pub(super) async fn list(visit: Visit, Query(Filter { before, .. }): Query<Filter>) -> Page {
    let events = events(
        &visit,
        api::ListEventsRequest {
            limit: PAGE as u32,
            before,
            drill_results: true,
            ..Default::default()
        },
    )
    .await?;
    Ok(visit.show("Drills", &Drills { older: older(&events), events }))
}

/// One round's picture.
struct Plot {
    round: api::DrillRound,
    tally: api::DrillTally,
    /// Points of the two lines.
    home: String,
    away: String,
    /// The confirms a second at its top, and the seconds at its right.
    top: u64,
    seconds: String,
    /// Each with its place.
    faults: Vec<(u64, String)>,
}

fn plot(round: &api::DrillRound, verdicts: &[(u64, &str)]) -> Plot {
    let tally = round.tally.clone().unwrap_or_default();
    let api::DrillPlot { step_ms, home, away, moves_ms } = tally.plot.clone().unwrap_or_default();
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
    Plot {
        round: round.clone(),
        tally,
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
    plots: Vec<Plot>,
}

#[derive(Deserialize)]
pub(super) struct Which {
    pair: String,
    /// The sequence number of the event that ended it.
    event: u64,
}

pub(super) async fn one(visit: Visit, Query(Which { pair, event }): Query<Which>) -> Page {
    let events = events(
        &visit,
        api::ListEventsRequest {
            limit: 200,
            before: event.saturating_add(1),
            pair: pair.clone(),
            ..Default::default()
        },
    )
    .await?;
    let report =
        events.last().filter(|last| last.sequence == event).and_then(|last| last.drill.as_ref());
    let report =
        report.ok_or_else(|| visit.fail(&Status::not_found("the history has no such drill")))?;
    let began = report.order.as_ref().map_or(0, |order| order.unix_ms);
    let verdicts = events.iter().filter(|one| one.kind == EventKind::Verdict.word());
    let verdicts: Vec<(u64, &str)> = verdicts
        .filter_map(|one| Some((one.unix_ms.checked_sub(began)?, one.message.as_str())))
        .collect();
    let plots = report.rounds.iter().map(|round| plot(round, &verdicts)).collect();
    Ok(visit.show(&format!("Drill {} of {pair}", report.id), &Drill { report, plots }))
}
