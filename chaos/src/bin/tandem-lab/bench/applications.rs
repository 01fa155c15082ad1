//! Measures how closely a rate limit holds, how soon a revoked key stops working, and what a move costs.

use std::time::{Duration, Instant};

use anyhow::Context;
use serde_json::Value;
use tandem_lab::{
    Application, ControlPlane, Flood, Lab, Layout, Proxy, Release, Testbed, WAIT_LIMIT,
};
use tokio::time::{sleep, timeout};

use super::row::{millis, row};

const LIMIT: f64 = 500.0;
const SPAN: Duration = Duration::from_secs(10);

pub(crate) async fn run(lab: Lab, release: Release, rounds: u8) -> anyhow::Result<Vec<Value>> {
    let (testbed, _second_pair) =
        Testbed::with_second_pair(lab, Layout::RECOMMENDED, release).await?;
    let proxy = Proxy::start(&testbed.lab, &testbed.plane, testbed.lab.host(), "dc1", &[]).await?;
    let (plane, address) = (&testbed.plane, proxy.address());
    let mut rows = limits(plane, &address, rounds).await?;
    rows.extend(revocations(plane, [&address, &testbed.a.brokers[0].name()], rounds).await?);
    rows.extend(moves(plane, &address, rounds).await?);
    Ok(rows)
}

/// Returns how fast `count` rises, per second, over [`SPAN`].
async fn rate(count: impl Fn() -> u64) -> f64 {
    let (before, began) = (count(), Instant::now());
    sleep(SPAN).await;
    (count() - before) as f64 / began.elapsed().as_secs_f64()
}

async fn limits(plane: &ControlPlane, proxy: &str, rounds: u8) -> anyhow::Result<Vec<Value>> {
    let (loud, calm) =
        (plane.create_topic("loud", "main").await?, plane.create_topic("calm", "spare").await?);
    plane.json_line(&format!("limit set --app loud --rate {LIMIT}")).await?;
    let neighbour = Application::with_key(proxy, &calm).await?;
    let alone = rate(|| neighbour.counts().confirmed).await;
    let (mut errors, mut beside) = (Vec::new(), Vec::new());
    for _ in 0..rounds {
        // The floods are new in each round, so that the time that edges take to share out the limit counts
        // too.
        let floods = [
            Flood::through(proxy, &loud).await?,
            Flood::with_sdk(plane, "dc1", &loud).await?,
            Flood::with_sdk(plane, "dc2", &loud).await?,
        ];
        let (all, calm) = tokio::join!(
            rate(|| floods.iter().map(Flood::confirmed).sum()),
            rate(|| neighbour.counts().confirmed)
        );
        errors.push((all / LIMIT - 1.0).abs() * 100.0);
        beside.push(calm);
        drop(floods);
        // Wait until the old edges' shares of the limit have expired.
        sleep(Duration::from_secs(3)).await;
    }
    Ok(vec![
        row("Three edges under one limit: off it, over 10 s", "%", Some(10.0), errors),
        row("A neighbour on the proxy, alone", "msg/s", None, vec![alone]),
        row("The same, meanwhile", "msg/s", None, beside),
    ])
}

async fn revocations(
    plane: &ControlPlane,
    addresses: [&str; 2],
    rounds: u8,
) -> anyhow::Result<Vec<Value>> {
    let mut samples = [Vec::new(), Vec::new()];
    for round in 0..rounds {
        let key = plane.create_topic(&format!("revoked-{round}"), "main").await?;
        let (relayed, direct) =
            (key.connect(addresses[0]).await?.0, key.connect(addresses[1]).await?.0);
        let (command, began) =
            (format!("key revoke --app {0} --topic {0}", key.topic), Instant::now());
        let closed = async |connection: &lapin::Connection| {
            while connection.status().connected() {
                sleep(Duration::from_millis(1)).await;
            }
            millis(began.elapsed())
        };
        let all =
            async { tokio::join!(plane.json_line(&command), closed(&relayed), closed(&direct)) };
        let (revoked, relayed, direct) =
            timeout(WAIT_LIMIT, all).await.context("a connection stays open")?;
        revoked?;
        samples[0].push(relayed);
        samples[1].push(direct);
    }
    let names = ["Key revoked to a proxy's client closed", "The same, for a broker's"];
    Ok(names
        .into_iter()
        .zip(samples)
        .map(|(name, all)| row(name, "ms", Some(2_000.0), all))
        .collect())
}

async fn moves(plane: &ControlPlane, proxy: &str, rounds: u8) -> anyhow::Result<Vec<Value>> {
    let key = plane.create_topic("moved", "main").await?;
    let (mut times, mut gaps, mut duplicated) = (Vec::new(), Vec::new(), Vec::new());
    for pair in ["spare", "main"].iter().cycle().take(rounds.into()) {
        let (application, began) = (Application::with_key(proxy, &key).await?, Instant::now());
        plane.json_line(&format!("route move moved --to {pair}")).await?;
        times.push(began.elapsed().as_secs_f64());
        // `finish` fails if a confirmed message is lost, or the application has seen an error.
        let counts = application.finish().await?;
        gaps.push(millis(counts.longest_gap));
        duplicated.push(counts.duplicated as f64);
    }
    Ok(vec![
        row("A topic moved under load", "s", None, times),
        row("The longest gap between confirms in it", "ms", None, gaps),
        row("Messages duplicated", "msgs", None, duplicated),
    ])
}
