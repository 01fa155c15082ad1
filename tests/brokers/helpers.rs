//! Fixtures and helpers that the RabbitMQ tests share. They act on brokers as a user would.

use futures::StreamExt;
use lapin::message::Delivery;
use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use lapin::{BasicProperties, Channel, Connection, Consumer};
use serde_json::Value;
use tandem_lab::{
    Broker, Lab, Layout, PASSWORD, Proxy, Testbed, Traffic, USERNAME, WAIT_LIMIT, eventually,
};

/// A fixture: a pair, and an application in dc1 that follows the directions.
pub(super) struct PairWithTraffic {
    traffic: Option<Traffic>,
    pub(super) testbed: Testbed,
}

impl PairWithTraffic {
    /// `brokers` has the size of each cluster, and `pair` the pair's settings in the fleet file.
    pub(super) async fn start(lab: Lab, layout: Layout, brokers: [usize; 2], pair: &str) -> Self {
        let testbed = Testbed::start(lab, layout, super::release(), brokers).await.unwrap();
        testbed.apply(pair).await.unwrap();
        let traffic = Traffic::start(testbed.plane.context("proxy").unwrap(), "dc1").await.unwrap();
        Self { traffic: Some(traffic), testbed }
    }

    pub(super) fn parts(&mut self) -> (&mut Testbed, &Traffic) {
        (
            &mut self.testbed,
            self.traffic.as_ref().expect("an earlier scene has stopped the traffic"),
        )
    }

    /// Stops the traffic if it still runs, and checks that each confirmed message was delivered.
    pub(super) async fn stop_traffic(&mut self) {
        if let Some(traffic) = self.traffic.take() {
            assert_eq!(traffic.finish().await.lost, 0);
        }
    }
}

/// A fixture: a pair, with a proxy in each site.
pub(super) struct ProxiedPair {
    pub(super) proxies: [Proxy; 2],
    pub(super) testbed: Testbed,
}

impl ProxiedPair {
    pub(super) async fn start(testbed: Testbed) -> Self {
        let start = async |site: &str| {
            Proxy::start(&testbed.lab, &testbed.plane, testbed.lab.host(), site, &[]).await.unwrap()
        };
        Self { proxies: [start("dc1").await, start("dc2").await], testbed }
    }

    pub(super) fn brokers(&self) -> [&Broker; 2] {
        [&self.testbed.a.brokers[0], &self.testbed.b.brokers[0]]
    }

    /// Declares a queue on both clusters through the management API, so that no edge sees the declaration.
    pub(super) async fn declare(&self, queue: &str, arguments: Value) {
        let settings = serde_json::json!({ "durable": true, "arguments": arguments });
        for broker in self.brokers() {
            put(broker, &format!("queues/%2F/{queue}"), settings.clone()).await;
        }
    }

    /// Runs `tandem reset` for the route `orders`.
    pub(super) async fn reset(&self) {
        self.testbed.plane.ok(&["reset", "--route", "orders"]).await.unwrap();
    }
}

/// Checks that the history has no move of publishers. If it has one, the verdicts say why.
pub(super) async fn assert_nothing_moved(testbed: &Testbed) {
    let moves = testbed.plane.events("moved").await.unwrap();
    assert_eq!(moves, [""; 0], "{:#?}", testbed.plane.events("verdict").await);
}

/// Creates an object through the management API.
pub(super) async fn put(broker: &Broker, path: &str, body: Value) {
    let method = if path.starts_with("bindings") { "POST" } else { "PUT" };
    broker.api(method, path, body).await.unwrap();
}

/// Waits until `wanted` accepts what the management API returns for `path`.
pub(super) async fn wait_for_api(broker: &Broker, path: &str, wanted: impl Fn(&Value) -> bool) {
    let check = async || {
        let answer = broker.get(path).await?;
        anyhow::ensure!(wanted(&answer), "it is {answer}");
        Ok(())
    };
    eventually(&format!("{path} is as wanted"), check).await.unwrap();
}

/// Waits until the pair's obstacles to a failover contain the text `obstacle`, and checks that it is not
/// ready.
pub(super) async fn wait_for_obstacle(testbed: &Testbed, obstacle: &str) {
    let wanted = |status: &Value| status["pairs"][0]["obstacles"].to_string().contains(obstacle);
    assert_eq!(testbed.plane.until(&["status"], wanted).await.unwrap()["pairs"][0]["ready"], false);
}

