//! Sends and receives Tandem's own messages, through a small queue of its own.

use std::time::Duration;

use amq_protocol::frame::{AMQPContentHeader, AMQPFrame};
use amq_protocol::protocol::{AMQPClass, BasicProperties, basic};
use tokio::time::timeout;

use crate::BrokerAccess;
use crate::amqp::{Connection, Failure, PUBLISHING, quorum_queue};

/// How long a login, a confirm or a heartbeat may take.
const ANSWER_LIMIT: Duration = Duration::from_secs(5);
/// The queue drops its oldest messages past this. A drill sends 100,000 in half an hour.
const QUEUE_LENGTH: i64 = 100_000;

/// A connection that either sends, or receives from one queue. Dropping it resets it.
pub struct Mailbox {
    connection: Connection,
    /// The tag of the delivery whose body comes next.
    delivery: u64,
}

async fn limited<T>(work: impl Future<Output = Result<T, Failure>>) -> Result<T, String> {
    let result = timeout(ANSWER_LIMIT, work).await.map_err(|_| "it does not answer")?;
    result.map_err(|failure| failure.to_string())
}

fn method(method: basic::AMQPMethod) -> AMQPFrame {
    AMQPFrame::Method(PUBLISHING, AMQPClass::Basic(method))
}

impl Mailbox {
    /// Connects to send, in the vhost of the probe.
    pub async fn sender(access: &BrokerAccess) -> Result<Self, String> {
        let tls = access.tls().await?;
        let connection = limited(async {
            match Connection::open(access, access.probe_vhost(), &tls).await {
                Err(failure) if failure.is_of_own_vhost() => {
                    Connection::open(access, &access.vhost, &tls).await
                }
                opened => opened,
            }
        });
        let connection = connection.await?;
        Ok(Self { connection, delivery: 0 })
    }

    /// Connects to receive. If it is to `declare` the queue, it makes it where it is missing.
    pub async fn receiver(
        access: &BrokerAccess,
        queue: &str,
        declare: bool,
    ) -> Result<Self, String> {
        let mut this = Self::sender(access).await?;
        let consume = basic::Consume { queue: queue.into(), ..Default::default() };
        let frames = [
            quorum_queue(queue, QUEUE_LENGTH),
            method(basic::AMQPMethod::Qos(basic::Qos { prefetch_count: 100, global: false })),
            method(basic::AMQPMethod::Consume(consume)),
        ];
        limited(async {
            this.connection.send(&frames[usize::from(!declare)..]).await?;
            while !matches!(
                this.connection.receive().await?,
                Some(AMQPClass::Basic(basic::AMQPMethod::ConsumeOk(_)))
            ) {}
            Ok(())
        })
        .await?;
        Ok(this)
    }

    /// Sends a persistent message, and waits for its confirm. Gives whether any queue took it.
    pub async fn send(&mut self, exchange: &str, key: &str, body: &str) -> Result<bool, String> {
        let publish = basic::Publish {
            exchange: exchange.into(),
            routing_key: key.into(),
            mandatory: true,
            immediate: false,
        };
        let header = AMQPContentHeader {
            class_id: basic::CLASS_ID,
            body_size: body.len() as u64,
            properties: BasicProperties::default().with_delivery_mode(2),
        };
        let frames = [
            method(basic::AMQPMethod::Publish(publish)),
            AMQPFrame::Header(PUBLISHING, header),
            AMQPFrame::Body(PUBLISHING, body.into()),
        ];
        limited(async {
            self.connection.send(&frames).await?;
            let mut routed = true;
            loop {
                match self.connection.receive().await? {
                    Some(AMQPClass::Basic(basic::AMQPMethod::Ack(_))) => return Ok(routed),
                    Some(AMQPClass::Basic(basic::AMQPMethod::Return(_))) => routed = false,
                    Some(AMQPClass::Basic(basic::AMQPMethod::Nack(_))) => {
                        return Err(Failure::Closed("it refused a message".into()));
                    }
                    _ => {}
                }
            }
        })
        .await
    }

    /// Takes the next message. It fails if the broker falls silent.
    pub async fn receive(&mut self) -> Result<String, String> {
        loop {
            let (reply, body) = match limited(self.connection.receive_frame()).await? {
                AMQPFrame::Method(_, AMQPClass::Basic(basic::AMQPMethod::Deliver(delivery))) => {
                    self.delivery = delivery.delivery_tag;
                    continue;
                }
                // Only somebody else's message can have no body, or one of several frames.
                AMQPFrame::Body(_, body) if self.delivery != 0 => {
                    let delivery_tag = std::mem::take(&mut self.delivery);
                    let ack = basic::AMQPMethod::Ack(basic::Ack { delivery_tag, multiple: true });
                    (method(ack), Some(body))
                }
                AMQPFrame::Method(_, AMQPClass::Basic(basic::AMQPMethod::Cancel(_))) => {
                    return Err("the queue has gone".into());
                }
                AMQPFrame::Heartbeat => (AMQPFrame::Heartbeat, None),
                _ => continue,
            };
            limited(self.connection.send(&[reply])).await?;
            if let Some(body) = body {
                return Ok(String::from_utf8_lossy(&body).into_owned());
            }
        }
    }
}
