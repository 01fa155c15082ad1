//! Why a node cannot start, or cannot go on.

use crate::StorageError;

/// Why a node cannot start, or cannot go on.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Fault {
    /// Its data folder cannot be used.
    #[error(transparent)]
    Storage(#[from] StorageError),
    /// It must not take part again with this data folder.
    #[error("{name} is fenced: {}", why.explain(name))]
    Fenced {
        /// The cause.
        why: Fence,
        /// The node's name.
        name: String,
    },
    /// Its settings cannot be used.
    #[error("{0}")]
    Settings(String),
    /// The Raft core has stopped.
    #[error("replication has stopped: {0}")]
    Stopped(String),
    /// It has been chosen to lead a recovery, and must start again to do that.
    #[error("this node must restart, to lead the recovery")]
    Restart,
}

/// Why a node is fenced. The numbers are stored, and sent to peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum Fence {
    /// It has lost what it promised its peers to remember.
    Wiped = 1,
    /// It has been removed or replaced, or was never added.
    NoMember = 2,
    /// The control plane has gone on without it, in a new epoch.
    Superseded = 3,
}

impl Fence {
    fn explain(self, name: &str) -> String {
        let why = match self {
            Self::Wiped => {
                "its data folder is not the one that its peers know it by, and voting again under the same id could lose acknowledged changes"
            }
            Self::NoMember => "it is not a member of the control plane",
            Self::Superseded => "the control plane has been restored or recovered without it",
        };
        format!(
            "{why}. Its data is kept as it is. To rejoin: move its data folder aside, run `tandem node replace {name}` \
             (or `tandem node add` if `tandem status` does not list it), and start it again"
        )
    }
}

impl Fault {
    pub(crate) fn stopped(error: impl ToString) -> Self {
        Self::Stopped(error.to_string())
    }

    pub(crate) fn fenced(why: Fence, name: &str) -> Self {
        Self::Fenced { why, name: name.to_owned() }
    }
}
