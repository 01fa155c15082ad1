//! The client's methods on exchanges and queues: declare, bind, unbind, purge and delete.
//!
//! A message may be published to either cluster, so both need the client's topology. Each method therefore
//! goes to every cluster, and the client gets one reply with the message counts added up.
//!
//! A declaration does not wait for a cluster that is slow or down: the [`DeclarationLog`] replays it there
//! later. A method that removes something is **strict**, and waits for every cluster that can be reached.

mod log;
mod shortcut;
mod temporary;
mod translation;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use amq_protocol::protocol::{AMQPClass, exchange, queue};
pub(super) use log::DeclarationLog;
use shortcut::{Shortcut, ShortcutOutcome};
pub(super) use temporary::{COUNT_INTERVAL, ConsumerStatus, TemporaryQueues};

use super::access_policy::queue_of;
use super::context::{Context, Failure};
use super::publisher::untag_reply_address;
use super::request_sequence::{NextRequest, RequestSequence};
use super::upstreams::{Answer, Purpose, Requester};
use super::{Action, Role, UpstreamId};
use crate::{Health, Refusal, RouteCluster};

#[derive(Debug, Default)]
pub(super) struct Declarations {
    /// The method in progress on each client channel.
    by_channel: BTreeMap<u16, PendingMethod>,
    pub(super) log: DeclarationLog,
    pub(super) temporary: TemporaryQueues,
}

#[derive(Debug)]
struct PendingMethod {
    sequence: RequestSequence,
    method: AMQPClass,
    /// Set for a delete with `if-empty` or `if-unused`. `method` is then a passive declare, which first
    /// checks the queue on every cluster.
    conditional_delete: Option<queue::Delete>,
    /// Whether the client set `nowait`, and so wants no reply.
    is_nowait: bool,
    /// Whether every cluster must have carried out the method before the client is answered. A purge or
    /// delete that arrived late would remove messages published in the meantime.
    is_strict: bool,
    /// Set if the queue name is a direct reply-to address: the only cluster that knows it.
    only_on: Option<String>,
    /// The clusters that make quorum queues, but have this one as a classic queue already.
    classic_on: BTreeSet<String>,
    /// The clusters that have carried out the method, and their merged reply.
    done: BTreeSet<String>,
    answer: Option<AMQPClass>,
    /// Whether the edge may remember the method for short-lived clients.
    can_be_known: bool,
    /// The merged reply of all the clusters but the first.
    others: Option<AMQPClass>,
    /// Set while the method is carried out on one cluster alone.
    shortcut: Option<Shortcut>,
}

/// Adds another cluster's counts to an answer.
fn merge(answer: &mut AMQPClass, other: &AMQPClass) {
    use queue::AMQPMethod::{DeclareOk, DeleteOk, PurgeOk};

    let (AMQPClass::Queue(answer), AMQPClass::Queue(other)) = (answer, other) else { return };
    let (total, more) = match (answer, other) {
        (DeclareOk(answer), DeclareOk(other)) => {
            // An idle consumer is subscribed on every cluster, so a sum would count it twice.
            answer.consumer_count = answer.consumer_count.max(other.consumer_count);
            (&mut answer.message_count, other.message_count)
        }
        (PurgeOk(answer), PurgeOk(other)) => (&mut answer.message_count, other.message_count),
        (DeleteOk(answer), DeleteOk(other)) => (&mut answer.message_count, other.message_count),
        _ => return,
    };
    *total = total.saturating_add(more);
}

