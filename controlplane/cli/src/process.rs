//! Signals and logging, for the commands that keep running.

use std::io::IsTerminal;

use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use crate::output::{Format, Output};

/// Quietens openraft, which logs each missed heartbeat as an error, and sled, which logs every start.
const DEFAULT_FILTER: &str = "warn,tandem=info,openraft=off,sled=error";

/// Catches SIGTERM and SIGINT from now on, and returns a future that resolves on the first of them.
pub(crate) fn termination() -> std::io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Sends logs to standard error, filtered by `TANDEM_LOG`.
pub(crate) fn start_logging(out: Output) -> anyhow::Result<()> {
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

/// Applies a bare level to Tandem's crates only. At `trace`, libraries would print whole messages, including
/// secrets.
fn own_level(level: &str) -> String {
    if level.is_empty() || level.contains('=') {
        level.to_owned()
    } else {
        format!("tandem={level}")
    }
}
