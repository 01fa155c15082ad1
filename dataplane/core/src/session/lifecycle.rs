//! The phases of a session, from the login to the close.
//!
//! A session logs in to one trusted cluster before it sends `connection.open-ok`. It ends in steps, so that
//! nothing in flight is lost: it stops delivering, waits for the confirms of what the client has published,
//! closes its upstreams, and only then sends its last method to the client.

use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, connection};

use super::client_channels::ClientChannels;
use super::context::Context;
use super::handlers::Handlers;
use super::upstreams::UpstreamState;
use crate::Refusal;

/// How long the session may take to find a broker that accepts the login.
const OPEN_LIMIT: Duration = Duration::from_secs(8);
/// How long consumers get to acknowledge what they have, when the edge stops.
const DRAIN_LIMIT: Duration = Duration::from_secs(5);
/// A client that has been silent for this long is assumed to have nothing more in flight.
const QUIET: Duration = Duration::from_millis(100);
/// How long a closing session keeps the client's messages while no broker confirms any.
const FLUSH_LIMIT: Duration = Duration::from_secs(30);
/// The same limit while the messages wait for a single-active pair to open, which may need an operator.
const PAUSE_LIMIT: Duration = Duration::from_secs(900);

/// The `Duration` is when the phase began. The method, if any, is the last that the client will be sent.
#[derive(Clone, Debug, PartialEq)]
enum SessionPhase {
    Opening(Duration),
    Open,
    /// Nothing more is delivered, and the client may finish what it has.
    Draining(Duration),
    /// The client's frames are no longer read. What it has already sent is completed.
    Flushing(Duration, Option<AMQPClass>),
    /// The upstreams are closing, so that the brokers release the client's queues and messages before it is
    /// told.
    Closing(Duration, Option<AMQPClass>),
    Done,
}

#[derive(Debug)]
pub(super) struct Lifecycle {
    phase: SessionPhase,
    /// When the client last sent a frame, or was kept from sending one.
    pub(super) heard: Duration,
    /// Whether the edge is stopping, and so cannot wait out a pause.
    pub(super) is_stopping: bool,
    pub(super) has_lost_client: bool,
    /// When the client's messages last waited for a single-active pair to open.
    last_paused: Duration,
}

