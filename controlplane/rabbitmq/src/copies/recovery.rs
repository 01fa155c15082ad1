//! Puts copies in the real queue of the cluster that holds them.
//!
//! A batch is published, its ids are then stored as recovered, and only then are its copies acknowledged. A node that
//! stops in between repeats one batch at most.

use std::collections::{BTreeSet, VecDeque};

use amq_protocol::types::ShortString;
use tandem_core::copies::{Mark, Room};
use tandem_core::fleet::ProtectedQueue;
use tandem_core::objects::{KEEPER_EXCHANGE, Part};
use tandem_message::properties::{ONLY_PERSISTENT, Properties};
use tandem_message::{IDS_PER_SETTLEMENT, MessageCopy, Settlement};
use tandem_names::copy_vhost;

use super::Keeper;
use crate::amqp::PUBLISH_CHANNEL;
use crate::mover::{declare_exchange_into, delete_exchange, exchange_into};
use crate::queue_client::QueueClient;

/// A broker accepts this reply address only from a channel that consumes the replies.
const DIRECT_REPLY_TO: &str = "amq.rabbitmq.reply-to";
/// What it becomes. Replies to it are dropped, as they are when the asker's broker has gone.
const LOST_REPLY_TO: &str = "amq.rabbitmq.reply-to.gone";

/// A recovery in progress. Pass it to [`Keeper::end_recovery`] before the keeper does anything else.
pub struct Recovery {
    /// The connections to the queue's own vhost, and to the copy vhost.
    real: QueueClient,
    copies: QueueClient,
    /// The parts that are still to be read.
    parts: VecDeque<Part>,
    end: Mark,
    exchanges: BTreeSet<ShortString>,
    room: Room,
}

/// What one step of a recovery has done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecoveryStep {
    /// It has recovered this many messages.
    Recovered(u64),
    /// The real queue is at its length limit.
    NoRoom,
    /// No copies are left.
    Done,
}

impl Recovery {
    fn publish(&mut self, queue: &ShortString, copy: &MessageCopy<'_>) -> Option<()> {
        let mut properties = copy.id.next().put_on(copy.properties)?;
        if let Some(own) =
            Properties::read(&properties).filter(|it| it.reply_to() == Some(DIRECT_REPLY_TO))
        {
            properties = own.with_reply_to(LOST_REPLY_TO)?;
        }
        let into =
            |exchange| exchange_into(queue.as_str(), (exchange, copy.routing_key), copy.properties);
        // A message whose exchange has a very long name is better recovered without that name.
        let exchange = into(copy.exchange).or_else(|| into(""))?;
        if !exchange.is_empty() && self.exchanges.insert(exchange.clone()) {
            declare_exchange_into(queue, &exchange)
                .iter()
                .for_each(|it| self.real.send(PUBLISH_CHANNEL, it));
        }
        self.real.publish((exchange.as_str(), copy.routing_key), &properties, copy.body);
        Some(())
    }
}

impl Keeper {
    /// Waits until the settlements that the broker has now have been read.
    pub(super) async fn read_settlements(&mut self) -> Result<(), String> {
        let mut before = None;
        while self.catch_up(Part::Settlements).await? > 0
            && before.replace(self.delivered(Part::Settlements)) != before
        {}
        Ok(())
    }

    /// Starts to recover the copies up to `end`, or all that there are now.
    pub async fn begin_recovery(&mut self, end: Option<Mark>) -> Result<Recovery, String> {
        self.read_settlements().await?;
        let (last, older) = (self.mark().await?, self.older_parts().await?);
        let (vhost, copies) = (&self.queue.vhost, copy_vhost(&self.queue.vhost));
        let (real, copies) = tokio::try_join!(
            QueueClient::connect(&self.accesses, vhost),
            QueueClient::connect(&self.accesses, &copies)
        )?;
        let (parts, end) = (older.into_iter().chain([Part::New]).collect(), end.unwrap_or(last));
        Ok(Recovery { real, copies, parts, end, exchanges: BTreeSet::new(), room: Room::default() })
    }

    /// Recovers the next batch, or as much of it as the real queue has room for.
    pub async fn recover(
        &mut self,
        recovery: &mut Recovery,
        limits: &ProtectedQueue,
    ) -> Result<RecoveryStep, String> {
        while !self.fill_batch(recovery.end).await? {
            let Some(part) = recovery.parts.pop_front() else { return Ok(RecoveryStep::Done) };
            self.begin_reading(part);
        }
        let (queue, limits) = (
            ShortString::truncated(&self.queue.name),
            (limits.max_length, limits.max_length_bytes),
        );
        if limits != (None, None) {
            recovery
                .room
                .note_ready(recovery.real.count(queue.as_str()).await?.message_count.into());
        }
        let (mut ids, mut seen, end) = (Vec::new(), BTreeSet::new(), recovery.end);
        for live in self.batch().take_while(|it| it.place <= end).take(IDS_PER_SETTLEMENT) {
            let copy = MessageCopy::decode(&live.bytes).ok_or("a copy cannot be read")?;
            // A copy that was sent twice is spent with its twin.
            if !seen.insert(copy.id) || !recovery.room.take(limits, copy.body.len() as u64) {
                break;
            }
            recovery.publish(&queue, &copy).ok_or("a copy cannot be published")?;
            ids.push(copy.id);
        }
        let confirms = recovery.real.confirms().await?;
        let stored = Vec::from_iter(
            ids.iter().zip(&confirms).filter(|(_, is_stored)| **is_stored).map(|(id, _)| *id),
        );
        if stored.is_empty() {
            return Ok(RecoveryStep::NoRoom);
        }
        let (count, key) = (stored.len() as u64, self.names.routing_key(Part::Settlements, 0));
        recovery.copies.publish(
            (KEEPER_EXCHANGE, &key),
            ONLY_PERSISTENT,
            &Settlement::Recovered(stored).encode(),
        );
        recovery.copies.confirms().await?;
        // Those that the queue refused stay in the batch.
        let taken = self.batch().zip(confirms).filter(|(_, is_stored)| *is_stored);
        Vec::from_iter(taken.map(|(copy, _)| copy.at))
            .into_iter()
            .for_each(|at| self.tracker.handle_recovered(at));
        self.prune_batch();
        Ok(RecoveryStep::Recovered(count))
    }

    /// Ends a recovery, whether or not it is done.
    pub async fn end_recovery(&mut self, mut recovery: Recovery) -> Result<(), String> {
        self.reading = None;
        recovery
            .exchanges
            .iter()
            .for_each(|it| recovery.real.send(PUBLISH_CHANNEL, &delete_exchange(it)));
        tokio::try_join!(recovery.real.close(), recovery.copies.close()).map(drop)
    }
}
