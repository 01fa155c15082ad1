//! Renders moves of routes, and the pairs' load and capacity.

use std::collections::BTreeMap;

use serde_json::json;
use tandem_core::base::parse_word;
use tandem_core::fleet::MovePhase;
use tandem_proto::v1 as api;

use super::fields::{attribution_json, if_set, time, warn_without_quorum};
use crate::output::{Output, table};

pub(crate) fn weights(pairs: &BTreeMap<String, u32>) -> String {
    let pair = |(pair, weight): (&String, &u32)| {
        if pairs.len() == 1 { pair.clone() } else { format!("{pair}={weight}") }
    };
    pairs.iter().map(pair).collect::<Vec<_>>().join(" ")
}

/// Returns one line of progress, about the move that is furthest behind.
pub(crate) fn progress(moves: &[api::Move]) -> String {
    let least = moves.iter().min_by_key(|one| parse_word::<MovePhase>(&one.phase).ok());
    let Some(api::Move { route, phase, waiting_for, .. }) = least else { return String::new() };
    let count = if moves.len() > 1 {
        format!("{} routes are moving. ", moves.len())
    } else {
        String::new()
    };
    let wait =
        if_set(waiting_for).map(|what| format!(", and waiting for {what}")).unwrap_or_default();
    format!("{count}{route} is {phase}{wait}")
}

pub(crate) fn list(answer: &api::ListMovesResponse, out: Output) -> anyhow::Result<()> {
    warn_without_quorum(answer.quorum);
    let all = answer.moves.iter().map(|one| {
        json!({
            "route": one.route, "from": one.from, "to": one.to, "phase": one.phase,
            "waiting_for": if_set(&one.waiting_for), "order": attribution_json(&one.order),
            "forced": one.forced, "cancelled": one.cancelled,
        })
    });
    let rows = answer.moves.iter().map(|one| {
        [
            one.route.clone(),
            weights(&one.from),
            weights(&one.to),
            one.phase.clone(),
            one.waiting_for.clone(),
        ]
    });
    let given_up = answer.given_up.iter().map(|it| json!({ "route": it.route, "to": it.to, "cause": it.cause, "time": time(Some(it.unix_ms)) }));
    let mut text = table(["ROUTE", "FROM", "TO", "PHASE", "WAITING FOR"], rows);
    for api::GivenUpMove { route, to, cause, .. } in &answer.given_up {
        text += &format!("\n\nThe move of {route} was given up: {cause}");
        if !to.is_empty() {
            text += &format!("\nTo try again: tandem route move {route} --to {to}");
        }
    }
    out.print(json!({ "quorum": answer.quorum, "moves": all.collect::<Vec<_>>(), "given_up": given_up.collect::<Vec<_>>() }), text)
}

pub(crate) fn pairs(answer: &api::ListPairsResponse, out: Output) -> anyhow::Result<()> {
    warn_without_quorum(answer.quorum);
    let pairs = answer.pairs.iter().map(|pair| {
        json!({
            "name": pair.name, "route_count": pair.route_count, "closed": pair.closed,
            "capacity": pair.capacity, "promised": pair.promised, "measured": pair.measured,
            "taken": pair.taken, "hot": pair.hot,
        })
    });
    let suggestions = answer
        .suggestions
        .iter()
        .map(|one| json!({ "route": one.route, "from": one.from, "to": one.to, "rate": one.rate }));
    let rows = answer.pairs.iter().map(|pair| {
        let counts = [
            Some(pair.route_count),
            pair.capacity,
            Some(pair.promised),
            pair.measured,
            Some(pair.taken),
        ];
        let [routes, capacity, promised, measured, taken] =
            counts.map(|count| count.map_or("unknown".into(), |count| count.to_string()));
        let state = [(pair.hot, "HOT"), (pair.closed, "closed")]
            .map(|(is, word)| if is { word } else { "" });
        [
            pair.name.clone(),
            routes,
            capacity,
            promised,
            measured,
            taken,
            state.join(" ").trim().to_owned(),
        ]
    });
    let mut text =
        table(["PAIR", "ROUTES", "CAPACITY", "PROMISED", "MEASURED", "TAKEN", "STATE"], rows);
    for api::Suggestion { route, from, to, rate } in &answer.suggestions {
        text += &format!(
            "\nTo take {rate} messages a second off {from}: tandem route move {route} --from {from} --to {to}"
        );
    }
    let json = json!({ "quorum": answer.quorum, "pairs": pairs.collect::<Vec<_>>(), "suggestions": suggestions.collect::<Vec<_>>() });
    out.print(json, text)
}
