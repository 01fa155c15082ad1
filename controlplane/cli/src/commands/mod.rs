//! The commands, with their arguments.

pub(crate) mod access;
pub(crate) mod app;
pub(crate) mod backup;
pub(crate) mod broker;
pub(crate) mod check;
pub(crate) mod detach;
pub(crate) mod drill;
pub(crate) mod fleet;
pub(crate) mod import;
pub(crate) mod init;
pub(crate) mod key;
pub(crate) mod limit;
pub(crate) mod moves;
pub(crate) mod node;
pub(crate) mod orders;
pub(crate) mod proxy;
pub(crate) mod reads;
mod relocate;
pub(crate) mod reset;
pub(crate) mod route;
pub(crate) mod serve;
pub(crate) mod token;

use tokio::signal::unix::{SignalKind, signal};

/// An empty name would stand for all, as from a variable that is not set.
fn name() -> clap::builder::NonEmptyStringValueParser {
    clap::builder::NonEmptyStringValueParser::new()
}

pub(crate) fn random_id() -> String {
    hex::encode(rand::random::<[u8; 16]>())
}

/// Resolves on SIGTERM or SIGINT. Both are caught from this call on.
fn termination() -> std::io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
