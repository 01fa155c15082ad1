//! The messages that no broker has confirmed yet, and which pair each waits for.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};

use super::misses::Miss;
use super::twins::Carrier;
use crate::session::UpstreamId;
use crate::session::backoff::Backoff;
use crate::session::context::Context;
use crate::{Content, Frame};

/// 2⁶⁴ over the golden ratio. Its multiples fill the range evenly, so even a short run keeps to the weights.
const STRIDE: u64 = 0x9E37_79B9_7F4A_7C15;

#[derive(Debug)]
pub(super) struct Message {
    pub(super) frame: Frame,
    /// Its place among its channel's publishes, from 1.
    pub(super) number: u64,
    /// Set for a direct reply, which is for this cluster or none.
    pub(super) only_to: Option<String>,
    pub(super) carrier: Carrier,
    pub(super) in_transaction: bool,
    /// The clusters that confirmed it without a lease, and so need no twin.
    pub(super) taken_by: BTreeSet<String>,
    /// When it was last sent.
    pub(super) sent: Duration,
    pub(super) resends: u32,
    /// Set once a cluster has returned or nacked it.
    pub(super) miss: Option<Box<Miss>>,
}

impl Message {
    pub(super) fn new(
        frame: Frame,
        number: u64,
        only_to: Option<String>,
        carrier: Carrier,
        in_transaction: bool,
    ) -> Self {
        let (taken_by, sent, resends, miss) = Default::default();
        Self { frame, number, only_to, carrier, in_transaction, taken_by, sent, resends, miss }
    }
}

/// A publish's exchange and routing key.
pub(super) fn address(frame: &Frame) -> (&str, &str) {
    let AMQPClass::Basic(basic::AMQPMethod::Publish(publish)) = &frame.method else {
        unreachable!("only publishes are kept")
    };
    (publish.exchange.as_str(), publish.routing_key.as_str())
}

/// The publishing to one pair.
#[derive(Debug, Default)]
pub(super) struct PairQueue {
    pub(super) unsent: BTreeSet<u64>,
    /// The upstream that takes new messages, and the cluster that last did.
    pub(super) upstream: Option<UpstreamId>,
    pub(super) last_cluster: Option<String>,
    /// When the session last chose another cluster than it had used, or than the routes name first.
    pub(super) moved_at: Option<Duration>,
    /// Whether they wait only for the confirms of the upstream that is being replaced.
    pub(super) is_behind: bool,
    /// Since when messages have waited with no upstream to take them.
    pub(super) stuck_since: Option<Duration>,
    /// Whether those that may go to another pair do, until it has an upstream again.
    pub(super) is_spilling: bool,
    /// For a single-active pair: the cluster last open, and whether that is leased now.
    pub(super) lease: Option<(String, bool)>,
    /// Keeps what a broker has refused for now from being sent again at once.
    pub(super) backoff: Backoff,
}

impl PairQueue {
    pub(super) fn permits(&self, cluster: &str) -> bool {
        self.lease.as_ref().is_none_or(|(open, is_held)| open == cluster && *is_held)
    }
}

/// Each message is in one place: throttled, admitted, unsent, a reply to send, sent, unleased, missed, or
/// behind its twin.
#[derive(Debug, Default)]
pub(super) struct Outbox {
    /// By an id that rises.
    pub(super) messages: BTreeMap<u64, Message>,
    last_id: u64,
    bytes: usize,
    /// By topic, those that wait for their rate limit.
    pub(super) throttled: BTreeMap<String, VecDeque<u64>>,
    /// Those of a transaction that have passed their rate limit, and wait for the rest of it.
    admitted: BTreeSet<u64>,
    /// By pair. Those that have no pair yet wait under an empty name.
    pub(super) queues: BTreeMap<String, PairQueue>,
    /// The unsent direct replies.
    pub(super) replies: BTreeSet<u64>,
    /// Those that a cluster confirmed while there was no lease on it, with its pair and its name.
    pub(super) unleased: BTreeMap<u64, (String, String)>,
    /// Those that a cluster has returned or nacked, and whose client has not been told.
    pub(super) missed: BTreeSet<u64>,
}

impl Outbox {
    pub(super) fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    /// In messages, and in bytes.
    pub(super) fn size(&self) -> (usize, usize) {
        (self.messages.len(), self.bytes)
    }

    pub(super) fn add(&mut self, message: Message) -> u64 {
        self.last_id += 1;
        self.bytes += message.frame.content.as_ref().map_or(0, Content::size);
        self.messages.insert(self.last_id, message);
        self.last_id
    }

