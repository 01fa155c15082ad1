//! The client's messages, each kept until a broker has confirmed it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic, confirm};
use amq_protocol::types::ShortString;

use super::lanes::{Job, LaneId};
use super::legs::Penalty;
use super::{Action, LegId, Role, Session};
use crate::{Content, Frame, Refusal};

/// The pseudo-queue of direct reply-to.
pub(super) const REPLY_TO: &str = "amq.rabbitmq.reply-to";
/// After this long, nobody is taken to wait for a reply any more.
const REPLY_LIMIT: Duration = Duration::from_secs(60);

#[derive(Debug)]
struct Message {
    frame: Frame,
    /// Its place among its channel's publishes, from 1.
    number: u64,
    /// Set for a copy that is for this cluster or none.
    only_to: Option<String>,
}

#[derive(Debug, Default)]
pub(super) struct Outbox {
    /// By an id that rises.
    messages: BTreeMap<u64, Message>,
    last_id: u64,
    bytes: usize,
    /// How many are copies for one cluster.
    copies: usize,
    unsent: BTreeSet<u64>,
    /// Those that this cluster confirmed while there was no lease on it.
    unleased: BTreeMap<u64, String>,
    /// The leg that takes new messages, and the cluster that last did.
    pub(super) route: Option<LegId>,
    pub(super) last_cluster: Option<String>,
    /// Since when messages have waited with no leg to take them.
    pub(super) stuck_since: Option<Duration>,
    /// The clusters that have blocked or stalled lately.
    pub(super) suspects: BTreeMap<String, Penalty>,
    /// For a single-active pair: its name, the cluster last open, and whether that is leased now.
    pub(super) lease: Option<(String, String, bool)>,
    pub(super) is_blocked: bool,
}

impl Outbox {
    pub(super) fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    /// In messages, and in bytes.
    pub(super) fn size(&self) -> (usize, usize) {
        (self.messages.len(), self.bytes)
    }

    pub(super) fn has_unsent(&self) -> bool {
        self.unsent
            .iter()
            .any(|id| self.messages.get(id).is_some_and(|message| message.only_to.is_none()))
    }

    fn remove(&mut self, id: u64) -> Option<Message> {
        self.unsent.remove(&id);
        self.unleased.remove(&id);
        let message = self.messages.remove(&id)?;
        self.copies -= usize::from(message.only_to.is_some());
        self.bytes -= message.frame.content.as_ref().map_or(0, Content::size);
        Some(message)
    }

    pub(super) fn permits(&self, cluster: &str) -> bool {
        self.lease.as_ref().is_none_or(|(_, open, is_held)| open == cluster && *is_held)
    }
}

/// One channel's publishes.
#[derive(Debug, Default)]
pub(super) struct Sending {
    count: u64,
    /// How many there had been when the client asked for confirms.
    confirms_from: Option<u64>,
    pub(super) in_flight: usize,
    /// Whether a broker has refused one, for a transaction.
    pub(super) was_refused: bool,
    /// For a message sent as copies: how many are left, and whether any has been confirmed.
    copies: BTreeMap<u64, (usize, bool)>,
    /// The tag of its direct reply-to consumer.
    reply_tag: Option<String>,
    /// By leg, the requests whose replies will come that way, and when the last was sent.
    requests: BTreeMap<LegId, (usize, Duration)>,
}

impl Sending {
    pub(super) fn start_confirms(&mut self) {
        self.confirms_from.get_or_insert(self.count);
    }

    pub(super) fn confirms(&self) -> bool {
        self.confirms_from.is_some()
    }
}

impl Session {
    fn sending(&mut self, number: u16) -> Option<&mut Sending> {
        self.channels.get_mut(&number).map(|channel| &mut channel.sending)
    }

