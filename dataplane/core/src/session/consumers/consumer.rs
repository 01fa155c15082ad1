//! One of the client's consumers: its subscriptions, and what it knows about its queue on each cluster.

use std::collections::BTreeMap;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic, queue};
use amq_protocol::types::{AMQPValue, ShortString};

use super::balance::PrefetchUsage;
use super::cancellations::Cancellation;
use super::channel_pool::{ChannelPool, ChannelUser};
use super::held::HeldDeliveries;
use super::inbox::Inbox;
use super::other_consumers::OtherConsumers;
use super::priority;
use super::remote_copies::REMOTE_PREFETCH;
use super::single_active::{Lock, SingleActiveState};
use crate::session::backoff::Backoff;
use crate::session::context::{Context, Failure};
use crate::session::declarations::DeclarationLog;
use crate::session::request_sequence::RequestSequence;
use crate::session::upstreams::{Answer, ChannelId, Requester, Upstreams};
use crate::session::{QueueInfo, QueueType, UpstreamId};

/// The prefetch used when the edge acknowledges on behalf of a `no-ack` client.
const NO_ACK_PREFETCH: u16 = 1_000;

/// A request that a consumer has sent to a broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::session) enum ConsumerRequest {
    Subscribe(u64),
    Cancel(u64),
    /// A passive declare for the queue's counts, sent at that time.
    Count {
        at: Duration,
    },
    /// A no-op on the consumer's own channel, sent after a count of zero. Its reply shows that all earlier
    /// deliveries have arrived.
    Flush(QueueCounts),
    Lock,
}

/// A cluster's answer to a passive declare of the queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::session) struct QueueCounts {
    /// When the count was requested.
    pub(super) at: Duration,
    pub(super) ready: u32,
    pub(super) consumers: u32,
    /// The queue does not exist.
    pub(super) is_absent: bool,
    /// The queue does not exist, or its broker is down.
    pub(super) is_unavailable: bool,
}

#[derive(Debug)]
pub(super) enum ConsumerPhase {
    /// Waiting to learn what kind of queue it reads.
    Describing,
    /// Finding out whether it may start, and where in a stream.
    Preparing,
    Subscribing(RequestSequence),
    Running,
    Ending,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SubscriptionState {
    Starting,
    Active,
    Cancelling,
}

#[derive(Debug)]
pub(super) struct Subscription {
    pub(super) cluster: String,
    pub(super) channel: ChannelId,
    pub(super) tag: String,
    pub(super) state: SubscriptionState,
    /// Zero is no limit.
    pub(super) prefetch: u16,
    /// How many of its deliveries are held here, or are with the client and unsettled.
    pub(super) unsettled: usize,
    /// Whether the broker expects acknowledgements. It may, even if the client consumes with `no-ack`.
    pub(super) has_acks: bool,
    pub(super) last_delivery: Option<Duration>,
}

impl Subscription {
    /// Returns how many more messages the broker may send on this subscription.
    pub(super) fn credit(&self) -> usize {
        match self.prefetch {
            _ if self.state == SubscriptionState::Cancelling => 0,
            0 => usize::MAX,
            most => usize::from(most).saturating_sub(self.unsettled),
        }
    }
}

/// What a consumer knows about its queue on one cluster.
#[derive(Debug, Default)]
pub(super) struct ClusterQueue {
    pub(super) count: Option<QueueCounts>,
    is_counting: bool,
    /// Delays the retry of a subscription that the cluster has refused.
    pub(super) backoff: Backoff,
    pub(super) refused_since: Option<Duration>,
    /// Since when the cluster has been wanted but has had no subscription.
    pub(super) unread_since: Option<Duration>,
    /// Since when the cluster has been the open one of a single-active pair.
    pub(super) open_since: Option<Duration>,
    /// Whether its messages must wait until the queue on the pair's other cluster is empty.
    pub(super) is_out_of_turn: bool,
    pub(super) cancellation: Option<Cancellation>,
    /// Where the next subscription to a stream begins, if not where the client said.
    pub(super) stream_start: Option<AMQPValue>,
    pub(super) others: OtherConsumers,
}

#[derive(Debug)]
pub(super) struct Consumer {
    pub(super) id: u64,
    pub(super) channel: u16,
    pub(super) consume: basic::Consume,
    pub(super) info: Option<QueueInfo>,
    pub(super) has_asked_for_kind: bool,
    pub(super) prefetch: u16,
    pub(super) began: Duration,
    pub(super) phase: ConsumerPhase,
    /// Whether the consumer has started from the client's point of view, and whether the client set
    /// `nowait`.
    pub(super) is_announced: bool,
    pub(super) is_nowait: bool,
    pub(super) subscriptions: BTreeMap<u64, Subscription>,
    /// The subscriptions that have ended with unsettled deliveries. A quorum queue still counts them as
    /// consumers.
    pub(super) ended: BTreeMap<u64, Subscription>,
    /// By cluster.
    pub(super) cluster_queues: BTreeMap<String, ClusterQueue>,
    /// How many deliveries the client has been given and has not settled.
    pub(super) unsettled: usize,
    pub(super) held: HeldDeliveries,
    pub(super) has_had_delivery: bool,
    pub(super) usage: PrefetchUsage,
    pub(super) single_active: SingleActiveState,
    pub(super) lock: Lock,
    /// Whether the consumer has a decision to make soon, and so wants frequent timeouts.
    pub(super) needs_poll: bool,
}

impl Consumer {
    pub(super) fn new(
        cx: &mut Context,
        channel: u16,
        consume: basic::Consume,
        prefetch: u16,
        is_nowait: bool,
    ) -> Self {
        Self {
            id: cx.next_serial(),
            channel,
            consume,
            info: None,
            has_asked_for_kind: false,
            prefetch,
            began: cx.now,
            phase: ConsumerPhase::Describing,
            is_announced: false,
            is_nowait,
            subscriptions: BTreeMap::new(),
            ended: BTreeMap::new(),
            cluster_queues: BTreeMap::new(),
            unsettled: 0,
            held: HeldDeliveries::default(),
            has_had_delivery: false,
            usage: PrefetchUsage::default(),
            single_active: SingleActiveState::Unneeded,
            lock: Lock::Free { until: Duration::ZERO },
            needs_poll: false,
        }
    }

