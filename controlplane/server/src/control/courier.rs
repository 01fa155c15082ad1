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
use crate::tickets::{HEADERS, Signer};
use crate::{clock, listener};

const ROUND: Duration = Duration::from_millis(250);
const ANSWER_LIMIT: Duration = Duration::from_secs(10);
/// The pause after a failure doubles, from the first to the last.
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(300)];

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
            // The same for each attempt, so that the receiver can tell a repeat.
            let name = format!("request_{id}_{}", request.asked.at.0);
            if let Err(error) = send(&url, &signer, &name, body(id, &request)).await {
                tracing::warn!(request = id, %error, "the ticket system has not taken a request");
                let pause =
                    retries.get(&id).map_or(PAUSES[0], |(_, last)| PAUSES[1].min(*last * 2));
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

async fn send(url: &str, signer: &Signer, id: &str, body: String) -> anyhow::Result<()> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(
        tokio::task::spawn_blocking(rustls_native_certs::load_native_certs).await?.certs,
    );
    let tls = rustls::ClientConfig::builder_with_provider(listener::provider());
    let tls = tls.with_safe_default_protocol_versions()?.with_root_certificates(roots);
    let client = reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .tls_backend_preconfigured(tls.with_no_client_auth())
        .timeout(ANSWER_LIMIT);
    let timestamp = (clock::timestamp().0 / 1_000).to_string();
    let values = [id, &timestamp, &signer.sign(id, &timestamp, body.as_bytes())];
    let request = client.build()?.post(url).header("content-type", "application/json").body(body);
    let request = HEADERS
        .into_iter()
        .zip(values)
        .fold(request, |request, (name, value)| request.header(name, value));
    // The URL may hold a token.
    let status = request.send().await.map_err(reqwest::Error::without_url)?.status();
    anyhow::ensure!(status.is_success(), "it answers {status}");
    Ok(())
}
