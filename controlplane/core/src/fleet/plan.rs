//! Works out what a fleet file would change, and whether it may.

use std::collections::{BTreeMap, BTreeSet};

use super::check::Problems;
use super::diff::Object;
use super::rocketmq::{foreign_setting, route_mistake};
use super::{
    Change, ClusterKind, ClusterSpec, FieldChange, FleetSpec, Mode, PairSpec, Problem, SplitBrain,
    Sync, endpoint_address,
};
use crate::command::Refusal;
use crate::failover::{Fitness, Outlook, Side};
use crate::limits;
use crate::names::{ClusterName, PairName, SiteName};
use crate::state::{Route, SiteRole, State};
use crate::words::list;

/// How a file is applied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ApplyOptions {
    /// Remove what a file made and this one lacks.
    pub prune: bool,
    /// Undo later live changes instead of reporting a conflict.
    pub overwrite: bool,
}

/// What a file would do.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// The diff.
    pub changes: Vec<Change>,
    /// What is allowed but unwise.
    pub warnings: Vec<Problem>,
}

/// The fleet as it would be after the file.
struct Draft<'a> {
    state: &'a State,
    file: &'a FleetSpec,
    sites: BTreeSet<&'a SiteName>,
    clusters: BTreeMap<&'a ClusterName, &'a ClusterSpec>,
    pairs: BTreeMap<&'a PairName, &'a PairSpec>,
    /// The stored routes that the file does not name, which stay or go.
    kept_routes: Vec<&'a Route>,
    pruned_routes: Vec<&'a Route>,
}

impl State {
    /// Plans a fleet that has passed [`super::check_fleet`].
    pub fn plan(&self, file: &FleetSpec, options: ApplyOptions) -> Result<Plan, Refusal> {
        let draft = Draft::new(self, file, options.prune);
        draft.mistakes().refuse(Refusal::Invalid)?;
        if !options.overwrite {
            draft.conflicts().refuse(Refusal::Conflict)?;
        }
        Ok(Plan { changes: draft.changes(), warnings: draft.warnings().0 })
    }
}

/// The path of the object that `is` picks out, or an empty one if the file does not hold it.
fn path<T>(table: &str, objects: &[T], is: impl Fn(&T) -> bool) -> Option<String> {
    objects.iter().position(is).map(|i| format!("{table}[{i}]"))
}

impl<'a> Draft<'a> {
    fn new(state: &'a State, file: &'a FleetSpec, prune: bool) -> Self {
        let sites = state.traffic_sites().filter(|(_, role)| !prune || *role != SiteRole::Declared);
        let clusters = state.clusters.values().map(|cluster| &cluster.spec).filter(|_| !prune);
        let pairs = state.pairs.values().map(|pair| &pair.spec).filter(|_| !prune);
        let named: BTreeSet<_> = file.routes.iter().map(|route| &route.name).collect();
        let unnamed = state.routes.values().filter(|route| !named.contains(&route.spec.name));
        let (pruned_routes, kept_routes) = unnamed.partition(|route| prune && route.from_file);
        Self {
            state,
            file,
            sites: sites.map(|(site, _)| site).chain(&file.sites).collect(),
            clusters: clusters.chain(&file.clusters).map(|spec| (&spec.name, spec)).collect(),
            pairs: pairs.chain(&file.pairs).map(|spec| (&spec.name, spec)).collect(),
            kept_routes,
            pruned_routes,
        }
    }

