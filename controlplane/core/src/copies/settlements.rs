//! The settlements that a keeper has been delivered, and has not acknowledged. The broker keeps those, so the next
//! keeper gets them again.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use tandem_message::{MessageId, Settlement};

use crate::base::{Tick, limits};

/// The prefetch of the consumer of settlements.
pub const SETTLEMENT_WINDOW: u16 = u16::MAX;
/// How long after its settlement a copy may still arrive.
const LATE_COPY: Duration = Duration::from_secs(15);
/// How long a settlement is kept at least. A broker that crashes forgets its last acknowledgements, and comes back with
/// those messages.
const KEPT_FOR: Duration = Duration::from_secs(10);
/// Past this many ids, or this many settlements, new ones are dropped. That can repeat a message, but loses none.
const MAX_IDS: usize = 2 * limits::COPIES as usize;
const MAX_KEPT: usize = SETTLEMENT_WINDOW as usize * 3 / 4;

/// What to do with a message that a cluster has come back with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Original {
    /// It has not been recovered, and is to be delivered.
    Keep,
    /// It has been recovered, and waits on the other cluster. It becomes that message's copy.
    MakeCopy,
    /// It has been recovered, and consumed there.
    DropRecovered,
    /// It was acknowledged while its cluster could not hear of that.
    DropSettled,
}

#[derive(Debug)]
struct Held {
    ids: Vec<MessageId>,
    /// How many of its ids may still have a copy.
    unmatched: usize,
    since: Tick,
}

#[derive(Debug)]
struct Purge {
    /// When the edge began it, in microseconds since 1970.
    at: u64,
    /// The number of the last copy that was there soon afterwards. A wrong clock can take no later ones.
    up_to: Option<u64>,
    since: Tick,
    last_used: Tick,
}

#[derive(Debug, Default)]
pub(super) struct Settlements {
    /// The settlements that may still name a copy, by their tags.
    open: BTreeMap<u64, Held>,
    /// Those that name no more, in the order in which they came to that.
    closed: VecDeque<(u64, Held)>,
    /// Every id in either. While it may still have a copy, it has the tag of its settlement.
    settled: BTreeMap<MessageId, Option<u64>>,
    purges: BTreeMap<u64, Purge>,
    recovered: BTreeSet<MessageId>,
    /// The tags of the lists of recovered ids.
    recovery_tags: Vec<u64>,
    is_out: bool,
    pub(super) is_ending: bool,
    finished: Vec<u64>,
}

impl Settlements {
    pub(super) fn len(&self) -> usize {
        self.open.len() + self.closed.len() + self.purges.len() + self.recovery_tags.len()
    }

    pub(super) fn add(&mut self, tag: u64, settlement: Settlement, since: Tick) {
        let is_full = self.settled.len() >= MAX_IDS || self.len() >= MAX_KEPT;
        match settlement {
            Settlement::Recovered(ids) => {
                self.recovered.extend(ids);
                self.recovery_tags.push(tag);
            }
            _ if is_full => self.finished.push(tag),
            Settlement::Purged(at) => {
                _ = self.purges.insert(tag, Purge { at, up_to: None, since, last_used: since })
            }
            Settlement::SettledAfterRecovery(mut ids) => {
                ids.retain(|id| !self.settled.contains_key(id));
                self.settled.extend(ids.iter().map(|id| (*id, None)));
                self.closed.push_back((tag, Held { ids, unmatched: 0, since }));
            }
            Settlement::Settled(mut ids) => {
                ids.retain(|id| {
                    !self.settled.contains_key(id) && self.settled.insert(*id, Some(tag)).is_none()
                });
                self.open.insert(tag, Held { unmatched: ids.len(), ids, since });
                self.close_if_matched(tag);
            }
        }
    }

    fn close_if_matched(&mut self, tag: u64) {
        self.closed.extend(self.open.extract_if(tag..=tag, |_, it| it.unmatched == 0));
    }

