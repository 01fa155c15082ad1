//! The usual size and ten times that, with stand-in brokers and edges.

mod crowd;
mod flood;
mod soak;
mod stand_in;
mod world;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use crowd::Crowd;
use prost::Message;
use serde_json::Value;
pub(super) use soak::run as soak;
use stand_in::StandIns;
use tandem_lab::{Lab, Layout, Plane, eventually};
use tandem_proto::v1::StatusResponse;
use tokio::time::{sleep, timeout};
use world::{Size, settled};

use super::grpc::{Call, Target};
use super::routes;
use super::row::{Goal, millis, row, versus};

/// Two rounds of reports.
const REST: Duration = Duration::from_secs(10);
const STORM: Duration = Duration::from_secs(10);

struct Rig {
    size: Size,
    crowd: Crowd,
    brokers: StandIns,
    plane: Plane,
    lab: Lab,
}

impl Rig {
    async fn start(lab: Lab, size: Size) -> anyhow::Result<Self> {
        let plane = Plane::start(&lab, Layout::RECOMMENDED).await?;
        let brokers = size.populate(&lab, &plane).await?;
        let mut crowd = size.crowd(&Target::nodes(&plane)?);
        crowd.until_failed_over(0).await?;
        Ok(Self { size, crowd, brokers, plane, lab })
    }

    /// The largest node's MiB, and the share of a core that the five use together.
    async fn rest(&mut self) -> anyhow::Result<[f64; 2]> {
        let used = |plane: &mut Plane| {
            plane
                .nodes
                .iter_mut()
                .map(|node| node.process()?.processor_time())
                .sum::<anyhow::Result<Duration>>()
        };
        let before = used(&mut self.plane)?;
        sleep(REST).await;
        let share = (used(&mut self.plane)? - before).div_duration_f64(REST) * 100.0;
        let mut largest = 0.0_f64;
        for node in &mut self.plane.nodes {
            largest = largest.max(node.process()?.resident_mib()?);
        }
        Ok([largest, share])
    }

    /// From the death of a broker of p0, until the last edge has new directions for its last route.
    async fn fail_over(&mut self) -> anyhow::Result<f64> {
        let began = Instant::now();
        self.brokers.kill(0);
        self.crowd.until_failed_over(self.size.routes()).await?;
        let time = began.elapsed();
        self.brokers.start_broker(0).await?;
        self.crowd.until_failed_over(0).await?;
        settled(&self.plane).await?;
        Ok(millis(time))
    }

    /// The percentage of routes that are known again in time, after all edges have reconnected at once.
    async fn storm(&mut self) -> anyhow::Result<f64> {
        self.crowd = self.size.storm(&Target::nodes(&self.plane)?);
        let _ = timeout(STORM, self.crowd.until_failed_over(0)).await;
        Ok(self.crowd.known())
    }

    async fn reconnect(&mut self) -> anyhow::Result<f64> {
        let began = Instant::now();
        self.crowd = self.size.crowd(&Target::nodes(&self.plane)?);
        self.crowd.until_failed_over(0).await?;
        Ok(millis(began.elapsed()))
    }

    /// Starts that node, and gives the time until it has a quorum and what the leader had at first.
    async fn start_node(&mut self, node: usize) -> anyhow::Result<f64> {
        let (targets, leader) = (Target::nodes(&self.plane)?, self.plane.leader_index().await?);
        let status = async |node: usize| {
            let answer = targets[node]
                .connect()
                .await?
                .call(&Call::new("/tandem.v1.Admin/Status", &()))
                .await?;
            anyhow::Ok(StatusResponse::decode(answer)?)
        };
        let (wanted, began) = (status(leader).await?.revision, Instant::now());
        self.plane.nodes[node].start().await?;
        eventually("the node has caught up", async || {
            let StatusResponse { quorum, revision, .. } = status(node).await?;
            ensure!(quorum && revision >= wanted, "it is at {revision} of {wanted}");
            targets[node].connect().await?.call(&routes::resolve(self.size.routes() - 1)).await
        })
        .await?;
        Ok(millis(began.elapsed()))
    }

    async fn restart(&mut self) -> anyhow::Result<f64> {
        let node = (self.plane.leader_index().await? + 1) % 4;
        self.plane.nodes[node].process()?.kill();
        let time = self.start_node(node).await?;
        self.crowd.until_failed_over(0).await?;
        Ok(time)
    }

    async fn add_node(&mut self, name: &str) -> anyhow::Result<f64> {
        self.plane.add_node(&self.lab, name, "dc1").await?;
        let time = self.start_node(self.plane.nodes.len() - 1).await?;
        eventually("the node is removed", async || self.plane.ok(&["node", "remove", name]).await)
            .await?;
        self.plane.nodes.pop();
        Ok(time)
    }

