//! The messages that say which copies of a queue are no longer needed.

use crate::{MessageId, VERSION};

/// The most ids in one [`Settlement`].
pub const IDS_PER_SETTLEMENT: usize = 1_000;

/// What has become of some messages of one queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Settlement {
    /// A consumer has acknowledged or rejected them. It goes to the cluster that has their copies.
    Settled(Vec<MessageId>),
    /// The same for recovered messages, to the cluster that they were recovered on. Their originals then need not
    /// become copies.
    SettledAfterRecovery(Vec<MessageId>),
    /// They have been recovered. Only a node may say so.
    Recovered(Vec<MessageId>),
    /// The queue was purged or deleted at this time, in microseconds since 1970.
    Purged(u64),
}

impl Settlement {
    /// Returns the body of its message.
    pub fn encode(&self) -> Vec<u8> {
        let (kind, ids) = match self {
            Self::Settled(ids) => (b'S', ids),
            Self::SettledAfterRecovery(ids) => (b'A', ids),
            Self::Recovered(ids) => (b'R', ids),
            Self::Purged(at) => return [&[VERSION, b'P'], &at.to_be_bytes()[..]].concat(),
        };
        [VERSION, kind].into_iter().chain(ids.iter().flat_map(|id| id.0.to_be_bytes())).collect()
    }

    /// Reads what [`Self::encode`] wrote.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (kind, rest) = bytes.strip_prefix(&[VERSION])?.split_first()?;
        let ids = || match rest.as_chunks() {
            (ids, []) if ids.len() <= IDS_PER_SETTLEMENT => {
                Some(ids.iter().map(|id| MessageId(u128::from_be_bytes(*id))).collect())
            }
            _ => None,
        };
        match kind {
            b'S' => ids().map(Self::Settled),
            b'A' => ids().map(Self::SettledAfterRecovery),
            b'R' => ids().map(Self::Recovered),
            b'P' => Some(Self::Purged(u64::from_be_bytes(rest.try_into().ok()?))),
            _ => None,
        }
    }
}
