//! Keeps the messages of each key of an ordered topic in order.
//!
//! A producer picks a key's queue from the list in its route. So that list never changes with a failover or a drain.
//! The proxy instead maps each listed queue to a real one, and changes that only once the old queue has been read.

use std::collections::BTreeMap;
use std::time::Duration;

use tandem_names::RETRY_PREFIX;
use tandem_remoting::code::reply;
use tandem_remoting::{Command, Queues, READ, WRITE, json};

use super::broker_table::{Broker, BrokerTable, Route, TopicRoutes};
use super::request::SendRequest;

/// How long a topic counts as ordered after the last sign that it is. A consumer renews its locks every 20 s.
const EVIDENCE_LIFETIME: Duration = Duration::from_secs(600);
const MAX_TOPICS: usize = 10_000;

/// The topics that this proxy has itself seen to be ordered. The control plane learns of one a few seconds later.
#[derive(Debug, Default)]
pub struct OrderedTopics {
    last_seen: BTreeMap<String, Duration>,
}

impl OrderedTopics {
    /// Records a sign that `topic` is ordered.
    pub fn record(&mut self, topic: &str, now: Duration) {
        if self.last_seen.len() >= MAX_TOPICS {
            self.last_seen.retain(|_, at| now < *at + EVIDENCE_LIFETIME);
        }
        if let Some(at) = self.last_seen.get_mut(topic) {
            *at = now;
        } else if self.last_seen.len() < MAX_TOPICS && !topic.starts_with(RETRY_PREFIX) {
            self.last_seen.insert(topic.to_owned(), now);
        }
    }

    /// Records the topics of the queues that a broker has locked, according to its `answer`. Only an orderly consumer
    /// asks for locks.
    pub fn record_locks(&mut self, answer: &Command, now: Duration) {
        let body =
            json::read(&answer.body).ok().filter(|_| answer.code == reply::OK).unwrap_or_default();
        let locked = body["lockOKMQSet"].as_array().into_iter().flatten();
        let topics = locked.filter_map(|queue| queue["topic"].as_str());
        topics.filter(|topic| topic.len() <= 255).for_each(|topic| self.record(topic, now));
    }

    /// Whether `topic` is ordered, as far as this proxy or the control plane knows.
    pub fn contains(&self, table: &BrokerTable, topic: &str, now: Duration) -> bool {
        table.ordered_topics.contains(topic)
            || self.last_seen.get(topic).is_some_and(|at| now < *at + EVIDENCE_LIFETIME)
    }
}

impl Broker {
    /// Returns how many queues of the ordered `topic` it has for producers.
    fn ordered_queue_count(&self, topic: &str, routes: &TopicRoutes) -> Option<u32> {
        let listed = self.queues(routes).filter(|queues| queues.is_writable() && !self.is_retired);
        self.ordered_queues.get(topic).copied().or(listed.map(|queues| queues.write_queue_nums))
    }
}

impl BrokerTable {
    /// Returns the route of an ordered topic. Producers get the queues of the usual cluster, whatever their health.
    /// Consumers get all that the name servers list, since one that drops a queue reads some of it again later.
    pub fn ordered_route(&self, topic: &str, routes: &TopicRoutes) -> Route {
        let mut route = Route::new();
        let mut for_producers = Vec::new();
        for (alias, broker) in &self.brokers {
            if let Some(mut queues) = broker.queues(routes).copied().filter(|_| !broker.is_retired)
            {
                queues.perm &= READ;
                route.insert(alias.clone(), queues);
            }
            let count = broker.ordered_queue_count(topic, routes);
            for_producers
                .extend(count.map(|count| (broker.cluster != self.usual_cluster, alias, count)));
        }
        let has_usual = for_producers.iter().any(|(is_other, ..)| !is_other);
        for (_, alias, count) in for_producers.into_iter().filter(|it| !(it.0 && has_usual)) {
            let queues = route.entry(alias.clone()).or_insert(Queues::write_only(count));
            (queues.perm, queues.write_queue_nums) = (queues.perm | WRITE, count);
        }
        route
    }

