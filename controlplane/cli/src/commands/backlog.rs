//! `tandem backlog`.

use std::time::Duration;

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use tandem_proto::v1 as api;
use tokio::time::sleep;

use crate::flags::{ChangeFlags, non_empty};
use crate::output::Output;
use crate::render::backlog::{copies_table, queues_table, summary, to_json};
use crate::rpc::Remote;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Subcommand)]
pub(crate) enum Backlog {
    /// List how many messages each queue holds on each cluster. For a cluster that is down, the last known figures
    ///
    /// For a protected queue it also shows how many of them have a copy on the other cluster.
    Status {
        /// The cluster [default: every RabbitMQ cluster]
        #[arg(value_parser = non_empty())]
        cluster: Option<String>,
    },
    /// Carry a live cluster's messages over to the other cluster of its pair
    ///
    /// The control plane goes on if you interrupt the command. Give it again to follow the progress. Put the cluster in
    /// maintenance first, or publishers keep adding to its backlog.
    Move {
        /// The cluster to empty
        cluster: String,
        /// Go ahead, and move the messages
        #[arg(long, required_unless_present = "cancel")]
        yes: bool,
        /// End the move. What it has moved stays on the other cluster
        #[arg(long)]
        cancel: bool,
        /// Start the move, and do not wait for it to end
        #[arg(long, conflicts_with = "cancel")]
        no_wait: bool,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Put the messages of a dead cluster's protected queues on the other cluster, from their copies
    ///
    /// The control plane goes on if you interrupt the command. Give it again to follow the progress. When the cluster
    /// comes back, the recovered messages are taken out of it.
    Recover(Recover),
}

#[derive(clap::Args)]
pub(crate) struct Recover {
    /// The cluster that is down
    cluster: String,
    /// Go ahead, and recover the messages
    #[arg(long, required_unless_present_any = ["cancel", "dry_run"])]
    yes: bool,
    /// Show how many copies there are, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// End the recovery. The cluster then delivers all that it holds, even what has been recovered
    #[arg(long)]
    cancel: bool,
    /// Start the recovery, and do not wait for it to end
    #[arg(long, conflicts_with_all = ["cancel", "dry_run"])]
    no_wait: bool,
    #[command(flatten)]
    flags: ChangeFlags,
}

async fn read(remote: &Remote, cluster: &str) -> anyhow::Result<Vec<api::ClusterBacklog>> {
    let request = api::GetBacklogRequest { cluster: cluster.to_owned() };
    Ok(remote.call(async |node| node.admin().get_backlog(request.clone()).await).await?.clusters)
}

async fn status(remote: &Remote, cluster: &str, out: Output) -> anyhow::Result<()> {
    let clusters = read(remote, cluster).await?;
    let summaries = Vec::from_iter(clusters.iter().map(summary)).join("\n");
    let parts = [Some(queues_table(&clusters)), copies_table(&clusters), Some(summaries)];
    let json = json!({ "clusters": clusters.iter().map(to_json).collect::<Value>() });
    out.print(json, Vec::from_iter(parts.into_iter().flatten()).join("\n\n"))
}

/// Prints the cluster's summary whenever it changes, until `outcome` says whether the work has succeeded.
async fn follow(
    remote: &Remote,
    cluster: &str,
    out: Output,
    outcome: impl Fn(&api::ClusterBacklog) -> Option<bool>,
) -> anyhow::Result<()> {
    let mut shown = String::new();
    loop {
        let backlog = read(remote, cluster).await?.pop().context("the cluster has gone")?;
        let line = summary(&backlog);
        if let Some(has_succeeded) = outcome(&backlog) {
            ensure!(has_succeeded, "{line}");
            return out.print(to_json(&backlog), line);
        } else if line != shown {
            eprintln!("{line}");
            shown = line;
        }
        sleep(POLL_INTERVAL).await;
    }
}

async fn recover(remote: &Remote, command: Recover, out: Output) -> anyhow::Result<()> {
    let Recover { cluster, dry_run, cancel, no_wait, flags, .. } = command;
    let request = api::RecoverBacklogRequest { options: flags.options(), cluster, cancel, dry_run };
    remote.call(async |node| node.admin().recover_backlog(request.clone()).await).await?;
    if dry_run {
        let clusters = read(remote, &request.cluster).await?;
        let (backlog, table) =
            (clusters.first().context("the cluster has gone")?, copies_table(&clusters));
        let what = if cancel {
            "The recovery would be cancelled"
        } else {
            "Each copy would be put in the same queue on the other cluster"
        };
        return out.print(
            to_json(backlog),
            format!("{}\n\n{what}. Nothing was changed.", table.unwrap_or_default()),
        );
    }
    follow(remote, &request.cluster, out, |backlog| {
        match backlog.recovery.as_ref().map(|it| it.state.as_str()) {
            _ if cancel || no_wait => Some(true),
            Some("recovering") => None,
            state => Some(state != Some("cancelled")),
        }
    })
    .await
}

pub(crate) async fn run(remote: &Remote, command: Backlog, out: Output) -> anyhow::Result<()> {
    match command {
        Backlog::Status { cluster } => status(remote, &cluster.unwrap_or_default(), out).await,
        Backlog::Recover(command) => recover(remote, command, out).await,
        Backlog::Move { cluster, cancel, no_wait, flags, .. } => {
            let request = api::MoveBacklogRequest { options: flags.options(), cluster, cancel };
            remote.call(async |node| node.admin().move_backlog(request.clone()).await).await?;
            follow(remote, &request.cluster, out, |backlog| match &backlog.r#move {
                _ if cancel || no_wait => Some(true),
                latest => latest.as_ref().filter(|it| it.done || it.cancelled).map(|it| it.done),
            })
            .await
        }
    }
}
