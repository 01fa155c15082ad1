//! Detaches a pair or, in a dry run, lists what that would remove from the brokers.

use tandem_core::base::PairName;
use tandem_core::state::Command;
use tandem_core::tokens::TokenSpec;
use tandem_core::topology::Removal;
use tandem_proto::v1 as api;
use tokio::task::block_in_place;
use tokio::time::timeout;
use tonic::Status;

use super::change::{admit, commit, prepare};
use super::inspect::{BROKER_READ_LIMIT, broker_changes};
use super::validate::{check_name, refuse};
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
    let is_detached = draft.fleet().pairs().get(&pair).is_some_and(|pair| pair.detached.is_some());
    let finished = is_detached && !draft.fleet().cleanups().contains_key(&pair);
    // Of a pair that was pruned, only its cleanup is left, so there is nothing to detach.
    if draft.fleet().pairs().contains_key(&pair) || !draft.fleet().cleanups().contains_key(&pair) {
        draft.apply(draft.revision() + 1, node.proposal(command)).map_err(refuse)?;
    }
    let cleanup = draft
        .fleet()
        .cleanups()
        .get(&pair)
        .ok_or_else(|| Status::internal("no cleanup is stored"))?;
    let late = |_| Status::deadline_exceeded("the brokers' management APIs did not answer in time");
    let (surveys, _) =
        timeout(BROKER_READ_LIMIT, node.survey_all_vhosts(cleanup)).await.map_err(late)?;
    let removal = Removal::new(&draft, cleanup, &surveys);
    let (broker_changes, obstacles) = (broker_changes(&removal.steps), removal.obstacles);
    Ok(api::DetachResponse { outcome: None, broker_changes, obstacles, finished })
}
