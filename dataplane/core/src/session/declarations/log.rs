//! Remembers the client's declarations, and replays them on clusters that have missed or lost them.
//!
//! A transient declaration is kept, since it can vanish with a connection or a broker. A durable one is
//! forgotten once every cluster has it, because replaying it later would bring back something that may have
//! been deleted since. A deletion is never replayed.

use std::collections::{BTreeMap, BTreeSet};

use amq_protocol::protocol::{AMQPClass, exchange, queue};

use crate::frame::method_bytes;
use crate::session::backoff::{Backoff, RETRY_PAUSE};
use crate::session::context::Context;
use crate::session::upstreams::{Answer, Purpose, Requester, UpstreamState};
use crate::session::{QueueInfo, Role, UpstreamId};
use crate::{Refusal, RouteTable};

/// How many declarations are remembered. A large one counts once for each KiB.
const MAX_DECLARATIONS: usize = 10_000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum ObjectName<'a> {
    Queue(&'a str),
    Exchange(&'a str),
}

/// Returns the object that a declaration creates, or the two that a binding joins.
fn names(method: &AMQPClass) -> Vec<ObjectName<'_>> {
    use {exchange::AMQPMethod as E, queue::AMQPMethod as Q};

    match method {
        AMQPClass::Queue(Q::Declare(declare)) => vec![ObjectName::Queue(declare.queue.as_str())],
        AMQPClass::Queue(Q::Bind(bind)) => {
            vec![
                ObjectName::Queue(bind.queue.as_str()),
                ObjectName::Exchange(bind.exchange.as_str()),
            ]
        }
        AMQPClass::Exchange(E::Declare(declare)) => {
            vec![ObjectName::Exchange(declare.exchange.as_str())]
        }
        AMQPClass::Exchange(E::Bind(bind)) => {
            vec![
                ObjectName::Exchange(bind.source.as_str()),
                ObjectName::Exchange(bind.destination.as_str()),
            ]
        }
        _ => Vec::new(),
    }
}

#[derive(Debug)]
struct Entry {
    method: AMQPClass,
    size_kib: usize,
    /// Whether the object can vanish with a connection or a broker.
    is_transient: bool,
    /// The clusters that have it.
    done: BTreeSet<String>,
    /// The clusters that have refused it for now. The value is true for a 404, when the cluster lacks the
    /// object.
    refused: BTreeMap<String, bool>,
    /// The clusters that have refused it for good.
    refused_for_good: BTreeSet<String>,
}

#[derive(Debug, Default)]
pub(in crate::session) struct DeclarationLog {
    /// In the order in which the client declared them.
    entries: BTreeMap<u64, Entry>,
    last_id: u64,
    /// By cluster. Delays the retry of what a cluster has refused.
    backoffs: BTreeMap<String, Backoff>,
    /// The kind of each queue that the client has declared. This is kept after the queue's entry is
    /// dropped.
    queues: BTreeMap<String, QueueInfo>,
}

impl DeclarationLog {
    /// Records a method that the clusters in `done` have carried out. Fails if the log is full.
    pub(in crate::session) fn record(
        &mut self,
        method: &AMQPClass,
        done: BTreeSet<String>,
        routes: &RouteTable,
    ) -> Result<(), Refusal> {
        use AMQPClass::{Exchange, Queue};
        use {exchange::AMQPMethod as E, queue::AMQPMethod as Q};

        let is_transient = match method.clone() {
            Queue(Q::Declare(declare))
                if declare.passive || declare.queue.as_str().starts_with("amq.") =>
            {
                return Ok(());
            }
            Exchange(E::Declare(declare)) if declare.passive => return Ok(()),
            Queue(Q::Declare(declare)) => {
                if self.queues.len() == MAX_DECLARATIONS {
                    self.queues.pop_first();
                }
                self.queues.insert(declare.queue.to_string(), QueueInfo::of(&declare));
                !declare.durable || declare.exclusive || declare.auto_delete
            }
            Exchange(E::Declare(declare)) => !declare.durable || declare.auto_delete,
            Queue(Q::Bind(_)) | Exchange(E::Bind(_)) => {
                let (ends, mut transient) =
                    (names(method), self.entries.values().filter(|entry| entry.is_transient));
                transient.any(|entry| matches!(names(&entry.method).as_slice(), [made] if ends.contains(made)))
            }
            undoing => {
                self.undo(undoing);
                return Ok(());
            }
        };
        let is_everywhere = routes.clusters.iter().all(|cluster| done.contains(&cluster.name));
        match self.entries.values().position(|entry| entry.method == *method) {
            Some(i) => self
                .entries
                .values_mut()
                .skip(i)
                .take(1)
                .for_each(|entry| entry.done.extend(done.clone())),
            None if is_everywhere && !is_transient => {}
            None if self.entries.values().map(|entry| entry.size_kib).sum::<usize>()
                >= MAX_DECLARATIONS =>
            {
                let text = format!(
                    "RESOURCE_ERROR - the connection has reached its limit of {MAX_DECLARATIONS} remembered declarations"
                );
                return Err(Refusal::new(506, text));
            }
            None => {
                self.last_id += 1;
                self.entries.insert(
                    self.last_id,
                    Entry {
                        method: method.clone(),
                        size_kib: method_bytes(method).div_ceil(1 << 10),
                        is_transient,
                        done,
                        refused: BTreeMap::new(),
                        refused_for_good: BTreeSet::new(),
                    },
                );
            }
        }
        Ok(())
    }

