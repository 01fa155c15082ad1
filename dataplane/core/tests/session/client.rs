//! A model client that acts at random within the protocol, and checks everything that it is sent.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use amq_protocol::protocol::{AMQPClass, basic, channel, connection, queue};
use amq_protocol::types::{AMQPValue, FieldTable};
use bytes::Buf;
use rand::prelude::*;
use tandem_edge::{Content, Frame, Refusal};

use crate::methods::method;
use crate::script::message;
use crate::simulation::TOPICS;
use crate::{CheckResult, ensure};

/// Returns the number that identifies a test message.
pub(crate) fn id(content: &Content) -> usize {
    content.body.clone().try_get_u64().unwrap_or_default() as usize
}

#[derive(Default)]
struct Channel {
    /// The methods to send, each after the answer to the one before.
    script: VecDeque<AMQPClass>,
    asked: Option<AMQPClass>,
    /// The queues whose declaration has been sent. Each has a consumer of the same name.
    queues: Vec<String>,
    consumers: BTreeSet<String>,
    is_quorum: bool,
    no_ack: bool,
    confirms: bool,
    published: u64,
    unconfirmed: BTreeMap<u64, usize>,
    prefetch: usize,
    is_global: bool,
    last_tag: u64,
    unsettled: BTreeMap<u64, (String, usize)>,
    /// Whether the session has closed the channel because of a purge, and the `close-ok` is still to be
    /// sent.
    is_closed: bool,
}

pub(crate) struct Sent {
    queue: String,
    /// How many times the message has been consumed and acknowledged.
    pub(crate) consumed: usize,
    /// Whether the message has been refused or purged, and so may never be delivered.
    pub(crate) may_be_lost: bool,
}

pub(crate) struct Client {
    channels: Vec<Channel>,
    pub(crate) messages: Vec<Sent>,
    has_key: bool,
    /// Whether brokers fail. A message is then safe only if it is confirmed and acknowledged.
    has_faults: bool,
}

impl Channel {
    fn new(topic: Option<&str>, is_quorum: bool, rng: &mut StdRng) -> Self {
        let (prefetch, is_global) = (rng.random_range(1..5), rng.random_ratio(1, 4));
        let (confirms, no_ack) = (rng.random_ratio(3, 4), rng.random_ratio(1, 4));
        let mut this = Self { is_quorum, confirms, no_ack, prefetch, is_global, ..Self::default() };
        this.open();
        this.add_queue(
            &topic.map_or_else(|| format!("q{}", rng.random::<u32>()), str::to_owned),
            rng,
        );
        this
    }

    fn open(&mut self) {
        self.script.push_back(method!(Channel channel::Open));
        self.script.push_back(method!(Basic basic::Qos { prefetch_count: self.prefetch as u16, global: self.is_global }));
        self.script.extend(self.confirms.then(|| method!(Confirm confirm::Select)));
    }

    fn consume(&self, queue: &str) -> AMQPClass {
        method!(Basic basic::Consume { queue: queue.into(), consumer_tag: queue.into(), no_ack: self.no_ack })
    }

    fn add_queue(&mut self, name: &str, rng: &mut StdRng) {
        let (mut arguments, durable) = (FieldTable::default(), self.is_quorum || rng.random());
        arguments.insert("x-single-active-consumer".into(), rng.random_ratio(1, 3).into());
        if self.is_quorum {
            arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
        }
        let declare = method!(Queue queue::Declare { queue: name.into(), durable, arguments });
        self.script.extend([declare, self.consume(name)]);
    }

    fn ask(&mut self) -> Option<AMQPClass> {
        let method = if self.asked.is_some() { None } else { self.script.pop_front() }?;
        if let AMQPClass::Queue(queue::AMQPMethod::Declare(declare)) = &method {
            self.queues.push(declare.queue.to_string());
        }
        Some(self.asked.insert(method).clone())
    }

    fn purged(&self) -> Option<&str> {
        match &self.asked {
            Some(AMQPClass::Queue(queue::AMQPMethod::Purge(purge))) => Some(purge.queue.as_str()),
            _ => None,
        }
    }

