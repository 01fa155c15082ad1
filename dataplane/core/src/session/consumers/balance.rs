//! Chooses which clusters a consumer subscribes to, and with what prefetch.
//!
//! Subscribing everywhere with the full prefetch would fetch more than the client has room for. The excess
//! would be held here while the broker's consumer timeout runs, and requeueing it would count towards a
//! delivery limit.
//!
//! So a consumer subscribes to every cluster only while it is waiting for messages. While it is busy it
//! reads one cluster, and the clusters that have messages take turns. A new subscription's prefetch is no
//! more than the client's **room**: the number of further deliveries that it could be given at once.
//!
//! Some consumers cannot unsubscribe freely, and stay on every cluster: see [`Consumer::is_fixed`].

use std::time::Duration;

use super::Consumers;
use super::channel_pool::ChannelUser;
use super::consumer::{Consumer, SubscriptionState};
use super::inbox::Inbox;
use super::renewal::HOLD_LIMIT;
use super::single_active::SingleActiveState;
use crate::session::context::Context;
use crate::session::declarations::DeclarationLog;
use crate::session::{Role, UpstreamId};

/// How long the client must have room before another cluster is read. An ack makes room only for a moment,
/// until the same broker's next delivery.
const ROOM_WAIT: Duration = Duration::from_millis(10);
/// After this long with room, a cluster is read even if the others report that they have messages.
const LONG_ROOM_WAIT: Duration = Duration::from_millis(500);
/// The pause before a queue that was not empty is counted again.
const RECOUNT_PAUSE: Duration = Duration::from_millis(50);
/// A client that stays at its prefetch limit for this long counts as slow.
const SLOW_AFTER: Duration = Duration::from_millis(100);
/// How long a cluster with messages waits for its turn.
const TURN_WAIT: Duration = Duration::from_secs(1);
/// The same wait for a consumer that cannot unsubscribe, as when its queue's kind is unknown. It then reads
/// both clusters.
const UNKNOWN_TURN_WAIT: Duration = Duration::from_secs(30);
/// The most subscriptions that one consumer has on one cluster.
const MAX_SUBSCRIPTIONS: usize = 8;

/// How the client has been using a consumer's prefetch.
#[derive(Debug, Default)]
pub(super) struct PrefetchUsage {
    /// Since when the client has had room, or has had none. Exactly one is set once the consumer has
    /// started.
    room_since: Option<Duration>,
    full_since: Option<Duration>,
    /// Whether the client's last stay at its prefetch limit was brief.
    is_fast: bool,
    last_settled: Duration,
    has_settled: bool,
    /// The cluster whose turn is next: it gets the next room that the client makes.
    turn: Option<String>,
}

impl PrefetchUsage {
    /// Restarts the time with room. Room from before a subscription began does not show that its cluster is
    /// empty.
    pub(super) fn handle_subscribed(&mut self, now: Duration) {
        self.room_since = self.room_since.and(Some(now));
    }
}

/// One cluster that has the consumer's queue, and whether it can be read now.
pub(super) struct ReadTarget {
    pub(super) cluster: String,
    /// Whether the consumer should read this cluster.
    pub(super) is_wanted: bool,
    /// The consuming upstream, if it works and the cluster has the client's declarations.
    pub(super) upstream: Option<UpstreamId>,
    /// Whether the upstream is not ready yet, but is worth waiting for.
    pub(super) is_coming: bool,
}

/// Returns the wanted clusters that can be read, each with its upstream.
pub(super) fn readable(targets: &[ReadTarget]) -> impl Iterator<Item = (&str, UpstreamId)> {
    let wanted = targets.iter().filter(|target| target.is_wanted);
    wanted.filter_map(|target| Some((target.cluster.as_str(), target.upstream?)))
}

impl Consumer {
    /// Whether a subscription can be cancelled without harm. For example, cancelling the last one deletes
    /// an auto-delete queue.
    fn can_unsubscribe(&self) -> bool {
        self.info.is_some() && !self.is_pinned() && !self.would_lose_active_role()
    }

    /// Whether the consumer reads every cluster all the time: it has no prefetch limit, reads a stream, or
    /// is pinned.
    fn is_fixed(&self, inbox: &Inbox) -> bool {
        self.free_slots(inbox) == usize::MAX || self.is_stream() || self.is_pinned()
    }

