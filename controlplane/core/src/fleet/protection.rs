//! Which queues of a pair are protected, as the last pass found.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::Pair;
use crate::base::short_list;
use crate::history::{EventKind, Journal, Subject};
use crate::objects::Key;
use crate::spec::CopyMode;

/// A pair's protected queues. Each has its queues in the copy vhost of both clusters.
pub type Protection = BTreeMap<Key, ProtectedQueue>;

/// What edges and nodes must know about one protected queue.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProtectedQueue {
    /// When its messages are confirmed.
    pub copy: CopyMode,
    /// How many bytes of copies it may have.
    pub max_bytes: u64,
    /// The exchanges that lead to it, and whose bindings the copy vhosts have too.
    pub exchanges: BTreeSet<String>,
    /// The most ready messages that it keeps.
    pub max_length: Option<u64>,
    /// The most bytes of them.
    pub max_length_bytes: Option<u64>,
    /// Whether its messages expire.
    pub has_ttl: bool,
    /// Whether it is a quorum queue on either cluster. Such a queue's count is some seconds old.
    pub is_quorum: bool,
    /// Whether it lives on only one of several brokers, and so can be lost while its cluster stays up.
    pub is_unreplicated: bool,
}

impl ProtectedQueue {
    /// Whether the broker drops some of its messages by itself, which leaves their copies behind.
    pub fn drops_messages(&self) -> bool {
        self.has_ttl || self.max_length.is_some() || self.max_length_bytes.is_some()
    }
}

impl Pair {
    /// Stores the protected queues, and forgets what is known about any others.
    pub(crate) fn set_protection(&mut self, protection: Protection, journal: &mut Journal) {
        if *self.protection == protection {
            return;
        }
        let only_in = |one: &Protection, other: &Protection| {
            Vec::from_iter(one.keys().filter(|it| !other.contains_key(it)).map(Key::to_string))
        };
        for (what, queues) in [
            ("protected", only_in(&protection, &self.protection)),
            ("no longer protected", only_in(&self.protection, &protection)),
        ] {
            if !queues.is_empty() {
                let message = format!("{what} on {}: {}", self.spec.name, short_list(&queues));
                journal.record(
                    EventKind::Protection,
                    Subject::pair(&self.spec.name, None),
                    message,
                );
            }
        }
        self.copies.retain(|_, _| !protection.is_empty());
        for copies in self.copies.values_mut() {
            copies.stages.retain(|queue, _| protection.contains_key(queue));
            copies.doubts.retain(|queue, _| protection.contains_key(queue));
        }
        (self.protection, journal.has_changed) = (Arc::new(protection), true);
        journal.redirected.insert(self.spec.name.clone());
    }
}
