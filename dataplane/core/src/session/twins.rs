//! Under exchange federation, what is published to an exchange without a link is published a second
//! time, to the pair's other cluster. That second message is a **twin**.
//!
//! A twin is made once a cluster has answered for the original. Only then is it known which cluster
//! lacks the message, so an original that fails over does not join its own twin.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};

use super::lanes::{Job, Lane, LaneId};
use super::outbox::address;
use super::properties::{HOPS, Properties, find};
use super::{LegId, Role, Session};
use crate::{Content, Frame, Place, Refusal};

/// How long no twin is sent to a cluster that has blocked or stalled, or an exchange that has refused.
const REST: Duration = Duration::from_secs(2);
/// How many times the patience a twin waits for an earlier original, and then for its own confirm.
const LONG_WAIT: u32 = 3;
/// The header `x-received-from` with one empty entry. A link takes no message that has made a hop.
const ONE_HOP: &[u8] = b"\x0fx-received-fromA\0\0\0\x05F\0\0\0\0";
/// Properties of this size fit in the smallest frame that a broker may ask for.
const SMALL_PROPERTIES: usize = 4_000;

#[derive(Debug)]
struct Twin {
    frame: Frame,
    cluster: String,
    /// The original's answer, while the client is kept waiting for it.
    answer: Option<bool>,
    made: Duration,
    sent: Duration,
}

#[derive(Debug, Default)]
pub(super) struct Twins {
    /// By the original's id.
    all: BTreeMap<u64, Twin>,
    bytes: usize,
    unsent: BTreeSet<u64>,
    /// The clusters that have missed a twin and confirmed none since, each with the end of its rest.
    doubted: BTreeMap<String, Duration>,
    /// The end of each rest, by cluster and exchange.
    refused: BTreeMap<(String, String), Duration>,
    /// The channels that may have been waiting for an answer that has now been given.
    answered: BTreeSet<u16>,
}

impl Twins {
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// In messages, and in bytes.
    pub(super) fn size(&self) -> (usize, usize) {
        (self.all.len(), self.bytes)
    }

    fn rests(&self, twin: &Twin, now: Duration) -> bool {
        let exchange = address(&twin.frame).0;
        self.doubted.get(&twin.cluster).is_some_and(|until| now < *until)
            || self.refused.keys().any(|(cluster, own)| *cluster == twin.cluster && own == exchange)
    }
}

/// What is to be done with an unsent twin.
enum Step {
    Send(LegId),
    Wait,
    GiveUp,
}

/// False if the message is left as it is, and so a link may carry it.
fn keep_off_links(content: &mut Content) -> bool {
    let marked = Properties::read(&content.properties).and_then(|properties| {
        find(properties.headers, HOPS, b'A').is_none().then_some(())?;
        properties.with_headers(&[properties.headers, ONE_HOP].concat())
    });
    let marked = marked.filter(|marked| marked.len() <= SMALL_PROPERTIES);
    marked.map(|marked| content.properties = marked.into()).is_some()
}

impl Session {
    /// While a link starts or stops, nobody knows whether it would carry a message. So the message
    /// is kept off it. Gives whether that was done, and so only a twin can cross.
    pub(super) fn avoid_changing_link(&self, frame: &mut Frame) -> bool {
        let (mut pairs, exchange) = (self.course.exchange_links.values(), address(frame).0);
        pairs.any(|links| links.changing.contains(exchange))
            && frame.content.as_mut().is_some_and(keep_off_links)
    }

    /// `cluster` has answered for a message, under the lease if it needs one.
    pub(super) fn finish_or_twin(&mut self, id: u64, cluster: &str, is_ack: bool) {
        let Some((mut frame, place)) = self.twin_for(id, cluster) else {
            return self.finish(id, is_ack);
        };
        if let AMQPClass::Basic(basic::AMQPMethod::Publish(publish)) = &mut frame.method {
            publish.mandatory = false;
        }
        let (answer, cluster) = (self.is_awaited(place).then_some(is_ack), place.name.clone());
        self.twins.bytes += frame.content.as_ref().map_or(0, Content::size);
        self.twins.all.insert(id, Twin { frame, cluster, answer, made: self.now, sent: self.now });
        self.twins.unsent.insert(id);
        if answer.is_none() {
            self.finish(id, is_ack);
        }
    }

