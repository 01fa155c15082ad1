//! What one cluster holds, as its management API showed it.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::client::ClientConnection;
use crate::health::Load;
use crate::objects::{Key, Kind, LINK, Objects};

/// One reading of a cluster's objects, links and clients. It holds secrets, and so has no `Debug`.
#[derive(Clone, Default)]
pub struct Survey {
    /// The major and minor number of the cluster's RabbitMQ version.
    pub version: (u32, u32),
    /// The cluster's name in RabbitMQ.
    pub cluster_name: String,
    /// Whether the cluster name was set. If not, each broker reports its own name as the cluster's.
    pub is_named: bool,
    /// How many brokers the cluster really has, which may differ from the fleet file.
    pub brokers: usize,
    /// Whether the management API has statistics. Without them, it does not say who a client is.
    pub has_statistics: bool,
    /// The exchange types that the cluster supports.
    pub exchange_types: BTreeSet<String>,
    /// The enabled plugins, if the cluster reports them.
    pub plugins: Option<BTreeSet<String>>,
    /// The deprecated features that the cluster denies.
    pub denied_features: BTreeSet<String>,
    /// The names of the shovels in the brokers' configuration files.
    pub static_shovels: BTreeSet<String>,
    /// Every user, vhost, permission, policy, parameter and limit, and the exchanges, queues and
    /// bindings of the pair's vhosts.
    pub objects: Objects,
    /// The name of the policy that applies to each queue and exchange, if one does.
    pub policies: BTreeMap<Key, String>,
    /// The type of a queue that is declared without one, in a vhost that has no default of its own.
    pub default_queue_type: String,
    /// The queues that are known to have been declared as classic, rather than without a type.
    pub classic_by_choice: BTreeSet<Key>,
    /// Whether a vhost was listed without its default exchange, as while it starts. Other objects may then be missing
    /// from the survey too.
    pub may_be_incomplete: bool,
    /// The queues that do not outlast a restart or their consumers. Exclusive queues are left out.
    pub transient_queues: Vec<Key>,
    /// The settings of the transient and exclusive queues. These queues are not copied, but can
    /// dead-letter messages.
    pub transient_queue_settings: Objects,
    /// The queues that are deleted when they have been idle for a while.
    pub expiring_queues: BTreeSet<Key>,
    /// The operator policies with a length limit whose pattern matches each queue. They are read only for the move of a
    /// backlog.
    pub operator_limits: BTreeMap<Key, Vec<Key>>,
    /// The durable queues that live on one broker.
    pub unreplicated_queues: Vec<Key>,
    /// The unreplicated queues that are not running.
    pub down_queues: Vec<Key>,
    /// The federation links that bring messages to this cluster.
    pub links: Vec<LinkStatus>,
    /// The queues in which messages wait for an exchange link to take them away.
    pub link_queues: BTreeMap<Key, LinkQueue>,
    /// The exchanges that the plugin has made for Tandem's links, one in front of each such queue.
    pub link_exchanges: BTreeSet<Key>,
    /// The cluster's measured load.
    pub load: Load,
    /// The client connections. They are read only if links or limits depend on them.
    pub clients: Vec<ClientConnection>,
    /// The consumers of each queue. They are read only if links depend on them.
    pub consumers: BTreeMap<Key, ConsumerCounts>,
    /// The vhosts whose consumers could not be counted.
    pub uncounted: BTreeSet<String>,
    /// How many messages clients have published to each exchange that has had any. This is read only if
    /// links depend on it.
    pub published: BTreeMap<Key, u64>,
    /// How many messages each queue holds, where that is known. It is read only for the vhosts that
    /// [`PassInput::vhosts_to_count`](super::PassInput::vhosts_to_count) names.
    pub counts: BTreeMap<Key, Option<u64>>,
}

/// How many consumers one queue has, by kind of client.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ConsumerCounts {
    /// Consumers of direct clients.
    pub direct: u32,
    /// Consumers of edges.
    pub edges: u32,
    /// Consumers that could be counted but not identified. They include links.
    pub unknown: u32,
}

