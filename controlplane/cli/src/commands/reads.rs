//! `tandem status`, `tandem explain`, `tandem events` and `tandem broker-conf`.

use std::time::SystemTime;

use anyhow::Context;
use serde_json::json;
use tandem_core::event::EventKind;
use tandem_core::fleet::SplitBrain;
use tandem_proto::v1 as api;
use tandem_wire::Wire;

use crate::output::Output;
use crate::remote::{Failed, Remote};
use crate::show::{self, directions, events};

pub(crate) async fn status(remote: &Remote, out: Output) -> anyhow::Result<()> {
    let status = remote.read(
        |status: &api::StatusResponse| status.quorum,
        async |node| node.admin().status(api::StatusRequest {}).await,
    );
    let all = api::ListEdgesRequest::default();
    let (status, edges) = tokio::try_join!(status, super::reset::list_edges(remote, &all))?;
    let mut json = show::status::json(&status);
    json["edges"] = show::edges::json(&edges);
    let to_do = show::to_do::list(&status, &edges);
    json["to_do"] = show::to_do::json(&to_do);
    let text = [show::status::text(&status), show::edges::text(&edges), show::to_do::text(&to_do)];
    out.print(json, text.concat())
}

#[derive(clap::Args)]
pub(crate) struct Explain {
    /// The route's name
    route: String,
    /// Only for edges in this site
    #[arg(long)]
    site: Option<String>,
}

pub(crate) async fn explain(remote: &Remote, command: Explain, out: Output) -> anyhow::Result<()> {
    let request =
        api::ExplainRequest { route: command.route, site: command.site.unwrap_or_default() };
    let current = |answer: &api::ExplainResponse| {
        answer.explanations.iter().flat_map(|one| &one.directions).all(|one| one.quorum)
    };
    let answer =
        remote.read(current, async |node| node.admin().explain(request.clone()).await).await?;

    let (mut sites, mut text) = (Vec::new(), String::new());
    for api::Explanation { directions: found, facts } in &answer.explanations {
        let Some(found) = found else { continue };
        sites.push(
            json!({ "site": found.site, "directions": directions::json(found), "facts": facts }),
        );
        text += &format!("{}\n{}\n\n", directions::text(found), show::bullets(facts));
    }
    text += &events::table(&answer.events);
    out.print(
        json!({ "route": request.route, "sites": sites, "events": events::json(&answer.events) }),
        text,
    )
}

#[derive(clap::Args)]
pub(crate) struct Events {
    /// How many of the latest to show, up to 10000
    #[arg(short = 'n', long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
    /// Only those before the event with this number
    #[arg(long, value_name = "N")]
    before: Option<u64>,
    /// Only this cluster's
    #[arg(long)]
    cluster: Option<String>,
    /// Only this pair's, with its clusters'
    #[arg(long)]
    pair: Option<String>,
    /// Only this route's, with its pairs'
    #[arg(long)]
    route: Option<String>,
    /// Only from this time on: one in UTC, such as 2026-03-01 or 2026-03-01T04:12:00Z, or an age, such as 2h
    #[arg(long, value_name = "TIME", value_parser = unix_ms)]
    since: Option<u64>,
    /// Only before this time
    #[arg(long, value_name = "TIME", value_parser = unix_ms)]
    until: Option<u64>,
    /// Only of these kinds, such as moved,switch
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    kind: Vec<EventKind>,
}

fn unix_ms(text: &str) -> Result<u64, &'static str> {
    let text = text.trim();
    // A date stands for its midnight, and a minute for its first second.
    let mut whole =
        ["", ":00", "T00:00:00"].iter().map(|end| text.trim_end_matches('Z').to_owned() + end);
    let time = whole.find_map(|it| humantime::parse_rfc3339_weak(&it).ok());
    let time =
        time.or_else(|| SystemTime::now().checked_sub(humantime::parse_duration(text).ok()?));
    let time =
        time.ok_or("give a time in UTC, such as 2026-03-01T04:12:00Z, or an age, such as 2h")?;
    // Zero would be no bound.
    Ok(time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |it| it.as_millis() as u64).max(1))
}

pub(super) async fn list_events(
    remote: &Remote,
    request: &api::ListEventsRequest,
) -> Result<api::ListEventsResponse, Failed> {
    let current = |answer: &api::ListEventsResponse| answer.quorum;
    remote.read(current, async |node| node.admin().list_events(request.clone()).await).await
}

pub(crate) async fn events(remote: &Remote, command: Events, out: Output) -> anyhow::Result<()> {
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
    };
    anyhow::ensure!(
        command.since.zip(command.until).is_none_or(|(since, until)| since < until),
        "--since must be earlier than --until"
    );
    let answer = list_events(remote, &request).await?;
    show::warn_without_quorum(answer.quorum);
    out.print(
        json!({ "quorum": answer.quorum, "events": events::json(&answer.events) }),
        events::table(&answer.events),
    )
}

pub(crate) async fn broker_conf(remote: &Remote, name: &str, out: Output) -> anyhow::Result<()> {
    let status = remote.call(async |node| node.admin().status(api::StatusRequest {}).await).await?;
    let cluster = status
        .clusters
        .into_iter()
        .find(|cluster| cluster.name == name)
        .with_context(|| format!("no cluster is named {name:?}"))?;
    anyhow::ensure!(
        cluster.kind() != api::ClusterKind::Rocketmq,
        "{name} is RocketMQ, which has no split_brain policy"
    );
    let version = cluster
        .verdict
        .unwrap_or_default()
        .brokers
        .into_values()
        .find_map(|finding| finding.version);
    let lines = SplitBrain::from_wire(cluster.split_brain)?.rabbitmq_conf(version.as_deref());
    out.print(json!({ "cluster": name, "version": version, "lines": lines }), lines.join("\n"))
}
