//! `tandem broker`.

use std::time::Duration;

use anyhow::{Context, ensure};
use tandem_core::scaling::Stage;
use tandem_proto::v1 as api;
use tandem_wire::Wire;
use tokio::time::{Instant, sleep};
use tonic::Code;

use super::relocate::{self, Relocate};
use crate::args::Terms;
use crate::output::Output;
use crate::remote::{Failed, Remote};
use crate::show::{self, brokers, outcome};

const POLL: Duration = Duration::from_millis(500);
/// The least time between two lines that differ only in their counts.
const RETELL: Duration = Duration::from_secs(5);

#[derive(clap::Subcommand)]
#[command(
    after_help = "The leader carries an operation out, so it goes on if the command is interrupted. Give it again to follow it."
)]
pub(crate) enum Broker {
    /// Show the brokers, their hosts, and how far their operations have got
    List {
        /// One cluster. Without it, every cluster
        #[arg(value_parser = super::name())]
        cluster: Option<String>,
    },
    /// Compare draining a broker with relocating it
    Plan {
        #[command(flatten)]
        which: Which,
        /// How fast its disk can be copied, in MB a second
        #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u64).range(1..=1_000_000))]
        copy_rate: u64,
    },
    /// Give a new broker the topics, groups and offsets, and then open it for writes
    Add {
        #[command(flatten)]
        operation: Operation,
        /// A topic that it gets. Give it once for each [default: all that are not ordered]
        #[arg(long, value_name = "NAME", conflicts_with = "cancel")]
        topic: Vec<String>,
    },
    /// Stop a broker's writes, and wait until it is empty
    Drain(Drain),
    /// Take a drained broker out of use for good
    Retire {
        #[command(flatten)]
        which: Which,
        /// If it does not answer and is not drained, give up whatever it holds
        #[arg(long)]
        discard: bool,
        #[command(flatten)]
        terms: Terms,
    },
    /// Move a broker and its disk to another host, under the same name
    Relocate(Relocate),
}

#[derive(clap::Args)]
pub(crate) struct Which {
    /// The cluster's name
    #[arg(value_parser = super::name())]
    pub(super) cluster: String,
    /// The brokerName
    #[arg(value_parser = super::name())]
    pub(super) broker: String,
}

#[derive(clap::Args)]
pub(crate) struct Operation {
    #[command(flatten)]
    pub(super) which: Which,
    /// Undo it
    #[arg(long)]
    pub(super) cancel: bool,
    /// How long to follow it. With 0s, the command only starts it
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = humantime::parse_duration)]
    pub(super) wait: Duration,
    #[command(flatten)]
    pub(super) terms: Terms,
}

#[derive(clap::Args)]
pub(crate) struct Drain {
    #[command(flatten)]
    operation: Operation,
    /// The broker that gets the plain sends which still name it [default: the one with most of its topics]
    #[arg(long, value_name = "BROKER", value_parser = super::name(), conflicts_with = "cancel")]
    to: Option<String>,
    /// Give up something that the progress names, such as group:billing. Give it once for each
    #[arg(long, value_name = "WHAT", conflicts_with = "cancel")]
    waive: Vec<String>,
    /// With --discard, how long from now it may take
    #[arg(long, value_name = "TIME", requires = "discard", value_parser = humantime::parse_duration, conflicts_with = "cancel")]
    deadline: Option<Duration>,
    /// Give up every message that is left at the deadline
    #[arg(long, requires = "deadline")]
    discard: bool,
}

pub(super) async fn list(
    remote: &Remote,
    cluster: &str,
    broker: &str,
) -> Result<api::ListBrokersResponse, Failed> {
    let request =
        api::ListBrokersRequest { cluster: cluster.to_owned(), broker: broker.to_owned() };
    let current = |answer: &api::ListBrokersResponse| answer.quorum;
    remote.read(current, async |node| node.brokers().list_brokers(request.clone()).await).await
}

