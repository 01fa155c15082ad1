//! The channels of an upstream. Each has one purpose, and sends one request at a time, since a
//! refusal closes it.

use std::collections::VecDeque;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic, channel, queue, tx};
use amq_protocol::types::ShortString;

use super::{Event, State, Upstreams};
use crate::session::{Action, CHANNELS, Role, UpstreamId};
use crate::{Frame, Refusal};

/// The requests that may wait on one channel, before its upstream is given up.
const REQUESTS: usize = 20_000;
/// How many times the confirm timeout a request may take while its upstream brings other frames.
const BUSY_WAIT: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::session) enum Purpose {
    /// Declarations, for all of the client's channels.
    Declare,
    /// The session's own looks at queues, which must not wait for a declaration.
    Inspect,
    /// Asks whether the broker runs.
    Ping,
    /// Consumers and gets.
    Deliver,
    Publish,
}

/// Who wants a request's answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::session) enum Requester {
    /// A round of declarations, for that channel of the client.
    Declaration {
        channel: u16,
        round: u64,
    },
    /// One of those that the client has been answered for.
    LateDeclaration,
    /// That entry of the declaration log.
    Replay(u64),
    /// The count of that temporary queue, asked for at that time.
    Backlog(String, Duration),
    Get {
        channel: u16,
        round: u64,
    },
    Consumer(u64, crate::session::consumers::Request),
    Nobody,
}

#[derive(Debug)]
pub(in crate::session) enum Answer {
    Reply(Frame),
    /// The broker has closed the channel over it.
    Refused(Refusal),
    /// The broker has closed the connection while this request was at work.
    Ended(Refusal),
    /// Nobody knows whether it took effect.
    Lost,
}

#[derive(Debug)]
pub(super) struct UpstreamChannel {
    /// Tells it from an earlier channel with its number.
    serial: u64,
    purpose: Purpose,
    /// The first has been sent.
    requests: VecDeque<(Requester, AMQPClass)>,
    /// When that was, or when the channel was asked to close.
    asked: Duration,
    is_closing: bool,
}

impl UpstreamChannel {
    pub(super) fn check_invariants(&self, role: Role) {
        assert!(!self.is_closing || self.requests.is_empty());
        // An alarm would stop a consumer that shares its connection with a publisher.
        let publishes = self.purpose == Purpose::Publish;
        assert!(self.purpose == Purpose::Ping || publishes == (role == Role::Publishing));
    }
}

