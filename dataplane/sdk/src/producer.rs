//! [`Producer`], and the task that matches its messages with their confirms.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use amq_protocol::protocol::{AMQPClass, basic, channel, confirm};
use tandem_edge::{Frame, Refusal, Session};
use tandem_relay::Relay;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::{Error, Message, Tandem, open_channel, send};

type ResultSender = oneshot::Sender<Result<(), Error>>;

/// Sends messages on one route. Clones share its connections, which close when the last is dropped.
#[derive(Clone, Debug)]
pub struct Producer {
    sends: mpsc::Sender<(Frame, ResultSender)>,
    /// The error that ended the producer. It stays unset after a shutdown.
    end: Arc<OnceLock<Error>>,
}

impl Producer {
    pub(crate) fn start(tandem: &Tandem, relay: Relay) -> Self {
        // The session buffers the messages. When it is full, senders wait on this channel.
        let (sends, waiting) = mpsc::channel(1);
        let end = Arc::default();
        let task =
            ProducerTask { relay, sent: 0, unconfirmed: BTreeMap::new(), end: Arc::clone(&end) };
        tandem.tasks.spawn(task.run(waiting, tandem.stopping.clone()));
        Self { sends, end }
    }

    /// Sends a message, and returns when a broker has confirmed it. Until then the message is resent as
    /// often as needed, to whichever cluster can take it, so it may arrive twice.
    ///
    /// To have several messages in flight, call this from many tasks or join many calls. A call waits while
    /// 4,096 messages or 4 MiB are unconfirmed. Dropping the future does not cancel the send.
    pub async fn send(&self, message: Message) -> Result<(), Error> {
        let (outcome, confirmed) = oneshot::channel();
        let ended = || self.end.get().cloned().unwrap_or(Error::Closed);
        self.sends.send((message.into_frame()?, outcome)).await.map_err(|_| ended())?;
        confirmed.await.unwrap_or_else(|_| Err(ended()))
    }
}

struct Unconfirmed {
    frame: Frame,
    outcome: ResultSender,
    is_returned: bool,
}

struct ProducerTask {
    relay: Relay,
    sent: u64,
    unconfirmed: BTreeMap<u64, Unconfirmed>,
    end: Arc<OnceLock<Error>>,
}

impl ProducerTask {
    fn select_confirms(&mut self) {
        self.sent = 0;
        send(
            &mut self.relay,
            AMQPClass::Confirm(confirm::AMQPMethod::Select(confirm::Select { nowait: true })),
        );
    }

    async fn run(
        mut self,
        mut sends: mpsc::Receiver<(Frame, ResultSender)>,
        stopping: CancellationToken,
    ) {
        self.select_confirms();
        let mut is_stopping = false;
        while !self.relay.session().is_done() {
            let wants_publishes = self.relay.session().wants_publishes();
            tokio::select! {
                () = self.relay.step(true) => {}
                next = sends.recv(), if wants_publishes => match next {
                    Some((frame, outcome)) => {
                        self.sent += 1;
                        self.unconfirmed.insert(self.sent, Unconfirmed { frame: frame.clone(), outcome, is_returned: false });
                        self.relay.with(|session| session.handle_client_frame(frame));
                    }
                    None => self.relay.with(Session::handle_client_gone),
                },
                () = stopping.cancelled(), if !is_stopping => {
                    is_stopping = true;
                    sends.close();
                    self.relay.with(Session::handle_shutdown);
                    self.relay.with(Session::handle_client_gone);
                }
            }
            while let Some(frame) = self.relay.outgoing.pop_front() {
                self.on_frame(frame);
            }
        }
    }

    fn on_frame(&mut self, Frame { channel, method, content }: Frame) {
        use basic::AMQPMethod::{Ack, Nack, Publish, Return};

        if let Some(refusal) = Refusal::in_close(&method) {
            for Unconfirmed { outcome, .. } in std::mem::take(&mut self.unconfirmed).into_values() {
                let _ = outcome.send(Err(refusal.clone().into()));
            }
            if channel == 0 {
                let _ = self.end.set(refusal.into());
            } else {
                send(
                    &mut self.relay,
                    AMQPClass::Channel(channel::AMQPMethod::CloseOk(channel::CloseOk {})),
                );
                open_channel(&mut self.relay);
                self.select_confirms();
            }
        }
        let (tag, result) = match method {
            AMQPClass::Basic(Ack(ack)) => (ack.delivery_tag, Ok(())),
            AMQPClass::Basic(Nack(nack)) => (nack.delivery_tag, Err(Error::Rejected)),
            // A `basic.return` has no delivery tag, so match it by content. It arrives before the message's
            // confirm.
            AMQPClass::Basic(Return(back)) => {
                let returned = self.unconfirmed.values_mut().find(|sent| {
                    let is_so_addressed = matches!(&sent.frame.method, AMQPClass::Basic(Publish(publish)) if (&publish.exchange, &publish.routing_key) == (&back.exchange, &back.routing_key));
                    let body = |content: &Option<tandem_edge::Content>| content.as_ref().map(|content| content.body.clone());
                    !sent.is_returned && is_so_addressed && body(&sent.frame.content) == body(&content)
                });
                return returned.into_iter().for_each(|sent| sent.is_returned = true);
            }
            _ => return,
        };
        if let Some(Unconfirmed { outcome, is_returned, .. }) = self.unconfirmed.remove(&tag) {
            let _ = outcome.send(if is_returned { Err(Error::Unroutable) } else { result });
        }
    }
}