    pub(super) fn publish(&mut self, mut frame: Frame) {
        let mut only_to = vec![None];
        // Only the cluster that a request came from knows its reply address. The others drop it.
        if let AMQPClass::Basic(basic::AMQPMethod::Publish(publish)) = &mut frame.method
            && publish.exchange.is_empty()
            && publish.routing_key.as_str().starts_with(REPLY_TO)
        {
            publish.mandatory = false;
            only_to = self.course.places.iter().map(|place| Some(place.name.clone())).collect();
        }
        let Some(sending) = self.sending(frame.channel) else { return };
        sending.count += 1;
        sending.in_flight += only_to.len();
        sending
            .copies
            .extend((only_to.len() > 1).then_some((sending.count, (only_to.len(), false))));
        let (number, outbox) = (sending.count, &mut self.outbox);
        for only_to in only_to {
            outbox.last_id += 1;
            outbox.copies += usize::from(only_to.is_some());
            outbox.bytes += frame.content.as_ref().map_or(0, Content::size);
            outbox.unsent.insert(outbox.last_id);
            outbox
                .messages
                .insert(outbox.last_id, Message { frame: frame.clone(), number, only_to });
        }
        if self.outbox.route.is_some() { self.pump() } else { self.steer() }
    }

    /// Sends what waits and has somewhere to go.
    pub(super) fn pump(&mut self) {
        let route = self
            .outbox
            .route
            .filter(|id| self.legs.get(id).is_some_and(|leg| self.outbox.permits(&leg.cluster)));
        if route.is_none() && self.outbox.copies == 0 {
            return;
        }
        for id in self.outbox.unsent.clone() {
            let leg =
                match self.outbox.messages.get(&id).and_then(|message| message.only_to.clone()) {
                    None => route,
                    Some(cluster) => {
                        let is_usable =
                            self.course.place(&cluster).is_some_and(|place| !place.blocked);
                        let leg =
                            is_usable.then(|| self.connect(&cluster, Role::Publishing)).flatten();
                        if leg.is_none_or(|leg| self.is_stalled(leg)) {
                            self.finish(id, false);
                            continue;
                        }
                        leg.filter(|leg| self.legs.get(leg).is_some_and(|leg| leg.is_open))
                    }
                };
            leg.into_iter().for_each(|leg| self.transmit(leg, id));
        }
    }

    fn publishing_lane(&mut self, leg: LegId, number: u16) -> Option<LaneId> {
        if let Some(lane) = self.lane_for(leg, &Job::Publish(number)) {
            return Some(lane);
        }
        let lane = self.open_lane(leg, Job::Publish(number))?;
        self.send(
            lane,
            AMQPClass::Confirm(confirm::AMQPMethod::Select(confirm::Select { nowait: true })),
        );
        if let Some(tag) = self.sending(number)?.reply_tag.clone() {
            self.consume_replies(lane, &tag);
        }
        Some(lane)
    }

    fn transmit(&mut self, leg: LegId, id: u64) {
        let Some(frame) = self.outbox.messages.get(&id).map(|message| message.frame.clone()) else {
            return;
        };
        let (Some(lane), now) = (self.publishing_lane(leg, frame.channel), self.now) else {
            return;
        };
        let Some((count, unconfirmed)) = self.lane_mut(lane).map(|lane| &mut lane.sent) else {
            return;
        };
        *count += 1;
        unconfirmed.insert(*count, id);
        self.outbox.unsent.remove(&id);
        let content = frame.content.clone().unwrap_or_default();
        self.legs.entry(leg).and_modify(|leg| {
            // A large message is given the time that it takes at 10 MB a second.
            let started = if leg.unconfirmed == 0 { now } else { leg.progress };
            let transfer = Duration::from_micros(content.size() as u64 / 10);
            leg.progress =
                if content.size() > 1 << 20 { started.max(now + transfer) } else { started };
            leg.unconfirmed += 1;
        });
        if let Some(sending) =
            self.sending(frame.channel).filter(|sending| sending.reply_tag.is_some())
            && content.properties.windows(REPLY_TO.len()).any(|part| part == REPLY_TO.as_bytes())
        {
            let requests = sending.requests.entry(leg).or_default();
            *requests = (requests.0 + 1, now);
        }
        self.actions.push(Action::Leg(leg, Frame { channel: lane.number, ..frame }));
    }

