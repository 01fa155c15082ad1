//! `tandem route`.

use std::collections::BTreeMap;

use anyhow::ensure;
use tandem_client::{Client, Error};
use tandem_core::spec::Spread;
use tandem_proto::v1 as api;
use tandem_wire::Wire;

use super::moves;
use crate::flags::{ChangeFlags, non_empty};
use crate::output::Output;
use crate::process::termination;
use crate::render::{directions, outcome};
use crate::rpc::Remote;

#[derive(clap::Subcommand)]
pub(crate) enum Route {
    /// Show where a site's clients publish and consume for a route
    Get(RouteArgs),
    /// Print a line with a route's directions now and whenever they change, until interrupted
    Watch(RouteArgs),
    /// Create a route or change its pairs, without a fleet file
    Set {
        /// The route's name
        name: String,
        /// A pair that carries the route. Its weight, 100 by default, sets its share of the messages.
        /// Repeat for each pair
        #[arg(long, required = true, value_name = "PAIR[=WEIGHT]", value_parser = parse_weighted_pair)]
        pair: Vec<(String, u32)>,
        /// The route's vhost [default: unchanged, or / for a new route]
        #[arg(long)]
        vhost: Option<String>,
        /// How messages are divided among the pairs: `message` places each one separately, and
        /// `routing-key` keeps each key on one pair [default: unchanged, or `message` for a new route]
        #[arg(long, value_name = "BY")]
        spread: Option<Spread>,
        /// Limit a RocketMQ route to this one topic [default: unchanged, or all topics for a new route]
        #[arg(long, value_parser = non_empty())]
        topic: Option<String>,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Move a route to another pair, without restarting clients or losing messages
    Move(moves::Move),
    /// List the moves in progress, and what each is waiting for
    Moves,
    /// Delete a route that `tandem route set` created, or a topic that no application has access to
    Delete {
        /// The route's name
        name: String,
        #[command(flatten)]
        flags: ChangeFlags,
    },
}

#[derive(clap::Args)]
pub(crate) struct RouteArgs {
    /// The route's name
    name: String,
    /// The site that the clients are in
    #[arg(long)]
    site: String,
}

fn parse_weighted_pair(text: &str) -> Result<(String, u32), String> {
    let (pair, weight) = text.split_once('=').unwrap_or((text, "100"));
    Ok((pair.to_owned(), weight.parse().map_err(|_| "the weight must be a whole number")?))
}

pub(crate) async fn run(remote: &Remote, command: Route, out: Output) -> anyhow::Result<()> {
    let changed = match command {
        Route::Get(target) => {
            let found = resolve(remote, &target).await?;
            return out.print(directions::json(&found), directions::text(&found));
        }
        Route::Watch(target) => {
            let stop = termination()?;
            return tokio::select! {
                ended = watch(remote, &target, out) => ended,
                () = stop => Ok(()),
            };
        }
        Route::Move(command) => return moves::run(remote, command, out).await,
        Route::Moves => return moves::list(remote, out).await,
        Route::Set { name, pair, vhost, spread, topic, flags } => {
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
            let request = api::SetRouteRequest { options: flags.options(), route: Some(route) };
            remote.call(async |node| node.admin().set_route(request.clone()).await).await?.outcome
        }
        Route::Delete { name, flags } => {
            let request = api::DeleteRouteRequest { options: flags.options(), route: name };
            remote
                .call(async |node| node.admin().delete_route(request.clone()).await)
                .await?
                .outcome
        }
    };
    outcome::print(&changed.unwrap_or_default(), out)
}

async fn resolve(remote: &Remote, target: &RouteArgs) -> anyhow::Result<api::Directions> {
    let request = api::ResolveRequest {
        route: target.name.clone(),
        site: target.site.clone(),
        up_to_date: true,
    };
    let current = |answer: &api::ResolveResponse| {
        answer.directions.as_ref().is_some_and(|found| found.quorum)
    };
    let answer =
        remote.read(current, async |node| node.routing().resolve(request.clone()).await).await?;
    Ok(answer.directions.unwrap_or_default())
}

async fn watch(remote: &Remote, target: &RouteArgs, out: Output) -> anyhow::Result<()> {
    let mut shown = resolve(remote, target).await?;
    let client = Client::builder(remote.context.clone(), &target.site).start()?;
    let mut route = client.watch(&target.name);
    loop {
        out.print(directions::json(&shown), directions::line(&shown))?;
        shown = loop {
            // The node being watched may lag a moment behind the one that gave the first answer.
            match route.next().await {
                Ok(next)
                    if *next != shown
                        && (next.epoch, next.revision) >= (shown.epoch, shown.revision) =>
                {
                    break (*next).clone();
                }
                Ok(_) | Err(Error::Unreachable(_)) => {}
                Err(Error::UnknownRoute(_) | Error::Refused(_)) => {
                    _ = resolve(remote, target).await?
                }
                Err(error) => return Err(error.into()),
            }
        };
    }
}
