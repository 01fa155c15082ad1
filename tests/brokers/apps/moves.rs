//! One route on several pairs, and moves between them.

use futures::future::try_join_all;
use serde_json::{Value, json};
use tandem_lab::{Application, Key, eventually};

use super::*;
use crate::browser::Browser;

pub(super) async fn messages_follow_the_weights(fixture: &TwoPairs) {
    let (plane, near) = (&fixture.testbed.plane, [&fixture.testbed.a, &fixture.second_pair.c]);
    fixture.json_line("app create wide").await;
    plane.grant("--topic wide --queue wide.q --bind wide.q=# --producer wide --consumer wide --rate 10 --pair main").await.unwrap();
    let key = plane.key("issue", "wide", "wide").await.unwrap();
    let (_connection, channel) = key.connect(&fixture.proxy.address()).await.unwrap();
    let send = async |flags: &str, keys: Vec<String>| {
        fixture.json_line(&format!("route set wide {flags}")).await;
        fixture.until("route moves", |list| list["moves"][0].is_null()).await;
        fixture
            .until("status", |status| {
                status["edges"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .all(|edge| edge["lagging"] == false || edge["connected"] == false)
            })
            .await;
        channel.queue_purge("wide.q".into(), Default::default()).await.unwrap();
        try_join_all(keys.iter().map(|key| publish(&channel, "wide", key))).await.unwrap();
        [depth(near[0], "wide.q").await, depth(near[1], "wide.q").await]
    };
    let [main, spare] = send("--pair main=70 --pair spare=30", vec!["k".into(); 300]).await;
    assert!(main.abs_diff(210) <= 3 && main + spare == 300, "{main} and {spare}");
    let depths =
        send("--pair main=50 --pair spare=50 --spread routing-key", vec!["k".into(); 50]).await;
    assert!(depths.contains(&50), "{depths:?}");
    let depths =
        send("--pair main=50 --pair spare=50", (0..50).map(|key| key.to_string()).collect()).await;
    assert!(!depths.contains(&0), "{depths:?}");

    let sdk = key.sdk(plane, "dc2").unwrap();
    let mut consumer = sdk.consumer("wide", "wide.q", 10).await.unwrap();
    for _ in 0..50 {
        consumer.next().await.unwrap().unwrap().ack();
    }
    sdk.shutdown().await;
}

pub(super) async fn a_binding_to_a_foreign_queue_blocks_the_move_of_an_adopted_topic(
    fixture: &TwoPairs,
) {
    let (plane, broker) = (&fixture.testbed.plane, &fixture.testbed.a.brokers[0]);
    // The topic is in another vhost than its application's first one, and its queue's name looks like a
    // pattern.
    let queue = "old(.*)|q";
    let objects = json!({
        "exchanges": [{ "vhost": "shop", "name": "old", "type": "fanout", "durable": true, "auto_delete": false, "arguments": {} }],
        "queues": (["old(.*)|q", "oldest"].map(|name| json!({ "vhost": "shop", "name": name, "durable": true, "auto_delete": false, "arguments": {} }))),
        "bindings": (["old(.*)|q", "oldest"].map(|name| json!({ "vhost": "shop", "source": "old", "destination": name, "destination_type": "queue", "routing_key": "", "arguments": {} }))),
    });
    broker.api("POST", "definitions", objects).await.unwrap();
    let (_connection, channel) = admin(&broker.name(), "shop").await;
    publish(&channel, "old", "from before").await.unwrap();

    let key = plane.create_topic("heir", "spare").await.unwrap();
    let flags = format!("--topic old --queue {queue} --consumer heir --vhost shop --pair main");
    assert_contains(plane.grant(&flags).await.unwrap_err().to_string(), &["--adopt"]);
    let approved = plane.grant(&format!("{flags} --adopt")).await.unwrap();
    assert_contains(approved["placement"].to_string(), &["a binding from exchange", "oldest"]);
    assert_contains(
        fixture.refused("route move old --to spare").await,
        &["is not moved", "oldest"],
    );

    let far = &fixture.testbed.b.brokers[0];
    eventually("it is copied", async || far.get("queues/shop/old%28.%2A%29%7Cq").await)
        .await
        .unwrap();
    let sdk = key.sdk(plane, "dc1").unwrap();
    let delivery = sdk.consumer("old", queue, 1).await.unwrap().next().await.unwrap().unwrap();
    assert_eq!(delivery.message.body, "from before");
    delivery.ack();
    sdk.shutdown().await;
    let url = format!("amqp://{}:{}@{}/shop", key.user, key.secret, broker.name());
    let direct = Connection::connect(&url, Default::default()).await.unwrap();
    let refusal = direct
        .create_channel()
        .await
        .unwrap()
        .basic_get("oldest".into(), Default::default())
        .await
        .unwrap_err();
    assert_contains(refusal.to_string(), &["ACCESS_REFUSED"]);
}

fn waits_for(what: &str) -> impl Fn(&Value) -> bool {
    move |list| list["moves"][0]["waiting_for"].as_str().is_some_and(|text| text.contains(what))
}

pub(super) async fn a_topic_moves_under_load(fixture: &mut TwoPairs) {
    let key = fixture.testbed.plane.create_topic("busy", "main").await.unwrap();
    fixture.json_line("app create stray").await;
    fixture.testbed.plane.grant("--topic busy --producer stray --rate 1").await.unwrap();
    let stray: Key = fixture.testbed.plane.key("issue", "stray", "busy").await.unwrap();
    let (old, proxy) = (fixture.testbed.a.brokers[0].name(), fixture.proxy.address());
    let (_direct, straggler) = stray.connect(&old).await.unwrap();
    publish(&straggler, "busy", "nowhere").await.unwrap();
    let application = Application::with_key(&proxy, &key).await.unwrap();
    application.wait_for_confirms().await.unwrap();
    application.set_consuming(false);
    application.wait_for_confirms().await.unwrap();

    fixture.json_line("route move busy --to spare --wait 0s").await;
    fixture.until("route moves", waits_for(&stray.user)).await;
    fixture.json_line("route move busy --to spare --force --wait 0s").await;
    fixture.until("route moves", |list| list["moves"][0]["phase"] == "fencing").await;
    let leader = fixture.testbed.plane.leader().await.unwrap();
    fixture.testbed.plane.node(&leader).unwrap().process().unwrap().kill();
    fixture.until("route moves", waits_for("consumers to take")).await;
    fixture.testbed.plane.node(&leader).unwrap().start().await.unwrap();

    // The fence holds for a channel that had the right, and for a new one.
    publish(&straggler, "busy", "busy.q").await.unwrap_err();
    let (_again, channel) = stray.connect(&old).await.unwrap();
    assert_contains(publish(&channel, "busy", "busy.q").await.unwrap_err(), &["ACCESS_REFUSED"]);
    application.set_consuming(true);
    assert_eq!(
        fixture.json_line("route move busy --to spare").await["pairs"],
        json!({ "spare": 100 })
    );
    application.wait_for_confirms().await.unwrap();
    application.finish().await.unwrap();
    assert_eq!(depth(&fixture.testbed.a, "busy.q").await, 0);
}

/// Opens a channel with confirms as `legacy`, a broker user that Tandem did not create.
async fn legacy(address: &str) -> (Connection, Channel) {
    let connection =
        Connection::connect(&format!("amqp://legacy:pw@{address}/shop"), Default::default())
            .await
            .unwrap();
    let channel = connection.create_channel().await.unwrap();
    channel.confirm_select(Default::default()).await.unwrap();
    (connection, channel)
}

pub(super) async fn an_adopted_topic_waits_for_its_old_producer(fixture: &TwoPairs) {
    let (plane, broker) = (&fixture.testbed.plane, &fixture.testbed.a.brokers[0]);
    broker.api("PUT", "users/legacy", json!({ "password": "pw", "tags": "" })).await.unwrap();
    broker
        .api(
            "PUT",
            "permissions/shop/legacy",
            json!({ "configure": ".*", "write": ".*", "read": ".*" }),
        )
        .await
        .unwrap();
    broker
        .api("PUT", "exchanges/shop/aged", json!({ "type": "fanout", "durable": true }))
        .await
        .unwrap();
    broker.api("PUT", "queues/shop/aged.q", json!({ "durable": true })).await.unwrap();
    broker.api("POST", "bindings/shop/e/aged/q/aged.q", json!({})).await.unwrap();
    fixture.json_line("app create aged").await;
    plane.grant("--topic aged --queue aged.q --producer aged --consumer aged --rate 1 --vhost shop --pair main --adopt").await.unwrap();
    let key = plane.key("issue", "aged", "aged").await.unwrap();
    let application = Application::with_key(&fixture.proxy.address(), &key).await.unwrap();

    let (connection, channel) = legacy(&broker.name()).await;

    let keeps_publishing = async {
        loop {
            publish(&channel, "aged", "0").await.unwrap();
            application.wait_for_confirms().await.unwrap();
        }
    };
    let is_named = async {
        eventually("it is listed", async || {
            broker
                .get("connections")
                .await?
                .to_string()
                .contains("legacy")
                .then_some(())
                .ok_or(anyhow::anyhow!("it is not"))
        })
        .await
        .unwrap();
        fixture.json_line("route move aged --to spare --wait 0s").await;
        fixture.until("route moves", waits_for(r#"may come from user "legacy""#)).await
    };
    let moves =
        tokio::select! { moves = is_named => moves, () = keeps_publishing => unreachable!() };
    assert_eq!(moves["moves"][0]["phase"], "shifting");
    connection.close(200, "".into()).await.unwrap();
    fixture.json_line("route move aged --to spare").await;
    application.wait_for_confirms().await.unwrap();
    application.finish().await.unwrap();

    let (_connection, channel) = legacy(&broker.name()).await;
    publish(&channel, "amq.topic", "other").await.unwrap();
    assert_contains(publish(&channel, "aged", "0").await.unwrap_err(), &["ACCESS_REFUSED"]);
}

pub(super) async fn a_move_is_cancelled_and_a_pair_drained(fixture: &TwoPairs) {
    let plane = &fixture.testbed.plane;
    let key = plane.create_topic("roam", "main").await.unwrap();
    let topic = Application::with_sdk_key(plane, "dc2", &key).await.unwrap();
    topic.set_consuming(false);
    topic.wait_for_confirms().await.unwrap();
    fixture.json_line("route move roam --to spare --wait 0s").await;
    fixture.until("route moves", waits_for("consumers to take")).await;
    fixture.json_line("route move roam --cancel --wait 0s").await;
    topic.set_consuming(true);
    fixture.until("route moves", |list| list["moves"][0].is_null()).await;
    assert_eq!(
        fixture.json_line("route get roam --site dc1").await["weights"],
        json!({ "main": 100 })
    );
    topic.wait_for_confirms().await.unwrap();

    // A whole vhost takes its users along, and is fenced through their permissions.
    let broker = &fixture.testbed.a.brokers[0];
    let whole = Application::with_connection(legacy(&fixture.proxy.address()).await, "legacy.q")
        .await
        .unwrap();
    whole.wait_for_confirms().await.unwrap();
    fixture.json_line("pair drain main").await;
    for application in [topic, whole] {
        application.wait_for_confirms().await.unwrap();
        application.finish().await.unwrap();
    }
    let (_connection, channel) = legacy(&broker.name()).await;
    assert_contains(publish(&channel, "", "legacy.q").await.unwrap_err(), &["ACCESS_REFUSED"]);
    assert_contains(plane.create_topic("late", "main").await.unwrap_err().to_string(), &["closed"]);
    fixture.json_line("pair open main").await;
    fixture.json_line("route set orders --pair main=50 --pair spare=50").await;
    eventually("the fence is lifted", async || {
        let (_connection, channel) = legacy(&broker.name()).await;
        publish(&channel, "", "legacy.q").await.map_err(anyhow::Error::msg)
    })
    .await
    .unwrap();
}

/// Takes over from the scene above: `orders` is on both pairs.
pub(super) async fn the_console_shows_a_given_up_move_and_tries_it_again(fixture: &TwoPairs) {
    let Testbed { lab, plane, a, b } = &fixture.testbed;
    let browser = Browser::signed_in(lab, plane, "ann", "operator").await;
    let brokers = [&a.brokers[0], &b.brokers[0]];
    // The drain would wait for the message that the scene above has left.
    brokers[0].api("DELETE", "queues/shop/legacy.q/contents", json!({})).await.unwrap();
    for broker in brokers {
        let exchange = json!({ "type": "fanout", "durable": true });
        broker.api("PUT", "exchanges/%2F/tied", exchange).await.unwrap();
        for queue in ["tied.q", "foreign"] {
            broker
                .api("PUT", &format!("queues/%2F/{queue}"), json!({ "durable": true }))
                .await
                .unwrap();
            broker.api("POST", &format!("bindings/%2F/e/tied/q/{queue}"), json!({})).await.unwrap();
        }
    }
    plane.grant("--topic tied --queue tied.q --consumer roam --pair main --adopt").await.unwrap();
    fixture.until("route moves", |list| list["moves"][0].is_null()).await;

    browser.order("#drain-pair", &[], &["from main to spare: orders, tied"]).await;
    browser.open("/operations", "Given up").await;
    browser
        .wait_for_text(&[
            "Move tied to spare",
            "foreign",
            "main is closed",
            "Routes still on it: 1.",
        ])
        .await;
    browser.inspect("operations").await;
    assert_contains(
        plane.ok(&["route", "moves"]).await.unwrap(),
        &["foreign", "tandem route move tied --to spare"],
    );
    browser.open("/", "main is closed").await;

    for broker in brokers {
        // The sync may have passed the deletion on already.
        let _ = broker.api("DELETE", "queues/%2F/foreign", json!({})).await;
    }
    browser.open("/operations", "Given up").await;
    browser.press("#move-tied").await;
    browser.confirm(&["tied", "spare"]).await;
    browser.open("/operations", "Routes still on it: 0.").await;
    assert!(!browser.wait_for_text(&["None is under way"]).await.contains("Given up"));
    browser.press("#open-pair-main").await;
    browser.confirm(&["New topics can be placed"]).await;
    browser.order("#move", &[("route", "tied"), ("to", "main")], &["tied", "main"]).await;
    fixture.until("route get tied --site dc1", |it| it["weights"] == json!({ "main": 100 })).await;
}