    pub(super) fn cluster_queue(&mut self, cluster: &str) -> &mut ClusterQueue {
        self.cluster_queues.entry(cluster.to_owned()).or_default()
    }

    pub(super) fn queue_type(&self) -> QueueType {
        self.info.map_or(QueueType::Unknown, |info| info.queue_type)
    }

    pub(super) fn is_quorum(&self) -> bool {
        self.queue_type() == QueueType::Quorum
    }

    pub(super) fn is_single_active(&self) -> bool {
        self.info.is_some_and(|info| info.is_single_active)
    }

    pub(super) fn is_temporary(&self) -> bool {
        self.info.is_some_and(|info| info.is_temporary)
    }

    pub(super) fn has_foreign_temporary_queue(&self, log: &DeclarationLog) -> bool {
        self.is_temporary() && log.queue_info(self.consume.queue.as_str()).is_none()
    }

    pub(super) fn on<'a>(&'a self, cluster: &'a str) -> impl Iterator<Item = &'a Subscription> {
        self.subscriptions.values().filter(move |it| it.cluster == cluster)
    }

    /// Returns how many more deliveries the prefetch lets the client have. `usize::MAX` means no limit.
    pub(super) fn free_slots(&self, inbox: &Inbox) -> usize {
        let left = |limit: u16, taken: usize| match limit {
            1.. if !self.consume.no_ack => usize::from(limit).saturating_sub(taken),
            _ => usize::MAX,
        };
        left(self.prefetch, self.unsettled).min(left(inbox.shared_prefetch, inbox.consumed))
    }

    /// Returns how many more messages the brokers may send before one has to be held.
    pub(super) fn room(&self, inbox: &Inbox) -> usize {
        self.free_slots(inbox).saturating_sub(self.held.in_turn().len())
    }

    /// Whether the channel-wide prefetch is folded into a subscription's own. A broker refuses to serve a quorum queue
    /// under that limit, and only a client that would be refused by every cluster gets the refusal.
    pub(super) fn is_folded(&self, cx: &Context, upstream: UpstreamId) -> bool {
        match self.is_quorum() || self.is_stream() {
            true => self.is_announced || cx.routes.access.is_some(),
            false if self.consume.exclusive => {
                let cluster = cx.routes.cluster(&cx.upstreams[upstream].cluster);
                !self.is_temporary() && cluster.is_some_and(|it| it.makes_quorum_queues)
            }
            false => !self.is_temporary() && cx.may_have_quorum_copies(upstream),
        }
    }