    /// Whether the consumer must stay subscribed on every cluster, to keep its queue alive or to keep other
    /// consumers out. A quorum queue ignores `exclusive`.
    fn is_pinned(&self) -> bool {
        self.is_temporary()
            || self.consume.exclusive && !self.is_quorum()
            || self.is_single_active() && !self.keeps_lock()
    }

    pub(super) fn starts_everywhere(&self, inbox: &Inbox) -> bool {
        self.is_pinned()
            || self.is_fixed(inbox) && !self.cluster_queues.values().any(|it| it.is_out_of_turn)
    }

    fn takes_turns(&self, inbox: &Inbox) -> bool {
        self.can_unsubscribe() && !self.is_fixed(inbox)
    }

    /// Whether the channel's other consumers use up its whole prefetch. This consumer then has nothing to
    /// settle that would make room for a turn.
    fn is_crowded_out(&self, inbox: &Inbox) -> bool {
        self.unsettled == 0 && self.held.in_turn().is_empty() && self.room(inbox) == 0
    }

    fn credit(&self, cluster: &str) -> usize {
        self.on(cluster).map(|it| it.credit()).fold(0, usize::saturating_add)
    }

    fn is_reading(&self, cluster: &str) -> bool {
        self.on(cluster).any(|subscription| subscription.state != SubscriptionState::Cancelling)
    }

    pub(super) fn note_room(&mut self, inbox: &Inbox, now: Duration) {
        if self.room(inbox) == 0 {
            self.usage.room_since = None;
            self.usage.full_since.get_or_insert(now);
        } else if self.usage.room_since.is_none() {
            self.usage.is_fast =
                self.usage.full_since.take().is_some_and(|since| now < since + SLOW_AFTER);
            (self.usage.room_since, self.needs_poll) = (Some(now), true);
        }
    }

    /// Cancels the other clusters' subscriptions if one cluster is due its turn. Call this before sending a
    /// settlement, or its broker would refill the room at once.
    pub(super) fn yield_turn(&mut self, cx: &mut Context, inbox: &Inbox) {
        self.usage.last_settled = cx.now;
        // Not on the first settlement: a worker that takes one job and exits would fetch the other
        // cluster's first message for nothing.
        let is_staying = std::mem::replace(&mut self.usage.has_settled, true);
        if !self.takes_turns(inbox) {
            return;
        }
        let held = self.held.in_turn().front();
        let since = held.map_or(Duration::ZERO, |held| held.at);
        let next = held.and_then(|held| cx.upstreams.get(held.source.0.upstream));
        let next = next.map(|upstream| upstream.cluster.clone());
        if let Some(next) = next.or(self.usage.turn.clone().filter(|_| is_staying))
            && self.is_alone_since(cx, since)
        {
            self.cancel_where(cx, |subscription| subscription.cluster != next);
        }
    }

    /// Keeps messages in order after a single-active pair has switched: deliveries from the open cluster
    /// wait until the queue on the closed cluster is empty.
    pub(super) fn follow_order(
        &mut self,
        cx: &mut Context,
        targets: &[ReadTarget],
        has_room: bool,
    ) {
        for target in targets {
            let closed =
                cx.routes.cluster(&target.cluster).and_then(|it| cx.routes.closed_peer(it));
            let closed =
                closed.and_then(|it| targets.iter().find(|target| target.cluster == it.name));
            // A stream never becomes empty, and a standby consumer reads nothing.
            let is_ordered = !self.is_stream()
                && matches!(
                    self.single_active,
                    SingleActiveState::Unneeded | SingleActiveState::Active
                );
            let (closed, cluster_queue) =
                (closed.filter(|_| is_ordered), self.cluster_queue(&target.cluster));
            cluster_queue.is_out_of_turn |= closed.is_some() && cluster_queue.open_since.is_none();
            cluster_queue.open_since = closed.map(|_| cluster_queue.open_since.unwrap_or(cx.now));
            let (since, was_out_of_turn) =
                (cluster_queue.open_since.unwrap_or_default(), cluster_queue.is_out_of_turn);
            let is_read = match closed.filter(|closed| closed.is_wanted && was_out_of_turn) {
                Some(ReadTarget { upstream: Some(upstream), .. }) => {
                    let is_empty =
                        has_room.then(|| self.is_empty_since(cx, *upstream, since)).flatten();
                    if is_empty == Some(false) && self.can_unsubscribe() {
                        self.cancel_where(cx, |it| it.cluster == target.cluster);
                    }
                    is_empty == Some(true)
                }
                Some(closed) => !closed.is_coming,
                None => true,
            };
            self.needs_poll |= !is_read && has_room;
            if was_out_of_turn && is_read {
                self.cluster_queue(&target.cluster).is_out_of_turn = false;
                self.held.release_out_of_turn();
            }
        }
    }

