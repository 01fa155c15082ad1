//! What passes store in the log for later passes and for edges: the sync record, and the exchange links.

use std::collections::{BTreeMap, BTreeSet};

use crate::base::ClusterName;
use crate::objects::Key;

/// What earlier passes saw of each object of a pair. It tells which cluster an object was changed on, and a new object
/// from a deleted or lost one.
pub type SyncRecord = BTreeMap<Key, SyncEntry>;

/// One object's entry in the [`SyncRecord`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SyncEntry {
    /// The cluster that had the object first. `None` if it was first seen on both.
    pub origin: Option<ClusterName>,
    /// Whether the clusters agree on the object, and if not, what is to happen.
    pub stage: SyncStage,
    /// A digest of the object on each of the pair's clusters, in their order, from when the stage began. It is 0 where
    /// the object was absent or is not known. Two equal users have different digests, since their hashes are salted.
    pub digests: [u64; 2],
}

/// Whether a pair's clusters agree on an object, and if not, what is to happen.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SyncStage {
    /// The object is new or has been edited, and is to be copied to this cluster.
    Copying(ClusterName),
    /// The object has been seen on both clusters.
    Shared,
    /// This cluster has lost the object or its latest edits, and is to get them back.
    Lost(ClusterName),
    /// Somebody deleted the object from this cluster, and the other cluster still has it.
    Deleted(ClusterName),
    /// The same, but with so many others that the deletion waits for an operator.
    Held(ClusterName),
    /// The clusters differ, and nothing shows which of them is right.
    Disputed,
    /// An operator has ordered that one cluster be made to match the other.
    Ordered {
        /// The cluster to change.
        to: ClusterName,
        /// Whether its queue may be deleted while it holds messages.
        discards: bool,
    },
}

impl SyncEntry {
    /// The lowest machine version that can store this entry.
    pub(super) fn machine_version(&self) -> u32 {
        use SyncStage::{Disputed, Held, Ordered};

        let is_new = matches!(self.stage, Held(_) | Disputed | Ordered { .. });
        if is_new || self.digests != [0; 2] { 2 } else { 1 }
    }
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
