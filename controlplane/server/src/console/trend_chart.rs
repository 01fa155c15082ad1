//! Draws a cluster's publish rate and backlog over the last hour.

use std::fmt::Write;
use std::time::Duration;

use tandem_core::base::{Timestamp, Word};
use tandem_core::history::EventKind;
use tandem_proto::v1 as api;

use crate::clock;
use crate::node::Node;
use crate::node::trends::{Reading, TREND_SPAN, TREND_STEP};

const WIDTH: f64 = 360.0;
const HEIGHT: f64 = 50.0;
/// Readings that are further apart than this are not joined, since the cluster did not answer in between.
const LONGEST_LINE: Duration = Duration::from_secs(90);

pub(super) struct TrendChart {
    pub(super) title: &'static str,
    /// The line, as an SVG path.
    pub(super) path: String,
    pub(super) latest: Option<u64>,
    pub(super) peak: u64,
    /// The x coordinate of each failover, with its message.
    pub(super) failovers: Vec<(u64, String)>,
}

/// Returns the time at the charts' left edge. It moves in steps, so that a live page is not sent anew each time.
pub(super) fn start() -> Timestamp {
    let end = clock::timestamp().0.next_multiple_of(TREND_STEP.as_millis() as u64);
    Timestamp(end.saturating_sub(TREND_SPAN.as_millis() as u64))
}

pub(super) fn charts(
    node: &Node,
    (pair, cluster): (&str, &str),
    recent: &[api::Event],
) -> [TrendChart; 2] {
    let start = start();
    let x = |at: Timestamp| at.since(start).div_duration_f64(TREND_SPAN).min(1.0) * WIDTH;
    let mut readings =
        Vec::from_iter(node.trends.lock().get(cluster).into_iter().flat_map(|it| it.0.clone()));
    readings.retain(|it| it.at >= start);
    let moves = recent.iter().filter(|it| it.kind == EventKind::Moved.word() && it.pair == pair);
    let failovers =
        Vec::from_iter(moves.map(|it| (x(Timestamp(it.unix_ms)) as u64, it.message.clone())));
    let chart = |title, value: fn(&Reading) -> Option<u64>| {
        let points = Vec::from_iter(readings.iter().filter_map(|it| Some((it.at, value(it)?))));
        let peak = points.iter().map(|(_, value)| *value).max().unwrap_or_default();
        let (mut path, mut before) = (String::new(), None);
        for &(at, value) in &points {
            let is_joined =
                before.replace(at).is_some_and(|before| at.since(before) <= LONGEST_LINE);
            let y = HEIGHT - value as f64 * HEIGHT / peak.max(1) as f64;
            let _ = write!(path, "{}{:.1} {y:.1}h0", if is_joined { 'L' } else { 'M' }, x(at));
        }
        TrendChart {
            title,
            path,
            latest: readings.last().and_then(value),
            peak,
            failovers: failovers.clone(),
        }
    };
    [
        chart("Messages published a second", |it| it.rate),
        chart("Messages waiting", |it| Some(it.backlog)),
    ]
}