    fn twin_for(&self, id: u64, cluster: &str) -> Option<(Frame, &Place)> {
        let pair = &self.course.place(cluster)?.pair;
        let links = self.course.exchange_links.get(pair)?;
        let message = self.outbox.messages.get(&id).filter(|message| {
            let exchange = address(&message.frame).0;
            !exchange.is_empty() && (message.avoids_links || !links.linked.contains(exchange))
        })?;
        let other = self.course.places.iter().find(|place| {
            place.pair == *pair && place.name != cluster && !message.taken_by.contains(&place.name)
        })?;
        Some((message.frame.clone(), other))
    }

    /// Whether the client's confirm waits for a twin to `place`. A single-active pair lists only its
    /// open cluster, and so never waits: the lease could end meanwhile.
    fn is_awaited(&self, place: &Place) -> bool {
        self.course.way(&place.pair).is_some_and(|way| way.clusters.contains(&place.name))
            && !self.twins.doubted.contains_key(&place.name)
            && self.is_usable(&place.name)
    }

    /// Sends the twins that can go, and gives up those that cannot.
    pub(super) fn see_to_twins(&mut self) {
        if !self.twins.is_empty() {
            self.twins.refused.retain(|_, until| self.now < *until);
            self.twins.doubted.retain(|cluster, _| self.course.place(cluster).is_some());
            self.close_late_twin_lanes();
            for id in self.twins.unsent.clone() {
                match self.next_step(id) {
                    Step::Send(leg) if self.send_twin(leg, id).is_some() => {}
                    Step::Wait => {}
                    _ => self.end_twin(id, false),
                }
            }
        }
        std::mem::take(&mut self.twins.answered).into_iter().for_each(|number| self.work(number));
    }

    fn next_step(&mut self, id: u64) -> Step {
        let twin = self.twins.all.get(&id).filter(|twin| !self.twins.rests(twin, self.now));
        let Some(twin) = twin else { return Step::GiveUp };
        let (cluster, age) = (twin.cluster.clone(), self.now.saturating_sub(twin.made));
        let must_wait = age < self.terms.patience * LONG_WAIT && self.follows_original(id, twin);
        let is_open = self.course.place(&cluster).is_some_and(|place| !place.blocked);
        let leg = is_open.then(|| self.connect(&cluster, Role::Publishing)).flatten();
        let leg = leg.filter(|leg| {
            !self.is_stalled(*leg) && self.legs.get(leg).is_some_and(|leg| leg.blocked.is_none())
        });
        let can_catch_up = || {
            self.has_declarations(&cluster)
                || self.leg(&cluster, Role::Consuming).is_some_and(|(leg, _)| !self.is_stalled(leg))
        };
        match leg.map(|_| self.ready_leg(&cluster)) {
            Some(Some(_)) if must_wait => Step::Wait,
            Some(Some(leg)) => Step::Send(leg),
            Some(None) if (must_wait || age < self.terms.patience) && can_catch_up() => Step::Wait,
            _ => {
                self.twins.doubted.entry(cluster).or_default();
                Step::GiveUp
            }
        }
    }

    /// Whether an earlier message of its channel is unconfirmed. A broker confirms out of order.
    fn follows_original(&self, id: u64, twin: &Twin) -> bool {
        let Some(place) = self.course.place(&twin.cluster) else { return false };
        let job = self.publishing_job(&twin.frame);
        let legs = self.legs.values().filter(|leg| leg.pair == place.pair);
        let mut lanes = legs.filter_map(|leg| leg.lanes.get(leg.jobs.get(&job)?));
        lanes.any(|lane| lane.sent.1.values().next().is_some_and(|first| *first < id))
    }

