//! What adding, draining and relocating a broker share: their flags, and following or cancelling them.

use std::time::Duration;

use anyhow::{Context, ensure};
use tandem_core::base::Word;
use tandem_core::scaling::BrokerStage;
use tandem_proto::v1 as api;
use tokio::time::{Instant, sleep};
use tonic::Code;

use crate::flags::{ChangeFlags, non_empty};
use crate::output::Output;
use crate::render::{brokers, outcome};
use crate::rpc::{Remote, list_brokers};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The shortest time between two progress lines that differ only in their counts.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub(crate) struct BrokerArgs {
    /// The cluster's name
    #[arg(value_parser = non_empty())]
    pub(super) cluster: String,
    /// The broker's name (its brokerName)
    #[arg(value_parser = non_empty())]
    pub(super) broker: String,
}

#[derive(clap::Args)]
pub(crate) struct Operation {
    #[command(flatten)]
    pub(super) target: BrokerArgs,
    /// Cancel this operation, and undo what it has done
    #[arg(long)]
    pub(super) cancel: bool,
    /// How long to wait for it to finish, showing its progress. With 0s, only start it
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = humantime::parse_duration)]
    pub(super) wait: Duration,
    #[command(flatten)]
    pub(super) flags: ChangeFlags,
}

impl Operation {
    /// Prints the progress to standard error until the broker reaches a stage in `until`, or its operation
    /// ends. Returns the broker's status and the node's warnings.
    pub(super) async fn follow(
        &self,
        remote: &Remote,
        until: &[BrokerStage],
    ) -> anyhow::Result<(api::BrokerStatus, Vec<String>)> {
        let (began, mut shown) = (Instant::now(), (String::new(), Instant::now()));
        loop {
            let progress = match list_brokers(remote, &self.target.cluster, &self.target.broker)
                .await
            {
                Ok(mut answer) if answer.quorum => {
                    let broker = answer.brokers.pop().context("the broker is no longer listed")?;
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
            ensure!(
                began.elapsed() < self.wait,
                "the operation is not done yet, and continues in the background: {progress}"
            );
            let summary = |text: &str| text.split(';').next().map(str::to_owned);
            if summary(&progress) != summary(&shown.0)
                || progress != shown.0 && shown.1.elapsed() >= PROGRESS_INTERVAL
            {
                eprintln!("{progress}");
                shown = (progress, Instant::now());
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Waits for the operation that has `started` to end, and prints the result. Fails if `wanted` is given
    /// and the broker ends in another stage.
    pub(super) async fn finish(
        &self,
        remote: &Remote,
        started: Option<api::Outcome>,
        wanted: Option<BrokerStage>,
        out: Output,
    ) -> anyhow::Result<()> {
        let started = started.unwrap_or_default();
        if self.wait.is_zero() {
            return outcome::print(&started, out);
        }
        started.warnings.iter().for_each(|warning| eprintln!("warning: {}", warning.message));
        let (broker, warnings) =
            self.follow(remote, &[BrokerStage::Drained, BrokerStage::Retired]).await?;
        warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
        let stage = brokers::stage(&broker);
        ensure!(
            wanted.is_none_or(|wanted| wanted.word() == stage),
            "{} is {stage}; `tandem events` says why",
            broker.name
        );
        brokers::print_one(&broker, out)
    }

    pub(super) async fn cancel(
        &self,
        remote: &Remote,
        force: bool,
        out: Output,
    ) -> anyhow::Result<()> {
        let BrokerArgs { cluster, broker } = &self.target;
        let request = api::CancelBrokerRequest {
            options: self.flags.options(),
            cluster: cluster.clone(),
            broker: broker.clone(),
            force,
        };
        let answer =
            remote.call(async |node| node.brokers().cancel_broker(request.clone()).await).await?;
        self.finish(remote, answer.outcome, None, out).await
    }
}
