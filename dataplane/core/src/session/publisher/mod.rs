//! Publishes the client's messages, and keeps each one until a broker has confirmed it.
//!
//! Messages go upstream with publisher confirms (or in a transaction), whether or not the client asked for
//! confirms. If an upstream is lost, its unconfirmed messages are sent again, so delivery is at least once.
//! The client's confirms are numbered by its own channel, whichever cluster they came from.
//!
//! A message takes these steps:
//!
//! 1. [`Publisher::add`] puts it in the [`outbox`], in line for one pair.
//! 2. [`Publisher::route`], in [`failover`], chooses that pair's upstream.
//! 3. [`Publisher::dispatch`] sends it.
//! 4. [`Publisher::handle_frame`] takes the broker's answer. A return or a nack goes on to [`unqueued`].
//! 5. If it may be in a protected queue, the [`Copier`] gives the pair's other cluster a copy. Under exchange
//!    federation, [`site_copies`] may publish the message itself there.
//! 6. [`Publisher::finish`] drops it, and sends the client its ack or nack.

mod failover;
mod outbox;
mod protected;
mod replies;
mod routing_history;
mod site_copies;
mod unqueued;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic, confirm, tx};
pub(super) use outbox::address;
use outbox::{Message, Outbox};
use replies::ReplyConsumer;
pub(super) use replies::{REPLY_TO, tag_reply_address, untag_reply_address};
use routing_history::RoutingHistory;
use site_copies::SiteCopies;

use super::UpstreamId;
use super::backoff::Backoff;
use super::context::{Context, Failure};
use super::copier::Copier;
use super::declarations::DeclarationLog;
use super::upstreams::{ChannelId, Purpose};
use crate::{Frame, Refusal};

/// How many times a message may be resent. After that it is assumed to cause the failures, and the
/// connection is closed.
const MAX_RESENDS: u32 = 20;

#[derive(Debug, Default)]
pub(super) struct Publisher {
    /// By the client's channel number.
    client_channels: BTreeMap<u16, ChannelPublishes>,
    outbox: Outbox,
    channels: BTreeMap<ChannelId, PublishChannel>,
    by_use: BTreeMap<(UpstreamId, ChannelUse), ChannelId>,
    /// For each upstream that has been given a message.
    progress: BTreeMap<UpstreamId, ConfirmProgress>,
    /// The clusters that have blocked or stalled recently, and are avoided for a while.
    suspects: BTreeMap<String, Backoff>,
    copies: SiteCopies,
    pub(super) copier: Copier,
    history: RoutingHistory,
    /// Whether the client has been sent `connection.blocked`, or would have been if it accepted that.
    is_blocked: bool,
    /// Whether the driver has left a publish unread because the window is full.
    has_unread: bool,
    /// When a message was last confirmed or let through by its rate limit.
    last_progress: Duration,
}

/// One client channel's publishes.
#[derive(Debug, Default)]
struct ChannelPublishes {
    count: u64,
    /// The value of `count` when the client sent `confirm.select`.
    confirms_from: Option<u64>,
    /// The messages that the client has no answer for, by their number from 1. Each has the number of its
    /// outbox entries left, and whether any was confirmed. Only a direct reply can have several entries.
    unfinished: BTreeMap<u64, (usize, bool)>,
    /// Whether a broker has refused a message since the last commit.
    was_refused: bool,
    replies: Option<ReplyConsumer>,
}

/// What an upstream channel publishes. Uses are kept apart because a refused publish closes its channel,
/// which must not affect other messages.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum ChannelUse {
    /// The messages of one client channel. With an application's key, only those for one topic.
    Messages { channel: u16, topic: String, in_transaction: bool },
    /// The site copies of all client channels, or of one channel that consumes direct replies.
    SiteCopies(Option<u16>),
}

impl ChannelUse {
    fn channel(&self) -> Option<u16> {
        match self {
            Self::Messages { channel, .. } => Some(*channel),
            Self::SiteCopies(channel) => *channel,
        }
    }
}

