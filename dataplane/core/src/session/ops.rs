//! Operations that ask the brokers: declarations, gets, and the start and end of a consumer.
//!
//! The clusters are asked in turn, so that what the nearest refuses is not done on the others. One
//! that is slow is not waited for, but still gets the question.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic, exchange, queue};
use amq_protocol::types::ShortString;

use super::lanes::{Asker, Job, LaneId};
use super::replies::REPLY_TO;
use super::{LegId, Role, Session};
use crate::{Frame, Place, Refusal};

/// How long an operation waits while no cluster answers.
const OP_LIMIT: Duration = Duration::from_secs(30);

/// The queues for which one channel keeps a lane for gets.
const GET_LANES: usize = 16;

#[derive(Debug)]
pub(super) struct Op {
    id: u64,
    method: AMQPClass,
    /// A conditional delete, for which `method` first looks at the queue on every cluster.
    guarded: Option<queue::Delete>,
    /// Whether the client wants no reply.
    is_quiet: bool,
    began: Duration,
    /// The clusters still to be asked.
    next: VecDeque<String>,
    /// The legs that have been asked, and have not answered.
    awaited: BTreeSet<LegId>,
    /// The clusters that have done it, and their answers as one.
    done: BTreeSet<String>,
    answer: Option<AMQPClass>,
    /// What a cluster said that lacks the queue or exchange. It counts only if all do.
    lack: Option<Refusal>,
}

/// A method's `nowait`, and the name of the queue that it is about, where it has them.
fn parts(method: &mut AMQPClass) -> Option<(Option<&mut bool>, Option<&mut ShortString>)> {
    use AMQPClass::{Basic, Exchange, Queue};
    use {basic::AMQPMethod as B, exchange::AMQPMethod as E, queue::AMQPMethod as Q};

    Some(match method {
        Exchange(E::Declare(declare)) => (Some(&mut declare.nowait), None),
        Exchange(E::Delete(delete)) => (Some(&mut delete.nowait), None),
        Exchange(E::Bind(bind)) => (Some(&mut bind.nowait), None),
        Exchange(E::Unbind(unbind)) => (Some(&mut unbind.nowait), None),
        Queue(Q::Declare(declare)) => (Some(&mut declare.nowait), None),
        Queue(Q::Bind(bind)) => (Some(&mut bind.nowait), Some(&mut bind.queue)),
        Queue(Q::Unbind(unbind)) => (None, Some(&mut unbind.queue)),
        Queue(Q::Purge(purge)) => (Some(&mut purge.nowait), Some(&mut purge.queue)),
        Queue(Q::Delete(delete)) => (Some(&mut delete.nowait), Some(&mut delete.queue)),
        Basic(B::Consume(consume)) => (Some(&mut consume.nowait), Some(&mut consume.queue)),
        Basic(B::Cancel(cancel)) => (Some(&mut cancel.nowait), None),
        Basic(B::Get(get)) => (None, Some(&mut get.queue)),
        _ => return None,
    })
}

/// The queue that a method looks at or takes from.
fn queue_of(method: &AMQPClass) -> Option<&str> {
    use {basic::AMQPMethod as B, queue::AMQPMethod as Q};
    match method {
        AMQPClass::Basic(
            B::Consume(basic::Consume { queue, .. }) | B::Get(basic::Get { queue, .. }),
        )
        | AMQPClass::Queue(
            Q::Declare(queue::Declare { queue, .. }) | Q::Purge(queue::Purge { queue, .. }),
        ) => Some(queue.as_str()),
        _ => None,
    }
}

/// An empty name stands for the channel's last queue, and so does an empty key beside it.
fn name_queue(method: &mut AMQPClass, last_queue: &str) -> Result<(), Refusal> {
    use queue::AMQPMethod::{Bind, Unbind};

    if last_queue.is_empty() {
        return Err(Refusal::new(404, "NOT_FOUND - no previously declared queue").of(method));
    }
    if let Some((_, Some(queue))) = parts(method) {
        *queue = ShortString::truncated(last_queue);
    }
    if let AMQPClass::Queue(
        Bind(queue::Bind { routing_key, .. }) | Unbind(queue::Unbind { routing_key, .. }),
    ) = method
        && routing_key.is_empty()
    {
        *routing_key = ShortString::truncated(last_queue);
    }
    Ok(())
}

