//! Single-active pairs: at most one cluster is open, and edges publish to it under a lease.
//!
//! Failover decides which cluster is wanted, as for any pair. The gate then closes the open one,
//! waits until no lease on it can be left, and only then opens the other. Nobody needs to know who
//! holds leases: a lease runs from when the edge asked, and is granted only by a node that has
//! since made sure that it is up to date. So each began before the entry that closed the gate.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::event::{EventKind, Journal, Subject};
use crate::fleet::{Mode, PairSpec};
use crate::names::{ClusterName, PairName};
use crate::state::{Cluster, State};
use crate::time::{Revision, Tick};
use crate::verdict::Health;

/// How long a lease lasts. It outlasts an election and a move to another node.
pub const LEASE: Duration = Duration::from_secs(3);
/// How long a closed gate waits. The margin lets an edge's clock run 10 % slower than a node's.
const LEASE_WAIT: Duration = Duration::from_millis(3_300);
/// How long after its leases a RocketMQ cluster must be found empty, for the last sends to show.
const COUNT_LAG: Duration = Duration::from_millis(5_500);
/// How long publishing to RocketMQ stays paused for the old cluster's consumers. An edge reads each
/// RabbitMQ queue on the old cluster first, so there nothing waits for them.
const DRAIN_LIMIT: Duration = Duration::from_secs(60);

/// Which cluster of a single-active pair may be published to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Gate {
    /// The open cluster. It is `None` while `closing` is set.
    pub open: Option<ClusterName>,
    /// Set from the closing of one cluster to the opening of the next.
    pub closing: Option<Closing>,
}

/// A switchover under way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Closing {
    /// The cluster that was open.
    pub from: ClusterName,
    /// The entry that closed it.
    pub since: Revision,
    /// Whether its consumers get to finish first, which keeps the order of messages.
    pub drain: bool,
    /// Set if leases may be out on either cluster, whatever `from` says.
    pub holder_unknown: bool,
    /// Set after a restore or recovery: the old control plane may still be granting leases.
    pub needs_operator: bool,
}

/// The end of a switchover.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Opening {
    /// The pair.
    pub pair: PairName,
    /// The closing that it ends. If there has been another since, nothing happens.
    pub since: Revision,
    /// Whether the old cluster was found empty.
    pub drained: bool,
}

impl Closing {
    fn leases_end(&self) -> String {
        let on = if self.holder_unknown { "either cluster" } else { self.from.as_str() };
        format!("the leases on {on} have run out")
    }
}

impl Gate {
    /// A gate for clusters on which leases may be out that it knows nothing of.
    pub(crate) fn shut(pair: &PairSpec, since: Revision, needs_operator: bool) -> Self {
        let closing = pair.clusters.first().cloned().map(|from| Closing {
            from,
            since,
            drain: false,
            holder_unknown: true,
            needs_operator,
        });
        Self { open: None, closing }
    }

    /// Closes or opens to match `wanted`, as far as that is safe without waiting.
    pub(crate) fn follow(
        &mut self,
        wanted: Option<&ClusterName>,
        clusters: &BTreeMap<ClusterName, Cluster>,
        revision: Revision,
    ) {
        if let Some(from) = self.open.take_if(|open| Some(&*open) != wanted) {
            self.closing = Some(Closing {
                from,
                since: revision,
                drain: true,
                holder_unknown: false,
                needs_operator: false,
            });
        }
        // The old leases are no danger to their own cluster.
        self.closing.take_if(|closing| Some(&closing.from) == wanted && !closing.holder_unknown);
        match &mut self.closing {
            None => self.open = wanted.cloned(),
            Some(closing) => {
                let health = clusters.get(&closing.from).map(|cluster| cluster.headline().health);
                closing.drain &= matches!(health, Some(Health::Healthy | Health::Degraded));
            }
        }
    }

    /// Why publishing is paused, if it is.
    pub fn pause(&self, is_rocketmq: bool) -> Option<String> {
        let closing = self.closing.as_ref()?;
        let until = match closing {
            Closing { needs_operator: true, .. } => {
                "an operator records that the old side is fenced".to_owned()
            }
            Closing { drain: true, .. } if is_rocketmq => {
                format!("{} and it has drained", closing.leases_end())
            }
            _ => closing.leases_end(),
        };
        Some(format!("publishing is paused until {until}"))
    }
}

impl State {
    /// The cluster on which a node that is up to date may grant a lease.
    pub fn leasable(&self, pair: &str) -> Option<&ClusterName> {
        self.pairs.get(pair)?.gate.open.as_ref()
    }

    pub(crate) fn open_gate(&mut self, opening: &Opening, journal: &mut Journal) {
        let is_rocketmq = self.is_rocketmq(&opening.pair);
        let Some(pair) = self.pairs.get_mut(&opening.pair) else { return };
        let Some(closing) = pair
            .gate
            .closing
            .take_if(|closing| closing.since == opening.since && !closing.needs_operator)
        else {
            return;
        };
        let backlog = match (opening.drained, closing.drain) {
            (true, _) => "it has drained",
            (false, true) if is_rocketmq => "it has not drained in time, so order is not kept",
            (false, true) => "each of its queues is read first",
            (false, false) => "what it holds waits there",
        };
        journal.record(
            EventKind::Switch,
            Subject::pair(&opening.pair, None),
            format!("{}, and {backlog}", closing.leases_end()),
        );
    }

    pub(crate) fn shut_gates(&mut self, revision: Revision) {
        for pair in self.pairs.values_mut().filter(|pair| pair.spec.mode == Mode::SingleActive) {
            pair.gate = Gate::shut(&pair.spec, revision, true);
        }
    }
}

/// When this node first saw each closing, on its own clock. That is never before it was committed.
#[derive(Debug, Default)]
pub struct Switchovers {
    seen: BTreeMap<PairName, (Revision, Tick)>,
}

impl Switchovers {
    /// Takes note of the state, and gives the switchovers that may end. `empty_at` says when a
    /// pair's old cluster was last asked and found empty.
    pub fn due(
        &mut self,
        state: &State,
        now: Tick,
        empty_at: impl Fn(&PairName) -> Option<Tick>,
    ) -> Vec<Opening> {
        let before = std::mem::take(&mut self.seen);
        let mut due = Vec::new();
        for (name, pair) in &state.pairs {
            let Some(closing) =
                pair.gate.closing.as_ref().filter(|closing| !closing.needs_operator)
            else {
                continue;
            };
            let (_, closed) = before
                .get(name)
                .copied()
                .filter(|(since, _)| *since == closing.since)
                .unwrap_or((closing.since, now));
            self.seen.insert(name.clone(), (closing.since, closed));
            let drained = closing.drain
                && empty_at(name).is_some_and(|at| at >= closed + LEASE_WAIT + COUNT_LAG);
            let must_drain = closing.drain && state.is_rocketmq(name);
            if now >= closed + LEASE_WAIT && (drained || !must_drain || now >= closed + DRAIN_LIMIT)
            {
                due.push(Opening { pair: name.clone(), since: closing.since, drained });
            }
        }
        due
    }
}
