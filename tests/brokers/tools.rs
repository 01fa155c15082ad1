//! What tests do to brokers, as their users would.

use futures::StreamExt;
use lapin::message::Delivery;
use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use lapin::{BasicProperties, Channel, Connection, Consumer};
use serde_json::Value;
use tandem_lab::{Broker, PASSWORD, PATIENCE, Stand, USERNAME, eventually};

pub(super) async fn put(broker: &Broker, path: &str, body: Value) {
    let method = if path.starts_with("bindings") { "POST" } else { "PUT" };
    broker.api(method, path, body).await.unwrap();
}

pub(super) async fn shows(broker: &Broker, path: &str, wanted: impl Fn(&Value) -> bool) {
    let check = async || {
        let answer = broker.get(path).await?;
        anyhow::ensure!(wanted(&answer), "it is {answer}");
        Ok(())
    };
    eventually(&format!("{path} is as wanted"), check).await.unwrap();
}

pub(super) async fn not_ready(stand: &Stand, obstacle: &str) {
    let wanted = |status: &Value| status["pairs"][0]["obstacles"].to_string().contains(obstacle);
    assert_eq!(stand.plane.until(&["status"], wanted).await.unwrap()["pairs"][0]["ready"], false);
}

/// A channel with confirms in the vhost `/`, of a broker or a proxy at `HOST:PORT`.
pub(super) async fn open(address: &str) -> (Connection, Channel) {
    let url = format!("amqp://{USERNAME}:{PASSWORD}@{address}/%2f");
    let connection = Connection::connect(&url, Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    channel.confirm_select(Default::default()).await.unwrap();
    (connection, channel)
}

/// Each message says who sent it, and is confirmed.
pub(super) async fn send(channel: &Channel, exchange: &str, key: &str, count: usize) {
    let properties = BasicProperties::default().with_user_id(USERNAME.into());
    for _ in 0..count {
        let sent = channel.basic_publish(
            exchange.into(),
            key.into(),
            Default::default(),
            b"x",
            properties.clone(),
        );
        assert!(sent.await.unwrap().await.unwrap().is_ack());
    }
}

pub(super) async fn publish(broker: &Broker, exchange: &str, key: &str, count: usize) {
    let (_connection, channel) = open(&broker.name()).await;
    send(&channel, exchange, key, count).await;
}

pub(super) async fn consume(channel: &Channel, queue: &str, no_ack: bool) -> Consumer {
    let options = BasicConsumeOptions { no_ack, ..Default::default() };
    channel.basic_consume(queue.into(), "".into(), options, Default::default()).await.unwrap()
}

pub(super) async fn next(consumer: &mut Consumer) -> Delivery {
    tokio::time::timeout(PATIENCE, consumer.next()).await.unwrap().unwrap().unwrap()
}

/// The messages that are ready in a queue of `/`.
pub(super) async fn depth(broker: &Broker, queue: &str) -> anyhow::Result<u32> {
    let (connection, channel) = open(&broker.name()).await;
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    let declared = channel.queue_declare(queue.into(), passive, Default::default()).await?;
    connection.close(200, "".into()).await?;
    Ok(declared.message_count())
}

/// Waits until `queue` holds `count` messages on those brokers together.
pub(super) async fn holds(brokers: &[&Broker], queue: &str, count: u32) {
    let check = async || {
        let depths =
            futures::future::try_join_all(brokers.iter().map(|it| depth(it, queue))).await?;
        anyhow::ensure!(depths.iter().sum::<u32>() == count, "it holds {depths:?}");
        Ok(())
    };
    eventually(&format!("{queue} holds {count}"), check).await.unwrap();
}

/// The names of the user's queues and exchanges to which a running link brings messages.
pub(super) async fn linked(broker: &Broker) -> anyhow::Result<Vec<String>> {
    let links = broker.get("federation-links/%2F").await?;
    let running = links.as_array().into_iter().flatten().filter(|link| link["status"] == "running");
    let names = running.filter_map(|link| link["queue"].as_str().or(link["exchange"].as_str()));
    let mut names: Vec<String> =
        names.filter(|name| !name.starts_with("amq.")).map(str::to_owned).collect();
    names.sort();
    Ok(names)
}

pub(super) async fn links_only(broker: &Broker, names: &[&str]) {
    let check = async || {
        let linked = linked(broker).await?;
        anyhow::ensure!(linked == names, "it links {linked:?}");
        Ok(())
    };
    eventually(&format!("only {names:?} are linked"), check).await.unwrap();
}

/// A figure of the leader's.
pub(super) async fn metric(stand: &Stand, name: &str) -> f64 {
    stand.plane.leader_metrics([name]).await.unwrap()[0]
}

/// Waits for a pass that began after this call.
pub(super) async fn a_whole_pass(stand: &Stand) {
    let before = metric(stand, "tandem_pass_seconds_count").await;
    let check = async || {
        anyhow::ensure!(
            metric(stand, "tandem_pass_seconds_count").await >= before + 2.0,
            "not yet"
        );
        Ok(())
    };
    eventually("two passes have ended", check).await.unwrap();
}

/// All that is defined on a broker, in one order.
pub(super) async fn all_definitions(broker: &Broker) -> Value {
    let mut all = broker.get("definitions").await.unwrap();
    all["user_limits"] = broker.get("user-limits").await.unwrap();
    all.sort_all_objects();
    for list in all.as_object_mut().unwrap().values_mut().filter_map(Value::as_array_mut) {
        list.sort_by_key(Value::to_string);
    }
    all
}

/// The same without the probe's vhost.
pub(super) async fn definitions(broker: &Broker) -> Value {
    let mut all = all_definitions(broker).await;
    for list in all.as_object_mut().unwrap().values_mut().filter_map(Value::as_array_mut) {
        list.retain(|it| it["vhost"] != "tandem.probe" && it["name"] != "tandem.probe");
    }
    all
}
