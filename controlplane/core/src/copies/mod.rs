//! Which copies of one protected queue are still needed.
//!
//! AMQP cannot delete a message by its id. So the **keeper**, a node in the holder's site, consumes the copies without
//! acknowledging them, and acknowledges each once it is **spent**: settled, purged, cleared or recovered. It sees only
//! a **window** at the head of each queue, which is enough while messages are consumed in their order.
//!
//! If they are not, it makes a **sweep**: it moves the copies that are in the way to a queue for older ones. There are
//! two of those. A sweep first moves all from one to the other, so that neither keeps a message for long: a quorum queue
//! cannot free the part of its log that follows its oldest message.
//!
//! The copies are always in this order: the older ones of the higher generation, the other older ones, the new ones.

mod room;
mod settlements;

use std::collections::BTreeMap;
use std::time::Duration;

pub use room::Room;
use settlements::Settlements;
pub use settlements::{Original, SETTLEMENT_WINDOW};
use tandem_message::{MessageId, Settlement};

use crate::base::Tick;
use crate::objects::Part;

/// A copy that has waited this long, while twice a window has been spent, is in the way.
const OVERTAKEN_AFTER: Duration = Duration::from_secs(30);
/// The shortest pause between two sweeps. It is also at least ten times as long as the last one took.
const SWEEP_PAUSE: Duration = Duration::from_secs(5);

/// Returns how many copies of each queue a keeper holds. The broker does not count those towards `max_bytes`.
pub fn window_for(max_bytes: u64) -> u16 {
    (max_bytes >> 16).clamp(16, 1_000) as u16
}

#[derive(Debug)]
struct HeldCopy {
    id: MessageId,
    confirmed_at: u64,
    /// Its place among the copies that this keeper has seen arrive. It is 0 for an older one from before.
    number: u64,
    since: Tick,
    /// How many copies had been spent when it was delivered.
    spent_before: u64,
}

/// A place in the order of arrival. Every copy up to it had its original confirmed before the mark was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark(u64);

/// What a sweep is to move out of the new copies.
#[derive(Clone, Copy, Debug)]
pub struct Sweep {
    began: Tick,
    up_to: Mark,
}

/// The keeper's knowledge of one protected queue. A delivery is named by its part and its tag.
#[derive(Debug)]
pub struct CopyTracker {
    window: usize,
    held: BTreeMap<(Part, u64), HeldCopy>,
    /// The numbers of the copies that have arrived and are not spent.
    numbers: BTreeMap<MessageId, u64>,
    arrived: u64,
    /// How many new copies have been given back to the broker, and have not been delivered again.
    given_back: usize,
    cleared_to: Option<Mark>,
    settlements: Settlements,
    /// Whether a held copy may have become spent since they were last looked at.
    has_news: bool,
    spent: u64,
    acks: Vec<(Part, u64)>,
    next_sweep: Tick,
}

impl CopyTracker {
    /// Creates a tracker for consumers whose prefetch is `window`.
    pub fn new(window: u16) -> Self {
        Self {
            window: window.into(),
            held: BTreeMap::new(),
            numbers: BTreeMap::new(),
            arrived: 0,
            given_back: 0,
            cleared_to: None,
            settlements: Settlements::default(),
            has_news: false,
            spent: 0,
            acks: Vec::new(),
            next_sweep: Tick::ZERO,
        }
    }

    /// Notes the delivery of a copy. Returns its place if it is still needed.
    pub fn add_copy(
        &mut self,
        at: (Part, u64),
        id: MessageId,
        confirmed_at: u64,
        now: Tick,
    ) -> Option<Mark> {
        let known = self.numbers.get(&id).copied();
        let is_again = at.0 == Part::New && self.given_back > 0;
        self.given_back -= usize::from(is_again);
        let number = match (at.0, known) {
            (Part::New, Some(number)) if is_again => number,
            (Part::New, _) => {
                self.arrived += 1;
                self.numbers.insert(id, self.arrived);
                self.arrived
            }
            (_, known) => known.unwrap_or(0),
        };
        let copy = HeldCopy { id, confirmed_at, number, since: now, spent_before: self.spent };
        if is_spent(&copy, self.cleared_to, &mut self.settlements, now) {
            self.spend(at, id);
            return None;
        }
        self.held.insert(at, copy);
        Some(Mark(number))
    }

    /// Notes the delivery of a settlement.
    pub fn add_settlement(&mut self, tag: u64, settlement: Settlement, now: Tick) {
        self.settlements.add(tag, settlement, now);
        self.has_news = true;
    }

    /// Notes a delivery that is neither a copy nor a settlement.
    pub fn discard(&mut self, at: (Part, u64)) {
        // It has taken a place in any count that a mark was made from.
        self.arrived += u64::from(at.0 == Part::New);
        self.acks.push(at);
    }

    fn spend(&mut self, at: (Part, u64), id: MessageId) {
        self.numbers.remove(&id);
        self.spent += 1;
        self.acks.push(at);
    }

    /// Returns the deliveries to acknowledge now, in order. A settlement comes after the copies that it names.
    pub fn take_acks(&mut self, now: Tick) -> Vec<(Part, u64)> {
        if std::mem::take(&mut self.has_news) {
            let (cleared_to, settlements) = (self.cleared_to, &mut self.settlements);
            let spent =
                self.held.extract_if(.., |_, copy| is_spent(copy, cleared_to, settlements, now));
            Vec::from_iter(spent).into_iter().for_each(|(at, copy)| self.spend(at, copy.id));
        }
        self.acks.extend(self.settlements.take_finished(now).map(|tag| (Part::Settlements, tag)));
        std::mem::take(&mut self.acks)
    }

