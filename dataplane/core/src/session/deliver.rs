//! Consumers: each reads every cluster, and their deliveries are merged under its prefetch.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};
use amq_protocol::types::ShortString;

use super::channel::Channel;
use super::copies::{Fate, TRIAL_PREFETCH};
use super::crossed;
use super::lanes::{Asker, Job, LaneId};
use super::memory::RETRY_PAUSE;
use super::{Action, LegId, Role, Session};
use crate::{Content, Frame, Place, Refusal};

/// What the clusters may have sent beyond a connection's prefetch.
const HELD_BYTES: usize = 512 << 20;

/// A delivery as its broker knows it. If the lane has gone, the broker has taken the message back.
type Source = (LaneId, u64);

/// A delivery that the client has yet to answer for.
#[derive(Debug)]
struct Handed {
    source: Source,
    /// The serial of its consumer, if it was not a get.
    consumer: Option<u64>,
    at: Duration,
}

/// How a delivery is settled. From RabbitMQ 4.3 a reject counts towards a quorum queue's delivery
/// limit, and a nack does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verb {
    Ack,
    Nack { requeue: bool },
    Reject { requeue: bool },
}

/// For what the client has not refused. A broker treats `basic.recover` so too.
const GIVE_BACK: Verb = Verb::Nack { requeue: true };

/// What a channel has been given.
#[derive(Debug, Default)]
pub(super) struct Inbox {
    last_tag: u64,
    /// By the tag that the client knows.
    unsettled: BTreeMap<u64, Handed>,
    consumers: BTreeMap<String, Consumer>,
    /// For each new consumer.
    prefetch: u16,
    /// For the channel as a whole.
    shared_prefetch: u16,
}

#[derive(Debug)]
struct Consumer {
    serial: u64,
    consume: basic::Consume,
    prefetch: u16,
    unsettled: usize,
    /// Each cluster sends up to the prefetch, and the client must see no more than that in all.
    held: VecDeque<(Source, basic::Deliver, Content)>,
    held_bytes: usize,
    is_ending: bool,
}

/// An acknowledgement, or a refusal, of some deliveries.
#[derive(Debug)]
pub(super) struct Settlement {
    deliveries: BTreeMap<u64, Handed>,
    verb: Verb,
}

impl Inbox {
    pub(super) fn is_settled(&self) -> bool {
        self.unsettled.is_empty()
    }

    /// When the client was given the oldest delivery that it still has from `lane`.
    pub(super) fn oldest_from(&self, lane: LaneId) -> Option<Duration> {
        self.unsettled.values().find(|handed| handed.source.0 == lane).map(|handed| handed.at)
    }

    /// The queues that it consumes.
    pub(super) fn queues(&self) -> impl Iterator<Item = &str> {
        self.consumers.values().map(|consumer| consumer.consume.queue.as_str())
    }

    /// Takes the deliveries that an ack, nack or reject names.
    pub(super) fn take(&mut self, method: &AMQPClass) -> Result<Settlement, String> {
        let (tag, multiple, verb) = match method {
            AMQPClass::Basic(basic::AMQPMethod::Ack(ack)) => {
                (ack.delivery_tag, ack.multiple, Verb::Ack)
            }
            AMQPClass::Basic(basic::AMQPMethod::Nack(nack)) => {
                (nack.delivery_tag, nack.multiple, Verb::Nack { requeue: nack.requeue })
            }
            AMQPClass::Basic(basic::AMQPMethod::Reject(reject)) => {
                (reject.delivery_tag, false, Verb::Reject { requeue: reject.requeue })
            }
            _ => (0, false, Verb::Ack),
        };
        let tags = match (tag, multiple) {
            (0, true) => 0..=u64::MAX,
            _ if !self.unsettled.contains_key(&tag) => {
                return Err(format!("unknown delivery tag {tag}"));
            }
            (_, true) => 0..=tag,
            (_, false) => tag..=tag,
        };
        Ok(Settlement { deliveries: self.unsettled.extract_if(tags, |_, _| true).collect(), verb })
    }

    pub(super) fn take_all(&mut self) -> Settlement {
        Settlement { deliveries: std::mem::take(&mut self.unsettled), verb: GIVE_BACK }
    }

