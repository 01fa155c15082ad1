//! The types that hold one pair's directions for one site. `directions.rs` works out their values.

use std::collections::BTreeMap;

use crate::base::{BrokerName, ClusterName, SiteName};
use crate::health::{BrokerState, Health};
use crate::scaling::BrokerStage;
use crate::spec::{ClusterKind, TlsMode};

/// A cluster to publish to or consume from, with the brokers to use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterTarget {
    /// The cluster's name.
    pub cluster: ClusterName,
    /// The brokers' AMQP URLs, or RocketMQ's name servers.
    pub endpoints: Vec<String>,
    /// The RocketMQ brokers that take writes. In a target to consume from, the brokers that can be
    /// read.
    pub brokers: Vec<BrokerName>,
}

/// One cluster of the pair, whether usable or not. An edge uses this when it must decide alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterView {
    /// The cluster's name.
    pub name: ClusterName,
    /// The site that the cluster is in.
    pub site: SiteName,
    /// The cluster's health as the asking site sees it.
    pub health: Health,
    /// Whether an operator has put the cluster in maintenance.
    pub in_maintenance: bool,
    /// Whether the cluster has come back and is not yet known to hold all of the pair's topology.
    pub is_unchecked: bool,
    /// Whether the cluster is known to lack something that the other cluster has.
    pub is_incomplete: bool,
    /// All of the cluster's brokers.
    pub brokers: Vec<BrokerView>,
    /// The cluster's name servers, if it is a RocketMQ cluster.
    pub name_servers: Vec<String>,
    /// How a RocketMQ cluster's servers are reached.
    pub tls: TlsMode,
    /// Whether durable classic queues become quorum queues on this cluster.
    pub makes_quorum_queues: bool,
}

/// One broker of a cluster, whether usable or not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BrokerView {
    /// The broker's name.
    pub name: BrokerName,
    /// The broker's AMQP URL or, for RocketMQ, the address of its master.
    pub endpoint: String,
    /// The URL of a RabbitMQ broker's management API.
    pub management: String,
    /// The details that only a RocketMQ broker has.
    pub registered: Option<RegisteredBrokerView>,
    /// The broker's state as the asking site sees it.
    pub state: BrokerState,
    /// Whether an operator has put the broker in maintenance.
    pub in_maintenance: bool,
}

/// What an edge must know about a RocketMQ broker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RegisteredBrokerView {
    /// The name by which the proxy's clients know the broker.
    pub alias: String,
    /// The addresses of the broker's slaves.
    pub slaves: Vec<String>,
    /// The broker's stage, such as serving.
    pub stage: BrokerStage,
    /// The broker that takes the plain sends which are addressed to this one.
    pub successor: Option<BrokerName>,
    /// The broker's ordered topics.
    pub ordered: Vec<String>,
    /// See [`RegisteredBroker::ordered_queues`](crate::scaling::RegisteredBroker::ordered_queues).
    pub ordered_queues: BTreeMap<String, u32>,
}

/// One pair's part of the directions for one site. All routes on the pair share this value, so a
/// failover costs the same for one route as for fifty thousand.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PairDirections {
    /// Where to publish. `None` means that publishing is paused.
    pub publish: Option<ClusterTarget>,
    /// Where to publish if the edge itself finds that `publish` fails.
    pub fallback: Vec<ClusterTarget>,
    /// Where to consume, with the site's own cluster first.
    pub consume: Vec<ClusterTarget>,
    /// Under exchange federation, where to consume only the messages that have no copy on the
    /// clusters in `consume`.
    pub consume_uncopied: Vec<ClusterTarget>,
    /// Every cluster of the pair.
    pub clusters: Vec<ClusterView>,
    /// The reason for these directions, written for people.
    pub reason: String,
    /// Whether publishing needs a lease.
    pub needs_lease: bool,
    /// Whether the pair runs RabbitMQ or RocketMQ.
    pub kind: ClusterKind,
}
