//! Consuming from streams.
//!
//! Each cluster has its own stream of a given name, with its own offsets. A consumer remembers the last
//! offset that it has seen on each, so that a new subscription resumes there.

use amq_protocol::protocol::{AMQPClass, basic};
use amq_protocol::types::AMQPValue;
use tandem_message::properties::Properties;

use super::balance::ReadTarget;
use super::consumer::{Consumer, ConsumerPhase};
use super::priority::integer;
use crate::session::context::Context;
use crate::session::{QueueInfo, QueueType, UpstreamId};
use crate::{Content, Refusal};

const OFFSET: &str = "x-stream-offset";

fn first() -> AMQPValue {
    AMQPValue::LongString("first".into())
}

impl Consumer {
    pub(super) fn is_stream(&self) -> bool {
        match self.queue_type() {
            QueueType::Unknown => self.consume.arguments.contains_key(OFFSET),
            known => known == QueueType::Stream,
        }
    }

    /// Whether the client's `x-stream-offset` is that keyword. The default is "next".
    fn starts_at(&self, word: &str) -> bool {
        match self.consume.arguments.inner().get(OFFSET) {
            Some(given) => {
                given.as_long_string().is_some_and(|it| it.as_bytes() == word.as_bytes())
            }
            None => word == "next",
        }
    }

    pub(super) fn note_stream_offset(&mut self, cluster: &str, content: &Content) {
        let is_first = !std::mem::replace(&mut self.has_had_delivery, true);
        if (self.is_stream() || is_first && self.info.is_none())
            && let Some(offset) =
                Properties::read(&content.properties).and_then(|it| it.stream_offset())
        {
            self.info = Some(QueueInfo { queue_type: QueueType::Stream, ..QueueInfo::default() });
            self.cluster_queue(cluster).stream_start =
                Some(AMQPValue::LongLongInt(offset.saturating_add(1)));
        }
    }

    /// Whether leaving the upstream would lose the consumer's position. Until the first delivery, only the
    /// subscription itself knows where "next" was.
    pub(super) fn is_tied_to(&self, upstream: UpstreamId) -> bool {
        let mut own = self.subscriptions.values().filter(|it| it.channel.upstream == upstream);
        self.is_stream()
            && self.starts_at("next")
            && own.any(|it| self.cluster_queues[&it.cluster].stream_start.is_none())
    }

    pub(super) fn resume_stream(
        &mut self,
        cx: &Context,
        cluster: &str,
        consume: &mut basic::Consume,
    ) {
        let start = match self.cluster_queue(cluster).stream_start.clone() {
            None if !matches!(self.phase, ConsumerPhase::Running) => None,
            // Resume by timestamp. That may repeat up to a second of messages from before the consumer
            // began, but skips none.
            None if self.starts_at("next") || self.starts_at("last") => {
                Some(AMQPValue::Timestamp((cx.config.started_at + self.began).as_secs()))
            }
            start => start,
        };
        start.into_iter().for_each(|start| _ = consume.arguments.insert(OFFSET.into(), start));
    }

    /// Decides which cluster a numeric offset refers to: the only one whose stream has messages. The others
    /// are read from the start. Returns false until the counts have arrived, and an error if several may
    /// have messages.
    pub(super) fn resolve_stream_offset(
        &mut self,
        cx: &mut Context,
        targets: &[ReadTarget],
    ) -> Result<bool, Refusal> {
        let number = self.consume.arguments.inner().get(OFFSET).and_then(integer);
        let Some(number) = number.filter(|it| *it > 0 && self.is_stream() && targets.len() > 1)
        else {
            return Ok(true);
        };
        let (mut may_have_messages, mut is_known) = (Vec::new(), true);
        for target in targets {
            let count = target.upstream.map(|upstream| self.count_since(cx, upstream, self.began));
            is_known &= !target.is_coming && count != Some(None);
            may_have_messages
                .extend(count.flatten().is_none_or(|it| it.ready > 0).then_some(&target.cluster));
        }
        let owner = match may_have_messages.as_slice() {
            _ if !is_known => return Ok(false),
            [owner] => Some(*owner),
            // A stream's count lags by some seconds, so assume the cluster that takes publishes.
            [] => cx.routes.publish.first().and_then(|order| order.clusters.first()),
            [one, other, ..] => {
                let text = format!(
                    "PRECONDITION_FAILED - offset {number} could belong to cluster {one} or {other}; resume '{}' by a timestamp",
                    self.consume.queue
                );
                let consume = basic::AMQPMethod::Consume(self.consume.clone());
                return Err(Refusal::new(406, text).caused_by(&AMQPClass::Basic(consume)));
            }
        };
        for target in targets.iter().filter(|target| Some(&target.cluster) != owner) {
            self.cluster_queue(&target.cluster).stream_start = Some(first());
        }
        Ok(true)
    }
}