impl PendingMethod {
    fn new(cx: &mut Context, log: &DeclarationLog, mut method: AMQPClass, is_nowait: bool) -> Self {
        use AMQPClass::{Exchange, Queue};
        use {exchange::AMQPMethod as E, queue::AMQPMethod as Q};

        let (is_strict, only_on) = match &mut method {
            // Only this client uses an exclusive queue, and its later methods stay in order, so that needs
            // no wait.
            Queue(
                Q::Delete(queue::Delete { queue, .. }) | Q::Unbind(queue::Unbind { queue, .. }),
            ) => (!log.is_exclusive(queue.as_str()), None),
            Queue(Q::Purge(_)) | Exchange(E::Delete(_) | E::Unbind(_)) => (true, None),
            Queue(Q::Declare(declare)) => {
                (false, untag_reply_address(&cx.routes, &mut declare.queue))
            }
            _ => (false, None),
        };
        let (sequence, (conditional_delete, done, answer)) =
            (RequestSequence::new(cx, VecDeque::new()), Default::default());
        let mut this = Self {
            sequence,
            method,
            conditional_delete,
            is_nowait,
            is_strict,
            only_on,
            classic_on: BTreeSet::new(),
            done,
            answer,
            can_be_known: false,
            others: None,
            shortcut: None,
        };
        this.sequence.next = this.clusters(cx);
        this
    }

    /// Ends the shortcut, unless it is still pending.
    fn follow_shortcut(&mut self, cx: &mut Context, channel: u16, outcome: ShortcutOutcome) {
        match outcome {
            ShortcutOutcome::Pending => return,
            ShortcutOutcome::Done(answer) => {
                self.done.extend(self.sequence.next.drain(..));
                (self.answer, self.can_be_known) = (Some(answer), false);
            }
            ShortcutOutcome::Failed => {
                cx.upstreams
                    .mark_late(&Requester::Declaration { channel, sequence: self.sequence.id });
                self.sequence = RequestSequence::new(cx, self.clusters(cx));
                cx.short_life.end();
                cx.connect_consuming();
            }
        }
        self.shortcut = None;
    }

    fn add_reply(&mut self, cluster: &str, reply: AMQPClass) {
        let add_to = |total: &mut Option<AMQPClass>| match total {
            Some(total) => merge(total, &reply),
            None => *total = Some(reply.clone()),
        };
        add_to(&mut self.answer);
        if !self.done.is_empty() {
            add_to(&mut self.others);
        }
        self.done.insert(cluster.to_owned());
    }

    fn clusters(&self, cx: &Context) -> VecDeque<String> {
        let is_asked = |cluster: &&RouteCluster| {
            self.only_on.as_ref().is_none_or(|only| *only == cluster.name)
                && queue_of(&self.method).is_none_or(|queue| cx.routes.has_queue(cluster, queue))
        };
        cx.routes.clusters.iter().filter(is_asked).map(|cluster| cluster.name.clone()).collect()
    }

    /// Returns what a strict method does next. It waits for each reply, and for each cluster that the
    /// control plane can reach. It is sent only to working upstreams, so that a stalled one cannot carry it
    /// out later.
    fn next_strict_request(&mut self, cx: &Context) -> NextRequest {
        while self.sequence.awaited.is_empty() {
            let Some(name) = self.sequence.next.front() else { return NextRequest::Done };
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
                    self.sequence.next.pop_front();
                    self.sequence.awaited.insert(id);
                    return NextRequest::Ask(id);
                }
                None if is_listed && health == Health::Up => break,
                None => _ = self.sequence.next.pop_front(),
            }
        }
        NextRequest::Wait
    }

    /// Tells the edge what the method has changed for short-lived clients.
    fn update_known_declarations(&self, cx: &mut Context) {
        // A deletion takes bindings with it, and those cannot be checked.
        let is_purge = matches!(self.method, AMQPClass::Queue(queue::AMQPMethod::Purge(_)));
        if self.is_strict && !is_purge {
            cx.short_life.rule_out();
            cx.out.actions.push_back(Action::ForgetDeclarations);
        } else if self.can_be_known
            && self.classic_on.is_empty()
            && self.clusters(cx).iter().all(|cluster| self.done.contains(cluster))
        {
            cx.short_life.learn(&self.method, self.others.clone());
        }
    }

    fn unconfirmed(&self, cluster: &str) -> Refusal {
        let text = format!(
            "PRECONDITION_FAILED - cluster {cluster} has not answered, and may or may not carry out the method"
        );
        Refusal::new(406, text).caused_by(&self.method)
    }
}

