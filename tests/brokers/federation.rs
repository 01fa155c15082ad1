//! Links and equal topology, from the adoption of two clusters to the wiping of one.

use futures::StreamExt;
use serde_json::{Value, json};
use tandem_lab::{
    Alarm, Broker, Layout, PASSWORD, PATIENCE, Proxy, Stand, connect, eventually, fleet_file,
};

use super::tools::*;
use super::{QUICK_RETURN, release};
use crate::support::*;

/// The vhost "shop/eu", which a URL must escape.
const SHOP: &str = "shop%2Feu";

async fn furnish(a: &Broker) {
    put(a, &format!("vhosts/{SHOP}"), json!({})).await;
    put(a, "users/shop", json!({ "password": "shop-s3cret", "tags": "" })).await;
    let all = json!({ "configure": ".*", "write": ".*", "read": ".*" });
    put(a, &format!("permissions/{SHOP}/shop"), all).await;
    let topics = json!({ "exchange": "sales", "write": "^eu", "read": ".*" });
    put(a, &format!("topic-permissions/{SHOP}/shop"), topics).await;
    put(a, &format!("exchanges/{SHOP}/sales"), json!({ "type": "topic", "durable": true })).await;
    for queue in ["new", "old"] {
        put(
            a,
            &format!("queues/{SHOP}/{queue}"),
            json!({ "durable": true, "arguments": { "x-max-length": 99 } }),
        )
        .await;
        put(a, &format!("bindings/{SHOP}/e/sales/q/{queue}"), json!({ "routing_key": "eu.#" }))
            .await;
    }
    let ttl = json!({ "pattern": "^new$", "definition": { "message-ttl": 60_000 } });
    put(a, &format!("policies/{SHOP}/ttl"), ttl).await;
}

