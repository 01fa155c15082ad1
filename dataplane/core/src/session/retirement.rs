//! Replaces a consuming upstream without losing what is on it.
//!
//! First its temporary queues must be empty, since they go with it. Then its consumers move to a new
//! upstream, and it stays open until the client has settled what came by it.

use std::time::Duration;

use super::Role;
use super::context::Context;
use super::parts::Parts;
use super::upstreams::{Departure, State};

/// How long that may take, by the reason. The last is a broker's default consumer timeout.
fn limit(departure: Departure) -> Duration {
    Duration::from_secs(match departure {
        Departure::Failure => 10,
        Departure::Reset => 60,
        Departure::Maintenance => 1_800,
    })
}

pub(super) fn advance(cx: &mut Context, parts: &mut Parts) {
    let (consumers, declarations) = (&mut parts.consumers, &mut parts.declarations);
    for id in cx.upstreams.ids(|it| it.role == Role::Consuming && it.state != State::Closing) {
        let Some((since, why)) = cx.upstreams[id].departure else { continue };
        let (is_active, is_tied) =
            (cx.upstreams[id].state == State::Active, consumers.are_tied_to(&declarations.log, id));
        // A queue that is declared anew misses what is published meanwhile, and a reset is no reason for that.
        if is_active && why == Departure::Reset && (is_tied || declarations.temporary.are_on(id)) {
            cx.upstreams.set_departure(id, None);
            continue;
        }
        let is_free = why == Departure::Failure || !is_tied;
        if is_active && is_free && declarations.temporary.are_drained(id, since) {
            cx.upstreams.retire(id);
            consumers.leave(cx, id);
            declarations.temporary.release(cx, &declarations.log, id);
            declarations.log.lose(&cx.upstreams[id].cluster, None);
        }
        let is_retiring = cx.upstreams[id].state == State::Retiring;
        let is_finished =
            is_retiring && !consumers.use_upstream(id) && !cx.upstreams.is_waiting(id);
        // That takes as long as the client takes to read. Heartbeats find a broker that is dead.
        let is_delivering = consumers.await_unacknowledged_deliveries(|by| by == id);
        let is_late = cx.has_passed(since, limit(why))
            && (why == Departure::Failure || is_retiring && !is_delivering);
        if is_finished || is_late || !cx.upstreams[id].is_open() {
            cx.upstreams.close(id);
        }
    }
}
