//! Renders the edges for `tandem status`.

use serde_json::{Value, json};
use tandem_proto::v1::Edge;

use super::fields::if_set;

/// The most rows in the table. Edges that lag come first.
const MAX_ROWS: usize = 30;

pub(crate) fn json(edges: &[Edge]) -> Value {
    let edges = edges.iter().map(|edge| {
        json!({
            "name": edge.name,
            "site": edge.site,
            "application": if_set(&edge.application),
            "version": edge.version.max(1),
            "connected": edge.connected,
            "silent_ms": edge.silent_ms,
            "route_count": edge.route_count,
            "epoch": edge.epoch,
            "revision": edge.revision,
            "lagging": !edge.lagging_routes.is_empty(),
            "lagging_routes": edge.lagging_routes,
        })
    });
    edges.collect()
}

pub(crate) fn text(edges: &[Edge]) -> String {
    if edges.is_empty() {
        return String::new();
    }
    let mut edges: Vec<&Edge> = edges.iter().collect();
    edges.sort_by_key(|edge| (edge.lagging_routes.is_empty(), edge.connected));
    let rows = edges.iter().take(MAX_ROWS).map(|edge| {
        let unreachable = if edge.connected { "" } else { ", and out of touch" };
        let state = match edge.lagging_routes.as_slice() {
            [] => format!("up to date{unreachable}"),
            routes => format!("LAGS on {}{unreachable}", tandem_core::base::short_list(routes)),
        };
        [
            edge.name.clone(),
            edge.site.clone(),
            edge.route_count.to_string(),
            edge.revision.to_string(),
            state,
        ]
    });
    let more = edges
        .len()
        .checked_sub(MAX_ROWS)
        .filter(|more| *more > 0)
        .map(|more| format!("\nand {more} more"));
    let table = crate::output::table(["EDGE", "SITE", "ROUTES", "REVISION", "STATE"], rows);
    format!("\n\n{table}{}", more.unwrap_or_default())
}
