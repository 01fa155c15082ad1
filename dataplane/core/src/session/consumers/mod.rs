//! The client's consumers and gets.
//!
//! A queue exists on both clusters of a pair, and either may hold messages. So one **consumer** of the
//! client's reads through several **subscriptions**, each a `basic.consume` on a broker. The client sees a
//! single stream of deliveries, with new delivery tags and within its own prefetch. Its acks, nacks and
//! rejects are mapped back to the broker and tag that each message came from.
//!
//! Every broker applies the prefetch separately, so together they can send more than the client has room
//! for. The excess is **held** here.
//!
//! - [`start`] takes a consumer from `basic.consume` to `basic.consume-ok`.
//! - [`balance`] chooses which clusters it subscribes to, so that little is held.
//! - [`renewal`] keeps held deliveries from running into the brokers' consumer timeout.
//! - [`cancellations`] works out what a broker's `basic.cancel` means.
//! - [`single_active`] keeps a single active consumer single across clusters.
//! - [`inbox`] and [`channel_pool`] track the client's channels and the upstream channels.

mod balance;
mod cancellations;
mod channel_pool;
mod consumer;
mod gets;
mod held;
mod inbox;
mod link_headers;
mod other_consumers;
mod priority;
mod remote_copies;
mod renewal;
mod single_active;
mod start;
mod streams;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};
use channel_pool::{ChannelPool, ChannelUser};
pub(super) use consumer::ConsumerRequest;
use consumer::{Consumer, ConsumerPhase, SubscriptionState};
use held::HeldDelivery;
pub(super) use inbox::Settlement;
use inbox::{Inbox, REQUEUE, SettleKind};
use remote_copies::{BoundQueues, DeliveryAction};

use super::UpstreamId;
use super::context::{Context, Failure};
use super::copier::take_id;
use super::declarations::{ConsumerStatus, DeclarationLog};
use super::publisher::tag_reply_address;
use super::upstreams::{Answer, ChannelId};
use crate::{Content, Frame, Refusal};

/// The limit on the total size of a connection's held deliveries.
const MAX_HELD_BYTES: usize = 512 << 20;

#[derive(Debug, Default)]
pub(super) struct Consumers {
    /// By the client's channel number.
    inboxes: BTreeMap<u16, Inbox>,
    all: BTreeMap<u64, Consumer>,
    pool: ChannelPool,
    bound: BoundQueues,
    /// Whether a consumer timeout closes the channel, even if the client accepts `basic.cancel`.
    pub(super) closes_on_timeout: bool,
    /// Whether the session is ending, and so wants no more deliveries from the brokers.
    is_draining: bool,
}

impl Consumers {
    pub(super) fn open_channel(&mut self, channel: u16) {
        self.inboxes.insert(channel, Inbox::default());
    }

    fn inbox(&mut self, channel: u16) -> &mut Inbox {
        self.inboxes.get_mut(&channel).expect("an open channel has an inbox")
    }

    /// Whether a consume, a cancel or a get of the channel is under way.
    pub(super) fn is_busy(&self, channel: u16) -> bool {
        self.inboxes.get(&channel).is_some_and(|it| it.busy_with.is_some() || it.get.is_some())
    }

