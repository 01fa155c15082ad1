//! Wakes the Watch streams that a change concerns, and the others only for their heartbeats.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tandem_core::names::RouteName;
use tokio::sync::Notify;

/// The longest pause between two messages of a stream.
const HEARTBEAT: Duration = Duration::from_millis(450);
/// Heartbeats are spread over this many turns, so that no change waits behind all of them.
const TURNS: u8 = 10;

/// A stream's place. Those of one connection are side by side, and so are woken for one write.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Seat {
    turn: u8,
    connection: u64,
    stream: u64,
}

/// What a stream has to look at. It does not grow while the stream is not read.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Due {
    pub(crate) heartbeat: bool,
    pub(crate) everything: bool,
    /// Places in its list of routes.
    pub(crate) routes: BTreeSet<usize>,
}

#[derive(Default)]
pub(crate) struct Bell {
    due: Mutex<Due>,
    rung: Notify,
}

impl Bell {
    fn ring(&self, note: impl FnOnce(&mut Due)) {
        note(&mut self.due.lock());
        self.rung.notify_one();
    }

    pub(crate) async fn rung(&self) {
        self.rung.notified().await;
    }

    pub(crate) fn take(&self) -> Due {
        std::mem::take(&mut self.due.lock())
    }
}

#[derive(Default)]
struct Seats {
    streams: u64,
    all: BTreeMap<Seat, Arc<Bell>>,
    /// With the route's place in that stream's list.
    by_route: BTreeMap<(RouteName, Seat), (Arc<Bell>, usize)>,
}

#[derive(Default)]
struct News {
    everything: bool,
    routes: BTreeSet<RouteName>,
}

#[derive(Default)]
pub(crate) struct Audience {
    seats: Mutex<Seats>,
    /// Apart from the seats, so that applying a change never waits for the streams.
    news: Mutex<News>,
    has_news: Notify,
}

impl Audience {
    pub(crate) fn join<'a>(
        &self,
        connection: u64,
        routes: impl Iterator<Item = &'a RouteName>,
    ) -> (Seat, Arc<Bell>) {
        let (mut seats, bell) = (self.seats.lock(), Arc::new(Bell::default()));
        seats.streams += 1;
        let seat =
            Seat { turn: (connection % u64::from(TURNS)) as u8, connection, stream: seats.streams };
        seats.all.insert(seat, Arc::clone(&bell));
        seats.by_route.extend(
            routes.enumerate().map(|(i, route)| ((route.clone(), seat), (Arc::clone(&bell), i))),
        );
        (seat, bell)
    }

    pub(crate) fn leave(&self, seat: Seat, routes: impl Iterator<Item = RouteName>) {
        let mut seats = self.seats.lock();
        seats.all.remove(&seat);
        routes.for_each(|route| _ = seats.by_route.remove(&(route, seat)));
    }

    /// Takes word of a change to one route, or else to anything.
    pub(crate) fn tell(&self, route: Option<RouteName>) {
        let mut news = self.news.lock();
        news.everything |= route.is_none();
        news.routes.extend(route);
        self.has_news.notify_one();
    }

    fn pass_on(&self) {
        let News { everything, routes } = std::mem::take(&mut *self.news.lock());
        let seats = self.seats.lock();
        if everything {
            return seats.all.values().for_each(|bell| bell.ring(|due| due.everything = true));
        }
        for route in routes {
            let onwards = seats.by_route.range((route.clone(), Seat::default())..);
            for (_, (bell, place)) in onwards.take_while(|((watched, _), _)| *watched == route) {
                bell.ring(|due| _ = due.routes.insert(*place));
            }
        }
    }

    fn beat(&self, turn: u8) {
        let [from, to] = [turn, turn + 1].map(|turn| Seat { turn, ..Seat::default() });
        self.seats
            .lock()
            .all
            .range(from..to)
            .for_each(|(_, bell)| bell.ring(|due| due.heartbeat = true));
    }

    pub(crate) async fn run(&self) {
        let (mut ticks, mut turn) = (tokio::time::interval(HEARTBEAT / TURNS.into()), 0);
        loop {
            tokio::select! {
                () = self.has_news.notified() => self.pass_on(),
                _ = ticks.tick() => {
                    turn = (turn + 1) % TURNS;
                    self.beat(turn);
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
        let audience = Audience::default();
        let (seat, one) = audience.join(1, names(["a", "b"]).iter());
        let (_, other) = audience.join(1, names(["a", "bb"]).iter());
        audience.tell(Some("b".into()));
        audience.pass_on();
        assert_eq!((one.rung().now_or_never(), other.rung().now_or_never()), (Some(()), None));
        assert_eq!(one.take(), Due { routes: [1].into(), ..Due::default() });

        audience.leave(seat, names(["a", "b"]).into_iter());
        audience.tell(None);
        audience.pass_on();
        assert_eq!([one.take().everything, other.take().everything], [false, true]);
        assert_eq!(audience.seats.lock().by_route.len(), 2);
    }

    #[test]
    fn each_stream_has_one_heartbeat_in_a_round_of_turns() {
        let audience = Audience::default();
        let bells: Vec<_> =
            (0..25).map(|connection| audience.join(connection, [].iter()).1).collect();
        let mut beats = [0; 25];
        for turn in 0..TURNS {
            audience.beat(turn);
            beats
                .iter_mut()
                .zip(&bells)
                .for_each(|(count, bell)| *count += u8::from(bell.take().heartbeat));
        }
        assert_eq!(beats, [1; 25]);
    }
}
