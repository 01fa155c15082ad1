//! The client's declarations, for the clusters that have missed or lost them.
//!
//! A durable one is forgotten once every cluster has it: to repeat it later would bring back what
//! somebody may have deleted since. A deletion is never repeated.

use std::collections::{BTreeMap, BTreeSet};

use amq_protocol::protocol::{AMQPClass, exchange, queue};

use crate::frame::method_bytes;
use crate::session::backoff::{Backoff, RETRY_PAUSE};
use crate::session::context::Context;
use crate::session::upstreams::{Answer, Purpose, Requester, State};
use crate::session::{QueueInfo, Role, UpstreamId};
use crate::{Refusal, RouteTable};

/// How many are remembered. One that is over a KiB counts once for each.
const DECLARATIONS: usize = 10_000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Name<'a> {
    Queue(&'a str),
    Exchange(&'a str),
}

/// What a declaration makes, or what a binding joins.
fn names(method: &AMQPClass) -> Vec<Name<'_>> {
    use {exchange::AMQPMethod as E, queue::AMQPMethod as Q};

    match method {
        AMQPClass::Queue(Q::Declare(declare)) => vec![Name::Queue(declare.queue.as_str())],
        AMQPClass::Queue(Q::Bind(bind)) => {
            vec![Name::Queue(bind.queue.as_str()), Name::Exchange(bind.exchange.as_str())]
        }
        AMQPClass::Exchange(E::Declare(declare)) => vec![Name::Exchange(declare.exchange.as_str())],
        AMQPClass::Exchange(E::Bind(bind)) => {
            vec![Name::Exchange(bind.source.as_str()), Name::Exchange(bind.destination.as_str())]
        }
        _ => Vec::new(),
    }
}

#[derive(Debug)]
struct Entry {
    method: AMQPClass,
    weight: usize,
    /// Whether it can go with a connection or a broker.
    is_transient: bool,
    /// The clusters that have it.
    done: BTreeSet<String>,
    /// Those that have refused it for now, and whether each lacks it meanwhile.
    refused: BTreeMap<String, bool>,
    /// Those that have refused it for good.
    banned: BTreeSet<String>,
}

#[derive(Debug, Default)]
pub(in crate::session) struct DeclarationLog {
    /// In the order in which they were made.
    entries: BTreeMap<u64, Entry>,
    last_id: u64,
    /// By cluster. Keeps what it has refused from being tried again at once.
    backoffs: BTreeMap<String, Backoff>,
    /// What the latest declarations say of their queues. It outlasts their entries.
    queues: BTreeMap<String, QueueInfo>,
}

