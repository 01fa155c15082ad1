//! `tandem detach`.

use std::time::Duration;

use anyhow::bail;
use serde_json::json;
use tandem_proto::v1 as api;
use tokio::time::{Instant, sleep};

use crate::flags::ChangeFlags;
use crate::output::Output;
use crate::rpc::Remote;

const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
#[command(
    after_help = "Tandem stops probing, syncing and linking the pair's clusters, and applications' keys \
        stop working on them. Clients of the pair's routes are still directed to it. The next \
        `tandem apply` of a file that names the pair attaches it again."
)]
pub(crate) struct Detach {
    /// The pair to detach
    pair: String,
    /// Show what would be done on the brokers, or what is still left to do, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Go ahead, and remove Tandem's objects from the brokers
    #[arg(long, required_unless_present = "dry_run")]
    yes: bool,
    /// How long to wait for the removal to finish. The control plane carries on with it after that
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = humantime::parse_duration)]
    wait: Duration,
    #[command(flatten)]
    flags: ChangeFlags,
}

pub(crate) async fn run(remote: &Remote, command: Detach, out: Output) -> anyhow::Result<()> {
    let Detach { pair, dry_run, wait, flags, .. } = command;
    let ask = async |dry_run: bool| {
        let request = api::DetachRequest { options: flags.options(), pair: pair.clone(), dry_run };
        remote.call(async |node| node.admin().detach(request.clone()).await).await
    };
    let mut answer = ask(true).await?;
    let changes = std::mem::take(&mut answer.broker_changes);
    if !dry_run {
        ask(false).await?;
        let began = Instant::now();
        answer = ask(true).await?;
        while !answer.finished {
            if began.elapsed() >= wait {
                let left = answer
                    .broker_changes
                    .iter()
                    .map(|it| format!("{} on {}", it.description, it.cluster));
                let left: Vec<String> = answer.obstacles.into_iter().chain(left).collect();
                bail!(
                    "{pair} is detached, but the cleanup of its brokers has not finished. It continues in the background. Remaining: {}",
                    tandem_core::base::short_list(&left)
                );
            }
            sleep(POLL_INTERVAL).await;
            answer = ask(true).await?;
        }
    }
    let mut lines: Vec<String> =
        changes.iter().map(|it| format!("on {}: {}", it.cluster, it.description)).collect();
    lines.extend(answer.obstacles.iter().map(|obstacle| format!("held up: {obstacle}")));
    lines.push(match dry_run {
        true => "Dry run: nothing was changed.".to_owned(),
        false => format!(
            "Detached {pair}. Take it out of your fleet file, or the next apply attaches it again."
        ),
    });
    let changes =
        changes.iter().map(|it| json!({ "cluster": it.cluster, "description": it.description }));
    let json = json!({
        "pair": pair,
        "dry_run": dry_run,
        "finished": answer.finished,
        "broker_changes": changes.collect::<Vec<_>>(),
        "obstacles": answer.obstacles,
    });
    out.print(json, lines.join("\n"))
}
