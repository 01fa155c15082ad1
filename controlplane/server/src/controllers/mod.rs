//! The control loops.
//!
//! Each is a [`runner::Controller`], whose round observes the state and the brokers, has `tandem_core` plan,
//! commits the resulting commands through Raft, and carries the plan out on the brokers. Most run only on the
//! leader, under [`runner::run_while_leader`]. Where work is per pair or per cluster, a supervisor keeps one
//! worker for each, so that a slow broker holds up no other.
//!
//! To add a controller, implement the trait in a new module, and list it in [`start`].

mod alerts;
mod backlog;
mod backlog_moves;
mod broker_scaling;
mod broker_stages;
mod canary;
mod cleanup;
mod copy_keeper;
mod copy_turns;
mod drill_messages;
mod drill_recovery;
mod drill_run;
mod drills;
mod event_recorder;
mod expiry_monitor;
mod failover;
mod grant_usage;
mod moves;
mod probe_repair;
mod prober;
mod protection;
mod rebalancer;
mod rocketmq_sync;
mod runner;
mod secret_expiry;
mod switchover;
mod ticket_notifier;
mod timers;
mod token_usage;
mod topology_reconciler;
mod upgrade;
mod user_reconciler;

use std::sync::Arc;

use runner::{Controller, Leadership};
use tandem_raft::LeaderMessage;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use crate::node::Node;

/// Spawns this node's controllers on `tasks`. `reports` yields the observations that nodes send to the leader.
pub(crate) fn start(
    node: &Arc<Node>,
    reports: mpsc::Receiver<LeaderMessage>,
    tasks: &mut JoinSet<()>,
) {
    let (sender, leadership) = watch::channel(None);
    tasks.spawn(runner::track_leadership(node.consensus.clone(), sender));
    let mut spawn = Spawner { node, leadership, tasks };

    let judge = Arc::new(failover::SharedJudge::new());
    spawn.always(|node| failover::ReportCollector::new(node, Arc::clone(&judge), reports));
    spawn.always(timers::Timers::new);
    spawn.always(alerts::QuorumMonitor::new);
    spawn.always(alerts::AlertSender::new);
    spawn.always(expiry_monitor::ExpiryMonitor::new);
    spawn.always(token_usage::TokenUsage::new);
    spawn.while_leader(move |node| failover::Failover::new(node, Arc::clone(&judge)));
    let empty_at = Arc::new(switchover::EmptyAt::default());
    let counted = Arc::clone(&empty_at);
    spawn.while_leader(move |node| switchover::DrainCounter::new(node, Arc::clone(&counted)));
    spawn.while_leader(move |node| switchover::Switchover::new(node, Arc::clone(&empty_at)));
    spawn.while_leader(upgrade::Upgrade::new);

    // The rest need the brokers' passwords. The witness has none, and hands leadership on if it gets it.
    if node.config.seal_keys.is_none() {
        return;
    }
    spawn.always(prober::Prober::new);
    spawn.always(backlog::BacklogReader::new);
    spawn.always(copy_turns::TurnSupervisor::new);
    spawn.always(event_recorder::EventRecorder::new);
    spawn.while_leader(backlog_moves::BacklogSupervisor::new);
    spawn.while_leader(broker_scaling::ScalingSupervisor::new);
    spawn.while_leader(cleanup::CleanupSupervisor::new);
    spawn.while_leader(drills::DrillScheduler::new);
    spawn.while_leader(grant_usage::GrantUsage::new);
    spawn.while_leader(moves::MoveController::new);
    spawn.while_leader(probe_repair::ProbeRepair::new);
    spawn.while_leader(protection::ProtectionMonitor::new);
    let balancer = Arc::default();
    spawn.while_leader(move |node| rebalancer::Rebalancer::new(node, Arc::clone(&balancer)));
    spawn.while_leader(secret_expiry::SecretExpiry::new);
    spawn.while_leader(ticket_notifier::TicketNotifier::new);
    spawn.while_leader(topology_reconciler::TopologySupervisor::new);
    spawn.while_leader(user_reconciler::UserSupervisor::new);
}

/// Gives each controller a task of its own.
struct Spawner<'a> {
    node: &'a Arc<Node>,
    leadership: Leadership,
    tasks: &'a mut JoinSet<()>,
}

impl Spawner<'_> {
    fn always<C: Controller>(&mut self, new: impl FnOnce(Arc<Node>) -> C) {
        self.tasks.spawn(runner::run(new(Arc::clone(self.node))));
    }

    fn while_leader<C: Controller>(&mut self, new: impl Fn(Arc<Node>) -> C + Send + 'static) {
        let (node, leadership) = (Arc::clone(self.node), self.leadership.clone());
        self.tasks.spawn(runner::run_while_leader(leadership, move || new(Arc::clone(&node))));
    }
}
