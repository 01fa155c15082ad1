//! What Tandem has lately done, from this node's own history. It waits for no other node.

use std::collections::BTreeSet;
use std::sync::Arc;

use tandem_core::base::Word;
use tandem_core::history::EventKind;
use tandem_core::history::markers::NOT_MOVED;
use tandem_proto::v1 as api;
use tokio::task::block_in_place;

use super::Node;
use crate::store::history::EventTag;

/// How many of the latest events are looked through.
const EVENTS_READ: usize = 5_000;
const WORK: [EventKind; 5] =
    [EventKind::Moved, EventKind::Move, EventKind::Broker, EventKind::Drill, EventKind::Recovery];
/// How many routes are looked up for a move that was given up.
const ROUTES_READ: usize = 200;

impl Node {
    /// Returns the latest failovers, moves, drills, recoveries and operations on brokers, oldest first.
    pub(crate) fn recent_work(&self) -> Arc<[api::Event]> {
        let revision = self.store.state().revision();
        let mut cached = self.recent_work.lock();
        if cached.0 != revision {
            let latest = block_in_place(|| {
                self.store.history()?.latest::<api::Event>(&[], |_| true, u64::MAX, EVENTS_READ)
            });
            let work = latest
                .into_iter()
                .flatten()
                .filter(|it| WORK.iter().any(|kind| it.kind == kind.word()));
            *cached = (revision, work.collect());
        }
        Arc::clone(&cached.1)
    }

    /// Returns the routes whose latest move was given up: lately, or while their pair was being drained.
    pub(crate) fn given_up_moves(&self) -> Vec<api::GivenUpMove> {
        let recent = self.recent_work();
        let lately = recent
            .iter()
            .rev()
            .filter(|it| it.message.contains(NOT_MOVED))
            .map(|it| it.route.clone());
        let routes: BTreeSet<String> = {
            let state = self.store.state();
            let (fleet, closed) = (state.fleet(), state.fleet().closed_pairs());
            let all = fleet.routes().iter().take_while(|_| !closed.is_empty());
            let left = all.filter(|(_, it)| it.spec.pairs.keys().any(|pair| closed.contains(pair)));
            let names = lately.chain(left.map(|(name, _)| name.to_string()));
            names
                .filter(|it| fleet.route(it).is_ok() && !fleet.moves().contains_key(it.as_str()))
                .take(ROUTES_READ)
                .collect()
        };
        let given_up = routes.into_iter().filter_map(|route| {
            let is_move = |it: &api::Event| it.kind == EventKind::Move.word();
            let last: api::Event = self
                .store
                .history()
                .ok()?
                .latest(&[EventTag::Route(&route)], is_move, u64::MAX, 1)
                .ok()?
                .pop()?;
            let cause = last.message.strip_prefix(&route)?.strip_prefix(NOT_MOVED)?.to_owned();
            Some(api::GivenUpMove { route, to: last.pair, cause, unix_ms: last.unix_ms })
        });
        block_in_place(|| given_up.collect())
    }
}
