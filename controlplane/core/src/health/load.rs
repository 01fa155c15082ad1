//! Checks whether one cluster of a pair has room for the load of both.

use crate::spec::ClusterSpec;

/// The load on a cluster, as its brokers count it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    /// Messages published per second, if the brokers measure rates.
    pub messages_per_second: Option<u64>,
    /// The number of queues.
    pub queues: u64,
    /// The number of client connections.
    pub connections: u64,
    /// How many more connections the brokers have file descriptors for, if they report that.
    pub spare_descriptors: Option<u64>,
}

/// A resource of which a cluster has too little.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortfall {
    /// The resource's name, such as "connections".
    pub resource: &'static str,
    /// The amount that the cluster would need.
    pub needed: u64,
    /// The amount that the cluster has room for.
    pub available: u64,
}

impl std::fmt::Display for Shortfall {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "room for {} {}, and both sites' load needs {}",
            self.available, self.resource, self.needed
        )
    }
}

/// Returns the resources that `cluster` would lack if it took the load `other` on top of `own`.
pub fn shortfalls(cluster: &ClusterSpec, own: Load, other: Load) -> Vec<Shortfall> {
    let capacity = cluster.capacity;
    // If a rate is unknown, the known rates are still a lower bound.
    let rate = [own, other]
        .iter()
        .filter_map(|load| load.messages_per_second)
        .fold(0, u64::saturating_add);
    let connections = own.connections.saturating_add(other.connections);
    let needs = [
        ("messages a second", rate, capacity.messages_per_second),
        // Both clusters have the same queues.
        ("queues", own.queues.max(other.queues), capacity.queues),
        ("connections", connections, capacity.connections),
        ("file descriptors", other.connections, own.spare_descriptors),
    ];
    let short = needs.into_iter().filter_map(|(resource, needed, available)| {
        let available = available.filter(|available| needed > *available)?;
        Some(Shortfall { resource, needed, available })
    });
    short.collect()
}
