//! Detaches a pair, or says what that would do.

use tandem_core::access::TokenSpec;
use tandem_core::command::Command;
use tandem_core::names::PairName;
use tandem_proto::v1 as api;
use tokio::task::block_in_place;
use tokio::time::timeout;
use tonic::Status;

use super::change::{admit, commit, prepare};
use super::inspect::{LOOK_LIMIT, broker_changes};
use super::{check_name, refuse};
use crate::node::Node;

pub(super) async fn detach(
    node: &Node,
    caller: &TokenSpec,
    request: api::DetachRequest,
) -> Result<api::DetachResponse, Status> {
    check_name("pair", &request.pair)?;
    let pair = PairName::from(request.pair);
    let mut command = Command::Detach(pair.clone());
    if !request.dry_run {
        let outcome = commit(node, caller, request.options, command).await?;
        return Ok(api::DetachResponse { outcome: Some(outcome), ..Default::default() });
    }
    prepare(node).await?;
    admit(node, &mut command).await?;
    let mut draft = block_in_place(|| node.store.state().clone());
    let is_detached = draft.pairs.get(&pair).is_some_and(|pair| pair.detached.is_some());
    let finished = is_detached && !draft.cleanups.contains_key(&pair);
    // A pair that was pruned has only its cleanup.
    if draft.pairs.contains_key(&pair) || !draft.cleanups.contains_key(&pair) {
        draft.apply(draft.revision + 1, node.proposal(command)).map_err(refuse)?;
    }
    let cleanup =
        draft.cleanups.get(&pair).ok_or_else(|| Status::internal("no cleanup is stored"))?;
    let late = |_| Status::deadline_exceeded("the brokers' management APIs take too long");
    let (surveys, _) = timeout(LOOK_LIMIT, node.survey_whole(cleanup)).await.map_err(late)?;
    let removal = draft.removal(cleanup, &surveys);
    let (broker_changes, obstacles) = (broker_changes(&removal.steps), removal.obstacles);
    Ok(api::DetachResponse { outcome: None, broker_changes, obstacles, finished })
}