/// Opens a channel with confirms in the vhost `/`, on a broker or a proxy at `HOST:PORT`.
pub(super) async fn open(address: &str) -> (Connection, Channel) {
    let url = format!("amqp://{USERNAME}:{PASSWORD}@{address}/%2f");
    let connection = Connection::connect(&url, Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    channel.confirm_select(Default::default()).await.unwrap();
    (connection, channel)
}

/// Publishes `count` messages with the `user_id` property, and waits for the confirm of each.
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
    tokio::time::timeout(WAIT_LIMIT, consumer.next()).await.unwrap().unwrap().unwrap()
}

/// Returns how many messages are ready in a queue of the vhost `/`.
pub(super) async fn depth(broker: &Broker, queue: &str) -> anyhow::Result<u32> {
    let (connection, channel) = open(&broker.name()).await;
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    let declared = channel.queue_declare(queue.into(), passive, Default::default()).await?;
    connection.close(200, "".into()).await?;
    Ok(declared.message_count())
}

/// Waits until `queue` holds `count` messages on those brokers together.
pub(super) async fn wait_for_depth(brokers: &[&Broker], queue: &str, count: u32) {
    let check = async || {
        let depths =
            futures::future::try_join_all(brokers.iter().map(|it| depth(it, queue))).await?;
        anyhow::ensure!(depths.iter().sum::<u32>() == count, "it holds {depths:?}");
        Ok(())
    };
    eventually(&format!("{queue} holds {count}"), check).await.unwrap();
}

/// Returns the names of the user's queues and exchanges to which a running link brings messages.
pub(super) async fn linked(broker: &Broker) -> anyhow::Result<Vec<String>> {
    let links = broker.get("federation-links/%2F").await?;
    let running = links.as_array().into_iter().flatten().filter(|link| link["status"] == "running");
    let names = running.filter_map(|link| link["queue"].as_str().or(link["exchange"].as_str()));
    let mut names: Vec<String> =
        names.filter(|name| !name.starts_with("amq.")).map(str::to_owned).collect();
    names.sort();
    Ok(names)
}

/// Waits until exactly the queues and exchanges in `names` have a running link.
pub(super) async fn wait_for_links(broker: &Broker, names: &[&str]) {
    let check = async || {
        let linked = linked(broker).await?;
        anyhow::ensure!(linked == names, "it links {linked:?}");
        Ok(())
    };
    eventually(&format!("only {names:?} are linked"), check).await.unwrap();
}

/// Reads one metric from the leader.
pub(super) async fn metric(testbed: &Testbed, name: &str) -> f64 {
    testbed.plane.leader_metrics([name]).await.unwrap()[0]
}

/// Waits until the leader has made a whole pass over the brokers' topology that began after this call.
pub(super) async fn wait_for_full_pass(testbed: &Testbed) {
    let before = metric(testbed, "tandem_pass_seconds_count").await;
    let check = async || {
        anyhow::ensure!(
            metric(testbed, "tandem_pass_seconds_count").await >= before + 2.0,
            "not yet"
        );
        Ok(())
    };
    eventually("two passes have ended", check).await.unwrap();
}

/// Returns all of a broker's definitions, sorted so that they can be compared.
pub(super) async fn all_definitions(broker: &Broker) -> Value {
    let mut all = broker.get("definitions").await.unwrap();
    all["user_limits"] = broker.get("user-limits").await.unwrap();
    all.sort_all_objects();
    for list in all.as_object_mut().unwrap().values_mut().filter_map(Value::as_array_mut) {
        list.sort_by_key(Value::to_string);
    }
    all
}

/// Like [`all_definitions`], without the probe's vhost and the stamp.
pub(super) async fn definitions(broker: &Broker) -> Value {
    let mut all = all_definitions(broker).await;
    for list in all.as_object_mut().unwrap().values_mut().filter_map(Value::as_array_mut) {
        list.retain(|it| {
            it["vhost"] != "tandem.probe"
                && it["name"] != "tandem.probe"
                && it["name"] != "tandem.sync"
        });
    }
    all
}