    /// Whether the queue was empty in a count made at or after `since`. `None` until a count has arrived. A
    /// count that found messages is repeated.
    fn is_empty_since(
        &mut self,
        cx: &mut Context,
        upstream: UpstreamId,
        since: Duration,
    ) -> Option<bool> {
        let count = self.count_since(cx, upstream, since)?;
        if count.ready > 0 {
            self.count_since(cx, upstream, count.at + RECOUNT_PAUSE);
        }
        Some(count.ready == 0)
    }

    /// Whether the other clusters, whose subscriptions could fill the client's room, have no messages to
    /// send.
    fn are_others_empty(
        &mut self,
        cx: &mut Context,
        targets: &[ReadTarget],
        cluster: &str,
    ) -> bool {
        let Some(since) = self.usage.room_since else { return false };
        let has_turn = self.usage.turn.as_deref() == Some(cluster);
        // A slow client may be about to close.
        let mut are_empty = !has_turn || self.usage.is_fast || cx.has_passed(since, SLOW_AFTER / 2);
        for (other, upstream) in readable(targets).filter(|(other, _)| *other != cluster) {
            if self.credit(other) > 0 && !cx.has_passed(since, LONG_ROOM_WAIT) {
                are_empty &= self.is_empty_since(cx, upstream, since + ROOM_WAIT) == Some(true);
            }
        }
        are_empty
    }

    /// Returns the prefetch for a new subscription on `cluster`, or `None` if it should not get one now.
    fn next_prefetch(
        &mut self,
        cx: &mut Context,
        inbox: &Inbox,
        targets: &[ReadTarget],
        (cluster, upstream): (&str, UpstreamId),
    ) -> Option<u16> {
        let (room, is_unread) = (self.room(inbox), !self.is_reading(cluster));
        // Deliveries still in flight on the old upstream come first, however slowly the client reads.
        if self.on(cluster).any(|it| cx.upstreams.is_retiring_by_plan(it.channel.upstream)) {
            return None;
        }
        if self.is_fixed(inbox) {
            // An earlier subscription must first have sent all its deliveries, and released an exclusive
            // queue.
            let is_clear = self.on(cluster).all(|it| cx.upstreams.is_stalled(it.channel.upstream));
            return (is_unread && is_clear).then_some(self.prefetch);
        }
        let has_waited = self.has_waited(cx, cluster, upstream);
        // A folded prefetch must follow the client's, which Celery raises for each task that it holds.
        let is_folded = self.prefetch == 0 && self.is_folded(cx, upstream);
        let prefetch = if is_folded { inbox.shared_prefetch } else { self.prefetch };
        let can_grow = self.takes_turns(inbox) && prefetch > 0 && self.credit(cluster) == 0;
        if has_waited && (!self.takes_turns(inbox) || self.is_crowded_out(inbox)) {
            return Some(self.prefetch);
        }
        if room == 0 || !(is_unread || can_grow) {
            return None;
        }
        self.needs_poll = true;
        let active = || self.on(cluster).filter(|it| it.state != SubscriptionState::Cancelling);
        let taken: usize = active().map(|it| usize::from(it.prefetch)).sum();
        let has_paused = |since: Duration| cx.has_passed(since, SLOW_AFTER * 2);
        let (is_due, most) = if self.keeps_lock() {
            // With a single active consumer only one subscription gets messages, so a larger one must
            // replace it. A client that is still settling will soon have room for the full prefetch.
            let wanted = if is_unread { self.prefetch.into() } else { taken + 1 };
            let last = self.usage.room_since.unwrap_or(cx.now).max(self.usage.last_settled);
            let is_due = room >= wanted || has_paused(last);
            (is_due, if is_due { 1 } else { MAX_SUBSCRIPTIONS })
        } else {
            // Grow by doubling, so that a slow client does not get a subscription for each message.
            (room >= taken || self.usage.room_since.is_some_and(has_paused), MAX_SUBSCRIPTIONS)
        };
        let least = active().nth(most - 1).and(active().min_by_key(|it| it.prefetch));
        if let Some(tag) = least.map(|least| least.tag.clone()) {
            self.cancel_where(cx, |it| it.tag == tag && it.cluster == cluster);
        }
        let is_starting = |it: &super::consumer::Subscription| {
            it.state != SubscriptionState::Active && !cx.upstreams.is_stalled(it.channel.upstream)
        };
        let has_turn = self.usage.turn.as_deref().is_none_or(|turn| turn == cluster);
        let is_next = is_due && has_turn && !self.subscriptions.values().any(is_starting);
        (is_next && self.are_others_empty(cx, targets, cluster)).then(|| {
            match self.takes_turns(inbox) {
                true => prefetch.min(u16::try_from(room).unwrap_or(u16::MAX)),
                false => self.prefetch,
            }
        })
    }