    /// The terms so far, and the verdicts and moves. The history cannot tell, as a flood flushes it.
    async fn upsets(&self) -> anyhow::Result<[f64; 2]> {
        let (_, metrics) = self.plane.https(&self.plane.nodes[4], "/metrics").await?;
        let value = |name: &str| {
            let value =
                metrics.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
            value.ok_or_else(|| anyhow::anyhow!("the witness has no {name}"))
        };
        let events = |kind: &str| value(&format!("tandem_events_total{{kind={kind:?}}}"));
        let [verdicts, moves]: [f64; 2] = [events("verdict")?, events("moved")?];
        Ok([value("tandem_raft_term ")?, verdicts + moves])
    }

    /// Samples of the figures that `run` names, in that order.
    async fn measure(&mut self, rounds: u8) -> anyhow::Result<[Vec<f64>; 12]> {
        let mut all: [Vec<f64>; 12] = Default::default();
        let [
            memory,
            processor,
            failovers,
            reconnects,
            restarts,
            additions,
            few,
            storms,
            upsets @ ..,
        ] = &mut all;
        for _ in 0..rounds {
            let [largest, share] = self.rest().await?;
            memory.push(largest);
            processor.push(share);
            failovers.push(self.fail_over().await.context("in a failover")?);
        }
        self.crowd = self.size.usual_crowd(&Target::nodes(&self.plane)?);
        self.crowd.until_failed_over(0).await?;
        for _ in 0..rounds {
            // Until the last change has been reported.
            sleep(Duration::from_secs(1)).await;
            few.push(self.fail_over().await.context("in a failover")?);
        }
        let before = self.upsets().await?;
        for _ in 0..rounds {
            storms.push(100.0 - self.storm().await?);
            reconnects.push(self.reconnect().await.context("after a storm")?);
        }
        let between = self.upsets().await?;
        for _ in 0..rounds {
            let leader = self.plane.leader_index().await?;
            flood::run(&Target::nodes(&self.plane)?[leader], self.size.routes()).await?;
            self.crowd.until_failed_over(0).await.context("after a flood")?;
        }
        let after = self.upsets().await?;
        for (i, samples) in upsets.iter_mut().enumerate() {
            samples.push(if i < 2 {
                between[i] - before[i]
            } else {
                after[i - 2] - between[i - 2]
            });
        }
        // After the floods, so that there is a log to replay.
        for round in 0..rounds {
            restarts.push(self.restart().await?);
            additions.push(self.add_node(&format!("new-{round}")).await?);
        }
        Ok(all)
    }
}

pub(super) async fn run(tandem: &Path, rounds: u8) -> anyhow::Result<Vec<Value>> {
    let mut sizes = Vec::new();
    for size in [Size(1), Size(10)] {
        let mut rig = Rig::start(Lab::new(tandem)?, size).await?;
        sizes.push(rig.measure(rounds).await.inspect_err(|_| rig.lab.keep())?);
    }
    let figures = [
        ("the largest node at rest", "MiB", None),
        ("five nodes' processor time at rest", "% core", None),
        ("half the routes fail over", "ms", Some(1_000.0)),
        ("all edges reconnect, 64 at a time", "ms", None),
        ("a node restarts", "ms", Some(10_000.0)),
        ("a new node catches up", "ms", Some(10_000.0)),
        ("half the routes fail over, on 1,000 edges", "ms", Some(1_000.0)),
        ("routes without directions, 10 s into a storm", "%", Some(0.0)),
        ("elections in all the reconnects", "terms", Some(0.0)),
        ("false verdicts or moves in all the reconnects", "events", Some(0.0)),
        ("elections in all the floods", "terms", Some(0.0)),
        ("false verdicts or moves in all the floods", "events", Some(0.0)),
    ];
    let mut rows = Vec::new();
    for (i, (name, unit, most)) in figures.into_iter().enumerate() {
        let [usual, large] = [0, 1].map(|size| sizes[size][i].clone());
        if most == Some(0.0) {
            rows.push(row(&format!("Stand-ins, 1x: {name}"), unit, most, usual));
        } else {
            rows.push(versus(
                &format!("Stand-ins, 10x: {name}; 1x"),
                unit,
                Goal::RatioAtMost(10.0),
                [large.clone(), usual],
            ));
        }
        rows.extend(
            most.map(|most| row(&format!("Stand-ins, 10x: {name}"), unit, Some(most), large)),
        );
    }
    Ok(rows)
}