    fn undo(&mut self, method: AMQPClass) {
        use AMQPClass::{Exchange, Queue};
        use {exchange::AMQPMethod as E, queue::AMQPMethod as Q};

        let binding = match method {
            Queue(Q::Delete(delete)) => {
                return self.forget(ObjectName::Queue(delete.queue.as_str()));
            }
            Exchange(E::Delete(delete)) => {
                return self.forget(ObjectName::Exchange(delete.exchange.as_str()));
            }
            Queue(Q::Unbind(queue::Unbind { queue, exchange, routing_key, arguments })) => {
                Queue(Q::Bind(queue::Bind {
                    queue,
                    exchange,
                    routing_key,
                    nowait: false,
                    arguments,
                }))
            }
            Exchange(E::Unbind(exchange::Unbind {
                destination,
                source,
                routing_key,
                nowait,
                arguments,
            })) => Exchange(E::Bind(exchange::Bind {
                destination,
                source,
                routing_key,
                nowait,
                arguments,
            })),
            _ => return,
        };
        self.entries.retain(|_, entry| entry.method != binding);
    }

    fn forget(&mut self, name: ObjectName<'_>) {
        if let ObjectName::Queue(queue) = name {
            self.queues.remove(queue);
        }
        self.entries.retain(|_, entry| !names(&entry.method).contains(&name));
    }

    pub(in crate::session) fn queue_info(&self, queue: &str) -> Option<QueueInfo> {
        self.queues.get(queue).copied()
    }

    /// Whether a replay would declare the queue again on a cluster that has lost it.
    pub(in crate::session) fn would_declare(&self, queue: &str) -> bool {
        self.entries.values().any(|entry| names(&entry.method) == [ObjectName::Queue(queue)])
    }

    /// Returns the queues that have a binding in the log. The bindings of a temporary queue always stay
    /// there.
    pub(super) fn bound_queues(&self) -> BTreeSet<&str> {
        let bound = self.entries.values().filter_map(|entry| match &entry.method {
            AMQPClass::Queue(queue::AMQPMethod::Bind(bind)) => Some(bind.queue.as_str()),
            _ => None,
        });
        bound.collect()
    }

    /// Returns the declarations of the client's exclusive and auto-delete queues.
    pub(super) fn temporary_queues(&self) -> impl Iterator<Item = &queue::Declare> {
        self.entries.values().filter_map(|entry| match &entry.method {
            AMQPClass::Queue(queue::AMQPMethod::Declare(it)) if it.exclusive || it.auto_delete => {
                Some(it)
            }
            _ => None,
        })
    }

    /// Whether the client has declared the queue as exclusive.
    pub(in crate::session) fn is_exclusive(&self, name: &str) -> bool {
        self.temporary_queues().any(|it| it.exclusive && it.queue.as_str() == name)
    }

    /// Forgets a queue that has been deleted, and its bindings.
    pub(in crate::session) fn forget_queue(&mut self, queue: &str) {
        self.forget(ObjectName::Queue(queue));
    }

    /// Call this when the session's last consumer of a queue ends, which deletes an auto-delete queue.
    pub(in crate::session) fn forget_if_auto_delete(&mut self, name: &str) {
        if self.temporary_queues().any(|it| it.auto_delete && it.queue.as_str() == name) {
            self.forget_queue(name);
        }
    }

    /// Marks transient entries for replay on `cluster`: those that involve `queue`, or all if that is
    /// `None`.
    pub(in crate::session) fn mark_lost(&mut self, cluster: &str, queue: Option<&str>) {
        for entry in self
            .entries
            .values_mut()
            .filter(|it| it.is_transient && !it.refused_for_good.contains(cluster))
        {
            if queue.is_none_or(|queue| names(&entry.method).contains(&ObjectName::Queue(queue))) {
                entry.done.remove(cluster);
                entry.refused.remove(cluster);
            }
        }
    }

