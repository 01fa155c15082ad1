//! Remembers whether the client's recent messages were routed, by **address**: exchange and routing key.
//!
//! This is the session's only evidence about the bindings of a cluster that it cannot ask.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::time::Duration;

use siphasher::sip::SipHasher13;

use super::outbox::address;
use crate::Frame;

/// How many addresses, and how many exchanges, are remembered. Beyond that, a new one evicts an arbitrary
/// other.
const MAX_ENTRIES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RoutingOutcome {
    /// The message was routed by the cluster whose name has this hash.
    Routed(u64),
    /// The message matched no queue, and no cluster was left to ask.
    Unrouted,
    /// The session nacked the message, because the cluster that might route it could not be asked.
    Refused,
}

#[derive(Debug, Default)]
pub(super) struct RoutingHistory {
    /// The last outcome and its time, by the hash of the address.
    addresses: BTreeMap<u64, (RoutingOutcome, Duration)>,
    /// Whether an exchange has had any outcome other than `Unrouted`, by the hash of its name.
    exchanges: BTreeMap<u64, bool>,
    /// Until this time, a return or nack is not taken as the first sign of a broker's failure.
    pub(super) skip_verdict_until: Duration,
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = SipHasher13::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn make_room<T>(map: &mut BTreeMap<u64, T>, key: u64) {
    if map.len() == MAX_ENTRIES && !map.contains_key(&key) {
        map.pop_first();
    }
}

impl RoutingOutcome {
    pub(super) fn routed_by(cluster: &str) -> Self {
        Self::Routed(hash(cluster))
    }
}

impl RoutingHistory {
    pub(super) fn note_routed(&mut self, frame: &Frame, cluster: &str, now: Duration) {
        self.note(frame, RoutingOutcome::routed_by(cluster), now);
    }

    pub(super) fn note(&mut self, frame: &Frame, outcome: RoutingOutcome, now: Duration) {
        let (own, exchange) = (hash(address(frame)), hash(address(frame).0));
        make_room(&mut self.addresses, own);
        make_room(&mut self.exchanges, exchange);
        self.addresses.insert(own, (outcome, now));
        *self.exchanges.entry(exchange).or_default() |= outcome != RoutingOutcome::Unrouted;
    }

    pub(super) fn of_address(&self, frame: &Frame) -> Option<(RoutingOutcome, Duration)> {
        self.addresses.get(&hash(address(frame))).copied()
    }

    /// Whether the frame's exchange has routed any message. `None` if nothing is known about it.
    pub(super) fn has_exchange_routed(&self, frame: &Frame) -> Option<bool> {
        self.exchanges.get(&hash(address(frame).0)).copied()
    }
}