    /// Whether `cluster` has messages and has gone unread for a whole turn. If so it gets the next turn,
    /// unless another cluster already has that.
    fn has_waited(&mut self, cx: &mut Context, cluster: &str, upstream: UpstreamId) -> bool {
        if self.is_reading(cluster) {
            return false;
        }
        let turn = if self.can_unsubscribe() { TURN_WAIT } else { UNKNOWN_TURN_WAIT };
        let since = *self.cluster_queue(cluster).unread_since.get_or_insert(cx.now);
        let Some(count) = self.count_since(cx, upstream, since + turn) else { return false };
        match count.ready {
            0 => self.cluster_queue(cluster).unread_since = Some(cx.now),
            _ => _ = self.usage.turn.get_or_insert_with(|| cluster.to_owned()),
        }
        count.ready > 0
    }

    /// Once the consumer is idle, cancels its small subscriptions so that a full-sized one can replace
    /// them.
    fn merge_subscriptions(&mut self, cx: &mut Context, inbox: &Inbox) {
        let is_idle = self.unsettled == 0
            && self.usage.room_since.is_some_and(|since| cx.has_passed(since, TURN_WAIT));
        if is_idle && self.takes_turns(inbox) && inbox.shared_prefetch == 0 {
            let whole = self.prefetch.min(super::remote_copies::REMOTE_PREFETCH);
            self.cancel_where(cx, |subscription| subscription.prefetch < whole);
        }
    }
}

impl Consumers {
    pub(super) fn read_targets(
        &self,
        cx: &Context,
        log: &DeclarationLog,
        id: u64,
    ) -> Vec<ReadTarget> {
        let queue = self.all[&id].consume.queue.as_str();
        let clusters = cx.routes.clusters.iter().filter(|it| cx.routes.has_queue(it, queue));
        let targets = clusters.map(|cluster| {
            let upstream = cx.upstreams.active(&cluster.name, Role::Consuming);
            let upstream = upstream.filter(|id| !cx.upstreams.is_stalled(*id));
            let is_ready = upstream.is_some_and(|id| cx.upstreams[id].is_open())
                && log.is_applied(cx, &cluster.name);
            ReadTarget {
                cluster: cluster.name.clone(),
                is_wanted: cx.reads(cluster) && !cx.is_held(cluster, queue)
                    || cx.is_remote(&cluster.name) && self.bound.may_lack_copies(cx, log, queue),
                upstream: upstream.filter(|_| is_ready),
                is_coming: upstream.is_some() && !is_ready,
            }
        });
        targets.collect()
    }

