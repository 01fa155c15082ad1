//! The priority that a consumer has on each cluster. One in a message's own site comes first, and none
//! should wake a federation link, which would take messages round by the other site.

use amq_protocol::protocol::basic;
use amq_protocol::types::AMQPValue;

use crate::session::UpstreamId;
use crate::session::context::Context;

/// An argument that a broker takes as a whole number.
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

/// Consumers below zero wake no link. RabbitMQ 3 has that the other way round for a quorum queue.
pub(super) fn adjust(
    cx: &Context,
    upstream: UpstreamId,
    is_quorum: bool,
    consume: &mut basic::Consume,
) {
    // The broker refuses any other value.
    let Some(given) = consume.arguments.inner().get("x-priority").map_or(Some(0), integer) else {
        return;
    };
    let upstream = &cx.upstreams[upstream];
    let is_reversed = upstream.is_open() && !upstream.is_at_least((4, 0)) && is_quorum;
    let shift = i64::from(cx.routes.is_near(&upstream.cluster)) + if is_reversed { 1 } else { -2 };
    let priority = given.saturating_mul(2).saturating_add(shift);
    consume.arguments.insert("x-priority".into(), AMQPValue::LongLongInt(priority));
}
