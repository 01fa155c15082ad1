//! Replication: the log, snapshots, the peer transport and membership.
//!
//! This is the only crate that knows openraft. It replicates opaque commands into a [`Machine`].

mod consensus;
mod duties;
mod fault;
mod membership;
mod peer;
mod quorum;
mod recovery;
mod settings;
mod storage;
#[cfg(test)]
mod tests;
mod types;

#[allow(unreachable_pub, clippy::too_many_lines)]
mod pb {
    tonic::include_proto!("tandem.raft");
}

use std::io;

pub use consensus::{Consensus, MemberStatus, Told, WriteError};
pub use fault::{Fault, Fence};
pub use membership::{MEMBERS, MemberChange};
pub use peer::door::DoorService;
pub use peer::server::PeerService;
pub use recovery::{RecoveryOrder, RecoveryPlan};
pub use settings::{Group, Member, NodeId, Settings, Tuning};
pub use storage::StorageError;

/// The replicated state machine. It lives in memory, and is rebuilt from a snapshot and the log.
/// An error stops the node, since going on would leave it different from the others.
pub trait Machine: Send + Sync + 'static {
    /// Applies the command at `index`, and gives the reply for whoever proposed it.
    fn apply(&self, index: u64, command: &[u8]) -> io::Result<Vec<u8>>;

    /// Encodes the whole state.
    fn snapshot(&self) -> io::Result<Vec<u8>>;

    /// Replaces the whole state.
    fn restore(&self, snapshot: &[u8]) -> io::Result<()>;

    /// The highest machine version that this binary has.
    fn version(&self) -> u32 {
        1
    }

    /// The machine version that the log has put in force. A node with less is turned away.
    fn version_in_force(&self) -> u32 {
        1
    }

    /// Answers [`Consensus::ask_all`] from what this node knows. It changes nothing.
    fn answer(&self, _question: &[u8]) -> Vec<u8> {
        Vec::new()
    }
}