    fn settle(&mut self, messages: &mut [Sent], rng: &mut StdRng) -> Option<AMQPClass> {
        let (delivery_tag, multiple) = (*self.unsettled.keys().choose(rng)?, rng.random());
        let (first, is_ack) = (if multiple { 0 } else { delivery_tag }, rng.random_ratio(7, 8));
        for (_, (_, id)) in self.unsettled.extract_if(first..=delivery_tag, |_, _| true) {
            messages[id].consumed += usize::from(is_ack);
        }
        Some(match is_ack {
            true => method!(Basic basic::Ack { delivery_tag, multiple }),
            false => method!(Basic basic::Nack { delivery_tag, multiple, requeue: true }),
        })
    }

    fn on_delivery(
        &mut self,
        deliver: basic::Deliver,
        id: usize,
        messages: &mut [Sent],
    ) -> CheckResult {
        let consumer = deliver.consumer_tag.to_string();
        ensure(self.consumers.contains(&consumer), || format!("there is no consumer {consumer}"))?;
        ensure(messages[id].queue == consumer, || format!("message {id} went to {consumer}"))?;
        self.last_tag += 1;
        ensure(deliver.delivery_tag == self.last_tag, || "a delivery tag is out of turn".into())?;
        if self.no_ack {
            messages[id].consumed += 1;
            return Ok(());
        }
        let taken = self.unsettled.values().filter(|(by, _)| self.is_global || *by == consumer);
        ensure(taken.count() < self.prefetch, || "the prefetch was exceeded".into())?;
        self.unsettled.insert(self.last_tag, (consumer, id));
        Ok(())
    }

    fn on_answer(&mut self, method: AMQPClass) -> CheckResult {
        ensure(self.asked.take().is_some(), || format!("unasked: {method:?}"))?;
        match method {
            AMQPClass::Basic(basic::AMQPMethod::ConsumeOk(ok)) => {
                _ = self.consumers.insert(ok.consumer_tag.into())
            }
            AMQPClass::Basic(basic::AMQPMethod::CancelOk(ok)) => {
                let tag = ok.consumer_tag.as_str();
                self.consumers.remove(tag);
                // The next consumer of that name has a prefetch of its own.
                self.unsettled
                    .values_mut()
                    .filter(|(by, _)| by == tag)
                    .for_each(|(by, _)| by.clear());
            }
            _ => {}
        }
        Ok(())
    }

    /// Opens the channel again and restarts its consumers, as a client library would.
    fn reopen(&mut self) {
        let Self { is_quorum, no_ack, confirms, prefetch, is_global, .. } = *self;
        let queues = std::mem::take(&mut self.queues);
        *self = Self {
            is_quorum,
            no_ack,
            confirms,
            prefetch,
            is_global,
            queues,
            is_closed: true,
            ..Self::default()
        };
        self.open();
        self.script.extend(Vec::from_iter(self.queues.iter().map(|queue| self.consume(queue))));
    }
}

impl Client {
    pub(crate) fn new(rng: &mut StdRng, has_key: bool, has_faults: bool, is_quorum: bool) -> Self {
        let topics = match has_key {
            true => TOPICS.map(Some).to_vec(),
            false => vec![None; rng.random_range(1..4)],
        };
        let channels =
            topics.into_iter().map(|topic| Channel::new(topic, is_quorum, rng)).collect();
        Self { channels, messages: Vec::new(), has_key, has_faults }
    }

    /// Describes something that the client is still waiting for, if there is anything.
    pub(crate) fn outstanding(&self) -> Option<String> {
        if self.channels.iter().any(|one| one.asked.is_some() || !one.script.is_empty()) {
            return Some("a method was never answered".into());
        }
        let unconfirmed = self.channels.iter().flat_map(|one| one.unconfirmed.values()).next();
        let lost = self.messages.iter().position(|it| it.consumed == 0 && !it.may_be_lost);
        let unconfirmed = unconfirmed.map(|id| format!("message {id} was never confirmed"));
        unconfirmed.or(lost.map(|id| format!("message {id} was never delivered")))
    }

