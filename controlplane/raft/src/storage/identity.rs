//! The file `identity`, which holds this node's id, epoch and incarnation, and its peers' incarnations.

use std::path::{Path, PathBuf};

use parking_lot::{RwLock, RwLockReadGuard};

use super::{StorageError, file};
use crate::pb;

pub(crate) struct IdentityFile {
    path: PathBuf,
    identity: RwLock<pb::Identity>,
}

impl IdentityFile {
    pub(crate) fn path(dir: &Path) -> PathBuf {
        dir.join("identity")
    }

    pub(super) fn load(dir: &Path) -> Result<Option<Self>, StorageError> {
        let path = Self::path(dir);
        Ok(file::read(&path)?.map(|identity| Self { path, identity: RwLock::new(identity) }))
    }

    pub(super) fn create(dir: &Path, identity: pb::Identity) -> Result<Self, StorageError> {
        let path = Self::path(dir);
        file::write(&path, &identity)?;
        Ok(Self { path, identity: RwLock::new(identity) })
    }

    pub(crate) fn get(&self) -> RwLockReadGuard<'_, pb::Identity> {
        self.identity.read()
    }

    /// Changes the identity. Readers see the change only once it is on disk.
    pub(crate) fn update<T>(
        &self,
        change: impl FnOnce(&mut pb::Identity) -> T,
    ) -> Result<T, StorageError> {
        let mut identity = self.identity.write();
        let mut changed = identity.clone();
        let result = change(&mut changed);
        file::write(&self.path, &changed)?;
        *identity = changed;
        Ok(result)
    }
}
