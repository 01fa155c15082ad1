//! `tandem limit`: rate limits on applications.

use tandem_proto::v1 as api;

use crate::flags::{ChangeFlags, non_empty};
use crate::output::Output;
use crate::render::outcome;
use crate::rpc::Remote;

#[derive(clap::Subcommand)]
#[command(after_help = "`tandem usage` shows the limits.")]
pub(crate) enum Limit {
    /// Limit an application's publish rate, across all its connections. Publishers are slowed down, and no
    /// message is dropped
    Set {
        #[command(flatten)]
        target: LimitTarget,
        /// The limit, in messages a second
        #[arg(long, value_name = "N")]
        rate: u64,
        /// Do not slow publishers down. Only record in the history that they exceed the limit
        #[arg(long)]
        warn_only: bool,
    },
    /// Remove an application's rate limit
    Clear(LimitTarget),
    /// Block an application's publishes at once, as a broker's alarm would
    Stop(LimitTarget),
    /// Let a stopped application publish again, under the rate limit that it had before
    Resume(LimitTarget),
}

#[derive(clap::Args)]
pub(crate) struct LimitTarget {
    /// The application's name
    #[arg(long)]
    app: String,
    /// The topic [default: each topic that the application publishes to]
    #[arg(long, value_parser = non_empty())]
    topic: Option<String>,
    #[command(flatten)]
    flags: ChangeFlags,
}

pub(crate) async fn run(remote: &Remote, command: Limit, out: Output) -> anyhow::Result<()> {
    let (LimitTarget { app, topic, flags }, rate, warn_only, stop) = match command {
        Limit::Set { target, rate, warn_only } => (target, Some(rate), warn_only, None),
        Limit::Clear(target) => (target, None, false, None),
        Limit::Stop(target) => (target, None, false, Some(true)),
        Limit::Resume(target) => (target, None, false, Some(false)),
    };
    let request = api::SetLimitRequest {
        options: flags.options(),
        application: app,
        topic: topic.unwrap_or_default(),
        rate,
        warn_only,
        stop,
    };
    let answer = remote.call(async |node| node.access().set_limit(request.clone()).await).await?;
    outcome::print(&answer.outcome.unwrap_or_default(), out)
}
