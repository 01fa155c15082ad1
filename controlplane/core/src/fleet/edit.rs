//! Changes the stored fleet, either from a fleet file or by a live change to a route.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use super::Fleet;
use super::cluster::{Cluster, SiteRole};
use super::pair::Pair;
use super::readiness::Readiness;
use super::route::Route;
use crate::base::{Refusal, RouteName, SiteName, limits};
use crate::history::{EventKind, Journal, Subject};
use crate::spec::{
    Change, ClusterKind, ClusterSpec, Federation, FleetSpec, ObjectKind, PairSpec, RouteSpec,
    Sealed, Sync, change_if_different, rocketmq_route_problem,
};

impl Fleet {
    /// Returns the stored fleet as a fleet file that would change nothing if applied. It has no
    /// passwords or topics.
    pub fn export(&self) -> FleetSpec {
        let vhost_routes = self.routes.values().filter(|route| route.topic.is_none());
        let declared = self.sites.iter().filter(|(_, role)| **role == SiteRole::Declared);
        FleetSpec {
            sites: declared.map(|(site, _)| site.clone()).collect(),
            clusters: self.clusters.values().map(|cluster| cluster.spec.clone()).collect(),
            pairs: self
                .pairs
                .values()
                .map(|pair| self.without_v1_defaults(pair.spec.clone()))
                .collect(),
            routes: vhost_routes.map(|route| route.spec.clone()).collect(),
            passwords: BTreeMap::new(),
        }
    }

    pub(crate) fn put_cluster(&mut self, spec: ClusterSpec, password: Option<Sealed>) {
        let cluster = self.clusters.entry(spec.name.clone()).or_insert_with(|| Cluster {
            spec: spec.clone(),
            password: Sealed::default(),
            maintenance: None,
            broker_maintenance: BTreeMap::new(),
            verdicts: BTreeMap::new(),
            registry: Default::default(),
            backlog_move: None,
        });
        cluster.broker_maintenance.retain(|name, _| {
            cluster.registry.brokers().contains_key(name)
                || spec.brokers.iter().any(|broker| broker.name == *name)
        });
        cluster.spec = spec;
        if let Some(password) = password {
            cluster.password = password;
        }
    }

    pub(crate) fn declare_site(&mut self, site: SiteName) {
        self.sites.entry(site).or_insert(SiteRole::Declared);
    }

    pub(crate) fn put_pair(&mut self, spec: PairSpec, journal: &mut Journal) {
        let Some(pair) = self.pairs.get_mut(&spec.name) else {
            let readiness = Readiness::all_unchecked(&spec, journal.revision);
            let (exchange_links, protection, copies, detached, aliases) = Default::default();
            self.pairs.insert(
                spec.name.clone(),
                Pair { spec, readiness, exchange_links, protection, copies, detached, aliases },
            );
            return;
        };
        pair.detached = None;
        let old = &pair.spec;
        if (&spec.clusters, spec.sync, spec.federation, &spec.protect)
            != (&old.clusters, old.sync, old.federation, &old.protect)
        {
            pair.readiness = Readiness::all_unchecked(&spec, journal.revision);
        }
        // Clear the links now. There may be no further pass to do it, and edges would then keep
        // publishing to both clusters.
        if (spec.sync, spec.federation) != (Sync::Full, Federation::Exchange)
            || !spec.has_monitored_links()
        {
            pair.set_exchange_links(BTreeMap::new(), journal);
        }
        if spec.clusters != pair.spec.clusters {
            self.sync_records.remove(&spec.name);
            pair.copies.clear();
            journal.redirected.extend((!pair.protection.is_empty()).then(|| spec.name.clone()));
        }
        if spec.sync != Sync::Full || spec.clusters.len() < 2 {
            pair.set_protection(BTreeMap::new(), journal);
        }
        pair.spec = spec;
    }

    /// Stores a route from a fleet file, and clears the note of any live change to it.
    pub(crate) fn put_file_route(&mut self, spec: RouteSpec, journal: &Journal) {
        self.with_reindex(&spec.name.clone(), |fleet| {
            fleet.put_route(spec, true, journal).live_change = None
        });
    }

    pub(crate) fn remove(&mut self, kind: ObjectKind, name: &str) {
        match kind {
            ObjectKind::Route => {
                self.with_reindex(&name.into(), |fleet| {
                    (fleet.routes.remove(name), fleet.moves.remove(name))
                });
            }
            ObjectKind::Pair => {
                self.sync_records.remove(name);
                self.closed_pairs.remove(name);
                self.pairs.remove(name);
            }
            ObjectKind::Cluster => _ = self.clusters.remove(name),
            ObjectKind::Site => {
                self.sites.remove(name);
                self.clusters.values_mut().for_each(|cluster| _ = cluster.verdicts.remove(name));
            }
        }
    }

    fn put_route(&mut self, spec: RouteSpec, from_file: bool, journal: &Journal) -> &mut Route {
        let revision = journal.revision;
        match self.routes.entry(spec.name.clone()) {
            Entry::Vacant(slot) => {
                slot.insert(Route { spec, revision, from_file, live_change: None, topic: None })
            }
            Entry::Occupied(route) => {
                let route = route.into_mut();
                if route.spec != spec {
                    (route.spec, route.revision) = (spec, revision);
                }
                route
            }
        }
    }

