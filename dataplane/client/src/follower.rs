//! Tells the control plane what an edge's connections have really applied.

use std::sync::Arc;

use parking_lot::Mutex;
use tandem_proto::v1::Directions;
use tokio::sync::{Notify, watch};

/// What one follower has done.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Done {
    /// An epoch and a revision.
    pub(crate) version: (u64, u64),
    pub(crate) reset: u64,
}

/// One user of a route's directions, such as a connection. An edge reports the least that any of
/// its followers has done.
#[derive(Clone, Debug)]
pub struct Follower {
    pub(crate) done: Arc<Mutex<Done>>,
    pub(crate) resets: watch::Receiver<u64>,
    pub(crate) news: Arc<Notify>,
}

impl Follower {
    /// It acts on these directions now.
    pub fn applied(&self, directions: &Directions) {
        let version = (directions.epoch, directions.revision);
        let before = std::mem::replace(&mut self.done.lock().version, version);
        // A new connection is no news.
        if before != version && before != (0, 0) {
            self.news.notify_one();
        }
    }

    /// Resolves when an operator orders its connections to be rebuilt, and gives that order.
    pub async fn reset_ordered(&mut self) -> u64 {
        if self.resets.changed().await.is_err() {
            return std::future::pending().await;
        }
        *self.resets.borrow_and_update()
    }

    /// It has carried that order out.
    pub fn reset_done(&self, order: u64) {
        self.done.lock().reset = order;
        self.news.notify_one();
    }
}
