//! `tandem backup`, `tandem restore` and `tandem recover`.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use serde_json::json;
use tandem_proto::v1 as api;

use crate::args::Terms;
use crate::files::write_private;
use crate::output::{Output, table};
use crate::remote::Remote;
use crate::show;

/// What a node takes in one request.
const BACKUP_BYTES: u64 = 100 << 20;

#[derive(clap::Args)]
#[command(
    after_help = "It holds the fleet, the tokens' hashes, the sealed passwords and the history.\n\
    To restore it you also need the nodes' seal.key, so keep the folder that `tandem init` wrote."
)]
pub(crate) struct Backup {
    /// Where to write it. The file must not exist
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
    show::warn_without_quorum(answer.quorum);
    write_private(&file, &answer.backup)?;
    let api::BackupResponse { epoch, revision, quorum, .. } = answer;
    out.print(
        json!({ "file": file, "epoch": epoch, "revision": revision, "quorum": quorum }),
        format!("Wrote {}: epoch {epoch}, revision {revision}.", file.display()),
    )
}

#[derive(clap::Args)]
#[command(
    after_help = "It starts a new epoch, which live edges follow. A node that does not answer now is fenced."
)]
pub(crate) struct Restore {
    /// The backup
    #[arg(short, long, value_name = "FILE")]
    file: PathBuf,
    /// Say which tokens and keys would work again, and change nothing
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    /// Replace the fleet, the orders and the tokens with the backup's
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    terms: Terms,
}

fn describe(credentials: &api::RestoredCredentials) -> String {
    let lists = [
        ("These stay revoked:", &credentials.still_revoked),
        (
            "The backup brings these back. No node knows whether they were revoked after it was taken:",
            &credentials.brought_back,
        ),
    ];
    let lists = lists.into_iter().filter(|(_, names)| !names.is_empty());
    lists.map(|(title, names)| format!("{title}\n  {}\n", names.join("\n  "))).collect()
}

pub(crate) async fn restore(
    remote: &Remote,
    Restore { file, dry_run, yes, terms }: Restore,
    out: Output,
) -> anyhow::Result<()> {
    let unreadable = || format!("cannot read {}", file.display());
    let about = file.metadata().with_context(unreadable)?;
    ensure!(
        about.is_file() && about.len() <= BACKUP_BYTES,
        "{} is not a file of at most {} MiB",
        file.display(),
        BACKUP_BYTES >> 20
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
    let request = api::RestoreRequest { options: terms.options(), backup };
    let answer = remote.call(async |node| node.admin().restore(request.clone()).await).await?;
    eprint!("{}", describe(&answer.credentials.unwrap_or_default()));
    let mut outcome = answer.outcome.unwrap_or_default();
    // The rest are the backup's own.
    outcome.events.drain(
        ..outcome
            .events
            .iter()
            .rposition(|event| event.message.starts_with("restored "))
            .unwrap_or_default(),
    );
    show::outcome::print(&outcome, out)
}

#[derive(clap::Args)]
#[command(
    after_help = "Make sure first that the lost nodes are down, and not merely cut off. They are fenced when they\n\
    next reach a survivor; until then, a lost majority that still runs can go on taking changes."
)]
pub(crate) struct Recover {
    /// Show what would happen, and change nothing
    #[arg(long, required_unless_present = "yes", conflicts_with = "yes")]
    dry_run: bool,
    /// Go ahead
    #[arg(long)]
    yes: bool,
    /// Your reason, for the history
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

pub(crate) async fn recover(
    remote: &Remote,
    Recover { dry_run, reason, .. }: Recover,
    out: Output,
) -> anyhow::Result<()> {
    // The node that is asked knows only its own side of a cut. This host may reach the other.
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
            if i == 0 { "has the freshest log, and leads" } else { "follows" }.to_owned(),
        ]
    });
    let lost = plan
        .lost
        .iter()
        .map(|name| [name.clone(), "no answer".to_owned(), "is removed and fenced".to_owned()]);
    let risk = match plan.may_lose_changes {
        true => "The lost nodes were a majority: changes that only they had are lost.",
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