/// Adds another cluster's counts to an answer.
fn merge(answer: &mut AMQPClass, other: &AMQPClass) {
    use queue::AMQPMethod::{DeclareOk, DeleteOk, PurgeOk};

    let (AMQPClass::Queue(answer), AMQPClass::Queue(other)) = (answer, other) else { return };
    let (total, more) = match (answer, other) {
        (DeclareOk(answer), DeclareOk(other)) => {
            // Each consumer is on every cluster.
            answer.consumer_count = answer.consumer_count.max(other.consumer_count);
            (&mut answer.message_count, other.message_count)
        }
        (PurgeOk(answer), PurgeOk(other)) => (&mut answer.message_count, other.message_count),
        (DeleteOk(answer), DeleteOk(other)) => (&mut answer.message_count, other.message_count),
        _ => return,
    };
    *total = total.saturating_add(more);
}

impl Session {
    /// A name that is the same on every cluster. Brokers keep `amq.` for themselves.
    fn invent(&mut self, prefix: &str) -> ShortString {
        let serial = self.next_serial();
        ShortString::truncated(format!("{prefix}-{:016x}-{serial}", self.terms.lot))
    }

    pub(super) fn start_op(
        &mut self,
        number: u16,
        mut method: AMQPClass,
    ) -> Result<Option<AMQPClass>, Refusal> {
        use {basic::AMQPMethod as B, queue::AMQPMethod as Q};

        let last_queue = self
            .channels
            .get(&number)
            .map(|channel| channel.last_queue.clone())
            .unwrap_or_default();
        let unexpected =
            Refusal::new(503, "COMMAND_INVALID - only a broker sends that method").of(&method);
        let (nowait, queue) = parts(&mut method).ok_or(unexpected)?;
        let is_quiet = nowait.is_some_and(std::mem::take);
        if queue.is_some_and(|queue| queue.is_empty()) {
            name_queue(&mut method, &last_queue)?;
        }
        let id = self.next_serial();
        let mut awaited = BTreeSet::new();
        let (mut answer, mut guarded) = (self.check_grant(&mut method)?, None);
        if answer.is_some() && !matches!(method, AMQPClass::Queue(Q::Declare(_))) {
            return Ok(answer.filter(|_| !is_quiet));
        }
        match &mut method {
            AMQPClass::Queue(Q::Delete(delete)) if delete.if_empty || delete.if_unused => {
                let look = queue::Declare {
                    queue: delete.queue.clone(),
                    passive: true,
                    ..Default::default()
                };
                guarded = Some(delete.clone());
                method = AMQPClass::Queue(Q::Declare(look));
            }
            AMQPClass::Queue(Q::Declare(declare))
                if declare.queue.is_empty() && !declare.passive =>
            {
                declare.queue = self.invent("tandem.gen")
            }
            AMQPClass::Basic(B::Consume(consume)) => {
                if consume.consumer_tag.is_empty() {
                    consume.consumer_tag = self.invent("amq.ctag");
                }
                let consume = consume.clone();
                self.check_tag(number, &consume).map_err(|refusal| refusal.of(&method))?;
                if consume.queue.as_str() == REPLY_TO {
                    self.await_replies(number, &consume).map_err(|refusal| refusal.of(&method))?;
                    let ok = basic::ConsumeOk { consumer_tag: consume.consumer_tag };
                    return Ok((!is_quiet).then_some(AMQPClass::Basic(B::ConsumeOk(ok))));
                }
            }
            AMQPClass::Basic(B::Cancel(cancel)) => {
                awaited = self.cancel(number, cancel.consumer_tag.as_str(), Asker::Op(number, id));
                answer = Some(AMQPClass::Basic(B::CancelOk(basic::CancelOk {
                    consumer_tag: cancel.consumer_tag.clone(),
                })));
            }
            _ => {}
        }
        let next = self.to_ask(&method);
        let op = Op {
            id,
            method,
            guarded,
            is_quiet,
            began: self.now,
            next,
            awaited,
            done: BTreeSet::new(),
            answer,
            lack: None,
        };
        self.channels.entry(number).and_modify(|channel| channel.op = Some(op));
        self.everywhere = true;
        self.connect_everywhere();
        self.recall();
        Ok(None)
    }

    /// With a key, a queue's declaration only asks for its counts, and is answered even without those.
    fn check_grant(&mut self, method: &mut AMQPClass) -> Result<Option<AMQPClass>, Refusal> {
        let Some(access) = &self.course.access else { return Ok(None) };
        let answer = access.check(method)?;
        self.queues.extend(queue_of(method).map(str::to_owned));
        if let AMQPClass::Queue(queue::AMQPMethod::Declare(declare)) = method {
            *declare = queue::Declare {
                queue: declare.queue.clone(),
                passive: true,
                ..Default::default()
            };
        }
        Ok(answer)
    }