impl Lifecycle {
    pub(super) fn new(now: Duration) -> Self {
        Self {
            phase: SessionPhase::Opening(now),
            heard: now,
            is_stopping: false,
            has_lost_client: false,
            last_paused: now,
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.phase == SessionPhase::Open
    }

    pub(super) fn takes_frames(&self) -> bool {
        matches!(self.phase, SessionPhase::Open | SessionPhase::Draining(_))
    }

    pub(super) fn is_flushing(&self) -> bool {
        matches!(self.phase, SessionPhase::Flushing(..))
    }

    pub(super) fn is_serving(&self) -> bool {
        !matches!(self.phase, SessionPhase::Closing(..) | SessionPhase::Done)
    }

    pub(super) fn is_done(&self) -> bool {
        self.phase == SessionPhase::Done
    }

    fn open(&mut self, cx: &mut Context) {
        self.phase = SessionPhase::Open;
        cx.out.send_method(
            0,
            AMQPClass::Connection(connection::AMQPMethod::OpenOk(connection::OpenOk {})),
        );
    }

    pub(super) fn drain(&mut self, now: Duration) {
        if matches!(self.phase, SessionPhase::Opening(_) | SessionPhase::Open) {
            self.phase = SessionPhase::Draining(now);
        }
    }

    /// Begins to end the session. The client is sent `final_method` once its publishes are finished.
    pub(super) fn end(&mut self, now: Duration, final_method: Option<AMQPClass>) {
        if matches!(
            self.phase,
            SessionPhase::Opening(_) | SessionPhase::Open | SessionPhase::Draining(_)
        ) {
            self.phase = SessionPhase::Flushing(now, final_method);
        }
    }

    /// If the client has asked to close, replaces the `close-ok` that it would get with this error.
    pub(super) fn report_failure(&mut self, refusal: Refusal) {
        if let SessionPhase::Flushing(
            _,
            Some(word @ AMQPClass::Connection(connection::AMQPMethod::CloseOk(_))),
        ) = &mut self.phase
        {
            *word = refusal.close_connection();
        }
    }

    /// Whether a wait that began at `since` has reached its limit. Unless the edge is stopping, a pause or
    /// progress in publishing extends the wait.
    fn is_over(&self, cx: &Context, handlers: &Handlers, since: Duration, limit: Duration) -> bool {
        match (self.is_stopping, handlers.publisher.is_paused(cx)) {
            (true, _) => cx.has_passed(since, limit),
            (false, true) => cx.has_passed(since, PAUSE_LIMIT),
            (false, false) => cx.has_passed(
                since.max(self.last_paused).max(handlers.publisher.last_progress()),
                limit,
            ),
        }
    }

    /// Moves to the next phase if the present one is finished. Returns whether it did.
    pub(super) fn advance(
        &mut self,
        cx: &mut Context,
        channels: &ClientChannels,
        handlers: &Handlers,
    ) -> bool {
        if !self.is_open() && handlers.publisher.is_paused(cx) {
            self.last_paused = cx.now;
        }
        match &self.phase {
            SessionPhase::Opening(since) if cx.has_passed(*since, OPEN_LIMIT) => {
                self.end(cx.now, Some(cx.no_cluster_error().close_connection()))
            }
            SessionPhase::Opening(_) if cx.routes.access.is_some() || is_logged_in(cx) => {
                self.open(cx)
            }
            SessionPhase::Opening(_) if log_in(cx) => return false,
            SessionPhase::Opening(_) => {
                self.end(cx.now, Some(cx.no_cluster_error().close_connection()))
            }
            &SessionPhase::Draining(since) => {
                let is_delivering = handlers.consumers.await_unacknowledged_deliveries(|_| true);
                let is_settled =
                    handlers.consumers.are_settled() && !channels.have_open_transactions();
                let is_done =
                    !is_delivering && is_settled && cx.has_passed(since.max(self.heard), QUIET);
                let limit = if is_delivering { FLUSH_LIMIT } else { DRAIN_LIMIT };
                if !is_done && !self.is_over(cx, handlers, since, limit) {
                    return false;
                }
                let refusal = Refusal::new(320, "CONNECTION_FORCED - this edge is stopping");
                self.end(cx.now, Some(refusal.close_connection()));
            }
            SessionPhase::Flushing(since, final_method) => {
                let is_flushed = handlers.publisher.is_empty() && channels.are_idle(handlers);
                // A broker would report the client's error only after all the messages that it had
                // delivered.
                let is_delivering =
                    is_client_error(final_method) && handlers.consumers.await_last_deliveries();
                if !(is_flushed && handlers.publisher.is_idle() && !is_delivering
                    || self.is_over(cx, handlers, *since, FLUSH_LIMIT))
                {
                    return false;
                }
                // If messages were left unconfirmed, a `close-ok` would wrongly tell the client that all is
                // well.
                let failure = || cx.no_cluster_error().close_connection();
                let mut final_method =
                    final_method.clone().map(|word| if is_flushed { word } else { failure() });
                // The brokers hold nothing of a short-lived client's that they must release first.
                if let Some(method) = final_method.take_if(|_| cx.short_life.is_active()) {
                    cx.out.send_method(0, method);
                }
                self.phase = SessionPhase::Closing(cx.now, final_method);
                cx.out.actions.extend(cx.short_life.conclude());
                for id in cx.upstreams.ids(|upstream| upstream.state != UpstreamState::Closing) {
                    match handlers.publisher.is_sending(id) {
                        true => cx.upstreams.abort(id),
                        false => cx.upstreams.close(id),
                    }
                }
            }
            SessionPhase::Closing(since, final_method) => {
                let left = cx.upstreams.ids(|_| true);
                if !left.is_empty() && !cx.has_passed(*since, cx.config.confirm_timeout) {
                    return false;
                }
                left.into_iter().for_each(|id| cx.upstreams.abort(id));
                final_method.iter().for_each(|method| cx.out.send_method(0, method.clone()));
                self.phase = SessionPhase::Done;
            }
            SessionPhase::Open | SessionPhase::Done => return false,
        }
        true
    }
}

/// Whether the connection is closing because of one of the client's methods.
fn is_client_error(final_method: &Option<AMQPClass>) -> bool {
    final_method.as_ref().and_then(Refusal::in_close).is_some_and(|it| it.cause != (0, 0))
}

fn is_logged_in(cx: &Context) -> bool {
    let mut open =
        cx.upstreams.iter().filter(|(_, it)| it.is_open() && it.state == UpstreamState::Active);
    open.any(|(_, it)| cx.decides_login(&it.cluster))
}

/// Tries one cluster after another, giving each the confirm timeout. Returns false once every attempt has
/// failed.
fn log_in(cx: &mut Context) -> bool {
    let mut active = cx.upstreams.iter().filter(|(_, it)| it.state == UpstreamState::Active);
    if active.any(|(_, it)| !cx.has_passed(it.since, cx.config.confirm_timeout)) {
        return true;
    }
    drop(active);
    for cluster in &cx.routes.clusters {
        if cx.decides_login(&cluster.name)
            && cx.upstreams.active(&cluster.name, cx.login_role()).is_none()
            && cx.upstreams.connect(&cx.routes, &cluster.name, cx.login_role()).is_some()
        {
            return true;
        }
    }
    cx.upstreams.iter().next().is_some()
}
