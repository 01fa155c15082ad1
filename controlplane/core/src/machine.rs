//! The state machine: applies one log entry, the same way on every node.

use crate::access::{Role, Token, TokenSpec};
use crate::command::{Command, Founding, Outcome, Proposal, Refusal, Ruling};
use crate::event::{EventKind, Journal, Subject};
use crate::limits;
use crate::names::{ClusterName, SiteName, TokenName};
use crate::receipts::Receipt;
use crate::state::{Order, State};
use crate::time::Revision;
use crate::verdict::Health;
use crate::words::{list, some};

impl State {
    /// Applies the entry at `index`. A refusal leaves the state as it was.
    pub fn apply(&mut self, index: Revision, proposal: Proposal) -> Result<Outcome, Refusal> {
        let Proposal { actor, at, note, ticket, if_revision, command } = proposal;
        // Before the condition: a conditional change has moved the revision by succeeding.
        if let Some(ticket) = ticket
            && let Some(receipt) = self.receipts.get(ticket.key)
        {
            if receipt.ticket != ticket {
                return Err(Refusal::invalid("request_id", "was already used for another change"));
            }
            return Ok(Outcome {
                revision: receipt.revision,
                repeated: true,
                ..Outcome::default()
            });
        }
        self.check_revision(if_revision)?;

        let order = Order { by: actor, at, note };
        let mut journal = Journal { revision: index, order, events: Vec::new(), changed: false };
        let mut outcome = self.run(command, &mut journal)?;
        if journal.changed {
            self.revision = index;
        }
        (outcome.revision, outcome.events) = (self.revision, journal.events);
        if let Some(ticket) = ticket {
            self.receipts.push(Receipt { ticket, revision: self.revision });
        }
        Ok(outcome)
    }

