//! A single active consumer that takes turns leaves clusters, where a direct client can then become
//! active. So it watches the count of consumers. It leaves no cluster where another waits, and it stands
//! by if another is active.

use std::time::Duration;

use super::balance::{Reach, readable};
use super::consumer::{Consumer, State};
use super::single_active::{LOOK_INTERVAL, Lock};
use crate::session::context::Context;

/// How long a quorum queue's count may take to follow a change.
const LAG: Duration = Duration::from_millis(200);

/// What is known of the queue's other consumers on one cluster.
#[derive(Debug, Default)]
pub(super) struct Rivals {
    /// Only counts from then on tell it anything.
    next_look: Duration,
    /// How many counts in a row have shown one. The first may have lagged.
    sightings: u8,
    /// Whether it has been alone there with its present subscription, and so comes first.
    is_ahead: bool,
}

impl Rivals {
    /// The number of its own consumers there has changed.
    pub(super) fn handle_change(&mut self, now: Duration) {
        self.next_look = now + LAG;
    }

    /// A subscription there has begun or ended.
    pub(super) fn handle_new_place(&mut self, now: Duration) {
        self.handle_change(now);
        self.is_ahead = false;
    }
}

impl Consumer {
    /// How many of the consumers that the cluster counts are its own.
    pub(super) fn own_consumers(&self, cluster: &str) -> u32 {
        let all = self.on(cluster).chain(self.ended.values().filter(|it| it.cluster == cluster));
        all.filter(|it| it.state == State::Active || self.is_quorum() && it.unsettled > 0).count()
            as u32
    }

    /// Whether another consumer could become active if it ended a subscription.
    pub(super) fn would_lose_seat(&self) -> bool {
        self.keeps_lock()
            && (!matches!(self.lock, Lock::Held(_))
                || self.replicas.values().any(|it| it.rivals.sightings > 0))
    }

    /// Whether it can leave a cluster, by counts from that time on. It asks for those that it lacks.
    pub(super) fn is_alone_since(&mut self, cx: &mut Context, since: Duration) -> bool {
        if !self.keeps_lock() {
            return true;
        }
        let active = self.subscriptions.values().filter(|it| it.state == State::Active);
        let mut is_alone = true;
        for upstream in Vec::from_iter(active.map(|it| it.channel.upstream)) {
            let own = self.own_consumers(&cx.upstreams[upstream].cluster);
            is_alone &= cx.upstreams.is_stalled(upstream)
                || self.count_since(cx, upstream, since).is_some_and(|it| it.consumers <= own);
        }
        is_alone
    }

    /// Looks for other consumers, and gives whether one of them may be active.
    pub(super) fn is_overtaken(&mut self, cx: &mut Context, reaches: &[Reach]) -> bool {
        let mut is_overtaken = false;
        for reach in reaches.iter().filter(|it| !it.is_wanted || it.upstream.is_none()) {
            self.replica(&reach.cluster).rivals.sightings = 0;
        }
        for (cluster, upstream) in readable(reaches) {
            if self.on(cluster).any(|it| it.state != State::Active) {
                continue;
            }
            let since = self.replica(cluster).rivals.next_look;
            let Some(count) = self.count_since(cx, upstream, since) else { continue };
            let is_alone = count.consumers <= self.own_consumers(cluster);
            let is_subscribed = self.on(cluster).next().is_some();
            let rivals = &mut self.replica(cluster).rivals;
            rivals.next_look = cx.now + if is_alone { LOOK_INTERVAL } else { LAG };
            rivals.sightings = if is_alone { 0 } else { rivals.sightings.saturating_add(1) };
            rivals.is_ahead |= is_alone && is_subscribed;
            // From 4.0 the consumer with the higher priority is active, and an edge's is low.
            let stays_first = rivals.is_ahead && !cx.upstreams[upstream].is_at_least((4, 0));
            is_overtaken |= rivals.sightings > 1 && !stays_first;
        }
        is_overtaken
    }

    pub(super) fn forget_rivals(&mut self) {
        self.replicas.values_mut().for_each(|replica| replica.rivals.sightings = 0);
    }
}
