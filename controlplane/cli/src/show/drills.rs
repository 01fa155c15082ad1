//! The results of drills. Each is an event of the history.

use serde_json::{Value, json};
use tandem_core::time::Timestamp;
use tandem_proto::v1::{DrillReport, DrillTally, Event, PairStatus};

use super::{name, order_json};

fn with_counts(mut object: Value, tally: Option<DrillTally>) -> Value {
    let tally = tally.unwrap_or_default();
    for (key, count) in [
        ("confirmed", tally.confirmed),
        ("confirmed_away", tally.confirmed_away),
        ("lost", tally.lost),
        ("duplicated", tally.duplicated),
        ("stranded", tally.stranded),
        ("longest_gap_ms", tally.longest_gap_ms),
    ] {
        object[key] = count.into();
    }
    object
}

/// No token's name has a space.
fn is_scheduled(report: &DrillReport) -> bool {
    report.order.as_ref().is_some_and(|order| order.by.starts_with("node "))
}

pub(crate) fn json(event: &Event) -> Value {
    let report = event.drill.clone().unwrap_or_default();
    let rounds = report.rounds.iter().map(|round| {
        let object = json!({ "site": name(&round.site), "from": round.from, "to": round.to });
        with_counts(object, round.tally.clone())
    });
    let object = json!({
        "id": report.id,
        "pair": event.pair,
        "scheduled": is_scheduled(&report),
        "passed": report.passed,
        "failures": report.failures,
        "started": order_json(&report.order),
        "ended": Timestamp(event.unix_ms).to_string(),
        "own_messages_only": report.own_messages_only,
        "max_gap_ms": report.max_gap_ms,
        "rounds": rounds.collect::<Vec<_>>(),
    });
    with_counts(object, report.total)
}

fn counts(tally: Option<DrillTally>) -> [String; 5] {
    let DrillTally { confirmed, lost, duplicated, stranded, longest_gap_ms, .. } =
        tally.unwrap_or_default();
    [confirmed, lost, duplicated, stranded, longest_gap_ms].map(|count| count.to_string())
}

pub(crate) fn text(event: &Event) -> String {
    let rows = event.drill.iter().flat_map(|report| &report.rounds).map(|round| {
        let site = name(&round.site).unwrap_or("(all)").to_owned();
        let [confirmed, lost, duplicated, stranded, gap] = counts(round.tally.clone());
        [site, round.from.clone(), round.to.clone(), confirmed, lost, duplicated, stranded, gap]
    });
    let header = ["SITE", "FROM", "TO", "CONFIRMED", "LOST", "DUPLICATED", "STRANDED", "GAP MS"];
    format!("{}\n\n{}", crate::output::table(header, rows), event.message)
}

pub(crate) fn table(events: &[Event]) -> String {
    let rows = events.iter().map(|event| {
        let report = event.drill.clone().unwrap_or_default();
        let [confirmed, lost, _, stranded, gap] = counts(report.total.clone());
        let moved = if report.own_messages_only { "own messages" } else { "routes" }.to_owned();
        let result = if report.passed { "passed".to_owned() } else { report.failures.join("; ") };
        let ended = Timestamp(event.unix_ms).to_string();
        let by = match &report.order {
            Some(order) if !is_scheduled(&report) => order.by.clone(),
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

/// When each pair's next scheduled drill is due, as JSON and as text.
pub(crate) fn next(pairs: &[PairStatus]) -> (Value, String) {
    let due = |pair: &PairStatus| pair.next_drill_unix_ms.map(|at| Timestamp(at).to_string());
    let rows =
        pairs.iter().map(|pair| [pair.name.clone(), due(pair).unwrap_or("not scheduled".into())]);
    let json = pairs.iter().map(|pair| json!({ "pair": pair.name, "due": due(pair) }));
    (json.collect(), format!("\n\n{}", crate::output::table(["PAIR", "NEXT DRILL"], rows)))
}