    pub(super) fn put_back(&mut self, settlement: Settlement) {
        self.unsettled.extend(settlement.deliveries);
    }

    pub(super) fn next_tag(&mut self) -> u64 {
        self.last_tag += 1;
        self.last_tag
    }
}

impl Session {
    /// Whether consumers read it. With none of those in reach, they read what else there is.
    pub(super) fn reads(&self, place: &Place) -> bool {
        let mut listed =
            self.course.places.iter().filter(|other| other.consume && other.pair == place.pair);
        let in_reach = |place: &Place| {
            self.leg(&place.name, Role::Consuming)
                .is_some_and(|(id, leg)| leg.is_open || !self.is_stalled(id))
        };
        place.consume || !listed.any(in_reach)
    }

    pub(super) fn set_prefetch(&mut self, number: u16, qos: &basic::Qos) {
        let Some(Channel { inbox, .. }) = self.channels.get_mut(&number) else { return };
        *(if qos.global { &mut inbox.shared_prefetch } else { &mut inbox.prefetch }) =
            qos.prefetch_count;
        // Or a consumer that began without a limit would have its whole queue held here.
        for lane in self.lanes(|job| {
            qos.global
                && self.course.access.is_none()
                && matches!(job, Job::Consume(own, _) if *own == number)
        }) {
            self.send(lane, AMQPClass::Basic(basic::AMQPMethod::Qos(qos.clone())));
        }
        self.tell(number, AMQPClass::Basic(basic::AMQPMethod::QosOk(basic::QosOk {})));
        self.hand_over(number);
    }

    pub(super) fn check_tag(&self, number: u16, consume: &basic::Consume) -> Result<(), Refusal> {
        let tag = consume.consumer_tag.as_str();
        match self
            .channels
            .get(&number)
            .is_some_and(|channel| channel.inbox.consumers.contains_key(tag))
        {
            true => Err(Refusal::new(
                530,
                format!("NOT_ALLOWED - attempt to reuse consumer tag '{tag}'"),
            )),
            false => Ok(()),
        }
    }

    pub(super) fn consume_on(
        &mut self,
        leg: LegId,
        number: u16,
        consume: &basic::Consume,
        asker: Asker,
    ) {
        let (Some(channel), Some(found)) = (self.channels.get(&number), self.legs.get(&leg)) else {
            return;
        };
        let (inbox, mut consume) = (&channel.inbox, consume.clone());
        let own = inbox
            .consumers
            .get(consume.consumer_tag.as_str())
            .map_or(inbox.prefetch, |consumer| consumer.prefetch);
        // A topic's queue is a quorum queue, and a broker refuses to serve one under a channel's limit.
        let (is_far, limit) = (self.is_far_leg(leg), inbox.shared_prefetch);
        let (folded, shared) = if self.course.access.is_some() { (limit, 0) } else { (0, limit) };
        consume.no_ack &= !is_far;
        let prefetch_count = [own, folded, if is_far { TRIAL_PREFETCH } else { 0 }]
            .into_iter()
            .filter(|limit| *limit > 0)
            .min()
            .unwrap_or_default();
        self.priorities.adjust(&mut consume, &found.cluster, self.course.is_near(&found.cluster));
        let job = Job::Consume(number, consume.consumer_tag.to_string());
        let Some(lane) = self.lane_for(leg, &job).or_else(|| self.open_lane(leg, job.clone()))
        else {
            return;
        };
        self.lane_mut(lane).into_iter().for_each(|lane| lane.has_acks = !consume.no_ack);
        self.send(
            lane,
            AMQPClass::Basic(basic::AMQPMethod::Qos(basic::Qos { prefetch_count, global: false })),
        );
        // As the channel's limit, which unlike a consumer's can be raised later.
        if shared > 0 {
            let qos = basic::Qos { prefetch_count: shared, global: true };
            self.send(lane, AMQPClass::Basic(basic::AMQPMethod::Qos(qos)));
        }
        self.ask(leg, job, asker, AMQPClass::Basic(basic::AMQPMethod::Consume(consume)));
    }

