//! `tandem route move`, `tandem route moves` and `tandem pair`.

use std::time::Duration;

use anyhow::{bail, ensure};
use serde_json::json;
use tandem_core::event::EventKind;
use tandem_proto::v1 as api;
use tokio::time::{Instant, sleep};
use tonic::Code;

use crate::args::Terms;
use crate::output::Output;
use crate::remote::{Failed, Remote};
use crate::show::{moves, outcome};

const POLL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
#[command(
    after_help = "The leader carries a move out, so it goes on if this command is interrupted. Give it again to follow it."
)]
pub(crate) struct Move {
    /// The route's name
    name: String,
    /// The pair that it goes to
    #[arg(long, value_name = "PAIR", required_unless_present = "cancel")]
    to: Option<String>,
    /// Move only its share on this pair
    #[arg(long, value_name = "PAIR", value_parser = super::name())]
    from: Option<String>,
    /// Take it back to where it was
    #[arg(long, conflicts_with_all = ["to", "from", "force"])]
    cancel: bool,
    #[command(flatten)]
    manner: Manner,
}

#[derive(clap::Args)]
pub(crate) struct Manner {
    /// Go on without room, and without the clients that would not follow. No message is left behind
    #[arg(long)]
    force: bool,
    /// How long to follow it. With 0s, the command only starts it
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = humantime::parse_duration)]
    wait: Duration,
    #[command(flatten)]
    terms: Terms,
}

#[derive(clap::Subcommand)]
pub(crate) enum Pair {
    /// Show each pair's load and room, and moves that would cool those that are hot
    List,
    /// Move every route off a pair, and place no more on it
    Drain {
        /// The pair's name
        pair: String,
        /// Where they go [default: wherever there is room]
        #[arg(long, value_name = "PAIR", value_parser = super::name())]
        to: Option<String>,
        #[command(flatten)]
        manner: Manner,
    },
    /// Let topics be placed on a drained pair again
    Open {
        /// The pair's name
        pair: String,
        #[command(flatten)]
        terms: Terms,
    },
}

async fn list_moves(
    remote: &Remote,
    which: &api::ListMovesRequest,
) -> Result<api::ListMovesResponse, Failed> {
    let current = |answer: &api::ListMovesResponse| answer.quorum;
    remote.read(current, async |node| node.placement().list_moves(which.clone()).await).await
}

pub(crate) async fn list(remote: &Remote, out: Output) -> anyhow::Result<()> {
    moves::list(&list_moves(remote, &api::ListMovesRequest::default()).await?, out)
}

/// Shows the progress on standard error, until none of those moves is left.
async fn follow(
    remote: &Remote,
    which: &api::ListMovesRequest,
    wait: Duration,
) -> anyhow::Result<api::ListMovesResponse> {
    let (began, mut shown) = (Instant::now(), String::new());
    loop {
        let progress = match list_moves(remote, which).await {
            Ok(answer) if answer.quorum && answer.moves.is_empty() => return Ok(answer),
            Ok(answer) if answer.quorum => moves::progress(&answer.moves),
            Err(failed) if failed.0.code() != Code::Unavailable => return Err(failed.into()),
            _ => "waiting for a quorum".to_owned(),
        };
        ensure!(began.elapsed() < wait, "it is not done yet, and goes on: {progress}");
        if progress != shown {
            eprintln!("{progress}");
            shown = progress;
        }
        sleep(POLL).await;
    }
}

pub(crate) async fn run(remote: &Remote, command: Move, out: Output) -> anyhow::Result<()> {
    let Move { name, to, from, manner: Manner { force, wait, terms }, .. } = command;
    let (options, route) = (terms.options(), name.clone());
    let started = match to.clone() {
        Some(to) => {
            let request = api::StartMoveRequest {
                options,
                route,
                to,
                from: from.clone().unwrap_or_default(),
                force,
            };
            remote
                .call(async |node| node.placement().start_move(request.clone()).await)
                .await?
                .outcome
        }
        None => {
            let request = api::CancelMoveRequest { options, route };
            remote
                .call(async |node| node.placement().cancel_move(request.clone()).await)
                .await?
                .outcome
        }
    };
    if wait.is_zero() {
        return outcome::print(&started.unwrap_or_default(), out);
    }
    let pairs =
        follow(remote, &api::ListMovesRequest { route: name.clone(), ..Default::default() }, wait)
            .await?
            .pairs;
    let is_left =
        |pair: &String| Some(pair) != to.as_ref() && from.as_ref().is_none_or(|from| from == pair);
    if to.is_some() && pairs.keys().any(is_left) {
        let latest =
            api::ListEventsRequest { route: name.clone(), limit: 1_000, ..Default::default() };
        let events = super::reads::list_events(remote, &latest).await?.events;
        let own: Vec<String> = events
            .into_iter()
            .filter(|event| event.route == name && event.kind == EventKind::Move.word())
            .map(|event| event.message)
            .collect();
        let cause = own.iter().rfind(|message| {
            message.starts_with("cancelled") || message.contains(" is not moved: ")
        });
        bail!("{}", cause.cloned().unwrap_or(format!("{name} is not moved")));
    }
    out.print(
        json!({ "route": name, "pairs": pairs }),
        format!("{name} is on {}.", moves::weights(&pairs)),
    )
}

async fn list_pairs(remote: &Remote) -> Result<api::ListPairsResponse, Failed> {
    let current = |answer: &api::ListPairsResponse| answer.quorum;
    remote
        .read(current, async |node| node.placement().list_pairs(api::ListPairsRequest {}).await)
        .await
}

pub(crate) async fn pair(remote: &Remote, command: Pair, out: Output) -> anyhow::Result<()> {
    let changed = match command {
        Pair::List => return moves::pairs(&list_pairs(remote).await?, out),
        Pair::Open { pair, terms } => {
            let request = api::OpenPairRequest { options: terms.options(), pair };
            remote
                .call(async |node| node.placement().open_pair(request.clone()).await)
                .await?
                .outcome
        }
        Pair::Drain { pair, to, manner: Manner { force, wait, terms } } => {
            let request = api::DrainPairRequest {
                options: terms.options(),
                pair: pair.clone(),
                to: to.unwrap_or_default(),
                force,
            };
            let answer = remote
                .call(async |node| node.placement().drain_pair(request.clone()).await)
                .await?;
            if !wait.is_zero() {
                follow(
                    remote,
                    &api::ListMovesRequest { pair: pair.clone(), ..Default::default() },
                    wait,
                )
                .await?;
                let rooms = list_pairs(remote).await?.pairs;
                let left: u64 = rooms
                    .iter()
                    .filter(|room| room.name == pair)
                    .map(|room| room.route_count)
                    .sum();
                ensure!(left == 0, "{left} routes are still on {pair}; `tandem events` says why");
            }
            answer.outcome
        }
    };
    outcome::print(&changed.unwrap_or_default(), out)
}
