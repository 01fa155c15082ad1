//! Starts a consumer: from the client's `basic.consume` to its `basic.consume-ok`.
//!
//! The consumer first learns what kind of queue it reads, from the client's own declaration or from the
//! control plane. It then settles where to start in a stream, and whether it must be a standby. Last, it
//! subscribes to one cluster after another. Unless it must be on every cluster from the start, one
//! subscription is enough, and [`balance`](super::balance) adds the rest.

use std::collections::VecDeque;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};

use super::Consumers;
use super::channel_pool::ChannelUser;
use super::consumer::{Consumer, ConsumerPhase, SubscriptionState};
use super::single_active::SingleActiveState;
use crate::session::backoff::{Backoff, RETRY_PAUSE};
use crate::session::context::Context;
use crate::session::declarations::DeclarationLog;
use crate::session::request_sequence::{NextRequest, RequestSequence};
use crate::session::upstreams::Answer;
use crate::session::{Action, QueueInfo, QueueType, UpstreamId};
use crate::{Refusal, RouteCluster};

/// How long the first cluster may refuse a running exclusive consumer before that is ended. The session's
/// own previous connection there may take 15 s to be found dead.
const EXCLUSIVE_LIMIT: Duration = Duration::from_secs(20);

/// Returns the clusters that a get or a new consumer reads, in the order in which to ask them. The closed
/// cluster of a single-active pair comes first, because it has the older messages.
pub(super) fn reading_order(cx: &Context, queue: &str) -> VecDeque<String> {
    let is_read = |it: &&RouteCluster| {
        cx.reads(it) && cx.routes.has_queue(it, queue) && !cx.is_held(it, queue)
    };
    let mut clusters: Vec<&RouteCluster> = cx.routes.clusters.iter().filter(is_read).collect();
    clusters.sort_by_key(|cluster| cx.routes.closed_peer(cluster).is_some());
    clusters.into_iter().map(|cluster| cluster.name.clone()).collect()
}

impl Consumer {
    /// Asks the control plane what kind of queue this is, at most once.
    pub(super) fn describe(&mut self, cx: &mut Context) {
        if !std::mem::replace(&mut self.has_asked_for_kind, true) {
            cx.out.actions.push_back(Action::Describe { queue: self.consume.queue.to_string() });
        }
    }

    fn subscribe_order(&self, cx: &Context) -> VecDeque<String> {
        let mut order = reading_order(cx, self.consume.queue.as_str());
        // All sites use the same order, so of two exclusive consumers, one is refused by the first cluster
        // and never reaches the second.
        if self.consume.exclusive && !self.is_quorum() {
            order.make_contiguous().sort();
        }
        order
    }
}

impl Consumers {
    pub(in crate::session) fn start(
        &mut self,
        cx: &mut Context,
        log: &DeclarationLog,
        channel: u16,
        consume: basic::Consume,
        is_nowait: bool,
    ) {
        let (queue, tag) = (consume.queue.to_string(), consume.consumer_tag.to_string());
        let inbox = self.inbox(channel);
        let mut consumer = Consumer::new(cx, channel, consume, inbox.prefetch, is_nowait);
        inbox.consumers.insert(tag, *inbox.busy_with.insert(consumer.id));
        let topic = QueueInfo { queue_type: QueueType::Quorum, ..QueueInfo::default() };
        consumer.info = log.queue_info(&queue).or(cx.routes.access.as_ref().map(|_| topic));
        cx.access.count_consumed(cx.routes.access.as_ref(), &queue, 0);
        // For an exclusive or single active consumer, where it may subscribe depends on the queue's type.
        let excludes = consumer.consume.exclusive || consumer.is_single_active();
        if consumer.info.is_none() || excludes && consumer.queue_type() == QueueType::Unknown {
            consumer.describe(cx);
        } else {
            consumer.phase = ConsumerPhase::Preparing;
        }
        self.all.insert(consumer.id, consumer);
    }

