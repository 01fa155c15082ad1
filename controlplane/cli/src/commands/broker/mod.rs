//! `tandem broker`: operations on RocketMQ brokers.

mod operation;
mod relocate;

use std::time::Duration;

use operation::{BrokerArgs, Operation};
use relocate::Relocate;
use tandem_core::scaling::BrokerStage;
use tandem_proto::v1 as api;
use tandem_wire::Wire;

use crate::flags::{ChangeFlags, non_empty};
use crate::output::Output;
use crate::render::{self, brokers, outcome};
use crate::rpc::{Remote, list_brokers};

#[derive(clap::Subcommand)]
#[command(
    after_help = "The control plane carries out an operation, so it continues if this command is \
        interrupted. Run the same command again to follow its progress."
)]
pub(crate) enum Broker {
    /// List the brokers, with their addresses, their state and the progress of any operation
    List {
        /// The cluster whose brokers to list [default: every cluster]
        #[arg(value_parser = non_empty())]
        cluster: Option<String>,
    },
    /// Estimate how long draining or relocating a broker would take, and recommend one of the two
    Plan {
        #[command(flatten)]
        target: BrokerArgs,
        /// How fast you can copy the broker's disk to another host, in MB a second
        #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u64).range(1..=1_000_000))]
        copy_rate: u64,
    },
    /// Copy the topics, consumer groups and offsets to a new broker, and then open it for writes
    Add {
        #[command(flatten)]
        operation: Operation,
        /// A topic to create on the broker. Repeat for each topic [default: every topic that is not
        /// ordered]
        #[arg(long, value_name = "NAME", conflicts_with = "cancel")]
        topic: Vec<String>,
    },
    /// Close a broker to writes, and wait until consumers have emptied it
    Drain(Drain),
    /// Take a drained broker out of use for good
    Retire {
        #[command(flatten)]
        target: BrokerArgs,
        /// Retire a broker that does not answer and is not drained. Any messages on it are lost
        #[arg(long)]
        discard: bool,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Move a broker and its disk to another host, keeping its name
    Relocate(Relocate),
}

#[derive(clap::Args)]
pub(crate) struct Drain {
    #[command(flatten)]
    operation: Operation,
    /// The broker that takes over the sends still addressed to this one, except ordered ones
    /// [default: the broker that has most of its topics]
    #[arg(long, value_name = "BROKER", value_parser = non_empty(), conflicts_with = "cancel")]
    to: Option<String>,
    /// Stop waiting for something that the progress lists, such as group:billing, and give it up. With
    /// order:TOPIC, drain although that topic's order cannot be kept. Repeat for each
    #[arg(long, value_name = "WHAT", conflicts_with = "cancel")]
    waive: Vec<String>,
    /// How long from now the drain may take before --discard applies
    #[arg(long, value_name = "TIME", requires = "discard", value_parser = humantime::parse_duration, conflicts_with = "cancel")]
    deadline: Option<Duration>,
    /// Give up every message that is still on the broker at --deadline
    #[arg(long, requires = "deadline")]
    discard: bool,
}

pub(crate) async fn run(remote: &Remote, command: Broker, out: Output) -> anyhow::Result<()> {
    match command {
        Broker::List { cluster } => {
            let answer = list_brokers(remote, &cluster.unwrap_or_default(), "").await?;
            render::warn_without_quorum(answer.quorum);
            brokers::print(&answer, out)
        }
        Broker::Plan { target: BrokerArgs { cluster, broker }, copy_rate } => {
            let request = api::PlanBrokerRequest {
                cluster,
                broker,
                copy_bytes_per_second: copy_rate * 1_000_000,
            };
            brokers::print_plan(
                &remote
                    .call(async |node| node.brokers().plan_broker(request.clone()).await)
                    .await?,
                out,
            )
        }
        Broker::Add { operation, .. } | Broker::Drain(Drain { operation, .. })
            if operation.cancel =>
        {
            operation.cancel(remote, false, out).await
        }
        Broker::Add { operation, topic } => {
            let (cluster, broker) =
                (operation.target.cluster.clone(), operation.target.broker.clone());
            let request = api::AddBrokerRequest {
                options: operation.flags.options(),
                cluster,
                broker,
                topics: topic,
            };
            let answer =
                remote.call(async |node| node.brokers().add_broker(request.clone()).await).await?;
            operation.finish(remote, answer.outcome, Some(BrokerStage::Serving), out).await
        }
        Broker::Drain(Drain { operation, to, waive, deadline, .. }) => {
            let request = api::DrainBrokerRequest {
                options: operation.flags.options(),
                cluster: operation.target.cluster.clone(),
                broker: operation.target.broker.clone(),
                successor: to.unwrap_or_default(),
                waivers: waive,
                discard_after_ms: deadline.to_wire(),
            };
            let answer = remote
                .call(async |node| node.brokers().drain_broker(request.clone()).await)
                .await?;
            operation.finish(remote, answer.outcome, Some(BrokerStage::Drained), out).await
        }
        Broker::Retire { target: BrokerArgs { cluster, broker }, discard, flags } => {
            let request =
                api::RetireBrokerRequest { options: flags.options(), cluster, broker, discard };
            let answer = remote
                .call(async |node| node.brokers().retire_broker(request.clone()).await)
                .await?;
            outcome::print(&answer.outcome.unwrap_or_default(), out)
        }
        Broker::Relocate(command) => relocate::run(remote, command, out).await,
    }
}
