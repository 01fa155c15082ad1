//! What one cluster holds, as its management API showed it.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{Key, Kind, Objects};
use crate::load::Load;

/// One reading of a cluster. It holds secrets, and so has no `Debug`.
#[derive(Clone, Default)]
pub struct Survey {
    /// The first number of its RabbitMQ version.
    pub major_version: u32,
    /// What it calls itself.
    pub cluster_name: String,
    /// Every user, vhost, permission, policy and upstream, and what is in the pair's vhosts.
    pub objects: Objects,
    /// The name of the policy that applies to each queue and exchange, if one does.
    pub policies: BTreeMap<Key, String>,
    /// Set if a list changed while it was being paged through, so that something may be left out.
    pub shifted: bool,
    /// The queues that do not outlast a restart or their consumers, but for exclusive ones.
    pub transient_queues: Vec<Key>,
    /// The queues that are deleted when they have been idle for a while.
    pub expiring_queues: BTreeSet<Key>,
    /// The durable queues that live on one broker.
    pub unreplicated_queues: Vec<Key>,
    /// The federation links that bring messages to it.
    pub links: Vec<LinkStatus>,
    /// The queues in which messages wait for an exchange link to take them away.
    pub link_queues: Vec<LinkQueue>,
    /// What it carries.
    pub load: Load,
}

/// A federation link, as the broker describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkStatus {
    /// The queue or exchange that it feeds.
    pub object: Key,
    /// The upstream's name.
    pub upstream: String,
    /// What is wrong with it, unless it is running or starting.
    pub error: Option<String>,
}

/// A queue of exchange federation, or the one that takes what overflows those.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LinkQueue {
    /// Its name.
    pub name: String,
    /// The messages in it.
    pub messages: u64,
    /// Their size.
    pub bytes: u64,
    /// The messages put in it, less those taken out and those in it.
    pub unaccounted: u64,
}

impl Survey {
    pub(crate) fn all(&self, kind: Kind) -> impl Iterator<Item = (&Key, &Value)> {
        let from = self.objects.range(Key::new(kind, "", "")..);
        from.take_while(move |(key, _)| key.kind == kind)
    }

    /// The policies in `vhost` that are not Tandem's.
    pub(super) fn user_policies(&self, vhost: &str) -> impl Iterator<Item = (&Key, &Value)> {
        self.all(Kind::Policy).filter(move |(key, _)| key.vhost == vhost && !key.is_reserved())
    }
}