impl Declarations {
    pub(super) fn is_busy(&self, channel: u16) -> bool {
        self.by_channel.contains_key(&channel)
    }

    /// Starts a method. `answer`, if set, is the reply to give the client if no cluster answers.
    pub(super) fn start(
        &mut self,
        cx: &mut Context,
        channel: u16,
        mut method: AMQPClass,
        (is_nowait, can_be_known): (bool, bool),
        answer: Option<AMQPClass>,
    ) {
        let mut conditional_delete = None;
        if let AMQPClass::Queue(queue::AMQPMethod::Delete(delete)) = &method
            && (delete.if_empty || delete.if_unused)
        {
            let queue = conditional_delete.insert(delete.clone()).queue.clone();
            let check = queue::Declare { queue, passive: true, ..Default::default() };
            method = AMQPClass::Queue(queue::AMQPMethod::Declare(check));
        }
        let mut pending = PendingMethod {
            conditional_delete,
            answer,
            can_be_known,
            ..PendingMethod::new(cx, &self.log, method, is_nowait)
        };
        if can_be_known {
            pending.shortcut = Shortcut::new(cx, &pending.sequence.next, &pending.method);
        }
        if pending.shortcut.is_none() {
            cx.short_life.end();
            cx.connect_consuming();
        }
        // A quorum queue does not check the condition itself.
        pending.is_strict |= pending.conditional_delete.is_some()
            && cx.routes.clusters.iter().any(|it| it.makes_quorum_queues);
        let before = self.by_channel.insert(channel, pending);
        assert!(before.is_none(), "a channel runs one method at a time");
    }

    /// Continues the channel's method. Returns it once it has taken effect.
    pub(super) fn advance(&mut self, cx: &mut Context, channel: u16) -> Option<AMQPClass> {
        let pending = self.by_channel.get_mut(&channel)?;
        if let Some(shortcut) = &mut pending.shortcut {
            let by = Requester::Declaration { channel, sequence: pending.sequence.id };
            let outcome = shortcut.advance(cx, by);
            pending.follow_shortcut(cx, channel, outcome);
            if pending.shortcut.is_some() {
                return None;
            }
        }
        let next = match pending.is_strict {
            true => pending.next_strict_request(cx),
            false => pending.sequence.next_request(cx, &self.log, false),
        };
        match next {
            NextRequest::Ask(upstream) => {
                let by = Requester::Declaration { channel, sequence: pending.sequence.id };
                let cluster = &cx.upstreams[upstream].cluster;
                let stays_classic = pending.classic_on.contains(cluster);
                let method =
                    translation::for_cluster(&cx.routes, cluster, &pending.method, stays_classic);
                cx.upstreams.request_for(upstream, Purpose::Declare, by, method);
                cx.out.runnable.insert(channel);
            }
            NextRequest::Wait if pending.is_strict && pending.sequence.is_overdue(cx) => {
                let asked = pending.sequence.awaited.first().map(|id| &cx.upstreams[*id].cluster);
                let cluster = asked.or(pending.sequence.next.front()).cloned().unwrap_or_default();
                cx.out.refuse(channel, pending.unconfirmed(&cluster));
            }
            NextRequest::Wait => {}
            NextRequest::Done => return self.conclude(cx, channel),
        }
        None
    }

    /// Stops waiting for the channel's method, because the channel is closing.
    pub(super) fn abandon(&mut self, cx: &mut Context, channel: u16) {
        if let Some(PendingMethod { sequence, .. }) = self.by_channel.remove(&channel) {
            cx.upstreams.mark_late(&Requester::Declaration { channel, sequence: sequence.id });
        }
    }

