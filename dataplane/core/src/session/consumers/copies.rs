//! Exchange federation gives each cluster a copy of what is published to an exchange, but not of what
//! goes through the default exchange. Consumers read the far cluster for the latter alone.

use std::collections::BTreeSet;

use amq_protocol::protocol::basic;

use crate::session::context::Context;
use crate::session::declarations::DeclarationLog;

/// The prefetch on the far cluster of a consumer that has none, since what comes may have to go back.
pub(super) const TRIAL_PREFETCH: u16 = 100;

/// The queues that are remembered to be bound. Any other is found out by its first copy.
const BOUND_QUEUES: usize = 10_000;

/// What becomes of a delivery.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Delivered,
    /// A copy that no other consumer can have, and that would pile up.
    Dropped,
    /// A copy for the other site's consumers.
    GivenBack,
}

pub(super) fn fate(
    cx: &Context,
    log: &DeclarationLog,
    cluster: &str,
    queue: &str,
    deliver: &basic::Deliver,
) -> Fate {
    if deliver.exchange.is_empty() || !cx.is_far(cluster) {
        Fate::Delivered
    } else if log.is_exclusive(queue) {
        Fate::Dropped
    } else {
        Fate::GivenBack
    }
}

/// The queues that are known to be fed by an exchange.
#[derive(Debug, Default)]
pub(super) struct BoundQueues(BTreeSet<String>);

impl BoundQueues {
    pub(super) fn insert(&mut self, cx: &Context, queue: &str) {
        if cx.routes.clusters.iter().any(|cluster| cluster.has_copies) {
            if self.0.len() == BOUND_QUEUES {
                self.0.pop_first();
            }
            self.0.insert(queue.to_owned());
        }
    }

    /// Whether the far cluster may hold messages of `queue` that the near one lacks. A topic is fed
    /// through its exchange alone.
    pub(super) fn may_lack_copies(&self, cx: &Context, log: &DeclarationLog, queue: &str) -> bool {
        cx.routes.access.is_none() && (!self.0.contains(queue) || log.is_exclusive(queue))
    }
}
