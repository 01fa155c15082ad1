//! What each phase of a move needs of the brokers, and when it is over.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::{Fence, Move, Phase, Weights};
use crate::apps::{KEY_PREFIX, Topic};
use crate::fleet::RouteSpec;
use crate::names::{ClusterName, PairName, RouteName};
use crate::state::{Cluster, State};
use crate::time::Tick;
use crate::topology::{
    Client, Dialect, Key, Kind, OWN_PREFIX, Objects, Step, Survey, granted_rights, is_own_queue,
};
use crate::words::some;

/// A broker counts a classic queue when asked, and a quorum queue every five seconds. Two counts
/// also catch a message that a link was carrying from one cluster to the other between them.
const EMPTY_FOR: Duration = Duration::from_secs(11);
/// A publish shows in the statistics within two of their intervals, which the API does not tell.
/// So they must be seen to change this often.
const REFRESHES: u8 = 3;

/// A queue's counts.
#[derive(Clone, Debug, Default)]
pub struct QueueUse {
    /// Its name.
    pub name: String,
    /// What is ready or unacknowledged, if it has been counted.
    pub messages: Option<u64>,
    /// What has ever been put in it, as far as there are statistics.
    pub published: u64,
}

/// A queue's consumer.
#[derive(Clone, Debug, Default)]
pub struct Consumer {
    /// The queue.
    pub queue: String,
    /// Its connection.
    pub client: Client,
}

/// What goes on in one vhost of a cluster.
#[derive(Clone, Debug, Default)]
pub struct Usage {
    /// The queues.
    pub queues: Vec<QueueUse>,
    /// Their consumers.
    pub consumers: Vec<Consumer>,
    /// The connections.
    pub clients: Vec<Client>,
    /// Whether the broker keeps statistics. Without, it lists no consumers and no publishes.
    pub has_statistics: bool,
    /// A figure that changes each time that those are refreshed.
    pub refresh: Option<u64>,
}

/// What the leader remembers of the old queues between rounds.
#[derive(Clone, Debug, Default)]
pub struct Quiet {
    /// Since when they have been quiet, and what had been put in them by then.
    since: Option<(Tick, u64)>,
    /// Whether more has been put in them behind the fence.
    is_fed: bool,
    /// For each cluster, its last [`Usage::refresh`], and how often that has changed in the quiet.
    refreshes: Vec<(Option<u64>, u8)>,
}

/// All that a round of one move needs of the state.
#[derive(Clone, Debug)]
pub struct Errand {
    /// The route.
    pub route: RouteSpec,
    /// Its move.
    pub moving: Move,
    /// The cluster to copy from, if anything is to be copied.
    pub source: Option<Cluster>,
    /// The clusters that the route goes to, or stays on.
    pub targets: Vec<Cluster>,
    /// Those that it leaves.
    pub old: Vec<Cluster>,
    /// The clusters whose users and permissions the phase waits for.
    pub unsettled: Vec<ClusterName>,
    topic: Option<Arc<Topic>>,
    /// The targets on which its names may be somebody else's.
    strange: BTreeSet<ClusterName>,
    /// For a whole vhost, the exchanges and queues in it that are topics', and do not move with it.
    excluded: BTreeSet<Key>,
    /// For a whole vhost, those of the other topics, which it must not meet on its new pair.
    foreign: BTreeSet<Key>,
    fence: Option<Fence>,
    /// For a topic that is about to be fenced, the topic keys of its producers.
    producers: Vec<String>,
}

impl State {
    /// `None` if the route is not moving.
    pub fn errand(&self, name: &RouteName) -> Option<Errand> {
        let (route, moving) = self.routes.get(name).zip(self.moves.get(name))?;
        let clusters =
            |pairs: Vec<&PairName>| -> Vec<Cluster> { self.clusters_of(pairs).cloned().collect() };
        let (goal, leaving): (Vec<&PairName>, Vec<&PairName>) =
            (moving.goal.keys().collect(), moving.leaving().collect());
        let arriving = || goal.iter().copied().filter(|pair| !moving.before.contains_key(*pair));
        let known_on = route.topic.as_ref().map(|topic| &topic.known_on);
        let strange = arriving().filter(|pair| known_on.is_some_and(|known| !known.contains(pair)));
        let copies = !moving.is_way_back && arriving().next().is_some();
        let sources = clusters(moving.before.keys().filter(|_| copies).collect()).into_iter();
        let topics = self.routes.values().take(if route.topic.is_none() { usize::MAX } else { 0 });
        let topics = topics.filter(|other| other.spec.vhost == route.spec.vhost);
        let members_on = |pairs: &Weights| -> BTreeSet<Key> {
            let all = topics.clone().filter_map(|other| Some((other.topic.as_ref()?, &other.spec)));
            let there =
                all.filter(|(topic, _)| topic.known_on.iter().any(|pair| pairs.contains_key(pair)));
            there.flat_map(|(topic, spec)| topic.members(spec)).collect()
        };
        let applications = self.apps.applications.values().filter(|application| {
            matches!(moving.phase, Phase::Shifting | Phase::Fencing)
                && application.grants.get(name).is_some_and(|it| it.produces)
        });
        let keys = applications
            .flat_map(|application| application.grants.values())
            .filter_map(|it| it.key);
        let awaited = if moving.phase == Phase::Fencing { &leaving } else { &goal };
        Some(Errand {
            route: route.spec.clone(),
            moving: moving.clone(),
            source: sources.min_by_key(|cluster| cluster.headline().health),
            unsettled: self
                .unsettled(awaited.iter().copied().filter(|_| route.topic.is_some()), moving.since),
            topic: route.topic.clone(),
            strange: clusters(strange.collect())
                .into_iter()
                .map(|cluster| cluster.spec.name)
                .collect(),
            excluded: members_on(&moving.before),
            foreign: members_on(&moving.goal),
            fence: Fence::of(route),
            producers: keys.map(|id| id.to_string()).collect(),
            targets: clusters(goal.clone()),
            old: clusters(leaving.clone()),
        })
    }
}

