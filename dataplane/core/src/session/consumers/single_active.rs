//! A queue with a single active consumer would have one on each cluster. So a consumer subscribes only
//! while no cluster has another, and stands by until then.
//!
//! Two that find the queue free at once are kept apart by a lock: an exclusive queue on the first
//! cluster, which its owner holds from a second look until it has subscribed everywhere.

use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, queue};
use amq_protocol::types::ShortString;
use siphasher::sip::SipHasher13;

use super::Consumers;
use super::balance::{Reach, readable};
use super::consumer::{Consumer, Request, State};
use crate::session::UpstreamId;
use crate::session::context::Context;
use crate::session::upstreams::{self, Answer, Purpose, Requester};

/// How often a standby looks whether the queue is free.
const LOOK_INTERVAL: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Seat {
    Unneeded,
    /// Only counts from `since` on tell it anything.
    Standby {
        since: Duration,
        has_looked: bool,
    },
    Locking(UpstreamId),
    /// The lock is `None` if the client may not declare it.
    Locked {
        since: Duration,
        lock: Option<UpstreamId>,
    },
    Active {
        lock: Option<UpstreamId>,
    },
}

impl Seat {
    fn lock(self) -> Option<UpstreamId> {
        match self {
            Self::Locking(lock) => Some(lock),
            Self::Locked { lock, .. } | Self::Active { lock } => lock,
            Self::Unneeded | Self::Standby { .. } => None,
        }
    }
}

fn first_readable(reaches: &[Reach]) -> Option<(&str, UpstreamId)> {
    readable(reaches).min()
}

impl Consumer {
    /// It starts as a server-named queue's does, so that it needs no other permission.
    fn lock_name(&self) -> ShortString {
        let hash = SipHasher13::new().hash(self.consume.queue.as_str().as_bytes());
        ShortString::truncated(format!("tandem.gen-lock-{hash:016x}"))
    }

    pub(super) fn release_lock(&mut self, cx: &mut Context) {
        let is_open = |id: &UpstreamId| {
            cx.upstreams.get(*id).is_some_and(|it| it.state != upstreams::State::Closing)
        };
        if let Some(lock) = self.seat.lock().filter(is_open) {
            let delete = queue::Delete { queue: self.lock_name(), ..Default::default() };
            let delete = AMQPClass::Queue(queue::AMQPMethod::Delete(delete));
            cx.upstreams.request_for(lock, Purpose::Inspect, Requester::Nobody, delete);
        }
    }

    fn stand_by(&mut self, cx: &mut Context) {
        self.release_lock(cx);
        self.cancel_where(cx, |_| true);
        self.seat = Seat::Standby { since: cx.now + LOOK_INTERVAL, has_looked: true };
    }

    /// Whether no cluster has a consumer. `None` until all have said.
    fn is_free(&mut self, cx: &mut Context, reaches: &[Reach], since: Duration) -> Option<bool> {
        let counts = readable(reaches).map(|(_, upstream)| self.count_since(cx, upstream, since));
        let counts: Option<Vec<_>> = Vec::from_iter(counts).into_iter().collect();
        let is_complete = !reaches.iter().any(|reach| reach.is_wanted && reach.is_coming);
        Some(counts.filter(|_| is_complete)?.iter().all(|count| count.consumers == 0))
    }

    /// `is_locked_here` says that another consumer of this session has the lock, which a broker would
    /// give to both.
    pub(super) fn compete(&mut self, cx: &mut Context, reaches: &[Reach], is_locked_here: bool) {
        // Under exchange federation each site has its own messages, and so its own active consumer.
        let is_needed = self.info.is_some_and(|info| info.is_single_active)
            && reaches.len() > 1
            && cx.routes.exchange_links.is_empty();
        match self.seat {
            Seat::Unneeded if is_needed && !self.is_announced => {
                self.seat = Seat::Standby { since: cx.now, has_looked: false };
                self.compete(cx, reaches, is_locked_here);
            }
            // It has learnt late what its queue is. To leave an auto-delete queue could delete that.
            Seat::Unneeded if is_needed && !self.is_temporary() => self.stand_by(cx),
            Seat::Unneeded | Seat::Locking(_) => {}
            Seat::Standby { since, .. } => {
                match (self.is_free(cx, reaches, since), first_readable(reaches)) {
                    (Some(true), Some((_, upstream))) if !is_locked_here => {
                        let lock = queue::Declare {
                            queue: self.lock_name(),
                            exclusive: true,
                            ..Default::default()
                        };
                        let (by, lock) = (
                            Requester::Consumer(self.id, Request::Lock),
                            queue::AMQPMethod::Declare(lock),
                        );
                        cx.upstreams.request_for(
                            upstream,
                            Purpose::Inspect,
                            by,
                            AMQPClass::Queue(lock),
                        );
                        self.seat = Seat::Locking(upstream);
                    }
                    (Some(_), _) => self.stand_by(cx),
                    (None, _) => {}
                }
            }
            Seat::Locked { since, lock } => match self.is_free(cx, reaches, since) {
                Some(true) => self.seat = Seat::Active { lock },
                Some(false) => self.stand_by(cx),
                None => {}
            },
            Seat::Active { .. } if self.subscriptions.is_empty() => self.stand_by(cx),
            Seat::Active { .. } => {
                let is_starting = |it: &super::consumer::Subscription| {
                    it.state == State::Starting && !cx.upstreams.is_stalled(it.channel.upstream)
                };
                if !self.subscriptions.values().any(is_starting) {
                    self.release_lock(cx);
                    self.seat = Seat::Active { lock: None };
                }
            }
        }
    }

    /// After a split each side may have had an active consumer. That on the first cluster stays.
    pub(super) fn may_subscribe(
        &mut self,
        cx: &mut Context,
        reaches: &[Reach],
        upstream: UpstreamId,
    ) -> bool {
        let first = first_readable(reaches).filter(|(_, own)| *own == upstream);
        match (self.seat, first) {
            (Seat::Active { lock: None }, Some((first, _)))
                if !self.subscriptions.is_empty() && self.on(first).next().is_none() =>
            {
                let since = *self.replica(first).unread_since.get_or_insert(cx.now);
                let count = self.count_since(cx, upstream, since);
                if count.is_some_and(|count| count.consumers > 0) {
                    self.stand_by(cx);
                }
                count.is_some_and(|count| count.consumers == 0)
            }
            (seat, _) => matches!(seat, Seat::Unneeded | Seat::Active { .. }),
        }
    }

    pub(super) fn handle_lock(&mut self, cx: &Context, answer: &Answer) {
        let Seat::Locking(lock) = self.seat else {
            unreachable!("only its answer ends the asking")
        };
        // Counts from before the lock show nothing, though no time may have passed.
        self.replicas.values_mut().for_each(|replica| replica.count = None);
        self.seat = match answer {
            Answer::Reply(_) => Seat::Locked { since: cx.now, lock: Some(lock) },
            Answer::Refused(refusal) if refusal.code != 405 => {
                Seat::Locked { since: cx.now, lock: None }
            }
            _ => Seat::Standby { since: cx.now + LOOK_INTERVAL, has_looked: true },
        };
    }
}

impl Consumers {
    pub(super) fn is_locked_by_another(&self, id: u64) -> bool {
        let own = &self.all[&id];
        own.info.is_some_and(|info| info.is_single_active)
            && self.all.values().any(|other| {
                other.id != id
                    && other.consume.queue == own.consume.queue
                    && other.seat.lock().is_some()
            })
    }
}
