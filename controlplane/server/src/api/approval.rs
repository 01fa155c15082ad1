//! Decides a request: looks at the brokers, commits, and waits until the topic can be used.

use std::collections::BTreeSet;
use std::time::Duration;

use tandem_core::access::TokenSpec;
use tandem_core::apps::{Adoption, AppOrder, Approval, Wish};
use tandem_core::command::Command;
use tandem_core::names::{PairName, RouteName};
use tandem_core::state::{Cluster, State};
use tandem_core::time::Revision;
use tandem_proto::v1 as api;
use tonic::Status;

use super::change::{commit, prepare};
use super::inspect::broker_trouble;
use super::{invalid, refuse, until};
use crate::brokers::{ask, reachable};
use crate::node::Node;

const READY_LIMIT: Duration = Duration::from_secs(20);

pub(super) async fn reject(
    node: &Node,
    caller: &TokenSpec,
    request: api::RejectRequest,
) -> Result<api::Outcome, Status> {
    if request.options.as_ref().is_none_or(|options| options.note.trim().is_empty()) {
        return Err(invalid("reason", "a rejection needs one"));
    }
    commit(node, caller, request.options, Command::Apps(AppOrder::Reject(request.id))).await
}

pub(super) async fn approve(
    node: &Node,
    caller: &TokenSpec,
    request: api::ApproveRequest,
) -> Result<api::ApproveResponse, Status> {
    prepare(node).await?;
    let (id, asked) =
        (request.id, node.store.state().request(request.id).cloned().map_err(refuse)?);
    // If it is decided, the state machine tells a retry from a second decision.
    let approval = match asked.decision {
        Some(_) => Approval::default(),
        None => examine(node, &asked.wish).await?,
    };
    let command = Command::Apps(AppOrder::Approve(Approval { id, ..approval }));
    let outcome = commit(node, caller, request.options, command).await?;

    let (topic, revision) = (&asked.wish.topic, outcome.revision);
    until(node, READY_LIMIT, |state| awaited(state, topic, revision).is_none()).await;
    let mut waiting_for = awaited(&node.store.state(), topic, revision);
    if waiting_for.is_some() {
        waiting_for = node.progress().await.remove(topic.as_str()).or(waiting_for);
    }
    let state = node.store.state();
    let decision = state.request(id).ok().and_then(|request| request.decision.as_ref());
    Ok(api::ApproveResponse {
        outcome: Some(outcome),
        topic: topic.to_string(),
        pairs: state.home_of(&asked.wish).iter().flatten().map(ToString::to_string).collect(),
        placement: decision.map(|decision| decision.placement.clone()).unwrap_or_default(),
        waiting_for: waiting_for.unwrap_or_default(),
    })
}

/// What keeps the approval at `revision` from being used, if anything.
fn awaited(state: &State, topic: &RouteName, revision: Revision) -> Option<String> {
    let moving = state.moves.get(topic);
    if state.revision < revision
        || moving.is_some_and(|it| it.before.is_empty() || it.before == it.goal)
    {
        return Some("its exchange and queues to be made".into());
    }
    let unsettled =
        reachable(state, state.unsettled(state.routes.get(topic)?.spec.pairs.keys(), revision));
    (!unsettled.is_empty()).then(|| format!("permissions on {}", tandem_core::some(&unsettled)))
}

async fn examine(node: &Node, wish: &Wish) -> Result<Approval, Status> {
    let home = node.store.state().home_of(wish);
    let is_concerned = |pair: &PairName| match &home {
        Some(home) => home.contains(pair),
        None => wish.pair.as_ref().is_none_or(|wanted| wanted == pair),
    };
    let (mut loads, _) = node.loads(is_concerned).await;
    let placed = home.is_none().then(|| node.store.state().place(wish, &loads));
    let (pair, placement) = placed.transpose().map_err(refuse)?.unzip();
    let pairs: Vec<PairName> = home.into_iter().flatten().chain(pair.clone()).collect();
    loads.retain(|name, _| pairs.contains(name));
    let adoption = look_for(node, wish, &pairs).await?;
    Ok(Approval { id: 0, pair, placement: placement.unwrap_or_default(), loads, adoption })
}

/// Holds what `wish` adds against each cluster of `pairs`.
async fn look_for(
    node: &Node,
    wish: &Wish,
    pairs: &[PairName],
) -> Result<Option<Adoption>, Status> {
    let (vhost, new, members) = node.store.state().additions(wish).map_err(refuse)?;
    let clusters: Vec<Cluster> = node.store.state().clusters_of(pairs).cloned().collect();
    let (vhosts, mut adoption, mut lack) = (BTreeSet::from([vhost]), None, None);
    for cluster in clusters.iter().filter(|_| wish.adopt || !new.is_empty()) {
        let survey = ask(node.accesses(cluster), async |api| api.survey(&vhosts).await).await;
        let survey = survey.map_err(|trouble| broker_trouble(&cluster.spec.name, &trouble))?;
        match wish.check_on(&cluster.spec.name, &survey, &new, &members) {
            Ok(found) => adoption = adoption.or(found),
            // What one cluster has is copied to the other.
            Err(refusal) if wish.adopt => lack = Some(refusal),
            Err(refusal) => return Err(refuse(refusal)),
        }
    }
    lack.filter(|_| adoption.is_none()).map_or(Ok(adoption), |refusal| Err(refuse(refusal)))
}
