//! Sends and receives Tandem's own test messages, for drills and for checking federation links.

use std::time::Duration;

use amq_protocol::frame::{AMQPContentHeader, AMQPFrame};
use amq_protocol::protocol::{AMQPClass, BasicProperties, basic};
use tokio::time::timeout;

use crate::BrokerAccess;
use crate::amqp::{Connection, ConnectionError, PUBLISH_CHANNEL, quorum_queue};

/// How long a login, a confirm or a heartbeat may take.
const ANSWER_LIMIT: Duration = Duration::from_secs(5);
/// The queue drops its oldest messages beyond this length. A drill sends 100,000 in half an hour.
const QUEUE_LENGTH: i64 = 100_000;

/// A connection that either sends messages, or receives them from one queue. Dropping it resets the socket.
pub struct MessageClient {
    connection: Connection,
    /// The tag of the delivery whose body comes next.
    delivery: u64,
}

async fn with_timeout<T>(
    work: impl Future<Output = Result<T, ConnectionError>>,
) -> Result<T, String> {
    let result = timeout(ANSWER_LIMIT, work).await.map_err(|_| "it does not answer")?;
    result.map_err(|failure| failure.to_string())
}

fn method(method: basic::AMQPMethod) -> AMQPFrame {
    AMQPFrame::Method(PUBLISH_CHANNEL, AMQPClass::Basic(method))
}

impl MessageClient {
    /// Connects for sending, in the probe's vhost.
    pub async fn sender(access: &BrokerAccess) -> Result<Self, String> {
        let tls = access.tls().await?;
        let connection = with_timeout(async {
            match Connection::open(access, access.probe_vhost(), &tls).await {
                Err(failure) if failure.is_own_vhost_refused() => {
                    Connection::open(access, &access.vhost, &tls).await
                }
                opened => opened,
            }
        });
        let connection = connection.await?;
        Ok(Self { connection, delivery: 0 })
    }

    /// Connects and consumes from `queue`. With `declare`, it first creates the queue if that is missing.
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
        with_timeout(async {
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

    /// Sends a persistent message, and waits for its confirm. Returns whether it was routed to any queue.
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
            AMQPFrame::Header(PUBLISH_CHANNEL, header),
            AMQPFrame::Body(PUBLISH_CHANNEL, body.into()),
        ];
        with_timeout(async {
            self.connection.send(&frames).await?;
            let mut routed = true;
            loop {
                match self.connection.receive().await? {
                    Some(AMQPClass::Basic(basic::AMQPMethod::Ack(_))) => return Ok(routed),
                    Some(AMQPClass::Basic(basic::AMQPMethod::Return(_))) => routed = false,
                    Some(AMQPClass::Basic(basic::AMQPMethod::Nack(_))) => {
                        return Err(ConnectionError::Closed("it refused a message".into()));
                    }
                    _ => {}
                }
            }
        })
        .await
    }

    /// Acknowledges the next message, and returns its body. Fails if the broker goes silent.
    pub async fn receive(&mut self) -> Result<String, String> {
        loop {
            let (reply, body) = match with_timeout(self.connection.receive_frame()).await? {
                AMQPFrame::Method(_, AMQPClass::Basic(basic::AMQPMethod::Deliver(delivery))) => {
                    self.delivery = delivery.delivery_tag;
                    continue;
                }
                // Tandem's own messages have exactly one body frame. Only a foreign one can have none, or
                // several.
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
            with_timeout(self.connection.send(&[reply])).await?;
            if let Some(body) = body {
                return Ok(String::from_utf8_lossy(&body).into_owned());
            }
        }
    }
}