    /// Records an event for each change, up to [`limits::EVENTS_PER_APPLY`], and one event for the
    /// rest.
    pub(crate) fn record_changes(&self, changes: &[Change], journal: &mut Journal) {
        for change in changes.iter().take(limits::EVENTS_PER_APPLY) {
            let name = change.name.as_str();
            let subject = match change.kind {
                ObjectKind::Site => Subject { site: Some(name.into()), ..Subject::default() },
                ObjectKind::Cluster => self.cluster_subject(&name.into(), None),
                ObjectKind::Pair => Subject::pair(&name.into(), None),
                ObjectKind::Route => Subject { route: Some(name.into()), ..Subject::default() },
            };
            journal.record_with_note(EventKind::Fleet, subject, change.to_string());
        }
        if changes.len() > limits::EVENTS_PER_APPLY {
            let more = changes.len() - limits::EVENTS_PER_APPLY;
            journal.record(
                EventKind::Fleet,
                Subject::default(),
                format!("and {more} more changes in the same file"),
            );
        }
    }

    /// Creates or changes a route as a live change. Returns the change to its spec, if there is one.
    ///
    /// `keep_vhost` and `keep_spread` keep those fields of an existing route. With `as_move`, a change
    /// of a RabbitMQ route's pairs starts a move instead of taking effect at once. For a topic it
    /// always does.
    pub(crate) fn set_route(
        &mut self,
        mut spec: RouteSpec,
        keep_vhost: bool,
        keep_spread: bool,
        as_move: bool,
        journal: &mut Journal,
    ) -> Result<Option<Change>, Refusal> {
        if let Some(pair) = spec.pairs.keys().find(|pair| !self.pairs.contains_key(*pair)) {
            return Err(Refusal::missing("pair", pair));
        }
        let old = self.routes.get(&spec.name).map(|route| &route.spec);
        if spec.only_topic.is_none() {
            spec.only_topic = old.and_then(|old| old.only_topic.clone());
        }
        if let Some((field, message)) =
            rocketmq_route_problem(&spec, old, |pair| self.is_rocketmq(pair))
        {
            return Err(Refusal::invalid(field, message));
        }
        if old.is_none() && self.routes.len() >= limits::ROUTES {
            return Err(Refusal::invalid(
                "name",
                format!("the limit is {} routes", limits::ROUTES),
            ));
        }
        if let Some(old) = old.filter(|_| keep_vhost) {
            spec.vhost.clone_from(&old.vhost);
        }
        if let Some(old) = old.filter(|_| keep_spread) {
            spec.spread = old.spread;
        }
        let (name, old) = (spec.name.clone(), old.cloned());
        if old.as_ref() != Some(&spec) {
            self.check_not_moving(&name)?;
        }
        let is_topic = self.routes.get(&name).is_some_and(|route| route.topic.is_some());
        if let Some(old) = &old {
            if is_topic && old.vhost != spec.vhost {
                return Err(Refusal::invalid("vhost", "the vhost of a topic cannot be changed"));
            }
            let needs_move =
                is_topic || as_move && !old.pairs.keys().any(|pair| self.is_rocketmq(pair));
            // Use a move, because a new pair needs its queues created first and an old pair must be
            // drained.
            if needs_move && !old.pairs.keys().eq(spec.pairs.keys()) {
                let goal = std::mem::replace(&mut spec.pairs, old.pairs.clone());
                self.move_route(&name, goal, journal)?;
            }
        }
        let Some(change) = change_if_different(&spec, old.as_ref()) else { return Ok(None) };
        self.with_reindex(&name, |fleet| {
            fleet.put_route(spec, false, journal).live_change =
                (!is_topic).then(|| journal.attribution.clone());
        });
        self.record_changes(std::slice::from_ref(&change), journal);
        Ok(Some(change))
    }

    /// Refuses if the route is being created or moved.
    pub(crate) fn check_not_moving(&self, name: &RouteName) -> Result<(), Refusal> {
        let refusal = |_| {
            Err(Refusal::Unsafe(format!("{name} is being made or moved; see `tandem route moves`")))
        };
        self.moves.get(name).map_or(Ok(()), refusal)
    }

    /// Changes the default federation to none for each RocketMQ pair in `file`, because RocketMQ has no
    /// federation.
    pub(crate) fn disable_rocketmq_federation(&self, file: &mut FleetSpec) {
        for pair in file.pairs.iter_mut().filter(|pair| pair.federation == Federation::default()) {
            let stored = self.clusters.values().map(|cluster| &cluster.spec);
            let first = file
                .clusters
                .iter()
                .chain(stored)
                .find(|cluster| pair.clusters.contains(&cluster.name));
            if first.is_some_and(|cluster| cluster.kind == ClusterKind::Rocketmq) {
                pair.federation = Federation::None;
            }
        }
    }
}
