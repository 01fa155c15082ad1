//! A connection for whole messages, whose properties stay the bytes that they are.
//!
//! A task of its own reads and writes the socket, so heartbeats go on while the caller waits for another broker. It
//! reads only a little ahead of the caller, which keeps a consumer's window of large messages out of memory.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::time::Duration;

use amq_protocol::frame::{AMQPFrame, FRAME_HEADER_SIZE, FRAME_OVERHEAD, WriteContext};
use amq_protocol::protocol::{AMQPClass, basic, connection, gen_class, queue};
use amq_protocol::types::ShortString;
use bytes::{Buf, BufMut, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::BrokerAccess;
use crate::amqp::{PUBLISH_CHANNEL, decode, take_frame};

/// How long a reply or a batch's confirms may take.
pub(crate) const ANSWER_LIMIT: Duration = Duration::from_secs(30);
/// The broker sends a heartbeat every second.
const SILENCE_LIMIT: Duration = Duration::from_secs(10);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const READ_AHEAD: usize = 4;
/// The first byte of each kind of frame, and the last byte of any.
const METHOD: u8 = 1;
const HEADER: u8 = 2;
const BODY: u8 = 3;
const HEARTBEAT: u8 = 8;
const END: u8 = 0xCE;

pub(crate) struct Delivery {
    pub(crate) deliver: basic::Deliver,
    pub(crate) properties: Vec<u8>,
    pub(crate) body: Vec<u8>,
}

/// What a broker has sent on some channel.
pub(crate) enum Incoming {
    Method(AMQPClass),
    Delivery(Box<Delivery>),
}

type Batch = Vec<(u16, Incoming)>;

/// Dropping it resets the socket, and the broker requeues what was not acknowledged.
pub(crate) struct QueueClient {
    writes: mpsc::UnboundedSender<Vec<u8>>,
    reads: mpsc::Receiver<Result<Batch, String>>,
    unread: VecDeque<(u16, Incoming)>,
    unwritten: Vec<u8>,
    frame_bytes: usize,
    /// How many messages have been published, and how many of them have been answered for.
    published: u64,
    answered: u64,
    _task: AbortOnDropHandle<()>,
}

fn put_frame(out: &mut Vec<u8>, kind: u8, channel: u16, parts: &[&[u8]]) {
    out.put_u8(kind);
    out.put_u16(channel);
    out.put_u32(parts.iter().map(|part| part.len() as u32).sum());
    parts.iter().for_each(|part| out.put_slice(part));
    out.put_u8(END);
}

/// Returns the passive declare that counts a queue's ready messages and consumers.
pub(crate) fn count(name: &str) -> AMQPClass {
    let declare =
        queue::Declare { queue: ShortString::truncated(name), passive: true, ..Default::default() };
    AMQPClass::Queue(queue::AMQPMethod::Declare(declare))
}

/// Returns the methods that start a consumer with a tag of the broker's choice.
pub(crate) fn consume(name: &str, prefetch_count: u16) -> [AMQPClass; 2] {
    let consume = basic::Consume { queue: ShortString::truncated(name), ..Default::default() };
    let qos = basic::Qos { prefetch_count, global: false };
    [basic::AMQPMethod::Qos(qos), basic::AMQPMethod::Consume(consume)].map(AMQPClass::Basic)
}

pub(crate) fn ack(delivery_tag: u64, multiple: bool) -> AMQPClass {
    AMQPClass::Basic(basic::AMQPMethod::Ack(basic::Ack { delivery_tag, multiple }))
}

impl QueueClient {
    /// Connects to `vhost` on the first broker that answers.
    pub(crate) async fn connect(accesses: &[BrokerAccess], vhost: &str) -> Result<Self, String> {
        let connection = crate::mover::connect(accesses, vhost).await?;
        let (frame_bytes, (stream, unread)) =
            (connection.frame_bytes as usize, connection.into_parts());
        let ((writes, written), (read, reads)) =
            (mpsc::unbounded_channel(), mpsc::channel(READ_AHEAD));
        let task = tokio::spawn(async move {
            let (reader, writer) = tokio::io::split(stream);
            // A write fails when the broker disconnects. Keep reading, to learn the reason that it sent first.
            let write = async {
                let _ = write_all(writer, written).await;
                std::future::pending().await
            };
            let Err(error) = tokio::select! {
                ended = read_all(reader, unread, &read) => ended,
                never = write => never,
            };
            let _ = read.send(Err(error)).await;
        });
        let (unread, unwritten, _task) =
            (VecDeque::new(), Vec::new(), AbortOnDropHandle::new(task));
        Ok(Self { writes, reads, unread, unwritten, frame_bytes, published: 0, answered: 0, _task })
    }

    /// Queues a method. It is sent by the next [`Self::flush`], or when [`Self::next`] has to wait.
    pub(crate) fn send(&mut self, channel: u16, method: &AMQPClass) {
        let encoded =
            gen_class(method)(WriteContext::from(Vec::new())).expect("a Vec takes any method");
        put_frame(&mut self.unwritten, METHOD, channel, &[&encoded.write]);
    }

    pub(crate) fn flush(&mut self) {
        if !self.unwritten.is_empty() {
            // If the task has ended, the next read says why.
            let _ = self.writes.send(std::mem::take(&mut self.unwritten));
        }
    }

    /// Whether [`Self::next`] would return at once.
    pub(crate) fn has_unread(&self) -> bool {
        !self.unread.is_empty() || !self.reads.is_empty()
    }

    /// Returns what the broker sends next, with its channel. Safe to cancel.
    pub(crate) async fn next(&mut self) -> Result<(u16, Incoming), String> {
        loop {
            if let Some(next) = self.unread.pop_front() {
                return Ok(next);
            }
            self.flush();
            self.unread = self.reads.recv().await.ok_or("the connection has ended")??.into();
        }
    }

    async fn next_method(&mut self) -> Result<AMQPClass, String> {
        loop {
            let next =
                timeout(ANSWER_LIMIT, self.next()).await.map_err(|_| "a broker does not answer")?;
            if let (_, Incoming::Method(method)) = next? {
                return Ok(method);
            }
        }
    }

    /// Counts a queue's ready messages and consumers. It must not be called while messages are on their way.
    pub(crate) async fn count(&mut self, name: &str) -> Result<queue::DeclareOk, String> {
        self.send(PUBLISH_CHANNEL, &count(name));
        loop {
            if let AMQPClass::Queue(queue::AMQPMethod::DeclareOk(counts)) =
                self.next_method().await?
            {
                return Ok(counts);
            }
        }
    }

    /// Queues a message, which must reach a queue.
    pub(crate) fn publish(
        &mut self,
        (exchange, key): (&str, &str),
        properties: &[u8],
        body: &[u8],
    ) {
        let [exchange, routing_key] = [exchange, key].map(ShortString::truncated);
        let publish = basic::Publish { exchange, routing_key, mandatory: true, immediate: false };
        self.send(PUBLISH_CHANNEL, &AMQPClass::Basic(basic::AMQPMethod::Publish(publish)));
        let (class, size) = (basic::CLASS_ID.to_be_bytes(), (body.len() as u64).to_be_bytes());
        put_frame(
            &mut self.unwritten,
            HEADER,
            PUBLISH_CHANNEL,
            &[&class, &[0, 0], &size, properties],
        );
        for part in body.chunks(self.frame_bytes.saturating_sub(FRAME_OVERHEAD).max(1)) {
            put_frame(&mut self.unwritten, BODY, PUBLISH_CHANNEL, &[part]);
        }
        self.published += 1;
    }

    /// Waits for the confirms of the messages since the last call. Returns, for each, whether its queue took it.
    pub(crate) async fn confirms(&mut self) -> Result<Vec<bool>, String> {
        use basic::AMQPMethod::{Ack, Nack, Return};

        let mut answers: BTreeMap<u64, Option<bool>> =
            (self.answered + 1..=self.published).map(|it| (it, None)).collect();
        while answers.values().any(Option::is_none) {
            let (number, multiple, is_stored) = match self.next_method().await? {
                AMQPClass::Basic(Ack(it)) => (it.delivery_tag, it.multiple, true),
                AMQPClass::Basic(Nack(it)) => (it.delivery_tag, it.multiple, false),
                AMQPClass::Basic(Return(_)) => return Err("a queue is missing".to_owned()),
                AMQPClass::Connection(connection::AMQPMethod::Blocked(_)) => {
                    return Err("an alarm blocks the cluster".to_owned());
                }
                _ => continue,
            };
            for (_, answer) in answers.range_mut(if multiple { 0 } else { number }..=number) {
                answer.get_or_insert(is_stored);
            }
        }
        self.answered = self.published;
        Ok(answers.into_values().flatten().collect())
    }

    /// Closes the connection once the broker has read all that it was sent.
    pub(crate) async fn close(mut self) -> Result<(), String> {
        use connection::AMQPMethod::{Close, CloseOk};

        self.send(
            0,
            &AMQPClass::Connection(Close(connection::Close {
                reply_code: 200,
                ..Default::default()
            })),
        );
        while !matches!(self.next_method().await?, AMQPClass::Connection(CloseOk(_))) {}
        Ok(())
    }
}

async fn write_all(
    mut writer: impl AsyncWrite + Unpin,
    mut writes: mpsc::UnboundedReceiver<Vec<u8>>,
) -> std::io::Result<()> {
    loop {
        let bytes = timeout(HEARTBEAT_INTERVAL, writes.recv()).await;
        let Some(bytes) = bytes.unwrap_or_else(|_| Some(vec![HEARTBEAT, 0, 0, 0, 0, 0, 0, END]))
        else {
            return Ok(());
        };
        writer.write_all(&bytes).await?;
        writer.flush().await?;
    }
}

async fn read_all(
    mut reader: impl AsyncRead + Unpin,
    mut unread: BytesMut,
    batches: &mpsc::Sender<Result<Batch, String>>,
) -> Result<Infallible, String> {
    // The deliveries that have not all arrived, by channel, each with the size of its body.
    let mut partial = BTreeMap::<u16, (Box<Delivery>, u64)>::new();
    loop {
        let mut batch = Batch::new();
        while let Some(frame) = take_frame(&mut unread).map_err(|error| error.to_string())? {
            let (channel, payload) =
                ((&frame[1..]).get_u16(), &frame[FRAME_HEADER_SIZE..frame.len() - 1]);
            match (frame[0], partial.get_mut(&channel)) {
                (METHOD, _) => match decode(&frame).map_err(|error| error.to_string())? {
                    AMQPFrame::Method(_, AMQPClass::Basic(basic::AMQPMethod::Deliver(deliver))) => {
                        let delivery =
                            Delivery { deliver, properties: Vec::new(), body: Vec::new() };
                        partial.insert(channel, (delivery.into(), u64::MAX));
                    }
                    AMQPFrame::Method(_, AMQPClass::Basic(basic::AMQPMethod::Cancel(_))) => {
                        return Err("a queue has been deleted".to_owned());
                    }
                    AMQPFrame::Method(_, method) => batch.push((channel, Incoming::Method(method))),
                    _ => {}
                },
                // The class and the weight come first.
                (HEADER, Some((delivery, size))) if payload.len() >= 12 => {
                    (*size, delivery.properties) =
                        ((&payload[4..]).get_u64(), payload[12..].to_vec());
                }
                (BODY, Some((delivery, _))) => delivery.body.extend(payload),
                _ => {}
            }
            let whole = partial
                .extract_if(channel..=channel, |_, (it, size)| it.body.len() as u64 >= *size);
            batch.extend(
                whole.map(|(channel, (delivery, _))| (channel, Incoming::Delivery(delivery))),
            );
        }
        if !batch.is_empty() {
            batches.send(Ok(batch)).await.map_err(|_| "nobody reads the connection")?;
        }
        unread.reserve(if unread.is_empty() { 4 << 10 } else { 64 << 10 });
        let read = timeout(SILENCE_LIMIT, reader.read_buf(&mut unread)).await;
        if read
            .map_err(|_| "a broker has missed its heartbeats")?
            .map_err(|error| error.to_string())?
            == 0
        {
            return Err("a broker has closed the connection".to_owned());
        }
    }
}
