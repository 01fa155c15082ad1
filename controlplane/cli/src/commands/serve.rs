//! `tandem serve`: runs one node.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use tandem_server::config::{NodeConfig, default_http_address};

use crate::output::Output;
use crate::process::{start_logging, termination};

#[derive(clap::Args)]
#[command(
    after_help = "Logs go to standard error, as text on a terminal and otherwise as JSON lines. Set \
        TANDEM_LOG to change the level, for example to debug.\n\n\
        On SIGTERM, the node hands leadership to another node, and stops."
)]
pub(crate) struct Serve {
    /// The node's node.toml, which `tandem init` or `tandem node add` wrote
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// The address to listen on, instead of `listen` in node.toml. Others still connect to the `address` in
    /// that file
    #[arg(long, value_name = "HOST:PORT", value_parser = listen)]
    listen: Option<String>,
    /// The folder for the node's data, instead of `data_dir` in node.toml
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
}

fn listen(address: &str) -> Result<String, String> {
    default_http_address(address).map(|_| address.to_owned())
}

pub(crate) async fn run(command: &Serve, out: Output) -> anyhow::Result<()> {
    let stop = termination()?;
    let data_dir = command.data_dir.as_ref().map(std::path::absolute).transpose()?;
    let config = NodeConfig::load(&command.config, command.listen.clone(), data_dir)?;
    start_logging(out)?;
    match tandem_server::serve(config, stop).await {
        // Restart with exec, so that the node needs no supervisor and keeps its process id.
        Err(error) if tandem_server::asks_for_restart(&error) => {
            Err(std::process::Command::new("/proc/self/exe")
                .arg0("tandem")
                .args(std::env::args_os().skip(1))
                .exec()
                .into())
        }
        result => result,
    }
}
