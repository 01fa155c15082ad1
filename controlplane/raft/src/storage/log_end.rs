//! The file `log-end`, which holds a lower bound on the log's length.
//!
//! raft-log takes a short last file for a write that a crash cut off, and silently drops the rest. That is
//! right only beyond the synced part of the log, so this file records where that part ends. It is written
//! after each sync and is not synced itself: if a power cut rolls it back, it is still a lower bound.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::{StorageError, file};

pub(super) struct LogEnd(File);

impl LogEnd {
    /// Opens or creates the file. Also returns the offset that it holds.
    pub(super) fn open(dir: &Path, must_exist: bool) -> Result<(Self, u64), StorageError> {
        let path = dir.join("log-end");
        let synced = match file::read::<Vec<u8>>(&path)? {
            Some(bytes) => u64::from_be_bytes(
                bytes
                    .try_into()
                    .map_err(|_| StorageError::damaged(&path, "it has the wrong size"))?,
            ),
            None if must_exist => return Err(StorageError::damaged(&path, "it is missing")),
            None => file::write(&path, &fixed(0)).map(|()| 0)?,
        };
        let file = File::options().write(true).open(&path).map_err(StorageError::io(&path))?;
        Ok((Self(file), synced))
    }

    pub(super) fn advance(&self, offset: u64) -> io::Result<()> {
        self.0.write_all_at(&file::encode(&fixed(offset)), 0)
    }
}

/// Encodes the offset at a fixed size, so that the file can be overwritten in place, within one sector.
fn fixed(offset: u64) -> Vec<u8> {
    offset.to_be_bytes().to_vec()
}
