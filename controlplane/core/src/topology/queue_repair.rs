//! Finds those of Tandem's own queues that must be deleted and declared again.

use serde_json::Value;

use super::step::Step;
use crate::base::limits;
use crate::objects::{
    Key, Kind, OVERFLOW_QUEUE, OWN_VHOST, Objects, PROBE_QUEUE, UNROUTABLE_KEY, is_probe_queue,
};
use crate::spec::{ClusterSpec, DEFAULT_VHOST};

impl ClusterSpec {
    /// Returns the steps that delete each of `queues` that is in the wrong vhost, does not span the
    /// cluster's `brokers`, or could be dead-lettered by a policy. Whatever uses a deleted queue
    /// declares it again.
    ///
    /// Each queue's settings must hold its `arguments` and `members`, and for an overflow queue its
    /// `messages`.
    pub fn repair_queues(&self, queues: &Objects, brokers: usize) -> Vec<Step> {
        let has_moved = self.probe_vhost == DEFAULT_VHOST
            && queues.contains_key(&Key::new(Kind::Queue, OWN_VHOST, PROBE_QUEUE));
        let is_wrong = |key: &Key, queue: &Value| {
            let members = queue["members"].as_array().map_or(0, Vec::len);
            // The overflow queue has the broker's default number of replicas. It is kept while it holds
            // messages, which show an operator what was dropped.
            if key.name == OVERFLOW_QUEUE {
                return members < brokers.min(3) && queue["messages"] == 0;
            }
            let spans = members == brokers.min(limits::BROKERS);
            let is_sound =
                spans && queue["arguments"]["x-dead-letter-routing-key"] == UNROUTABLE_KEY;
            match key.vhost == self.probe_vhost {
                _ if !is_probe_queue(&key.name) => !spans,
                true => has_moved || !is_sound,
                false => key.vhost == OWN_VHOST && !is_sound,
            }
        };
        let wrong = queues.iter().filter(|(key, queue)| is_wrong(key, queue));
        wrong.map(|(key, _)| Step::new(&self.name, key, None, queues)).collect()
    }
}
