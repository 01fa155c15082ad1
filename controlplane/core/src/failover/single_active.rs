//! Single-active pairs: at most one cluster is open, and edges publish to it under a lease.
//!
//! Failover decides which cluster is wanted, as for any pair. A switchover then closes the open
//! cluster, waits until every lease on it must have expired, and only then opens the other.
//!
//! Nobody needs to know who holds leases. A lease runs from the moment when the edge asked for it,
//! and a node grants it only after checking, since that moment, that its state is up to date. So
//! every lease began before the log entry that closed the cluster.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Failover;
use crate::base::{ClusterName, PairName, Revision};
use crate::fleet::{Cluster, Fleet};
use crate::health::Health;
use crate::history::{EventKind, Journal, Subject};
use crate::spec::{Mode, PairSpec};

/// How long a lease lasts. This is long enough for an election, and for the edge to move to another
/// node.
pub const LEASE_DURATION: Duration = Duration::from_secs(3);

/// Which cluster of a single-active pair may be published to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ActiveCluster {
    /// The open cluster. It is `None` during a switchover.
    pub open: Option<ClusterName>,
    /// The switchover that is running, from the closing of one cluster to the opening of the next.
    pub switchover: Option<Switchover>,
}

/// A pause in publishing between closing one cluster and opening the next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Switchover {
    /// The cluster that was open.
    pub from: ClusterName,
    /// The revision of the log entry that closed that cluster.
    pub since: Revision,
    /// Whether the old cluster's consumers may finish first, which keeps the messages in order.
    pub should_drain: bool,
    /// Whether edges may hold leases on either cluster, and not only on `from`.
    pub leases_on_either_cluster: bool,
    /// Whether an operator must first record that the old side is fenced. After a restore or
    /// recovery, the old control plane may still be granting leases.
    pub needs_operator: bool,
}

/// A command that ends a switchover, so that the wanted cluster opens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EndSwitchover {
    /// The pair.
    pub pair: PairName,
    /// The revision at which the switchover began. The command does nothing if another switchover
    /// has begun since.
    pub since: Revision,
    /// Whether the old cluster was found empty.
    pub is_drained: bool,
}

impl Switchover {
    fn describe_lease_expiry(&self) -> String {
        let on = if self.leases_on_either_cluster { "either cluster" } else { self.from.as_str() };
        format!("the leases on {on} have run out")
    }
}

impl ActiveCluster {
    /// Returns a state with no open cluster, for a pair on which edges may hold unknown leases.
    pub(crate) fn closed(pair: &PairSpec, since: Revision, needs_operator: bool) -> Self {
        let switchover = pair.clusters.first().cloned().map(|from| Switchover {
            from,
            since,
            should_drain: false,
            leases_on_either_cluster: true,
            needs_operator,
        });
        Self { open: None, switchover }
    }

    /// Closes or opens a cluster to match `wanted`, as far as that is safe without waiting.
    pub(crate) fn move_towards(
        &mut self,
        wanted: Option<&ClusterName>,
        clusters: &BTreeMap<ClusterName, Cluster>,
        revision: Revision,
    ) {
        if let Some(from) = self.open.take_if(|open| Some(&*open) != wanted) {
            self.switchover = Some(Switchover {
                from,
                since: revision,
                should_drain: true,
                leases_on_either_cluster: false,
                needs_operator: false,
            });
        }
        // The closed cluster can reopen at once, because the old leases are for that same cluster.
        self.switchover.take_if(|switchover| {
            Some(&switchover.from) == wanted && !switchover.leases_on_either_cluster
        });
        match &mut self.switchover {
            None => self.open = wanted.cloned(),
            Some(switchover) => {
                let health =
                    clusters.get(&switchover.from).map(|cluster| cluster.overall_verdict().health);
                switchover.should_drain &=
                    matches!(health, Some(Health::Healthy | Health::Degraded));
            }
        }
    }

    /// Returns why publishing is paused, if it is.
    pub fn pause_reason(&self, is_rocketmq: bool) -> Option<String> {
        let switchover = self.switchover.as_ref()?;
        let until = match switchover {
            Switchover { needs_operator: true, .. } => {
                "an operator records that the old side is fenced".to_owned()
            }
            Switchover { should_drain: true, .. } if is_rocketmq => {
                format!("{} and it has drained", switchover.describe_lease_expiry())
            }
            _ => switchover.describe_lease_expiry(),
        };
        Some(format!("publishing is paused until {until}"))
    }
}

impl Failover {
    /// Returns the cluster on which an up-to-date node may grant a lease.
    pub fn leasable_cluster(&self, pair: &str) -> Option<&ClusterName> {
        self.pairs.get(pair)?.active.open.as_ref()
    }

    /// Ends the switchover that `command` names, unless it still waits for an operator.
    pub(crate) fn end_switchover(
        &mut self,
        fleet: &Fleet,
        command: &EndSwitchover,
        journal: &mut Journal,
    ) {
        let is_rocketmq = fleet.is_rocketmq(&command.pair);
        let Some(pair) = self.pairs.get_mut(&command.pair) else { return };
        let Some(switchover) = pair
            .active
            .switchover
            .take_if(|switchover| switchover.since == command.since && !switchover.needs_operator)
        else {
            return;
        };
        let backlog = match (command.is_drained, switchover.should_drain) {
            (true, _) => "it has drained",
            (false, true) if is_rocketmq => "it has not drained in time, so order is not kept",
            (false, true) => "each of its queues is read first",
            (false, false) => "what it holds waits there",
        };
        journal.record(
            EventKind::Switch,
            Subject::pair(&command.pair, None),
            format!("{}, and {backlog}", switchover.describe_lease_expiry()),
        );
    }

    /// Pauses every single-active pair until an operator records that the old side is fenced.
    pub(crate) fn pause_single_active_pairs(&mut self, fleet: &Fleet, revision: Revision) {
        for pair in fleet.pairs().values().filter(|pair| pair.spec.mode == Mode::SingleActive) {
            self.pair_mut(&pair.spec.name).active =
                ActiveCluster::closed(&pair.spec, revision, true);
        }
    }
}
