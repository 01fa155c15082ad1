//! Lets nodes of two releases apply one log.
//!
//! The state has a machine version, which the leader raises once every member has a higher one.
//! Until then nothing is proposed that an older node could not read.

use crate::apps::AppOrder;
use crate::command::Command;
use crate::event::{EventKind, Journal, Subject};
use crate::fleet::PairSpec;
use crate::state::State;

/// The highest machine version that this release has.
pub const MACHINE_VERSION: u32 = 2;

/// What version 1 stored for a pair whose file gave no `link_backlog`.
pub(crate) const FIRST_LINK_BACKLOG: u64 = 100_000;

impl Command {
    /// The machine version that a node needs to apply it.
    pub fn machine_version(&self) -> u32 {
        match self {
            Self::Found(founding) => founding.machine_version,
            Self::RaiseVersion(version) => *version,
            Self::Restore(restore) => restore.state.machine_version,
            Self::Detach(_) | Self::EndCleanup { .. } | Self::SetRoute { as_move: true, .. } => 2,
            Self::SignOut(_) | Self::SetLostNodes(_) => 2,
            Self::Apps(AppOrder::SetWebhook(Some(webhook))) if webhook.url.is_empty() => 2,
            Self::Pass(pass) => pass.machine_version(),
            _ => 1,
        }
    }
}

impl State {
    /// Whether every node has this release's machine version, and that is committed.
    pub fn is_upgraded(&self) -> bool {
        self.machine_version >= MACHINE_VERSION
    }

    /// `spec` without what only stands for a default, so that a file does not pin it.
    pub(crate) fn exported(&self, mut spec: PairSpec) -> PairSpec {
        spec.link_backlog
            .take_if(|backlog| self.machine_version < 2 && *backlog == FIRST_LINK_BACKLOG);
        spec
    }

    pub(crate) fn raise_version(&mut self, version: u32, journal: &mut Journal) {
        // Each leader proposes this until it sees it applied.
        if version > self.machine_version {
            self.migrate(version);
            let message =
                format!("every node has machine version {version}, which is now in force");
            journal.record(EventKind::ControlPlane, Subject::default(), message);
        }
    }

    /// Brings what is stored up to `version`. It never lowers the version.
    pub(crate) fn migrate(&mut self, version: u32) {
        if self.machine_version < 2 && version >= 2 {
            for pair in self.pairs.values_mut() {
                pair.spec.link_backlog.take_if(|backlog| *backlog == FIRST_LINK_BACKLOG);
            }
        }
        self.machine_version = self.machine_version.max(version);
    }
}
