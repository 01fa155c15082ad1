//! The channels of a leg. Each has one job, and asks one question at a time.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic, channel};

use super::{Action, CHANNELS, LegId, Session};
use crate::{Frame, Refusal};

/// The questions that may wait for one broker, before it is given up.
const QUESTIONS: usize = 20_000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Job {
    /// Declarations, for all of the client's channels.
    Declare,
    /// One consumer of a client's channel, by its tag.
    Consume(u16, String),
    /// That channel's gets from one queue.
    Get(u16, String),
    /// Its publishes: with a key, those to one topic.
    Publish(u16, String),
    /// The twins of every channel, or of one that waits for direct replies. They are kept from the
    /// client's own publishes, since a refusal closes the lane.
    Twins(Option<u16>),
}

impl Job {
    pub(super) fn publishes(&self) -> bool {
        matches!(self, Self::Publish(..) | Self::Twins(_))
    }

    pub(super) fn channel(&self) -> Option<u16> {
        match self {
            Self::Declare => None,
            Self::Twins(number) => *number,
            Self::Consume(number, _) | Self::Get(number, _) | Self::Publish(number, _) => {
                Some(*number)
            }
        }
    }
}

/// Who wants a question's answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Asker {
    /// The operation with that id, on that channel of the client.
    Op(u16, u64),
    /// The remembered declaration with that id.
    Recall(u64),
    /// A consumer that is being put on this cluster, again if the broker has cancelled it.
    Attach {
        again: bool,
    },
    /// A consumer that the broker cancelled at that time, and that may have timed out.
    Timeout {
        since: Duration,
    },
    Nobody,
}

#[derive(Debug)]
pub(super) struct Lane {
    /// Tells it from an earlier lane with its number.
    pub(super) serial: u64,
    pub(super) job: Job,
    /// The first has been sent.
    pub(super) questions: VecDeque<(Asker, AMQPClass)>,
    /// When that was, or when the lane was asked to close.
    pub(super) asked: Duration,
    pub(super) is_closing: bool,
    /// Whether its broker waits for acknowledgements, as it may though the client sends none.
    pub(super) has_acks: bool,
    /// Its deliveries that have not been acknowledged or given back.
    pub(super) unsettled: usize,
    /// How many have been, and the highest tag among those.
    pub(super) settled: (u64, u64),
    /// The messages sent on it, and the outbox's id for each that has not been confirmed.
    pub(super) sent: (u64, BTreeMap<u64, u64>),
}

/// A lane, for as long as it lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LaneId {
    pub(super) leg: LegId,
    pub(super) number: u16,
    serial: u64,
}

impl Session {
    pub(super) fn lane_mut(&mut self, id: LaneId) -> Option<&mut Lane> {
        let lane = self.legs.get_mut(&id.leg)?.lanes.get_mut(&id.number)?;
        (lane.serial == id.serial && !lane.is_closing).then_some(lane)
    }

    pub(super) fn lane_for(&self, leg: LegId, job: &Job) -> Option<LaneId> {
        let found = self.legs.get(&leg)?;
        let number = *found.jobs.get(job)?;
        Some(LaneId { leg, number, serial: found.lanes.get(&number)?.serial })
    }

    /// Every lane whose job is as wanted, also if it no longer has it.
    pub(super) fn lanes(&self, wanted: impl Fn(&Job) -> bool) -> Vec<LaneId> {
        let lanes = self
            .legs
            .iter()
            .flat_map(|(leg, found)| found.lanes.iter().map(move |lane| (*leg, lane)));
        let lanes = lanes.filter(|(_, (_, lane))| !lane.is_closing && wanted(&lane.job));
        lanes
            .map(|(leg, (number, lane))| LaneId { leg, number: *number, serial: lane.serial })
            .collect()
    }

    pub(super) fn send(&mut self, lane: LaneId, method: AMQPClass) {
        self.actions.push(Action::Leg(lane.leg, Frame::new(lane.number, method)));
    }

