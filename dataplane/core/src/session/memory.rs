//! The client's declarations, for the clusters that have missed or lost them.
//!
//! A durable one is forgotten once every cluster has it: to repeat it later would bring back what
//! somebody may have deleted since. A deletion is never repeated.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, exchange, queue};

use super::lanes::{Asker, Job};
use super::{LegId, Role, Session};
use crate::frame::method_bytes;
use crate::{Course, Refusal};

/// How many are remembered. One that is over a KiB counts once for each.
const DECLARATIONS: usize = 10_000;
/// The first pause before what a broker has refused is tried again.
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(250);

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
    /// Those that have refused it for now.
    refused: BTreeSet<String>,
}

#[derive(Debug, Default)]
pub(super) struct Memory {
    /// In the order in which they were made.
    entries: BTreeMap<u64, Entry>,
}

impl Memory {
    /// Takes note of an operation that those clusters have `done`.
    pub(super) fn note(
        &mut self,
        method: &AMQPClass,
        done: BTreeSet<String>,
        course: &Course,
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
        let is_everywhere = course.places.iter().all(|place| done.contains(&place.name));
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
                let id = self.entries.last_key_value().map_or(0, |(id, _)| id + 1);
                self.entries.insert(
                    id,
                    Entry {
                        method: method.clone(),
                        weight: method_bytes(method).div_ceil(1 << 10),
                        is_transient,
                        done,
                        refused: BTreeSet::new(),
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
        self.entries.retain(|_, entry| !names(&entry.method).contains(&name));
    }

    /// Whether the client has declared the queue as its own.
    pub(super) fn is_exclusive(&self, name: &str) -> bool {
        self.entries.values().any(|entry| match &entry.method {
            AMQPClass::Queue(queue::AMQPMethod::Declare(declare)) => {
                declare.exclusive && declare.queue.as_str() == name
            }
            _ => false,
        })
    }

    /// The queue has gone.
    pub(super) fn forget_queue(&mut self, queue: &str) {
        self.forget(Name::Queue(queue));
    }

    /// The queue has no consumer of this session any more.
    pub(super) fn forget_if_auto_delete(&mut self, name: &str) {
        let goes = |entry: &Entry| matches!(&entry.method, AMQPClass::Queue(queue::AMQPMethod::Declare(declare)) if declare.auto_delete && declare.queue.as_str() == name);
        if self.entries.values().any(goes) {
            self.forget_queue(name);
        }
    }

    /// `cluster` may have lost what is transient: of that queue, or all of it.
    pub(super) fn lose(&mut self, cluster: &str, queue: Option<&str>) {
        for entry in self.entries.values_mut().filter(|entry| entry.is_transient) {
            if queue.is_none_or(|queue| names(&entry.method).contains(&Name::Queue(queue))) {
                entry.done.remove(cluster);
                entry.refused.remove(cluster);
            }
        }
    }

    /// Whether `cluster` has made or refused each of them.
    pub(super) fn has_been_put_to(&self, cluster: &str) -> bool {
        self.lacking(cluster).all(|(_, entry)| entry.refused.contains(cluster))
    }

    fn lacking<'a>(&'a self, cluster: &'a str) -> impl Iterator<Item = (&'a u64, &'a Entry)> {
        self.entries.iter().filter(move |(_, entry)| !entry.done.contains(cluster))
    }
}

impl Session {
    /// Whether the leg has declarations to make that the client takes for made.
    pub(super) fn is_behind(&self, leg: LegId) -> bool {
        let lane = self.legs.get(&leg).and_then(|leg| leg.lanes.get(leg.jobs.get(&Job::Declare)?));
        lane.into_iter().flat_map(|lane| &lane.questions).any(|(asker, _)| match *asker {
            Asker::Op(number, id) => !self.is_live(number, id),
            _ => true,
        })
    }

    /// Whether `cluster` has had its chance to make all that the client has declared.
    pub(super) fn has_declarations(&self, cluster: &str) -> bool {
        self.memory.has_been_put_to(cluster)
            && self.leg(cluster, Role::Consuming).is_none_or(|(leg, _)| !self.is_behind(leg))
    }

    /// Sends each cluster what it lacks.
    pub(super) fn recall(&mut self) {
        for i in 0..self.course.places.len() {
            let cluster = &self.course.places[i].name;
            let Some((id, leg)) = self.leg(cluster, Role::Consuming) else { continue };
            if leg.rest.holds(self.now) && self.memory.has_been_put_to(cluster)
                || self.is_behind(id)
            {
                continue;
            }
            let lacking: Vec<(u64, AMQPClass)> = self
                .memory
                .lacking(cluster)
                .map(|(id, entry)| (*id, entry.method.clone()))
                .collect();
            for (entry, method) in lacking {
                self.ask(id, Job::Declare, Asker::Recall(entry), method);
            }
        }
    }

    pub(super) fn on_recalled(&mut self, leg: LegId, id: u64, refusal: Option<Refusal>) {
        let Some((leg, entry)) = self.legs.get_mut(&leg).zip(self.memory.entries.get_mut(&id))
        else {
            return;
        };
        // What it needs may yet be copied there, and an old connection may yet let go of its queue.
        if refusal.is_some_and(|refusal| [404, 405].contains(&refusal.code)) {
            entry.refused.insert(leg.cluster.clone());
            if !leg.rest.holds(self.now) {
                leg.rest.add(self.now, RETRY_PAUSE);
            }
            return;
        }
        entry.done.insert(leg.cluster.clone());
        if !entry.is_transient
            && self.course.places.iter().all(|place| entry.done.contains(&place.name))
        {
            self.memory.entries.remove(&id);
        }
    }

    /// A declaration over which a broker closed the whole connection is not sent there again.
    pub(super) fn excuse_recall(&mut self, leg: LegId) {
        let lane = self.legs.get(&leg).and_then(|leg| leg.lanes.get(leg.jobs.get(&Job::Declare)?));
        if let Some(&(Asker::Recall(id), _)) = lane.and_then(|lane| lane.questions.front()) {
            self.on_recalled(leg, id, None);
        }
    }
}