    pub(in crate::session) fn handle_description(&mut self, queue: &str, info: Option<QueueInfo>) {
        for consumer in self.all.values_mut().filter(|it| it.consume.queue.as_str() == queue) {
            if consumer.queue_type() == QueueType::Unknown {
                consumer.info = info.or(consumer.info);
            }
            if matches!(consumer.phase, ConsumerPhase::Describing) {
                consumer.phase = ConsumerPhase::Preparing;
            }
        }
    }

    pub(super) fn advance_start(&mut self, cx: &mut Context, log: &mut DeclarationLog, id: u64) {
        let Some(consumer) = self.all.get_mut(&id) else { return };
        if matches!(consumer.phase, ConsumerPhase::Describing)
            && cx.has_passed(consumer.began, cx.config.confirm_timeout)
        {
            consumer.phase = ConsumerPhase::Preparing;
        }
        if matches!(consumer.phase, ConsumerPhase::Preparing) {
            self.prepare(cx, log, id);
        }
        self.advance_sequence(cx, log, id);
    }

    fn prepare(&mut self, cx: &mut Context, log: &mut DeclarationLog, id: u64) {
        let (is_locked_here, targets) =
            (self.is_locked_by_another(id), self.read_targets(cx, log, id));
        let consumer = self.consumer(id);
        match consumer.resolve_stream_offset(cx, &targets) {
            Ok(true) => {}
            Ok(false) => return,
            Err(refusal) => {
                cx.out.refuse(consumer.channel, refusal);
                self.remove(cx, log, id);
                return;
            }
        }
        consumer.advance_single_active(cx, &targets, is_locked_here);
        match consumer.single_active {
            SingleActiveState::Unneeded | SingleActiveState::Active => {
                consumer.follow_order(cx, &targets, true);
                let order = consumer.subscribe_order(cx);
                consumer.phase = ConsumerPhase::Subscribing(RequestSequence::new(cx, order));
            }
            SingleActiveState::Standby { has_checked: true, .. } => self.run(cx, id),
            _ => {}
        }
    }

    fn advance_sequence(&mut self, cx: &mut Context, log: &mut DeclarationLog, id: u64) {
        while let Some(consumer) = self.all.get_mut(&id) {
            let inbox = &self.inboxes[&consumer.channel];
            let has_begun =
                consumer.subscriptions.values().any(|it| it.state == SubscriptionState::Active);
            let (wants_all, order) =
                (consumer.starts_everywhere(inbox), consumer.subscribe_order(cx));
            let ConsumerPhase::Subscribing(sequence) = &mut consumer.phase else { return };
            if has_begun && !wants_all {
                return self.run(cx, id);
            }
            match sequence.next_request(cx, log, true) {
                NextRequest::Wait => return,
                NextRequest::Ask(upstream) => {
                    let (user, has_limit) = (ChannelUser::Consumer(id), inbox.shared_prefetch > 0);
                    let shares =
                        self.pool.to_share(cx, upstream, consumer.channel, &user, has_limit);
                    // A refusal would close the shared channel, and requeue the other consumers'
                    // deliveries.
                    if has_begun && shares.is_some() && !consumer.consume.exclusive {
                        sequence.awaited.remove(&upstream);
                    } else {
                        consumer.subscribe(cx, &mut self.pool, inbox, upstream, consumer.prefetch);
                    }
                }
                NextRequest::Done if has_begun || consumer.is_announced => return self.run(cx, id),
                NextRequest::Done => {
                    if !sequence.retry(cx, consumer.channel, order) {
                        self.remove(cx, log, id);
                    }
                    return;
                }
            }
        }
    }

    /// Sends `basic.consume-ok` if that is still due, and then any held deliveries.
    fn announce(&mut self, cx: &mut Context, id: u64) {
        let consumer = self.consumer(id);
        if !std::mem::replace(&mut consumer.is_announced, true) && !consumer.is_nowait {
            let ok = basic::ConsumeOk { consumer_tag: consumer.consume.consumer_tag.clone() };
            cx.out
                .send_method(consumer.channel, AMQPClass::Basic(basic::AMQPMethod::ConsumeOk(ok)));
        }
        self.deliver_held(cx, id);
    }

