//! Consuming.

use amq_protocol::protocol::{AMQPClass, basic};
use tandem_edge::{Frame, Refusal, Session};
use tandem_relay::Relay;
use tokio::sync::mpsc;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::message::short;
use crate::{Error, Message, Tandem, answer, send};

/// Reads one queue, from every cluster of a route. Dropping it gives back what is unacknowledged.
#[derive(Debug)]
pub struct Consumer {
    /// The prefetch bounds it.
    deliveries: mpsc::UnboundedReceiver<Result<Delivery, Error>>,
    stopping: CancellationToken,
    _running: DropGuard,
}

/// A message that has been delivered. If it is dropped unanswered, it is queued again.
#[derive(Debug)]
#[non_exhaustive]
pub struct Delivery {
    /// The message.
    pub message: Message,
    /// Whether it may have been delivered before. One that was sent twice does not say so.
    pub redelivered: bool,
    answer: Answer,
}

#[derive(Debug)]
struct Answer {
    method: basic::AMQPMethod,
    tag: u64,
    answers: mpsc::UnboundedSender<basic::AMQPMethod>,
}

impl Drop for Answer {
    fn drop(&mut self) {
        let _ = self.answers.send(self.method.clone());
    }
}

impl Delivery {
    /// It is done with. If its cluster has failed meanwhile, it will be delivered again all the same.
    pub fn ack(mut self) {
        self.answer.method =
            basic::AMQPMethod::Ack(basic::Ack { delivery_tag: self.answer.tag, multiple: false });
    }

    /// It cannot be dealt with: the broker drops it, or dead-letters it.
    pub fn reject(mut self) {
        self.answer.method = basic::AMQPMethod::Reject(basic::Reject {
            delivery_tag: self.answer.tag,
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
        let consume = basic::Consume { queue: short(queue)?, ..Default::default() };
        for method in [basic::AMQPMethod::Qos(qos), basic::AMQPMethod::Consume(consume)] {
            send(&mut relay, AMQPClass::Basic(method));
            answer(&mut relay).await?;
        }
        let ((delivered, deliveries), stopping) =
            (mpsc::unbounded_channel(), tandem.stopping.child_token());
        tandem.tasks.spawn(run(relay, delivered, stopping.clone()));
        Ok(Self { deliveries, _running: stopping.clone().drop_guard(), stopping })
    }

    /// The next message, or `None` after a shutdown. A failover is no error, and an error is final.
    pub async fn next(&mut self) -> Result<Option<Delivery>, Error> {
        let next = self.stopping.run_until_cancelled(self.deliveries.recv()).await.flatten();
        if next.is_none() {
            while self.deliveries.try_recv().is_ok() {}
        }
        let mut next = next.transpose()?;
        // From here on, to drop it is a failed attempt, which counts towards a delivery limit.
        if let Some(Delivery { answer, .. }) = &mut next {
            let reject = basic::Reject { delivery_tag: answer.tag, requeue: true };
            answer.method = basic::AMQPMethod::Reject(reject);
        }
        Ok(next)
    }
}

async fn run(
    mut relay: Relay,
    delivered: mpsc::UnboundedSender<Result<Delivery, Error>>,
    stopping: CancellationToken,
) {
    let ((answers, mut answered), mut is_draining) = (mpsc::unbounded_channel(), false);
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
                        answer: Answer { method, tag, answers: answers.clone() },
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
            () = relay.turn(true) => {}
            Some(answer) = answered.recv() => send(&mut relay, AMQPClass::Basic(answer)),
            () = stopping.cancelled(), if !is_draining => {
                is_draining = true;
                relay.with(Session::handle_shutdown);
            }
        }
    }
}
