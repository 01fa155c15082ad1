//! Keeps the other cluster's copies of protected queues in step with the originals.
//!
//! A message that may reach a protected queue is sent with an id. Once its cluster has confirmed it, its copy goes to
//! the same exchange in the copy vhost of the pair's other cluster, the **holder**. When a consumer is done with the
//! message, a settlement with its id goes there too, and a node removes the copy.
//!
//! Everything is published with the client's own login, so the holder checks the client's rights.
//!
//! - [`stream`] has the connection to one holder, and decides when no copy can be made.
//! - [`copies`] and [`settlements`] have what is to be sent on it.

mod confirm_channel;
mod copies;
mod settlements;
mod stream;

use std::collections::BTreeMap;

use amq_protocol::protocol::AMQPClass;
use amq_protocol::types::ShortString;
use stream::CopyStream;
use tandem_message::MessageId;

use super::context::Context;
use super::publisher::address;
use super::upstreams::ChannelId;
use super::{UpstreamId, UpstreamLoss};
use crate::{Content, CopyMode, FRAME_BYTES, Frame, Refusal, RouteTable};

/// The longest properties that fit in a frame, with a content header and what a broker adds.
const MAX_PROPERTIES: usize = FRAME_BYTES as usize - 101;

/// A delivered message whose copy can go once the client is done with it.
#[derive(Clone, Debug)]
pub(super) struct SettledMessage {
    cluster: String,
    queue: ShortString,
    id: MessageId,
}

/// The end of a message's wait for its copy.
#[derive(Debug)]
pub(super) struct CopyOutcome {
    /// The message's id in the outbox.
    pub(super) message: u64,
    /// The cluster that has the original.
    pub(super) cluster: String,
    pub(super) is_ack: bool,
}

/// Returns the mode of a message for `cluster`, or `None` if it cannot reach a protected queue there.
pub(super) fn mode_of(routes: &RouteTable, cluster: &str, frame: &Frame) -> Option<CopyMode> {
    let (protection, (exchange, key)) = (routes.protection_on(cluster)?, address(frame));
    protection.mode_of(exchange, key, &frame.content.as_ref()?.properties)
}

/// Removes a message's id, which is not for the client to see.
pub(super) fn remove_id(content: &mut Content) -> Option<MessageId> {
    let (id, properties) = MessageId::take_off(&content.properties)?;
    content.properties = properties.into();
    Some(id)
}

/// Removes the id of a message from `queue` on `cluster`. Returns what to settle, if that queue is protected.
pub(super) fn take_id(
    routes: &RouteTable,
    cluster: &str,
    queue: &ShortString,
    content: &mut Content,
) -> Option<SettledMessage> {
    let id = remove_id(content)?;
    routes.protection_on(cluster)?.queues.get(queue.as_str())?;
    Some(SettledMessage { cluster: cluster.to_owned(), queue: queue.clone(), id })
}

#[derive(Debug, Default)]
pub(super) struct Copier {
    /// By the cluster that has the originals.
    streams: BTreeMap<String, CopyStream>,
    /// Whether the session is ending, so that nothing is kept back to fill a batch.
    pub(super) is_ending: bool,
}

impl Copier {
    fn stream(&mut self, cluster: &str) -> &mut CopyStream {
        if !self.streams.contains_key(cluster) {
            self.streams.insert(cluster.to_owned(), CopyStream::new(cluster));
        }
        self.streams.get_mut(cluster).expect("it is there now")
    }

    /// Whether nothing is left that could be sent soon.
    pub(super) fn is_idle(&self) -> bool {
        self.streams.values().all(CopyStream::is_idle)
    }

    /// Returns how many copies are unconfirmed, and their bytes.
    pub(super) fn size(&self) -> (usize, usize) {
        let sizes = self.streams.values().map(|it| it.copies.size());
        sizes.fold((0, 0), |sum, size| (sum.0 + size.0, sum.1 + size.1))
    }

    /// Returns the outbox ids of the messages that wait for their copies.
    pub(super) fn awaited(&self) -> impl Iterator<Item = u64> {
        self.streams.values().flat_map(|it| it.copies.awaited())
    }

    /// Returns why a message for a strict queue is still without its copy, if one has failed to get it.
    pub(super) fn stuck_on(&self) -> Option<&String> {
        self.streams.values().find_map(|it| it.copies.stuck_on())
    }

