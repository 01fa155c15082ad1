//! Keeps `x-single-active-consumer` true across clusters.
//!
//! Each cluster would choose an active consumer of its own, which makes two. So the session subscribes only
//! while no cluster has another consumer of the queue. Until then its consumer is a **standby**: the client
//! has its `basic.consume-ok`, but there are no subscriptions.
//!
//! Two standbys could find the queue free at the same time, so they take a **lock**: an exclusive queue on
//! the first cluster by name. The winner counts the consumers again, subscribes everywhere, and releases
//! the lock. The consumer of a quorum queue takes turns between the clusters, and so keeps the lock for as
//! long as it is active.

use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, queue};
use amq_protocol::types::ShortString;
use siphasher::sip::SipHasher13;
use tandem_names::GENERATED_QUEUE_PREFIX;

use super::Consumers;
use super::balance::{ReadTarget, readable};
use super::consumer::{Consumer, ConsumerRequest, Subscription, SubscriptionState};
use crate::session::UpstreamId;
use crate::session::context::Context;
use crate::session::upstreams::{Answer, Purpose, Requester, UpstreamState};

/// How often a consumer checks whether the queue has other consumers.
pub(super) const CHECK_INTERVAL: Duration = Duration::from_millis(400);
/// How often an active consumer retries a lock that the client has no permission to declare. A broker logs
/// each refusal.
const FORBIDDEN_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SingleActiveState {
    /// The queue has no single active consumer, or the brokers can enforce that themselves.
    Unneeded,
    /// Waiting for the queue to have no consumers. Counts requested before `since` are ignored.
    Standby {
        since: Duration,
        has_checked: bool,
    },
    /// The lock has been requested.
    Locking,
    /// Counting the consumers a second time, under the lock unless the client has no permission to declare
    /// it.
    Locked {
        since: Duration,
    },
    Active,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lock {
    /// This consumer does not have the lock. If it is active, it does not ask again before `until`.
    Free {
        until: Duration,
    },
    Asked(UpstreamId),
    Held(UpstreamId),
}

fn first_readable(targets: &[ReadTarget]) -> Option<(&str, UpstreamId)> {
    readable(targets).min()
}

fn is_usable(cx: &Context, upstream: UpstreamId) -> bool {
    cx.upstreams.get(upstream).is_some_and(|it| it.state != UpstreamState::Closing)
}

impl Consumer {
    pub(super) fn is_standby(&self) -> bool {
        !matches!(self.single_active, SingleActiveState::Unneeded | SingleActiveState::Active)
    }

    pub(super) fn keeps_lock(&self) -> bool {
        self.single_active != SingleActiveState::Unneeded && self.is_quorum()
    }

    /// Returns the name of the lock queue. It has the prefix of a server-named queue, so that it needs no
    /// further permission.
    fn lock_name(&self) -> ShortString {
        let hash = SipHasher13::new().hash(self.consume.queue.as_str().as_bytes());
        ShortString::truncated(format!("{GENERATED_QUEUE_PREFIX}lock-{hash:016x}"))
    }

    fn ask_for_lock(&mut self, cx: &mut Context, upstream: UpstreamId) {
        let lock =
            queue::Declare { queue: self.lock_name(), exclusive: true, ..Default::default() };
        let lock = AMQPClass::Queue(queue::AMQPMethod::Declare(lock));
        let by = Requester::Consumer(self.id, ConsumerRequest::Lock);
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
        self.forget_other_consumers();
        self.single_active =
            SingleActiveState::Standby { since: cx.now + pause, has_checked: true };
    }

    /// Whether no cluster has another consumer. `None` until every cluster has answered.
    fn is_free(
        &mut self,
        cx: &mut Context,
        targets: &[ReadTarget],
        since: Duration,
    ) -> Option<bool> {
        let mut is_free = |(cluster, upstream)| {
            Some(self.count_since(cx, upstream, since)?.consumers <= self.own_consumers(cluster))
        };
        let all: Option<Vec<bool>> =
            Vec::from_iter(readable(targets).map(&mut is_free)).into_iter().collect();
        let is_complete = !targets.iter().any(|target| target.is_wanted && target.is_coming);
        Some(!all.filter(|_| is_complete)?.contains(&false))
    }

    /// Takes the next step towards becoming, or staying, the active consumer.
    ///
    /// `is_locked_here` means that another consumer of this session has the lock. A broker would grant it
    /// to both, since they share a connection.
    pub(super) fn advance_single_active(
        &mut self,
        cx: &mut Context,
        targets: &[ReadTarget],
        is_locked_here: bool,
    ) {
        // Under exchange federation each site has its own messages, and so its own active consumer.
        let is_needed =
            self.is_single_active() && targets.len() > 1 && cx.routes.exchange_links.is_empty();
        match self.single_active {
            SingleActiveState::Unneeded if is_needed && !self.is_announced => {
                self.single_active =
                    SingleActiveState::Standby { since: cx.now, has_checked: false };
                self.advance_single_active(cx, targets, is_locked_here);
            }
            // The queue's kind became known after subscribing. Leaving an auto-delete queue could delete
            // it.
            SingleActiveState::Unneeded if is_needed && !self.is_temporary() => {
                self.stand_by(cx, CHECK_INTERVAL)
            }
            SingleActiveState::Unneeded | SingleActiveState::Locking => {}
            SingleActiveState::Standby { since, .. } => {
                match (self.is_free(cx, targets, since), first_readable(targets)) {
                    (Some(true), Some((_, upstream))) if !is_locked_here => {
                        self.ask_for_lock(cx, upstream);
                        self.single_active = SingleActiveState::Locking;
                    }
                    (Some(_), _) => self.stand_by(cx, CHECK_INTERVAL),
                    (None, _) => {}
                }
            }
            SingleActiveState::Locked { since } => match self.is_free(cx, targets, since) {
                Some(true) => self.single_active = SingleActiveState::Active,
                Some(false) => self.stand_by(cx, CHECK_INTERVAL),
                None => {}
            },
            SingleActiveState::Active if self.keeps_lock() => {
                self.stay_active(cx, targets, is_locked_here)
            }
            SingleActiveState::Active if self.subscriptions.is_empty() => {
                self.stand_by(cx, CHECK_INTERVAL)
            }
            SingleActiveState::Active => {
                let is_starting = |it: &Subscription| {
                    it.state == SubscriptionState::Starting
                        && !cx.upstreams.is_stalled(it.channel.upstream)
                };
                if !self.subscriptions.values().any(is_starting) {
                    self.release_lock(cx);
                }
            }
        }
    }

    /// Keeps an active consumer's lock on the cluster where a standby would ask for it. Becomes a standby
    /// if the consumer can no longer be sure that it is the only active one.
    fn stay_active(&mut self, cx: &mut Context, targets: &[ReadTarget], is_locked_here: bool) {
        let reachable =
            targets.iter().filter(|it| it.is_wanted && (it.upstream.is_some() || it.is_coming));
        let first = reachable.min_by_key(|target| &target.cluster);
        if let Lock::Held(upstream) = self.lock
            && !(is_usable(cx, upstream)
                && first.is_none_or(|first| first.cluster == cx.upstreams[upstream].cluster))
        {
            self.release_lock(cx);
        }
        let is_refused = readable(targets).all(|(cluster, _)| {
            self.cluster_queues.get(cluster).is_some_and(|it| it.refused_since.is_some())
        });
        if self.subscriptions.is_empty() && !matches!(self.lock, Lock::Held(_)) {
            self.stand_by(cx, CHECK_INTERVAL / 8);
        } else if self.subscriptions.is_empty() && is_refused
            || self.may_other_be_active(cx, targets)
        {
            self.stand_by(cx, CHECK_INTERVAL);
        } else if matches!(self.lock, Lock::Free { until } if cx.now >= until && !is_locked_here)
            && let Some(upstream) = first.and_then(|first| first.upstream)
        {
            self.ask_for_lock(cx, upstream);
        }
    }

    /// Whether the consumer may subscribe on `upstream`. After a partition each side may have an active
    /// consumer, and the one on the first cluster stays.
    pub(super) fn may_subscribe(
        &mut self,
        cx: &mut Context,
        targets: &[ReadTarget],
        upstream: UpstreamId,
    ) -> bool {
        let first = first_readable(targets).filter(|(_, own)| *own == upstream);
        match (self.single_active, self.lock, first) {
            (SingleActiveState::Active, Lock::Free { .. } | Lock::Asked(_), Some((first, _)))
                if !self.subscriptions.is_empty() && self.on(first).next().is_none() =>
            {
                let since = *self.cluster_queue(first).unread_since.get_or_insert(cx.now);
                let count = self.count_since(cx, upstream, since);
                let is_free = count.map(|count| count.consumers <= self.own_consumers(first));
                if is_free == Some(false) && !self.keeps_lock() {
                    self.stand_by(cx, CHECK_INTERVAL);
                }
                is_free == Some(true)
            }
            (single_active, ..) => {
                matches!(single_active, SingleActiveState::Unneeded | SingleActiveState::Active)
            }
        }
    }

    pub(super) fn handle_lock(&mut self, cx: &Context, upstream: UpstreamId, answer: &Answer) {
        // The consumer may have become a standby since it asked.
        if self.lock != Lock::Asked(upstream) {
            return;
        }
        let is_forbidden = matches!(answer, Answer::Refused(refusal) if refusal.code != 405);
        self.lock = match answer {
            Answer::Reply(_) => Lock::Held(upstream),
            _ if is_forbidden => Lock::Free { until: cx.now + FORBIDDEN_INTERVAL },
            _ => Lock::Free { until: cx.now + CHECK_INTERVAL },
        };
        if self.single_active == SingleActiveState::Locking {
            // Counts from before the lock prove nothing, even if they have the same timestamp.
            self.cluster_queues.values_mut().for_each(|cluster_queue| cluster_queue.count = None);
            self.single_active = match is_forbidden || self.lock == Lock::Held(upstream) {
                true => SingleActiveState::Locked { since: cx.now },
                false => {
                    SingleActiveState::Standby { since: cx.now + CHECK_INTERVAL, has_checked: true }
                }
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
