//! One pass over a RocketMQ pair.

use std::collections::BTreeMap;

use futures::future::join_all;
use tandem_core::command::Command;
use tandem_core::fleet::Sync;
use tandem_core::names::ClusterName;
use tandem_core::readiness::{Pass, PassPart};
use tandem_core::topology::Brief;

use crate::node::Node;

/// Gives whether all is as it stays. `None` if something could not be committed.
pub(super) async fn pass(node: &Node, brief: &Brief) -> Option<bool> {
    let sides = join_all(brief.clusters.iter().map(|cluster| node.inventories(cluster))).await;
    let mut plan = brief.plan_twins(&sides);
    for order in std::mem::take(&mut plan.known) {
        node.decide(Command::Scale(Box::new(order))).await?;
    }
    let (mut left, mut changes) = (Vec::new(), BTreeMap::<ClusterName, String>::new());
    for (name, broker, steps) in &plan.steps {
        let cluster = brief.clusters.iter().find(|cluster| cluster.spec.name == *name)?;
        node.store.state().is_current(brief, "").then_some(())?;
        if brief.pair.sync != Sync::Full {
            left.push((name, steps.as_slice(), None));
        } else if let Err(trouble) = node.provide(cluster, broker, steps).await {
            left.push((name, steps.as_slice(), Some(format!("{broker}: {trouble}"))));
        } else {
            changes.insert(name.clone(), tandem_core::some(steps));
        }
    }
    let (complete, findings, is_settled) =
        (plan.complete, plan.findings(left.into_iter()), changes.is_empty());
    if !is_settled
        || brief.readiness.after(complete, findings.clone(), Vec::new()) != brief.readiness
    {
        let part = PassPart::Done { complete, findings, links: Vec::new(), changes };
        node.decide(Command::Pass(Pass {
            pair: brief.pair.name.clone(),
            as_of: brief.as_of,
            part,
        }))
        .await?;
    }
    Some(is_settled)
}