impl Operation {
    /// Shows the progress on standard error, until the broker is in one of those stages, or has no operation.
    pub(super) async fn follow(
        &self,
        remote: &Remote,
        until: &[Stage],
    ) -> anyhow::Result<(api::BrokerStatus, Vec<String>)> {
        let (began, mut shown) = (Instant::now(), (String::new(), Instant::now()));
        loop {
            let progress = match list(remote, &self.which.cluster, &self.which.broker).await {
                Ok(mut answer) if answer.quorum => {
                    let broker = answer.brokers.pop().context("the broker has gone")?;
                    if broker.operation.is_empty()
                        || until.iter().any(|stage| stage.word() == brokers::stage(&broker))
                    {
                        return Ok((broker, answer.warnings));
                    }
                    brokers::progress(&broker)
                }
                Err(failed) if failed.0.code() != Code::Unavailable => return Err(failed.into()),
                _ => "waiting for a quorum".to_owned(),
            };
            ensure!(began.elapsed() < self.wait, "it is not done yet, and goes on: {progress}");
            let gist = |text: &str| text.split(';').next().map(str::to_owned);
            if gist(&progress) != gist(&shown.0)
                || progress != shown.0 && shown.1.elapsed() >= RETELL
            {
                eprintln!("{progress}");
                shown = (progress, Instant::now());
            }
            sleep(POLL).await;
        }
    }

    /// Follows what has `started` to its end, which must be the stage `wanted` if one is.
    pub(super) async fn finish(
        &self,
        remote: &Remote,
        started: Option<api::Outcome>,
        wanted: Option<Stage>,
        out: Output,
    ) -> anyhow::Result<()> {
        let started = started.unwrap_or_default();
        if self.wait.is_zero() {
            return outcome::print(&started, out);
        }
        started.warnings.iter().for_each(|warning| eprintln!("warning: {}", warning.message));
        let (broker, warnings) = self.follow(remote, &[Stage::Drained, Stage::Retired]).await?;
        warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
        let stage = brokers::stage(&broker);
        ensure!(
            wanted.is_none_or(|wanted| wanted.word() == stage),
            "{} is {stage}; `tandem events` says why",
            broker.name
        );
        brokers::print_one(&broker, out)
    }

    pub(super) async fn undo(
        &self,
        remote: &Remote,
        force: bool,
        out: Output,
    ) -> anyhow::Result<()> {
        let Which { cluster, broker } = &self.which;
        let request = api::CancelBrokerRequest {
            options: self.terms.options(),
            cluster: cluster.clone(),
            broker: broker.clone(),
            force,
        };
        let answer =
            remote.call(async |node| node.brokers().cancel_broker(request.clone()).await).await?;
        self.finish(remote, answer.outcome, None, out).await
    }
}

pub(crate) async fn run(remote: &Remote, command: Broker, out: Output) -> anyhow::Result<()> {
    match command {
        Broker::List { cluster } => {
            let answer = list(remote, &cluster.unwrap_or_default(), "").await?;
            show::warn_without_quorum(answer.quorum);
            brokers::print(&answer, out)
        }
        Broker::Plan { which: Which { cluster, broker }, copy_rate } => {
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
            operation.undo(remote, false, out).await
        }
        Broker::Add { operation, topic } => {
            let (cluster, broker) =
                (operation.which.cluster.clone(), operation.which.broker.clone());
            let request = api::AddBrokerRequest {
                options: operation.terms.options(),
                cluster,
                broker,
                topics: topic,
            };
            let answer =
                remote.call(async |node| node.brokers().add_broker(request.clone()).await).await?;
            operation.finish(remote, answer.outcome, Some(Stage::Serving), out).await
        }
        Broker::Drain(Drain { operation, to, waive, deadline, .. }) => {
            let request = api::DrainBrokerRequest {
                options: operation.terms.options(),
                cluster: operation.which.cluster.clone(),
                broker: operation.which.broker.clone(),
                successor: to.unwrap_or_default(),
                waivers: waive,
                discard_after_ms: deadline.to_wire(),
            };
            let answer = remote
                .call(async |node| node.brokers().drain_broker(request.clone()).await)
                .await?;
            operation.finish(remote, answer.outcome, Some(Stage::Drained), out).await
        }
        Broker::Retire { which: Which { cluster, broker }, discard, terms } => {
            let request =
                api::RetireBrokerRequest { options: terms.options(), cluster, broker, discard };
            let answer = remote
                .call(async |node| node.brokers().retire_broker(request.clone()).await)
                .await?;
            outcome::print(&answer.outcome.unwrap_or_default(), out)
        }
        Broker::Relocate(command) => relocate::run(remote, command, out).await,
    }
}
