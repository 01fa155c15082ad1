//! Takes the recovered messages out of the queue of a cluster that has come back. Those that still wait on the other
//! cluster become their copies.
//!
//! The queue is consumed from its head. The messages to keep are left unacknowledged, and go back to their places when
//! the connection closes.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use amq_protocol::protocol::{AMQPClass, queue};
use tandem_core::copies::Original;
use tandem_core::objects::{KEEPER_EXCHANGE, Part};
use tandem_message::properties::{ONLY_PERSISTENT, Properties, find, without_field};
use tandem_message::{MessageCopy, MessageId};
use tandem_names::{copy_vhost, exchange_before_move};
use tokio::time::{Instant, timeout};

use super::{BATCH_BYTES, IDLE, Keeper};
use crate::BrokerAccess;
use crate::amqp::PING_CHANNEL;
use crate::queue_client::{self, ANSWER_LIMIT, Delivery, Incoming, QueueClient};

const WINDOW: u16 = 1_000;
/// If the queue has messages and delivers none for this long, another consumer has them.
const PATIENCE: Duration = Duration::from_secs(5);

/// A return in progress.
pub struct Return {
    real: QueueClient,
    /// `None` once the cluster has failed to take copies. A queue that stayed closed would be worse than one without.
    copies: Option<QueueClient>,
    /// How many more messages to look at, at most. New ones may keep coming.
    left: u64,
    /// How many deliveries are kept, and how many its consumers may have.
    kept: u64,
    credit: u64,
    removed: u64,
    taken: BTreeSet<MessageId>,
}

impl Return {
    /// Whether every recovered message that still waits has got its copy.
    pub fn has_made_copies(&self) -> bool {
        self.copies.is_some()
    }

    fn add_consumer(&mut self, queue: &str) {
        queue_client::consume(queue, WINDOW).iter().for_each(|it| self.real.send(PING_CHANNEL, it));
        self.credit += u64::from(WINDOW);
    }

    /// Returns the next deliveries, or none at the end of the queue.
    async fn next_batch(&mut self, queue: &str) -> Result<Vec<Delivery>, String> {
        let (mut batch, mut bytes, mut zeros, began) = (Vec::new(), 0, 0, Instant::now());
        let mut is_asked = false;
        while bytes < BATCH_BYTES && (batch.len() as u64) < self.left.min(WINDOW.into()) {
            if batch.is_empty() && self.kept >= self.credit {
                self.add_consumer(queue);
            }
            match timeout(IDLE, self.real.next()).await.ok().transpose()? {
                Some((_, Incoming::Delivery(delivery))) => {
                    bytes += delivery.body.len();
                    batch.push(*delivery);
                }
                // A quorum queue that is slow answers zeros, and deliveries may follow the first answer.
                Some((_, Incoming::Method(AMQPClass::Queue(queue::AMQPMethod::DeclareOk(it)))))
                    if is_asked =>
                {
                    zeros += u32::from(it.consumer_count > 0 && it.message_count == 0);
                    is_asked = false;
                    if zeros > 2 || it.consumer_count > 1 && began.elapsed() > PATIENCE {
                        break;
                    }
                }
                Some(_) => {}
                None if !batch.is_empty() => break,
                None if began.elapsed() > ANSWER_LIMIT => {
                    return Err("the queue does not deliver".to_owned());
                }
                None if !std::mem::replace(&mut is_asked, true) => {
                    self.real.send(PING_CHANNEL, &queue_client::count(queue))
                }
                None => {}
            }
        }
        self.left -= batch.len() as u64;
        Ok(batch)
    }

