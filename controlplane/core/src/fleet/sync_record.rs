//! What passes store in the log for later passes and for edges: the sync record, and the exchange links.

use std::collections::{BTreeMap, BTreeSet};

use crate::base::ClusterName;
use crate::objects::Key;

/// What earlier passes saw of each object of a pair. It tells a new object from a deleted or lost one.
pub type SyncRecord = BTreeMap<Key, SyncEntry>;

/// One object's entry in the [`SyncRecord`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SyncEntry {
    /// The cluster that had the object first. `None` if it was first seen on both.
    pub origin: Option<ClusterName>,
    /// Which clusters have the object, and why.
    pub stage: SyncStage,
}

/// Whether both clusters have an object, and if not, why one of them lacks it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SyncStage {
    /// The object is new, and is to be copied to this cluster.
    Copying(ClusterName),
    /// The object has been seen on both clusters.
    Shared,
    /// This cluster has lost the object, and is to get it back.
    Lost(ClusterName),
    /// Somebody deleted the object from this cluster, and the other cluster still has it.
    Deleted(ClusterName),
}

/// For each vhost of a pair under exchange federation, what edges are told about its exchanges' links.
pub type ExchangeLinks = BTreeMap<String, VhostExchangeLinks>;

/// Which exchanges of one vhost have links. Edges publish to every other exchange on both clusters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VhostExchangeLinks {
    /// The exchanges whose messages a link carries, whether the link is Tandem's or the user's.
    pub linked: BTreeSet<String>,
    /// The exchanges whose links are starting or stopping. Edges keep their messages off those links.
    pub changing: BTreeSet<String>,
}
