//! Stores the messages that the client has no answer for, and tracks what each is waiting for.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};
use tandem_message::MessageId;

use super::site_copies::CopyMethod;
use super::unqueued::Unqueued;
use crate::session::UpstreamId;
use crate::session::backoff::Backoff;
use crate::session::context::Context;
use crate::{Content, Frame};

/// 2⁶⁴ divided by the golden ratio. Its multiples spread evenly over the range, so even a few messages
/// follow the pairs' weights.
const STRIDE: u64 = 0x9E37_79B9_7F4A_7C15;

#[derive(Debug)]
pub(super) struct Message {
    pub(super) frame: Frame,
    /// The message's number among its channel's publishes, from 1.
    pub(super) number: u64,
    /// Set for a direct reply, which can go only to this cluster.
    pub(super) only_to: Option<String>,
    pub(super) copy_method: CopyMethod,
    pub(super) in_transaction: bool,
    /// The clusters that confirmed the message without a lease. They have it, and so need no site copy.
    pub(super) taken_by: BTreeSet<String>,
    /// When the message was last sent.
    pub(super) sent: Duration,
    pub(super) resends: u32,
    /// The id that it was last sent with, if it may reach a protected queue.
    pub(super) protected_as: Option<MessageId>,
    /// Set once a cluster has returned or nacked the message.
    pub(super) unqueued: Option<Box<Unqueued>>,
}

impl Message {
    pub(super) fn new(
        frame: Frame,
        number: u64,
        only_to: Option<String>,
        copy_method: CopyMethod,
        in_transaction: bool,
    ) -> Self {
        let (taken_by, sent, resends, protected_as, unqueued) = Default::default();
        Self {
            frame,
            number,
            only_to,
            copy_method,
            in_transaction,
            taken_by,
            sent,
            resends,
            protected_as,
            unqueued,
        }
    }
}

/// Returns a publish's address: its exchange and routing key.
pub(in crate::session) fn address(frame: &Frame) -> (&str, &str) {
    let AMQPClass::Basic(basic::AMQPMethod::Publish(publish)) = &frame.method else {
        unreachable!("only publishes are kept")
    };
    (publish.exchange.as_str(), publish.routing_key.as_str())
}

/// The messages that wait to be sent to one pair, and where that pair's messages go.
#[derive(Debug, Default)]
pub(super) struct PairQueue {
    pub(super) unsent: BTreeSet<u64>,
    /// The upstream that takes new messages, and the cluster that last did.
    pub(super) upstream: Option<UpstreamId>,
    pub(super) last_cluster: Option<String>,
    /// When the session last chose a cluster other than the one it had used or, at first, the routes' first
    /// choice.
    pub(super) moved_at: Option<Duration>,
    /// Whether the messages wait only for the confirms of an upstream that is being replaced.
    pub(super) is_behind: bool,
    /// Why the first message waits, if it is for a strict queue and no copy can be made.
    pub(super) awaits_copies: Option<String>,
    /// Since when messages have waited with no upstream to take them.
    pub(super) stuck_since: Option<Duration>,
    /// Whether messages that may go to another pair are sent there, until this pair works again.
    pub(super) is_spilling: bool,
    /// For a single-active pair: the cluster that was last open, and whether its lease is held now.
    pub(super) lease: Option<(String, bool)>,
    /// Delays the resend of messages that a broker has refused for now.
    pub(super) backoff: Backoff,
}

impl PairQueue {
    /// Whether the lease, if the pair needs one, allows publishing to `cluster`.
    pub(super) fn permits(&self, cluster: &str) -> bool {
        self.lease.as_ref().is_none_or(|(open, is_held)| open == cluster && *is_held)
    }
}