    fn to_ask(&self, method: &AMQPClass) -> VecDeque<String> {
        let is_asked = |place: &&Place| match method {
            AMQPClass::Basic(basic::AMQPMethod::Cancel(_)) => false,
            AMQPClass::Basic(_) if !self.reads(place) => false,
            _ => queue_of(method).is_none_or(|queue| self.course.has_queue(place, queue)),
        };
        self.course.places.iter().filter(is_asked).map(|place| place.name.clone()).collect()
    }

    /// A channel that polls one temporary queue after another must not run out of lanes.
    fn make_room_for(&mut self, leg: LegId, get: &Job) {
        let mut others =
            self.lanes(|job| matches!(job, Job::Get(..)) && job.channel() == get.channel());
        others.retain(|lane| lane.leg == leg);
        if others.len() >= GET_LANES && self.lane_for(leg, get).is_none() {
            others.into_iter().for_each(|lane| self.dismiss(lane));
        }
    }

    fn op_mut(&mut self, number: u16, id: u64) -> Option<&mut Op> {
        self.channels.get_mut(&number)?.op.as_mut().filter(|op| op.id == id)
    }

    pub(super) fn is_live(&self, number: u16, id: u64) -> bool {
        self.channels
            .get(&number)
            .and_then(|channel| channel.op.as_ref())
            .is_some_and(|op| op.id == id)
    }

    /// Whether an operation hangs on that leg's word alone.
    pub(super) fn is_asked(&self, leg: LegId) -> bool {
        let mut ops = self.channels.values().filter_map(|channel| channel.op.as_ref());
        ops.any(|op| op.awaited.contains(&leg) && op.answer.is_none())
    }

    /// Whether a leg is still giving back what a closed channel had, or catching up on declarations.
    fn is_busy(&self, leg: LegId, reads: bool) -> bool {
        let is_closing =
            self.legs.get(&leg).is_some_and(|leg| leg.lanes.values().any(|lane| lane.is_closing));
        (is_closing || reads && self.is_behind(leg)) && !self.is_stalled(leg)
    }

    pub(super) fn advance_op(&mut self, number: u16) {
        loop {
            let Some(op) = self.channels.get(&number).and_then(|channel| channel.op.as_ref())
            else {
                return;
            };
            if op.awaited.iter().any(|leg| !self.is_stalled(*leg)) {
                return;
            }
            let (id, method) = (op.id, op.method.clone());
            let Some(cluster) = op.next.front() else { return self.conclude(number) };
            let leg = self.leg(cluster, Role::Consuming).map(|(leg, _)| leg);
            let reads = matches!(method, AMQPClass::Basic(_));
            if leg.is_some_and(|leg| self.is_busy(leg, reads)) {
                return;
            }
            // It would overtake the declaration of its queue.
            let leg = leg.filter(|_| !reads || self.has_declarations(cluster));
            let Some(op) = self.op_mut(number, id) else { return };
            op.next.pop_front();
            let Some(leg) = leg.filter(|leg| op.awaited.insert(*leg)) else { continue };
            let asker = Asker::Op(number, id);
            match method {
                AMQPClass::Basic(basic::AMQPMethod::Consume(consume)) => {
                    self.consume_on(leg, number, &consume, asker)
                }
                // With an acknowledgement, so that an answer that comes too late loses nothing.
                AMQPClass::Basic(basic::AMQPMethod::Get(get)) => {
                    let job = Job::Get(number, get.queue.to_string());
                    self.make_room_for(leg, &job);
                    self.ask(
                        leg,
                        job,
                        asker,
                        AMQPClass::Basic(basic::AMQPMethod::Get(basic::Get {
                            no_ack: false,
                            ..get
                        })),
                    );
                }
                method => self.ask(leg, Job::Declare, asker, method),
            }
        }
    }

    /// Every cluster has been asked, and has answered or is slow.
    fn conclude(&mut self, number: u16) {
        let Some(mut op) = self.channels.get_mut(&number).and_then(|channel| channel.op.take())
        else {
            return;
        };
        if let Some(delete) = op.guarded.take_if(|_| op.answer.is_some() || op.lack.is_some()) {
            return self.delete_if_fit(number, op, delete);
        }
        match (op.answer.take(), op.lack.take()) {
            (Some(answer), _) => {
                self.take_effect(number, &op.method, op.done);
                if !op.is_quiet {
                    self.tell(number, answer);
                }
            }
            (None, Some(lack)) => self.fail_channel(number, lack, false),
            (None, None) if self.now >= op.began + OP_LIMIT => self.fail(self.no_cluster()),
            (None, None) => {
                op.next = self.to_ask(&op.method);
                self.channels.entry(number).and_modify(|channel| channel.op = Some(op));
            }
        }
    }

