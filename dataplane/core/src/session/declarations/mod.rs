//! The client's methods on exchanges and queues. Each goes to every cluster.

mod log;
mod temporary;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use amq_protocol::protocol::{AMQPClass, exchange, queue};
pub(super) use log::DeclarationLog;
pub(super) use temporary::{COUNT_INTERVAL, Reading, TemporaryQueues};

use super::access_policy::queue_of;
use super::context::{Context, Failure};
use super::publisher::take_reply_cluster;
use super::round::{Round, Turn};
use super::upstreams::{Answer, Purpose, Requester};
use super::{Role, UpstreamId};
use crate::{Cluster, Health, Refusal};

#[derive(Debug, Default)]
pub(super) struct Declarations {
    /// By the client's channel, each of which has one at a time.
    operations: BTreeMap<u16, Operation>,
    pub(super) log: DeclarationLog,
    pub(super) temporary: TemporaryQueues,
}

#[derive(Debug)]
struct Operation {
    round: Round,
    method: AMQPClass,
    /// A conditional delete, for which `method` first looks at the queue on every cluster.
    guarded: Option<queue::Delete>,
    /// Whether the client wants no reply.
    is_quiet: bool,
    /// Whether every cluster must have done it before the client is answered. A purge or a delete that
    /// came late would take what was published since.
    is_strict: bool,
    /// The one cluster that knows the name, for the address of a direct reply.
    only_on: Option<String>,
    /// The clusters that have done it, and their answers as one.
    done: BTreeSet<String>,
    answer: Option<AMQPClass>,
}

/// Adds another cluster's counts to an answer.
fn merge(answer: &mut AMQPClass, other: &AMQPClass) {
    use queue::AMQPMethod::{DeclareOk, DeleteOk, PurgeOk};

    let (AMQPClass::Queue(answer), AMQPClass::Queue(other)) = (answer, other) else { return };
    let (total, more) = match (answer, other) {
        (DeclareOk(answer), DeclareOk(other)) => {
            // A consumer that waits for messages is on every cluster.
            answer.consumer_count = answer.consumer_count.max(other.consumer_count);
            (&mut answer.message_count, other.message_count)
        }
        (PurgeOk(answer), PurgeOk(other)) => (&mut answer.message_count, other.message_count),
        (DeleteOk(answer), DeleteOk(other)) => (&mut answer.message_count, other.message_count),
        _ => return,
    };
    *total = total.saturating_add(more);
}

impl Operation {
    fn new(cx: &mut Context, log: &DeclarationLog, mut method: AMQPClass, is_quiet: bool) -> Self {
        use AMQPClass::{Exchange, Queue};
        use {exchange::AMQPMethod as E, queue::AMQPMethod as Q};

        let (is_strict, only_on) = match &mut method {
            // Only this client uses the queue, and its later methods keep their order.
            Queue(
                Q::Delete(queue::Delete { queue, .. }) | Q::Unbind(queue::Unbind { queue, .. }),
            ) => (!log.is_exclusive(queue.as_str()), None),
            Queue(Q::Purge(_)) | Exchange(E::Delete(_) | E::Unbind(_)) => (true, None),
            Queue(Q::Declare(declare)) => {
                (false, take_reply_cluster(&cx.routes, &mut declare.queue))
            }
            _ => (false, None),
        };
        let (round, (guarded, done, answer)) =
            (Round::new(cx, VecDeque::new()), Default::default());
        let mut this = Self { round, method, guarded, is_quiet, is_strict, only_on, done, answer };
        this.round.next = this.clusters(cx);
        this
    }

    fn clusters(&self, cx: &Context) -> VecDeque<String> {
        let is_asked = |cluster: &&Cluster| {
            self.only_on.as_ref().is_none_or(|only| *only == cluster.name)
                && queue_of(&self.method).is_none_or(|queue| cx.routes.has_queue(cluster, queue))
        };
        cx.routes.clusters.iter().filter(is_asked).map(|cluster| cluster.name.clone()).collect()
    }

