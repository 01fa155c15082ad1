//! Keeps a pair's clusters equal and linked: **survey → plan → commit → carry out**.
//!
//! A [`Survey`] is what one cluster holds. [`Brief::plan`] compares two of them with each other,
//! with the fleet file and with the [`Record`] of what has been on both, and gives the steps to
//! take. Every step is safe to repeat, and none deletes or alters what Tandem did not make.

mod advice;
mod cargo;
mod declared;
mod equal;
mod link_health;
mod links;
mod object;
mod plan;
mod survey;

pub use advice::{Client, Inspection};
pub use declared::{BindingSpec, ExchangeSpec, PolicySpec, QueueKind, QueueSpec, Topology};
pub use equal::{Mark, Record, Stage};
pub use link_health::{Canary, Crossing, LinkWatch};
pub(crate) use links::any_of;
pub use links::{LinkLogin, OVERFLOW_QUEUE};
pub use object::{Key, Kind, OWN_PREFIX, Objects};
pub use plan::{Brief, Plan, Step};
pub use survey::{LinkQueue, LinkStatus, Survey};
