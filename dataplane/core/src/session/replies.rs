//! Direct reply-to.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};
use amq_protocol::types::ShortString;

use super::lanes::LaneId;
use super::{LegId, Role, Session};
use crate::Refusal;

/// The pseudo-queue of direct reply-to.
pub(super) const REPLY_TO: &str = "amq.rabbitmq.reply-to";
/// After this long, nobody is taken to wait for a reply any more.
const REPLY_LIMIT: Duration = Duration::from_secs(60);
const REQUESTS: usize = 10_000;

/// When each request was sent whose reply is to come by one leg.
#[derive(Debug, Default)]
pub(super) struct Requests(VecDeque<Duration>);

impl Requests {
    pub(super) fn sent(&mut self, now: Duration) {
        if self.0.len() == REQUESTS {
            self.0.pop_front();
        }
        self.0.push_back(now);
    }

    /// A reply is taken for the newest's, so that one which never comes grows old.
    pub(super) fn answered(&mut self) {
        self.0.pop_back();
    }

    fn awaited(&self, now: Duration) -> usize {
        self.0.iter().filter(|sent| now < **sent + REPLY_LIMIT).count()
    }
}

impl Session {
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
                self.lanes(|job| job.publishes() && job.channel() == Some(number))
                    .into_iter()
                    .for_each(|lane| self.consume_replies(lane, &tag));
                return Ok(());
            }
        };
        Err(Refusal::new(406, format!("PRECONDITION_FAILED - {mistake}")))
    }

    pub(super) fn consume_replies(&mut self, lane: LaneId, tag: &str) {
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
        for lane in self.lanes(|job| job.publishes() && job.channel() == Some(number)) {
            let cancel = basic::Cancel { consumer_tag: ShortString::truncated(tag), nowait: true };
            self.send(lane, AMQPClass::Basic(basic::AMQPMethod::Cancel(cancel)));
        }
    }

    /// No reply can come by that leg. Requests that are `repeated` will get theirs by another.
    pub(super) fn lose_replies(&mut self, leg: LegId, number: u16, repeated: usize) {
        let lost = self.sending(number).and_then(|sending| sending.requests.remove(&leg));
        if lost.is_some_and(|requests| requests.awaited(self.now) > repeated) {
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