    /// Otherwise the nearest cluster would delete its copy before the next one refused.
    fn delete_if_fit(&mut self, number: u16, op: Op, delete: queue::Delete) {
        let obstacle = match &op.answer {
            Some(AMQPClass::Queue(queue::AMQPMethod::DeclareOk(found))) => {
                let in_use = (delete.if_unused && found.consumer_count > 0).then_some("in use");
                in_use.or((delete.if_empty && found.message_count > 0).then_some("not empty"))
            }
            _ => None,
        };
        let text =
            obstacle.map(|why| format!("PRECONDITION_FAILED - queue '{}' {why}", delete.queue));
        let method = AMQPClass::Queue(queue::AMQPMethod::Delete(delete));
        if let Some(text) = text {
            return self.fail_channel(number, Refusal::new(406, text).of(&method), false);
        }
        let (id, next, (awaited, done, answer, lack)) =
            (self.next_serial(), self.to_ask(&method), Default::default());
        let op = Op { id, method, next, awaited, done, answer, lack, ..op };
        self.channels.entry(number).and_modify(|channel| channel.op = Some(op));
        self.advance_op(number);
    }

    fn take_effect(&mut self, number: u16, method: &AMQPClass, done: BTreeSet<String>) {
        match method {
            AMQPClass::Basic(basic::AMQPMethod::Cancel(cancel)) => {
                self.end_consumer(number, cancel.consumer_tag.as_str())
            }
            AMQPClass::Queue(queue::AMQPMethod::Bind(bind)) => self.note_bound(bind.queue.as_str()),
            AMQPClass::Queue(queue::AMQPMethod::Declare(declare)) => {
                self.priorities.note_declared(declare);
                self.channels
                    .entry(number)
                    .and_modify(|channel| channel.last_queue = declare.queue.to_string());
            }
            _ => {}
        }
        if let Err(refusal) = self.memory.note(method, done, &self.course) {
            self.fail(refusal);
        }
        // A cluster that lacks the queue would confirm the next message, and drop it.
        self.recall();
        for id in self.leg_ids() {
            if self.legs.get(&id).is_some_and(|leg| !self.has_declarations(&leg.cluster)) {
                self.outbox.leave(id);
            }
        }
    }

    pub(super) fn on_op_answer(
        &mut self,
        number: u16,
        id: u64,
        lane: LaneId,
        answer: Result<Frame, Refusal>,
    ) {
        use basic::AMQPMethod::{Consume, ConsumeOk, Get, GetOk};

        let cluster = self.legs.get(&lane.leg).map(|leg| leg.cluster.clone()).unwrap_or_default();
        let is_behind = !self.memory.has_been_put_to(&cluster);
        // One cluster may have a key's permissions before the other.
        let has_key = self.course.access.is_some();
        let Some(op) = self.op_mut(number, id) else { return self.on_late_answer(lane, answer) };
        op.awaited.remove(&lane.leg);
        let is_deletion = matches!(
            op.method,
            AMQPClass::Queue(queue::AMQPMethod::Delete(_))
                | AMQPClass::Exchange(exchange::AMQPMethod::Delete(_))
        );
        match (answer, op.method.clone()) {
            (Err(refusal), _) if refusal.code == 404 && is_behind => {}
            (Err(refusal), _) if refusal.code == 404 || has_key && refusal.code == 403 => {
                _ = op.lack.get_or_insert(refusal)
            }
            // A standby that differs is for `tandem check` to find, and must not stop the client.
            (Err(refusal), _) if op.answer.is_none() || is_deletion => {
                self.fail_channel(number, refusal, false)
            }
            (Err(_), _) => {}
            (
                Ok(Frame { method: AMQPClass::Basic(GetOk(got)), content, .. }),
                AMQPClass::Basic(Get(get)),
            ) => {
                self.channels.entry(number).and_modify(|channel| channel.op = None);
                self.on_got(number, lane, got, content.unwrap_or_default(), get.no_ack);
                self.count_consumed(get.queue.as_str(), 1);
            }
            // The other clusters follow by themselves.
            (
                Ok(Frame { method: ok @ AMQPClass::Basic(ConsumeOk(_)), .. }),
                AMQPClass::Basic(Consume(consume)),
            ) => {
                if !op.is_quiet {
                    self.tell(number, ok);
                }
                self.channels.entry(number).and_modify(|channel| channel.op = None);
                self.begin_consumer(number, consume);
            }
            (Ok(Frame { method, .. }), _) => {
                op.done.insert(cluster);
                match &mut op.answer {
                    Some(answer) => merge(answer, &method),
                    None => op.answer = Some(method),
                }
            }
        }
    }

    pub(super) fn on_op_unanswered(&mut self, number: u16, id: u64, leg: LegId) {
        if let Some(op) = self.op_mut(number, id) {
            op.awaited.remove(&leg);
        }
    }
}
