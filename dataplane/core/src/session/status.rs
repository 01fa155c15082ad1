//! What a driver may ask a session: whether to read from the client, and what to show.

use super::upstreams::{ReplaceReason, UpstreamState};
use super::{Handlers, Role, Session};
use crate::Refusal;

/// How much may be unconfirmed, in messages and in bytes, before the client's next publish is left unread.
const PUBLISH_WINDOW: (usize, usize) = (4_096, 4 << 20);
/// The window is this many times larger for a client that has nowhere to publish, if it also consumes or
/// its pair is paused. Its acknowledgements, or its close, are in the socket behind those publishes.
const WIDE_WINDOW_FACTOR: usize = 16;

impl Session {
    /// Whether the driver may read from the client, up to its next publish.
    pub fn wants_frames(&self) -> bool {
        self.lifecycle.takes_frames() && self.channels.waiting_bytes() < PUBLISH_WINDOW.1
    }

    /// Whether the driver may read publishes too. This is how a full buffer pushes back on the client.
    pub fn wants_publishes(&self) -> bool {
        let Handlers { publisher, consumers, .. } = &self.handlers;
        let is_held_up = publisher.is_blocked() || self.cx.routes.has_nowhere_to_publish();
        let is_wide = is_held_up && (!consumers.is_empty() || publisher.is_paused(&self.cx));
        let (times, messages) = (if is_wide { WIDE_WINDOW_FACTOR } else { 1 }, publisher.size().0);
        self.wants_frames()
            && !(is_held_up && self.is_memory_short)
            && messages < PUBLISH_WINDOW.0 * times
            && self.held_bytes() < PUBLISH_WINDOW.1 * times
    }

    /// Whether the session holds messages that only the client's commit can release.
    pub fn holds_transaction(&self) -> bool {
        self.channels.hold_transactions()
    }

    /// Whether the route has protected queues, for which messages are copied.
    pub fn makes_copies(&self) -> bool {
        !self.cx.routes.protection.is_empty()
    }

    /// Whether the client's publishes are blocked.
    pub fn is_blocked(&self) -> bool {
        self.handlers.publisher.is_blocked()
    }

    /// Whether messages have nowhere to go because the brokers are blocked or out of reach, and not because
    /// a pair is paused.
    pub fn is_alarmed(&self) -> bool {
        let routes = &self.cx.routes;
        (self.handlers.publisher.is_blocked()
            || routes.has_nowhere_to_publish() && !routes.publish.is_empty())
            && !self.handlers.publisher.is_paused(&self.cx)
    }

    /// Returns the size of what the client has sent and the brokers have not yet accepted.
    fn held_bytes(&self) -> usize {
        self.handlers.publisher.size().1 + self.channels.waiting_bytes()
    }

    /// Returns the number of messages that no broker has confirmed yet.
    pub fn unconfirmed(&self) -> usize {
        self.handlers.publisher.unconfirmed()
    }

    /// Returns the topics whose messages wait for [`Self::handle_rate_grant`], each with the number
    /// waiting.
    pub fn throttled(&self) -> Vec<(String, usize)> {
        self.handlers.publisher.throttled().map(|(topic, count)| (topic.clone(), count)).collect()
    }

    /// Returns an error if the client's key does not allow it to publish to `exchange`.
    pub fn check_publish(&self, exchange: &str) -> Result<(), Refusal> {
        self.cx.routes.access.iter().try_for_each(|access| access.check_publish(exchange))
    }

    /// Returns the clusters to which the session has an open upstream in that role.
    pub fn clusters(&self, role: Role) -> impl Iterator<Item = &str> {
        let all = self.cx.upstreams.iter().map(|(_, upstream)| upstream);
        let own = all
            .filter(move |it| it.role == role && it.is_open() && it.state == UpstreamState::Active);
        own.map(|upstream| upstream.cluster.as_str())
    }

    /// Returns the clusters that take the client's messages, one for each pair.
    pub fn publishes_to(&self) -> impl Iterator<Item = &str> {
        self.handlers.publisher.upstreams().map(|id| self.cx.upstreams[id].cluster.as_str())
    }

    /// Whether the last [reset](Self::handle_reset) is complete. An old upstream may still be open, for
    /// deliveries that the client has not settled or direct replies that it awaits.
    pub fn is_reset(&self) -> bool {
        self.cx.upstreams.iter().all(|(id, upstream)| match upstream.state {
            UpstreamState::Active => {
                upstream.is_open()
                    && upstream.replacement.is_none_or(|(_, why)| why != ReplaceReason::Reset)
            }
            _ if !self.resetting.contains(&id) => true,
            UpstreamState::Retiring => {
                !self.cx.upstreams.is_waiting(id) && !self.handlers.publisher.is_sending(id)
            }
            UpstreamState::Closing => false,
        })
    }

    /// Whether the session has not yet begun to close its upstreams.
    pub fn is_serving(&self) -> bool {
        self.lifecycle.is_serving()
    }

    /// Whether the session has ended. The driver must still carry out the remaining actions.
    pub fn is_done(&self) -> bool {
        self.lifecycle.is_done()
    }

    /// Panics if the session's state is inconsistent. It is slow, and meant for tests.
    pub fn check_invariants(&self) {
        assert!(
            self.cx.out.failures.is_empty() && self.cx.out.runnable.is_empty(),
            "work was left undone"
        );
        self.cx.upstreams.check_invariants();
        self.channels.check_invariants();
        self.handlers.publisher.check_invariants(&self.cx);
        self.handlers.consumers.check_invariants(&self.cx);
        self.handlers.declarations.check_invariants(&self.cx);
    }
}
