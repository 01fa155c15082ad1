//! One client's AMQP connection, spread over a route's clusters so that they look like one broker.
//!
//! For each cluster a session opens up to two **upstreams**: a consuming connection, which owns the
//! queues and never publishes, and a publishing one, always with confirms.
//!
//! ```text
//!                             ┌─ Publisher ────┐
//! client ── ClientChannels ───┼─ Consumers ────┼─── Upstreams ── brokers
//!                             └─ Declarations ─┘
//! ```
//!
//! Each part owns its state. All of them may use the [`Context`], which holds the upstreams and the
//! access policy. This module passes the upstreams' events to the parts, and carries out their failures.

mod access_policy;
mod backoff;
mod client_channels;
mod consumers;
mod context;
mod declarations;
mod interface;
mod lifecycle;
mod parts;
mod publisher;
mod retirement;
mod round;
mod upstreams;

use std::collections::BTreeMap;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, connection};
use client_channels::ClientChannels;
use consumers::Consumers;
use context::{Context, Failure};
use declarations::Declarations;
pub use interface::{
    Action, Activity, BrokerInfo, CHANNELS, Counters, Loss, QueueInfo, QueueType, Role,
    SessionConfig, UpstreamId,
};
use lifecycle::Lifecycle;
use parts::{Parts, connect_everywhere};
use upstreams::{Answer, ChannelId, Departure, Event, Purpose, Requester, State, Upstreams};

use crate::{Frame, Health, Refusal, RouteTable};

/// What may wait, in messages and in bytes, before the client's next publish is left unread.
const WINDOW: (usize, usize) = (4_096, 4 << 20);
/// How many times that a client may have which has nowhere to publish for now, if it consumes or its
/// pair is paused. Its acknowledgements, or its close, come behind those publishes.
const WIDE_WINDOW: usize = 16;
/// How often a session with nothing to wait for is given the time.
const IDLE_INTERVAL: Duration = Duration::from_millis(500);

/// A client's connection, as a state machine without I/O.
///
/// The driver sets the time with [`Self::at`], calls one of the `handle_` methods, and then does what
/// [`Self::poll_action`] gives. It calls [`Self::handle_timeout`] within [`Self::poll_timeout`], until
/// [`Self::is_done`].
#[derive(Debug)]
pub struct Session {
    cx: Context,
    lifecycle: Lifecycle,
    channels: ClientChannels,
    parts: Parts,
    /// The upstreams that a reset is replacing.
    resetting: Vec<UpstreamId>,
    /// Whether the edge's sessions together hold more than they should.
    is_memory_short: bool,
    /// Whether the client waits for a broker to take its new secret.
    is_updating_secret: bool,
}

impl Session {
    /// Begins to log in. The client is sent `connection.open-ok` once a broker has let it in.
    pub fn new(config: SessionConfig, routes: RouteTable, now: Duration) -> Self {
        let (upstreams, (access, out, channels, parts)) =
            (Upstreams::new(config, now), Default::default());
        let cx = Context { config, routes, now, upstreams, access, out, serial: 0 };
        let (lifecycle, resetting) = (Lifecycle::new(now), Vec::new());
        let mut this = Self {
            cx,
            lifecycle,
            channels,
            parts,
            resetting,
            is_memory_short: false,
            is_updating_secret: false,
        };
        this.handle_timeout();
        this
    }

    /// Sets the time for the calls that follow.
    pub fn at(&mut self, now: Duration) -> &mut Self {
        (self.cx.now, self.cx.upstreams.now) = (now, now);
        self
    }

    /// Makes a consumer's timeout close its channel with 406, so that a cancel always means a deletion.
    pub fn close_on_timeout(&mut self) {
        self.parts.consumers.closes_on_timeout = true;
    }

    /// Takes a frame from the client. See [`Self::wants_frames`] and [`Self::wants_publishes`].
    pub fn handle_client_frame(&mut self, frame: Frame) {
        use connection::AMQPMethod::{Close, CloseOk, UpdateSecret};

        self.lifecycle.heard = self.cx.now;
        let mut refuse = |code: u16, text: &str| {
            self.cx.out.refuse(0, Refusal::new(code, text).of(&frame.method))
        };
        match (&frame.method, frame.channel) {
            (AMQPClass::Connection(Close(_)), 0) => {
                self.lifecycle
                    .end(self.cx.now, Some(AMQPClass::Connection(CloseOk(connection::CloseOk {}))));
            }
            _ if !self.lifecycle.takes_frames() => {}
            (AMQPClass::Connection(UpdateSecret(_)), 0) => {
                self.is_updating_secret = true;
                if !self.cx.upstreams.update_secret(frame) {
                    self.confirm_secret();
                }
            }
            (AMQPClass::Connection(_), _) | (_, 0) => {
                refuse(504, "CHANNEL_ERROR - that method does not belong on that channel")
            }
            _ => self.channels.handle_frame(&mut self.cx, &mut self.parts, frame),
        }
        self.run();
    }

