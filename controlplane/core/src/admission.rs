//! The checks that a caller's command passes before it is proposed.
//!
//! They are not part of [`State::apply`]: a stricter check there would, on replay, erase a change
//! that an earlier release has acknowledged.

use std::collections::{BTreeMap, BTreeSet};

use crate::apps::AppOrder;
use crate::command::{Command, Refusal};
use crate::fleet::{ApplyOptions, FleetSpec, PairSpec, Problem, RouteSpec, Sync};
use crate::limits;
use crate::moves::MoveOrder;
use crate::names::{ClusterName, PairName};
use crate::state::{Route, State};
use crate::topology::OWN_VHOST;
use crate::upgrade::FIRST_LINK_BACKLOG;
use crate::words::list;

impl State {
    /// Refuses `command`, or puts it in the form in which every node can apply it.
    pub fn admit(&self, command: &mut Command) -> Result<(), Refusal> {
        match command {
            Command::Apply(fleet, options) => {
                if let Err(refusal) = self.admit_fleet(fleet, *options) {
                    // Plain mistakes in the file come first.
                    let mistakes =
                        self.plan_as_applied(fleet, ApplyOptions { overwrite: true, ..*options });
                    return mistakes.and(Err(refusal));
                }
                for pair in fleet.pairs.iter_mut().filter(|_| !self.is_upgraded()) {
                    pair.link_backlog.get_or_insert(FIRST_LINK_BACKLOG);
                }
                Ok(())
            }
            Command::SetRoute { spec, keep_vhost, as_move, .. } => {
                *as_move = self.is_upgraded() || self.changes_pairs(spec);
                self.admit_route(spec, *keep_vhost)
            }
            Command::Apps(AppOrder::Ask(wish)) => self.check_patterns(wish),
            Command::Apps(AppOrder::Approve(approval)) => {
                let Ok(wish) = self.pending(approval.id) else { return Ok(()) };
                let (vhost, ..) = self.additions(wish)?;
                approval.pair.iter().try_for_each(|pair| self.check_vhost(pair, &vhost))?;
                self.check_patterns(wish)
            }
            Command::Move(MoveOrder::Start { route, to, .. }) => {
                self.routes.get(route).map_or(Ok(()), |it| self.check_vhost(to, &it.spec.vhost))
            }
            _ => Ok(()),
        }
    }

    /// Whether `command` needs a higher machine version than is in force.
    pub fn is_too_new(&self, command: &Command) -> bool {
        // An older node would prune a pair and leave Tandem's objects on its brokers.
        let leaves_brokers = matches!(command, Command::Apply(fleet, options)
            if !self.is_upgraded() && !self.left_clusters(fleet, *options).is_empty());
        leaves_brokers || command.machine_version() > self.machine_version
    }

    /// Refuses a fleet from a caller of `machine_version` if it lacks a stored setting that such a
    /// caller's `export` leaves out.
    pub fn check_kept(&self, fleet: &FleetSpec, machine_version: u32) -> Result<(), Refusal> {
        let is_dropped = |spec: &PairSpec| {
            let stored = self.pairs.get(&spec.name).and_then(|pair| pair.spec.link_backlog);
            spec.link_backlog.is_none() && stored == Some(FIRST_LINK_BACKLOG)
        };
        match fleet.pairs.iter().position(is_dropped) {
            Some(i) if self.is_upgraded() && machine_version < 2 => Err(Refusal::invalid(
                &format!("pair[{i}].link_backlog"),
                "is stored, and this older `tandem` command would drop it; upgrade the command",
            )),
            _ => Ok(()),
        }
    }

    /// The stored route of that name, if it is a whole RabbitMQ vhost.
    fn vhost_route(&self, spec: &RouteSpec) -> Option<&RouteSpec> {
        let Route { spec: old, topic, .. } = self.routes.get(&spec.name)?;
        (topic.is_none() && !old.pairs.keys().any(|pair| self.is_rocketmq(pair))).then_some(old)
    }

