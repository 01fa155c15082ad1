//! The state machine: applies one log entry, the same way on every node.

use super::State;
use super::applied_requests::AppliedRequest;
use super::command::{Bootstrap, Command, Outcome, Proposal};
use crate::base::{Attribution, Refusal, Revision, list};
use crate::fleet::{Cluster, Fleet};
use crate::history::{EventKind, Journal, Subject};

impl State {
    /// Applies the log entry at `index`. A refusal leaves the state unchanged.
    pub fn apply(&mut self, index: Revision, proposal: Proposal) -> Result<Outcome, Refusal> {
        let Proposal { actor, at, note, request_id, if_revision, command } = proposal;
        // A retry is recognised before `if_revision` is checked, because the first attempt has already changed the
        // revision.
        if let Some(request_id) = request_id
            && let Some(applied) = self.applied_requests.get(request_id.key)
        {
            if applied.request_id != request_id {
                return Err(Refusal::invalid("request_id", "was already used for another change"));
            }
            return Ok(Outcome {
                revision: applied.revision,
                repeated: true,
                ..Outcome::default()
            });
        }
        self.check_revision(if_revision)?;

        let attribution = Attribution { by: actor, at, note };
        let mut journal = Journal { revision: index, attribution, ..Journal::default() };
        let mut outcome = self.dispatch(command, &mut journal)?;
        if journal.has_changed {
            self.revision = index;
        }
        (outcome.revision, outcome.events) = (self.revision, journal.events);
        if let Some(request_id) = request_id {
            self.applied_requests.push(AppliedRequest { request_id, revision: self.revision });
        }
        Ok(outcome)
    }

    /// Returns what `proposal` would do, without changing anything. It works only for commands about a pair, a
    /// cluster, a move or an application.
    pub fn dry_run(&self, proposal: Proposal) -> Result<Outcome, Refusal> {
        let mut copy = self.without_routes();
        // There may be many routes and applications, so they are copied only where they matter.
        match proposal.command {
            Command::Move(_) => copy.fleet = self.fleet.clone(),
            Command::Apps(_) => (copy.fleet, copy.apps) = (self.fleet.clone(), self.apps.clone()),
            _ => {}
        }
        copy.apply(self.revision + 1, proposal)
    }

    /// Refuses if `expected` is given and is not the current revision.
    pub fn check_revision(&self, expected: Option<Revision>) -> Result<(), Refusal> {
        match expected {
            Some(expected) if expected != self.revision => {
                Err(Refusal::Stale { expected, actual: self.revision })
            }
            _ => Ok(()),
        }
    }

    fn dispatch(&mut self, command: Command, journal: &mut Journal) -> Result<Outcome, Refusal> {
        let mut outcome = Outcome::default();
        let may_move_traffic = command.may_move_traffic();
        match command {
            Command::Bootstrap(bootstrap) => self.bootstrap(bootstrap, journal),
            Command::Apply(fleet, options) => {
                outcome = self.apply_fleet(fleet, options, journal)?
            }
            Command::SetRoute { spec, keep_vhost, keep_spread, as_move } => outcome
                .changes
                .extend(self.fleet.set_route(spec, keep_vhost, keep_spread, as_move, journal)?),
            Command::DeleteRoute(name) => outcome.changes.push(self.delete_route(&name, journal)?),
            Command::RecordVerdicts(changes) => {
                let lost = Vec::from_iter(self.lost_nodes.iter().map(|node| node.site.as_str()));
                changes
                    .into_iter()
                    .for_each(|change| self.fleet.record_verdict(change, &lost, journal))
            }
            Command::Return(due) => self.failover.apply_return(&self.fleet, &due, journal),
            Command::EndSwitchover(command) => {
                self.failover.end_switchover(&self.fleet, &command, journal)
            }
            Command::Switch(command) => self.failover.switch(&self.fleet, &command, journal)?,
            Command::Maintenance(command) => {
                let check = |fleet: &Fleet, after: &Cluster| {
                    self.failover.check_usable_cluster_remains(fleet, after)
                };
                self.fleet.set_maintenance(&command, check, journal)?
            }
            Command::Freeze(command) => self.failover.set_freeze(&self.fleet, &command, journal)?,
            Command::Drill(command) => {
                self.failover.apply_drill_command(&self.fleet, command, journal)?
            }
            Command::Pass(pass) => self.fleet.apply_pass(pass, journal),
            Command::Rebalance(cluster) => self.rebalance(&cluster, journal)?,
            Command::Reset(scope) => self.reset(scope, journal)?,
            Command::Apps(command) => self.apps.apply(&mut self.fleet, command, journal)?,
            Command::Move(command) => self.fleet.apply_move_command(command, journal)?,
            Command::Backlog(cluster, step) => {
                self.fleet.apply_backlog_step(&cluster, step, journal)?
            }
            Command::Copies(cluster, step) => {
                self.fleet.apply_copy_step(&cluster, step, journal)?
            }
            Command::Scale(command) => {
                outcome.warnings = self.fleet.apply_scale_command(*command, journal)?
            }
            Command::CreateToken(spec) => self.tokens.create(spec, journal)?,
            Command::RevokeToken(name) => self.tokens.revoke(&name, journal)?,
            Command::SignOut(hash) => self.tokens.sign_out(hash, journal),
            Command::RecordTokenUse(hashes) => self.tokens.record_use(&hashes, journal),
            Command::Reseal(reseal) => self.reseal(reseal, journal),
            Command::BeginEpoch(epoch) => self.begin_epoch(epoch, journal),
            Command::SetLostNodes(nodes) => {
                journal.has_changed |=
                    std::mem::replace(&mut self.lost_nodes, nodes) != self.lost_nodes
            }
            Command::Restore(restore) => self.restore(*restore, journal),
            Command::RaiseVersion(version) => self.fleet.raise_version(version, journal),
            Command::Detach(pair) => self.detach(&pair, journal)?,
            Command::EndCleanup { pair, since, abandon_reason } => {
                self.fleet.end_cleanup(&pair, since, &abandon_reason, journal)
            }
            Command::RecordEvents(events) => {
                events.into_iter().for_each(|event| journal.push(event))
            }
        }
        if may_move_traffic {
            self.fleet.review_copies(journal);
        }
        self.propagate_changes(journal);
        if may_move_traffic {
            self.failover.evaluate(&self.fleet, journal);
        }
        Ok(outcome)
    }

    /// Passes on the changes that one area has noted in the journal for another area.
    fn propagate_changes(&mut self, journal: &mut Journal) {
        self.apps.mark_logins_changed(std::mem::take(&mut journal.stale_logins), journal.revision);
        for pair in std::mem::take(&mut journal.redirected) {
            self.failover.touch_directions(&pair, journal.revision);
        }
        // A node of the first release would not remember revoked credentials, and every node must have the same
        // state.
        if self.fleet.is_upgraded() {
            self.tokens.remember_revoked(journal.revoked.drain(..));
        }
    }

    fn bootstrap(&mut self, bootstrap: Bootstrap, journal: &mut Journal) {
        // Each new leader proposes this until it sees it applied.
        if self.is_bootstrapped() {
            return;
        }
        self.epoch = bootstrap.epoch;
        self.fleet.bootstrap(bootstrap.sites, bootstrap.machine_version);
        bootstrap.tokens.into_iter().for_each(|spec| self.tokens.insert(spec, journal));
        let message = format!("founded in sites {}", list(self.fleet.sites().keys()));
        journal.record(EventKind::ControlPlane, Subject::default(), message);
    }
}