impl DeclarationLog {
    /// Takes note of an operation that those clusters have `done`.
    pub(in crate::session) fn note(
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
                if self.queues.len() == DECLARATIONS {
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
            None if self.entries.values().map(|entry| entry.weight).sum::<usize>()
                >= DECLARATIONS =>
            {
                let text = format!(
                    "RESOURCE_ERROR - a connection may have {DECLARATIONS} declarations to remember"
                );
                return Err(Refusal::new(506, text));
            }
            None => {
                self.last_id += 1;
                self.entries.insert(
                    self.last_id,
                    Entry {
                        method: method.clone(),
                        weight: method_bytes(method).div_ceil(1 << 10),
                        is_transient,
                        done,
                        refused: BTreeMap::new(),
                        banned: BTreeSet::new(),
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
            Queue(Q::Delete(delete)) => return self.forget(Name::Queue(delete.queue.as_str())),
            Exchange(E::Delete(delete)) => {
                return self.forget(Name::Exchange(delete.exchange.as_str()));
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

    fn forget(&mut self, name: Name<'_>) {
        if let Name::Queue(queue) = name {
            self.queues.remove(queue);
        }
        self.entries.retain(|_, entry| !names(&entry.method).contains(&name));
    }

    pub(in crate::session) fn queue_info(&self, queue: &str) -> Option<QueueInfo> {
        self.queues.get(queue).copied()
    }

    /// Whether the queue is declared again on a cluster that has lost it.
    pub(in crate::session) fn would_declare(&self, queue: &str) -> bool {
        self.entries.values().any(|entry| names(&entry.method) == [Name::Queue(queue)])
    }

    /// The queues whose bindings it remembers, as it does those of every temporary queue.
    pub(super) fn bound_queues(&self) -> BTreeSet<&str> {
        let bound = self.entries.values().filter_map(|entry| match &entry.method {
            AMQPClass::Queue(queue::AMQPMethod::Bind(bind)) => Some(bind.queue.as_str()),
            _ => None,
        });
        bound.collect()
    }

    /// The client's exclusive and auto-delete queues.
    pub(super) fn temporary_queues(&self) -> impl Iterator<Item = &queue::Declare> {
        self.entries.values().filter_map(|entry| match &entry.method {
            AMQPClass::Queue(queue::AMQPMethod::Declare(it)) if it.exclusive || it.auto_delete => {
                Some(it)
            }
            _ => None,
        })
    }

    /// Whether the client has declared the queue as its own.
    pub(in crate::session) fn is_exclusive(&self, name: &str) -> bool {
        self.temporary_queues().any(|it| it.exclusive && it.queue.as_str() == name)
    }

    /// The queue has gone.
    pub(in crate::session) fn forget_queue(&mut self, queue: &str) {
        self.forget(Name::Queue(queue));
    }

    /// The queue has no consumer of this session any more.
    pub(in crate::session) fn forget_if_auto_delete(&mut self, name: &str) {
        if self.temporary_queues().any(|it| it.auto_delete && it.queue.as_str() == name) {
            self.forget_queue(name);
        }
    }

    /// `cluster` may have lost what is transient: of that queue, or all of it.
    pub(in crate::session) fn lose(&mut self, cluster: &str, queue: Option<&str>) {
        for entry in
            self.entries.values_mut().filter(|it| it.is_transient && !it.banned.contains(cluster))
        {
            if queue.is_none_or(|queue| names(&entry.method).contains(&Name::Queue(queue))) {
                entry.done.remove(cluster);
                entry.refused.remove(cluster);
            }
        }
    }

    /// Whether `cluster` has made or refused each of them.
    pub(in crate::session) fn has_been_put_to(&self, cluster: &str) -> bool {
        self.lacking(cluster).all(|(_, entry)| entry.refused.contains_key(cluster))
    }

    /// Whether `cluster` has refused a declaration, and so may drop what another would keep.
    pub(in crate::session) fn is_refused_by(&self, cluster: &str) -> bool {
        let is_refused = |it: &Entry| {
            it.banned.contains(cluster)
                || it.refused.get(cluster) == Some(&true) && !it.done.contains(cluster)
        };
        self.entries.values().any(is_refused)
    }

    fn lacking<'a>(&'a self, cluster: &'a str) -> impl Iterator<Item = (&'a u64, &'a Entry)> {
        self.entries.iter().filter(move |(_, entry)| !entry.done.contains(cluster))
    }

    /// Whether the upstream has declarations to make that the client takes for made.
    fn is_behind(cx: &Context, upstream: UpstreamId) -> bool {
        let mut waiting = cx.upstreams.requesters(upstream, Purpose::Declare);
        waiting.any(|by| !matches!(by, Requester::Declaration { .. }))
    }

    /// Whether `cluster` has had its chance to make all that the client has declared.
    pub(in crate::session) fn is_applied(&self, cx: &Context, cluster: &str) -> bool {
        let upstream = cx.upstreams.active(cluster, Role::Consuming);
        self.has_been_put_to(cluster) && upstream.is_none_or(|id| !Self::is_behind(cx, id))
    }

    /// Sends each cluster what it lacks.
    pub(in crate::session) fn replay(&mut self, cx: &mut Context) {
        self.backoffs.retain(|cluster, _| cx.routes.cluster(cluster).is_some());
        for id in cx.upstreams.ids(|it| it.state == State::Active && it.role == Role::Consuming) {
            let cluster = cx.upstreams[id].cluster.clone();
            let rests = self.backoffs.get(&cluster).is_some_and(|backoff| backoff.holds(cx.now));
            // The upstream that it replaces must let go of its temporary queues first.
            let is_held = cx.upstreams.iter().any(|(old, it)| {
                (&it.cluster, it.role, it.state) == (&cluster, Role::Consuming, State::Retiring)
                    && cx.upstreams.is_waiting(old)
                    && !cx.upstreams.is_stalled(old)
            });
            if rests && self.has_been_put_to(&cluster) || is_held || Self::is_behind(cx, id) {
                continue;
            }
            for (entry, Entry { method, .. }) in self.lacking(&cluster) {
                let by = Requester::Replay(*entry);
                cx.upstreams.request_for(id, Purpose::Declare, by, method.clone());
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
        // The client may have deleted it meanwhile.
        let Some(entry) = self.entries.get_mut(&id) else { return };
        match answer {
            Answer::Lost => return,
            Answer::Ended(refusal) if refusal.is_brokers_fault() => return,
            // What it needs may yet be copied there, and an old connection may yet let go of its queue.
            Answer::Refused(Refusal { code: code @ (404 | 405), .. }) => {
                entry.refused.insert(cluster.to_owned(), *code == 404);
                let backoff = self.backoffs.entry(cluster.to_owned()).or_default();
                if !backoff.holds(cx.now) {
                    backoff.add(cx.now, RETRY_PAUSE);
                }
                return;
            }
            // The cluster has it, with other arguments.
            Answer::Refused(refusal) if refusal.text.contains("inequivalent arg") => {}
            // It would close every new channel or connection in turn.
            Answer::Ended(_) | Answer::Refused(_) => _ = entry.banned.insert(cluster.to_owned()),
            Answer::Reply(_) => {}
        }
        entry.done.insert(cluster.to_owned());
        entry.refused.remove(cluster);
        let is_everywhere = cx.routes.clusters.iter().all(|it| entry.done.contains(&it.name));
        if !entry.is_transient && is_everywhere && entry.banned.is_empty() {
            self.entries.remove(&id);
        }
    }
}