    /// The client's next frame is a publish, which waits for [`Self::wants_publishes`].
    pub fn handle_unread_publish(&mut self) {
        self.lifecycle.heard = self.cx.now;
        self.parts.publisher.handle_unread_publish();
    }

    /// The client has sent its last. What it published is still seen through.
    pub fn handle_client_gone(&mut self) {
        self.lifecycle.has_lost_client = !self.lifecycle.is_stopping;
        self.lifecycle.end(self.cx.now, None);
        self.handle_timeout();
    }

    /// The client takes nothing more. What it has sent is still read.
    pub fn handle_client_deaf(&mut self) {
        self.lifecycle.has_lost_client = !self.lifecycle.is_stopping;
        self.lifecycle.drain(self.cx.now);
        self.parts.consumers.drain(&mut self.cx);
        self.handle_timeout();
    }

    /// The edge is stopping: finishes what is in flight, and then closes.
    pub fn handle_shutdown(&mut self) {
        self.lifecycle.is_stopping = true;
        self.handle_client_deaf();
    }

    /// Closes the client's connection with an error, once what it has published is safe.
    pub fn handle_error(&mut self, refusal: Refusal) {
        self.cx.out.fail(Failure::Connection(refusal));
        self.run();
    }

    /// The same at once. What the client has sent and no broker has confirmed is dropped.
    pub fn handle_fatal_error(&mut self, refusal: Refusal) {
        self.abandon_all();
        self.handle_error(refusal);
    }

    /// Takes new directions.
    pub fn handle_routes(&mut self, routes: RouteTable) {
        self.cx.routes = routes;
        if self.is_serving() {
            self.cx.upstreams.follow(&self.cx.routes);
            self.parts.consumers.enforce_grants(&mut self.cx);
            self.parts.publisher.handle_routes(&mut self.cx);
        }
        self.handle_timeout();
    }

    /// Says, for each single-active pair that it publishes to, whether the lease on its open cluster is
    /// held. Call it before each batch of frames.
    pub fn handle_leases(&mut self, is_held: impl FnMut(&str, &str) -> bool) {
        if self.parts.publisher.handle_leases(is_held) {
            self.handle_timeout();
        }
    }

    /// Lets that many of a topic's [throttled](Self::throttled) messages go.
    pub fn handle_allowance(&mut self, topic: &str, count: usize) {
        self.parts.publisher.admit(&self.cx, topic, count);
        self.run();
    }

    /// Replaces every connection that can be replaced at no loss, and so restarts the consumers.
    pub fn handle_reset(&mut self) {
        self.resetting =
            self.cx.upstreams.ids(|it| it.state == State::Active && it.departure.is_none());
        self.resetting
            .iter()
            .for_each(|id| self.cx.upstreams.set_departure(*id, Some(Departure::Reset)));
        self.handle_timeout();
    }

    /// The answer to [`Action::Describe`], or `None` if there is none.
    pub fn handle_description(&mut self, queue: &str, info: Option<QueueInfo>) {
        self.parts.consumers.handle_description(queue, info);
        self.handle_timeout();
    }

    /// Says whether the edge's sessions together hold more than they should.
    pub fn handle_memory(&mut self, is_short: bool) {
        self.is_memory_short = is_short;
    }

    /// A broker has let the upstream in.
    pub fn handle_upstream_opened(&mut self, id: UpstreamId, broker: BrokerInfo) {
        // Here and below, the driver may have read it before the session ended the upstream.
        if self.cx.upstreams.get(id).is_some() {
            self.cx.upstreams.handle_opened(id, broker);
            self.handle_timeout();
        }
    }

    /// Takes a frame from a broker.
    pub fn handle_upstream_frame(&mut self, id: UpstreamId, frame: Frame) {
        if self.cx.upstreams.get(id).is_some() {
            let is_about_connection = frame.channel == 0;
            if let AMQPClass::Connection(connection::AMQPMethod::UpdateSecretOk(_)) = frame.method {
                self.confirm_secret();
            }
            self.cx.upstreams.handle_frame(id, frame);
            if self.run() || is_about_connection {
                self.handle_timeout();
            }
        }
    }

