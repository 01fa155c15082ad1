//! A consumer's beginning, up to the client's `basic.consume-ok`.

use std::collections::VecDeque;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};

use super::Consumers;
use super::channel_pool::User;
use super::consumer::{Consumer, Phase, State};
use super::single_active::Seat;
use crate::session::backoff::{Backoff, RETRY_PAUSE};
use crate::session::context::Context;
use crate::session::declarations::DeclarationLog;
use crate::session::round::{Round, Turn};
use crate::session::upstreams::Answer;
use crate::session::{Action, QueueInfo, QueueType, UpstreamId};
use crate::{Cluster, Refusal};

/// How long an exclusive consumer is refused by the first cluster before it gives way. Its own last
/// connection there may take 15 s to be found dead.
const EXCLUSIVE_LIMIT: Duration = Duration::from_secs(20);

/// The clusters that a get or a new consumer reads, in the order in which they are asked. The closed
/// cluster of a single-active pair has the older messages.
pub(super) fn reading_order(cx: &Context, queue: &str) -> VecDeque<String> {
    let is_read = |it: &&Cluster| cx.reads(it) && cx.routes.has_queue(it, queue);
    let mut clusters: Vec<&Cluster> = cx.routes.clusters.iter().filter(is_read).collect();
    clusters.sort_by_key(|cluster| cx.routes.closed_before(cluster).is_some());
    clusters.into_iter().map(|cluster| cluster.name.clone()).collect()
}

impl Consumer {
    /// Asks the control plane what kind of queue it has, once.
    pub(super) fn describe(&mut self, cx: &mut Context) {
        if !std::mem::replace(&mut self.has_asked_for_kind, true) {
            cx.out.actions.push_back(Action::Describe { queue: self.consume.queue.to_string() });
        }
    }

    fn round_order(&self, cx: &Context) -> VecDeque<String> {
        let mut order = reading_order(cx, self.consume.queue.as_str());
        // Of two rivals, one is refused by the first cluster and never gets to the second.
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
        is_quiet: bool,
    ) {
        let (queue, tag) = (consume.queue.to_string(), consume.consumer_tag.to_string());
        let inbox = self.inbox(channel);
        let mut consumer = Consumer::new(cx, channel, consume, inbox.prefetch, is_quiet);
        inbox.consumers.insert(tag, *inbox.busy_with.insert(consumer.id));
        let topic = QueueInfo { queue_type: QueueType::Quorum, ..QueueInfo::default() };
        consumer.info = log.queue_info(&queue).or(cx.routes.access.as_ref().map(|_| topic));
        cx.access.count_consumed(cx.routes.access.as_ref(), &queue, 0);
        // Where a consumer that excludes others may subscribe depends on its queue's type.
        let excludes = consumer.consume.exclusive || consumer.is_single_active();
        if consumer.info.is_none() || excludes && consumer.queue_type() == QueueType::Unknown {
            consumer.describe(cx);
        } else {
            consumer.phase = Phase::Preparing;
        }
        self.all.insert(consumer.id, consumer);
    }

    pub(in crate::session) fn handle_description(&mut self, queue: &str, info: Option<QueueInfo>) {
        for consumer in self.all.values_mut().filter(|it| it.consume.queue.as_str() == queue) {
            if consumer.queue_type() == QueueType::Unknown {
                consumer.info = info.or(consumer.info);
            }
            if matches!(consumer.phase, Phase::Describing) {
                consumer.phase = Phase::Preparing;
            }
        }
    }

    pub(super) fn advance_start(&mut self, cx: &mut Context, log: &mut DeclarationLog, id: u64) {
        let Some(consumer) = self.all.get_mut(&id) else { return };
        if matches!(consumer.phase, Phase::Describing)
            && cx.has_passed(consumer.began, cx.config.confirm_timeout)
        {
            consumer.phase = Phase::Preparing;
        }
        if matches!(consumer.phase, Phase::Preparing) {
            self.prepare(cx, log, id);
        }
        self.advance_round(cx, log, id);
    }

    fn prepare(&mut self, cx: &mut Context, log: &mut DeclarationLog, id: u64) {
        let (is_locked_here, reaches) = (self.is_locked_by_another(id), self.reaches(cx, log, id));
        let consumer = self.consumer(id);
        match consumer.place_in_stream(cx, &reaches) {
            Ok(true) => {}
            Ok(false) => return,
            Err(refusal) => {
                cx.out.refuse(consumer.channel, refusal);
                self.remove(cx, log, id);
                return;
            }
        }
        consumer.compete(cx, &reaches, is_locked_here);
        match consumer.seat {
            Seat::Unneeded | Seat::Active => {
                consumer.follow_order(cx, &reaches, true);
                let order = consumer.round_order(cx);
                consumer.phase = Phase::Subscribing(Round::new(cx, order));
            }
            Seat::Standby { has_looked: true, .. } => self.run(cx, id),
            _ => {}
        }
    }

