//! Writes files that hold secrets, so that only their owner can read them.

use std::fs::{DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use atomic_write_file::AtomicWriteFile;

/// Writes a new file, and creates its folder if necessary. Fails if the file exists.
pub(crate) fn write_private(path: &Path, content: &[u8]) -> anyhow::Result<()> {
    let write = || {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(path.parent().unwrap_or(Path::new("")))?;
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        file.write_all(content)?;
        file.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Replaces a file atomically.
pub(crate) fn replace_private(path: &Path, content: &[u8]) -> anyhow::Result<()> {
    let write = || {
        let mut file = AtomicWriteFile::options().mode(0o600).open(path)?;
        file.write_all(content)?;
        file.commit()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Returns the folder for what this user's commands keep between runs.
pub(crate) fn state_folder() -> Option<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    Some(state.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?.join("tandem"))
}
