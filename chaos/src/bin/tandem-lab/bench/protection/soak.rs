//! Steady traffic through a protected queue, in which one message is requeued again and again.

use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use futures::TryStreamExt;
use lapin::Channel;
use lapin::options::BasicRejectOptions;
use serde_json::Value;
use tandem_lab::{Lab, Release, connect};
use tokio::time::{interval, sleep};

use super::{Bench, ORDERS};
use crate::bench::row::{Goal, row, versus};

const PACE: Duration = Duration::from_millis(10);
const SAMPLE_EVERY: Duration = Duration::from_secs(5);
const MEASURES: [(&str, &str); 3] = [
    ("the copy queues' memory", "MiB"),
    ("the memory of the holder's node", "MiB"),
    ("the proxy's memory", "MiB"),
];

/// The first message is empty.
async fn publish(channel: &Channel) -> anyhow::Result<()> {
    let (mut ticks, mut body) = (interval(PACE), &[][..]);
    loop {
        let sent = channel.basic_publish(
            "".into(),
            ORDERS.queue.into(),
            Default::default(),
            body,
            Default::default(),
        );
        ensure!(sent.await?.await?.is_ack(), "a message was not taken");
        (body, _) = (&[7; 1024], ticks.tick().await);
    }
}

async fn consume(channel: &Channel) -> anyhow::Result<()> {
    let mut deliveries = channel
        .basic_consume(ORDERS.queue.into(), "".into(), Default::default(), Default::default())
        .await?;
    while let Some(delivery) = deliveries.try_next().await? {
        if delivery.data.is_empty() {
            sleep(PACE * 5).await;
            delivery.reject(BasicRejectOptions { requeue: true }).await?;
        } else {
            delivery.ack(Default::default()).await?;
        }
    }
    bail!("the consumer was cancelled")
}

/// Returns the number of copies, and the [`MEASURES`].
async fn sample(bench: &mut Bench) -> anyhow::Result<(f64, [f64; 3])> {
    let copies = |it: &Value| it["queues"][0]["protection"]["copies"].as_f64();
    let backlog = bench.testbed.plane.wait_for_backlog("a", |it| copies(it).is_some()).await?;
    let queues = bench.testbed.b.brokers[0].get("queues/tandem.copies.%2F").await?;
    let bytes: f64 =
        queues.as_array().into_iter().flatten().filter_map(|it| it["memory"].as_f64()).sum();
    let node = bench.testbed.plane.nodes[1].process()?.take_peak_mib()?;
    Ok((
        copies(&backlog).context("no count")?,
        [bytes / f64::from(1 << 20), node, bench.proxy.process.take_peak_mib()?],
    ))
}

pub(in crate::bench) async fn run(
    lab: Lab,
    release: Release,
    seconds: u64,
) -> anyhow::Result<Vec<Value>> {
    // A quorum queue would itself keep its whole log for that one message.
    let mut bench = Bench::start(lab, release, "classic").await?;
    let (_connection, channel) = connect(&bench.proxy.amqp(), ORDERS.queue, "classic").await?;
    let (began, mut samples) = (Instant::now(), Vec::new());
    let watch = async {
        while began.elapsed().as_secs() < seconds {
            sleep(SAMPLE_EVERY).await;
            samples.push((began.elapsed().as_secs() * 3 / seconds, sample(&mut bench).await?));
        }
        Ok(())
    };
    tokio::select! {
        ended = watch => ended,
        ended = publish(&channel) => ended,
        ended = consume(&channel) => ended,
    }?;
    let copies = samples.iter().map(|(_, (copies, _))| *copies).collect();
    let mut rows =
        vec![row(&format!("Protected soak of {seconds} s: copies"), "", Some(100.0), copies)];
    for (i, (name, unit)) in MEASURES.into_iter().enumerate() {
        let peak = |third| {
            Vec::from_iter(
                samples.iter().filter(|it| it.0 == third).map(|(_, it)| it.1[i]).reduce(f64::max),
            )
        };
        let name = format!("Protected soak: {name}, peak of the last third; the middle");
        rows.push(versus(&name, unit, Goal::RatioAtMost(1.1), [peak(2), peak(1)]));
    }
    Ok(rows)
}