    pub(super) fn begin_consumer(&mut self, number: u16, consume: basic::Consume) {
        self.count_consumed(consume.queue.as_str(), 0);
        let serial = self.next_serial();
        let Some(inbox) = self.channels.get_mut(&number).map(|channel| &mut channel.inbox) else {
            return;
        };
        let (tag, prefetch, held) =
            (consume.consumer_tag.to_string(), inbox.prefetch, VecDeque::new());
        inbox.consumers.insert(
            tag,
            Consumer {
                serial,
                consume,
                prefetch,
                unsettled: 0,
                held,
                held_bytes: 0,
                is_ending: false,
            },
        );
    }

    /// Puts each consumer on every cluster that it should read, and takes it off the others.
    pub(super) fn attach_consumers(&mut self) {
        let mut changes = Vec::new();
        for place in &self.course.places {
            let Some((id, leg)) = self.leg(&place.name, Role::Consuming) else { continue };
            let is_ready = !leg.consumer_rest.holds(self.now) && self.has_declarations(&place.name);
            for (number, channel) in &self.channels {
                for (tag, consumer) in
                    channel.inbox.consumers.iter().filter(|(_, consumer)| !consumer.is_ending)
                {
                    let is_read = !self.is_draining()
                        && self.reads_queue(place, consumer.consume.queue.as_str());
                    match self.lane_for(id, &Job::Consume(*number, tag.clone())) {
                        None if is_read && is_ready => {
                            changes.push((id, *number, consumer.consume.clone(), None))
                        }
                        lane @ Some(_) if !is_read => {
                            changes.push((id, *number, consumer.consume.clone(), lane))
                        }
                        _ => {}
                    }
                }
            }
        }
        for (leg, number, consume, lane) in changes {
            match lane {
                Some(lane) => self.cancel_on(lane, Asker::Nobody),
                None => self.consume_on(leg, number, &consume, Asker::Attach { again: false }),
            }
        }
    }

    fn cancel_on(&mut self, lane: LaneId, asker: Asker) {
        let Some(job @ Job::Consume(_, tag)) = &self.lane_mut(lane).map(|lane| lane.job.clone())
        else {
            return;
        };
        let cancel = basic::Cancel { consumer_tag: ShortString::truncated(tag), nowait: false };
        self.ask(lane.leg, job.clone(), asker, AMQPClass::Basic(basic::AMQPMethod::Cancel(cancel)));
        self.dismiss(lane);
    }

    /// Asks every cluster to cancel the consumer, and gives the legs that will answer.
    pub(super) fn cancel(&mut self, number: u16, tag: &str, asker: Asker) -> BTreeSet<LegId> {
        self.stop_awaiting_replies(number, tag);
        if let Some(consumer) = self.consumer(number, tag) {
            consumer.is_ending = true;
        }
        let job = Job::Consume(number, tag.to_owned());
        let lanes: Vec<LaneId> =
            self.leg_ids().into_iter().filter_map(|leg| self.lane_for(leg, &job)).collect();
        lanes.iter().for_each(|lane| self.cancel_on(*lane, asker));
        lanes.iter().map(|lane| lane.leg).collect()
    }

    fn consumer(&mut self, number: u16, tag: &str) -> Option<&mut Consumer> {
        self.channels.get_mut(&number)?.inbox.consumers.get_mut(tag)
    }

    pub(super) fn end_consumer(&mut self, number: u16, tag: &str) {
        let Some(consumer) =
            self.channels.get_mut(&number).and_then(|channel| channel.inbox.consumers.remove(tag))
        else {
            return;
        };
        consumer.held.into_iter().for_each(|(source, ..)| self.answer_for(source, GIVE_BACK));
        let mut others =
            self.channels.values().flat_map(|channel| channel.inbox.consumers.values());
        if others.all(|other| other.consume.queue != consumer.consume.queue) {
            self.memory.forget_if_auto_delete(consumer.consume.queue.as_str());
        }
    }

    pub(super) fn end_consumers(&mut self, number: u16) {
        let tags: Vec<String> = self
            .channels
            .get(&number)
            .into_iter()
            .flat_map(|channel| channel.inbox.consumers.keys().cloned())
            .collect();
        tags.iter().for_each(|tag| self.end_consumer(number, tag));
    }

