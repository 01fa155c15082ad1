//! What each phase of a move needs of the brokers, and when it is over.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::{Move, Phase};
use crate::apps::{KEY_PREFIX, Topic};
use crate::fleet::RouteSpec;
use crate::names::{ClusterName, PairName, RouteName};
use crate::state::{Cluster, State};
use crate::time::Tick;
use crate::topology::{Client, Key, Kind, OWN_PREFIX, Objects, Step, Survey};
use crate::words::some;

/// Makes a permission's pattern match nothing. The pattern stays in it, so the fence can be lifted.
const FENCE: &str = "(?!)(?#fenced by tandem)(?:";

/// A broker counts a queue every five seconds. Two counts also catch a message that a link was
/// carrying from one cluster to the other between them.
const EMPTY_FOR: Duration = Duration::from_secs(11);

/// A queue's counts.
#[derive(Clone, Debug, Default)]
pub struct QueueUse {
    /// Its name.
    pub name: String,
    /// What is ready or unacknowledged, if it has been counted.
    pub messages: Option<u64>,
    /// What has ever been put in it.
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
}

/// What the leader remembers of the old queues between rounds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quiet {
    /// Since when they have been empty, and what had been put in them by then.
    since: Option<(Tick, u64)>,
    /// Whether more has been put in them behind the fence.
    is_fed: bool,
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
        let topics = topics.filter_map(|other| Some(other.topic.as_ref()?.members(&other.spec)));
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
            excluded: topics.flatten().collect(),
            producers: keys.map(|id| id.to_string()).collect(),
            targets: clusters(goal.clone()),
            old: clusters(leaving.clone()),
        })
    }
}

fn is_tandems(client: &Client) -> bool {
    client.user.starts_with(OWN_PREFIX)
        || ["Federation link", "tandem node"].iter().any(|start| client.name.starts_with(start))
}

impl Errand {
    fn members(&self) -> Option<BTreeSet<Key>> {
        Some(self.topic.as_ref()?.members(&self.route).collect())
    }

    /// What the route needs on `target`.
    fn cargo(&self, source: Option<&Survey>, target: &Survey) -> Objects {
        let mirrors = target.major_version < 4;
        let mut cargo = match (source.zip(self.source.as_ref()), self.members()) {
            (None, _) => Objects::new(),
            (Some((source, _)), Some(members)) => source.topic_cargo(&members, mirrors),
            (Some((source, cluster)), None) => source.vhost_cargo(
                &self.route.vhost,
                &cluster.spec.username,
                &self.excluded,
                mirrors,
            ),
        };
        cargo.extend(self.topic.iter().flat_map(|topic| topic.declared(&self.route)));
        cargo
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
        let taken =
            members.iter().flatten().filter(|key| self.strange.contains(name) && held.has(key));
        let cargo = self.cargo(source, held);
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
        let all = json!({ "configure": ".*", "write": ".*", "read": ".*" });
        wanted.insert(Key::new(Kind::Vhost, vhost, ""), json!({}));
        wanted.insert(Key::new(Kind::Permission, vhost, &target.spec.username), all);
        wanted.retain(|key, _| !held.objects.contains_key(key));
        for (key, rights) in self.fenceable(target, held) {
            let write = rights["write"].as_str().unwrap_or_default();
            if let Some(before) = write.strip_prefix(FENCE).and_then(|rest| rest.strip_suffix(')'))
            {
                wanted.entry(key.clone()).or_insert_with(|| rights.clone())["write"] =
                    before.into();
            }
        }
        let step =
            |(key, settings)| Step::new(&target.spec.name, &key, Some(settings), &held.objects);
        wanted.into_iter().map(step).collect()
    }