    /// Whether that delivery is held, and so is still needed.
    pub fn holds(&self, at: (Part, u64)) -> bool {
        self.held.contains_key(&at)
    }

    /// Returns how many deliveries of `part` are held.
    pub fn held(&self, part: Part) -> usize {
        match part {
            Part::Settlements => self.settlements.len(),
            _ => self.held.range((part, 0)..=(part, u64::MAX)).count(),
        }
    }

    /// Returns the tag of the first copy that is held in `part`.
    pub fn first_held(&self, part: Part) -> Option<u64> {
        self.held.range((part, 0)..=(part, u64::MAX)).next().map(|((_, tag), _)| *tag)
    }

    /// Whether the broker may have more copies in `part` than it has delivered.
    pub fn is_full(&self, part: Part) -> bool {
        self.held(part) >= self.window
    }

    /// Notes that a held copy is now among the older ones too.
    pub fn handle_moved(&mut self, at: (Part, u64)) {
        self.acks.extend(self.held.remove(&at).map(|_| at));
    }

    /// Notes that a held copy is now in the real queue.
    pub fn handle_recovered(&mut self, at: (Part, u64)) {
        if let Some(HeldCopy { id, .. }) = self.held.remove(&at) {
            self.settlements.note_recovered(id);
            self.spend(at, id);
            self.has_news = true;
        }
    }

    /// Notes that the channel of `part` is closing, so that the broker delivers the held copies again.
    pub fn give_back(&mut self, part: Part) {
        let count = self.held.extract_if((part, 0)..=(part, u64::MAX), |_, _| true).count();
        self.given_back += if part == Part::New { count } else { 0 };
    }

    /// Returns the place of the last new copy that has been delivered. `None` while some are to be delivered again.
    pub fn last_arrival(&self) -> Option<Mark> {
        (self.given_back == 0).then_some(Mark(self.arrived))
    }

    /// Returns the place of the last copy, if `ready` new ones were counted after `last` had arrived. It also sets how
    /// far the purges reach that are waiting for that.
    pub fn mark(&mut self, last: Mark, ready: u64, asked: Tick) -> Mark {
        self.has_news |= self.settlements.bound_purges(last.0 + ready, asked);
        Mark(last.0 + ready)
    }

    /// Whether a purge is waiting for a [mark](Self::mark).
    pub fn needs_mark(&self) -> bool {
        self.settlements.has_unbounded_purge()
    }

    /// Spends every copy up to `mark`, because the queue has been found empty since.
    pub fn clear(&mut self, mark: Mark) {
        (self.cleared_to, self.has_news) = (self.cleared_to.max(Some(mark)), true);
    }

    /// Says whether the queue's cluster is down, or its recovery has not ended. Settlements are then kept, because the
    /// cluster may come back with messages that they name.
    pub fn set_outage(&mut self, is_out: bool) {
        self.settlements.set_outage(is_out);
    }

    /// Notes that the keeper is stopping. The next one would sweep for the copies of any settlement that is left to it.
    pub fn handle_ending(&mut self) {
        self.settlements.is_ending = true;
    }

    /// Drops what was kept for a recovery that has ended.
    pub fn forget_recovery(&mut self) {
        self.settlements.forget_recovery();
    }

    /// Whether anything is kept for a recovery.
    pub fn remembers_recovery(&self) -> bool {
        self.settlements.remembers_recovery()
    }

    /// Returns how many messages have been recovered.
    pub fn recovered(&self) -> u64 {
        self.settlements.recovered()
    }

    /// Returns what to do with a message that the queue's own cluster has come back with.
    pub fn original(&self, id: MessageId) -> Original {
        self.settlements.original(id)
    }

    /// Notes that every copy which existed at `at` has been delivered. A settlement from well before names no more.
    pub fn handle_all_seen(&mut self, at: Tick) {
        self.settlements.expire(at);
    }

    /// Returns the sweep to make, if one is due. `has_unseen` says whether the broker has copies beyond the windows.
    pub fn sweep_due(&self, has_unseen: bool, now: Tick) -> Option<Sweep> {
        let new = self.held.range((Part::New, 0)..=(Part::New, u64::MAX)).map(|(_, it)| it);
        let overtaken = new.filter(|it| {
            now >= it.since + OVERTAKEN_AFTER
                && self.spent >= it.spent_before + 2 * self.window as u64
        });
        let up_to = overtaken.map(|it| it.number).max();
        let is_due = up_to.is_some() || has_unseen && self.settlements.has_overdue(now);
        (is_due && now >= self.next_sweep)
            .then(|| Sweep { began: now, up_to: Mark(up_to.unwrap_or(0)) })
    }

    /// Whether `sweep` must move the new copy at `place`: it has been overtaken, or settled copies may be behind it.
    pub fn must_move(&self, sweep: &Sweep, place: Mark) -> bool {
        place <= sweep.up_to || self.settlements.has_overdue(sweep.began)
    }

    /// Notes the end of a sweep, and whether it has seen every copy.
    pub fn handle_swept(&mut self, sweep: Sweep, has_seen_all: bool, now: Tick) {
        self.next_sweep = now + SWEEP_PAUSE.max(now.saturating_sub(sweep.began) * 10);
        if has_seen_all {
            self.handle_all_seen(sweep.began);
        }
    }
}

fn is_spent(
    copy: &HeldCopy,
    cleared_to: Option<Mark>,
    settlements: &mut Settlements,
    now: Tick,
) -> bool {
    settlements.take_match(copy.id)
        || Some(Mark(copy.number)) <= cleared_to
        || settlements.is_purged(copy.number, copy.confirmed_at, now)
}