    /// Opens a lane for `job`. The broker's answer is not waited for.
    pub(super) fn open_lane(&mut self, leg: LegId, job: Job) -> Option<LaneId> {
        let (serial, now) = (self.next_serial(), self.now);
        let found = self.legs.get_mut(&leg)?;
        let Some(number) = (1..=CHANNELS).find(|number| !found.lanes.contains_key(number)) else {
            let text = format!(
                "NOT_ALLOWED - a connection may have {CHANNELS} consumers and publishing channels"
            );
            self.fail(Refusal::new(530, text));
            return None;
        };
        found.jobs.insert(job.clone(), number);
        let (questions, sent) = Default::default();
        found.lanes.insert(
            number,
            Lane {
                serial,
                job,
                questions,
                asked: now,
                is_closing: false,
                has_acks: true,
                unsettled: 0,
                settled: (0, 0),
                sent,
            },
        );
        let id = LaneId { leg, number, serial };
        self.send(id, AMQPClass::Channel(channel::AMQPMethod::Open(channel::Open {})));
        Some(id)
    }

    /// The lane gets no more work, and is closed once the client has settled what came from it.
    pub(super) fn dismiss(&mut self, id: LaneId) {
        if let Some(leg) = self.legs.get_mut(&id.leg) {
            leg.jobs.retain(|_, number| *number != id.number);
        }
        self.close_if_spent(id);
    }

    pub(super) fn close_if_spent(&mut self, id: LaneId) {
        let is_spent =
            self.lane_mut(id).filter(|lane| lane.unsettled == 0 && lane.questions.is_empty());
        if is_spent
            .map(|lane| lane.job.clone())
            .is_some_and(|job| self.lane_for(id.leg, &job) != Some(id))
        {
            self.close_lane(id);
        }
    }

    /// The broker takes back what has not been acknowledged.
    pub(super) fn close_lane(&mut self, id: LaneId) {
        let now = self.now;
        let Some(lane) = self.lane_mut(id) else { return };
        let closing = Lane {
            job: lane.job.clone(),
            questions: VecDeque::new(),
            asked: now,
            is_closing: true,
            sent: Default::default(),
            ..*lane
        };
        let lane = std::mem::replace(lane, closing);
        self.legs.entry(id.leg).and_modify(|leg| leg.jobs.retain(|_, number| *number != id.number));
        self.send(id, Refusal::new(200, "Goodbye").close_channel());
        self.on_lane_lost(id.leg, lane);
    }

    /// Asks on the lane for `job`, after the questions before it.
    pub(super) fn ask(&mut self, leg: LegId, job: Job, asker: Asker, method: AMQPClass) {
        let now = self.now;
        let Some(id) = self.lane_for(leg, &job).or_else(|| self.open_lane(leg, job)) else {
            return;
        };
        let Some(lane) = self.lane_mut(id) else { return };
        lane.questions.push_back((asker, method.clone()));
        match lane.questions.len() {
            1 => {
                lane.asked = now;
                self.send(id, method);
            }
            QUESTIONS.. => self.drop_leg(leg),
            _ => {}
        }
    }

    /// Whether the leg has been waited for too long: to open, to answer, or to close a lane.
    pub(super) fn is_stalled(&self, leg: LegId) -> bool {
        let is_late = |since: Duration| self.now >= since + self.terms.patience;
        self.legs.get(&leg).is_none_or(|leg| {
            let mut waited_for =
                leg.lanes.values().filter(|lane| lane.is_closing || !lane.questions.is_empty());
            if leg.is_open {
                waited_for.any(|lane| is_late(lane.asked))
            } else {
                is_late(leg.since)
            }
        })
    }