    /// What `proposal` would do, for an order about a pair, a cluster or a move. The routes, which
    /// may be many, are copied for a move alone.
    pub fn rehearse(&self, proposal: Proposal) -> Result<Outcome, Refusal> {
        let (sites, clusters, pairs, freeze) =
            (self.sites.clone(), self.clusters.clone(), self.pairs.clone(), self.freeze.clone());
        let (revision, machine_version) = (self.revision, self.machine_version);
        let mut copy =
            Self { revision, machine_version, sites, clusters, pairs, freeze, ..Self::default() };
        if let Command::Move(_) = proposal.command {
            (copy.routes, copy.moves, copy.apps) =
                (self.routes.clone(), self.moves.clone(), self.apps.clone());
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

    fn run(&mut self, command: Command, journal: &mut Journal) -> Result<Outcome, Refusal> {
        let mut outcome = Outcome::default();
        let may_move_traffic = !matches!(
            command,
            Command::SetRoute { .. }
                | Command::DeleteRoute(_)
                | Command::CreateToken(_)
                | Command::RevokeToken(_)
                | Command::SignOut(_)
                | Command::Apps(_)
                | Command::Move(_)
        );
        match command {
            Command::Found(founding) => self.found(founding, journal),
            Command::Apply(fleet, options) => {
                outcome = self.apply_fleet(fleet, options, journal)?
            }
            Command::SetRoute { spec, keep_vhost, keep_spread, as_move } => outcome
                .changes
                .extend(self.set_route(spec, keep_vhost, keep_spread, as_move, journal)?),
            Command::DeleteRoute(name) => outcome.changes.push(self.delete_route(&name, journal)?),
            Command::Judge(rulings) => {
                rulings.into_iter().for_each(|ruling| self.rule(ruling, journal))
            }
            Command::Return(due) => self.come_back(&due, journal),
            Command::Open(opening) => self.open_gate(&opening, journal),
            Command::Switch(order) => self.switch(&order, journal)?,
            Command::Maintenance(order) => self.set_maintenance(&order, journal)?,
            Command::Freeze(order) => self.set_freeze(&order, journal)?,
            Command::Drill(order) => self.drill(order, journal)?,
            Command::Pass(pass) => self.take_pass(pass, journal),
            Command::Rebalance(cluster) => self.rebalance(&cluster, journal)?,
            Command::Reset(scope) => self.reset(scope, journal)?,
            Command::Apps(order) => self.change_apps(order, journal)?,
            Command::Move(order) => self.change_moves(order, journal)?,
            Command::Scale(order) => outcome.warnings = self.scale(*order, journal)?,
            Command::CreateToken(spec) => self.create_token(spec, journal)?,
            Command::RevokeToken(name) => self.revoke_token(&name, journal)?,
            Command::SignOut(hash) => {
                _ = self.tokens.entry(hash).and_modify(|it| it.sign_outs += 1)
            }
            Command::BeginEpoch(epoch) => self.begin_epoch(epoch, journal),
            Command::SetLostNodes(nodes) => {
                journal.changed |= std::mem::replace(&mut self.lost_nodes, nodes) != self.lost_nodes
            }
            Command::Restore(restore) => self.restore(*restore, journal),
            Command::RaiseVersion(version) => self.raise_version(version, journal),
            Command::Detach(pair) => self.detach(&pair, journal)?,
            Command::EndCleanup { pair, since, left } => {
                self.end_cleanup(&pair, since, &left, journal)
            }
            Command::Record(events) => events.into_iter().for_each(|event| journal.push(event)),
        }
        if may_move_traffic {
            self.steer(journal);
        }
        Ok(outcome)
    }

    fn found(&mut self, founding: Founding, journal: &mut Journal) {
        // Each new leader proposes this until it sees it applied.
        if self.is_founded() {
            return;
        }
        (self.epoch, self.sites) = (founding.epoch, founding.sites);
        self.machine_version = founding.machine_version;
        for spec in founding.tokens {
            self.tokens
                .insert(spec.hash, Token { spec, created: journal.order.clone(), sign_outs: 0 });
        }
        let message = format!("founded in sites {}", list(self.sites.keys()));
        journal.record(EventKind::ControlPlane, Subject::default(), message);
    }

    /// The subject for an event about `cluster`, which its pair's history shows too.
    pub(crate) fn about(&self, cluster: &ClusterName, site: Option<&SiteName>) -> Subject {
        let pair = self.pair_of(cluster).map(|pair| pair.spec.name.clone());
        Subject { site: site.cloned(), cluster: Some(cluster.clone()), pair, route: None }
    }

    fn rule(&mut self, Ruling { cluster: name, site, verdict }: Ruling, journal: &mut Journal) {
        let subject = self.about(&name, Some(&site));
        // The fleet may have changed since the leader judged.
        let is_watched = self.sites.contains_key(&site) && !self.is_detached(&name);
        let Some(cluster) = self.clusters.get_mut(&name).filter(|_| is_watched) else {
            return;
        };
        let headline = cluster.headline().health;
        let committed = cluster.verdicts.entry(site.clone()).or_default();
        let before = std::mem::replace(&mut committed.verdict, verdict);
        let now = &committed.verdict;
        journal.changed |= before != *now;
        if before.health != now.health || committed.since.0 == 0 {
            committed.since = journal.order.at;
        }
        if before.summary() != now.summary() {
            let message = format!("{site} sees {name} {}; it was {}", now.summary(), before.health);
            journal.record(EventKind::Verdict, subject.clone(), message);
        }
        if !before.config_errors().eq(now.config_errors()) {
            let message = format!(
                "{site} sees configuration errors on {name}: {}",
                list(now.config_errors())
            );
            journal.record(EventKind::Verdict, subject, message);
        }
        let came_back = match (headline, cluster.headline().health) {
            (Health::Healthy | Health::Blocked, _) => false,
            (Health::Degraded, now) => now == Health::Healthy,
            (before, now) => before != now,
        };
        // Without Tandem's user, no pass could find out.
        let is_refusing = cluster.headline().health == Health::Unknown
            && cluster.headline().config_errors().any(|error| error.contains("ACCESS_REFUSED"));
        let was_lost = headline == Health::Down
            || self.lost_nodes.iter().any(|node| node.site == cluster.spec.site.as_str());
        if is_refusing && was_lost {
            self.take_for_wiped(&name, journal);
        }
        if came_back {
            self.needs_check(&name, journal.revision);
        }
    }

    fn create_token(&mut self, spec: TokenSpec, journal: &mut Journal) -> Result<(), Refusal> {
        if self.tokens.values().any(|token| token.spec.name == spec.name) {
            return Err(Refusal::Exists(format!("a token named {} exists", spec.name)));
        }
        if self.tokens.contains_key(&spec.hash) {
            return Err(Refusal::Exists("another token has that secret".into()));
        }
        if self.tokens.len() >= limits::TOKENS {
            return Err(Refusal::invalid(
                "name",
                format!("the limit is {} tokens", limits::TOKENS),
            ));
        }
        let mut message = format!("created token {} with role {}", spec.name, spec.role);
        if !spec.applications.is_empty() {
            message += &format!(", for {}", some(&spec.applications));
        }
        journal.record_order(EventKind::Token, Subject::default(), message);
        self.tokens.insert(spec.hash, Token { spec, created: journal.order.clone(), sign_outs: 0 });
        Ok(())
    }

    fn revoke_token(&mut self, name: &TokenName, journal: &mut Journal) -> Result<(), Refusal> {
        let specs = || self.tokens.values().map(|token| &token.spec);
        let hash = specs()
            .find(|spec| spec.name == *name)
            .ok_or_else(|| Refusal::missing("token", name))?
            .hash;
        if !specs().any(|spec| spec.role == Role::Admin && spec.name != *name) {
            return Err(Refusal::Unsafe(format!(
                "{name} is the last admin token; create another first"
            )));
        }
        self.tokens.remove(&hash);
        self.note_revoked([hash]);
        journal.record_order(EventKind::Token, Subject::default(), format!("revoked token {name}"));
        Ok(())
    }
}
