//! Lets nodes of two releases apply the same log during a rolling upgrade.
//!
//! The state has a machine version. The leader raises it once every member supports a higher one. Until
//! then, nothing is proposed that an older node could not read.

use super::Fleet;
use crate::history::{EventKind, Journal, Subject};
use crate::spec::PairSpec;

/// The highest machine version that this release supports.
pub const MACHINE_VERSION: u32 = 2;

/// The `link_backlog` that machine version 1 stored for a pair whose fleet file did not set one.
pub(crate) const V1_DEFAULT_LINK_BACKLOG: u64 = 100_000;

impl Fleet {
    /// Whether the log has committed that every node supports machine version 2. What a later version
    /// adds needs a check of its own, or the features of version 2 would be off during that upgrade.
    pub fn is_upgraded(&self) -> bool {
        self.machine_version >= 2
    }

    /// Returns `spec` without version 1's default `link_backlog`, so that an exported file does not
    /// turn that default into an explicit setting.
    pub(crate) fn without_v1_defaults(&self, mut spec: PairSpec) -> PairSpec {
        spec.link_backlog
            .take_if(|backlog| self.machine_version < 2 && *backlog == V1_DEFAULT_LINK_BACKLOG);
        spec
    }

    pub(crate) fn raise_version(&mut self, version: u32, journal: &mut Journal) {
        // The command may arrive more than once, because each leader proposes it until it sees it
        // applied.
        if version > self.machine_version {
            self.migrate(version);
            let message =
                format!("every node has machine version {version}, which is now in force");
            journal.record(EventKind::ControlPlane, Subject::default(), message);
        }
    }

    /// Migrates the stored data to `version`. It never lowers the version.
    pub(crate) fn migrate(&mut self, version: u32) {
        if self.machine_version < 2 && version >= 2 {
            for pair in self.pairs.values_mut() {
                pair.spec.link_backlog.take_if(|backlog| *backlog == V1_DEFAULT_LINK_BACKLOG);
            }
        }
        self.machine_version = self.machine_version.max(version);
    }
}
