//! Renders the results of drills. Each result is an event in the history.

use serde_json::{Value, json};
use tandem_core::base::Timestamp;
use tandem_core::history::markers::is_node_actor;
use tandem_proto::v1::{DrillReport, DrillTally, Event, PairStatus};

use super::fields::{attribution_json, if_set};

fn with_counts(mut object: Value, counts: Option<DrillTally>) -> Value {
    let counts = counts.unwrap_or_default();
    for (key, count) in [
        ("confirmed", counts.confirmed),
        ("confirmed_away", counts.confirmed_away),
        ("lost", counts.lost),
        ("duplicated", counts.duplicated),
        ("stranded", counts.stranded),
        ("longest_gap_ms", counts.longest_gap_ms),
    ] {
        object[key] = count.into();
    }
    object
}

/// Returns whether a node started the drill, as "node NAME". No token's name has a space.
fn is_scheduled(report: &DrillReport) -> bool {
    report.order.as_ref().is_some_and(|attribution| is_node_actor(&attribution.by))
}

pub(crate) fn json(event: &Event) -> Value {
    let report = event.drill.clone().unwrap_or_default();
    let rounds = report.rounds.iter().map(|round| {
        let object = json!({ "site": if_set(&round.site), "from": round.from, "to": round.to });
        with_counts(object, round.tally.clone())
    });
    let object = json!({
        "id": report.id,
        "pair": event.pair,
        "scheduled": is_scheduled(&report),
        "passed": report.passed,
        "failures": report.failures,
        "started": attribution_json(&report.order),
        "ended": Timestamp(event.unix_ms).to_string(),
        "own_messages_only": report.own_messages_only,
        "max_gap_ms": report.max_gap_ms,
        "rounds": rounds.collect::<Vec<_>>(),
    });
    with_counts(object, report.total)
}

fn count_cells(counts: Option<DrillTally>) -> [String; 5] {
    let DrillTally { confirmed, lost, duplicated, stranded, longest_gap_ms, .. } =
        counts.unwrap_or_default();
    [confirmed, lost, duplicated, stranded, longest_gap_ms].map(|count| count.to_string())
}

pub(crate) fn text(event: &Event) -> String {
    let rows = event.drill.iter().flat_map(|report| &report.rounds).map(|round| {
        let site = if_set(&round.site).unwrap_or("(all)").to_owned();
        let [confirmed, lost, duplicated, stranded, gap] = count_cells(round.tally.clone());
        [site, round.from.clone(), round.to.clone(), confirmed, lost, duplicated, stranded, gap]
    });
    let header = ["SITE", "FROM", "TO", "CONFIRMED", "LOST", "DUPLICATED", "STRANDED", "GAP MS"];
    format!("{}\n\n{}", crate::output::table(header, rows), event.message)
}

pub(crate) fn table(events: &[Event]) -> String {
    let rows = events.iter().map(|event| {
        let report = event.drill.clone().unwrap_or_default();
        let [confirmed, lost, _, stranded, gap] = count_cells(report.total.clone());
        let moved = if report.own_messages_only { "own messages" } else { "routes" }.to_owned();
        let result = if report.passed { "passed".to_owned() } else { report.failures.join("; ") };
        let ended = Timestamp(event.unix_ms).to_string();
        let by = match &report.order {
            Some(attribution) if !is_scheduled(&report) => attribution.by.clone(),
            _ => "schedule".to_owned(),
        };
        let (id, pair) = (report.id.to_string(), event.pair.clone());
        [id, ended, pair, by, moved, confirmed, lost, stranded, gap, result]
    });
    let header = [
        "ID",
        "ENDED",
        "PAIR",
        "STARTED BY",
        "MOVED",
        "CONFIRMED",
        "LOST",
        "STRANDED",
        "GAP MS",
        "RESULT",
    ];
    crate::output::table(header, rows)
}

/// Returns when each pair's next scheduled drill is due, as JSON and as text.
pub(crate) fn next(pairs: &[PairStatus]) -> (Value, String) {
    let due = |pair: &PairStatus| pair.next_drill_unix_ms.map(|at| Timestamp(at).to_string());
    let rows =
        pairs.iter().map(|pair| [pair.name.clone(), due(pair).unwrap_or("not scheduled".into())]);
    let json = pairs.iter().map(|pair| json!({ "pair": pair.name, "due": due(pair) }));
    (json.collect(), format!("\n\n{}", crate::output::table(["PAIR", "NEXT DRILL"], rows)))
}
