//! Discovers a RocketMQ cluster's brokers, and adds, drains, retires and relocates them.
//!
//! Each operation takes a broker through these stages:
//!
//! ```text
//! add       closed  -> copying -> opening  -> serving
//! drain     serving -> closing -> draining -> drained -> retired
//! relocate  serving -> closing -> moving   -> opening -> serving
//! ```
//!
//! Each stage begins with an entry in the log, and everything that the leader does within a stage is safe to repeat.
//! A new leader can therefore continue where the last one stopped.

mod access;
mod assessment;
mod contents;
mod discovery;
mod invariants;
mod inventory;
mod operation_spec;
mod operations;
mod ordering;
mod registry;

pub use access::{AccessControl, AccessDefinition, AccessObject};
pub use assessment::{Assessment, ClusterReading, TopicWriters};
pub use contents::{BrokerContents, DrainRate, Remainder, read_offset};
pub use discovery::{DiscoveredBroker, Discovery};
pub(crate) use inventory::is_user_topic;
pub use inventory::{
    AccessControls, BrokerSettings, Inventories, Inventory, Offsets, ProvisionStep, TopicSettings,
    WriteSettings,
};
pub use operation_spec::OperationSpec;
pub(crate) use operations::BrokerEdit;
pub use operations::{ScaleCommand, ScaleStep};
pub use ordering::{Producers, RunningGroup, RunningGroups, obstacles_to_order, ordered_topics};
pub(crate) use registry::COPYING_PREFIX;
pub use registry::{BrokerRegistry, BrokerStage, Operation, OperationKind, RegisteredBroker, host};
