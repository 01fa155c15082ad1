//! One consumer of the client's: its subscriptions, and what it knows of its queue on each cluster.

use std::collections::BTreeMap;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic, queue};
use amq_protocol::types::{AMQPValue, ShortString};

use super::balance::Pace;
use super::cancellations::Cancellation;
use super::channel_pool::{ChannelPool, User};
use super::copies::TRIAL_PREFETCH;
use super::held::HeldDeliveries;
use super::inbox::Inbox;
use super::priority;
use super::rivals::Rivals;
use super::single_active::{Lock, Seat};
use crate::session::backoff::Backoff;
use crate::session::context::{Context, Failure};
use crate::session::declarations::DeclarationLog;
use crate::session::round::Round;
use crate::session::upstreams::{Answer, ChannelId, Requester, Upstreams};
use crate::session::{QueueInfo, QueueType, UpstreamId};

/// The prefetch with which the edge acknowledges for a client that does not.
const NO_ACK_PREFETCH: u16 = 1_000;

/// What a consumer asks of a broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::session) enum Request {
    Subscribe(u64),
    Cancel(u64),
    /// Its queue's counts, as of that time.
    Count {
        at: Duration,
    },
    /// Follows a count on the consumer's own channel, so that what was sent before has arrived.
    Flush(Count),
    Lock,
}

/// What a cluster has said of the queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::session) struct Count {
    /// When it was asked.
    pub(super) at: Duration,
    pub(super) ready: u32,
    pub(super) consumers: u32,
    /// There is no such queue.
    pub(super) is_absent: bool,
    /// It is absent, or out of reach with its broker.
    pub(super) is_unavailable: bool,
}

#[derive(Debug)]
pub(super) enum Phase {
    /// It waits to hear what kind of queue it has.
    Describing,
    /// It finds out whether and where it may begin.
    Preparing,
    Subscribing(Round),
    Running,
    Ending,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Starting,
    Active,
    Cancelling,
}

#[derive(Debug)]
pub(super) struct Subscription {
    pub(super) cluster: String,
    pub(super) channel: ChannelId,
    pub(super) tag: String,
    pub(super) state: State,
    /// Zero is no limit.
    pub(super) prefetch: u16,
    /// Its deliveries that wait here, or that the client has not settled.
    pub(super) unsettled: usize,
    /// Whether its broker waits for acknowledgements, as it may though the client sends none.
    pub(super) has_acks: bool,
    pub(super) last_delivery: Option<Duration>,
}

impl Subscription {
    /// How many more its broker may send.
    pub(super) fn credit(&self) -> usize {
        match self.prefetch {
            _ if self.state == State::Cancelling => 0,
            0 => usize::MAX,
            most => usize::from(most).saturating_sub(self.unsettled),
        }
    }
}

/// The queue on one cluster.
#[derive(Debug, Default)]
pub(super) struct Replica {
    pub(super) count: Option<Count>,
    is_counting: bool,
    /// Keeps a subscription that the cluster has refused from being tried again at once.
    pub(super) backoff: Backoff,
    pub(super) refused_since: Option<Duration>,
    /// Since when it has been wanted, and has had no subscription.
    pub(super) unread_since: Option<Duration>,
    /// Since when it has been the open cluster of a single-active pair.
    pub(super) open_since: Option<Duration>,
    /// Whether its messages wait until the pair's other cluster has been read.
    pub(super) is_out_of_turn: bool,
    pub(super) cancellation: Option<Cancellation>,
    /// Where the next subscription to a stream begins, if not where the client said.
    pub(super) stream_start: Option<AMQPValue>,
    pub(super) rivals: Rivals,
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
    pub(super) phase: Phase,
    /// Whether the client knows that it has begun, and whether it wants to hear that.
    pub(super) is_announced: bool,
    pub(super) is_quiet: bool,
    pub(super) subscriptions: BTreeMap<u64, Subscription>,
    /// Those that have ended with deliveries unsettled. A quorum queue still counts them as consumers.
    pub(super) ended: BTreeMap<u64, Subscription>,
    /// By cluster.
    pub(super) replicas: BTreeMap<String, Replica>,
    /// The deliveries that the client has and has not settled.
    pub(super) unsettled: usize,
    pub(super) held: HeldDeliveries,
    pub(super) has_had_delivery: bool,
    pub(super) pace: Pace,
    pub(super) seat: Seat,
    pub(super) lock: Lock,
    pub(super) needs_attention: bool,
}

