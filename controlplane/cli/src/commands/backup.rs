//! `tandem backup`, `tandem restore` and `tandem recover`.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use serde_json::json;
use tandem_core::history::markers::RESTORED;
use tandem_proto::v1 as api;

use crate::files::private::write_private;
use crate::flags::ChangeFlags;
use crate::output::{Output, table};
use crate::render;
use crate::rpc::Remote;

/// The largest backup that a node accepts.
const MAX_BACKUP_BYTES: u64 = 100 << 20;

#[derive(clap::Args)]
#[command(
    after_help = "A backup holds the fleet, the tokens' hashes, the encrypted broker passwords and the \
        history. To restore it you also need the nodes' seal.key, so keep the folder that \
        `tandem init` wrote."
)]
pub(crate) struct Backup {
    /// The file to write. It must not exist yet
    #[arg(short, long, value_name = "FILE")]
    file: PathBuf,
}

pub(crate) async fn backup(
    remote: &Remote,
    Backup { file }: Backup,
    out: Output,
) -> anyhow::Result<()> {
    let answer = remote
        .read(
            |answer: &api::BackupResponse| answer.quorum,
            async |node| node.admin().backup(api::BackupRequest {}).await,
        )
        .await?;
    render::warn_without_quorum(answer.quorum);
    write_private(&file, &answer.backup)?;
    let api::BackupResponse { epoch, revision, quorum, .. } = answer;
    out.print(
        json!({ "file": file, "epoch": epoch, "revision": revision, "quorum": quorum }),
        format!("Wrote {}: epoch {epoch}, revision {revision}.", file.display()),
    )
}

#[derive(clap::Args)]
#[command(
    after_help = "Without --yes, nothing is changed. A restore starts a new epoch, which running proxies \
        and SDK instances follow. A node that does not answer during the restore is fenced: it \
        is shut out of the control plane."
)]
pub(crate) struct Restore {
    /// The file that `tandem backup` wrote
    #[arg(short, long, value_name = "FILE")]
    file: PathBuf,
    /// List the tokens and keys that the backup would make valid again, and change nothing
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    /// Go ahead, and replace the fleet, the tokens and all switches, maintenance and freezes with the
    /// backup's
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    flags: ChangeFlags,
}

fn describe(credentials: &api::RestoredCredentials) -> String {
    let lists = [
        ("These stay revoked:", &credentials.still_revoked),
        (
            "The backup brings these back, so they become valid again. No node knows whether they were revoked after the backup was taken:",
            &credentials.brought_back,
        ),
    ];
    let lists = lists.into_iter().filter(|(_, names)| !names.is_empty());
    lists.map(|(title, names)| format!("{title}\n  {}\n", names.join("\n  "))).collect()
}

pub(crate) async fn restore(
    remote: &Remote,
    Restore { file, dry_run, yes, flags }: Restore,
    out: Output,
) -> anyhow::Result<()> {
    let unreadable = || format!("cannot read {}", file.display());
    let metadata = file.metadata().with_context(unreadable)?;
    ensure!(
        metadata.is_file() && metadata.len() <= MAX_BACKUP_BYTES,
        "{} is not a file of at most {} MiB",
        file.display(),
        MAX_BACKUP_BYTES >> 20
    );
    let backup = std::fs::read(&file).with_context(unreadable)?;
    if !yes {
        let request = api::PlanRestoreRequest { backup };
        let plan =
            remote.call(async |node| node.admin().plan_restore(request.clone()).await).await?;
        let credentials = plan.credentials.unwrap_or_default();
        let text = describe(&credentials) + "Nothing was changed.";
        let api::RestoredCredentials { brought_back, still_revoked } = credentials;
        out.print(json!({ "brought_back": brought_back, "still_revoked": still_revoked }), text)?;
        ensure!(
            dry_run,
            "to replace the fleet, the orders and the tokens with the backup's, add --yes"
        );
        return Ok(());
    }
    let request = api::RestoreRequest { options: flags.options(), backup };
    let answer = remote.call(async |node| node.admin().restore(request.clone()).await).await?;
    eprint!("{}", describe(&answer.credentials.unwrap_or_default()));
    let mut outcome = answer.outcome.unwrap_or_default();
    // Show only the restore and what followed it. The earlier events came from the backup.
    outcome.events.drain(
        ..outcome
            .events
            .iter()
            .rposition(|event| event.message.starts_with(RESTORED))
            .unwrap_or_default(),
    );
    render::outcome::print(&outcome, out)
}

#[derive(clap::Args)]
#[command(
    after_help = "First make sure that the lost nodes are down, and not merely cut off from you. A lost \
        node is stopped only when it next reaches a survivor. Until then, a majority that is \
        still running can go on accepting changes."
)]
pub(crate) struct Recover {
    /// Show which nodes would stay and which would be removed, and change nothing
    #[arg(long, required_unless_present = "yes", conflicts_with = "yes")]
    dry_run: bool,
    /// Go ahead, and remove the nodes that do not answer
    #[arg(long)]
    yes: bool,
    /// Why you are doing this. It is recorded in the history
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

pub(crate) async fn recover(
    remote: &Remote,
    Recover { dry_run, reason, .. }: Recover,
    out: Output,
) -> anyhow::Result<()> {
    // A node knows only its own side of a partition, and this host may reach the other side. So look for a
    // quorum on every node first.
    let has_quorum = |status: &api::StatusResponse| status.quorum;
    let status = remote
        .read(has_quorum, async |node| node.admin().status(api::StatusRequest {}).await)
        .await?;
    anyhow::ensure!(!status.quorum, "{} has a quorum, so there is nothing to recover", status.node);
    let request = api::RecoverRequest { dry_run, note: reason.unwrap_or_default() };
    let plan = remote.call(async |node| node.admin().recover(request.clone()).await).await?;
    let survivors = plan.survivors.iter().enumerate().map(|(i, node)| {
        [
            node.name.clone(),
            node.last_index.to_string(),
            if i == 0 { "has the newest log, and becomes the leader" } else { "follows" }
                .to_owned(),
        ]
    });
    let lost = plan
        .lost
        .iter()
        .map(|name| [name.clone(), "no answer".to_owned(), "is removed and fenced".to_owned()]);
    let risk = match plan.may_lose_changes {
        true => {
            "The lost nodes were a majority: any changes that were stored only on them are lost."
        }
        false => "No acknowledged change is lost.",
    };
    let result = if dry_run {
        "Dry run: nothing was changed.".to_owned()
    } else {
        format!("Began epoch {}. `tandem status` says what is left to do.", plan.epoch)
    };
    let text = format!(
        "{}\n\n{risk}\n{result}",
        table(["NODE", "LAST ENTRY", "WHAT BECOMES OF IT"], survivors.chain(lost))
    );
    let survivors: Vec<_> = plan
        .survivors
        .iter()
        .map(|node| json!({ "name": node.name, "last_index": node.last_index }))
        .collect();
    let epoch = (!dry_run).then_some(plan.epoch);
    out.print(json!({ "dry_run": dry_run, "survivors": survivors, "lost": plan.lost, "may_lose_changes": plan.may_lose_changes, "epoch": epoch }), text)
}
