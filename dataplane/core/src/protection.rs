//! Which of a pair's queues are protected, as the directions say.

use std::collections::{BTreeMap, BTreeSet};

use tandem_message::properties::Properties;

/// How a message's confirm depends on its copy. The variants are ordered from weakest to strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CopyMode {
    /// The confirm does not wait for the copy.
    Async,
    /// The confirm waits for the copy, unless none can be made.
    Sync,
    /// The confirm waits until a copy can be made.
    Strict,
}

/// The protected queues of one vhost on one pair.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Protection {
    /// The protected queues.
    pub queues: BTreeMap<String, CopyMode>,
    /// The exchanges that lead to one, each with the strongest mode of its queues.
    pub exchanges: BTreeMap<String, CopyMode>,
    /// By cluster, the queues that may still hold messages which have been recovered on the other cluster.
    pub held: BTreeMap<String, BTreeSet<String>>,
}

impl Protection {
    /// Returns the mode of a message, or `None` if it cannot reach a protected queue.
    pub(crate) fn mode_of(&self, exchange: &str, key: &str, properties: &[u8]) -> Option<CopyMode> {
        if !exchange.is_empty() {
            return self.exchanges.get(exchange).copied();
        }
        let properties = Properties::read(properties);
        let further = properties.iter().flat_map(Properties::further_keys);
        let keys = further.filter_map(|it| str::from_utf8(it).ok()).chain([key]);
        keys.filter_map(|queue| self.queues.get(queue)).max().copied()
    }
}
