//! Copies what one round of a move needs out of the state, so that no lock is held while brokers are read.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::base::{ClusterName, PairName, RouteName};
use crate::fleet::{Cluster, Move, MovePhase, Topic, Weights};
use crate::objects::Key;
use crate::spec::RouteSpec;
use crate::state::State;
use crate::topology::Fence;

/// One move, with everything from the state that its current phase depends on.
///
/// The leader takes a new snapshot for each round, and calls [`MoveSnapshot::next_action`] on it.
#[derive(Clone, Debug)]
pub struct MoveSnapshot {
    /// The route that is moving.
    pub route: RouteSpec,
    /// The move, with its current phase.
    pub moving: Move,
    /// The cluster to copy the route's exchanges and queues from, if anything is to be copied.
    pub(super) source: Option<Cluster>,
    /// The clusters that the route goes to or stays on. A cluster that is down is left out if the other
    /// cluster of its pair is up: it gets everything from that one when it returns.
    pub(super) targets: Vec<Cluster>,
    /// The clusters that the route leaves.
    pub(super) old: Vec<Cluster>,
    /// The clusters whose users and permissions must be brought up to date before the phase can end.
    pub(super) unsynced: Vec<ClusterName>,
    /// `None` if the route is a whole vhost.
    pub(super) topic: Option<Arc<Topic>>,
    /// The targets that have never held the topic. An object with one of its names there is somebody else's.
    pub(super) unclaimed: BTreeSet<ClusterName>,
    /// For a whole vhost: the exchanges and queues in it that belong to topics, and so do not move with it.
    pub(super) excluded: BTreeSet<Key>,
    /// For a whole vhost: the exchanges and queues of topics on the new pair, which it must not clash with.
    pub(super) foreign: BTreeSet<Key>,
    pub(super) fence: Option<Fence>,
    /// For a topic that is about to be fenced: the topic keys of the applications that publish to it.
    pub(super) producers: Vec<String>,
}

impl MoveSnapshot {
    /// Returns a snapshot of the route's move, or `None` if the route is not moving.
    pub fn new(state: &State, name: &RouteName) -> Option<Self> {
        let (fleet, apps) = (state.fleet(), state.apps());
        let (route, moving) = fleet.routes().get(name).zip(fleet.moves().get(name))?;
        let clusters =
            |pairs: Vec<&PairName>| -> Vec<Cluster> { fleet.clusters_of(pairs).cloned().collect() };
        let (goal, leaving): (Vec<&PairName>, Vec<&PairName>) =
            (moving.goal.keys().collect(), moving.leaving().collect());
        let arriving = || goal.iter().copied().filter(|pair| !moving.before.contains_key(*pair));
        let known_on = route.topic.as_ref().map(|topic| &topic.known_on);
        let unclaimed =
            arriving().filter(|pair| known_on.is_some_and(|known| !known.contains(pair)));
        let copies = !moving.is_rollback && arriving().next().is_some();
        let sources = clusters(moving.before.keys().filter(|_| copies).collect()).into_iter();
        let topics =
            fleet.routes().values().take(if route.topic.is_none() { usize::MAX } else { 0 });
        let topics = topics.filter(|other| other.spec.vhost == route.spec.vhost);
        let members_on = |pairs: &Weights| -> BTreeSet<Key> {
            let all = topics.clone().filter_map(|other| Some((other.topic.as_ref()?, &other.spec)));
            let there =
                all.filter(|(topic, _)| topic.known_on.iter().any(|pair| pairs.contains_key(pair)));
            there.flat_map(|(topic, spec)| topic.object_keys(spec)).collect()
        };
        let applications = apps.applications().values().filter(|application| {
            matches!(moving.phase, MovePhase::Shifting | MovePhase::Fencing)
                && application.grants.get(name).is_some_and(|it| it.produces)
        });
        let keys = applications
            .flat_map(|application| application.grants.values())
            .filter_map(|it| it.key);
        let awaited = if moving.phase == MovePhase::Fencing { &leaving } else { &goal };
        let mut unsynced = apps.unsynced_clusters(
            fleet,
            awaited.iter().copied().filter(|_| route.topic.is_some()),
            moving.since,
        );
        // Consumers can attach without a cluster that is down, but a fence must stand on every cluster.
        if moving.phase == MovePhase::Attaching {
            unsynced.retain(|name| fleet.clusters().get(name).is_some_and(|it| !it.is_down()));
        }
        let is_pair_up = |cluster: &Cluster| {
            let pair = fleet.pair_of(&cluster.spec.name).map(|pair| &pair.spec.name);
            fleet.clusters_of(pair).any(|other| !other.is_down())
        };
        let mut targets = clusters(goal.clone());
        targets.retain(|cluster| !cluster.is_down() || !is_pair_up(cluster));
        Some(Self {
            route: route.spec.clone(),
            moving: moving.clone(),
            source: sources.min_by_key(|cluster| cluster.overall_verdict().health),
            unsynced,
            topic: route.topic.clone(),
            unclaimed: clusters(unclaimed.collect())
                .into_iter()
                .map(|cluster| cluster.spec.name)
                .collect(),
            excluded: members_on(&moving.before),
            foreign: members_on(&moving.goal),
            fence: Fence::of(route),
            producers: keys.map(|id| id.to_string()).collect(),
            targets,
            old: clusters(leaving.clone()),
        })
    }
}