    /// Returns why `frame` must not be sent to `cluster` yet: it is for a strict queue, and would get no copy.
    pub(super) fn obstacle(
        &mut self,
        cx: &Context,
        cluster: &str,
        frame: &Frame,
    ) -> Option<String> {
        mode_of(&cx.routes, cluster, frame).filter(|mode| *mode == CopyMode::Strict)?;
        self.stream(cluster).obstacle(cx)
    }

    /// Gives a message a new id, unless its properties have no room for one.
    pub(super) fn put_id_on(
        &mut self,
        cx: &mut Context,
        upstream: UpstreamId,
        frame: &mut Frame,
    ) -> Option<MessageId> {
        let id = MessageId::new(cx.config.seed, cx.next_serial());
        let (stream, content) =
            (self.stream(&cx.upstreams[upstream].cluster), frame.content.as_mut()?);
        let Some(marked) = id.put_on(&content.properties).filter(|it| it.len() <= MAX_PROPERTIES)
        else {
            stream.copies.note_failure("a message's headers fill a whole frame", 1);
            return None;
        };
        // The connection to the holder is opened while the original is on its way.
        (content.properties, stream.is_wanted) = (marked.into(), true);
        Some(id)
    }

    /// Starts the copy of a message that `cluster` has confirmed. Returns whether its confirm must wait for a
    /// [`CopyOutcome`].
    pub(super) fn add_copy(
        &mut self,
        cx: &Context,
        cluster: &str,
        ids: (u64, MessageId),
        frame: &Frame,
    ) -> bool {
        let Some(mode) = mode_of(&cx.routes, cluster, frame) else { return false };
        let is_awaited = mode != CopyMode::Async;
        self.stream(cluster).copies.add(cx, ids, frame.clone(), is_awaited);
        is_awaited
    }

    /// Reports that the client has purged or deleted `queue`, which it began to do at `began`.
    pub(super) fn handle_purged(&mut self, cx: &Context, queue: &ShortString, began: u64) {
        for cluster in &cx.routes.clusters {
            let protection = cx.routes.protection.get(&cluster.pair);
            if protection.is_some_and(|it| it.queues.contains_key(queue.as_str())) {
                self.stream(&cluster.name).settlements.add_purge(queue, began);
            }
        }
    }

    /// Does the work that is due. `first_unconfirmed` gives the first message of each client channel that its own
    /// cluster has not confirmed.
    pub(super) fn advance(
        &mut self,
        cx: &mut Context,
        first_unconfirmed: impl Fn() -> BTreeMap<u16, u64>,
    ) -> Vec<CopyOutcome> {
        for SettledMessage { cluster, queue, id } in std::mem::take(&mut cx.out.settled) {
            self.stream(&cluster).settlements.add(cx.now, &queue, id, false);
            let other = cx.routes.cluster(&cluster).and_then(|it| cx.routes.other(it));
            if let Some(other) = other.filter(|_| id.is_recovered()) {
                self.stream(&other.name).settlements.add(cx.now, &queue, id, true);
            }
        }
        let mut outcomes = Vec::new();
        self.streams.retain(|_, stream| {
            let is_kept = stream.advance(cx, self.is_ending, &first_unconfirmed);
            outcomes.append(&mut stream.copies.outcomes);
            is_kept
        });
        outcomes
    }

    pub(super) fn handle_confirm(&mut self, cx: &Context, id: ChannelId, method: &AMQPClass) {
        self.streams.values_mut().for_each(|it| it.handle_confirm(cx, id, method));
    }

    pub(super) fn handle_channel_closed(
        &mut self,
        cx: &Context,
        id: ChannelId,
        refusal: Option<Refusal>,
    ) {
        for stream in self.streams.values_mut() {
            stream.copies.handle_channel_closed(cx, id, refusal.as_ref());
            stream.settlements.handle_channel_closed(cx.now, id, refusal.as_ref());
        }
    }

    /// Notes why an upstream has ended. [`Self::handle_upstream_closed`] follows.
    pub(super) fn note_loss(&mut self, upstream: UpstreamId, loss: &UpstreamLoss) {
        self.streams.values_mut().for_each(|it| it.note_loss(upstream, loss));
    }

    pub(super) fn handle_upstream_closed(&mut self, cx: &Context, upstream: UpstreamId) {
        self.streams.values_mut().for_each(|it| it.handle_upstream_closed(cx, upstream));
    }
}
