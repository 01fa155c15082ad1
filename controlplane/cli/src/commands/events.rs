//! `tandem events`.

use std::time::SystemTime;

use serde_json::json;
use tandem_core::history::EventKind;
use tandem_proto::v1 as api;

use crate::output::Output;
use crate::render::{self, events};
use crate::rpc::{Remote, list_events};

#[derive(clap::Args)]
pub(crate) struct Events {
    /// How many of the latest events to show, up to 10000
    #[arg(short = 'n', long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
    /// Show only events before the one with this number (the # column), to page back
    #[arg(long, value_name = "N")]
    before: Option<u64>,
    /// Show only events about this cluster
    #[arg(long)]
    cluster: Option<String>,
    /// Show only events about this pair or its clusters
    #[arg(long)]
    pair: Option<String>,
    /// Show only events about this route or its pairs
    #[arg(long)]
    route: Option<String>,
    /// Show only events from this time on. Give a UTC time, such as 2026-03-01 or 2026-03-01T04:12:00Z, or
    /// an age, such as 2h
    #[arg(long, value_name = "TIME", value_parser = unix_ms)]
    since: Option<u64>,
    /// Show only events before this time, given as for --since
    #[arg(long, value_name = "TIME", value_parser = unix_ms)]
    until: Option<u64>,
    /// Show only these kinds of event (the KIND column), separated by commas, such as moved,switch
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    kind: Vec<EventKind>,
    /// Show only events with this text in them, in any letter case
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
}

/// Parses a UTC time or an age into Unix milliseconds.
fn unix_ms(text: &str) -> Result<u64, &'static str> {
    let text = text.trim();
    // A date alone means its midnight, and a time without seconds means the start of that minute.
    let mut whole =
        ["", ":00", "T00:00:00"].iter().map(|end| text.trim_end_matches('Z').to_owned() + end);
    let time = whole.find_map(|it| humantime::parse_rfc3339_weak(&it).ok());
    let time =
        time.or_else(|| SystemTime::now().checked_sub(humantime::parse_duration(text).ok()?));
    let time =
        time.ok_or("give a time in UTC, such as 2026-03-01T04:12:00Z, or an age, such as 2h")?;
    // The API takes zero to mean that there is no bound.
    Ok(time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |it| it.as_millis() as u64).max(1))
}

pub(crate) async fn run(remote: &Remote, command: Events, out: Output) -> anyhow::Result<()> {
    let request = api::ListEventsRequest {
        limit: command.limit,
        before: command.before.unwrap_or_default(),
        cluster: command.cluster.unwrap_or_default(),
        pair: command.pair.unwrap_or_default(),
        route: command.route.unwrap_or_default(),
        drill_results: false,
        since_unix_ms: command.since.unwrap_or_default(),
        until_unix_ms: command.until.unwrap_or_default(),
        kinds: command.kind.iter().map(ToString::to_string).collect(),
        search: command.search.unwrap_or_default(),
    };
    anyhow::ensure!(
        command.since.zip(command.until).is_none_or(|(since, until)| since < until),
        "--since must be earlier than --until"
    );
    let answer = list_events(remote, &request).await?;
    render::warn_without_quorum(answer.quorum);
    out.print(
        json!({ "quorum": answer.quorum, "events": events::json(&answer.events) }),
        events::table(&answer.events),
    )
}
