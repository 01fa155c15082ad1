//! `tandem broker relocate`. The operator's commands run here, and never on a node.

use std::process::Command;

use anyhow::{Context, ensure};
use tandem_core::scaling::Stage;
use tandem_proto::v1 as api;

use super::broker::{self, Operation};
use crate::output::Output;
use crate::remote::Remote;
use crate::show::brokers;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
enum Step {
    Stop,
    Move,
    Start,
    Check,
}

#[derive(clap::Args)]
#[command(
    after_help = "Each command is run here, by sh, with TANDEM_CLUSTER, TANDEM_BROKER, TANDEM_OLD_HOST and\nTANDEM_OLD_ADDRESS set. For a step without one, you are asked to do it."
)]
pub(crate) struct Relocate {
    #[command(flatten)]
    operation: Operation,
    /// Stops the master, and returns when it has ended
    #[arg(long, value_name = "COMMAND", value_parser = super::name(), conflicts_with = "cancel")]
    stop: Option<String>,
    /// Takes its store and its file to the new host, and corrects brokerIP1 and brokerIP2 in the file
    #[arg(long = "move", value_name = "COMMAND", value_parser = super::name(), conflicts_with = "cancel")]
    carry: Option<String>,
    /// Starts it there
    #[arg(long, value_name = "COMMAND", value_parser = super::name(), conflicts_with = "cancel")]
    start: Option<String>,
    /// The step to go on with, after an interruption
    #[arg(long, value_name = "STEP", conflicts_with = "cancel")]
    from: Option<Step>,
    /// The broker that gets the plain sends which name it meanwhile
    #[arg(long, value_name = "BROKER", value_parser = super::name(), conflicts_with = "cancel")]
    to: Option<String>,
    /// Even if it is the last writable broker of a topic. With --cancel, open it even if it is not whole
    #[arg(long)]
    force: bool,
}

fn take(command: Option<&String>, request: &str, broker: &api::BrokerStatus) -> anyhow::Result<()> {
    let Some(command) = command else {
        eprint!("{request} Then press Enter: ");
        ensure!(std::io::stdin().read_line(&mut String::new())? > 0, "there is no answer");
        return Ok(());
    };
    let variables = [
        ("TANDEM_CLUSTER", broker.cluster.as_str()),
        ("TANDEM_BROKER", &broker.name),
        ("TANDEM_OLD_HOST", tandem_core::scaling::host(&broker.old_address)),
        ("TANDEM_OLD_ADDRESS", &broker.old_address),
    ];
    // Standard output is for this command's own result.
    let status = Command::new("sh")
        .args(["-c", command])
        .envs(variables)
        .stdout(std::io::stderr())
        .status()?;
    ensure!(status.success(), "its command ended with {status}");
    Ok(())
}

pub(super) async fn run(remote: &Remote, command: Relocate, out: Output) -> anyhow::Result<()> {
    let Relocate { operation, stop, carry, start, from, to, force } = command;
    if operation.cancel {
        return operation.undo(remote, force, out).await;
    }
    let (cluster, name) = (operation.which.cluster.clone(), operation.which.broker.clone());
    let before = broker::list(remote, &cluster, &name).await?.brokers.pop().unwrap_or_default();
    // To move the disk a second time could overwrite the copy that is in use.
    match (brokers::stage(&before) == Stage::Moving.word(), from) {
        (true, None) => anyhow::bail!(
            "{name} is being moved; say with --from stop, move, start or check where to go on"
        ),
        (false, Some(_)) => anyhow::bail!(
            "{name} is {}, so there is no move to go on with",
            brokers::stage(&before)
        ),
        _ => {}
    }
    let mut started = None;
    if from.is_none() {
        let request = api::RelocateBrokerRequest {
            options: operation.terms.options(),
            cluster,
            broker: name.clone(),
            successor: to.unwrap_or_default(),
            force,
        };
        started = remote
            .call(async |node| node.brokers().relocate_broker(request.clone()).await)
            .await?
            .outcome;
        if operation.wait.is_zero() {
            return operation.finish(remote, started, None, out).await;
        }
        started
            .iter()
            .flat_map(|it| &it.warnings)
            .for_each(|warning| eprintln!("warning: {}", warning.message));
    }
    let steps = [
        (Step::Stop, "stop", stop, format!("Stop the master of {name}.")),
        (Step::Move, "move", carry, "Take its store and its file to the new host, and correct brokerIP1 and brokerIP2 in the file.".into()),
        (Step::Start, "start", start, "Start it there.".into()),
    ];
    for (_, word, command, request) in steps.into_iter().filter(|(step, ..)| Some(*step) >= from) {
        let (broker, _) = operation.follow(remote, &[Stage::Moving]).await?;
        if !broker.operation.is_empty() && !broker.cancelled {
            tokio::task::block_in_place(|| take(command.as_ref(), &request, &broker))
                .with_context(|| format!("{name} stays closed; go on with --from {word}, or use --cancel. The step failed"))?;
        } else {
            ensure!(broker.master != before.master, "the relocation of {name} has been cancelled");
        }
    }
    operation
        .finish(remote, started.map(|it| api::Outcome { warnings: Vec::new(), ..it }), None, out)
        .await
}
