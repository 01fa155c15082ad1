//! Chooses a consumer's subscriptions.
//!
//! A delivery beyond the client's prefetch has to wait here, while its broker's consumer timeout runs.
//! If it is given back, it counts towards a delivery limit. So a consumer reads every cluster only while
//! it waits for messages. While it is busy it reads one, and the clusters take turns. A new
//! subscription gets no more credit than the client has room for.

use std::time::Duration;

use super::Consumers;
use super::channel_pool::User;
use super::consumer::{Consumer, State};
use super::inbox::Inbox;
use super::renewal::HOLD_LIMIT;
use super::single_active::Seat;
use crate::session::context::Context;
use crate::session::declarations::DeclarationLog;
use crate::session::{Role, UpstreamId};

/// How long there must be room before another cluster is read. An acknowledgement makes room only until
/// its broker's next delivery.
const ROOM_WAIT: Duration = Duration::from_millis(10);
/// After this long with room, it does not matter what the other clusters say that they hold.
const LONG_ROOM_WAIT: Duration = Duration::from_millis(500);
/// The pause before a queue that was not empty is counted again.
const RECOUNT: Duration = Duration::from_millis(50);
/// A client that stays at its prefetch for this long is slow.
const SLOW: Duration = Duration::from_millis(100);
/// How long a cluster with messages waits for its turn.
const TURN: Duration = Duration::from_secs(1);
/// The same for a queue of unknown kind, which is then read on both.
const UNKNOWN_TURN: Duration = Duration::from_secs(30);
/// The subscriptions of one consumer on one cluster.
const SUBSCRIPTIONS: usize = 8;

#[derive(Debug, Default)]
pub(super) struct Pace {
    /// Exactly one is set, once the consumer has begun.
    room_since: Option<Duration>,
    full_since: Option<Duration>,
    /// Whether it was last at its prefetch only briefly.
    is_fast: bool,
    last_settled: Duration,
    has_settled: bool,
    /// The cluster that gets the room which the client makes next.
    turn: Option<String>,
}

impl Pace {
    /// Room from before a subscription began does not show that its cluster is empty.
    pub(super) fn handle_subscribed(&mut self, now: Duration) {
        self.room_since = self.room_since.and(Some(now));
    }
}

/// How one of the queue's clusters can be read now.
pub(super) struct Reach {
    pub(super) cluster: String,
    pub(super) is_wanted: bool,
    /// Its upstream, if that works and has the client's declarations.
    pub(super) upstream: Option<UpstreamId>,
    /// Whether it has none yet, and is worth waiting for.
    pub(super) is_coming: bool,
}

/// The wanted clusters that can be read, each with its upstream.
pub(super) fn readable(reaches: &[Reach]) -> impl Iterator<Item = (&str, UpstreamId)> {
    let wanted = reaches.iter().filter(|reach| reach.is_wanted);
    wanted.filter_map(|reach| Some((reach.cluster.as_str(), reach.upstream?)))
}

impl Consumer {
    /// Whether a subscription can end at no cost. The last one to end deletes an auto-delete queue.
    fn can_unsubscribe(&self) -> bool {
        self.info.is_some() && !self.is_pinned() && !self.would_lose_seat()
    }

    /// Whether it reads every cluster all the time.
    fn is_fixed(&self, inbox: &Inbox) -> bool {
        self.free_slots(inbox) == usize::MAX || self.is_stream() || self.is_pinned()
    }

    /// Whether it must be on every cluster, to keep its queue or to keep others out. A quorum queue
    /// ignores `exclusive`.
    fn is_pinned(&self) -> bool {
        self.is_temporary()
            || self.consume.exclusive && !self.is_quorum()
            || self.is_single_active() && !self.keeps_lock()
    }

    pub(super) fn starts_everywhere(&self, inbox: &Inbox) -> bool {
        self.is_pinned()
            || self.is_fixed(inbox) && !self.replicas.values().any(|it| it.is_out_of_turn)
    }

    fn takes_turns(&self, inbox: &Inbox) -> bool {
        self.can_unsubscribe() && !self.is_fixed(inbox)
    }

    /// Whether the channel's other consumers take up its whole prefetch. Nothing that this one settles
    /// can then make room for a turn.
    fn is_crowded_out(&self, inbox: &Inbox) -> bool {
        self.unsettled == 0 && self.held.in_turn().is_empty() && self.room(inbox) == 0
    }

    fn credit(&self, cluster: &str) -> usize {
        self.on(cluster).map(|it| it.credit()).fold(0, usize::saturating_add)
    }

    fn is_reading(&self, cluster: &str) -> bool {
        self.on(cluster).any(|subscription| subscription.state != State::Cancelling)
    }

