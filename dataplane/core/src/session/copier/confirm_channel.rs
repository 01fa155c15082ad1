//! An upstream channel with publisher confirms, which remembers what each unconfirmed message stands for.

use std::collections::BTreeMap;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic, confirm};
use amq_protocol::types::ShortString;

use crate::session::UpstreamId;
use crate::session::context::Context;
use crate::session::upstreams::{ChannelId, Purpose};
use crate::{Content, Frame};

#[derive(Debug)]
pub(super) struct ConfirmChannel<T> {
    /// Set while the channel is open.
    id: Option<ChannelId>,
    sent: u64,
    /// Each with when it was sent.
    unconfirmed: BTreeMap<u64, (Duration, T)>,
}

impl<T> Default for ConfirmChannel<T> {
    fn default() -> Self {
        Self { id: None, sent: 0, unconfirmed: BTreeMap::new() }
    }
}

impl<T> ConfirmChannel<T> {
    pub(super) fn is_waiting(&self) -> bool {
        !self.unconfirmed.is_empty()
    }

    /// Returns when the first unconfirmed message was sent.
    pub(super) fn waiting_since(&self) -> Option<Duration> {
        self.unconfirmed.values().next().map(|(sent, _)| *sent)
    }

    /// Opens the channel if need be, and returns whether it is open.
    pub(super) fn open(&mut self, cx: &mut Context, upstream: UpstreamId) -> bool {
        if self.id.is_none()
            && let Ok(id) = cx.upstreams.open_channel(upstream, Purpose::Copy)
        {
            let select = confirm::AMQPMethod::Select(confirm::Select { nowait: true });
            cx.upstreams.send(id, AMQPClass::Confirm(select));
            self.id = Some(id);
        }
        self.id.is_some()
    }

    pub(super) fn publish(
        &mut self,
        cx: &mut Context,
        (exchange, key): (&str, &str),
        content: Content,
        item: T,
    ) {
        let [exchange, routing_key] = [exchange, key].map(ShortString::truncated);
        let publish = basic::Publish { exchange, routing_key, ..Default::default() };
        let method = AMQPClass::Basic(basic::AMQPMethod::Publish(publish));
        let id = self.id.expect("the channel has been opened");
        cx.upstreams.send_frame(id, Frame { channel: 0, method, content: Some(content) });
        self.sent += 1;
        self.unconfirmed.insert(self.sent, (cx.now, item));
    }

    /// If `method` is a confirm on this channel, returns what it answers for, and whether it is an ack.
    pub(super) fn take_confirmed(
        &mut self,
        id: ChannelId,
        method: &AMQPClass,
    ) -> Option<(Vec<T>, bool)> {
        let (tag, multiple, is_ack) = match method {
            _ if self.id != Some(id) => return None,
            AMQPClass::Basic(basic::AMQPMethod::Ack(it)) => (it.delivery_tag, it.multiple, true),
            AMQPClass::Basic(basic::AMQPMethod::Nack(it)) => (it.delivery_tag, it.multiple, false),
            _ => return None,
        };
        let answered =
            self.unconfirmed.extract_if(if multiple { 0 } else { tag }..=tag, |_, _| true);
        Some((answered.map(|(_, (_, item))| item).collect(), is_ack))
    }

    /// If this is the channel that has closed, returns what it had not confirmed.
    pub(super) fn take_closed(&mut self, id: ChannelId) -> Vec<T> {
        match self.id == Some(id) {
            true => std::mem::take(self).unconfirmed.into_values().map(|(_, item)| item).collect(),
            false => Vec::new(),
        }
    }
}
