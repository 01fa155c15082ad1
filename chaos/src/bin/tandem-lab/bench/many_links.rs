//! How soon a pair with many queues is ready, and how soon direct consumers get their links.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::ensure;
use futures::StreamExt;
use serde_json::{Value, json};
use tandem_lab::{Broker, Lab, Layout, Release, Testbed, connect};

use super::row::row;

const QUEUES: usize = 2_000;
const CONSUMED: usize = 1_000;
const LINKING_LIMIT: Duration = Duration::from_secs(600);

fn name(number: usize) -> String {
    format!("queue-{number}")
}

async fn running_links(broker: &Broker) -> anyhow::Result<usize> {
    let links = broker.get("federation-links/%2F?columns=status").await?;
    Ok(links.as_array().into_iter().flatten().filter(|link| link["status"] == "running").count())
}

pub(crate) async fn run(lab: Lab, release: Release, rounds: u8) -> anyhow::Result<Vec<Value>> {
    let testbed = Testbed::start(lab, Layout::SMALL, release, [1, 1]).await?;
    let (a, b) = (&testbed.a.brokers[0], &testbed.b.brokers[0]);
    let queues = (0..QUEUES).map(|i| json!({ "vhost": "/", "name": name(i), "durable": true, "auto_delete": false, "arguments": {} }));
    a.api("POST", "definitions", json!({ "queues": queues.collect::<Vec<_>>() })).await?;
    let began = Instant::now();
    testbed.apply("").await?;
    let ready = began.elapsed().as_secs_f64();

    let (_connection, channel) = connect(&b.amqp(), "unused", "classic").await?;
    let consume = async |numbers: Range<usize>| {
        let mut consumers = Vec::new();
        for queue in numbers.map(name) {
            let consumer = channel.basic_consume(
                queue.into(),
                "".into(),
                Default::default(),
                Default::default(),
            );
            consumers.push(consumer.await?);
        }
        anyhow::Ok(consumers)
    };
    let (mut first, (_publisher, far)) =
        (Vec::new(), connect(&a.amqp(), "unused", "classic").await?);
    for number in 0..usize::from(rounds) {
        far.basic_publish(
            "".into(),
            name(number).into(),
            Default::default(),
            b"x",
            Default::default(),
        )
        .await?
        .await?;
        // A random pause makes the consumer start at any point of a pass.
        tokio::time::sleep(Duration::from_millis(rand::random_range(0..5_000))).await;
        let began = Instant::now();
        tokio::time::timeout(LINKING_LIMIT, consume(number..number + 1).await?[0].next()).await?;
        first.push(began.elapsed().as_secs_f64());
    }

    let began = Instant::now();
    let _consumers = consume(rounds.into()..CONSUMED).await?;
    while running_links(a).await? + running_links(b).await? < 2 * CONSUMED {
        ensure!(began.elapsed() < LINKING_LIMIT, "not all are linked");
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    let linked = began.elapsed().as_secs_f64();
    testbed.wait_until_ready().await?;
    let moves = testbed.plane.events("moved").await?.len();
    Ok(vec![
        row("Apply to ready, with 2,000 queues to copy", "s", Some(30.0), vec![ready]),
        row("A first direct consumer to a message of the other cluster", "s", Some(15.0), first),
        row("Direct consumers of 1,000 queues to all their links", "s", Some(180.0), vec![linked]),
        row("Failovers meanwhile", "moves", Some(0.0), vec![moves as f64]),
    ])
}