    pub(super) fn note_room(&mut self, inbox: &Inbox, now: Duration) {
        if self.room(inbox) == 0 {
            self.pace.room_since = None;
            self.pace.full_since.get_or_insert(now);
        } else if self.pace.room_since.is_none() {
            self.pace.is_fast = self.pace.full_since.take().is_some_and(|since| now < since + SLOW);
            (self.pace.room_since, self.needs_attention) = (Some(now), true);
        }
    }

    /// Comes before a settlement goes to its broker, which would fill the room that it makes.
    pub(super) fn make_way(&mut self, cx: &mut Context, inbox: &Inbox) {
        self.pace.last_settled = cx.now;
        // A worker that comes for one job would fetch the other cluster's first message, and go.
        let is_staying = std::mem::replace(&mut self.pace.has_settled, true);
        if !self.takes_turns(inbox) {
            return;
        }
        let held = self.held.in_turn().front();
        let since = held.map_or(Duration::ZERO, |held| held.at);
        let next = held.and_then(|held| cx.upstreams.get(held.source.0.upstream));
        let next = next.map(|upstream| upstream.cluster.clone());
        if let Some(next) = next.or(self.pace.turn.clone().filter(|_| is_staying))
            && self.is_alone_since(cx, since)
        {
            self.cancel_where(cx, |subscription| subscription.cluster != next);
        }
    }

    /// Keeps the order of a single-active pair: its open cluster waits until the other has been read.
    pub(super) fn follow_order(&mut self, cx: &mut Context, reaches: &[Reach], has_room: bool) {
        for reach in reaches {
            let closed =
                cx.routes.cluster(&reach.cluster).and_then(|it| cx.routes.closed_before(it));
            let closed =
                closed.and_then(|it| reaches.iter().find(|reach| reach.cluster == it.name));
            // A stream is never empty, and a standby reads nothing.
            let is_ordered =
                !self.is_stream() && matches!(self.seat, Seat::Unneeded | Seat::Active);
            let (closed, replica) = (closed.filter(|_| is_ordered), self.replica(&reach.cluster));
            replica.is_out_of_turn |= closed.is_some() && replica.open_since.is_none();
            replica.open_since = closed.map(|_| replica.open_since.unwrap_or(cx.now));
            let (since, was_out_of_turn) =
                (replica.open_since.unwrap_or_default(), replica.is_out_of_turn);
            let is_read = match closed.filter(|closed| closed.is_wanted && was_out_of_turn) {
                Some(Reach { upstream: Some(upstream), .. }) => {
                    let is_empty =
                        has_room.then(|| self.is_empty_since(cx, *upstream, since)).flatten();
                    if is_empty == Some(false) && self.can_unsubscribe() {
                        self.cancel_where(cx, |it| it.cluster == reach.cluster);
                    }
                    is_empty == Some(true)
                }
                Some(closed) => !closed.is_coming,
                None => true,
            };
            self.needs_attention |= !is_read && has_room;
            if was_out_of_turn && is_read {
                self.replica(&reach.cluster).is_out_of_turn = false;
                self.held.release_out_of_turn();
            }
        }
    }

    /// `None` until a count has come. One that found messages is repeated.
    fn is_empty_since(
        &mut self,
        cx: &mut Context,
        upstream: UpstreamId,
        since: Duration,
    ) -> Option<bool> {
        let count = self.count_since(cx, upstream, since)?;
        if count.ready > 0 {
            self.count_since(cx, upstream, count.at + RECOUNT);
        }
        Some(count.ready == 0)
    }

    /// Whether the clusters that could fill the client's room have nothing to fill it with.
    fn are_others_empty(&mut self, cx: &mut Context, reaches: &[Reach], cluster: &str) -> bool {
        let Some(since) = self.pace.room_since else { return false };
        let has_turn = self.pace.turn.as_deref() == Some(cluster);
        // A slow client may be about to close.
        let mut are_empty = !has_turn || self.pace.is_fast || cx.has_passed(since, SLOW / 2);
        for (other, upstream) in readable(reaches).filter(|(other, _)| *other != cluster) {
            if self.credit(other) > 0 && !cx.has_passed(since, LONG_ROOM_WAIT) {
                are_empty &= self.is_empty_since(cx, upstream, since + ROOM_WAIT) == Some(true);
            }
        }
        are_empty
    }