    /// Whether `cluster` has either carried out or refused every entry.
    pub(in crate::session) fn was_tried_on(&self, cluster: &str) -> bool {
        self.lacking(cluster).all(|(_, entry)| entry.refused.contains_key(cluster))
    }

    /// Whether `cluster` has refused a declaration, and so may drop messages that another cluster would
    /// route.
    pub(in crate::session) fn is_refused_by(&self, cluster: &str) -> bool {
        let is_refused = |it: &Entry| {
            it.refused_for_good.contains(cluster)
                || it.refused.get(cluster) == Some(&true) && !it.done.contains(cluster)
        };
        self.entries.values().any(is_refused)
    }

    fn lacking<'a>(&'a self, cluster: &'a str) -> impl Iterator<Item = (&'a u64, &'a Entry)> {
        self.entries.iter().filter(move |(_, entry)| !entry.done.contains(cluster))
    }

    /// Whether the upstream is still working on declarations that the client believes to be done.
    fn is_behind(cx: &Context, upstream: UpstreamId) -> bool {
        let mut waiting = cx.upstreams.requesters(upstream, Purpose::Declare);
        waiting.any(|by| !matches!(by, Requester::Declaration { .. }))
    }

    /// Whether `cluster` has answered for everything that the client has declared.
    pub(in crate::session) fn is_applied(&self, cx: &Context, cluster: &str) -> bool {
        let upstream = cx.upstreams.active(cluster, Role::Consuming);
        self.was_tried_on(cluster) && upstream.is_none_or(|id| !Self::is_behind(cx, id))
    }

    /// Sends each cluster the declarations that it lacks.
    pub(in crate::session) fn replay(&mut self, cx: &mut Context) {
        self.backoffs.retain(|cluster, _| cx.routes.cluster(cluster).is_some());
        for id in
            cx.upstreams.ids(|it| it.state == UpstreamState::Active && it.role == Role::Consuming)
        {
            let cluster = cx.upstreams[id].cluster.clone();
            let is_backing_off =
                self.backoffs.get(&cluster).is_some_and(|backoff| backoff.is_waiting(cx.now));
            // The upstream that this one replaces must release its temporary queues first.
            let is_held = cx.upstreams.iter().any(|(old, it)| {
                (&it.cluster, it.role, it.state)
                    == (&cluster, Role::Consuming, UpstreamState::Retiring)
                    && cx.upstreams.is_waiting(old)
                    && !cx.upstreams.is_stalled(old)
            });
            if is_backing_off && self.was_tried_on(&cluster) || is_held || Self::is_behind(cx, id) {
                continue;
            }
            for (entry, Entry { method, .. }) in self.lacking(&cluster) {
                let by = Requester::Replay(*entry);
                let method = super::translation::for_cluster(&cx.routes, &cluster, method, false);
                cx.upstreams.request_for(id, Purpose::Declare, by, method);
            }
        }
    }

    pub(in crate::session) fn handle_replayed(
        &mut self,
        cx: &Context,
        cluster: &str,
        id: u64,
        answer: &Answer,
    ) {
        // The client may have deleted the object meanwhile.
        let Some(entry) = self.entries.get_mut(&id) else { return };
        match answer {
            Answer::Lost => return,
            Answer::Ended(refusal) if refusal.is_brokers_fault() => return,
            // Try again later. After a 404, sync may yet copy the missing object there. After a 405, an old
            // connection may yet release its exclusive queue.
            Answer::Refused(Refusal { code: code @ (404 | 405), .. }) => {
                entry.refused.insert(cluster.to_owned(), *code == 404);
                let backoff = self.backoffs.entry(cluster.to_owned()).or_default();
                if !backoff.is_waiting(cx.now) {
                    backoff.add(cx.now, RETRY_PAUSE);
                }
                return;
            }
            // The cluster already has the object, with other arguments.
            Answer::Refused(refusal) if refusal.text.contains("inequivalent arg") => {}
            // Retrying would close one new channel or connection after another.
            Answer::Ended(_) | Answer::Refused(_) => {
                _ = entry.refused_for_good.insert(cluster.to_owned())
            }
            Answer::Reply(_) => {}
        }
        entry.done.insert(cluster.to_owned());
        entry.refused.remove(cluster);
        let is_everywhere = cx.routes.clusters.iter().all(|it| entry.done.contains(&it.name));
        if !entry.is_transient && is_everywhere && entry.refused_for_good.is_empty() {
            self.entries.remove(&id);
        }
    }
}