fn is_tandems(client: &Client) -> bool {
    client.user.starts_with(OWN_PREFIX) || client.is_link() || client.is_node()
}

impl Errand {
    fn members(&self) -> Option<BTreeSet<Key>> {
        Some(self.topic.as_ref()?.members(&self.route).collect())
    }

    /// What the route needs on `target`.
    fn cargo(&self, source: Option<&Survey>, target: &Survey) -> Objects {
        let dialect = Dialect::of([target]);
        let mut cargo = match (source.zip(self.source.as_ref()), self.members()) {
            (None, _) => Objects::new(),
            (Some((source, _)), Some(members)) => source.topic_cargo(&members, dialect),
            (Some((source, cluster)), None) => source.vhost_cargo(
                &self.route.vhost,
                &cluster.spec.username,
                &self.excluded,
                dialect,
            ),
        };
        cargo.extend(self.topic.iter().flat_map(|topic| topic.declared(&self.route)));
        cargo
    }

    /// What an adopted topic has lost on the cluster that it is copied from, if anything. Without
    /// that, the new pair would confirm messages and drop them.
    pub fn lack(&self, source: Option<&Survey>, target: &Survey) -> Option<String> {
        let (cargo, members) = (self.cargo(Some(source?), target), self.members()?);
        let lacking: Vec<&Key> = members.iter().filter(|key| !cargo.contains_key(key)).collect();
        let name = &self.source.as_ref()?.spec.name;
        (!lacking.is_empty()).then(|| format!("{name} has no {}", some(&lacking)))
    }

    /// Why the move must be given up, if it must.
    pub fn check(
        &self,
        source: Option<&Survey>,
        target: &Cluster,
        held: &Survey,
    ) -> Result<(), String> {
        let name = &target.spec.name;
        let members = self.members();
        // A topic that is cut from a vhost ties it in the same way.
        let leaks = source.map(|source| source.leaks(members.as_ref().unwrap_or(&self.excluded)));
        if let Some(leaks) = leaks.filter(|leaks| !leaks.is_empty()) {
            return Err(format!("it has {}", some(&leaks)));
        }
        if let Some(lack) = self.lack(source, held) {
            return Err(lack);
        }
        let (cargo, own) = (
            self.cargo(source, held),
            members.filter(|_| self.strange.contains(name)).unwrap_or_default(),
        );
        let twins = held.twins(&own, &own);
        let taken = own.iter().filter(|key| held.has(key)).chain(&twins);
        let taken = taken.chain(self.foreign.iter().filter(|key| cargo.contains_key(key)));
        let differing = cargo.iter().filter(|(key, settings)| {
            let is_fixed = matches!(key.kind, Kind::Exchange | Kind::Queue);
            is_fixed && held.objects.get(key).is_some_and(|held| held != *settings)
        });
        let clashes: Vec<&Key> = taken.chain(differing.map(|(key, _)| key)).collect();
        if clashes.is_empty() {
            Ok(())
        } else {
            Err(format!("{name} has another {}", some(&clashes)))
        }
    }

    /// What is left to make on `target`, in order. It also lifts the fence of an earlier move.
    pub fn prepare(&self, source: Option<&Survey>, target: &Cluster, held: &Survey) -> Vec<Step> {
        let (vhost, mut wanted) = (&self.route.vhost, self.cargo(source, held));
        wanted.insert(Key::new(Kind::Vhost, vhost, ""), json!({}));
        wanted.insert(Key::new(Kind::Permission, vhost, &target.spec.username), granted_rights());
        wanted.retain(|key, _| !held.objects.contains_key(key));
        wanted.extend(Fence::lift(self.fence.as_slice(), &held.objects));
        let step =
            |(key, settings)| Step::new(&target.spec.name, &key, Some(settings), &held.objects);
        wanted.into_iter().map(step).collect()
    }

    /// Whether it fences more users than those of keys.
    pub fn has_fence(&self) -> bool {
        self.fence.is_some()
    }

