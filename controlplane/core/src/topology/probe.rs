//! Where the probe's queue lives, and which of Tandem's own queues must be made anew.

use serde_json::Value;

use super::{Key, Kind, OVERFLOW_QUEUE, OWN_PREFIX, Objects, Step, is_link_name};
use crate::fleet::{ClusterSpec, DEFAULT_VHOST};
use crate::limits;

/// Tandem's own vhost, which no policy, limit or tracing of the user's reaches.
pub const OWN_VHOST: &str = "tandem.probe";
/// The queue that the probe publishes to.
pub const PROBE_QUEUE: &str = "tandem.probe";
/// The queue of a drill's messages, beside it.
pub const DRILL_QUEUE: &str = "tandem.drill";
/// How the queues start that are declared and deleted, to see that the broker still can.
pub const TRIAL_QUEUE_PREFIX: &str = "tandem.trial.";
/// The routing key of those queues' dead letters, which no queue has. As an argument it outweighs a
/// policy, which would send them to the user's queues.
pub const NOWHERE: &str = "tandem.nowhere";

/// Whether a queue holds Tandem's own messages. One that an edge has named for a client does not.
pub fn is_own_queue(name: &str) -> bool {
    name.starts_with(OWN_PREFIX) && !name.starts_with("tandem.gen-")
        || name.starts_with("federation: tandem.")
}

/// Whether it is a queue of Tandem's that should have a member on each of the cluster's brokers.
pub fn spans_cluster(vhost: &str, name: &str) -> bool {
    is_probe_queue(name) || vhost == OWN_VHOST && is_link_name(name) || name == OVERFLOW_QUEUE
}

/// Whether it is the probe's queue or the drills'.
pub fn is_probe_queue(name: &str) -> bool {
    [PROBE_QUEUE, DRILL_QUEUE].contains(&name)
}

impl ClusterSpec {
    /// Deletes those of `queues` that are in the wrong vhost, do not span the cluster's `brokers`, or
    /// are open to a policy's dead-lettering. Each has its `arguments` and `members`, and an overflow
    /// queue its `messages`. Whoever needs one makes it again.
    pub fn repair_queues(&self, queues: &Objects, brokers: usize) -> Vec<Step> {
        let has_moved = self.probe_vhost == DEFAULT_VHOST
            && queues.contains_key(&Key::new(Kind::Queue, OWN_VHOST, PROBE_QUEUE));
        let is_wrong = |key: &Key, queue: &Value| {
            let members = queue["members"].as_array().map_or(0, Vec::len);
            // It has the broker's default size, and shows an operator what was dropped.
            if key.name == OVERFLOW_QUEUE {
                return members < brokers.min(3) && queue["messages"] == 0;
            }
            let spans = members == brokers.min(limits::BROKERS);
            let is_sound = spans && queue["arguments"]["x-dead-letter-routing-key"] == NOWHERE;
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
