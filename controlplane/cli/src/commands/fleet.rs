//! `tandem apply` and `tandem export`.

use std::path::PathBuf;

use anyhow::{anyhow, ensure};
use tandem_core::base::Word;
use tandem_core::spec::{Action, FleetSpec, ObjectKind};
use tandem_proto::v1 as api;
use tandem_textfile::TextFile;
use tandem_wire::Wire;

use crate::files::fleet::{self, FleetFile};
use crate::flags::ChangeFlags;
use crate::output::Output;
use crate::render;
use crate::rpc::{CallError, Remote};

#[derive(clap::Args)]
#[command(
    after_help = "Either the whole file is applied, or nothing is changed. Applying a file never ends a \
        failover, a switch, maintenance or a freeze."
)]
pub(crate) struct Apply {
    /// The fleet file, in TOML. `tandem import` or `tandem export` can write one
    #[arg(short, long, value_name = "FILE")]
    file: PathBuf,
    /// Show what would change, in the fleet and on the brokers, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Also remove whatever an earlier apply created and this file no longer lists
    #[arg(long)]
    prune: bool,
    /// Undo conflicting changes that were made with other commands since the last apply, instead of failing
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    flags: ChangeFlags,
}

pub(crate) async fn apply(remote: &Remote, command: Apply, out: Output) -> anyhow::Result<()> {
    let Apply { file, dry_run, prune, overwrite, flags } = command;
    let source = TextFile::read(&file)?;
    let (fleet, passwords) = fleet::read(&source)?;
    // An empty file most often comes from a `tandem export > FILE` that failed.

    ensure!(
        !source.text().trim().is_empty(),
        "{} is empty; to apply an empty fleet on purpose, put a comment in the file",
        file.display()
    );

    let request = api::ApplyRequest {
        options: flags.options(),
        fleet: Some(fleet),
        passwords,
        dry_run,
        prune,
        overwrite,
        machine_version: tandem_core::fleet::MACHINE_VERSION,
    };
    let answer = remote.call(async |node| node.admin().apply(request.clone()).await).await;
    let locate = source.locator();
    let outcome = answer.map_err(|CallError(status)| {
        let problems = tandem_wire::problems_of(&status).into_iter();
        let lines: Vec<String> =
            problems.map(|problem| locate(&problem.field, problem.message).to_string()).collect();
        if lines.is_empty() {
            CallError(status).into()
        } else {
            anyhow!("{}\nnothing was changed", lines.join("\n"))
        }
    });
    let answer = outcome?;
    let outcome = answer.outcome.unwrap_or_default();
    for warning in &outcome.warnings {
        eprintln!("warning: {}", locate(&warning.field, warning.message.clone()));
    }
    let pruned = outcome
        .changes
        .iter()
        .filter(|it| it.action == Action::Remove.word() && it.kind == ObjectKind::Pair.word());
    for pair in pruned.filter(|_| !dry_run).map(|change| &change.name) {
        eprintln!(
            "note: Tandem removes its objects from the brokers of {pair} in the background; `tandem events` says when it is done"
        );
    }
    render::outcome::print_plan(&outcome, dry_run.then_some(&answer.broker_changes), out)
}

pub(crate) async fn export(remote: &Remote, out: Output) -> anyhow::Result<()> {
    let export = remote.read(
        |export: &api::ExportResponse| export.quorum,
        async |node| node.admin().export(api::ExportRequest {}).await,
    );
    let export = export.await?;
    render::warn_without_quorum(export.quorum);
    let file = FleetFile::from(FleetSpec::from_wire(export.fleet.unwrap_or_default())?);
    let header = format!(
        "# The fleet at revision {}. A cluster without a password keeps the one that is stored.",
        export.revision
    );
    out.print(
        serde_json::to_value(&file)?,
        format!("{header}\n\n{}", toml::to_string(&file)?).trim_end(),
    )
}
