//! How values are laid out inside raft-log's checksummed records.

use std::io::{self, Read, Write};

use prost::Message;
use raft_log::codeq::{Decode, Encode};

use crate::types::{Content, LogId, ProtoConvert, Vote, invalid};

/// A value stored as its length, that length's complement, and its protobuf. Without the complement, a
/// damaged length would look like an interrupted write, and raft-log would drop the rest of the file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Record<T>(pub(super) T);

impl<T: ProtoConvert> Encode for Record<T> {
    fn encode<W: Write>(&self, mut writer: W) -> io::Result<usize> {
        let bytes = self.0.to_proto().encode_to_vec();
        let length = u32::try_from(bytes.len()).map_err(invalid)?;
        let header = Encode::encode(&length, &mut writer)? + Encode::encode(&!length, &mut writer)?;
        writer.write_all(&bytes)?;
        Ok(header + bytes.len())
    }
}

impl<T: ProtoConvert> Decode for Record<T> {
    fn decode<R: Read>(mut reader: R) -> io::Result<Self> {
        let (length, complement) =
            (<u32 as Decode>::decode(&mut reader)?, <u32 as Decode>::decode(&mut reader)?);
        if length != !complement {
            return Err(invalid("a record's length is not valid"));
        }
        let mut bytes = vec![0; length as usize];
        reader.read_exact(&mut bytes)?;
        T::from_proto(T::Proto::decode(bytes::Bytes::from(bytes)).map_err(invalid)?).map(Self)
    }
}

/// Called when a sync of the log has finished or failed.
pub(super) struct SyncCallback(pub(super) Box<dyn FnOnce(io::Result<()>) + Send>);

impl raft_log::Callback for SyncCallback {
    fn send(self, result: io::Result<()>) {
        (self.0)(result);
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct RecordTypes;

impl raft_log::Types for RecordTypes {
    type LogId = Record<LogId>;
    type LogPayload = Record<Content>;
    type Vote = Record<Vote>;
    type Callback = SyncCallback;
    type UserData = u32;

    fn log_index(id: &Self::LogId) -> u64 {
        id.0.index
    }

    fn payload_size(content: &Self::LogPayload) -> u64 {
        match &content.0 {
            Content::Normal(command) => command.0.len() as u64,
            Content::Blank | Content::Membership(_) => 0,
        }
    }
}
