//! The contents of a fleet file, and the checks on it that do not need the stored state.

mod check;
mod declared;
mod diff;
mod drill_schedule;
mod problems;
mod protect;
mod rabbitmq_conf;
mod rocketmq;
mod types;

pub use check::{check_fleet, check_route, endpoint_address};
pub use declared::{
    BindingSpec, DEFAULT_VHOST, ExchangeSpec, PolicySpec, QueueKind, QueueSpec, Topology,
};
pub use diff::{Action, Change, FieldChange, ObjectKind};
pub(crate) use diff::{FleetObject, change_if_different};
pub use drill_schedule::{Blackout, DrillOptions, DrillSchedule};
pub(crate) use problems::Problems;
pub(crate) use protect::ProtectRules;
pub use protect::{CopyMode, DEFAULT_COPY_BYTES, ProtectRule, RecoverAfter};
pub(crate) use rocketmq::{pair_problem, rocketmq_route_problem};
pub use types::{
    ApplyOptions, BrokerSpec, Capacity, ClusterKind, ClusterSpec, DEFAULT_ROUTE_REFRESH, Failback,
    Federation, FleetSpec, Mode, PairSpec, RouteSpec, Sealed, SplitBrain, Spread, Sync, TlsMode,
};
