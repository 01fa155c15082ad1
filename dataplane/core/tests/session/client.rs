//! A client that keeps to the protocol, and checks what it is sent.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use amq_protocol::protocol::{AMQPClass, basic, channel, connection};
use bytes::{Buf, Bytes};
use rand::prelude::*;
use tandem_edge::{Content, Frame};

use crate::methods::method;
use crate::{Verdict, ensure};

/// The number of a message.
pub(crate) fn id(content: &Content) -> usize {
    content.body.clone().try_get_u64().unwrap_or_default() as usize
}

#[derive(Default)]
struct Channel {
    /// The methods to send, each after the answer to the one before.
    script: VecDeque<AMQPClass>,
    is_waiting: bool,
    /// Those whose declaration has been sent. Each has a consumer of the same name.
    queues: Vec<String>,
    consumers: BTreeSet<String>,
    confirms: bool,
    published: u64,
    unconfirmed: BTreeMap<u64, usize>,
    prefetch: usize,
    is_global: bool,
    last_tag: u64,
    unsettled: BTreeMap<u64, (String, usize)>,
}

pub(crate) struct Client {
    channels: Vec<Channel>,
    /// For each message, how often it has been consumed and acknowledged.
    pub(crate) consumed: Vec<usize>,
}

fn consume(queue: &str) -> AMQPClass {
    method!(Basic basic::Consume { queue: queue.into(), consumer_tag: queue.into() })
}

impl Channel {
    fn new(rng: &mut StdRng) -> Self {
        let (prefetch_count, global, confirms) =
            (rng.random_range(1..5), rng.random_ratio(1, 4), rng.random_ratio(3, 4));
        let mut script = VecDeque::from([
            method!(Channel channel::Open),
            method!(Basic basic::Qos { prefetch_count, global }),
        ]);
        script.extend(confirms.then(|| method!(Confirm confirm::Select)));
        let prefetch = prefetch_count.into();
        let mut this = Self { script, confirms, prefetch, is_global: global, ..Self::default() };
        this.add_queue(rng);
        this
    }

    fn add_queue(&mut self, rng: &mut StdRng) {
        let name = format!("q{}", rng.random::<u32>());
        let declare =
            method!(Queue queue::Declare { queue: name.as_str().into(), durable: rng.random() });
        self.script.extend([declare, consume(&name)]);
    }

    fn ask(&mut self) -> Option<AMQPClass> {
        use amq_protocol::protocol::queue::AMQPMethod::Declare;

        let method = if self.is_waiting { None } else { self.script.pop_front() }?;
        self.is_waiting = true;
        if let AMQPClass::Queue(Declare(declare)) = &method {
            self.queues.push(declare.queue.to_string());
        }
        Some(method)
    }

    fn settle(&mut self, consumed: &mut [usize], rng: &mut StdRng) -> Option<AMQPClass> {
        let (delivery_tag, multiple) = (*self.unsettled.keys().choose(rng)?, rng.random());
        let (first, is_ack) = (if multiple { 0 } else { delivery_tag }, rng.random_ratio(7, 8));
        for (_, (_, id)) in self.unsettled.extract_if(first..=delivery_tag, |_, _| true) {
            consumed[id] += usize::from(is_ack);
        }
        Some(match is_ack {
            true => method!(Basic basic::Ack { delivery_tag, multiple }),
            false => method!(Basic basic::Nack { delivery_tag, multiple, requeue: true }),
        })
    }

    fn on_delivery(&mut self, deliver: basic::Deliver, id: usize) -> Verdict {
        let consumer = deliver.consumer_tag.to_string();
        ensure(self.consumers.contains(&consumer), || format!("there is no consumer {consumer}"))?;
        self.last_tag += 1;
        ensure(deliver.delivery_tag == self.last_tag, || "a delivery tag is out of turn".into())?;
        let taken = self.unsettled.values().filter(|(by, _)| self.is_global || *by == consumer);
        ensure(taken.count() < self.prefetch, || "the prefetch was exceeded".into())?;
        self.unsettled.insert(self.last_tag, (consumer, id));
        Ok(())
    }
}

