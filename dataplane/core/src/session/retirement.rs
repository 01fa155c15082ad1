//! Replaces a consuming upstream without losing its queues' messages or its deliveries.
//!
//! Temporary queues are deleted with their connection, so they must be empty first. Then the consumers move
//! to a new upstream. The old one stays open until the client has settled the deliveries that came through
//! it.

use std::time::Duration;

use super::Role;
use super::context::Context;
use super::handlers::Handlers;
use super::upstreams::{ReplaceReason, UpstreamState};

/// Returns how long a retirement may take. The limit for maintenance is a broker's default consumer
/// timeout.
fn limit(replacement: ReplaceReason) -> Duration {
    Duration::from_secs(match replacement {
        ReplaceReason::Failure => 10,
        ReplaceReason::Reset => 60,
        ReplaceReason::Maintenance => 1_800,
    })
}

pub(super) fn advance(cx: &mut Context, handlers: &mut Handlers) {
    let (consumers, declarations) = (&mut handlers.consumers, &mut handlers.declarations);
    for id in
        cx.upstreams.ids(|it| it.role == Role::Consuming && it.state != UpstreamState::Closing)
    {
        let Some((since, why)) = cx.upstreams[id].replacement else { continue };
        let (is_active, is_tied) = (
            cx.upstreams[id].state == UpstreamState::Active,
            consumers.are_tied_to(&declarations.log, id),
        );
        // A queue that is deleted and declared again misses what is published in between. A reset is not
        // worth that, so this upstream stays.
        if is_active
            && why == ReplaceReason::Reset
            && (is_tied || declarations.temporary.are_on(id))
        {
            cx.upstreams.set_replacement(id, None);
            continue;
        }
        let is_free = why == ReplaceReason::Failure || !is_tied;
        if is_active && is_free && declarations.temporary.are_drained(id, since) {
            cx.upstreams.retire(id);
            consumers.leave(cx, id);
            declarations.temporary.release(cx, &declarations.log, id);
            declarations.log.mark_lost(&cx.upstreams[id].cluster, None);
        }
        let is_retiring = cx.upstreams[id].state == UpstreamState::Retiring;
        let is_finished =
            is_retiring && !consumers.use_upstream(id) && !cx.upstreams.is_waiting(id);
        // Deliveries without acknowledgements take as long as the client takes to read them. If the broker
        // is dead, heartbeats will show it.
        let is_delivering = consumers.await_unacknowledged_deliveries(|by| by == id);
        let is_late = cx.has_passed(since, limit(why))
            && (why == ReplaceReason::Failure || is_retiring && !is_delivering);
        if is_finished || is_late || !cx.upstreams[id].is_open() {
            cx.upstreams.close(id);
        }
    }
}
