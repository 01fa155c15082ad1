//! Watches the backlog of the client's exclusive and auto-delete queues, called **temporary** queues.
//!
//! Such a queue is deleted, with its messages, when the upstream that uses it closes. The client would not
//! notice, because its own connection stays open. So the session polls each queue's message count. It uses
//! the count to replace an upstream only when its queues are empty, and to close the client's connection if
//! messages were lost.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, queue};

use super::DeclarationLog;
use crate::Refusal;
use crate::session::context::Context;
use crate::session::upstreams::{Answer, Purpose, Requester, UpstreamState};
use crate::session::{Role, UpstreamId};

/// How often a queue is counted, unless a consumer keeps it empty. With more than ten such queues, the
/// interval is a tenth of this for each.
pub(in crate::session) const COUNT_INTERVAL: Duration = Duration::from_millis(250);

/// The state of the session's consumers of one queue on one upstream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::session) struct ConsumerStatus {
    pub(in crate::session) is_consumed: bool,
    /// Whether the prefetch lets the broker send more. If deliveries then stop, the queue is empty.
    pub(in crate::session) has_room: bool,
    /// Whether the client has unsettled deliveries from the queue.
    pub(in crate::session) has_unsettled: bool,
    pub(in crate::session) last_delivery: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default)]
struct BacklogCount {
    /// When this count was requested.
    at: Duration,
    ready: u32,
    /// When the next count was requested, until that is answered.
    asked: Option<Duration>,
    status: ConsumerStatus,
    /// Whether the messages may be copies of those on the preferred cluster. Losing those costs the client
    /// nothing.
    may_be_copies: bool,
}

impl BacklogCount {
    fn is_kept_empty(&self) -> bool {
        self.status.has_room && self.ready == 0 && self.status.last_delivery < Some(self.at)
    }

    /// Whether messages wait in the queue. A count that is stuck behind a slow reader's deliveries also
    /// shows a backlog.
    fn has_messages(&self) -> bool {
        let overdue = self.asked.map(|asked| asked + COUNT_INTERVAL);
        self.ready > 0 || overdue.is_some() && self.status.last_delivery > overdue
    }
}

#[derive(Debug, Default)]
pub(in crate::session) struct TemporaryQueues {
    /// For each upstream, the queues that would be deleted with it.
    counts: BTreeMap<UpstreamId, BTreeMap<String, BacklogCount>>,
    next_count: Duration,
}

impl TemporaryQueues {
    /// Requests the counts that are due, and at once those of an upstream that is to be replaced. `foreign`
    /// names the auto-delete queues that the client consumes but did not declare.
    pub(in crate::session) fn count(
        &mut self,
        cx: &mut Context,
        log: &DeclarationLog,
        foreign: &BTreeSet<&str>,
        status: impl Fn(&str, UpstreamId) -> ConsumerStatus,
    ) {
        let (is_due, mut asked) = (cx.now >= self.next_count, 0);
        for id in
            cx.upstreams.ids(|it| it.state == UpstreamState::Active && it.role == Role::Consuming)
        {
            let replacement = cx.upstreams[id].replacement.map(|(since, _)| since);
            if !is_due && replacement.is_none() {
                continue;
            }
            let cluster = &cx.upstreams[id].cluster;
            let (is_open, is_remote) = (cx.upstreams[id].is_open(), cx.is_remote(cluster));
            let bound = if is_remote { log.bound_queues() } else { BTreeSet::new() };
            let is_free = log.is_applied(cx, cluster)
                && cx.upstreams.requesters(id, Purpose::Inspect).next().is_none();
            let before = self.counts.remove(&id).unwrap_or_default();
            let own = log.temporary_queues().map(|declare| (declare.queue.as_str(), Some(declare)));
            let all = own.chain(foreign.iter().map(|name| (*name, None)));
            for (name, declare) in all.filter(|_| is_open) {
                let (status, is_exclusive) =
                    (status(name, id), declare.is_some_and(|it| it.exclusive));
                let may_be_copies = is_remote && (declare.is_none() || bound.contains(name));
                // Copies are consumed only from an exclusive queue, so any other queue would never become
                // empty.
                let is_counted = match may_be_copies {
                    true => is_exclusive && status.is_consumed,
                    false => is_exclusive || status.is_consumed,
                };
                if !is_counted {
                    continue;
                }
                let before = before.get(name).copied().unwrap_or_default();
                let mut count = BacklogCount { status, may_be_copies, ..before };
                // A passive declare counts as use, and would keep a queue with `x-expires` from expiring.
                let would_expire = !status.is_consumed
                    && declare.is_some_and(|it| it.arguments.contains_key("x-expires"));
                if (would_expire || count.is_kept_empty()) && replacement.is_none() {
                    count.ready = 0;
                } else if is_free && (is_due || Some(count.at) < replacement) {
                    cx.upstreams.inspect(id, Requester::Backlog(name.to_owned(), cx.now), name);
                    (count.asked, asked) = (Some(cx.now), asked + 1);
                }
                self.counts.entry(id).or_default().insert(name.to_owned(), count);
            }
        }
        if is_due {
            self.next_count = cx.now + COUNT_INTERVAL.max(COUNT_INTERVAL * asked / 10);
        }
    }