impl Client {
    pub(crate) fn new(rng: &mut StdRng) -> Self {
        let channels = (0..rng.random_range(1..4)).map(|_| Channel::new(rng)).collect();
        Self { channels, consumed: Vec::new() }
    }

    /// What it still waits for.
    pub(crate) fn outstanding(&self) -> Option<String> {
        if self.channels.iter().any(|one| one.is_waiting || !one.script.is_empty()) {
            return Some("a method was never answered".into());
        }
        let unconfirmed = self.channels.iter().flat_map(|one| one.unconfirmed.values()).next();
        let lost = self.consumed.iter().position(|count| *count == 0);
        let unconfirmed = unconfirmed.map(|id| format!("message {id} was never confirmed"));
        unconfirmed.or(lost.map(|id| format!("message {id} was never delivered")))
    }

    /// Unless it `is_busy`, it only finishes what it has begun.
    pub(crate) fn next(&mut self, is_busy: bool, rng: &mut StdRng) -> Option<Frame> {
        let at = rng.random_range(0..self.channels.len());
        let (number, channel) = (at as u16 + 1, &mut self.channels[at]);
        match rng.random_range(0..40) {
            0..2 if is_busy && channel.script.is_empty() => channel.add_queue(rng),
            2 if is_busy && channel.script.is_empty() => {
                let queue = channel.queues.choose(rng)?.as_str();
                let cancel = method!(Basic basic::Cancel { consumer_tag: queue.into() });
                channel.script.extend([cancel, consume(queue)]);
            }
            3..18 if is_busy => {
                let queue =
                    if rng.random() { channel.queues.last() } else { channel.queues.choose(rng) };
                let method = method!(Basic basic::Publish { routing_key: queue?.as_str().into() });
                let id = self.consumed.len();
                self.consumed.push(0);
                channel.published += 1;
                channel.unconfirmed.extend(channel.confirms.then_some((channel.published, id)));
                let body = Bytes::copy_from_slice(&(id as u64).to_be_bytes());
                let content = Content { properties: Bytes::from_static(&[0, 0]), body };
                return Some(Frame { channel: number, method, content: Some(content) });
            }
            _ => {}
        }
        let method = channel.ask().or_else(|| channel.settle(&mut self.consumed, rng))?;
        Some(Frame::new(number, method))
    }

    /// Gives the message that the frame confirms, if it is a confirm.
    pub(crate) fn take(&mut self, frame: Frame) -> Result<Option<usize>, String> {
        use AMQPClass::{Basic, Connection};
        use basic::AMQPMethod as B;
        use connection::AMQPMethod::{Blocked, OpenOk, Unblocked};

        let at = usize::from(frame.channel).wrapping_sub(1);
        match (frame.method, self.channels.get_mut(at)) {
            (Connection(OpenOk(_) | Blocked(_) | Unblocked(_)), None) => {}
            (Basic(B::Ack(basic::Ack { delivery_tag, multiple: false })), Some(channel)) => {
                let id = channel.unconfirmed.remove(&delivery_tag);
                return id.map(Some).ok_or(format!("confirm {delivery_tag} was not due"));
            }
            (Basic(B::Deliver(deliver)), Some(channel)) => {
                channel.on_delivery(deliver, id(&frame.content.unwrap()))?;
            }
            (method, None)
            | (
                method @ (AMQPClass::Channel(channel::AMQPMethod::Close(_))
                | Basic(B::Nack(_) | B::Cancel(_) | B::Return(_))),
                _,
            ) => return Err(format!("the client was sent {method:?}")),
            (method, Some(channel)) => {
                ensure(std::mem::take(&mut channel.is_waiting), || format!("unasked: {method:?}"))?;
                match method {
                    Basic(B::ConsumeOk(ok)) => _ = channel.consumers.insert(ok.consumer_tag.into()),
                    Basic(B::CancelOk(ok)) => {
                        let tag = ok.consumer_tag.as_str();
                        channel.consumers.remove(tag);
                        // The next consumer of that name has a prefetch of its own.
                        let old = channel.unsettled.values_mut().filter(|(by, _)| by == tag);
                        old.for_each(|(by, _)| by.clear());
                    }
                    _ => {}
                }
            }
        }
        Ok(None)
    }
}