    /// A broker cancels a consumer when its queue is deleted, but also when that moves or its
    /// broker stops. Asking again tells which. A timeout must not be undone in that way.
    pub(super) fn on_cancelled(&mut self, lane: LaneId) {
        let Some(job @ Job::Consume(number, tag)) =
            &self.lane_mut(lane).map(|lane| lane.job.clone())
        else {
            return;
        };
        let is_current = self.lane_for(lane.leg, job) == Some(lane);
        let consume = self.consumer(*number, tag).map(|consumer| consumer.consume.clone());
        if is_current && consume.is_some_and(|consume| self.check_for_timeout(lane, &consume)) {
            return;
        }
        self.dismiss(lane);
        if is_current {
            self.consume_again(lane.leg, job);
        }
    }

    pub(super) fn consume_again(&mut self, leg: LegId, job: &Job) {
        let Job::Consume(number, tag) = job else { return };
        let consumer = self.consumer(*number, tag).filter(|consumer| !consumer.is_ending);
        if let Some(consume) = consumer.map(|consumer| consumer.consume.clone())
            && self.lane_for(leg, job).is_none()
        {
            self.consume_on(leg, *number, &consume, Asker::Attach { again: true });
        }
    }

    /// Gives back what came by `lane` and still waits for the consumer.
    pub(super) fn give_back_held(&mut self, number: u16, tag: &str, lane: LaneId) {
        let held = self.consumer(number, tag).into_iter().flat_map(|consumer| &consumer.held);
        let sources: Vec<Source> =
            held.map(|(source, ..)| *source).filter(|(own, _)| *own == lane).collect();
        self.forget_held(number, tag, |own| own == lane);
        sources.into_iter().for_each(|source| self.answer_for(source, GIVE_BACK));
    }

    /// Gives back a delivery that nobody is to get. While its lane still consumes it would come
    /// again at once, and so is left until that closes.
    fn turn_away(&mut self, source @ (id, _): Source) {
        let job = self.lane_mut(id).filter(|lane| lane.has_acks).map(|lane| lane.job.clone());
        if job.is_some_and(|job| self.lane_for(id.leg, &job) != Some(id)) {
            self.lane_mut(id).into_iter().for_each(|lane| lane.unsettled += 1);
            self.answer_for(source, GIVE_BACK);
        }
    }

    pub(super) fn tell_cancelled(&mut self, number: u16, tag: &str) {
        let cancel = basic::Cancel { consumer_tag: ShortString::truncated(tag), nowait: true };
        self.tell(number, AMQPClass::Basic(basic::AMQPMethod::Cancel(cancel)));
    }

    pub(super) fn not_attached(&mut self, leg: LegId, job: &Job, again: bool, refusal: &Refusal) {
        let Job::Consume(number, tag) = job else { return };
        let Some(queue) =
            self.consumer(*number, tag).map(|consumer| consumer.consume.queue.clone())
        else {
            return;
        };
        let is_alone = self.leg_ids().into_iter().all(|leg| self.lane_for(leg, job).is_none());
        let Some(found) = self.legs.get_mut(&leg) else { return };
        let is_near = self.course.is_near(&found.cluster);
        // Tandem makes a topic's queue again.
        let is_deleted = again && refusal.is_absence() && self.course.access.is_none();
        if !(is_deleted && (is_near || is_alone)) {
            if !found.consumer_rest.holds(self.now) {
                found.consumer_rest.add(self.now, RETRY_PAUSE);
            }
            // After a cancel it may be a deletion, which the other cluster is about to tell of too.
            if !again {
                self.memory.lose(&found.cluster, Some(queue.as_str()));
            }
            return;
        }
        self.cancel(*number, tag, Asker::Nobody);
        self.end_consumer(*number, tag);
        self.memory.forget_queue(queue.as_str());
        if self.terms.notify_cancel {
            self.tell_cancelled(*number, tag);
        }
    }

