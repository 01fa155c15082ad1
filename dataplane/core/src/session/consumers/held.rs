//! The deliveries that have arrived from a broker, but have not yet been sent to the client.

use std::collections::VecDeque;
use std::time::Duration;

use amq_protocol::protocol::basic;

use super::inbox::Source;
use crate::Content;
use crate::session::copier::SettledMessage;
use crate::session::upstreams::ChannelId;

#[derive(Debug)]
pub(super) struct HeldDelivery {
    pub(super) source: Source,
    pub(super) subscription: u64,
    pub(super) has_acks: bool,
    pub(super) deliver: basic::Deliver,
    pub(super) content: Content,
    /// Set if the message is in a protected queue.
    pub(super) protected: Option<SettledMessage>,
    /// When the delivery arrived, or when its renewal began.
    pub(super) at: Duration,
    /// Whether the delivery has been requeued for renewal. It keeps its place here until the broker
    /// redelivers it.
    pub(super) is_renewing: bool,
}

impl HeldDelivery {
    /// Whether the broker is waiting for an ack or nack of this delivery.
    pub(super) fn is_unsettled(&self) -> bool {
        self.has_acks && !self.is_renewing
    }

    fn is_renewed_by(&self, new: &Self) -> bool {
        self.is_renewing
            && self.subscription == new.subscription
            && self.deliver.exchange == new.deliver.exchange
            && self.deliver.routing_key == new.deliver.routing_key
            && self.content == new.content
    }
}

#[derive(Debug, Default)]
pub(super) struct HeldDeliveries {
    /// The deliveries that wait for room in the client's prefetch.
    in_turn: VecDeque<HeldDelivery>,
    /// The deliveries that wait for older messages on another cluster.
    out_of_turn: VecDeque<HeldDelivery>,
    bytes: usize,
}

impl HeldDeliveries {
    pub(super) fn in_turn(&self) -> &VecDeque<HeldDelivery> {
        &self.in_turn
    }

    pub(super) fn len(&self) -> usize {
        self.in_turn.len() + self.out_of_turn.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Iterates in the order in which the client will get them.
    pub(super) fn iter(&self) -> impl Iterator<Item = &HeldDelivery> {
        self.in_turn.iter().chain(&self.out_of_turn)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut HeldDelivery> {
        self.in_turn.iter_mut().chain(&mut self.out_of_turn)
    }

    /// Adds a delivery, and returns whether it completes a renewal. In that case it takes the place of the
    /// first delivery, and keeps that one's `redelivered` flag.
    pub(super) fn insert(&mut self, new: HeldDelivery, is_out_of_turn: bool) -> bool {
        if new.deliver.redelivered
            && let Some(first) = self.iter_mut().find(|held| held.is_renewed_by(&new))
        {
            (first.source, first.at, first.is_renewing) = (new.source, new.at, false);
            first.protected = new.protected;
            return true;
        }
        self.bytes += new.content.size();
        if is_out_of_turn { &mut self.out_of_turn } else { &mut self.in_turn }.push_back(new);
        false
    }

    /// Whether the next delivery is being renewed, and has not come back yet.
    pub(super) fn await_renewal(&self) -> bool {
        self.in_turn.front().is_some_and(|held| held.is_renewing)
    }

    pub(super) fn take_next(&mut self) -> Option<HeldDelivery> {
        let next = if self.await_renewal() { None } else { self.in_turn.pop_front() };
        next.inspect(|held| self.bytes -= held.content.size())
    }

    pub(super) fn release_out_of_turn(&mut self) {
        self.in_turn.append(&mut self.out_of_turn);
    }

    /// Ends the renewals on a closed channel. Nothing can be redelivered there, so the client gets the
    /// first deliveries.
    pub(super) fn keep_renewals(&mut self, channel: ChannelId) {
        self.iter_mut().filter(|it| it.source.0 == channel).for_each(|it| it.is_renewing = false);
    }

    /// Removes and returns the matching deliveries. `is_taken` is called on each, in order.
    pub(super) fn take_where(
        &mut self,
        mut is_taken: impl FnMut(&HeldDelivery) -> bool,
    ) -> Vec<HeldDelivery> {
        let mut all = Vec::new();
        for waiting in [&mut self.in_turn, &mut self.out_of_turn] {
            let taken: VecDeque<HeldDelivery>;
            (taken, *waiting) = std::mem::take(waiting).into_iter().partition(&mut is_taken);
            all.extend(taken);
        }
        self.bytes -= all.iter().map(|held| held.content.size()).sum::<usize>();
        all
    }

    pub(super) fn check_invariants(&self) {
        assert_eq!(self.bytes, self.iter().map(|held| held.content.size()).sum::<usize>());
    }
}
