//! `tandem backlog`.

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};

use super::*;

async fn wait_for_move(pair: &Pair, cluster: &str, text: &str) {
    let wanted = |status: &Value| status["clusters"][0]["move"].to_string().contains(text);
    pair.testbed.plane.until(&["backlog", "status", cluster], wanted).await.unwrap();
}

/// Empties the queues that earlier scenes have left on both clusters.
async fn purge_all(pair: &Pair) {
    for queue in pair.call("GET", "queues/%2F", Value::Null).await.2.as_array().unwrap() {
        let path = format!("queues/%2F/{}/contents", queue["name"].as_str().unwrap());
        pair.call("DELETE", &path, Value::Null).await;
    }
}

pub(super) async fn a_backlog_is_moved_with_its_properties_and_routing(pair: &Pair) {
    let [a, b] = pair.brokers();
    purge_all(pair).await;
    pair.declare("moved", json!({})).await;
    pair.declare("copied", json!({ "x-queue-type": "quorum" })).await;
    add_user(a, "signer", "pw").await;
    let mut headers = FieldTable::default();
    headers.insert(
        "CC".into(),
        AMQPValue::FieldArray(vec![AMQPValue::LongString("copied".into())].into()),
    );
    headers.insert("small".into(), AMQPValue::ShortInt(7));
    let properties = BasicProperties::default()
        .with_headers(headers)
        .with_message_id("m-1".into())
        .with_priority(3)
        .with_delivery_mode(2);
    let url = format!("amqp://signer:pw@{}/%2f", a.name());
    let connection = lapin::Connection::connect(&url, Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    let sent = [
        ("amq.topic", "moved.eu", vec![7; 300_000], properties.clone()),
        ("", "moved", Vec::new(), properties),
        ("", "moved", vec![1], BasicProperties::default().with_user_id("signer".into())),
    ];
    for (exchange, key, body, properties) in sent.clone() {
        channel
            .basic_publish(exchange.into(), key.into(), Default::default(), &body, properties)
            .await
            .unwrap();
    }
    wait_for_depth(&[a], "moved", 3).await;
    publish(a, "amq.topic", "copied.us", 450).await;
    publish(b, "", "copied", 7).await;
    // A quorum queue updates its count every 5 s.
    let is_counted =
        |status: &Value| [0, 1].map(|i| &status["clusters"][i]["messages"]) == [454, 7];
    pair.testbed.plane.until(&["backlog", "status"], is_counted).await.unwrap();
    let status = pair.tandem("backlog status").await;
    assert_contains(
        status.split_whitespace().collect::<Vec<_>>().join(" "),
        &["/ copied a 451", "/ copied b 7", "a holds 454"],
    );

    pair.tandem("backlog move a --yes --no-wait").await;
    wait_for_move(pair, "a", "the tag impersonator").await;
    pair.tandem("backlog move a --cancel").await;
    let own = json!({ "password": tandem_lab::PASSWORD, "tags": "administrator,impersonator" });
    put(b, &format!("users/{}", tandem_lab::USERNAME), own).await;
    assert_contains(pair.tandem("backlog move a --yes").await, &["a holds 0 messages", "is done"]);
    assert_eq!([depth(b, "moved").await.unwrap(), depth(b, "copied").await.unwrap()], [3, 458]);
    let (_connection, channel) = open(&pair.proxy.address()).await;
    let mut consumer = consume(&channel, "moved", true).await;
    for (exchange, key, body, properties) in sent {
        let got = next(&mut consumer).await;
        assert_eq!(
            (got.exchange.as_str(), got.routing_key.as_str(), &got.properties),
            (exchange, key, &properties)
        );
        assert!(got.data == body);
    }
    assert!(!b.get("exchanges/%2F").await.unwrap().to_string().contains("tandem.move"));
}

pub(super) async fn a_move_waits_for_room_outlives_its_leader_and_can_be_cancelled(
    pair: &mut Pair,
) {
    purge_all(pair).await;
    pair.declare("short", json!({ "x-max-length": 10 })).await;
    let [a, b] = pair.brokers();
    tokio::join!(publish(a, "", "short", 6), publish(b, "", "short", 9));
    pair.tandem("backlog move b --yes --no-wait").await;
    wait_for_move(pair, "b", "at its max-length").await;
    assert_eq!([depth(a, "short").await.unwrap(), depth(b, "short").await.unwrap()], [10, 5]);
    assert_contains(
        pair.tandem("backlog move b --cancel").await,
        &["is cancelled, and has moved 4"],
    );
    assert_contains(pair.refused("backlog move b --cancel").await, &["is not being moved"]);

    pair.tandem("backlog move b --yes --no-wait").await;
    let leader = pair.testbed.plane.leader_index().await.unwrap();
    pair.testbed.plane.nodes[leader].process().unwrap().kill();
    delete(pair.brokers()[0], "queues/%2F/short/contents").await;
    wait_for_move(pair, "b", "done").await;
    assert_eq!(depth(pair.brokers()[0], "short").await.unwrap(), 5);
    pair.testbed.plane.nodes[leader].start().await.unwrap();
}
