//! The channels of an upstream, and the requests that wait on them.
//!
//! A broker refuses a method by closing its channel, and discards whatever else was sent on it. So each
//! channel has one purpose, and only one request in flight.

use std::collections::VecDeque;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic, channel, queue, tx};
use amq_protocol::types::ShortString;

use super::{UpstreamEvent, UpstreamState, Upstreams};
use crate::session::{Action, CHANNELS, Role, UpstreamId};
use crate::{Frame, Refusal};

/// How many requests may wait on one channel. A further one is answered with [`Answer::Lost`].
const MAX_REQUESTS: usize = 20_000;
/// While other frames arrive on its upstream, a request may take this many confirm timeouts.
const BUSY_TIMEOUTS: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::session) enum Purpose {
    /// Declarations, for all of the client's channels.
    Declare,
    /// The session's own queue counts and locks, which must not wait behind a declaration.
    Inspect,
    /// Checks that the broker is alive.
    Ping,
    /// Consumers and gets.
    Deliver,
    Publish,
    /// Copies of messages for protected queues, or their settlements.
    Copy,
}

/// Who is waiting for the answer to a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::session) enum Requester {
    /// A declaration in progress on that client channel.
    Declaration {
        channel: u16,
        sequence: u64,
    },
    /// A declaration for which the client is no longer waiting.
    LateDeclaration,
    /// That entry of the declaration log.
    Replay(u64),
    /// The message count of that temporary queue, requested at that time.
    Backlog(String, Duration),
    Get {
        channel: u16,
        sequence: u64,
    },
    Consumer(u64, crate::session::consumers::ConsumerRequest),
    Nobody,
}

#[derive(Debug)]
pub(in crate::session) enum Answer {
    Reply(Frame),
    /// The broker refused the request by closing the channel.
    Refused(Refusal),
    /// The broker closed the whole connection because of this request.
    Ended(Refusal),
    /// No reply will come, and the request may or may not have taken effect.
    Lost,
}

#[derive(Debug)]
pub(super) struct UpstreamChannel {
    /// Distinguishes this channel from an earlier one with the same number.
    serial: u64,
    purpose: Purpose,
    /// The requests in order. Only the first has been sent.
    requests: VecDeque<(Requester, AMQPClass)>,
    /// When the first request, or the channel's close, was sent.
    asked: Duration,
    is_closing: bool,
}

impl UpstreamChannel {
    pub(super) fn check_invariants(&self, role: Role) {
        assert!(!self.is_closing || self.requests.is_empty());
        // A resource alarm would stop a consumer that shared its connection with a publisher.
        let publishes = self.purpose == Purpose::Publish;
        let is_anywhere = matches!(self.purpose, Purpose::Ping | Purpose::Declare);
        assert!(is_anywhere || publishes == (role == Role::Publishing));
        assert_eq!(self.purpose == Purpose::Copy, role == Role::Copying);
    }
}

/// Identifies an upstream channel. Unlike a channel number, it is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::session) struct ChannelId {
    pub(in crate::session) upstream: UpstreamId,
    number: u16,
    serial: u64,
}

impl Upstreams {
    fn channel(&self, id: ChannelId) -> Option<&UpstreamChannel> {
        let channel = self.all.get(&id.upstream)?.channels.get(&id.number)?;
        (channel.serial == id.serial && !channel.is_closing).then_some(channel)
    }

    fn channel_mut(&mut self, id: ChannelId) -> &mut UpstreamChannel {
        self.get_mut(id.upstream).channels.get_mut(&id.number).expect("the channel is open")
    }

    /// Returns how many channels the upstream has, and how many its broker allows.
    pub(in crate::session) fn channel_count_and_limit(&self, upstream: UpstreamId) -> (usize, u16) {
        let upstream = &self[upstream];
        (upstream.channels.len(), upstream.broker.map_or(CHANNELS, |broker| broker.channel_max))
    }

