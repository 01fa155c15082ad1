//! A pair with 10,000 queues: how long a pass takes, and whether it holds anything up.

use std::time::Duration;

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use tandem_lab::{Lab, Layout, Release, Testbed, eventually};

use super::reactions::{Fault, fail_over};
use super::row::{millis, row};

const QUEUES: usize = 10_000;
const BATCH: usize = 1_000;

/// Returns the leader's count of passes, their total seconds, and its count of writes to brokers.
async fn passes(testbed: &Testbed) -> anyhow::Result<[f64; 3]> {
    let names =
        ["tandem_pass_seconds_count", "tandem_pass_seconds_sum", "tandem_broker_writes_total"];
    testbed.plane.leader_metrics(names).await
}

pub(crate) async fn run(lab: Lab, release: Release, rounds: u8) -> anyhow::Result<Vec<Value>> {
    let mut testbed = Testbed::start(lab, Layout::RECOMMENDED, release, [1, 1]).await?;
    for first in (0..QUEUES).step_by(BATCH) {
        let names = || (first..first + BATCH).map(|i| format!("queue-{i}"));
        let queues = names().map(|name| json!({ "vhost": "/", "name": name, "durable": true, "auto_delete": false, "arguments": {} }));
        let bindings = names().map(|name| json!({ "vhost": "/", "source": "amq.direct", "destination": name, "destination_type": "queue", "routing_key": name, "arguments": {} }));
        let batch = json!({ "queues": queues.collect::<Vec<_>>(), "bindings": bindings.collect::<Vec<_>>() });
        let [a, b] = [&testbed.a, &testbed.b]
            .map(|cluster| cluster.brokers[0].api("POST", "definitions", batch.clone()));
        tokio::try_join!(a, b)?;
    }
    testbed.apply("").await?;

    let (mut samples, first) = (Vec::new(), passes(&testbed).await?);
    for _ in 0..rounds {
        let [count, seconds, _] = passes(&testbed).await?;
        samples.push(
            eventually("a pass ends", async || {
                let [next, sum, _] = passes(&testbed).await?;
                ensure!(next > count, "none has");
                Ok((sum - seconds) / (next - count))
            })
            .await?,
        );
    }
    let writes = passes(&testbed).await?[2] - first[2];
    let moves = testbed.plane.events("moved").await?.len();
    let mut rows = vec![
        row("A pass over 10,000 queues and bindings", "s", Some(10.0), samples),
        row("Writes to the brokers in those passes", "writes", Some(0.0), vec![writes]),
        row("Failovers in those passes", "moves", Some(0.0), vec![moves as f64]),
    ];

    let client = tandem_client::Client::builder(testbed.plane.context("proxy")?, "dc1").start()?;
    let (mut route, mut samples) = (client.watch("orders"), Vec::new());
    for _ in 0..rounds {
        // Passes follow each other with little rest, so this falls at any point of one.
        tokio::time::sleep(Duration::from_millis(rand::random_range(0..5_000))).await;
        samples.push(millis(
            fail_over(&mut testbed, &mut route, Fault::Alarm).await.context("an alarm")?,
        ));
    }
    rows.push(row("Alarm raised to new directions, meanwhile", "ms", Some(300.0), samples));
    Ok(rows)
}
