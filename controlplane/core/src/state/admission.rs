//! The checks that a caller's command must pass before it is proposed.
//!
//! They are not part of [`State::apply`]. If a later release made a check stricter there, replaying the log would
//! refuse a change that an earlier release had acknowledged.

use std::collections::{BTreeMap, BTreeSet};

use tandem_names::is_own_vhost;

use super::State;
use super::command::Command;
use crate::apps::AppCommand;
use crate::base::{ClusterName, PairName, Problem, Refusal, limits, list};
use crate::failover::FreezeCommand;
use crate::fleet::{MoveCommand, Route, V1_DEFAULT_LINK_BACKLOG};
use crate::spec::{ApplyOptions, FleetSpec, PairSpec, RouteSpec, Sync, TlsMode};

impl State {
    /// Refuses `command`, or rewrites it into a form that every node can apply.
    pub fn admit(&self, command: &mut Command) -> Result<(), Refusal> {
        match command {
            Command::Apply(fleet, options) => {
                if let Err(refusal) = self.admit_fleet(fleet, *options) {
                    // Plain mistakes in the file are reported first.
                    let mistakes =
                        self.plan_as_applied(fleet, ApplyOptions { overwrite: true, ..*options });
                    return mistakes.and(Err(refusal));
                }
                for pair in fleet.pairs.iter_mut().filter(|_| !self.fleet.is_upgraded()) {
                    pair.link_backlog.get_or_insert(V1_DEFAULT_LINK_BACKLOG);
                }
                Ok(())
            }
            Command::SetRoute { spec, keep_vhost, as_move, .. } => {
                *as_move = self.fleet.is_upgraded() || self.changes_pairs(spec);
                self.admit_route(spec, *keep_vhost)
            }
            Command::Apps(AppCommand::RequestAccess(access)) => {
                self.apps.check_permission_lengths(&self.fleet, access)
            }
            Command::Apps(AppCommand::Approve(approval)) => {
                let Ok(access) = self.apps.pending_request(approval.id) else { return Ok(()) };
                let (vhost, ..) = self.apps.additions(&self.fleet, access)?;
                approval.pair.iter().try_for_each(|pair| self.check_vhost(pair, &vhost))?;
                self.apps.check_permission_lengths(&self.fleet, access)
            }
            Command::Move(MoveCommand::Start { route, to, .. }) => self
                .fleet
                .routes()
                .get(route)
                .map_or(Ok(()), |it| self.check_vhost(to, &it.spec.vhost)),
            Command::Freeze(FreezeCommand { pair: None, frozen: false })
                if !self.fleet.is_upgraded() && self.failover.freeze().is_none() =>
            {
                match self.failover.frozen_pairs()[..] {
                    [] => Ok(()),
                    ref pairs => Err(Refusal::Unsafe(format!(
                        "these pairs are frozen one by one, so name each: {}",
                        list(pairs)
                    ))),
                }
            }
            _ => Ok(()),
        }
    }

    /// Whether `command` needs a higher machine version than is in force.
    pub fn is_too_new(&self, command: &Command) -> bool {
        // An older node would prune a pair and leave Tandem's objects on its brokers.
        let leaves_brokers = matches!(command, Command::Apply(fleet, options)
            if !self.fleet.is_upgraded() && !self.fleet.clusters_released_by(fleet, *options).is_empty());
        leaves_brokers || command.machine_version() > self.fleet.machine_version()
    }

    /// Refuses a fleet file that would drop a stored setting only because the caller is too old to export that
    /// setting. `machine_version` is the caller's.
    pub fn check_no_setting_dropped(
        &self,
        fleet: &FleetSpec,
        machine_version: u32,
    ) -> Result<(), Refusal> {
        if machine_version >= 2 || !self.fleet.is_upgraded() {
            return Ok(());
        }
        let of_pairs = fleet.pairs.iter().enumerate().filter_map(|(i, spec)| {
            let stored = &self.fleet.pairs().get(&spec.name)?.spec;
            if spec.link_backlog.is_none() && stored.link_backlog == Some(V1_DEFAULT_LINK_BACKLOG) {
                return Some(format!("pair[{i}].link_backlog"));
            }
            if spec.protect.is_empty() && !stored.protect.is_empty() {
                return Some(format!("pair[{i}].protect"));
            }
            (spec.ordered_topics.is_empty() && !stored.ordered_topics.is_empty())
                .then(|| format!("pair[{i}].ordered_topics"))
        });
        let of_clusters = fleet.clusters.iter().enumerate().filter_map(|(i, spec)| {
            let stored = &self.fleet.clusters().get(&spec.name)?.spec;
            if stored.makes_quorum_queues && !spec.makes_quorum_queues {
                return Some(format!("cluster[{i}].queue_type"));
            }
            (spec.tls == TlsMode::Off && stored.tls != TlsMode::Off)
                .then(|| format!("cluster[{i}].tls"))
        });
        of_pairs.chain(of_clusters).next().map_or(Ok(()), |field| {
            Err(Refusal::invalid(
                &field,
                "is stored, and this older `tandem` command would drop it; upgrade the command",
            ))
        })
    }

