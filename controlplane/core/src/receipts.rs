//! Remembers the latest changes, so that one retried after a timeout is applied once.

use std::collections::{BTreeMap, VecDeque};

use crate::limits;
use crate::time::Revision;

/// Identifies one request across its retries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    /// A hash of the caller's name and its request id.
    pub key: u128,
    /// A hash of the command, to catch an id that is used again for something else.
    pub fingerprint: u64,
}

/// A change that was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    /// The request.
    pub ticket: Ticket,
    /// The revision that it was answered with.
    pub revision: Revision,
}

/// The last [`limits::RECEIPTS`] receipts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Receipts {
    by_key: BTreeMap<u128, Receipt>,
    oldest_first: VecDeque<u128>,
}

impl Receipts {
    pub(crate) fn get(&self, key: u128) -> Option<&Receipt> {
        self.by_key.get(&key)
    }

    /// Adds the newest receipt, and forgets the oldest if there are too many.
    pub fn push(&mut self, receipt: Receipt) {
        self.by_key.insert(receipt.ticket.key, receipt);
        self.oldest_first.push_back(receipt.ticket.key);
        if self.oldest_first.len() > limits::RECEIPTS
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.by_key.remove(&oldest);
        }
    }

    /// The receipts, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &Receipt> {
        self.oldest_first.iter().filter_map(|key| self.by_key.get(key))
    }
}