    pub(super) fn on_delivery(
        &mut self,
        id: LaneId,
        mut deliver: basic::Deliver,
        mut content: Content,
    ) {
        let Some(lane) = self.lane_mut(id) else { return };
        let (Some(number), has_acks) = (lane.job.channel(), lane.has_acks) else { return };
        let source = (id, deliver.delivery_tag);
        let Some(consumer) = self.consumer(number, deliver.consumer_tag.as_str()) else {
            return self.turn_away(source);
        };
        let (no_ack, queue) = (consumer.consume.no_ack, consumer.consume.queue.clone());
        // By the address that it came with: a queue link moves a message, and leaves no copy.
        let fate = self.fate(id.leg, queue.as_str(), &deliver);
        crossed::restore(&mut deliver.exchange, &mut deliver.routing_key, &mut content);
        if fate == Fate::GivenBack && has_acks {
            self.note_bound(queue.as_str());
            self.attach_consumers();
            return self.turn_away(source);
        }
        self.lane_mut(id).into_iter().for_each(|lane| lane.unsettled += usize::from(has_acks));
        if has_acks && (no_ack || fate == Fate::Dropped) {
            self.answer_for(source, Verb::Ack);
        }
        if let Some(consumer) = self.consumer(number, deliver.consumer_tag.as_str())
            && fate != Fate::Dropped
        {
            consumer.held_bytes += content.size();
            consumer.held.push_back((source, deliver, content));
            let must_wait = consumer.held.len() > 1;
            self.hand_over(number);
            let consumers =
                self.channels.values().flat_map(|channel| channel.inbox.consumers.values());
            if must_wait
                && consumers.map(|consumer| consumer.held_bytes).sum::<usize>() > HELD_BYTES
            {
                let text = "PRECONDITION_FAILED - over 512 MiB wait for this connection's consumers; lower the prefetch";
                self.fail_channel(number, Refusal::new(406, text), false);
                self.work(number);
            }
        }
    }

    /// Gives the client what its prefetch has room for.
    pub(super) fn hand_over(&mut self, number: u16) {
        let is_draining = self.is_draining();
        let Some(inbox) = self.channels.get_mut(&number).map(|channel| &mut channel.inbox) else {
            return;
        };
        let has_room = |limit: u16, taken: usize| limit == 0 || taken < limit.into();
        let mut handed = Vec::new();
        for consumer in inbox.consumers.values_mut() {
            let (no_ack, before) = (consumer.consume.no_ack, consumer.held.len());
            while no_ack
                || !is_draining
                    && has_room(consumer.prefetch, consumer.unsettled)
                    && has_room(inbox.shared_prefetch, inbox.unsettled.len())
            {
                let Some((source, deliver, content)) = consumer.held.pop_front() else { break };
                consumer.held_bytes -= content.size();
                inbox.last_tag += 1;
                if !no_ack {
                    consumer.unsettled += 1;
                    let handed = Handed { source, consumer: Some(consumer.serial), at: self.now };
                    inbox.unsettled.insert(inbox.last_tag, handed);
                }
                let method = AMQPClass::Basic(basic::AMQPMethod::Deliver(basic::Deliver {
                    delivery_tag: inbox.last_tag,
                    ..deliver
                }));
                self.actions.push(Action::Client(Frame {
                    channel: number,
                    method,
                    content: Some(content),
                }));
            }
            let count = (before - consumer.held.len()) as u64;
            handed.extend((count > 0).then(|| (consumer.consume.queue.clone(), count)));
        }
        handed.into_iter().for_each(|(queue, count)| self.count_consumed(queue.as_str(), count));
    }

    pub(super) fn on_got(
        &mut self,
        number: u16,
        lane: LaneId,
        mut got: basic::GetOk,
        mut content: Content,
        no_ack: bool,
    ) {
        crossed::restore(&mut got.exchange, &mut got.routing_key, &mut content);
        let source = (lane, got.delivery_tag);
        self.lane_mut(lane).into_iter().for_each(|lane| lane.unsettled += 1);
        let Some(inbox) = self.channels.get_mut(&number).map(|channel| &mut channel.inbox) else {
            return;
        };
        let delivery_tag = inbox.next_tag();
        if no_ack {
            self.answer_for(source, Verb::Ack);
        } else {
            inbox.unsettled.insert(delivery_tag, Handed { source, consumer: None, at: self.now });
        }
        let method =
            AMQPClass::Basic(basic::AMQPMethod::GetOk(basic::GetOk { delivery_tag, ..got }));
        self.actions.push(Action::Client(Frame {
            channel: number,
            method,
            content: Some(content),
        }));
    }

