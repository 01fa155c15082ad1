//! What enters the log, and what comes of it.

use std::collections::BTreeMap;

use crate::access::{TokenHash, TokenSpec};
use crate::apps::{AppOrder, Approval, Issue};
use crate::drill::DrillOrder;
use crate::event::Event;
use crate::fleet::{ApplyOptions, Change, FleetSpec, Problem, RouteSpec};
use crate::gate::Opening;
use crate::moves::MoveOrder;
use crate::names::{BrokerName, ClusterName, PairName, RouteName, SiteName, TokenName};
use crate::readiness::Pass;
use crate::receipts::Ticket;
use crate::reset::ResetScope;
use crate::scaling::ScaleOrder;
use crate::state::LostNode;
use crate::state::{SiteRole, State};
use crate::time::{Epoch, Revision, Timestamp};
use crate::verdict::Verdict;

/// A command, with who gave it and on what terms.
#[derive(Clone, Debug, PartialEq)]
pub struct Proposal {
    /// A token's name, or "node NAME".
    pub actor: String,
    /// When it was proposed.
    pub at: Timestamp,
    /// The operator's reason, or empty.
    pub note: String,
    /// Set if the caller may retry.
    pub ticket: Option<Ticket>,
    /// Set if the command holds only while the state is at this revision.
    pub if_revision: Option<Revision>,
    /// What to do.
    pub command: Command,
}

/// A change to the state.
#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    /// The first entry.
    Found(Founding),
    /// Makes the fleet match a file.
    Apply(FleetSpec, ApplyOptions),
    /// Creates or changes a route, live.
    SetRoute {
        /// The route.
        spec: RouteSpec,
        /// Whether a route that exists keeps its own vhost.
        keep_vhost: bool,
        /// The same for its spread.
        keep_spread: bool,
        /// Whether a whole vhost gets other pairs by a move, as a topic does.
        as_move: bool,
    },
    /// Removes a route, live.
    DeleteRoute(RouteName),
    /// Commits changed verdicts, and so fails over.
    Judge(Vec<Ruling>),
    /// Ends a failover whose stable period is over.
    Return(Return),
    /// Ends the switchover of a single-active pair.
    Open(Opening),
    /// Switches a pair by hand.
    Switch(SwitchOrder),
    /// Starts or ends maintenance.
    Maintenance(MaintenanceOrder),
    /// Stops or resumes automatic moves.
    Freeze(FreezeOrder),
    /// Starts, moves on or ends a drill.
    Drill(DrillOrder),
    /// Commits what a pass over a pair plans, or has found.
    Pass(Pass),
    /// Records that a cluster's queue leaders are to be spread evenly.
    Rebalance(ClusterName),
    /// Makes edges rebuild their connections.
    Reset(ResetScope),
    /// Changes applications, their access, keys or limits.
    Apps(AppOrder),
    /// Starts, advances or ends moves.
    Move(MoveOrder),
    /// Changes a RocketMQ cluster's brokers.
    Scale(Box<ScaleOrder>),
    /// Creates a token.
    CreateToken(TokenSpec),
    /// Revokes a token.
    RevokeToken(TokenName),
    /// Ends a token's sessions in the console.
    SignOut(TokenHash),
    /// Adds to the history what a node did outside the log.
    Record(Vec<Event>),
    /// Follows the nodes into a new epoch.
    BeginEpoch(Epoch),
    /// Says which nodes a recovery has removed, and nobody has replaced.
    SetLostNodes(Vec<LostNode>),
    /// Replaces the state with a backup's.
    Restore(Box<Restore>),
    /// Puts a machine version in force that every member has.
    RaiseVersion(u32),
    /// Stops all work on a pair's brokers, and has Tandem's objects taken off them.
    Detach(PairName),
    /// Ends a cleanup, unless it has been added to.
    EndCleanup {
        /// The pair that it is stored under.
        pair: PairName,
        /// The entry that last added to it.
        since: Revision,
        /// Why it is given up, or empty if it is done.
        left: String,
    },
}

