//! Confirmed messages of 1 KiB, from one publisher to one consumer.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use amq_protocol::protocol::basic::{self, AMQPMethod as Basic};
use amq_protocol::protocol::{AMQPClass, confirm, queue};
use amq_protocol::types::{AMQPValue, FieldTable};
use anyhow::bail;
use bytes::Bytes;
use tandem_edge::{Content, Frame};

use crate::bench::amqp::FrameSocket;
use crate::bench::row::millis;

const BODY: &[u8] = &[7; 1024];
/// The property flag of the delivery mode, and that mode.
const PERSISTENT: &[u8] = &[0x10, 0, 2];
const PREFETCH: u16 = 1_000;
const ACK_EVERY: u64 = 100;

#[derive(Clone, Copy)]
pub(super) struct Flow {
    pub(super) queue: &'static str,
    /// The queue's type. Messages to a quorum queue are persistent.
    pub(super) kind: &'static str,
    pub(super) in_flight: usize,
    pub(super) time: Duration,
}

impl Flow {
    /// Returns each message's time to its confirm in milliseconds, and the time until the last was consumed.
    pub(super) async fn run(self, address: String) -> anyhow::Result<(Vec<f64>, Duration)> {
        let (mut publisher, mut consumer) =
            (FrameSocket::connect(&address).await?, FrameSocket::connect(&address).await?);
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString(self.kind.into()));
        let declare = queue::Declare {
            queue: self.queue.into(),
            durable: true,
            arguments,
            ..Default::default()
        };
        let consume = basic::Consume { queue: self.queue.into(), ..Default::default() };
        for method in [
            AMQPClass::Queue(queue::AMQPMethod::Declare(declare)),
            AMQPClass::Basic(Basic::Qos(basic::Qos { prefetch_count: PREFETCH, global: false })),
            AMQPClass::Basic(Basic::Consume(consume)),
        ] {
            consumer.call(1, method).await?;
        }
        let began = Instant::now();
        let (times, ()) =
            tokio::try_join!(self.publish(&mut publisher, u64::MAX), Self::consume(&mut consumer))?;
        let time = began.elapsed();
        // Once the close is answered, the broker has taken the last acknowledgement.
        let close = amq_protocol::protocol::connection::AMQPMethod::Close(Default::default());
        consumer.call(0, AMQPClass::Connection(close)).await?;
        Ok((times, time))
    }

    /// Publishes `count` messages, and consumes none.
    pub(super) async fn fill(self, address: String, count: u32) -> anyhow::Result<()> {
        let mut socket = FrameSocket::connect(&address).await?;
        Self { time: Duration::MAX, ..self }.publish(&mut socket, count.into()).await.map(drop)
    }

    /// The last message is short, and tells the consumer how many there are.
    async fn publish(self, socket: &mut FrameSocket, most: u64) -> anyhow::Result<Vec<f64>> {
        socket.call(1, AMQPClass::Confirm(confirm::AMQPMethod::Select(Default::default()))).await?;
        let properties =
            Bytes::from_static(if self.kind == "quorum" { PERSISTENT } else { &[0, 0] });
        let publish = basic::Publish { routing_key: self.queue.into(), ..Default::default() };
        let message = |body: Bytes| Frame {
            content: Some(Content { properties: properties.clone(), body }),
            ..Frame::new(1, AMQPClass::Basic(Basic::Publish(publish.clone())))
        };
        let (began, usual, mut is_over) = (Instant::now(), message(BODY.into()), false);
        let (mut waiting, mut times) = (BTreeMap::new(), Vec::new());
        while !is_over || !waiting.is_empty() {
            while !is_over && waiting.len() < self.in_flight {
                let number = (times.len() + waiting.len() + 1) as u64;
                is_over = began.elapsed() > self.time || number == most;
                if is_over {
                    socket.put(&message(number.to_be_bytes().to_vec().into()))?
                } else {
                    socket.put(&usual)?
                }
                waiting.insert(number, Instant::now());
            }
            let AMQPClass::Basic(Basic::Ack(ack)) = socket.next().await?.method else {
                bail!("a message was not confirmed")
            };
            let first = if ack.multiple { 0 } else { ack.delivery_tag };
            times.extend(
                waiting
                    .extract_if(first..=ack.delivery_tag, |_, _| true)
                    .map(|(_, sent)| millis(sent.elapsed())),
            );
        }
        Ok(times)
    }

    /// The last message may overtake others that a federation link has carried through the other cluster.
    async fn consume(socket: &mut FrameSocket) -> anyhow::Result<()> {
        let mut last = u64::MAX;
        loop {
            let Frame {
                method: AMQPClass::Basic(Basic::Deliver(deliver)),
                content: Some(content),
                ..
            } = socket.next().await?
            else {
                bail!("the consumer got something other than a message")
            };
            last = content.body[..].try_into().map_or(last, u64::from_be_bytes);
            if deliver.delivery_tag == last || deliver.delivery_tag % ACK_EVERY == 0 {
                let ack = basic::Ack { delivery_tag: deliver.delivery_tag, multiple: true };
                socket.put(&Frame::new(1, AMQPClass::Basic(Basic::Ack(ack))))?;
            }
            if deliver.delivery_tag == last {
                return Ok(());
            }
        }
    }
}
