//! Checksummed, versioned files that are replaced whole.
//!
//! ```text
//! "TANDEM" | CRC-32 of all that follows, 4 bytes | format, 4 bytes | protobuf
//! ```

use std::fs::{DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use atomic_write_file::AtomicWriteFile;
use atomic_write_file::unix::OpenOptionsExt;
use bytes::{Buf, Bytes};
use prost::Message;

use super::StorageError;

const MAGIC: &[u8] = b"TANDEM";
const HEADER_BYTES: usize = MAGIC.len() + 8;
/// The format version of the data folder that this release writes, and the highest that it reads. The version
/// in the identity file also covers the log.
pub(crate) const FORMAT: u32 = 1;

pub(crate) fn encode(message: &impl Message) -> Vec<u8> {
    let mut bytes = [MAGIC, &[0; 4], &FORMAT.to_be_bytes()].concat();
    bytes.reserve_exact(message.encoded_len());
    // Encoding fails only for lack of room, and a Vec grows as needed.
    let _ = message.encode(&mut bytes);
    let checksum = crc32fast::hash(&bytes[MAGIC.len() + 4..]);
    bytes[MAGIC.len()..][..4].copy_from_slice(&checksum.to_be_bytes());
    bytes
}

/// Checks the header and decodes the message. `path` is used only in errors.
pub(crate) fn decode<M: Message + Default>(
    path: &Path,
    mut bytes: Bytes,
) -> Result<M, StorageError> {
    if bytes.len() < HEADER_BYTES || bytes.split_to(MAGIC.len()) != MAGIC {
        return Err(StorageError::damaged(path, "it does not start with Tandem's file header"));
    }
    if bytes.get_u32() != crc32fast::hash(&bytes) {
        return Err(StorageError::damaged(path, "its checksum does not match"));
    }
    match bytes.get_u32() {
        ..=FORMAT => M::decode(bytes).map_err(|error| StorageError::damaged(path, error)),
        later => Err(StorageError::Format(path.to_owned(), later)),
    }
}

/// Reads and decodes a file. Returns `None` if it does not exist.
pub(crate) fn read<M: Message + Default>(path: &Path) -> Result<Option<M>, StorageError> {
    match std::fs::read(path) {
        Ok(bytes) => decode(path, bytes.into()).map(Some),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(StorageError::io(path)(error)),
    }
}

/// Replaces a file atomically: writes a copy, syncs it, renames it and syncs the folder.
pub(crate) fn write(path: &Path, message: &impl Message) -> Result<(), StorageError> {
    let write = || {
        // A sandboxed service may be forbidden to call `fchown`.
        let mut file = AtomicWriteFile::options().preserve_owner(false).open(path)?;
        file.write_all(&encode(message))?;
        file.commit()
    };
    write().map_err(StorageError::io(path))
}

/// Creates a folder that only its owner can read, and syncs its parent so that it survives a power cut.
pub(super) fn create_dir(dir: &Path) -> Result<(), StorageError> {
    let create = || {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        File::open(dir.join(".."))?.sync_all()
    };
    create().map_err(StorageError::io(dir))
}