    /// Brings a running consumer's subscriptions in line with the routes and with the client's room.
    pub(super) fn balance(&mut self, cx: &mut Context, log: &DeclarationLog, id: u64) {
        let (targets, is_locked_here) =
            (self.read_targets(cx, log, id), self.is_locked_by_another(id));
        let consumer = self.all.get_mut(&id).expect("the consumer exists");
        let inbox = &self.inboxes[&consumer.channel];
        consumer.needs_poll = false;
        for target in targets.iter().filter(|target| !target.is_wanted) {
            consumer.cluster_queue(&target.cluster).unread_since = None;
            if consumer.can_unsubscribe() && !consumer.is_stream() || cx.is_remote(&target.cluster)
            {
                consumer.cancel_where(cx, |it| it.cluster == target.cluster);
            }
        }
        consumer.advance_single_active(cx, &targets, is_locked_here);
        consumer.follow_order(cx, &targets, consumer.room(inbox) > 0);
        consumer.merge_subscriptions(cx, inbox);
        if !consumer.is_stream() && !consumer.is_temporary() {
            let has_paused = cx.has_passed(consumer.usage.last_settled, HOLD_LIMIT);
            consumer.requeue_stranded(
                cx,
                &mut self.pool,
                has_paused && consumer.takes_turns(inbox),
            );
        }
        consumer.advance_renewals(cx, &mut self.pool, inbox, &targets);
        self.deliver_held(cx, id);
        self.narrow_to_one_cluster(cx, id);
        self.add_subscriptions(cx, &targets, id);
    }

    fn add_subscriptions(&mut self, cx: &mut Context, targets: &[ReadTarget], id: u64) {
        let consumer = self.all.get_mut(&id).expect("the consumer exists");
        let inbox = &self.inboxes[&consumer.channel];
        let mut open: Vec<(&str, UpstreamId)> = readable(targets).collect();
        open.retain(|(cluster, upstream)| {
            let is_allowed = consumer.may_subscribe(cx, targets, *upstream);
            let (is_pinned, cluster_queue) =
                (consumer.is_pinned(), consumer.cluster_queue(cluster));
            is_allowed
                && !cluster_queue.backoff.is_waiting(cx.now)
                && cluster_queue.cancellation.is_none()
                && (is_pinned || !cluster_queue.is_out_of_turn)
        });
        let turn =
            consumer.usage.turn.take().filter(|turn| open.iter().any(|(own, _)| own == turn));
        open.sort_by_key(|(cluster, _)| turn.as_deref() != Some(cluster));
        consumer.usage.turn = turn;
        for (cluster, upstream) in open {
            let Some(prefetch) = consumer.next_prefetch(cx, inbox, targets, (cluster, upstream))
            else {
                continue;
            };
            // A refused consume would close a shared channel, and requeue the other consumers' deliveries.
            // So check first that the queue is there.
            let (user, has_limit) = (ChannelUser::Consumer(id), inbox.shared_prefetch > 0);
            if self.pool.to_share(cx, upstream, consumer.channel, &user, has_limit).is_some() {
                let count = consumer.count_since(cx, upstream, cx.now.saturating_sub(TURN_WAIT));
                if count.is_none_or(|count| count.is_unavailable) {
                    consumer.usage.turn.take_if(|turn| turn == cluster && count.is_some());
                    continue;
                }
            }
            consumer.usage.turn.take_if(|turn| turn == cluster);
            consumer.subscribe(cx, &mut self.pool, inbox, upstream, prefetch);
        }
    }

    /// Cancels a busy consumer's subscriptions, except on the cluster that most of its unsettled deliveries
    /// came from.
    pub(super) fn narrow_to_one_cluster(&mut self, cx: &mut Context, id: u64) {
        let consumer = self.all.get_mut(&id).expect("the consumer exists");
        let Some(since) = consumer.usage.full_since else { return };
        let active = || {
            consumer
                .subscriptions
                .iter()
                .filter(|(_, it)| it.state != SubscriptionState::Cancelling)
        };
        let first = active().next().map(|(_, it)| &it.cluster);
        let inbox = &self.inboxes[&consumer.channel];
        if active().all(|(_, it)| Some(&it.cluster) == first)
            || !consumer.takes_turns(inbox)
            || consumer.is_crowded_out(inbox)
        {
            return;
        }
        if consumer.held.in_turn().is_empty()
            && consumer.usage.is_fast
            && !cx.has_passed(since, SLOW_AFTER)
        {
            consumer.needs_poll = true;
            return;
        }
        let held = |id: u64| {
            let in_turn = consumer.held.in_turn().iter();
            in_turn.filter(|held| held.subscription == id && held.is_unsettled()).count()
        };
        let busiest = active().max_by_key(|(id, it)| it.unsettled - held(**id));
        let kept = busiest.expect("it has several").1.cluster.clone();
        if consumer.is_alone_since(cx, since) {
            consumer.cancel_where(cx, |subscription| subscription.cluster != kept);
        }
    }
}
