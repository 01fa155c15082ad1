//! Who still uses a route's old clusters, and what a move must therefore wait for.
//!
//! Each `wait_for_…` method returns what the move is waiting for, worded to follow "waiting for", or `None`
//! if the move may go on.

use std::collections::BTreeSet;
use std::time::Duration;

use super::snapshot::MoveSnapshot;
use crate::apps::KEY_PREFIX;
use crate::base::{Tick, short_list};
use crate::objects::{Key, Kind, OWN_PREFIX, is_own_queue};
use crate::topology::ClientConnection;

/// How long the old queues must stay empty. A broker counts a classic queue when asked, but a quorum queue
/// only every five seconds. Waiting for two counts also catches a message that a link was carrying from one
/// cluster to the other.
const EMPTY_FOR: Duration = Duration::from_secs(11);
/// How often a broker's statistics must be seen to refresh before they count as current. A publish shows in
/// them within two of their intervals, and the management API does not say how long an interval is.
const REFRESHES: u8 = 3;

/// The message counts of one queue.
#[derive(Clone, Debug, Default)]
pub struct QueueUse {
    /// The queue's name.
    pub name: String,
    /// The messages that are ready or unacknowledged. `None` if the broker has not counted them yet.
    pub messages: Option<u64>,
    /// The messages ever published to the queue, as far as the broker's statistics show.
    pub published: u64,
}

/// A queue's consumer.
#[derive(Clone, Debug, Default)]
pub struct Consumer {
    /// The queue.
    pub queue: String,
    /// The consumer's connection.
    pub client: ClientConnection,
}

/// The queues, consumers and connections in one vhost of a cluster.
#[derive(Clone, Debug, Default)]
pub struct Usage {
    /// The queues.
    pub queues: Vec<QueueUse>,
    /// Their consumers.
    pub consumers: Vec<Consumer>,
    /// The connections.
    pub clients: Vec<ClientConnection>,
    /// Whether the broker keeps statistics. Without them, it lists no consumers and no publishes.
    pub has_statistics: bool,
    /// A number that changes each time the statistics are refreshed.
    pub refresh: Option<u64>,
}

/// Tracks, from round to round, how long nothing has been published to the old queues.
#[derive(Clone, Debug, Default)]
pub struct QuietPeriod {
    /// When the quiet period began, and the total of [`QueueUse::published`] at that time.
    since: Option<(Tick, u64)>,
    /// Whether a publish has ever interrupted the quiet period.
    saw_publishes: bool,
    /// For each cluster, its last [`Usage::refresh`], and how often that has changed in the quiet period.
    refreshes: Vec<(Option<u64>, u8)>,
}

fn is_tandems_own(client: &ClientConnection) -> bool {
    client.user.starts_with(OWN_PREFIX) || client.is_link() || client.is_node()
}

impl MoveSnapshot {
    fn produces(&self, client: &ClientConnection) -> bool {
        self.producers.iter().any(|key| client.user.starts_with(key))
    }

    /// Whether `client` must be disconnected for the fence to work. An open channel keeps any right that it
    /// has already used.
    pub fn must_close(&self, client: &ClientConnection) -> bool {
        let is_concerned = match self.topic {
            Some(_) => self.produces(client),
            None => !is_tandems_own(client) && (!client.is_edge() || client.only_publishes()),
        };
        client.vhost == self.route.vhost && is_concerned && !client.only_consumes()
    }

    fn owns(&self, queue: &str) -> bool {
        let key = Key::new(Kind::Queue, &self.route.vhost, queue);
        match &self.topic {
            Some(topic) => topic.queues.contains(&key.name),
            None => !is_own_queue(queue) && !self.excluded.contains(&key),
        }
    }

    /// Waits until the brokers' statistics name the clients that were connected at the first call.
    /// `unlisted` remembers those clients, so that later ones cannot hold the move up for ever.
    pub fn wait_for_client_names(
        &self,
        old: &[Usage],
        unlisted: &mut Option<BTreeSet<String>>,
    ) -> Option<String> {
        let clients = old.iter().filter(|usage| usage.has_statistics).flat_map(|it| &it.clients);
        let now: BTreeSet<String> =
            clients.filter(|it| it.name.is_none()).map(|it| it.connection.clone()).collect();
        let left = unlisted.get_or_insert_with(|| now.clone());
        left.retain(|connection| now.contains(connection));
        (!left.is_empty() && !self.moving.forced)
            .then(|| "the brokers' statistics to list their newest clients".to_owned())
    }