/// A channel, for as long as it lasts.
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

    /// How many channels it has, and how many its broker allows.
    pub(in crate::session) fn channel_use(&self, upstream: UpstreamId) -> (usize, u16) {
        let upstream = &self[upstream];
        (upstream.channels.len(), upstream.broker.map_or(CHANNELS, |broker| broker.channel_max))
    }

    /// The broker's answer is not waited for.
    pub(in crate::session) fn open_channel(
        &mut self,
        upstream: UpstreamId,
        purpose: Purpose,
    ) -> Result<ChannelId, Refusal> {
        self.serial += 1;
        let (serial, asked, most) = (self.serial, self.now, self.channel_use(upstream).1);
        let found = self.get_mut(upstream);
        assert_ne!(found.state, State::Closing);
        let number =
            (1..=most).find(|number| !found.channels.contains_key(number)).ok_or_else(|| {
                let text = format!("NOT_ALLOWED - this needs more than a broker's {most} channels");
                Refusal::new(530, text)
            })?;
        let requests = VecDeque::new();
        let channel = UpstreamChannel { serial, purpose, requests, asked, is_closing: false };
        found.channels.insert(number, channel);
        let id = ChannelId { upstream, number, serial };
        self.send(id, AMQPClass::Channel(channel::AMQPMethod::Open(channel::Open {})));
        Ok(id)
    }

    /// The broker takes back what has not been acknowledged. It may have been closed already.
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
        let lost = requests.into_iter().map(|(by, _)| Event::Answer(id, by, Answer::Lost));
        self.events.extend(lost);
        self.events.push_back(Event::ChannelClosed(id, purpose, refusal));
    }

    pub(super) fn end_channels(&mut self, upstream: UpstreamId, refusal: Option<&Refusal>) {
        let channels = std::mem::take(&mut self.get_mut(upstream).channels);
        for (number, mut channel) in channels.into_iter().filter(|(_, it)| !it.is_closing) {
            let id = ChannelId { upstream, number, serial: channel.serial };
            let first = channel.requests.front().map(|(_, method)| method);
            if let Some(refusal) = refusal.filter(|it| first.is_some_and(|first| it.is_for(first)))
                && let Some((requester, _)) = channel.requests.pop_front()
            {
                self.events.push_back(Event::Answer(id, requester, Answer::Ended(refusal.clone())));
            }
            self.report_closed(id, channel.purpose, channel.requests, None);
        }
    }

    /// Does nothing if the channel has closed, which its owner is about to hear.
    pub(in crate::session) fn send_frame(&mut self, id: ChannelId, frame: Frame) {
        if self.channel(id).is_some() {
            let frame = Frame { channel: id.number, ..frame };
            self.actions.push_back(Action::Upstream(id.upstream, frame));
        }
    }

    pub(in crate::session) fn send(&mut self, id: ChannelId, method: AMQPClass) {
        self.send_frame(id, Frame::new(id.number, method));
    }

    /// Sends `method` after the requests before it. It gets exactly one [`Event::Answer`], unless it is
    /// a `basic.qos`, which is not waited for.
    pub(in crate::session) fn request(&mut self, id: ChannelId, by: Requester, method: AMQPClass) {
        if self.channel(id).is_none_or(|channel| channel.requests.len() >= REQUESTS) {
            return self.events.push_back(Event::Answer(id, by, Answer::Lost));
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

    /// Whether a request that is under way is of the kind that caused `refusal`.
    pub(in crate::session) fn is_asking(&self, upstream: UpstreamId, refusal: &Refusal) -> bool {
        let mut first = self[upstream].channels.values().flat_map(|it| it.requests.front());
        first.any(|(_, method)| refusal.is_for(method))
    }

    /// The same on the upstream's one channel for that purpose.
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
                self.events.push_back(Event::Answer(none, by, Answer::Refused(refusal)));
            }
        }
    }

    /// Asks for a queue's counts.
    pub(in crate::session) fn inspect(&mut self, upstream: UpstreamId, by: Requester, name: &str) {
        let queue = ShortString::truncated(name);
        let look = queue::Declare { queue, passive: true, ..Default::default() };
        let look = AMQPClass::Queue(queue::AMQPMethod::Declare(look));
        self.request_for(upstream, Purpose::Inspect, by, look);
    }

    /// A method that changes nothing, and that the broker answers after what it has sent before.
    pub(in crate::session) fn no_op() -> AMQPClass {
        AMQPClass::Channel(channel::AMQPMethod::Flow(channel::Flow { active: true }))
    }

    /// Asks for a sign of life, unless one is awaited.
    pub(in crate::session) fn ping(&mut self, upstream: UpstreamId) {
        if self[upstream].is_open() && self.requesters(upstream, Purpose::Ping).next().is_none() {
            self.request_for(upstream, Purpose::Ping, Requester::Nobody, Self::no_op());
        }
    }

    fn find(&self, upstream: UpstreamId, purpose: Purpose) -> Option<ChannelId> {
        let mut channels = self[upstream].channels.iter();
        let (&number, channel) =
            channels.find(|(_, it)| it.purpose == purpose && !it.is_closing)?;
        Some(ChannelId { upstream, number, serial: channel.serial })
    }

    /// Who waits for an answer on the upstream's one channel for that purpose.
    pub(in crate::session) fn requesters(
        &self,
        upstream: UpstreamId,
        purpose: Purpose,
    ) -> impl Iterator<Item = &Requester> {
        let channel = self.find(upstream, purpose).and_then(|id| self.channel(id));
        channel.into_iter().flat_map(|channel| &channel.requests).map(|(by, _)| by)
    }

    /// The client has had its answer, so what that round has left unanswered is now overdue.
    pub(in crate::session) fn mark_late(&mut self, by: &Requester) {
        let channels = self.all.values_mut().flat_map(|upstream| upstream.channels.values_mut());
        for (own, _) in channels.flat_map(|it| &mut it.requests).filter(|(own, _)| own == by) {
            *own = Requester::LateDeclaration;
        }
    }

    pub(in crate::session) fn is_idle(&self, id: ChannelId) -> bool {
        self.channel(id).is_none_or(|channel| channel.requests.is_empty())
    }

    /// Whether any of its channels waits for an answer, or is closing.
    pub(in crate::session) fn is_waiting(&self, upstream: UpstreamId) -> bool {
        self[upstream].channels.values().any(|it| it.is_closing || !it.requests.is_empty())
    }

    /// Whether it is still giving back what a closed channel had.
    pub(in crate::session) fn is_closing_a_channel(&self, upstream: UpstreamId) -> bool {
        self[upstream].channels.values().any(|channel| channel.is_closing)
    }

    /// Whether it has been waited for too long: to open, to answer, or to close a channel. An answer
    /// may be behind deliveries, so one that brings frames gets longer.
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
                    || self.now >= channel.asked + timeout * BUSY_WAIT
            })
        })
    }

    pub(super) fn handle_channel_frame(&mut self, upstream: UpstreamId, frame: Frame) {
        use AMQPClass::{Basic, Channel, Confirm, Tx};
        use {basic::AMQPMethod as B, channel::AMQPMethod as C};

        let number = frame.channel;
        // Both sides may have closed it at once.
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
                self.events.push_back(Event::ChannelFree);
            }
            _ if is_closing => {}
            Basic(B::Ack(_) | B::Nack(_) | B::Return(_) | B::Deliver(_) | B::Cancel(_))
            | Tx(tx::AMQPMethod::CommitOk(_)) => {
                self.events.push_back(Event::Frame(id, purpose, frame));
            }
            Channel(C::OpenOk(_)) | Confirm(_) | Tx(_) | Basic(B::QosOk(_)) => {}
            _ => self.handle_reply(id, frame),
        }
    }

    fn handle_reply(&mut self, id: ChannelId, reply: Frame) {
        // A broker that answers what nobody asked is not this session's to judge.
        let Some((requester, _)) = self.channel_mut(id).requests.pop_front() else { return };
        self.send_request(id);
        self.events.push_back(Event::Answer(id, requester, Answer::Reply(reply)));
    }

    fn handle_refusal(&mut self, id: ChannelId, refusal: Refusal) {
        let channel = self.get_mut(id.upstream).channels.remove(&id.number);
        let UpstreamChannel { purpose, mut requests, .. } = channel.expect("the channel is open");
        // An overdue acknowledgement closes a channel too, whatever it is asking.
        let is_asked = requests.front().is_some_and(|(_, method)| refusal.is_for(method));
        let is_answer = is_asked || purpose != Purpose::Deliver;
        let unasked = match is_answer.then(|| requests.pop_front()).flatten() {
            Some((requester, _)) => {
                self.events.push_back(Event::Answer(id, requester, Answer::Refused(refusal)));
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