    fn mistakes(&self) -> Problems {
        let mut problems = Problems::default();
        problems.at_most("", "site", self.sites.len(), limits::SITES);
        problems.at_most("", "cluster", self.clusters.len(), limits::CLUSTERS);
        problems.at_most(
            "",
            "route",
            self.file.routes.len() + self.kept_routes.len(),
            limits::ROUTES,
        );
        for (i, site) in self.file.sites.iter().enumerate() {
            if self.state.sites.get(site) == Some(&SiteRole::Witness) {
                problems.add(
                    &format!("site[{i}]"),
                    "name",
                    format!("{site} is the witness, which holds no brokers"),
                );
            }
        }
        for (i, spec) in self.file.clusters.iter().enumerate() {
            let at = format!("cluster[{i}]");
            if !self.sites.contains(&spec.site) {
                let (site, known) = (&spec.site, list(&self.sites));
                problems.add(
                    &at,
                    "site",
                    format!("{site} is not a site for brokers; those are {known}"),
                );
            }
            if !self.file.passwords.contains_key(&spec.name)
                && !spec.username.is_empty()
                && self.state.clusters.get(&spec.name).is_none_or(|old| old.password.0.is_empty())
            {
                problems.add(
                    &at,
                    "password",
                    "a new cluster needs password_env, password_file or password",
                );
            }
        }
        self.pair_mistakes(&mut problems);
        self.topic_mistakes(&mut problems);
        self.kind_mistakes(&mut problems);
        for (i, spec) in self.file.routes.iter().enumerate() {
            for pair in spec.pairs.keys().filter(|pair| !self.pairs.contains_key(pair)) {
                problems.add(&format!("route[{i}]"), "pairs", format!("no pair is named {pair}"));
            }
        }
        for spec in self.kept_routes.iter().map(|route| &route.spec) {
            for pair in spec.pairs.keys().filter(|pair| !self.pairs.contains_key(pair)) {
                let route = &spec.name;
                problems.add(
                    "",
                    "",
                    format!(
                        "pair {pair} cannot be pruned: route {route}, which no file made, uses it"
                    ),
                );
            }
        }
        problems
    }

    fn kind_mistakes(&self, problems: &mut Problems) {
        for (i, spec) in self.file.clusters.iter().enumerate() {
            if self.state.clusters.get(&spec.name).is_some_and(|old| old.spec.kind != spec.kind) {
                problems.add(
                    &format!("cluster[{i}]"),
                    "kind",
                    "cannot be changed; give the cluster a new name",
                );
            }
            if spec.username.is_empty() && self.file.passwords.contains_key(&spec.name) {
                problems.add(&format!("cluster[{i}]"), "access_key", "is needed with a secret key");
            }
        }
        let kinds = |pair: &PairSpec| -> BTreeSet<ClusterKind> {
            pair.clusters.iter().filter_map(|name| Some(self.clusters.get(name)?.kind)).collect()
        };
        for (i, spec) in self.file.pairs.iter().enumerate() {
            let (at, kinds) = (format!("pair[{i}]"), kinds(spec));
            let stored = self.state.clusters_of([&spec.name]).map(|cluster| cluster.spec.kind);
            if stored.chain(kinds.clone()).collect::<BTreeSet<_>>().len() > 1 {
                problems.add(&at, "clusters", "must be of one kind, and stay so");
            } else if let Some(field) =
                foreign_setting(spec).filter(|_| kinds.contains(&ClusterKind::Rocketmq))
            {
                problems.add(&at, field, "is not for a RocketMQ pair");
            }
        }
        let rocketmq: BTreeSet<&PairName> = self
            .pairs
            .values()
            .filter(|pair| kinds(pair).contains(&ClusterKind::Rocketmq))
            .map(|pair| &pair.name)
            .collect();
        for (i, spec) in self.file.routes.iter().enumerate() {
            let old = self.state.routes.get(&spec.name).map(|route| &route.spec);
            if let Some((field, message)) = route_mistake(spec, old, |pair| rocketmq.contains(pair))
            {
                problems.add(&format!("route[{i}]"), field, message);
            }
        }
    }

    /// A file leaves topics alone, and routes while they move.
    fn topic_mistakes(&self, problems: &mut Problems) {
        for (i, spec) in self.file.routes.iter().enumerate() {
            let Some(route) = self.state.routes.get(&spec.name) else { continue };
            let at = format!("route[{i}]");
            if route.topic.is_some() {
                problems.add(
                    &at,
                    "name",
                    format!("{} is a topic, which no file may hold", spec.name),
                );
            } else if let (true, Err(moving)) =
                (route.spec != *spec, self.state.check_still(&spec.name))
            {
                problems.add(&at, "", moving.to_string());
            }
        }
        for moving in self
            .pruned_routes
            .iter()
            .filter_map(|route| self.state.check_still(&route.spec.name).err())
        {
            problems.add("", "", moving.to_string());
        }
        for (route, moving) in &self.state.moves {
            for pair in moving.goal.keys().filter(|pair| !self.pairs.contains_key(pair)) {
                problems.add(
                    "",
                    "",
                    format!("pair {pair} cannot be pruned: {route} is moving to it"),
                );
            }
        }
    }