impl Command {
    /// What the caller asked for, if the proposing node has added what it measured or drew. A retry
    /// does that again, and is still the same change.
    pub fn as_asked(&self) -> Option<Self> {
        match self {
            Self::Apps(AppOrder::Approve(approval)) => {
                Some(Self::Apps(AppOrder::Approve(Approval {
                    id: approval.id,
                    ..Approval::default()
                })))
            }
            Self::Apps(AppOrder::Issue(issue)) => {
                Some(Self::Apps(AppOrder::Issue(Issue { hash: [0; 36], ..issue.clone() })))
            }
            Self::Move(order) => {
                let mut order = order.clone();
                if let MoveOrder::Start { loads, .. } | MoveOrder::Drain { loads, .. } = &mut order
                {
                    loads.clear();
                }
                Some(Self::Move(order))
            }
            Self::Scale(order) => Some(Self::Scale(Box::new(order.as_asked()))),
            _ => None,
        }
    }
}

/// See [`Command::Restore`].
#[derive(Clone, Debug, PartialEq)]
pub struct Restore {
    /// The epoch that it begins.
    pub epoch: Epoch,
    /// The backup's state.
    pub state: State,
    /// The backup's events that the history lacks.
    pub history: Vec<Event>,
}

/// What the control plane starts with.
#[derive(Clone, Debug, PartialEq)]
pub struct Founding {
    /// The first epoch.
    pub epoch: Epoch,
    /// The sites that have nodes.
    pub sites: BTreeMap<SiteName, SiteRole>,
    /// The machine version to begin at.
    pub machine_version: u32,
    /// The first tokens.
    pub tokens: Vec<TokenSpec>,
}

/// A new verdict.
#[derive(Clone, Debug, PartialEq)]
pub struct Ruling {
    /// What it is about.
    pub cluster: ClusterName,
    /// The observing site.
    pub site: SiteName,
    /// The verdict.
    pub verdict: Verdict,
}

/// A site's publishers go back to the cluster that they prefer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Return {
    /// The pair.
    pub pair: PairName,
    /// The site.
    pub site: SiteName,
    /// The revision at which the stable period began. If another has begun, nothing happens.
    pub stable_since: Revision,
}

/// See [`Command::Switch`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SwitchOrder {
    /// The pair.
    pub pair: PairName,
    /// One site's publishers, or all.
    pub site: Option<SiteName>,
    /// Where to, or `None` for each site's own cluster.
    pub to: Option<ClusterName>,
    /// Go ahead even if that cluster is known to be worse, or is not ready.
    pub force: bool,
    /// The operator's word that nothing of an earlier epoch can still publish.
    pub old_side_fenced: bool,
}

/// See [`Command::Maintenance`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MaintenanceOrder {
    /// The cluster.
    pub cluster: ClusterName,
    /// One broker, or the whole cluster.
    pub broker: Option<BrokerName>,
    /// Start, or end.
    pub on: bool,
    /// Go ahead even if no usable cluster is left.
    pub force: bool,
}

/// See [`Command::Freeze`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FreezeOrder {
    /// One pair, or all.
    pub pair: Option<PairName>,
    /// Freeze, or resume.
    pub on: bool,
}

/// What an accepted command did.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    /// The state's revision after it.
    pub revision: Revision,
    /// Whether this was a retry of a change that had been made.
    pub repeated: bool,
    /// What changed in the fleet.
    pub changes: Vec<Change>,
    /// What is allowed but unwise.
    pub warnings: Vec<Problem>,
    /// What goes into the history.
    pub events: Vec<Event>,
}

/// Why a command changed nothing.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    /// The request has mistakes.
    #[error("{}", problems(.0))]
    Invalid(Vec<Problem>),
    /// It would undo a later change.
    #[error("{}", problems(.0))]
    Conflict(Vec<Problem>),
    /// It names something that does not exist.
    #[error("{0}")]
    NotFound(String),
    /// It makes something that exists.
    #[error("{0}")]
    Exists(String),
    /// It would do harm.
    #[error("{0}")]
    Unsafe(String),
    /// The state is no longer at the revision that it was based on.
    #[error("the change was based on revision {expected}, but the revision is now {actual}")]
    Stale {
        /// What the caller gave.
        expected: Revision,
        /// What it is.
        actual: Revision,
    },
}

fn problems(problems: &[Problem]) -> String {
    let lines: Vec<String> = problems.iter().map(Problem::to_string).collect();
    lines.join("; ")
}

impl Refusal {
    pub(crate) fn missing(kind: &str, name: impl std::fmt::Display) -> Self {
        Self::NotFound(format!("no {kind} is named {:?}", name.to_string()))
    }

    /// One mistake, in `field`.
    pub fn invalid(field: &str, message: impl Into<String>) -> Self {
        Self::Invalid(vec![Problem::new(field, message)])
    }
}