    pub(super) fn on_confirm(&mut self, lane: LaneId, tag: u64, multiple: bool, is_ack: bool) {
        let Some(found) = self.lane_mut(lane) else { return };
        let (number, tags) = (found.job.channel(), if multiple { 0..=tag } else { tag..=tag });
        let ids: Vec<u64> = found.sent.1.extract_if(tags, |_, _| true).map(|(_, id)| id).collect();
        let Some(leg) = self.legs.get_mut(&lane.leg) else { return };
        leg.unconfirmed -= ids.len();
        leg.progress = if leg.unconfirmed == 0 { self.now } else { leg.progress.max(self.now) };
        self.outbox.suspects.remove(&leg.cluster);
        let unleased = (is_ack && !self.outbox.permits(&leg.cluster)).then(|| leg.cluster.clone());
        if leg.blocked.is_none() && unleased.is_none() {
            self.set_blocked(None);
        }
        for id in ids {
            let is_copy =
                self.outbox.messages.get(&id).is_none_or(|message| message.only_to.is_some());
            match unleased.clone().filter(|_| !is_copy) {
                Some(cluster) => _ = self.outbox.unleased.insert(id, cluster),
                None => self.finish(id, is_ack),
            }
        }
        number.into_iter().for_each(|number| self.work(number));
        self.see_to_phase();
    }

    /// Passes on the confirms that have a lease again, and sends again those that never will.
    pub(super) fn release_unleased(&mut self) {
        for (id, cluster) in self.outbox.unleased.clone() {
            if self.outbox.permits(&cluster) {
                self.finish(id, true);
            } else if self.outbox.lease.as_ref().is_some_and(|(_, open, _)| *open != cluster) {
                self.outbox.unleased.remove(&id);
                self.outbox.unsent.insert(id);
                self.figures.resent += 1;
            }
        }
    }

    fn finish(&mut self, id: u64, mut is_ack: bool) {
        let Some(Message { frame, number, .. }) = self.outbox.remove(id) else { return };
        let Some(sending) = self.sending(frame.channel) else { return };
        sending.in_flight -= 1;
        if let Some((left, was_confirmed)) = sending.copies.remove(&number) {
            is_ack |= was_confirmed;
            if left > 1 {
                sending.copies.insert(number, (left - 1, is_ack));
                return;
            }
        }
        sending.was_refused |= !is_ack;
        let tag = sending.confirms_from.map(|from| number - from);
        self.figures.published += u64::from(is_ack);
        let confirm = tag.map(|delivery_tag| match is_ack {
            true => basic::AMQPMethod::Ack(basic::Ack { delivery_tag, multiple: false }),
            false => basic::AMQPMethod::Nack(basic::Nack {
                delivery_tag,
                multiple: false,
                requeue: false,
            }),
        });
        confirm.into_iter().for_each(|confirm| self.tell(frame.channel, AMQPClass::Basic(confirm)));
    }

    /// A return, or a direct reply.
    pub(super) fn on_sent_back(&mut self, lane: LaneId, mut method: AMQPClass, content: Content) {
        let Some(number) = self.lane_mut(lane).and_then(|lane| lane.job.channel()) else { return };
        let Some(channel) = self.channels.get_mut(&number) else { return };
        if let AMQPClass::Basic(basic::AMQPMethod::Deliver(deliver)) = &mut method {
            if channel.sending.reply_tag.is_none() {
                return;
            }
            deliver.delivery_tag = channel.inbox.next_tag();
            channel
                .sending
                .requests
                .entry(lane.leg)
                .and_modify(|(count, _)| *count = count.saturating_sub(1));
            self.figures.consumed += 1;
        }
        self.actions.push(Action::Client(Frame {
            channel: number,
            method,
            content: Some(content),
        }));
    }