    /// Waits while the old clusters have clients that would not follow the move, unless it is forced.
    pub fn wait_for_direct_clients(&self, old: &[Usage]) -> Option<String> {
        let unidentified =
            old.iter().filter(|usage| !usage.has_statistics).flat_map(|usage| &usage.clients);
        let unknown: BTreeSet<&String> = unidentified
            .filter(|client| !client.is_link() && !self.moving.forced)
            .map(|it| &it.user)
            .collect();
        if !unknown.is_empty() {
            return Some(format!(
                "--force, because the brokers report no statistics, so it is unknown whether the clients of {} would follow",
                short_list(&Vec::from_iter(unknown))
            ));
        }
        let follows = |client: &ClientConnection| {
            let has_key = client.user.starts_with(KEY_PREFIX);
            let is_edge = client.is_edge() && (has_key || self.topic.is_none());
            is_edge || is_tandems_own(client) && !has_key
        };
        let consumers = old.iter().flat_map(|usage| &usage.consumers);
        let consumers = consumers.filter(|one| self.owns(&one.queue)).map(|one| &one.client);
        let others = old.iter().flat_map(|usage| &usage.clients);
        let others = others.filter(|client| {
            if self.topic.is_some() { self.produces(client) } else { !is_tandems_own(client) }
        });
        let named: BTreeSet<String> = consumers
            .chain(others)
            .filter(|client| client.name.is_some() && !follows(client))
            .map(ClientConnection::to_string)
            .collect();
        let named: Vec<String> = named.into_iter().filter(|_| !self.moving.forced).collect();
        (!named.is_empty()).then(|| {
            format!("these clients to disconnect, because they would not follow the move (--force skips this wait): {}", short_list(&named))
        })
    }

    fn own_queues<'a>(&self, usage: &'a Usage) -> impl Iterator<Item = &'a QueueUse> {
        usage.queues.iter().filter(|queue| self.owns(&queue.name))
    }

    /// Waits until nothing has been published to the old queues for [`EMPTY_FOR`].
    fn wait_for_quiet(&self, old: &[Usage], quiet: &mut QuietPeriod, now: Tick) -> Option<String> {
        let queues = old.iter().flat_map(|usage| self.own_queues(usage));
        let published = queues.fold(0, |sum, queue| queue.published.wrapping_add(sum));
        quiet.saw_publishes |= quiet
            .since
            .take_if(|(_, before)| *before != published && !self.moving.forced)
            .is_some();
        if quiet.since.is_none() || quiet.refreshes.len() != old.len() {
            quiet.refreshes = old.iter().map(|usage| (usage.refresh, 0)).collect();
        }
        let (since, _) = *quiet.since.get_or_insert((now, published));
        let mut is_fresh = true;
        for (usage, (last, changes)) in old.iter().zip(&mut quiet.refreshes) {
            *changes = changes
                .saturating_add((std::mem::replace(last, usage.refresh) != usage.refresh).into());
            is_fresh &= usage.refresh.is_none() || *changes >= REFRESHES || self.moving.forced;
        }
        let possible_publishers = possible_publishers(old);
        (now < since + EMPTY_FOR || !is_fresh).then(|| {
            match quiet.saw_publishes && !possible_publishers.is_empty() {
                true => format!(
                    "publishes to the old queues to end; they may come from {}",
                    short_list(&possible_publishers)
                ),
                false => "the old queues to stay quiet".to_owned(),
            }
        })
    }

    /// Before an adopted topic is fenced, waits for publishes to its old queues to end. A broker does not say
    /// who publishes to an exchange, so a producer without a key shows only by its messages.
    pub fn wait_for_old_producers(
        &self,
        old: &[Usage],
        quiet: &mut QuietPeriod,
        now: Tick,
    ) -> Option<String> {
        let may_have = self.topic.as_ref().is_some_and(|topic| topic.adopted)
            && !possible_publishers(old).is_empty();
        self.wait_for_quiet(old, quiet, now).filter(|_| may_have && !self.moving.forced)
    }

    /// Waits until the old queues are empty and receive nothing more.
    pub fn wait_for_drain(
        &self,
        old: &[Usage],
        quiet: &mut QuietPeriod,
        now: Tick,
    ) -> Option<String> {
        let mut left = Vec::new();
        for (cluster, usage) in self.old.iter().zip(old) {
            for queue in self.own_queues(usage).filter(|queue| queue.messages != Some(0)) {
                let count = queue.messages.map_or("uncounted messages".into(), |n| n.to_string());
                left.push(format!("{count} in {:?} on {}", queue.name, cluster.spec.name));
            }
        }
        if left.is_empty() {
            return self.wait_for_quiet(old, quiet, now);
        }
        quiet.since = None;
        Some(format!("consumers to take {}", short_list(&left)))
    }
}

fn possible_publishers(old: &[Usage]) -> Vec<String> {
    let clients =
        old.iter().flat_map(|usage| &usage.clients).filter(|client| !is_tandems_own(client));
    clients.map(ClientConnection::to_string).collect::<BTreeSet<String>>().into_iter().collect()
}
