//! A session's beginning and its end.

use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, connection};

use super::legs::State;
use super::{Role, Session};
use crate::Refusal;

/// How long it may take to find a broker that lets the client in.
const OPEN_LIMIT: Duration = Duration::from_secs(8);
/// How long consumers get to acknowledge what they have, when the edge stops.
const DRAIN_LIMIT: Duration = Duration::from_secs(5);
/// A client that has been silent for this long has nothing more on its way.
const QUIET: Duration = Duration::from_millis(100);
/// How long the messages of a client that has gone are kept for a broker to take.
const FLUSH_LIMIT: Duration = Duration::from_secs(30);
/// What may wait, in messages and in bytes, before the client is no longer read.
const WINDOW: (usize, usize) = (4_096, 4 << 20);

/// Each holds when it began.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Phase {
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

impl Session {
    /// Whether the client may be read. It is how a full buffer pushes back.
    pub fn wants_frames(&self) -> bool {
        // A message that waits for its twin is in both, and is held once.
        let (own, twins) = (self.outbox.size(), self.twins.size());
        let (messages, bytes) = (own.0.max(twins.0), own.1.max(twins.1));
        self.takes_frames() && messages < WINDOW.0 && bytes + self.waiting_bytes < WINDOW.1
    }

    pub(super) fn takes_frames(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Draining(_))
    }

    /// Whether it has not begun to close its legs.
    pub fn is_serving(&self) -> bool {
        !matches!(self.phase, Phase::Closing(..) | Phase::Done)
    }

    /// Whether it is over, once the last actions have been taken.
    pub fn is_done(&self) -> bool {
        self.phase == Phase::Done
    }

    /// The client has gone. What it published is still seen through.
    pub fn client_gone(&mut self) {
        self.end(None);
    }

    /// Closes the client's connection with an error, once what it has published is safe.
    pub fn fail(&mut self, refusal: Refusal) {
        self.end(Some(refusal.close_connection()));
    }

    /// The edge is stopping: finishes what is in flight, and then closes.
    pub fn drain(&mut self) {
        if matches!(self.phase, Phase::Opening(_) | Phase::Open) {
            self.phase = Phase::Draining(self.now);
            self.tick();
        }
    }

    /// Rebuilds every connection, and so restarts the consumers.
    pub fn reset(&mut self) {
        self.reset_at = self.serial;
        for id in self.leg_ids() {
            self.retire(id);
        }
        self.tick();
    }

    /// Whether the last reset is complete.
    pub fn is_reset(&self) -> bool {
        self.legs.iter().all(|(id, leg)| *id > self.reset_at && leg.is_open)
    }

    pub(super) fn end(&mut self, last_word: Option<AMQPClass>) {
        if matches!(self.phase, Phase::Opening(_) | Phase::Open | Phase::Draining(_)) {
            self.phase = Phase::Flushing(self.now, last_word);
            self.see_to_phase();
        }
    }

    pub(super) fn let_in(&mut self) {
        if matches!(self.phase, Phase::Opening(_)) {
            self.phase = Phase::Open;
            self.tell(
                0,
                AMQPClass::Connection(connection::AMQPMethod::OpenOk(connection::OpenOk {})),
            );
        }
    }

    pub(super) fn no_cluster(&self) -> Refusal {
        Refusal::new(
            320,
            format!("CONNECTION_FORCED - no cluster can be reached; {}", self.course.reason),
        )
    }

    pub(super) fn see_to_phase(&mut self) {
        match self.phase.clone() {
            Phase::Opening(since) if self.now >= since + OPEN_LIMIT => self.fail(self.no_cluster()),
            Phase::Opening(_) if self.course.access.is_some() => self.let_in(),
            Phase::Opening(_) => self.log_in(),
            Phase::Draining(since) => {
                self.heard = if self.wants_frames() { self.heard } else { self.now };
                let is_quiet = self.now >= since.max(self.heard) + QUIET;
                if self.now >= since + DRAIN_LIMIT
                    || is_quiet && self.channels.values().all(|channel| channel.is_settled())
                {
                    self.fail(Refusal::new(320, "CONNECTION_FORCED - this edge is stopping"));
                }
            }
            Phase::Flushing(since, mut last_word) => {
                let is_flushed = self.outbox.is_empty()
                    && self.channels.values().all(|channel| channel.is_idle());
                if !(is_flushed && self.twins.is_empty()) && self.now < since + FLUSH_LIMIT {
                    return;
                }
                // A close-ok would say that all is well.
                if !is_flushed && last_word.is_some() {
                    last_word = Some(self.no_cluster().close_connection());
                }
                self.phase = Phase::Closing(self.now, last_word);
                for id in self.leg_ids() {
                    self.close_leg(id);
                }
                self.see_to_phase();
            }
            Phase::Closing(since, last_word) => {
                if self.legs.is_empty() || self.now >= since + self.terms.patience {
                    self.leg_ids().into_iter().for_each(|id| self.drop_leg(id));
                    last_word.into_iter().for_each(|method| self.tell(0, method));
                    self.phase = Phase::Done;
                }
            }
            Phase::Open | Phase::Done => {}
        }
    }

    /// Tries one cluster after another, each for as long as it has the patience.
    fn log_in(&mut self) {
        let mut legs = self.legs.values().filter(|leg| leg.state == State::Wanted);
        if legs.any(|leg| self.now < leg.since + self.terms.patience) {
            return;
        }
        let names: Vec<String> =
            self.course.places.iter().map(|place| place.name.clone()).collect();
        let untried: Vec<String> =
            names.into_iter().filter(|name| self.leg(name, Role::Consuming).is_none()).collect();
        let tried = untried.iter().find_map(|name| self.connect(name, Role::Consuming));
        if tried.is_none() && self.legs.is_empty() {
            self.fail(self.no_cluster());
        }
    }
}