    /// A topic is fenced through its keys' permissions, and a whole vhost through its own users'.
    fn fenceable<'a>(
        &'a self,
        cluster: &'a Cluster,
        held: &'a Survey,
    ) -> impl Iterator<Item = (&'a Key, &'a serde_json::Value)> {
        held.all(Kind::Permission).filter(move |(key, _)| {
            let is_own = key.is_reserved() || key.name == cluster.spec.username;
            self.topic.is_none() && key.vhost == self.route.vhost && !is_own
        })
    }

    /// What is left to take the right to publish away on `cluster`.
    pub fn fence(&self, cluster: &Cluster, held: &Survey) -> Vec<Step> {
        let steps = self.fenceable(cluster, held).filter_map(|(key, rights)| {
            let write = rights["write"].as_str().filter(|write| !write.starts_with(FENCE))?;
            let mut fenced = rights.clone();
            fenced["write"] = format!("{FENCE}{write})").into();
            Some(Step::new(&cluster.spec.name, key, Some(fenced), &held.objects))
        });
        steps.collect()
    }

    fn produces(&self, client: &Client) -> bool {
        self.producers.iter().any(|key| client.user.starts_with(key))
    }

    /// Whether the fence needs `client` closed: a channel keeps the rights that it has once used.
    pub fn must_close(&self, client: &Client) -> bool {
        let is_edge = client.is_edge();
        let is_concerned = match self.topic {
            Some(_) => self.produces(client),
            None => !is_tandems(client) && (!is_edge || client.name.ends_with(", publishing")),
        };
        let only_consumes = is_edge && client.name.ends_with(", consuming");
        client.vhost == self.route.vhost && is_concerned && !only_consumes
    }

    fn owns(&self, queue: &str) -> bool {
        let key = Key::new(Kind::Queue, &self.route.vhost, queue);
        match &self.topic {
            Some(topic) => topic.queues.contains(&key.name),
            None if queue.starts_with(OWN_PREFIX) => queue.starts_with("tandem.gen-"),
            None => !queue.starts_with("federation: tandem.") && !self.excluded.contains(&key),
        }
    }

    /// What the move waits for, if clients that would not follow it use the old queues.
    pub fn stragglers(&self, old: &[Usage]) -> Option<String> {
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
            .filter(|client| !follows(client))
            .map(Client::to_string)
            .collect();
        let named: Vec<String> = named.into_iter().filter(|_| !self.moving.forced).collect();
        (!named.is_empty())
            .then(|| format!("clients that would not follow, unless forced: {}", some(&named)))
    }

    /// What the move waits for, unless the old clusters hold nothing and get nothing more.
    pub fn backlog(&self, old: &[Usage], quiet: &mut Quiet, now: Tick) -> Option<String> {
        let (mut left, mut published) = (Vec::new(), 0_u64);
        for (cluster, usage) in self.old.iter().zip(old) {
            for queue in usage.queues.iter().filter(|queue| self.owns(&queue.name)) {
                published = published.wrapping_add(queue.published);
                let count = queue.messages.map_or("uncounted messages".into(), |n| n.to_string());
                let place = format!("{count} in {:?} on {}", queue.name, cluster.spec.name);
                left.extend((queue.messages != Some(0)).then_some(place));
            }
        }
        if !left.is_empty() {
            quiet.since = None;
            return Some(format!("consumers to take {}", some(&left)));
        }
        quiet.is_fed |= quiet
            .since
            .take_if(|(_, before)| *before != published && !self.moving.forced)
            .is_some();
        let (since, _) = *quiet.since.get_or_insert((now, published));
        let clients = old.iter().flat_map(|usage| &usage.clients);
        let suspects: BTreeSet<String> =
            clients.filter(|client| !is_tandems(client)).map(Client::to_string).collect();
        let suspects: Vec<String> = suspects.into_iter().collect();
        (now < since + EMPTY_FOR).then(|| match quiet.is_fed && !suspects.is_empty() {
            true => format!(
                "publishes to the old queues to end; they may come from {}",
                some(&suspects)
            ),
            false => "the old queues to stay empty".to_owned(),
        })
    }
}
