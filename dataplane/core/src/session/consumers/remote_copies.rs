//! Consuming from the other site's cluster under exchange federation.
//!
//! Each cluster gets its own copy of what is published to an exchange, so a consumer must not read both.
//! But messages sent through the default exchange are not copied, and may be only on the **remote**
//! cluster. So a consumer subscribes there too, and takes those messages alone.

use std::collections::BTreeSet;

use amq_protocol::protocol::basic;

use crate::session::context::Context;
use crate::session::declarations::DeclarationLog;

/// The largest prefetch on the remote cluster, since its deliveries may have to be requeued.
pub(super) const REMOTE_PREFETCH: u16 = 100;

/// How many queues are remembered as bound. Any other bound queue is recognised when its first copy
/// arrives.
const MAX_BOUND_QUEUES: usize = 10_000;

/// What to do with a delivery.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DeliveryAction {
    Deliver,
    /// A copy in an exclusive queue. No other consumer can take it, so it would pile up.
    Discard,
    /// A copy that belongs to the other site's consumers.
    Requeue,
}

pub(super) fn choose_action(
    cx: &Context,
    log: &DeclarationLog,
    cluster: &str,
    queue: &str,
    deliver: &basic::Deliver,
) -> DeliveryAction {
    if deliver.exchange.is_empty() || !cx.is_remote(cluster) {
        DeliveryAction::Deliver
    } else if log.is_exclusive(queue) {
        DeliveryAction::Discard
    } else {
        DeliveryAction::Requeue
    }
}

/// The queues that are known to be bound to an exchange.
#[derive(Debug, Default)]
pub(super) struct BoundQueues(BTreeSet<String>);

impl BoundQueues {
    pub(super) fn insert(&mut self, cx: &Context, queue: &str) {
        if cx.routes.clusters.iter().any(|cluster| cluster.has_copies) {
            if self.0.len() == MAX_BOUND_QUEUES {
                self.0.pop_first();
            }
            self.0.insert(queue.to_owned());
        }
    }

    /// Whether the remote cluster may hold messages of `queue` that the preferred cluster lacks. A topic's
    /// queue never does, because it is fed only through its exchange.
    pub(super) fn may_lack_copies(&self, cx: &Context, log: &DeclarationLog, queue: &str) -> bool {
        cx.routes.access.is_none() && (!self.0.contains(queue) || log.is_exclusive(queue))
    }
}
