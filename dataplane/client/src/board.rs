//! The directions that a client holds, and the watches that read them.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tandem_edge::Version;
use tandem_proto::v1::{Directions, WatchResponse};
use tokio::sync::watch;

use crate::Error;
use crate::follower::Done;
use crate::keys::Keyring;

/// What a watch shows. Directions outlive any error but the removal of their route.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Shown {
    pub(crate) directions: Option<Arc<Directions>>,
    pub(crate) error: Option<Error>,
}

/// One route's watches, and what they have counted since the last report.
#[derive(Debug, Default)]
pub(crate) struct Slot {
    pub(crate) shown: watch::Sender<Shown>,
    pub(crate) published: AtomicU64,
    pub(crate) consumed: AtomicU64,
    /// The last reset that has been ordered.
    pub(crate) reset: watch::Sender<u64>,
    pub(crate) followers: Mutex<Vec<Weak<Mutex<Done>>>>,
}

#[derive(Debug, Default)]
pub(crate) struct Board {
    /// The highest epoch seen, for any route.
    newest: Version,
    /// It includes cached routes that nobody has asked for yet.
    held: BTreeMap<String, Shown>,
    /// The version of what is held of each route, be that directions or its removal.
    versions: BTreeMap<String, Version>,
    slots: BTreeMap<String, Arc<Slot>>,
    /// The epoch and revision up to which resets have been seen to, once a node has been heard.
    resets_seen: Option<(u64, u64)>,
    /// Why no node could be used, when none last could.
    pub(crate) outage: Option<Error>,
    pub(crate) keys: Keyring,
    /// The topics of those keys are followed while no client uses them too.
    topics: Vec<Arc<Slot>>,
}

pub(crate) fn node_version(response: &WatchResponse) -> Version {
    Version {
        epoch: response.epoch,
        epoch_id: response.epoch_id.clone(),
        revision: response.revision,
    }
}

fn version(directions: &Directions) -> Version {
    Version {
        epoch: directions.epoch,
        epoch_id: directions.epoch_id.clone(),
        revision: directions.revision,
    }
}

impl Board {
    /// Whether a node that sent `response` may be listened to at all.
    pub(crate) fn admits(&self, response: &WatchResponse) -> bool {
        self.newest.admits_epoch(&node_version(response))
    }

    /// Takes what is not older than what is held, and gives the routes that changed. Watches see
    /// nothing until [`Self::show`].
    pub(crate) fn take(&mut self, response: WatchResponse) -> Vec<String> {
        if !self.admits(&response) {
            return Vec::new();
        }
        self.newest = node_version(&response);
        let missing = response.missing_routes.into_iter().map(|route| {
            (
                route.clone(),
                self.newest.clone(),
                Shown { directions: None, error: Some(Error::UnknownRoute(route)) },
            )
        });
        let found = response.directions.into_iter().map(|directions| {
            (
                directions.route.clone(),
                version(&directions),
                Shown { directions: Some(Arc::new(directions)), error: None },
            )
        });
        let mut changed = Vec::new();
        for (route, offered, shown) in missing.chain(found) {
            if self.versions.get(&route).is_some_and(|held| !held.admits(&offered)) {
                continue;
            }
            self.versions.insert(route.clone(), offered);
            if self.held.insert(route.clone(), shown.clone()) != Some(shown) {
                changed.push(route);
            }
        }
        changed
    }

    /// Passes on the resets that are new. Gives whether there were any.
    pub(crate) fn take_resets(&mut self, response: &WatchResponse) -> bool {
        let now = (response.epoch, response.revision);
        let seen = self.resets_seen.filter(|seen| seen.0 == now.0).unwrap_or(now);
        self.resets_seen = Some(seen.max(now));
        let new: Vec<_> = response.resets.iter().filter(|order| order.revision > seen.1).collect();
        for order in &new {
            let slots = self
                .slots
                .iter()
                .filter(|(route, _)| order.route.is_empty() || **route == order.route);
            slots.for_each(|(_, slot)| _ = slot.reset.send_replace(order.revision));
        }
        !new.is_empty()
    }

    pub(crate) fn directions(&self) -> impl Iterator<Item = &Directions> {
        self.held.values().filter_map(|held| held.directions.as_deref())
    }

    /// The route of that name, or else those in that vhost.
    pub(crate) fn find(&self, vhost: &str) -> Vec<String> {
        let is_named = self.held.get(vhost).is_some_and(|held| held.directions.is_some());
        let found = self
            .directions()
            .filter(|found| *(if is_named { &found.route } else { &found.vhost }) == vhost)
            .filter(|found| is_named || !found.topic);
        found.map(|found| found.route.clone()).take(10).collect()
    }

