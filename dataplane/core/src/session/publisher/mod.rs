//! The client's messages, each kept until a broker has confirmed it.

mod failover;
mod misses;
mod outbox;
mod outcomes;
mod replies;
mod twins;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic, confirm, tx};
use outbox::{Message, Outbox, address};
use outcomes::Outcomes;
use replies::Replies;
pub(super) use replies::{REPLY_TO, name_reply_cluster, take_reply_cluster};
use twins::Twins;

use super::UpstreamId;
use super::backoff::Backoff;
use super::context::{Context, Failure};
use super::declarations::DeclarationLog;
use super::upstreams::{ChannelId, Purpose};
use crate::{Frame, Refusal};

/// How often a message may be lost with its upstream. Past that, it is taken for the cause.
const RESENDS: u32 = 20;

#[derive(Debug, Default)]
pub(super) struct Publisher {
    /// By the client's channel.
    senders: BTreeMap<u16, Sender>,
    outbox: Outbox,
    channels: BTreeMap<ChannelId, PublishChannel>,
    by_use: BTreeMap<(UpstreamId, Use), ChannelId>,
    /// Of each upstream that has been given a message.
    progress: BTreeMap<UpstreamId, Progress>,
    /// The clusters that have blocked or stalled lately.
    suspects: BTreeMap<String, Backoff>,
    twins: Twins,
    outcomes: Outcomes,
    /// Whether the client has been told that it is blocked, or would have been.
    is_blocked: bool,
    /// Whether the driver has a publish that the session would not take.
    has_unread: bool,
    /// When a message was last confirmed or let through by its rate limit.
    last_progress: Duration,
}

/// One client channel's publishes.
#[derive(Debug, Default)]
struct Sender {
    count: u64,
    /// How many there had been when the client asked for confirms.
    confirms_from: Option<u64>,
    /// By their numbers, from 1: how many copies are left, and whether any has been confirmed.
    unfinished: BTreeMap<u64, (usize, bool)>,
    /// Whether a broker has refused one since the last commit.
    was_refused: bool,
    replies: Option<Replies>,
}

/// What an upstream channel publishes. A refusal closes it, and must cost nothing else.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Use {
    /// A client channel's messages: with a key, those to one topic.
    Messages { channel: u16, topic: String, in_transaction: bool },
    /// The twins of every channel, or of one that waits for direct replies.
    Twins(Option<u16>),
}

impl Use {
    fn channel(&self) -> Option<u16> {
        match self {
            Self::Messages { channel, .. } => Some(*channel),
            Self::Twins(channel) => *channel,
        }
    }
}

#[derive(Debug)]
struct PublishChannel {
    used_for: Use,
    sent: u64,
    /// The outbox's id for each tag that has not been confirmed.
    unconfirmed: BTreeMap<u64, u64>,
    /// The last tag before each commit that has not been answered.
    commits: VecDeque<u64>,
    /// By tag, the returns whose confirms have not come.
    returns: BTreeMap<u64, Frame>,
    last_returned: u64,
}

#[derive(Debug, Default)]
struct Progress {
    unconfirmed: usize,
    /// When it last confirmed a message, or was given one with none before it.
    at: Duration,
}

impl Publisher {
    pub(super) fn is_empty(&self) -> bool {
        self.outbox.is_empty()
    }