    /// The prefetch of a subscription that `cluster` is to get now, if any.
    fn next_prefetch(
        &mut self,
        cx: &mut Context,
        inbox: &Inbox,
        reaches: &[Reach],
        (cluster, upstream): (&str, UpstreamId),
    ) -> Option<u16> {
        let (room, is_unread) = (self.room(inbox), !self.is_reading(cluster));
        // What the old upstream still brings comes first, however slowly the client reads.
        if self.on(cluster).any(|it| cx.upstreams.is_retiring_by_plan(it.channel.upstream)) {
            return None;
        }
        if self.is_fixed(inbox) {
            // An earlier one must have sent all that it has, and let go of an exclusive queue.
            let is_clear = self.on(cluster).all(|it| cx.upstreams.is_stalled(it.channel.upstream));
            return (is_unread && is_clear).then_some(self.prefetch);
        }
        let has_waited = self.has_waited(cx, cluster, upstream);
        let can_grow = self.takes_turns(inbox) && self.prefetch > 0 && self.credit(cluster) == 0;
        if has_waited && (!self.takes_turns(inbox) || self.is_crowded_out(inbox)) {
            return Some(self.prefetch);
        }
        if room == 0 || !(is_unread || can_grow) {
            return None;
        }
        self.needs_attention = true;
        let active = || self.on(cluster).filter(|it| it.state != State::Cancelling);
        let taken: usize = active().map(|it| usize::from(it.prefetch)).sum();
        let has_paused = |since: Duration| cx.has_passed(since, SLOW * 2);
        let (is_due, most) = if self.keeps_lock() {
            // Only one subscription gets messages, so a larger one must replace it. A client that is
            // settling soon has room for a whole one.
            let wanted = if is_unread { self.prefetch.into() } else { taken + 1 };
            let last = self.pace.room_since.unwrap_or(cx.now).max(self.pace.last_settled);
            let is_due = room >= wanted || has_paused(last);
            (is_due, if is_due { 1 } else { SUBSCRIPTIONS })
        } else {
            // By doubling, so that a slow client does not get a subscription for each message.
            (room >= taken || self.pace.room_since.is_some_and(has_paused), SUBSCRIPTIONS)
        };
        let least = active().nth(most - 1).and(active().min_by_key(|it| it.prefetch));
        if let Some(tag) = least.map(|least| least.tag.clone()) {
            self.cancel_where(cx, |it| it.tag == tag && it.cluster == cluster);
        }
        let is_starting = |it: &super::consumer::Subscription| {
            it.state != State::Active && !cx.upstreams.is_stalled(it.channel.upstream)
        };
        let has_turn = self.pace.turn.as_deref().is_none_or(|turn| turn == cluster);
        let is_next = is_due && has_turn && !self.subscriptions.values().any(is_starting);
        (is_next && self.are_others_empty(cx, reaches, cluster)).then(|| {
            match self.takes_turns(inbox) {
                true => self.prefetch.min(u16::try_from(room).unwrap_or(u16::MAX)),
                false => self.prefetch,
            }
        })
    }

    /// Whether `cluster` has messages, and has gone unread for a turn. It then has the next.
    fn has_waited(&mut self, cx: &mut Context, cluster: &str, upstream: UpstreamId) -> bool {
        if self.is_reading(cluster) {
            return false;
        }
        let turn = if self.can_unsubscribe() { TURN } else { UNKNOWN_TURN };
        let since = *self.replica(cluster).unread_since.get_or_insert(cx.now);
        let Some(count) = self.count_since(cx, upstream, since + turn) else { return false };
        match count.ready {
            0 => self.replica(cluster).unread_since = Some(cx.now),
            _ => _ = self.pace.turn.get_or_insert_with(|| cluster.to_owned()),
        }
        count.ready > 0
    }

    /// With nothing unsettled, a cluster's several or small subscriptions can make way for one.
    fn merge_subscriptions(&mut self, cx: &mut Context, inbox: &Inbox) {
        let is_idle = self.unsettled == 0
            && self.pace.room_since.is_some_and(|since| cx.has_passed(since, TURN));
        if is_idle && self.takes_turns(inbox) && inbox.shared_prefetch == 0 {
            let whole = self.prefetch.min(super::copies::TRIAL_PREFETCH);
            self.cancel_where(cx, |subscription| subscription.prefetch < whole);
        }
    }
}

impl Consumers {
    pub(super) fn reaches(&self, cx: &Context, log: &DeclarationLog, id: u64) -> Vec<Reach> {
        let queue = self.all[&id].consume.queue.as_str();
        let clusters = cx.routes.clusters.iter().filter(|it| cx.routes.has_queue(it, queue));
        let reaches = clusters.map(|cluster| {
            let upstream = cx.upstreams.active(&cluster.name, Role::Consuming);
            let upstream = upstream.filter(|id| !cx.upstreams.is_stalled(*id));
            let is_ready = upstream.is_some_and(|id| cx.upstreams[id].is_open())
                && log.is_applied(cx, &cluster.name);
            Reach {
                cluster: cluster.name.clone(),
                is_wanted: cx.reads(cluster)
                    || cx.is_far(&cluster.name) && self.bound.may_lack_copies(cx, log, queue),
                upstream: upstream.filter(|_| is_ready),
                is_coming: upstream.is_some() && !is_ready,
            }
        });
        reaches.collect()
    }