/// A federation link, as the broker describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkStatus {
    /// The queue or exchange that it feeds.
    pub object: Key,
    /// The RabbitMQ node that runs the link.
    pub node: String,
    /// The link's id on that node.
    pub id: String,
    /// The upstream's name.
    pub upstream: String,
    /// Whether it has started, and so has made its bindings on the upstream.
    pub is_running: bool,
    /// The link's error. `None` if it is running or starting.
    pub error: Option<String>,
}

/// The counters of an exchange link's queue, or of the overflow queue.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LinkQueue {
    /// Its messages, ready or unacknowledged, if the broker can count them.
    pub messages: Option<u64>,
    /// The size of its messages, if there are statistics.
    pub bytes: Option<u64>,
    /// The messages that entered the queue, less those that were taken out and those still in it: an
    /// estimate of what it dropped. `None` without statistics.
    pub unaccounted: Option<u64>,
}

impl Survey {
    /// Whether the broker keeps `user` itself. One from LDAP or OAuth gets its permissions there, and the broker refuses
    /// to store any for it.
    pub(crate) fn keeps_user(&self, user: &str) -> bool {
        self.objects.contains_key(&Key::new(Kind::User, "", user))
    }

    /// Returns the objects of one kind.
    pub fn all(&self, kind: Kind) -> impl Iterator<Item = (&Key, &Value)> {
        let from = self.objects.range(Key::new(kind, "", "")..);
        from.take_while(move |(key, _)| key.kind == kind)
    }

    /// Returns the objects of one kind in `vhost`.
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

    /// Returns the queues in `vhost`, durable or not.
    pub(super) fn every_queue<'a>(&'a self, vhost: &'a str) -> impl Iterator<Item = &'a Key> {
        let transient = self.transient_queue_settings.keys().filter(move |key| key.vhost == vhost);
        self.all_in(Kind::Queue, vhost).map(|(key, _)| key).chain(transient)
    }

    /// Whether a queue that is declared in `vhost` without a type is a quorum queue.
    pub(super) fn defaults_to_quorum(&self, vhost: &str) -> bool {
        let own = self.objects.get(&Key::new(Kind::Vhost, vhost, ""));
        let own = own.and_then(|settings| settings["default_queue_type"].as_str());
        own.unwrap_or(&self.default_queue_type) == "quorum"
    }

    /// Whether this is RabbitMQ 3 with several brokers. Such a cluster forgets an unreplicated queue
    /// while the queue's broker is out.
    pub(super) fn is_version_3_cluster(&self) -> bool {
        self.version < (4, 0) && self.brokers > 1
    }

    /// Whether the cluster counts publishes. It does not without statistics, or with `rates_mode =
    /// none`.
    pub(super) fn has_rates(&self) -> bool {
        self.has_statistics && self.load.messages_per_second.is_some()
    }

    /// Whether the cluster supports the type of the exchange with these settings.
    pub(super) fn has_type_of(&self, exchange: &Value) -> bool {
        exchange["type"].as_str().is_none_or(|kind| self.exchange_types.contains(kind))
    }

    /// Returns the policy that applies to a queue or an exchange. If that is a link policy of Tandem's,
    /// it has all the settings of the user's policy that it displaces.
    pub(super) fn policy_of(&self, key: &Key) -> Option<(&Key, &Value)> {
        self.objects.get_key_value(&Key::new(Kind::Policy, &key.vhost, self.policies.get(key)?))
    }

    /// Returns the queues and exchanges of `vhost` that have no link, though their policy names
    /// Tandem's upstream.
    pub(super) fn missing_links(&self, vhost: &str) -> impl Iterator<Item = &Key> + use<'_> {
        let links = self.links.iter().map(|link| &link.object);
        let linked: BTreeSet<&Key> = links.filter(|key| key.vhost == vhost).collect();
        let all = self.all_in(Kind::Exchange, vhost).chain(self.all_in(Kind::Queue, vhost));
        let lacking = all.filter(move |(key, settings)| {
            let policy = self.policy_of(key).map(|(_, policy)| &policy["definition"]);
            policy.is_some_and(|definition| definition["federation-upstream"] == LINK)
                && settings["internal"] != true
                && !key.name.is_empty()
                && !linked.contains(key)
        });
        lacking.map(|(key, _)| key)
    }
}
