//! The names of what Tandem creates on brokers, and the constants that several planners share.

use tandem_names::GENERATED_QUEUE_PREFIX;
pub use tandem_names::{OWN_PREFIX, OWN_VHOST, PLUGIN_PREFIX};

/// The marker exchange, which Tandem creates in each vhost. If it is gone, the vhost may have been
/// wiped.
pub(crate) const MARKER_EXCHANGE: &str = "tandem.synced";
/// The global parameter that holds a cluster's stamp.
pub const STAMP: &str = "tandem.sync";
/// The operator policy that lifts RabbitMQ 4's default delivery limit, which classic queues do not have.
pub(crate) const REDELIVERY_POLICY: &str = "tandem.redelivery";
/// The pattern of the permissions that Tandem grants its own user. The regex comment tells them from
/// permissions that an operator granted.
pub(crate) const GRANTED_PATTERN: &str = ".*(?#granted by tandem)";

/// The queue that the probe publishes to.
pub const PROBE_QUEUE: &str = "tandem.probe";
/// The queue for a drill's messages, in the same vhost as the probe's queue.
pub const DRILL_QUEUE: &str = "tandem.drill";
/// The prefix of the trial queues, which the probe declares and deletes to see that the broker still
/// can.
pub const TRIAL_QUEUE_PREFIX: &str = "tandem.trial.";
/// The dead-letter routing key of the probe's queue and the drills' queue. No queue has this name. As a
/// queue argument it overrides any policy, which could send their dead letters to the user's queues.
pub const UNROUTABLE_KEY: &str = "tandem.nowhere";

/// The name of the upstream of Tandem's links, and the prefix of all their other objects.
pub const LINK: &str = "tandem.link";
/// The queue that keeps the last messages which overflowed a link's queue.
pub const OVERFLOW_QUEUE: &str = "tandem.link.overflow";
/// The most messages that the overflow queue keeps.
pub(crate) const OVERFLOW_LENGTH: u64 = 1_000;
/// The most bytes that a link's queue may hold if the pair has a `link_backlog`.
pub(crate) const BACKLOG_BYTES: u64 = 256 << 20;
/// A regex comment. Adding it changes a policy, which restarts its links, but not what the policy
/// matches.
pub(crate) const RESTART_COMMENT: &str = "(?#restart)";

/// Whether `name` belongs to a user or another object of Tandem's links.
pub fn is_link_name(name: &str) -> bool {
    name.strip_prefix(LINK).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// Whether a queue holds Tandem's own messages. A queue that an edge named for a client
/// (`tandem.gen-...`) does not.
pub fn is_own_queue(name: &str) -> bool {
    name.starts_with(OWN_PREFIX) && !name.starts_with(GENERATED_QUEUE_PREFIX)
        || name.starts_with("federation: tandem.")
}

/// Whether this is a queue of Tandem's that should have a replica on each of the cluster's brokers.
pub fn spans_cluster(vhost: &str, name: &str) -> bool {
    is_probe_queue(name) || vhost == OWN_VHOST && is_link_name(name) || name == OVERFLOW_QUEUE
}

/// Whether this is the probe's queue or the drills' queue.
pub fn is_probe_queue(name: &str) -> bool {
    [PROBE_QUEUE, DRILL_QUEUE].contains(&name)
}
