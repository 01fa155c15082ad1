//! The commands that enter the log, and their outcomes.

use std::collections::BTreeMap;

use super::State;
use super::applied_requests::RequestId;
use super::reset::ResetScope;
use super::sealing::Reseal;
use crate::apps::{AppCommand, Approval, IssueKey};
use crate::base::{
    ClusterName, Epoch, PairName, Problem, Revision, RouteName, SiteName, Timestamp, TokenName,
};
use crate::failover::{DrillCommand, EndSwitchover, FreezeCommand, Return, SwitchCommand};
use crate::fleet::{
    BacklogStep, CopyStep, MaintenanceCommand, MoveCommand, Pass, PassPart, SiteRole,
};
use crate::health::VerdictChange;
use crate::history::Event;
use crate::scaling::ScaleCommand;
use crate::spec::{ApplyOptions, Change, FleetSpec, RouteSpec, TlsMode};
use crate::tokens::{TokenHash, TokenSpec};

/// One log entry: a command, with who gave it and the conditions for applying it.
#[derive(Clone, Debug, PartialEq)]
pub struct Proposal {
    /// Who gave the command: a token's name, or "node NAME".
    pub actor: String,
    /// When the command was proposed.
    pub at: Timestamp,
    /// The operator's reason. It may be empty.
    pub note: String,
    /// Identifies the request if the caller may retry it.
    pub request_id: Option<RequestId>,
    /// If set, the command is refused unless the state is at this revision.
    pub if_revision: Option<Revision>,
    /// The change to make.
    pub command: Command,
}

/// A change to the state.
#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    /// Sets up a new control plane. This is the first entry.
    Bootstrap(Bootstrap),
    /// Makes the fleet match a file.
    Apply(FleetSpec, ApplyOptions),
    /// Creates or changes a route without a fleet file.
    SetRoute {
        /// The route.
        spec: RouteSpec,
        /// Whether an existing route keeps its vhost.
        keep_vhost: bool,
        /// Whether an existing route keeps its spread.
        keep_spread: bool,
        /// Whether a change to the pairs of a whole-vhost route is made by a move, as it is for a topic.
        as_move: bool,
    },
    /// Deletes a route without a fleet file.
    DeleteRoute(RouteName),
    /// Records changed verdicts, which may cause a failover.
    RecordVerdicts(Vec<VerdictChange>),
    /// Ends a failover whose stable period is over.
    Return(Return),
    /// Ends the switchover of a single-active pair.
    EndSwitchover(EndSwitchover),
    /// Switches a pair by hand.
    Switch(SwitchCommand),
    /// Starts or ends maintenance.
    Maintenance(MaintenanceCommand),
    /// Stops or resumes automatic moves.
    Freeze(FreezeCommand),
    /// Starts, advances or ends a drill.
    Drill(DrillCommand),
    /// Records what a pass over a pair has planned or found.
    Pass(Pass),
    /// Records that a cluster's queue leaders are to be spread evenly.
    Rebalance(ClusterName),
    /// Makes edges rebuild their connections.
    Reset(ResetScope),
    /// Changes applications, their access, keys or limits.
    Apps(AppCommand),
    /// Starts, advances or ends moves.
    Move(MoveCommand),
    /// Starts, advances or ends the move of a cluster's backlog.
    Backlog(ClusterName, BacklogStep),
    /// Starts, advances or ends the recovery of a cluster's protected queues, or records the state of their copies.
    Copies(ClusterName, CopyStep),
    /// Changes a RocketMQ cluster's brokers.
    Scale(Box<ScaleCommand>),
    /// Creates a token.
    CreateToken(TokenSpec),
    /// Revokes a token.
    RevokeToken(TokenName),
    /// Ends a token's sessions in the console.
    SignOut(TokenHash),
    /// Records that nodes have accepted these tokens.
    RecordTokenUse(Vec<TokenHash>),
    /// Uses another seal key.
    Reseal(Reseal),
    /// Adds events to the history for what a node did outside the log.
    RecordEvents(Vec<Event>),
    /// Moves the state into the new epoch that the nodes have begun.
    BeginEpoch(Epoch),
    /// Sets the list of nodes that a recovery has removed and that have not been replaced.
    SetLostNodes(Vec<LostNode>),
    /// Replaces the state with a backup's.
    Restore(Box<Restore>),
    /// Raises the machine version to one that every member supports.
    RaiseVersion(u32),
    /// Stops all work on a pair's brokers, and starts the removal of Tandem's objects from them.
    Detach(PairName),
    /// Ends a cleanup, unless more has been added to it.
    EndCleanup {
        /// The pair that the cleanup is stored under.
        pair: PairName,
        /// The revision at which the cleanup was last added to.
        since: Revision,
        /// Why the cleanup is abandoned. It is empty if the cleanup is complete.
        abandon_reason: String,
    },
}

impl Command {
    /// Whether the failover must be decided anew after it.
    pub(super) fn may_move_traffic(&self) -> bool {
        !matches!(
            self,
            Self::SetRoute { .. }
                | Self::DeleteRoute(_)
                | Self::CreateToken(_)
                | Self::RevokeToken(_)
                | Self::SignOut(_)
                | Self::RecordTokenUse(_)
                | Self::Reseal(_)
                | Self::Apps(_)
                | Self::Move(_)
        )
    }