    pub(super) fn subscribe(
        &mut self,
        cx: &mut Context,
        pool: &mut ChannelPool,
        inbox: &Inbox,
        upstream: UpstreamId,
        prefetch: u16,
    ) {
        let cluster = cx.upstreams[upstream].cluster.clone();
        let (folded, shared) = if self.is_folded(cx, upstream) {
            (inbox.shared_prefetch, 0)
        } else {
            (0, inbox.shared_prefetch)
        };
        let channel = match pool.acquire(
            cx,
            upstream,
            self.channel,
            ChannelUser::Consumer(self.id),
            shared > 0,
        ) {
            Ok(channel) => channel,
            Err(refusal) => return cx.out.fail(Failure::Connection(refusal)),
        };
        let (is_remote, id, mut consume) =
            (cx.is_remote(&cluster), cx.next_serial(), self.consume.clone());
        // After a switch, a single-active pair's deliveries wait here for the old cluster's.
        let may_wait = !self.is_stream()
            && cx.routes.publish_order(&cx.upstreams[upstream].pair).is_none_or(|it| it.leased);
        let prefetch = if consume.no_ack && may_wait { NO_ACK_PREFETCH } else { prefetch };
        let limits = [prefetch, folded, if is_remote { REMOTE_PREFETCH } else { 0 }];
        let prefetch = limits.into_iter().filter(|limit| *limit > 0).min().unwrap_or_default();
        // Use acks for deliveries that may have to be requeued: because they are copies, are held for the
        // old cluster's, or another cluster refuses an exclusive consumer.
        consume.no_ack &= !is_remote && !consume.exclusive && !may_wait;
        let (has_acks, wanted) = (!consume.no_ack, consume.consumer_tag.as_str());
        let tag = pool.add_tag(channel, wanted, (self.id, id), !has_acks || self.is_stream());
        consume.consumer_tag = ShortString::truncated(&tag);
        match self.is_stream() {
            true => self.resume_stream(cx, &cluster, &mut consume),
            false => priority::adjust(cx, upstream, self.is_quorum(), &mut consume),
        }
        pool.set_prefetch(cx, channel, prefetch, shared);
        let by = Requester::Consumer(self.id, ConsumerRequest::Subscribe(id));
        cx.upstreams.request(channel, by, AMQPClass::Basic(basic::AMQPMethod::Consume(consume)));
        self.cluster_queue(&cluster).unread_since = None;
        let (state, prefetch) = (SubscriptionState::Starting, if has_acks { prefetch } else { 0 });
        let (unsettled, last_delivery) = (0, None);
        let subscription = Subscription {
            cluster,
            channel,
            tag,
            state,
            prefetch,
            unsettled,
            has_acks,
            last_delivery,
        };
        self.subscriptions.insert(id, subscription);
    }

    pub(super) fn cancel_where(
        &mut self,
        cx: &mut Context,
        is_cancelled: impl Fn(&Subscription) -> bool,
    ) {
        for (id, subscription) in &mut self.subscriptions {
            if subscription.state != SubscriptionState::Cancelling && is_cancelled(subscription) {
                subscription.state = SubscriptionState::Cancelling;
                let consumer_tag = ShortString::truncated(&subscription.tag);
                let cancel =
                    basic::AMQPMethod::Cancel(basic::Cancel { consumer_tag, nowait: false });
                let by = Requester::Consumer(self.id, ConsumerRequest::Cancel(*id));
                cx.upstreams.request(subscription.channel, by, AMQPClass::Basic(cancel));
            }
        }
    }

    /// Forgets a subscription that the broker has ended or refused. It may already have gone with its
    /// channel.
    pub(super) fn end_subscription(&mut self, cx: &mut Context, pool: &mut ChannelPool, id: u64) {
        self.give_up_renewals(cx, pool, id);
        if let Some(subscription) = self.subscriptions.remove(&id) {
            pool.remove_tag(subscription.channel, &subscription.tag);
            self.cluster_queue(&subscription.cluster).others.handle_subscription_change(cx.now);
            if subscription.unsettled > 0 {
                self.ended.insert(id, subscription);
            }
        }
        self.needs_poll = true;
    }