    /// A strict operation waits for each answer, and for each cluster that the control plane can
    /// reach. It goes only to upstreams that work, so that none of the others can do it later.
    fn strict_turn(&mut self, cx: &Context) -> Turn {
        while self.round.awaited.is_empty() {
            let Some(name) = self.round.next.front() else { return Turn::Over };
            let upstream = cx.upstreams.active(name, Role::Consuming);
            let in_time = upstream.filter(|id| !cx.upstreams.is_stalled(*id));
            let (health, is_listed) = cx
                .routes
                .cluster(name)
                .map_or_else(Default::default, |it| (it.health, !it.endpoints.is_empty()));
            match in_time.filter(|_| is_listed) {
                Some(id) if !cx.upstreams[id].is_open() => break,
                Some(id) if cx.upstreams.is_closing_a_channel(id) => break,
                Some(id) => {
                    self.round.next.pop_front();
                    self.round.awaited.insert(id);
                    return Turn::Ask(id);
                }
                None if is_listed && health == Health::Up => break,
                None => _ = self.round.next.pop_front(),
            }
        }
        Turn::Wait
    }

    fn unconfirmed(&self, cluster: &str) -> Refusal {
        let text = format!(
            "PRECONDITION_FAILED - cluster {cluster} has not answered, and may or may not do it"
        );
        Refusal::new(406, text).of(&self.method)
    }
}

impl Declarations {
    pub(super) fn is_busy(&self, channel: u16) -> bool {
        self.operations.contains_key(&channel)
    }

    /// `answer` is what the client is told if no cluster answers.
    pub(super) fn start(
        &mut self,
        cx: &mut Context,
        channel: u16,
        mut method: AMQPClass,
        is_quiet: bool,
        answer: Option<AMQPClass>,
    ) {
        let mut guarded = None;
        if let AMQPClass::Queue(queue::AMQPMethod::Delete(delete)) = &method
            && (delete.if_empty || delete.if_unused)
        {
            let queue = guarded.insert(delete.clone()).queue.clone();
            let look = queue::Declare { queue, passive: true, ..Default::default() };
            method = AMQPClass::Queue(queue::AMQPMethod::Declare(look));
        }
        let operation =
            Operation { guarded, answer, ..Operation::new(cx, &self.log, method, is_quiet) };
        let before = self.operations.insert(channel, operation);
        assert!(before.is_none(), "a channel has one operation at a time");
    }

    /// Gives the method once it has taken effect.
    pub(super) fn advance(&mut self, cx: &mut Context, channel: u16) -> Option<AMQPClass> {
        let operation = self.operations.get_mut(&channel)?;
        let turn = match operation.is_strict {
            true => operation.strict_turn(cx),
            false => operation.round.turn(cx, &self.log, false),
        };
        match turn {
            Turn::Ask(upstream) => {
                let by = Requester::Declaration { channel, round: operation.round.id };
                cx.upstreams.request_for(upstream, Purpose::Declare, by, operation.method.clone());
                cx.out.woken.insert(channel);
            }
            Turn::Wait if operation.is_strict && operation.round.is_overdue(cx) => {
                let asked = operation.round.awaited.first().map(|id| &cx.upstreams[*id].cluster);
                let cluster = asked.or(operation.round.next.front()).cloned().unwrap_or_default();
                cx.out.refuse(channel, operation.unconfirmed(&cluster));
            }
            Turn::Wait => {}
            Turn::Over => return self.conclude(cx, channel),
        }
        None
    }

    /// The channel is closing.
    pub(super) fn abandon(&mut self, cx: &mut Context, channel: u16) {
        if let Some(Operation { round, .. }) = self.operations.remove(&channel) {
            cx.upstreams.mark_late(&Requester::Declaration { channel, round: round.id });
        }
    }