    pub(super) fn balance(&mut self, cx: &mut Context, log: &DeclarationLog, id: u64) {
        let (reaches, is_locked_here) = (self.reaches(cx, log, id), self.is_locked_by_another(id));
        let consumer = self.all.get_mut(&id).expect("the consumer exists");
        let inbox = &self.inboxes[&consumer.channel];
        consumer.needs_attention = false;
        for reach in reaches.iter().filter(|reach| !reach.is_wanted) {
            consumer.replica(&reach.cluster).unread_since = None;
            if consumer.can_unsubscribe() && !consumer.is_stream() || cx.is_far(&reach.cluster) {
                consumer.cancel_where(cx, |it| it.cluster == reach.cluster);
            }
        }
        consumer.compete(cx, &reaches, is_locked_here);
        consumer.follow_order(cx, &reaches, consumer.room(inbox) > 0);
        consumer.merge_subscriptions(cx, inbox);
        if !consumer.is_stream() && !consumer.is_temporary() {
            let has_paused = cx.has_passed(consumer.pace.last_settled, HOLD_LIMIT);
            consumer.give_back_stranded(
                cx,
                &mut self.pool,
                has_paused && consumer.takes_turns(inbox),
            );
        }
        consumer.advance_renewals(cx, &mut self.pool, inbox, &reaches);
        self.hand_over(cx, id);
        self.shed(cx, id);
        self.add_subscriptions(cx, &reaches, id);
    }

    fn add_subscriptions(&mut self, cx: &mut Context, reaches: &[Reach], id: u64) {
        let consumer = self.all.get_mut(&id).expect("the consumer exists");
        let inbox = &self.inboxes[&consumer.channel];
        let mut open: Vec<(&str, UpstreamId)> = readable(reaches).collect();
        open.retain(|(cluster, upstream)| {
            let may_sit = consumer.may_subscribe(cx, reaches, *upstream);
            let (is_pinned, replica) = (consumer.is_pinned(), consumer.replica(cluster));
            may_sit
                && !replica.backoff.holds(cx.now)
                && replica.cancellation.is_none()
                && (is_pinned || !replica.is_out_of_turn)
        });
        let turn = consumer.pace.turn.take().filter(|turn| open.iter().any(|(own, _)| own == turn));
        open.sort_by_key(|(cluster, _)| turn.as_deref() != Some(cluster));
        consumer.pace.turn = turn;
        for (cluster, upstream) in open {
            let Some(prefetch) = consumer.next_prefetch(cx, inbox, reaches, (cluster, upstream))
            else {
                continue;
            };
            // A refusal would cost the others on a shared channel their deliveries.
            let (user, has_limit) = (User::Consumer(id), inbox.shared_prefetch > 0);
            if self.pool.to_share(cx, upstream, consumer.channel, &user, has_limit).is_some() {
                let count = consumer.count_since(cx, upstream, cx.now.saturating_sub(TURN));
                if count.is_none_or(|count| count.is_unavailable) {
                    consumer.pace.turn.take_if(|turn| turn == cluster && count.is_some());
                    continue;
                }
            }
            consumer.pace.turn.take_if(|turn| turn == cluster);
            consumer.subscribe(cx, &mut self.pool, inbox, upstream, prefetch);
        }
    }

    /// Leaves a busy client only the cluster that most of its deliveries are from.
    pub(super) fn shed(&mut self, cx: &mut Context, id: u64) {
        let consumer = self.all.get_mut(&id).expect("the consumer exists");
        let Some(since) = consumer.pace.full_since else { return };
        let active =
            || consumer.subscriptions.iter().filter(|(_, it)| it.state != State::Cancelling);
        let first = active().next().map(|(_, it)| &it.cluster);
        let inbox = &self.inboxes[&consumer.channel];
        if active().all(|(_, it)| Some(&it.cluster) == first)
            || !consumer.takes_turns(inbox)
            || consumer.is_crowded_out(inbox)
        {
            return;
        }
        if consumer.held.in_turn().is_empty()
            && consumer.pace.is_fast
            && !cx.has_passed(since, SLOW)
        {
            consumer.needs_attention = true;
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
