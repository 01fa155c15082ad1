//! Lets one node at a time look after a copy vhost, with or without a quorum. The broker is the judge: the turn belongs
//! to the only consumer of an empty queue, and ends with that connection.

use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};
use tandem_core::objects::KEEPER_QUEUE;
use tandem_names::copy_vhost;
use tokio::time::sleep;

use crate::BrokerAccess;
use crate::amqp::PUBLISH_CHANNEL;
use crate::queue_client::QueueClient;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const CONSUMER_TAG: &str = "turn";

/// A node's turn, which lasts until it is dropped.
pub struct Turn(QueueClient);

impl Turn {
    /// Waits until no node has had the turn for the copies of `vhost` for `patience`, and takes it.
    pub async fn take(
        accesses: &[BrokerAccess],
        vhost: &str,
        patience: Duration,
    ) -> Result<Self, String> {
        let (mut client, mut free_for) =
            (QueueClient::connect(accesses, &copy_vhost(vhost)).await?, Duration::ZERO);
        loop {
            let is_free = client.count(KEEPER_QUEUE).await?.consumer_count == 0;
            if is_free && free_for >= patience {
                let (queue, consumer_tag) = (KEEPER_QUEUE.into(), CONSUMER_TAG.into());
                let consume =
                    basic::Consume { queue, consumer_tag, no_ack: true, ..Default::default() };
                client
                    .send(PUBLISH_CHANNEL, &AMQPClass::Basic(basic::AMQPMethod::Consume(consume)));
                if client.count(KEEPER_QUEUE).await?.consumer_count == 1 {
                    return Ok(Self(client));
                }
                let cancel = basic::Cancel { consumer_tag: CONSUMER_TAG.into(), nowait: true };
                client.send(PUBLISH_CHANNEL, &AMQPClass::Basic(basic::AMQPMethod::Cancel(cancel)));
                client.flush();
                sleep(POLL_INTERVAL.mul_f64(rand::random())).await;
            }
            free_for = if is_free { free_for + POLL_INTERVAL } else { Duration::ZERO };
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Waits until the turn is lost with its connection, and returns why.
    pub async fn lost(&mut self) -> String {
        loop {
            if let Err(error) = self.0.next().await {
                return error;
            }
        }
    }

    /// Gives the turn up.
    pub async fn end(self) -> Result<(), String> {
        self.0.close().await
    }
}