    pub(super) fn on_lane_frame(
        &mut self,
        leg: LegId,
        Frame { channel: number, method, content }: Frame,
    ) {
        use AMQPClass::{Basic, Channel, Confirm};
        use basic::AMQPMethod as B;

        let Some(lane) = self.legs.get(&leg).and_then(|leg| leg.lanes.get(&number)) else { return };
        let (id, is_closing) = (LaneId { leg, number, serial: lane.serial }, lane.is_closing);
        let is_publishing = lane.job.publishes();
        match (method, content) {
            (close @ Channel(channel::AMQPMethod::Close(_)), _) => {
                self.send(id, Channel(channel::AMQPMethod::CloseOk(channel::CloseOk {})));
                if let Some(refusal) = Refusal::in_close(&close).filter(|_| !is_closing) {
                    self.on_lane_refused(id, refusal);
                }
            }
            (Channel(channel::AMQPMethod::CloseOk(_)), _) => {
                _ = self.legs.get_mut(&leg).map(|leg| leg.lanes.remove(&number))
            }
            _ if is_closing => return,
            (Basic(B::Ack(ack)), _) => {
                return self.on_confirm(id, ack.delivery_tag, ack.multiple, true);
            }
            (Basic(B::Nack(nack)), _) => {
                return self.on_confirm(id, nack.delivery_tag, nack.multiple, false);
            }
            (method @ Basic(B::Return(_) | B::Deliver(_)), Some(content)) if is_publishing => {
                return self.on_sent_back(id, method, content);
            }
            (Basic(B::Deliver(deliver)), Some(content)) => {
                return self.on_delivery(id, deliver, content);
            }
            (Basic(B::Cancel(_)), _) => self.on_cancelled(id),
            (Channel(_) | Confirm(_) | Basic(B::QosOk(_)), _) => return,
            (method, content) => self.on_answer(id, Frame { channel: number, method, content }),
        }
        self.tick();
    }

    fn on_answer(&mut self, id: LaneId, answer: Frame) {
        let now = self.now;
        let Some(lane) = self.lane_mut(id) else { return };
        let Some((asker, _)) = lane.questions.pop_front() else { return };
        lane.asked = now;
        if let Some((_, next)) = lane.questions.front().cloned() {
            self.send(id, next);
        }
        self.take_answer(id, asker, Ok(answer));
        self.close_if_spent(id);
    }

    fn on_lane_refused(&mut self, id: LaneId, refusal: Refusal) {
        let Some(leg) = self.legs.get_mut(&id.leg) else { return };
        let Some(mut lane) = leg.lanes.remove(&id.number) else { return };
        leg.jobs.retain(|_, number| *number != id.number);
        let (mut questions, job) = (std::mem::take(&mut lane.questions), lane.job.clone());
        let refused = questions.pop_front();
        // What follows a refused consume is its cancel, and there is nothing to cancel.
        if matches!(job, Job::Consume(..)) {
            lane.questions = std::mem::take(&mut questions);
        }
        for (asker, method) in questions {
            self.ask(id.leg, job.clone(), asker, method);
        }
        match (refused, job.channel()) {
            (Some((Asker::Attach { again }, _)), _) => {
                self.not_attached(id.leg, &job, again, &refusal)
            }
            (Some((Asker::Timeout { .. }, _)), _) => self.consume_again(id.leg, &job),
            (Some((asker, _)), _) => self.take_answer(id, asker, Err(refusal)),
            (None, _) if matches!(job, Job::Twins(_)) => {
                self.on_twin_refused(id, &mut lane, &refusal)
            }
            (None, _) if matches!(job, Job::Publish(..)) && self.put_off(id.leg, &refusal) => {}
            // Such as a publish to no exchange, or an acknowledgement that is overdue.
            (None, Some(number)) => {
                self.fail_channel(number, refusal, matches!(job, Job::Publish(..)))
            }
            (None, None) => {}
        }
        self.on_lane_lost(id.leg, lane);
    }

    fn take_answer(&mut self, lane: LaneId, asker: Asker, answer: Result<Frame, Refusal>) {
        match asker {
            Asker::Op(number, op) => self.on_op_answer(number, op, lane, answer),
            Asker::Recall(entry) => self.on_recalled(lane.leg, entry, answer.err()),
            Asker::Timeout { since } => self.on_queue_checked(lane, since),
            Asker::Attach { .. } | Asker::Nobody => {}
        }
    }

    pub(super) fn on_lane_lost(&mut self, leg: LegId, lane: Lane) {
        for (asker, _) in &lane.questions {
            if let Asker::Op(number, op) = *asker {
                self.on_op_unanswered(number, op, leg);
            }
        }
        match &lane.job {
            Job::Publish(number, _) => self.take_back(leg, *number, lane.sent.1.into_values()),
            Job::Consume(number, tag) => {
                self.forget_held(*number, tag, |own| own.is(leg, lane.serial))
            }
            Job::Twins(_) => self.take_back_twins(leg, lane),
            Job::Declare | Job::Get(..) => {}
        }
    }
}

impl LaneId {
    pub(super) fn is(self, leg: LegId, serial: u64) -> bool {
        (self.leg, self.serial) == (leg, serial)
    }
}
