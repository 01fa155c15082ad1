//! What has lately become of the client's messages, by exchange and routing key. It is all that the
//! session knows of the bindings of a cluster that cannot be asked.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::time::Duration;

use siphasher::sip::SipHasher13;

use super::outbox::address;
use crate::Frame;

/// How many addresses are remembered, and how many exchanges. A new one then replaces any other.
const REMEMBERED: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    /// By the cluster whose name has that hash.
    Routed(u64),
    /// It matched no queue, and no cluster was left to ask.
    Unrouted,
    /// It was nacked, for want of an answer from the cluster that may route it.
    Refused,
}

#[derive(Debug, Default)]
pub(super) struct Outcomes {
    /// By hashes. Each with its time.
    addresses: BTreeMap<u64, (Outcome, Duration)>,
    /// Whether the exchange has routed any.
    exchanges: BTreeMap<u64, bool>,
    /// Until when a miss is not taken for the first sign of a broker's failure.
    pub(super) calm_until: Duration,
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = SipHasher13::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn make_room<T>(map: &mut BTreeMap<u64, T>, key: u64) {
    if map.len() == REMEMBERED && !map.contains_key(&key) {
        map.pop_first();
    }
}

impl Outcome {
    pub(super) fn routed_by(cluster: &str) -> Self {
        Self::Routed(hash(cluster))
    }
}

impl Outcomes {
    pub(super) fn note_routed(&mut self, frame: &Frame, cluster: &str, now: Duration) {
        self.note(frame, Outcome::routed_by(cluster), now);
    }

    pub(super) fn note(&mut self, frame: &Frame, outcome: Outcome, now: Duration) {
        let (own, exchange) = (hash(address(frame)), hash(address(frame).0));
        make_room(&mut self.addresses, own);
        make_room(&mut self.exchanges, exchange);
        self.addresses.insert(own, (outcome, now));
        *self.exchanges.entry(exchange).or_default() |= outcome != Outcome::Unrouted;
    }

    pub(super) fn of_address(&self, frame: &Frame) -> Option<(Outcome, Duration)> {
        self.addresses.get(&hash(address(frame))).copied()
    }

    /// `None` if nothing has been published to it.
    pub(super) fn has_exchange_routed(&self, frame: &Frame) -> Option<bool> {
        self.exchanges.get(&hash(address(frame).0)).copied()
    }
}