    fn send_twin(&mut self, leg: LegId, id: u64) -> Option<()> {
        let twin = self.twins.all.get_mut(&id)?;
        twin.sent = self.now;
        let frame = twin.frame.clone();
        // A broker takes a direct request only on a channel that consumes the replies.
        let has_replies = self.sending(frame.channel).is_some_and(|own| own.reply_tag.is_some());
        let lane = self.publishing_lane(leg, Job::Twins(has_replies.then_some(frame.channel)))?;
        self.put_on(lane, id, frame)?;
        self.twins.unsent.remove(&id);
        Some(())
    }

    fn close_late_twin_lanes(&mut self) {
        let (now, patience) = (self.now, self.terms.patience);
        for id in self.lanes(|job| matches!(job, Job::Twins(_))) {
            let Some(leg) = self.legs.get(&id.leg) else { continue };
            let first = leg.lanes.get(&id.number).and_then(|lane| lane.sent.1.values().next());
            let Some(oldest) = first.and_then(|first| self.twins.all.get(first)) else { continue };
            // The leg's progress lies ahead while a large message is under way.
            let is_late = now >= leg.progress + patience
                || now >= leg.progress.max(oldest.sent + patience * LONG_WAIT);
            if is_late || leg.blocked.is_some() {
                self.twins.doubted.insert(leg.cluster.clone(), now + REST);
                self.close_lane(id);
            }
        }
    }

    /// A broker has answered for those twins.
    pub(super) fn on_twins_confirmed(&mut self, cluster: &str, ids: Vec<u64>, is_ack: bool) {
        self.twins.doubted.remove(cluster);
        ids.into_iter().for_each(|id| self.end_twin(id, is_ack));
        self.see_to_twins();
        self.see_to_phase();
    }

    /// The broker took none after the one that it refused, and its text names that one's exchange.
    /// So the later ones for other exchanges are left on the lane, to be sent again.
    pub(super) fn on_twin_refused(&mut self, id: LaneId, lane: &mut Lane, refusal: &Refusal) {
        let mut is_past = false;
        for (tag, own) in lane.sent.1.clone() {
            let Some(twin) = self.twins.all.get(&own) else { continue };
            let exchange = address(&twin.frame).0;
            let is_named = refusal.text.contains(&format!("exchange '{exchange}'"));
            if is_named {
                let key = (twin.cluster.clone(), exchange.to_owned());
                self.twins.refused.insert(key, self.now + REST);
            }
            is_past |= is_named;
            if is_named || !is_past {
                lane.sent.1.remove(&tag);
                self.legs.entry(id.leg).and_modify(|leg| leg.unconfirmed -= 1);
                self.end_twin(own, false);
            }
        }
    }

    /// A lane has gone with twins unconfirmed.
    pub(super) fn take_back_twins(&mut self, leg: LegId, lane: Lane) {
        // The lane of a client's channel closes with that, and the broker has then read it all.
        let is_shared = lane.job.channel().is_none();
        for id in lane.sent.1.into_values() {
            self.legs.entry(leg).and_modify(|leg| leg.unconfirmed -= 1);
            let Some(Twin { cluster, made, .. }) = self.twins.all.get(&id) else { continue };
            if self.is_suspect(cluster) {
                self.twins.doubted.insert(cluster.clone(), self.now + REST);
            }
            if is_shared && self.now < *made + self.terms.patience * LONG_WAIT {
                self.twins.unsent.insert(id);
            } else {
                self.end_twin(id, false);
            }
        }
    }

    fn end_twin(&mut self, id: u64, is_made: bool) {
        self.twins.unsent.remove(&id);
        let Some(Twin { frame, answer, .. }) = self.twins.all.remove(&id) else { return };
        self.twins.bytes -= frame.content.as_ref().map_or(0, Content::size);
        self.figures.uncopied += u64::from(!is_made);
        if let Some(is_ack) = answer {
            self.finish(id, is_ack);
            self.twins.answered.insert(frame.channel);
        }
    }
}
