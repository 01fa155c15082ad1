//! `tandem limit`.

use tandem_proto::v1 as api;

use crate::args::Terms;
use crate::output::Output;
use crate::remote::Remote;
use crate::show::outcome;

#[derive(clap::Subcommand)]
#[command(after_help = "`tandem usage` shows the limits.")]
pub(crate) enum Limit {
    /// Slow an application down to a rate, on all its edges together. Nothing is dropped
    Set {
        #[command(flatten)]
        whose: Whose,
        /// Messages a second
        #[arg(long, value_name = "N")]
        rate: u64,
        /// Let the excess through, and say so in the history
        #[arg(long)]
        warn_only: bool,
    },
    /// Remove the limit
    Clear(Whose),
    /// Block its publishes at once, as a broker's alarm would
    Stop(Whose),
    /// End that. Its limit is as it was
    Resume(Whose),
}

#[derive(clap::Args)]
pub(crate) struct Whose {
    /// The application
    #[arg(long)]
    app: String,
    /// The topic [default: each that it publishes to]
    #[arg(long, value_parser = super::name())]
    topic: Option<String>,
    #[command(flatten)]
    terms: Terms,
}

pub(crate) async fn run(remote: &Remote, command: Limit, out: Output) -> anyhow::Result<()> {
    let (Whose { app, topic, terms }, rate, warn_only, stop) = match command {
        Limit::Set { whose, rate, warn_only } => (whose, Some(rate), warn_only, None),
        Limit::Clear(whose) => (whose, None, false, None),
        Limit::Stop(whose) => (whose, None, false, Some(true)),
        Limit::Resume(whose) => (whose, None, false, Some(false)),
    };
    let request = api::SetLimitRequest {
        options: terms.options(),
        application: app,
        topic: topic.unwrap_or_default(),
        rate,
        warn_only,
        stop,
    };
    let answer = remote.call(async |node| node.access().set_limit(request.clone()).await).await?;
    outcome::print(&answer.outcome.unwrap_or_default(), out)
}