    fn pair_mistakes(&self, problems: &mut Problems) {
        let mut owners: BTreeMap<&ClusterName, &PairName> = BTreeMap::new();
        // The stored pairs claim their clusters first, so that a clash is told of the file's.
        let stored = self.pairs.values().copied().filter(|spec| !self.file.pairs.contains(spec));
        for spec in stored.chain(&self.file.pairs) {
            let mut add = |message: String| match path("pair", &self.file.pairs, |pair| {
                pair.name == spec.name
            }) {
                Some(at) => problems.add(&at, "clusters", message),
                None => problems.add("", "", format!("pair {}: {message}", spec.name)),
            };
            let mut sites = BTreeSet::new();
            for name in &spec.clusters {
                match self.clusters.get(name) {
                    None => add(format!("no cluster is named {name}")),
                    Some(cluster) if !sites.insert(&cluster.site) => {
                        add(format!(
                            "both clusters are in {}; a pair spans two sites",
                            cluster.site
                        ));
                    }
                    Some(_) => {}
                }
                if let Some(owner) = owners.insert(name, &spec.name) {
                    add(format!("cluster {name} is already in pair {owner}"));
                }
            }
        }
    }

    fn conflicts(&self) -> Problems {
        let mut problems = Problems::default();
        let remedy = "export the fleet again, or use --overwrite";
        for (i, spec) in self.file.routes.iter().enumerate() {
            let Some(route) = self.state.routes.get(&spec.name).filter(|route| route.spec != *spec)
            else {
                continue;
            };
            if let Some(order) = &route.live_change {
                let undone = list(spec.change_from(Some(&route.spec)).fields);
                let message = format!("would undo a live change {order} ({undone}); {remedy}");
                problems.add(&format!("route[{i}]"), "", message);
            }
        }
        for route in &self.pruned_routes {
            if let Some(order) = &route.live_change {
                problems.add(
                    "",
                    "",
                    format!("route {} was changed live {order}; {remedy}", route.spec.name),
                );
            }
        }
        for (i, spec) in self.file.clusters.iter().enumerate() {
            let orders = self
                .state
                .clusters
                .get(&spec.name)
                .into_iter()
                .flat_map(|cluster| &cluster.broker_maintenance);
            for (broker, order) in orders.filter(|(name, _)| {
                spec.kind == ClusterKind::Rabbitmq
                    && spec.brokers.iter().all(|broker| broker.name != **name)
            }) {
                let message = format!(
                    "drops or renames {broker}, which was put in maintenance {order}; use --overwrite if it is gone"
                );
                problems.add(&format!("cluster[{i}]"), "brokers", message);
            }
        }
        self.disturbed_operations(&mut problems);
        for (i, spec) in self.file.pairs.iter().enumerate() {
            if let Some(undone) = self.undone_steering(spec) {
                problems.add(
                    &format!("pair[{i}]"),
                    "",
                    format!("{undone}; use --overwrite to do it anyway"),
                );
            }
        }
        problems
    }