    /// Opens a channel. It can be used at once, without waiting for `channel.open-ok`.
    pub(in crate::session) fn open_channel(
        &mut self,
        upstream: UpstreamId,
        purpose: Purpose,
    ) -> Result<ChannelId, Refusal> {
        self.serial += 1;
        let (serial, asked, most) =
            (self.serial, self.now, self.channel_count_and_limit(upstream).1);
        let found = self.get_mut(upstream);
        assert_ne!(found.state, UpstreamState::Closing);
        let number =
            (1..=most).find(|number| !found.channels.contains_key(number)).ok_or_else(|| {
                let text = format!(
                    "NOT_ALLOWED - the connection needs more than a broker's {most} channels"
                );
                Refusal::new(530, text)
            })?;
        let requests = VecDeque::new();
        let channel = UpstreamChannel { serial, purpose, requests, asked, is_closing: false };
        found.channels.insert(number, channel);
        let id = ChannelId { upstream, number, serial };
        self.send(id, AMQPClass::Channel(channel::AMQPMethod::Open(channel::Open {})));
        Ok(id)
    }

    /// Closes a channel, unless it is closed already. The broker requeues its unacknowledged deliveries.
    pub(in crate::session) fn close_channel(&mut self, id: ChannelId) {
        if self.channel(id).is_some() {
            self.send(id, Refusal::new(200, "Goodbye").close_channel());
            let now = self.now;
            let channel = self.channel_mut(id);
            (channel.is_closing, channel.asked) = (true, now);
            let (purpose, requests) = (channel.purpose, std::mem::take(&mut channel.requests));
            self.report_closed(id, purpose, requests, None);
        }
    }

    fn report_closed(
        &mut self,
        id: ChannelId,
        purpose: Purpose,
        requests: VecDeque<(Requester, AMQPClass)>,
        refusal: Option<Refusal>,
    ) {
        let lost = requests.into_iter().map(|(by, _)| UpstreamEvent::Answer(id, by, Answer::Lost));
        self.events.extend(lost);
        self.events.push_back(UpstreamEvent::ChannelClosed(id, purpose, refusal));
    }

    pub(super) fn end_channels(&mut self, upstream: UpstreamId, refusal: Option<&Refusal>) {
        let channels = std::mem::take(&mut self.get_mut(upstream).channels);
        for (number, mut channel) in channels.into_iter().filter(|(_, it)| !it.is_closing) {
            let id = ChannelId { upstream, number, serial: channel.serial };
            let first = channel.requests.front().map(|(_, method)| method);
            if let Some(refusal) =
                refusal.filter(|it| first.is_some_and(|first| it.is_caused_by(first)))
                && let Some((requester, _)) = channel.requests.pop_front()
            {
                self.events.push_back(UpstreamEvent::Answer(
                    id,
                    requester,
                    Answer::Ended(refusal.clone()),
                ));
            }
            self.report_closed(id, channel.purpose, channel.requests, None);
        }
    }

    /// Sends a frame. Does nothing if the channel has closed, which its owner will learn from an event.
    pub(in crate::session) fn send_frame(&mut self, id: ChannelId, frame: Frame) {
        if self.channel(id).is_some() {
            let frame = Frame { channel: id.number, ..frame };
            self.actions.push_back(Action::Upstream(id.upstream, frame));
        }
    }

    pub(in crate::session) fn send(&mut self, id: ChannelId, method: AMQPClass) {
        self.send_frame(id, Frame::new(id.number, method));
    }

    /// Sends `method` once the channel's earlier requests are answered. It gets exactly one
    /// [`UpstreamEvent::Answer`], except for a `basic.qos`, whose reply is not awaited.
    pub(in crate::session) fn request(&mut self, id: ChannelId, by: Requester, method: AMQPClass) {
        if self.channel(id).is_none_or(|channel| channel.requests.len() >= MAX_REQUESTS) {
            return self.events.push_back(UpstreamEvent::Answer(id, by, Answer::Lost));
        }
        let channel = self.channel_mut(id);
        channel.requests.push_back((by, method));
        if channel.requests.len() == 1 {
            self.send_request(id);
        }
    }

    fn send_request(&mut self, id: ChannelId) {
        self.channel_mut(id).asked = self.now;
        while let Some((_, method)) = self.channel_mut(id).requests.front().cloned() {
            let is_awaited = !matches!(method, AMQPClass::Basic(basic::AMQPMethod::Qos(_)));
            self.send(id, method);
            if is_awaited {
                return;
            }
            self.channel_mut(id).requests.pop_front();
        }
    }