impl Consumer {
    pub(super) fn new(
        cx: &mut Context,
        channel: u16,
        consume: basic::Consume,
        prefetch: u16,
        is_quiet: bool,
    ) -> Self {
        Self {
            id: cx.next_serial(),
            channel,
            consume,
            info: None,
            has_asked_for_kind: false,
            prefetch,
            began: cx.now,
            phase: Phase::Describing,
            is_announced: false,
            is_quiet,
            subscriptions: BTreeMap::new(),
            ended: BTreeMap::new(),
            replicas: BTreeMap::new(),
            unsettled: 0,
            held: HeldDeliveries::default(),
            has_had_delivery: false,
            pace: Pace::default(),
            seat: Seat::Unneeded,
            lock: Lock::Free { until: Duration::ZERO },
            needs_attention: false,
        }
    }

    pub(super) fn replica(&mut self, cluster: &str) -> &mut Replica {
        self.replicas.entry(cluster.to_owned()).or_default()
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

    /// How many more the client may be given. `usize::MAX` is no limit.
    pub(super) fn free_slots(&self, inbox: &Inbox) -> usize {
        let left = |limit: u16, taken: usize| match limit {
            1.. if !self.consume.no_ack => usize::from(limit).saturating_sub(taken),
            _ => usize::MAX,
        };
        left(self.prefetch, self.unsettled).min(left(inbox.shared_prefetch, inbox.consumed))
    }

    /// How many more the brokers may send before one has to wait here.
    pub(super) fn room(&self, inbox: &Inbox) -> usize {
        self.free_slots(inbox).saturating_sub(self.held.in_turn().len())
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
        // A broker refuses to serve a quorum queue under a channel's limit. A topic's queue is one.
        let is_folded = cx.routes.access.is_some() || self.is_announced && self.is_quorum();
        let (folded, shared) =
            if is_folded { (inbox.shared_prefetch, 0) } else { (0, inbox.shared_prefetch) };
        let channel =
            match pool.acquire(cx, upstream, self.channel, User::Consumer(self.id), shared > 0) {
                Ok(channel) => channel,
                Err(refusal) => return cx.out.fail(Failure::Connection(refusal)),
            };
        let (is_far, id, mut consume) =
            (cx.is_far(&cluster), cx.next_serial(), self.consume.clone());
        // After a switch, a single-active pair's deliveries wait here for the old cluster's.
        let may_wait = !self.is_stream()
            && cx.routes.publish_order(&cx.upstreams[upstream].pair).is_none_or(|it| it.leased);
        let prefetch = if consume.no_ack && may_wait { NO_ACK_PREFETCH } else { prefetch };
        let limits = [prefetch, folded, if is_far { TRIAL_PREFETCH } else { 0 }];
        let prefetch = limits.into_iter().filter(|limit| *limit > 0).min().unwrap_or_default();
        // These may have to be given back: as copies, or because another cluster refuses the consumer.
        consume.no_ack &= !is_far && !consume.exclusive && !may_wait;
        let (has_acks, wanted) = (!consume.no_ack, consume.consumer_tag.as_str());
        let tag = pool.add_tag(channel, wanted, (self.id, id), !has_acks || self.is_stream());
        consume.consumer_tag = ShortString::truncated(&tag);
        match self.is_stream() {
            true => self.resume_stream(cx, &cluster, &mut consume),
            false => priority::adjust(cx, upstream, self.is_quorum(), &mut consume),
        }
        pool.set_prefetch(cx, channel, prefetch, shared);
        let by = Requester::Consumer(self.id, Request::Subscribe(id));
        cx.upstreams.request(channel, by, AMQPClass::Basic(basic::AMQPMethod::Consume(consume)));
        self.replica(&cluster).unread_since = None;
        let (state, prefetch) = (State::Starting, if has_acks { prefetch } else { 0 });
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
            if subscription.state != State::Cancelling && is_cancelled(subscription) {
                subscription.state = State::Cancelling;
                let consumer_tag = ShortString::truncated(&subscription.tag);
                let cancel =
                    basic::AMQPMethod::Cancel(basic::Cancel { consumer_tag, nowait: false });
                let by = Requester::Consumer(self.id, Request::Cancel(*id));
                cx.upstreams.request(subscription.channel, by, AMQPClass::Basic(cancel));
            }
        }
    }

