//! The cache file, which holds the last directions and the verified keys across a restart.
//!
//! ```text
//! "TANDEMDIR" | format, 1 byte | CRC-32 of the rest, 4 bytes | Cache
//! ```

use std::io::{self, Write};
use std::path::Path;

use atomic_write_file::AtomicWriteFile;
use atomic_write_file::unix::OpenOptionsExt;
use prost::Message;
use tandem_proto::v1::{KeyAccess, WatchResponse};

const MAGIC_AND_FORMAT: &[u8] = b"TANDEMDIR\x02";

#[derive(Message)]
pub(crate) struct Cache {
    #[prost(message, required, tag = 1)]
    pub(crate) held: WatchResponse,
    #[prost(message, repeated, tag = 2)]
    pub(crate) keys: Vec<CachedKey>,
}

#[derive(Message)]
pub(crate) struct CachedKey {
    #[prost(bytes, tag = 1)]
    pub(crate) fingerprint: Vec<u8>,
    #[prost(message, required, tag = 2)]
    pub(crate) access: KeyAccess,
}

pub(crate) fn read(path: &Path) -> io::Result<Cache> {
    let bytes = std::fs::read(path)?;
    let rest = bytes
        .strip_prefix(MAGIC_AND_FORMAT)
        .ok_or_else(|| io::Error::other("the file is not a cache in a known format"))?;
    match rest.split_first_chunk() {
        Some((checksum, body)) if u32::from_be_bytes(*checksum) == crc32fast::hash(body) => {
            Ok(Cache::decode(body)?)
        }
        _ => Err(io::Error::other("the file is damaged")),
    }
}

pub(crate) fn write(path: &Path, held: &Cache) -> io::Result<()> {
    let body = held.encode_to_vec();
    std::fs::create_dir_all(path.parent().unwrap_or(Path::new("")))?;
    // A sandboxed service may be forbidden to call `fchown`.
    let mut file = AtomicWriteFile::options().preserve_owner(false).open(path)?;
    file.write_all(&[MAGIC_AND_FORMAT, &crc32fast::hash(&body).to_be_bytes(), &body].concat())?;
    file.commit()
}
