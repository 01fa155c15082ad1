//! A session's beginning and its end.

use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, connection};

use super::Role;
use super::client_channels::ClientChannels;
use super::context::Context;
use super::parts::Parts;
use super::upstreams::State;
use crate::Refusal;

/// How long it may take to find a broker that lets the client in.
const OPEN_LIMIT: Duration = Duration::from_secs(8);
/// How long consumers get to acknowledge what they have, when the edge stops.
const DRAIN_LIMIT: Duration = Duration::from_secs(5);
/// A client that has been silent for this long has nothing more on its way.
const QUIET: Duration = Duration::from_millis(100);
/// How long the messages of a client that has gone are kept while no broker takes any.
const FLUSH_LIMIT: Duration = Duration::from_secs(30);
/// The same while they wait for a single-active pair to open, which may need an operator.
const PAUSE_LIMIT: Duration = Duration::from_secs(900);

/// Each holds when it began.
#[derive(Clone, Debug, PartialEq)]
enum Phase {
    Opening(Duration),
    Open,
    /// No more is delivered, and the client may finish what it has.
    Draining(Duration),
    /// The client is no longer listened to. What it has sent is seen through, and it is told that.
    Flushing(Duration, Option<AMQPClass>),
    /// The brokers let go of its queues and messages first.
    Closing(Duration, Option<AMQPClass>),
    Done,
}

#[derive(Debug)]
pub(super) struct Lifecycle {
    phase: Phase,
    /// When the client last sent a frame, or could not.
    pub(super) heard: Duration,
    /// Whether the edge is stopping, and so cannot wait out a pause.
    pub(super) is_stopping: bool,
    pub(super) has_lost_client: bool,
    /// When its messages last waited for a single-active pair to open.
    last_paused: Duration,
}