    /// Whether the copy with this id has been settled or recovered.
    pub(super) fn take_match(&mut self, id: MessageId) -> bool {
        let Some(entry) = self.settled.get_mut(&id) else { return self.recovered.contains(&id) };
        if let Some(tag) = entry.take() {
            self.open.entry(tag).and_modify(|it| it.unmatched -= 1);
            self.close_if_matched(tag);
        }
        true
    }

    pub(super) fn is_purged(&mut self, number: u64, confirmed_at: u64, now: Tick) -> bool {
        let mut purges = self.purges.values_mut();
        let purge = purges.find(|it| confirmed_at < it.at && Some(number) <= it.up_to);
        purge.map(|it| it.last_used = now).is_some()
    }

    pub(super) fn has_unbounded_purge(&self) -> bool {
        self.purges.values().any(|it| it.up_to.is_none())
    }

    /// Sets how far the purges from before `asked` reach. Returns whether there were any.
    pub(super) fn bound_purges(&mut self, up_to: u64, asked: Tick) -> bool {
        let waiting = self.purges.values_mut().filter(|it| it.up_to.is_none() && it.since <= asked);
        let bounded = waiting.map(|it| it.up_to = Some(up_to)).count();
        // One purge does the work of all that are earlier in both ways.
        if let Some((&tag, &Purge { at, .. })) =
            self.purges.iter().rfind(|(_, it)| it.up_to.is_some())
        {
            let earlier = self.purges.extract_if(..tag, |_, it| it.at <= at);
            self.finished.extend(earlier.map(|(tag, _)| tag));
        }
        bounded > 0
    }

    /// Whether a settlement has waited so long that its copy must be beyond a window, if it has one.
    pub(super) fn has_overdue(&self, now: Tick) -> bool {
        self.open.values().next().is_some_and(|it| now >= it.since + LATE_COPY)
    }

    pub(super) fn expire(&mut self, all_seen: Tick) {
        let expired = self.open.extract_if(.., |_, it| all_seen >= it.since + LATE_COPY);
        self.closed.extend(expired);
        let used_up = self.purges.extract_if(.., |_, it| all_seen >= it.last_used + LATE_COPY);
        self.finished.extend(used_up.map(|(tag, _)| tag));
    }

    pub(super) fn set_outage(&mut self, is_out: bool) {
        self.is_out = is_out;
    }

    pub(super) fn note_recovered(&mut self, id: MessageId) {
        self.recovered.insert(id);
    }

    pub(super) fn recovered(&self) -> u64 {
        self.recovered.len() as u64
    }

    pub(super) fn remembers_recovery(&self) -> bool {
        !self.recovered.is_empty() || !self.recovery_tags.is_empty()
    }

    pub(super) fn forget_recovery(&mut self) {
        self.recovered.clear();
        self.finished.append(&mut self.recovery_tags);
    }

    pub(super) fn original(&self, id: MessageId) -> Original {
        match self.recovered.contains(&id) {
            true if self.settled.contains_key(&id.next()) => Original::DropRecovered,
            true => Original::MakeCopy,
            false if self.settled.contains_key(&id) => Original::DropSettled,
            false => Original::Keep,
        }
    }

    /// Returns the tags of the settlements that are no longer needed.
    pub(super) fn take_finished(&mut self, now: Tick) -> impl Iterator<Item = u64> {
        // Keeping them must never stop the removal of copies.
        let has_room = self.settled.len() < MAX_IDS * 3 / 4 && self.len() < MAX_KEPT * 3 / 4;
        let is_out = self.is_out || self.remembers_recovery();
        let is_kept =
            |it: &Held| has_room && (is_out || !self.is_ending && now < it.since + KEPT_FOR);
        let done = self.closed.iter().take_while(|(_, it)| !is_kept(it)).count();
        for (tag, held) in self.closed.drain(..done) {
            held.ids.iter().for_each(|id| _ = self.settled.remove(id));
            self.finished.push(tag);
        }
        self.finished.drain(..)
    }
}
