//! `tandem switch`, `tandem maintenance`, `tandem freeze` and `tandem unfreeze`.

use tandem_proto::v1 as api;

use crate::args::Terms;
use crate::output::Output;
use crate::remote::Remote;
use crate::show::outcome;

#[derive(clap::Args)]
#[command(
    after_help = "The chosen cluster takes the place of each site's own: if it fails, publishers leave it, and\n\
    return when it is stable. Consumers keep reading both clusters."
)]
pub(crate) struct Switch {
    /// The pair's name
    pair: String,
    /// The cluster to publish to
    #[arg(long, value_name = "CLUSTER", required_unless_present = "auto", value_parser = super::name())]
    to: Option<String>,
    /// End a switch or a failover: each site goes back to its own cluster, now if that is well
    #[arg(long, conflicts_with = "to")]
    auto: bool,
    /// Only this site's publishers
    #[arg(long, value_parser = super::name())]
    site: Option<String>,
    /// Switch even to a cluster that is not ready, or is known to be worse, and stay there
    #[arg(long)]
    force: bool,
    /// After a restore or recovery: record that no old node or edge can still publish, which lets a
    /// single-active pair go on
    #[arg(long)]
    old_side_fenced: bool,
    #[command(flatten)]
    terms: Terms,
}

pub(crate) async fn switch(remote: &Remote, command: Switch, out: Output) -> anyhow::Result<()> {
    let Switch { pair, to, site, force, old_side_fenced, terms, .. } = command;
    let request = api::SwitchRequest {
        options: terms.options(),
        pair,
        to: to.unwrap_or_default(),
        site: site.unwrap_or_default(),
        force,
        old_side_fenced,
    };
    let answer = remote.call(async |node| node.admin().switch(request.clone()).await).await?;
    outcome::print(&answer.outcome.unwrap_or_default(), out)
}

#[derive(clap::Subcommand)]
pub(crate) enum Maintenance {
    /// Send publishers elsewhere. Consumers stay on a cluster, so that it drains
    Start {
        #[command(flatten)]
        what: Maintained,
        /// Go ahead even if that leaves the pair with no cluster that is usable and ready
        #[arg(long)]
        force: bool,
    },
    /// Use it again. Publishers return to a cluster after its stable period
    End(Maintained),
}

#[derive(clap::Args)]
pub(crate) struct Maintained {
    /// The cluster's name
    cluster: String,
    /// Only this broker: its name, which by default is the HOST:PORT of its amqp URL
    #[arg(long, value_parser = super::name())]
    broker: Option<String>,
    #[command(flatten)]
    terms: Terms,
}

pub(crate) async fn maintenance(
    remote: &Remote,
    command: Maintenance,
    out: Output,
) -> anyhow::Result<()> {
    let (Maintained { cluster, broker, terms }, on, force) = match command {
        Maintenance::Start { what, force } => (what, true, force),
        Maintenance::End(what) => (what, false, false),
    };
    let request = api::SetMaintenanceRequest {
        options: terms.options(),
        cluster,
        broker: broker.unwrap_or_default(),
        on,
        force,
    };
    let answer =
        remote.call(async |node| node.admin().set_maintenance(request.clone()).await).await?;
    outcome::print(&answer.outcome.unwrap_or_default(), out)
}

#[derive(clap::Args)]
#[command(
    after_help = "While a pair is frozen, verdicts are still recorded, and a switch or maintenance still moves traffic."
)]
pub(crate) struct Freeze {
    /// One pair. Without it, every pair
    #[arg(value_parser = super::name())]
    pair: Option<String>,
    #[command(flatten)]
    terms: Terms,
}

pub(crate) async fn freeze(
    remote: &Remote,
    command: Freeze,
    on: bool,
    out: Output,
) -> anyhow::Result<()> {
    let request = api::SetFreezeRequest {
        options: command.terms.options(),
        pair: command.pair.unwrap_or_default(),
        on,
    };
    let answer = remote.call(async |node| node.admin().set_freeze(request.clone()).await).await?;
    outcome::print(&answer.outcome.unwrap_or_default(), out)
}