    pub(super) fn remove(&mut self, id: u64) -> Message {
        self.replies.remove(&id);
        self.admitted.remove(&id);
        self.unleased.remove(&id);
        self.missed.remove(&id);
        let message = self.messages.remove(&id).expect("a message is removed once");
        self.bytes -= message.frame.content.as_ref().map_or(0, Content::size);
        message
    }

    pub(super) fn discard(&mut self, channel: u16) {
        let own = self.messages.iter().filter(|(_, message)| message.frame.channel == channel);
        let ids: BTreeSet<u64> = own.map(|(id, _)| *id).collect();
        ids.iter().for_each(|id| _ = self.remove(*id));
        self.queues.values_mut().for_each(|queue| queue.unsent.retain(|id| !ids.contains(id)));
        self.throttled.values_mut().for_each(|waiting| waiting.retain(|id| !ids.contains(id)));
        self.throttled.retain(|_, waiting| !waiting.is_empty());
    }

    pub(super) fn throttle(&mut self, id: u64) {
        let topic = address(&self.messages[&id].frame).0;
        self.throttled.entry(topic.to_owned()).or_default().push_back(id);
    }

    /// Gives the messages that can go now.
    pub(super) fn admit(&mut self, topic: &str, count: usize) -> Vec<u64> {
        let waiting = self.throttled.get_mut(topic).into_iter();
        let ids = waiting.flat_map(|waiting| waiting.drain(..count.min(waiting.len())));
        let (transacted, mut ids): (Vec<u64>, _) =
            ids.partition(|id| self.messages[id].in_transaction);
        self.throttled.retain(|_, waiting| !waiting.is_empty());
        if !transacted.is_empty() {
            self.admitted.extend(transacted);
            let channel = |id: &u64| self.messages[id].frame.channel;
            let incomplete = BTreeSet::from_iter(self.throttled.values().flatten().map(channel));
            ids.extend(self.admitted.extract_if(.., |id| !incomplete.contains(&channel(id))));
        }
        ids
    }

    /// Puts a message in line for a pair.
    pub(super) fn enqueue(&mut self, cx: &Context, id: u64) {
        let message = &self.messages[&id];
        if message.only_to.is_some() {
            self.replies.insert(id);
            return;
        }
        let (exchange, key) = address(&message.frame);
        let is_open = |pair: &str| {
            cx.routes.publish_order(pair).is_some()
                && !self.queues.get(pair).is_some_and(|it| it.is_spilling)
        };
        let draw = id.wrapping_mul(STRIDE).wrapping_add(cx.config.seed);
        let pair = cx.routes.split_for(exchange).and_then(|split| split.pick(draw, key, is_open));
        self.queues.entry(pair.cloned().unwrap_or_default()).or_default().unsent.insert(id);
    }

    /// Chooses the pair again for all that waits.
    pub(super) fn sort_unsent(&mut self, cx: &Context) {
        let queues = self.queues.values_mut();
        let ids: Vec<u64> = queues.flat_map(|queue| std::mem::take(&mut queue.unsent)).collect();
        ids.into_iter().for_each(|id| self.enqueue(cx, id));
    }

    /// Takes the unsent messages that have an upstream, each with that.
    pub(super) fn take_ready(&mut self, cx: &Context) -> Vec<(UpstreamId, u64)> {
        let mut ready = Vec::new();
        for queue in self.queues.values_mut().filter(|queue| !queue.backoff.holds(cx.now)) {
            if let Some(upstream) =
                queue.upstream.filter(|id| queue.permits(&cx.upstreams[*id].cluster))
            {
                ready
                    .extend(std::mem::take(&mut queue.unsent).into_iter().map(|id| (upstream, id)));
            }
        }
        ready
    }

    /// The upstream takes no new messages.
    pub(super) fn leave(&mut self, upstream: UpstreamId) {
        self.queues.values_mut().for_each(|queue| _ = queue.upstream.take_if(|id| *id == upstream));
    }

    /// `elsewhere` are the messages that have been sent, or wait for their twins.
    pub(super) fn check_invariants(&self, elsewhere: impl Iterator<Item = u64>) {
        let unsent = self.queues.values().flat_map(|queue| &queue.unsent);
        let waiting = unsent.chain(self.throttled.values().flatten()).chain(&self.admitted);
        let waiting = waiting.chain(&self.replies).chain(&self.missed);
        let elsewhere = elsewhere.filter(|id| self.messages.contains_key(id));
        let mut places: Vec<u64> =
            waiting.chain(self.unleased.keys()).copied().chain(elsewhere).collect();
        places.sort_unstable();
        assert!(places.iter().eq(self.messages.keys()), "a message is in no place, or in two");
    }
}
