//! Remembers the latest requests, so that one which is retried after a timeout is applied only once.

use std::collections::{BTreeMap, VecDeque};

use crate::base::{Revision, limits};

/// Identifies one request across its retries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestId {
    /// A hash of the caller's name and its request id.
    pub key: u128,
    /// A hash of the command, which detects an id that is reused for a different command.
    pub fingerprint: u64,
}

/// A request that has been applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AppliedRequest {
    /// The request's id.
    pub request_id: RequestId,
    /// The revision that the caller was given in the reply.
    pub revision: Revision,
}

/// The last [`limits::APPLIED_REQUESTS`] requests that were applied.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AppliedRequests {
    by_key: BTreeMap<u128, AppliedRequest>,
    oldest_first: VecDeque<u128>,
}

impl AppliedRequests {
    pub(crate) fn get(&self, key: u128) -> Option<&AppliedRequest> {
        self.by_key.get(&key)
    }

    /// Adds the newest request, and forgets the oldest if there are too many.
    pub fn push(&mut self, applied: AppliedRequest) {
        self.by_key.insert(applied.request_id.key, applied);
        self.oldest_first.push_back(applied.request_id.key);
        if self.oldest_first.len() > limits::APPLIED_REQUESTS
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.by_key.remove(&oldest);
        }
    }

    /// Returns the requests, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &AppliedRequest> {
        self.oldest_first.iter().filter_map(|key| self.by_key.get(key))
    }
}
