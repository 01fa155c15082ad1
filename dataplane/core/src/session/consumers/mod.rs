//! The client's consumers and gets. A consumer reads the clusters through **subscriptions**, each of
//! which is a consumer on a broker, and the client sees their deliveries as those of one.

mod balance;
mod cancellations;
mod channel_pool;
mod consumer;
mod copies;
mod crossed;
mod gets;
mod held;
mod inbox;
mod priority;
mod renewal;
mod rivals;
mod single_active;
mod start;
mod streams;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};
use channel_pool::{ChannelPool, User};
pub(super) use consumer::Request;
use consumer::{Consumer, Phase, State};
use copies::{BoundQueues, Fate};
use held::Held;
pub(super) use inbox::Settlement;
use inbox::{GIVE_BACK, Inbox, Verb};

use super::UpstreamId;
use super::context::{Context, Failure};
use super::declarations::{DeclarationLog, Reading};
use super::publisher::name_reply_cluster;
use super::upstreams::{Answer, ChannelId};
use crate::{Content, Frame, Refusal};

/// What the clusters may have sent beyond a connection's prefetch.
const HELD_BYTES: usize = 512 << 20;

#[derive(Debug, Default)]
pub(super) struct Consumers {
    /// By the client's channel.
    inboxes: BTreeMap<u16, Inbox>,
    all: BTreeMap<u64, Consumer>,
    pool: ChannelPool,
    bound: BoundQueues,
    /// Whether a consumer's timeout closes its channel, even if the client takes a cancel.
    pub(super) closes_on_timeout: bool,
    /// Whether the session is ending, and so takes no more from the brokers.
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

    /// Whether the client has answered for all its deliveries.
    pub(super) fn are_settled(&self) -> bool {
        self.inboxes.values().all(Inbox::is_settled)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Whether a broker may still have messages on their way that it has already forgotten.
    pub(super) fn await_unacknowledged_deliveries(&self, by: impl Fn(UpstreamId) -> bool) -> bool {
        let mut subscriptions = self.all.values().flat_map(|it| it.subscriptions.values());
        subscriptions.any(|it| !it.has_acks && by(it.channel.upstream))
    }

    /// Whether a subscription that has been cancelled may still bring such messages.
    pub(super) fn await_last_deliveries(&self) -> bool {
        let mut subscriptions = self.all.values().flat_map(|it| it.subscriptions.values());
        subscriptions.any(|it| !it.has_acks && it.state == State::Cancelling)
    }

    /// The channel is to close with an error, which a broker would send after all that it had
    /// delivered. Gives whether nothing that a broker has forgotten is on its way any more.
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

    /// Whether any consumer has something to decide before long.
    pub(super) fn need_attention(&self) -> bool {
        self.all.values().any(|consumer| consumer.needs_attention)
    }

    pub(super) fn has_tag(&self, channel: u16, tag: &str) -> bool {
        self.inboxes[&channel].consumers.contains_key(tag)
    }

    /// `queue` is fed by an exchange.
    pub(super) fn note_bound(&mut self, cx: &Context, queue: &str) {
        self.bound.insert(cx, queue);
    }

    pub(super) fn reading(&self, queue: &str, upstream: UpstreamId) -> Reading {
        let mut reading = Reading::default();
        for consumer in self.all.values().filter(|it| it.consume.queue.as_str() == queue) {
            let own =
                || consumer.subscriptions.values().filter(|it| it.channel.upstream == upstream);
            reading.is_consumed = true;
            reading.has_room |= consumer.room(&self.inboxes[&consumer.channel]) > 0
                && own().any(|subscription| subscription.credit() > 0);
            reading.has_unsettled |= own().any(|subscription| subscription.unsettled > 0);
            reading.last_delivery =
                own().map(|it| it.last_delivery).fold(reading.last_delivery, Option::max);
        }
        reading
    }

    /// The auto-delete queues that the client consumes, and that the session could not declare again.
    pub(super) fn foreign_temporary_queues(&self, log: &DeclarationLog) -> BTreeSet<&str> {
        let foreign = self.all.values().filter(|it| it.has_foreign_temporary_queue(log));
        foreign.map(|it| it.consume.queue.as_str()).collect()
    }

    /// Whether a consumer would lose its queue, or its place in a stream, if it left the upstream now.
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

    /// Takes no more from the brokers. What they have sent without wanting an acknowledgement still
    /// goes to the client.
    pub(super) fn drain(&mut self, cx: &mut Context) {
        self.is_draining = true;
        self.all.values_mut().for_each(|consumer| consumer.cancel_where(cx, |_| true));
    }

    /// The client has gone or is closing, and its last publishes take time. An auto-delete queue keeps
    /// its consumer, since those may need an exchange that would go with it.
    pub(super) fn wind_down(&mut self, cx: &mut Context) {
        self.is_draining = true;
        let lasting = self.all.values_mut().filter(|it| !it.is_temporary());
        lasting.for_each(|consumer| consumer.cancel_where(cx, |_| true));
    }

    /// Closes the channels that consume what is no longer granted.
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
        // A broker lifts the channel's limit when it is given one for each consumer.
        inbox.shared_prefetch = if qos.global { qos.prefetch_count } else { 0 };
        inbox.prefetch = if qos.global { inbox.prefetch } else { qos.prefetch_count };
        // Or a consumer that began without a limit would have its whole queue held here.
        if cx.routes.access.is_none() {
            let shared = inbox.shared_prefetch;
            self.pool.set_shared_prefetch(cx, channel, shared);
        }
        cx.out.tell(channel, AMQPClass::Basic(basic::AMQPMethod::QosOk(basic::QosOk {})));
        self.hand_over_all(cx, channel);
    }

