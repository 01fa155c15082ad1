//! The fleet commands that also change other areas: applying a fleet file, deleting a route and detaching a pair.

use super::State;
use super::command::Outcome;
use super::fleet_plan::FleetPlan;
use crate::base::{PairName, Refusal, RouteName};
use crate::history::Journal;
use crate::spec::{Action, ApplyOptions, Change, FleetObject, FleetSpec, ObjectKind};

impl State {
    /// Returns the plan that [`Self::apply_fleet`] would make.
    pub(super) fn plan_as_applied(
        &self,
        file: &FleetSpec,
        options: ApplyOptions,
    ) -> Result<FleetPlan, Refusal> {
        let mut file = file.clone();
        self.fleet.disable_rocketmq_federation(&mut file);
        self.plan(&file, options)
    }

    pub(super) fn apply_fleet(
        &mut self,
        mut file: FleetSpec,
        options: ApplyOptions,
        journal: &mut Journal,
    ) -> Result<Outcome, Refusal> {
        self.fleet.disable_rocketmq_federation(&mut file);
        let FleetPlan { changes, warnings } = self.plan(&file, options)?;
        // Nothing below can fail, which makes the change atomic.
        if self.fleet.machine_version() >= 2 {
            for (pair, clusters) in self.fleet.clusters_released_by(&file, options) {
                self.fleet.begin_cleanup(pair, clusters, journal);
            }
        }
        for site in file.sites {
            self.fleet.declare_site(site);
        }
        for spec in file.clusters {
            let password = file.passwords.remove(&spec.name);
            self.fleet.put_cluster(spec, password);
        }
        for spec in file.pairs {
            self.failover.put_pair(&self.fleet, &spec, journal);
            self.fleet.put_pair(spec, journal);
        }
        for spec in file.routes {
            self.fleet.put_file_route(spec, journal);
        }
        for change in changes.iter().filter(|change| change.action == Action::Remove) {
            self.failover.remove(&self.fleet, change.kind, &change.name, journal);
            self.apps.remove(change.kind, &change.name);
            self.fleet.remove(change.kind, &change.name);
        }
        self.fleet.assign_broker_aliases();
        self.fleet.record_changes(&changes, journal);
        Ok(Outcome { changes, warnings, ..Outcome::default() })
    }

    /// Deletes a route that no fleet file made. A file's route must be removed from the file, because the next
    /// `apply` would bring it back. A topic's exchange and queues stay on the brokers.
    pub(super) fn delete_route(
        &mut self,
        name: &RouteName,
        journal: &mut Journal,
    ) -> Result<Change, Refusal> {
        let route = self.fleet.route(name.as_str())?;
        if route.from_file {
            return Err(Refusal::Unsafe(format!(
                "a fleet file made route {name}: remove it there, and apply with --prune"
            )));
        }
        let change = route.spec.removal();
        if route.topic.is_some() {
            self.apps.remove_topic(&self.fleet, name, journal)?;
        } else {
            self.fleet.check_not_moving(name)?;
        }
        self.fleet.remove(ObjectKind::Route, name.as_str());
        self.fleet.record_changes(std::slice::from_ref(&change), journal);
        Ok(change)
    }

    pub(super) fn detach(&mut self, name: &PairName, journal: &mut Journal) -> Result<(), Refusal> {
        self.failover.end_drill(self.fleet.check_detach(name)?, "the pair was detached", journal);
        self.fleet.detach(name, journal)
    }
}