impl Lifecycle {
    pub(super) fn new(now: Duration) -> Self {
        Self {
            phase: Phase::Opening(now),
            heard: now,
            is_stopping: false,
            has_lost_client: false,
            last_paused: now,
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    pub(super) fn takes_frames(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Draining(_))
    }

    pub(super) fn is_flushing(&self) -> bool {
        matches!(self.phase, Phase::Flushing(..))
    }

    pub(super) fn is_serving(&self) -> bool {
        !matches!(self.phase, Phase::Closing(..) | Phase::Done)
    }

    pub(super) fn is_done(&self) -> bool {
        self.phase == Phase::Done
    }

    fn let_in(&mut self, cx: &mut Context) {
        self.phase = Phase::Open;
        cx.out
            .tell(0, AMQPClass::Connection(connection::AMQPMethod::OpenOk(connection::OpenOk {})));
    }

    pub(super) fn drain(&mut self, now: Duration) {
        if matches!(self.phase, Phase::Opening(_) | Phase::Open) {
            self.phase = Phase::Draining(now);
        }
    }

    /// The client is sent `last_word` once what it has published is safe.
    pub(super) fn end(&mut self, now: Duration, last_word: Option<AMQPClass>) {
        if matches!(self.phase, Phase::Opening(_) | Phase::Open | Phase::Draining(_)) {
            self.phase = Phase::Flushing(now, last_word);
        }
    }

    /// A client that has asked to close must not hear that all is well.
    pub(super) fn report_failure(&mut self, refusal: Refusal) {
        if let Phase::Flushing(
            _,
            Some(word @ AMQPClass::Connection(connection::AMQPMethod::CloseOk(_))),
        ) = &mut self.phase
        {
            *word = refusal.close_connection();
        }
    }

    /// Whether a wait that began then has reached its limit.
    fn is_over(&self, cx: &Context, parts: &Parts, since: Duration, limit: Duration) -> bool {
        match (self.is_stopping, parts.publisher.is_paused(cx)) {
            (true, _) => cx.has_passed(since, limit),
            (false, true) => cx.has_passed(since, PAUSE_LIMIT),
            (false, false) => cx.has_passed(
                since.max(self.last_paused).max(parts.publisher.last_progress()),
                limit,
            ),
        }
    }

    /// Gives whether it has gone on to another phase.
    pub(super) fn advance(
        &mut self,
        cx: &mut Context,
        channels: &ClientChannels,
        parts: &Parts,
    ) -> bool {
        if !self.is_open() && parts.publisher.is_paused(cx) {
            self.last_paused = cx.now;
        }
        match &self.phase {
            Phase::Opening(since) if cx.has_passed(*since, OPEN_LIMIT) => {
                self.end(cx.now, Some(cx.no_cluster().close_connection()))
            }
            Phase::Opening(_) if cx.routes.access.is_some() || is_logged_in(cx) => self.let_in(cx),
            Phase::Opening(_) if log_in(cx) => return false,
            Phase::Opening(_) => self.end(cx.now, Some(cx.no_cluster().close_connection())),
            &Phase::Draining(since) => {
                let is_delivering = parts.consumers.await_unacknowledged_deliveries(|_| true);
                let is_settled =
                    parts.consumers.are_settled() && !channels.have_open_transactions();
                let is_done =
                    !is_delivering && is_settled && cx.has_passed(since.max(self.heard), QUIET);
                let limit = if is_delivering { FLUSH_LIMIT } else { DRAIN_LIMIT };
                if !is_done && !self.is_over(cx, parts, since, limit) {
                    return false;
                }
                let refusal = Refusal::new(320, "CONNECTION_FORCED - this edge is stopping");
                self.end(cx.now, Some(refusal.close_connection()));
            }
            Phase::Flushing(since, last_word) => {
                let is_flushed = parts.publisher.is_empty() && channels.are_idle(parts);
                // A broker's answer to a fatal mistake comes after all that it had delivered.
                let is_delivering =
                    is_mistake(last_word) && parts.consumers.await_last_deliveries();
                if !(is_flushed && parts.publisher.is_idle() && !is_delivering
                    || self.is_over(cx, parts, *since, FLUSH_LIMIT))
                {
                    return false;
                }
                // A close-ok would say that all is well.
                let failure = || cx.no_cluster().close_connection();
                let last_word =
                    last_word.clone().map(|word| if is_flushed { word } else { failure() });
                self.phase = Phase::Closing(cx.now, last_word);
                for id in cx.upstreams.ids(|upstream| upstream.state != State::Closing) {
                    match parts.publisher.is_sending(id) {
                        true => cx.upstreams.abort(id),
                        false => cx.upstreams.close(id),
                    }
                }
            }
            Phase::Closing(since, last_word) => {
                let left = cx.upstreams.ids(|_| true);
                if !left.is_empty() && !cx.has_passed(*since, cx.config.confirm_timeout) {
                    return false;
                }
                left.into_iter().for_each(|id| cx.upstreams.abort(id));
                last_word.iter().for_each(|method| cx.out.tell(0, method.clone()));
                self.phase = Phase::Done;
            }
            Phase::Open | Phase::Done => return false,
        }
        true
    }
}

/// Whether the connection closes over one of the client's methods.
fn is_mistake(last_word: &Option<AMQPClass>) -> bool {
    last_word.as_ref().and_then(Refusal::in_close).is_some_and(|it| it.cause != (0, 0))
}

fn is_logged_in(cx: &Context) -> bool {
    let mut open = cx.upstreams.iter().filter(|(_, it)| it.is_open() && it.state == State::Active);
    open.any(|(_, it)| cx.decides_login(&it.cluster))
}

/// Tries one cluster after another, each for the confirm timeout. Gives whether there is still hope.
fn log_in(cx: &mut Context) -> bool {
    let mut active = cx.upstreams.iter().filter(|(_, it)| it.state == State::Active);
    if active.any(|(_, it)| !cx.has_passed(it.since, cx.config.confirm_timeout)) {
        return true;
    }
    drop(active);
    for cluster in &cx.routes.clusters {
        if cx.decides_login(&cluster.name)
            && cx.upstreams.active(&cluster.name, Role::Consuming).is_none()
            && cx.upstreams.connect(&cx.routes, &cluster.name, Role::Consuming).is_some()
        {
            return true;
        }
    }
    cx.upstreams.iter().next().is_some()
}