    /// Whether the client has settled all its deliveries.
    pub(super) fn are_settled(&self) -> bool {
        self.inboxes.values().all(Inbox::is_settled)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Whether a `no-ack` subscription exists on an upstream that `by` accepts. Its broker has already
    /// forgotten the messages that are still in flight.
    pub(super) fn await_unacknowledged_deliveries(&self, by: impl Fn(UpstreamId) -> bool) -> bool {
        let mut subscriptions = self.all.values().flat_map(|it| it.subscriptions.values());
        subscriptions.any(|it| !it.has_acks && by(it.channel.upstream))
    }

    /// Whether a cancelled `no-ack` subscription may still have messages in flight.
    pub(super) fn await_last_deliveries(&self) -> bool {
        let mut subscriptions = self.all.values().flat_map(|it| it.subscriptions.values());
        subscriptions.any(|it| !it.has_acks && it.state == SubscriptionState::Cancelling)
    }

    /// Prepares to close the channel with an error, which a broker would send only after all its
    /// deliveries. Cancels the `no-ack` subscriptions, and returns whether they have all ended.
    pub(super) fn flush_channel(&mut self, cx: &mut Context, channel: u16) -> bool {
        let inbox = self.inboxes.get_mut(&channel).expect("an open channel has an inbox");
        inbox.is_closing = true;
        let mut is_flushed = true;
        for id in inbox.consumers.values() {
            let consumer = self.all.get_mut(id).expect("an inbox names its consumers");
            consumer.cancel_where(cx, |it| !it.has_acks);
            is_flushed &= consumer.subscriptions.values().all(|it| it.has_acks);
        }
        is_flushed
    }

    /// Whether any consumer needs [`Self::handle_timeout`] soon.
    pub(super) fn need_poll(&self) -> bool {
        self.all.values().any(|consumer| consumer.needs_poll)
    }

    pub(super) fn has_tag(&self, channel: u16, tag: &str) -> bool {
        self.inboxes[&channel].consumers.contains_key(tag)
    }

    /// Records that `queue` is bound to an exchange.
    pub(super) fn note_bound(&mut self, cx: &Context, queue: &str) {
        self.bound.insert(cx, queue);
    }

    pub(super) fn status(&self, queue: &str, upstream: UpstreamId) -> ConsumerStatus {
        let mut status = ConsumerStatus::default();
        for consumer in self.all.values().filter(|it| it.consume.queue.as_str() == queue) {
            let own =
                || consumer.subscriptions.values().filter(|it| it.channel.upstream == upstream);
            status.is_consumed = true;
            status.has_room |= consumer.room(&self.inboxes[&consumer.channel]) > 0
                && own().any(|subscription| subscription.credit() > 0);
            status.has_unsettled |= own().any(|subscription| subscription.unsettled > 0);
            status.last_delivery =
                own().map(|it| it.last_delivery).fold(status.last_delivery, Option::max);
        }
        status
    }

    /// Returns the auto-delete queues that the client consumes but did not declare. The session could not
    /// declare them again.
    pub(super) fn foreign_temporary_queues(&self, log: &DeclarationLog) -> BTreeSet<&str> {
        let foreign = self.all.values().filter(|it| it.has_foreign_temporary_queue(log));
        foreign.map(|it| it.consume.queue.as_str()).collect()
    }

    /// Whether a consumer would lose its queue, or its position in a stream, if it left the upstream now.
    pub(super) fn are_tied_to(&self, log: &DeclarationLog, upstream: UpstreamId) -> bool {
        self.all.values().any(|consumer| {
            consumer.is_tied_to(upstream)
                || consumer.has_foreign_temporary_queue(log)
                    && consumer.subscriptions.values().any(|it| it.channel.upstream == upstream)
        })
    }

    /// Whether the upstream has consumers, or deliveries that are not settled.
    pub(super) fn use_upstream(&self, upstream: UpstreamId) -> bool {
        self.pool.has_channels_on(upstream)
    }

    /// Ends the subscriptions on an upstream that is retiring. Its deliveries can still be settled.
    pub(super) fn leave(&mut self, cx: &mut Context, upstream: UpstreamId) {
        for consumer in self.all.values_mut() {
            consumer.cancel_where(cx, |it| it.channel.upstream == upstream);
        }
        self.pool.release_where(cx, |own, _, _| own == upstream);
    }

    /// Cancels every subscription. Deliveries that the brokers have sent as `no-ack` still go to the
    /// client.
    pub(super) fn drain(&mut self, cx: &mut Context) {
        self.is_draining = true;
        self.all.values_mut().for_each(|consumer| consumer.cancel_where(cx, |_| true));
    }

    /// Cancels the subscriptions of a client that has gone or is closing, while its last publishes finish.
    /// A temporary queue keeps its consumer, because deleting the queue could delete an exchange that those
    /// publishes need.
    pub(super) fn wind_down(&mut self, cx: &mut Context) {
        self.is_draining = true;
        let lasting = self.all.values_mut().filter(|it| !it.is_temporary());
        lasting.for_each(|consumer| consumer.cancel_where(cx, |_| true));
    }

    /// Closes each channel that consumes a queue which the key no longer grants.
    pub(super) fn enforce_grants(&self, cx: &mut Context) {
        for consumer in self.all.values() {
            let access = cx.routes.access.as_ref();
            if let Some(Err(refusal)) =
                access.map(|it| it.check_consume(consumer.consume.queue.as_str()))
            {
                cx.out.fail(Failure::Channel(consumer.channel, refusal));
            }
        }
    }

    pub(super) fn set_prefetch(&mut self, cx: &mut Context, channel: u16, qos: &basic::Qos) {
        let inbox = self.inbox(channel);
        // As on a broker, setting a per-consumer prefetch removes the channel-wide one.
        inbox.shared_prefetch = if qos.global { qos.prefetch_count } else { 0 };
        inbox.prefetch = if qos.global { inbox.prefetch } else { qos.prefetch_count };
        // Tell the brokers too. Otherwise a consumer that began without a limit would have its whole queue
        // held here.
        let shared = inbox.shared_prefetch;
        self.pool.set_shared_prefetch(cx, channel, shared);
        self.inboxes[&channel]
            .consumers
            .values()
            .for_each(|id| _ = self.all.entry(*id).and_modify(|it| it.needs_poll = true));
        cx.out.send_method(channel, AMQPClass::Basic(basic::AMQPMethod::QosOk(basic::QosOk {})));
        self.deliver_held_on_channel(cx, channel);
    }

    /// Starts the client's `basic.cancel`. The client gets its reply once every broker has stopped sending.
    pub(super) fn cancel(&mut self, cx: &mut Context, channel: u16, tag: &str, is_nowait: bool) {
        let inbox = self.inbox(channel);
        let id = *inbox.busy_with.insert(inbox.consumers[tag]);
        let consumer = self.all.get_mut(&id).expect("an inbox names its consumers");
        (consumer.phase, consumer.is_nowait) = (ConsumerPhase::Ending, is_nowait);
        consumer.cancel_where(cx, |_| true);
    }

    /// Removes the consumer, and requeues its held deliveries.
    fn remove(&mut self, cx: &mut Context, log: &mut DeclarationLog, id: u64) -> Consumer {
        let mut consumer = self.all.remove(&id).expect("a consumer is removed once");
        consumer.cancel_where(cx, |_| true);
        consumer.release_lock(cx);
        consumer.requeue_held(cx, &mut self.pool, |_| true);
        consumer.subscriptions.values().for_each(|it| self.pool.remove_tag(it.channel, &it.tag));
        self.pool.release_where(cx, |_, _, user| *user == ChannelUser::Consumer(id));
        let inbox = self.inbox(consumer.channel);
        inbox.consumers.remove(consumer.consume.consumer_tag.as_str());
        inbox.busy_with.take_if(|own| *own == id);
        cx.out.runnable.insert(consumer.channel);
        let is_last = self.all.values().all(|other| other.consume.queue != consumer.consume.queue);
        if is_last && consumer.is_announced {
            log.forget_if_auto_delete(consumer.consume.queue.as_str());
        }
        consumer
    }

    /// Drops the channel's consume, cancel or get in progress, without a reply.
    pub(super) fn abandon(&mut self, cx: &mut Context, log: &mut DeclarationLog, channel: u16) {
        let Some(inbox) = self.inboxes.get_mut(&channel) else { return };
        inbox.get = None;
        if let Some(id) = inbox.busy_with {
            self.remove(cx, log, id);
        }
    }

    /// Ends the channel's consumers. The brokers requeue what the client has not acknowledged.
    pub(super) fn close_channel(
        &mut self,
        cx: &mut Context,
        log: &mut DeclarationLog,
        channel: u16,
    ) {
        self.pool.close_all(cx, channel);
        let ids = self.inboxes.get(&channel).into_iter().flat_map(|it| it.consumers.values());
        for id in Vec::from_iter(ids.copied()) {
            self.remove(cx, log, id);
        }
        self.inboxes.remove(&channel);
    }

    pub(super) fn handle_timeout(&mut self, cx: &mut Context, log: &mut DeclarationLog) {
        for id in Vec::from_iter(self.all.keys().copied()) {
            self.advance(cx, log, id);
        }
    }

    /// Continues the channel's consume, cancel or get.
    pub(super) fn advance_channel(
        &mut self,
        cx: &mut Context,
        log: &mut DeclarationLog,
        channel: u16,
    ) {
        match self.inboxes.get(&channel) {
            Some(Inbox { busy_with: Some(id), .. }) => self.advance(cx, log, *id),
            Some(Inbox { get: Some(_), .. }) => self.advance_get(cx, log, channel),
            _ => {}
        }
    }

    fn advance(&mut self, cx: &mut Context, log: &mut DeclarationLog, id: u64) {
        self.advance_start(cx, log, id);
        let Some(consumer) = self.all.get(&id) else { return };
        match consumer.phase {
            ConsumerPhase::Running
                if !self.is_draining && !self.inboxes[&consumer.channel].is_closing =>
            {
                let goes_on = self.check_cancellations(cx, log, id);
                if goes_on {
                    self.balance(cx, log, id);
                }
            }
            // A cancel waits for every subscription, except a stalled one whose broker will redeliver. A
            // `no-ack` delivery is lost unless it reaches the client.
            ConsumerPhase::Ending
                if consumer
                    .subscriptions
                    .values()
                    .all(|it| it.has_acks && cx.upstreams.is_stalled(it.channel.upstream)) =>
            {
                self.consumer(id).held.release_out_of_turn();
                self.deliver_held(cx, id);
                let Consumer { channel, consume, is_nowait, .. } = self.remove(cx, log, id);
                let ok = basic::CancelOk { consumer_tag: consume.consumer_tag };
                if !is_nowait {
                    cx.out.send_method(channel, AMQPClass::Basic(basic::AMQPMethod::CancelOk(ok)));
                }
            }
            _ => {}
        }
    }

    fn consumer(&mut self, id: u64) -> &mut Consumer {
        self.all.get_mut(&id).expect("the consumer exists")
    }

    pub(super) fn handle_answer(
        &mut self,
        cx: &mut Context,
        log: &mut DeclarationLog,
        channel: ChannelId,
        (id, request): (u64, ConsumerRequest),
        answer: Answer,
    ) {
        // The client may have ended the consumer meanwhile.
        if let Some(consumer) = self.all.get_mut(&id) {
            match request {
                ConsumerRequest::Subscribe(subscription) => {
                    self.handle_subscribed(cx, log, (id, subscription), channel.upstream, answer);
                }
                ConsumerRequest::Cancel(subscription) => {
                    consumer.end_subscription(cx, &mut self.pool, subscription)
                }
                ConsumerRequest::Count { .. } | ConsumerRequest::Flush(_) => {
                    consumer.handle_count(cx, channel.upstream, request, &answer)
                }
                ConsumerRequest::Lock => consumer.handle_lock(cx, channel.upstream, &answer),
            }
            self.advance(cx, log, id);
        }
        self.pool.close_if_unused(cx, channel);
    }

    /// Handles a `basic.deliver` or a `basic.cancel` from a broker.
    pub(super) fn handle_frame(
        &mut self,
        cx: &mut Context,
        log: &mut DeclarationLog,
        channel: ChannelId,
        frame: Frame,
    ) {
        match (frame.method, frame.content) {
            (AMQPClass::Basic(basic::AMQPMethod::Deliver(deliver)), Some(content)) => {
                self.handle_delivery(cx, log, channel, deliver, content);
            }
            (AMQPClass::Basic(basic::AMQPMethod::Cancel(cancel)), _) => {
                if let Some((id, subscription)) =
                    self.pool.subscription(channel, cancel.consumer_tag.as_str())
                {
                    self.handle_cancelled(cx, id, subscription);
                    self.advance(cx, log, id);
                }
            }
            _ => {}
        }
    }

    fn handle_delivery(
        &mut self,
        cx: &mut Context,
        log: &DeclarationLog,
        channel: ChannelId,
        mut deliver: basic::Deliver,
        mut content: Content,
    ) {
        let source = (channel, deliver.delivery_tag);
        let Some((id, subscription)) =
            self.pool.subscription(channel, deliver.consumer_tag.as_str())
        else {
            return self.pool.requeue_unwanted(cx, source);
        };
        let consumer = self.all.get_mut(&id).expect("a tag names its consumer");
        let own = consumer.subscriptions.get_mut(&subscription).expect("and its subscription");
        // Decide before the original address is restored: a queue link moves a message, and leaves no copy.
        let action = remote_copies::choose_action(
            cx,
            log,
            &own.cluster,
            consumer.consume.queue.as_str(),
            &deliver,
        );
        let has_acks = own.has_acks;
        own.last_delivery = Some(cx.now);
        self.pool.note_delivered(channel, has_acks);
        match action {
            DeliveryAction::Requeue if has_acks => {
                self.bound.insert(cx, consumer.consume.queue.as_str());
                // Otherwise the requeued copy would be delivered again at once.
                consumer.cancel_where(cx, |it| it.channel == channel);
                return self.pool.settle(cx, source, REQUEUE);
            }
            DeliveryAction::Discard if has_acks => {
                return self.pool.settle(cx, source, SettleKind::Ack);
            }
            DeliveryAction::Discard => return,
            DeliveryAction::Deliver | DeliveryAction::Requeue => {
                own.unsettled += usize::from(has_acks)
            }
        }
        let protected = take_id(&cx.routes, &own.cluster, &consumer.consume.queue, &mut content);
        tag_reply_address(cx, &own.cluster, &mut content);
        link_headers::restore_address(
            &mut deliver.exchange,
            &mut deliver.routing_key,
            &mut content,
        );
        let cluster = &cx.upstreams[channel.upstream].cluster;
        consumer.note_stream_offset(cluster, &content);
        let is_out_of_turn =
            consumer.cluster_queues.get(cluster).is_some_and(|it| it.is_out_of_turn);
        let (at, is_renewing) = (cx.now, false);
        let held = HeldDelivery {
            source,
            subscription,
            has_acks,
            deliver,
            content,
            protected,
            at,
            is_renewing,
        };
        let is_renewed = consumer.held.insert(held, is_out_of_turn);
        let (number, is_held) = (consumer.channel, consumer.held.len() > 1);
        self.deliver_held(cx, id);
        if is_renewed {
            self.deliver_held_on_channel(cx, number);
        }
        self.narrow_to_one_cluster(cx, id);
        if is_held && self.all.values().map(|it| it.held.bytes()).sum::<usize>() > MAX_HELD_BYTES {
            let text = "PRECONDITION_FAILED - over 512 MiB of deliveries wait for this connection's consumers; lower the prefetch";
            cx.out.fail(Failure::Channel(number, Refusal::new(406, text)));
        }
    }

    /// Sends the client as many of the consumer's held deliveries as its prefetch allows.
    fn deliver_held(&mut self, cx: &mut Context, id: u64) {
        let is_open = !self.is_draining && !self.is_room_kept_for_another(id);
        let consumer = self.all.get_mut(&id).expect("the consumer exists");
        let inbox = self.inboxes.get_mut(&consumer.channel).expect("its channel is open");
        let (no_ack, mut count) = (consumer.consume.no_ack, 0);
        if consumer.is_announced && is_open {
            consumer.renew_next(cx, &mut self.pool, inbox);
        }
        while consumer.is_announced
            && (no_ack || is_open && consumer.free_slots(inbox) > 0)
            && let Some(HeldDelivery {
                source,
                subscription,
                has_acks,
                deliver,
                content,
                protected,
                ..
            }) = consumer.held.take_next()
        {
            let delivery_tag = match no_ack {
                true => {
                    cx.out.settled.extend(protected);
                    inbox.next_tag()
                }
                false => inbox.track(source, Some((id, subscription)), protected, cx.now),
            };
            consumer.unsettled += usize::from(!no_ack);
            if no_ack && has_acks {
                consumer.note_settled(cx.now, subscription);
                self.pool.settle(cx, source, SettleKind::Ack);
            }
            let consumer_tag = consumer.consume.consumer_tag.clone();
            let deliver = basic::Deliver { consumer_tag, delivery_tag, ..deliver };
            let method = AMQPClass::Basic(basic::AMQPMethod::Deliver(deliver));
            cx.out.send(Frame { channel: consumer.channel, method, content: Some(content) });
            count += 1;
        }
        consumer.note_room(inbox, cx.now);
        if count > 0 {
            cx.out.counters.consumed += count;
            cx.access.count_consumed(
                cx.routes.access.as_ref(),
                consumer.consume.queue.as_str(),
                count,
            );
        }
    }

    /// Whether the room under a channel-wide prefetch is reserved for other consumers' renewals. Otherwise
    /// a renewal would lose its room to deliveries from the nearer cluster.
    fn is_room_kept_for_another(&self, id: u64) -> bool {
        let consumer = &self.all[&id];
        let inbox = &self.inboxes[&consumer.channel];
        let others = inbox.consumers.values().filter(|other| **other != id);
        inbox.shared_prefetch > 0
            && consumer.free_slots(inbox)
                <= others.filter(|other| self.all[other].held.await_renewal()).count()
    }

    fn deliver_held_on_channel(&mut self, cx: &mut Context, channel: u16) {
        let mut ids = Vec::from_iter(self.inboxes[&channel].consumers.values().copied());
        // The delivery that has waited longest gets the room.
        ids.sort_by_key(|id| self.all[id].held.in_turn().front().map(|held| held.at));
        ids.into_iter().for_each(|id| self.deliver_held(cx, id));
    }

    /// Gives a direct reply its delivery tag, and sends it to the client.
    pub(super) fn deliver_reply(&mut self, cx: &mut Context, mut frame: Frame) {
        if let AMQPClass::Basic(basic::AMQPMethod::Deliver(deliver)) = &mut frame.method {
            deliver.delivery_tag = self.inbox(frame.channel).next_tag();
        }
        cx.out.counters.consumed += 1;
        cx.out.send(frame);
    }

    /// Removes and returns the deliveries that an ack, nack, reject or recover names. They still count
    /// against the prefetch until [`Self::settle`].
    pub(super) fn take_settlement(
        &mut self,
        channel: u16,
        method: &basic::AMQPMethod,
    ) -> Result<Settlement, String> {
        self.inbox(channel).take(method)
    }

    /// Undoes [`Self::take_settlement`], after a `tx.rollback`.
    pub(super) fn put_back(&mut self, channel: u16, settlement: Settlement) {
        self.inbox(channel).put_back(settlement);
    }

    /// Sends a settlement to the brokers that its deliveries came from, and fills the room that it makes.
    pub(super) fn settle(&mut self, cx: &mut Context, channel: u16, settlement: Settlement) {
        let (mut tags, mut ids) = (BTreeMap::<ChannelId, Vec<u64>>::new(), Vec::new());
        let inbox = self.inboxes.get_mut(&channel).expect("an open channel has an inbox");
        for delivery in settlement.deliveries.into_values() {
            let is_done = match settlement.kind {
                SettleKind::Ack => true,
                // If its broker never hears of it, the message is not dead-lettered, and must come again.
                SettleKind::Nack { requeue } | SettleKind::Reject { requeue } => {
                    !requeue && self.pool.is_open(delivery.source.0)
                }
            };
            cx.out.settled.extend(delivery.protected.filter(|_| is_done));
            tags.entry(delivery.source.0).or_default().push(delivery.source.1);
            let Some((id, subscription)) = delivery.consumer else { continue };
            inbox.consumed -= 1;
            if let Some(consumer) = self.all.get_mut(&id) {
                consumer.unsettled -= 1;
                consumer.note_settled(cx.now, subscription);
                if ids.last() != Some(&id) {
                    consumer.yield_turn(cx, inbox);
                    ids.push(id);
                }
            }
        }
        let is_shared = inbox.shared_prefetch > 0;
        tags.into_iter()
            .for_each(|(id, tags)| self.pool.settle_all(cx, id, &tags, settlement.kind));
        match is_shared {
            true => self.deliver_held_on_channel(cx, channel),
            false => ids.into_iter().for_each(|id| self.deliver_held(cx, id)),
        }
    }

    /// Handles the close of an upstream channel. A broker's `refusal`, such as a consumer timeout, closes
    /// the client's channel too.
    pub(super) fn handle_channel_closed(
        &mut self,
        cx: &mut Context,
        id: ChannelId,
        refusal: Option<Refusal>,
    ) {
        // A channel that the session closed itself has already left the pool.
        let Some(channel) = self.pool.handle_closed(id) else { return };
        for own in self.inboxes[&channel].consumers.values() {
            let consumer = self.all.get_mut(own).expect("an inbox names its consumers");
            consumer.handle_channel_closed(cx.now, id);
        }
        refusal.into_iter().for_each(|refusal| cx.out.fail(Failure::Channel(channel, refusal)));
    }

    /// How often [`Self::handle_timeout`] must be called while [`Self::need_poll`] is true.
    pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(10);

    pub(super) fn check_invariants(&self, cx: &Context) {
        for (id, consumer) in &self.all {
            let inbox = &self.inboxes[&consumer.channel];
            assert_eq!(inbox.consumers.get(consumer.consume.consumer_tag.as_str()), Some(id));
            assert_eq!(
                inbox.busy_with == Some(*id),
                !matches!(consumer.phase, ConsumerPhase::Running)
            );
            consumer.check_invariants(&self.pool);
        }
        assert_eq!(
            self.inboxes.values().map(|it| it.consumers.len()).sum::<usize>(),
            self.all.len()
        );
        self.pool.check_invariants(cx, |id| self.all.contains_key(&id));
    }
}