    /// Returns the queue that should now store what is sent to a queue of `named`. It depends only on the directions,
    /// so every proxy of a site chooses the same one.
    fn ordered_destination<'a>(
        &'a self,
        named: &'a Broker,
        send: &SendRequest,
        routes: &TopicRoutes,
    ) -> Option<(&'a Broker, u32)> {
        let writable = self.brokers.values().filter(|broker| broker.rank.is_some());
        let mut candidates: Vec<(&Broker, u32)> = writable
            .filter_map(|broker| {
                let count = broker.ordered_queue_count(&send.topic, routes);
                let queue =
                    if broker == named { send.queue } else { send.queue.checked_rem(count?)? };
                (!send.is_signed || queue == send.queue).then_some((broker, queue))
            })
            .collect();
        let best = candidates.iter().map(|(broker, _)| broker.rank).min();
        candidates.retain(|(broker, _)| Some(broker.rank) == best);
        let siblings = self.brokers.values().filter(|broker| broker.cluster == named.cluster);
        let position = siblings.take_while(|broker| *broker != named).count();
        let chosen = (candidates.iter().find(|(broker, _)| *broker == named))
            .or_else(|| candidates.iter().find(|(broker, _)| broker.stands_in_for(named)))
            .or_else(|| candidates.get(position.checked_rem(candidates.len())?));
        chosen.copied().or((named.is_allowed && !named.is_retired).then_some((named, send.queue)))
    }
}

/// One real queue of a topic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QueueAddress {
    /// The name of its cluster.
    pub cluster: String,
    /// Its broker's `brokerName`.
    pub broker: String,
    /// Its id.
    pub queue: u32,
}

impl QueueAddress {
    fn new(broker: &Broker, queue: u32) -> Self {
        Self { cluster: broker.cluster.clone(), broker: broker.name.clone(), queue }
    }
}

/// What to do with a send to an ordered topic.
pub enum OrderStep<'a> {
    /// Pass this request to this broker's master, and to no other.
    Send(&'a Broker, Command),
    /// Wait until no earlier send is in flight, and pass this queue's progress to [`OrderedQueue::observe`].
    Await(QueueAddress),
    /// No broker takes it now.
    Refuse,
}

#[derive(Debug, Default)]
enum Unread {
    /// This proxy has not sent to the queue yet.
    #[default]
    Unknown,
    /// Messages may wait in this queue. The offset is where it ended when sends began to be held.
    In(QueueAddress, Option<u64>),
    Nowhere,
}

/// One queue in a producer's list, and where its unread messages are.
#[derive(Debug, Default)]
pub struct OrderedQueue {
    unread: Unread,
}

impl OrderedQueue {
    /// Decides what to do with `request`, for which [`BrokerTable::dispatch`] returned `named` and `send`.
    pub fn next_step<'a>(
        &mut self,
        table: &'a BrokerTable,
        routes: &TopicRoutes,
        (request, named, send): (&Command, &'a Broker, &SendRequest),
    ) -> OrderStep<'a> {
        let Some((broker, queue)) = table.ordered_destination(named, send, routes) else {
            return OrderStep::Refuse;
        };
        // Earlier sends are taken to have gone where they were addressed. In a single-active pair that may be the
        // standby, which the control plane has had read before it opened the other cluster.
        let may_hold_some = !table.is_single_active || named.cluster == broker.cluster;
        if matches!(self.unread, Unread::Unknown) && may_hold_some {
            self.unread = Unread::In(QueueAddress::new(named, send.queue), None);
        }
        let destination = QueueAddress::new(broker, queue);
        if let Unread::In(old, _) = &self.unread
            && *old != destination
            && table.find(&old.cluster, &old.broker).is_some_and(|(_, it)| !it.is_written_off)
        {
            return OrderStep::Await(old.clone());
        }
        self.unread = Unread::In(destination, None);
        OrderStep::Send(broker, send.to_queue(request, queue))
    }

    /// Takes the offset at which `queue` ends, and the one up to which it has been read. Returns whether sends may go on.
    ///
    /// Only what was there at the first reading is awaited, because the other site may go on writing to the queue.
    pub fn observe(&mut self, queue: &QueueAddress, end: u64, read: u64) -> bool {
        if let Unread::In(old, awaited) = &mut self.unread
            && old == queue
        {
            if read < end.min(*awaited.get_or_insert(end)) {
                return false;
            }
            self.unread = Unread::Nowhere;
        }
        true
    }
}