    /// Whether it has nothing more to send, twins included.
    pub(super) fn is_idle(&self) -> bool {
        self.outbox.is_empty() && self.twins.is_empty()
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    pub(super) fn last_progress(&self) -> Duration {
        self.last_progress
    }

    /// In messages, and in bytes. A message that waits for its twin is held once.
    pub(super) fn size(&self) -> (usize, usize) {
        let (own, twins) = (self.outbox.size(), self.twins.size());
        (own.0.max(twins.0), own.1.max(twins.1))
    }

    pub(super) fn unconfirmed(&self) -> usize {
        self.outbox.size().0
    }

    /// How many messages the channel has published.
    pub(super) fn count(&self, channel: u16) -> u64 {
        self.senders.get(&channel).map_or(0, |sender| sender.count)
    }

    /// Whether a broker has answered for the channel's first `count` messages.
    pub(super) fn has_finished(&self, channel: u16, count: u64) -> bool {
        let first = self.senders.get(&channel).and_then(|it| it.unfinished.first_key_value());
        first.is_none_or(|(number, _)| *number > count)
    }

    pub(super) fn select_confirms(&mut self, channel: u16) {
        let sender = self.senders.entry(channel).or_default();
        sender.confirms_from.get_or_insert(sender.count);
    }

    pub(super) fn has_confirms(&self, channel: u16) -> bool {
        self.senders.get(&channel).is_some_and(|sender| sender.confirms_from.is_some())
    }

    /// Whether a broker has refused a message since the last call.
    pub(super) fn take_refused(&mut self, channel: u16) -> bool {
        std::mem::take(&mut self.senders.entry(channel).or_default().was_refused)
    }

    pub(super) fn handle_unread_publish(&mut self) {
        self.has_unread = true;
    }

    /// Takes a message, which [`Self::dispatch`] then sends. A transaction's messages are dispatched
    /// together, so that a broker takes all or none.
    pub(super) fn add(&mut self, cx: &mut Context, mut frame: Frame, in_transaction: bool) {
        self.has_unread = false;
        let targets = replies::targets(&cx.routes, &mut frame);
        let carrier = twins::choose_carrier(&cx.routes, &mut frame);
        let sender = self.senders.entry(frame.channel).or_default();
        sender.count += 1;
        sender.unfinished.insert(sender.count, (targets.len(), false));
        for only_to in targets {
            let message =
                Message::new(frame.clone(), sender.count, only_to, carrier, in_transaction);
            let id = self.outbox.add(message);
            match cx.routes.access {
                Some(_) => self.outbox.throttle(id),
                None => self.outbox.enqueue(cx, id),
            }
        }
    }

    /// Sends what can go. False if anything has no upstream yet, and so needs [`Self::route`].
    pub(super) fn dispatch(&mut self, cx: &mut Context) -> bool {
        let mut ready = self.outbox.take_ready(cx);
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

    /// The topics whose messages wait for [`Self::admit`], each with how many do.
    pub(super) fn throttled(&self) -> impl Iterator<Item = (&String, usize)> {
        self.outbox.throttled.iter().map(|(topic, ids)| (topic, ids.len()))
    }

    pub(super) fn admit(&mut self, cx: &Context, topic: &str, count: usize) {
        self.last_progress = cx.now;
        for id in self.outbox.admit(topic, count) {
            self.outbox.enqueue(cx, id);
        }
    }

    /// Closes the channels that have messages which are no longer granted.
    pub(super) fn enforce_grants(&self, cx: &mut Context) {
        let Some(access) = &cx.routes.access else { return };
        let refused = self.outbox.messages.values().filter_map(|Message { frame, .. }| {
            Some((frame.channel, access.check_publish(address(frame).0).err()?))
        });
        for (channel, refusal) in BTreeMap::from_iter(refused) {
            cx.out.fail(Failure::Publish(channel, refusal));
        }
    }

    /// Each topic has a channel of its own, so that a broker which refuses one repeats no other's messages.
    /// A transaction has one for all, since it is refused whole.
    fn use_for(cx: &Context, frame: &Frame, in_transaction: bool) -> Use {
        let is_by_topic = cx.routes.access.is_some() && !in_transaction;
        let topic = if is_by_topic { address(frame).0.to_owned() } else { String::new() };
        Use::Messages { channel: frame.channel, topic, in_transaction }
    }

    /// `None` if the broker has no more channels, which ends the session.
    fn channel_for(
        &mut self,
        cx: &mut Context,
        upstream: UpstreamId,
        used_for: Use,
    ) -> Option<ChannelId> {
        let key = (upstream, used_for);
        if let Some(id) = self.by_use.get(&key) {
            return Some(*id);
        }
        let opened = cx.upstreams.open_channel(upstream, Purpose::Publish);
        let id = opened.map_err(|refusal| cx.out.fail(Failure::Connection(refusal))).ok()?;
        let select = match key.1 {
            Use::Messages { in_transaction: true, .. } => {
                AMQPClass::Tx(tx::AMQPMethod::Select(tx::Select {}))
            }
            _ => AMQPClass::Confirm(confirm::AMQPMethod::Select(confirm::Select { nowait: true })),
        };
        cx.upstreams.send(id, select);
        if let Some(replies) = key.1.channel().and_then(|it| self.senders[&it].replies.as_ref()) {
            cx.upstreams.send(id, replies.consume());
        }
        let (used_for, (sent, unconfirmed, commits, returns, last_returned)) =
            (key.1.clone(), Default::default());
        let own = PublishChannel { used_for, sent, unconfirmed, commits, returns, last_returned };
        self.channels.insert(id, own);
        self.by_use.insert(key, id);
        Some(id)
    }

    /// Gives the channel if it must then commit.
    fn transmit(&mut self, cx: &mut Context, upstream: UpstreamId, id: u64) -> Option<ChannelId> {
        self.outbox.replies.remove(&id);
        let message = self.outbox.messages.get_mut(&id).expect("what is unsent is in the outbox");
        message.sent = cx.now;
        let (mut frame, in_transaction) = (message.frame.clone(), message.in_transaction);
        // Or a cluster that lacks its queue would confirm it, and say nothing.
        if let AMQPClass::Basic(basic::AMQPMethod::Publish(publish)) = &mut frame.method {
            publish.mandatory |= message.only_to.is_none();
        }
        let Some(channel) =
            self.channel_for(cx, upstream, Self::use_for(cx, &frame, in_transaction))
        else {
            self.finish(cx, id, false);
            return None;
        };
        if let Some(replies) =
            &mut self.senders.get_mut(&frame.channel).expect("it is open").replies
        {
            replies.note_sent(upstream, &frame, cx.now);
        }
        self.put_on(cx, channel, id, frame);
        in_transaction.then_some(channel)
    }

    /// Publishes on the channel, which then owes a confirm for `id`.
    fn put_on(&mut self, cx: &mut Context, channel: ChannelId, id: u64, frame: Frame) {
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

    /// Takes a confirm, a return or a direct reply. Gives a reply back, for its delivery tag.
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
                self.senders.get_mut(&channel)?.replies.as_mut()?.note_answered(id.upstream);
                return Some(Frame { channel, ..frame });
            }
            _ => return None,
        };
        let answered = own.unconfirmed.extract_if(tags, |_, _| true);
        let ids = Vec::from_iter(answered.map(|(tag, id)| (id, own.returns.remove(&tag))));
        let progress = self.progress.entry(id.upstream).or_default();
        (progress.unconfirmed, progress.at) = (progress.unconfirmed - ids.len(), cx.now);
        self.last_progress = cx.now;
        match own.used_for {
            Use::Twins(_) => {
                let ids = ids.into_iter().map(|(id, _)| id).collect();
                self.handle_twins_confirmed(cx, id.upstream, ids, is_ack)
            }
            Use::Messages { .. } => self.handle_confirmed(cx, log, id.upstream, ids, is_ack),
        }
        self.send_twins(cx, log);
        None
    }