/// Imports the clusters, and gives the file that hands them over.
async fn adopt(stand: &Stand) -> String {
    let (plane, a, b) = (&stand.plane, &stand.a.brokers[0], &stand.b.brokers[0]);
    let before = [definitions(a).await, definitions(b).await];
    let live = [format!("dc1={}", a.management()), format!("dc2={}/#/", b.management())];
    let fleet = plane.ok(&["import", &live[0], &live[1]]).await.unwrap();
    assert!(!fleet.contains(PASSWORD));
    let exported = [("dc1", a, &before[0]), ("dc2", b, &before[1])].map(|(site, broker, all)| {
        let file = stand.lab.write(&format!("{site}.json"), all.to_string()).unwrap();
        format!("{site}={file},{}", broker.name())
    });
    let from_files = plane.ok(&["import", &exported[0], &exported[1]]).await.unwrap();
    assert_eq!(from_files.replace(":15672", ":21673"), fleet);

    let fleet = fleet
        .replace("main-dc1", "a")
        .replace("main-dc2", "b")
        .replace("\"default\"", "\"orders\"");
    plane.ok(&["apply", "-f", &stand.lab.write("fleet.toml", &fleet).unwrap()]).await.unwrap();
    not_ready(stand, r#"b lacks vhost \"shop/eu\", user \"shop\""#).await;
    for cluster in ["a", "b"] {
        plane.sees(cluster, "healthy").await.unwrap();
    }
    let check = plane.run(&["check"]).await.unwrap();
    assert!(!check.ok);
    assert_has(
        check.stdout,
        &["NOT READY", "-> Tandem sees to it", "too few brokers", "cluster_partition_handling"],
    );
    for order in [
        &["switch", "main", "--to", "b"][..],
        &["drill", "run", "main", "--yes"],
        &["maintenance", "start", "a"],
    ] {
        assert_has(plane.refused(order).await.unwrap(), &["b lacks", "--force"]);
    }
    a.raise(Alarm::Memory).await.unwrap();
    assert_has(
        plane.publishes_to("dc1", "b").await.unwrap()["reason"].to_string(),
        &["a is blocked", "b lacks vhost"],
    );
    a.clear(Alarm::Memory).await.unwrap();

    let full = fleet
        .replace("\"report-only\"", "\"full\"")
        .replace("\"none\"", "\"queue\"")
        .replace("\"30s\"", "\"1s\"");
    let full = stand.lab.write("fleet.toml", full).unwrap();
    let preview = plane.ok(&["apply", "-f", &full, "--dry-run"]).await.unwrap();
    assert_has(
        preview,
        &[r#"on b: create queue "new" in "shop/eu""#, r#"on a: create upstream "tandem.link""#],
    );
    assert_eq!([definitions(a).await, definitions(b).await], before);
    full
}

/// A direct consumer of the queue `new`, which gets it a link.
async fn read_directly(broker: &Broker) -> (lapin::Connection, lapin::Consumer) {
    let url = format!("amqp://shop:shop-s3cret@{}/{SHOP}", broker.name());
    let connection = lapin::Connection::connect(&url, Default::default()).await.unwrap();
    let consumer = consume(&connection.create_channel().await.unwrap(), "new", true).await;
    (connection, consumer)
}

async fn has_ttl_and_link(broker: &Broker, ttl: u64) {
    let wanted = json!({ "message-ttl": ttl, "federation-upstream": "tandem.link" });
    shows(broker, &format!("queues/{SHOP}/new"), |queue| {
        queue["effective_policy_definition"] == wanted
    })
    .await;
}

async fn is_furnished(broker: &Broker) {
    let bindings = broker.get(&format!("exchanges/{SHOP}/sales/bindings/source")).await.unwrap();
    assert_has(bindings.to_string(), &[r#""destination":"new""#, "eu.#"]);
    assert_eq!(
        broker.get(&format!("queues/{SHOP}/new")).await.unwrap()["arguments"]["x-max-length"],
        99
    );
    assert_eq!(
        broker.get(&format!("topic-permissions/{SHOP}/shop")).await.unwrap()[0]["write"],
        "^eu"
    );
    let url = format!("amqp://shop:shop-s3cret@{}/{SHOP}", broker.name());
    lapin::Connection::connect(&url, Default::default()).await.unwrap();
}

/// A queue that an application declares now is drained through the other cluster, while blocked.
async fn drains_across(stand: &Stand) {
    let (a, b) = (&stand.a.brokers[0], &stand.b.brokers[0]);
    connect(&a.amqp(), "sink", "quorum").await.unwrap();
    publish(a, "", "sink", 200).await;
    shows(b, "queues/%2F/sink", |queue| queue["type"] == "quorum").await;
    a.raise(Alarm::Memory).await.unwrap();
    let (_connection, channel) = connect(&b.amqp(), "sink", "quorum").await.unwrap();
    let options = lapin::options::BasicConsumeOptions { no_ack: true, ..Default::default() };
    let consumer = channel.basic_consume("sink".into(), "".into(), options, Default::default());
    let drained = consumer.await.unwrap().take(200).count();
    assert_eq!(tokio::time::timeout(tandem_lab::PATIENCE, drained).await.unwrap(), 200);
    a.clear(Alarm::Memory).await.unwrap();
}

/// A policymaker of a vhost can see that user's password.
async fn a_links_user_reads_one_vhost(a: &Broker, b: &Broker) {
    let upstream =
        a.get(&format!("parameters/federation-upstream/{SHOP}/tandem.link")).await.unwrap();
    let uri = reqwest::Url::parse(upstream["value"]["uri"][0].as_str().unwrap()).unwrap();
    let rights = json!({ "user": uri.username(), "vhost": "shop/eu", "configure": "^$", "write": "^$", "read": ".*" });
    assert_eq!(
        b.get(&format!("users/{}/permissions", uri.username())).await.unwrap(),
        json!([rights])
    );
    let other = a.get("parameters/federation-upstream/%2F/tandem.link").await.unwrap();
    assert!(!other.to_string().contains(uri.password().unwrap()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pair_is_adopted_linked_kept_equal_and_refilled() {
    let mut stand = Stand::start(lab(), Layout::SMALL, release(), [1, 1]).await.unwrap();
    let (plane, a, b) = (&stand.plane, &stand.a.brokers[0], &stand.b.brokers[0]);
    furnish(a).await;
    plane.ok(&["apply", "-f", &adopt(&stand).await]).await.unwrap();
    stand.ready().await.unwrap();
    is_furnished(b).await;
    let _reader = read_directly(a).await;
    has_ttl_and_link(a, 60_000).await;
    a_links_user_reads_one_vhost(a, b).await;
    drains_across(&stand).await;

    // All at once, since each waits for a pass: drift, a later policy, a deletion and a conflict.
    b.api("DELETE", "parameters/federation-upstream/%2F/tandem.link", Value::Null).await.unwrap();
    let later = json!({ "pattern": "ew", "priority": 9, "definition": { "message-ttl": 5_000 } });
    put(b, &format!("policies/{SHOP}/later"), later).await;
    a.api("DELETE", &format!("queues/{SHOP}/old"), Value::Null).await.unwrap();
    let odd = |length: u64| json!({ "durable": true, "arguments": { "x-max-length": length } });
    // One of the two is refused if a pass comes between them, and then they are alike.
    eventually("the clusters differ", async || {
        let path = format!("queues/%2F/odd-{}", rand::random::<u16>());
        tokio::try_join!(a.api("PUT", &path, odd(1)), b.api("PUT", &path, odd(2)))
    })
    .await
    .unwrap();
    not_ready(&stand, r#"differs from the other cluster, or from the fleet file, in queue \"odd"#)
        .await;
    has_ttl_and_link(a, 5_000).await;
    has_ttl_and_link(b, 5_000).await;
    shows(b, "parameters/federation-upstream/%2F/tandem.link", Value::is_object).await;

    // The API says that a link is running, and nothing crosses it.
    let links = |call: &str| {
        format!(
            "[catch sys:{call}(P) || P <- processes(), proc_lib:translate_initial_call(P) =:= {{rabbit_federation_queue_link, init, 1}}]."
        )
    };
    assert_has(b.eval(&links("suspend")).await.unwrap(), &["ok"]);
    let writes = metric(&stand, "tandem_broker_writes_total").await;
    not_ready(&stand, "the link from a to b is broken (no test message crosses").await;
    assert_eq!(metric(&stand, r#"tandem_link_up{pair="main",from="a",to="b"}"#).await, 0.0);
    assert_has(
        b.get("federation-links/%2F").await.unwrap().to_string(),
        &[r#""status":"running""#],
    );
    assert_has(plane.events("link").await.unwrap().join("\n"), &["from a to b is broken"]);
    assert_eq!(
        metric(&stand, "tandem_broker_writes_total").await,
        writes,
        "a converged pair was written to"
    );

    let before = definitions(a).await;
    assert!(!before["queues"].to_string().contains(r#""old""#), "a deleted queue came back");
    assert_has(
        plane.run(&["check"]).await.unwrap().stdout,
        &[r#"b still has what was deleted from the other cluster: queue "old""#],
    );
    stand.b.brokers[0].wipe().unwrap();
    not_ready(&stand, "b is down").await;
    stand.plane.publishes_to("dc2", "a").await.unwrap();
    stand.b.brokers[0].start().await.unwrap();
    stand.plane.publishes_to("dc2", "b").await.unwrap();
    is_furnished(&stand.b.brokers[0]).await;
    stand.ready().await.unwrap();
    assert_eq!(definitions(&stand.a.brokers[0]).await, before);

    let upstream = before["parameters"][0]["value"]["uri"][0].as_str().unwrap();
    let secret = upstream.split([':', '@']).nth(2).unwrap();
    let mut seen = stand.plane.ok(&["events", "-n", "1000"]).await.unwrap();
    stand.plane.nodes.iter_mut().for_each(|node| seen += &node.process().unwrap().output());
    assert!(secret.len() > 40 && !seen.contains(secret));
}

const DECLARED: &str = r##"
federation = "exchange"
link_backlog = 100
exchange = [{ name = "fed.test", type = "topic" }, { name = "inner", type = "fanout" }]
queue = [{ name = "copy" }, { name = "inner-copy", arguments = { x-max-length = 1000 } }]
binding = [{ exchange = "fed.test", queue = "copy", routing_key = "#" }, { exchange = "inner", queue = "inner-copy" }]
policy = [{ name = "spare", pattern = "^fed\\.test$", definition = { alternate-exchange = "amq.fanout" } }]
"##;

/// Each cluster has twenty messages in the queue `copy`.
async fn a_proxy_reads_the_far_cluster_only_for_what_has_no_copy(stand: &Stand) {
    let (a, b) = (&stand.a.brokers[0], &stand.b.brokers[0]);
    let proxy = Proxy::start(&stand.lab, &stand.plane, stand.lab.host(), "dc1", &[]).await.unwrap();
    let (_connection, channel) = connect(&proxy.amqp(), "work", "quorum").await.unwrap();
    publish(b, "", "work", 3).await;
    let no_ack = lapin::options::BasicConsumeOptions { no_ack: true, ..Default::default() };
    let mut consumers = Vec::new();
    for (queue, count) in [("copy", 20), ("work", 3)] {
        let consume = channel.basic_consume(queue.into(), "".into(), no_ack, Default::default());
        let mut consumer = consume.await.unwrap();
        let all = consumer.by_ref().take(count).count();
        assert_eq!(tokio::time::timeout(PATIENCE, all).await.unwrap(), count);
        consumers.push(consumer);
    }
    let are_left = async || {
        let depths = [depth(a, "copy").await?, depth(b, "copy").await?, depth(b, "work").await?];
        anyhow::ensure!(depths == [0, 20, 0], "they hold {depths:?}");
        Ok(())
    };
    eventually("the copies are left for dc2", are_left).await.unwrap();
    assert!(futures::poll!(consumers[0].next()).is_pending(), "a copy was delivered");
}

#[tokio::test(flavor = "multi_thread")]
async fn exchange_federation_gives_each_site_one_copy_and_bounds_what_waits() {
    let mut stand = Stand::start(lab(), Layout::SMALL, release(), [1, 1]).await.unwrap();
    let (plane, a, b) = (&stand.plane, &stand.a.brokers[0], &stand.b.brokers[0]);
    put(a, "exchanges/%2F/fed.test", json!({ "type": "topic", "durable": true })).await;
    put(a, "exchanges/%2F/inner", json!({ "type": "fanout", "durable": true })).await;
    put(a, "bindings/%2F/e/fed.test/e/inner", json!({ "routing_key": "#" })).await;
    stand.apply(&format!("{QUICK_RETURN}{DECLARED}")).await.unwrap();
    let export = stand.lab.write("export.toml", plane.ok(&["export"]).await.unwrap()).unwrap();
    assert_has(plane.ok(&["apply", "-f", &export]).await.unwrap(), &["No changes"]);

    for broker in [a, b] {
        let path = "exchanges/%2F/fed.test/bindings/source";
        shows(broker, path, |bindings| bindings.to_string().contains("federation: fed.test")).await;
        publish(broker, "fed.test", "key", 10).await;
    }
    a_whole_pass(&stand).await;
    for broker in [a, b] {
        assert_eq!(broker.get("queues/%2F/copy").await.unwrap()["type"], "quorum");
        assert_eq!(
            [depth(broker, "copy").await.unwrap(), depth(broker, "inner-copy").await.unwrap()],
            [20, 20]
        );
        let links = broker.get("federation-links").await.unwrap().to_string();
        assert!(
            !links.contains(r#""exchange":"federation:"#) && !links.contains("inner"),
            "{links}"
        );
    }

    a_proxy_reads_the_far_cluster_only_for_what_has_no_copy(&stand).await;

    stand.b.brokers[0].process().unwrap().kill();
    let a = &stand.a.brokers[0];
    publish(a, "fed.test", "key", 60).await;
    not_ready(&stand, r#"holds many messages for a link in queue \"federation: fed.test"#).await;
    assert_eq!(
        metric(&stand, r#"tandem_link_dropped_messages{pair="main",from="a",to="b"}"#).await,
        0.0
    );
    publish(a, "fed.test", "key", 90).await;
    let dropped = |status: &Value| status["pairs"][0]["links"][0]["dropped"].as_u64() >= Some(50);
    stand.plane.until(&["status"], dropped).await.unwrap();
    assert_eq!(depth(a, "tandem.link.overflow").await.unwrap(), 50);

    // A management API that fails, or hangs, costs a finding, and nothing else.
    let listener = tokio::net::TcpListener::bind((stand.lab.host().ip, 0)).await.unwrap();
    let failing = format!("http://{}", listener.local_addr().unwrap());
    let errors = axum::Router::new()
        .route("/hangs/{*path}", axum::routing::get(std::future::pending::<()>))
        .fallback(async || axum::http::StatusCode::INTERNAL_SERVER_ERROR);
    tokio::spawn(axum::serve(listener, errors).into_future());
    for (path, trouble) in [("", "fails (500"), ("/hangs", "does not answer")] {
        let fleet = fleet_file(&[&stand.a, &stand.b], DECLARED);
        let file = stand
            .lab
            .write("fleet.toml", fleet.replace(&a.management(), &format!("{failing}{path}")));
        stand.plane.ok(&["apply", "-f", &file.unwrap()]).await.unwrap();
        not_ready(&stand, &format!("a cannot be checked: its management API {trouble}")).await;
    }
}
