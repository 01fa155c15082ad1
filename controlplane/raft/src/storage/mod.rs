//! The data folder.
//!
//! ```text
//! lock       held while a process has the folder open
//! identity   who this node is, and whom it has met
//! log/       the log and the vote
//! log-end    how far the log had been synced, so that a shortened one is noticed
//! snapshot   the latest snapshot
//! ```

pub(crate) mod file;
mod identity;
mod log;
mod log_end;
mod record;
mod state;
#[cfg(test)]
mod tests;

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use identity::IdentityFile;
pub(crate) use log::LogStore;
pub(crate) use state::StateStore;

use crate::{StateMachine, pb};

/// Why a data folder cannot be used. Each variant names the file or folder.
#[derive(Clone, Debug, thiserror::Error)]
pub enum StorageError {
    /// Another process has the folder open.
    #[error("the data folder {0} is in use by another process")]
    InUse(PathBuf),
    /// A file does not hold what was written.
    #[error("{0} is damaged: {1}")]
    Damaged(PathBuf, String),
    /// A later release wrote the file.
    #[error("{0} has format {1}, and this release reads up to format {max}: start a later release", max = file::FORMAT)]
    Format(PathBuf, u32),
    /// The folder belongs to another node or control plane.
    #[error("the data folder {0} belongs to {1}")]
    Foreign(PathBuf, String),
    /// The operating system reported an error.
    #[error("cannot use {0}: {1}")]
    Io(PathBuf, String),
}

impl StorageError {
    fn damaged(path: &Path, why: impl ToString) -> Self {
        Self::Damaged(path.to_owned(), why.to_string())
    }

    fn io(path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        move |error| Self::Io(path.to_owned(), error.to_string())
    }
}

/// An open data folder.
pub(crate) struct DataFolder {
    pub(crate) lock: File,
    pub(crate) identity: IdentityFile,
    pub(crate) log: LogStore,
    pub(crate) state: StateStore,
}

impl DataFolder {
    /// Locks, opens and checks the folder. A blank folder is given the identity `fresh`.
    pub(crate) fn open(
        dir: &Path,
        fresh: pb::Identity,
        machine: Arc<dyn StateMachine>,
    ) -> Result<Self, StorageError> {
        let lock = lock(dir)?;
        let stored = IdentityFile::load(dir)?;
        if let Some(stored) = stored.as_ref().map(IdentityFile::get) {
            if stored.control_plane != fresh.control_plane {
                return Err(StorageError::Foreign(dir.to_owned(), "another control plane".into()));
            }
            if stored.name != fresh.name {
                return Err(StorageError::Foreign(dir.to_owned(), format!("node {}", stored.name)));
            }
        }
        // The identity is created last. If it exists, the log must too; if it does not, the log must be
        // empty.
        let log = LogStore::open(dir, stored.is_some())?;
        let identity = match stored {
            Some(identity) => identity,
            None if log.is_blank() => IdentityFile::create(dir, fresh)?,
            None => return Err(StorageError::damaged(&IdentityFile::path(dir), "it is missing")),
        };
        let state = StateStore::open(dir, machine, log.purged())?;
        Ok(Self { lock, identity, log, state })
    }
}

fn lock(dir: &Path) -> Result<File, StorageError> {
    file::create_dir(dir)?;
    let path = dir.join("lock");
    let lock = File::create(&path).map_err(StorageError::io(&path))?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => Err(StorageError::InUse(dir.to_owned())),
        Err(TryLockError::Error(error)) => Err(StorageError::io(&path)(error)),
    }
}
