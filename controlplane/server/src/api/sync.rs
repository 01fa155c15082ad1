//! Lists how a pair's clusters differ, and orders one of them to be made like the other.

use tandem_core::base::{ClusterName, PairName, limits, short_list};
use tandem_core::state::Command;
use tandem_core::tokens::TokenSpec;
use tandem_core::topology::{Difference, PassInput};
use tandem_proto::v1 as api;
use tokio::task::block_in_place;
use tokio::time::timeout;
use tonic::Status;

use super::change::{commit, prepare, upgrade_required};
use super::inspect::BROKER_READ_LIMIT;
use super::validate::{check_count, check_name, invalid, refuse};
use crate::node::Node;

/// The most differences in one response.
const DIFFERENCES_SHOWN: usize = 2_000;
/// The most names in one request.
const NAMES: usize = 1_000;

pub(super) async fn sync(
    node: &Node,
    caller: &TokenSpec,
    request: api::SyncRequest,
) -> Result<api::SyncResponse, Status> {
    check_name("pair", &request.pair)?;
    check_name("from", &request.from)?;
    check_count("objects", request.objects.len(), NAMES)?;
    for name in &request.objects {
        check_count("bytes in an object's name", name.len(), limits::TEXT_BYTES)?;
    }
    prepare(node).await?;
    let (pair, from) = (PairName::from(request.pair), ClusterName::from(request.from));
    let mut input = block_in_place(|| {
        let state = node.store.state();
        let vhosts = state.fleet().vhosts().remove(&pair)?;
        PassInput::new(&state, &pair, vhosts, node.me().site.as_str().into())
    })
    .ok_or_else(|| Status::not_found(format!("no attached pair is named {:?}", pair.as_str())))?;
    input.check_sync_source(&from).map_err(refuse)?;
    if !input.is_upgraded() {
        return Err(upgrade_required(node).await);
    }
    let late = |_| Status::deadline_exceeded("the brokers' management APIs did not answer in time");
    let (surveys, apis) =
        timeout(BROKER_READ_LIMIT, node.survey(&mut input)).await.map_err(late)?;
    let order =
        block_in_place(|| input.sync_order(&surveys, &from, &request.objects)).map_err(refuse)?;

    let target = input.clusters.iter().zip(&apis).find(|(it, _)| it.spec.name != from);
    let counts = match target.and_then(|(_, api)| api.as_ref()) {
        Some(api) => {
            let deleted = order.differences.iter().filter(|it| it.deletes_queue());
            let counts = api.recent_counts(&deleted.map(|it| &it.step.key).collect(), true).await;
            counts
                .map_err(|error| Status::unavailable(format!("cannot count messages: {error}")))?
        }
        None => Default::default(),
    };
    let messages = |it: &Difference| match it.deletes_queue() {
        true => counts.get(&it.step.key).copied().flatten(),
        false => Some(0),
    };
    let is_withheld = |it: &Difference| messages(it) != Some(0) && !request.discard;
    let mut response = api::SyncResponse {
        count: order.differences.len() as u64,
        pending: order.differences.iter().filter(|it| it.is_ordered).count() as u64,
        withheld: order.differences.iter().filter(|it| is_withheld(it)).count() as u64,
        unknown_objects: order.unknown_names.clone(),
        ..Default::default()
    };
    response.differences.extend(order.differences.iter().take(DIFFERENCES_SHOWN).map(|it| {
        api::Difference {
            cluster: it.step.cluster.to_string(),
            action: it.step.verb().to_owned(),
            description: it.description.clone(),
            messages: messages(it),
            withheld: is_withheld(it),
        }
    }));
    if request.dry_run {
        return Ok(response);
    }
    if !order.unknown_names.is_empty() {
        return Err(invalid(
            "objects",
            format!("neither cluster has {}", short_list(&order.unknown_names)),
        ));
    }
    let ordered = order.differences.iter().filter(|it| !is_withheld(it));
    let pass = input.order(ordered.map(|it| (it, request.discard && it.deletes_queue())));
    response.outcome = Some(commit(node, caller, request.options, Command::Pass(pass)).await?);
    Ok(response)
}
