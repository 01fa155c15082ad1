//! The replicated state, and the commands that change it.
//!
//! The state is made of areas, each with private fields: [`Fleet`], [`Failover`], [`Applications`] and [`Tokens`].
//! Each RocketMQ cluster of the fleet also has a [`BrokerRegistry`](crate::scaling::BrokerRegistry) for scaling.
//! Callers get only shared references to the areas, so [`State::apply`] is the only way to change anything. It hands
//! each command to its area. Commands that span several areas are implemented in this module.

mod admission;
mod applied_requests;
mod apply;
mod command;
mod epoch;
mod fleet_commands;
mod fleet_plan;
mod rebalance;
mod reset;
mod sealing;

use std::collections::BTreeMap;

use crate::apps::Applications;
use crate::base::{Epoch, Refusal, Revision, limits};
use crate::failover::{Directions, Failover};
use crate::fleet::{Fleet, Pair};
use crate::tokens::Tokens;
pub use applied_requests::{AppliedRequest, AppliedRequests, RequestId};
pub use command::{Bootstrap, Command, LostNode, Outcome, Proposal, Restore};
pub use epoch::RestoredCredentials;
pub use fleet_plan::FleetPlan;
pub use reset::ResetScope;
pub use sealing::{Reseal, Resealed, Sealing};

/// The fields of a [`State`], as a snapshot stores them.
#[derive(Debug, Default)]
pub struct StoredState {
    /// The current epoch. Its number is zero until the control plane is bootstrapped.
    pub epoch: Epoch,
    /// The index of the last entry that changed anything.
    pub revision: Revision,
    /// The sites, clusters, pairs and routes.
    pub fleet: Fleet,
    /// Where each site's publishers go.
    pub failover: Failover,
    /// The applications, and their access.
    pub apps: Applications,
    /// The tokens for the API.
    pub tokens: Tokens,
    /// The seal key in use.
    pub sealing: Sealing,
    /// The latest resets, by the revision of each.
    pub resets: BTreeMap<Revision, ResetScope>,
    /// The nodes that a recovery has removed and that have not been replaced.
    pub lost_nodes: Vec<LostNode>,
    /// The latest requests, kept so that a retry is applied only once.
    pub applied_requests: AppliedRequests,
}

/// All that the control plane stores, except its history. Only [`State::apply`] changes it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    epoch: Epoch,
    revision: Revision,
    fleet: Fleet,
    failover: Failover,
    apps: Applications,
    tokens: Tokens,
    sealing: Sealing,
    resets: BTreeMap<Revision, ResetScope>,
    lost_nodes: Vec<LostNode>,
    applied_requests: AppliedRequests,
}

impl From<StoredState> for State {
    fn from(stored: StoredState) -> Self {
        let StoredState {
            epoch,
            revision,
            fleet,
            failover,
            apps,
            tokens,
            sealing,
            resets,
            lost_nodes,
            applied_requests,
        } = stored;
        Self {
            epoch,
            revision,
            fleet,
            failover,
            apps,
            tokens,
            sealing,
            resets,
            lost_nodes,
            applied_requests,
        }
    }
}

impl State {
    /// Returns the current epoch. Its number is zero until the control plane is bootstrapped.
    pub fn epoch(&self) -> &Epoch {
        &self.epoch
    }

    /// Returns the index of the last entry that changed anything.
    pub fn revision(&self) -> Revision {
        self.revision
    }

    /// Returns the sites, clusters, pairs and routes.
    pub fn fleet(&self) -> &Fleet {
        &self.fleet
    }

    /// Returns the failover state, which says where each site's publishers go.
    pub fn failover(&self) -> &Failover {
        &self.failover
    }

    /// Returns the applications and their access.
    pub fn apps(&self) -> &Applications {
        &self.apps
    }

    /// Returns the tokens for the API.
    pub fn tokens(&self) -> &Tokens {
        &self.tokens
    }

    /// Returns the latest resets, by the revision of each.
    pub fn resets(&self) -> &BTreeMap<Revision, ResetScope> {
        &self.resets
    }

    /// Returns the nodes that a recovery has removed and that have not been replaced.
    pub fn lost_nodes(&self) -> &[LostNode] {
        &self.lost_nodes
    }

    /// Returns the latest requests, kept so that a retry is applied only once.
    pub fn applied_requests(&self) -> &AppliedRequests {
        &self.applied_requests
    }

    /// Whether the first entry has been applied.
    pub fn is_bootstrapped(&self) -> bool {
        self.epoch.number != 0
    }

    /// Returns the directions for `route`, for edges in `site`.
    pub fn directions(&self, route: &str, site: &str) -> Result<Directions<'_>, Refusal> {
        self.failover.directions(&self.fleet, route, site)
    }

    /// Returns everything that would keep `pair` from failing over now. The pair is ready if the list is empty.
    pub fn obstacles(&self, pair: &Pair) -> Vec<String> {
        self.failover.obstacles(&self.fleet, pair)
    }

    /// Returns what is wrong with `pair`, given the `findings` about its topology. Each cause is there once.
    pub fn diagnose(
        &self,
        pair: &Pair,
        findings: Vec<crate::fleet::Finding>,
    ) -> Vec<crate::failover::Diagnosis> {
        self.failover.diagnose(&self.fleet, pair, findings)
    }

    /// Returns a copy with only what decides a failover. The copy is cheap however many routes and applications
    /// there are.
    fn without_routes(&self) -> Self {
        let (fleet, failover) = (self.fleet.without_routes(), self.failover.clone());
        Self { revision: self.revision, fleet, failover, ..Self::default() }
    }

    /// Returns the copy on which a node decides failovers by itself while nothing can be committed to the log.
    /// `has_stayed_up` says whether the node knows that a cluster was only out of the other sites' reach.
    pub(crate) fn overlay_copy(
        &self,
        has_stayed_up: impl Fn(&crate::fleet::Cluster) -> bool,
    ) -> Self {
        let mut copy = self.without_routes();
        copy.fleet.mark_unobserved_unfilled(has_stayed_up);
        copy
    }

    /// Whether two states would decide the same failovers, whatever their revisions.
    pub(crate) fn has_same_pairs(&self, other: &Self) -> bool {
        self.fleet == other.fleet && self.failover == other.failover
    }

    /// Panics if the state is one that no sequence of commands should lead to. It takes time in proportion to the
    /// state, so only the tests and the simulator call it, after every entry.
    pub fn check_invariants(&self) {
        self.fleet.check_invariants();
        self.failover.check_invariants(&self.fleet, self.revision);
        self.apps.check_invariants(&self.fleet);
        self.tokens.check_invariants();
        assert!(self.fleet.routes().values().all(|route| route.revision <= self.revision));
        assert!(self.resets.len() <= limits::RESETS);
    }
}