    /// Forgets the subscriptions on a closed channel, and drops the held deliveries that the broker will
    /// redeliver. Those of a stream, a temporary queue or a `no-ack` subscription are kept, since they
    /// would not come again.
    pub(super) fn handle_channel_closed(&mut self, now: Duration, channel: ChannelId) {
        for all in [&mut self.subscriptions, &mut self.ended] {
            for (_, closed) in all.extract_if(.., |_, it| it.channel == channel) {
                self.cluster_queues
                    .entry(closed.cluster)
                    .or_default()
                    .others
                    .handle_subscription_change(now);
            }
        }
        if self.is_stream() || self.is_temporary() {
            self.held.keep_renewals(channel);
        } else {
            self.held.take_where(|held| held.source.0 == channel && held.has_acks);
        }
        self.needs_poll = true;
    }

    /// Records that one of a subscription's deliveries is settled. The subscription may have ended since.
    pub(super) fn note_settled(&mut self, now: Duration, subscription: u64) {
        for all in [&mut self.subscriptions, &mut self.ended] {
            all.entry(subscription).and_modify(|it| it.unsettled -= 1);
        }
        let only = subscription..=subscription;
        for (_, spent) in self.ended.extract_if(only, |_, it| it.unsettled == 0) {
            self.cluster_queues.entry(spent.cluster).or_default().others.handle_change(now);
        }
    }

    /// Returns the queue's counts on that upstream, if they were requested at or after `since`. Otherwise
    /// returns `None`, and requests them once that time has come.
    pub(super) fn count_since(
        &mut self,
        cx: &mut Context,
        upstream: UpstreamId,
        since: Duration,
    ) -> Option<QueueCounts> {
        let cluster_queue =
            self.cluster_queues.entry(cx.upstreams[upstream].cluster.clone()).or_default();
        let count = cluster_queue.count.filter(|count| count.at >= since);
        if count.is_none()
            && cx.now >= since
            && !std::mem::replace(&mut cluster_queue.is_counting, true)
        {
            let by = Requester::Consumer(self.id, ConsumerRequest::Count { at: cx.now });
            cx.upstreams.inspect(upstream, by, self.consume.queue.as_str());
        }
        count
    }

    pub(super) fn handle_count(
        &mut self,
        cx: &mut Context,
        upstream: UpstreamId,
        request: ConsumerRequest,
        answer: &Answer,
    ) {
        let count = match (request, answer) {
            (ConsumerRequest::Flush(count), Answer::Reply(_)) => Some(count),
            (ConsumerRequest::Count { at }, Answer::Reply(reply)) => {
                let AMQPClass::Queue(queue::AMQPMethod::DeclareOk(ok)) = &reply.method else {
                    return;
                };
                let (ready, consumers) = (ok.message_count, ok.consumer_count);
                let count = QueueCounts { at, ready, consumers, ..QueueCounts::default() };
                let own = self.subscriptions.values().find(|it| it.channel.upstream == upstream);
                if let Some(own) = own.filter(|_| ready == 0) {
                    let by = Requester::Consumer(self.id, ConsumerRequest::Flush(count));
                    return cx.upstreams.request(own.channel, by, Upstreams::no_op());
                }
                Some(count)
            }
            (ConsumerRequest::Count { at }, Answer::Refused(refusal)) => {
                let (is_absent, is_unavailable) = (refusal.is_not_found(), refusal.code == 404);
                Some(QueueCounts { at, is_absent, is_unavailable, ..QueueCounts::default() })
            }
            _ => None,
        };
        let cluster_queue = self.cluster_queue(&cx.upstreams[upstream].cluster);
        (cluster_queue.count, cluster_queue.is_counting) = (count, false);
    }

    pub(super) fn check_invariants(&self, pool: &ChannelPool) {
        assert!(self.prefetch == 0 || self.unsettled <= self.prefetch.into(), "over its prefetch");
        self.held.check_invariants();
        for (id, subscription) in &self.subscriptions {
            assert_eq!(
                pool.subscription(subscription.channel, &subscription.tag),
                Some((self.id, *id))
            );
            let held = self.held.iter().filter(|it| it.subscription == *id && it.is_unsettled());
            assert!(held.count() <= subscription.unsettled);
        }
        assert!(self.ended.values().all(|it| it.unsettled > 0));
        let mut renewing = self.held.iter().filter(|held| held.is_renewing);
        assert!(renewing.all(|held| self.subscriptions.contains_key(&held.subscription)));
    }
}
