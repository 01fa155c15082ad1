//! A cluster, as one broker with exchanges that each feed the queue of their name. It is strict where RabbitMQ is.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use amq_protocol::protocol::{AMQPClass, basic, channel, connection, exchange, queue};
use tandem_edge::{Content, Frame, LegId};

use crate::methods::method;
use crate::{Verdict, ensure};

#[derive(Debug)]
pub(crate) enum Event {
    Opened,
    Frame(Frame),
    /// With the messages that it is for.
    Confirm(Frame, Vec<Content>),
    Lost,
}

#[derive(Default)]
pub(crate) struct Link {
    pub(crate) unread: VecDeque<Frame>,
    pub(crate) events: VecDeque<Event>,
    is_open: bool,
    is_blocked: bool,
    is_lost: bool,
    channels: BTreeMap<u16, Channel>,
}

#[derive(Default)]
struct Channel {
    is_closing: bool,
    published: u64,
    unconfirmed: Vec<Content>,
    prefetch: usize,
    consumer: Option<basic::Consume>,
    last_tag: u64,
    unacked: BTreeMap<u64, (String, Content)>,
    /// The tags whose messages it has taken back. The consumer is suspended until they are answered.
    released: BTreeSet<u64>,
}

/// While a broker has a queue of this name, those that it lacks are on a node that has stopped.
pub(crate) const STOPPED: &str = "stopped";

type Queues = BTreeMap<String, VecDeque<Content>>;

#[derive(Default)]
pub(crate) struct Broker {
    pub(crate) links: BTreeMap<LegId, Link>,
    pub(crate) queues: Queues,
    pub(crate) has_alarm: bool,
    pub(crate) is_frozen: bool,
    /// Every frame that it has read.
    pub(crate) log: Vec<Frame>,
}

fn requeue(queues: &mut Queues, (queue, content): (String, Content)) {
    queues.entry(queue).and_modify(|queue| queue.push_front(content));
}

impl Broker {
    /// Whether every message has been acknowledged.
    pub(crate) fn is_empty(&self) -> bool {
        let mut channels = self.links.values().flat_map(|link| link.channels.values());
        self.queues.values().all(VecDeque::is_empty) && channels.all(|one| one.unacked.is_empty())
    }

    /// The leg and the channel of each consumer.
    pub(crate) fn consumers(&self) -> Vec<(LegId, u16)> {
        let all = self
            .links
            .iter()
            .flat_map(|(leg, link)| link.channels.iter().map(move |one| (*leg, one)));
        all.filter(|(_, (_, one))| one.consumer.is_some())
            .map(|(leg, (number, _))| (leg, *number))
            .collect()
    }

    /// Sends each consumer a cancel. One that has timed out stays, as on RabbitMQ 4.3.
    pub(crate) fn cancel_consumers(&mut self, has_timed_out: bool) {
        for (leg, number) in self.consumers() {
            let link = self.links.get_mut(&leg).unwrap();
            let channel = link.channels.get_mut(&number).unwrap();
            let consumer_tag = channel.consumer.as_ref().unwrap().consumer_tag.clone();
            channel.consumer.take_if(|_| !has_timed_out);
            channel.released.extend(channel.unacked.keys());
            channel.release(&mut self.queues);
            link.say(number, method!(Basic basic::Cancel { consumer_tag, nowait: true }));
        }
    }

    /// Ends the connection. What it has already sent may still arrive.
    pub(crate) fn cut(&mut self, leg: LegId) {
        let Some(link) = self.links.get_mut(&leg).filter(|link| !link.is_lost) else { return };
        for channel in std::mem::take(&mut link.channels).into_values() {
            channel.unacked.into_values().for_each(|taken| requeue(&mut self.queues, taken));
        }
        link.is_lost = true;
        link.events.push_back(Event::Lost);
    }

    /// Reads up to `most` frames of a connection, and then confirms and delivers.
    pub(crate) fn serve(&mut self, leg: LegId, most: usize) -> Verdict {
        let link = self.links.get_mut(&leg).filter(|link| !link.is_lost && !self.is_frozen);
        let Some(link) = link else { return Ok(()) };
        if !std::mem::replace(&mut link.is_open, true) {
            link.events.push_back(Event::Opened);
        }
        if !self.has_alarm && std::mem::take(&mut link.is_blocked) {
            link.say(0, method!(Connection connection::Unblocked));
        }
        for _ in 0..most {
            let Some(frame) = link.unread.front() else { break };
            // A connection hears of an alarm only when it publishes, and is then read no more.
            if self.has_alarm && frame.content.is_some() {
                if !std::mem::replace(&mut link.is_blocked, true) {
                    link.say(0, method!(Connection connection::Blocked));
                }
                break;
            }
            let frame = link.unread.pop_front().unwrap();
            if matches!(frame.method, AMQPClass::Connection(connection::AMQPMethod::Close(_))) {
                self.cut(leg);
                return Ok(());
            }
            self.log.push(frame.clone());
            link.take(frame, &mut self.queues)?;
        }
        for (number, channel) in link.channels.iter_mut().filter(|(_, one)| !one.is_closing) {
            channel.push(*number, &mut self.queues, &mut link.events);
        }
        Ok(())
    }
}

