//! Brokers that other people have set up.

pub(crate) mod adoption;
pub(crate) mod exchanges;
pub(crate) mod load_balancer;
pub(crate) mod queues;
pub(crate) mod statistics;

use serde_json::{Value, json};
use tandem_lab::{Broker, ClusterOptions, Lab, Layout, Proxy, Testbed};

use super::helpers::*;
use super::{QUICK_RETURN, release};
use crate::support::*;

fn without_statistics() -> ClusterOptions {
    ClusterOptions {
        plugins: "rabbitmq_management,rabbitmq_federation_management,rabbitmq_shovel_management",
        settings: "management.disable_stats = true",
        ..ClusterOptions::new(release(), 1)
    }
}

async fn proxy(testbed: &Testbed, site: &str) -> Proxy {
    Proxy::start(&testbed.lab, &testbed.plane, testbed.lab.host(), site, &[]).await.unwrap()
}

/// Makes a durable queue of that type, with more `arguments`.
async fn declare(broker: &Broker, name: &str, kind: &str, mut arguments: Value) {
    arguments["x-queue-type"] = kind.into();
    put(broker, &format!("queues/%2F/{name}"), json!({ "durable": true, "arguments": arguments }))
        .await;
}

/// Creates the exchange `source` of the type `kind`, and binds `to` to it. `to` is "q/NAME" or "e/NAME".
async fn bind(broker: &Broker, (source, kind): (&str, &str), to: &str, key: &str) {
    put(broker, &format!("exchanges/%2F/{source}"), json!({ "type": kind, "durable": true })).await;
    put(broker, &format!("bindings/%2F/e/{source}/{to}"), json!({ "routing_key": key })).await;
}

/// Creates a quorum queue `orders`, whose dead letters reach the queue `rejected` by their own routing key.
async fn dead_letter_chain(broker: &Broker) {
    declare(broker, "orders", "quorum", json!({ "x-dead-letter-exchange": "dead" })).await;
    declare(broker, "rejected", "classic", json!({})).await;
    bind(broker, ("sales", "topic"), "q/orders", "order.*").await;
    bind(broker, ("dead", "topic"), "q/rejected", "order.*").await;
}

/// What is published to `delay` reaches the queue `due` through the exchange `work`.
async fn delay_chain(broker: &Broker) {
    declare(
        broker,
        "waiting",
        "classic",
        json!({ "x-message-ttl": 200, "x-dead-letter-exchange": "work" }),
    )
    .await;
    declare(broker, "due", "classic", json!({})).await;
    bind(broker, ("delay", "fanout"), "q/waiting", "").await;
    bind(broker, ("work", "fanout"), "q/due", "").await;
}

/// Rejects that many messages of `orders`, as a consumer that has not declared the queue.
async fn reject(address: &str, count: usize) {
    let (connection, channel) = open(address).await;
    channel.basic_qos(10, Default::default()).await.unwrap();
    let mut consumer = consume(&channel, "orders", false).await;
    for _ in 0..count {
        let delivery = next(&mut consumer).await;
        assert_eq!(
            (delivery.exchange.as_str(), delivery.routing_key.as_str()),
            ("sales", "order.new")
        );
        delivery.reject(Default::default()).await.unwrap();
    }
    channel.close(200, "".into()).await.unwrap();
    connection.close(200, "".into()).await.unwrap();
}

/// Connects `times` times. Each connection declares three named exclusive queues, and lasts up to 50 ms.
async fn churn(address: &str, times: u64) {
    let exclusive = lapin::options::QueueDeclareOptions { exclusive: true, ..Default::default() };
    let run: u32 = rand::random();
    let connections = async {
        for time in 0..times {
            let (connection, channel) = open(address).await;
            for queue in 0..3 {
                let name = format!("worker.{run}.{time}.{queue}");
                channel.queue_declare(name.into(), exclusive, Default::default()).await.unwrap();
            }
            tokio::time::sleep(std::time::Duration::from_millis(time * 7 % 50)).await;
            connection.close(200, "".into()).await.unwrap();
        }
    };
    tokio::time::timeout(tandem_lab::WAIT_LIMIT, connections).await.unwrap();
}
