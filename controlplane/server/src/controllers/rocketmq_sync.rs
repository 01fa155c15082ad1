//! The topology reconciler's round for a RocketMQ pair: it gives both clusters the same topics, groups and users.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use tandem_core::base::ClusterName;
use tandem_core::fleet::{Pass, PassPart};
use tandem_core::planning::BrokerWrites;
use tandem_core::spec::Sync;
use tandem_core::state::Command;
use tandem_core::topology::PassInput;

use crate::node::Node;

/// Runs one round, and returns whether it changed nothing on the brokers. A failed write does not end the
/// round: it is committed as a finding, and added to `failures`.
pub(super) async fn sync_pair(
    node: &Node,
    input: &PassInput,
    failures: &mut Vec<String>,
) -> anyhow::Result<bool> {
    let mut plan = input.plan_rocketmq_sync(&node.read_pair(&input.clusters).await);
    for command in std::mem::take(&mut plan.commands) {
        node.commit_as_leader(Command::Scale(Box::new(command))).await?;
    }
    // The reads took time, in which another node may have come to lead.
    if !plan.writes.is_empty() {
        node.require_current_state().await?;
    }
    let (mut left, mut changes) = (Vec::new(), BTreeMap::<ClusterName, String>::new());
    for BrokerWrites { cluster: name, broker, address, steps } in &plan.writes {
        let cluster = input.clusters.iter().find(|cluster| cluster.spec.name == *name);
        let cluster = cluster.with_context(|| format!("{name} is not in the pair"))?;
        ensure!(input.is_current(&node.store.state(), ""), "the pair changed during the round");
        if input.pair.sync != Sync::Full {
            left.push((name, steps.as_slice(), None));
        } else if let Err(error) = node.provision(cluster, (broker, address), steps).await {
            failures.push(format!("{broker} of {name}: {error}"));
            left.push((name, steps.as_slice(), Some(format!("{broker}: {error}"))));
        } else {
            changes.insert(name.clone(), tandem_core::base::short_list(steps));
        }
    }
    let (complete, findings, is_settled) =
        (plan.is_complete, plan.findings(left.into_iter()), changes.is_empty());
    if !is_settled
        || input.readiness.after_pass(complete, findings.clone(), Vec::new()) != input.readiness
    {
        let part = PassPart::Done { complete, findings, links: Vec::new(), changes };
        node.commit_as_leader(Command::Pass(Pass {
            pair: input.pair.name.clone(),
            as_of: input.as_of,
            part,
        }))
        .await?;
    }
    Ok(is_settled)
}