#[derive(Debug)]
struct PublishChannel {
    used_for: ChannelUse,
    sent: u64,
    /// The outbox id of each unconfirmed message, by its confirm tag.
    unconfirmed: BTreeMap<u64, u64>,
    /// The last tag before each commit that has not been answered.
    commits: VecDeque<u64>,
    /// The returns whose confirms have not arrived yet, by confirm tag.
    returns: BTreeMap<u64, Frame>,
    last_returned: u64,
}

#[derive(Debug, Default)]
struct ConfirmProgress {
    unconfirmed: usize,
    /// When the upstream last confirmed a message, or was given one while none was unconfirmed.
    at: Duration,
    /// How many confirms in a row have each come within a tenth of the confirm timeout.
    prompt_confirms: usize,
}

impl Publisher {
    pub(super) fn is_empty(&self) -> bool {
        self.outbox.is_empty()
    }

    /// Whether nothing is left to send, including copies and their settlements.
    pub(super) fn is_idle(&self) -> bool {
        self.outbox.is_empty() && self.copies.is_empty() && self.copier.is_idle()
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    pub(super) fn last_progress(&self) -> Duration {
        self.last_progress
    }

    /// Returns how much is buffered, in messages and in bytes. A message and its copy count once.
    pub(super) fn size(&self) -> (usize, usize) {
        let all = [self.outbox.size(), self.copies.size(), self.copier.size()];
        all.into_iter().fold((0, 0), |most, size| (most.0.max(size.0), most.1.max(size.1)))
    }

    pub(super) fn unconfirmed(&self) -> usize {
        self.outbox.size().0
    }

    /// Returns how many messages the channel has published.
    pub(super) fn count(&self, channel: u16) -> u64 {
        self.client_channels.get(&channel).map_or(0, |publishes| publishes.count)
    }

    /// Whether a broker has answered for the channel's first `count` messages.
    pub(super) fn has_finished(&self, channel: u16, count: u64) -> bool {
        let first =
            self.client_channels.get(&channel).and_then(|it| it.unfinished.first_key_value());
        first.is_none_or(|(number, _)| *number > count)
    }

    pub(super) fn select_confirms(&mut self, channel: u16) {
        let publishes = self.client_channels.entry(channel).or_default();
        publishes.confirms_from.get_or_insert(publishes.count);
    }

    pub(super) fn has_confirms(&self, channel: u16) -> bool {
        self.client_channels
            .get(&channel)
            .is_some_and(|publishes| publishes.confirms_from.is_some())
    }

    /// Whether a broker has refused a message since the last call.
    pub(super) fn take_refused(&mut self, channel: u16) -> bool {
        std::mem::take(&mut self.client_channels.entry(channel).or_default().was_refused)
    }

    pub(super) fn handle_unread_publish(&mut self) {
        self.has_unread = true;
    }

    /// Accepts a message, which [`Self::dispatch`] then sends. A transaction's messages are dispatched
    /// together, so that a broker takes all or none.
    pub(super) fn add(&mut self, cx: &mut Context, mut frame: Frame, in_transaction: bool) {
        self.has_unread = false;
        cx.short_life.count_publish();
        let targets = replies::targets(&cx.routes, &mut frame);
        let copy_method = site_copies::choose_copy_method(&cx.routes, &mut frame);
        let publishes = self.client_channels.entry(frame.channel).or_default();
        publishes.count += 1;
        publishes.unfinished.insert(publishes.count, (targets.len(), false));
        for (frame, only_to) in std::iter::repeat_n(frame, targets.len()).zip(targets) {
            let message =
                Message::new(frame, publishes.count, only_to, copy_method, in_transaction);
            let id = self.outbox.add(message);
            match cx.routes.access {
                Some(_) => self.outbox.throttle(id),
                None => self.outbox.enqueue(cx, id),
            }
        }
    }

    /// Sends the messages that are ready. Returns false if any has no upstream yet, and so needs
    /// [`Self::route`].
    pub(super) fn dispatch(&mut self, cx: &mut Context) -> bool {
        self.advance_copier(cx);
        let copier = &mut self.copier;
        let mut ready =
            self.outbox.take_ready(cx, |cluster, frame| copier.obstacle(cx, cluster, frame));
        for id in self.outbox.replies.clone() {
            match self.reply_upstream(cx, id) {
                Some(upstream) if cx.upstreams[upstream].is_open() => ready.push((upstream, id)),
                Some(_) => {}
                None => self.finish(cx, id, false),
            }
        }
        self.transmit_all(cx, ready);
        self.outbox.queues.values().all(|queue| queue.unsent.is_empty() || queue.upstream.is_some())
    }

    fn transmit_all(&mut self, cx: &mut Context, mut ready: Vec<(UpstreamId, u64)>) {
        ready.sort_by_key(|(_, id)| *id);
        let mut commits = BTreeSet::new();
        for (upstream, id) in ready {
            commits.extend(self.transmit(cx, upstream, id));
        }
        for id in commits {
            let channel = self.channels.get_mut(&id).expect("it has just been used");
            channel.commits.push_back(channel.sent);
            cx.upstreams.send(id, AMQPClass::Tx(tx::AMQPMethod::Commit(tx::Commit {})));
        }
    }

    /// Returns the topics whose messages wait for [`Self::admit`], each with the number waiting.
    pub(super) fn throttled(&self) -> impl Iterator<Item = (&String, usize)> {
        self.outbox.throttled.iter().map(|(topic, ids)| (topic, ids.len()))
    }

    pub(super) fn admit(&mut self, cx: &Context, topic: &str, count: usize) {
        self.last_progress = cx.now;
        for id in self.outbox.admit(topic, count) {
            self.outbox.enqueue(cx, id);
        }
    }

    /// Closes each channel that has a pending message for an exchange that the key no longer grants.
    pub(super) fn enforce_grants(&self, cx: &mut Context) {
        let Some(access) = &cx.routes.access else { return };
        let refused = self.outbox.messages.values().filter_map(|Message { frame, .. }| {
            Some((frame.channel, access.check_publish(address(frame).0).err()?))
        });
        for (channel, refusal) in BTreeMap::from_iter(refused) {
            cx.out.fail(Failure::Publish(channel, refusal));
        }
    }

    /// With a key, each topic gets its own upstream channel, so that a refusal for one topic does not cause
    /// resends for another. A transaction uses one channel for all topics, since it succeeds or fails as a
    /// whole.
    fn use_for(cx: &Context, frame: &Frame, in_transaction: bool) -> ChannelUse {
        let is_by_topic = cx.routes.access.is_some() && !in_transaction;
        let topic = if is_by_topic { address(frame).0.to_owned() } else { String::new() };
        ChannelUse::Messages { channel: frame.channel, topic, in_transaction }
    }

    /// Returns the upstream channel for that use, and opens it if need be. `None` if the broker allows no
    /// more channels, which ends the session.
    fn channel_for(
        &mut self,
        cx: &mut Context,
        upstream: UpstreamId,
        used_for: ChannelUse,
    ) -> Option<ChannelId> {
        let key = (upstream, used_for);
        if let Some(id) = self.by_use.get(&key) {
            return Some(*id);
        }
        let opened = cx.upstreams.open_channel(upstream, Purpose::Publish);
        let id = opened.map_err(|refusal| cx.out.fail(Failure::Connection(refusal))).ok()?;
        let select = match key.1 {
            ChannelUse::Messages { in_transaction: true, .. } => {
                AMQPClass::Tx(tx::AMQPMethod::Select(tx::Select {}))
            }
            _ => AMQPClass::Confirm(confirm::AMQPMethod::Select(confirm::Select { nowait: true })),
        };
        cx.upstreams.send(id, select);
        if let Some(replies) =
            key.1.channel().and_then(|it| self.client_channels[&it].replies.as_ref())
        {
            cx.upstreams.send(id, replies.consume());
        }
        let (used_for, (sent, unconfirmed, commits, returns, last_returned)) =
            (key.1.clone(), Default::default());
        let own = PublishChannel { used_for, sent, unconfirmed, commits, returns, last_returned };
        self.channels.insert(id, own);
        self.by_use.insert(key, id);
        Some(id)
    }

    /// Sends one message. Returns its channel if that now needs a `tx.commit`.
    fn transmit(&mut self, cx: &mut Context, upstream: UpstreamId, id: u64) -> Option<ChannelId> {
        self.outbox.replies.remove(&id);
        let message = self.outbox.messages.get_mut(&id).expect("what is unsent is in the outbox");
        message.sent = cx.now;
        let (mut frame, in_transaction) = (message.frame.clone(), message.in_transaction);
        // Without `mandatory`, a cluster that lacks the queue would confirm the message and silently drop
        // it.
        if let AMQPClass::Basic(basic::AMQPMethod::Publish(publish)) = &mut frame.method {
            publish.mandatory |= message.only_to.is_none();
        }
        if !self.put_id_on(cx, upstream, id, &mut frame) {
            self.finish(cx, id, false);
            return None;
        }
        let Some(channel) =
            self.channel_for(cx, upstream, Self::use_for(cx, &frame, in_transaction))
        else {
            self.finish(cx, id, false);
            return None;
        };
        if let Some(replies) =
            &mut self.client_channels.get_mut(&frame.channel).expect("it is open").replies
        {
            replies.note_sent(upstream, &frame, cx.now);
        }
        self.publish_on(cx, channel, id, frame);
        in_transaction.then_some(channel)
    }

    /// Publishes `frame` on an upstream channel, and records that a confirm for `id` is due.
    fn publish_on(&mut self, cx: &mut Context, channel: ChannelId, id: u64, frame: Frame) {
        let own = self.channels.get_mut(&channel).expect("it has just been chosen");
        own.sent += 1;
        own.unconfirmed.insert(own.sent, id);
        let progress = self.progress.entry(channel.upstream).or_default();
        if progress.unconfirmed == 0 {
            progress.at = cx.now;
        }
        progress.unconfirmed += 1;
        cx.upstreams.send_frame(channel, frame);
    }

    /// Handles a confirm, a return or a direct reply. A direct reply is handed back, because
    /// [`Consumers`](super::consumers::Consumers) must give it a delivery tag.
    pub(super) fn handle_frame(
        &mut self,
        cx: &mut Context,
        log: &DeclarationLog,
        id: ChannelId,
        frame: Frame,
    ) -> Option<Frame> {
        use basic::AMQPMethod::{Ack, Deliver, Nack, Return};

        let own = self.channels.get_mut(&id).expect("a channel is known until it closes");
        let up_to = |tag: u64, multiple: bool| if multiple { 0..=tag } else { tag..=tag };
        let (tags, is_ack) = match &frame.method {
            AMQPClass::Basic(Ack(ack)) => (up_to(ack.delivery_tag, ack.multiple), true),
            AMQPClass::Basic(Nack(nack)) => (up_to(nack.delivery_tag, nack.multiple), false),
            AMQPClass::Tx(_) => (0..=own.commits.pop_front()?, true),
            AMQPClass::Basic(Return(_)) => {
                let frame = Frame { channel: own.used_for.channel()?, ..frame };
                self.handle_return(cx, id, frame);
                return None;
            }
            AMQPClass::Basic(Deliver(_)) => {
                let channel = own.used_for.channel()?;
                self.client_channels
                    .get_mut(&channel)?
                    .replies
                    .as_mut()?
                    .note_answered(id.upstream);
                return Some(Frame { channel, ..frame });
            }
            _ => return None,
        };
        let answered = own.unconfirmed.extract_if(tags, |_, _| true);
        let ids = Vec::from_iter(answered.map(|(tag, id)| (id, own.returns.remove(&tag))));
        let progress = self.progress.entry(id.upstream).or_default();
        let oldest = ids.first().and_then(|(id, _)| self.outbox.messages.get(id));
        let sent = oldest.map_or(progress.at, |message| message.sent);
        progress.prompt_confirms = match cx.has_passed(sent, cx.config.confirm_timeout / 10) {
            true => 0,
            false => progress.prompt_confirms.saturating_add(1),
        };
        (progress.unconfirmed, progress.at) = (progress.unconfirmed - ids.len(), cx.now);
        self.last_progress = cx.now;
        match own.used_for {
            ChannelUse::SiteCopies(_) => {
                let ids = ids.into_iter().map(|(id, _)| id).collect();
                self.handle_copies_confirmed(cx, id.upstream, ids, is_ack)
            }
            ChannelUse::Messages { .. } => self.handle_confirmed(cx, log, id.upstream, ids, is_ack),
        }
        self.send_copies(cx, log);
        None
    }

    /// Handles a broker's ack or nack of some messages. Each id comes with the message's return, if it had
    /// one.
    fn handle_confirmed(
        &mut self,
        cx: &mut Context,
        log: &DeclarationLog,
        upstream: UpstreamId,
        ids: Vec<(u64, Option<Frame>)>,
        is_ack: bool,
    ) {
        let (pair, cluster) =
            (cx.upstreams[upstream].pair.clone(), cx.upstreams[upstream].cluster.clone());
        self.suspects.remove(&cluster);
        let is_leased = self.outbox.queues.get_mut(&pair).is_none_or(|queue| {
            queue.backoff = Backoff::default();
            queue.permits(&cluster)
        });
        let flows = cx.upstreams[upstream].blocked.is_none() && (is_leased || !is_ack);
        if flows && self.is_blocked && self.block_reason(cx).is_none() {
            self.set_blocked(cx, None);
        }
        for (id, returned) in ids {
            // A message that is not in the outbox was dropped with its client channel.
            match self.outbox.messages.get(&id) {
                Some(Message { only_to: Some(_), .. }) => self.finish(cx, id, is_ack),
                Some(Message { frame, .. }) if is_ack && returned.is_none() => {
                    self.history.note_routed(frame, &cluster, cx.now);
                    self.copy_or_answer(cx, id, (&pair, &cluster));
                }
                Some(_) => {
                    self.handle_unqueued(cx, log, id, upstream, returned.filter(|_| is_ack));
                }
                None => {}
            }
        }
    }

    /// Passes a cluster's ack or nack on. For a single-active pair, an ack is held until the lease is held.
    fn answer(&mut self, cx: &mut Context, id: u64, (pair, cluster): (&str, &str), is_ack: bool) {
        if is_ack && self.outbox.queues.get(pair).is_some_and(|queue| !queue.permits(cluster)) {
            self.outbox.unleased.insert(id, (pair.to_owned(), cluster.to_owned()));
        } else {
            self.finish_or_copy(cx, id, cluster, is_ack);
        }
    }

    /// Removes the message from the outbox, and sends the client its ack or nack if it asked for confirms.
    fn finish(&mut self, cx: &mut Context, id: u64, is_ack: bool) {
        let Message { frame, number, .. } = self.outbox.remove(id);
        let publishes =
            self.client_channels.get_mut(&frame.channel).expect("its messages go with a channel");
        let (entries, was_confirmed) =
            publishes.unfinished.remove(&number).expect("it is unfinished");
        let (left, is_ack) = (entries - 1, is_ack || was_confirmed);
        if left > 0 {
            publishes.unfinished.insert(number, (left, is_ack));
            return;
        }
        publishes.was_refused |= !is_ack;
        cx.out.runnable.insert(frame.channel);
        if is_ack {
            cx.out.counters.published += 1;
            cx.access.count_published(cx.routes.access.as_ref(), address(&frame).0);
        }
        if let Some(from) = publishes.confirms_from {
            let (delivery_tag, multiple) = (number - from, false);
            let confirm = match is_ack {
                true => basic::AMQPMethod::Ack(basic::Ack { delivery_tag, multiple }),
                false => {
                    basic::AMQPMethod::Nack(basic::Nack { delivery_tag, multiple, requeue: false })
                }
            };
            cx.out.send_method(frame.channel, AMQPClass::Basic(confirm));
        }
    }

    /// Resends the messages that a closed upstream channel had not confirmed. If the broker closed it to
    /// refuse a publish, closes the client's channel instead.
    pub(super) fn handle_channel_closed(
        &mut self,
        cx: &mut Context,
        id: ChannelId,
        refusal: Option<Refusal>,
    ) {
        let own = self.channels.remove(&id).expect("a channel closes once");
        self.by_use.retain(|_, other| *other != id);
        self.progress.entry(id.upstream).or_default().unconfirmed -= own.unconfirmed.len();
        let ChannelUse::Messages { channel, .. } = own.used_for else {
            return self.take_back_copies(cx, own, refusal.as_ref());
        };
        if let Some(refusal) = &refusal
            && self.take_back_offers(cx, id.upstream, &own, refusal)
        {
            return;
        }
        let is_deferred =
            refusal.as_ref().is_some_and(|it| self.defer_refused(cx, id.upstream, it));
        // The client's own error, such as a publish to an exchange that does not exist.
        if let Some(refusal) = refusal.filter(|_| !is_deferred) {
            self.discard(channel);
            return cx.out.fail(Failure::Publish(channel, refusal));
        }
        let mut repeated = 0;
        for id in own.unconfirmed.into_values() {
            match self.outbox.messages.get_mut(&id) {
                Some(Message { only_to: Some(_), .. }) => self.finish(cx, id, false),
                Some(message) if message.resends == MAX_RESENDS => {
                    let text = format!(
                        "CONNECTION_FORCED - a message was resent {MAX_RESENDS} times and never confirmed"
                    );
                    cx.out.fail(Failure::Connection(Refusal::new(320, text)));
                    self.finish(cx, id, false);
                }
                Some(message) => {
                    message.resends += u32::from(!is_deferred);
                    repeated += 1;
                    self.outbox.enqueue(cx, id);
                }
                None => {}
            }
        }
        cx.out.counters.resent += repeated as u64;
        self.lose_replies(cx, id.upstream, channel, repeated);
    }

    pub(super) fn handle_upstream_closed(&mut self, cx: &Context, upstream: UpstreamId) {
        self.copier.handle_upstream_closed(cx, upstream);
        self.progress.remove(&upstream);
        self.outbox.leave(upstream);
    }

    /// Drops the channel's messages that no broker has confirmed.
    pub(super) fn discard(&mut self, channel: u16) {
        self.outbox.discard(channel);
        self.client_channels.entry(channel).and_modify(|publishes| publishes.unfinished.clear());
    }

    pub(super) fn close_channel(&mut self, cx: &mut Context, channel: u16) {
        self.discard(channel);
        self.client_channels.remove(&channel);
        for (_, id) in self.by_use.extract_if(.., |(_, it), _| it.channel() == Some(channel)) {
            cx.upstreams.close_channel(id);
        }
    }

    pub(super) fn check_invariants(&self, cx: &Context) {
        for (upstream, progress) in &self.progress {
            let channels = self.channels.iter().filter(|(id, _)| id.upstream == *upstream);
            let unconfirmed: usize = channels.map(|(_, it)| it.unconfirmed.len()).sum();
            assert_eq!(progress.unconfirmed, unconfirmed);
        }
        assert!(self.channels.keys().all(|id| cx.upstreams.get(id.upstream).is_some()));
        assert!(self.by_use.values().all(|id| self.channels.contains_key(id)));
        let own =
            self.channels.values().filter(|it| matches!(it.used_for, ChannelUse::Messages { .. }));
        let sent = own.flat_map(|channel| channel.unconfirmed.values().copied());
        self.outbox
            .check_invariants(sent.chain(self.copies.awaited()).chain(self.copier.awaited()));
        let unfinished =
            self.client_channels.values().flat_map(|publishes| publishes.unfinished.values());
        assert_eq!(unfinished.map(|(entries, _)| entries).sum::<usize>(), self.outbox.size().0);
    }
}
