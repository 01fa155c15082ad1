//! `tandem route move`, `tandem route moves` and `tandem pair`: moving routes between pairs.

use std::time::Duration;

use anyhow::{bail, ensure};
use serde_json::json;
use tandem_core::base::Word;
use tandem_core::history::EventKind;
use tandem_core::history::markers::{MOVE_CANCELLED, NOT_MOVED};
use tandem_proto::v1 as api;
use tokio::time::{Instant, sleep};
use tonic::Code;

use crate::flags::{ChangeFlags, non_empty};
use crate::output::Output;
use crate::render::{moves, outcome};
use crate::rpc::{CallError, Remote, list_events};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
#[command(
    after_help = "The control plane carries out a move, so it continues if this command is interrupted. \
        Run the same command again to follow its progress."
)]
pub(crate) struct Move {
    /// The route's name
    name: String,
    /// The pair to move the route to
    #[arg(long, value_name = "PAIR", required_unless_present = "cancel")]
    to: Option<String>,
    /// If the route is on several pairs, move only the share that is on this one
    #[arg(long, value_name = "PAIR", value_parser = non_empty())]
    from: Option<String>,
    /// Cancel a move in progress, and take the route back to where it was
    #[arg(long, conflicts_with_all = ["to", "from", "force"])]
    cancel: bool,
    #[command(flatten)]
    move_flags: MoveFlags,
}

#[derive(clap::Args)]
pub(crate) struct MoveFlags {
    /// Go ahead even if the new pair lacks capacity, or some clients would not follow the move. No message
    /// is left behind
    #[arg(long)]
    force: bool,
    /// How long to wait for it to finish, showing its progress. With 0s, only start it
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = humantime::parse_duration)]
    wait: Duration,
    #[command(flatten)]
    flags: ChangeFlags,
}

#[derive(clap::Subcommand)]
pub(crate) enum Pair {
    /// Show each pair's load and capacity, and suggest moves that would relieve overloaded pairs
    List,
    /// Move every route off a pair, and place no new topics on it
    Drain {
        /// The pair's name
        pair: String,
        /// The pair to move the routes to [default: any pairs with spare capacity]
        #[arg(long, value_name = "PAIR", value_parser = non_empty())]
        to: Option<String>,
        #[command(flatten)]
        move_flags: MoveFlags,
    },
    /// Allow new topics on a drained pair again
    Open {
        /// The pair's name
        pair: String,
        #[command(flatten)]
        flags: ChangeFlags,
    },
}

async fn list_moves(
    remote: &Remote,
    filter: &api::ListMovesRequest,
) -> Result<api::ListMovesResponse, CallError> {
    let current = |answer: &api::ListMovesResponse| answer.quorum;
    remote.read(current, async |node| node.placement().list_moves(filter.clone()).await).await
}

pub(crate) async fn list(remote: &Remote, out: Output) -> anyhow::Result<()> {
    moves::list(
        &list_moves(remote, &api::ListMovesRequest { given_up: true, ..Default::default() })
            .await?,
        out,
    )
}

/// Prints the progress to standard error until no move matches `filter`.
async fn follow(
    remote: &Remote,
    filter: &api::ListMovesRequest,
    wait: Duration,
) -> anyhow::Result<api::ListMovesResponse> {
    let (began, mut shown) = (Instant::now(), String::new());
    loop {
        let progress = match list_moves(remote, filter).await {
            Ok(answer) if answer.quorum && answer.moves.is_empty() => return Ok(answer),
            Ok(answer) if answer.quorum => moves::progress(&answer.moves),
            Err(failed) if failed.0.code() != Code::Unavailable => return Err(failed.into()),
            _ => "waiting for a quorum".to_owned(),
        };
        ensure!(
            began.elapsed() < wait,
            "the move is not done yet, and continues in the background: {progress}"
        );
        if progress != shown {
            eprintln!("{progress}");
            shown = progress;
        }
        sleep(POLL_INTERVAL).await;
    }
}

pub(crate) async fn run(remote: &Remote, command: Move, out: Output) -> anyhow::Result<()> {
    let Move { name, to, from, move_flags: MoveFlags { force, wait, flags }, .. } = command;
    let (options, route) = (flags.options(), name.clone());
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
        let events = list_events(remote, &latest).await?.events;
        let own: Vec<String> = events
            .into_iter()
            .filter(|event| event.route == name && event.kind == EventKind::Move.word())
            .map(|event| event.message)
            .collect();
        let cause = own
            .iter()
            .rfind(|message| message.starts_with(MOVE_CANCELLED) || message.contains(NOT_MOVED));
        bail!("{}", cause.cloned().unwrap_or(format!("{name} is not moved")));
    }
    out.print(
        json!({ "route": name, "pairs": pairs }),
        format!("{name} is on {}.", moves::weights(&pairs)),
    )
}

async fn list_pairs(remote: &Remote) -> Result<api::ListPairsResponse, CallError> {
    let current = |answer: &api::ListPairsResponse| answer.quorum;
    remote
        .read(current, async |node| node.placement().list_pairs(api::ListPairsRequest {}).await)
        .await
}

pub(crate) async fn pair(remote: &Remote, command: Pair, out: Output) -> anyhow::Result<()> {
    let changed = match command {
        Pair::List => return moves::pairs(&list_pairs(remote).await?, out),
        Pair::Open { pair, flags } => {
            let request = api::OpenPairRequest { options: flags.options(), pair };
            remote
                .call(async |node| node.placement().open_pair(request.clone()).await)
                .await?
                .outcome
        }
        Pair::Drain { pair, to, move_flags: MoveFlags { force, wait, flags } } => {
            let request = api::DrainPairRequest {
                options: flags.options(),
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
                let pairs = list_pairs(remote).await?.pairs;
                let left: u64 = pairs
                    .iter()
                    .filter(|load| load.name == pair)
                    .map(|load| load.route_count)
                    .sum();
                ensure!(
                    left == 0,
                    "{left} routes are still on {pair}; `tandem route moves` says why"
                );
            }
            answer.outcome
        }
    };
    outcome::print(&changed.unwrap_or_default(), out)
}
