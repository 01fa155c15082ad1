//! `tandem freeze` and `tandem unfreeze`.

use tandem_proto::v1 as api;

use crate::flags::{ChangeFlags, non_empty};
use crate::output::Output;
use crate::render::outcome;
use crate::rpc::Remote;

#[derive(clap::Args)]
#[command(
    after_help = "While a pair is frozen, Tandem still records its clusters' health, and `tandem switch` \
        and `tandem maintenance` still move traffic."
)]
pub(crate) struct Freeze {
    /// The pair's name [default: every pair]
    #[arg(value_parser = non_empty())]
    pair: Option<String>,
    #[command(flatten)]
    flags: ChangeFlags,
}

pub(crate) async fn run(
    remote: &Remote,
    command: Freeze,
    on: bool,
    out: Output,
) -> anyhow::Result<()> {
    let request = api::SetFreezeRequest {
        options: command.flags.options(),
        pair: command.pair.unwrap_or_default(),
        on,
    };
    let answer = remote.call(async |node| node.admin().set_freeze(request.clone()).await).await?;
    outcome::print(&answer.outcome.unwrap_or_default(), out)
}
