//! `tandem switch`.

use tandem_proto::v1 as api;

use crate::flags::{ChangeFlags, non_empty};
use crate::output::Output;
use crate::render::outcome;
use crate::rpc::Remote;

#[derive(clap::Args)]
#[command(
    after_help = "Failover stays automatic after a switch: if the chosen cluster fails, publishers leave \
        it, and they return to it when it is stable. Consumers keep reading from both clusters."
)]
pub(crate) struct Switch {
    /// The pair's name
    pair: String,
    /// The cluster that publishers should use
    #[arg(long, value_name = "CLUSTER", required_unless_present = "auto", value_parser = non_empty())]
    to: Option<String>,
    /// End a switch or a failover. Each site's publishers return to their own cluster, at once if it is
    /// healthy
    #[arg(long, conflicts_with = "to")]
    auto: bool,
    /// Move only the publishers in this site [default: every site]
    #[arg(long, value_parser = non_empty())]
    site: Option<String>,
    /// Switch even to a cluster that is not ready or is in a worse state, and stay there
    #[arg(long)]
    force: bool,
    /// After a restore or a recovery, confirm that no old node or edge can still publish. A single-active
    /// pair stays paused until you do
    #[arg(long)]
    old_side_fenced: bool,
    #[command(flatten)]
    flags: ChangeFlags,
}

pub(crate) async fn run(remote: &Remote, command: Switch, out: Output) -> anyhow::Result<()> {
    let Switch { pair, to, site, force, old_side_fenced, flags, .. } = command;
    let request = api::SwitchRequest {
        options: flags.options(),
        pair,
        to: to.unwrap_or_default(),
        site: site.unwrap_or_default(),
        force,
        old_side_fenced,
    };
    let answer = remote.call(async |node| node.admin().switch(request.clone()).await).await?;
    outcome::print(&answer.outcome.unwrap_or_default(), out)
}
