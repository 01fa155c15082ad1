//! The deliveries that a consumer's client has not been given.

use std::collections::VecDeque;
use std::time::Duration;

use amq_protocol::protocol::basic;

use super::inbox::Source;
use crate::Content;
use crate::session::upstreams::ChannelId;

#[derive(Debug)]
pub(super) struct Held {
    pub(super) source: Source,
    pub(super) subscription: u64,
    pub(super) has_acks: bool,
    pub(super) deliver: basic::Deliver,
    pub(super) content: Content,
    /// When it came, or when its renewal began.
    pub(super) at: Duration,
    /// Whether it has been given back, and keeps its place until it comes again.
    pub(super) is_renewing: bool,
}

impl Held {
    /// Whether its broker waits for an answer to it.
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
    /// Those that wait for the client's prefetch.
    in_turn: VecDeque<Held>,
    /// Those that wait for older ones on another cluster.
    out_of_turn: VecDeque<Held>,
    bytes: usize,
}

impl HeldDeliveries {
    pub(super) fn in_turn(&self) -> &VecDeque<Held> {
        &self.in_turn
    }

    pub(super) fn len(&self) -> usize {
        self.in_turn.len() + self.out_of_turn.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// In the order in which the client is to get them.
    pub(super) fn iter(&self) -> impl Iterator<Item = &Held> {
        self.in_turn.iter().chain(&self.out_of_turn)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Held> {
        self.in_turn.iter_mut().chain(&mut self.out_of_turn)
    }

    /// Gives whether it completes a renewal. It then has the first delivery's place, and is
    /// redelivered only if that was.
    pub(super) fn insert(&mut self, new: Held, is_out_of_turn: bool) -> bool {
        if new.deliver.redelivered
            && let Some(first) = self.iter_mut().find(|held| held.is_renewed_by(&new))
        {
            (first.source, first.at, first.is_renewing) = (new.source, new.at, false);
            return true;
        }
        self.bytes += new.content.size();
        if is_out_of_turn { &mut self.out_of_turn } else { &mut self.in_turn }.push_back(new);
        false
    }

    /// Whether the next one has yet to come again.
    pub(super) fn await_renewal(&self) -> bool {
        self.in_turn.front().is_some_and(|held| held.is_renewing)
    }

    pub(super) fn take_next(&mut self) -> Option<Held> {
        let next = if self.await_renewal() { None } else { self.in_turn.pop_front() };
        next.inspect(|held| self.bytes -= held.content.size())
    }

    pub(super) fn release_out_of_turn(&mut self) {
        self.in_turn.append(&mut self.out_of_turn);
    }

    /// Nothing comes again by that channel, so the client gets the first deliveries.
    pub(super) fn keep_renewals(&mut self, channel: ChannelId) {
        self.iter_mut().filter(|it| it.source.0 == channel).for_each(|it| it.is_renewing = false);
    }

    /// `is_taken` sees them in order.
    pub(super) fn take_where(&mut self, mut is_taken: impl FnMut(&Held) -> bool) -> Vec<Held> {
        let mut all = Vec::new();
        for waiting in [&mut self.in_turn, &mut self.out_of_turn] {
            let taken: VecDeque<Held>;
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