/// Each message is in exactly one place: `throttled`, `admitted`, a pair's `unsent`, `replies`, `unleased`
/// or `unqueued`; or else it waits for its own confirm or that of its site copy.
#[derive(Debug, Default)]
pub(super) struct Outbox {
    /// By id. Ids rise in publishing order.
    pub(super) messages: BTreeMap<u64, Message>,
    last_id: u64,
    bytes: usize,
    /// The messages that wait for their rate limit, by topic.
    pub(super) throttled: BTreeMap<String, VecDeque<u64>>,
    /// The messages of a transaction that have passed their rate limit, and wait for the rest of the
    /// transaction.
    admitted: BTreeSet<u64>,
    /// By pair name. Messages that have no pair yet wait under the empty name.
    pub(super) queues: BTreeMap<String, PairQueue>,
    /// The unsent direct replies.
    pub(super) replies: BTreeSet<u64>,
    /// The messages that a cluster confirmed while its lease was not held, each with the pair and the
    /// cluster.
    pub(super) unleased: BTreeMap<u64, (String, String)>,
    /// The messages that a cluster has returned or nacked, and that wait for a decision.
    pub(super) unqueued: BTreeSet<u64>,
}

impl Outbox {
    pub(super) fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    /// Returns the size, in messages and in bytes.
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
        self.unqueued.remove(&id);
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

    /// Lets up to `count` of a topic's messages pass the rate limit. Returns those that can be sent now.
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

    /// Picks a pair for the message, and puts it in that pair's queue.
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
        let pair = pair.map_or("", String::as_str);
        match self.queues.get_mut(pair) {
            Some(queue) => queue.unsent.insert(id),
            None => self.queues.entry(pair.to_owned()).or_default().unsent.insert(id),
        };
    }

    /// Picks the pair again for every unsent message.
    pub(super) fn reassign_unsent(&mut self, cx: &Context) {
        let queues = self.queues.values_mut();
        let ids: Vec<u64> = queues.flat_map(|queue| std::mem::take(&mut queue.unsent)).collect();
        ids.into_iter().for_each(|id| self.enqueue(cx, id));
    }

    /// Removes and returns the unsent messages that can go now, each with its upstream. `obstacle` says why a message
    /// cannot go to a cluster yet. It then holds up those behind it, and the rest of its transaction.
    pub(super) fn take_ready(
        &mut self,
        cx: &Context,
        mut obstacle: impl FnMut(&str, &Frame) -> Option<String>,
    ) -> Vec<(UpstreamId, u64)> {
        let mut ready = Vec::new();
        for queue in self.queues.values_mut().filter(|queue| !queue.backoff.is_waiting(cx.now)) {
            queue.awaits_copies = None;
            let upstream = queue.upstream.filter(|id| queue.permits(&cx.upstreams[*id].cluster));
            let Some(upstream) = upstream else { continue };
            let cluster = &cx.upstreams[upstream].cluster;
            let mut ids = std::mem::take(&mut queue.unsent);
            let is_protected = cx.routes.protection_on(cluster).is_some();
            let mut checked = ids.iter().take_while(|_| is_protected);
            let held =
                checked.find_map(|id| Some((*id, obstacle(cluster, &self.messages[id].frame)?)));
            if let Some((first, cause)) = held {
                let transaction =
                    ids.range(..=first).rev().take_while(|id| self.messages[*id].in_transaction);
                let first = transaction.last().copied().unwrap_or(first);
                (queue.unsent, queue.awaits_copies) = (ids.split_off(&first), Some(cause));
            }
            ready.extend(ids.into_iter().map(|id| (upstream, id)));
        }
        ready
    }

    /// Stops sending new messages to the upstream.
    pub(super) fn leave(&mut self, upstream: UpstreamId) {
        self.queues.values_mut().for_each(|queue| _ = queue.upstream.take_if(|id| *id == upstream));
    }

    /// `elsewhere` lists the messages that wait for their own confirm or that of their site copy.
    pub(super) fn check_invariants(&self, elsewhere: impl Iterator<Item = u64>) {
        let unsent = self.queues.values().flat_map(|queue| &queue.unsent);
        let waiting = unsent.chain(self.throttled.values().flatten()).chain(&self.admitted);
        let waiting = waiting.chain(&self.replies).chain(&self.unqueued);
        let elsewhere = elsewhere.filter(|id| self.messages.contains_key(id));
        let mut places: Vec<u64> =
            waiting.chain(self.unleased.keys()).copied().chain(elsewhere).collect();
        places.sort_unstable();
        assert!(places.iter().eq(self.messages.keys()), "a message is in no place, or in two");
    }
}
