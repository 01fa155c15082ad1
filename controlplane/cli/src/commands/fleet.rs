//! `tandem apply` and `tandem export`.

use std::path::PathBuf;

use anyhow::{anyhow, ensure};
use tandem_core::fleet::FleetSpec;
use tandem_proto::v1 as api;
use tandem_textfile::TextFile;
use tandem_wire::Wire;

use crate::args::Terms;
use crate::fleet_file::{self, FleetFile};
use crate::output::Output;
use crate::remote::{Failed, Remote};
use crate::show;

#[derive(clap::Args)]
#[command(
    after_help = "The change is made wholly or not at all. It never ends a failover, a switch, maintenance or a freeze."
)]
pub(crate) struct Apply {
    /// The fleet file
    #[arg(short, long, value_name = "FILE")]
    file: PathBuf,
    /// Show what would change, in the fleet and on the brokers, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Remove what a file made and this one lacks
    #[arg(long)]
    prune: bool,
    /// Undo later live changes, instead of reporting a conflict
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    terms: Terms,
}

pub(crate) async fn apply(remote: &Remote, command: Apply, out: Output) -> anyhow::Result<()> {
    let Apply { file, dry_run, prune, overwrite, terms } = command;
    let source = TextFile::read(&file)?;
    let (fleet, passwords) = fleet_file::read(&source)?;
    // Such a file is most often the work of an export that failed.

    ensure!(
        !source.text().trim().is_empty(),
        "{} is empty; if you mean a fleet with nothing in it, put a comment there",
        file.display()
    );

    let request = api::ApplyRequest {
        options: terms.options(),
        fleet: Some(fleet),
        passwords,
        dry_run,
        prune,
        overwrite,
        machine_version: tandem_core::upgrade::MACHINE_VERSION,
    };
    let answer = remote.call(async |node| node.admin().apply(request.clone()).await).await;
    let locate = source.locator();
    let outcome = answer.map_err(|Failed(status)| {
        let problems = tandem_wire::problems_of(&status).into_iter();
        let lines: Vec<String> =
            problems.map(|problem| locate(&problem.field, problem.message).to_string()).collect();
        if lines.is_empty() {
            Failed(status).into()
        } else {
            anyhow!("{}\nnothing was changed", lines.join("\n"))
        }
    });
    let answer = outcome?;
    let outcome = answer.outcome.unwrap_or_default();
    for warning in &outcome.warnings {
        eprintln!("warning: {}", locate(&warning.field, warning.message.clone()));
    }
    let pruned = outcome.changes.iter().filter(|it| it.action == "remove" && it.kind == "pair");
    for pair in pruned.filter(|_| !dry_run).map(|change| &change.name) {
        eprintln!(
            "note: Tandem takes its objects off the brokers of {pair} in the background; `tandem events` says when it is done"
        );
    }
    show::outcome::print_plan(&outcome, dry_run.then_some(&answer.broker_changes), out)
}

pub(crate) async fn export(remote: &Remote, out: Output) -> anyhow::Result<()> {
    let export = remote.read(
        |export: &api::ExportResponse| export.quorum,
        async |node| node.admin().export(api::ExportRequest {}).await,
    );
    let export = export.await?;
    show::warn_without_quorum(export.quorum);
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
