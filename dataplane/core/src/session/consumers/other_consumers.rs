//! Watches for other consumers of a quorum queue that has a single active consumer.
//!
//! The session's consumer takes turns between the clusters, and while it is unsubscribed from one, a direct
//! client could become active there. So it polls the queue's consumer count. It does not leave a cluster
//! where another consumer is waiting, and it becomes a standby if another may be active.

use std::time::Duration;

use super::balance::{ReadTarget, readable};
use super::consumer::{Consumer, SubscriptionState};
use super::single_active::{CHECK_INTERVAL, Lock};
use crate::session::context::Context;

/// How long a quorum queue's consumer count may lag behind a change.
const COUNT_LAG: Duration = Duration::from_millis(200);

/// What is known of the queue's other consumers on one cluster.
#[derive(Debug, Default)]
pub(super) struct OtherConsumers {
    /// Counts requested before this time are ignored.
    next_count: Duration,
    /// How many counts in a row have shown another consumer. One is not proof, since a count may lag.
    times_seen: u8,
    /// Whether the present subscription has been the only consumer there, and so is ahead of any that came
    /// later.
    is_ahead: bool,
}

impl OtherConsumers {
    /// Records that the number of this consumer's own subscriptions in the cluster's count has changed.
    pub(super) fn handle_change(&mut self, now: Duration) {
        self.next_count = now + COUNT_LAG;
    }

    /// Records that a subscription on this cluster has begun or ended.
    pub(super) fn handle_subscription_change(&mut self, now: Duration) {
        self.handle_change(now);
        self.is_ahead = false;
    }
}

impl Consumer {
    /// Returns how many of the consumers that the cluster counts are this consumer's own subscriptions.
    pub(super) fn own_consumers(&self, cluster: &str) -> u32 {
        let all = self.on(cluster).chain(self.ended.values().filter(|it| it.cluster == cluster));
        all.filter(|it| {
            it.state == SubscriptionState::Active || self.is_quorum() && it.unsettled > 0
        })
        .count() as u32
    }

    /// Whether another consumer could become active if this one cancelled a subscription.
    pub(super) fn would_lose_active_role(&self) -> bool {
        self.keeps_lock()
            && (!matches!(self.lock, Lock::Held(_))
                || self.cluster_queues.values().any(|it| it.others.times_seen > 0))
    }

    /// Whether counts made at or after `since` show no other consumer, so that this one can leave a
    /// cluster. Requests the counts that are missing.
    pub(super) fn is_alone_since(&mut self, cx: &mut Context, since: Duration) -> bool {
        if !self.keeps_lock() {
            return true;
        }
        let active = self.subscriptions.values().filter(|it| it.state == SubscriptionState::Active);
        let mut is_alone = true;
        for upstream in Vec::from_iter(active.map(|it| it.channel.upstream)) {
            let own = self.own_consumers(&cx.upstreams[upstream].cluster);
            is_alone &= cx.upstreams.is_stalled(upstream)
                || self.count_since(cx, upstream, since).is_some_and(|it| it.consumers <= own);
        }
        is_alone
    }

    /// Checks for other consumers, and returns whether one of them may be active.
    pub(super) fn may_other_be_active(&mut self, cx: &mut Context, targets: &[ReadTarget]) -> bool {
        let mut may_other_be_active = false;
        for target in targets.iter().filter(|it| !it.is_wanted || it.upstream.is_none()) {
            self.cluster_queue(&target.cluster).others.times_seen = 0;
        }
        for (cluster, upstream) in readable(targets) {
            if self.on(cluster).any(|it| it.state != SubscriptionState::Active) {
                continue;
            }
            let since = self.cluster_queue(cluster).others.next_count;
            let Some(count) = self.count_since(cx, upstream, since) else { continue };
            let is_alone = count.consumers <= self.own_consumers(cluster);
            let is_subscribed = self.on(cluster).next().is_some();
            let others = &mut self.cluster_queue(cluster).others;
            others.next_count = cx.now + if is_alone { CHECK_INTERVAL } else { COUNT_LAG };
            others.times_seen = if is_alone { 0 } else { others.times_seen.saturating_add(1) };
            others.is_ahead |= is_alone && is_subscribed;
            // From RabbitMQ 4.0 the consumer with the highest priority is active, and an edge's priority is
            // low.
            let stays_first = others.is_ahead && !cx.upstreams[upstream].is_at_least((4, 0));
            may_other_be_active |= others.times_seen > 1 && !stays_first;
        }
        may_other_be_active
    }

    pub(super) fn forget_other_consumers(&mut self) {
        self.cluster_queues
            .values_mut()
            .for_each(|cluster_queue| cluster_queue.others.times_seen = 0);
    }
}