impl Link {
    fn say(&mut self, number: u16, method: AMQPClass) {
        self.events.push_back(Event::Frame(Frame::new(number, method)));
    }

    fn take(&mut self, frame: Frame, queues: &mut Queues) -> Verdict {
        use channel::AMQPMethod::{Close, CloseOk, Open};

        let number = frame.channel;
        match (&frame.method, self.channels.get_mut(&number)) {
            (AMQPClass::Channel(Open(_)), None) => {
                self.channels.insert(number, Channel::default());
                self.say(number, method!(Channel channel::OpenOk));
            }
            (AMQPClass::Channel(Close(_)), Some(channel)) => {
                channel.release(queues);
                // If both sides close at once, each still waits for its answer.
                if !channel.is_closing {
                    self.channels.remove(&number);
                }
                self.say(number, method!(Channel channel::CloseOk));
            }
            (AMQPClass::Channel(CloseOk(_)), Some(Channel { is_closing: true, .. })) => {
                self.channels.remove(&number);
            }
            (AMQPClass::Channel(_), _) | (_, None) => {
                return Err(format!("a broker did not expect {frame:?}"));
            }
            (_, Some(Channel { is_closing: true, .. })) => {}
            (_, Some(channel)) if lacks(&frame.method, queues) => {
                channel.release(queues);
                channel.is_closing = true;
                let reply_text = match &frame.method {
                    AMQPClass::Basic(basic::AMQPMethod::Publish(publish)) => {
                        format!("NOT_FOUND - no exchange '{}' in vhost '/'", publish.exchange)
                    }
                    _ if queues.contains_key(STOPPED) => "NOT_FOUND - home node is down".into(),
                    _ => "NOT_FOUND - no queue of that name".into(),
                };
                let reply_text = reply_text.as_str().into();
                self.say(number, method!(Channel channel::Close { reply_code: 404, reply_text }));
            }
            (_, Some(channel)) => self.events.extend(channel.run(frame, queues)?.map(Event::Frame)),
        }
        Ok(())
    }
}

fn lacks(method: &AMQPClass, queues: &Queues) -> bool {
    use {basic::AMQPMethod as B, queue::AMQPMethod as Q};

    match method {
        AMQPClass::Basic(B::Publish(publish)) => {
            !publish.exchange.is_empty() && !queues.contains_key(publish.exchange.as_str())
        }
        AMQPClass::Queue(Q::Declare(declare)) => {
            declare.passive && !queues.contains_key(declare.queue.as_str())
        }
        AMQPClass::Basic(B::Consume(consume)) if is_for_replies(consume) => false,
        AMQPClass::Basic(
            B::Consume(basic::Consume { queue, .. }) | B::Get(basic::Get { queue, .. }),
        )
        | AMQPClass::Queue(
            Q::Bind(queue::Bind { queue, .. }) | Q::Purge(queue::Purge { queue, .. }),
        ) => !queues.contains_key(queue.as_str()),
        _ => false,
    }
}

fn is_for_replies(consume: &basic::Consume) -> bool {
    consume.queue.as_str() == "amq.rabbitmq.reply-to"
}

/// The answer to a method that changes nothing here.
fn plain_reply(method: AMQPClass) -> Result<Option<AMQPClass>, String> {
    use AMQPClass::{Confirm, Exchange, Queue};
    use {exchange::AMQPMethod as E, queue::AMQPMethod as Q};

    Ok(match method {
        Queue(Q::Purge(_)) => Some(method!(Queue queue::PurgeOk)),
        Queue(Q::Bind(_)) => Some(method!(Queue queue::BindOk)),
        Queue(Q::Unbind(_)) => Some(method!(Queue queue::UnbindOk)),
        Exchange(E::Declare(_)) => Some(method!(Exchange exchange::DeclareOk)),
        Exchange(E::Delete(_)) => Some(method!(Exchange exchange::DeleteOk)),
        Exchange(E::Bind(_)) => Some(method!(Exchange exchange::BindOk)),
        Exchange(E::Unbind(_)) => Some(method!(Exchange exchange::UnbindOk)),
        Confirm(_) => None,
        other => return Err(format!("a broker did not expect {other:?}")),
    })
}

impl Channel {
    fn release(&mut self, queues: &mut Queues) {
        std::mem::take(&mut self.unacked).into_values().for_each(|taken| requeue(queues, taken));
    }

    fn settle(&mut self, tag: u64) -> Result<(String, Content), String> {
        self.unacked.remove(&tag).ok_or_else(|| format!("a broker was sent the unknown tag {tag}"))
    }