    /// Returns the stored route with the name of `spec`, if that route is a whole RabbitMQ vhost.
    fn vhost_route(&self, spec: &RouteSpec) -> Option<&RouteSpec> {
        let Route { spec: old, topic, .. } = self.fleet.routes().get(&spec.name)?;
        (topic.is_none() && !old.pairs.keys().any(|pair| self.fleet.is_rocketmq(pair)))
            .then_some(old)
    }

    fn changes_pairs(&self, spec: &RouteSpec) -> bool {
        self.vhost_route(spec).is_some_and(|old| !old.pairs.keys().eq(spec.pairs.keys()))
    }

    fn admit_route(&self, spec: &RouteSpec, keep_vhost: bool) -> Result<(), Refusal> {
        let kept = self.fleet.routes().get(&spec.name).filter(|_| keep_vhost);
        let vhost = kept.map_or(&spec.vhost, |route| &route.spec.vhost);
        match self.vhost_route(spec).filter(|old| old.vhost != *vhost) {
            Some(old) => Err(Refusal::invalid("vhost", vhost_change_message(old))),
            None => spec.pairs.keys().try_for_each(|pair| self.check_vhost(pair, vhost)),
        }
    }

    fn check_vhost(&self, pair: &PairName, vhost: &str) -> Result<(), Refusal> {
        if is_own_vhost(vhost) {
            return Err(Refusal::invalid("vhost", OWN_VHOST_REFUSAL));
        }
        let Some(stored) = self.fleet.pairs().get(pair).filter(|pair| pair.spec.sync != Sync::Off)
        else {
            return Ok(());
        };
        let placed = self.fleet.routes_on(pair).keys();
        let held: BTreeSet<&str> =
            placed.chain(stored.spec.topology.vhosts()).map(String::as_str).collect();
        if held.len() >= limits::VHOSTS && !held.contains(vhost) {
            return Err(Refusal::invalid("vhost", vhost_limit_message(pair, held.len() + 1)));
        }
        Ok(())
    }

    fn admit_fleet(&self, fleet: &FleetSpec, options: ApplyOptions) -> Result<(), Refusal> {
        let stored = self.fleet.pairs().values().map(|pair| &pair.spec).filter(|_| !options.prune);
        let pairs: BTreeMap<&PairName, &PairSpec> =
            stored.chain(&fleet.pairs).map(|spec| (&spec.name, spec)).collect();
        let mut problems = self.stranded_routes(fleet, options, &pairs);
        problems.extend(self.pairs_over_vhost_limit(fleet, options, &pairs));
        if !options.overwrite {
            problems.extend(self.stranded_clusters(fleet));
            problems.extend(self.reordered_keys(fleet));
            problems.extend(self.unrecovered_copies(fleet, options));
        }
        problems.truncate(limits::PROBLEMS);
        if problems.is_empty() { Ok(()) } else { Err(Refusal::Invalid(problems)) }
    }

    /// Finds the pairs that would lose their copies while those may be all that is left of some messages.
    fn unrecovered_copies(&self, fleet: &FleetSpec, options: ApplyOptions) -> Vec<Problem> {
        let problems = self.fleet.pairs().values().filter_map(|stored| {
            let cluster = stored.awaits_recovery()?;
            let at = fleet.pairs.iter().position(|spec| spec.name == stored.spec.name);
            let loses = at.map(|i| &fleet.pairs[i]).map_or(options.prune, |spec| {
                spec.clusters != stored.spec.clusters || spec.sync != Sync::Full
            });
            let message = format!(
                "would give up the copies of the messages on {cluster}; run `tandem backlog recover {cluster}` first, or use --overwrite"
            );
            loses.then(|| Problem::new(at.map(|i| format!("pair[{i}]")).unwrap_or_default(), message))
        });
        problems.collect()
    }

