//! The consuming side of one client channel: its delivery tags, unsettled deliveries, consumers and
//! prefetch.

use std::collections::BTreeMap;
use std::time::Duration;

use amq_protocol::protocol::basic;

use super::gets::Get;
use crate::session::copier::SettledMessage;
use crate::session::upstreams::ChannelId;

/// The upstream channel and delivery tag by which a broker knows a delivery. If that channel has closed,
/// the broker has requeued the message.
pub(super) type Source = (ChannelId, u64);

/// A delivery that the client has been sent and has not settled.
#[derive(Debug)]
pub(super) struct UnsettledDelivery {
    pub(super) source: Source,
    /// The consumer id and subscription id, or `None` for a get.
    pub(super) consumer: Option<(u64, u64)>,
    /// Set if the message is in a protected queue.
    pub(super) protected: Option<SettledMessage>,
    at: Duration,
}

/// How a delivery is settled. From RabbitMQ 4.3 a reject counts towards a quorum queue's delivery
/// limit, and a nack does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SettleKind {
    Ack,
    Nack { requeue: bool },
    Reject { requeue: bool },
}

/// How the session requeues a message that the client has not rejected. A broker treats `basic.recover` the
/// same way.
pub(super) const REQUEUE: SettleKind = SettleKind::Nack { requeue: true };

/// An ack, nack or reject, with the deliveries that it covers.
#[derive(Debug)]
pub(in crate::session) struct Settlement {
    pub(super) deliveries: BTreeMap<u64, UnsettledDelivery>,
    pub(super) kind: SettleKind,
}

impl Settlement {
    pub(in crate::session) fn is_empty(&self) -> bool {
        self.deliveries.is_empty()
    }
}

#[derive(Debug, Default)]
pub(super) struct Inbox {
    last_tag: u64,
    /// By the delivery tag that the client knows.
    unsettled: BTreeMap<u64, UnsettledDelivery>,
    /// How many deliveries count against the channel-wide prefetch. Gets do not.
    pub(super) consumed: usize,
    /// The consumers' ids, by consumer tag.
    pub(super) consumers: BTreeMap<String, u64>,
    /// The prefetch for each new consumer.
    pub(super) prefetch: u16,
    /// The prefetch for the channel as a whole (`global`).
    pub(super) shared_prefetch: u16,
    /// The consumer that is starting or ending.
    pub(super) busy_with: Option<u64>,
    pub(super) get: Option<Get>,
    /// Whether the channel is about to close with an error, and so gets no new subscriptions.
    pub(super) is_closing: bool,
}

impl Inbox {
    pub(super) fn is_settled(&self) -> bool {
        self.unsettled.is_empty()
    }

    /// Returns when the client was sent its oldest unsettled delivery.
    pub(super) fn oldest(&self) -> Option<Duration> {
        self.unsettled.values().next().map(|it| it.at)
    }

    /// Like [`Self::oldest`], among the deliveries of one subscription.
    pub(super) fn oldest_from(&self, subscription: (u64, u64)) -> Option<Duration> {
        self.unsettled.values().find(|it| it.consumer == Some(subscription)).map(|it| it.at)
    }

    pub(super) fn next_tag(&mut self) -> u64 {
        self.last_tag += 1;
        self.last_tag
    }

    /// Records a delivery that the client must settle, and returns its delivery tag.
    pub(super) fn track(
        &mut self,
        source: Source,
        consumer: Option<(u64, u64)>,
        protected: Option<SettledMessage>,
        at: Duration,
    ) -> u64 {
        let tag = self.next_tag();
        self.unsettled.insert(tag, UnsettledDelivery { source, consumer, protected, at });
        self.consumed += usize::from(consumer.is_some());
        tag
    }

    pub(super) fn take(&mut self, method: &basic::AMQPMethod) -> Result<Settlement, String> {
        use basic::AMQPMethod::{Ack, Nack, Recover, RecoverAsync, Reject};

        let (tag, multiple, kind) = match method {
            Ack(it) => (it.delivery_tag, it.multiple, SettleKind::Ack),
            Nack(it) => (it.delivery_tag, it.multiple, SettleKind::Nack { requeue: it.requeue }),
            Reject(it) => (it.delivery_tag, false, SettleKind::Reject { requeue: it.requeue }),
            Recover(_) | RecoverAsync(_) => (0, true, REQUEUE),
            other => unreachable!("{other:?} settles nothing"),
        };
        let tags = match (tag, multiple) {
            (0, true) => 0..=u64::MAX,
            _ if !self.unsettled.contains_key(&tag) => {
                return Err(format!("unknown delivery tag {tag}"));
            }
            (_, true) => 0..=tag,
            (_, false) => tag..=tag,
        };
        Ok(Settlement { deliveries: self.unsettled.extract_if(tags, |_, _| true).collect(), kind })
    }

    pub(super) fn put_back(&mut self, settlement: Settlement) {
        self.unsettled.extend(settlement.deliveries);
    }
}
