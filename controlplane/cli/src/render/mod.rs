//! Renders the API's answers as text and as JSON. Scripts rely on the JSON: add fields, but never rename
//! one.

pub(crate) mod apps;
pub(crate) mod backlog;
pub(crate) mod brokers;
pub(crate) mod check;
pub(crate) mod directions;
pub(crate) mod drills;
pub(crate) mod edges;
pub(crate) mod events;
mod fields;
pub(crate) mod moves;
pub(crate) mod outcome;
pub(crate) mod status;
pub(crate) mod to_do;
pub(crate) mod tokens;

pub(crate) use fields::{bullets, warn_without_quorum};
