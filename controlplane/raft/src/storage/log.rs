//! Stores the log and the vote for openraft, using the raft-log crate.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{LogIdOptionExt, LogState, RaftLogReader};
use parking_lot::Mutex;
use raft_log::api::raft_log_writer::RaftLogWriter;
use raft_log::codeq::Span;
use raft_log::{DumpApi, RaftLog, Types as _};
use tokio::sync::oneshot;

use super::log_end::LogEnd;
use super::record::{Record, RecordTypes, SyncCallback};
use super::{StorageError, file};
use crate::types::{Entry, LogId, Types, Vote};

/// The size of one log file, which is the unit of compaction. The cache is about this size too.
const CHUNK_BYTES: usize = 4 << 20;
/// The most that one replication call carries, unless a single entry is larger.
const BATCH_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub(crate) struct LogStore {
    log: Arc<Mutex<RaftLog<RecordTypes>>>,
    end: Arc<LogEnd>,
}

impl LogStore {
    pub(super) fn open(dir: &Path, must_exist: bool) -> Result<Self, StorageError> {
        let path = dir.join("log");
        let (end, synced) = LogEnd::open(dir, must_exist)?;
        file::create_dir(&path)?;
        let mut config = raft_log::Config::new(path.display());
        config.wal.chunk_max_size = Some(CHUNK_BYTES);
        config.wal.chunk_max_records = Some(8_192);
        config.wal.read_buffer_size = Some(64 << 10);
        // Writes that arrive during a sync share the next one, so waiting for more gains nothing.
        config.wal.flush_batch_wait = Some(Duration::ZERO);
        config.log_cache_capacity = Some(CHUNK_BYTES);
        let config = Arc::new(config);
        let unusable = |error: io::Error| match error.raw_os_error() {
            Some(_) => StorageError::io(&path)(error),
            None => StorageError::damaged(&path, error),
        };
        // Check before raft-log opens the log, since it would silently cut off what it cannot read.
        let readable = readable_end(&config).map_err(unusable)?;
        if readable < synced {
            return Err(StorageError::damaged(
                &path,
                format!("it can be read up to byte {readable}, but {synced} had been synced"),
            ));
        }
        let log = RaftLog::<RecordTypes>::open(config).map_err(unusable)?;
        let store = Self { log: Arc::new(Mutex::new(log)), end: Arc::new(end) };
        store.check_start().map_err(|error| StorageError::damaged(&path, error))?;
        Ok(store)
    }

    /// Checks that the first entry is present. raft-log notices a missing file between two others, but not a
    /// missing first file.
    fn check_start(&self) -> io::Result<()> {
        let log = self.log.lock();
        let state = log.log_state();
        let first = RecordTypes::next_log_index(state.purged());
        if first < RecordTypes::next_log_index(state.last())
            && log.read(first, first + 1).next().is_none()
        {
            return Err(io::Error::other(format!("entry {first} is missing")));
        }
        Ok(())
    }

    pub(super) fn is_blank(&self) -> bool {
        let log = self.log.lock();
        log.log_state().vote().is_none() && log.log_state().last().is_none()
    }

    pub(super) fn purged(&self) -> Option<LogId> {
        self.log.lock().log_state().purged().map(|id| id.0)
    }

    pub(crate) fn bytes_on_disk(&self) -> u64 {
        self.log.lock().on_disk_size()
    }

    /// Makes a change, and calls `done` when it is on disk.
    fn write(
        &self,
        change: impl FnOnce(&mut RaftLog<RecordTypes>) -> io::Result<raft_log::Segment>,
        done: impl FnOnce(io::Result<()>) + Send + 'static,
    ) -> io::Result<()> {
        let mut log = self.log.lock();
        let (offset, end) = (change(&mut log)?.end().0, Arc::clone(&self.end));
        log.flush(
            true,
            Some(SyncCallback(Box::new(move |result| {
                done(result.and_then(|()| end.advance(offset)))
            }))),
        )
    }

    async fn write_and_wait(
        &self,
        change: impl FnOnce(&mut RaftLog<RecordTypes>) -> io::Result<raft_log::Segment>,
    ) -> io::Result<()> {
        let (done, synced) = oneshot::channel();
        self.write(change, move |result| _ = done.send(result))?;
        synced.await.map_err(|_| io::Error::other("the log's writer has stopped"))?
    }

    fn read(&self, from: u64, to: u64, budget: u64) -> io::Result<Vec<Entry>> {
        let (mut entries, mut bytes) = (Vec::new(), 0);
        for record in self.log.lock().read(from, to.max(from)) {
            let (id, content) = record?;
            bytes += RecordTypes::payload_size(&content);
            if bytes > budget && !entries.is_empty() {
                break;
            }
            entries.push(Entry { log_id: id.0, payload: content.0 });
        }
        Ok(entries)
    }
}

/// Returns the offset at which the last whole record ends.
fn readable_end(config: &Arc<raft_log::Config>) -> io::Result<u64> {
    let mut end = 0;
    raft_log::Dump::<RecordTypes>::new(Arc::clone(config))?.write_with(|file, _, record| {
        end = record.map_or(end, |(segment, _)| file.offset() + segment.end().0);
        Ok(())
    })?;
    Ok(end)
}

impl RaftLogReader<Types> for LogStore {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        let from = match range.start_bound() {
            Bound::Included(index) => *index,
            Bound::Excluded(index) => index + 1,
            Bound::Unbounded => 0,
        };
        let to = match range.end_bound() {
            Bound::Included(index) => index + 1,
            Bound::Excluded(index) => *index,
            Bound::Unbounded => u64::MAX,
        };
        self.read(from, to, u64::MAX)
    }

    async fn limited_get_log_entries(&mut self, from: u64, to: u64) -> io::Result<Vec<Entry>> {
        self.read(from, to, BATCH_BYTES)
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.log.lock().log_state().vote().map(|vote| vote.0))
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let last_log_id = self.log.lock().log_state().last().map(|id| id.0);
        Ok(LogState { last_purged_log_id: self.purged(), last_log_id })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.write_and_wait(|log| log.save_vote(Record(*vote))).await
    }

    /// Saving the commit point lets a node restart with its last directions when there is no leader. It is
    /// not synced, since losing it loses no change.
    async fn save_committed(&mut self, committed: Option<LogId>) -> io::Result<()> {
        let mut log = self.log.lock();
        let state = log.log_state();
        // A snapshot can take the commit point past the log, which raft-log would refuse.
        match committed
            .map(Record)
            .filter(|id| Some(id) > state.committed() && Some(id) <= state.last())
        {
            Some(id) => log.commit(id).and_then(|_| log.flush(false, None)),
            None => Ok(()),
        }
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogId>> {
        Ok(self.log.lock().log_state().committed().map(|id| id.0))
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        let records =
            entries.into_iter().map(|entry| (Record(entry.log_id), Record(entry.payload)));
        self.write(|log| log.append(records), move |result| flushed.io_completed(result))
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let state = self.get_log_state().await?;
        let from = last.next_index().max(state.last_purged_log_id.next_index());
        if from >= state.last_log_id.next_index() {
            return Ok(());
        }
        self.write_and_wait(|log| log.truncate(from)).await
    }

    async fn purge(&mut self, upto: LogId) -> io::Result<()> {
        self.write_and_wait(|log| log.purge(Record(upto))).await
    }
}