    /// What is left to take the right to publish away from those, on a cluster with the logins `held`.
    pub fn fence(&self, cluster: &Cluster, held: &Objects) -> Vec<Step> {
        let fenced = self.fence.iter().flat_map(|fence| fence.raise(held, &cluster.spec.username));
        fenced
            .map(|(key, rights)| Step::new(&cluster.spec.name, &key, Some(rights), held))
            .collect()
    }

    fn produces(&self, client: &Client) -> bool {
        self.producers.iter().any(|key| client.user.starts_with(key))
    }

    /// Whether the fence needs `client` closed: a channel keeps the rights that it has once used.
    pub fn must_close(&self, client: &Client) -> bool {
        let is_concerned = match self.topic {
            Some(_) => self.produces(client),
            None => !is_tandems(client) && (!client.is_edge() || client.only_publishes()),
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

    /// What the move waits for, until the statistics say who the clients are that were connected at
    /// its first look. `unlisted` remembers those, so that later ones cannot hold it up for ever.
    pub fn unlisted(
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

    /// What the move waits for, if clients that would not follow it use the old queues.
    pub fn stragglers(&self, old: &[Usage]) -> Option<String> {
        let blind =
            old.iter().filter(|usage| !usage.has_statistics).flat_map(|usage| &usage.clients);
        let unknown: BTreeSet<&String> = blind
            .filter(|client| !client.is_link() && !self.moving.forced)
            .map(|it| &it.user)
            .collect();
        if !unknown.is_empty() {
            return Some(format!(
                "--force, since without statistics it is unknown whether the clients of {} would follow",
                some(&Vec::from_iter(unknown))
            ));
        }
        let follows = |client: &Client| {
            let has_key = client.user.starts_with(KEY_PREFIX);
            let is_edge = client.is_edge() && (has_key || self.topic.is_none());
            is_edge || is_tandems(client) && !has_key
        };
        let consumers = old.iter().flat_map(|usage| &usage.consumers);
        let consumers = consumers.filter(|one| self.owns(&one.queue)).map(|one| &one.client);
        let others = old.iter().flat_map(|usage| &usage.clients);
        let others = others.filter(|client| {
            if self.topic.is_some() { self.produces(client) } else { !is_tandems(client) }
        });
        let named: BTreeSet<String> = consumers
            .chain(others)
            .filter(|client| client.name.is_some() && !follows(client))
            .map(Client::to_string)
            .collect();
        let named: Vec<String> = named.into_iter().filter(|_| !self.moving.forced).collect();
        (!named.is_empty())
            .then(|| format!("clients that would not follow, unless forced: {}", some(&named)))
    }

    fn own_queues<'a>(&self, usage: &'a Usage) -> impl Iterator<Item = &'a QueueUse> {
        usage.queues.iter().filter(|queue| self.owns(&queue.name))
    }

    /// What the move waits for, until nothing has been put in the old queues for a while.
    fn feed(&self, old: &[Usage], quiet: &mut Quiet, now: Tick) -> Option<String> {
        let queues = old.iter().flat_map(|usage| self.own_queues(usage));
        let published = queues.fold(0, |sum, queue| queue.published.wrapping_add(sum));
        quiet.is_fed |= quiet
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
        let suspects = suspects(old);
        (now < since + EMPTY_FOR || !is_fresh).then(|| match quiet.is_fed && !suspects.is_empty() {
            true => format!(
                "publishes to the old queues to end; they may come from {}",
                some(&suspects)
            ),
            false => "the old queues to stay quiet".to_owned(),
        })
    }

    /// What an adopted topic waits for before its fence. A broker does not say who publishes to an
    /// exchange, so a producer that has no key shows only by its messages.
    pub fn old_producers(&self, old: &[Usage], quiet: &mut Quiet, now: Tick) -> Option<String> {
        let may_have =
            self.topic.as_ref().is_some_and(|topic| topic.adopted) && !suspects(old).is_empty();
        self.feed(old, quiet, now).filter(|_| may_have && !self.moving.forced)
    }

    /// What the move waits for, unless the old clusters hold nothing and get nothing more.
    pub fn backlog(&self, old: &[Usage], quiet: &mut Quiet, now: Tick) -> Option<String> {
        let mut left = Vec::new();
        for (cluster, usage) in self.old.iter().zip(old) {
            for queue in self.own_queues(usage).filter(|queue| queue.messages != Some(0)) {
                let count = queue.messages.map_or("uncounted messages".into(), |n| n.to_string());
                left.push(format!("{count} in {:?} on {}", queue.name, cluster.spec.name));
            }
        }
        if left.is_empty() {
            return self.feed(old, quiet, now);
        }
        quiet.since = None;
        Some(format!("consumers to take {}", some(&left)))
    }
}

fn suspects(old: &[Usage]) -> Vec<String> {
    let clients = old.iter().flat_map(|usage| &usage.clients).filter(|client| !is_tandems(client));
    clients.map(Client::to_string).collect::<BTreeSet<String>>().into_iter().collect()
}
