//! A cluster of three brokers.

use std::collections::BTreeSet;

use serde_json::json;
use tandem_lab::three_brokers::{Change, Scene};
use tandem_lab::{Broker, Layout, Release, Stand};

use super::release;
use super::tools::*;
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn heavy_a_cluster_grows_restarts_crashes_and_shrinks_and_no_publisher_notices() {
    let mut scene = Scene::start(lab(), release()).await.unwrap();
    for change in [Change::Grow, Change::RollingRestart, Change::Crash, Change::Shrink] {
        let direct = scene.suffer(change).await.unwrap().direct;
        println!("{change:?}: directly, {direct:?}");
        let has_a_queue_out = matches!(change, Change::RollingRestart | Change::Crash);
        assert!(!has_a_queue_out || direct.lost + direct.nacked > 0, "the fault did no harm");
    }
}

/// Kills each broker of a in turn, and runs `meanwhile` with the next one.
async fn crash_each(stand: &mut Stand, meanwhile: impl AsyncFn(&Stand, usize)) {
    for i in 0..3 {
        stand.a.brokers[i].process().unwrap().kill();
        stand.plane.sees("a", "degraded").await.unwrap();
        meanwhile(stand, (i + 1) % 3).await;
        stand.a.brokers[i].start().await.unwrap();
        stand.plane.sees("a", "healthy").await.unwrap();
        stand.ready().await.unwrap();
    }
}

/// Publishes directly until it is confirmed. RabbitMQ 3 goes on nacking on a channel that began during an election.
async fn fan_out(broker: &Broker, body: &[u8]) {
    let is_confirmed = async || {
        let (_connection, channel) = open(&broker.name()).await;
        let (options, properties) = Default::default();
        let sent = channel.basic_publish("amq.fanout".into(), "".into(), options, body, properties);
        anyhow::ensure!(sent.await?.await?.is_ack(), "it was nacked");
        Ok(())
    };
    tandem_lab::eventually("the message is confirmed", is_confirmed).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn heavy_links_outlast_the_crash_of_each_broker() {
    let mut stand = Stand::start(lab(), Layout::SMALL, release(), [3, 1]).await.unwrap();
    let queues = ["0", "1", "2"];
    for (broker, queue) in stand.a.brokers.iter().zip(queues) {
        put(broker, &format!("queues/%2F/{queue}"), json!({ "durable": true })).await;
    }
    stand.apply("").await.unwrap();
    let (connection, channel) = open(&stand.b.brokers[0].name()).await;
    let consumers = futures::future::join_all(queues.map(|it| consume(&channel, it, true))).await;
    links_only(&stand.b.brokers[0], &queues).await;
    links_only(&stand.a.brokers[0], if release() == Release::V3_10 { &[] } else { &queues }).await;
    crash_each(&mut stand, async |_, _| {}).await;
    for (mut consumer, queue) in consumers.into_iter().zip(queues) {
        publish(&stand.a.brokers[0], "", queue, 1).await;
        next(&mut consumer).await;
    }
    connection.close(200, "".into()).await.unwrap();

    let arguments = json!({ "x-queue-type": "quorum" });
    put(
        &stand.b.brokers[0],
        "queues/%2F/copies",
        json!({ "durable": true, "arguments": arguments }),
    )
    .await;
    stand.b.brokers[0].api("POST", "bindings/%2F/e/amq.fanout/q/copies", json!({})).await.unwrap();
    stand.apply(r#"federation = "exchange""#).await.unwrap();
    a_whole_pass(&stand).await;
    stand.ready().await.unwrap();
    let before = stand.plane.events("topology").await.unwrap().len();
    // RabbitMQ 4 cannot mirror a link's queue, and nacks while it is out. So only b is published to.
    let sites = if release() == Release::V3_10 { 2 } else { 1 };
    crash_each(&mut stand, async |stand, other| {
        let (mut confirmed, up) = (BTreeSet::new(), [&stand.b.brokers[0], &stand.a.brokers[other]]);
        for (site, broker) in up.into_iter().enumerate().take(sites) {
            for i in 0..10 {
                let body = format!("{other} {site} {i}").into_bytes();
                fan_out(broker, &body).await;
                confirmed.insert(body);
            }
        }
        // Each site gets its copies while the broker is still out.
        for broker in up {
            let (_connection, channel) = open(&broker.name()).await;
            let (mut copies, mut missing) =
                (consume(&channel, "copies", true).await, confirmed.clone());
            while !missing.is_empty() {
                missing.remove(&next(&mut copies).await.data);
            }
        }
    })
    .await;
    let writes = stand.plane.events("topology").await.unwrap().split_off(before);
    assert!(!writes.concat().contains("delete queue"), "{writes:?}");
}
