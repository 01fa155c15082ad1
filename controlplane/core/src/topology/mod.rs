//! Keeps a pair's clusters equal and linked: **survey → plan → commit → carry out**.
//!
//! A [`Survey`] is what one cluster holds. [`Brief::plan`] compares two of them with each other,
//! with the fleet file and with the [`Record`] of what has been on both, and gives the steps to
//! take. Every step is safe to repeat, and none deletes or alters what Tandem did not make.

mod advice;
mod cargo;
mod declared;
mod dialect;
mod equal;
mod exchange_links;
mod link_health;
mod links;
mod object;
mod overrides;
mod parity;
mod partial;
mod pattern;
mod plan;
mod probe;
mod queue_links;
mod removal;
mod routing;
mod survey;

pub use advice::{Client, Inspection};
pub use declared::{BindingSpec, ExchangeSpec, PolicySpec, QueueKind, QueueSpec, Topology};
pub(crate) use dialect::Dialect;
pub use equal::{Mark, Record, Stage};
pub use exchange_links::{Carried, ExchangeLinks};
pub use link_health::{Canary, Crossing, LinkWatch};
pub use links::{LINK, LinkLogin, LinkLogins, OVERFLOW_QUEUE, is_link_name};
pub use object::{Key, Kind, OWN_PREFIX, Objects, PLUGIN_PREFIX};
pub(crate) use pattern::{PATTERN_BYTES, any_of, names_in};
pub(crate) use plan::granted_rights;
pub use plan::{Brief, Plan, Step};
pub use probe::{
    DRILL_QUEUE, NOWHERE, OWN_VHOST, PROBE_QUEUE, TRIAL_QUEUE_PREFIX, is_own_queue, is_probe_queue,
    spans_cluster,
};
pub use queue_links::Demand;
pub use removal::Removal;
pub use survey::{LinkQueue, LinkStatus, Readers, Survey};
