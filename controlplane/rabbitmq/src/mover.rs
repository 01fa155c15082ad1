//! Moves messages from a queue on one cluster to the queue of the same name on another.
//!
//! A message is acknowledged on the source only once the target has confirmed it. Its properties are passed on as the
//! bytes that they are. It is published with its own routing key, to a fanout exchange that leads to that one queue. The
//! name of that exchange holds the name of the message's own, which edges turn back.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use amq_protocol::frame::{AMQPFrame, FRAME_OVERHEAD};
use amq_protocol::protocol::{AMQPClass, basic, exchange, queue};
use amq_protocol::types::ShortString;
use tandem_names::{MOVE_PREFIX, exchange_before_move};
use tokio::time::{Instant, timeout};

use crate::BrokerAccess;
use crate::amqp::{Connection, ConnectionError, PUBLISH_CHANNEL, decode};

/// How long a login, a frame or a batch's confirms may take.
const ANSWER_LIMIT: Duration = Duration::from_secs(30);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// The first byte of a frame of properties, and of one of a body.
const HEADER: u8 = 2;
const BODY: u8 = 3;
/// Where the size of the body stands in a frame of properties.
const BODY_SIZE: std::ops::Range<usize> = 11..19;

/// The connections of a move in one vhost. After an error they must be dropped, which requeues what was not moved.
pub struct Mover {
    source: Connection,
    target: Connection,
    /// The only `user_id` that the target accepts, unless it accepts any.
    only_user: Option<String>,
    /// The exchanges that have been declared on the target.
    exchanges: BTreeSet<ShortString>,
    /// How many messages have been published.
    published: u64,
    last_heartbeat: Instant,
}

fn frame(method: AMQPClass) -> AMQPFrame {
    AMQPFrame::Method(PUBLISH_CHANNEL, method)
}

fn failure(text: impl Into<String>) -> ConnectionError {
    ConnectionError::Misconfigured(text.into())
}

async fn in_time<T>(
    work: impl Future<Output = Result<T, ConnectionError>>,
) -> Result<T, ConnectionError> {
    timeout(ANSWER_LIMIT, work).await.map_err(|_| failure("a broker does not answer"))?
}

/// Connects to the first broker that answers.
pub(crate) async fn connect(accesses: &[BrokerAccess], vhost: &str) -> Result<Connection, String> {
    let mut error = "this node cannot unseal the cluster's password".to_owned();
    for access in accesses {
        match in_time(Connection::open(access, vhost, &access.tls().await?)).await {
            Ok(connection) => return Ok(connection),
            Err(next) => error = next.to_string(),
        }
    }
    Err(error)
}

/// Returns the exchange through which a message gets into `queue` alone, or an empty name if the default exchange will
/// do. `None` if the name would be too long.
pub(crate) fn exchange_into(
    queue: &str,
    (exchange, key): (&str, &str),
    properties: &[u8],
) -> Option<ShortString> {
    let first = exchange_before_move(exchange).unwrap_or(exchange);
    // The default exchange would also route a message to the queues in its CC and BCC headers.
    let may_have_cc = properties.windows(3).any(|bytes| bytes == b"\x02CC" || bytes == b"BCC");
    if first.is_empty() && key == queue && !may_have_cc {
        return Some(ShortString::default());
    }
    let id = BuildHasherDefault::<DefaultHasher>::default().hash_one(queue);
    ShortString::try_new(format!("{MOVE_PREFIX}{id:x}.{first}")).ok()
}

/// Returns the methods that make `exchange`, and bind `queue` to it.
pub(crate) fn declare_exchange_into(queue: &ShortString, exchange: &ShortString) -> [AMQPClass; 2] {
    let (queue, exchange, kind) = (queue.clone(), exchange.clone(), "fanout".into());
    let declare =
        exchange::Declare { exchange: exchange.clone(), kind, nowait: true, ..Default::default() };
    let bind = queue::Bind { queue, exchange, nowait: true, ..Default::default() };
    [
        AMQPClass::Exchange(exchange::AMQPMethod::Declare(declare)),
        AMQPClass::Queue(queue::AMQPMethod::Bind(bind)),
    ]
}

pub(crate) fn delete_exchange(name: &ShortString) -> AMQPClass {
    let delete = exchange::Delete { exchange: name.clone(), nowait: true, if_unused: false };
    AMQPClass::Exchange(exchange::AMQPMethod::Delete(delete))
}