    fn disturbed_operations(&self, problems: &mut Problems) {
        for (name, cluster) in
            self.state.clusters.iter().filter(|(name, _)| !self.clusters.contains_key(name))
        {
            for (broker, member) in cluster.roll.live().filter(|(_, member)| member.task.is_some())
            {
                problems.add("", "", format!("{broker} of {name} is {}, and would stay closed; finish or cancel that, or use --overwrite", member.stage));
            }
        }
        for (name, drill) in self.state.drills() {
            let layout = |spec: &PairSpec| (spec.clusters.clone(), spec.mode);
            let stored = self.state.pairs.get(name).map(|pair| layout(&pair.spec));
            let sites_stay =
                self.state.traffic_sites().map(|(site, _)| site).eq(self.sites.clone());
            if self.pairs.get(name).map(|spec| layout(spec)) != stored || !sites_stay {
                let remedy = "wait for it to end, or use --overwrite";
                let message = format!("would abort the drill of {name} {}; {remedy}", drill.order);
                problems.add("", "", message);
            }
        }
        for (name, pair) in &self.state.pairs {
            let stays = self.pairs.get(name).is_some_and(|spec| spec.mode == pair.spec.mode);
            if !stays && pair.gate.closing.as_ref().is_some_and(|closing| closing.needs_operator) {
                let remedy =
                    "record that with `tandem switch --old-side-fenced`, or use --overwrite";
                problems.add(
                    "",
                    "",
                    format!("{name} is paused until its old side is fenced; {remedy}"),
                );
            }
        }
    }

    /// The switch or failover that `spec` would end, or the harm that it would do to publishers.
    fn undone_steering(&self, spec: &PairSpec) -> Option<String> {
        let pair = self.state.pairs.get(&spec.name)?;
        let starts_single = spec.mode == Mode::SingleActive && pair.spec.mode != Mode::SingleActive;
        let left = if starts_single { &spec.clusters[..1] } else { &spec.clusters[..] };
        pair.steering.iter().find_map(|(site, steering)| {
            if let Some(switch) = steering
                .switch
                .as_ref()
                .filter(|switch| starts_single || !left.contains(&switch.to))
            {
                return Some(format!("would end the switch to {} {}", switch.to, switch.order));
            }
            let target = steering.target.as_ref().filter(|target| !left.contains(target))?;
            let failed_over = Outlook::of(self.state, pair, site)
                .preferred(steering)
                .is_some_and(|preferred| preferred.name() != target);
            let unusable = |name: &ClusterName| {
                self.state.clusters.get(name).is_some_and(|cluster| {
                    Side::in_pair(cluster, spec, site).fitness < Fitness::Unknown
                })
            };
            (failed_over || left.iter().all(unusable)).then(|| {
                format!(
                    "would take {site}'s publishers off {target}, where they are because {}",
                    steering.heading.reason
                )
            })
        })
    }

    fn changes(&self) -> Vec<Change> {
        let (state, file) = (self.state, self.file);
        let new_sites = file.sites.iter().filter(|site| !state.sites.contains_key(*site));
        let mut changes: Vec<Change> = new_sites.map(|site| site.change_from(None)).collect();
        changes.extend(file.clusters.iter().filter_map(|spec| self.cluster_change(spec)));
        changes.extend(file.pairs.iter().filter_map(|spec| {
            let stored = state.pairs.get(&spec.name);
            let old = stored.map(|pair| &pair.spec);
            let is_detached = stored.is_some_and(|pair| pair.detached.is_some());
            let mut change = (is_detached || old != Some(spec)).then(|| spec.change_from(old))?;
            change.fields.extend(spec.topology.changes_from(old.map(|old| &*old.topology)));
            change.fields.extend(is_detached.then(|| FieldChange {
                field: "detached".into(),
                from: "true".into(),
                to: "false".into(),
            }));
            Some(change)
        }));
        changes.extend(
            file.routes
                .iter()
                .filter_map(|spec| change(spec, state.routes.get(&spec.name).map(|r| &r.spec))),
        );

        changes.extend(self.pruned_routes.iter().map(|route| route.spec.removal()));
        let pairs = state.pairs.values().filter(|pair| !self.pairs.contains_key(&pair.spec.name));
        changes.extend(pairs.map(|pair| pair.spec.removal()));
        let clusters = state
            .clusters
            .values()
            .filter(|cluster| !self.clusters.contains_key(&cluster.spec.name));
        changes.extend(clusters.map(|cluster| cluster.spec.removal()));
        let sites = state.traffic_sites().filter(|(site, _)| !self.sites.contains(site));
        changes.extend(sites.map(|(site, _)| site.removal()));
        changes
    }

