//! A pair with 10,000 queues: how long a pass and a merged list take, and whether a pass holds anything up.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use tandem_lab::{
    Lab, Layout, PASSWORD, Proxy, Release, Testbed, USERNAME, eventually, http_client,
};

use super::reactions::{Fault, fail_over};
use super::row::{Goal, Rounds, millis, row};

const QUEUES: usize = 10_000;
const BATCH: usize = 1_000;

/// Returns the leader's count of passes, their total seconds, and its count of writes to brokers.
async fn passes(testbed: &Testbed) -> anyhow::Result<[f64; 3]> {
    let names =
        ["tandem_pass_seconds_count", "tandem_pass_seconds_sum", "tandem_broker_writes_total"];
    testbed.plane.leader_metrics(names).await
}

/// Returns how many seconds a policy that is edited on a takes to reach b.
async fn time_a_change(testbed: &Testbed, length: u8) -> anyhow::Result<f64> {
    let policy = json!({ "pattern": "^none$", "definition": { "max-length": length } });
    testbed.a.brokers[0].api("PUT", "policies/%2F/edited", policy).await?;
    let began = Instant::now();
    eventually("the edit arrives", async || {
        let copy = testbed.b.brokers[0].get("policies/%2F/edited").await?;
        ensure!(copy["definition"]["max-length"] == length, "it has not");
        Ok(began.elapsed().as_secs_f64())
    })
    .await
}

/// Times three lists at the proxy's management address, with one broker as the peer.
async fn time_lists(testbed: &Testbed, rounds: u8) -> anyhow::Result<Vec<Value>> {
    let host = testbed.lab.host();
    let address = format!("{}:25672", host.ip);
    let flags = ["--management-listen", &address];
    let _proxy = Proxy::start(&testbed.lab, &testbed.plane, host, "dc1", &flags).await?;
    let (bases, client) =
        ([format!("http://{address}"), testbed.a.brokers[0].management()], http_client([])?);
    let time = async |side: usize, query: &str| {
        let began = Instant::now();
        let request = client.get(format!("{}/api/queues/%2F?{query}", bases[side]));
        let answer =
            request.basic_auth(USERNAME, Some(PASSWORD)).send().await?.error_for_status()?;
        ensure!(!answer.headers().contains_key("x-tandem-partial"), "a cluster was left out");
        answer.bytes().await?;
        Ok(millis(began.elapsed()))
    };
    eventually("the proxy answers", async || time(0, "page=1").await).await?;
    let rounds = Rounds::interleave(rounds, async |side| {
        let filtered = "page=1&use_regex=true&name=%5Equeue-12.%24";
        Ok([time(side, "").await?, time(side, filtered).await?, time(side, "page=3").await?])
    });
    let lists = ["A merged list of all queues", "The same, filtered to 10", "One page of it"];
    Ok(rounds.await?.rows(lists.map(|name| (name, "ms", Goal::RatioAtMost(1.5)))))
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
        row("A pass over 10,000 queues and bindings", "s", Some(5.0), samples),
        row("Writes to the brokers in those passes", "writes", Some(0.0), vec![writes]),
        row("Failovers in those passes", "moves", Some(0.0), vec![moves as f64]),
    ];

    let mut samples = Vec::new();
    for round in 0..rounds {
        tokio::time::sleep(Duration::from_millis(rand::random_range(0..5_000))).await;
        samples.push(time_a_change(&testbed, round).await?);
    }
    rows.push(row("An edit on one cluster reaches the other", "s", Some(15.0), samples));
    rows.extend(time_lists(&testbed, rounds).await?);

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
