//! The proxy beside HAProxy, when nothing is wrong.

mod flow;
mod process;

use std::time::Duration;

use flow::Flow;
use futures::{StreamExt, TryStreamExt};
pub(super) use process::Haproxy;
use serde_json::Value;
use tandem_lab::{Lab, Layout, Process, Proxy, Release, Stand, eventually};

use super::amqp::Wire;
use super::generate;
use super::row::{Goal, Rounds, millis, quantile, row};

const IDLE_CLIENTS: usize = 5_000;
const RUN: Duration = Duration::from_secs(3);

/// Tandem's proxy or HAProxy, newly started.
async fn front(stand: &Stand, side: usize) -> anyhow::Result<(Process, String)> {
    if side == 0 {
        let proxy = Proxy::start(&stand.lab, &stand.plane, stand.lab.host(), "dc1", &[]).await?;
        let address = proxy.address();
        return Ok((proxy.process, address));
    }
    // Its checks would load the broker in every run.
    let Haproxy { process, address } = Haproxy::start(stand, false).await?;
    Ok((process, address))
}

pub(super) async fn run(lab: Lab, release: Release, rounds: u8) -> anyhow::Result<Vec<Value>> {
    let stand = Stand::start(lab, Layout::SMALL, release, [1, 1]).await?;
    stand.apply("").await?;
    let fronts = [front(&stand, 0).await?, front(&stand, 1).await?];
    let (generator, direct) = (stand.lab.host().runtime()?, stand.a.brokers[0].name());
    let mut rows = Vec::new();
    for (kind, what) in
        [("quorum", "Persistent, quorum queue"), ("classic", "Transient, classic queue")]
    {
        // Messages a second with 500 in flight, and then the p50 and p99 with one.
        let measure = async |address: &String, process: Option<&Process>| {
            let used = || process.map_or(Ok(Duration::ZERO), Process::processor_time);
            let (before, flow) = (used()?, Flow { kind, in_flight: 500, time: RUN });
            let (times, time) = generate(&generator, flow.run(address.clone())).await?;
            let (count, used) = (times.len() as f64, millis(used()? - before));
            let (mut times, _) =
                generate(&generator, Flow { in_flight: 1, ..flow }.run(address.clone())).await?;
            let [p50, p99] = [0.5, 0.99].map(|share| quantile(&mut times, share) * 1e3);
            anyhow::Ok([count / time.as_secs_f64(), used * 1e3 / count, p50, p99])
        };
        // It makes the queue, and its federation link.
        measure(&fronts[0].1, None).await?;
        stand.ready().await?;
        let mut directly = Vec::new();
        let through = Rounds::interleave(rounds, async |side| {
            if side == 0 {
                directly.push(measure(&direct, None).await?);
            }
            measure(&fronts[side].1, Some(&fronts[side].0)).await
        });
        rows.extend(through.await?.rows([
            (&format!("{what}: messages; HAProxy"), "/s", Goal::RatioAtLeast(0.95)),
            (&format!("{what}: processor time for each; HAProxy"), "µs", Goal::None),
            (&format!("{what}: to the confirm, p50; HAProxy"), "µs", Goal::RatioAtMost(1.1)),
            (&format!("{what}: to the confirm, p99; HAProxy"), "µs", Goal::RatioAtMost(1.1)),
        ]));
        for (i, figure, unit) in [(0, "messages", "/s"), (2, "p50", "µs"), (3, "p99", "µs")] {
            let samples = directly.iter().map(|round| round[i]).collect();
            rows.push(row(&format!("{what}: {figure}, with no proxy"), unit, None, samples));
        }
    }
    let idle = Rounds::interleave(rounds, async |side| idle(&stand, side).await).await?;
    rows.extend(idle.rows([(
        "Memory for each of 5,000 idle clients, on two proxies; HAProxy",
        "KiB",
        Goal::AtMost(64.0),
    )]));
    Ok(rows)
}

/// Each client has a channel open. They are shared between two proxies, since one that may have
/// 20,000 file descriptors admits fewer.
async fn idle(stand: &Stand, side: usize) -> anyhow::Result<[f64; 1]> {
    let fronts = [front(stand, side).await?, front(stand, side).await?];
    let memory =
        || fronts.iter().map(|(process, _)| process.resident_mib()).sum::<anyhow::Result<f64>>();
    let before = memory()?;
    let clients = futures::stream::iter(0..IDLE_CLIENTS).map(|i| Wire::connect(&fronts[i % 2].1));
    let clients: Vec<Wire> = clients.buffer_unordered(16).try_collect().await?;
    let each = (memory()? - before) * 1024.0 / clients.len() as f64;
    drop((clients, fronts));
    eventually("the broker has let them go", async || {
        let count = stand.a.brokers[0].api("GET", "overview", Value::Null).await?["object_totals"]
            ["connections"]
            .as_u64();
        anyhow::ensure!(count < Some(100), "it has {count:?} connections");
        Ok(())
    })
    .await?;
    Ok([each])
}
