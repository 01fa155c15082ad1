//! Where the probe's queue lives, and which of those that exist must be made anew.

use serde_json::Value;

use super::{Key, Kind, OWN_PREFIX, Objects, Step};
use crate::fleet::{ClusterSpec, DEFAULT_VHOST};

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

/// Whether it is the probe's queue or the drills'.
pub fn is_probe_queue(name: &str) -> bool {
    [PROBE_QUEUE, DRILL_QUEUE].contains(&name)
}

impl ClusterSpec {
    /// Deletes those of `queues` that are in the wrong vhost, on too few of the cluster's `brokers`,
    /// or open to a policy's dead-lettering. Each has its `arguments` and `members`. Whoever needs
    /// one declares it again.
    pub fn repair_probe(&self, queues: &Objects, brokers: usize) -> Vec<Step> {
        let has_moved = self.probe_vhost == DEFAULT_VHOST
            && queues.contains_key(&Key::new(Kind::Queue, OWN_VHOST, PROBE_QUEUE));
        let is_wrong = |key: &Key, queue: &Value| {
            let members = queue["members"].as_array().map_or(0, Vec::len);
            let is_sound =
                members >= brokers && queue["arguments"]["x-dead-letter-routing-key"] == NOWHERE;
            match key.vhost == self.probe_vhost {
                true => has_moved || !is_sound,
                false => key.vhost == OWN_VHOST && !is_sound,
            }
        };
        let wrong = queues.iter().filter(|(key, queue)| is_wrong(key, queue));
        wrong.map(|(key, _)| Step::new(&self.name, key, None, queues)).collect()
    }
}
