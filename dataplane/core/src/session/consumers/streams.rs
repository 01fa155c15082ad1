//! Each cluster has its own stream of a name, with its own offsets. A consumer keeps its place in each.

use amq_protocol::protocol::{AMQPClass, basic};
use amq_protocol::types::AMQPValue;

use super::balance::Reach;
use super::consumer::{Consumer, Phase};
use super::priority::integer;
use crate::properties::Properties;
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

    /// Whether the client begins with that word. With none, it begins with "next".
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
            self.replica(cluster).stream_start =
                Some(AMQPValue::LongLongInt(offset.saturating_add(1)));
        }
    }

    /// Until its first delivery, only the subscription itself knows where "next" was.
    pub(super) fn is_tied_to(&self, upstream: UpstreamId) -> bool {
        let mut own = self.subscriptions.values().filter(|it| it.channel.upstream == upstream);
        self.is_stream()
            && self.starts_at("next")
            && own.any(|it| self.replicas[&it.cluster].stream_start.is_none())
    }

    pub(super) fn resume_stream(
        &mut self,
        cx: &Context,
        cluster: &str,
        consume: &mut basic::Consume,
    ) {
        let start = match self.replica(cluster).stream_start.clone() {
            None if !matches!(self.phase, Phase::Running) => None,
            // It may repeat what came within a second before the consumer began, but skips nothing.
            None if self.starts_at("next") || self.starts_at("last") => {
                Some(AMQPValue::Timestamp((cx.config.started_at + self.began).as_secs()))
            }
            start => start,
        };
        start.into_iter().for_each(|start| _ = consume.arguments.insert(OFFSET.into(), start));
    }

    /// An offset's number belongs to the one cluster whose stream has messages. The others are read
    /// from their start. Gives false until that is known.
    pub(super) fn place_in_stream(
        &mut self,
        cx: &mut Context,
        reaches: &[Reach],
    ) -> Result<bool, Refusal> {
        let number = self.consume.arguments.inner().get(OFFSET).and_then(integer);
        let Some(number) = number.filter(|it| *it > 0 && self.is_stream() && reaches.len() > 1)
        else {
            return Ok(true);
        };
        let (mut may_have_messages, mut is_known) = (Vec::new(), true);
        for reach in reaches {
            let count = reach.upstream.map(|upstream| self.count_since(cx, upstream, self.began));
            is_known &= !reach.is_coming && count != Some(None);
            may_have_messages
                .extend(count.flatten().is_none_or(|it| it.ready > 0).then_some(&reach.cluster));
        }
        let owner = match may_have_messages.as_slice() {
            _ if !is_known => return Ok(false),
            [owner] => Some(*owner),
            // A stream's count is some seconds old.
            [] => cx.routes.publish.first().and_then(|order| order.clusters.first()),
            [one, other, ..] => {
                let text = format!(
                    "PRECONDITION_FAILED - offset {number} could belong to cluster {one} or {other}; resume '{}' by a timestamp",
                    self.consume.queue
                );
                let consume = basic::AMQPMethod::Consume(self.consume.clone());
                return Err(Refusal::new(406, text).of(&AMQPClass::Basic(consume)));
            }
        };
        for reach in reaches.iter().filter(|reach| Some(&reach.cluster) != owner) {
            self.replica(&reach.cluster).stream_start = Some(first());
        }
        Ok(true)
    }
}
