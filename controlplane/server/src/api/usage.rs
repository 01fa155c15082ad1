//! Lists the grants, each with the traffic that edges report for it.

use std::time::Duration;

use tandem_core::apps::Grant;
use tandem_core::base::{AppName, RouteName};
use tandem_core::state::State;
use tandem_core::tokens::TokenSpec;
use tandem_proto::v1 as api;
use tandem_wire::Wire;

use super::search::Search;
use super::validate::ROWS;
use crate::clock;
use crate::node::Node;
use crate::node::peer_queries::rate;

const UNUSED_FOR: Duration = Duration::from_secs(30 * 24 * 3600);

/// Returns the grants that the caller may see. An empty `application` or `topic` matches any.
pub(super) fn grants<'a>(
    state: &'a State,
    caller: &'a TokenSpec,
    application: &'a str,
    topic: &'a str,
) -> impl Iterator<Item = (&'a AppName, &'a RouteName, &'a Grant)> {
    let is = |wanted: &str, name: &str| wanted.is_empty() || wanted == name;
    let seen = state
        .apps()
        .applications()
        .iter()
        .filter(move |(name, _)| is(application, name.as_str()) && caller.covers(name));
    let all = seen
        .flat_map(|(name, own)| own.grants.iter().map(move |(topic, grant)| (name, topic, grant)));
    all.filter(move |(_, name, _)| is(topic, name.as_str()))
}

pub(super) async fn usage(
    node: &Node,
    caller: &TokenSpec,
    request: &api::GetUsageRequest,
) -> api::GetUsageResponse {
    let (quorum, live, unroutable) =
        tokio::join!(node.consensus.catch_up(), node.instances(request), node.unroutable());
    let search = Search::new(&request.search);
    let (long, now) =
        (request.unused_for_ms.map_or(UNUSED_FOR, Duration::from_millis), clock::timestamp());
    let state = node.store.state();
    let all =
        grants(&state, caller, &request.application, &request.topic).map(|(name, topic, grant)| {
            let instances = live.get(&(name.clone(), topic.clone()));
            (topic, name, grant, instances, instances.is_none() && grant.is_unused(long, now))
        });
    let mut all: Vec<_> = all
        .filter(|(_, _, grant, _, unused)| grant.has_rights() && (*unused || !request.only_unused))
        .filter(|(topic, name, ..)| search.finds([topic.as_str(), name.as_str()]))
        .collect();
    all.sort_by_key(|(topic, name, ..)| (*topic, *name));
    let rows = all.iter().take(ROWS).map(|&(topic, name, grant, instances, unused)| {
        let mut instances = instances.cloned().unwrap_or_default();
        instances.retain(|one| one.usage.as_ref().is_some_and(|usage| usage.connections > 0));
        api::GrantUsage {
            topic: topic.to_string(),
            application: name.to_string(),
            owner: state
                .apps()
                .application(name.as_str())
                .map(|own| own.owner.clone())
                .unwrap_or_default(),
            produces: grant.produces,
            consumes: grant.queues.clone(),
            promised_rate: grant.declared_rate,
            publish_rate: rate(&instances, |usage| usage.publish_rate),
            consume_rate: rate(&instances, |usage| usage.consume_rate),
            limit: Some(grant.limit.to_wire()),
            used_unix_ms: grant.last_used.to_wire(),
            unused,
            unroutable: unroutable.get(&(name.clone(), topic.clone())).copied().unwrap_or_default(),
            instances,
        }
    });
    api::GetUsageResponse { grants: rows.collect(), quorum, truncated: all.len() > ROWS }
}
