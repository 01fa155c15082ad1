//! The client's messages, each kept until a broker has confirmed it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic, confirm};

use super::lanes::{Job, LaneId};
use super::legs::Penalty;
use super::outbox::{Message, address};
use super::replies::{REPLY_TO, Requests};
use super::{Action, LegId, Role, Session};
use crate::{Content, Frame};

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
    pub(super) reply_tag: Option<String>,
    pub(super) requests: BTreeMap<LegId, Requests>,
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
    pub(super) fn sending(&mut self, number: u16) -> Option<&mut Sending> {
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
        let avoids_links = self.avoid_changing_link(&mut frame);
        let Some(sending) = self.sending(frame.channel) else { return };
        sending.count += 1;
        sending.in_flight += only_to.len();
        sending
            .copies
            .extend((only_to.len() > 1).then_some((sending.count, (only_to.len(), false))));
        let (number, sent) = (sending.count, self.now);
        let messages = only_to.into_iter().map(|only_to| Message {
            frame: frame.clone(),
            number,
            only_to,
            taken_by: BTreeSet::new(),
            avoids_links,
            sent,
        });
        let ids: Vec<u64> = messages.map(|message| self.outbox.add(message)).collect();
        match self.course.access {
            Some(_) => {
                self.outbox.held.entry(address(&frame).0.to_owned()).or_default().extend(ids)
            }
            None => self.dispatch(ids),
        }
    }

    /// Sends what waits and has somewhere to go.
    pub(super) fn pump(&mut self) {
        let mut ready = Vec::new();
        for track in self.outbox.tracks.values_mut().filter(|track| !track.rest.holds(self.now)) {
            let route = track
                .route
                .filter(|id| self.legs.get(id).is_some_and(|leg| track.permits(&leg.cluster)));
            if let Some(leg) = route {
                ready.extend(std::mem::take(&mut track.unsent).into_iter().map(|id| (leg, id)));
            }
        }
        for id in self.outbox.copies.clone() {
            let cluster = self.outbox.messages.get(&id).and_then(|message| message.only_to.clone());
            let cluster =
                cluster.filter(|name| self.course.place(name).is_some_and(|place| !place.blocked));
            match cluster.and_then(|cluster| self.connect(&cluster, Role::Publishing)) {
                Some(leg) if !self.is_stalled(leg) => {
                    ready.extend(self.legs.get(&leg).filter(|leg| leg.is_open).map(|_| (leg, id)))
                }
                _ => self.finish(id, false),
            }
        }
        ready.sort_by_key(|(_, id)| *id);
        for (leg, id) in ready {
            if self.transmit(leg, id).is_none() {
                self.enqueue(id);
            }
        }
    }

    /// Each topic has a lane of its own, so that a broker which refuses one repeats no other's messages.
    pub(super) fn publishing_job(&self, frame: &Frame) -> Job {
        let topic = self.course.access.as_ref().map_or("", |_| address(frame).0);
        Job::Publish(frame.channel, topic.to_owned())
    }

    pub(super) fn publishing_lane(&mut self, leg: LegId, job: Job) -> Option<LaneId> {
        if let Some(lane) = self.lane_for(leg, &job) {
            return Some(lane);
        }
        let (number, lane) = (job.channel(), self.open_lane(leg, job)?);
        self.send(
            lane,
            AMQPClass::Confirm(confirm::AMQPMethod::Select(confirm::Select { nowait: true })),
        );
        if let Some(tag) = number.and_then(|number| self.sending(number)?.reply_tag.clone()) {
            self.consume_replies(lane, &tag);
        }
        Some(lane)
    }

    fn transmit(&mut self, leg: LegId, id: u64) -> Option<()> {
        let (message, now) = (self.outbox.messages.get_mut(&id)?, self.now);
        message.sent = now;
        let frame = message.frame.clone();
        let lane = self.publishing_lane(leg, self.publishing_job(&frame))?;
        let (number, content) = (frame.channel, frame.content.clone().unwrap_or_default());
        self.put_on(lane, id, frame)?;
        self.outbox.copies.remove(&id);
        if let Some(sending) = self.sending(number).filter(|sending| sending.reply_tag.is_some())
            && content.properties.windows(REPLY_TO.len()).any(|part| part == REPLY_TO.as_bytes())
        {
            sending.requests.entry(leg).or_default().sent(now);
        }
        Some(())
    }

    /// Publishes on the lane, which then owes a confirm for `id`.
    pub(super) fn put_on(&mut self, lane: LaneId, id: u64, frame: Frame) -> Option<()> {
        let (leg, now) = (lane.leg, self.now);
        let (count, unconfirmed) = &mut self.lane_mut(lane)?.sent;
        *count += 1;
        unconfirmed.insert(*count, id);
        let size = frame.content.as_ref().map_or(0, Content::size);
        self.legs.entry(leg).and_modify(|leg| {
            // A large message is given the time that it takes at 10 MB a second.
            let started = if leg.unconfirmed == 0 { now } else { leg.progress };
            let transfer = Duration::from_micros(size as u64 / 10);
            leg.progress = if size > 1 << 20 { started.max(now + transfer) } else { started };
            leg.unconfirmed += 1;
        });
        self.actions.push(Action::Leg(leg, Frame { channel: lane.number, ..frame }));
        Some(())
    }

    pub(super) fn on_confirm(&mut self, lane: LaneId, tag: u64, multiple: bool, is_ack: bool) {
        let Some(found) = self.lane_mut(lane) else { return };
        let (number, tags) = (found.job.channel(), if multiple { 0..=tag } else { tag..=tag });
        let ids: Vec<u64> = found.sent.1.extract_if(tags, |_, _| true).map(|(_, id)| id).collect();
        let are_twins = matches!(found.job, Job::Twins(_));
        let Some(leg) = self.legs.get_mut(&lane.leg) else { return };
        leg.unconfirmed -= ids.len();
        leg.progress = if leg.unconfirmed == 0 { self.now } else { leg.progress.max(self.now) };
        let cluster = leg.cluster.clone();
        if are_twins {
            return self.on_twins_confirmed(&cluster, ids, is_ack);
        }
        self.outbox.suspects.remove(&cluster);
        let newest = ids.last().and_then(|id| self.outbox.messages.get(id));
        leg.confirmed_up_to =
            leg.confirmed_up_to.max(newest.map(|message| message.sent).unwrap_or_default());
        let track = self.outbox.tracks.get_mut(&leg.pair);
        let is_leased = track.is_none_or(|track| {
            track.rest = Penalty::default();
            track.permits(&leg.cluster)
        });
        let unleased = (is_ack && !is_leased).then(|| (leg.pair.clone(), leg.cluster.clone()));
        if leg.blocked.is_none()
            && unleased.is_none()
            && self.outbox.is_blocked
            && self.block_reason().is_none()
        {
            self.set_blocked(None);
        }
        for id in ids {
            let is_copy =
                self.outbox.messages.get(&id).is_none_or(|message| message.only_to.is_some());
            match unleased.clone().filter(|_| !is_copy) {
                Some(place) => _ = self.outbox.unleased.insert(id, place),
                None => self.finish_or_twin(id, &cluster, is_ack),
            }
        }
        self.see_to_twins();
        number.into_iter().for_each(|number| self.work(number));
        self.see_to_phase();
    }

    /// Passes on the confirms that have a lease again, and sends again those that never will.
    pub(super) fn release_unleased(&mut self) {
        for (id, (pair, cluster)) in self.outbox.unleased.clone() {
            let track = self.outbox.tracks.get(&pair);
            if track.is_some_and(|track| track.permits(&cluster)) {
                self.finish_or_twin(id, &cluster, true);
            } else if track
                .and_then(|track| track.lease.as_ref())
                .is_none_or(|(open, _)| *open != cluster)
            {
                self.outbox.unleased.remove(&id);
                self.outbox.messages.entry(id).and_modify(|own| _ = own.taken_by.insert(cluster));
                self.enqueue(id);
                self.figures.resent += 1;
            }
        }
    }

    pub(super) fn finish(&mut self, id: u64, mut is_ack: bool) {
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
        if self.course.access.is_some() {
            self.usage.entry(address(&frame).0.to_owned()).or_default().published +=
                u64::from(is_ack);
        }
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
            channel.sending.requests.entry(lane.leg).and_modify(Requests::answered);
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
                Some(_) => {
                    repeated += 1;
                    self.enqueue(id);
                }
                None => {}
            }
        }
        self.figures.resent += repeated as u64;
        self.lose_replies(leg, number, repeated);
    }

    pub(super) fn discard_publishes(&mut self, number: u16) {
        self.outbox.discard(number);
        self.sending(number).into_iter().for_each(|sending| sending.in_flight = 0);
    }
}