    /// Whether a request in flight is the kind of method that caused `refusal`.
    pub(in crate::session) fn is_asking(&self, upstream: UpstreamId, refusal: &Refusal) -> bool {
        let mut first = self[upstream].channels.values().flat_map(|it| it.requests.front());
        first.any(|(_, method)| refusal.is_caused_by(method))
    }

    /// Like [`Self::request`], on the upstream's one channel for `purpose`, which is opened if need be.
    pub(in crate::session) fn request_for(
        &mut self,
        upstream: UpstreamId,
        purpose: Purpose,
        by: Requester,
        method: AMQPClass,
    ) {
        match self.find(upstream, purpose).map_or_else(|| self.open_channel(upstream, purpose), Ok)
        {
            Ok(id) => self.request(id, by, method),
            Err(refusal) => {
                let none = ChannelId { upstream, number: 0, serial: 0 };
                self.events.push_back(UpstreamEvent::Answer(none, by, Answer::Refused(refusal)));
            }
        }
    }

    /// Requests a queue's message and consumer counts, with a passive declare.
    pub(in crate::session) fn inspect(&mut self, upstream: UpstreamId, by: Requester, name: &str) {
        let queue = ShortString::truncated(name);
        let declare = queue::Declare { queue, passive: true, ..Default::default() };
        let declare = AMQPClass::Queue(queue::AMQPMethod::Declare(declare));
        self.request_for(upstream, Purpose::Inspect, by, declare);
    }

    /// Returns a method that changes nothing. Its reply arrives after all that the broker sent earlier on
    /// the channel.
    pub(in crate::session) fn no_op() -> AMQPClass {
        AMQPClass::Channel(channel::AMQPMethod::Flow(channel::Flow { active: true }))
    }

    /// Asks the broker for a sign of life, unless a ping is already in flight.
    pub(in crate::session) fn ping(&mut self, upstream: UpstreamId) {
        if self[upstream].is_open() && self.requesters(upstream, Purpose::Ping).next().is_none() {
            self.request_for(upstream, Purpose::Ping, Requester::Nobody, Self::no_op());
        }
    }

    /// Returns when the ping in flight was sent.
    pub(in crate::session) fn pinged_at(&self, upstream: UpstreamId) -> Option<Duration> {
        let channel = self.channel(self.find(upstream, Purpose::Ping)?)?;
        (!channel.requests.is_empty()).then_some(channel.asked)
    }

    fn find(&self, upstream: UpstreamId, purpose: Purpose) -> Option<ChannelId> {
        let mut channels = self[upstream].channels.iter();
        let (&number, channel) =
            channels.find(|(_, it)| it.purpose == purpose && !it.is_closing)?;
        Some(ChannelId { upstream, number, serial: channel.serial })
    }

    /// Returns who is waiting for an answer on the upstream's one channel for `purpose`.
    pub(in crate::session) fn requesters(
        &self,
        upstream: UpstreamId,
        purpose: Purpose,
    ) -> impl Iterator<Item = &Requester> {
        let channel = self.find(upstream, purpose).and_then(|id| self.channel(id));
        channel.into_iter().flat_map(|channel| &channel.requests).map(|(by, _)| by)
    }

    /// Marks the unanswered requests of `by` as late, because the client is no longer waiting for them.
    pub(in crate::session) fn mark_late(&mut self, by: &Requester) {
        let channels = self.all.values_mut().flat_map(|upstream| upstream.channels.values_mut());
        for (own, _) in channels.flat_map(|it| &mut it.requests).filter(|(own, _)| own == by) {
            *own = Requester::LateDeclaration;
        }
    }

    pub(in crate::session) fn is_idle(&self, id: ChannelId) -> bool {
        self.channel(id).is_none_or(|channel| channel.requests.is_empty())
    }

    /// Whether any of the upstream's channels waits for a reply or is closing.
    pub(in crate::session) fn is_waiting(&self, upstream: UpstreamId) -> bool {
        self[upstream].channels.values().any(|it| it.is_closing || !it.requests.is_empty())
    }