    /// Returns the command as the caller requested it, without the measurements or random values that the proposing
    /// node added. A retry gets new ones, but must count as the same change. Returns `None` for a kind of command to
    /// which nothing is added.
    pub fn as_requested(&self) -> Option<Self> {
        match self {
            Self::Apps(AppCommand::Approve(approval)) => {
                Some(Self::Apps(AppCommand::Approve(Approval {
                    id: approval.id,
                    ..Approval::default()
                })))
            }
            Self::Apps(AppCommand::IssueKey(issue)) => {
                Some(Self::Apps(AppCommand::IssueKey(IssueKey { hash: [0; 36], ..issue.clone() })))
            }
            Self::Move(command) => {
                let mut command = command.clone();
                if let MoveCommand::Start { loads, .. } | MoveCommand::Drain { loads, .. } =
                    &mut command
                {
                    loads.clear();
                }
                Some(Self::Move(command))
            }
            Self::Pass(pass) => Some(Self::Pass(Pass {
                as_of: 0,
                part: PassPart::recording(Vec::new()),
                ..pass.clone()
            })),
            Self::Reseal(reseal) => {
                Some(Self::Reseal(Reseal { secrets: Vec::new(), ..reseal.clone() }))
            }
            Self::Scale(command) => Some(Self::Scale(Box::new(command.as_requested()))),
            _ => None,
        }
    }
}

/// The command to replace the state with a backup's.
#[derive(Clone, Debug, PartialEq)]
pub struct Restore {
    /// The epoch that the restore begins.
    pub epoch: Epoch,
    /// The backup's state.
    pub state: State,
    /// The backup's events that the history lacks.
    pub history: Vec<Event>,
}

/// A node that a recovery has removed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LostNode {
    /// The node's name.
    pub name: String,
    /// The node's site.
    pub site: String,
    /// The address at which its peers reached it.
    pub address: String,
    /// Whether the node was a witness, which only votes.
    pub witness: bool,
}

/// What the control plane starts with.
#[derive(Clone, Debug, PartialEq)]
pub struct Bootstrap {
    /// The first epoch.
    pub epoch: Epoch,
    /// The sites that have nodes.
    pub sites: BTreeMap<SiteName, SiteRole>,
    /// The initial machine version.
    pub machine_version: u32,
    /// The first tokens.
    pub tokens: Vec<TokenSpec>,
}

/// What an accepted command did.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    /// The state's revision after the command.
    pub revision: Revision,
    /// Whether the command was a retry of one that had already been applied.
    pub repeated: bool,
    /// What changed in the fleet.
    pub changes: Vec<Change>,
    /// Warnings about what is allowed but unwise.
    pub warnings: Vec<Problem>,
    /// The events to add to the history.
    pub events: Vec<Event>,
}

impl Command {
    /// Returns the machine version that a node needs to apply this command.
    pub fn machine_version(&self) -> u32 {
        match self {
            Self::Bootstrap(bootstrap) => bootstrap.machine_version,
            Self::RaiseVersion(version) => *version,
            Self::Restore(restore) => restore.state.fleet.machine_version(),
            Self::Detach(_) | Self::EndCleanup { .. } | Self::SetRoute { as_move: true, .. } => 2,
            Self::SignOut(_) | Self::SetLostNodes(_) | Self::Backlog(..) | Self::Copies(..) => 2,
            Self::Apps(AppCommand::SetWebhook(Some(webhook))) if webhook.url.is_empty() => 2,
            Self::Apps(AppCommand::RevokeKeys(_) | AppCommand::RecordKeyUse(_)) => 2,
            Self::RecordTokenUse(_) | Self::Reseal(_) => 2,
            Self::CreateToken(TokenSpec { lifetime: Some(_), .. }) => 2,
            Self::Apps(AppCommand::IssueKey(IssueKey { lifetime: Some(_), .. })) => 2,
            Self::Pass(pass) => pass.machine_version(),
            Self::Apply(fleet, _)
                if fleet
                    .clusters
                    .iter()
                    .any(|it| it.tls != TlsMode::Off || it.makes_quorum_queues)
                    || fleet.pairs.iter().any(|pair| {
                        !pair.ordered_topics.is_empty()
                            || !pair.protect.is_empty()
                            || pair.recover_after != Default::default()
                    }) =>
            {
                2
            }
            // No wildcard: an older node cannot apply a new command, so each must state its version.
            Self::Apply(..)
            | Self::SetRoute { .. }
            | Self::DeleteRoute(_)
            | Self::RecordVerdicts(_)
            | Self::Return(_)
            | Self::EndSwitchover(_)
            | Self::Switch(_)
            | Self::Maintenance(_)
            | Self::Freeze(_)
            | Self::Drill(_)
            | Self::Rebalance(_)
            | Self::Reset(_)
            | Self::Apps(_)
            | Self::Move(_)
            | Self::Scale(_)
            | Self::CreateToken(_)
            | Self::RevokeToken(_)
            | Self::RecordEvents(_)
            | Self::BeginEpoch(_) => 1,
        }
    }
}