    /// The client is told once every broker has stopped sending.
    pub(super) fn cancel(&mut self, cx: &mut Context, channel: u16, tag: &str, is_quiet: bool) {
        let inbox = self.inbox(channel);
        let id = *inbox.busy_with.insert(inbox.consumers[tag]);
        let consumer = self.all.get_mut(&id).expect("an inbox names its consumers");
        (consumer.phase, consumer.is_quiet) = (Phase::Ending, is_quiet);
        consumer.cancel_where(cx, |_| true);
    }

    /// Forgets the consumer, and gives back what waits for it.
    fn remove(&mut self, cx: &mut Context, log: &mut DeclarationLog, id: u64) -> Consumer {
        let mut consumer = self.all.remove(&id).expect("a consumer is removed once");
        consumer.cancel_where(cx, |_| true);
        consumer.release_lock(cx);
        consumer.give_back(cx, &mut self.pool, |_| true);
        consumer.subscriptions.values().for_each(|it| self.pool.remove_tag(it.channel, &it.tag));
        self.pool.release_where(cx, |_, _, user| *user == User::Consumer(id));
        let inbox = self.inbox(consumer.channel);
        inbox.consumers.remove(consumer.consume.consumer_tag.as_str());
        inbox.busy_with.take_if(|own| *own == id);
        cx.out.woken.insert(consumer.channel);
        let is_last = self.all.values().all(|other| other.consume.queue != consumer.consume.queue);
        if is_last && consumer.is_announced {
            log.forget_if_auto_delete(consumer.consume.queue.as_str());
        }
        consumer
    }

    /// The channel's consume, cancel or get gets no answer.
    pub(super) fn abandon(&mut self, cx: &mut Context, log: &mut DeclarationLog, channel: u16) {
        let Some(inbox) = self.inboxes.get_mut(&channel) else { return };
        inbox.get = None;
        if let Some(id) = inbox.busy_with {
            self.remove(cx, log, id);
        }
    }

    /// The brokers take back what the client has not acknowledged.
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

