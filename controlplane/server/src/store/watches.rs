//! The registry of open Watch streams. It wakes the streams that a change concerns, and wakes the others only
//! for their heartbeats.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tandem_core::base::RouteName;
use tokio::sync::Notify;

/// Heartbeats are spread over slots, so that no change has to wait behind all of them. One slot has its turn in
/// each tick.
const TICK: Duration = Duration::from_millis(45);
/// The slots of the streams with the usual heartbeat, and of those that have asked for a slow one.
const SLOTS: u8 = 10;
const SLOW_SLOTS: u8 = 40;
const MAX_REPORT_SPREAD_MS: u32 = 4_000;

/// Identifies a stream. The streams of one connection sort next to each other, so they are woken together and
/// their messages go out in one write.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StreamKey {
    slot: u8,
    connection: u64,
    stream: u64,
}

/// What a stream must check when it next runs. Its size is bounded, however long the stream is not read.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct PendingWork {
    pub(crate) heartbeat: bool,
    pub(crate) everything: bool,
    /// The routes that have changed, as indexes into the stream's list of routes.
    pub(crate) routes: BTreeSet<usize>,
}

/// The registry's handle on one stream: it collects the stream's pending work, and wakes the stream.
#[derive(Default)]
pub(crate) struct Wakeup {
    due: Mutex<PendingWork>,
    woken: Notify,
}

impl Wakeup {
    fn wake(&self, note: impl FnOnce(&mut PendingWork)) {
        note(&mut self.due.lock());
        self.woken.notify_one();
    }

    pub(crate) async fn woken(&self) {
        self.woken.notified().await;
    }

    pub(crate) fn take(&self) -> PendingWork {
        std::mem::take(&mut self.due.lock())
    }
}

#[derive(Default)]
struct Streams {
    last_id: u64,
    all: BTreeMap<StreamKey, Arc<Wakeup>>,
    /// The streams that watch each route, with the route's index in that stream's list.
    by_route: BTreeMap<(RouteName, StreamKey), (Arc<Wakeup>, usize)>,
}

#[derive(Default)]
struct Changes {
    everything: bool,
    routes: BTreeSet<RouteName>,
}

/// A stream calls `register` when it opens and `unregister` when it closes. The store calls `notify` for each
/// change, and the task in `run` passes the changes on to the streams.
#[derive(Default)]
pub(crate) struct WatchRegistry {
    streams: Mutex<Streams>,
    /// Has a lock of its own, so that applying a log entry never waits for the streams.
    changes: Mutex<Changes>,
    has_changes: Notify,
    count: AtomicU32,
}

impl WatchRegistry {
    pub(crate) fn register<'a>(
        &self,
        connection: u64,
        is_slow: bool,
        routes: impl Iterator<Item = &'a RouteName>,
    ) -> (StreamKey, Arc<Wakeup>) {
        let (mut streams, wakeup) = (self.streams.lock(), Arc::new(Wakeup::default()));
        streams.last_id += 1;
        let (first, count) = if is_slow { (SLOTS, SLOW_SLOTS) } else { (0, SLOTS) };
        let key = StreamKey {
            slot: first + (connection % u64::from(count)) as u8,
            connection,
            stream: streams.last_id,
        };
        streams.all.insert(key, Arc::clone(&wakeup));
        self.count.fetch_add(1, Ordering::Relaxed);
        streams.by_route.extend(
            routes.enumerate().map(|(i, route)| ((route.clone(), key), (Arc::clone(&wakeup), i))),
        );
        (key, wakeup)
    }

    pub(crate) fn unregister(&self, key: StreamKey, routes: impl Iterator<Item = RouteName>) {
        let mut streams = self.streams.lock();
        streams.all.remove(&key);
        self.count.fetch_sub(1, Ordering::Relaxed);
        routes.for_each(|route| _ = streams.by_route.remove(&(route, key)));
    }

    /// Returns over how many milliseconds edges should spread their reports of a change: one for each stream. Reports
    /// that all came at once would hold up the streams that have not had the change yet.
    pub(crate) fn report_spread_ms(&self) -> u32 {
        self.count.load(Ordering::Relaxed).min(MAX_REPORT_SPREAD_MS)
    }

    /// Records a change to one route or, with `None`, a change that may affect any route.
    pub(crate) fn notify(&self, route: Option<RouteName>) {
        let mut changes = self.changes.lock();
        changes.everything |= route.is_none();
        changes.routes.extend(route);
        self.has_changes.notify_one();
    }

    fn dispatch(&self) {
        let Changes { everything, routes } = std::mem::take(&mut *self.changes.lock());
        let streams = self.streams.lock();
        if everything {
            return streams
                .all
                .values()
                .for_each(|wakeup| wakeup.wake(|due| due.everything = true));
        }
        for route in routes {
            let onwards = streams.by_route.range((route.clone(), StreamKey::default())..);
            for (_, (wakeup, index)) in onwards.take_while(|((watched, _), _)| *watched == route) {
                wakeup.wake(|due| _ = due.routes.insert(*index));
            }
        }
    }

    fn heartbeat(&self, tick: u8) {
        let streams = self.streams.lock();
        for slot in [tick % SLOTS, SLOTS + tick] {
            let [from, to] =
                [slot, slot + 1].map(|slot| StreamKey { slot, ..StreamKey::default() });
            streams.all.range(from..to).for_each(|(_, it)| it.wake(|due| due.heartbeat = true));
        }
    }

    pub(crate) async fn run(&self) {
        let (mut ticks, mut tick) = (tokio::time::interval(TICK), 0);
        // A node that has fallen behind must not add the heartbeats that it has missed to its load.
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                () = self.has_changes.notified() => self.dispatch(),
                _ = ticks.tick() => {
                    tick = (tick + 1) % SLOW_SLOTS;
                    self.heartbeat(tick);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn names<const N: usize>(names: [&str; N]) -> [RouteName; N] {
        names.map(Into::into)
    }

    #[test]
    fn a_change_of_one_route_wakes_its_watchers_alone() {
        let registry = WatchRegistry::default();
        let (key, one) = registry.register(1, false, names(["a", "b"]).iter());
        let (_, other) = registry.register(1, false, names(["a", "bb"]).iter());
        registry.notify(Some("b".into()));
        registry.dispatch();
        assert_eq!((one.woken().now_or_never(), other.woken().now_or_never()), (Some(()), None));
        assert_eq!(one.take(), PendingWork { routes: [1].into(), ..PendingWork::default() });

        registry.unregister(key, names(["a", "b"]).into_iter());
        registry.notify(None);
        registry.dispatch();
        assert_eq!([one.take().everything, other.take().everything], [false, true]);
        assert_eq!(registry.streams.lock().by_route.len(), 2);
    }

    #[test]
    fn in_a_cycle_of_ticks_a_stream_has_four_heartbeats_or_one_if_it_is_slow() {
        let registry = WatchRegistry::default();
        let register = |connection| registry.register(connection, connection >= 35, [].iter()).1;
        let (wakeups, mut beats) = (Vec::from_iter((0..70).map(register)), [0; 70]);
        for tick in 0..SLOW_SLOTS {
            registry.heartbeat(tick);
            beats
                .iter_mut()
                .zip(&wakeups)
                .for_each(|(count, wakeup)| *count += u8::from(wakeup.take().heartbeat));
        }
        assert_eq!(beats, *[[4; 35], [1; 35]].as_flattened());
    }
}
