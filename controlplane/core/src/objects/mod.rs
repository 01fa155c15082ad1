//! The objects that a RabbitMQ broker holds, and the names and patterns that Tandem gives its own.

mod copy_names;
mod names;
mod object;
mod pattern;
mod settings;

pub use copy_names::{
    COPY_USER, CopyNames, KEEPER_EXCHANGE, KEEPER_QUEUE, Part, RECOVERY_DRILL_QUEUE,
};
pub(crate) use names::{
    BACKLOG_BYTES, GRANTED_PATTERN, MARKER_EXCHANGE, OVERFLOW_LENGTH, REDELIVERY_POLICY,
    RESTART_COMMENT,
};
pub use names::{
    DRILL_QUEUE, LINK, OVERFLOW_QUEUE, OWN_PREFIX, OWN_VHOST, PLUGIN_PREFIX, PROBE_QUEUE, STAMP,
    TRIAL_QUEUE_PREFIX, UNROUTABLE_KEY, is_link_name, is_own_queue, is_probe_queue, spans_cluster,
};
pub use object::{Key, Kind, Objects};
pub(crate) use pattern::{PATTERN_BYTES, any_of, escape, exactly, names_in, shortest};
pub(crate) use settings::{
    FEDERATION_KEYS, exchange, federates, granted_rights, no_links, policy, queue, text,
};
