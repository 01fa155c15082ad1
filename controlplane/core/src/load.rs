//! Whether one cluster of a pair has room for the load of both.

use crate::fleet::ClusterSpec;

/// What a cluster carries, as its brokers count it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    /// Messages published per second, if they keep rates.
    pub messages_per_second: Option<u64>,
    /// Queues.
    pub queues: u64,
    /// Client connections.
    pub connections: u64,
    /// How many more connections its brokers have file descriptors for, if they say.
    pub spare_descriptors: Option<u64>,
}

/// Something that a cluster has too little room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortfall {
    /// Such as "connections".
    pub what: &'static str,
    /// How many it would need.
    pub needed: u64,
    /// How many it has room for.
    pub room: u64,
}

impl std::fmt::Display for Shortfall {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "room for {} {}, and both sites' load needs {}",
            self.room, self.what, self.needed
        )
    }
}

/// What `cluster`, which carries `own`, lacks to take `other` too.
pub fn shortfalls(cluster: &ClusterSpec, own: Load, other: Load) -> Vec<Shortfall> {
    let capacity = cluster.capacity;
    // What is known of it is the least that is needed.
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
    let short = needs.into_iter().filter_map(|(what, needed, room)| {
        let room = room.filter(|room| needed > *room)?;
        Some(Shortfall { what, needed, room })
    });
    short.collect()
}