    fn conclude(&mut self, cx: &mut Context, channel: u16) -> Option<AMQPClass> {
        let mut pending = self.by_channel.remove(&channel).expect("a method is in progress");
        let is_known = pending.answer.is_some() || pending.sequence.has_tentative_refusal();
        if pending.answer.is_none() && !(is_known && pending.conditional_delete.is_some()) {
            let clusters = pending.clusters(cx);
            if pending.sequence.retry(cx, channel, clusters) {
                self.by_channel.insert(channel, pending);
                return None;
            }
        }
        cx.upstreams.mark_late(&Requester::Declaration { channel, sequence: pending.sequence.id });
        if let Some(delete) = pending.conditional_delete.take().filter(|_| is_known) {
            self.delete_if_allowed(cx, channel, &pending, delete);
            return None;
        }
        pending.update_known_declarations(cx);
        let answer = pending.answer?;
        match self.log.record(&pending.method, pending.done, &cx.routes) {
            Err(refusal) => cx.out.fail(Failure::Connection(refusal)),
            Ok(()) if pending.is_nowait => {}
            Ok(()) => cx.out.send_method(channel, answer),
        }
        self.log.replay(cx);
        Some(pending.method)
    }

    /// Starts a conditional delete if its condition holds on all clusters together. Without this check, the
    /// first cluster could delete its queue before the next one refused.
    fn delete_if_allowed(
        &mut self,
        cx: &mut Context,
        channel: u16,
        check: &PendingMethod,
        delete: queue::Delete,
    ) {
        let obstacle = match &check.answer {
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
            Some(text) => cx.out.refuse(channel, Refusal::new(406, text).caused_by(&method)),
            None => {
                self.by_channel
                    .insert(channel, PendingMethod::new(cx, &self.log, method, check.is_nowait));
                cx.out.runnable.insert(channel);
            }
        }
    }

    pub(super) fn handle_answer(
        &mut self,
        cx: &mut Context,
        (channel, sequence): (u16, u64),
        (upstream, cluster): (UpstreamId, &str),
        answer: Answer,
    ) {
        // The client's channel may have failed since the answer arrived.
        let Some(pending) =
            self.by_channel.get_mut(&channel).filter(|it| it.sequence.id == sequence)
        else {
            return;
        };
        if let Some(shortcut) = &mut pending.shortcut {
            let outcome = shortcut.handle_answer(cx, answer);
            cx.out.runnable.insert(channel);
            return pending.follow_shortcut(cx, channel, outcome);
        }
        pending.sequence.awaited.remove(&upstream);
        let refusal = match answer {
            Answer::Reply(reply) => {
                pending.add_reply(cluster, reply.method);
                None
            }
            Answer::Ended(refusal) if pending.is_strict && refusal.is_brokers_fault() => {
                Some(pending.unconfirmed(cluster))
            }
            Answer::Lost => pending.is_strict.then(|| pending.unconfirmed(cluster)),
            Answer::Refused(refusal)
                if translation::is_about_type(&refusal)
                    && translation::declares_classic_queue(&pending.method) =>
            {
                let was_translated =
                    cx.routes.cluster(cluster).is_some_and(|it| it.makes_quorum_queues);
                if was_translated && pending.classic_on.insert(cluster.to_owned()) {
                    pending.sequence.next.push_front(cluster.to_owned());
                } else {
                    // The cluster may have another default type than the other.
                    pending.sequence.refuse_tentatively(refusal);
                }
                None
            }
            // A standby whose topology differs must not stop the client. `tandem check` reports it.
            Answer::Refused(refusal) | Answer::Ended(refusal) => {
                let refusal = pending.sequence.filter_refusal(cx, &self.log, cluster, refusal);
                refusal.filter(|_| pending.answer.is_none() || pending.is_strict)
            }
        };
        if let Some(refusal) = refusal {
            self.abandon(cx, channel);
            cx.out.refuse(channel, refusal);
        }
        cx.out.runnable.insert(channel);
    }

    pub(super) fn check_invariants(&self, cx: &Context) {
        for (&channel, PendingMethod { sequence, .. }) in &self.by_channel {
            for &upstream in &sequence.awaited {
                let by = Requester::Declaration { channel, sequence: sequence.id };
                let mut waiting = cx.upstreams.requesters(upstream, Purpose::Declare);
                assert!(
                    waiting.any(|own| *own == by),
                    "a method awaits a request that was never sent"
                );
            }
        }
    }
}
