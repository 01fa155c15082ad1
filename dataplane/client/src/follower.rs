//! Tracks which directions and resets an edge's connections have applied, for its reports.

use std::sync::Arc;

use parking_lot::Mutex;
use tandem_proto::v1::Directions;
use tokio::sync::watch;

use crate::report::ReportRequests;

/// How far one follower has got.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Progress {
    /// The epoch and revision of the directions that it uses.
    pub(crate) version: (u64, u64),
    pub(crate) reset: u64,
}

/// One user of a route's directions, such as a connection. An edge reports the progress of its slowest
/// follower.
#[derive(Clone, Debug)]
pub struct Follower {
    pub(crate) progress: Arc<Mutex<Progress>>,
    pub(crate) resets: watch::Receiver<u64>,
    pub(crate) reports: Arc<ReportRequests>,
}

impl Follower {
    /// Records that the follower has started to use these directions.
    pub fn applied(&self, directions: &Directions) {
        let version = (directions.epoch, directions.revision);
        let before = std::mem::replace(&mut self.progress.lock().version, version);
        // A new connection's first directions do not call for an early report.
        if before != version && before != (0, 0) {
            self.reports.soon.notify_one();
        }
    }

    /// Waits until an operator runs `tandem reset` for these connections, and returns the reset's revision.
    pub async fn reset_ordered(&mut self) -> u64 {
        if self.resets.changed().await.is_err() {
            return std::future::pending().await;
        }
        *self.resets.borrow_and_update()
    }

    /// Records that the reset returned by [`Self::reset_ordered`] has been carried out.
    pub fn reset_done(&self, order: u64) {
        self.progress.lock().reset = order;
        self.reports.now.notify_one();
    }
}
