//! Rewrites the body of a write for the cluster that gets it.

use serde_json::{Map, Value};
use tandem_names::quorum;

fn translate_queue(queue: &mut Map<String, Value>) {
    // The API takes these as booleans or as strings.
    let is_set = |field: &str| queue.get(field).is_some_and(|it| *it == true || *it == "true");
    if is_set("durable") && !is_set("auto_delete") {
        let arguments = queue.entry("arguments").or_insert(Value::Null);
        let mut translated = arguments.as_object().cloned().unwrap_or_default();
        quorum::translate(&mut translated);
        *arguments = translated.into();
    }
}

/// Returns whether the policy has any key left.
fn translate_policy(policy: &mut Map<String, Value>) -> bool {
    let Some(Value::Object(definition)) = policy.get_mut("definition") else { return true };
    definition.retain(|key, _| !quorum::is_classic_only(key));
    !definition.is_empty()
}

/// Returns the `body` of a write to `path` as a cluster that makes quorum queues must get it, if it must change.
pub fn for_quorum_cluster(path: &[&str], body: &[u8]) -> Option<Vec<u8>> {
    let mut body: Map<String, Value> = serde_json::from_slice(body).ok()?;
    match path {
        ["queues", _, _] => translate_queue(&mut body),
        ["policies" | "operator-policies", _, _] => translate_policy(&mut body).then_some(())?,
        ["definitions", ..] => {
            if let Some(Value::Array(queues)) = body.get_mut("queues") {
                queues.iter_mut().filter_map(Value::as_object_mut).for_each(translate_queue);
            }
            if let Some(Value::Array(policies)) = body.get_mut("policies") {
                policies.retain_mut(|policy| policy.as_object_mut().is_none_or(translate_policy));
            }
        }
        _ => return None,
    }
    serde_json::to_vec(&body).ok()
}

/// Returns imported definitions without what only one cluster may have: shovels, upstreams, and the cluster's name.
pub fn for_second_cluster(definitions: &[u8]) -> Option<Vec<u8>> {
    let mut definitions: Map<String, Value> = serde_json::from_slice(definitions).ok()?;
    definitions.remove("parameters");
    if let Some(Value::Array(global)) = definitions.get_mut("global_parameters") {
        global.retain(|it| it["name"] != "cluster_name" && it["name"] != "internal_cluster_id");
    }
    serde_json::to_vec(&definitions).ok()
}
