//! Applies committed entries to the state machine, and stores its snapshot.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use openraft::RaftSnapshotBuilder;
use openraft::storage::{EntryResponder, RaftStateMachine};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use super::{StorageError, file};
use crate::StateMachine;
use crate::types::{
    Content, LogId, Opaque, ProtoConvert, Snapshot, SnapshotMeta, StoredMembership, Types,
};

/// A command larger than this is applied on a blocking thread, so that heartbeats keep flowing.
const INLINE_COMMAND_BYTES: usize = 16 << 10;

struct SnapshotFile {
    path: PathBuf,
    /// The last entry that the file covers. It stays locked during a write, so that a snapshot being built
    /// cannot replace a newer one that was just installed.
    last: Mutex<Option<LogId>>,
}

impl SnapshotFile {
    fn read(&self) -> Result<Option<Snapshot>, StorageError> {
        let proto = file::read(&self.path)?;
        proto
            .map(Snapshot::from_proto)
            .transpose()
            .map_err(|error| StorageError::damaged(&self.path, error))
    }

    fn write(&self, snapshot: &Snapshot) -> io::Result<()> {
        let mut last = self.last.lock();
        if snapshot.meta.last_log_id >= *last {
            file::write(&self.path, &snapshot.to_proto()).map_err(io::Error::other)?;
            *last = snapshot.meta.last_log_id;
        }
        Ok(())
    }
}

/// Adapts a [`StateMachine`] to openraft.
pub(crate) struct StateStore {
    machine: Arc<dyn StateMachine>,
    file: Arc<SnapshotFile>,
    applied: SnapshotMeta,
    /// How long the entries since the last snapshot took to apply, and so would take to replay.
    pub(crate) replay_time: Arc<Mutex<Duration>>,
}

impl StateStore {
    /// Loads the snapshot, which must cover every entry that was purged from the log.
    pub(super) fn open(
        dir: &Path,
        machine: Arc<dyn StateMachine>,
        purged: Option<LogId>,
    ) -> Result<Self, StorageError> {
        let file = SnapshotFile { path: dir.join("snapshot"), last: Mutex::new(None) };
        let mut applied = SnapshotMeta::default();
        if let Some(snapshot) = file.read()? {
            machine.restore(snapshot.snapshot).map_err(StorageError::io(&file.path))?;
            applied = snapshot.meta;
        }
        if applied.last_log_id < purged {
            return Err(StorageError::damaged(
                &file.path,
                "it is missing, or older than the start of the log",
            ));
        }
        *file.last.lock() = applied.last_log_id;
        Ok(Self { machine, file: Arc::new(file), applied, replay_time: Arc::default() })
    }
}

impl RaftStateMachine<Types> for StateStore {
    type SnapshotData = Bytes;
    type SnapshotBuilder = SnapshotWriter;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        Ok((self.applied.last_log_id, self.applied.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let (index, began) = (entry.log_id.index, Instant::now());
            let reply = match entry.payload {
                Content::Blank => Vec::new(),
                Content::Normal(Opaque(command)) if command.len() <= INLINE_COMMAND_BYTES => {
                    self.machine.apply(index, &command)?
                }
                Content::Normal(Opaque(command)) => {
                    let machine = Arc::clone(&self.machine);
                    spawn_blocking(move || machine.apply(index, &command)).await??
                }
                Content::Membership(membership) => {
                    self.applied.last_membership =
                        StoredMembership::new(Some(entry.log_id), membership);
                    Vec::new()
                }
            };
            self.applied.last_log_id = Some(entry.log_id);
            *self.replay_time.lock() += began.elapsed();
            if let Some(responder) = responder {
                responder.send(Opaque(reply.into()));
            }
        }
        Ok(())
    }

    /// Encodes the state here, while no entry is being applied. The builder only writes it to disk.
    async fn get_snapshot_builder(&mut self) -> SnapshotWriter {
        *self.replay_time.lock() = Duration::ZERO;
        let machine = Arc::clone(&self.machine);
        let state = spawn_blocking(move || machine.snapshot())
            .await
            .unwrap_or_else(|error| Err(error.into()));
        let snapshot =
            state.map(|state| Snapshot { meta: self.applied.clone(), snapshot: state.into() });
        SnapshotWriter {
            file: Arc::clone(&self.file),
            snapshot: snapshot.map_err(|error| error.to_string()),
        }
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, state: Bytes) -> io::Result<()> {
        let (machine, file) = (Arc::clone(&self.machine), Arc::clone(&self.file));
        let snapshot = Snapshot { meta: meta.clone(), snapshot: state };
        // Restore before writing, so that a snapshot which this release cannot read does not replace a good
        // one.
        spawn_blocking(move || {
            machine.restore(snapshot.snapshot.clone()).and_then(|()| file.write(&snapshot))
        })
        .await??;
        self.applied = meta.clone();
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        let file = Arc::clone(&self.file);
        spawn_blocking(move || file.read()).await?.map_err(io::Error::other)
    }
}

pub(crate) struct SnapshotWriter {
    file: Arc<SnapshotFile>,
    snapshot: Result<Snapshot, String>,
}

impl RaftSnapshotBuilder<Types> for SnapshotWriter {
    type SnapshotData = Bytes;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let (file, snapshot) =
            (Arc::clone(&self.file), self.snapshot.clone().map_err(io::Error::other)?);
        spawn_blocking(move || file.write(&snapshot).map(|()| snapshot)).await?
    }
}