    fn run(&mut self, frame: Frame, queues: &mut Queues) -> Result<Option<Frame>, String> {
        use AMQPClass::{Basic, Queue};
        use {basic::AMQPMethod as B, queue::AMQPMethod as Q};

        let mut content = None;
        let reply = match frame.method {
            Basic(B::Publish(publish)) => {
                // It is confirmed even if it matches no queue.
                self.published += 1;
                self.unconfirmed.extend(frame.content.clone());
                let name = if publish.exchange.is_empty() {
                    publish.routing_key
                } else {
                    publish.exchange
                };
                let queue = queues.get_mut(name.as_str());
                let is_returned = queue.is_none() && publish.mandatory;
                queue.into_iter().for_each(|queue| queue.extend(frame.content.clone()));
                content = frame.content;
                is_returned.then(|| method!(Basic basic::Return))
            }
            Basic(
                B::Ack(basic::Ack { delivery_tag, .. }) | B::Nack(basic::Nack { delivery_tag, .. }),
            ) if self.released.remove(&delivery_tag) => None,
            Basic(B::Ack(ack)) => {
                self.settle(ack.delivery_tag)?;
                self.unacked.retain(|tag, _| !ack.multiple || *tag > ack.delivery_tag);
                None
            }
            Basic(
                B::Reject(basic::Reject { delivery_tag, requeue: again })
                | B::Nack(basic::Nack { delivery_tag, requeue: again, multiple: false }),
            ) => {
                let taken = Some(self.settle(delivery_tag)?).filter(|_| again);
                taken.into_iter().for_each(|taken| requeue(queues, taken));
                None
            }
            Basic(B::Qos(qos)) => {
                self.prefetch = qos.prefetch_count.into();
                Some(method!(Basic basic::QosOk))
            }
            Basic(B::Consume(consume)) => {
                let (consumer_tag, nowait) = (consume.consumer_tag.clone(), consume.nowait);
                let before = self.consumer.replace(consume);
                ensure(before.is_none(), || "a lane was given two consumers".into())?;
                (!nowait).then(|| method!(Basic basic::ConsumeOk { consumer_tag }))
            }
            Basic(B::Cancel(basic::Cancel { consumer_tag, nowait })) => {
                self.consumer = None;
                (!nowait).then(|| method!(Basic basic::CancelOk { consumer_tag }))
            }
            Basic(B::Get(get)) => {
                content = queues.get_mut(get.queue.as_str()).and_then(VecDeque::pop_front);
                Some(content.clone().map_or(method!(Basic basic::GetEmpty), |content| {
                    self.last_tag += 1;
                    self.unacked.insert(self.last_tag, (get.queue.to_string(), content));
                    method!(Basic basic::GetOk { delivery_tag: self.last_tag, routing_key: get.queue })
                }))
            }
            Queue(Q::Declare(queue::Declare { queue, .. })) => {
                queues.entry(queue.to_string()).or_default();
                Some(method!(Queue queue::DeclareOk { queue }))
            }
            Queue(Q::Delete(delete)) => {
                queues.remove(delete.queue.as_str());
                Some(method!(Queue queue::DeleteOk))
            }
            other => plain_reply(other)?,
        };
        Ok(reply.map(|method| Frame { channel: frame.channel, method, content }))
    }

    fn push(&mut self, number: u16, queues: &mut Queues, events: &mut VecDeque<Event>) {
        if !self.unconfirmed.is_empty() {
            let (delivery_tag, multiple) = (self.published, self.unconfirmed.len() > 1);
            let ack = Frame::new(number, method!(Basic basic::Ack { delivery_tag, multiple }));
            events.push_back(Event::Confirm(ack, std::mem::take(&mut self.unconfirmed)));
        }
        let Some(consume) = self.consumer.as_ref().filter(|one| !is_for_replies(one)) else {
            return;
        };
        let Some(queue) = queues.get_mut(consume.queue.as_str()) else {
            let consumer_tag = self.consumer.take().unwrap().consumer_tag;
            let cancel = method!(Basic basic::Cancel { consumer_tag, nowait: true });
            return events.push_back(Event::Frame(Frame::new(number, cancel)));
        };
        while self.released.is_empty()
            && (self.prefetch == 0 || self.unacked.len() < self.prefetch)
            && let Some(content) = queue.pop_front()
        {
            self.last_tag += 1;
            if !consume.no_ack {
                self.unacked.insert(self.last_tag, (consume.queue.to_string(), content.clone()));
            }
            let (consumer_tag, delivery_tag) = (consume.consumer_tag.clone(), self.last_tag);
            let routing_key = consume.queue.clone();
            let method = method!(Basic basic::Deliver { consumer_tag, delivery_tag, routing_key });
            events.push_back(Event::Frame(Frame {
                channel: number,
                method,
                content: Some(content),
            }));
        }
    }
}