    fn run(&mut self, cx: &mut Context, id: u64) {
        self.announce(cx, id);
        let consumer = self.consumer(id);
        let channel = consumer.channel;
        consumer.phase = ConsumerPhase::Running;
        self.inbox(channel).busy_with = None;
        cx.out.runnable.insert(channel);
    }

    pub(super) fn handle_subscribed(
        &mut self,
        cx: &mut Context,
        log: &mut DeclarationLog,
        (id, subscription): (u64, u64),
        upstream: UpstreamId,
        answer: Answer,
    ) {
        let (consumer, cluster) =
            (self.all.get_mut(&id).expect("it has asked"), cx.upstreams[upstream].cluster.clone());
        if let ConsumerPhase::Subscribing(sequence) = &mut consumer.phase {
            sequence.awaited.remove(&upstream);
        }
        let refusal = match answer {
            Answer::Reply(_) => {
                let own = consumer
                    .subscriptions
                    .get_mut(&subscription)
                    .expect("it lasts until it is answered");
                own.state = if own.state == SubscriptionState::Starting {
                    SubscriptionState::Active
                } else {
                    own.state
                };
                let cluster_queue = consumer.cluster_queue(&cluster);
                (cluster_queue.backoff, cluster_queue.refused_since) = (Backoff::default(), None);
                cluster_queue.others.handle_subscription_change(cx.now);
                consumer.usage.handle_subscribed(cx.now);
                if !consumer.consume.exclusive {
                    self.announce(cx, id);
                }
                return;
            }
            Answer::Lost => return consumer.end_subscription(cx, &mut self.pool, subscription),
            Answer::Refused(refusal) | Answer::Ended(refusal) => refusal,
        };
        consumer.end_subscription(cx, &mut self.pool, subscription);
        // On RabbitMQ 3, a refusal of the added `x-priority` is the only sign that an unknown queue is a
        // stream.
        let has_priority = consumer.consume.arguments.contains_key("x-priority");
        if refusal.text.contains("x-priority") && !has_priority && !consumer.is_stream() {
            consumer.info =
                Some(QueueInfo { queue_type: QueueType::Stream, ..QueueInfo::default() });
            if let ConsumerPhase::Subscribing(sequence) = &mut consumer.phase {
                sequence.next.push_front(cluster);
            }
            return;
        }
        let channel = consumer.channel;
        if let Some(refusal) = consumer.filter_refusal(cx, log, &cluster, refusal) {
            cx.out.refuse(channel, refusal);
            self.remove(cx, log, id);
        }
    }
}

impl Consumer {
    /// Handles a cluster's refusal of a subscription. Returns the refusal if it ends the consumer.
    fn filter_refusal(
        &mut self,
        cx: &Context,
        log: &mut DeclarationLog,
        cluster: &str,
        refusal: Refusal,
    ) -> Option<Refusal> {
        let cluster_queue = self.cluster_queues.entry(cluster.to_owned()).or_default();
        cluster_queue.backoff.add(cx.now, RETRY_PAUSE);
        let since = *cluster_queue.refused_since.get_or_insert(cx.now);
        if refusal.code == 404 && self.is_announced {
            log.mark_lost(cluster, Some(self.consume.queue.as_str()));
        }
        match &mut self.phase {
            ConsumerPhase::Subscribing(sequence) if !self.is_announced => {
                sequence.filter_refusal(cx, log, cluster, refusal)
            }
            // Retrying would close one new connection after another.
            _ if refusal.code >= 500 && !refusal.is_brokers_fault() => Some(refusal),
            // After a partition each side may have an exclusive consumer. The one on the first cluster
            // stays.
            _ if self.consume.exclusive
                && refusal.code == 403
                && cx.has_passed(since, EXCLUSIVE_LIMIT) =>
            {
                self.subscribe_order(cx)
                    .front()
                    .is_some_and(|first| first == cluster)
                    .then_some(refusal)
            }
            _ => None,
        }
    }
}
