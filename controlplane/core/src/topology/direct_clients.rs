//! What the leader remembers about a pair's direct clients. Queue links and findings depend on it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::base::Tick;
use crate::objects::Key;

/// How long a direct client still counts after it was last seen. This outlasts a restart or a
/// deployment.
pub(super) const CLIENT_MEMORY: Duration = Duration::from_secs(600);

/// What recent passes saw of a pair's direct clients. The leader keeps it in memory, and hands it to
/// each [`PassInput::plan`].
#[derive(Debug, Default)]
pub struct DirectClientHistory {
    /// When each queue last had a direct consumer, on each of the two clusters. `None` before the
    /// first pass.
    pub(super) consumed: Option<BTreeMap<Key, [Option<Tick>; 2]>>,
    /// When each vhost last had a direct client.
    pub(super) connected: BTreeMap<String, Tick>,
    /// The count of publishes to each unlinked exchange, as of the last pass.
    pub(super) published: BTreeMap<Key, u64>,
    /// The unlinked exchanges that have had publishes while their vhost had a direct client.
    pub(super) uncopied: BTreeSet<Key>,
}
