//! Posts each new access request to the ticket system, and retries until the ticket system accepts it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tandem_core::apps::{AccessRequest, AppCommand};
use tandem_core::state::Command;
use tandem_wire::Wire;
use tokio::time::{Instant, sleep};

use super::runner::Controller;
use crate::node::Node;
use crate::webhook::{next_pause, send};

const INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct TicketNotifier {
    node: Arc<Node>,
    /// For each request whose post has failed: when to try again, and the pause that led to that time.
    retries: BTreeMap<u64, (Instant, Duration)>,
}

impl TicketNotifier {
    pub(super) fn new(node: Arc<Node>) -> Self {
        Self { node, retries: BTreeMap::new() }
    }
}

impl Controller for TicketNotifier {
    const NAME: &'static str = "ticket_notifier";
    const START_DELAY: Duration = INTERVAL;

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        let Self { node, retries } = self;
        let Some((url, signer)) = node.ticket_system() else {
            retries.clear();
            return Ok(());
        };
        while let Some((id, request)) = next_due(node, retries) {
            // A post that is repeated, also by the next leader, has the same id.
            let webhook_id = format!("request_{id}_{}", request.asked.at.0);
            if let Err(error) = send(&url, Some(&signer), &webhook_id, body(id, &request)).await {
                let pause = next_pause(retries.get(&id).map(|(_, last)| *last));
                retries.insert(id, (Instant::now() + pause, pause));
                return Err(error.context(format!("the ticket system did not accept request {id}")));
            }
            node.commit_as_leader(Command::Apps(AppCommand::MarkNotified(id))).await?;
        }
        Ok(())
    }

    async fn wait(&mut self) {
        sleep(INTERVAL).await;
    }
}

/// Returns the next request to post. One that has never been tried goes first.
fn next_due(
    node: &Node,
    retries: &mut BTreeMap<u64, (Instant, Duration)>,
) -> Option<(u64, AccessRequest)> {
    let state = node.store.state();
    let waits = |request: &AccessRequest| !request.notified && request.decision.is_none();
    retries.retain(|id, _| state.apps().requests().get(id).is_some_and(waits));
    let due_at = |id: &u64| retries.get(id).map(|(at, _)| *at);
    let due = state
        .apps()
        .requests()
        .iter()
        .filter(|(id, request)| waits(request) && due_at(id) <= Some(Instant::now()));
    due.min_by_key(|(id, _)| due_at(id)).map(|(id, request)| (*id, request.clone()))
}

fn body(id: u64, AccessRequest { spec, asked, .. }: &AccessRequest) -> String {
    let spec = spec.to_wire();
    let bindings = spec
        .bindings
        .iter()
        .map(|one| json!({ "queue": one.queue, "routing_key": one.routing_key }));
    let data = json!({
        "request": id, "by": asked.by, "reason": asked.note, "topic": spec.topic, "pair": spec.pair,
        "vhost": spec.vhost, "exchange_type": spec.exchange_type, "queues": spec.queues,
        "bindings": bindings.collect::<Vec<_>>(), "producers": spec.producers,
        "consumers": spec.consumers, "rate": spec.rate, "adopt": spec.adopt,
    });
    json!({ "type": "access.requested", "timestamp": asked.at.to_string(), "data": data })
        .to_string()
}
