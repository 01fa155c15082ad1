//! The latest directions for each route, and the channels through which watches receive them.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tandem_edge::Version;
use tandem_proto::v1::{Directions, WatchResponse};
use tokio::sync::watch;

use crate::Error;
use crate::follower::Progress;
use crate::keys::Keyring;

/// What a route's watches see. An error leaves the directions in place, unless the route was removed.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct RouteState {
    pub(crate) directions: Option<Arc<Directions>>,
    pub(crate) error: Option<Error>,
}

/// What all watches of one route share: its state, and their message counts since the last report.
#[derive(Debug, Default)]
pub(crate) struct RouteSlot {
    pub(crate) state: watch::Sender<RouteState>,
    pub(crate) published: AtomicU64,
    pub(crate) consumed: AtomicU64,
    /// The revision of the latest `tandem reset` that covers this route.
    pub(crate) reset: watch::Sender<u64>,
    pub(crate) followers: Mutex<Vec<Weak<Mutex<Progress>>>>,
}

/// The client's copy of the directions and keys. It never goes back to an older version.
///
/// Pass each response from a node to [`Self::accept`], save the cache, and then call
/// [`Self::notify_watches`].
#[derive(Debug, Default)]
pub(crate) struct RouteStore {
    /// The latest version that a node has sent. A node in an older epoch is ignored.
    newest: Version,
    /// The latest state of each route, including routes from the cache file that nobody watches yet.
    held: BTreeMap<String, RouteState>,
    /// The version of each route's directions, or of its removal.
    versions: BTreeMap<String, Version>,
    slots: BTreeMap<String, Arc<RouteSlot>>,
    /// The epoch and revision up to which resets have been passed on. `None` until a node has answered.
    resets_seen: Option<(u64, u64)>,
    /// Why no node can be used, while that is so.
    pub(crate) outage: Option<Error>,
    pub(crate) keys: Keyring,
    /// Keeps the topics of the verified keys watched, even while no connection uses them.
    topics: Vec<Arc<RouteSlot>>,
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

impl RouteStore {
    /// Returns whether `response` comes from an epoch that has not been replaced.
    pub(crate) fn admits(&self, response: &WatchResponse) -> bool {
        self.newest.admits_epoch(&node_version(response))
    }

    /// Stores the directions in `response`, except those older than the stored ones, and returns the routes
    /// that changed. Watches see nothing until [`Self::notify_watches`] is called.
    pub(crate) fn accept(&mut self, response: WatchResponse) -> Vec<String> {
        if !self.admits(&response) {
            return Vec::new();
        }
        self.newest = node_version(&response);
        let missing = response.missing_routes.into_iter().map(|route| {
            (
                route.clone(),
                self.newest.clone(),
                RouteState { directions: None, error: Some(Error::UnknownRoute(route)) },
            )
        });
        let found = response.directions.into_iter().map(|directions| {
            (
                directions.route.clone(),
                version(&directions),
                RouteState { directions: Some(Arc::new(directions)), error: None },
            )
        });
        let mut changed = Vec::new();
        for (route, offered, state) in missing.chain(found) {
            if self.versions.get(&route).is_some_and(|held| !held.admits(&offered)) {
                continue;
            }
            self.versions.insert(route.clone(), offered);
            if self.held.insert(route.clone(), state.clone()) != Some(state) {
                changed.push(route);
            }
        }
        changed
    }

    /// Passes each new reset in `response` to the routes that it covers. Returns whether there were any.
    pub(crate) fn accept_resets(&mut self, response: &WatchResponse) -> bool {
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

    /// Returns the route named `vhost` if there is one, or else up to ten routes in that vhost.
    pub(crate) fn find(&self, vhost: &str) -> Vec<String> {
        let is_named = self.held.get(vhost).is_some_and(|held| held.directions.is_some());
        let found = self
            .directions()
            .filter(|found| *(if is_named { &found.route } else { &found.vhost }) == vhost)
            .filter(|found| is_named || !found.topic);
        found.map(|found| found.route.clone()).take(10).collect()
    }

    /// Records that no node can be used. Directions are kept, with `quorum` cleared to mark them as
    /// possibly out of date.
    pub(crate) fn set_outage(&mut self, error: &Error) {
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
            // A route that has directions keeps working, so its watches get no error for unreachable nodes.
            let is_hidden = held.directions.is_some() && matches!(error, Error::Unreachable(_));
            held.error = (!is_hidden).then(|| error.clone());
        }
        self.notify_watches(self.slots.keys());
    }

    /// Sends the stored state of each of `routes` to its watches, if they do not have it yet.
    pub(crate) fn notify_watches<'a>(&self, routes: impl IntoIterator<Item = &'a String>) {
        for route in routes {
            if let Some((slot, held)) = self.slots.get(route).zip(self.held.get(route)) {
                slot.state
                    .send_if_modified(|state| std::mem::replace(state, held.clone()) != *held);
            }
        }
    }

    /// Returns the slot for `route`, and whether this call created it.
    pub(crate) fn slot(&mut self, route: &str) -> (Arc<RouteSlot>, bool) {
        let is_new = !self.slots.contains_key(route);
        let slot = Arc::clone(self.slots.entry(route.to_owned()).or_default());
        if is_new {
            self.notify_watches([&route.to_owned()]);
        }
        (slot, is_new)
    }

    /// Watches the topics of all keys that are not revoked. Returns whether any topic was not watched
    /// before.
    pub(crate) fn follow_topics(&mut self) -> bool {
        let live = self.keys.live();
        let slots = live.iter().flat_map(|access| &access.topics).map(|one| self.slot(&one.topic));
        let (slots, are_new): (Vec<Arc<RouteSlot>>, Vec<bool>) = slots.unzip();
        self.topics = slots;
        are_new.contains(&true)
    }

    /// Drops the slots that nobody watches any more, and returns the rest.
    pub(crate) fn watched(&mut self) -> impl Iterator<Item = (&String, &Arc<RouteSlot>)> {
        self.slots.retain(|_, slot| Arc::strong_count(slot) > 1);
        self.slots.iter()
    }

    /// Returns all directions, in the form that [`Self::accept`] reads back after a restart.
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

    fn feed(store: &mut RouteStore, response: WatchResponse) -> Option<String> {
        let changed = store.accept(response);
        store.notify_watches(&changed);
        store
            .slot("r")
            .0
            .state
            .borrow()
            .directions
            .as_ref()
            .map(|directions| directions.reason.clone())
    }

    #[test]
    fn a_node_that_lags_can_neither_take_a_route_back_nor_remove_it() {
        let mut store = RouteStore::default();
        assert_eq!(feed(&mut store, message(2, 10, Some("new"))).unwrap(), "new");
        assert_eq!(feed(&mut store, message(2, 9, Some("old"))).unwrap(), "new");
        assert_eq!(feed(&mut store, message(2, 3, None)).unwrap(), "new");
        assert_eq!(feed(&mut store, message(1, 99, Some("old epoch"))).unwrap(), "new");
        assert_eq!(feed(&mut store, message(2, 11, None)), None);
        assert_eq!(feed(&mut store, message(2, 10, Some("from before its removal"))), None);
        assert_eq!(feed(&mut store, message(3, 1, Some("restored"))).unwrap(), "restored");
    }

    #[test]
    fn the_version_holds_across_a_restart() {
        let mut before = RouteStore::default();
        before.accept(message(2, 10, Some("new")));
        let mut after = RouteStore::default();
        after.accept(before.to_cache());

        assert_eq!(feed(&mut after, message(2, 9, Some("old"))).unwrap(), "new");
        assert!(!after.admits(&message(1, 99, None)));
    }
}
