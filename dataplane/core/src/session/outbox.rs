//! The messages that no broker has confirmed yet, and which pair each waits for.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};

use super::legs::Penalty;
use super::{LegId, Session};
use crate::{Content, Frame};

/// 2⁶⁴ over the golden ratio. Its multiples fill the range evenly, so even a short run keeps to the weights.
const STRIDE: u64 = 0x9E37_79B9_7F4A_7C15;

#[derive(Debug)]
pub(super) struct Message {
    pub(super) frame: Frame,
    /// Its place among its channel's publishes, from 1.
    pub(super) number: u64,
    /// Set for a copy that is for this cluster or none.
    pub(super) only_to: Option<String>,
    /// The clusters that confirmed it without a lease, and so need no twin.
    pub(super) taken_by: BTreeSet<String>,
    /// Whether it has been given a header that no link lets through.
    pub(super) avoids_links: bool,
    /// When it was last sent.
    pub(super) sent: Duration,
}

/// A publish's exchange and routing key.
pub(super) fn address(frame: &Frame) -> (&str, &str) {
    match &frame.method {
        AMQPClass::Basic(basic::AMQPMethod::Publish(it)) => {
            (it.exchange.as_str(), it.routing_key.as_str())
        }
        _ => ("", ""),
    }
}

/// The publishing to one pair.
#[derive(Debug, Default)]
pub(super) struct Track {
    pub(super) unsent: BTreeSet<u64>,
    /// The leg that takes new messages, and the cluster that last did.
    pub(super) route: Option<LegId>,
    pub(super) last_cluster: Option<String>,
    /// Since when messages have waited with no leg to take them.
    pub(super) stuck_since: Option<Duration>,
    /// Whether those that may go to another pair do, until it has a leg again.
    pub(super) is_spilling: bool,
    /// For a single-active pair: the cluster last open, and whether that is leased now.
    pub(super) lease: Option<(String, bool)>,
    /// Keeps what a broker has refused for now from being sent again at once.
    pub(super) rest: Penalty,
}

impl Track {
    pub(super) fn permits(&self, cluster: &str) -> bool {
        self.lease.as_ref().is_none_or(|(open, is_held)| open == cluster && *is_held)
    }
}

#[derive(Debug, Default)]
pub(super) struct Outbox {
    /// By an id that rises.
    pub(super) messages: BTreeMap<u64, Message>,
    last_id: u64,
    bytes: usize,
    /// By topic, those that wait for their rate limit.
    pub(super) held: BTreeMap<String, VecDeque<u64>>,
    /// By pair. Those that have no pair yet wait under an empty name.
    pub(super) tracks: BTreeMap<String, Track>,
    /// The unsent copies for one cluster.
    pub(super) copies: BTreeSet<u64>,
    /// Those that a cluster confirmed while there was no lease on it, with its pair and its name.
    pub(super) unleased: BTreeMap<u64, (String, String)>,
    /// The clusters that have blocked or stalled lately.
    pub(super) suspects: BTreeMap<String, Penalty>,
    pub(super) is_blocked: bool,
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

    pub(super) fn remove(&mut self, id: u64) -> Option<Message> {
        self.copies.remove(&id);
        self.unleased.remove(&id);
        let message = self.messages.remove(&id)?;
        self.bytes -= message.frame.content.as_ref().map_or(0, Content::size);
        Some(message)
    }

    /// Drops a channel's messages.
    pub(super) fn discard(&mut self, channel: u16) {
        let own = self.messages.iter().filter(|(_, message)| message.frame.channel == channel);
        let ids: BTreeSet<u64> = own.map(|(id, _)| *id).collect();
        ids.iter().for_each(|id| _ = self.remove(*id));
        self.tracks.values_mut().for_each(|track| track.unsent.retain(|id| !ids.contains(id)));
        self.held.values_mut().for_each(|held| held.retain(|id| !ids.contains(id)));
        self.held.retain(|_, held| !held.is_empty());
    }

    /// The leg takes no new messages.
    pub(super) fn leave(&mut self, leg: LegId) {
        self.tracks.values_mut().for_each(|track| _ = track.route.take_if(|route| *route == leg));
    }
}

impl Session {
    /// Puts a message in line for a pair. Gives whether that has a leg to take it.
    pub(super) fn enqueue(&mut self, id: u64) -> bool {
        let (outbox, course) = (&mut self.outbox, &self.course);
        let Some(message) = outbox.messages.get(&id) else { return true };
        if message.only_to.is_some() {
            return outbox.copies.insert(id);
        }
        let (exchange, key) = address(&message.frame);
        let is_open = |pair: &str| {
            course.way(pair).is_some()
                && !outbox.tracks.get(pair).is_some_and(|track| track.is_spilling)
        };
        let lot = id.wrapping_mul(STRIDE).wrapping_add(self.terms.lot);
        let pair = course.split_for(exchange).and_then(|split| split.pick(lot, key, is_open));
        let track = outbox.tracks.entry(pair.cloned().unwrap_or_default()).or_default();
        track.unsent.insert(id);
        track.route.is_some()
    }

    /// Sends those messages on their way.
    pub(super) fn dispatch(&mut self, ids: Vec<u64>) {
        let unrouted = ids.into_iter().filter(|id| !self.enqueue(*id)).count();
        if unrouted == 0 { self.pump() } else { self.steer() }
    }

    /// Chooses the pair again for all that waits.
    pub(super) fn sort_unsent(&mut self) {
        let tracks = self.outbox.tracks.values_mut();
        let ids: Vec<u64> = tracks.flat_map(|track| std::mem::take(&mut track.unsent)).collect();
        ids.into_iter().for_each(|id| _ = self.enqueue(id));
    }
}