    fn changes_pairs(&self, spec: &RouteSpec) -> bool {
        self.vhost_route(spec).is_some_and(|old| !old.pairs.keys().eq(spec.pairs.keys()))
    }

    fn admit_route(&self, spec: &RouteSpec, keep_vhost: bool) -> Result<(), Refusal> {
        let kept = self.routes.get(&spec.name).filter(|_| keep_vhost);
        let vhost = kept.map_or(&spec.vhost, |route| &route.spec.vhost);
        match self.vhost_route(spec).filter(|old| old.vhost != *vhost) {
            Some(old) => Err(Refusal::invalid("vhost", vhost_stays(old))),
            None => spec.pairs.keys().try_for_each(|pair| self.check_vhost(pair, vhost)),
        }
    }

    fn check_vhost(&self, pair: &PairName, vhost: &str) -> Result<(), Refusal> {
        if vhost == OWN_VHOST {
            return Err(Refusal::invalid("vhost", OWN_VHOST_REFUSAL));
        }
        let Some(stored) = self.pairs.get(pair).filter(|pair| pair.spec.sync != Sync::Off) else {
            return Ok(());
        };
        let placed = self.apps.index.placed.get(pair).into_iter().flat_map(BTreeMap::keys);
        let held: BTreeSet<&str> =
            placed.chain(stored.spec.topology.vhosts()).map(String::as_str).collect();
        if held.len() >= limits::VHOSTS && !held.contains(vhost) {
            return Err(Refusal::invalid("vhost", too_many_vhosts(pair, held.len() + 1)));
        }
        Ok(())
    }

    fn admit_fleet(&self, fleet: &FleetSpec, options: ApplyOptions) -> Result<(), Refusal> {
        let stored = self.pairs.values().map(|pair| &pair.spec).filter(|_| !options.prune);
        let pairs: BTreeMap<&PairName, &PairSpec> =
            stored.chain(&fleet.pairs).map(|spec| (&spec.name, spec)).collect();
        let mut problems = self.stranded_routes(fleet, options, &pairs);
        problems.extend(self.crowded_pairs(fleet, options, &pairs));
        if !options.overwrite {
            problems.extend(self.stranded_clusters(fleet));
        }
        problems.truncate(limits::PROBLEMS);
        if problems.is_empty() { Ok(()) } else { Err(Refusal::Invalid(problems)) }
    }

    /// The routes that the file would take away from their messages, or to a pair without their queues.
    fn stranded_routes(
        &self,
        fleet: &FleetSpec,
        options: ApplyOptions,
        pairs: &BTreeMap<&PairName, &PairSpec>,
    ) -> Vec<Problem> {
        // A new route takes the place of a pruned one of its vhost, unless another goes on reading that.
        let named: BTreeSet<_> = fleet.routes.iter().map(|spec| &spec.name).collect();
        let read: BTreeSet<_> = fleet
            .routes
            .iter()
            .flat_map(|it| it.pairs.keys().map(move |pair| (&it.vhost, pair)))
            .collect();
        let pruned = self
            .routes
            .values()
            .filter(|it| options.prune && it.from_file && !named.contains(&it.spec.name));
        let pruned: BTreeMap<&String, &RouteSpec> = pruned
            .filter_map(|route| self.vhost_route(&route.spec))
            .filter(|old| old.pairs.keys().any(|pair| !read.contains(&(&old.vhost, pair))))
            .map(|old| (&old.vhost, old))
            .collect();
        let problems = fleet.routes.iter().enumerate().filter_map(|(i, spec)| {
            let problem = |field, message| Some(Problem::new(format!("route[{i}].{field}"), message));
            if spec.vhost == OWN_VHOST {
                return problem("vhost", OWN_VHOST_REFUSAL.to_owned());
            }
            let replaced = pruned.get(&spec.vhost).filter(|_| !self.routes.contains_key(&spec.name));
            let old = self.vhost_route(spec).or(replaced.copied())?;
            if old.vhost != spec.vhost {
                return problem("vhost", vhost_stays(old));
            }
            // By clusters, since a pair may be renamed.
            let before: Vec<&PairSpec> =
                old.pairs.keys().filter_map(|name| Some(&self.pairs.get(name)?.spec)).collect();
            let after: Vec<&PairSpec> =
                spec.pairs.keys().filter_map(|name| pairs.get(name).copied()).collect();
            let is_kept = |pair: &&PairSpec, others: &[&PairSpec]| {
                let mut clusters = others.iter().flat_map(|other| &other.clusters);
                clusters.any(|cluster| pair.clusters.contains(cluster))
            };
            let stays = before.iter().all(|pair| is_kept(pair, &after))
                && after.iter().all(|pair| is_kept(pair, &before));
            let (name, on) = (&old.name, list(old.pairs.keys()));
            let message = format!(
                "the queues and messages of {name} are on {on}; take them along with `tandem route move {name} --to PAIR`, or add a pair with `tandem route set`, and then change the file"
            );
            problem("pairs", message).filter(|_| !stays)
        });
        problems.collect()
    }