    /// Whether any queue is being polled for its count.
    pub(in crate::session) fn is_counting(&self) -> bool {
        self.counts.values().flat_map(BTreeMap::values).any(|count| !count.is_kept_empty())
    }

    pub(in crate::session) fn handle_count(
        &mut self,
        upstream: UpstreamId,
        queue: &str,
        at: Duration,
        answer: &Answer,
    ) {
        // The client may have deleted the queue meanwhile.
        let Some(count) = self.counts.get_mut(&upstream).and_then(|all| all.get_mut(queue)) else {
            return;
        };
        match answer {
            Answer::Reply(reply) => {
                if let AMQPClass::Queue(queue::AMQPMethod::DeclareOk(ok)) = &reply.method {
                    (count.at, count.ready, count.asked) = (at, ok.message_count, None);
                }
            }
            Answer::Refused(_) => (count.at, count.ready, count.asked) = (at, 0, None),
            Answer::Ended(_) | Answer::Lost => {}
        }
    }

    /// Records that the client has purged or deleted the queue.
    pub(in crate::session) fn handle_emptied(&mut self, queue: &str) {
        self.counts
            .values_mut()
            .filter_map(|all| all.get_mut(queue))
            .for_each(|count| count.ready = 0);
    }

    pub(in crate::session) fn are_on(&self, upstream: UpstreamId) -> bool {
        self.counts.contains_key(&upstream)
    }

    /// Whether every temporary queue on the upstream has been found empty at or after `since`.
    pub(in crate::session) fn are_drained(&self, upstream: UpstreamId, since: Duration) -> bool {
        let mut counts = self.counts.get(&upstream).into_iter().flat_map(BTreeMap::values);
        counts.all(|count| count.at >= since && count.ready == 0 && !count.status.has_unsettled)
    }

    /// Deletes the upstream's exclusive queues, so that its replacement can declare them while it finishes.
    pub(in crate::session) fn release(
        &mut self,
        cx: &mut Context,
        log: &DeclarationLog,
        upstream: UpstreamId,
    ) {
        self.counts.remove(&upstream);
        let exclusive = log.temporary_queues().filter(|declare| declare.exclusive);
        for queue in BTreeSet::from_iter(exclusive.map(|declare| declare.queue.clone())) {
            let delete = queue::AMQPMethod::Delete(queue::Delete { queue, ..Default::default() });
            cx.upstreams.request_for(
                upstream,
                Purpose::Declare,
                Requester::Nobody,
                AMQPClass::Queue(delete),
            );
        }
    }

    /// Forgets an upstream that has ended. Returns an error for the client if messages may have been lost
    /// with it. `was_cut_off` means that others could still publish to the cluster while the upstream was
    /// silent.
    pub(in crate::session) fn handle_lost(
        &mut self,
        upstream: UpstreamId,
        cluster: &str,
        was_cut_off: bool,
    ) -> Option<Refusal> {
        let counts = self.counts.remove(&upstream)?;
        let (queue, _) = counts
            .iter()
            .find(|(_, it)| !it.may_be_copies && (it.has_messages() || was_cut_off))?;
        let text = format!(
            "CONNECTION_FORCED - queue '{queue}' has gone from cluster {cluster}, with its messages"
        );
        Some(Refusal::new(320, text))
    }
}
