//! Limits on what callers may have under way at once.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;

/// A limit on how many of something may be under way at once. Past the limit a caller is refused, not queued.
pub(crate) struct Limit {
    /// What is counted, for the error message and the metric's label.
    what: &'static str,
    most: usize,
    room: Arc<Semaphore>,
}

impl Limit {
    pub(crate) fn new(what: &'static str, most: usize) -> Self {
        Self { what, most, room: Arc::new(Semaphore::new(most)) }
    }

    /// Takes one unit until the permit is dropped, or fails with `RESOURCE_EXHAUSTED`.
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