    /// It may have ended already, with its channel.
    pub(super) fn end_subscription(&mut self, cx: &mut Context, pool: &mut ChannelPool, id: u64) {
        self.give_up_renewals(cx, pool, id);
        if let Some(subscription) = self.subscriptions.remove(&id) {
            pool.remove_tag(subscription.channel, &subscription.tag);
            self.replica(&subscription.cluster).rivals.handle_new_place(cx.now);
            if subscription.unsettled > 0 {
                self.ended.insert(id, subscription);
            }
        }
        self.needs_attention = true;
    }

    /// The broker delivers again what came by that channel, unless it is a stream's, its queue has
    /// gone with it, or it has forgotten it.
    pub(super) fn handle_channel_closed(&mut self, now: Duration, channel: ChannelId) {
        for all in [&mut self.subscriptions, &mut self.ended] {
            for (_, closed) in all.extract_if(.., |_, it| it.channel == channel) {
                self.replicas.entry(closed.cluster).or_default().rivals.handle_new_place(now);
            }
        }
        if self.is_stream() || self.is_temporary() {
            self.held.keep_renewals(channel);
        } else {
            self.held.take_where(|held| held.source.0 == channel && held.has_acks);
        }
        self.needs_attention = true;
    }

    /// The subscription may have ended since it delivered, or gone with its channel.
    pub(super) fn note_settled(&mut self, now: Duration, subscription: u64) {
        for all in [&mut self.subscriptions, &mut self.ended] {
            all.entry(subscription).and_modify(|it| it.unsettled -= 1);
        }
        let only = subscription..=subscription;
        for (_, spent) in self.ended.extract_if(only, |_, it| it.unsettled == 0) {
            self.replicas.entry(spent.cluster).or_default().rivals.handle_change(now);
        }
    }

    /// The upstream's count, if one has been asked for since that time. Otherwise it asks.
    pub(super) fn count_since(
        &mut self,
        cx: &mut Context,
        upstream: UpstreamId,
        since: Duration,
    ) -> Option<Count> {
        let replica = self.replicas.entry(cx.upstreams[upstream].cluster.clone()).or_default();
        let count = replica.count.filter(|count| count.at >= since);
        if count.is_none() && cx.now >= since && !std::mem::replace(&mut replica.is_counting, true)
        {
            let by = Requester::Consumer(self.id, Request::Count { at: cx.now });
            cx.upstreams.inspect(upstream, by, self.consume.queue.as_str());
        }
        count
    }

    pub(super) fn handle_count(
        &mut self,
        cx: &mut Context,
        upstream: UpstreamId,
        request: Request,
        answer: &Answer,
    ) {
        let count = match (request, answer) {
            (Request::Flush(count), Answer::Reply(_)) => Some(count),
            (Request::Count { at }, Answer::Reply(reply)) => {
                let AMQPClass::Queue(queue::AMQPMethod::DeclareOk(ok)) = &reply.method else {
                    return;
                };
                let (ready, consumers) = (ok.message_count, ok.consumer_count);
                let count = Count { at, ready, consumers, ..Count::default() };
                let own = self.subscriptions.values().find(|it| it.channel.upstream == upstream);
                if let Some(own) = own.filter(|_| ready == 0) {
                    let by = Requester::Consumer(self.id, Request::Flush(count));
                    return cx.upstreams.request(own.channel, by, Upstreams::no_op());
                }
                Some(count)
            }
            (Request::Count { at }, Answer::Refused(refusal)) => {
                let (is_absent, is_unavailable) = (refusal.is_absence(), refusal.code == 404);
                Some(Count { at, is_absent, is_unavailable, ..Count::default() })
            }
            _ => None,
        };
        let replica = self.replica(&cx.upstreams[upstream].cluster);
        (replica.count, replica.is_counting) = (count, false);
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
