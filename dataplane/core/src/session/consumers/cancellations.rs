//! Works out what a `basic.cancel` from a broker means, and whether the client must be told.
//!
//! A broker cancels a consumer when its queue is deleted, but also when the queue moves or its broker
//! stops. From RabbitMQ 4.3, a quorum queue also cancels it when an acknowledgement is overdue. The method
//! gives no reason, so the session checks the queue with a passive declare. A deletion or a timeout ends
//! the client's consumer. In the other cases the session subscribes again, and the client sees nothing.

use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};

use super::Consumers;
use super::balance::readable;
use super::consumer::SubscriptionState;
use super::single_active::SingleActiveState;
use crate::Refusal;
use crate::session::backoff::RETRY_PAUSE;
use crate::session::context::{Context, Failure};
use crate::session::declarations::DeclarationLog;

/// A delivery younger than this cannot have timed out. A broker accepts any consumer timeout; this allows
/// for one of a second, less the delivery's time in transit.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(500);
/// How old a count may be and still show that a queue does not exist.
const RECENT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub(super) struct Cancellation {
    at: Duration,
    /// Whether the client has had one of the subscription's deliveries long enough for a timeout.
    may_be_timeout: bool,
}

enum CancelCause {
    Deletion,
    Timeout,
}

impl Consumers {
    pub(super) fn handle_cancelled(&mut self, cx: &mut Context, id: u64, subscription: u64) {
        let consumer = self.all.get_mut(&id).expect("a tag names its consumer");
        let own = &consumer.subscriptions[&subscription];
        // The broker sends a cancel for each delivery that times out.
        if own.state == SubscriptionState::Cancelling {
            return;
        }
        let (cluster, channel, tag) = (own.cluster.clone(), own.channel, own.tag.clone());
        let has_timeouts =
            cx.upstreams[channel.upstream].is_at_least((4, 3)) && !consumer.is_stream();
        let oldest = self.inboxes[&consumer.channel].oldest_from((id, subscription));
        let may_be_timeout =
            has_timeouts && oldest.is_some_and(|at| cx.has_passed(at, SHORTEST_TIMEOUT));
        // After a timeout the broker has only suspended the subscription, and late acks would resume it.
        consumer.cancel_where(cx, |it| it.channel == channel && it.tag == tag);
        if has_timeouts {
            consumer.requeue_held(cx, &mut self.pool, |held| held.subscription == subscription);
        }
        consumer.cluster_queues.values_mut().for_each(|cluster_queue| cluster_queue.count = None);
        consumer.cluster_queue(&cluster).cancellation =
            Some(Cancellation { at: cx.now, may_be_timeout });
    }

    fn find_cause(
        &mut self,
        cx: &mut Context,
        log: &DeclarationLog,
        id: u64,
    ) -> Option<CancelCause> {
        let cluster_queues = self.all[&id].cluster_queues.iter();
        let cancelled =
            cluster_queues.filter_map(|(cluster, it)| Some((cluster.clone(), it.cancellation?)));
        for (cluster, Cancellation { at, may_be_timeout }) in Vec::from_iter(cancelled) {
            let (targets, consumer) = (self.read_targets(cx, log, id), self.consumer(id));
            let upstream =
                targets.iter().find(|it| it.cluster == cluster).and_then(|it| it.upstream);
            let Some(count) = upstream.and_then(|upstream| consumer.count_since(cx, upstream, at))
            else {
                continue;
            };
            // With a key, a deletion is not final, because Tandem creates a topic's queue again.
            if count.is_absent && cx.routes.access.is_none() {
                let counts =
                    readable(&targets).map(|(_, upstream)| consumer.count_since(cx, upstream, at));
                let counts = Vec::from_iter(counts);
                if cx.routes.is_preferred(&cluster)
                    || counts.iter().all(|it| it.is_some_and(|it| it.is_absent))
                {
                    return Some(CancelCause::Deletion);
                }
                if counts.contains(&None) {
                    continue;
                }
            }
            // A late count comes from a classic queue that has restarted, since a broker delays its reply
            // until then.
            if may_be_timeout
                && !count.is_unavailable
                && !cx.has_passed(at, cx.config.confirm_timeout)
            {
                return Some(CancelCause::Timeout);
            }
            let cluster_queue = consumer.cluster_queue(&cluster);
            cluster_queue.cancellation = None;
            // It may be a deletion that the other cluster is about to report too.
            if count.is_unavailable {
                cluster_queue.backoff.add(cx.now, RETRY_PAUSE);
            }
        }
        None
    }

    /// Whether a consumer that has no subscription, and so gets no cancel, has lost its queue everywhere.
    fn is_queue_gone(&mut self, cx: &mut Context, log: &DeclarationLog, id: u64) -> bool {
        let consumer = &self.all[&id];
        // The session declares the client's transient queue again, and Tandem does so for a topic's queue.
        let is_refused = consumer.cluster_queues.values().any(|it| it.refused_since.is_some())
            && !log.would_declare(consumer.consume.queue.as_str());
        let is_waiting =
            is_refused || matches!(consumer.single_active, SingleActiveState::Standby { .. });
        if !is_waiting || !consumer.subscriptions.is_empty() || cx.routes.access.is_some() {
            return false;
        }
        let (targets, consumer) = (self.read_targets(cx, log, id), self.consumer(id));
        let since = cx.now.saturating_sub(RECENT);
        let counts = targets.iter().map(|it| consumer.count_since(cx, it.upstream?, since));
        let counts = Vec::from_iter(counts);
        !counts.is_empty() && counts.iter().all(|it| it.is_some_and(|it| it.is_absent))
    }

    /// Ends the consumer if its queue was deleted or it has timed out. Returns whether it is still running.
    pub(super) fn check_cancellations(
        &mut self,
        cx: &mut Context,
        log: &mut DeclarationLog,
        id: u64,
    ) -> bool {
        let cause = self.find_cause(cx, log, id);
        let cause =
            cause.or_else(|| self.is_queue_gone(cx, log, id).then_some(CancelCause::Deletion));
        let Some(cause) = cause else { return true };
        let consumer = self.remove(cx, log, id);
        let is_timeout = matches!(cause, CancelCause::Timeout);
        if !is_timeout {
            log.forget_queue(consumer.consume.queue.as_str());
        }
        let channel = consumer.channel;
        if cx.config.notify_cancel && !(is_timeout && self.closes_on_timeout) {
            let cancel =
                basic::Cancel { consumer_tag: consumer.consume.consumer_tag, nowait: true };
            cx.out.send_method(channel, AMQPClass::Basic(basic::AMQPMethod::Cancel(cancel)));
        } else if is_timeout {
            let text = format!(
                "PRECONDITION_FAILED - delivery acknowledgement on channel {channel} timed out"
            );
            cx.out.fail(Failure::Channel(channel, Refusal::new(406, text)));
        }
        false
    }
}
