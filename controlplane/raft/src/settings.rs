//! What a node is started with.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use openraft::SnapshotPolicy;
use tonic::transport::ClientTlsConfig;

/// A member's id. One is never used again for another data folder.
pub type NodeId = u64;

/// A node, as its peers know it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Member {
    /// Its name, which its certificate must hold as a DNS name.
    pub name: String,
    /// Its site.
    pub site: String,
    /// Its `host:port`.
    pub address: String,
    /// A witness votes and keeps the log, but hands leadership on.
    pub witness: bool,
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// The group as it was founded.
#[derive(Clone, Debug)]
pub struct Group {
    /// The control plane's random id.
    pub id: String,
    /// Its first epoch.
    pub epoch: u64,
    /// That epoch's random id.
    pub epoch_id: String,
    /// Its first members.
    pub members: BTreeMap<NodeId, Member>,
}

/// All that a node is started with.
#[derive(Clone)]
pub struct Settings {
    /// The data folder.
    pub dir: PathBuf,
    /// This node.
    pub me: Member,
    /// The group.
    pub group: Group,
    /// The members when this node was added, if it is no founder.
    pub seeds: Vec<Member>,
    /// The CA and this node's certificate, for calls to peers.
    pub tls: ClientTlsConfig,
    /// Timing and compaction.
    pub tuning: Tuning,
}

impl Settings {
    /// Whom a node asks while its log does not say who the members are.
    pub(crate) fn first_contacts(&self) -> Vec<Member> {
        match self.seeds.is_empty() {
            true => self.group.members.values().cloned().collect(),
            false => self.seeds.clone(),
        }
    }
}

/// Timing and compaction.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// Also each heartbeat's deadline, so keep it above three times the worst round trip to any
    /// node. The other timeouts follow from it.
    pub heartbeat: Duration,
    /// The most entries between snapshots.
    pub snapshot_every: u64,
}

impl Default for Tuning {
    fn default() -> Self {
        Self { heartbeat: Duration::from_millis(100), snapshot_every: 50_000 }
    }
}

impl Tuning {
    /// How long a node may go without word of a majority. It outlasts an ordinary election, which
    /// takes up to twice the longest election timeout.
    pub(crate) fn quorum_lost_after(&self) -> Duration {
        self.heartbeat * 18
    }

    /// How long after word from a leader a node refuses its vote to any other.
    pub(crate) fn leader_lease(&self) -> Duration {
        self.heartbeat * 6
    }

    pub(crate) fn openraft(&self) -> openraft::Config {
        let heartbeat = self.heartbeat.as_millis() as u64;
        openraft::Config {
            heartbeat_interval: heartbeat,
            election_timeout_min: 3 * heartbeat,
            election_timeout_max: self.leader_lease().as_millis() as u64,
            // A leader without a majority would hold the votes of the followers that it still
            // reaches. This makes it fall quiet now and then, so that they can elect another.
            quorum_loss_probe_interval: Some(12 * heartbeat),
            // Without it, a node that was cut off deposes a working leader when it returns.
            enable_pre_vote: Some(true),
            // A leader that resumed its term after a restart could reuse the id of an entry that
            // only its followers had stored, and so split the state machines.
            enable_leader_restore: Some(false),
            snapshot_policy: SnapshotPolicy::LogsSinceLast(self.snapshot_every),
            max_in_snapshot_log_to_keep: self.snapshot_every / 5,
            install_snapshot_timeout: 120_000,
            ..openraft::Config::default()
        }
    }
}