    fn make_copy(
        &mut self,
        key: &str,
        (id, properties): (MessageId, &[u8]),
        delivery: &Delivery,
    ) -> Option<()> {
        let (exchange, properties) =
            (delivery.deliver.exchange.as_str(), Properties::read(properties)?);
        // A quorum queue adds this header when it delivers.
        let headers = without_field(properties.headers, b"x-delivery-count");
        let copy = MessageCopy {
            id: id.next(),
            confirmed_at: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64,
            exchange: exchange_before_move(exchange).unwrap_or(exchange),
            routing_key: delivery.deliver.routing_key.as_str(),
            properties: &properties.with_headers(&headers)?,
            body: &delivery.body,
        };
        self.copies.as_mut()?.publish((KEEPER_EXCHANGE, key), ONLY_PERSISTENT, &copy.encode());
        Some(())
    }

    /// Puts back the messages that were kept.
    pub async fn end(self) -> Result<(), String> {
        if let Some(copies) = self.copies {
            copies.close().await?;
        }
        self.real.close().await
    }
}

impl Keeper {
    /// Starts on the queue of the cluster that `accesses` reach. Returns `None` if there can be nothing to take out.
    pub async fn begin_return(
        &mut self,
        accesses: &[BrokerAccess],
    ) -> Result<Option<Return>, String> {
        self.read_settlements().await?;
        if self.tracker.recovered() == 0 && self.tracker.held(Part::Settlements) == 0 {
            return Ok(None);
        }
        let (name, copies) = (&self.queue.name, copy_vhost(&self.queue.vhost));
        let (mut real, copies) = tokio::try_join!(
            QueueClient::connect(accesses, &self.queue.vhost),
            QueueClient::connect(accesses, &copies)
        )?;
        let ready = match real.count(name).await {
            Err(error) if error.starts_with("NOT_FOUND - no queue") => return Ok(None),
            counts => u64::from(counts?.message_count),
        };
        // Zero may only mean that the queue was slow.
        let left = if ready == 0 { self.tracker.recovered() } else { ready } + u64::from(WINDOW);
        Ok(Some(Return {
            real,
            copies: Some(copies),
            left,
            kept: 0,
            credit: 0,
            removed: 0,
            taken: BTreeSet::new(),
        }))
    }

    /// Looks at the next batch. Returns how many recovered messages it has taken out, or `None` at the end.
    pub async fn take_back(&mut self, returning: &mut Return) -> Result<Option<u64>, String> {
        let batch = returning.next_batch(&self.queue.name).await?;
        // Consumers on the other cluster go on settling the recovered messages.
        while self.client.has_unread() && self.step(Instant::now()).await? {}
        let (key, mut tags, mut removed) = (self.names.routing_key(Part::New, 0), Vec::new(), 0);
        for delivery in &batch {
            let Some((id, properties)) = MessageId::take_off(&delivery.properties) else {
                continue;
            };
            // A message keeps its id as a dead letter, and may come back to the queue that has settled it.
            let is_dead_letter = Properties::read(&properties)
                .is_some_and(|it| find(it.headers, b"x-death", b'A').is_some());
            let original = match self.tracker.original(id) {
                Original::DropSettled if is_dead_letter => Original::Keep,
                _ if is_dead_letter && returning.taken.contains(&id) => Original::Keep,
                original => original,
            };
            returning.taken.extend((original != Original::Keep).then_some(id));
            if original == Original::MakeCopy {
                returning.make_copy(&key, (id, &properties), delivery);
            }
            tags.extend((original != Original::Keep).then_some(delivery.deliver.delivery_tag));
            removed += u64::from(matches!(original, Original::MakeCopy | Original::DropRecovered));
        }
        if let Some(copies) = &mut returning.copies
            && !copies.confirms().await.is_ok_and(|all| !all.contains(&false))
        {
            returning.copies = None;
        }
        returning.kept += (batch.len() - tags.len()) as u64;
        let multiple = returning.kept == 0;
        for tag in &tags[if multiple { tags.len().saturating_sub(1) } else { 0 }..] {
            returning.real.send(PING_CHANNEL, &queue_client::ack(*tag, multiple));
        }
        returning.real.flush();
        let is_done =
            batch.is_empty() || tags.is_empty() && returning.removed >= self.tracker.recovered();
        returning.removed += removed;
        Ok((!is_done).then_some(removed))
    }
}
