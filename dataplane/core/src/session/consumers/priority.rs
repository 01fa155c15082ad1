//! Sets the `x-priority` of a subscription, with two aims.
//!
//! A message should go to a consumer in its own site first. And an edge's consumer should not wake a queue
//! federation link, which would send messages on a detour through the other site. The order of the clients'
//! own priorities is kept.

use amq_protocol::protocol::basic;
use amq_protocol::types::AMQPValue;

use crate::session::UpstreamId;
use crate::session::context::Context;

/// Returns the value of an argument that a broker would accept as an integer.
pub(super) fn integer(value: &AMQPValue) -> Option<i64> {
    match *value {
        AMQPValue::ShortShortInt(given) => Some(given.into()),
        AMQPValue::ShortShortUInt(given) => Some(given.into()),
        AMQPValue::ShortInt(given) => Some(given.into()),
        AMQPValue::ShortUInt(given) => Some(given.into()),
        AMQPValue::LongInt(given) => Some(given.into()),
        AMQPValue::LongUInt(given) => Some(given.into()),
        AMQPValue::LongLongInt(given) => Some(given),
        _ => None,
    }
}

/// Rewrites the priority in `consume`. A consumer with a negative priority wakes no link, except on a
/// quorum queue of RabbitMQ 3, where it is the other way round.
pub(super) fn adjust(
    cx: &Context,
    upstream: UpstreamId,
    is_quorum: bool,
    consume: &mut basic::Consume,
) {
    // Leave a value that is not an integer for the broker to refuse.
    let Some(given) = consume.arguments.inner().get("x-priority").map_or(Some(0), integer) else {
        return;
    };
    let upstream = &cx.upstreams[upstream];
    let is_reversed = upstream.is_open() && !upstream.is_at_least((4, 0)) && is_quorum;
    let shift =
        i64::from(cx.routes.is_preferred(&upstream.cluster)) + if is_reversed { 1 } else { -2 };
    let priority = given.saturating_mul(2).saturating_add(shift);
    consume.arguments.insert("x-priority".into(), AMQPValue::LongLongInt(priority));
}
