//! The proxy beside HAProxy, when nothing is wrong.

mod process;

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
pub(super) use process::Haproxy;
use serde_json::Value;
use tandem_lab::{Lab, Layout, Process, Proxy, Release, Testbed, eventually};

use super::amqp::FrameSocket;
use super::flow::Flow;
use super::generate;
use super::row::{Goal, Rounds, millis, quantile, row};

const IDLE_CLIENTS: usize = 5_000;
const RUN: Duration = Duration::from_secs(3);

/// Starts Tandem's proxy (side 0) or HAProxy (side 1), and returns its process and address.
async fn start_proxy(testbed: &Testbed, side: usize) -> anyhow::Result<(Process, String)> {
    if side == 0 {
        let proxy =
            Proxy::start(&testbed.lab, &testbed.plane, testbed.lab.host(), "dc1", &[]).await?;
        let address = proxy.address();
        return Ok((proxy.process, address));
    }
    // HAProxy's health checks are off, since they would load the broker in every run.
    let Haproxy { process, address } = Haproxy::start(testbed, false).await?;
    Ok((process, address))
}

pub(super) async fn run(lab: Lab, release: Release, rounds: u8) -> anyhow::Result<Vec<Value>> {
    let testbed = Testbed::start(lab, Layout::SMALL, release, [1, 1]).await?;
    testbed.apply("").await?;
    let proxies = [start_proxy(&testbed, 0).await?, start_proxy(&testbed, 1).await?];
    let (generator, direct) = (testbed.lab.host().runtime()?, testbed.a.brokers[0].name());
    let mut rows = Vec::new();
    for (kind, what, least_rate) in
        [("quorum", "Persistent, quorum queue", 0.95), ("classic", "Transient, classic queue", 1.0)]
    {
        // Messages a second with 500 in flight, and then the p50 and p99 with one.
        let measure = async |address: &String, process: Option<&Process>| {
            let used = || process.map_or(Ok(Duration::ZERO), Process::processor_time);
            let (before, flow) = (used()?, Flow { queue: kind, kind, in_flight: 500, time: RUN });
            let (times, time) = generate(&generator, flow.run(address.clone())).await?;
            let (count, used) = (times.len() as f64, millis(used()? - before));
            let (mut times, _) =
                generate(&generator, Flow { in_flight: 1, ..flow }.run(address.clone())).await?;
            let [p50, p99] = [0.5, 0.99].map(|share| quantile(&mut times, share) * 1e3);
            anyhow::Ok([count / time.as_secs_f64(), used * 1e3 / count, p50, p99])
        };
        // A first run creates the queue and its federation link.
        measure(&proxies[0].1, None).await?;
        testbed.wait_until_ready().await?;
        let mut directly = Vec::new();
        let through = Rounds::interleave(rounds, async |side| {
            if side == 0 {
                directly.push(measure(&direct, None).await?);
            }
            measure(&proxies[side].1, Some(&proxies[side].0)).await
        });
        rows.extend(through.await?.rows([
            (&format!("{what}: messages; HAProxy"), "/s", Goal::RatioAtLeast(least_rate)),
            (&format!("{what}: processor time for each; HAProxy"), "µs", Goal::RatioAtMost(1.3)),
            (&format!("{what}: to the confirm, p50; HAProxy"), "µs", Goal::RatioAtMost(1.1)),
            (&format!("{what}: to the confirm, p99; HAProxy"), "µs", Goal::RatioAtMost(1.1)),
        ]));
        for (i, measure_name, unit) in [(0, "messages", "/s"), (2, "p50", "µs"), (3, "p99", "µs")]
        {
            let samples = directly.iter().map(|round| round[i]).collect();
            rows.push(row(&format!("{what}: {measure_name}, with no proxy"), unit, None, samples));
        }
    }
    let idle = Rounds::interleave(rounds, async |side| idle(&testbed, side).await).await?;
    rows.extend(idle.rows([(
        "Memory for each of 5,000 idle clients, on two proxies; HAProxy",
        "KiB",
        Goal::AtMost(64.0),
    )]));
    Ok(rows)
}

/// Returns the memory per idle client in KiB. Each client has a channel open. The clients are split between
/// two proxies, since one proxy with 20,000 file descriptors admits too few.
async fn idle(testbed: &Testbed, side: usize) -> anyhow::Result<[f64; 1]> {
    let proxies = [start_proxy(testbed, side).await?, start_proxy(testbed, side).await?];
    let memory =
        || proxies.iter().map(|(process, _)| process.resident_mib()).sum::<anyhow::Result<f64>>();
    let before = memory()?;
    let clients =
        futures::stream::iter(0..IDLE_CLIENTS).map(|i| FrameSocket::connect(&proxies[i % 2].1));
    let clients: Vec<FrameSocket> = clients.buffer_unordered(16).try_collect().await?;
    let each = (memory()? - before) * 1024.0 / clients.len() as f64;
    drop((clients, proxies));
    eventually("the broker has let them go", async || {
        let count = testbed.a.brokers[0].api("GET", "overview", Value::Null).await?["object_totals"]
            ["connections"]
            .as_u64();
        anyhow::ensure!(count < Some(100), "it has {count:?} connections");
        Ok(())
    })
    .await?;
    Ok([each])
}