    /// Call it for each upstream before [`Self::handle_timeout`].
    pub fn handle_upstream_activity(&mut self, id: UpstreamId, activity: Activity) {
        if self.cx.upstreams.get(id).is_some() {
            self.cx.upstreams.handle_activity(id, activity);
        }
    }

    /// The upstream has ended, or could not be made.
    pub fn handle_upstream_lost(&mut self, id: UpstreamId, loss: &Loss) {
        let Some(upstream) = self.cx.upstreams.get(id) else { return };
        let refusal = loss
            .refusal
            .clone()
            .filter(|it| !it.is_brokers_fault() && upstream.state != State::Closing);
        let is_the_clients = refusal.as_ref().is_some_and(|refusal| match upstream.is_open() {
            // The part that has asked decides what a request's refusal means.
            true => !self.cx.upstreams.is_asking(id, refusal),
            // A key has been verified, and the cluster may yet get its user.
            false => {
                self.cx.routes.access.is_none()
                    && self.cx.decides_login(&upstream.cluster)
                    && (self.cx.upstreams.iter())
                        .all(|(_, it)| !it.is_open() || !self.cx.decides_login(&it.cluster))
            }
        });
        // Whatever the broker took offence at must not be sent again.
        if let Some(refusal) = refusal.filter(|_| is_the_clients) {
            self.abandon_all();
            self.cx.out.fail(Failure::Connection(refusal));
        }
        self.cx.upstreams.handle_lost(id, loss);
        self.handle_timeout();
    }

    /// Does whatever is due.
    pub fn handle_timeout(&mut self) {
        self.run();
        self.cx.upstreams.handle_timeout();
        self.dispatch();
        if self.is_memory_short && self.lifecycle.has_lost_client && self.is_alarmed() {
            // A blocked broker forgets such a client's messages too.
            self.abandon_all();
            self.fail(self.cx.no_cluster());
        }
        if self.lifecycle.is_flushing() {
            self.parts.consumers.wind_down(&mut self.cx);
        } else if self.lifecycle.takes_frames() && !self.wants_frames() {
            self.lifecycle.heard = self.cx.now;
        }
        let steps: [fn(&mut Context, &mut Parts); 6] = [
            |cx, Parts { declarations: Declarations { temporary, log, .. }, consumers, .. }| {
                let foreign = consumers.foreign_temporary_queues(log);
                temporary.count(cx, log, &foreign, |queue, id| consumers.reading(queue, id));
            },
            retirement::advance,
            |cx, parts| parts.publisher.leave_upstreams(cx),
            connect_everywhere,
            |cx, parts| parts.consumers.handle_timeout(cx, &mut parts.declarations.log),
            |cx, parts| parts.publisher.route(cx, &parts.declarations.log),
        ];
        for step in steps {
            if self.is_serving() {
                step(&mut self.cx, &mut self.parts);
                self.dispatch();
            }
        }
        self.cx.out.woken.extend(self.channels.numbers());
        self.run();
    }