    fn advance_round(&mut self, cx: &mut Context, log: &mut DeclarationLog, id: u64) {
        while let Some(consumer) = self.all.get_mut(&id) {
            let inbox = &self.inboxes[&consumer.channel];
            let has_begun = consumer.subscriptions.values().any(|it| it.state == State::Active);
            let (wants_all, order) = (consumer.starts_everywhere(inbox), consumer.round_order(cx));
            let Phase::Subscribing(round) = &mut consumer.phase else { return };
            if has_begun && !wants_all {
                return self.run(cx, id);
            }
            match round.turn(cx, log, true) {
                Turn::Wait => return,
                Turn::Ask(upstream) => {
                    let (user, has_limit) = (User::Consumer(id), inbox.shared_prefetch > 0);
                    let shares =
                        self.pool.to_share(cx, upstream, consumer.channel, &user, has_limit);
                    // It could be refused, which would cost the others on that channel their deliveries.
                    if has_begun && shares.is_some() && !consumer.consume.exclusive {
                        round.awaited.remove(&upstream);
                    } else {
                        consumer.subscribe(cx, &mut self.pool, inbox, upstream, consumer.prefetch);
                    }
                }
                Turn::Over if has_begun || consumer.is_announced => return self.run(cx, id),
                Turn::Over => {
                    if !round.retry(cx, consumer.channel, order) {
                        self.remove(cx, log, id);
                    }
                    return;
                }
            }
        }
    }

    fn announce(&mut self, cx: &mut Context, id: u64) {
        let consumer = self.consumer(id);
        if !std::mem::replace(&mut consumer.is_announced, true) && !consumer.is_quiet {
            let ok = basic::ConsumeOk { consumer_tag: consumer.consume.consumer_tag.clone() };
            cx.out.tell(consumer.channel, AMQPClass::Basic(basic::AMQPMethod::ConsumeOk(ok)));
        }
        self.hand_over(cx, id);
    }

    fn run(&mut self, cx: &mut Context, id: u64) {
        self.announce(cx, id);
        let consumer = self.consumer(id);
        let channel = consumer.channel;
        consumer.phase = Phase::Running;
        self.inbox(channel).busy_with = None;
        cx.out.woken.insert(channel);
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
        if let Phase::Subscribing(round) = &mut consumer.phase {
            round.awaited.remove(&upstream);
        }
        let refusal = match answer {
            Answer::Reply(_) => {
                let own = consumer
                    .subscriptions
                    .get_mut(&subscription)
                    .expect("it lasts until it is answered");
                own.state = if own.state == State::Starting { State::Active } else { own.state };
                let replica = consumer.replica(&cluster);
                (replica.backoff, replica.refused_since) = (Backoff::default(), None);
                replica.rivals.handle_new_place(cx.now);
                consumer.pace.handle_subscribed(cx.now);
                if !consumer.consume.exclusive {
                    self.announce(cx, id);
                }
                return;
            }
            Answer::Lost => return consumer.end_subscription(cx, &mut self.pool, subscription),
            Answer::Refused(refusal) | Answer::Ended(refusal) => refusal,
        };
        consumer.end_subscription(cx, &mut self.pool, subscription);
        // Only a refusal shows that an unknown queue on RabbitMQ 3 is a stream.
        let has_priority = consumer.consume.arguments.contains_key("x-priority");
        if refusal.text.contains("x-priority") && !has_priority && !consumer.is_stream() {
            consumer.info =
                Some(QueueInfo { queue_type: QueueType::Stream, ..QueueInfo::default() });
            if let Phase::Subscribing(round) = &mut consumer.phase {
                round.next.push_front(cluster);
            }
            return;
        }
        let channel = consumer.channel;
        if let Some(refusal) = consumer.weigh(cx, log, &cluster, refusal) {
            cx.out.refuse(channel, refusal);
            self.remove(cx, log, id);
        }
    }
}

impl Consumer {
    /// Takes a cluster's refusal of a subscription, and gives it back if it ends the consumer.
    fn weigh(
        &mut self,
        cx: &Context,
        log: &mut DeclarationLog,
        cluster: &str,
        refusal: Refusal,
    ) -> Option<Refusal> {
        let replica = self.replicas.entry(cluster.to_owned()).or_default();
        replica.backoff.add(cx.now, RETRY_PAUSE);
        let since = *replica.refused_since.get_or_insert(cx.now);
        if refusal.code == 404 && self.is_announced {
            log.lose(cluster, Some(self.consume.queue.as_str()));
        }
        match &mut self.phase {
            Phase::Subscribing(round) if !self.is_announced => {
                round.weigh(cx, log, cluster, refusal)
            }
            // It would close each new connection in turn.
            _ if refusal.code >= 500 && !refusal.is_brokers_fault() => Some(refusal),
            // After a split each side may have had one. That on the first cluster stays.
            _ if self.consume.exclusive
                && refusal.code == 403
                && cx.has_passed(since, EXCLUSIVE_LIMIT) =>
            {
                self.round_order(cx)
                    .front()
                    .is_some_and(|first| first == cluster)
                    .then_some(refusal)
            }
            _ => None,
        }
    }
}