    /// A slow cluster has answered a get that another had answered.
    pub(super) fn on_late_answer(&mut self, lane: LaneId, answer: Result<Frame, Refusal>) {
        if let Ok(Frame { method: AMQPClass::Basic(basic::AMQPMethod::GetOk(got)), .. }) = answer {
            self.lane_mut(lane).into_iter().for_each(|lane| lane.unsettled += 1);
            self.answer_for((lane, got.delivery_tag), GIVE_BACK);
        }
    }

    pub(super) fn settle(&mut self, number: u16, Settlement { deliveries, verb }: Settlement) {
        let mut tags: BTreeMap<LaneId, Vec<u64>> = BTreeMap::new();
        for Handed { source: (lane, tag), consumer: serial, .. } in deliveries.into_values() {
            let mut consumers = self
                .channels
                .get_mut(&number)
                .into_iter()
                .flat_map(|channel| channel.inbox.consumers.values_mut());
            if let Some(consumer) = consumers.find(|consumer| Some(consumer.serial) == serial) {
                consumer.unsettled -= 1;
            }
            tags.entry(lane).or_default().push(tag);
        }
        for (lane, tags) in tags {
            match (tags.as_slice(), verb) {
                ([_, .., last], Verb::Ack) if self.come_next(lane, &tags) => {
                    let ack = basic::Ack { delivery_tag: *last, multiple: true };
                    self.send_answer(lane, basic::AMQPMethod::Ack(ack), &tags);
                }
                _ => tags.into_iter().for_each(|tag| self.answer_for((lane, tag), verb)),
            }
        }
        self.hand_over(number);
    }

    /// Whether one acknowledgement of the last of `tags` would settle those and no other. It costs a
    /// broker far less than one for each.
    fn come_next(&mut self, lane: LaneId, tags: &[u64]) -> bool {
        self.lane_mut(lane).is_some_and(|lane| {
            let (count, highest) = lane.settled;
            count == highest && tags.iter().zip(count + 1..).all(|(tag, next)| *tag == next)
        })
    }

    fn answer_for(&mut self, (id, delivery_tag): Source, verb: Verb) {
        let method = match verb {
            Verb::Ack => basic::AMQPMethod::Ack(basic::Ack { delivery_tag, multiple: false }),
            Verb::Nack { requeue } => {
                basic::AMQPMethod::Nack(basic::Nack { delivery_tag, multiple: false, requeue })
            }
            Verb::Reject { requeue } => {
                basic::AMQPMethod::Reject(basic::Reject { delivery_tag, requeue })
            }
        };
        self.send_answer(id, method, &[delivery_tag]);
    }

    /// The tag of a lane that has gone is never sent anywhere.
    fn send_answer(&mut self, id: LaneId, method: basic::AMQPMethod, tags: &[u64]) {
        let Some(lane) = self.lane_mut(id) else { return };
        lane.unsettled = lane.unsettled.saturating_sub(tags.len());
        lane.settled =
            tags.iter().fold(lane.settled, |(count, highest), tag| (count + 1, highest.max(*tag)));
        let is_last = lane.unsettled == 0;
        self.send(id, AMQPClass::Basic(method));
        if is_last {
            self.close_if_spent(id);
        }
    }

    /// The broker delivers again what came by a lane that has gone.
    pub(super) fn forget_held(
        &mut self,
        number: u16,
        tag: &str,
        has_gone: impl Fn(LaneId) -> bool,
    ) {
        if let Some(consumer) = self.consumer(number, tag) {
            consumer.held.retain(|((lane, _), ..)| !has_gone(*lane));
            consumer.held_bytes = consumer.held.iter().map(|(.., content)| content.size()).sum();
        }
    }
}