    /// Each message comes with its return, if it had one.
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
            // A message that is not there has gone with its channel.
            match self.outbox.messages.get(&id) {
                Some(Message { only_to: Some(_), .. }) => self.finish(cx, id, is_ack),
                Some(Message { frame, .. }) if is_ack && returned.is_none() => {
                    self.outcomes.note_routed(frame, &cluster, cx.now);
                    self.answer(cx, id, (&pair, &cluster), true);
                }
                Some(_) => {
                    self.handle_missed(cx, log, id, upstream, returned.filter(|_| is_ack));
                }
                None => {}
            }
        }
    }

    /// Passes a cluster's answer on. A confirm waits for the lease, if the pair needs one.
    fn answer(&mut self, cx: &mut Context, id: u64, (pair, cluster): (&str, &str), is_ack: bool) {
        if is_ack && self.outbox.queues.get(pair).is_some_and(|queue| !queue.permits(cluster)) {
            self.outbox.unleased.insert(id, (pair.to_owned(), cluster.to_owned()));
        } else {
            self.finish_or_twin(cx, id, cluster, is_ack);
        }
    }

    /// The message needs nothing more.
    fn finish(&mut self, cx: &mut Context, id: u64, is_ack: bool) {
        let Message { frame, number, .. } = self.outbox.remove(id);
        let sender = self.senders.get_mut(&frame.channel).expect("its messages go with a channel");
        let (copies, was_confirmed) = sender.unfinished.remove(&number).expect("it is unfinished");
        let (left, is_ack) = (copies - 1, is_ack || was_confirmed);
        if left > 0 {
            sender.unfinished.insert(number, (left, is_ack));
            return;
        }
        sender.was_refused |= !is_ack;
        cx.out.woken.insert(frame.channel);
        if is_ack {
            cx.out.counters.published += 1;
            cx.access.count_published(cx.routes.access.as_ref(), address(&frame).0);
        }
        if let Some(from) = sender.confirms_from {
            let (delivery_tag, multiple) = (number - from, false);
            let confirm = match is_ack {
                true => basic::AMQPMethod::Ack(basic::Ack { delivery_tag, multiple }),
                false => {
                    basic::AMQPMethod::Nack(basic::Nack { delivery_tag, multiple, requeue: false })
                }
            };
            cx.out.tell(frame.channel, AMQPClass::Basic(confirm));
        }
    }

    /// What the channel had not confirmed is sent again, unless the broker has refused it.
    pub(super) fn handle_channel_closed(
        &mut self,
        cx: &mut Context,
        id: ChannelId,
        refusal: Option<Refusal>,
    ) {
        let own = self.channels.remove(&id).expect("a channel closes once");
        self.by_use.retain(|_, other| *other != id);
        self.progress.entry(id.upstream).or_default().unconfirmed -= own.unconfirmed.len();
        let Use::Messages { channel, .. } = own.used_for else {
            return self.take_back_twins(cx, own, refusal.as_ref());
        };
        if let Some(refusal) = &refusal
            && self.take_back_offers(cx, id.upstream, &own, refusal)
        {
            return;
        }
        let is_put_off = refusal.as_ref().is_some_and(|it| self.put_off(cx, id.upstream, it));
        // Such as a publish to no exchange.
        if let Some(refusal) = refusal.filter(|_| !is_put_off) {
            self.discard(channel);
            return cx.out.fail(Failure::Publish(channel, refusal));
        }
        let mut repeated = 0;
        for id in own.unconfirmed.into_values() {
            match self.outbox.messages.get_mut(&id) {
                Some(Message { only_to: Some(_), .. }) => self.finish(cx, id, false),
                Some(message) if message.resends == RESENDS => {
                    let text = format!(
                        "CONNECTION_FORCED - a message was sent {RESENDS} times more, and never confirmed"
                    );
                    cx.out.fail(Failure::Connection(Refusal::new(320, text)));
                    self.finish(cx, id, false);
                }
                Some(message) => {
                    message.resends += u32::from(!is_put_off);
                    repeated += 1;
                    self.outbox.enqueue(cx, id);
                }
                None => {}
            }
        }
        cx.out.counters.resent += repeated as u64;
        self.lose_replies(cx, id.upstream, channel, repeated);
    }

    pub(super) fn handle_upstream_closed(&mut self, upstream: UpstreamId) {
        self.progress.remove(&upstream);
        self.outbox.leave(upstream);
    }

    /// Drops the channel's messages that no broker has confirmed.
    pub(super) fn discard(&mut self, channel: u16) {
        self.outbox.discard(channel);
        self.senders.entry(channel).and_modify(|sender| sender.unfinished.clear());
    }

    pub(super) fn close_channel(&mut self, cx: &mut Context, channel: u16) {
        self.discard(channel);
        self.senders.remove(&channel);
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
        let own = self.channels.values().filter(|it| matches!(it.used_for, Use::Messages { .. }));
        let sent = own.flat_map(|channel| channel.unconfirmed.values().copied());
        self.outbox.check_invariants(sent.chain(self.twins.awaited()));
        let unfinished = self.senders.values().flat_map(|sender| sender.unfinished.values());
        assert_eq!(unfinished.map(|(copies, _)| copies).sum::<usize>(), self.outbox.size().0);
    }
}
