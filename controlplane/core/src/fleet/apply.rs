//! Changes the stored fleet, from a file or live.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use super::diff::Object;
use super::plan::change;
use super::rocketmq::route_mistake;
use super::{
    Action, ApplyOptions, Change, ClusterSpec, Federation, FleetSpec, Mode, ObjectKind, PairSpec,
    Plan, RouteSpec, Sealed, Sync,
};
use crate::command::{Outcome, Refusal};
use crate::event::{EventKind, Journal, Subject};
use crate::gate::Gate;
use crate::limits;
use crate::names::RouteName;
use crate::readiness::Readiness;
use crate::state::{Cluster, Pair, Route, SiteRole, State};

impl State {
    /// The stored fleet as a file that applies with no change. It holds no passwords or topics.
    pub fn export(&self) -> FleetSpec {
        let vhosts = self.routes.values().filter(|route| route.topic.is_none());
        let declared = self.sites.iter().filter(|(_, role)| **role == SiteRole::Declared);
        FleetSpec {
            sites: declared.map(|(site, _)| site.clone()).collect(),
            clusters: self.clusters.values().map(|cluster| cluster.spec.clone()).collect(),
            pairs: self.pairs.values().map(|pair| self.exported(pair.spec.clone())).collect(),
            routes: vhosts.map(|route| route.spec.clone()).collect(),
            passwords: BTreeMap::new(),
        }
    }

    /// The plan that [`Self::apply_fleet`] would make.
    pub(crate) fn plan_as_applied(
        &self,
        file: &FleetSpec,
        options: ApplyOptions,
    ) -> Result<Plan, Refusal> {
        let mut file = file.clone();
        self.unlink_rocketmq(&mut file);
        self.plan(&file, options)
    }

    pub(crate) fn apply_fleet(
        &mut self,
        mut file: FleetSpec,
        options: ApplyOptions,
        journal: &mut Journal,
    ) -> Result<Outcome, Refusal> {
        self.unlink_rocketmq(&mut file);
        let Plan { changes, warnings } = self.plan(&file, options)?;
        // Nothing below can fail, which makes the change atomic.
        if self.machine_version >= 2 {
            for (pair, clusters) in self.left_clusters(&file, options) {
                self.begin_cleanup(pair, clusters, journal);
            }
        }
        for site in file.sites {
            self.sites.entry(site).or_insert(SiteRole::Declared);
        }
        for spec in file.clusters {
            let password = file.passwords.remove(&spec.name);
            self.put_cluster(spec, password);
        }
        for spec in file.pairs {
            self.put_pair(spec, journal);
        }
        for spec in file.routes {
            self.reindexing(&spec.name.clone(), |state| {
                state.put_route(spec, true, journal).live_change = None
            });
        }
        for change in changes.iter().filter(|change| change.action == Action::Remove) {
            self.remove(change.kind, &change.name, journal);
        }
        self.name_brokers();
        self.record(&changes, journal);
        Ok(Outcome { changes, warnings, ..Outcome::default() })
    }

    fn put_cluster(&mut self, spec: ClusterSpec, password: Option<Sealed>) {
        let cluster = self.clusters.entry(spec.name.clone()).or_insert_with(|| Cluster {
            spec: spec.clone(),
            password: Sealed::default(),
            maintenance: None,
            broker_maintenance: BTreeMap::new(),
            verdicts: BTreeMap::new(),
            roll: Default::default(),
        });
        cluster.broker_maintenance.retain(|name, _| {
            cluster.roll.members.contains_key(name)
                || spec.brokers.iter().any(|broker| broker.name == *name)
        });
        cluster.spec = spec;
        if let Some(password) = password {
            cluster.password = password;
        }
    }