impl Mover {
    /// Connects to `vhost` on one broker of each cluster. `may_impersonate` says whether Tandem's user on the target may
    /// publish under other users' names.
    pub async fn connect(
        (source, target): (&[BrokerAccess], &[BrokerAccess]),
        vhost: &str,
        may_impersonate: bool,
    ) -> Result<Self, String> {
        let only_user = target.first().filter(|_| !may_impersonate).map(|it| it.username.clone());
        let (source, target) = tokio::try_join!(connect(source, vhost), connect(target, vhost))?;
        let (exchanges, last_heartbeat) = (BTreeSet::new(), Instant::now());
        Ok(Self { source, target, only_user, exchanges, published: 0, last_heartbeat })
    }

    /// Returns how many messages are ready in `name` on the target.
    pub async fn ready_on_target(&mut self, name: &str) -> Result<u64, String> {
        let declare = queue::Declare {
            queue: ShortString::truncated(name),
            passive: true,
            ..Default::default()
        };
        let count = in_time(async {
            self.target
                .send(&[frame(AMQPClass::Queue(queue::AMQPMethod::Declare(declare)))])
                .await?;
            loop {
                if let Some(AMQPClass::Queue(queue::AMQPMethod::DeclareOk(found))) =
                    self.target.receive().await?
                {
                    return Ok(found.message_count.into());
                }
                self.keep_alive().await?;
            }
        });
        count.await.map_err(|error| error.to_string())
    }

    /// Moves up to `count` ready messages of `queue`, in their order. Returns how many it has moved, and the error if
    /// one has stopped it.
    pub async fn move_batch(&mut self, queue: &str, count: u64) -> (u64, Result<(), String>) {
        let (queue, mut tags) = (ShortString::truncated(queue), Vec::new());
        let forwarded = self.forward(&queue, count, &mut tags).await;
        let mut moved = 0;
        let settled = in_time(self.settle(&tags, &mut moved)).await;
        (moved, forwarded.and(settled).map_err(|error| error.to_string()))
    }

    /// Deletes the exchanges, and closes both connections.
    pub async fn close(mut self) {
        let deletions = Vec::from_iter(self.exchanges.iter().map(delete_exchange).map(frame));
        let _ = in_time(async {
            self.source.close().await?;
            self.target.send(&deletions).await?;
            self.target.close().await
        })
        .await;
    }

    async fn keep_alive(&mut self) -> Result<(), ConnectionError> {
        if self.last_heartbeat.elapsed() >= HEARTBEAT_INTERVAL {
            self.last_heartbeat = Instant::now();
            self.source.send(&[AMQPFrame::Heartbeat]).await?;
            self.target.send(&[AMQPFrame::Heartbeat]).await?;
        }
        Ok(())
    }

    /// Gets up to `count` messages, and publishes each frame by frame, so that none is held in memory. Adds the delivery
    /// tag of each whole one to `tags`.
    async fn forward(
        &mut self,
        queue: &ShortString,
        count: u64,
        tags: &mut Vec<u64>,
    ) -> Result<(), ConnectionError> {
        let get = basic::AMQPMethod::Get(basic::Get { queue: queue.clone(), no_ack: false });
        in_time(self.source.send(&vec![frame(AMQPClass::Basic(get)); count as usize])).await?;
        for _ in 0..count {
            let Some(got) = in_time(self.next_message()).await? else { continue };
            let properties = in_time(self.next_content(HEADER)).await?;
            let size = properties.get(BODY_SIZE).and_then(|it| it.try_into().ok());
            let mut left =
                u64::from_be_bytes(size.ok_or_else(|| failure("a message has no size"))?);
            let start = self.publish_frames(queue, &got, &properties)?;
            in_time(self.target.send(&start)).await?;
            in_time(self.target.send_encoded(&properties)).await?;
            while left > 0 {
                let part = in_time(self.next_content(BODY)).await?;
                let body = &part[FRAME_OVERHEAD - 1..part.len() - 1];
                let most = (self.target.frame_bytes as usize).saturating_sub(FRAME_OVERHEAD).max(1);
                let parts: Vec<_> = body
                    .chunks(most)
                    .map(|it| AMQPFrame::Body(PUBLISH_CHANNEL, it.into()))
                    .collect();
                in_time(self.target.send(&parts)).await?;
                left = left.saturating_sub(body.len() as u64);
            }
            self.published += 1;
            tags.push(got.delivery_tag);
        }
        Ok(())
    }

