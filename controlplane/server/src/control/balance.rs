//! On the leader, rebalances the clusters that have asked for it.

use std::sync::Arc;
use std::time::Duration;

use tandem_core::balance::{Balancer, is_even};
use tandem_core::command::Command;

use crate::brokers::ask;
use crate::clock;
use crate::node::Node;

const ROUND: Duration = Duration::from_secs(10);

pub(super) async fn run(node: Arc<Node>) {
    let mut balancer = Balancer::default();
    loop {
        tokio::time::sleep(ROUND).await;
        let clusters = balancer.candidates(&node.store.state(), clock::timestamp(), clock::tick());
        for cluster in clusters.into_iter().filter(|_| node.consensus.is_leader()) {
            let spread = ask(node.accesses_of(&cluster), async |api| api.leaders().await).await;
            // The state machine refuses if a fault has come meanwhile.
            if spread.is_ok_and(|spread| !is_even(&spread))
                && node.decide(Command::Rebalance(cluster.clone())).await == Some(true)
            {
                if let Err(error) =
                    ask(node.accesses_of(&cluster), async |api| api.rebalance().await).await
                {
                    tracing::warn!(%cluster, %error, "a cluster was not rebalanced");
                }
                balancer.rebalanced(cluster, clock::tick());
            }
        }
    }
}
