//! A session under an application's key: its rate limits, its figures, and grants that shrink.

use std::collections::BTreeMap;

use super::ending::Phase;
use super::outbox::address;
use super::{Figures, Session};
use crate::Refusal;

impl Session {
    /// Refuses if the client has a key that does not let it publish to `exchange`.
    pub fn check_publish(&self, exchange: &str) -> Result<(), Refusal> {
        self.course.access.as_ref().map_or(Ok(()), |access| access.check_publish(exchange))
    }

    /// The topics whose messages wait for [`Self::admit`], each with how many do.
    pub fn held(&self) -> Vec<(String, usize)> {
        self.outbox.held.iter().map(|(topic, ids)| (topic.clone(), ids.len())).collect()
    }

    /// Lets that many of a topic's messages go.
    pub fn admit(&mut self, topic: &str, count: usize) {
        let Some(held) = self.outbox.held.get_mut(topic).filter(|_| count > 0) else { return };
        let ids: Vec<u64> = held.drain(..count.min(held.len())).collect();
        self.outbox.held.retain(|_, ids| !ids.is_empty());
        // To be slowed is no reason to be dropped.
        if let Phase::Flushing(since, _) = &mut self.phase {
            *since = self.now;
        }
        self.dispatch(ids);
    }

    /// Takes what it has done with each topic. One that it has only begun to use has zeros.
    pub fn usage(&mut self) -> BTreeMap<String, Figures> {
        std::mem::take(&mut self.usage)
    }

    /// Ends the session now. What the client has sent and no broker has confirmed is dropped.
    pub fn abort(&mut self, refusal: Refusal) {
        for number in self.channels.keys().copied().collect::<Vec<_>>() {
            self.abandon(number);
        }
        self.fail(refusal);
    }

    /// Counts messages that were handed to the client from `queue`.
    pub(super) fn count_consumed(&mut self, queue: &str, count: u64) {
        self.figures.consumed += count;
        if let Some((topic, _)) =
            self.course.access.as_ref().and_then(|access| access.topic_of(queue))
        {
            self.usage.entry(topic.clone()).or_default().consumed += count;
        }
    }

    /// Why the client is blocked, if an operator has stopped a topic that it publishes to.
    pub(super) fn stop_reason(&self) -> Option<String> {
        let access = self.course.access.as_ref()?;
        let mut held = self.outbox.held.keys();
        let topic =
            held.find(|topic| access.topics.get(*topic).is_some_and(|topic| topic.is_stopped))?;
        Some(format!("application '{}' is stopped on exchange '{topic}'", access.application))
    }

    /// Closes the channels that use what is no longer granted.
    pub(super) fn enforce_grants(&mut self) {
        let Some(access) = &self.course.access else { return };
        let publishes = self.outbox.messages.values().filter_map(|message| {
            Some((
                message.frame.channel,
                (access.check_publish(address(&message.frame).0).err()?, true),
            ))
        });
        let consumers = self.channels.iter().filter_map(|(number, channel)| {
            let refusal =
                channel.inbox.queues().find_map(|queue| access.check_consume(queue).err())?;
            Some((*number, (refusal, false)))
        });
        let refused: BTreeMap<u16, (Refusal, bool)> = consumers.chain(publishes).collect();
        for (number, (refusal, with_publishes)) in refused {
            self.fail_channel(number, refusal, with_publishes);
        }
    }
}