    /// Returns the client's next frame. Unless `is_busy` is set, it only finishes what it has begun.
    pub(crate) fn next(&mut self, is_busy: bool, rng: &mut StdRng) -> Option<Frame> {
        let at = rng.random_range(0..self.channels.len());
        let (number, channel) = (at as u16 + 1, &mut self.channels[at]);
        if std::mem::take(&mut channel.is_closed) {
            return Some(Frame::new(number, method!(Channel channel::CloseOk)));
        }
        let is_free = is_busy && channel.script.is_empty();
        let is_set_up = !channel.script.iter().chain(&channel.asked).any(|it| {
            matches!(
                it,
                AMQPClass::Channel(_)
                    | AMQPClass::Confirm(_)
                    | AMQPClass::Basic(basic::AMQPMethod::Qos(_))
            )
        });
        match rng.random_range(0..80) {
            0..4 if is_free && !self.has_key => {
                channel.add_queue(&format!("q{}", rng.random::<u32>()), rng)
            }
            4..6 if is_free => {
                let queue = channel.queues.choose(rng)?.as_str();
                let cancel = method!(Basic basic::Cancel { consumer_tag: queue.into() });
                channel.script.extend([cancel, channel.consume(queue)]);
            }
            6 if is_free => {
                let queue = channel.queues.choose(rng)?.as_str().into();
                channel.script.push_back(method!(Queue queue::Purge { queue }));
            }
            7..37 if is_busy && is_set_up => {
                let queue =
                    if rng.random() { channel.queues.last() } else { channel.queues.choose(rng) }?
                        .clone();
                let exchange = if self.has_key { queue.as_str() } else { "" }.into();
                let method =
                    method!(Basic basic::Publish { exchange, routing_key: queue.as_str().into() });
                let (id, may_be_lost) =
                    (self.messages.len(), self.has_faults && (channel.no_ack || !channel.confirms));
                self.messages.push(Sent { queue, consumed: 0, may_be_lost });
                channel.published += 1;
                channel.unconfirmed.extend(channel.confirms.then_some((channel.published, id)));
                return Some(Frame { channel: number, method, content: Some(message(id as u64)) });
            }
            _ => {}
        }
        let asked = channel.ask();
        let purged = asked.as_ref().and(channel.purged());
        self.messages
            .iter_mut()
            .filter(|it| Some(it.queue.as_str()) == purged)
            .for_each(|it| it.may_be_lost = true);
        Some(Frame::new(number, asked.or_else(|| channel.settle(&mut self.messages, rng))?))
    }

    /// Checks a frame from the session. If it is a confirm, returns the message that it confirms.
    pub(crate) fn take(&mut self, frame: Frame) -> Result<Option<usize>, String> {
        use AMQPClass::{Basic, Connection};
        use basic::AMQPMethod as B;
        use connection::AMQPMethod::{Blocked, OpenOk, Unblocked};

        let (at, refusal) =
            (usize::from(frame.channel).wrapping_sub(1), Refusal::in_close(&frame.method));
        match (frame.method, self.channels.get_mut(at)) {
            (Connection(OpenOk(_) | Blocked(_) | Unblocked(_)), None) => {}
            (Basic(B::Ack(basic::Ack { delivery_tag, multiple: false })), Some(channel)) => {
                let id = channel.unconfirmed.remove(&delivery_tag);
                return id.map(Some).ok_or(format!("confirm {delivery_tag} was not due"));
            }
            (Basic(B::Nack(nack)), Some(channel)) if self.has_faults => {
                let id =
                    channel.unconfirmed.remove(&nack.delivery_tag).ok_or("a nack was not due")?;
                self.messages[id].may_be_lost = true;
            }
            (Basic(B::Deliver(deliver)), Some(channel)) => {
                channel.on_delivery(deliver, id(&frame.content.unwrap()), &mut self.messages)?;
            }
            // The purge may still be carried out, and so may remove messages published from now on.
            (_, Some(channel))
                if refusal.is_some() && self.has_faults && channel.purged().is_some() =>
            {
                channel.unconfirmed.values().for_each(|id| self.messages[*id].may_be_lost = true);
                let purged = channel.purged().map(str::to_owned);
                channel.reopen();
                channel.queues.retain(|queue| Some(queue) != purged.as_ref());
                self.messages
                    .iter_mut()
                    .filter(|it| Some(&it.queue) == purged.as_ref())
                    .for_each(|it| it.may_be_lost = true);
            }
            (method, None)
            | (
                method @ (AMQPClass::Channel(channel::AMQPMethod::Close(_))
                | Basic(B::Nack(_) | B::Cancel(_) | B::Return(_))),
                _,
            ) => {
                return Err(format!("the client was sent {method:?}"));
            }
            (method, Some(channel)) => channel.on_answer(method)?,
        }
        Ok(None)
    }
}
