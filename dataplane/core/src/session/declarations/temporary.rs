//! Exclusive and auto-delete queues go with the connection that uses them, messages and all. So the
//! session keeps count of what waits in them: to move them only when they are empty, and to tell the
//! client if messages were lost.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, queue};

use super::DeclarationLog;
use crate::Refusal;
use crate::session::context::Context;
use crate::session::upstreams::{Answer, Purpose, Requester, State};
use crate::session::{Role, UpstreamId};

/// How often the queues are counted that no consumer keeps empty. With many, each adds a tenth of it.
pub(in crate::session) const COUNT_INTERVAL: Duration = Duration::from_millis(250);

/// How the session's consumers read a queue on one upstream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::session) struct Reading {
    pub(in crate::session) is_consumed: bool,
    /// Whether the broker may send more, and so has nothing waiting once its deliveries have stopped.
    pub(in crate::session) has_room: bool,
    /// Whether the client has yet to answer for some of its messages.
    pub(in crate::session) has_unsettled: bool,
    pub(in crate::session) last_delivery: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Count {
    /// When the count was asked for.
    at: Duration,
    ready: u32,
    /// When the next was asked for, until that is answered.
    asked: Option<Duration>,
    reading: Reading,
    /// Whether its messages may be copies of the near cluster's, whose loss costs the client nothing.
    may_be_copies: bool,
}

impl Count {
    fn is_kept_empty(&self) -> bool {
        self.reading.has_room && self.ready == 0 && self.reading.last_delivery < Some(self.at)
    }

    /// A count that a slow reader's deliveries hold up shows a backlog too.
    fn has_messages(&self) -> bool {
        let overdue = self.asked.map(|asked| asked + COUNT_INTERVAL);
        self.ready > 0 || overdue.is_some() && self.reading.last_delivery > overdue
    }
}

#[derive(Debug, Default)]
pub(in crate::session) struct TemporaryQueues {
    /// Of the queues that would go with each upstream.
    counts: BTreeMap<UpstreamId, BTreeMap<String, Count>>,
    next_count: Duration,
}

impl TemporaryQueues {
    /// Counts them if that is due, or at once for an upstream that is to be replaced. `foreign` are the
    /// auto-delete queues that the client consumes and has not declared.
    pub(in crate::session) fn count(
        &mut self,
        cx: &mut Context,
        log: &DeclarationLog,
        foreign: &BTreeSet<&str>,
        reading: impl Fn(&str, UpstreamId) -> Reading,
    ) {
        let (is_due, mut asked) = (cx.now >= self.next_count, 0);
        for id in cx.upstreams.ids(|it| it.state == State::Active && it.role == Role::Consuming) {
            let departure = cx.upstreams[id].departure.map(|(since, _)| since);
            if !is_due && departure.is_none() {
                continue;
            }
            let cluster = &cx.upstreams[id].cluster;
            let (is_open, is_far) = (cx.upstreams[id].is_open(), cx.is_far(cluster));
            let bound = if is_far { log.bound_queues() } else { BTreeSet::new() };
            let is_free = log.is_applied(cx, cluster)
                && cx.upstreams.requesters(id, Purpose::Inspect).next().is_none();
            let before = self.counts.remove(&id).unwrap_or_default();
            let own = log.temporary_queues().map(|declare| (declare.queue.as_str(), Some(declare)));
            let all = own.chain(foreign.iter().map(|name| (*name, None)));
            for (name, declare) in all.filter(|_| is_open) {
                let (reading, is_exclusive) =
                    (reading(name, id), declare.is_some_and(|it| it.exclusive));
                let may_be_copies = is_far && (declare.is_none() || bound.contains(name));
                // Copies are taken only from an exclusive queue, so any other's would never run out.
                let is_counted = match may_be_copies {
                    true => is_exclusive && reading.is_consumed,
                    false => is_exclusive || reading.is_consumed,
                };
                if !is_counted {
                    continue;
                }
                let before = before.get(name).copied().unwrap_or_default();
                let mut count = Count { reading, may_be_copies, ..before };
                // A count would keep a queue from expiring.
                let would_expire = !reading.is_consumed
                    && declare.is_some_and(|it| it.arguments.contains_key("x-expires"));
                if (would_expire || count.is_kept_empty()) && departure.is_none() {
                    count.ready = 0;
                } else if is_free && (is_due || Some(count.at) < departure) {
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

    /// Whether any queue is counted by asking for it.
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
        // The client may have deleted it meanwhile.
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

    /// The client has purged or deleted the queue.
    pub(in crate::session) fn handle_emptied(&mut self, queue: &str) {
        self.counts
            .values_mut()
            .filter_map(|all| all.get_mut(queue))
            .for_each(|count| count.ready = 0);
    }

    pub(in crate::session) fn are_on(&self, upstream: UpstreamId) -> bool {
        self.counts.contains_key(&upstream)
    }

    /// Whether each has been found empty since that time.
    pub(in crate::session) fn are_drained(&self, upstream: UpstreamId, since: Duration) -> bool {
        let mut counts = self.counts.get(&upstream).into_iter().flat_map(BTreeMap::values);
        counts.all(|count| count.at >= since && count.ready == 0 && !count.reading.has_unsettled)
    }

    /// Deletes the exclusive ones, so that another upstream can declare them while this one finishes.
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

    /// What the client must be told, now that the upstream has gone. `was_cut_off` says that others
    /// could still publish to its cluster while it heard nothing.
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
