//! The gRPC services.

mod access;
mod admin;
mod approval;
pub(crate) mod auth;
mod brokers;
pub(crate) mod callback;
pub(crate) mod change;
mod connection;
mod desk;
mod detach;
mod guard;
mod inspect;
mod keys;
mod life_cycle;
mod placement;
pub(crate) mod queries;
mod quota;
mod routing;
mod server;
mod usage;
mod watch;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use desk::Desk;
pub(crate) use server::serve;
use tandem_core::state::State;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;

use crate::node::Node;

/// The rows in one answer.
const ROWS: usize = 10_000;

/// Resolves when this node has applied the first entry.
async fn founded(node: &Node) {
    let mut changes = node.store.subscribe();
    while !node.store.state().is_founded() && changes.changed().await.is_ok() {}
}

/// Waits until `holds`, or for `limit`.
async fn until(node: &Node, limit: Duration, holds: impl Fn(&State) -> bool) {
    let mut changes = node.store.subscribe();
    let waiting = async { while !holds(&node.store.state()) && changes.changed().await.is_ok() {} };
    let _ = tokio::time::timeout(limit, waiting).await;
}

/// A bound on how many of something are under way at once.
pub(crate) struct Limit {
    what: &'static str,
    most: usize,
    room: Arc<Semaphore>,
}

impl Limit {
    pub(crate) fn new(what: &'static str, most: usize) -> Self {
        Self { what, most, room: Arc::new(Semaphore::new(most)) }
    }

    pub(crate) fn enter(&self) -> Result<OwnedSemaphorePermit, Status> {
        self.enter_many(1)
    }

    pub(crate) fn enter_many(&self, count: usize) -> Result<OwnedSemaphorePermit, Status> {
        let count = u32::try_from(count).unwrap_or(u32::MAX);
        Arc::clone(&self.room).try_acquire_many_owned(count).map_err(|_| {
            metrics::counter!("tandem_refused_total", "limit" => self.what).increment(1);
            Status::resource_exhausted(format!(
                "this node is at its limit of {} {}",
                self.most, self.what
            ))
        })
    }
}

fn refuse(refusal: tandem_core::command::Refusal) -> Status {
    tandem_wire::status(&refusal)
}

fn invalid(field: &str, message: impl Into<String>) -> Status {
    refuse(tandem_core::command::Refusal::invalid(field, message))
}

/// Checks a name that a caller gives, before it is looked up, logged or repeated in an error.
fn check_name(field: &str, name: &str) -> Result<(), Status> {
    tandem_core::names::check_name(name).map_err(|message| invalid(field, message))
}

/// The same for names that may be left out.
fn check_given_names<const N: usize>(names: [(&str, &String); N]) -> Result<(), Status> {
    names
        .into_iter()
        .filter(|(_, name)| !name.is_empty())
        .try_for_each(|(field, name)| check_name(field, name))
}

fn check_count(field: &str, count: usize, limit: usize) -> Result<(), Status> {
    if count <= limit {
        Ok(())
    } else {
        Err(invalid(field, format!("has {count} entries; the limit is {limit}")))
    }
}
