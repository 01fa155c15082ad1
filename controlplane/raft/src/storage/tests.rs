use std::path::Path;

use openraft::storage::{RaftLogStorage, RaftLogStorageExt, RaftStateMachine};
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::{RaftLogReader, RaftSnapshotBuilder};

use super::*;
use crate::tests::group::RecordingMachine;
use crate::types::{Content, Entry, LogId, Opaque, ProtoConvert, Types, Vote};

fn open(dir: &Path) -> Result<DataFolder, StorageError> {
    DataFolder::open(
        dir,
        pb::Identity { name: "n1".into(), ..Default::default() },
        Arc::new(RecordingMachine::default()),
    )
}

struct Builder;

impl StoreBuilder<Types, LogStore, StateStore, tempfile::TempDir> for Builder {
    async fn build(
        &self,
    ) -> Result<(tempfile::TempDir, LogStore, StateStore), openraft::StorageError<Types>> {
        let dir = tempfile::tempdir().unwrap();
        let folder = open(dir.path()).unwrap();
        Ok((dir, folder.log, folder.state))
    }
}

#[tokio::test]
async fn passes_openrafts_suite() {
    Suite::test_all(Builder).await.unwrap();
}

fn entry(index: u64, bytes: usize) -> Entry {
    let log_id = LogId::from_proto(pb::LogId { term: 1, leader: 1, index }).unwrap();
    Entry { log_id, payload: Content::Normal(Opaque(vec![index as u8; bytes].into())) }
}

/// Returns a folder with a vote and `entries` entries, of which the first is in a snapshot and purged.
async fn filled(entries: u64, bytes: usize) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    let mut folder = open(dir.path()).unwrap();
    folder.log.save_vote(&Vote::new(1, 1)).await.unwrap();
    folder.log.blocking_append((0..entries).map(|index| entry(index, bytes))).await.unwrap();
    folder.state.apply(futures::stream::iter([Ok((entry(0, bytes), None))])).await.unwrap();
    folder.state.get_snapshot_builder().await.build_snapshot().await.unwrap();
    folder.log.purge(entry(0, bytes).log_id).await.unwrap();
    dir
}

fn log_files(dir: &Path) -> Vec<PathBuf> {
    let files = std::fs::read_dir(dir.join("log")).unwrap().map(|file| file.unwrap().path());
    let mut files: Vec<_> =
        files.filter(|file| file.extension().is_some_and(|end| end == "wal")).collect();
    files.sort();
    files
}

fn assert_damaged(dir: &Path, name: &str, how: &str) {
    match open(dir) {
        Err(StorageError::Damaged(path, _)) => assert_eq!(path, dir.join(name), "{how}"),
        other => panic!("{name}, {how}: {:?}", other.map(|_| "it opened")),
    }
}

#[tokio::test]
async fn any_changed_byte_and_any_lost_tail_is_named() {
    let dir = filled(3, 10).await;
    let dir = dir.path();
    for (name, path) in [
        ("log", log_files(dir).remove(0)),
        ("snapshot", dir.join("snapshot")),
        ("identity", dir.join("identity")),
    ] {
        let whole = std::fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut changed = whole.clone();
            changed[at] ^= 1 << (at % 8);
            let zeroed = [&whole[..at], &vec![0; whole.len() - at]].concat();
            for (how, bytes) in
                [("changed", &changed[..]), ("cut", &whole[..at]), ("zeroed", &zeroed)]
            {
                if bytes != whole {
                    std::fs::write(&path, bytes).unwrap();
                    assert_damaged(dir, name, &format!("{how} at {at}"));
                    assert_eq!(std::fs::read(&path).unwrap(), bytes, "the evidence is kept");
                }
            }
        }
        std::fs::write(&path, whole).unwrap();
        open(dir).unwrap();
    }
}

#[tokio::test]
async fn any_missing_file_is_named() {
    let dir = filled(10, 1 << 20).await;
    let dir = dir.path();
    let logs = log_files(dir);
    assert!(logs.len() >= 3);
    let others = ["snapshot", "identity", "log-end"].map(|name| (name, dir.join(name)));
    for (name, path) in logs.into_iter().map(|path| ("log", path)).chain(others) {
        std::fs::rename(&path, dir.join("aside")).unwrap();
        assert_damaged(dir, name, &format!("without {path:?}"));
        std::fs::rename(dir.join("aside"), &path).unwrap();
    }
    open(dir).unwrap();
}

#[tokio::test]
async fn a_write_cut_short_by_a_crash_is_dropped() {
    let dir = filled(3, 10).await;
    let mark = std::fs::read(dir.path().join("log-end")).unwrap();
    open(dir.path()).unwrap().log.blocking_append([entry(3, 100)]).await.unwrap();
    let last = File::options().write(true).open(log_files(dir.path()).pop().unwrap()).unwrap();
    last.set_len(last.metadata().unwrap().len() - 50).unwrap();
    std::fs::write(dir.path().join("log-end"), mark).unwrap();

    let mut log = open(dir.path()).unwrap().log;
    assert_eq!(log.try_get_log_entries(..).await.unwrap(), [entry(1, 10), entry(2, 10)]);
    assert_eq!(log.read_vote().await.unwrap(), Some(Vote::new(1, 1)));
}

#[test]
fn a_folder_opens_once_and_only_for_its_own_node() {
    let dir = tempfile::tempdir().unwrap();
    let first = open(dir.path()).unwrap();
    assert!(matches!(open(dir.path()), Err(StorageError::InUse(_))));
    drop(first);

    let other = pb::Identity { name: "n2".into(), ..Default::default() };
    assert!(matches!(
        DataFolder::open(dir.path(), other, Arc::new(RecordingMachine::default())),
        Err(StorageError::Foreign(..))
    ));
}

#[test]
fn a_later_format_is_refused_by_its_number() {
    let mut bytes = file::encode(&pb::Identity::default());
    bytes[13] += 1;
    let checksum = crc32fast::hash(&bytes[10..]).to_be_bytes();
    bytes[6..10].copy_from_slice(&checksum);
    assert!(matches!(
        file::decode::<pb::Identity>(Path::new("f"), bytes.into()),
        Err(StorageError::Format(_, 2))
    ));
}