    /// A lane has gone with those messages unconfirmed.
    pub(super) fn take_back(&mut self, leg: LegId, number: u16, ids: impl Iterator<Item = u64>) {
        let mut repeated = 0;
        for id in ids {
            self.legs.entry(leg).and_modify(|leg| leg.unconfirmed -= 1);
            match self.outbox.messages.get(&id) {
                Some(Message { only_to: Some(_), .. }) => self.finish(id, false),
                Some(_) => repeated += usize::from(self.outbox.unsent.insert(id)),
                None => {}
            }
        }
        self.figures.resent += repeated as u64;
        self.lose_replies(leg, number, repeated);
    }

    pub(super) fn discard_publishes(&mut self, number: u16) {
        let ids =
            self.outbox.messages.iter().filter(|(_, message)| message.frame.channel == number);
        for id in ids.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.outbox.remove(id);
        }
        self.sending(number).into_iter().for_each(|sending| sending.in_flight = 0);
    }

    /// Replies come on the channel that made the request, and so on the publishing legs.
    pub(super) fn await_replies(
        &mut self,
        number: u16,
        consume: &basic::Consume,
    ) -> Result<(), Refusal> {
        let (Some(sending), tag) = (self.sending(number), consume.consumer_tag.to_string()) else {
            return Ok(());
        };
        let mistake = match &sending.reply_tag {
            Some(_) => "reply consumer already set",
            None if !consume.no_ack => "reply consumer cannot acknowledge",
            None => {
                sending.reply_tag = Some(tag.clone());
                self.lanes(|job| *job == Job::Publish(number))
                    .into_iter()
                    .for_each(|lane| self.consume_replies(lane, &tag));
                return Ok(());
            }
        };
        Err(Refusal::new(406, format!("PRECONDITION_FAILED - {mistake}")))
    }

    fn consume_replies(&mut self, lane: LaneId, tag: &str) {
        let (queue, consumer_tag) = (REPLY_TO.into(), ShortString::truncated(tag));
        let consume = basic::Consume {
            queue,
            consumer_tag,
            no_ack: true,
            nowait: true,
            ..Default::default()
        };
        self.send(lane, AMQPClass::Basic(basic::AMQPMethod::Consume(consume)));
    }

    pub(super) fn stop_awaiting_replies(&mut self, number: u16, tag: &str) {
        let Some(sending) =
            self.sending(number).filter(|sending| sending.reply_tag.as_deref() == Some(tag))
        else {
            return;
        };
        (sending.reply_tag, sending.requests) = (None, BTreeMap::new());
        for lane in self.lanes(|job| *job == Job::Publish(number)) {
            let cancel = basic::Cancel { consumer_tag: ShortString::truncated(tag), nowait: true };
            self.send(lane, AMQPClass::Basic(basic::AMQPMethod::Cancel(cancel)));
        }
    }

    /// No reply can come by that leg. Requests that are `repeated` will get theirs by another.
    fn lose_replies(&mut self, leg: LegId, number: u16, repeated: usize) {
        let lost = self.sending(number).and_then(|sending| sending.requests.remove(&leg));
        if lost.is_some_and(|(count, last)| count > repeated && self.now < last + REPLY_LIMIT) {
            let text = "PRECONDITION_FAILED - a direct reply was lost in a failover; send the request again";
            self.fail_channel(number, Refusal::new(406, text), false);
        }
    }

    /// A blocked cluster takes no reply.
    pub(super) fn give_up_replies(&mut self) {
        let blocked = self.course.places.iter().filter(|place| place.blocked);
        let legs: Vec<LegId> =
            blocked.filter_map(|place| Some(self.leg(&place.name, Role::Publishing)?.0)).collect();
        for leg in legs {
            let unconfirmed = self.legs.get(&leg).map_or(0, |leg| leg.unconfirmed);
            for number in
                self.channels.keys().copied().filter(|_| unconfirmed == 0).collect::<Vec<_>>()
            {
                self.lose_replies(leg, number, 0);
            }
        }
    }
}