    /// No node can be used. Directions stay, flagged as possibly out of date.
    pub(crate) fn lose_touch(&mut self, error: &Error) {
        self.outage = Some(error.clone());
        for route in self.slots.keys() {
            self.held.entry(route.clone()).or_default();
        }
        for held in self.held.values_mut() {
            if let Some(directions) =
                held.directions.as_mut().filter(|directions| directions.quorum)
            {
                Arc::make_mut(directions).quorum = false;
            }
            // With directions to go on, an absent control plane is not the application's problem.
            let rides_out = held.directions.is_some() && matches!(error, Error::Unreachable(_));
            held.error = (!rides_out).then(|| error.clone());
        }
        self.show(self.slots.keys());
    }

    pub(crate) fn show<'a>(&self, routes: impl IntoIterator<Item = &'a String>) {
        for route in routes {
            if let Some((slot, held)) = self.slots.get(route).zip(self.held.get(route)) {
                slot.shown
                    .send_if_modified(|shown| std::mem::replace(shown, held.clone()) != *held);
            }
        }
    }

    /// The slot for `route`, and whether it is new.
    pub(crate) fn slot(&mut self, route: &str) -> (Arc<Slot>, bool) {
        let is_new = !self.slots.contains_key(route);
        let slot = Arc::clone(self.slots.entry(route.to_owned()).or_default());
        if is_new {
            self.show([&route.to_owned()]);
        }
        (slot, is_new)
    }

    /// Follows the topics of the keys as they are now. Gives whether any is new.
    pub(crate) fn follow_topics(&mut self) -> bool {
        let live = self.keys.live();
        let slots = live.iter().flat_map(|access| &access.topics).map(|one| self.slot(&one.topic));
        let (slots, are_new): (Vec<Arc<Slot>>, Vec<bool>) = slots.unzip();
        self.topics = slots;
        are_new.contains(&true)
    }

    /// The routes that somebody still watches.
    pub(crate) fn watched(&mut self) -> impl Iterator<Item = (&String, &Arc<Slot>)> {
        self.slots.retain(|_, slot| Arc::strong_count(slot) > 1);
        self.slots.iter()
    }

    /// All that is held, in the form that [`Self::take`] reads back after a restart.
    pub(crate) fn to_cache(&self) -> WatchResponse {
        let directions = self
            .directions()
            .map(|directions| Directions { quorum: false, ..directions.clone() })
            .collect();
        let Version { epoch, epoch_id, revision } = self.newest.clone();
        WatchResponse { directions, epoch, epoch_id, revision, ..WatchResponse::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(epoch: u64, revision: u64, reason: Option<&str>) -> WatchResponse {
        let directions = reason.map(|reason| Directions {
            route: "r".into(),
            epoch,
            revision,
            quorum: true,
            reason: reason.into(),
            ..Default::default()
        });
        let missing_routes = if directions.is_none() { vec!["r".into()] } else { vec![] };
        WatchResponse {
            directions: directions.into_iter().collect(),
            missing_routes,
            epoch,
            revision,
            ..Default::default()
        }
    }

    fn feed(board: &mut Board, response: WatchResponse) -> Option<String> {
        let changed = board.take(response);
        board.show(&changed);
        board
            .slot("r")
            .0
            .shown
            .borrow()
            .directions
            .as_ref()
            .map(|directions| directions.reason.clone())
    }

    #[test]
    fn a_node_that_lags_can_neither_take_a_route_back_nor_remove_it() {
        let mut board = Board::default();
        assert_eq!(feed(&mut board, message(2, 10, Some("new"))).unwrap(), "new");
        assert_eq!(feed(&mut board, message(2, 9, Some("old"))).unwrap(), "new");
        assert_eq!(feed(&mut board, message(2, 3, None)).unwrap(), "new");
        assert_eq!(feed(&mut board, message(1, 99, Some("old epoch"))).unwrap(), "new");
        assert_eq!(feed(&mut board, message(2, 11, None)), None);
        assert_eq!(feed(&mut board, message(2, 10, Some("from before its removal"))), None);
        assert_eq!(feed(&mut board, message(3, 1, Some("restored"))).unwrap(), "restored");
    }

    #[test]
    fn the_version_holds_across_a_restart() {
        let mut before = Board::default();
        before.take(message(2, 10, Some("new")));
        let mut after = Board::default();
        after.take(before.to_cache());

        assert_eq!(feed(&mut after, message(2, 9, Some("old"))).unwrap(), "new");
        assert!(!after.admits(&message(1, 99, None)));
    }
}
