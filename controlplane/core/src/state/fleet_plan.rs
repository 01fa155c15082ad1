//! Works out what a fleet file would change, and whether those changes are allowed.

use std::collections::{BTreeMap, BTreeSet};

use super::State;
use crate::base::{ClusterName, PairName, Problem, Refusal, SiteName, limits, list};
use crate::failover::{Candidate, Fitness};
use crate::fleet::{Route, SiteRole};
use crate::spec::{
    ApplyOptions, Change, ClusterKind, ClusterSpec, FieldChange, FleetObject, FleetSpec, Mode,
    PairSpec, Problems, SplitBrain, Sync, change_if_different, endpoint_address, pair_problem,
    rocketmq_route_problem,
};

/// What applying a fleet file would do.
#[derive(Clone, Debug, PartialEq)]
pub struct FleetPlan {
    /// The differences between the stored fleet and the file.
    pub changes: Vec<Change>,
    /// Warnings about what is allowed but unwise.
    pub warnings: Vec<Problem>,
}

/// The fleet as it would be after the file is applied.
struct DraftFleet<'a> {
    state: &'a State,
    file: &'a FleetSpec,
    sites: BTreeSet<&'a SiteName>,
    clusters: BTreeMap<&'a ClusterName, &'a ClusterSpec>,
    pairs: BTreeMap<&'a PairName, &'a PairSpec>,
    /// The stored routes that the file does not name and that stay. The rest are in `pruned_routes`.
    kept_routes: Vec<&'a Route>,
    pruned_routes: Vec<&'a Route>,
}

impl State {
    /// Plans a fleet file that has passed [`check_fleet`](crate::spec::check_fleet).
    pub fn plan(&self, file: &FleetSpec, options: ApplyOptions) -> Result<FleetPlan, Refusal> {
        let draft = DraftFleet::new(self, file, options.prune);
        draft.mistakes().into_result(Refusal::Invalid)?;
        if !options.overwrite {
            draft.conflicts().into_result(Refusal::Conflict)?;
        }
        Ok(FleetPlan { changes: draft.changes(), warnings: draft.warnings().0 })
    }
}

/// Returns the path, such as `pair[0]`, of the first object that matches. Returns `None` if the file has no such
/// object.
fn path_of<T>(table: &str, objects: &[T], is_match: impl Fn(&T) -> bool) -> Option<String> {
    objects.iter().position(is_match).map(|i| format!("{table}[{i}]"))
}

