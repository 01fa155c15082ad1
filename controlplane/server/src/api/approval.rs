//! Approves or rejects an access request. An approval reads the brokers, commits, and waits until the topic
//! can be used.

use std::collections::BTreeSet;
use std::time::Duration;

use tandem_core::apps::{AccessSpec, Adoption, AppCommand, Approval};
use tandem_core::base::{PairName, Revision, RouteName};
use tandem_core::fleet::Cluster;
use tandem_core::state::{Command, State};
use tandem_core::tokens::TokenSpec;
use tandem_proto::v1 as api;
use tonic::Status;

use super::change::{admit, commit, prepare};
use super::inspect::broker_error;
use super::validate::{invalid, refuse};
use super::wait::until;
use crate::brokers::rabbitmq::{call_any_broker, reachable};
use crate::node::Node;

const READY_LIMIT: Duration = Duration::from_secs(20);

pub(super) async fn reject(
    node: &Node,
    caller: &TokenSpec,
    request: api::RejectRequest,
) -> Result<api::Outcome, Status> {
    if request.options.as_ref().is_none_or(|options| options.note.trim().is_empty()) {
        return Err(invalid("reason", "a rejection needs a reason"));
    }
    commit(node, caller, request.options, Command::Apps(AppCommand::Reject(request.id))).await
}

pub(super) async fn approve(
    node: &Node,
    caller: &TokenSpec,
    request: api::ApproveRequest,
) -> Result<api::ApproveResponse, Status> {
    prepare(node).await?;
    let (id, asked) =
        (request.id, node.store.state().apps().request(request.id).cloned().map_err(refuse)?);
    // If the request is already decided, the state machine tells a retry from a second decision.
    let approval = match asked.decision {
        Some(_) => Approval::default(),
        None => plan_approval(node, &asked.spec).await?,
    };
    let command = Command::Apps(AppCommand::Approve(Approval { id, ..approval }));
    let outcome = commit(node, caller, request.options, command).await?;

    let (topic, revision) = (&asked.spec.topic, outcome.revision);
    until(node, READY_LIMIT, |state| awaited(state, topic, revision).is_none()).await;
    let mut waiting_for = awaited(&node.store.state(), topic, revision);
    if waiting_for.is_some() {
        waiting_for = node.move_progress().await.remove(topic.as_str()).or(waiting_for);
    }
    let state = node.store.state();
    let decision = state.apps().request(id).ok().and_then(|request| request.decision.as_ref());
    Ok(api::ApproveResponse {
        outcome: Some(outcome),
        topic: topic.to_string(),
        pairs: asked
            .spec
            .existing_pairs(state.fleet())
            .iter()
            .flatten()
            .map(ToString::to_string)
            .collect(),
        placement: decision.map(|decision| decision.placement.clone()).unwrap_or_default(),
        waiting_for: waiting_for.unwrap_or_default(),
        total_rate: promised_rate(&state, topic),
    })
}

pub(super) fn promised_rate(state: &State, topic: &RouteName) -> u64 {
    state.fleet().routes().get(topic).and_then(|it| it.topic.as_ref()).map_or(0, |it| it.rate)
}

/// Tries the approval of request `id` on a copy of the state.
pub(super) async fn plan(node: &Node, id: u64) -> Result<api::PlanApprovalResponse, Status> {
    prepare(node).await?;
    let (spec, effects) = {
        let state = node.store.state();
        (
            state.apps().pending_request(id).map_err(refuse)?.clone(),
            state.apps().describe_request(state.fleet(), id),
        )
    };
    let tried = async {
        let approval = Approval { id, ..plan_approval(node, &spec).await? };
        let (placement, mut command) =
            (approval.placement.clone(), Command::Apps(AppCommand::Approve(approval)));
        admit(node, &mut command).await?;
        tokio::task::block_in_place(|| node.store.state().dry_run(node.proposal(command)))
            .map_err(refuse)?;
        Ok::<_, Status>(placement)
    };
    let (placement, obstacle) = match tried.await {
        Ok(placement) => (placement, String::new()),
        Err(refusal) => (String::new(), refusal.message().to_owned()),
    };
    Ok(api::PlanApprovalResponse { effects: effects.unwrap_or_default(), placement, obstacle })
}

/// Returns what the approval at `revision` is still waiting for, or `None` once the topic can be used.
fn awaited(state: &State, topic: &RouteName, revision: Revision) -> Option<String> {
    let moving = state.fleet().moves().get(topic);
    if state.revision() < revision
        || moving.is_some_and(|it| it.before.is_empty() || it.before == it.goal)
    {
        return Some("its exchange and queues to be created".into());
    }
    let unsynced = reachable(
        state,
        state.apps().unsynced_clusters(
            state.fleet(),
            state.fleet().routes().get(topic)?.spec.pairs.keys(),
            revision,
        ),
    );
    (!unsynced.is_empty())
        .then(|| format!("permissions on {}", tandem_core::base::short_list(&unsynced)))
}

/// Chooses a pair for the topic if it has none, and checks the request against the brokers.
async fn plan_approval(node: &Node, spec: &AccessSpec) -> Result<Approval, Status> {
    let home = spec.existing_pairs(node.store.state().fleet());
    let is_concerned = |pair: &PairName| match &home {
        Some(home) => home.contains(pair),
        None => spec.pair.as_ref().is_none_or(|wanted| wanted == pair),
    };
    let (mut loads, _) = node.loads(is_concerned).await;
    let placed = home.is_none().then(|| spec.place(node.store.state().fleet(), &loads));
    let (pair, placement) = placed.transpose().map_err(refuse)?.unzip();
    let pairs: Vec<PairName> = home.into_iter().flatten().chain(pair.clone()).collect();
    loads.retain(|name, _| pairs.contains(name));
    let adoption = check_on_brokers(node, spec, &pairs).await?;
    Ok(Approval { id: 0, pair, placement: placement.unwrap_or_default(), loads, adoption })
}

/// Checks what `spec` would add against each cluster of `pairs`. For an adoption, it returns what was found
/// there.
async fn check_on_brokers(
    node: &Node,
    spec: &AccessSpec,
    pairs: &[PairName],
) -> Result<Option<Adoption>, Status> {
    let (vhost, new, members) = {
        let state = node.store.state();
        state.apps().additions(state.fleet(), spec).map_err(refuse)?
    };
    let clusters: Vec<Cluster> = node.store.state().fleet().clusters_of(pairs).cloned().collect();
    let (vhosts, mut adoption, mut lack) = (BTreeSet::from([vhost]), None, None);
    for cluster in clusters.iter().filter(|_| spec.adopt || !new.is_empty()) {
        let survey =
            call_any_broker(node.rabbitmq_accesses(cluster), async |api| api.survey(&vhosts).await)
                .await;
        let survey = survey.map_err(|error| broker_error(&cluster.spec.name, &error))?;
        match spec.check_against_cluster(&cluster.spec.name, &survey, &new, &members) {
            Ok(found) => adoption = adoption.or(found),
            // It is enough for one cluster to have the topic, since it is then copied to the other.
            Err(refusal) if spec.adopt => lack = Some(refusal),
            Err(refusal) => return Err(refuse(refusal)),
        }
    }
    lack.filter(|_| adoption.is_none()).map_or(Ok(adoption), |refusal| Err(refuse(refusal)))
}
