//! What one of the client's channels has been given.

use std::collections::BTreeMap;
use std::time::Duration;

use amq_protocol::protocol::basic;

use super::gets::Get;
use crate::session::upstreams::ChannelId;

/// A delivery as its broker knows it. If the channel has gone, the broker has taken the message back.
pub(super) type Source = (ChannelId, u64);

/// A delivery that the client has yet to answer for.
#[derive(Debug)]
pub(super) struct Handed {
    pub(super) source: Source,
    /// Its consumer and subscription, if it was not a get.
    pub(super) consumer: Option<(u64, u64)>,
    at: Duration,
}

/// How a delivery is settled. From RabbitMQ 4.3 a reject counts towards a quorum queue's delivery
/// limit, and a nack does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verb {
    Ack,
    Nack { requeue: bool },
    Reject { requeue: bool },
}

/// For what the client has not refused. A broker treats `basic.recover` so too.
pub(super) const GIVE_BACK: Verb = Verb::Nack { requeue: true };

/// An acknowledgement, or a refusal, of some deliveries.
#[derive(Debug)]
pub(in crate::session) struct Settlement {
    pub(super) deliveries: BTreeMap<u64, Handed>,
    pub(super) verb: Verb,
}

impl Settlement {
    pub(in crate::session) fn is_empty(&self) -> bool {
        self.deliveries.is_empty()
    }
}

#[derive(Debug, Default)]
pub(super) struct Inbox {
    last_tag: u64,
    /// By the tag that the client knows.
    unsettled: BTreeMap<u64, Handed>,
    /// The deliveries that count against the channel's limit. A get does not.
    pub(super) consumed: usize,
    /// By their tags.
    pub(super) consumers: BTreeMap<String, u64>,
    /// For each new consumer.
    pub(super) prefetch: u16,
    /// For the channel as a whole.
    pub(super) shared_prefetch: u16,
    /// The consumer that is starting or ending.
    pub(super) busy_with: Option<u64>,
    pub(super) get: Option<Get>,
    /// Whether it is about to close with an error, and so gets no new subscription.
    pub(super) is_closing: bool,
}

impl Inbox {
    pub(super) fn is_settled(&self) -> bool {
        self.unsettled.is_empty()
    }

    /// When the client was given the oldest delivery that it still has.
    pub(super) fn oldest(&self) -> Option<Duration> {
        self.unsettled.values().next().map(|it| it.at)
    }

    /// The same among those of that subscription.
    pub(super) fn oldest_from(&self, subscription: (u64, u64)) -> Option<Duration> {
        self.unsettled.values().find(|it| it.consumer == Some(subscription)).map(|it| it.at)
    }

    pub(super) fn next_tag(&mut self) -> u64 {
        self.last_tag += 1;
        self.last_tag
    }

    /// Gives the tag of a delivery that the client is to answer for.
    pub(super) fn hand(
        &mut self,
        source: Source,
        consumer: Option<(u64, u64)>,
        at: Duration,
    ) -> u64 {
        let tag = self.next_tag();
        self.unsettled.insert(tag, Handed { source, consumer, at });
        self.consumed += usize::from(consumer.is_some());
        tag
    }

    pub(super) fn take(&mut self, method: &basic::AMQPMethod) -> Result<Settlement, String> {
        use basic::AMQPMethod::{Ack, Nack, Recover, RecoverAsync, Reject};

        let (tag, multiple, verb) = match method {
            Ack(it) => (it.delivery_tag, it.multiple, Verb::Ack),
            Nack(it) => (it.delivery_tag, it.multiple, Verb::Nack { requeue: it.requeue }),
            Reject(it) => (it.delivery_tag, false, Verb::Reject { requeue: it.requeue }),
            Recover(_) | RecoverAsync(_) => (0, true, GIVE_BACK),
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
        Ok(Settlement { deliveries: self.unsettled.extract_if(tags, |_, _| true).collect(), verb })
    }

    pub(super) fn put_back(&mut self, settlement: Settlement) {
        self.unsettled.extend(settlement.deliveries);
    }
}