    /// Gets on with the channel's consume, cancel or get.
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
            Phase::Running if !self.is_draining && !self.inboxes[&consumer.channel].is_closing => {
                let goes_on = self.check_cancellations(cx, log, id);
                if goes_on {
                    self.balance(cx, log, id);
                }
            }
            // A delivery that needs no acknowledgement is lost unless it reaches the client.
            Phase::Ending
                if consumer
                    .subscriptions
                    .values()
                    .all(|it| it.has_acks && cx.upstreams.is_stalled(it.channel.upstream)) =>
            {
                self.consumer(id).held.release_out_of_turn();
                self.hand_over(cx, id);
                let Consumer { channel, consume, is_quiet, .. } = self.remove(cx, log, id);
                let ok = basic::CancelOk { consumer_tag: consume.consumer_tag };
                if !is_quiet {
                    cx.out.tell(channel, AMQPClass::Basic(basic::AMQPMethod::CancelOk(ok)));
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
        (id, request): (u64, Request),
        answer: Answer,
    ) {
        // The client may have ended it meanwhile.
        if let Some(consumer) = self.all.get_mut(&id) {
            match request {
                Request::Subscribe(subscription) => {
                    self.handle_subscribed(cx, log, (id, subscription), channel.upstream, answer);
                }
                Request::Cancel(subscription) => {
                    consumer.end_subscription(cx, &mut self.pool, subscription)
                }
                Request::Count { .. } | Request::Flush(_) => {
                    consumer.handle_count(cx, channel.upstream, request, &answer)
                }
                Request::Lock => consumer.handle_lock(cx, channel.upstream, &answer),
            }
            self.advance(cx, log, id);
        }
        self.pool.close_if_spent(cx, channel);
    }

    /// Takes a delivery, or a broker's cancel.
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
            return self.pool.turn_away(cx, source);
        };
        let consumer = self.all.get_mut(&id).expect("a tag names its consumer");
        let own = consumer.subscriptions.get_mut(&subscription).expect("and its subscription");
        // By the address that it came with: a queue link moves a message, and leaves no copy.
        let fate = copies::fate(cx, log, &own.cluster, consumer.consume.queue.as_str(), &deliver);
        let has_acks = own.has_acks;
        own.last_delivery = Some(cx.now);
        self.pool.note_delivered(channel, has_acks);
        match fate {
            Fate::GivenBack if has_acks => {
                self.bound.insert(cx, consumer.consume.queue.as_str());
                // Or it would come again at once.
                consumer.cancel_where(cx, |it| it.channel == channel);
                return self.pool.answer(cx, source, GIVE_BACK);
            }
            Fate::Dropped if has_acks => return self.pool.answer(cx, source, Verb::Ack),
            Fate::Dropped => return,
            Fate::Delivered | Fate::GivenBack => own.unsettled += usize::from(has_acks),
        }
        name_reply_cluster(cx, &own.cluster, &mut content);
        crossed::restore(&mut deliver.exchange, &mut deliver.routing_key, &mut content);
        let cluster = &cx.upstreams[channel.upstream].cluster;
        consumer.note_stream_offset(cluster, &content);
        let is_out_of_turn = consumer.replicas.get(cluster).is_some_and(|it| it.is_out_of_turn);
        let (at, is_renewing) = (cx.now, false);
        let held = Held { source, subscription, has_acks, deliver, content, at, is_renewing };
        let is_renewed = consumer.held.insert(held, is_out_of_turn);
        let (number, is_held) = (consumer.channel, consumer.held.len() > 1);
        self.hand_over(cx, id);
        if is_renewed {
            self.hand_over_all(cx, number);
        }
        self.shed(cx, id);
        if is_held && self.all.values().map(|it| it.held.bytes()).sum::<usize>() > HELD_BYTES {
            let text = "PRECONDITION_FAILED - over 512 MiB wait for this connection's consumers; lower the prefetch";
            cx.out.fail(Failure::Channel(number, Refusal::new(406, text)));
        }
    }

    /// Gives the client what the consumer's prefetch has room for.
    fn hand_over(&mut self, cx: &mut Context, id: u64) {
        let is_open = !self.is_draining && !self.is_room_kept_for_another(id);
        let consumer = self.all.get_mut(&id).expect("the consumer exists");
        let inbox = self.inboxes.get_mut(&consumer.channel).expect("its channel is open");
        let (no_ack, mut count) = (consumer.consume.no_ack, 0);
        if consumer.is_announced && is_open {
            consumer.renew_next(cx, &mut self.pool, inbox);
        }
        while consumer.is_announced
            && (no_ack || is_open && consumer.free_slots(inbox) > 0)
            && let Some(Held { source, subscription, has_acks, deliver, content, .. }) =
                consumer.held.take_next()
        {
            let delivery_tag = match no_ack {
                true => inbox.next_tag(),
                false => inbox.hand(source, Some((id, subscription)), cx.now),
            };
            consumer.unsettled += usize::from(!no_ack);
            if no_ack && has_acks {
                consumer.note_settled(cx.now, subscription);
                self.pool.answer(cx, source, Verb::Ack);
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

    /// Under a channel's prefetch, a renewal would otherwise lose its room to the nearer cluster.
    fn is_room_kept_for_another(&self, id: u64) -> bool {
        let consumer = &self.all[&id];
        let inbox = &self.inboxes[&consumer.channel];
        let others = inbox.consumers.values().filter(|other| **other != id);
        inbox.shared_prefetch > 0
            && consumer.free_slots(inbox)
                <= others.filter(|other| self.all[other].held.await_renewal()).count()
    }

    fn hand_over_all(&mut self, cx: &mut Context, channel: u16) {
        let mut ids = Vec::from_iter(self.inboxes[&channel].consumers.values().copied());
        // The delivery that has waited longest gets the room.
        ids.sort_by_key(|id| self.all[id].held.in_turn().front().map(|held| held.at));
        ids.into_iter().for_each(|id| self.hand_over(cx, id));
    }

    /// Gives a direct reply its tag, and sends it.
    pub(super) fn hand_over_reply(&mut self, cx: &mut Context, mut frame: Frame) {
        if let AMQPClass::Basic(basic::AMQPMethod::Deliver(deliver)) = &mut frame.method {
            deliver.delivery_tag = self.inbox(frame.channel).next_tag();
        }
        cx.out.counters.consumed += 1;
        cx.out.send(frame);
    }

    /// Takes the deliveries that an ack, a nack, a reject or a recover names. They stay counted
    /// against the prefetch until [`Self::settle`].
    pub(super) fn take_settlement(
        &mut self,
        channel: u16,
        method: &basic::AMQPMethod,
    ) -> Result<Settlement, String> {
        self.inbox(channel).take(method)
    }

    /// The client has rolled it back.
    pub(super) fn put_back(&mut self, channel: u16, settlement: Settlement) {
        self.inbox(channel).put_back(settlement);
    }

    pub(super) fn settle(&mut self, cx: &mut Context, channel: u16, settlement: Settlement) {
        let (mut tags, mut ids) = (BTreeMap::<ChannelId, Vec<u64>>::new(), Vec::new());
        let inbox = self.inboxes.get_mut(&channel).expect("an open channel has an inbox");
        for handed in settlement.deliveries.into_values() {
            tags.entry(handed.source.0).or_default().push(handed.source.1);
            let Some((id, subscription)) = handed.consumer else { continue };
            inbox.consumed -= 1;
            if let Some(consumer) = self.all.get_mut(&id) {
                consumer.unsettled -= 1;
                consumer.note_settled(cx.now, subscription);
                if ids.last() != Some(&id) {
                    consumer.make_way(cx, inbox);
                    ids.push(id);
                }
            }
        }
        let is_shared = inbox.shared_prefetch > 0;
        tags.into_iter()
            .for_each(|(id, tags)| self.pool.answer_all(cx, id, &tags, settlement.verb));
        match is_shared {
            true => self.hand_over_all(cx, channel),
            false => ids.into_iter().for_each(|id| self.hand_over(cx, id)),
        }
    }

    /// `refusal` is the broker's, such as for an acknowledgement that is overdue.
    pub(super) fn handle_channel_closed(
        &mut self,
        cx: &mut Context,
        id: ChannelId,
        refusal: Option<Refusal>,
    ) {
        // The session forgets a channel when it closes it.
        let Some(channel) = self.pool.handle_closed(id) else { return };
        for own in self.inboxes[&channel].consumers.values() {
            let consumer = self.all.get_mut(own).expect("an inbox names its consumers");
            consumer.handle_channel_closed(cx.now, id);
        }
        refusal.into_iter().for_each(|refusal| cx.out.fail(Failure::Channel(channel, refusal)));
    }

    /// How soon [`Self::handle_timeout`] is wanted while [`Self::need_attention`].
    pub(super) const ATTENTION: Duration = Duration::from_millis(10);

    pub(super) fn check_invariants(&self, cx: &Context) {
        for (id, consumer) in &self.all {
            let inbox = &self.inboxes[&consumer.channel];
            assert_eq!(inbox.consumers.get(consumer.consume.consumer_tag.as_str()), Some(id));
            assert_eq!(inbox.busy_with == Some(*id), !matches!(consumer.phase, Phase::Running));
            consumer.check_invariants(&self.pool);
        }
        assert_eq!(
            self.inboxes.values().map(|it| it.consumers.len()).sum::<usize>(),
            self.all.len()
        );
        self.pool.check_invariants(cx, |id| self.all.contains_key(&id));
    }
}
