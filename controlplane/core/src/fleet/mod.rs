//! The fleet as people describe it, and how a description becomes state.

mod apply;
mod broker_conf;
mod check;
mod diff;
mod plan;
mod rocketmq;
mod spec;

pub use check::{Problem, check_fleet, check_route, endpoint_address};
pub use diff::{Action, Change, FieldChange, ObjectKind};
pub use plan::{ApplyOptions, Plan};
pub use spec::*;
