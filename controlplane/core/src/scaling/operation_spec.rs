//! What an operator asks to be done to a broker.

use std::collections::BTreeSet;
use std::time::Duration;

use super::registry::OperationKind;
use crate::base::BrokerName;

/// The operation that an operator asks for, with its options.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OperationSpec {
    /// The kind of operation.
    pub kind: OperationKind,
    /// The broker that should get the plain sends which still name this one. If `None`, Tandem chooses.
    pub successor: Option<BrokerName>,
    /// The topics that an added broker should get. An empty list means all unordered topics.
    pub topics: Vec<String>,
    /// The waivers for what a drain need not wait for.
    pub waivers: BTreeSet<String>,
    /// How long from now a drain waits before it gives up whatever is left.
    pub discard_after: Option<Duration>,
    /// Whether to relocate the broker even if it is the last writable broker of a topic, or if a topic's order
    /// cannot be kept.
    pub force: bool,
}
