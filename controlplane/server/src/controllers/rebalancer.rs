//! Spreads queue leaders evenly over the brokers of each cluster that has `auto_balance` set.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use tandem_core::base::ClusterName;
use tandem_core::planning::{Balancer, is_balanced};
use tandem_core::state::Command;
use tokio::time::sleep;

use super::runner::{Controller, fail_if_any};
use crate::brokers::rabbitmq::call_any_broker;
use crate::clock;
use crate::node::Node;

const INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Rebalancer {
    node: Arc<Node>,
    /// Outlives this controller, so that a lapse of the quorum does not end a cool-down.
    balancer: Arc<Mutex<Balancer>>,
}

impl Rebalancer {
    pub(super) fn new(node: Arc<Node>, balancer: Arc<Mutex<Balancer>>) -> Self {
        Self { node, balancer }
    }

    async fn rebalance_if_uneven(&self, cluster: &ClusterName) -> anyhow::Result<()> {
        let node = &self.node;
        let leaders =
            call_any_broker(node.rabbitmq_accesses_of(cluster), async |api| api.leaders().await);
        let leaders = leaders.await.context("cannot read its queue leaders")?;
        // The state machine refuses the command if a fault has come in the meantime.
        if is_balanced(&leaders)
            || !node.commit_as_leader(Command::Rebalance(cluster.clone())).await?
        {
            return Ok(());
        }
        let rebalanced =
            call_any_broker(node.rabbitmq_accesses_of(cluster), async |api| api.rebalance().await)
                .await;
        self.balancer.lock().record_rebalance(cluster.clone(), clock::tick());
        rebalanced.context("cannot rebalance it")
    }
}

impl Controller for Rebalancer {
    const NAME: &'static str = "rebalancer";
    const START_DELAY: Duration = INTERVAL;

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        let clusters = self.balancer.lock().candidates(
            &self.node.store.state(),
            clock::timestamp(),
            clock::tick(),
        );
        let mut failures = Vec::new();
        for cluster in clusters {
            if let Err(error) = self.rebalance_if_uneven(&cluster).await {
                failures.push(format!("{cluster}: {error:#}"));
            }
        }
        fail_if_any(&failures)
    }

    async fn wait(&mut self) {
        sleep(INTERVAL).await;
    }
}
