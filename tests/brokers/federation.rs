//! Links and equal topology, from the adoption of two clusters to the wiping of one.

use futures::StreamExt;
use serde_json::{Value, json};
use tandem_lab::{
    Alarm, Broker, Lab, Layout, PASSWORD, Proxy, Testbed, WAIT_LIMIT, connect, eventually,
    fleet_file,
};

use super::helpers::*;
use super::{QUICK_RETURN, release};
use crate::support::*;

/// The vhost "shop/eu", which a URL must escape.
const SHOP: &str = "shop%2Feu";

async fn populate(a: &Broker) {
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

/// Imports the clusters, applies the report-only fleet, and checks that it writes nothing. Returns the path
/// of a fleet file with full sync and queue federation.
async fn adopt(testbed: &Testbed) -> String {
    let (plane, a, b) = (&testbed.plane, &testbed.a.brokers[0], &testbed.b.brokers[0]);
    let before = [definitions(a).await, definitions(b).await];
    let live = [format!("dc1={}", a.management()), format!("dc2={}/#/", b.management())];
    let fleet = plane.ok(&["import", &live[0], &live[1]]).await.unwrap();
    assert!(!fleet.contains(PASSWORD));
    let exported = [("dc1", a, &before[0]), ("dc2", b, &before[1])].map(|(site, broker, all)| {
        let file = testbed.lab.write(&format!("{site}.json"), all.to_string()).unwrap();
        format!("{site}={file},{}", broker.name())
    });
    let from_files = plane.ok(&["import", &exported[0], &exported[1]]).await.unwrap();
    assert_eq!(from_files.replace(":15672", ":21673"), fleet);

    let fleet = fleet
        .replace("main-dc1", "a")
        .replace("main-dc2", "b")
        .replace("\"default\"", "\"orders\"");
    plane.ok(&["apply", "-f", &testbed.lab.write("fleet.toml", &fleet).unwrap()]).await.unwrap();
    wait_for_obstacle(testbed, r#"b lacks vhost \"shop/eu\", user \"shop\""#).await;
    for cluster in ["a", "b"] {
        plane.wait_for_health(cluster, "healthy").await.unwrap();
    }
    let check = plane.run(&["check"]).await.unwrap();
    assert!(!check.ok);
    assert_contains(
        check.stdout,
        &["NOT READY", "-> Tandem sees to it", "too few brokers", "cluster_partition_handling"],
    );
    for command in [
        &["switch", "main", "--to", "b"][..],
        &["drill", "run", "main", "--yes"],
        &["maintenance", "start", "a"],
    ] {
        assert_contains(plane.refused(command).await.unwrap(), &["b lacks", "--force"]);
    }
    a.raise(Alarm::Memory).await.unwrap();
    assert_contains(
        plane.wait_for_target("dc1", "b").await.unwrap()["reason"].to_string(),
        &["a is blocked", "b lacks vhost"],
    );
    a.clear(Alarm::Memory).await.unwrap();

    let full = fleet
        .replace("\"report-only\"", "\"full\"")
        .replace("\"none\"", "\"queue\"")
        .replace("\"30s\"", "\"1s\"");
    let full = testbed.lab.write("fleet.toml", full).unwrap();
    let preview = plane.ok(&["apply", "-f", &full, "--dry-run"]).await.unwrap();
    assert_contains(
        preview,
        &[r#"on b: create queue "new" in "shop/eu""#, r#"on a: create upstream "tandem.link""#],
    );
    assert_eq!([definitions(a).await, definitions(b).await], before);
    full
}

/// Starts a direct consumer of the queue `new`, which gives that queue a link.
async fn read_directly(broker: &Broker) -> (lapin::Connection, lapin::Consumer) {
    let url = format!("amqp://shop:shop-s3cret@{}/{SHOP}", broker.name());
    let connection = lapin::Connection::connect(&url, Default::default()).await.unwrap();
    let consumer = consume(&connection.create_channel().await.unwrap(), "new", true).await;
    (connection, consumer)
}

async fn has_ttl_and_link(broker: &Broker, ttl: u64) {
    let wanted = json!({ "message-ttl": ttl, "federation-upstream": "tandem.link" });
    wait_for_api(broker, &format!("queues/{SHOP}/new"), |queue| {
        queue["effective_policy_definition"] == wanted
    })
    .await;
}

async fn assert_populated(broker: &Broker) {
    let bindings = broker.get(&format!("exchanges/{SHOP}/sales/bindings/source")).await.unwrap();
    assert_contains(bindings.to_string(), &[r#""destination":"new""#, "eu.#"]);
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
async fn a_new_queue_is_drained_across_while_its_cluster_is_blocked(fixture: &Adoption) {
    let testbed = &fixture.testbed;
    let (a, b) = (&testbed.a.brokers[0], &testbed.b.brokers[0]);
    connect(&a.amqp(), "sink", "quorum").await.unwrap();
    publish(a, "", "sink", 200).await;
    wait_for_api(b, "queues/%2F/sink", |queue| queue["type"] == "quorum").await;
    a.raise(Alarm::Memory).await.unwrap();
    let (_connection, channel) = connect(&b.amqp(), "sink", "quorum").await.unwrap();
    let options = lapin::options::BasicConsumeOptions { no_ack: true, ..Default::default() };
    let consumer = channel.basic_consume("sink".into(), "".into(), options, Default::default());
    let drained = consumer.await.unwrap().take(200).count();
    assert_eq!(tokio::time::timeout(tandem_lab::WAIT_LIMIT, drained).await.unwrap(), 200);
    a.clear(Alarm::Memory).await.unwrap();
}

/// This matters because a vhost's policymaker can read that user's password.
async fn a_links_user_reads_only_one_vhost(fixture: &Adoption) {
    let (a, b) = (&fixture.testbed.a.brokers[0], &fixture.testbed.b.brokers[0]);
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

/// Two clusters that no fleet names yet. Only a has an application's definitions.
struct Adoption {
    /// A direct consumer on a, which keeps its queue's link in place.
    _reader: Option<(lapin::Connection, lapin::Consumer)>,
    testbed: Testbed,
}

async fn set_up_for_adoption(lab: Lab) -> Adoption {
    let testbed = Testbed::start(lab, Layout::SMALL, release(), [1, 1]).await.unwrap();
    populate(&testbed.a.brokers[0]).await;
    Adoption { _reader: None, testbed }
}

async fn an_imported_pair_is_only_reported_on_until_full_sync_copies_it(fixture: &Adoption) {
    let testbed = &fixture.testbed;
    testbed.plane.ok(&["apply", "-f", &adopt(testbed).await]).await.unwrap();
    testbed.wait_until_ready().await.unwrap();
    assert_populated(&testbed.b.brokers[0]).await;
}

async fn a_direct_consumers_queue_gets_a_link_and_keeps_its_policy(fixture: &mut Adoption) {
    let a = &fixture.testbed.a.brokers[0];
    fixture._reader = Some(read_directly(a).await);
    has_ttl_and_link(a, 60_000).await;
}

async fn drift_is_repaired_and_a_conflict_is_reported(fixture: &Adoption) {
    let testbed = &fixture.testbed;
    let (a, b) = (&testbed.a.brokers[0], &testbed.b.brokers[0]);
    // Four changes at once, since each waits for a pass: drift, a later policy, a deletion and a conflict.
    b.api("DELETE", "parameters/federation-upstream/%2F/tandem.link", Value::Null).await.unwrap();
    let later = json!({ "pattern": "ew", "priority": 9, "definition": { "message-ttl": 5_000 } });
    put(b, &format!("policies/{SHOP}/later"), later).await;
    a.api("DELETE", &format!("queues/{SHOP}/old"), Value::Null).await.unwrap();
    let odd = |length: u64| json!({ "durable": true, "arguments": { "x-max-length": length } });
    // If a pass comes between the two requests, one is refused and the queues are alike. Then try again.
    eventually("the clusters differ", async || {
        let path = format!("queues/%2F/odd-{}", rand::random::<u16>());
        tokio::try_join!(a.api("PUT", &path, odd(1)), b.api("PUT", &path, odd(2)))
    })
    .await
    .unwrap();
    wait_for_obstacle(
        testbed,
        r#"differs from the other cluster, or from the fleet file, in queue \"odd"#,
    )
    .await;
    has_ttl_and_link(a, 5_000).await;
    has_ttl_and_link(b, 5_000).await;
    wait_for_api(b, "parameters/federation-upstream/%2F/tandem.link", Value::is_object).await;
}

async fn a_running_link_that_carries_nothing_is_broken(fixture: &Adoption) {
    let testbed = &fixture.testbed;
    let (plane, b) = (&testbed.plane, &testbed.b.brokers[0]);
    // Suspend b's links: the API says that they are running, and nothing crosses them.
    let links = |call: &str| {
        format!(
            "[catch sys:{call}(P) || P <- processes(), proc_lib:translate_initial_call(P) =:= {{rabbit_federation_queue_link, init, 1}}]."
        )
    };
    assert_contains(b.eval(&links("suspend")).await.unwrap(), &["ok"]);
    let writes = metric(testbed, "tandem_broker_writes_total").await;
    wait_for_obstacle(testbed, "the link from a to b is broken (no test message crosses").await;
    assert_eq!(metric(testbed, r#"tandem_link_up{pair="main",from="a",to="b"}"#).await, 0.0);
    assert_contains(
        b.get("federation-links/%2F").await.unwrap().to_string(),
        &[r#""status":"running""#],
    );
    assert_contains(plane.events("link").await.unwrap().join("\n"), &["from a to b is broken"]);
    assert_eq!(
        metric(testbed, "tandem_broker_writes_total").await,
        writes,
        "a converged pair was written to"
    );
}

async fn a_deleted_queue_goes_from_both_clusters(fixture: &Adoption) {
    for cluster in [&fixture.testbed.b, &fixture.testbed.a] {
        let is_gone = |all: &Value| !all.to_string().contains(r#""old""#);
        wait_for_api(&cluster.brokers[0], &format!("queues/{SHOP}?columns=name"), is_gone).await;
    }
}

async fn a_wiped_cluster_is_filled_again(fixture: &mut Adoption) {
    let testbed = &mut fixture.testbed;
    let before = definitions(&testbed.a.brokers[0]).await;
    testbed.b.brokers[0].wipe().unwrap();
    wait_for_obstacle(testbed, "b is down").await;
    testbed.plane.wait_for_target("dc2", "a").await.unwrap();
    testbed.b.brokers[0].start().await.unwrap();
    testbed.plane.wait_for_target("dc2", "b").await.unwrap();
    assert_populated(&testbed.b.brokers[0]).await;
    testbed.wait_until_ready().await.unwrap();
    assert_eq!(definitions(&testbed.a.brokers[0]).await, before);
}

async fn a_links_password_is_in_no_event_or_log(fixture: &mut Adoption) {
    let testbed = &mut fixture.testbed;
    let on_a = definitions(&testbed.a.brokers[0]).await;
    let upstream = on_a["parameters"][0]["value"]["uri"][0].as_str().unwrap();
    let secret = upstream.split([':', '@']).nth(2).unwrap();
    let mut seen = testbed.plane.ok(&["events", "-n", "1000"]).await.unwrap();
    testbed.plane.nodes.iter_mut().for_each(|node| seen += &node.process().unwrap().output());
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

/// The scene before leaves twenty messages in the queue `copy` on each cluster.
async fn a_proxy_reads_the_far_cluster_only_for_what_has_no_copy(testbed: &Testbed) {
    let (a, b) = (&testbed.a.brokers[0], &testbed.b.brokers[0]);
    let proxy =
        Proxy::start(&testbed.lab, &testbed.plane, testbed.lab.host(), "dc1", &[]).await.unwrap();
    let (_connection, channel) = connect(&proxy.amqp(), "work", "quorum").await.unwrap();
    publish(b, "", "work", 3).await;
    let no_ack = lapin::options::BasicConsumeOptions { no_ack: true, ..Default::default() };
    let mut consumers = Vec::new();
    for (queue, count) in [("copy", 20), ("work", 3)] {
        let consume = channel.basic_consume(queue.into(), "".into(), no_ack, Default::default());
        let mut consumer = consume.await.unwrap();
        let all = consumer.by_ref().take(count).count();
        assert_eq!(tokio::time::timeout(WAIT_LIMIT, all).await.unwrap(), count);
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

async fn set_up_declared_topology(lab: Lab) -> Testbed {
    let testbed = Testbed::start(lab, Layout::SMALL, release(), [1, 1]).await.unwrap();
    let a = &testbed.a.brokers[0];
    put(a, "exchanges/%2F/fed.test", json!({ "type": "topic", "durable": true })).await;
    put(a, "exchanges/%2F/inner", json!({ "type": "fanout", "durable": true })).await;
    put(a, "bindings/%2F/e/fed.test/e/inner", json!({ "routing_key": "#" })).await;
    testbed.apply(&format!("{QUICK_RETURN}{DECLARED}")).await.unwrap();
    testbed
}

async fn an_export_applies_with_no_changes(testbed: &Testbed) {
    let plane = &testbed.plane;
    let export = testbed.lab.write("export.toml", plane.ok(&["export"]).await.unwrap()).unwrap();
    assert_contains(plane.ok(&["apply", "-f", &export]).await.unwrap(), &["No changes"]);
}

async fn each_site_gets_one_copy(testbed: &Testbed) {
    let (a, b) = (&testbed.a.brokers[0], &testbed.b.brokers[0]);
    for broker in [a, b] {
        let path = "exchanges/%2F/fed.test/bindings/source";
        wait_for_api(broker, path, |bindings| {
            bindings.to_string().contains("federation: fed.test")
        })
        .await;
        publish(broker, "fed.test", "key", 10).await;
    }
    wait_for_full_pass(testbed).await;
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
}

async fn what_waits_for_a_dead_cluster_is_bounded(testbed: &mut Testbed) {
    testbed.b.brokers[0].process().unwrap().kill();
    let a = &testbed.a.brokers[0];
    publish(a, "fed.test", "key", 60).await;
    wait_for_obstacle(testbed, r#"holds many messages for a link in queue \"federation: fed.test"#)
        .await;
    assert_eq!(
        metric(testbed, r#"tandem_link_dropped_messages{pair="main",from="a",to="b"}"#).await,
        0.0
    );
    publish(a, "fed.test", "key", 90).await;
    let dropped = |status: &Value| status["pairs"][0]["links"][0]["dropped"].as_u64() >= Some(50);
    testbed.plane.until(&["status"], dropped).await.unwrap();
    assert_eq!(depth(a, "tandem.link.overflow").await.unwrap(), 50);
}

async fn a_failing_management_api_is_an_obstacle(testbed: &Testbed) {
    let a = &testbed.a.brokers[0];
    // A management API that fails, or hangs, costs a finding, and nothing else.
    let listener = tokio::net::TcpListener::bind((testbed.lab.host().ip, 0)).await.unwrap();
    let failing = format!("http://{}", listener.local_addr().unwrap());
    let errors = axum::Router::new()
        .route("/hangs/{*path}", axum::routing::get(std::future::pending::<()>))
        .fallback(async || axum::http::StatusCode::INTERNAL_SERVER_ERROR);
    tokio::spawn(axum::serve(listener, errors).into_future());
    for (path, symptom) in [("", "fails (500"), ("/hangs", "does not answer")] {
        let fleet = fleet_file(&[&testbed.a, &testbed.b], DECLARED);
        let file = testbed
            .lab
            .write("fleet.toml", fleet.replace(&a.management(), &format!("{failing}{path}")));
        testbed.plane.ok(&["apply", "-f", &file.unwrap()]).await.unwrap();
        wait_for_obstacle(testbed, &format!("a cannot be checked: its management API {symptom}"))
            .await;
    }
}

scenes! {
    mod adoption;
    set_up: set_up_for_adoption;
    an_imported_pair_is_only_reported_on_until_full_sync_copies_it;
    a_direct_consumers_queue_gets_a_link_and_keeps_its_policy
        after an_imported_pair_is_only_reported_on_until_full_sync_copies_it;
    a_links_user_reads_only_one_vhost
        after a_direct_consumers_queue_gets_a_link_and_keeps_its_policy;
    a_new_queue_is_drained_across_while_its_cluster_is_blocked
        after an_imported_pair_is_only_reported_on_until_full_sync_copies_it;
    drift_is_repaired_and_a_conflict_is_reported
        after a_direct_consumers_queue_gets_a_link_and_keeps_its_policy;
    a_running_link_that_carries_nothing_is_broken
        after a_new_queue_is_drained_across_while_its_cluster_is_blocked,
            drift_is_repaired_and_a_conflict_is_reported;
    a_deleted_queue_goes_from_both_clusters
        after drift_is_repaired_and_a_conflict_is_reported;
    a_wiped_cluster_is_filled_again after drift_is_repaired_and_a_conflict_is_reported;
    a_links_password_is_in_no_event_or_log after a_wiped_cluster_is_filled_again;
}

scenes! {
    mod declared_exchanges;
    set_up: set_up_declared_topology;
    an_export_applies_with_no_changes;
    each_site_gets_one_copy;
    a_proxy_reads_the_far_cluster_only_for_what_has_no_copy after each_site_gets_one_copy;
    what_waits_for_a_dead_cluster_is_bounded after each_site_gets_one_copy;
    a_failing_management_api_is_an_obstacle;
}
