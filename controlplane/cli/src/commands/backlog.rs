//! `tandem backlog`.

use std::time::Duration;

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use tandem_proto::v1 as api;
use tokio::time::sleep;

use crate::flags::{ChangeFlags, non_empty};
use crate::output::{Output, table};
use crate::rpc::Remote;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Subcommand)]
pub(crate) enum Backlog {
    /// List how many messages each queue holds on each cluster. For a cluster that is down, the last known figures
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
}

async fn read(remote: &Remote, cluster: &str) -> anyhow::Result<Vec<api::ClusterBacklog>> {
    let request = api::GetBacklogRequest { cluster: cluster.to_owned() };
    Ok(remote.call(async |node| node.admin().get_backlog(request.clone()).await).await?.clusters)
}

fn state(it: &api::BacklogMove) -> &'static str {
    match (it.done, it.cancelled) {
        (true, _) => "done",
        (_, true) => "cancelled",
        _ => "running",
    }
}

fn describe_move(it: &api::BacklogMove) -> String {
    let detail = match (it.detail.as_str(), it.done) {
        ("", _) => String::new(),
        (left, true) => format!("; not moved: {left}"),
        (cause, false) => format!("; waiting: {cause}"),
    };
    format!("the move to {} is {}, and has moved {} messages{detail}", it.to, state(it), it.moved)
}

fn summary(backlog: &api::ClusterBacklog) -> String {
    let api::ClusterBacklog { cluster, error, messages, .. } = backlog;
    let age = humantime::format_duration(Duration::from_secs(backlog.age_ms / 1_000));
    let mut line = match (error.as_str(), backlog.read_unix_ms) {
        ("", _) => format!("{cluster} holds {messages} messages"),
        (error, Some(_)) => format!(
            "{cluster} held {messages} messages {age} ago, and cannot be read now ({error})"
        ),
        (error, None) => format!("what {cluster} holds is unknown ({error})"),
    };
    if backlog.uncounted_queues > 0 {
        line += &format!("; what {} more queues hold is unknown", backlog.uncounted_queues);
    }
    if backlog.unlisted_queues > 0 {
        line += &format!("; its {} shortest queues are not listed", backlog.unlisted_queues);
    }
    backlog.r#move.iter().fold(line, |line, it| format!("{line}; {}", describe_move(it)))
}

fn to_json(backlog: &api::ClusterBacklog) -> Value {
    let queues = backlog
        .queues
        .iter()
        .map(|it| json!({ "vhost": it.vhost, "queue": it.queue, "messages": it.messages }));
    let latest = backlog.r#move.as_ref().map(
        |it| json!({ "to": it.to, "state": state(it), "moved": it.moved, "detail": it.detail }),
    );
    json!({
        "cluster": backlog.cluster,
        "live": backlog.error.is_empty(),
        "error": Some(&backlog.error).filter(|it| !it.is_empty()),
        "age_ms": backlog.read_unix_ms.map(|_| backlog.age_ms),
        "messages": backlog.read_unix_ms.map(|_| backlog.messages),
        "queues": queues.collect::<Value>(),
        "uncounted_queues": backlog.uncounted_queues,
        "unlisted_queues": backlog.unlisted_queues,
        "move": latest,
    })
}

async fn status(remote: &Remote, cluster: &str, out: Output) -> anyhow::Result<()> {
    let clusters = read(remote, cluster).await?;
    let mut rows: Vec<[String; 4]> = Vec::new();
    for backlog in &clusters {
        let stale = if backlog.error.is_empty() { "" } else { " (last known)" };
        rows.extend(backlog.queues.iter().map(|it| {
            let count = it.messages.map_or("unknown".to_owned(), |count| format!("{count}{stale}"));
            let [vhost, queue] = [&it.vhost, &it.queue].map(|name| name.escape_debug().to_string());
            [vhost, queue, backlog.cluster.clone(), count]
        }));
    }
    rows.sort();
    let summaries: Vec<String> = clusters.iter().map(summary).collect();
    let text = format!(
        "{}\n\n{}",
        table(["VHOST", "QUEUE", "CLUSTER", "MESSAGES"], rows),
        summaries.join("\n")
    );
    out.print(json!({ "clusters": clusters.iter().map(to_json).collect::<Value>() }), text)
}

pub(crate) async fn run(remote: &Remote, command: Backlog, out: Output) -> anyhow::Result<()> {
    let (request, waits) = match command {
        Backlog::Status { cluster } => {
            return status(remote, &cluster.unwrap_or_default(), out).await;
        }
        Backlog::Move { cluster, cancel, no_wait, flags, .. } => (
            api::MoveBacklogRequest { options: flags.options(), cluster, cancel },
            !cancel && !no_wait,
        ),
    };
    remote.call(async |node| node.admin().move_backlog(request.clone()).await).await?;
    let mut shown = String::new();
    loop {
        let backlog =
            read(remote, &request.cluster).await?.pop().context("the cluster has gone")?;
        let (line, latest) = (summary(&backlog), backlog.r#move.clone().unwrap_or_default());
        if !waits || latest.done || latest.cancelled {
            ensure!(!waits || latest.done, "{line}");
            return out.print(to_json(&backlog), line);
        } else if line != shown {
            eprintln!("{line}");
            shown = line;
        }
        sleep(POLL_INTERVAL).await;
    }
}
