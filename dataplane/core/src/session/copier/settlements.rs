//! The settlements of one cluster's messages that the holder has not confirmed yet.
//!
//! A lost settlement leaves a copy behind, which a recovery would deliver again. It loses no message.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use amq_protocol::protocol::AMQPClass;
use amq_protocol::types::ShortString;
use tandem_message::properties::ONLY_PERSISTENT;
use tandem_message::{IDS_PER_SETTLEMENT, MessageId, Settlement};
use tandem_names::SETTLE_EXCHANGE;

use super::confirm_channel::ConfirmChannel;
use crate::session::UpstreamId;
use crate::session::context::Context;
use crate::session::upstreams::ChannelId;
use crate::{Content, Refusal};

/// How long an id waits for others to share its message.
const BATCH_WAIT: Duration = Duration::from_millis(100);
/// How many ids and purges are kept while the holder is out of reach. Further ones are dropped.
const MAX_UNSENT: usize = 100_000;
/// How often the holder may refuse a settlement, and the pause after each time.
const MAX_REFUSALS: u32 = 5;
const REFUSAL_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug)]
struct Batch {
    queue: ShortString,
    body: Vec<u8>,
    size: usize,
    refusals: u32,
}

#[derive(Debug, Default)]
pub(super) struct Settlements {
    /// The ids that are in no batch yet, by their queue and by whether they follow a recovery.
    collected: BTreeMap<(ShortString, bool), Vec<MessageId>>,
    collected_since: Duration,
    unsent: VecDeque<Batch>,
    channel: ConfirmChannel<Batch>,
    /// How many ids and purges are unconfirmed.
    size: usize,
    paused_until: Duration,
}

impl Settlements {
    pub(super) fn is_empty(&self) -> bool {
        self.size == 0
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.channel.is_waiting()
    }

    pub(super) fn add(
        &mut self,
        now: Duration,
        queue: &ShortString,
        id: MessageId,
        follows_recovery: bool,
    ) {
        if self.collected.is_empty() {
            self.collected_since = now;
        }
        if self.size < MAX_UNSENT {
            self.size += 1;
            self.collected.entry((queue.clone(), follows_recovery)).or_default().push(id);
        }
    }

    pub(super) fn add_purge(&mut self, queue: &ShortString, at: u64) {
        if self.size < MAX_UNSENT {
            self.size += 1;
            let (queue, body) = (queue.clone(), Settlement::Purged(at).encode());
            self.unsent.push_back(Batch { queue, body, size: 1, refusals: 0 });
        }
    }

    pub(super) fn send(&mut self, cx: &mut Context, upstream: UpstreamId, is_ending: bool) {
        if is_ending || cx.has_passed(self.collected_since, BATCH_WAIT) {
            for ((queue, follows_recovery), ids) in std::mem::take(&mut self.collected) {
                let kind = if follows_recovery {
                    Settlement::SettledAfterRecovery
                } else {
                    Settlement::Settled
                };
                self.unsent.extend(ids.chunks(IDS_PER_SETTLEMENT).map(|ids| {
                    let (queue, body) = (queue.clone(), kind(ids.to_vec()).encode());
                    Batch { queue, body, size: ids.len(), refusals: 0 }
                }));
            }
        }
        if !self.unsent.is_empty() && cx.now >= self.paused_until && self.channel.open(cx, upstream)
        {
            for batch in self.unsent.drain(..) {
                let content =
                    Content { properties: ONLY_PERSISTENT.into(), body: batch.body.clone().into() };
                self.channel.publish(
                    cx,
                    (SETTLE_EXCHANGE, batch.queue.clone().as_str()),
                    content,
                    batch,
                );
            }
        }
    }

    /// Returns whether `method` was a confirm of settlements. Those that are nacked had no room, and are dropped.
    pub(super) fn handle_confirm(&mut self, id: ChannelId, method: &AMQPClass) -> bool {
        let Some((batches, _)) = self.channel.take_confirmed(id, method) else { return false };
        self.size -= batches.iter().map(|it| it.size).sum::<usize>();
        true
    }

    pub(super) fn handle_channel_closed(
        &mut self,
        now: Duration,
        id: ChannelId,
        refusal: Option<&Refusal>,
    ) {
        let batches = self.channel.take_closed(id);
        let is_named =
            |it: &Batch| refusal.is_some_and(|by| by.text.contains(&format!("'{}'", it.queue)));
        let blames_all = refusal.is_some() && !batches.iter().any(is_named);
        for mut batch in batches {
            if blames_all || is_named(&batch) {
                (batch.refusals, self.paused_until) = (batch.refusals + 1, now + REFUSAL_PAUSE);
            }
            match batch.refusals < MAX_REFUSALS {
                true => self.unsent.push_back(batch),
                false => self.size -= batch.size,
            }
        }
    }
}