    /// Returns the source's answer to the next get, or `None` if the queue had nothing ready.
    async fn next_message(&mut self) -> Result<Option<basic::GetOk>, ConnectionError> {
        loop {
            self.keep_alive().await?;
            match self.source.receive().await? {
                Some(AMQPClass::Basic(basic::AMQPMethod::GetOk(got))) => return Ok(Some(got)),
                Some(AMQPClass::Basic(basic::AMQPMethod::GetEmpty(_))) => return Ok(None),
                _ => {}
            }
        }
    }

    async fn next_content(&mut self, kind: u8) -> Result<bytes::BytesMut, ConnectionError> {
        loop {
            self.keep_alive().await?;
            let next = self.source.receive_encoded().await?;
            if next.first() == Some(&kind) {
                return Ok(next);
            }
            decode(&next)?;
        }
    }

    /// Returns the frames that start the publish of a message with these encoded `properties`.
    fn publish_frames(
        &mut self,
        queue: &ShortString,
        got: &basic::GetOk,
        properties: &[u8],
    ) -> Result<Vec<AMQPFrame>, ConnectionError> {
        if let (Some(own), Ok(AMQPFrame::Header(_, header))) = (&self.only_user, decode(properties))
            && header.properties.user_id().as_ref().is_some_and(|it| it.as_str() != own)
        {
            return Err(failure(format!(
                "a message has a user_id; give the user {own:?} the tag impersonator"
            )));
        }
        let name = exchange_into(
            queue.as_str(),
            (got.exchange.as_str(), got.routing_key.as_str()),
            properties,
        );
        let name = name
            .ok_or_else(|| failure("the name of a message's exchange is longer than 226 bytes"))?;
        let mut frames = Vec::new();
        if !name.is_empty() && self.exchanges.insert(name.clone()) {
            frames.extend(declare_exchange_into(queue, &name).map(frame));
        }
        let routing_key = got.routing_key.clone();
        let publish =
            basic::Publish { exchange: name, routing_key, mandatory: true, immediate: false };
        frames.push(frame(AMQPClass::Basic(basic::AMQPMethod::Publish(publish))));
        Ok(frames)
    }

    /// Acknowledges each of the deliveries with these `tags` once the target has confirmed it, and counts it in `moved`.
    async fn settle(&mut self, tags: &[u64], moved: &mut u64) -> Result<(), ConnectionError> {
        use basic::AMQPMethod::{Ack, Nack, Return};

        let first = self.published + 1 - tags.len() as u64;
        let mut awaited: Vec<(u64, u64)> = (first..).zip(tags.iter().copied()).collect();
        let mut result = Ok(());
        while !awaited.is_empty() {
            self.keep_alive().await?;
            let (number, multiple, is_stored) = match self.target.receive().await? {
                Some(AMQPClass::Basic(Ack(it))) => (it.delivery_tag, it.multiple, true),
                Some(AMQPClass::Basic(Nack(it))) => (it.delivery_tag, it.multiple, false),
                // The confirm that follows would not mean that the message is stored.
                Some(AMQPClass::Basic(Return(_))) => {
                    result = Err(failure("its copy has gone"));
                    break;
                }
                _ => continue,
            };
            let settled =
                awaited.extract_if(.., |(own, _)| *own == number || multiple && *own < number);
            let acks: Vec<AMQPFrame> = settled
                .map(|(_, delivery_tag)| {
                    frame(AMQPClass::Basic(Ack(basic::Ack { delivery_tag, multiple: false })))
                })
                .collect();
            if is_stored {
                self.source.send(&acks).await?;
                *moved += acks.len() as u64;
            } else {
                result = Err(failure("its copy refuses messages"));
            }
        }
        // A reset socket would lose the acknowledgements that the broker has not read yet.
        self.source
            .send(&[frame(AMQPClass::Basic(basic::AMQPMethod::Qos(basic::Qos::default())))])
            .await?;
        loop {
            let next = self.source.receive_encoded().await?;
            if next.first() != Some(&HEADER)
                && matches!(
                    decode(&next)?,
                    AMQPFrame::Method(_, AMQPClass::Basic(basic::AMQPMethod::QosOk(_)))
                )
            {
                return result;
            }
        }
    }
}