    /// The clusters in use that the file would take out of their pairs.
    fn stranded_clusters(&self, fleet: &FleetSpec) -> Vec<Problem> {
        let problems = fleet.pairs.iter().enumerate().filter_map(|(i, spec)| {
            self.apps.index.placed.get(&spec.name).filter(|vhosts| !vhosts.is_empty())?;
            let left = self.clusters_of([&spec.name]).find(|cluster| {
                let is_in_use = !cluster.is_down() && !cluster.in_maintenance();
                is_in_use && !cluster.verdicts.is_empty() && !spec.clusters.contains(&cluster.spec.name)
            });
            let name: &ClusterName = &left?.spec.name;
            let message = format!(
                "would leave the messages on {name} unread; put it in maintenance until it is empty, or use --overwrite"
            );
            Some(Problem::new(format!("pair[{i}].clusters"), message))
        });
        problems.collect()
    }

    fn crowded_pairs(
        &self,
        fleet: &FleetSpec,
        options: ApplyOptions,
        pairs: &BTreeMap<&PairName, &PairSpec>,
    ) -> Vec<Problem> {
        let kept = self.routes.values().filter(|route| !(options.prune && route.from_file));
        let mut vhosts: BTreeMap<&PairName, BTreeSet<&String>> = pairs
            .iter()
            .filter(|(_, spec)| spec.sync != Sync::Off)
            .map(|(name, spec)| (*name, spec.topology.vhosts().collect()))
            .collect();
        for route in kept.map(|route| &route.spec).chain(&fleet.routes) {
            for pair in route.pairs.keys() {
                vhosts.entry(pair).and_modify(|vhosts| _ = vhosts.insert(&route.vhost));
            }
        }
        let crowded = vhosts.into_iter().filter(|(_, vhosts)| vhosts.len() > limits::VHOSTS);
        let problems = crowded.map(|(name, vhosts)| {
            let at = fleet.pairs.iter().position(|spec| spec.name == *name);
            let at = at.map(|i| format!("pair[{i}]")).unwrap_or_default();
            Problem::new(at, too_many_vhosts(name, vhosts.len()))
        });
        problems.collect()
    }
}

const OWN_VHOST_REFUSAL: &str = "is Tandem's own, and cannot be a route's";

fn vhost_stays(RouteSpec { name, vhost, .. }: &RouteSpec) -> String {
    format!(
        "the messages of {name} are in {vhost:?}, and `tandem route move` keeps its vhost; make a new route for another"
    )
}

fn too_many_vhosts(pair: &PairName, count: usize) -> String {
    let limit = limits::VHOSTS;
    format!(r#"{pair} would have {count} vhosts; the limit is {limit}, unless it has sync = "off""#)
}