    fn cluster_change(&self, spec: &ClusterSpec) -> Option<Change> {
        let old = self.state.clusters.get(&spec.name);
        let mut change = spec.change_from(old.map(|cluster| &cluster.spec));
        let old_ca = old.map_or("", |cluster| &cluster.spec.ca_pem);
        if old_ca != spec.ca_pem {
            change.fields.push(FieldChange::unshown(
                "ca_pem",
                !old_ca.is_empty(),
                !spec.ca_pem.is_empty(),
            ));
        }
        let password = self.file.passwords.get(&spec.name);
        if password.is_some() && password != old.map(|cluster| &cluster.password) {
            change.fields.push(FieldChange::unshown("password", old.is_some(), true));
        }
        (!change.fields.is_empty()).then_some(change)
    }

    /// The clusters of `pair` whose links use TLS, and are given no CA.
    fn links_without_ca(&self, pair: &PairSpec) -> Vec<&ClusterName> {
        let own = || self.file.clusters.iter().filter(|it| pair.clusters.contains(&it.name));
        let has_tls = |it: &ClusterSpec| it.brokers.iter().any(|it| it.amqp.starts_with("amqps:"));
        let lacking = own().filter(|cluster| {
            pair.is_linked()
                && !["cacertfile=", "verify_none"]
                    .iter()
                    .any(|it| cluster.link_options.contains(it))
                && own().any(|other| other.name != cluster.name && has_tls(other))
        });
        lacking.map(|cluster| &cluster.name).collect()
    }

    fn warnings(&self) -> Problems {
        let mut warnings = Problems::default();
        let mut owners: BTreeMap<String, &ClusterName> = BTreeMap::new();
        for (i, spec) in self
            .file
            .clusters
            .iter()
            .enumerate()
            .filter(|(_, spec)| spec.kind == ClusterKind::Rabbitmq)
        {
            let (at, name, brokers) = (format!("cluster[{i}]"), &spec.name, spec.brokers.len());
            if spec.split_brain == SplitBrain::PauseMinority && brokers < 3 {
                let message = format!(
                    "pause-minority needs three brokers to survive the loss of one, and {name} has {brokers}, unless a load balancer stands for more"
                );
                warnings.add(&at, "split_brain", message);
            } else if spec.split_brain == SplitBrain::PauseMinority && brokers % 2 == 0 {
                let message = format!(
                    "{name} has an even number of brokers ({brokers}): under pause-minority an even split pauses them all"
                );
                warnings.add(&at, "split_brain", message);
            }
            for address in
                spec.brokers.iter().filter_map(|broker| endpoint_address(&broker.amqp).ok())
            {
                if let Some(owner) = owners.insert(address.clone(), name) {
                    warnings.add(&at, "brokers", format!("{address} is also a broker of {owner}"));
                }
            }
        }
        for (i, spec) in self.file.pairs.iter().enumerate() {
            let at = format!("pair[{i}]");
            if spec.clusters.len() == 1 {
                warnings.add(
                    &at,
                    "clusters",
                    format!("{} has no standby, so it cannot fail over", spec.name),
                );
            }
            for name in self.links_without_ca(spec) {
                let message = format!(
                    r#"the links of {name} verify the other cluster's certificate, and its brokers may not know the CA; give {name} link_options = "cacertfile=PATH", with a path on its brokers"#
                );
                warnings.add(&at, "federation", message);
            }
        }
        for (name, pair) in &self.state.pairs {
            let is_left = self.pairs.get(name).is_some_and(|spec| spec.sync != Sync::Full);
            if is_left && pair.spec.sync == Sync::Full && pair.spec.is_linked() {
                let message = format!(
                    r#"the links of {name} stay on its brokers, and nobody keeps their policies in step with yours; to remove them, first give it federation = "none", or run `tandem detach`"#
                );
                warnings.add("", "", message);
            }
        }
        warnings
    }
}

pub(super) fn change<T: Object>(new: &T, old: Option<&T>) -> Option<Change> {
    (old != Some(new)).then(|| new.change_from(old))
}
