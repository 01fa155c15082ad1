//! Changes the seal key in use.

use tandem_core::state::Command;
use tandem_core::tokens::TokenSpec;
use tandem_proto::v1 as api;
use tonic::Status;

use super::change::{commit, prepare};
use super::validate::invalid;
use crate::node::Node;
use crate::node::sealing::plan_reseal;

pub(super) async fn use_key(
    node: &Node,
    caller: &TokenSpec,
    api::UseSealKeyRequest { options, key_id, only_if_in_use }: api::UseSealKeyRequest,
) -> Result<api::Outcome, Status> {
    if key_id == 0 {
        return Err(invalid("key_id", "is missing"));
    }
    prepare(node).await?;
    if only_if_in_use && node.seal_key().is_none_or(|key| key.id() != key_id) {
        return Err(Status::failed_precondition(
            "the newest seal key is not in use yet; run `tandem seal-key rotate` first",
        ));
    }
    let (lacking, keys) = (node.members_without_seal_key(key_id).await, node.seal_keys());
    let held = keys.as_ref().and_then(|keys| Some((keys, keys.find(key_id)?)));
    let Some((keys, new)) = held.filter(|_| lacking.is_empty()) else {
        return Err(Status::failed_precondition(format!(
            "these nodes lack the seal key {key_id:016x}, or do not answer: {}; copy their new seal.key to them",
            lacking.join(", ")
        )));
    };
    let reseal = plan_reseal(keys, &node.store.state(), new).map_err(|name| {
        Status::failed_precondition(format!(
            "no key in this node's seal.key opens the secret of {name}"
        ))
    })?;
    commit(node, caller, options, Command::Reseal(reseal)).await
}