    /// Finds the pairs whose ordered topics would get other queues. Their producers see those of the first cluster.
    fn reordered_keys(&self, fleet: &FleetSpec) -> Vec<Problem> {
        let problems = fleet.pairs.iter().enumerate().filter_map(|(i, spec)| {
            let stored = &self.fleet.pairs().get(&spec.name)?.spec;
            let first = stored.clusters.first().filter(|it| spec.clusters.get(1) == Some(it))?;
            let mut brokers = self.fleet.clusters().get(first)?.registry.live();
            let topic = brokers.find_map(|(_, broker)| broker.ordered.first())?;
            let message = format!(
                "must keep {first} first, or the keys of {topic} would be reordered; to do it anyway, stop that topic's producers and use --overwrite"
            );
            Some(Problem::new(format!("pair[{i}].clusters"), message))
        });
        problems.collect()
    }

    /// Finds the routes that the file would take away from their messages, or put on a pair that lacks their queues.
    fn stranded_routes(
        &self,
        fleet: &FleetSpec,
        options: ApplyOptions,
        pairs: &BTreeMap<&PairName, &PairSpec>,
    ) -> Vec<Problem> {
        // A new route counts as replacing a pruned route of the same vhost, unless some route in the file still
        // reads that vhost on the old pairs.
        let named: BTreeSet<_> = fleet.routes.iter().map(|spec| &spec.name).collect();
        let read: BTreeSet<_> = fleet
            .routes
            .iter()
            .flat_map(|it| it.pairs.keys().map(move |pair| (&it.vhost, pair)))
            .collect();
        let pruned = self
            .fleet
            .routes()
            .values()
            .filter(|it| options.prune && it.from_file && !named.contains(&it.spec.name));
        let pruned: BTreeMap<&String, &RouteSpec> = pruned
            .filter_map(|route| self.vhost_route(&route.spec))
            .filter(|old| old.pairs.keys().any(|pair| !read.contains(&(&old.vhost, pair))))
            .map(|old| (&old.vhost, old))
            .collect();
        let problems = fleet.routes.iter().enumerate().filter_map(|(i, spec)| {
            let problem = |field, message| Some(Problem::new(format!("route[{i}].{field}"), message));
            if is_own_vhost(&spec.vhost) {
                return problem("vhost", OWN_VHOST_REFUSAL.to_owned());
            }
            let replaced = pruned.get(&spec.vhost).filter(|_| !self.fleet.routes().contains_key(&spec.name));
            let old = self.vhost_route(spec).or(replaced.copied())?;
            if old.vhost != spec.vhost {
                return problem("vhost", vhost_change_message(old));
            }
            // Pairs are compared by their clusters, because a pair may be renamed.
            let before: Vec<&PairSpec> =
                old.pairs.keys().filter_map(|name| Some(&self.fleet.pairs().get(name)?.spec)).collect();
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

    /// Finds the clusters that are in use and that the file would take out of their pairs.
    fn stranded_clusters(&self, fleet: &FleetSpec) -> Vec<Problem> {
        let problems = fleet.pairs.iter().enumerate().filter_map(|(i, spec)| {
            self.fleet.routes_on(&spec.name).keys().next()?;
            let left = self.fleet.clusters_of([&spec.name]).find(|cluster| {
                let is_in_use = !cluster.is_down() && !cluster.is_in_maintenance();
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

    fn pairs_over_vhost_limit(
        &self,
        fleet: &FleetSpec,
        options: ApplyOptions,
        pairs: &BTreeMap<&PairName, &PairSpec>,
    ) -> Vec<Problem> {
        let kept = self.fleet.routes().values().filter(|route| !(options.prune && route.from_file));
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
            Problem::new(at, vhost_limit_message(name, vhosts.len()))
        });
        problems.collect()
    }
}

const OWN_VHOST_REFUSAL: &str = "is Tandem's own, and a route cannot use it";

fn vhost_change_message(RouteSpec { name, vhost, .. }: &RouteSpec) -> String {
    format!(
        "the messages of {name} are in {vhost:?}, and `tandem route move` keeps its vhost; make a new route for another vhost"
    )
}

fn vhost_limit_message(pair: &PairName, count: usize) -> String {
    let limit = limits::VHOSTS;
    format!(r#"{pair} would have {count} vhosts; the limit is {limit}, unless it has sync = "off""#)
}
