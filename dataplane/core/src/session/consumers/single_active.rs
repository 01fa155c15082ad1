//! A queue with a single active consumer would have one on each cluster. So a consumer subscribes only
//! while no cluster has another, and stands by until then.
//!
//! Two that find the queue free at once are kept apart by a lock: an exclusive queue on the first
//! cluster, which its owner holds from a second look until it has subscribed everywhere. The consumer of a
//! quorum queue takes turns, and so holds the lock for as long as it is active.

use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, queue};
use amq_protocol::types::ShortString;
use siphasher::sip::SipHasher13;

use super::Consumers;
use super::balance::{Reach, readable};
use super::consumer::{Consumer, Request, State, Subscription};
use crate::session::UpstreamId;
use crate::session::context::Context;
use crate::session::upstreams::{self, Answer, Purpose, Requester};

/// How often a consumer looks whether the queue has others.
pub(super) const LOOK_INTERVAL: Duration = Duration::from_millis(400);
/// How often an active one asks for a lock that it may not declare. A broker logs each refusal.
const FORBIDDEN_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Seat {
    Unneeded,
    /// Only counts from `since` on tell it anything.
    Standby {
        since: Duration,
        has_looked: bool,
    },
    Locking,
    /// It looks again, under the lock unless the client may not declare that.
    Locked {
        since: Duration,
    },
    Active,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lock {
    /// An active consumer does not ask for it before that time.
    Free {
        until: Duration,
    },
    Asked(UpstreamId),
    Held(UpstreamId),
}

fn first_readable(reaches: &[Reach]) -> Option<(&str, UpstreamId)> {
    readable(reaches).min()
}

fn is_usable(cx: &Context, upstream: UpstreamId) -> bool {
    cx.upstreams.get(upstream).is_some_and(|it| it.state != upstreams::State::Closing)
}

impl Consumer {
    pub(super) fn is_standby(&self) -> bool {
        !matches!(self.seat, Seat::Unneeded | Seat::Active)
    }

    pub(super) fn keeps_lock(&self) -> bool {
        self.seat != Seat::Unneeded && self.is_quorum()
    }

    /// It starts as a server-named queue's does, so that it needs no other permission.
    fn lock_name(&self) -> ShortString {
        let hash = SipHasher13::new().hash(self.consume.queue.as_str().as_bytes());
        ShortString::truncated(format!("tandem.gen-lock-{hash:016x}"))
    }

    fn ask_for_lock(&mut self, cx: &mut Context, upstream: UpstreamId) {
        let lock =
            queue::Declare { queue: self.lock_name(), exclusive: true, ..Default::default() };
        let lock = AMQPClass::Queue(queue::AMQPMethod::Declare(lock));
        let by = Requester::Consumer(self.id, Request::Lock);
        cx.upstreams.request_for(upstream, Purpose::Inspect, by, lock);
        self.lock = Lock::Asked(upstream);
    }

    pub(super) fn release_lock(&mut self, cx: &mut Context) {
        let (Lock::Asked(upstream) | Lock::Held(upstream)) = self.lock else { return };
        self.lock = Lock::Free { until: cx.now };
        if is_usable(cx, upstream) {
            let delete = queue::Delete { queue: self.lock_name(), ..Default::default() };
            let delete = AMQPClass::Queue(queue::AMQPMethod::Delete(delete));
            cx.upstreams.request_for(upstream, Purpose::Inspect, Requester::Nobody, delete);
        }
    }

    fn stand_by(&mut self, cx: &mut Context, pause: Duration) {
        self.release_lock(cx);
        self.cancel_where(cx, |_| true);
        self.forget_rivals();
        self.seat = Seat::Standby { since: cx.now + pause, has_looked: true };
    }

    /// Whether no cluster has another consumer. `None` until all have said.
    fn is_free(&mut self, cx: &mut Context, reaches: &[Reach], since: Duration) -> Option<bool> {
        let mut is_free = |(cluster, upstream)| {
            Some(self.count_since(cx, upstream, since)?.consumers <= self.own_consumers(cluster))
        };
        let all: Option<Vec<bool>> =
            Vec::from_iter(readable(reaches).map(&mut is_free)).into_iter().collect();
        let is_complete = !reaches.iter().any(|reach| reach.is_wanted && reach.is_coming);
        Some(!all.filter(|_| is_complete)?.contains(&false))
    }

    /// `is_locked_here` says that another consumer of this session has the lock, which a broker would
    /// give to both.
    pub(super) fn compete(&mut self, cx: &mut Context, reaches: &[Reach], is_locked_here: bool) {
        // Under exchange federation each site has its own messages, and so its own active consumer.
        let is_needed =
            self.is_single_active() && reaches.len() > 1 && cx.routes.exchange_links.is_empty();
        match self.seat {
            Seat::Unneeded if is_needed && !self.is_announced => {
                self.seat = Seat::Standby { since: cx.now, has_looked: false };
                self.compete(cx, reaches, is_locked_here);
            }
            // It has learnt late what its queue is. To leave an auto-delete queue could delete that.
            Seat::Unneeded if is_needed && !self.is_temporary() => self.stand_by(cx, LOOK_INTERVAL),
            Seat::Unneeded | Seat::Locking => {}
            Seat::Standby { since, .. } => {
                match (self.is_free(cx, reaches, since), first_readable(reaches)) {
                    (Some(true), Some((_, upstream))) if !is_locked_here => {
                        self.ask_for_lock(cx, upstream);
                        self.seat = Seat::Locking;
                    }
                    (Some(_), _) => self.stand_by(cx, LOOK_INTERVAL),
                    (None, _) => {}
                }
            }
            Seat::Locked { since } => match self.is_free(cx, reaches, since) {
                Some(true) => self.seat = Seat::Active,
                Some(false) => self.stand_by(cx, LOOK_INTERVAL),
                None => {}
            },
            Seat::Active if self.keeps_lock() => self.keep_seat(cx, reaches, is_locked_here),
            Seat::Active if self.subscriptions.is_empty() => self.stand_by(cx, LOOK_INTERVAL),
            Seat::Active => {
                let is_starting = |it: &Subscription| {
                    it.state == State::Starting && !cx.upstreams.is_stalled(it.channel.upstream)
                };
                if !self.subscriptions.values().any(is_starting) {
                    self.release_lock(cx);
                }
            }
        }
    }

    /// Keeps the lock on the cluster where a standby would ask for it.
    fn keep_seat(&mut self, cx: &mut Context, reaches: &[Reach], is_locked_here: bool) {
        let in_reach =
            reaches.iter().filter(|it| it.is_wanted && (it.upstream.is_some() || it.is_coming));
        let first = in_reach.min_by_key(|reach| &reach.cluster);
        if let Lock::Held(upstream) = self.lock
            && !(is_usable(cx, upstream)
                && first.is_none_or(|first| first.cluster == cx.upstreams[upstream].cluster))
        {
            self.release_lock(cx);
        }
        let is_refused = readable(reaches).all(|(cluster, _)| {
            self.replicas.get(cluster).is_some_and(|it| it.refused_since.is_some())
        });
        if self.subscriptions.is_empty() && !matches!(self.lock, Lock::Held(_)) {
            self.stand_by(cx, LOOK_INTERVAL / 8);
        } else if self.subscriptions.is_empty() && is_refused || self.is_overtaken(cx, reaches) {
            self.stand_by(cx, LOOK_INTERVAL);
        } else if matches!(self.lock, Lock::Free { until } if cx.now >= until && !is_locked_here)
            && let Some(upstream) = first.and_then(|first| first.upstream)
        {
            self.ask_for_lock(cx, upstream);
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
        match (self.seat, self.lock, first) {
            (Seat::Active, Lock::Free { .. } | Lock::Asked(_), Some((first, _)))
                if !self.subscriptions.is_empty() && self.on(first).next().is_none() =>
            {
                let since = *self.replica(first).unread_since.get_or_insert(cx.now);
                let count = self.count_since(cx, upstream, since);
                let is_free = count.map(|count| count.consumers <= self.own_consumers(first));
                if is_free == Some(false) && !self.keeps_lock() {
                    self.stand_by(cx, LOOK_INTERVAL);
                }
                is_free == Some(true)
            }
            (seat, ..) => matches!(seat, Seat::Unneeded | Seat::Active),
        }
    }

    pub(super) fn handle_lock(&mut self, cx: &Context, upstream: UpstreamId, answer: &Answer) {
        // It may have stood by since it asked.
        if self.lock != Lock::Asked(upstream) {
            return;
        }
        let is_forbidden = matches!(answer, Answer::Refused(refusal) if refusal.code != 405);
        self.lock = match answer {
            Answer::Reply(_) => Lock::Held(upstream),
            _ if is_forbidden => Lock::Free { until: cx.now + FORBIDDEN_INTERVAL },
            _ => Lock::Free { until: cx.now + LOOK_INTERVAL },
        };
        if self.seat == Seat::Locking {
            // Counts from before the lock show nothing, though no time may have passed.
            self.replicas.values_mut().for_each(|replica| replica.count = None);
            self.seat = match is_forbidden || self.lock == Lock::Held(upstream) {
                true => Seat::Locked { since: cx.now },
                false => Seat::Standby { since: cx.now + LOOK_INTERVAL, has_looked: true },
            };
        }
    }
}

impl Consumers {
    pub(super) fn is_locked_by_another(&self, id: u64) -> bool {
        let own = &self.all[&id];
        own.is_single_active()
            && self.all.values().any(|other| {
                other.id != id
                    && other.consume.queue == own.consume.queue
                    && !matches!(other.lock, Lock::Free { .. })
            })
    }
}
