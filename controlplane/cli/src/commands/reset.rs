//! `tandem reset`.

use std::time::Duration;

use anyhow::ensure;
use serde_json::json;
use tandem_proto::v1 as api;
use tokio::time::{Instant, sleep};

use crate::flags::{ChangeFlags, non_empty};
use crate::output::{Output, table};
use crate::rpc::{Remote, list_edges};

#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("scope").required(true).multiple(true),
    after_help = "Clients stay connected. Messages that they have not acknowledged are delivered again, \
        and exclusive queues start empty. An edge that cannot be reached now resets when it is \
        back."
)]
pub(crate) struct Reset {
    /// Reset the connections that use this route
    #[arg(long, group = "scope", value_parser = non_empty())]
    route: Option<String>,
    /// Reset the connections of this application's SDK instances
    #[arg(long, group = "scope", value_parser = non_empty())]
    app: Option<String>,
    /// Reset the connections of one proxy or SDK instance, by its name in `tandem status`
    #[arg(long, group = "scope", value_parser = non_empty())]
    edge: Option<String>,
    /// How long to wait for the edges to report that they are done
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = humantime::parse_duration)]
    wait: Duration,
    #[command(flatten)]
    flags: ChangeFlags,
}

pub(crate) async fn run(remote: &Remote, command: Reset, out: Output) -> anyhow::Result<()> {
    let [route, application, edge] =
        [command.route, command.app, command.edge].map(Option::unwrap_or_default);
    let scope = api::ListEdgesRequest {
        route: route.clone(),
        application: application.clone(),
        edge: edge.clone(),
        pair: String::new(),
    };
    ensure!(
        !list_edges(remote, &scope).await?.is_empty(),
        "no edge matches; `tandem status` lists them"
    );
    let request = api::ResetRequest { options: command.flags.options(), route, application, edge };
    let answer = remote.call(async |node| node.admin().reset(request.clone()).await).await?;
    let (revision, began) = (answer.outcome.unwrap_or_default().revision, Instant::now());
    let is_done = |edge: &api::Edge| edge.reset.is_none_or(|done| done >= revision);
    let edges = loop {
        let edges = list_edges(remote, &scope).await?;
        if began.elapsed() >= command.wait
            || edges.iter().all(|edge| is_done(edge) || !edge.connected)
        {
            break edges;
        }
        sleep(Duration::from_millis(100)).await;
    };

    let rows = edges.iter().map(|edge| {
        let state = match (is_done(edge), edge.connected) {
            (true, _) => "done",
            (_, true) => "NOT DONE",
            (_, false) => "out of touch",
        };
        [edge.name.clone(), edge.site.clone(), state.to_owned()]
    });
    let all = edges.iter().map(|edge| json!({ "name": edge.name, "site": edge.site, "connected": edge.connected, "done": is_done(edge) }));
    out.print(
        json!({ "revision": revision, "edges": all.collect::<Vec<_>>() }),
        table(["EDGE", "SITE", "RESET"], rows),
    )?;
    let late: Vec<&String> = edges
        .iter()
        .filter(|edge| edge.connected && !is_done(edge))
        .map(|edge| &edge.name)
        .collect();
    ensure!(late.is_empty(), "not reset yet: {}", tandem_core::base::short_list(&late));
    Ok(())
}
