//! Enforces the grants of an application's key, and counts the session's use of each topic.

use std::collections::{BTreeMap, BTreeSet};

use amq_protocol::protocol::{AMQPClass, basic, queue};

use super::Counters;
use crate::{Access, Refusal, RouteCluster, RouteTable};

/// Without a key, the policy allows everything and leaves the checking to the brokers.
#[derive(Debug, Default)]
pub(super) struct AccessPolicy {
    /// Whether the client has done more than publish, and so needs more than its publishing upstreams.
    is_used: bool,
    /// The queues that the client has used with its key. It needs only the clusters that have them.
    queues: BTreeSet<String>,
    /// The counters of each topic since they were last taken.
    usage: BTreeMap<String, Counters>,
}

/// Returns the queue that a consume, get, declare or purge names.
pub(super) fn queue_of(method: &AMQPClass) -> Option<&str> {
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

impl AccessPolicy {
    /// Refuses a method that is not granted. Returns its reply, if that is known without asking a broker.
    pub(super) fn admit(
        &mut self,
        access: Option<&Access>,
        method: &mut AMQPClass,
    ) -> Result<Option<AMQPClass>, Refusal> {
        self.is_used = true;
        let Some(access) = access else { return Ok(None) };
        let answer = access.check(method)?;
        self.queues.extend(queue_of(method).map(str::to_owned));
        // Tandem has already created the queue, so the brokers are asked only for its counts.
        if let AMQPClass::Queue(queue::AMQPMethod::Declare(declare)) = method {
            let queue = declare.queue.clone();
            *declare = queue::Declare { queue, passive: true, ..Default::default() };
        }
        Ok(answer)
    }

    /// Whether the session needs a consuming upstream to `cluster`.
    pub(super) fn needs(&self, routes: &RouteTable, cluster: &RouteCluster) -> bool {
        match routes.access {
            Some(_) => self.queues.iter().any(|queue| routes.has_queue(cluster, queue)),
            None => self.is_used,
        }
    }

    pub(super) fn count_published(&mut self, access: Option<&Access>, topic: &str) {
        if access.is_some() {
            self.usage.entry(topic.to_owned()).or_default().published += 1;
        }
    }

    pub(super) fn count_unroutable(&mut self, access: Option<&Access>, topic: &str) {
        if access.is_some() {
            self.usage.entry(topic.to_owned()).or_default().unroutable += 1;
        }
    }

    pub(super) fn count_consumed(&mut self, access: Option<&Access>, queue: &str, count: u64) {
        if let Some((topic, _)) = access.and_then(|access| access.topic_of(queue)) {
            self.usage.entry(topic.clone()).or_default().consumed += count;
        }
    }

    pub(super) fn take_usage(&mut self) -> BTreeMap<String, Counters> {
        std::mem::take(&mut self.usage)
    }
}
