//! `tandem serve`.

use std::io::IsTerminal;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use tandem_server::config::{NodeConfig, default_http_address};
use tracing_subscriber::EnvFilter;

use crate::output::{Format, Output};

/// openraft logs each missed heartbeat as an error, and sled its every start.
const DEFAULT_FILTER: &str = "warn,tandem=info,openraft=off,sled=error";

#[derive(clap::Args)]
#[command(
    after_help = "Logs go to standard error: as JSON lines, or as text on a terminal. TANDEM_LOG sets the level.\n\
    SIGTERM hands leadership over and stops the node."
)]
pub(crate) struct Serve {
    /// The node's node.toml
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// Where to listen, in place of the file's `listen`. Others still use the file's `address`
    #[arg(long, value_name = "HOST:PORT", value_parser = listen)]
    listen: Option<String>,
    /// The data folder, in place of the file's `data_dir`
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
}

fn listen(address: &str) -> Result<String, String> {
    default_http_address(address).map(|_| address.to_owned())
}

pub(crate) async fn run(command: &Serve, out: Output) -> anyhow::Result<()> {
    let stop = super::termination()?;
    let data_dir = command.data_dir.as_ref().map(std::path::absolute).transpose()?;
    let config = NodeConfig::load(&command.config, command.listen.clone(), data_dir)?;
    start_logging(out)?;
    match tandem_server::serve(config, stop).await {
        // In place, so that it needs no supervisor and keeps its process id.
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

pub(super) fn start_logging(out: Output) -> anyhow::Result<()> {
    let level = std::env::var("TANDEM_LOG").unwrap_or_default();
    let filter = EnvFilter::builder().parse(format!("{DEFAULT_FILTER},{}", own_level(&level)))?;
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    if out.0 == Format::Table && std::io::stderr().is_terminal() {
        logs.init();
    } else {
        logs.json().flatten_event(true).init();
    }
    Ok(())
}

/// A bare level is Tandem's own: at `trace`, libraries print whole messages, secrets and all.
fn own_level(level: &str) -> String {
    if level.is_empty() || level.contains('=') {
        level.to_owned()
    } else {
        format!("tandem={level}")
    }
}