    fn conclude(&mut self, cx: &mut Context, channel: u16) -> Option<AMQPClass> {
        let mut operation = self.operations.remove(&channel).expect("it is under way");
        let is_known = operation.answer.is_some() || operation.round.has_lack();
        if operation.answer.is_none() && !(is_known && operation.guarded.is_some()) {
            let clusters = operation.clusters(cx);
            if operation.round.retry(cx, channel, clusters) {
                self.operations.insert(channel, operation);
                return None;
            }
        }
        cx.upstreams.mark_late(&Requester::Declaration { channel, round: operation.round.id });
        if let Some(delete) = operation.guarded.take().filter(|_| is_known) {
            self.delete_if_fit(cx, channel, &operation, delete);
            return None;
        }
        let answer = operation.answer?;
        match self.log.note(&operation.method, operation.done, &cx.routes) {
            Err(refusal) => cx.out.fail(Failure::Connection(refusal)),
            Ok(()) if operation.is_quiet => {}
            Ok(()) => cx.out.tell(channel, answer),
        }
        self.log.replay(cx);
        Some(operation.method)
    }

    /// Otherwise the nearest cluster would delete its copy before the next one refused.
    fn delete_if_fit(
        &mut self,
        cx: &mut Context,
        channel: u16,
        look: &Operation,
        delete: queue::Delete,
    ) {
        let obstacle = match &look.answer {
            Some(AMQPClass::Queue(queue::AMQPMethod::DeclareOk(found))) => {
                let in_use = (delete.if_unused && found.consumer_count > 0).then_some("in use");
                in_use.or((delete.if_empty && found.message_count > 0).then_some("not empty"))
            }
            _ => None,
        };
        let text =
            obstacle.map(|why| format!("PRECONDITION_FAILED - queue '{}' {why}", delete.queue));
        let method = AMQPClass::Queue(queue::AMQPMethod::Delete(delete));
        match text {
            Some(text) => cx.out.refuse(channel, Refusal::new(406, text).of(&method)),
            None => {
                self.operations
                    .insert(channel, Operation::new(cx, &self.log, method, look.is_quiet));
                cx.out.woken.insert(channel);
            }
        }
    }

    pub(super) fn handle_answer(
        &mut self,
        cx: &mut Context,
        (channel, round): (u16, u64),
        (upstream, cluster): (UpstreamId, &str),
        answer: Answer,
    ) {
        // Its channel may have failed since the answer was read.
        let Some(operation) = self.operations.get_mut(&channel).filter(|it| it.round.id == round)
        else {
            return;
        };
        operation.round.awaited.remove(&upstream);
        let refusal = match answer {
            Answer::Reply(reply) => {
                operation.done.insert(cluster.to_owned());
                match &mut operation.answer {
                    Some(answer) => merge(answer, &reply.method),
                    None => operation.answer = Some(reply.method),
                }
                None
            }
            Answer::Ended(refusal) if operation.is_strict && refusal.is_brokers_fault() => {
                Some(operation.unconfirmed(cluster))
            }
            Answer::Lost => operation.is_strict.then(|| operation.unconfirmed(cluster)),
            // A standby that differs is for `tandem check` to find, and must not stop the client.
            Answer::Refused(refusal) | Answer::Ended(refusal) => {
                let refusal = operation.round.weigh(cx, &self.log, cluster, refusal);
                refusal.filter(|_| operation.answer.is_none() || operation.is_strict)
            }
        };
        if let Some(refusal) = refusal {
            self.abandon(cx, channel);
            cx.out.refuse(channel, refusal);
        }
        cx.out.woken.insert(channel);
    }

    pub(super) fn check_invariants(&self, cx: &Context) {
        for (&channel, Operation { round, .. }) in &self.operations {
            for &upstream in &round.awaited {
                let by = Requester::Declaration { channel, round: round.id };
                let mut waiting = cx.upstreams.requesters(upstream, Purpose::Declare);
                assert!(waiting.any(|own| *own == by), "an operation awaits what was not asked");
            }
        }
    }
}
