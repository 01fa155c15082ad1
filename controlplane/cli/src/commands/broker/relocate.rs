//! `tandem broker relocate`. The operator's shell commands run in this process, never on a node.

use std::process::Command;

use anyhow::{Context, ensure};
use tandem_core::base::Word;
use tandem_core::scaling::BrokerStage;
use tandem_proto::v1 as api;

use super::operation::Operation;
use crate::flags::non_empty;
use crate::output::Output;
use crate::render::brokers;
use crate::rpc::{Remote, list_brokers};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
enum RelocateStep {
    Stop,
    Move,
    Start,
    Check,
}

#[derive(clap::Args)]
#[command(
    after_help = "Tandem closes the broker to writes, and then runs your --stop, --move and --start \
        commands on this host with sh. They get the variables TANDEM_CLUSTER, TANDEM_BROKER, \
        TANDEM_OLD_HOST and TANDEM_OLD_ADDRESS. For a step without a command, Tandem asks you to \
        do it by hand."
)]
pub(crate) struct Relocate {
    #[command(flatten)]
    operation: Operation,
    /// A shell command that stops the broker's master, and returns once it has exited
    #[arg(long, value_name = "COMMAND", value_parser = non_empty(), conflicts_with = "cancel")]
    stop: Option<String>,
    /// A shell command that moves the broker's store and configuration file to the new host, and corrects
    /// brokerIP1 and brokerIP2 in that file
    #[arg(long = "move", value_name = "COMMAND", value_parser = non_empty(), conflicts_with = "cancel")]
    move_disk: Option<String>,
    /// A shell command that starts the broker on the new host
    #[arg(long, value_name = "COMMAND", value_parser = non_empty(), conflicts_with = "cancel")]
    start: Option<String>,
    /// Resume an interrupted relocation at this step
    #[arg(long, value_name = "STEP", conflicts_with = "cancel")]
    from: Option<RelocateStep>,
    /// The broker that takes this one's sends in the meantime, except ordered ones
    /// [default: the broker that has most of its topics]
    #[arg(long, value_name = "BROKER", value_parser = non_empty(), conflicts_with = "cancel")]
    to: Option<String>,
    /// Go ahead even if this is a topic's last writable broker, or an ordered topic's order cannot be kept.
    /// With --cancel, reopen the broker even if some of its data is missing
    #[arg(long)]
    force: bool,
}

/// Runs the operator's `command` for one step or, without one, prints `prompt` and waits for Enter.
fn run_step(
    command: Option<&String>,
    prompt: &str,
    broker: &api::BrokerStatus,
) -> anyhow::Result<()> {
    let Some(command) = command else {
        eprint!("{prompt} Then press Enter: ");
        ensure!(
            std::io::stdin().read_line(&mut String::new())? > 0,
            "standard input ended before Enter was pressed"
        );
        return Ok(());
    };
    let variables = [
        ("TANDEM_CLUSTER", broker.cluster.as_str()),
        ("TANDEM_BROKER", &broker.name),
        ("TANDEM_OLD_HOST", tandem_core::scaling::host(&broker.old_address)),
        ("TANDEM_OLD_ADDRESS", &broker.old_address),
    ];
    // Standard output is reserved for tandem's own result, which may be JSON.
    let status = Command::new("sh")
        .args(["-c", command])
        .envs(variables)
        .stdout(std::io::stderr())
        .status()?;
    ensure!(status.success(), "the command ended with {status}");
    Ok(())
}

pub(super) async fn run(remote: &Remote, command: Relocate, out: Output) -> anyhow::Result<()> {
    let Relocate { operation, stop, move_disk, start, from, to, force } = command;
    if operation.cancel {
        return operation.cancel(remote, force, out).await;
    }
    let (cluster, name) = (operation.target.cluster.clone(), operation.target.broker.clone());
    let before = list_brokers(remote, &cluster, &name).await?.brokers.pop().unwrap_or_default();
    // Never start over by default: moving the disk a second time could overwrite the copy that is in use.
    match (brokers::stage(&before) == BrokerStage::Moving.word(), from) {
        (true, None) => anyhow::bail!(
            "{name} is being moved already; say with --from which step to resume at: stop, move, start or check"
        ),
        (false, Some(_)) => {
            anyhow::bail!("{name} is {}, so there is no move to resume", brokers::stage(&before))
        }
        _ => {}
    }
    let mut started = None;
    if from.is_none() {
        let request = api::RelocateBrokerRequest {
            options: operation.flags.options(),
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
        (RelocateStep::Stop, "stop", stop, format!("Stop the master of {name}.")),
        (RelocateStep::Move, "move", move_disk, "Move the broker's store and configuration file to the new host, and correct brokerIP1 and brokerIP2 in that file.".into()),
        (RelocateStep::Start, "start", start, "Start it there.".into()),
    ];
    for (_, word, command, prompt) in steps.into_iter().filter(|(step, ..)| Some(*step) >= from) {
        let (broker, _) = operation.follow(remote, &[BrokerStage::Moving]).await?;
        if !broker.operation.is_empty() && !broker.cancelled {
            tokio::task::block_in_place(|| run_step(command.as_ref(), &prompt, &broker))
                .with_context(|| format!("{name} stays closed; go on with --from {word}, or use --cancel. The step failed"))?;
        } else {
            ensure!(broker.master != before.master, "the relocation of {name} has been cancelled");
        }
    }
    operation
        .finish(remote, started.map(|it| api::Outcome { warnings: Vec::new(), ..it }), None, out)
        .await
}
