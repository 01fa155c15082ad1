//! Protected queues: how copies are made and removed, who may touch them, and the recovery from them. The chaos run has
//! the loss of a whole site under load.

mod copies;
mod recovery;
mod rights;

use copies::*;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel};
use recovery::*;
use rights::*;
use serde_json::{Value, json};
use tandem_lab::{ControlPlane, Lab, Layout, Orders, Testbed};
use tokio::runtime::Handle;

use super::helpers::*;
use super::{QUICK_RETURN, release};
use crate::support::*;

const RULES: &str = r#"protect = [
    { queues = "^orders", vhost = "/", copy = "sync" },
    { queues = "^later", copy = "async" },
    { queues = "^strict", copy = "strict" },
    { queues = "^small", max_bytes = 1048576 },
]"#;

impl ProxiedPair {
    fn plane(&self) -> &ControlPlane {
        &self.testbed.plane
    }

    async fn output(&self, line: &str) -> String {
        let run = self.plane().run(&Vec::from_iter(line.split(' '))).await.unwrap();
        (run.stdout + &run.stderr).split_whitespace().collect::<Vec<_>>().join(" ")
    }

    async fn wait_for_copies(&self, cluster: &str, queue: &str, count: u64) {
        self.plane().wait_for_copies(cluster, queue, count).await.unwrap();
    }

    /// Publishes through dc1's proxy, and waits for the confirms.
    async fn publish_orders(&self, queue: &str, count: u64) -> Orders {
        let orders = Orders::new(queue);
        orders.publish(&Handle::current(), &self.proxies[0].url(), count).await.unwrap().unwrap();
        orders
    }

    async fn purge(&self, queue: &str) {
        let (_connection, channel) = open(&self.proxies[0].address()).await;
        channel.queue_purge(queue.into(), Default::default()).await.unwrap();
        self.wait_for_copies("a", queue, 0).await;
    }
}

fn with_header(name: &str, value: AMQPValue) -> BasicProperties {
    let mut headers = FieldTable::default();
    headers.insert(name.into(), value);
    BasicProperties::default().with_headers(headers)
}

async fn send_one(
    channel: &Channel,
    (exchange, key): (&str, &str),
    body: &[u8],
    properties: BasicProperties,
) {
    let sent =
        channel.basic_publish(exchange.into(), key.into(), Default::default(), body, properties);
    assert!(sent.await.unwrap().await.unwrap().is_ack());
}

/// Takes `count` messages and acknowledges them, and returns their numbers.
async fn take(address: &str, queue: &str, count: u16) -> Vec<u64> {
    let (connection, channel) = open(address).await;
    channel.basic_qos(100, Default::default()).await.unwrap();
    let (mut consumer, mut numbers) = (consume(&channel, queue, false).await, Vec::new());
    for _ in 0..count {
        let delivery = next(&mut consumer).await;
        numbers.push(String::from_utf8_lossy(&delivery.data).parse().unwrap());
        delivery.ack(Default::default()).await.unwrap();
    }
    connection.close(200, "".into()).await.unwrap();
    numbers
}

/// Gives a the `queues`, each bound to `amq.topic`, and applies `settings`. Starts the proxies once they are protected.
async fn start(testbed: Testbed, queues: &[(&str, &str)], settings: &str) -> ProxiedPair {
    for (queue, kind) in queues {
        testbed.a.brokers[0].declare_bound(queue, kind).await.unwrap();
    }
    let fleet = testbed.write_fleet(&format!("{QUICK_RETURN}\n{settings}\n{RULES}")).unwrap();
    testbed.plane.ok(&["apply", "-f", &fleet]).await.unwrap();
    for (queue, _) in queues {
        let is_bound = |it: &Value| it["exchanges"].to_string().contains("amq.topic");
        testbed.plane.wait_for_protection("a", queue, is_bound).await.unwrap();
    }
    testbed.wait_until_ready().await.unwrap();
    ProxiedPair::start(testbed).await
}

/// `orders.routed` can be reached through a headers exchange, an exchange behind another, and an alternate exchange.
async fn set_up(lab: Lab) -> ProxiedPair {
    let testbed = Testbed::start(lab, Layout::SMALL, release(), [1, 1]).await.unwrap();
    let a = &testbed.a.brokers[0];
    for queue in ["orders.routed", "audit"] {
        a.declare_bound(queue, "classic").await.unwrap();
    }
    // An exchange that led to it would be strict for all its messages.
    put(a, "queues/%2F/strict", json!({ "durable": true })).await;
    let to_itself = json!({ "x-dead-letter-exchange": "" });
    put(a, "queues/%2F/orders.retried", json!({ "durable": true, "arguments": to_itself })).await;
    let alternate = json!({ "alternate-exchange": "rest" });
    for (name, kind, arguments) in [
        ("rest", "fanout", json!({})),
        ("front", "direct", alternate),
        ("plain", "fanout", json!({})),
    ] {
        put(
            a,
            &format!("exchanges/%2F/{name}"),
            json!({ "type": kind, "durable": true, "arguments": arguments }),
        )
        .await;
    }
    for (path, binding) in [
        ("amq.headers/q/orders.routed", json!({ "arguments": { "kind": "order" } })),
        ("rest/q/orders.routed", json!({})),
        ("rest/q/audit", json!({})),
        ("front/e/amq.headers", json!({ "routing_key": "headers" })),
        ("front/q/audit", json!({ "routing_key": "audit" })),
        ("plain/q/audit", json!({})),
    ] {
        put(a, &format!("bindings/%2F/e/{path}"), binding).await;
    }
    let classic = ["orders", "orders.routed", "later", "small"].map(|name| (name, "classic"));
    start(
        testbed,
        &[&classic[..], &[("orders.quorum", "quorum")]].concat(),
        r#"recover_after = "2s""#,
    )
    .await
}

scenes! {
    mod with_copies;
    set_up: set_up;
    a_message_with_no_path_to_a_protected_queue_is_left_as_it_is;
    copies_go_as_their_messages_are_acknowledged_rejected_or_purged;
    a_direct_client_is_named_and_its_messages_are_counted;
    past_the_cap_publishing_goes_on_and_says_what_has_no_copy;
    with_the_other_cluster_blocked_only_strict_publishers_wait;
    an_application_cannot_read_copies_or_touch_those_of_another;
    a_drill_proves_a_recovery;
    a_dead_clusters_messages_are_recovered_once_in_order_and_whole;
    without_rules_nothing_is_left_of_the_copies;
}
