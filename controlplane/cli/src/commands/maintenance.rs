//! `tandem maintenance`.

use tandem_proto::v1 as api;

use crate::flags::{ChangeFlags, non_empty};
use crate::output::Output;
use crate::render::outcome;
use crate::rpc::Remote;

#[derive(clap::Subcommand)]
pub(crate) enum Maintenance {
    /// Move publishers off a cluster or a broker. Consumers stay on a cluster, so that its queues drain
    Start {
        #[command(flatten)]
        target: MaintenanceTarget,
        /// Go ahead even if the pair would have no cluster left that is usable and ready
        #[arg(long)]
        force: bool,
    },
    /// Put a cluster or a broker back in use. Publishers return to a cluster once it has been healthy for
    /// the pair's failback_after
    End(MaintenanceTarget),
}

#[derive(clap::Args)]
pub(crate) struct MaintenanceTarget {
    /// The cluster's name
    cluster: String,
    /// Only this broker, instead of the whole cluster. Unless the fleet file names it, a broker's name is
    /// the HOST:PORT of its amqp URL
    #[arg(long, value_parser = non_empty())]
    broker: Option<String>,
    #[command(flatten)]
    flags: ChangeFlags,
}

pub(crate) async fn run(remote: &Remote, command: Maintenance, out: Output) -> anyhow::Result<()> {
    let (MaintenanceTarget { cluster, broker, flags }, on, force) = match command {
        Maintenance::Start { target, force } => (target, true, force),
        Maintenance::End(target) => (target, false, false),
    };
    let request = api::SetMaintenanceRequest {
        options: flags.options(),
        cluster,
        broker: broker.unwrap_or_default(),
        on,
        force,
    };
    let answer =
        remote.call(async |node| node.admin().set_maintenance(request.clone()).await).await?;
    outcome::print(&answer.outcome.unwrap_or_default(), out)
}
