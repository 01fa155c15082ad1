//! `tandem drill`.

use std::time::Duration;

use anyhow::{bail, ensure};
use tandem_core::base::Word;
use tandem_core::history::EventKind;
use tandem_core::spec::DrillOptions;
use tandem_proto::v1 as api;
use tandem_wire::Wire;
use tokio::time::{Instant, sleep};

use crate::flags::ChangeFlags;
use crate::output::Output;
use crate::render::{self, drills, outcome};
use crate::rpc::{Remote, list_events};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long to keep following a drill while no node answers or has a quorum.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Subcommand)]
pub(crate) enum Drill {
    /// Move each site's traffic to the other cluster and back, and report lost messages and pauses
    Run(Run),
    /// Stop a running drill, and put the traffic back
    Abort {
        /// The pair's name
        pair: String,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Show the results of past drills
    List {
        /// The pair whose drills to show [default: every pair]
        pair: Option<String>,
        /// How many of the latest drills to show
        #[arg(short = 'n', long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
        limit: u32,
    },
}

#[derive(clap::Args)]
#[command(
    after_help = "The control plane runs the drill, and puts the traffic back even if this command is \
        interrupted. A real fault aborts the drill. The command fails unless the drill passes."
)]
pub(crate) struct Run {
    /// The pair's name
    pair: String,
    /// Go ahead, and move the real traffic of the pair's routes
    #[arg(long, required_unless_present = "own_messages_only")]
    yes: bool,
    /// Move only the drill's own test messages, and leave real traffic where it is
    #[arg(long)]
    own_messages_only: bool,
    /// Fail the drill if confirms pause for this long [default: 2s, or 20s for the routes of a
    /// single-active pair]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    max_gap: Option<Duration>,
    /// How long each site's traffic stays on the other cluster [default: 3s]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    hold: Option<Duration>,
    /// Run the drill even in a blackout window, or if the standby cluster is not ready
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    flags: ChangeFlags,
}

pub(crate) async fn run(remote: &Remote, command: Drill, out: Output) -> anyhow::Result<()> {
    match command {
        Drill::Run(command) => start(remote, command, out).await,
        Drill::Abort { pair, flags } => {
            let request = api::AbortDrillRequest { options: flags.options(), pair };
            let answer = remote.call(async |node| node.admin().abort_drill(request.clone()).await);
            outcome::print(&answer.await?.outcome.unwrap_or_default(), out)
        }
        Drill::List { pair, limit } => {
            let pair = pair.unwrap_or_default();
            let request =
                api::ListEventsRequest { pair, limit, drill_results: true, ..Default::default() };
            let answer = list_events(remote, &request).await?;
            render::warn_without_quorum(answer.quorum);
            let results: Vec<_> = answer.events.iter().map(drills::json).collect();
            let status = remote.call(async |node| node.admin().status(api::StatusRequest {}).await);
            let mut pairs = status.await?.pairs;
            pairs.retain(|pair| request.pair.is_empty() || pair.name == request.pair);
            let (next, dates) = drills::next(&pairs);
            let json = serde_json::json!({ "drills": results, "next": next });
            out.print(json, drills::table(&answer.events) + &dates)
        }
    }
}

async fn start(remote: &Remote, command: Run, out: Output) -> anyhow::Result<()> {
    let Run { pair, own_messages_only, max_gap, hold, force, flags, .. } = command;
    let request = api::StartDrillRequest {
        options: flags.options(),
        pair: pair.clone(),
        terms: Some(DrillOptions { own_messages_only, max_gap, hold }.to_wire()),
        force,
    };
    let answer = remote.call(async |node| node.admin().start_drill(request.clone()).await).await?;
    let result = follow(remote, pair, answer.outcome.unwrap_or_default().revision).await?;
    out.print(drills::json(&result), drills::text(&result))?;
    let failures = result.drill.unwrap_or_default().failures;
    ensure!(failures.is_empty(), "the drill failed: {}", failures.join("; "));
    Ok(())
}

/// Prints the steps of drill `id` to standard error, and returns the event that holds its result.
async fn follow(remote: &Remote, pair: String, id: u64) -> anyhow::Result<api::Event> {
    let steps = api::ListEventsRequest { pair, limit: 200, ..Default::default() };
    let results = api::ListEventsRequest { drill_results: true, ..steps.clone() };
    let is_result = |event: &api::Event| event.drill.as_ref().is_some_and(|report| report.id == id);
    let (mut shown, mut last_quorum) = (0, Instant::now());
    loop {
        let answers = tokio::try_join!(list_events(remote, &steps), list_events(remote, &results));
        if let Ok((steps, results)) = answers {
            for event in steps.events.iter().filter(|event| event.revision >= id) {
                let is_step = event.kind == EventKind::Drill.word() && event.drill.is_none();
                if is_step && event.sequence > shown {
                    eprintln!("{}", event.message);
                    shown = event.sequence;
                }
            }
            if let Some(result) = results.events.into_iter().find(is_result) {
                return Ok(result);
            }
            if steps.quorum {
                last_quorum = Instant::now();
            }
        }
        if last_quorum.elapsed() > OUTAGE_TIMEOUT {
            bail!(
                "no node has a quorum; the next leader aborts the drill, and restores the traffic"
            );
        }
        sleep(POLL_INTERVAL).await;
    }
}