    /// Whether a channel is closing, so that the broker may not have requeued its deliveries yet.
    pub(in crate::session) fn is_closing_a_channel(&self, upstream: UpstreamId) -> bool {
        self[upstream].channels.values().any(|channel| channel.is_closing)
    }

    /// Whether the upstream has taken too long to open, to answer or to close a channel. A reply may be
    /// queued behind deliveries, so an upstream on which frames still arrive gets more time.
    pub(in crate::session) fn is_stalled(&self, upstream: UpstreamId) -> bool {
        let timeout = self.config.confirm_timeout;
        self.all.get(&upstream).is_none_or(|upstream| {
            if !upstream.is_open() {
                return self.now >= upstream.since + timeout;
            }
            let mut waiting =
                upstream.channels.values().filter(|it| it.is_closing || !it.requests.is_empty());
            waiting.any(|channel| {
                self.now >= channel.asked.max(upstream.heard) + timeout
                    || self.now >= channel.asked + timeout * BUSY_TIMEOUTS
            })
        })
    }

    pub(super) fn handle_channel_frame(&mut self, upstream: UpstreamId, frame: Frame) {
        use AMQPClass::{Basic, Channel, Confirm, Tx};
        use {basic::AMQPMethod as B, channel::AMQPMethod as C};

        let number = frame.channel;
        // Both sides may have closed the channel at once.
        let Some(channel) = self[upstream].channels.get(&number) else { return };
        let id = ChannelId { upstream, number, serial: channel.serial };
        let (purpose, is_closing) = (channel.purpose, channel.is_closing);
        match &frame.method {
            close @ Channel(C::Close(_)) => {
                let ok = Frame::new(number, Channel(C::CloseOk(channel::CloseOk {})));
                self.actions.push_back(Action::Upstream(upstream, ok));
                if let Some(refusal) = Refusal::in_close(close).filter(|_| !is_closing) {
                    self.handle_refusal(id, refusal);
                }
            }
            Channel(C::CloseOk(_)) if is_closing => {
                self.get_mut(upstream).channels.remove(&number);
                self.events.push_back(UpstreamEvent::ChannelReleased);
            }
            _ if is_closing => {}
            Basic(B::Ack(_) | B::Nack(_) | B::Return(_) | B::Deliver(_) | B::Cancel(_))
            | Tx(tx::AMQPMethod::CommitOk(_)) => {
                self.events.push_back(UpstreamEvent::Frame(id, purpose, frame));
            }
            Channel(C::OpenOk(_)) | Confirm(_) | Tx(_) | Basic(B::QosOk(_)) => {}
            _ => self.handle_reply(id, frame),
        }
    }

    fn handle_reply(&mut self, id: ChannelId, reply: Frame) {
        // Ignore a reply that no request asked for.
        let Some((requester, _)) = self.channel_mut(id).requests.pop_front() else { return };
        self.send_request(id);
        self.events.push_back(UpstreamEvent::Answer(id, requester, Answer::Reply(reply)));
    }

    fn handle_refusal(&mut self, id: ChannelId, refusal: Refusal) {
        let channel = self.get_mut(id.upstream).channels.remove(&id.number);
        let UpstreamChannel { purpose, mut requests, .. } = channel.expect("the channel is open");
        // A consumer timeout also closes a delivery channel, whatever request happens to be in flight.
        let is_asked = requests.front().is_some_and(|(_, method)| refusal.is_caused_by(method));
        let is_answer = is_asked || purpose != Purpose::Deliver;
        let unasked = match is_answer.then(|| requests.pop_front()).flatten() {
            Some((requester, _)) => {
                self.events.push_back(UpstreamEvent::Answer(
                    id,
                    requester,
                    Answer::Refused(refusal),
                ));
                None
            }
            None => Some(refusal),
        };
        if matches!(purpose, Purpose::Declare | Purpose::Inspect) {
            for (requester, method) in std::mem::take(&mut requests) {
                self.request_for(id.upstream, purpose, requester, method);
            }
        }
        self.report_closed(id, purpose, requests, unasked);
    }
}
