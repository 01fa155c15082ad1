//! The errors that stop a node.

use crate::StorageError;

/// Why a node cannot start, or must stop.
#[derive(Clone, Debug, thiserror::Error)]
pub enum FatalError {
    /// The data folder cannot be used.
    #[error(transparent)]
    Storage(#[from] StorageError),
    /// The node must never take part again with this data folder.
    #[error("{name} is fenced: {}", why.explain(name))]
    Fenced {
        /// The cause.
        why: FenceReason,
        /// The node's name.
        name: String,
    },
    /// The settings are not valid.
    #[error("{0}")]
    Settings(String),
    /// openraft's core task has stopped.
    #[error("replication has stopped: {0}")]
    Stopped(String),
    /// The node has been chosen to lead a forced recovery, and must restart to do so.
    #[error("this node must restart, to lead the recovery")]
    Restart,
}

/// Why a node is fenced. The numbers are stored, and sent to peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum FenceReason {
    /// The node has lost its data folder, and with it the votes and entries that it promised to keep.
    Wiped = 1,
    /// The node has been removed or replaced, or was never added.
    NoMember = 2,
    /// The control plane has started a new epoch without this node.
    Superseded = 3,
}

impl FenceReason {
    fn explain(self, name: &str) -> String {
        let why = match self {
            Self::Wiped => {
                "its data folder is not the one that its peers know it by, and voting again under the same id could lose acknowledged changes"
            }
            Self::NoMember => "it is not a member of the control plane",
            Self::Superseded => "the control plane has been restored or recovered without it",
        };
        format!(
            "{why}. Its data has been left untouched. To rejoin: move its data folder aside, run `tandem node replace {name}` \
             (or `tandem node add` if `tandem status` does not list it), and start it again"
        )
    }
}

impl FatalError {
    pub(crate) fn stopped(error: impl ToString) -> Self {
        Self::Stopped(error.to_string())
    }

    pub(crate) fn fenced(why: FenceReason, name: &str) -> Self {
        Self::Fenced { why, name: name.to_owned() }
    }
}
