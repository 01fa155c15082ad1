//! A cluster grows to three brokers, restarts, crashes and shrinks again. Publishers on the proxy must not
//! notice. A direct publisher runs beside them, as the control.

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use crate::{
    Broker, ClusterOptions, Lab, Layout, PASSWORD, Proxy, PublishCounts, Publisher, Release,
    Testbed, USERNAME, eventually,
};

const PAIR: &str = r#"failback_after = "1s""#;

/// A change to cluster a. `Grow` must come first, and `Shrink` last.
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
pub struct ChangeReport {
    /// The publishers on the proxy: to a classic queue, to a queue that the client declares, and to a quorum
    /// queue.
    pub proxied: Vec<PublishCounts>,
    /// The direct publisher, which sends to a classic queue through the first broker.
    pub direct: PublishCounts,
}

/// A pair whose cluster a has one broker, and two that can join.
pub struct ThreeBrokerTestbed {
    proxy: Proxy,
    release: Release,
    /// The pair.
    pub testbed: Testbed,
}

impl ThreeBrokerTestbed {
    /// Starts the pair and a proxy, and waits until the pair is ready.
    pub async fn start(lab: Lab, release: Release) -> anyhow::Result<Self> {
        let b = ClusterOptions::new(release, 1);
        let testbed = Testbed::start_with(
            lab,
            Layout::SMALL,
            &ClusterOptions { extra_brokers: 2, ..b.clone() },
            &b,
        )
        .await?;
        testbed.apply(PAIR).await?;
        // A first drill creates the drills' queue while a has only one broker.
        testbed.plane.ok(&["drill", "run", "main", "--yes", "--hold", "1s"]).await?;
        let proxy =
            Proxy::start(&testbed.lab, &testbed.plane, testbed.lab.host(), "dc1", &[]).await?;
        Ok(Self { proxy, release, testbed })
    }

    /// Makes the change under load. Fails if a publisher on the proxy notices, or if traffic moves.
    pub async fn make_change(&mut self, change: Change) -> anyhow::Result<ChangeReport> {
        let home = if change == Change::Shrink { 0 } else { self.testbed.a.brokers.len() - 1 };
        let queues =
            ["classic", "declared", "quorum", "direct"].map(|it| format!("{it}-{change:?}"));
        for queue in &queues {
            self.declare(&self.testbed.a.brokers[home], queue).await?;
        }
        let direct =
            format!("amqp://{USERNAME}:{PASSWORD}@{}/%2f", self.testbed.a.brokers[0].name());
        let publishers = queues.each_ref().map(|queue| {
            let url = if queue.starts_with("direct") { &direct } else { &self.proxy.url() };
            Publisher::start(url, "", queue, queue.starts_with("declared"))
        });
        let flow = async |count: usize| {
            futures::future::try_join_all(
                publishers[..3].iter().map(|it| it.wait_for_confirms(count)),
            )
            .await
        };
        // RabbitMQ 3.10 may not recover a quorum queue that it declared just before it was killed.
        flow(if change == Change::Crash { 200 } else { 10 }).await?;
        let moves = self.testbed.plane.events("moved").await?.len();
        match change {
            Change::Grow => {
                self.testbed.a.grow().await?;
                self.testbed.apply(PAIR).await?;
            }
            Change::RollingRestart | Change::Crash => {
                for i in 0..3 {
                    let process = self.testbed.a.brokers[i].process()?;
                    match change {
                        Change::Crash => process.kill(),
                        _ => _ = process.terminate().await?,
                    }
                    self.testbed.plane.wait_for_health("a", "degraded").await?;
                    flow(50).await?;
                    self.testbed.a.brokers[i].start().await?;
                    self.testbed.plane.wait_for_health("a", "healthy").await?;
                    // The links must come back by themselves after a crash.
                    if change == Change::Crash {
                        self.testbed.wait_until_ready().await?;
                    }
                }
            }
            Change::Shrink => {
                if self.release != Release::V3_10 {
                    self.delete_classic_queues_of_last_broker().await?;
                }
                let leaving = self.testbed.a.brokers.split_off(1);
                self.testbed.apply(PAIR).await?;
                for broker in leaving {
                    self.testbed.a.forget(broker).await?;
                }
            }
        }
        self.own_queues_span_the_cluster().await?;
        self.testbed.wait_until_ready().await?;
        flow(10).await?;
        let moved = self.testbed.plane.events("moved").await?.split_off(moves);
        ensure!(moved.is_empty(), "traffic has moved: {moved:?}");
        let brokers = [&self.testbed.a.brokers[0], &self.testbed.b.brokers[0]];
        let mut proxied =
            futures::future::try_join_all(publishers.map(|it| it.finish(brokers))).await?;
        let report = ChangeReport { direct: proxied.pop().context("the control")?, proxied };
        let is_clean = |it: &PublishCounts| {
            *it == PublishCounts { confirmed: it.confirmed, ..PublishCounts::default() }
        };
        ensure!(
            report.proxied.iter().all(is_clean),
            "a publisher on the proxy has noticed: {report:?}"
        );
        if matches!(change, Change::Grow | Change::Shrink) {
            self.testbed.wait_until_ready().await?;
            self.testbed.plane.ok(&["drill", "run", "main", "--yes", "--hold", "1s"]).await?;
        }
        Ok(report)
    }

    /// Declares `queue` through `broker`, where a classic queue then lives. Waits until b has the queue too.
    async fn declare(&self, broker: &Broker, queue: &str) -> anyhow::Result<()> {
        let arguments = if queue.starts_with("quorum") {
            json!({ "x-queue-type": "quorum" })
        } else {
            json!({})
        };
        let path = format!("queues/%2F/{queue}");
        broker.api("PUT", &path, json!({ "durable": true, "arguments": arguments })).await?;
        eventually("b has the queue", || self.testbed.b.brokers[0].get(&path)).await.map(drop)
    }

    /// RabbitMQ 3 deletes a broker's classic queues when it leaves. 4.2 keeps them, down for good, so the
    /// runbook has the operator delete them first.
    async fn delete_classic_queues_of_last_broker(&self) -> anyhow::Result<()> {
        let (a, b) = (&self.testbed.a.brokers, &self.testbed.b.brokers);
        let last = &a.last().context("a has no broker")?.node;
        let queues = a[0].get("queues/%2F?disable_stats=true").await?;
        for queue in queues.as_array().into_iter().flatten() {
            if queue["type"] == "classic" && queue["node"] == last.as_str() {
                let path = format!("queues/%2F/{}", queue["name"].as_str().context("no name")?);
                for broker in [&a[0], &b[0]] {
                    broker.api("DELETE", &path, Value::Null).await?;
                }
            }
        }
        Ok(())
    }

    async fn own_queues_span_the_cluster(&self) -> anyhow::Result<()> {
        let brokers = &self.testbed.a.brokers;
        let span = async || {
            let path = "queues/tandem.probe?disable_stats=true&columns=name,members";
            let queues = brokers[0].get(path).await?;
            let sizes =
                queues.as_array().into_iter().flatten().filter_map(|it| it["members"].as_array());
            let sizes = Vec::from_iter(sizes.map(Vec::<Value>::len));
            // There is the probe's queue, and one for each direction of the links.
            ensure!(
                sizes.len() >= 3 && sizes.iter().all(|it| *it == brokers.len()),
                "they are {queues}"
            );
            Ok(())
        };
        eventually("Tandem's queues span the cluster", span).await
    }
}