    fn put_pair(&mut self, spec: PairSpec, journal: &mut Journal) {
        // Clusters that have been watched may have been in use under another name or mode.
        let mut clusters = spec.clusters.iter().filter_map(|name| self.clusters.get(name));
        let in_use = clusters.any(|cluster| !cluster.verdicts.is_empty());
        let gate = match spec.mode {
            Mode::SingleActive if in_use => Gate::shut(&spec, journal.revision, false),
            _ => Gate::default(),
        };
        let next_drill = spec.drill.first_after(journal.order.at);
        let Some(pair) = self.pairs.get_mut(&spec.name) else {
            let (name, steering) = (spec.name.clone(), BTreeMap::new());
            let readiness = Readiness::anew(&spec, journal.revision);
            let pair = Pair {
                spec,
                readiness,
                exchange_links: Default::default(),
                detached: None,
                freeze: None,
                steering,
                gate,
                drill: None,
                next_drill,
                aliases: BTreeMap::new(),
            };
            self.pairs.insert(name, pair);
            return;
        };
        pair.detached = None;
        let old = &pair.spec;
        if (&spec.clusters, spec.sync, spec.federation) != (&old.clusters, old.sync, old.federation)
        {
            pair.readiness = Readiness::anew(&spec, journal.revision);
        }
        // No pass may follow, and edges would go on publishing to both clusters.
        if (spec.sync, spec.federation) != (Sync::Full, Federation::Exchange) || !spec.is_linked() {
            pair.set_exchange_links(BTreeMap::new(), journal);
        }
        if spec.clusters != pair.spec.clusters {
            self.records.remove(&spec.name);
        }
        if spec.drill.every != pair.spec.drill.every {
            pair.next_drill = next_drill;
        }
        if spec.mode != pair.spec.mode {
            pair.gate = gate;
            // The sites may be on different clusters, and from now on must move as one.
            for steering in pair.steering.values_mut().filter(|_| spec.mode == Mode::SingleActive) {
                (steering.target, steering.switch, steering.stable, steering.failures) =
                    (None, None, None, 0);
            }
        }
        pair.spec = spec;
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

    fn remove(&mut self, kind: ObjectKind, name: &str, journal: &mut Journal) {
        match kind {
            ObjectKind::Route => {
                _ = self.reindexing(&name.into(), |state| state.routes.remove(name))
            }
            ObjectKind::Pair => {
                self.records.remove(name);
                self.apps.closed.remove(name);
                self.apps.logins_changed.remove(name);
                if let Some(mut pair) = self.pairs.remove(name) {
                    pair.abort_drill("the pair was removed".to_owned(), journal);
                    pair.finish_drill(Vec::new(), journal);
                }
            }
            ObjectKind::Cluster => {
                self.clusters.remove(name);
                self.apps.logins_settled.remove(name);
            }
            ObjectKind::Site => {
                self.sites.remove(name);
                self.clusters.values_mut().for_each(|cluster| _ = cluster.verdicts.remove(name));
                self.pairs.values_mut().for_each(|pair| _ = pair.steering.remove(name));
            }
        }
    }

    fn record(&self, changes: &[Change], journal: &mut Journal) {
        for change in changes.iter().take(limits::EVENTS_PER_APPLY) {
            let name = change.name.as_str();
            let subject = match change.kind {
                ObjectKind::Site => Subject { site: Some(name.into()), ..Subject::default() },
                ObjectKind::Cluster => self.about(&name.into(), None),
                ObjectKind::Pair => Subject::pair(&name.into(), None),
                ObjectKind::Route => Subject { route: Some(name.into()), ..Subject::default() },
            };
            journal.record_order(EventKind::Fleet, subject, change.to_string());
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
        if let Some((field, message)) = route_mistake(&spec, old, |pair| self.is_rocketmq(pair)) {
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
            self.check_still(&name)?;
        }
        let is_topic = self.routes.get(&name).is_some_and(|route| route.topic.is_some());
        if let Some(old) = &old {
            if is_topic && old.vhost != spec.vhost {
                return Err(Refusal::invalid("vhost", "that of a topic cannot be changed"));
            }
            let moves = is_topic || as_move && !old.pairs.keys().any(|pair| self.is_rocketmq(pair));
            // A new pair needs the queues made first, and an old one needs draining.
            if moves && !old.pairs.keys().eq(spec.pairs.keys()) {
                let goal = std::mem::replace(&mut spec.pairs, old.pairs.clone());
                self.move_route(&name, goal, journal)?;
            }
        }
        let Some(change) = change(&spec, old.as_ref()) else { return Ok(None) };
        self.reindexing(&name, |state| {
            state.put_route(spec, false, journal).live_change =
                (!is_topic).then(|| journal.order.clone());
        });
        self.record(std::slice::from_ref(&change), journal);
        Ok(Some(change))
    }

    pub(super) fn check_still(&self, name: &RouteName) -> Result<(), Refusal> {
        let refusal = |_| {
            Err(Refusal::Unsafe(format!("{name} is being made or moved; see `tandem route moves`")))
        };
        self.moves.get(name).map_or(Ok(()), refusal)
    }

    /// A file's route is removed through the file, or the next `apply` would bring it back.
    pub(crate) fn delete_route(
        &mut self,
        name: &RouteName,
        journal: &mut Journal,
    ) -> Result<Change, Refusal> {
        let route = self.route(name.as_str())?;
        if route.from_file {
            return Err(Refusal::Unsafe(format!(
                "a fleet file made route {name}: remove it there, and apply with --prune"
            )));
        }
        let change = route.spec.removal();
        if route.topic.is_some() {
            self.remove_topic(name, journal)?;
        } else {
            self.check_still(name)?;
            self.remove(ObjectKind::Route, name.as_str(), journal);
        }
        self.record(std::slice::from_ref(&change), journal);
        Ok(change)
    }
}
