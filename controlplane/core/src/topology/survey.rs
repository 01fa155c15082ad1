//! What one cluster holds, as its management API showed it.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{Client, Key, Kind, Objects};
use crate::load::Load;

/// One reading of a cluster. It holds secrets, and so has no `Debug`.
#[derive(Clone, Default)]
pub struct Survey {
    /// The first two numbers of its RabbitMQ version.
    pub version: (u32, u32),
    /// What it calls itself.
    pub cluster_name: String,
    /// Whether that name is set. Otherwise each broker takes its own for the cluster's.
    pub is_named: bool,
    /// How many brokers it has, whatever the fleet lists.
    pub brokers: usize,
    /// Whether its management API has statistics. Without, it does not say who a client is.
    pub has_statistics: bool,
    /// The types of exchange that it has.
    pub exchange_types: BTreeSet<String>,
    /// The plugins that are enabled, if it says.
    pub plugins: Option<BTreeSet<String>>,
    /// The deprecated features that it denies.
    pub denied_features: BTreeSet<String>,
    /// The names of the shovels in its configuration files.
    pub static_shovels: BTreeSet<String>,
    /// Every user, vhost, permission, policy, parameter and limit, and what is in the pair's vhosts.
    pub objects: Objects,
    /// The name of the policy that applies to each queue and exchange, if one does.
    pub policies: BTreeMap<Key, String>,
    /// Set if a list changed while it was being paged through, so that something may be left out.
    pub shifted: bool,
    /// The queues that do not outlast a restart or their consumers, but for exclusive ones.
    pub transient_queues: Vec<Key>,
    /// The settings of those, and of the exclusive ones. They are not copied, but do route messages.
    pub passing_queues: Objects,
    /// The queues that are deleted when they have been idle for a while.
    pub expiring_queues: BTreeSet<Key>,
    /// The durable queues that live on one broker.
    pub unreplicated_queues: Vec<Key>,
    /// Those of them that do not run.
    pub down_queues: Vec<Key>,
    /// The federation links that bring messages to it.
    pub links: Vec<LinkStatus>,
    /// The queues in which messages wait for an exchange link to take them away.
    pub link_queues: BTreeMap<Key, LinkQueue>,
    /// The exchanges that the plugin has made for Tandem's links, one in front of each such queue.
    pub link_exchanges: BTreeSet<Key>,
    /// What it carries.
    pub load: Load,
    /// Its connections, if links or limits depend on them.
    pub clients: Vec<Client>,
    /// Who consumes each queue, if links depend on that.
    pub readers: BTreeMap<Key, Readers>,
    /// The vhosts in which that could not be found out.
    pub uncounted: BTreeSet<String>,
    /// How many messages clients have published to each exchange that has had any, if links
    /// depend on that.
    pub published: BTreeMap<Key, u64>,
}

/// The consumers of one queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Readers {
    /// Those that connect straight to the broker.
    pub direct: u32,
    /// Those of edges.
    pub edges: u32,
    /// Those of which only the number is known. Links are among them.
    pub unknown: u32,
}

/// A federation link, as the broker describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkStatus {
    /// The queue or exchange that it feeds.
    pub object: Key,
    /// The broker that it runs on, and its id there.
    pub node: String,
    /// See `node`.
    pub id: String,
    /// The upstream's name.
    pub upstream: String,
    /// Whether it has started, and so has made its bindings on the upstream.
    pub is_running: bool,
    /// What is wrong with it, unless it is running or starting.
    pub error: Option<String>,
}

/// A queue of exchange federation, or the one that takes what overflows those.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LinkQueue {
    /// Its messages, ready or unacknowledged, if the broker can count them.
    pub messages: Option<u64>,
    /// The size of its messages, if there are statistics.
    pub bytes: Option<u64>,
    /// The messages put in it, less those taken out and those in it, if there are statistics.
    pub unaccounted: Option<u64>,
}

impl Survey {
    /// Its objects of one kind.
    pub fn all(&self, kind: Kind) -> impl Iterator<Item = (&Key, &Value)> {
        let from = self.objects.range(Key::new(kind, "", "")..);
        from.take_while(move |(key, _)| key.kind == kind)
    }

    /// Those in `vhost`.
    pub(super) fn all_in<'a>(
        &'a self,
        kind: Kind,
        vhost: &str,
    ) -> impl Iterator<Item = (&'a Key, &'a Value)> + use<'a> {
        let first = Key::new(kind, vhost, "");
        let from = self.objects.range(first.clone()..);
        from.take_while(move |(key, _)| key.kind == kind && key.vhost == first.vhost)
    }

    /// The policies in `vhost` that are not Tandem's.
    pub(super) fn user_policies<'a>(
        &'a self,
        vhost: &str,
    ) -> impl Iterator<Item = (&'a Key, &'a Value)> + use<'a> {
        self.all_in(Kind::Policy, vhost).filter(|(key, _)| !key.is_reserved())
    }

    /// Its queues in `vhost`, durable or not.
    pub(super) fn every_queue<'a>(&'a self, vhost: &'a str) -> impl Iterator<Item = &'a Key> {
        let passing = self.passing_queues.keys().filter(move |key| key.vhost == vhost);
        self.all_in(Kind::Queue, vhost).map(|(key, _)| key).chain(passing)
    }

    /// Whether it is RabbitMQ 3 with several brokers, which forgets a queue while its only broker is out.
    pub(super) fn is_version_3_cluster(&self) -> bool {
        self.version < (4, 0) && self.brokers > 1
    }

    /// Whether it counts what is published, which `rates_mode = none` ends too.
    pub(super) fn has_rates(&self) -> bool {
        self.has_statistics && self.load.messages_per_second.is_some()
    }

    pub(super) fn has_type_of(&self, exchange: &Value) -> bool {
        exchange["type"].as_str().is_none_or(|kind| self.exchange_types.contains(kind))
    }

    /// The policy that applies to a queue or an exchange. One of Tandem's has all the settings of
    /// the user's that it stands in for.
    pub(super) fn policy_of(&self, key: &Key) -> Option<(&Key, &Value)> {
        self.objects.get_key_value(&Key::new(Kind::Policy, &key.vhost, self.policies.get(key)?))
    }
}