    /// The next thing to be done.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.cx.upstreams.poll_action().or_else(|| self.cx.out.actions.pop_front())
    }

    /// How soon [`Self::handle_timeout`] is wanted.
    pub fn poll_timeout(&self) -> Duration {
        let (upstreams, Parts { publisher, consumers, declarations }) =
            (&self.cx.upstreams, &self.parts);
        let is_busy = !self.lifecycle.is_open()
            || !publisher.is_idle()
            || upstreams.iter().any(|(_, it)| !it.is_open() || it.state == State::Closing)
            || !self.channels.are_idle(&self.parts);
        let intervals = [
            (is_busy, self.cx.config.confirm_timeout / 40),
            (
                consumers.need_attention() || publisher.throttled().next().is_some(),
                Consumers::ATTENTION,
            ),
            (declarations.temporary.is_counting(), declarations::COUNT_INTERVAL),
        ];
        intervals
            .into_iter()
            .filter(|(applies, _)| *applies)
            .fold(IDLE_INTERVAL, |least, (_, it)| least.min(it))
    }

    /// Takes what it has done since the last call.
    pub fn poll_counters(&mut self) -> Counters {
        std::mem::take(&mut self.cx.out.counters)
    }

    /// The same for each topic of a key. One that it has only begun to use has zeros.
    pub fn poll_usage(&mut self) -> BTreeMap<String, Counters> {
        self.cx.access.take_usage()
    }

    /// Whether the client may be read, up to its next publish.
    pub fn wants_frames(&self) -> bool {
        self.lifecycle.takes_frames() && self.channels.waiting_bytes() < WINDOW.1
    }

    /// Whether it may be read further. It is how a full buffer pushes back.
    pub fn wants_publishes(&self) -> bool {
        let Parts { publisher, consumers, .. } = &self.parts;
        let is_held_up = publisher.is_blocked() || self.cx.routes.has_nowhere_to_publish();
        let is_wide = is_held_up && (!consumers.is_empty() || publisher.is_paused(&self.cx));
        let (times, messages) = (if is_wide { WIDE_WINDOW } else { 1 }, publisher.size().0);
        self.wants_frames()
            && !(is_held_up && self.is_memory_short)
            && messages < WINDOW.0 * times
            && self.held_bytes() < WINDOW.1 * times
    }

    /// Whether its messages can go nowhere because of the brokers, and not of a pause.
    pub fn is_alarmed(&self) -> bool {
        let routes = &self.cx.routes;
        (self.parts.publisher.is_blocked()
            || routes.has_nowhere_to_publish() && !routes.publish.is_empty())
            && !self.parts.publisher.is_paused(&self.cx)
    }

    /// The size of what the client has sent, and the brokers have yet to take.
    pub fn held_bytes(&self) -> usize {
        self.parts.publisher.size().1 + self.channels.waiting_bytes()
    }

    /// The messages that no broker has confirmed yet.
    pub fn unconfirmed(&self) -> usize {
        self.parts.publisher.unconfirmed()
    }

    /// The topics whose messages wait for [`Self::handle_allowance`], each with how many do.
    pub fn throttled(&self) -> Vec<(String, usize)> {
        self.parts.publisher.throttled().map(|(topic, count)| (topic.clone(), count)).collect()
    }

    /// Refuses if the client has a key that does not let it publish to `exchange`.
    pub fn check_publish(&self, exchange: &str) -> Result<(), Refusal> {
        self.cx.routes.access.iter().try_for_each(|access| access.check_publish(exchange))
    }

    /// The clusters that it is connected to in that role.
    pub fn clusters(&self, role: Role) -> impl Iterator<Item = &str> {
        let all = self.cx.upstreams.iter().map(|(_, upstream)| upstream);
        let own =
            all.filter(move |it| it.role == role && it.is_open() && it.state == State::Active);
        own.map(|upstream| upstream.cluster.as_str())
    }

    /// The clusters that take its messages, one for each pair.
    pub fn publishes_to(&self) -> impl Iterator<Item = &str> {
        self.parts.publisher.upstreams().map(|id| self.cx.upstreams[id].cluster.as_str())
    }

    /// Whether the last reset is complete, but for what the client has yet to settle or be answered.
    pub fn is_reset(&self) -> bool {
        self.cx.upstreams.iter().all(|(id, upstream)| match upstream.state {
            State::Active => {
                upstream.is_open()
                    && upstream.departure.is_none_or(|(_, why)| why != Departure::Reset)
            }
            _ if !self.resetting.contains(&id) => true,
            State::Retiring => {
                !self.cx.upstreams.is_waiting(id) && !self.parts.publisher.is_sending(id)
            }
            State::Closing => false,
        })
    }

    /// Whether it has not begun to close its upstreams.
    pub fn is_serving(&self) -> bool {
        self.lifecycle.is_serving()
    }

    /// Whether it is over, once the last actions have been taken.
    pub fn is_done(&self) -> bool {
        self.lifecycle.is_done()
    }

    /// Panics if the parts disagree with themselves or with each other. It is slow, and for tests.
    pub fn check_invariants(&self) {
        assert!(self.cx.out.failures.is_empty() && self.cx.out.woken.is_empty(), "work was left");
        self.cx.upstreams.check_invariants();
        self.channels.check_invariants();
        self.parts.publisher.check_invariants(&self.cx);
        self.parts.consumers.check_invariants(&self.cx);
        self.parts.declarations.check_invariants(&self.cx);
    }

    fn confirm_secret(&mut self) {
        if std::mem::take(&mut self.is_updating_secret) {
            let ok = connection::AMQPMethod::UpdateSecretOk(connection::UpdateSecretOk {});
            self.cx.out.tell(0, AMQPClass::Connection(ok));
        }
    }

    fn abandon_all(&mut self) {
        for number in Vec::from_iter(self.channels.numbers()) {
            self.channels.abandon(&mut self.cx, &mut self.parts, number);
        }
    }

    /// Goes on until only time or a frame can take it further. Gives whether something has happened
    /// that all parts must look at.
    fn run(&mut self) -> bool {
        let mut is_news = false;
        loop {
            is_news |= self.dispatch();
            let (cx, parts) = (&mut self.cx, &mut self.parts);
            if !self.lifecycle.is_serving() {
                cx.out.woken.clear();
            } else if let Some(number) = cx.out.woken.pop_first() {
                if self.channels.step(cx, parts, number) {
                    cx.out.woken.insert(number);
                }
                continue;
            } else if !parts.publisher.dispatch(cx) {
                parts.publisher.route(cx, &parts.declarations.log);
            }
            let has_work = cx.upstreams.has_events()
                || !cx.out.woken.is_empty()
                || !cx.out.failures.is_empty();
            if !has_work && !self.lifecycle.advance(cx, &self.channels, parts) {
                return is_news;
            }
        }
    }

    /// Carries out the parts' failures, and gives the upstreams' events to the parts.
    fn dispatch(&mut self) -> bool {
        let mut is_news = false;
        loop {
            let (cx, parts) = (&mut self.cx, &mut self.parts);
            match cx.out.failures.pop_front() {
                Some(Failure::Channel(number, refusal)) => {
                    self.channels.fail(cx, parts, number, refusal, false)
                }
                Some(Failure::Publish(number, refusal)) => {
                    self.channels.fail(cx, parts, number, refusal, true)
                }
                Some(Failure::Connection(refusal)) => self.fail(refusal),
                None => match cx.upstreams.poll_event() {
                    Some(event) => is_news |= self.handle_event(event),
                    None => return is_news,
                },
            }
        }
    }

    /// A broker ignores what follows a fatal error. What came before it is still seen through.
    fn fail(&mut self, refusal: Refusal) {
        if refusal.cause != (0, 0) {
            Vec::from_iter(self.channels.numbers())
                .into_iter()
                .for_each(|it| self.channels.forget_waiting(it));
        }
        self.lifecycle.end(self.cx.now, Some(refusal.close_connection()));
        self.lifecycle.report_failure(refusal);
        self.parts.consumers.wind_down(&mut self.cx);
    }

    fn handle_event(&mut self, event: Event) -> bool {
        let (cx, Parts { publisher, consumers, declarations }) = (&mut self.cx, &mut self.parts);
        match event {
            Event::Frame(id, Purpose::Publish, frame) => {
                let reply = publisher.handle_frame(cx, &declarations.log, id, frame);
                reply.into_iter().for_each(|reply| consumers.hand_over_reply(cx, reply));
            }
            Event::Frame(id, _, frame) => {
                consumers.handle_frame(cx, &mut declarations.log, id, frame)
            }
            Event::Answer(id, by, answer) => return self.handle_answer(id, by, answer),
            Event::ChannelClosed(id, purpose, refusal) => {
                match purpose {
                    Purpose::Publish => publisher.handle_channel_closed(cx, id, refusal),
                    Purpose::Deliver => consumers.handle_channel_closed(cx, id, refusal),
                    Purpose::Declare | Purpose::Inspect | Purpose::Ping => {}
                }
                return true;
            }
            Event::ChannelFree => return true,
            Event::Closed { id, was_active, was_silent } => {
                publisher.handle_upstream_closed(id);
                let cluster = cx.upstreams[id].cluster.clone();
                if was_active && cx.upstreams[id].role == Role::Consuming {
                    declarations.log.lose(&cluster, None);
                }
                let is_up = cx.routes.cluster(&cluster).is_some_and(|it| it.health == Health::Up);
                let lost = declarations.temporary.handle_lost(id, &cluster, was_silent && is_up);
                if let Some(refusal) = lost.filter(|_| self.lifecycle.is_open()) {
                    cx.out.fail(Failure::Connection(refusal));
                }
                return true;
            }
        }
        false
    }

    fn handle_answer(&mut self, id: ChannelId, by: Requester, answer: Answer) -> bool {
        let (cx, Parts { consumers, declarations, .. }) = (&mut self.cx, &mut self.parts);
        let cluster = cx.upstreams[id.upstream].cluster.clone();
        match by {
            Requester::Declaration { channel, round } => {
                declarations.handle_answer(cx, (channel, round), (id.upstream, &cluster), answer);
                return false;
            }
            Requester::Get { channel, round } => {
                consumers.handle_got(cx, &declarations.log, (channel, round), id, answer)
            }
            Requester::Consumer(consumer, request) => {
                consumers.handle_answer(cx, &mut declarations.log, id, (consumer, request), answer);
            }
            Requester::Backlog(queue, at) => {
                declarations.temporary.handle_count(id.upstream, &queue, at, &answer)
            }
            Requester::Replay(entry) => {
                declarations.log.handle_replayed(cx, &cluster, entry, &answer);
                return !cx.upstreams.is_waiting(id.upstream);
            }
            Requester::LateDeclaration => return true,
            Requester::Nobody => {}
        }
        cx.upstreams[id.upstream].departure.is_some()
    }
}
