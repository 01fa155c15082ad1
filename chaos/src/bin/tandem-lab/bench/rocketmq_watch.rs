//! What it costs an idle RocketMQ broker to be watched.

use std::time::Duration;

use serde_json::Value;
use tandem_lab::rocketmq::Cluster;
use tandem_lab::{ControlPlane, Lab, Layout};

use super::row::row;

const ROUND: Duration = Duration::from_secs(20);
/// How long the JVM gets to compile what it runs.
const WARM_UP: Duration = Duration::from_secs(60);

/// Returns the percentage of a core that the cluster's broker uses in each round.
async fn measure(cluster: &mut Cluster, rounds: u8) -> anyhow::Result<Vec<f64>> {
    tokio::time::sleep(WARM_UP).await;
    let (process, mut samples) = (cluster.brokers[0].process()?, Vec::new());
    for _ in 0..rounds {
        let before = process.processor_time()?;
        tokio::time::sleep(ROUND).await;
        samples.push((process.processor_time()? - before).div_duration_f64(ROUND) * 100.0);
    }
    Ok(samples)
}

pub(super) async fn run(lab: Lab, rounds: u8) -> anyhow::Result<Vec<Value>> {
    let (mut watched, mut control) = tokio::try_join!(
        Cluster::start(&lab, "a", &["watched"], Default::default()),
        Cluster::start(&lab, "b", &["control"], Default::default())
    )?;
    for cluster in [&watched, &control] {
        cluster.create_topics(&["orders", "invoices", "events"]).await?;
    }
    let plane = ControlPlane::start(&lab, Layout::RECOMMENDED).await?;
    let fleet = watched.fleet_table("dc1") + "[[pair]]\nname = \"main\"\nclusters = [\"a\"]\n";
    plane.ok(&["apply", "-f", &lab.write("fleet.toml", fleet)?]).await?;
    plane.wait_for_health("a", "healthy").await?;
    let (with, without) =
        tokio::try_join!(measure(&mut watched, rounds), measure(&mut control, rounds))?;
    let cost = with.iter().zip(&without).map(|(with, without)| with - without).collect();
    Ok(vec![
        row("an idle RocketMQ broker, not watched", "% core", None, without),
        row("what five nodes add by watching it", "% core", Some(2.0), cost),
    ])
}
