//! Exchange federation gives each cluster a copy of what is published to an exchange, but not of what
//! goes through the default exchange. Consumers read the far cluster for the latter alone.

use amq_protocol::protocol::basic;

use super::{LegId, Session};
use crate::Place;

/// The prefetch on the far cluster of a consumer that has none, since what comes may have to go back.
pub(super) const TRIAL_PREFETCH: u16 = 100;

/// The queues that are remembered to be bound. Any other is found out by its first copy.
const BOUND_QUEUES: usize = 10_000;

/// What becomes of a delivery.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Delivered,
    /// A copy that no other consumer can have, and that would pile up.
    Dropped,
    /// A copy for the other site's consumers.
    GivenBack,
}

impl Session {
    fn is_far(&self, place: &Place) -> bool {
        place.has_copies && !self.reads(place)
    }

    pub(super) fn is_far_leg(&self, leg: LegId) -> bool {
        let place = self.legs.get(&leg).and_then(|leg| self.course.place(&leg.cluster));
        place.is_some_and(|place| self.is_far(place))
    }

    /// Whether a consumer of `queue` belongs on `place`.
    pub(super) fn reads_queue(&self, place: &Place, queue: &str) -> bool {
        // A topic is fed through its exchange alone.
        let may_lack_copies = || {
            self.course.access.is_none()
                && (!self.bound.contains(queue) || self.memory.is_exclusive(queue))
        };
        self.course.has_queue(place, queue)
            && (self.reads(place) || self.is_far(place) && may_lack_copies())
    }

    /// `queue` is fed by an exchange.
    pub(super) fn note_bound(&mut self, queue: &str) {
        if self.course.places.iter().any(|place| place.has_copies) {
            if self.bound.len() == BOUND_QUEUES {
                self.bound.pop_first();
            }
            self.bound.insert(queue.to_owned());
        }
    }

    pub(super) fn fate(&self, leg: LegId, queue: &str, deliver: &basic::Deliver) -> Fate {
        if deliver.exchange.is_empty() || !self.is_far_leg(leg) {
            Fate::Delivered
        } else if self.memory.is_exclusive(queue) {
            Fate::Dropped
        } else {
            Fate::GivenBack
        }
    }
}
