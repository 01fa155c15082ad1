//! `tandem sync`.

use std::time::Duration;

use anyhow::{bail, ensure};
use serde_json::json;
use tandem_core::base::short_list;
use tandem_proto::v1 as api;
use tokio::time::{Instant, sleep};

use crate::flags::{ChangeFlags, non_empty};
use crate::output::Output;
use crate::rpc::Remote;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(
    after_help = "An object's name also selects what depends on it: a queue's bindings, or a user's \
        permissions. Write KIND:NAME, such as queue:orders, to select one kind only."
)]
pub(crate) struct Sync {
    /// The pair
    pair: String,
    /// The names of the objects to change [default: all that differ]
    #[arg(value_name = "OBJECT", value_parser = non_empty())]
    objects: Vec<String>,
    /// The cluster that is right. The pair's other cluster is changed to match it
    #[arg(long, value_name = "CLUSTER")]
    from: String,
    /// Show the differences, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Go ahead, and change the other cluster
    #[arg(long, required_unless_present = "dry_run")]
    yes: bool,
    /// Also delete or replace queues that hold messages. Those messages are lost
    #[arg(long)]
    discard: bool,
    /// How long to wait for the changes. The control plane carries on with them after that
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = humantime::parse_duration)]
    wait: Duration,
    #[command(flatten)]
    flags: ChangeFlags,
}

fn line(difference: &api::Difference) -> String {
    let api::Difference { cluster, action, description, messages, withheld } = difference;
    let held = messages.map_or("may hold messages".to_owned(), |it| format!("holds {it} messages"));
    let loss = match (messages, withheld) {
        (Some(0), _) => String::new(),
        (_, true) => format!(", but it {held}, so this needs --discard"),
        (_, false) => format!(", which {held}"),
    };
    format!("on {cluster}: {action} {description}{loss}")
}

pub(crate) async fn run(remote: &Remote, command: Sync, out: Output) -> anyhow::Result<()> {
    let Sync { pair, objects, from, dry_run, discard, wait, flags, .. } = command;
    let request =
        api::SyncRequest { options: flags.options(), pair, from, objects, dry_run, discard };
    let ask = async |dry_run: bool| {
        let request = api::SyncRequest { dry_run, ..request.clone() };
        remote.call(async |node| node.admin().sync(request.clone()).await).await
    };
    let first = ask(dry_run).await?;
    let unknown = &first.unknown_objects;
    ensure!(unknown.is_empty(), "neither cluster has an object named {}", short_list(unknown));
    let mut lines: Vec<String> = first.differences.iter().map(line).collect();
    let more = first.count - lines.len() as u64;
    lines.extend((more > 0).then(|| format!("and {more} more")));
    lines.push(match (first.count, dry_run) {
        (0, _) => "Nothing differs.".to_owned(),
        (_, true) => "Dry run: nothing was changed.".to_owned(),
        (count, false) => format!("Ordered {} of {count} changes.", count - first.withheld),
    });
    let differences = first.differences.iter().map(|it| {
        let api::Difference { cluster, action, description, messages, withheld } = it;
        json!({ "cluster": cluster, "action": action, "description": description, "messages": messages, "withheld": withheld })
    });
    let differences: Vec<_> = differences.collect();
    out.print(
        json!({ "dry_run": dry_run, "count": first.count, "differences": differences }),
        lines.join("\n"),
    )?;
    if dry_run {
        return Ok(());
    }

    let began = Instant::now();
    let mut left = ask(true).await?;
    while left.pending > 0 && began.elapsed() < wait {
        sleep(POLL_INTERVAL).await;
        left = ask(true).await?;
    }
    let was_listed = |it: &&api::Difference| {
        first.differences.iter().any(|own| own.description == it.description)
    };
    let lines: Vec<String> = left.differences.iter().filter(was_listed).map(line).collect();
    if left.pending > 0 {
        bail!(
            "{} changes are still to be made, and `tandem check` says why: {}",
            left.pending,
            short_list(&lines)
        );
    }
    ensure!(lines.is_empty(), "these changes were not made: {}", short_list(&lines));
    Ok(())
}
