//! What happens to a cluster of three in its life: it grows, restarts, crashes and shrinks. Publishers on the
//! proxy must see nothing of it. A direct one runs beside them, as the control.

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use crate::{
    Broker, ClusterOptions, Lab, Layout, PASSWORD, Proxy, Publisher, Release, Stand, Tally,
    USERNAME, eventually,
};

const PAIR: &str = r#"failback_after = "1s""#;

/// They are made in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// From one broker to three.
    Grow,
    /// Each broker is stopped and started in turn.
    RollingRestart,
    /// Each is killed and started in turn. The last holds the classic queues.
    Crash,
    /// Back to one broker.
    Shrink,
}

/// What the publishers saw of a change.
#[derive(Debug)]
pub struct Report {
    /// On the proxy: to a classic queue, to one that the client declares, and to a quorum queue.
    pub proxied: Vec<Tally>,
    /// To a classic queue, straight through the first broker.
    pub direct: Tally,
}

/// A pair whose cluster a has one broker, and two that can join.
pub struct Scene {
    proxy: Proxy,
    /// The pair.
    pub stand: Stand,
}

impl Scene {
    /// Starts it, and waits until the pair is ready.
    pub async fn start(lab: Lab, release: Release) -> anyhow::Result<Self> {
        let b = ClusterOptions::new(release, 1);
        let stand =
            Stand::start_with(lab, Layout::SMALL, &ClusterOptions { spare: 2, ..b.clone() }, &b)
                .await?;
        stand.apply(PAIR).await?;
        // So that the drills' queue has been made at this size.
        stand.plane.ok(&["drill", "run", "main", "--yes", "--hold", "1s"]).await?;
        let proxy = Proxy::start(&stand.lab, &stand.plane, stand.lab.host(), "dc1", &[]).await?;
        Ok(Self { proxy, stand })
    }

    /// Makes the change under load. Fails if a publisher on the proxy notices, or if traffic moves.
    pub async fn suffer(&mut self, change: Change) -> anyhow::Result<Report> {
        let home = if change == Change::Shrink { 0 } else { self.stand.a.brokers.len() - 1 };
        let queues =
            ["classic", "declared", "quorum", "direct"].map(|it| format!("{it}-{change:?}"));
        for queue in &queues {
            self.declare(&self.stand.a.brokers[home], queue).await?;
        }
        let direct = format!("amqp://{USERNAME}:{PASSWORD}@{}/%2f", self.stand.a.brokers[0].name());
        let publishers = queues.each_ref().map(|queue| {
            let url = if queue.starts_with("direct") { &direct } else { &self.proxy.url() };
            Publisher::start(url, "", queue, queue.starts_with("declared"))
        });
        let flow = async |count: usize| {
            futures::future::try_join_all(publishers[..3].iter().map(|it| it.flows(count))).await
        };
        // RabbitMQ 3.10 may not recover a quorum queue that it declared just before it was killed.
        flow(if change == Change::Crash { 200 } else { 10 }).await?;
        let moves = self.stand.plane.events("moved").await?.len();
        match change {
            Change::Grow => {
                self.stand.a.grow().await?;
                self.stand.apply(PAIR).await?;
            }
            Change::RollingRestart | Change::Crash => {
                for i in 0..3 {
                    let process = self.stand.a.brokers[i].process()?;
                    match change {
                        Change::Crash => process.kill(),
                        _ => _ = process.terminate().await?,
                    }
                    self.stand.plane.sees("a", "degraded").await?;
                    flow(50).await?;
                    self.stand.a.brokers[i].start().await?;
                    self.stand.plane.sees("a", "healthy").await?;
                    // The links must come back by themselves after a crash.
                    if change == Change::Crash {
                        self.stand.ready().await?;
                    }
                }
            }
            Change::Shrink => {
                let leaving = self.stand.a.brokers.split_off(1);
                self.stand.apply(PAIR).await?;
                for broker in leaving {
                    self.stand.a.forget(broker).await?;
                }
            }
        }
        self.own_queues_span_the_cluster().await?;
        self.stand.ready().await?;
        flow(10).await?;
        let moved = self.stand.plane.events("moved").await?.split_off(moves);
        ensure!(moved.is_empty(), "traffic has moved: {moved:?}");
        let brokers = [&self.stand.a.brokers[0], &self.stand.b.brokers[0]];
        let mut proxied =
            futures::future::try_join_all(publishers.map(|it| it.finish(brokers))).await?;
        let report = Report { direct: proxied.pop().context("the control")?, proxied };
        let is_clean = |it: &Tally| *it == Tally { confirmed: it.confirmed, ..Tally::default() };
        ensure!(
            report.proxied.iter().all(is_clean),
            "a publisher on the proxy has noticed: {report:?}"
        );
        if matches!(change, Change::Grow | Change::Shrink) {
            self.stand.ready().await?;
            self.stand.plane.ok(&["drill", "run", "main", "--yes", "--hold", "1s"]).await?;
        }
        Ok(report)
    }

    /// A classic queue lives on that broker. It waits until b has the queue too.
    async fn declare(&self, broker: &Broker, queue: &str) -> anyhow::Result<()> {
        let arguments = if queue.starts_with("quorum") {
            json!({ "x-queue-type": "quorum" })
        } else {
            json!({})
        };
        let path = format!("queues/%2F/{queue}");
        broker.api("PUT", &path, json!({ "durable": true, "arguments": arguments })).await?;
        eventually("b has the queue", || self.stand.b.brokers[0].get(&path)).await.map(drop)
    }

    async fn own_queues_span_the_cluster(&self) -> anyhow::Result<()> {
        let brokers = &self.stand.a.brokers;
        let span = async || {
            let path = "queues/tandem.probe?disable_stats=true&columns=name,members";
            let queues = brokers[0].get(path).await?;
            let sizes =
                queues.as_array().into_iter().flatten().filter_map(|it| it["members"].as_array());
            let sizes = Vec::from_iter(sizes.map(Vec::<Value>::len));
            // The probe's, and one for each way of the links.
            ensure!(
                sizes.len() >= 3 && sizes.iter().all(|it| *it == brokers.len()),
                "they are {queues}"
            );
            Ok(())
        };
        eventually("Tandem's queues span the cluster", span).await
    }
}
