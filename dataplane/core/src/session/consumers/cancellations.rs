//! A broker cancels a consumer when its queue is deleted, but also when that moves or its broker stops.
//! From 4.3, a quorum queue does so too when an acknowledgement is late. A count of the queue tells which.

use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};

use super::Consumers;
use super::balance::readable;
use super::consumer::State;
use super::single_active::Seat;
use crate::Refusal;
use crate::session::backoff::RETRY_PAUSE;
use crate::session::context::{Context, Failure};
use crate::session::declarations::DeclarationLog;

/// A broker accepts any timeout. This allows for one of a second, less the delivery's time under way.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(500);
/// How old a count may be that shows a queue to be absent.
const RECENT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub(super) struct Cancellation {
    at: Duration,
    /// Whether the client has had one of that broker's deliveries for a while.
    may_be_timeout: bool,
}

enum Cause {
    Deletion,
    Timeout,
}

impl Consumers {
    pub(super) fn handle_cancelled(&mut self, cx: &mut Context, id: u64, subscription: u64) {
        let consumer = self.all.get_mut(&id).expect("a tag names its consumer");
        let own = &consumer.subscriptions[&subscription];
        // Each delivery that times out brings a cancel.
        if own.state == State::Cancelling {
            return;
        }
        let (cluster, channel, tag) = (own.cluster.clone(), own.channel, own.tag.clone());
        let has_timeouts =
            cx.upstreams[channel.upstream].is_at_least((4, 3)) && !consumer.is_stream();
        let oldest = self.inboxes[&consumer.channel].oldest_from((id, subscription));
        let may_be_timeout =
            has_timeouts && oldest.is_some_and(|at| cx.has_passed(at, SHORTEST_TIMEOUT));
        // After a timeout the broker has only suspended it, and late answers would bring it back.
        consumer.cancel_where(cx, |it| it.channel == channel && it.tag == tag);
        if has_timeouts {
            consumer.give_back(cx, &mut self.pool, |held| held.subscription == subscription);
        }
        consumer.replicas.values_mut().for_each(|replica| replica.count = None);
        consumer.replica(&cluster).cancellation = Some(Cancellation { at: cx.now, may_be_timeout });
    }

    fn find_cause(&mut self, cx: &mut Context, log: &DeclarationLog, id: u64) -> Option<Cause> {
        let replicas = self.all[&id].replicas.iter();
        let cancelled =
            replicas.filter_map(|(cluster, it)| Some((cluster.clone(), it.cancellation?)));
        for (cluster, Cancellation { at, may_be_timeout }) in Vec::from_iter(cancelled) {
            let (reaches, consumer) = (self.reaches(cx, log, id), self.consumer(id));
            let upstream =
                reaches.iter().find(|it| it.cluster == cluster).and_then(|it| it.upstream);
            let Some(count) = upstream.and_then(|upstream| consumer.count_since(cx, upstream, at))
            else {
                continue;
            };
            // Tandem makes a topic's queue again.
            if count.is_absent && cx.routes.access.is_none() {
                let counts =
                    readable(&reaches).map(|(_, upstream)| consumer.count_since(cx, upstream, at));
                let counts = Vec::from_iter(counts);
                if cx.routes.is_near(&cluster)
                    || counts.iter().all(|it| it.is_some_and(|it| it.is_absent))
                {
                    return Some(Cause::Deletion);
                }
                if counts.contains(&None) {
                    continue;
                }
            }
            // A late answer is from a classic queue that has started again, since a broker waits for that.
            if may_be_timeout
                && !count.is_unavailable
                && !cx.has_passed(at, cx.config.confirm_timeout)
            {
                return Some(Cause::Timeout);
            }
            let replica = consumer.replica(&cluster);
            replica.cancellation = None;
            // It may be a deletion, which the other cluster is about to tell of too.
            if count.is_unavailable {
                replica.backoff.add(cx.now, RETRY_PAUSE);
            }
        }
        None
    }

    /// Whether a consumer that has no subscription, and so gets no cancel, has lost its queue everywhere.
    fn is_queue_gone(&mut self, cx: &mut Context, log: &DeclarationLog, id: u64) -> bool {
        let consumer = &self.all[&id];
        // The session declares the client's transient queue again, and Tandem a topic's.
        let is_refused = consumer.replicas.values().any(|it| it.refused_since.is_some())
            && !log.would_declare(consumer.consume.queue.as_str());
        let is_waiting = is_refused || matches!(consumer.seat, Seat::Standby { .. });
        if !is_waiting || !consumer.subscriptions.is_empty() || cx.routes.access.is_some() {
            return false;
        }
        let (reaches, consumer) = (self.reaches(cx, log, id), self.consumer(id));
        let since = cx.now.saturating_sub(RECENT);
        let counts = reaches.iter().map(|it| consumer.count_since(cx, it.upstream?, since));
        let counts = Vec::from_iter(counts);
        !counts.is_empty() && counts.iter().all(|it| it.is_some_and(|it| it.is_absent))
    }

    /// Ends the consumer if its queue has gone or it has timed out. Gives whether it goes on.
    pub(super) fn check_cancellations(
        &mut self,
        cx: &mut Context,
        log: &mut DeclarationLog,
        id: u64,
    ) -> bool {
        let cause = self.find_cause(cx, log, id);
        let cause = cause.or_else(|| self.is_queue_gone(cx, log, id).then_some(Cause::Deletion));
        let Some(cause) = cause else { return true };
        let consumer = self.remove(cx, log, id);
        let is_timeout = matches!(cause, Cause::Timeout);
        if !is_timeout {
            log.forget_queue(consumer.consume.queue.as_str());
        }
        let channel = consumer.channel;
        if cx.config.notify_cancel && !(is_timeout && self.closes_on_timeout) {
            let cancel =
                basic::Cancel { consumer_tag: consumer.consume.consumer_tag, nowait: true };
            cx.out.tell(channel, AMQPClass::Basic(basic::AMQPMethod::Cancel(cancel)));
        } else if is_timeout {
            let text = format!(
                "PRECONDITION_FAILED - delivery acknowledgement on channel {channel} timed out"
            );
            cx.out.fail(Failure::Channel(channel, Refusal::new(406, text)));
        }
        false
    }
}