impl<'a> DraftFleet<'a> {
    fn new(state: &'a State, file: &'a FleetSpec, prune: bool) -> Self {
        let sites =
            state.fleet.traffic_sites().filter(|(_, role)| !prune || *role != SiteRole::Declared);
        let clusters =
            state.fleet.clusters().values().map(|cluster| &cluster.spec).filter(|_| !prune);
        let pairs = state.fleet.pairs().values().map(|pair| &pair.spec).filter(|_| !prune);
        let named: BTreeSet<_> = file.routes.iter().map(|route| &route.name).collect();
        let unnamed =
            state.fleet.routes().values().filter(|route| !named.contains(&route.spec.name));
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
        problems.check_count("", "site", self.sites.len(), limits::SITES);
        problems.check_count("", "cluster", self.clusters.len(), limits::CLUSTERS);
        problems.check_count(
            "",
            "route",
            self.file.routes.len() + self.kept_routes.len(),
            limits::ROUTES,
        );
        for (i, site) in self.file.sites.iter().enumerate() {
            if self.state.fleet.sites().get(site) == Some(&SiteRole::Witness) {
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
                && self
                    .state
                    .fleet
                    .clusters()
                    .get(&spec.name)
                    .is_none_or(|old| old.password.0.is_empty())
            {
                problems.add(
                    &at,
                    "password",
                    "a new cluster needs password_env, password_file or password",
                );
            }
        }
        self.add_pair_mistakes(&mut problems);
        self.add_topic_mistakes(&mut problems);
        self.add_kind_mistakes(&mut problems);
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

    fn add_kind_mistakes(&self, problems: &mut Problems) {
        for (i, spec) in self.file.clusters.iter().enumerate() {
            if self
                .state
                .fleet
                .clusters()
                .get(&spec.name)
                .is_some_and(|old| old.spec.kind != spec.kind)
            {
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
            let stored =
                self.state.fleet.clusters_of([&spec.name]).map(|cluster| cluster.spec.kind);
            if stored.chain(kinds.clone()).collect::<BTreeSet<_>>().len() > 1 {
                problems.add(
                    &at,
                    "clusters",
                    "must be of one kind, and a pair cannot change its kind",
                );
            } else if let Some((field, message)) = pair_problem(
                spec,
                kinds.contains(&ClusterKind::Rocketmq),
                self.state.fleet.is_upgraded(),
            ) {
                problems.add(&at, field, message);
            }
        }
        let rocketmq: BTreeSet<&PairName> = self
            .pairs
            .values()
            .filter(|pair| kinds(pair).contains(&ClusterKind::Rocketmq))
            .map(|pair| &pair.name)
            .collect();
        for (i, spec) in self.file.routes.iter().enumerate() {
            let old = self.state.fleet.routes().get(&spec.name).map(|route| &route.spec);
            if let Some((field, message)) =
                rocketmq_route_problem(spec, old, |pair| rocketmq.contains(pair))
            {
                problems.add(&format!("route[{i}]"), field, message);
            }
        }
    }

    /// A file may not change a topic, or a route that is being moved.
    fn add_topic_mistakes(&self, problems: &mut Problems) {
        for (i, spec) in self.file.routes.iter().enumerate() {
            let Some(route) = self.state.fleet.routes().get(&spec.name) else { continue };
            let at = format!("route[{i}]");
            if route.topic.is_some() {
                problems.add(
                    &at,
                    "name",
                    format!(
                        "{} is a topic, and topics cannot be defined in a fleet file",
                        spec.name
                    ),
                );
            } else if let (true, Err(moving)) =
                (route.spec != *spec, self.state.fleet.check_not_moving(&spec.name))
            {
                problems.add(&at, "", moving.to_string());
            }
        }
        for moving in self
            .pruned_routes
            .iter()
            .filter_map(|route| self.state.fleet.check_not_moving(&route.spec.name).err())
        {
            problems.add("", "", moving.to_string());
        }
        for (route, moving) in self.state.fleet.moves() {
            for pair in moving.goal.keys().filter(|pair| !self.pairs.contains_key(pair)) {
                problems.add(
                    "",
                    "",
                    format!("pair {pair} cannot be pruned: {route} is moving to it"),
                );
            }
        }
    }

    fn add_pair_mistakes(&self, problems: &mut Problems) {
        let mut owners: BTreeMap<&ClusterName, &PairName> = BTreeMap::new();
        // The stored pairs claim their clusters first, so that a clash is reported against the pair in the file.
        let stored = self.pairs.values().copied().filter(|spec| !self.file.pairs.contains(spec));
        for spec in stored.chain(&self.file.pairs) {
            let mut add = |message: String| match path_of("pair", &self.file.pairs, |pair| {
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
            let Some(route) =
                self.state.fleet.routes().get(&spec.name).filter(|route| route.spec != *spec)
            else {
                continue;
            };
            if let Some(attribution) = &route.live_change {
                let undone = list(spec.change_from(Some(&route.spec)).fields);
                let message =
                    format!("would undo a live change {attribution} ({undone}); {remedy}");
                problems.add(&format!("route[{i}]"), "", message);
            }
        }
        for route in &self.pruned_routes {
            if let Some(attribution) = &route.live_change {
                problems.add(
                    "",
                    "",
                    format!("route {} was changed live {attribution}; {remedy}", route.spec.name),
                );
            }
        }
        for (i, spec) in self.file.clusters.iter().enumerate() {
            let in_maintenance = self
                .state
                .fleet
                .clusters()
                .get(&spec.name)
                .into_iter()
                .flat_map(|cluster| &cluster.broker_maintenance);
            for (broker, attribution) in in_maintenance.filter(|(name, _)| {
                spec.kind == ClusterKind::Rabbitmq
                    && spec.brokers.iter().all(|broker| broker.name != **name)
            }) {
                let message = format!(
                    "drops or renames {broker}, which was put in maintenance {attribution}; use --overwrite if it is gone"
                );
                problems.add(&format!("cluster[{i}]"), "brokers", message);
            }
        }
        self.add_operation_conflicts(&mut problems);
        for (i, spec) in self.file.pairs.iter().enumerate() {
            if let Some(undone) = self.undone_failover(spec) {
                problems.add(
                    &format!("pair[{i}]"),
                    "",
                    format!("{undone}; use --overwrite to do it anyway"),
                );
            }
        }
        problems
    }

    fn add_operation_conflicts(&self, problems: &mut Problems) {
        for (name, cluster) in
            self.state.fleet.clusters().iter().filter(|(name, _)| !self.clusters.contains_key(name))
        {
            for (broker, registered) in
                cluster.registry.live().filter(|(_, registered)| registered.operation.is_some())
            {
                problems.add("", "", format!("{broker} of {name} is {}, and would stay closed; finish or cancel that, or use --overwrite", registered.stage));
            }
        }
        for (name, drill) in self.state.failover.drills() {
            let layout = |spec: &PairSpec| (spec.clusters.clone(), spec.mode);
            let stored = self.state.fleet.pairs().get(name).map(|pair| layout(&pair.spec));
            let sites_stay =
                self.state.fleet.traffic_sites().map(|(site, _)| site).eq(self.sites.clone());
            if self.pairs.get(name).map(|spec| layout(spec)) != stored || !sites_stay {
                let remedy = "wait for it to end, or use --overwrite";
                let message =
                    format!("would abort the drill of {name} {}; {remedy}", drill.attribution);
                problems.add("", "", message);
            }
        }
        for (name, pair) in self.state.fleet.pairs() {
            let stays = self.pairs.get(name).is_some_and(|spec| spec.mode == pair.spec.mode);
            if !stays
                && self
                    .state
                    .failover
                    .for_pair(pair)
                    .active
                    .switchover
                    .as_ref()
                    .is_some_and(|closing| closing.needs_operator)
            {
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

    /// Describes the switch or failover that `spec` would end, or the harm that it would do to publishers.
    fn undone_failover(&self, spec: &PairSpec) -> Option<String> {
        let pair = self.state.fleet.pairs().get(&spec.name)?;
        let starts_single = spec.mode == Mode::SingleActive && pair.spec.mode != Mode::SingleActive;
        let remaining = if starts_single { &spec.clusters[..1] } else { &spec.clusters[..] };
        self.state.failover.for_pair(pair).sites.iter().find_map(|(site, site_state)| {
            if let Some(switch) = site_state
                .switch
                .as_ref()
                .filter(|switch| starts_single || !remaining.contains(&switch.to))
            {
                return Some(format!(
                    "would end the switch to {} {}",
                    switch.to, switch.attribution
                ));
            }
            let target = site_state.target.as_ref().filter(|target| !remaining.contains(target))?;
            let failed_over = self
                .state
                .failover
                .view(&self.state.fleet, pair, site)
                .preferred(site_state)
                .is_some_and(|preferred| preferred.name() != target);
            let unusable = |name: &ClusterName| {
                self.state.fleet.clusters().get(name).is_some_and(|cluster| {
                    Candidate::in_pair(cluster, spec, site).fitness < Fitness::Unknown
                })
            };
            (failed_over || remaining.iter().all(unusable)).then(|| {
                format!(
                    "would take {site}'s publishers off {target}, where they are because {}",
                    site_state.directions.reason
                )
            })
        })
    }

    fn changes(&self) -> Vec<Change> {
        let (state, file) = (self.state, self.file);
        let new_sites = file.sites.iter().filter(|site| !state.fleet.sites().contains_key(*site));
        let mut changes: Vec<Change> = new_sites.map(|site| site.change_from(None)).collect();
        changes.extend(file.clusters.iter().filter_map(|spec| self.cluster_change(spec)));
        changes.extend(file.pairs.iter().filter_map(|spec| {
            let stored = state.fleet.pairs().get(&spec.name);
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
        changes.extend(file.routes.iter().filter_map(|spec| {
            change_if_different(spec, state.fleet.routes().get(&spec.name).map(|r| &r.spec))
        }));

        changes.extend(self.pruned_routes.iter().map(|route| route.spec.removal()));
        let pairs =
            state.fleet.pairs().values().filter(|pair| !self.pairs.contains_key(&pair.spec.name));
        changes.extend(pairs.map(|pair| pair.spec.removal()));
        let clusters = state
            .fleet
            .clusters()
            .values()
            .filter(|cluster| !self.clusters.contains_key(&cluster.spec.name));
        changes.extend(clusters.map(|cluster| cluster.spec.removal()));
        let sites = state.fleet.traffic_sites().filter(|(site, _)| !self.sites.contains(site));
        changes.extend(sites.map(|(site, _)| site.removal()));
        changes
    }

    fn cluster_change(&self, spec: &ClusterSpec) -> Option<Change> {
        let old = self.state.fleet.clusters().get(&spec.name);
        let mut change = spec.change_from(old.map(|cluster| &cluster.spec));
        let old_ca = old.map_or("", |cluster| &cluster.spec.ca_pem);
        if old_ca != spec.ca_pem {
            change.fields.push(FieldChange::redacted(
                "ca_pem",
                !old_ca.is_empty(),
                !spec.ca_pem.is_empty(),
            ));
        }
        let password = self.file.passwords.get(&spec.name);
        if password.is_some() && password != old.map(|cluster| &cluster.password) {
            change.fields.push(FieldChange::redacted("password", old.is_some(), true));
        }
        (!change.fields.is_empty()).then_some(change)
    }

    /// Returns the clusters of `pair` whose links use TLS but are given no CA certificate.
    fn links_without_ca(&self, pair: &PairSpec) -> Vec<&ClusterName> {
        let own = || self.file.clusters.iter().filter(|it| pair.clusters.contains(&it.name));
        let has_tls = |it: &ClusterSpec| it.brokers.iter().any(|it| it.amqp.starts_with("amqps:"));
        let lacking = own().filter(|cluster| {
            pair.has_monitored_links()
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
        for (name, pair) in self.state.fleet.pairs() {
            let stops_syncing = self.pairs.get(name).is_some_and(|spec| spec.sync != Sync::Full);
            if stops_syncing && pair.spec.sync == Sync::Full && pair.spec.has_monitored_links() {
                let message = format!(
                    r#"the links of {name} stay on its brokers, and Tandem no longer keeps their policies in step with yours; to remove them, first give it federation = "none", or run `tandem detach`"#
                );
                warnings.add("", "", message);
            }
        }
        warnings
    }
}
