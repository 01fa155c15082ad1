//! Turns the nodes' observations into committed verdicts, and commits the returns that are due. The state
//! machine moves traffic when it applies those. This controller also commits the control plane's first entry,
//! and the first entry of each new epoch.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tandem_core::base::Epoch;
use tandem_core::planning::Judge;
use tandem_core::state::{Command, LostNode, Proposal, State};
use tandem_raft::{LeaderMessage, Member, RecoveryOrder};
use tokio::sync::{Notify, mpsc};
use tokio::time::timeout;

use super::runner::{Controller, fail_if_any};
use crate::clock;
use crate::node::Node;

/// The longest pause between two rounds, when no report arrives.
const INTERVAL: Duration = Duration::from_millis(100);

/// The latest observations of each node. [`ReportCollector`] adds to them, and [`Failover`] reads them.
pub(super) struct SharedJudge {
    /// The judge, and the Raft term that it was made in.
    current: Mutex<(Judge, u64)>,
    has_reports: Notify,
}

impl SharedJudge {
    pub(super) fn new() -> Self {
        Self { current: Mutex::new((Judge::new(clock::tick()), 0)), has_reports: Notify::new() }
    }

    /// Locks the judge of `term`. Each term gets a new one: nodes report only to the leader, so their silence
    /// while another node led is no evidence.
    fn lock(&self, term: u64) -> MappedMutexGuard<'_, Judge> {
        let mut current = self.current.lock();
        if current.1 != term {
            *current = (Judge::new(clock::tick()), term);
        }
        MutexGuard::map(current, |(judge, _)| judge)
    }
}

/// Receives the nodes' reports. It runs on every node, because reports can arrive just before this node
/// knows that it leads, and one that waited in the inbox would later pass for fresh.
pub(super) struct ReportCollector {
    node: Arc<Node>,
    judge: Arc<SharedJudge>,
    inbox: mpsc::Receiver<LeaderMessage>,
    received: Vec<LeaderMessage>,
    /// Each node's last report. One that repeats it needs no round of its own.
    last: BTreeMap<String, Bytes>,
}

impl ReportCollector {
    pub(super) fn new(
        node: Arc<Node>,
        judge: Arc<SharedJudge>,
        inbox: mpsc::Receiver<LeaderMessage>,
    ) -> Self {
        Self { node, judge, inbox, received: Vec::new(), last: BTreeMap::new() }
    }
}

impl Controller for ReportCollector {
    const NAME: &'static str = "report_collector";

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        let (mut judge, now) = (self.judge.lock(self.node.consensus.term()), clock::tick());
        let mut failures = Vec::new();
        for LeaderMessage { node, site, data } in self.received.drain(..) {
            if self.last.insert(node.clone(), data.clone()).is_none_or(|last| last != data) {
                self.judge.has_reports.notify_one();
            }
            match tandem_wire::decode_observations(&data) {
                Ok(observations) => {
                    judge.record_report(node.into(), site.into(), observations, now)
                }
                Err(error) => {
                    failures.push(format!("cannot read the observations of {node}: {error}"))
                }
            }
        }
        fail_if_any(&failures)
    }

    async fn wait(&mut self) {
        let _ = timeout(INTERVAL, self.inbox.recv_many(&mut self.received, usize::MAX)).await;
    }
}

/// On the leader, commits what the judge concludes.
pub(super) struct Failover {
    node: Arc<Node>,
    judge: Arc<SharedJudge>,
}

impl Failover {
    pub(super) fn new(node: Arc<Node>, judge: Arc<SharedJudge>) -> Self {
        Self { node, judge }
    }
}

impl Controller for Failover {
    const NAME: &'static str = "failover";

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        let proposals = plan(&self.node, &mut self.judge.lock(self.node.consensus.term()));
        // Whatever is not committed is planned again, by this node or by the next leader.
        for proposal in proposals {
            self.node.propose_as_leader(&proposal).await?;
        }
        Ok(())
    }

    async fn wait(&mut self) {
        let _ = timeout(INTERVAL, self.judge.has_reports.notified()).await;
    }
}

/// Returns the entries to commit, in order.
fn plan(node: &Node, judge: &mut Judge) -> Vec<Proposal> {
    let (state, now) = (node.store.state(), clock::tick());
    let returns = node.returns.lock().due(&state, now);
    if !state.is_bootstrapped() {
        return vec![node.proposal(Command::Bootstrap(node.config.founding.clone()))];
    }
    let (number, id) = node.consensus.epoch();
    if number > state.epoch().number {
        return begin_epoch(node, &state, Epoch { number, id });
    }
    let with_nodes = node.consensus.sites();
    judge.sites_without_nodes = state
        .fleet()
        .sites()
        .keys()
        .filter(|site| !with_nodes.contains(site.as_str()))
        .cloned()
        .collect();
    // Verdicts go first, so that a return to a cluster which has just failed is refused.
    let rulings = Some(judge.verdicts(&state, now)).filter(|rulings| !rulings.is_empty());
    let commands = rulings.map(Command::RecordVerdicts).into_iter();
    commands.chain(returns.into_iter().map(Command::Return)).map(|it| node.proposal(it)).collect()
}

/// Returns the entries that begin `epoch`. A forced recovery is recorded under the name of whoever ordered it.
fn begin_epoch(node: &Node, state: &State, epoch: Epoch) -> Vec<Proposal> {
    let begin = node.proposal(Command::BeginEpoch(epoch));
    let Some((RecoveryOrder { by, reason }, removed)) = node.consensus.recovery() else {
        return vec![begin];
    };
    let names = Vec::from_iter(removed.iter().map(|member| member.name.as_str())).join(", ");
    let because = if reason.is_empty() { reason } else { format!(": {reason}") };
    let note = format!("recovered by force, and removed {names}{because}");
    let mut lost = state.lost_nodes().to_vec();
    lost.retain(|old| removed.iter().all(|member| member.name != old.name));
    let removed = removed.into_iter();
    lost.extend(removed.map(|Member { name, site, address, witness }| LostNode {
        name,
        site,
        address,
        witness,
    }));
    let lost = state.fleet().is_upgraded().then(|| node.proposal(Command::SetLostNodes(lost)));
    lost.into_iter().chain([Proposal { actor: by, note, ..begin }]).collect()
}
