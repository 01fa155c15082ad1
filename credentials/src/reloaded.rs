//! A value that follows the files which it is read from.

use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tandem_textfile::{Mistake, TextFile};

const INTERVAL: Duration = Duration::from_secs(1);

/// A value that is read again within a second of a change to its files. While they cannot be used, as between the
/// writes of a certificate and its key, the last good value stays.
pub struct Reloaded<T>(Arc<Mutex<Arc<T>>>);

impl<T> Clone for Reloaded<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

/// Two are equal if one is a clone of the other.
impl<T> PartialEq for Reloaded<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<T> Eq for Reloaded<T> {}

/// It never shows the value, which may be a secret.
impl<T> std::fmt::Debug for Reloaded<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Reloaded")
    }
}

/// Contents are compared, because a replaced file may keep its time and size.
fn contents(paths: &[PathBuf]) -> Vec<Option<String>> {
    paths.iter().map(|path| Some(TextFile::read(path).ok()?.text().to_owned())).collect()
}

impl<T: Send + Sync + 'static> Reloaded<T> {
    /// Calls `read` now, and again after each change to `paths` until the last clone is dropped.
    pub fn new(
        paths: Vec<PathBuf>,
        read: impl Fn() -> Result<T, Mistake> + Send + 'static,
    ) -> Result<Self, Mistake> {
        let seen = contents(&paths);
        let this = Self::fixed(read()?);
        let current = Arc::downgrade(&this.0);
        // A thread of its own, so that a disk that hangs holds up nothing else.
        std::thread::spawn(move || follow(&paths, seen, read, &current));
        Ok(this)
    }

    /// Wraps a value that never changes.
    pub fn fixed(value: T) -> Self {
        Self(Arc::new(Mutex::new(Arc::new(value))))
    }

    /// Returns the current value.
    pub fn get(&self) -> Arc<T> {
        Arc::clone(&self.0.lock())
    }
}

fn follow<T>(
    paths: &[PathBuf],
    mut seen: Vec<Option<String>>,
    read: impl Fn() -> Result<T, Mistake>,
    current: &Weak<Mutex<Arc<T>>>,
) {
    let mut has_failed = false;
    loop {
        std::thread::sleep(INTERVAL);
        let Some(current) = current.upgrade() else { return };
        let now = contents(paths);
        let has_changed = now != seen;
        // The same files may work later, as a certificate does that is not valid yet.
        if !has_changed && !has_failed {
            continue;
        }
        let value = read();
        (seen, has_failed) = (now, value.is_err());
        match value {
            Ok(value) => {
                *current.lock() = Arc::new(value);
                tracing::info!(files = ?paths, "read changed files again");
            }
            Err(error) if has_changed => {
                tracing::warn!(%error, "a changed file cannot be used, so the old one stays")
            }
            Err(_) => {}
        }
    }
}
