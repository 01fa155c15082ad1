//! A cluster of three brokers.

use std::collections::BTreeSet;

use serde_json::json;
use tandem_lab::three_brokers::{Change, ThreeBrokerTestbed};
use tandem_lab::{Broker, Lab, Layout, Release, Testbed};

use super::helpers::*;
use super::release;
use crate::support::*;

async fn set_up_for_changes(lab: Lab) -> ThreeBrokerTestbed {
    ThreeBrokerTestbed::start(lab, release()).await.unwrap()
}

async fn check_change(testbed: &mut ThreeBrokerTestbed, change: Change) {
    let direct = testbed.make_change(change).await.unwrap().direct;
    println!("{change:?}: directly, {direct:?}");
    let has_a_queue_out = matches!(change, Change::RollingRestart | Change::Crash);
    assert!(
        !has_a_queue_out || direct.lost + direct.nacked > 0,
        "the fault did no harm: {direct:?}"
    );
}

async fn no_publisher_notices_the_growth_to_three_brokers(testbed: &mut ThreeBrokerTestbed) {
    check_change(testbed, Change::Grow).await;
}

async fn no_publisher_notices_a_rolling_restart(testbed: &mut ThreeBrokerTestbed) {
    check_change(testbed, Change::RollingRestart).await;
}

async fn no_publisher_notices_the_crash_of_each_broker(testbed: &mut ThreeBrokerTestbed) {
    check_change(testbed, Change::Crash).await;
}

async fn no_publisher_notices_the_shrinking_to_one_broker(testbed: &mut ThreeBrokerTestbed) {
    check_change(testbed, Change::Shrink).await;
}

/// Kills each broker of a in turn, and runs `meanwhile` with the next one.
async fn crash_each(testbed: &mut Testbed, meanwhile: impl AsyncFn(&Testbed, usize)) {
    for i in 0..3 {
        testbed.a.brokers[i].process().unwrap().kill();
        testbed.plane.wait_for_health("a", "degraded").await.unwrap();
        meanwhile(testbed, (i + 1) % 3).await;
        testbed.a.brokers[i].start().await.unwrap();
        testbed.plane.wait_for_health("a", "healthy").await.unwrap();
        testbed.wait_until_ready().await.unwrap();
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

async fn set_up_for_links(lab: Lab) -> Testbed {
    Testbed::start(lab, Layout::SMALL, release(), [3, 1]).await.unwrap()
}

async fn queue_links_outlast_the_crash_of_each_broker(testbed: &mut Testbed) {
    let queues = ["0", "1", "2"];
    for (broker, queue) in testbed.a.brokers.iter().zip(queues) {
        put(broker, &format!("queues/%2F/{queue}"), json!({ "durable": true })).await;
    }
    testbed.apply("").await.unwrap();
    let (connection, channel) = open(&testbed.b.brokers[0].name()).await;
    let consumers = futures::future::join_all(queues.map(|it| consume(&channel, it, true))).await;
    wait_for_links(&testbed.b.brokers[0], &queues).await;
    wait_for_links(&testbed.a.brokers[0], if release() == Release::V3_10 { &[] } else { &queues })
        .await;
    crash_each(testbed, async |_, _| {}).await;
    for (mut consumer, queue) in consumers.into_iter().zip(queues) {
        publish(&testbed.a.brokers[0], "", queue, 1).await;
        next(&mut consumer).await;
    }
    connection.close(200, "".into()).await.unwrap();
}

async fn exchange_links_outlast_the_crash_of_each_broker(testbed: &mut Testbed) {
    let arguments = json!({ "x-queue-type": "quorum" });
    put(
        &testbed.b.brokers[0],
        "queues/%2F/copies",
        json!({ "durable": true, "arguments": arguments }),
    )
    .await;
    testbed.b.brokers[0]
        .api("POST", "bindings/%2F/e/amq.fanout/q/copies", json!({}))
        .await
        .unwrap();
    testbed.apply(r#"federation = "exchange""#).await.unwrap();
    wait_for_full_pass(testbed).await;
    testbed.wait_until_ready().await.unwrap();
    let before = testbed.plane.events("topology").await.unwrap().len();
    // RabbitMQ 4 cannot mirror a link's queue, and nacks while it is out. So only b is published to.
    let sites = if release() == Release::V3_10 { 2 } else { 1 };
    crash_each(testbed, async |testbed, other| {
        let (mut confirmed, up) =
            (BTreeSet::new(), [&testbed.b.brokers[0], &testbed.a.brokers[other]]);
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
    let writes = testbed.plane.events("topology").await.unwrap().split_off(before);
    assert!(!writes.concat().contains("delete queue"), "{writes:?}");
}

scenes! {
    mod heavy_changes;
    set_up: set_up_for_changes;
    no_publisher_notices_the_growth_to_three_brokers;
    no_publisher_notices_a_rolling_restart after no_publisher_notices_the_growth_to_three_brokers;
    no_publisher_notices_the_crash_of_each_broker
        after no_publisher_notices_the_growth_to_three_brokers;
    no_publisher_notices_the_shrinking_to_one_broker
        after no_publisher_notices_the_growth_to_three_brokers;
}

scenes! {
    mod heavy_links;
    set_up: set_up_for_links;
    queue_links_outlast_the_crash_of_each_broker;
    exchange_links_outlast_the_crash_of_each_broker;
}
