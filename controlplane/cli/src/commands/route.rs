//! `tandem route`.

use std::collections::BTreeMap;

use anyhow::ensure;
use tandem_client::{Client, Error};
use tandem_core::fleet::Spread;
use tandem_proto::v1 as api;
use tandem_wire::Wire;

use super::moves;
use crate::args::Terms;
use crate::output::Output;
use crate::remote::Remote;
use crate::show::{directions, outcome};

#[derive(clap::Subcommand)]
pub(crate) enum Route {
    /// Show where a site's edges publish and consume
    Get(Which),
    /// Show that now and at each change, until interrupted
    Watch(Which),
    /// Create a route or change its pairs, without a file
    Set {
        /// The route's name
        name: String,
        /// A pair that carries it, with its weight. Give it once for each pair
        #[arg(long, required = true, value_name = "PAIR[=WEIGHT]", value_parser = weighted)]
        pair: Vec<(String, u32)>,
        /// The vhost. By default it is kept, or "/" for a new route
        #[arg(long)]
        vhost: Option<String>,
        /// How messages are shared among the pairs: by `message`, or so that each `routing-key` stays on
        /// one. By default it is kept, or `message` for a new route
        #[arg(long, value_name = "BY")]
        spread: Option<Spread>,
        /// The one RocketMQ topic that it is. By default it is kept, or the whole cluster for a new route
        #[arg(long, value_parser = super::name())]
        topic: Option<String>,
        #[command(flatten)]
        terms: Terms,
    },
    /// Take a route to another pair, with no restart and no loss
    Move(moves::Move),
    /// Show the moves under way
    Moves,
    /// Remove a route that `route set` made, or a topic that is granted to nobody
    Delete {
        /// The route's name
        name: String,
        #[command(flatten)]
        terms: Terms,
    },
}

#[derive(clap::Args)]
pub(crate) struct Which {
    /// The route's name
    name: String,
    /// The site that the edge is in
    #[arg(long)]
    site: String,
}

fn weighted(text: &str) -> Result<(String, u32), String> {
    let (pair, weight) = text.split_once('=').unwrap_or((text, "100"));
    Ok((pair.to_owned(), weight.parse().map_err(|_| "the weight must be a whole number")?))
}

pub(crate) async fn run(remote: &Remote, command: Route, out: Output) -> anyhow::Result<()> {
    let changed = match command {
        Route::Get(which) => {
            let found = resolve(remote, &which).await?;
            return out.print(directions::json(&found), directions::text(&found));
        }
        Route::Watch(which) => {
            let stop = super::termination()?;
            return tokio::select! {
                ended = watch(remote, &which, out) => ended,
                () = stop => Ok(()),
            };
        }
        Route::Move(command) => return moves::run(remote, command, out).await,
        Route::Moves => return moves::list(remote, out).await,
        Route::Set { name, pair, vhost, spread, topic, terms } => {
            let pairs: BTreeMap<String, u32> = pair.iter().cloned().collect();
            ensure!(pairs.len() == pair.len(), "a pair is given twice");
            let spread = spread.to_wire().unwrap_or_default();
            let route = api::Route {
                name,
                vhost: vhost.unwrap_or_default(),
                pairs,
                spread,
                topic: topic.unwrap_or_default(),
            };
            let request = api::SetRouteRequest { options: terms.options(), route: Some(route) };
            remote.call(async |node| node.admin().set_route(request.clone()).await).await?.outcome
        }
        Route::Delete { name, terms } => {
            let request = api::DeleteRouteRequest { options: terms.options(), route: name };
            remote
                .call(async |node| node.admin().delete_route(request.clone()).await)
                .await?
                .outcome
        }
    };
    outcome::print(&changed.unwrap_or_default(), out)
}

async fn resolve(remote: &Remote, which: &Which) -> anyhow::Result<api::Directions> {
    let request = api::ResolveRequest {
        route: which.name.clone(),
        site: which.site.clone(),
        up_to_date: true,
    };
    let current = |answer: &api::ResolveResponse| {
        answer.directions.as_ref().is_some_and(|found| found.quorum)
    };
    let answer =
        remote.read(current, async |node| node.routing().resolve(request.clone()).await).await?;
    Ok(answer.directions.unwrap_or_default())
}

async fn watch(remote: &Remote, which: &Which, out: Output) -> anyhow::Result<()> {
    let mut shown = resolve(remote, which).await?;
    let client = Client::builder(remote.context.clone(), &which.site).start()?;
    let mut route = client.watch(&which.name);
    loop {
        out.print(directions::json(&shown), directions::line(&shown))?;
        shown = loop {
            // The node that is followed may be a moment behind the one that was asked first.
            match route.next().await {
                Ok(next)
                    if *next != shown
                        && (next.epoch, next.revision) >= (shown.epoch, shown.revision) =>
                {
                    break (*next).clone();
                }
                Ok(_) | Err(Error::Unreachable(_)) => {}
                Err(Error::UnknownRoute(_) | Error::Refused(_)) => {
                    _ = resolve(remote, which).await?
                }
                Err(error) => return Err(error.into()),
            }
        };
    }
}
