//! The priority that a consumer has on each cluster. One in a message's own site comes first, and none
//! should wake a federation link, which would take messages round by the other site.

use std::collections::BTreeSet;

use amq_protocol::protocol::{basic, queue};
use amq_protocol::types::AMQPValue;

/// The quorum queues that are remembered.
const QUORUM_QUEUES: usize = 10_000;

/// Consumers below zero wake no link. RabbitMQ 3 has that the other way round for a quorum queue.
#[derive(Debug, Default)]
pub(super) struct Priorities {
    on_rabbitmq_3: BTreeSet<String>,
    /// Only a declaration tells a queue's type.
    quorum_queues: BTreeSet<String>,
}

impl Priorities {
    pub(super) fn note_version(&mut self, cluster: &str, version: &str) {
        self.on_rabbitmq_3.remove(cluster);
        self.on_rabbitmq_3.extend(version.starts_with("3.").then(|| cluster.to_owned()));
    }

    pub(super) fn note_declared(&mut self, declare: &queue::Declare) {
        let kind =
            declare.arguments.inner().get("x-queue-type").and_then(AMQPValue::as_long_string);
        if kind.is_some_and(|kind| kind.as_bytes() == b"quorum") {
            if self.quorum_queues.len() < QUORUM_QUEUES {
                self.quorum_queues.insert(declare.queue.to_string());
            }
        } else if !declare.passive {
            self.quorum_queues.remove(declare.queue.as_str());
        }
    }

    pub(super) fn adjust(&self, consume: &mut basic::Consume, cluster: &str, is_near: bool) {
        let given = match consume.arguments.inner().get("x-priority") {
            _ if consume.arguments.contains_key("x-stream-offset") => return,
            None => 0,
            Some(AMQPValue::ShortShortInt(given)) => i64::from(*given),
            Some(AMQPValue::ShortInt(given)) => i64::from(*given),
            Some(AMQPValue::LongInt(given)) => i64::from(*given),
            Some(AMQPValue::LongLongInt(given)) => *given,
            Some(_) => return,
        };
        let is_reversed = self.on_rabbitmq_3.contains(cluster)
            && self.quorum_queues.contains(consume.queue.as_str());
        let shift = i64::from(is_near) + if is_reversed { 1 } else { -2 };
        let priority = given.saturating_mul(2).saturating_add(shift);
        consume.arguments.insert("x-priority".into(), AMQPValue::LongLongInt(priority));
    }
}
