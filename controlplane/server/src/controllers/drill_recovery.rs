//! The part of a drill that proves a recovery, in each direction, on a protected queue of its own.

use tandem_core::base::{ClusterName, PairName};
use tandem_core::history::{Event, EventKind, Subject};
use tandem_core::state::Command;
use tandem_core::topology::{Step, recovery_drill_steps};
use tandem_rabbitmq::{ManagementClient, rehearse_recovery};

use crate::brokers::rabbitmq::call_any_broker;
use crate::node::Node;

async fn take_steps(node: &Node, cluster: &ClusterName, steps: &[Step]) -> Result<(), String> {
    let take = async |api: ManagementClient| {
        for step in steps {
            api.apply_step(step).await?;
        }
        Ok(())
    };
    call_any_broker(node.rabbitmq_accesses_of(cluster), take)
        .await
        .map_err(|error| format!("{cluster}: {error}"))
}

/// Deletes the drill's queues on both clusters and, if `anew`, makes them again.
async fn reset_queues(
    node: &Node,
    clusters: [&ClusterName; 2],
    vhost: &str,
    anew: bool,
) -> Result<(), String> {
    let reset = async |cluster| {
        let [create, delete] = recovery_drill_steps(cluster, vhost);
        take_steps(node, cluster, &delete).await?;
        take_steps(node, cluster, if anew { &create } else { &[] }).await
    };
    tokio::try_join!(reset(clusters[0]), reset(clusters[1])).map(drop)
}

/// Does nothing unless the pair has protected queues. An error is the cause of the drill's failure.
pub(super) async fn prove_recovery(node: &Node, name: &PairName) -> Result<(), String> {
    let pair = node.store.state().fleet().pairs().get(name).cloned();
    let parts = pair
        .as_ref()
        .and_then(|it| Some((&it.protection.keys().next()?.vhost, it.spec.clusters.as_slice())));
    let Some((vhost, [one, other])) = parts else { return Ok(()) };
    let mut result = Ok(());
    for [own, holder] in [[one, other], [other, one]] {
        let rehearsal = async {
            reset_queues(node, [own, holder], vhost, true).await?;
            let count =
                rehearse_recovery(&node.copy_accesses(own), &node.copy_accesses(holder), vhost)
                    .await?;
            let message = format!(
                "{count} unsettled messages of the drill's own protected queue on {own} were recovered on {holder}, in order, and taken out of {own}"
            );
            let proposal = node.proposal(Command::RecordEvents(Vec::new()));
            let event = Event {
                revision: node.store.state().revision(),
                at: proposal.at,
                actor: proposal.actor,
                kind: EventKind::Drill,
                subject: Subject { pair: Some(name.clone()), ..Subject::default() },
                message,
                drill: None,
            };
            node.commit_as_leader(Command::RecordEvents(vec![event]))
                .await
                .map(drop)
                .map_err(|error| error.to_string())
        };
        if result.is_ok() {
            result = rehearsal
                .await
                .map_err(|why| format!("a recovery of {own} on {holder} does not work: {why}"));
        }
    }
    result.and(reset_queues(node, [one, other], vhost, false).await)
}
