//! On the leader, tells the ticket system of each request, until it has taken it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tandem_core::apps::{AppOrder, Request};
use tandem_core::command::Command;
use tandem_wire::Wire;
use tokio::time::{Instant, sleep};

use crate::node::Node;
use crate::webhook::{next_pause, send};

const ROUND: Duration = Duration::from_millis(250);

pub(super) async fn run(node: Arc<Node>) {
    let mut retries: BTreeMap<u64, (Instant, Duration)> = BTreeMap::new();
    loop {
        sleep(ROUND).await;
        let Some((url, signer)) = node.ticket_system().filter(|_| node.consensus.is_leader())
        else {
            retries.clear();
            continue;
        };
        while let Some((id, request)) = next_due(&node, &mut retries) {
            let name = format!("request_{id}_{}", request.asked.at.0);
            if let Err(error) = send(&url, Some(&signer), &name, body(id, &request)).await {
                tracing::warn!(request = id, %error, "the ticket system has not taken a request");
                let pause = next_pause(retries.get(&id).map(|(_, last)| *last));
                retries.insert(id, (Instant::now() + pause, pause));
                break;
            }
            if node.decide(Command::Apps(AppOrder::Notified(id))).await.is_none() {
                break;
            }
        }
    }
}

/// One that has never been tried goes first.
fn next_due(
    node: &Node,
    retries: &mut BTreeMap<u64, (Instant, Duration)>,
) -> Option<(u64, Request)> {
    let state = node.store.state();
    let waits = |request: &Request| !request.notified && request.decision.is_none();
    retries.retain(|id, _| state.apps.requests.get(id).is_some_and(waits));
    let due_at = |id: &u64| retries.get(id).map(|(at, _)| *at);
    let due = state
        .apps
        .requests
        .iter()
        .filter(|(id, request)| waits(request) && due_at(id) <= Some(Instant::now()));
    due.min_by_key(|(id, _)| due_at(id)).map(|(id, request)| (*id, request.clone()))
}

fn body(id: u64, Request { wish, asked, .. }: &Request) -> String {
    let wish = wish.to_wire();
    let bindings = wish
        .bindings
        .iter()
        .map(|one| json!({ "queue": one.queue, "routing_key": one.routing_key }));
    let data = json!({
        "request": id, "by": asked.by, "reason": asked.note, "topic": wish.topic, "pair": wish.pair,
        "vhost": wish.vhost, "exchange_type": wish.exchange_type, "queues": wish.queues,
        "bindings": bindings.collect::<Vec<_>>(), "producers": wish.producers,
        "consumers": wish.consumers, "rate": wish.rate, "adopt": wish.adopt,
    });
    json!({ "type": "access.requested", "timestamp": asked.at.to_string(), "data": data })
        .to_string()
}
