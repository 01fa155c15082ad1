//! [`Consumer`], and the task that passes deliveries to it and acknowledgements back.

use amq_protocol::protocol::{AMQPClass, basic};
use tandem_edge::{Frame, Refusal, Session};
use tandem_relay::Relay;
use tokio::sync::mpsc;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::message::short_string;
use crate::{Error, Message, Tandem, await_reply, send};

/// Reads one queue from every cluster of a route. Dropping the consumer requeues its unacknowledged
/// messages.
#[derive(Debug)]
pub struct Consumer {
    /// The prefetch count bounds this channel.
    deliveries: mpsc::UnboundedReceiver<Result<Delivery, Error>>,
    stopping: CancellationToken,
    _running: DropGuard,
}

/// A delivered message. If it is dropped without [`Self::ack`] or [`Self::reject`], it is requeued.
#[derive(Debug)]
#[non_exhaustive]
pub struct Delivery {
    /// The message.
    pub message: Message,
    /// Whether the broker may have delivered the message before. A duplicate from a producer that sent the
    /// message twice does not have this flag.
    pub redelivered: bool,
    settlement: Settlement,
}

/// The ack, nack or reject for one delivery, which is sent when this is dropped.
#[derive(Debug)]
struct Settlement {
    method: basic::AMQPMethod,
    tag: u64,
    settlements: mpsc::UnboundedSender<basic::AMQPMethod>,
}

impl Drop for Settlement {
    fn drop(&mut self) {
        let _ = self.settlements.send(self.method.clone());
    }
}

impl Delivery {
    /// Acknowledges the message. If its cluster has failed since the delivery, it will still be delivered
    /// again.
    pub fn ack(mut self) {
        self.settlement.method = basic::AMQPMethod::Ack(basic::Ack {
            delivery_tag: self.settlement.tag,
            multiple: false,
        });
    }

    /// Rejects the message without requeueing it. The broker drops it or dead-letters it.
    pub fn reject(mut self) {
        self.settlement.method = basic::AMQPMethod::Reject(basic::Reject {
            delivery_tag: self.settlement.tag,
            requeue: false,
        });
    }
}

impl Consumer {
    pub(crate) async fn start(
        tandem: &Tandem,
        mut relay: Relay,
        queue: &str,
        prefetch: u16,
    ) -> Result<Self, Error> {
        relay.with(Session::close_on_timeout);
        let qos = basic::Qos { prefetch_count: prefetch.max(1), global: false };
        let consume = basic::Consume { queue: short_string(queue)?, ..Default::default() };
        for method in [basic::AMQPMethod::Qos(qos), basic::AMQPMethod::Consume(consume)] {
            send(&mut relay, AMQPClass::Basic(method));
            await_reply(&mut relay).await?;
        }
        let ((delivered, deliveries), stopping) =
            (mpsc::unbounded_channel(), tandem.stopping.child_token());
        tandem.tasks.spawn(run(relay, delivered, stopping.clone()));
        Ok(Self { deliveries, _running: stopping.clone().drop_guard(), stopping })
    }

    /// Waits for the next message. Returns `None` after a shutdown. A failover causes no error, and any
    /// error ends the consumer.
    pub async fn next(&mut self) -> Result<Option<Delivery>, Error> {
        let next = self.stopping.run_until_cancelled(self.deliveries.recv()).await.flatten();
        if next.is_none() {
            while self.deliveries.try_recv().is_ok() {}
        }
        let mut next = next.transpose()?;
        // Once the application has the delivery, dropping it counts as a failed attempt towards the queue's
        // delivery limit.
        if let Some(Delivery { settlement, .. }) = &mut next {
            let reject = basic::Reject { delivery_tag: settlement.tag, requeue: true };
            settlement.method = basic::AMQPMethod::Reject(reject);
        }
        Ok(next)
    }
}

async fn run(
    mut relay: Relay,
    delivered: mpsc::UnboundedSender<Result<Delivery, Error>>,
    stopping: CancellationToken,
) {
    let ((settlements, mut settled), mut is_draining) = (mpsc::unbounded_channel(), false);
    loop {
        while let Some(Frame { method, content, .. }) = relay.outgoing.pop_front() {
            let next = match (Refusal::in_close(&method), method) {
                (Some(refusal), _) => Err(refusal.into()),
                (_, AMQPClass::Basic(basic::AMQPMethod::Cancel(_))) => Err(Error::QueueDeleted),
                (_, AMQPClass::Basic(basic::AMQPMethod::Deliver(deliver))) => {
                    let (tag, redelivered) = (deliver.delivery_tag, deliver.redelivered);
                    let method = basic::AMQPMethod::Nack(basic::Nack {
                        delivery_tag: tag,
                        multiple: false,
                        requeue: true,
                    });
                    let message = Message::delivered(deliver, content.unwrap_or_default());
                    Ok(Delivery {
                        message,
                        redelivered,
                        settlement: Settlement { method, tag, settlements: settlements.clone() },
                    })
                }
                _ => continue,
            };
            if next.is_err() {
                relay.with(Session::handle_client_gone);
            }
            let _ = delivered.send(next);
        }
        if relay.session().is_done() {
            return;
        }
        tokio::select! {
            () = relay.step(true) => {}
            Some(settlement) = settled.recv() => send(&mut relay, AMQPClass::Basic(settlement)),
            () = stopping.cancelled(), if !is_draining => {
                is_draining = true;
                relay.with(Session::handle_shutdown);
            }
        }
    }
}
